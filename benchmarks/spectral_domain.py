"""Compares the domain test by T² and Q with the test by ranges and an ellipsoid, on the real tables and cubes."""

from collections import defaultdict
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from benchmarks.inputs import require_real_data
from benchmarks.size import select_size
from edge_runtime.core.bands import Band
from edge_runtime.features.feature_set import Feature, FeatureSet
from edge_runtime.features.scatter import Scatter
from edge_runtime.features.spectra import Smoothing
from edge_runtime.inputs.loading import open_scenes
from edge_runtime.model.domain import DomainTest
from edge_runtime.sensors.options import InputOptions
from tests.support import real_tables as real
from tests.support.builders import read_scene
from tests.support.commands import SHARED_DATA_DIRECTORY
from trainer.domain import fit_domain, fit_ellipsoid_domain
from trainer.folds import make_k_fold_splits
from trainer.simulation.spectra import compute_soil_reflectance

_FAMILIES = {
    "bands": ["R{0}"],
    "bands+derivative": ["S{0}", "D{0}"],
    "snv": ["SNV{0}"],
    "log-derivative": ["D{0} / S{0}"],
}
_TABLE_NAMES = ("angers", "pine", "arctic", "grass", "tomato")
_INLIER_NAMES = ("held out", "own pixels")
_REAL_OUTLIER_NAMES = ("lesion", "ice", "kernel", "other table", "palest")
_SIMULATED_OUTLIER_NAMES = ("soil", "shift", "spike", "step")
_WAVELENGTHS = np.arange(445, 935, 5)
_SUPPORT_SHAPE = (5, 5)
_PATCH_SIZE = 12  # pixels a side, of a training row from the sorghum leaf


class Spectra(NamedTuple):
    """Reflectance as (band, sample), at `wavelengths` in nm."""

    wavelengths: np.ndarray
    values: np.ndarray

    def select_samples(self, indices) -> Spectra:
        """Return the samples at `indices`."""
        return Spectra(self.wavelengths, self.values[:, indices])


def _read_cube(relative_path, **options):
    """Return the wavelengths and the (band, row, column) reflectance of a real cube, from 430 to 1,000 nm."""
    (scene,) = open_scenes([SHARED_DATA_DIRECTORY / "lab" / relative_path], InputOptions(**options))
    wavelengths = np.array([band.centre for band in scene.bands])
    is_used = (wavelengths > 430) & (wavelengths < 1000)
    return wavelengths[is_used], read_scene(scene)[is_used]


def _average_over_support(wavelengths, values, mask) -> Spectra:
    """Return every fifth pixel of `mask`, averaged over its neighbours in `mask` as in a map."""
    counts = cv2.blur(mask.astype(np.float32), _SUPPORT_SHAPE)[mask]
    means = [cv2.blur(np.where(mask, band, 0), _SUPPORT_SHAPE)[mask] / counts for band in values]
    return Spectra(wavelengths, np.array(means)[:, ::5])


@cache
def _load_cube_spectra() -> dict[str, Spectra]:
    """Return the sorghum leaf's green patches, its green pixels and its lesion, and the pixels of ice and kernels."""
    wavelengths, leaf = _read_cube("cube-sorghum-leaf/leaf.hdr")
    green, red = (cv2.blur(leaf[np.abs(wavelengths - nm).argmin()], _SUPPORT_SHAPE) for nm in (550, 670))
    is_green = green > 1.3 * red
    rows, columns = np.indices(is_green.shape) // _PATCH_SIZE
    patch_labels = np.where(is_green, rows * is_green.shape[1] + columns + 1, 0)
    labels = np.flatnonzero(np.bincount(patch_labels.ravel())[1:] > _PATCH_SIZE**2 / 3) + 1
    spectra = {
        "patches": Spectra(
            wavelengths, np.transpose([leaf[:, patch_labels == label].mean(axis=1) for label in labels])
        ),
        "own pixels": _average_over_support(wavelengths, leaf, is_green),
        "lesion": _average_over_support(wavelengths, leaf, green < red),
    }
    directory = SHARED_DATA_DIRECTORY / "lab/cube-plantcv-kernel"
    references = {name: directory / f"{name}_reference_crop.raw" for name in ("white", "dark")}
    cubes = {
        "ice": _read_cube("cube-specim-fx10-ice/capture/ice.hdr"),
        "kernel": _read_cube("cube-plantcv-kernel/4-22-22_right_same_B73_top_00.raw", **references),
    }
    return spectra | {
        name: _average_over_support(*cube, np.isfinite(cube[1]).all(axis=0)) for name, cube in cubes.items()
    }


def _load_table_spectra(name) -> Spectra:
    measurements = real.read_real_table(name).measurements
    return Spectra(np.array([band.centre for band in measurements.bands]), measurements.reflectance)


