"""A simulated trial whose plots are numbered back and forth, so that a plot's number is not its position in a file."""

import numpy as np
import shapely
from affine import Affine
from rasterio.crs import CRS

from edge_runtime.core.scene import Grid
from edge_runtime.io.tables.text_table import TextTable
from tests.support.builders import write_rows

ROW_COUNT = 4
COLUMN_COUNT = 6
PLOT_PITCH = 6.0
WEST = 500_000.0
NORTH = 4_600_000.0
GRID = Grid((240, 360), CRS.from_epsg(32615), Affine(0.1, 0, WEST, 0, -0.1, NORTH))

# In the order of the plot file.
ROWS, COLUMNS = (indices.ravel().tolist() for indices in np.mgrid[1 : ROW_COUNT + 1, 1 : COLUMN_COUNT + 1])
PLOT_NUMBERS = [
    (row - 1) * COLUMN_COUNT + (column if row % 2 else COLUMN_COUNT + 1 - column)
    for row, column in zip(ROWS, COLUMNS, strict=True)
]
ROW_NUMBERS = list(range(1, len(PLOT_NUMBERS) + 1))
EASTINGS = [WEST + PLOT_PITCH * (column - 0.5) for column in COLUMNS]
NORTHINGS = [NORTH - PLOT_PITCH * (row - 0.5) for row in ROWS]
OUTLINES = shapely.to_wkt(shapely.buffer(shapely.points(EASTINGS, NORTHINGS), 2.5, cap_style="square")).tolist()


def make_table(path, columns):
    """Return a TextTable of `columns`, which maps each column name to its values."""
    rows = [list(map(str, row)) for row in zip(*columns.values(), strict=True)]
    return TextTable(path, list(columns), rows, list(range(2, len(rows) + 2)))


def write_columns(path, columns):
    """Write `columns`, which maps each column name to its values, as CSV."""
    return write_rows(path, list(columns), zip(*columns.values(), strict=True))


def select_rows(columns, indices):
    return {name: [values[index] for index in indices] for name, values in columns.items()}


def sort_rows(columns, column_name):
    return select_rows(columns, np.argsort(columns[column_name], kind="stable"))
