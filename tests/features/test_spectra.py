"""Tests of band matching, resampling, smoothing and derivatives."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter1d
from scipy.signal import savgol_filter

from edge_runtime.core.bands import Band, parse_band
from edge_runtime.core.errors import BandError
from edge_runtime.features.formula import parse_channel
from edge_runtime.features.spectra import BandMixer, Smoothing
from edge_runtime.sensors.cameras.registry import CAMERAS

EVEN_GRID = np.arange(400.0, 1001)
UNEVEN_GRID = 386.6 + np.cumsum(np.linspace(3.2, 3.7, 176))


def build_mixer(symbols, bands, named_bands=()):
    bands = [band if isinstance(band, Band) else Band(wavelength=band) for band in bands]
    return BandMixer(
        [parse_channel(symbol) for symbol in symbols], {band.name: band for band in named_bands}, Smoothing(), bands
    )


def compute_channels(symbols, grid, spectrum, named_bands=()):
    mixer = build_mixer(symbols, grid, named_bands)
    return mixer.mix_bands(spectrum[mixer.used_band_indices, None])[:, 0]


def test_smoothing_and_derivative_match_scipy():
    spectrum = np.random.default_rng(0).random(len(EVEN_GRID))
    smoothed = savgol_filter(spectrum, 11, 2)
    np.testing.assert_allclose(
        compute_channels([f"S{nm:g}" for nm in EVEN_GRID], EVEN_GRID, spectrum), smoothed, atol=1e-6
    )
    np.testing.assert_allclose(
        compute_channels([f"D{nm:g}" for nm in EVEN_GRID], EVEN_GRID, spectrum), np.gradient(smoothed), atol=1e-6
    )


def test_channels_are_computed_on_uneven_grid():
    actual = compute_channels(["S700", "D700", "R700"], UNEVEN_GRID, (UNEVEN_GRID / 1000) ** 2)
    np.testing.assert_allclose(actual, [0.49, 0.0014, 0.49], rtol=2e-4)


@pytest.mark.slow
def test_resampling_matches_gaussian_filter():
    spectrum = np.random.default_rng(1).random(len(EVEN_GRID))
    camera = CAMERAS["mavic3m"]
    expected = [gaussian_filter1d(spectrum, band.fwhm / 2.3548)[int(band.centre) - 400] for band in camera]
    np.testing.assert_allclose(
        compute_channels([band.name for band in camera], EVEN_GRID, spectrum, camera), expected, atol=1e-3
    )


def test_only_weighted_bands_are_used():
    assert EVEN_GRID[build_mixer(["R550", "S700"], EVEN_GRID).used_band_indices].tolist() == [550, *range(695, 706)]


@pytest.mark.parametrize(
    ("required_nm", "available_nm", "is_match"),
    [
        (730, 725, True),
        (730, 724, False),
        (730, 717, False),
        (860, 835, True),
        (860, 834, False),
        (560, 575, True),
        (650, 668, False),
    ],
)
def test_bands_match_within_tolerance(required_nm, available_nm, is_match):
    if is_match:
        assert build_mixer([f"R{required_nm}"], [450, available_nm]).used_band_indices == [1]
    else:
        with pytest.raises(BandError, match=f"needs {required_nm} nm"):
            build_mixer([f"R{required_nm}"], [450, available_nm])


def test_name_matches_only_without_wavelength():
    assert build_mixer(["rededge"], CAMERAS["rededge"], [Band(name="rededge")]).matched_by_name == ("rededge",)
    with pytest.raises(BandError, match=r"730 nm.*717 nm"):
        build_mixer(["rededge"], CAMERAS["rededge"], CAMERAS["mavic3m"])


@pytest.mark.parametrize("symbols", [["R555", "R565"], ["D560"]])
def test_single_filter_cannot_supply_spectral_channels(symbols):
    with pytest.raises(BandError):
        build_mixer(symbols, CAMERAS["mavic3m"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Red Edge", "rededge"),
        ("NIR", "nir"),
        ("R550", "550 nm"),
        ("550,5 nm", "550.5 nm"),
        ("red (668 nm)", "red 668 nm"),
        ("reduced", "None"),
        ("12", "None"),
    ],
)
def test_band_spelling_is_parsed(text, expected):
    assert str(parse_band(text)) == expected
