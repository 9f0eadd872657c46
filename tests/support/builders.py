"""Builders of small models, scenes, rasters and CSV files."""

import csv

import numpy as np
import rasterio
from affine import Affine
from sklearn.ensemble import RandomForestRegressor

from edge_runtime.core.scene import ArrayScene, Grid, SceneMetadata
from edge_runtime.core.windows import Window
from edge_runtime.features.feature_set import Feature, FeatureSet
from edge_runtime.features.texture import TextureSettings, get_default_grey_range
from edge_runtime.mapping.mapper import compute_map_block
from edge_runtime.mapping.options import MapOptions
from edge_runtime.mapping.plan import plan_map
from edge_runtime.model.card import Card, Provenance, ValidationMetrics
from edge_runtime.model.domain import Domain
from edge_runtime.model.file import deserialise_model
from edge_runtime.model.model import Model
from edge_runtime.model.uncertainty import Interval
from edge_runtime.sensors.cameras.registry import CAMERAS
from trainer.export.verification import export_model
from trainer.learners.pls import PLSR
from trainer.samples.table import Measurements
from trainer.simulation.spectra import compute_leaf_reflectance

MAVIC_BANDS = CAMERAS["mavic3m"]
UTM_PROFILE = {"crs": "EPSG:32645", "transform": Affine(0.06, 0, 500_000, 0, -0.06, 4_600_000)}


def make_feature_set(*formulas, bands=MAVIC_BANDS):
    """Return a FeatureSet of `formulas`, each named by its own text."""
    texture = TextureSettings(ranges={band.symbol: get_default_grey_range(band.centre) for band in bands})
    return FeatureSet(features=[Feature(name=text, formula=text) for text in formulas], bands=bands, texture=texture)


def make_model_card(inputs, x, **fields):
    """Return a model card whose domain is the range of `x` (row, feature). `fields` override the defaults."""
    defaults = {
        "target": "spad",
        "unit": "SPAD",
        "shade": True,
        "domain": Domain(low=x.min(axis=0).tolist(), high=x.max(axis=0).tolist()),
        "estimate": ValidationMetrics(r2=0.9, rmse=2, mae=1.5, bias=0, rpd=3, interval=3.3, validation="none"),
        "interval": Interval(estimates=[0], half_widths=[3.25]),
        "provenance": Provenance(
            software="test", table="t", table_sha256="", rows=len(x), recipe="", method="", seed=0
        ),
    }
    return Card(inputs=inputs, **(defaults | fields))


def export_estimator(estimator, x):
    """Return the model file of a fitted `estimator`, with a placeholder formula for each column of `x`."""
    inputs = make_feature_set(*(f"nir + {index}" for index in range(x.shape[1])))
    return export_model(estimator, x, make_model_card(inputs, x))


def make_identity_model(formula, bands=MAVIC_BANDS, low=-1e3, high=1e3, **fields):
    """Return a model file whose prediction is the value of `formula`, with a domain from `low` to `high`."""
    x = np.linspace(-1, 1, 5)[:, None]
    inputs = make_feature_set(formula, bands=bands)
    model_card = make_model_card(inputs, x, domain=Domain(low=[low], high=[high]), **fields)
    return export_model(PLSR(1).fit(x, x[:, 0]), x, model_card)


def make_forest_model(*formulas, bands=MAVIC_BANDS, **fields):
    """Return the model file of a random forest fitted to simulated leaves. Its texture features are random."""
    row_count = 200
    rng = np.random.default_rng(0)
    inputs = make_feature_set(*formulas, bands=bands)
    spad = rng.uniform(15, 60, row_count)
    wavelengths = np.array([band.centre for band in bands])
    reflectance = compute_leaf_reflectance(wavelengths, spad) * rng.normal(1, 0.05, (len(bands), row_count))
    textures = {channel: rng.uniform(0, 8, row_count) for channel in inputs.texture_channels}
    x = Measurements(bands, reflectance, textures).compute_features(inputs).T
    forest = RandomForestRegressor(20, max_features=1, random_state=0).fit(x, spad)
    return export_model(forest, x, make_model_card(inputs, x, **fields))


def write_file(content, path):
    """Write the bytes `content` to `path`, and return `path`."""
    path.write_bytes(content)
    return path


def make_scene(values, bands=MAVIC_BANDS, pixel_size=None, **metadata):
    """Return a scene of `values` (band, row, column) without a georeference."""
    scene_metadata = SceneMetadata(
        **({"source": "test", "radiometry": "reflectance", "calibration": "test"} | metadata)
    )
    return ArrayScene(np.asarray(values), bands, Grid(np.shape(values)[1:], pixel_size=pixel_size), scene_metadata)


def map_scene(scene, model_bytes, **settings):
    """Return the four planes of the scene's map, computed in one window. `settings` are MapOptions fields."""
    plan = plan_map(scene, Model(deserialise_model(model_bytes)), MapOptions(**settings))
    return compute_map_block(plan, Window.from_shape(plan.grid.shape)).planes


def read_scene(scene):
    """Return all of the scene's values as (band, row, column)."""
    return scene.read_window(Window.from_shape(scene.grid.shape), range(len(scene.bands)))


def write_raster(path, values, band_names=None, **profile):
    """Write `values` (band, row, column) as a GeoTIFF, and return `path`. `profile` overrides UTM_PROFILE."""
    band_count, height, width = values.shape
    with rasterio.open(
        path, "w", "GTiff", width, height, band_count, dtype=values.dtype, **(UTM_PROFILE | profile)
    ) as dataset:
        dataset.write(values)
        if band_names:
            dataset.descriptions = band_names
    return path


def read_raster(path):
    """Return all of a raster's values as (band, row, column)."""
    with rasterio.open(path) as dataset:
        return dataset.read()


def write_rows(path, header, rows):
    """Write `header` and `rows` as CSV, and return `path`."""
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def read_rows(path):
    """Return the rows of a CSV file as dicts."""
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def get_float_column(rows, column_name):
    """Return a column of `rows` as floats, with NaN for empty cells."""
    return np.array([row[column_name] or "nan" for row in rows], float)
