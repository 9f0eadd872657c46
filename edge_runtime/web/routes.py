"""The viewer's routes. They are read-only, and look maps and files up in the source: no request text is a path."""

import gzip
import json
import logging
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from http import HTTPStatus
from itertools import islice
from typing import Annotated, Any

from cachetools import LRUCache, cached
from fastapi import APIRouter, Depends, HTTPException, Query, Response
from fastapi.responses import FileResponse
from pydantic import FiniteFloat

from edge_runtime.core.errors import SpadmapError
from edge_runtime.io.file_signature import find_file_signature
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.web.descriptions import describe_entry, describe_extent, describe_map, describe_pixel, describe_zones
from edge_runtime.web.projection import MAX_ZOOM, GridProjection, TileIndex
from edge_runtime.web.search import matches_search
from edge_runtime.web.source import MapContent, MapNotFoundError, MapSource, compute_version
from edge_runtime.web.tiles import GroundPicture, render_map_tile

log = logging.getLogger(__name__)

_MAX_ENTRY_COUNT = 100_000
_MAX_UTC_OFFSET_MINUTES = 24 * 60
_MAX_COLOUR_VALUE = 1e30  # within float32
_CACHED_MAP_COUNT = 32
_CACHED_RESPONSE_BYTES = 64 * 2**20
_CACHE_ENTRY_BYTES = 500  # approximately, so that empty tiles also count
_GZIP_LEVEL = 3
_IMMUTABLE_HEADERS = {"Cache-Control": "private, max-age=604800, immutable"}

MapId = Annotated[str, Query(alias="id")]
ColourValue = Annotated[FiniteFloat, Query(ge=-_MAX_COLOUR_VALUE, le=_MAX_COLOUR_VALUE)]
TileCoordinate = Annotated[int, Query(ge=-(2**MAX_ZOOM), le=2 ** (MAX_ZOOM + 1))]


def _parse_tile_index(
    zoom: Annotated[int, Query(ge=0, le=MAX_ZOOM)], x: TileCoordinate, y: TileCoordinate
) -> TileIndex:
    return TileIndex(zoom, x, y)


Tile = Annotated[TileIndex, Depends(_parse_tile_index)]


def build_viewer_router(source: MapSource) -> APIRouter:
    """Return the routes under ``/viewer``, which show the maps of `source`."""
    routes = _ViewerRoutes(source)
    router = APIRouter(prefix="/viewer")
    handlers: dict[str, Callable[..., Response]] = {
        "/state": routes.get_state,
        "/maps": routes.list_maps,
        "/map": routes.get_map,
        "/zones": routes.get_zones,
        "/value": routes.get_value,
        "/tile": routes.get_map_tile,
        "/ground-tile": routes.get_ground_tile,
        "/download": routes.download_file,
    }
    for path, handler in handlers.items():
        router.add_api_route(path, handler)
    return router


def _get_cache_key(content: MapContent) -> tuple[str, str]:
    return content.entry.id, content.version


def _get_ground_version(content: MapContent) -> str:
    """Return a key of the ground picture's own, so that its tiles stay valid when only the map or the zones change."""
    return compute_version(
        content.ground_path, find_file_signature(content.ground_path), _get_full_size(content.map_file)
    )


def _cache_results[Result](
    function: Callable[[MapContent], Result], get_key: Callable[[MapContent], Hashable] = _get_cache_key
) -> Callable[[MapContent], Result]:
    """Return `function` with a cache of its results for the latest maps. Concurrent calls compute a result once."""
    return cached(LRUCache(_CACHED_MAP_COUNT), key=get_key, condition=threading.Condition())(function)


