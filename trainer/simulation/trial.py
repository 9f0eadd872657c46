"""A simulated nitrogen trial in an orchard: four rates in a Latin square, with a gradient across the rows."""

import json
from pathlib import Path

import numpy as np
import shapely

from edge_runtime.io.tables.csv_output import write_csv
from edge_runtime.sensors.reflectance_file import write_reflectance
from trainer.simulation.orchard import LaterDate, simulate_orchard

# The mean SPAD at each rate in kg/ha. The response is invented, and levels off as real ones do.
SPAD_BY_RATE = {0: 31.0, 60: 39.0, 120: 44.0, 180: 46.0}
_LATIN_SQUARE = np.array([[2, 0, 3, 1], [1, 3, 0, 2], [0, 2, 1, 3], [3, 1, 2, 0]])  # indices of rates
_PLOT_SIDE_TREES = 3
_BLOCK_EFFECTS = np.array([1.5, 0.5, -0.5, -1.5])  # SPAD, for each row of plots
_TREE_SD = 2.0  # SPAD
_SAMPLE_RADIUS_METRES = 0.7


def write_trial(output_directory: Path) -> None:
    """Write the trial's orthomosaic, its plots, and the readings of the three trees on each plot's diagonal."""
    side_count = len(_LATIN_SQUARE) * _PLOT_SIDE_TREES
    tree_rows, tree_columns = np.indices((side_count, side_count)).reshape(2, -1)
    plot_rows = tree_rows // _PLOT_SIDE_TREES
    plot_columns = tree_columns // _PLOT_SIDE_TREES
    spad = np.array(list(SPAD_BY_RATE.values()))[_LATIN_SQUARE[plot_rows, plot_columns]] + _BLOCK_EFFECTS[plot_rows]
    spad += np.random.default_rng(0).normal(0, _TREE_SD, len(spad))
    changes = spad - simulate_orchard(side_count, side_count).tree_spad
    orchard = simulate_orchard(side_count, side_count, later_date=LaterDate(changes, growth_metres=0))
    write_reflectance(orchard.scene, output_directory / "trial.tif")

    is_read = tree_rows % _PLOT_SIDE_TREES == tree_columns % _PLOT_SIDE_TREES
    rows = [
        [_name_plot(plot_rows[index], plot_columns[index]), f"T{index + 1:03}", *orchard.trees[index].round(1).tolist()]
        for index in np.flatnonzero(is_read)
    ]
    header = ["plot", "tree", "easting", "northing", "spad", "radius"]
    write_csv(output_directory / "readings.csv", header, ([*row, _SAMPLE_RADIUS_METRES] for row in rows))

    grid = orchard.scene.grid
    assert grid.transform is not None
    side_pixels = grid.shape[0] // len(_LATIN_SQUARE)
    features = []
    for (row, column), rate_index in np.ndenumerate(_LATIN_SQUARE):
        west, north = grid.transform @ (column * side_pixels, row * side_pixels)
        east, south = grid.transform @ ((column + 1) * side_pixels, (row + 1) * side_pixels)
        properties = {"plot": _name_plot(row, column), "block": row + 1, "nitrogen": list(SPAD_BY_RATE)[rate_index]}
        geometry = shapely.box(west, south, east, north).__geo_interface__
        features.append({"type": "Feature", "geometry": geometry, "properties": properties})
    crs = {"type": "name", "properties": {"name": str(grid.crs)}}
    collection = {"type": "FeatureCollection", "crs": crs, "features": features}
    (output_directory / "plots.geojson").write_text(json.dumps(collection), "utf-8")


def _name_plot(row: int, column: int) -> str:
    return f"P{row + 1}{column + 1}"
