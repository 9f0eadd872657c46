"""Simulated tables in which each leaf is scanned several times."""

import numpy as np

from tests.support.builders import write_rows
from trainer.simulation.spectra import compute_leaf_reflectance

WAVELENGTHS = np.arange(420, 901, 20)


def simulate_scans(scan_counts, noise=0.005, meter_error=0.0, seed=0):
    """Return (leaf_indices, readings, reflectance) with one row for each scan. Reflectance is (row, band).

    Each leaf has a spectral shape and a reading error of its own, so a model that memorises leaves scores too well.
    """
    rng = np.random.default_rng(seed)
    leaf_count = len(scan_counts)
    spad = rng.uniform(25, 55, leaf_count)
    basis = np.cos(np.outer(np.arange(7), np.linspace(0, np.pi, len(WAVELENGTHS))))
    log_gains = rng.normal(0, 0.04, (leaf_count, len(basis))) @ basis
    spectra = compute_leaf_reflectance(WAVELENGTHS, spad).T * np.exp(log_gains)
    readings = spad + rng.normal(0, 6, leaf_count)
    leaf_indices = np.repeat(np.arange(leaf_count), scan_counts)
    reflectance = spectra[leaf_indices] * rng.normal(1, noise, (len(leaf_indices), len(WAVELENGTHS)))
    readings = readings[leaf_indices] + rng.normal(0, meter_error, len(leaf_indices))
    return leaf_indices, readings.round(1), reflectance.round(5)


def write_scans(path, readings, reflectance, **label_columns):
    """Write a sample table with the columns `label_columns`, spad and the bands."""
    rows = zip(*label_columns.values(), readings, *reflectance.T, strict=True)
    return write_rows(path, [*label_columns, "spad", *WAVELENGTHS], rows)