def _simulate_faults(spectra: Spectra) -> dict[str, Spectra]:
    """Return `spectra` with 30 % of soil, a shift of 10 nm, a spike of 0.1, and a step of 15 %."""
    rng = np.random.default_rng(0)
    wavelengths, values = spectra
    positions = rng.integers(110, 156, values.shape[1]) * 5
    spike_radius = max(3, np.diff(wavelengths).mean() / 2)
    faults = {
        "soil": 0.7 * values + 0.3 * compute_soil_reflectance(wavelengths)[:, None],
        "shift": np.transpose([np.interp(wavelengths + 10, wavelengths, spectrum) for spectrum in values.T]),
        "spike": values + 0.1 * (np.abs(wavelengths[:, None] - positions) <= spike_radius),
        "step": values * (1 + 0.15 * (wavelengths[:, None] > positions)),
    }
    return {name: Spectra(wavelengths, fault) for name, fault in faults.items()}


def _iter_trials(name):
    """Yield (training spectra, their groups, named test spectra) for the table `name`, or for the sorghum leaf."""
    cubes = _load_cube_spectra()
    foreign = [(other, cubes[other]) for other in ("lesion", "ice", "kernel")]
    # The pine table ends at 800 nm, so it cannot be tested by the others' models.
    foreign += [("other table", _load_table_spectra(other)) for other in _TABLE_NAMES if other not in (name, "pine")]
    if name == "sorghum":
        spectra = cubes["patches"]
        groups = np.arange(spectra.values.shape[1])
        foreign.append(("own pixels", cubes["own pixels"]))
    else:
        table = real.read_real_table(name)
        spectra = _load_table_spectra(name)
        groups = real.get_text_column(table, real.TABLES[name][2] or "id")
        order = np.argsort(real.get_readings(table, name))
        darker = order[len(order) // 2 :]
        yield (
            spectra.select_samples(darker),
            groups[darker],
            [("palest", spectra.select_samples(order[: len(order) // 10]))],
        )
    for train, test in make_k_fold_splits(groups, 5, seed=1)[: select_size(5, tiny=1)]:
        held_out = spectra.select_samples(test)
        tests = [("held out", held_out), *foreign, *_simulate_faults(held_out).items()]
        yield spectra.select_samples(train), groups[train], tests


def _make_inputs(formulas, wavelengths) -> FeatureSet:
    """Return the features of `formulas` every 5 nm, smoothed as a study of a table with `wavelengths` would."""
    grid = _WAVELENGTHS[wavelengths.max() - 10 > _WAVELENGTHS].tolist()
    texts = [formula.format(nm) for formula in formulas for nm in grid]
    return FeatureSet(
        features=tuple(Feature(name=text, formula=text) for text in texts),
        smoothing=Smoothing(window=np.clip(10 * np.diff(wavelengths).mean(), 10, 25)),
        scatter=Scatter(wavelengths=grid, reference=grid) if "SNV" in formulas[0] else None,
    )


def _measure_flagged_fractions(name, formulas, fractions) -> None:
    """Append the fractions that the ellipsoid's and the subspace's tests flag to the lists of `fractions`."""
    trials = list(_iter_trials(name))
    inputs = _make_inputs(formulas, trials[0][0].wavelengths)

    @cache
    def build_mixer(wavelengths):
        return inputs.build_mixer(inputs.channels, [Band(wavelength=nm) for nm in wavelengths])

    def compute_channels(spectra):
        mixer = build_mixer(tuple(spectra.wavelengths))
        return mixer.mix_bands(spectra.values[mixer.used_band_indices])

    for training_spectra, groups, tests in trials:
        channels = compute_channels(training_spectra)
        domain_tests = [DomainTest(fit(inputs, channels, groups), inputs) for fit in (fit_ellipsoid_domain, fit_domain)]
        for test_name, spectra in tests:
            table = inputs.build_table(compute_channels(spectra))
            inputs.fill_feature_rows(table)
            fractions[test_name].append([np.nanmean(test.compute_outside_flags(table)) for test in domain_tests])


@require_real_data
def benchmark_spectral_domain() -> bool:
    """Check that T² and Q flag as many real outliers as ranges and an ellipsoid, and no more of a model's own data."""
    print("\nPercent flagged by ranges and an ellipsoid / by T² and Q. The last four columns are simulated faults")
    names = _INLIER_NAMES + _REAL_OUTLIER_NAMES + _SIMULATED_OUTLIER_NAMES
    print(f"  {'':17}", *(f"{name:>11}" for name in names))
    rows = []
    for family, formulas in list(_FAMILIES.items())[: select_size(None, tiny=1)]:
        fractions = defaultdict(list)
        for name in select_size((*_TABLE_NAMES, "sorghum"), tiny=("grass", "sorghum")):
            _measure_flagged_fractions(name, formulas, fractions)
        rows.append([np.mean(fractions[name], axis=0) for name in names])
        print(f"  {family:17}", *(f"{100 * old:5.0f} / {100 * new:3.0f}" for old, new in rows[-1]), flush=True)
    means = dict(zip(names, np.mean(rows, axis=0), strict=True))
    print(f"  {'mean':17}", *(f"{100 * old:5.0f} / {100 * new:3.0f}" for old, new in means.values()))
    old_detected, new_detected = np.mean([means[name] for name in _REAL_OUTLIER_NAMES], axis=0)
    print(f"  real outliers: {old_detected:.1%} / {new_detected:.1%}")
    has_fewer_false_flags = all(means[name][1] <= means[name][0] for name in _INLIER_NAMES)
    return has_fewer_false_flags and new_detected >= old_detected
