"""Writes the calibrated bands of image inputs, as `spadmap calibrate` does."""

from collections.abc import Iterator
from pathlib import Path

from edge_runtime.core.input_types import PathInput
from edge_runtime.core.scene import Scene, require_reflectance
from edge_runtime.features.leaves import Leaves
from edge_runtime.io.outputs import (
    build_output_paths,
    check_output_paths,
    check_suffix,
    get_ground_image_path,
    get_preview_path,
)
from edge_runtime.mapping.reflectance_products import write_reflectance_products
from edge_runtime.mapping.scenes import ImageInput, list_image_paths, list_items, open_image_argument
from edge_runtime.sensors.options import InputOptions


def calibrate(
    inputs: ImageInput, out: PathInput, options: InputOptions | None = None, *, overwrite: bool = False
) -> list[Path]:
    """Write aligned reflectance bands as a GeoTIFF, with a colour image of the ground, as ``spadmap calibrate`` does.

    `open_scene` gives the same values without writing a file.

    Parameters
    ----------
    inputs : path, sequence of paths, Scene, xarray object or ndarray
        The images, as for `open_scene`.
    out : path
        The ``.tif`` or ``.tiff`` file. If there are several scenes, their names are derived from it and their sources.
    options : InputOptions, optional
        How to open and calibrate `inputs`.
    overwrite : bool
        Whether to replace existing outputs.

    Returns
    -------
    list of Path
        The GeoTIFF of each scene.

    Raises
    ------
    SpadmapError
        If an input or an option is invalid, or an output exists and `overwrite` is false.

    Examples
    --------
    >>> (path,) = spadmap.calibrate("orchard.tif", "reflectance.tif")
    >>> spadmap.open_scene(path).metadata.radiometry
    'reflectance'
    """
    return [path for _, path, _ in iter_calibrated_scenes(inputs, Path(out), options or InputOptions(), overwrite)]


def iter_calibrated_scenes(
    inputs: ImageInput, output_path: Path, options: InputOptions, overwrite: bool
) -> Iterator[tuple[Scene, Path, Leaves | None]]:
    """Write each scene, and yield it with its path and leaves. Every scene is checked before the first is written."""
    items = list_items(inputs)
    check_suffix(output_path, ".tif", ".tiff")
    check_output_paths(
        [output_path, get_ground_image_path(output_path)], overwrite=overwrite, inputs=list_image_paths(items)
    )
    scenes = open_image_argument(items, options, allow_panel_only=True)
    paths = build_output_paths(output_path, [scene.metadata.source for scene in scenes])
    image_paths = [
        get_preview_path(path) for scene, path in zip(scenes, paths, strict=True) if scene.metadata.close_range
    ]
    image_paths += map(get_ground_image_path, paths)
    check_output_paths(
        paths + image_paths, overwrite=overwrite, inputs=[file for scene in scenes for file in scene.files]
    )
    for scene in scenes:
        require_reflectance(scene)
    for scene, path in zip(scenes, paths, strict=True):
        yield scene, path, write_reflectance_products(scene, path, options.threads)
