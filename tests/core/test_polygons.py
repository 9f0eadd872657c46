"""Rasterisation of polygons."""

import numpy as np
import pytest
import shapely

from edge_runtime.core.polygons import rasterise_polygon
from edge_runtime.core.windows import Window


@pytest.mark.parametrize("seed", range(20))
def test_rasterised_pixels_match_geos(seed):
    rng = np.random.default_rng(seed)
    window = Window(5, 45, -10, 50)
    discs = shapely.buffer(shapely.points(rng.uniform(-20, 70, (12, 2))), rng.uniform(2, 25, 12), quad_segs=2)
    outline = shapely.union_all(discs[:8]) - shapely.union_all(shapely.buffer(discs[8:], -1.5))
    rows, columns = np.mgrid[window.slices] + 0.5
    np.testing.assert_array_equal(rasterise_polygon(outline, window), shapely.contains_xy(outline, columns, rows))


def test_shared_edge_through_pixel_centres_assigns_each_pixel_once():
    quarters = [shapely.box(x, y, x + 4.5, y + 4.5) for x in (0, 4.5) for y in (0, 4.5)]
    assert (sum(rasterise_polygon(quarter, Window(0, 9, 0, 9)) for quarter in quarters) == 1).all()
