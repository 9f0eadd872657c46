"""Where a canopy ranking stops following chlorophyll and follows leaf area, on real tables and in PROSAIL."""

from itertools import pairwise

import numpy as np

from benchmarks.inputs import require_real_data
from benchmarks.size import select_size
from edge_runtime.core.bands import Band
from edge_runtime.model.applicability import RANKING_UNADAPTED, Applicability
from edge_runtime.model.estimator import Estimator
from edge_runtime.model.model import Model
from edge_runtime.model.thin_canopy import THIN_NDVI
from tests.support import real_tables as real
from trainer.samples.table import Measurements

_NDVI_EDGES = (0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
_FIELD_LEAF_AREAS = (0.3, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0, 4.0)
_FIELD_COUNT = select_size(12, tiny=1)
_SPOT_COUNT = 25
# Within a simulated field: about the spread of the Korean wheat at late tillering.
_LEAF_AREA_LOG_SD = 0.5
_CHLOROPHYLL_MEAN = 40.0
_CHLOROPHYLL_SD = 6.0


def _rank_rows(starter: str, measurements: Measurements) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each row's raw estimate, its NDVI, and whether it is found thin."""
    model = Model.load(starter)
    estimator = Estimator(model, measurements.bands, is_ranking=True, is_leaves=False, is_masked=True)
    inputs = estimator.evidence_reader.inputs
    table = inputs.build_table(measurements.compute_channels(inputs))
    _, is_thin = estimator.predict_table(table, Applicability(RANKING_UNADAPTED()))
    evidence = estimator.evidence_reader.read_evidence(table)
    ndvi = (evidence.nir - evidence.red) / (evidence.nir + evidence.red)
    return model.predict(measurements.compute_features(model.card.inputs)), ndvi, is_thin


def _compute_correlation(first: np.ndarray, second: np.ndarray) -> float:
    is_finite = np.isfinite(first + second)
    return float(np.corrcoef(first[is_finite], second[is_finite])[0, 1]) if is_finite.sum() > 2 else np.nan


def _subtract_group_means(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return values - np.array([np.nanmean(values[groups == group]) for group in groups])


def _measure_real_table(name: str, date_column: str) -> bool:
    """Print a table's rows, and return whether SPAD leads leaf area in just the classes above `THIN_NDVI`."""
    table = real.read_real_table(name)
    ranks, ndvi, is_thin = _rank_rows("rededge", table.measurements)
    spad = real.get_readings(table, name)
    has_leaf_area = "lai" in table.raw_table.header
    leaf_area = (
        np.array([text or "nan" for text in real.get_text_column(table, "lai")], float)
        if has_leaf_area
        else np.nan * spad
    )
    dates = real.get_text_column(table, date_column)

    def print_row(label: str, mask: np.ndarray) -> bool:
        centred_ranks = _subtract_group_means(ranks[mask], dates[mask])
        with_spad = _compute_correlation(centred_ranks, _subtract_group_means(spad[mask], dates[mask]))
        with_leaf_area = np.nan
        if has_leaf_area:
            with_leaf_area = _compute_correlation(centred_ranks, _subtract_group_means(leaf_area[mask], dates[mask]))
        metrics = f"{np.median(ndvi[mask]):5.2f} {is_thin[mask].mean():5.0%} {with_spad:6.2f} {with_leaf_area:6.2f}"
        print(f"  {name:6} {label:24} {mask.sum():4} {metrics}")
        return with_spad > with_leaf_area

    for date in dict.fromkeys(dates):
        print_row(date, dates == date)
    is_met = True
    for low, high in pairwise(_NDVI_EDGES if has_leaf_area else ()):
        mask = ~np.isin(dates, real.LATE_STAGES) & (ndvi >= low) & (ndvi < high)
        is_met &= print_row(f"green, NDVI {low} to {high}", mask) == (low >= THIN_NDVI)
    return is_met


def _simulate_field(rng: np.random.Generator, leaf_area: float) -> tuple[Measurements, np.ndarray, np.ndarray]:
    """Return the spectra, leaf areas and chlorophyll of spots that share their soil, sun and leaf angle."""
    from trainer.simulation.radiative import (
        PROSAIL_WAVELENGTHS,
        compute_canopy_components,
        compute_diffuse_fraction,
        mix_canopy_components,
    )

    leaf_areas = leaf_area * rng.lognormal(0, _LEAF_AREA_LOG_SD, _SPOT_COUNT)
    contents = rng.normal(_CHLOROPHYLL_MEAN, _CHLOROPHYLL_SD, _SPOT_COUNT)
    shared = {"n": 1.5, "ant": 1, "cbrown": 0, "cw": 0.012, "cm": 0.006, "hspot": 0.1, "tto": 10, "psi": 90}
    shared |= {"lidfa": rng.uniform(35, 70), "tts": rng.uniform(20, 55)}
    shared |= {"rsoil": rng.uniform(0.4, 1.3), "psoil": rng.random()}
    spectra = [
        mix_canopy_components(
            compute_canopy_components(cab=content, car=1.5 + content / 5, lai=area, **shared),
            1,
            compute_diffuse_fraction(PROSAIL_WAVELENGTHS, 0.2),
        )
        for content, area in zip(contents, leaf_areas, strict=True)
    ]
    bands = tuple(Band(wavelength=nm) for nm in PROSAIL_WAVELENGTHS.tolist())
    return Measurements(bands, np.transpose(spectra), {}), leaf_areas, contents


@require_real_data
def benchmark_thin_canopy() -> bool:
    """Print the ranking's correlations. The target is that `THIN_NDVI` separates the real wheat's classes."""
    print("\nReal tables: rows, median NDVI, share found thin, and the ranking's r with SPAD and LAI within dates")
    is_met = _measure_real_table("korea", "stage")
    _measure_real_table("grass", "campaign")
    print("\nSimulated fields (PROSAIL): LAI, NDVI, share found thin, and the ranking's r with chlorophyll and LAI")
    rng = np.random.default_rng(0)
    for leaf_area in _FIELD_LEAF_AREAS:
        fields = [_simulate_field(rng, leaf_area) for _ in range(_FIELD_COUNT)]
        for starter in ("rededge", "mavic3m", "sequoia"):
            metrics = []
            for measurements, leaf_areas, contents in fields:
                ranks, ndvi, is_thin = _rank_rows(starter, measurements)
                metrics.append(
                    [
                        np.median(ndvi),
                        is_thin.mean(),
                        _compute_correlation(ranks, contents),
                        _compute_correlation(ranks, leaf_areas),
                    ]
                )
            ndvi, thin_fraction, with_chlorophyll, with_leaf_area = np.mean(metrics, axis=0)
            correlations = f"{with_chlorophyll:7.2f}{with_leaf_area:7.2f}"
            print(f"  {starter:8} {leaf_area:4} {ndvi:5.2f} {thin_fraction:5.0%}{correlations}")
    return is_met
