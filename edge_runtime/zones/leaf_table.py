"""Measures the leaves of a map as zones, from the outlines in its tags or while it is computed."""

import json
from collections.abc import Collection

import numpy as np
import shapely

from edge_runtime.core.windows import Window
from edge_runtime.features.leaves import Leaves
from edge_runtime.mapping.leaf_outlines import LEAVES_TAG, MERGED_LEAVES_TAG
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mapping.plan import MapPlan
from edge_runtime.zones.zonal_statistics import Zone, ZoneSettings, build_zone_rows, compute_zone_rows
from edge_runtime.zones.zone_diagnostics import TOUCHING_LEAVES
from edge_runtime.zones.zone_rows import ZoneRow, get_zone_table_path, write_zone_csv
from edge_runtime.zones.zone_sums import ZoneAccumulator


def read_leaf_zones(map_file: MapFile) -> list[Zone] | None:
    """Return a zone for each numbered leaf of `map_file`, or None unless it is a map of leaves on a stage."""
    with map_file.open_dataset() as dataset:
        tags = dataset.tags()
    if LEAVES_TAG not in tags:
        return None
    merged_numbers = json.loads(tags.get(MERGED_LEAVES_TAG, "[]"))
    outlines = shapely.from_wkt(np.array(json.loads(tags[LEAVES_TAG]), object))
    return _build_leaf_zones(outlines, merged_numbers)


def _build_leaf_zones(outlines: np.ndarray, merged_numbers: Collection[int]) -> list[Zone]:
    return [
        Zone(str(number), None if is_empty else outline, (TOUCHING_LEAVES(),) if number in merged_numbers else ())
        for number, (outline, is_empty) in enumerate(zip(outlines, shapely.is_empty(outlines), strict=True), 1)
    ]


def measure_leaves(
    map_file: MapFile, zones: list[Zone], threshold: float | None, reference_id: str | None
) -> tuple[list[Zone], list[ZoneRow]]:
    """Return `zones` with the leaf `reference_id` marked as the reference, and a row for each of them."""
    zones = [zone._replace(is_reference=zone.id == reference_id) for zone in zones]
    return zones, compute_zone_rows(map_file, zones, ZoneSettings(threshold, reference_id is not None))


def compute_leaf_rows(map_file: MapFile) -> list[ZoneRow]:
    """Return a row for each leaf of `map_file`, or an empty list unless it is a map of leaves."""
    return compute_zone_rows(map_file, read_leaf_zones(map_file) or [], ZoneSettings())


class LeafTableWriter:
    """Measures the `leaves` of the map of `plan` while it is computed, so that its file is not read again."""

    def __init__(self, plan: MapPlan, leaves: Leaves) -> None:
        self._zones = _build_leaf_zones(leaves.outlines, leaves.unsplit_numbers)
        threshold = ZoneSettings().resolve_unit_threshold(plan.model.card.unit)
        self._accumulator = ZoneAccumulator(
            leaves.outlines, plan.grid.shape, threshold or 0, plan.estimator.paler_bound
        )

    def add_block(self, window: Window, planes: np.ndarray) -> None:
        """Add the map's `planes` in `window` to the statistics of the leaves."""
        self._accumulator.add_block(window, planes)

    def write_table(self, map_file: MapFile) -> None:
        """Write the table beside the finished `map_file`."""
        rows = build_zone_rows(map_file, self._zones, self._accumulator.iter_measurements(), ZoneSettings())
        write_zone_csv(get_zone_table_path(map_file.path, is_leaf_table=True), rows)
