"""A map's manifest: a STAC item that describes how to assemble its tiles."""

import hashlib
import json
import math
from collections.abc import Iterable
from datetime import UTC, datetime

import rasterio
import shapely
from affine import Affine
from pydantic import ConfigDict, Field, ValidationError
from rasterio.crs import CRS
from rasterio.errors import CRSError

from edge_runtime.core.errors import InputError, MessageError
from edge_runtime.core.geodesy import apply_affine
from edge_runtime.core.scene import Grid
from edge_runtime.core.strict_model import StrictModel, format_validation_error
from edge_runtime.mapping.corrections import Corrections, read_corrections
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mapping.reading_positions import ReadingPositions, read_reading_positions
from edge_runtime.mapping.summary import Summary
from edge_runtime.mapping.unsampled_blocks import read_unsampled_blocks
from edge_runtime.mqtt.control import Serial
from edge_runtime.mqtt.tiles import Quantisation
from edge_runtime.mqtt.zones import simplify_outline

_PROJECTION_EXTENSION = "https://stac-extensions.github.io/projection/v2.0.0/schema.json"
_MAX_BLOCK_VERTEX_COUNT = 1500  # of all blocks without readings together: at most 27 kB
_MAX_BLOCK_COUNT = 200  # so that each has the vertices of an envelope
_MIN_BLOCK_TOLERANCE_PIXELS = 0.25


class TileSet(StrictModel):
    """The tiles of a map. Empty tiles are not sent.

    Attributes
    ----------
    side : int
        The width and height of a tile, in pixels.
    count : int
        The number of tiles that are sent.
    sha256 : str
        The digest of the sent tiles' digests, row by row.
    """

    side: int = Field(ge=16, le=512)
    count: int = Field(ge=0)
    sha256: str
    quantisation: Quantisation


class Manifest(StrictModel):
    """The properties of a map's STAC item from which a receiver reassembles the map."""

    model_config = ConfigDict(extra="ignore", populate_by_name=True)

    shape: tuple[int, int] = Field(alias="proj:shape")
    wkt: str | None = Field(default=None, alias="proj:wkt2")
    transform: tuple[float, float, float, float, float, float] | None = Field(default=None, alias="proj:transform")
    tiles: TileSet = Field(alias="spadmap:tiles")
    summary: Summary = Field(alias="spadmap:summary")
    serial: Serial | None = Field(default=None, alias="spadmap:serial")
    zone_parts: int = Field(default=0, ge=0, alias="spadmap:zone_parts")
    corrections: Corrections = Field(default=(), alias="spadmap:corrections")
    reading_positions: ReadingPositions = Field(
        default=(),
        alias="spadmap:reading_positions",
        description="longitude and latitude of the model's nearest readings",
    )
    unsampled_blocks: dict[str, str] = Field(
        default={},
        alias="spadmap:unsampled_blocks",
        description="the WKT of each block without readings by name, in the pixels of the map in full detail",
    )

    def build_grid(self) -> Grid:
        """Return the grid of this copy of the map. Raise MessageError if its CRS or transform is invalid."""
        pixel_size = self.summary.pixel_size and self.summary.pixel_size * self.summary.reduction
        try:
            with rasterio.Env():
                crs = CRS.from_wkt(self.wkt) if self.wkt else None
            return Grid(self.shape, crs, Affine(*self.transform) if self.transform else None, pixel_size)
        except (CRSError, InputError) as error:
            raise MessageError(f"the manifest's grid is not valid: {error}") from error


class Item(StrictModel):
    """A STAC 1.1 item. Only its `properties` are read."""

    model_config = ConfigDict(extra="ignore")

    properties: Manifest


def hash_tile_digests(digests: Iterable[bytes]) -> str:
    """Return the hexadecimal SHA-256 of the concatenated `digests`, for `TileSet.sha256`."""
    return hashlib.sha256(b"".join(digests)).hexdigest()


def encode_item(
    map_file: MapFile, summary: Summary, grid: Grid, tiles: TileSet, serial: Serial | None, zone_parts: int
) -> bytes:
    """Return the manifest of the copy of `map_file` with this `summary` and `grid`, as the JSON of a STAC item."""
    corrections = read_corrections(map_file)
    wkt = grid.crs and grid.crs.to_wkt(version="WKT2_2019")
    transform = grid.transform and grid.transform[:6]
    fields = {
        "tiles": tiles,
        "summary": summary,
        "serial": serial,
        "zone_parts": zone_parts,
        "corrections": corrections,
        "reading_positions": read_reading_positions(map_file),
        "unsampled_blocks": _encode_unsampled_blocks(map_file),
    }
    manifest = Manifest.model_validate({"shape": grid.shape, "wkt": wkt, "transform": transform, **fields})
    properties = {key: value for key, value in manifest.model_dump(mode="json", by_alias=True).items() if value}
    if serial:
        properties["spadmap:serial"] = serial.model_dump(exclude_none=True)
    if corrections:
        properties["spadmap:corrections"] = [
            correction.model_dump(mode="json", exclude_none=True) for correction in corrections
        ]
    epsg_code = grid.crs.to_epsg(confidence_threshold=100) if grid.crs else None
    # STAC requires a datetime. If captured_at is unknown, the time of sending is used.
    item_time = (summary.captured_at or datetime.now(UTC)).astimezone(UTC)
    item: dict[str, object] = {
        "type": "Feature",
        "stac_version": "1.1.0",
        "stac_extensions": [_PROJECTION_EXTENSION],
        "id": summary.id,
        "geometry": None,
        "properties": {
            "datetime": f"{item_time:%Y-%m-%dT%H:%M:%SZ}",
            "proj:code": epsg_code and f"EPSG:{epsg_code}",
            **properties,
        },
        "links": [],
        "assets": {},
    }
    corners = grid.compute_corners()
    if corners and all(math.isfinite(x + y) for x, y in corners):
        item["geometry"] = {"type": "Polygon", "coordinates": [[*corners, corners[0]]]}
        item["bbox"] = [summary.west, summary.south, summary.east, summary.north]
    return json.dumps(item, separators=(",", ":")).encode()


def _encode_unsampled_blocks(map_file: MapFile) -> dict[str, str]:
    """Return `Manifest.unsampled_blocks`, simplified so that the item stays within the limit of a message."""
    blocks = sorted(read_unsampled_blocks(map_file), key=lambda block: -block.outline.area)[:_MAX_BLOCK_COUNT]
    outlines = {}
    for name, outline in blocks:
        simplified = simplify_outline(outline, _MIN_BLOCK_TOLERANCE_PIXELS, _MAX_BLOCK_VERTEX_COUNT // len(blocks))
        scaled = apply_affine(simplified, Affine.scale(map_file.summary.reduction))
        outlines[name] = shapely.to_wkt(scaled, rounding_precision=1)
    return outlines


def decode_item(payload: bytes) -> Manifest:
    """Return the manifest in the STAC item `payload`. Raise MessageError if it is invalid."""
    try:
        return Item.model_validate_json(payload).properties
    except ValidationError as error:
        raise MessageError(f"the manifest is not valid: {format_validation_error(error)}") from None
