"""The choice of a mosaic's frame for each ground point."""

import numpy as np

from edge_runtime.core.windows import Window
from edge_runtime.flight.camera import Camera, Intrinsics, make_nadir_rotation
from edge_runtime.flight.frame_selection import FrameSelector
from edge_runtime.flight.lattice import Lattice
from edge_runtime.flight.surface import Surface


def test_selection_in_any_window_equals_exhaustive_search():
    rng = np.random.default_rng(0)
    intrinsics = Intrinsics(np.array([[350.0, 0, 200], [0, 350, 150], [0, 0, 1]]), (300, 400))
    positions = rng.uniform((0, -60, 25), (60, 0, 35), (20, 3))
    positions[7] = positions[3]  # equal costs, as in a hover
    ranks = (np.arange(20) % 4 == 0).astype(int)
    terrain = Surface(Lattice(20.0, Window(-1, 5, -1, 5)), rng.uniform(-2, 2, (6, 6)))
    cameras = [Camera(intrinsics, position, make_nadir_rotation(rng.uniform(0, 6))) for position in positions]
    eastings = np.arange(-20.0, 80)
    northings = -eastings
    points = terrain.append_heights(np.stack(np.meshgrid(eastings, northings), axis=-1))
    costs = []
    for camera, rank in zip(cameras, ranks, strict=True):
        single_selector = FrameSelector([camera], terrain.compute_footprints([camera]), [0], terrain)
        is_visible = single_selector.select_frames(eastings, northings) == 0
        east, north, up = np.moveaxis(points - camera.position, -1, 0)
        costs.append(np.where(is_visible, np.hypot(east, north) / -up + 10 * rank, np.inf))
    expected = np.where(np.isfinite(costs).any(axis=0), np.argmin(costs, axis=0), -1)
    assert len(np.unique(expected)) > 15
    selector = FrameSelector(cameras, terrain.compute_footprints(cameras), ranks.tolist(), terrain)
    for window in Window.from_shape(expected.shape).split_tiles((13, 9)):
        rows, columns = window.slices
        actual = selector.select_frames(eastings[columns], northings[rows])
        np.testing.assert_array_equal(actual, expected[rows, columns])
