"""The simulated season's surveys as files, with an outline for each tree."""

import numpy as np
import pytest
import shapely

from edge_runtime.core.geodesy import compute_degree_lengths
from edge_runtime.inputs.loading import open_scenes
from edge_runtime.sensors.options import InputOptions
from edge_runtime.sensors.reflectance_file import write_reflectance
from edge_runtime.zones.options import ZoneOptions
from spadmap.project.season.outlines import Outline, write_outlines
from spadmap.project.season.readings import SeasonSurvey
from tests.support.seasons import get_season, get_true_scene
from trainer.simulation.scans import simulate_leaf_scan, write_specim


@pytest.fixture(scope="package")
def surveys(tmp_path_factory):
    directory = tmp_path_factory.mktemp("season")
    season = get_season()
    half_size = 1.3 / compute_degree_lengths(season.positions[0, 1])
    boxes = shapely.box(*np.hstack([season.positions - half_size, season.positions + half_size]).T)
    plots = ZoneOptions(plots=directory / "trees.geojson", id="id")
    write_outlines(plots.plots, [Outline(f"T{number:03}", box, "tree") for number, box in enumerate(boxes, 1)])
    results = []
    for index, survey in enumerate(season.surveys):
        write_reflectance(get_true_scene(index), directory / f"{index}.tif")
        results.append(SeasonSurvey(survey.day.isoformat(), survey.day, directory / f"{index}.tif", plots))
    return results


@pytest.fixture(scope="package")
def scans(tmp_path_factory):
    """Return the true SPAD of the six leaves of each of two scans, by survey."""
    directory = tmp_path_factory.mktemp("scans")
    results = {}
    for seed, name in enumerate(("tray-a", "tray-b")):
        reflectance, _, spad = simulate_leaf_scan(seed=seed)
        write_specim(directory / name, name, reflectance)
        write_reflectance(open_scenes([directory / name], InputOptions())[0], directory / f"{name}.tif")
        results[SeasonSurvey(name, None, directory / f"{name}.tif")] = spad
    return results
