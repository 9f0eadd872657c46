"""Simulated surveys through the commands, and functions that corrupt their files, for tests and benchmarks."""

import json
from dataclasses import replace
from datetime import timedelta
from typing import NamedTuple

import cv2
import numpy as np
import shapely
import tifffile
from rasterio.warp import transform

from edge_runtime.core.position_accuracy import PositionAccuracy
from edge_runtime.inputs.loading import open_scenes
from edge_runtime.sensors.options import InputOptions
from tests.support.builders import read_rows, write_rows
from tests.support.commands import run_cli
from tests.support.mosaic_measures import PatchErrors, measure_position_errors
from tests.support.surveys import write_tree_readings
from trainer.simulation.landscape import LOCAL_CRS, Landscape
from trainer.simulation.rendering import write_survey
from trainer.simulation.survey import START_TIME, simulate_survey
from trainer.simulation.terrain import Terrain

HILLS = Terrain(hill_slope=0.15)
HILLY_CROP = Landscape("crop", HILLS)


class MosaicAccuracy(NamedTuple):
    """What a mosaic states about its positions, and its true errors."""

    accuracy: PositionAccuracy
    cautions: str
    errors: PatchErrors

    @property
    def true_error(self):
        return self.errors.compute_percentile(90)

    @property
    def stated_ratio(self):
        return self.accuracy.error / self.true_error


def write_survey_directory(directory, plan, errors=None, landscape=HILLY_CROP, seed=0):
    """Write a simulated survey to `directory`/card, and return that path."""
    write_survey(simulate_survey(landscape, plan, errors, seed), directory / "card")
    return directory / "card"


def measure_mosaic_accuracy(card_directory, landscape=HILLY_CROP, **options):
    """Run `calibrate` on a card, and compare the file with the landscape."""
    mosaic_path = card_directory.parent / "mosaic.tif"
    run_cli("calibrate", card_directory, out=mosaic_path, overwrite=True, **options)
    (scene,) = open_scenes([mosaic_path], InputOptions())
    errors = measure_position_errors(mosaic_path, landscape)
    return MosaicAccuracy(scene.metadata.position_accuracy, " | ".join(map(str, scene.metadata.cautions)), errors)


def edit_capture(card_directory, number, edit_counts):
    """Replace the pixels of each band of a simulated capture with `edit_counts(pixels, band_suffix)`."""
    for path in card_directory.glob(f"*_{number:04}_MS_*"):
        counts = tifffile.memmap(path)
        counts[:] = edit_counts(np.array(counts), path.stem.rpartition("_")[2])
        counts.flush()


def distort_capture(card_directory, number, amplitude_pixels):
    """Bend the image by a wave of random phase, as vibration does with a rolling shutter."""
    phases = np.random.default_rng(number).uniform(0, 2 * np.pi, 2)

    def bend_counts(counts, _):
        rows, columns = np.indices(counts.shape, np.float32)
        shifts = [(amplitude_pixels * np.sin(8 * rows / len(rows) + phase)).astype(np.float32) for phase in phases]
        return cv2.remap(counts, columns + shifts[0], rows + shifts[1], cv2.INTER_LINEAR, None, cv2.BORDER_REFLECT)

    edit_capture(card_directory, number, bend_counts)


def copy_capture_pixels(card_directory, source_number, target_number):
    """Give a capture another's pixels, so that it matches frames that are elsewhere."""
    edit_capture(
        card_directory,
        target_number,
        lambda _, band: tifffile.imread(next(card_directory.glob(f"*_{source_number:04}_MS_{band}.*"))),
    )


def add_radial_distortion(card_directory, number, corner_pixels):
    """Distort the image by a radial term that the tags do not state."""

    def distort_counts(counts, _):
        offsets = np.indices(counts.shape) - np.reshape(counts.shape, (2, 1, 1)) / 2
        radii = np.hypot(*offsets)
        rows, columns = np.indices(counts.shape) + corner_pixels * offsets * radii**2 / radii.max() ** 3
        positions = np.dstack([columns, rows]).astype(np.float32)
        return cv2.remap(counts, positions, None, cv2.INTER_LINEAR, None, cv2.BORDER_REFLECT)

    edit_capture(card_directory, number, distort_counts)


def measure_tree_joins(survey, directory):
    """Return the fraction of exact readings that `extract --plots` joins to their own tree, and to any other."""
    write_survey(survey, directory / "card")
    trees = write_tree_readings(survey, directory / "trees.csv")
    rows = [[row["longitude"], row["latitude"], index] for index, row in enumerate(read_rows(directory / "trees.csv"))]
    # The reading is the tree's index, so that it identifies its row in the sample table.
    readings_path = write_rows(directory / "readings.csv", ["longitude", "latitude", "spad"], rows)
    crowns_path = directory / "crowns.geojson"
    run_cli("plots", directory / "card", trees=True, out=crowns_path)
    table_path = directory / "samples.csv"
    run_cli("extract", directory / "card", samples=readings_path, plots=crowns_path, no_textures=True, out=table_path)
    features = json.loads(crowns_path.read_text())["features"]
    centres = {
        str(feature["properties"]["tree"]): shapely.geometry.shape(feature["geometry"]).centroid for feature in features
    }
    is_correct = []
    for row in read_rows(table_path):
        centre = centres[row["plot"]]
        (east,), (north,) = transform("EPSG:4326", LOCAL_CRS, [centre.x], [centre.y])
        distance = np.hypot(*(trees[round(float(row["spad"])), :2] - (east, north)))
        is_correct.append(distance < survey.landscape.tree_spacing / 3)
    return sum(is_correct) / len(trees), (len(is_correct) - sum(is_correct)) / len(trees)


def write_surveys_in_sequence(surveys, card_directory):
    """Write several surveys as one flight, with consecutive numbers and times."""
    captures = [capture for survey in surveys for capture in survey.captures]
    renumbered = [
        replace(capture, tags=capture.tags._replace(number=number, time=START_TIME + timedelta(seconds=4 * number)))
        for number, capture in enumerate(captures, 1)
    ]
    write_survey(replace(surveys[0], captures=tuple(renumbered)), card_directory)
