"""Writes a sampling plan as a field sheet, as waypoints for a phone, and as a numbered preview."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ElementTree, SubElement

import cv2
import numpy as np
import shapely

from edge_runtime.core.display import format_repr, render_card
from edge_runtime.core.errors import InputError, prefix_errors
from edge_runtime.core.input_types import PathInput, VectorInput
from edge_runtime.core.strict_model import validate_keywords
from edge_runtime.core.tabular import Tabular, build_columns
from edge_runtime.field.options import PlanOptions
from edge_runtime.field.sampling.planning import SamplePoint, SamplingPlan, plan_readings
from edge_runtime.io.outputs import check_derived_output_paths, check_suffix, get_preview_path, stage_outputs
from edge_runtime.io.tables.csv_output import write_csv
from edge_runtime.io.vector.geojson import write_geojson
from edge_runtime.mapping.map_file import PREVIEW_SIZE, MapFile, MapInput, to_map_file
from edge_runtime.mapping.scenes import ImageInput, list_items, open_image_argument
from edge_runtime.render import drawing
from edge_runtime.render.inline_images import INLINE_IMAGE_SIZE, encode_inline_image
from edge_runtime.sensors.options import InputOptions
from edge_runtime.zones.options import ZoneOptions
from edge_runtime.zones.plots import Plots

_SUFFIXES = (".csv", ".kml", ".gpx")


def list_plan_paths(output_path: Path) -> list[Path]:
    """Return the paths of a plan's files, with `output_path` first and the preview last."""
    other_paths = (output_path.with_suffix(suffix) for suffix in _SUFFIXES if suffix != output_path.suffix.lower())
    return [output_path, *other_paths, get_preview_path(output_path)]


@dataclass(frozen=True, repr=False)
class PlanResult(SamplingPlan, Tabular):
    """A sampling plan. Its table is the field sheet, and every function that takes plots takes it too.

    Attributes
    ----------
    places : list of SamplePoint
        In walking order, each with its `id`, `longitude`, `latitude`, `radius`, `plot` and `block`.
    route_metres : float
        The length of the route along straight lines.
    diagnostics : tuple of Diagnostic
        The caveats of the plan, whose messages are `notes`.
    map_file : MapFile
        The map that it was made from.

    Examples
    --------
    >>> sheet = spadmap.plan_sampling("map.tif", count=3).to_pandas()
    >>> list(sheet)[:4], len(sheet)
    (['id', 'longitude', 'latitude', 'radius'], 3)
    """

    map_file: MapFile

    def to_dict(self) -> dict[str, list[Any]]:
        """Return the columns of the field sheet."""
        return build_columns(map(_get_columns, self.places))

    def format_summary(self) -> str:
        """Return the number of locations and the length of the route."""
        return f"{len(self.places)} places, on a walk of {self.route_metres:.0f} m"

    def __repr__(self) -> str:
        return format_repr(self, self.format_summary())

    def _repr_html_(self) -> str:
        jpeg = encode_inline_image(_draw_plan(self.map_file, self, INLINE_IMAGE_SIZE, has_notes=False))
        return render_card(self.format_summary(), jpeg=jpeg, columns=self.to_dict(), notes=self.notes)


