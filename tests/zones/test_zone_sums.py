"""The sums of zones that are measured in batches, against NumPy on each zone's own pixels."""

import numpy as np
import pytest
import shapely

from edge_runtime.mapping.planes import ESTIMATE
from edge_runtime.zones.zone_sums import PERCENTILES, measure_outlines
from tests.support.tree_maps import write_tree_map


def test_batched_zones_match_their_own_pixels(tmp_path):
    rng = np.random.default_rng(0)
    map_file = write_tree_map(tmp_path / "map.tif", rng.uniform(30, 50, (3, 70)))
    estimates = map_file.read()[ESTIMATE]
    rows, columns = np.indices(estimates.shape) + 0.5
    # Small zones cross the squares of the batches and the map's edge, and the large one crosses two tiles.
    circles = shapely.buffer(shapely.points(rng.uniform(0, estimates.shape[::-1], (40, 2))), rng.uniform(12, 30, 40))
    outlines = np.array([*circles, shapely.box(3.2, 3.2, 1110.2, 40.2).difference(shapely.union_all(circles[:9]))])
    with map_file.open_dataset() as dataset:
        measurements = list(measure_outlines(dataset, outlines, threshold=40, paler_bound=0))
    for outline, (sums, percentiles, is_clipped) in zip(outlines, measurements, strict=True):
        values = estimates[shapely.contains_xy(outline, columns, rows) & np.isfinite(estimates)]
        assert sums.plant_count == len(values)
        assert sums.below == np.count_nonzero(values < 40)
        assert percentiles == pytest.approx(np.percentile(values, list(PERCENTILES.values())))
        assert is_clipped == (not shapely.box(0, 0, *estimates.shape[::-1]).covers(outline))


def test_zones_without_pixels_have_no_sums(tmp_path):
    map_file = write_tree_map(tmp_path / "map.tif", np.full((2, 2), 40.0))
    outlines = np.array([None, shapely.Polygon(), shapely.box(1e20, 0, 2e20, 9)])
    with map_file.open_dataset() as dataset:
        measurements = list(measure_outlines(dataset, outlines, threshold=0, paler_bound=0))
    assert [measurement.sums.inside_count for measurement in measurements] == [0, 0, 0]
