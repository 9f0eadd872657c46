"""Simulated trees of known SPAD, and models of each type that are trained on healthy trees only."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from affine import Affine
from sklearn.ensemble import RandomForestRegressor
from sklearn.svm import SVR

from edge_runtime.mapping.map_file import MapFile
from edge_runtime.model.file import deserialise_model, serialise_model
from edge_runtime.model.model import Model
from tests.support.builders import MAVIC_BANDS, make_feature_set, make_model_card, write_file, write_raster, write_rows
from tests.support.commands import run_cli
from tests.support.fields import MAVIC_BAND_NAMES, NORTH, WEST
from trainer.adaptation.adapt import adapt_model
from trainer.domain import add_domain_limits, fit_domain
from trainer.export.verification import export_model
from trainer.learners.estimators import StandardisedRegressor
from trainer.learners.pls import PLSR
from trainer.samples.table import Measurements, read_sample_table
from trainer.simulation.spectra import compute_leaf_reflectance, compute_soil_reflectance

MODEL_TYPES = ("linear", "forest", "kernel", "adapted")
READING_RANGE = (35, 55)
WAVELENGTHS = np.array([band.centre for band in MAVIC_BANDS])
TREE_GRID = (5, 6)
TREE_COUNT = TREE_GRID[0] * TREE_GRID[1]
PIXEL_SIZE = 0.1
# Approximate PROSAIL canopies of 10, 6, 3, 2, 1 and 0.5 µg/cm² of chlorophyll.
CHLOROTIC_CANOPIES = np.array(
    [
        [0.147, 0.047, 0.38, 0.466],
        [0.18, 0.077, 0.41, 0.466],
        [0.215, 0.136, 0.435, 0.466],
        [0.26, 0.178, 0.445, 0.466],
        [0.327, 0.255, 0.455, 0.466],
        [0.377, 0.326, 0.46, 0.466],
    ]
)
_SPACING_PIXELS = 30
_CROWN_RADIUS_PIXELS = 10


@cache
def build_model(model_type, card_format=3):
    """Return a model file. With `card_format=2` its card has no pallor scale, like a stored one."""
    if card_format == 2:
        file = deserialise_model(build_model(model_type))
        domain = file.card.domain.model_copy(update={"pallor": None})
        return serialise_model(file.graph, file.card.model_copy(update={"format": 2, "domain": domain}))
    rng = np.random.default_rng(0)
    spad = np.linspace(*READING_RANGE, 20 if model_type == "adapted" else 120)
    reflectance = compute_leaf_reflectance(WAVELENGTHS, spad) * rng.normal(1, 0.01, (len(MAVIC_BANDS), len(spad)))
    if model_type == "adapted":
        with TemporaryDirectory() as directory:
            path = write_rows(
                Path(directory, "readings.csv"), ["spad", *MAVIC_BAND_NAMES], np.vstack([spad, reflectance]).T
            )
            return adapt_model(Model.load("mavic3m"), read_sample_table(path, "mavic3m"), "spad")[0]
    # The forest reads no red edge, so its evidence is in bands that are not the model's.
    formulas = ("GNDVI", "NDVI") if model_type == "forest" else ("NDRE", "GNDVI", "NDVI")
    inputs = make_feature_set(*formulas)
    measurements = Measurements(MAVIC_BANDS, reflectance, {})
    features = measurements.compute_features(inputs).T
    learners = {
        "linear": PLSR(2),
        "forest": RandomForestRegressor(10, random_state=0),
        "kernel": StandardisedRegressor(SVR(C=10, gamma=0.3)),  # it returns to its mean far from its data
    }
    domain = fit_domain(inputs, measurements.compute_channels(inputs), np.arange(len(spad)))
    model_card = make_model_card(inputs, features, domain=add_domain_limits(domain, inputs, measurements, spad))
    return export_model(learners[model_type].fit(features, spad), features, model_card)


def write_trees(path, spad, reflectance_by_tree=None):
    """Write an orchard whose trees have `spad`, or the reflectance given for their index."""
    rows, columns = np.indices(np.multiply(TREE_GRID, _SPACING_PIXELS))
    tree_indices = rows // _SPACING_PIXELS * TREE_GRID[1] + columns // _SPACING_PIXELS
    offsets = np.array([rows, columns]) % _SPACING_PIXELS - _SPACING_PIXELS / 2
    spectra = compute_leaf_reflectance(WAVELENGTHS, np.asarray(spad, float))
    for index, reflectance in (reflectance_by_tree or {}).items():
        spectra[:, index] = reflectance
    is_crown = np.hypot(*offsets) < _CROWN_RADIUS_PIXELS
    values = np.where(is_crown, spectra[:, tree_indices], compute_soil_reflectance(WAVELENGTHS)[:, None, None])
    values *= np.random.default_rng(0).normal(1, 0.01, values.shape)
    transform = Affine(PIXEL_SIZE, 0, WEST, 0, -PIXEL_SIZE, NORTH)
    return write_raster(path, values.astype(np.float32), MAVIC_BAND_NAMES, transform=transform)


def write_tree_plots(path):
    """Write a circle around each tree. Its id is the tree's index, and its `line` the tree's row."""
    spacing = _SPACING_PIXELS * PIXEL_SIZE
    rows = [
        [index, WEST + (column + 0.5) * spacing, NORTH - (row + 0.5) * spacing, spacing / 2, row]
        for index, (row, column) in enumerate(np.ndindex(TREE_GRID))
    ]
    return write_rows(path, ["id", "x", "y", "radius", "line"], rows)


def map_image(image_path, model_type, **options):
    """Map `image_path` with a model of `model_type`, or with a starter if that is None, and return the `MapFile`."""
    if model_type:
        options["model"] = write_file(build_model(model_type), image_path.with_name("model.onnx"))
    output_path = image_path.with_name("map.tif")
    run_cli("map", image_path, light="panel", camera="mavic3m", out=output_path, overwrite=True, **options)
    return MapFile.open(output_path)
