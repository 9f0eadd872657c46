"""A scene's uncertain regions: their tag in a map, their outlines in a grid, and their GeoJSON file."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import shapely
from pydantic import ConfigDict, TypeAdapter, ValidationError
from rasterio.warp import transform as transform_points

from edge_runtime.core.errors import InputError
from edge_runtime.core.geodesy import WGS84
from edge_runtime.core.position_accuracy import UncertainRegion
from edge_runtime.core.scene import Grid
from edge_runtime.core.strict_model import format_validation_error
from edge_runtime.io.vector.geojson import write_geojson

if TYPE_CHECKING:
    from edge_runtime.mapping.map_file import MapFile

REGIONS_TAG = "SPADMAP_UNCERTAIN_REGIONS"


def build_region_tags(regions: Sequence[UncertainRegion]) -> dict[str, str]:
    """Return the GeoTIFF tags that store `regions` as JSON, or no tag if `regions` is empty."""
    return {REGIONS_TAG: _get_adapter().dump_json(tuple(regions)).decode()} if regions else {}


def read_uncertain_regions(map_file: MapFile) -> tuple[UncertainRegion, ...]:
    """Return the regions that `map_file` stores, which are none if it has no such tag.

    Raises
    ------
    InputError
        If the tag is not a valid list of regions.
    """
    with map_file.open_dataset() as dataset:
        text = dataset.tags().get(REGIONS_TAG)
    try:
        return _get_adapter().validate_json(text) if text else ()
    except ValidationError as error:
        raise InputError(f"{map_file.path}: invalid {REGIONS_TAG} tag ({format_validation_error(error)})") from None


def project_outlines(regions: Sequence[UncertainRegion], grid: Grid) -> list[shapely.Geometry]:
    """Return the outline of each region as a shapely geometry in the (column, row) of the georeferenced `grid`."""

    def convert_to_pixels(degrees: np.ndarray) -> np.ndarray:
        assert grid.transform is not None
        return np.column_stack(~grid.transform @ np.array(transform_points(WGS84, grid.crs, *degrees.T)))

    outlines = map(_parse_outline, regions)
    return [shapely.transform(outline, convert_to_pixels) if outline else outline for outline in outlines]


def write_regions_geojson(path: Path, regions: Sequence[UncertainRegion]) -> None:
    """Write one feature for each region, with the properties `kind`, `position_error` and `captures`."""
    features = []
    for region in regions:
        properties = {
            "kind": region.kind,
            "position_error": round(region.error, 2),
            "captures": ", ".join(region.captures),
        }
        features.append((_parse_outline(region), properties))
    write_geojson(path, features)


def _parse_outline(region: UncertainRegion) -> shapely.Geometry:
    outline = shapely.from_wkt(region.outline, on_invalid="ignore")
    if outline is None or outline.geom_type not in ("Polygon", "MultiPolygon"):
        raise InputError(f"expected a WKT polygon as an uncertain region's outline, got {region.outline[:40]!r}")
    return shapely.make_valid(outline, method="structure", keep_collapsed=False)


@cache
def _get_adapter() -> TypeAdapter[tuple[UncertainRegion, ...]]:
    return TypeAdapter(tuple[UncertainRegion, ...], config=ConfigDict(allow_inf_nan=False))
