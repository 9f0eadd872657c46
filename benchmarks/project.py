"""Times a project of a large simulated orchard: the first date, its readings, later dates, and an idle update."""

import time
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import numpy as np

from benchmarks.commands import time_command
from benchmarks.inputs import make_temp_directory
from benchmarks.size import select_size
from edge_runtime.core.resampling import downsample_scene
from edge_runtime.core.scene import ArrayScene
from edge_runtime.sensors.reflectance_file import write_reflectance
from spadmap.project import Project
from tests.support.builders import read_rows, read_scene, write_rows
from trainer.simulation.orchard import Orchard, simulate_orchard

TILE_COUNTS = select_size((5, 8), tiny=(1, 1))
DATE_COUNT = select_size(4, tiny=2)
MAX_IDLE_UPDATE_RATIO = 2  # of an update with nothing new, to `--help`
_TREES_PER_TILE = select_size((25, 20), tiny=(6, 8))
_PIXEL_SIZE_METRES = 0.24
_NOISE_SD = 0.01  # relative, so that no two dates have equal pixels
_READING_TREE_STEP = select_size(25, tiny=4)
_SMALL_ORCHARD_SHAPE = select_size((12, 16), tiny=(4, 4))  # in trees
_SMALL_PLAN_COUNT = 12


def write_season(directory: Path, orchard: Orchard, tile_counts: tuple[int, int], date_count: int) -> list[Path]:
    """Write `orchard`, repeated `tile_counts` times, as the mosaics of `date_count` days, and return their paths."""
    tile = downsample_scene(orchard.scene, _PIXEL_SIZE_METRES)
    values = np.tile(read_scene(tile), (1, *tile_counts))
    grid = replace(tile.grid, shape=values.shape[1:])
    rng = np.random.default_rng(0)
    paths = [directory / f"day-{day}.tif" for day in range(date_count)]
    for day, path in enumerate(paths):
        metadata = replace(tile.metadata, captured_at=tile.metadata.captured_at + timedelta(days=day))
        write_reflectance(ArrayScene(values * rng.normal(1, _NOISE_SD, grid.shape), tile.bands, grid, metadata), path)
    return paths


def _time_wait_for_map(directory: Path) -> None:
    """Print the time from a saved reading to the new map, in a process that stays open as the app's does."""
    orchard = simulate_orchard(*_SMALL_ORCHARD_SHAPE)
    write_reflectance(orchard.scene, directory / "small.tif")
    readings = directory / "small.csv"
    orchard.write_readings(readings, len(orchard.trees) // _SMALL_PLAN_COUNT)
    *earlier_rows, last_row = read_rows(readings)
    project = Project.open(directory / "small", create=True)
    project.add([directory / "small.tif", write_rows(readings, list(last_row), map(dict.values, earlier_rows))])
    project.update()
    project.add([write_rows(readings, list(last_row), [last_row.values()])])
    start_times = {}
    project.update(lambda progress: start_times.setdefault(progress.step, time.perf_counter()))
    # The step "zones" starts once the map is in place.
    seconds = start_times["zones"] - min(start_times.values())
    print(f"  {f'from a saved reading to the map, {len(orchard.trees)} trees':58} {seconds:7.2f} s")


def benchmark_project(tile_counts: tuple[int, int] = TILE_COUNTS, date_count: int = DATE_COUNT) -> bool:
    """Check that an update with nothing new takes about as long as starting the command."""
    print(f"\nA project of {np.prod([*tile_counts, *_TREES_PER_TILE]):,} simulated trees on {date_count} dates")
    orchard = simulate_orchard(*_TREES_PER_TILE)
    with make_temp_directory() as directory:
        first_mosaic, *later_mosaics = write_season(directory, orchard, tile_counts, date_count)
        readings = directory / "readings.csv"
        orchard.write_readings(readings, _READING_TREE_STEP)
        project = directory / "project"
        time_command("add the first date", "project", "add", project, first_mosaic, repeats=1)
        time_command("add its readings", "project", "add", project, readings, repeats=1)
        time_command(f"add {len(later_mosaics)} more dates", "project", "add", project, *later_mosaics, repeats=1)
        update = time_command("update with nothing new", "project", "update", project, repeats=5)
        start = time_command("--help", "--help", repeats=5)
        _time_wait_for_map(directory)
    return update.seconds <= MAX_IDLE_UPDATE_RATIO * start.seconds
