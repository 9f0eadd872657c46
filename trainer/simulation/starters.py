"""Builds the starter models from simulation alone. `make models` runs it. See docs/starters.md."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.linear_model import Ridge

from edge_runtime import __version__
from edge_runtime.core.bands import Band
from edge_runtime.features.feature_set import Feature, FeatureSet
from edge_runtime.features.mask import NDVI_LIMITS
from edge_runtime.model.card import Card, Provenance
from edge_runtime.model.starters import CANOPY_STARTERS
from edge_runtime.model.uncertainty import Interval
from edge_runtime.sensors.cameras.registry import CAMERAS
from trainer.adaptation.conversion import from_spad
from trainer.domain import fit_domain
from trainer.export.verification import export_model
from trainer.learners.estimators import BPNetwork, StandardisedRegressor
from trainer.samples.table import Measurements
from trainer.simulation.radiative import (
    PROSAIL_WAVELENGTHS,
    compute_typical_leaf_spectra,
    simulate_canopy_spectra,
    simulate_leaf_spectra,
)
from trainer.simulation.spectra import PROSPECT_GRID, PROSPECT_TABLE_PATH
from trainer.study.scores import compute_scores

TRAINING_ROW_COUNT = 5000
TEST_ROW_COUNT = 1000
SEED = 0
_DRAWN_LAST = ("rededge-dual", "sequoia")  # the order of the random draws determines each starter
_SPECTRUM_BANDS = tuple(Band(wavelength=nm) for nm in PROSAIL_WAVELENGTHS.tolist())
# Errors that are independent between bands: of the log gain, and of the offset in reflectance.
_GAIN_ERROR_SD = 0.04
_DARK_ERROR_SD = 0.002
_MEAN_SPECULAR_REFLECTANCE = 0.01  # common to all bands
# The error of a band's log gain under a light sensor. It preserves the ranking, so the domain allows for it.
_SENSOR_ERROR_SD = 0.12
# From real leaves, since the error on the simulation does not predict theirs; see docs/accuracy.md.
_LEAF_INTERVAL = Interval(estimates=(0,), half_widths=(35,))


def build_starters() -> Iterator[tuple[str, bytes]]:
    """Train each starter on simulated spectra, and yield its name and the content of its model file."""
    rng = np.random.default_rng(SEED)
    row_count = TRAINING_ROW_COUNT + TEST_ROW_COUNT
    chlorophyll = rng.gamma(2.5, 15, row_count).clip(max=110)
    background_anthocyanin = np.where(
        rng.random(row_count) < 0.2, rng.exponential(6, row_count), rng.uniform(0, 2, row_count)
    )
    leaves = Measurements(_SPECTRUM_BANDS, simulate_leaf_spectra(rng, chlorophyll, background_anthocyanin), {})
    yield _train_starter("leaf-chlorophyll", _build_feature_set(["S780 / S720"]), leaves, chlorophyll, BPNetwork(3))

    anthocyanin = rng.exponential(5, row_count).clip(max=30)
    leaves = Measurements(_SPECTRUM_BANDS, simulate_leaf_spectra(rng, chlorophyll, anthocyanin), {})
    formulas = [f"log(S780 / S{nm})" for nm in (550, 600, 670, 700, 720)]
    yield _train_starter(
        "leaf-anthocyanin", _build_feature_set(formulas), leaves, anthocyanin, BPNetwork(8, epochs=300)
    )

    chlorophyll = rng.uniform(5, 80, row_count)
    canopies = Measurements(_SPECTRUM_BANDS, simulate_canopy_spectra(rng, chlorophyll), {})
    for camera in sorted(CANOPY_STARTERS, key=lambda name: name in _DRAWN_LAST):
        bands = CAMERAS[camera]
        reflectance = canopies.compute_features(_build_feature_set([band.symbol for band in bands], bands))
        reflectance = reflectance + rng.exponential(_MEAN_SPECULAR_REFLECTANCE, row_count)
        reflectance = reflectance * rng.lognormal(0, _GAIN_ERROR_SD, reflectance.shape) + rng.normal(
            0, _DARK_ERROR_SD, reflectance.shape
        )
        measurements = Measurements(bands, reflectance.clip(0.002), {})
        # Linear in the logs, so that an error in a band's gain shifts a whole map and preserves its ranking.
        # Without blue, green only trades chlorophyll against leaf area, and real canopies do not follow it.
        names = [band.symbol for band in bands[:-1]] if len(bands) > 4 else ["red", "rededge"]
        input_bands = [band for band in bands if band.symbol in (*names, "nir")]
        inputs = _build_feature_set([f"log(nir / {name})" for name in names], input_bands)
        yield _train_starter(camera, inputs, measurements, chlorophyll, Ridge())


def _build_feature_set(formulas: Sequence[str], bands: Sequence[Band] = ()) -> FeatureSet:
    return FeatureSet(features=tuple(Feature(name=text, formula=text) for text in formulas), bands=tuple(bands))


def _train_starter(
    name: str, inputs: FeatureSet, measurements: Measurements, y: np.ndarray, learner: BaseEstimator
) -> tuple[str, bytes]:
    """Fit `learner` to all but the last `TEST_ROW_COUNT` rows, and return `name` and the model file's content."""
    channels = measurements.compute_channels(inputs)
    is_canopy = name in CANOPY_STARTERS
    x = inputs.compute_features(channels).T.astype(float)
    train_count = len(y) - TEST_ROW_COUNT
    gains = np.random.default_rng(SEED).lognormal(0, _SENSOR_ERROR_SD * is_canopy, channels.shape)
    estimator = StandardisedRegressor(learner).fit(x[:train_count], y[:train_count])
    limits = {"estimates": (0.0, float(y.max().round())), "least_ndvi": NDVI_LIMITS[0]}
    card = Card(
        target="anthocyanin" if name == "leaf-anthocyanin" else "chlorophyll",
        unit="µg/cm²",
        inputs=inputs,
        shade=is_canopy,
        nir_level=measurements.nir_level,
        subject="canopy" if is_canopy else "leaves",
        relative=name != "leaf-chlorophyll",
        domain=fit_domain(inputs, (channels * gains)[:, :train_count], np.arange(train_count)).model_copy(
            update=limits
        ),
        interval=_LEAF_INTERVAL if name == "leaf-chlorophyll" else None,
        estimate=compute_scores(y[train_count:], estimator.predict(x[train_count:])).to_validation_metrics(
            "on simulated rows only", None
        ),
        provenance=Provenance(
            software=f"spadmap {__version__}",
            table="PROSAIL" if is_canopy else "PROSPECT-D",
            table_sha256="",
            rows=train_count,
            recipe="starter",
            method=f"{'ridge' if is_canopy else 'BP network'} on band ratios",
            seed=SEED,
            simulated=True,
            starter=name,
        ),
    )
    return name, export_model(estimator, x[:train_count], card)


if __name__ == "__main__":
    for starter, content in build_starters():
        Path(sys.argv[1], f"{starter}.onnx").write_bytes(content)
    leaves = compute_typical_leaf_spectra(from_spad(PROSPECT_GRID[1]))[np.isin(PROSAIL_WAVELENGTHS, PROSPECT_GRID[0])]
    np.savetxt(PROSPECT_TABLE_PATH, leaves, "%.4f", ",")
