"""Times the commands that lead from a map to a decision, at the usual size and on large orchards."""

from pathlib import Path

import numpy as np

import spadmap
from benchmarks.commands import time_command
from benchmarks.inputs import make_temp_directory
from benchmarks.size import select_size
from edge_runtime.sensors.reflectance_file import write_reflectance
from tests.support.tree_maps import SPACING_PIXELS, write_tree_map
from trainer.simulation.orchard import simulate_orchard

ORCHARD_SHAPES = select_size([(12, 18), (40, 54)], tiny=[(6, 8)])  # in trees
TOUCHING_SIDE_COUNTS = select_size((40, 120), tiny=(4, 12))  # trees along each side
REPORT_SIDE_COUNT = select_size(150, tiny=8)
_TOUCHING_RADIUS_PIXELS = 0.525 * SPACING_PIXELS
_SPREADER_OPTIONS = {"cell": 4, "fallback": 0, "unit": "kg/ha", "rates": "90,60,30", "format": "shapefile"}


def _time_orchard_commands(directory: Path, shape: tuple[int, int]) -> None:
    image = directory / "orchard.tif"
    map_path = directory / "map.tif"
    trees = directory / "trees.geojson"
    write_reflectance(simulate_orchard(*shape).scene, image)
    spadmap.map_images(image, map_path, overwrite=True)
    jobs = {
        "plots": ([map_path], {"trees": True, "out": trees}),
        "zones": ([map_path], {"plots": trees, "out": directory / "zones.csv"}),
        "plan": ([map_path], {"count": select_size(15, tiny=3), "image": image, "out": directory / "plan.csv"}),
        "change": ([map_path, map_path], {"plots": trees, "out": directory / "change.tif"}),
        "prescribe": ([map_path], _SPREADER_OPTIONS | {"out": directory / "rx"}),
        "report": ([map_path, map_path], {"plots": trees, "out": directory / "report.html"}),
    }
    for name, (inputs, options) in jobs.items():
        time_command(f"{name}, {np.prod(shape):,} trees", name, *inputs, overwrite=True, repeats=1, **options)


def _write_large_map(path: Path, side_count: int, **options) -> Path:
    spad = np.random.default_rng(0).normal(45, 4, (side_count, side_count))
    write_tree_map(path, spad, minimum=spad.min(), maximum=spad.max(), **options)
    return path


def _time_touching_crowns(directory: Path, side_count: int) -> float:
    """Return the seconds for each crown."""
    map_path = _write_large_map(directory / "touching.tif", side_count, crown_radius=_TOUCHING_RADIUS_PIXELS)
    options = {"trees": True, "out": directory / "crowns.geojson", "overwrite": True}
    run = time_command(f"plots, {side_count**2:,} touching crowns", "plots", map_path, repeats=1, **options)
    return run.seconds / side_count**2


def _time_large_report(directory: Path) -> None:
    map_path = _write_large_map(directory / "large.tif", REPORT_SIDE_COUNT)
    trees = directory / "large-trees.geojson"
    tree_count = len(spadmap.find_trees(map_path, trees).outlines)
    time_command(
        f"report, {tree_count:,} trees", "report", map_path, plots=trees, out=directory / "large.html", repeats=1
    )


def benchmark_decisions() -> bool:
    """Time the commands that read a map, and check that a touching crown takes no longer in a larger orchard."""
    print("\nFrom a map to a decision, on simulated orchards")
    with make_temp_directory() as directory:
        for shape in ORCHARD_SHAPES:
            _time_orchard_commands(directory, shape)
        small_seconds, large_seconds = (_time_touching_crowns(directory, count) for count in TOUCHING_SIDE_COUNTS)
        _time_large_report(directory)
    return large_seconds <= small_seconds
