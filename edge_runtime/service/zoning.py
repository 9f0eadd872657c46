"""The zone table that the service sends with each map."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Literal

import shapely
from affine import Affine
from rasterio.crs import CRS

from edge_runtime.core.geodesy import convert_shapes_to_degrees
from edge_runtime.core.scene import Grid
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mqtt.control import Detail, Serial
from edge_runtime.mqtt.messages import Message, iter_map_messages
from edge_runtime.mqtt.zones import PlotOutline, simplify_outline
from edge_runtime.zones.leaf_table import measure_leaves, read_leaf_zones
from edge_runtime.zones.options import ZoneOptions
from edge_runtime.zones.plots import Plots, build_strip_zones
from edge_runtime.zones.zone_rows import ZoneRow

_MARGIN_FRACTION = 0.1  # of a map's width and height
_MIN_TOLERANCE_METRES = 0.03
_WKT_DECIMALS = 7  # of a degree: about a centimetre
_REVISION_LENGTH = 8  # hexadecimal digits
_UTM_CENTRE_TRANSFORM = Affine.translation(500_000, 5_000_000)


class ZoneTableBuilder:
    """Builds the zone table and plot outlines of each map. The plots in `options` are read once."""

    def __init__(self, options: ZoneOptions) -> None:
        self._options = options
        self.plots = Plots.from_options(options)
        self._outlines_by_crs: dict[CRS, tuple[list[PlotOutline], shapely.STRtree]] = {}

    def compute_rows(self, map_file: MapFile) -> list[ZoneRow]:
        """Return a row for each leaf of `map_file`, or for each plot that it covers."""
        zones = read_leaf_zones(map_file)
        if zones is None and self.plots and map_file.grid.compute_corners():
            _, plot_rows = self.plots.measure_zones(map_file)
            return [row for row in plot_rows if row.on_map]
        _, leaf_rows = measure_leaves(map_file, zones or [], self._options.below, self._options.reference)
        return leaf_rows

    def select_outlines(self, map_file: MapFile) -> list[PlotOutline]:
        """Return the outlines of the reference plots, and of those that a raw capture may cover once corrected."""
        if not (self.plots and map_file.summary.placement):
            return []
        outlines, spatial_index = self._get_outlines(self.plots, map_file.grid.crs)
        west, south, east, north = shapely.MultiPoint(map_file.grid.compute_corners()).bounds
        longitude_margin = _MARGIN_FRACTION * (east - west)
        latitude_margin = _MARGIN_FRACTION * (north - south)
        search_box = shapely.box(
            west - longitude_margin, south - latitude_margin, east + longitude_margin, north + latitude_margin
        )
        candidate_indices = set(spatial_index.query(search_box))
        # A receiver knows only the plots of the latest revision, and needs a reference that was flown before it.
        return [
            outline
            for index, outline in enumerate(outlines)
            if index in candidate_indices or outline.role == "reference"
        ]

    def _get_outlines(self, plots: Plots, crs: CRS) -> tuple[list[PlotOutline], shapely.STRtree]:
        """Return all plot outlines and their spatial index.

        They are cached, so that every map carries the same WKT, by which a receiver identifies a plot.
        """
        if crs not in self._outlines_by_crs:
            grid = Grid((1, 1), crs, _UTM_CENTRE_TRANSFORM)
            role: Literal["plot", "compared"] = "plot" if self._options.reference is None else "compared"
            zones = [
                *plots.build_zones(grid),
                *(zone._replace(id="") for zone in build_strip_zones(plots.strips, grid)),
            ]
            zones = [zone for zone in zones if zone.outline]
            simplified = [simplify_outline(zone.outline, _MIN_TOLERANCE_METRES) for zone in zones]
            shapes = convert_shapes_to_degrees(simplified, grid) if zones else []
            outlines = [
                PlotOutline(
                    id=zone.id,
                    wkt=shapely.to_wkt(shape, _WKT_DECIMALS),
                    role="reference" if zone.is_reference else role,
                    below=self._options.below,
                )
                for zone, shape in zip(zones, shapes, strict=True)
            ]
            digest = hashlib.sha256("".join(outline.model_dump_json() for outline in outlines).encode())
            revision = digest.hexdigest()[:_REVISION_LENGTH]
            outlines = [outline.model_copy(update={"revision": revision}) for outline in outlines]
            self._outlines_by_crs[crs] = outlines, shapely.STRtree(shapes)
        return self._outlines_by_crs[crs]

    def build_map_messages(
        self, map_file: MapFile, device: str, details: Sequence[Detail], serial: Serial
    ) -> Iterator[Message]:
        """Return the messages of `map_file` in each of `details`, with its zone table and plot outlines."""
        return iter_map_messages(
            map_file, self.compute_rows(map_file), device, details, serial, self.select_outlines(map_file)
        )