def plan_sampling(
    map: MapInput,
    out: PathInput | None = None,
    *,
    count: int,
    radius: float | None = None,
    gps_error: float | None = None,
    boundary: VectorInput | None = None,
    plots: ZoneOptions | VectorInput | None = None,
    image: ImageInput = (),
    image_options: InputOptions | None = None,
    crs: str | int | None = None,
    layer: str | None = None,
    encoding: str | None = None,
    overwrite: bool = False,
) -> PlanResult:
    """Select the locations at which to take meter readings, as ``spadmap plan`` does.

    Parameters
    ----------
    map : MapFile, path or xarray.Dataset
        A georeferenced map.
    out : path, optional
        A ``.csv``, ``.kml``, ``.gpx`` or ``.geojson`` file to write, with CSV, KML, GPX and PNG of the same stem.
    count : int
        The number of locations, from 3 to 200.
    radius : float, optional
        The radius in metres of each reading, 1 by default.
    gps_error : float, optional
        The error in metres of the phone that finds the locations, 3 by default.
    boundary : path or geometries, optional
        Its polygons are the blocks, and the locations stay inside them.
    plots : path, data frame, geometries or ZoneOptions, optional
        If given, the locations are the centres of these plots or trees.
    image : path, sequence of paths, Scene or xarray object, optional
        The image from which `map` was made, so that the locations also span the variation of its bands.
    image_options : InputOptions, optional
        How to open `image`.
    crs, layer, encoding : str, optional
        The CRS, the layer and the text encoding of the vector inputs.
    overwrite : bool
        Whether to replace existing outputs.

    Returns
    -------
    PlanResult
        Its `places` are in walking order.

    Raises
    ------
    SpadmapError
        If an input or an option is invalid, fewer than `count` locations have enough canopy cover, `count` is less
        than the number of blocks, or an output exists and `overwrite` is false.

    Examples
    --------
    >>> plan = spadmap.plan_sampling("map.tif", "plan.csv", count=3, image="orchard.tif")
    >>> [place.id for place in plan.places]
    [1, 2, 3]
    """
    settings = validate_keywords(PlanOptions, locals())
    map_file = to_map_file(map)
    zone_options = ZoneOptions.from_argument(plots)
    settings = settings.inherit_from(zone_options)
    settings.require_file("--boundary or --plots")
    zone_options = zone_options.inherit_from(settings)
    if out is not None:
        check_suffix(Path(out), *_SUFFIXES, ".geojson")
        check_derived_output_paths(
            list_plan_paths(Path(out)),
            [map_file.path],
            overwrite=overwrite,
            inputs=[zone_options.plots, settings.boundary],
        )
    image_items = list_items(image)
    scenes = open_image_argument(image_items, image_options or InputOptions()) if image_items else []
    if len(scenes) > 1:
        raise InputError(f"--image holds {len(scenes)} scenes; give the one that {map_file.path.name} was made of")
    named_plots = Plots.from_options(zone_options)
    with prefix_errors(map_file.path):
        plan = plan_readings(map_file, settings, named_plots, scenes[0] if scenes else None)
    if out is not None:
        write_plan_files(Path(out), map_file, plan)
    return PlanResult(**vars(plan), map_file=map_file)


def write_plan_files(out: Path, map_file: MapFile, plan: SamplingPlan) -> None:
    """Write `plan`, which was made from `map_file`, to the paths that `list_plan_paths` gives for `out`."""
    with stage_outputs(out.parent) as temp_directory:
        *data_paths, preview_path = list_plan_paths(temp_directory / out.name)
        for path in data_paths:
            _WRITERS[path.suffix.lower()](path, plan.places)
        preview_path.write_bytes(_draw_plan(map_file, plan))


def _get_columns(point: SamplePoint) -> dict[str, object]:
    """Return the non-empty fields of `point`, and an empty ``spad`` column for the reading."""
    return {name: value for name, value in point._asdict().items() if value != ""} | {"spad": None}


def _write_sheet(path: Path, points: Sequence[SamplePoint]) -> None:
    write_csv(path, list(_get_columns(points[0])), (_get_columns(point).values() for point in points))


def _write_geojson(path: Path, points: Sequence[SamplePoint]) -> None:
    write_geojson(path, ((shapely.Point(point.longitude, point.latitude), _get_columns(point)) for point in points))


def _format_waypoint_name(point: SamplePoint) -> str:
    return "".join(filter(str.isprintable, f"{point.id} ({point.plot})" if point.plot else str(point.id)))


def _write_kml(path: Path, points: Sequence[SamplePoint]) -> None:
    root = Element("kml", xmlns="http://www.opengis.net/kml/2.2")
    document = SubElement(root, "Document")
    for point in points:
        placemark = SubElement(document, "Placemark")
        SubElement(placemark, "name").text = _format_waypoint_name(point)
        geometry = SubElement(placemark, "Point")
        SubElement(geometry, "coordinates").text = f"{point.longitude:.8f},{point.latitude:.8f}"
    ElementTree(root).write(path, "utf-8", True)


def _write_gpx(path: Path, points: Sequence[SamplePoint]) -> None:
    root = Element("gpx", version="1.1", creator="spadmap", xmlns="http://www.topografix.com/GPX/1/1")
    for point in points:
        waypoint = SubElement(root, "wpt", lat=f"{point.latitude:.8f}", lon=f"{point.longitude:.8f}")
        SubElement(waypoint, "name").text = _format_waypoint_name(point)
    ElementTree(root).write(path, "utf-8", True)


_WRITERS = {".csv": _write_sheet, ".kml": _write_kml, ".gpx": _write_gpx, ".geojson": _write_geojson}


def _draw_plan(map_file: MapFile, plan: SamplingPlan, max_size: int = PREVIEW_SIZE, *, has_notes: bool = True) -> bytes:
    image = map_file.render_image(max_size)
    pixels = plan.pixels * image.shape[1] / map_file.grid.shape[1]
    cv2.polylines(image, [np.rint(pixels).astype(np.int32)], False, drawing.WARNING_COLOUR, 1, cv2.LINE_AA)
    for point, pixel in zip(plan.places, pixels, strict=True):
        drawing.draw_marker(image, str(point.id), *pixel)
    return drawing.encode_png(map_file.decorate_image(image, has_notes=has_notes))
