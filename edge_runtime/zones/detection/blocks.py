"""The blocks of a map: each is one crop, told from the next by a road or by the structure of its cover.

Only the plant cover is used, never the estimate, so a pale part of a field stays in its block.
"""

from dataclasses import dataclass
from pathlib import Path

import shapely
from rasterio.crs import CRS

from edge_runtime.core.geodesy import apply_affine, compute_crs_transform
from edge_runtime.core.polygon_repair import repair_polygon
from edge_runtime.io.vector.options import VectorFileOptions
from edge_runtime.mapping.boundary import read_boundary
from edge_runtime.mapping.map_file import MapFile, to_map_file
from edge_runtime.zones.detection.block_outlines import find_block_outlines, remove_overlaps
from edge_runtime.zones.detection.canopy import OVERVIEW_CELL_COUNT, OVERVIEW_CELL_METRES, Canopy, CanopyReader
from edge_runtime.zones.detection.periodicity import CoverSpectrum, get_row_direction

_SAMPLE_METRES = 60.0  # the side of the square in which a large block is searched for narrow rows
_MIN_CELLS_PER_ROW = 4  # rows that span fewer overview cells are measured at full resolution
_MIN_AXIS_ANGLE = -57.0  # degrees; the numbering of rows reverses here, far from the usual directions
_NORTH_WEIGHT = 1.7  # in the sort key of the ids; no usual layout has two blocks on a line at this angle


@dataclass(frozen=True)
class Block:
    """The ground of one crop.

    Attributes
    ----------
    id : str
        B1, B2 and so on from the north-west. With a boundary, its `block` column or its polygon's number.
    outline : shapely Polygon or MultiPolygon
        In metres (east, north) of `crs`. Blocks do not overlap. A boundary's polygon is not clipped to the map.
    crs : CRS
        The UTM zone of the map's centre, which is `get_metric_crs(map_file.grid)`.
    row_direction : float or None
        Degrees clockwise from the north of `crs`, from 0 to 180. None if the cover shows no rows.
    row_spacing : float or None
        Metres between the centres of adjacent rows.
    """

    id: str
    outline: shapely.Geometry
    crs: CRS
    row_direction: float | None = None
    row_spacing: float | None = None

    @property
    def axis_angle(self) -> float:
        """The rows' direction in degrees anticlockwise from east, for `CanopyReader.read_canopy`, or 0."""
        if self.row_direction is None:
            return 0
        return (90 - self.row_direction - _MIN_AXIS_ANGLE) % 180 + _MIN_AXIS_ANGLE


def find_blocks(
    map_file: MapFile | Path | str, boundary: Path | str | None = None, options: VectorFileOptions | None = None
) -> list[Block]:
    """Find the blocks of a georeferenced map.

    Parameters
    ----------
    map_file : MapFile or path
        A georeferenced map.
    boundary : path, optional
        A vector file. Each of its polygons that overlaps the map is a block, and other ground is not read.
    options : VectorFileOptions, optional
        The layer, CRS and encoding of `boundary`.

    Returns
    -------
    list of Block
        Empty if the map has no plants, or if no polygon of `boundary` overlaps it. Gaps and dead patches belong to
        their block. Roads, yards and stray weeds belong to none.
    """
    return detect_blocks(CanopyReader(to_map_file(map_file)), boundary, options)


def detect_blocks(
    reader: CanopyReader, boundary: Path | str | None = None, options: VectorFileOptions | None = None
) -> list[Block]:
    """Find the blocks of a map or an image; see `find_blocks`."""
    if boundary:
        return [
            _build_block(
                reader, block_id, outline, reader.read_canopy(OVERVIEW_CELL_METRES, OVERVIEW_CELL_COUNT, outline)
            )
            for block_id, outline in _read_boundary(Path(boundary), reader, options)
        ]
    canopy = reader.overview
    outlines = find_block_outlines(canopy, reader.footprint)
    outlines.sort(key=lambda outline: outline.centroid.x - _NORTH_WEIGHT * outline.centroid.y)
    return [
        _build_block(reader, f"B{number}", outline, canopy.crop_to_outline(outline))
        for number, outline in enumerate(outlines, 1)
    ]


def _build_block(reader: CanopyReader, block_id: str, outline: shapely.Geometry, canopy: Canopy) -> Block:
    wave = CoverSpectrum(canopy).find_wave()
    if canopy.cell_size > max(OVERVIEW_CELL_METRES, reader.source.grid.pixel_size or 0) + 1e-3:
        # The cells of a large map are too coarse for narrow rows, and may show an alias of them.
        mapped_outline = outline.intersection(reader.extent)
        square = mapped_outline.point_on_surface().buffer(_SAMPLE_METRES / 2, cap_style="square")
        sample = reader.read_canopy(OVERVIEW_CELL_METRES, OVERVIEW_CELL_COUNT, mapped_outline.intersection(square))
        fine_wave = CoverSpectrum(sample).find_wave()
        if fine_wave and 1 / abs(fine_wave) < _MIN_CELLS_PER_ROW * canopy.cell_size:
            wave = fine_wave
    if wave is None:
        return Block(block_id, outline, reader.crs)
    return Block(block_id, outline, reader.crs, get_row_direction(wave), 1 / abs(wave))


def _read_boundary(
    path: Path, reader: CanopyReader, options: VectorFileOptions | None
) -> list[tuple[str, shapely.Geometry]]:
    """Return the id and the outline in metres of each polygon of `path` that overlaps the source."""
    grid = reader.source.grid
    transform = compute_crs_transform(grid, reader.crs)
    if not (polygons := read_boundary(path, grid, options)):
        return []
    names = [name for name, _ in polygons]
    outlines = [repair_polygon(apply_affine(outline, transform)) for _, outline in polygons]
    if len(set(filter(None, names))) < len(outlines):
        outlines = shapely.get_parts(outlines)
        names = [f"B{number}" for number in range(1, len(outlines) + 1)]
    return [
        (name, outline)
        for name, outline in zip(names, remove_overlaps(list(outlines)), strict=True)
        if outline and outline.intersection(reader.extent).area > (grid.pixel_size or 0) ** 2
    ]
