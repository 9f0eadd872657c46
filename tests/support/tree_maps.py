"""Maps of trees on a square grid, with their tables, written directly from each tree's SPAD."""

from datetime import UTC, datetime

import numpy as np
import shapely
from affine import Affine
from rasterio.crs import CRS

from edge_runtime.core.geodesy import convert_pixels_to_degrees, convert_shapes_to_degrees
from edge_runtime.core.scene import Grid
from edge_runtime.core.windows import Window
from edge_runtime.mapping.map_file import write_map
from edge_runtime.mapping.summary import Summary
from edge_runtime.web.source import ZoneTable
from tests.support.builders import UTM_PROFILE

SPACING_PIXELS = 16
PIXEL_SIZE_METRES = 0.25
PALER_THAN = 25.0
HALF_WIDTH = 3.0
_CROWN_RADIUS_PIXELS = 6
_CLEAR_CHANGE = 5


def make_tree_grid(tree_shape, angle=0, crs=UTM_PROFILE["crs"], origin=None):
    """Return the grid of a map of `tree_shape` trees, rotated by `angle` degrees about its corner at `origin`."""
    corner = Affine.translation(*(origin or UTM_PROFILE["transform"] @ (0, 0)))
    transform = corner @ Affine.rotation(angle) @ Affine.scale(PIXEL_SIZE_METRES, -PIXEL_SIZE_METRES)
    shape = tree_shape[0] * SPACING_PIXELS, tree_shape[1] * SPACING_PIXELS
    return Grid(shape, CRS.from_user_input(crs), transform, PIXEL_SIZE_METRES)


def write_tree_map(path, spad, grid=None, day=15, crown_radius=_CROWN_RADIUS_PIXELS, **summary_fields):
    """Write the map of trees that have `spad` (row, column) on `day` of June 2026. NaN is a missing tree."""
    grid = grid or make_tree_grid(spad.shape)
    offsets = np.arange(SPACING_PIXELS) - (SPACING_PIXELS - 1) / 2
    crown = np.where(np.hypot(offsets[:, None], offsets) < crown_radius, 1, np.nan).astype(np.float32)
    estimates = np.kron(spad.astype(np.float32), crown)
    zeros = 0 * estimates
    planes = np.stack([estimates, zeros + HALF_WIDTH, zeros + (estimates < PALER_THAN), np.isfinite(estimates)])
    paler_fraction = np.mean(spad < PALER_THAN)
    fields = {
        "id": "trees",
        "source": path.stem,
        "captured_at": datetime(2026, 6, day, 12, tzinfo=UTC),
        "target": "spad",
        "unit": "SPAD",
        "ranking": False,
        "model_sha256": "0" * 64,
        "model_simulated": True,
        "radiometry": "reflectance",
        "calibration": "panel",
        "alignment_error": None,
        "placement": None,
        "width": grid.shape[1],
        "height": grid.shape[0],
        "pixel_size": grid.pixel_size,
        "support_pixels": 1,
        "pixels": int(np.isfinite(estimates).sum()),
        "cover": np.isfinite(estimates).mean(),
        "mean": np.nanmean(spad),
        "p02": np.nanpercentile(spad, 2),
        "p98": np.nanpercentile(spad, 98),
        "uncertainty": HALF_WIDTH,
        "outside_domain": paler_fraction,
        "paler": paler_fraction,
        "paler_than": PALER_THAN,
        "verdict": "ok",
        "notes": (),
    }
    summary = Summary(**fields | summary_fields)
    return write_map(path, grid, [(Window.from_shape(grid.shape), planes)], lambda: summary, paler_bound=PALER_THAN)


def get_tree_position(grid, row, column):
    """Return the longitude and latitude of the tree at the zero-based `row` and `column`."""
    return convert_pixels_to_degrees(grid, (np.array([column, row]) + 0.5) * SPACING_PIXELS)[0].tolist()


def make_tree_table(grid, spad, previous_spad=None):
    """Return the table of trees that have `spad`, with their change since `previous_spad`. Ids start at "R1-1"."""
    rows = []
    for (row_index, column_index), value in np.ndenumerate(spad):
        row = {
            "id": f"R{row_index + 1}-{column_index + 1}",
            "mean": value,
            "uncertainty": HALF_WIDTH,
            "cover": 0.8 * np.isfinite(value),
            "paler_than": PALER_THAN if value < PALER_THAN else None,
        }
        if previous_spad is not None:
            change = value - previous_spad[row_index, column_index]
            row |= {"change": change, "marked": "lost" if np.isnan(value) else "fell" * bool(change < -_CLEAR_CHANGE)}
        rows.append(row)
    centres = (np.indices(spad.shape)[::-1].reshape(2, -1).T + 0.5) * SPACING_PIXELS
    outlines = shapely.buffer(shapely.points(centres), _CROWN_RADIUS_PIXELS + 1)
    return ZoneTable(rows, convert_shapes_to_degrees(outlines, grid) if grid.crs else outlines, "tree")
