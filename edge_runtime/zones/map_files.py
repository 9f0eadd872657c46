"""Maps image files, with the steps that need zones: the check for blocks without readings, and the leaf table."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Literal

import rasterio

from edge_runtime.core.allocator import GDAL_CACHE_BYTES
from edge_runtime.core.errors import InputError
from edge_runtime.core.input_types import PathInput, VectorInput
from edge_runtime.core.strict_model import validate_keywords
from edge_runtime.io.outputs import (
    build_output_paths,
    check_output_paths,
    check_suffix,
    get_ground_image_path,
    get_preview_path,
)
from edge_runtime.io.temporary import TemporaryPath
from edge_runtime.mapping.map_file import MapFile, build_temporary_map_name
from edge_runtime.mapping.model_loading import load_model
from edge_runtime.mapping.options import MapOptions
from edge_runtime.mapping.plan import MapPlan, plan_map
from edge_runtime.mapping.products import get_regions_path, list_output_paths, make_map
from edge_runtime.mapping.scenes import ImageInput, list_image_paths, list_items, open_image_argument
from edge_runtime.model.model import Model
from edge_runtime.sensors.options import InputOptions
from edge_runtime.zones.block_sampling import mark_unsampled_blocks
from edge_runtime.zones.leaf_table import LeafTableWriter, read_leaf_zones
from edge_runtime.zones.zone_rows import get_zone_table_path


def map_images(
    inputs: ImageInput,
    out: PathInput | None = None,
    model: Model | PathInput | None = None,
    options: InputOptions | None = None,
    *,
    mask: Literal["auto", "none"] | None = None,
    shade: Literal["auto", "none"] | None = None,
    weeds: Literal["auto", "keep"] | None = None,
    cloud_shadow: Literal["auto", "keep"] | None = None,
    support: str | int | None = None,
    engine: Literal["auto", "onnxruntime"] | None = None,
    provider: Sequence[str] | None = None,
    gsd: float | None = None,
    boundary: VectorInput | None = None,
    crs: str | int | None = None,
    layer: str | None = None,
    encoding: str | None = None,
    overwrite: bool = False,
) -> list[MapFile]:
    """Map the chlorophyll of images, as ``spadmap map`` does.

    Parameters
    ----------
    inputs : path, sequence of paths, Scene, xarray object or ndarray
        The images, as for `open_scene`.
    out : path, optional
        The ``.tif`` or ``.tiff`` file, beside which the previews are written. If there are several maps, their names
        are derived from it and their sources. Without it, each map is temporary until `MapFile.save` copies it.
    model : Model, path or str, optional
        A model, its file or a starter's name. By default, the starter that fits the bands.
    options : InputOptions, optional
        How to open and calibrate `inputs`.
    mask, shade : {"auto", "none"}, optional
        "none" maps soil and shadow too, or leaves shade uncorrected. By default, as the model was trained.
    weeds, cloud_shadow : {"auto", "keep"}, optional
        "keep" maps the vegetation between crowns or rows too, or a wide shadow as it is.
    support : str or int, optional
        The averaging window, such as ``"0.5m"`` or ``"7px"``, or 0 for raw pixels. By default, the model's.
    engine : {"auto", "onnxruntime"}, optional
        What evaluates the model. By default, spadmap's own kernels where they apply.
    provider : sequence of str, optional
        The execution providers of ONNX Runtime.
    gsd : float, optional
        The pixel size in metres to average to, or that of an input which states none.
    boundary : path or geometries, optional
        Only the inside of these polygons is mapped.
    crs, layer, encoding : str, optional
        The CRS, the layer and the text encoding of `boundary`.
    overwrite : bool
        Whether to replace existing outputs.

    Returns
    -------
    list of MapFile
        Most inputs give one map. A long flight or a directory of scans gives several.

    Raises
    ------
    SpadmapError
        If an input or an option is invalid, the model does not fit the bands, an output exists and `overwrite` is
        false, or an output cannot be written.

    Examples
    --------
    >>> (result,) = spadmap.map_images("orchard.tif", model="field.onnx", support="0.5m")
    >>> result.summary.unit, result.summary.ranking
    ('SPAD', False)
    >>> (result,) = spadmap.map_images("orchard.tif", "ranking.tif")
    >>> result.summary.target
    'relative chlorophyll'
    """
    map_options = validate_keywords(MapOptions, locals())
    output_path = None if out is None else Path(out)
    with rasterio.Env(GDAL_CACHEMAX=GDAL_CACHE_BYTES):
        maps = iter_maps(inputs, output_path, model, options or InputOptions(), map_options, overwrite)
        # The commands read a map's grid from its file, whose pixel size is measured on the ground and is not nominal.
        return [replace(map_file, grid=MapFile.open(map_file.path).grid) for map_file, _ in maps]


def iter_maps(
    inputs: ImageInput,
    output_path: Path | None,
    model: Model | PathInput | None,
    options: InputOptions,
    map_options: MapOptions,
    overwrite: bool,
) -> Iterator[tuple[MapFile, list[Path]]]:
    """Write each map, and yield it with the paths of its files. Every scene is checked before the first is written.

    Without `output_path`, the files are temporary.
    """
    items = list_items(inputs)
    if output_path:
        check_suffix(output_path, ".tif", ".tiff")
        check_output_paths(
            [output_path, get_preview_path(output_path), get_ground_image_path(output_path)],
            overwrite=overwrite,
            inputs=list_image_paths(items),
        )
    loaded_model = load_model(model, map_options)
    scenes = open_image_argument(items, options)
    plans = [plan_map(scene, loaded_model, map_options) for scene in scenes]
    sources = [scene.metadata.source for scene in scenes]
    if output_path:
        map_paths = build_output_paths(output_path, sources)
    else:
        map_paths = [TemporaryPath.create(build_temporary_map_name(source)) for source in sources]
    outputs = [_list_outputs(plan, path) for plan, path in zip(plans, map_paths, strict=True)]
    # A map without uncertain regions deletes a previous map's file of them, so that path is checked too.
    regions_paths = [get_regions_path(files[0]) for files in outputs]
    input_paths = chain(*(scene.files for scene in scenes), filter(None, [map_options.boundary]))
    check_output_paths(chain(*outputs, regions_paths), overwrite=overwrite, inputs=input_paths)
    for plan, files in zip(plans, outputs, strict=True):
        yield _write_map_files(plan, files[0], options.threads), files


def _list_outputs(plan: MapPlan, path: Path) -> list[Path]:
    return list_output_paths(plan, path, [get_zone_table_path(path, is_leaf_table=True)] if plan.source.leaves else [])


def _write_map_files(plan: MapPlan, path: Path, threads: int | None) -> MapFile:
    """Write a map with its previews and any leaf table, and delete the leaf table of the map that it replaces."""
    replaces_leaves = False
    with suppress(InputError):
        replaces_leaves = not plan.source.leaves and read_leaf_zones(MapFile.open(path)) is not None
    table_writer = LeafTableWriter(plan, plan.source.leaves) if plan.source.leaves else None
    map_file = make_map(
        plan, path, threads, has_ground_image=True, revise=mark_unsampled_blocks, table_writer=table_writer
    )
    if replaces_leaves:
        get_zone_table_path(path, is_leaf_table=True).unlink(missing_ok=True)
    return map_file