class _ViewerRoutes:
    def __init__(self, source: MapSource) -> None:
        self._source = source
        self._get_projection = _cache_results(
            lambda content: GridProjection(content.map_file.grid, _get_full_size(content.map_file))
        )
        self._get_ground = _cache_results(_open_ground_picture, _get_ground_version)
        self._get_zones_body = _cache_results(self._encode_zones)
        tile_cache: LRUCache[Hashable, bytes | None] = LRUCache(
            _CACHED_RESPONSE_BYTES, lambda image: _CACHE_ENTRY_BYTES + len(image or b"")
        )
        self._get_tile_image = cached(tile_cache, key=lambda key, _: key, condition=threading.Condition())(
            lambda _, render: render()
        )

    def get_state(self, map_id: Annotated[str | None, Query(alias="id")] = None) -> Response:
        """Return the source's state, with the version of the map `map_id`, which is None if it does not exist."""
        state = self._source.get_state()
        map_version = None
        if map_id is not None:
            with suppress(MapNotFoundError):
                map_version = self._source.open_map(map_id).version
        statuses = [status._asdict() for status in state.statuses]
        return _build_json_response(
            state._asdict() | {"title": self._source.title, "statuses": statuses, "map_version": map_version}
        )

    def list_maps(
        self,
        count: Annotated[int, Query(ge=1, le=_MAX_ENTRY_COUNT)],
        search: str = "",
        utc_offset: Annotated[int, Query(ge=-_MAX_UTC_OFFSET_MINUTES, le=_MAX_UTC_OFFSET_MINUTES)] = 0,
    ) -> Response:
        """Return the first `count` maps that match `search`, and whether there are more."""
        matches = (entry for entry in self._source.iter_entries() if matches_search(entry, search, utc_offset))
        entries = list(islice(matches, count + 1))
        return _build_json_response(
            {"maps": [describe_entry(entry) for entry in entries[:count]], "has_more": len(entries) > count}
        )

    def get_map(self, map_id: MapId) -> Response:
        content = self._source.open_map(map_id)
        description = describe_map(content, self._get_projection(content))
        ground = self._get_ground(content)
        description["ground"] = ground and describe_extent(ground.projection) | {
            "version": _get_ground_version(content)
        }
        return _build_json_response(description)

    def get_zones(self, map_id: MapId) -> Response:
        body = self._get_zones_body(self._source.open_map(map_id))
        return Response(body, media_type="application/json", headers={"Content-Encoding": "gzip"})

    def get_value(
        self,
        map_id: MapId,
        longitude: Annotated[FiniteFloat, Query(ge=-360, le=360)],
        latitude: Annotated[FiniteFloat, Query(ge=-90, le=90)],
    ) -> Response:
        content = self._source.open_map(map_id)
        pixel = self._get_projection(content).find_pixel(longitude, latitude)
        return _build_json_response(describe_pixel(content.map_file, pixel))

    def get_map_tile(self, map_id: MapId, version: str, tile: Tile, low: ColourValue, high: ColourValue) -> Response:
        content = self._source.open_map(map_id)
        projection = self._get_projection(content)
        has_ground = content.ground_path is not None
        image = self._get_tile_image(
            (_get_cache_key(content), tile, low, high),
            lambda: render_map_tile(content.map_file, projection, tile, (low, high), is_over_ground=has_ground),
        )
        return _build_tile_response(image, "image/png", is_current=version == content.version)

    def get_ground_tile(self, map_id: MapId, version: str, tile: Tile) -> Response:
        content = self._source.open_map(map_id)
        ground = self._get_ground(content)
        ground_version = _get_ground_version(content)
        image = self._get_tile_image((ground_version, tile), lambda: ground.render_tile(tile)) if ground else None
        return _build_tile_response(image, "image/webp", is_current=version == ground_version)

    def download_file(self, map_id: MapId, label: str) -> Response:
        path = self._source.open_map(map_id).downloads.get(label)
        if path is None or not path.is_file():
            raise HTTPException(HTTPStatus.NOT_FOUND, f"the map {map_id!r} has no download {label!r}")
        return FileResponse(path, media_type="application/octet-stream", filename=path.name)

    def _encode_zones(self, content: MapContent) -> bytes:
        zones = describe_zones(self._source.read_zones(content.entry.id), self._get_projection(content))
        return gzip.compress(_encode_json(zones), _GZIP_LEVEL)


def _open_ground_picture(content: MapContent) -> GroundPicture | None:
    if not content.ground_path:
        return None
    try:
        return GroundPicture(content.ground_path, _get_full_size(content.map_file))
    except SpadmapError as error:
        log.warning("the map is shown without the picture of the ground: %s", error)
        return None


def _get_full_size(map_file: MapFile) -> tuple[int, int]:
    """Return the width and height in full-detail pixels, so that a view stays valid when a coarse copy is replaced."""
    row_count, column_count = map_file.grid.shape
    return column_count * map_file.summary.reduction, row_count * map_file.summary.reduction


def _encode_json(value: Any) -> bytes:
    """Return `value` as ASCII JSON, which can also represent a file name that is not valid Unicode."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()


def _build_json_response(value: Any) -> Response:
    return Response(_encode_json(value), media_type="application/json")


def _build_tile_response(image: bytes | None, media_type: str, *, is_current: bool) -> Response:
    """Return `image`, or an empty response for None. A browser may keep it if its URL names the current version."""
    headers = _IMMUTABLE_HEADERS if is_current else None
    if image is None:
        return Response(status_code=HTTPStatus.NO_CONTENT, headers=headers)
    return Response(image, media_type=media_type, headers=headers)
