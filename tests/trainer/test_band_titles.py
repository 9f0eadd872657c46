"""Wavelengths as column names, and data rows that resemble them."""

import numpy as np
import pytest

from edge_runtime.core.errors import InputError
from tests.support.builders import write_rows
from trainer.samples.table import read_sample_table
from trainer.simulation.spectra import compute_leaf_reflectance

WAVELENGTHS = np.arange(400, 1001, 5)
# The visible range holds values near 2 %, which resemble micrometres.
PERCENT_REFLECTANCE = np.array(
    [(40 * compute_leaf_reflectance(WAVELENGTHS, spad)).round(3) for spad in (30.0, 45.0, 50.0, 60.0)]
)
ROWS = [[f"S{index}", 40, *spectrum] for index, spectrum in enumerate(PERCENT_REFLECTANCE)]


def make_header(template):
    return ["sample", "spad", *(template.format(nm=nm, um=nm / 1000) for nm in WAVELENGTHS)]


def assert_spectra_equal(path):
    measurements = read_sample_table(path).measurements
    assert [band.wavelength for band in measurements.bands] == WAVELENGTHS.tolist()
    np.testing.assert_allclose(measurements.reflectance.T, PERCENT_REFLECTANCE / 100, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "template",
    [
        "Wave_{nm}",
        "wvl{nm}",
        "λ{nm}",
        "Rfl.{nm}nm",
        "spc.{nm}",
        "{nm}_leaf",
        "Wave_{nm}_0",
        "wave_{um}",
        "ASD1_{nm}",
        "{um}",
    ],
)
def test_wavelength_columns_are_read_in_any_order(tmp_path, template):
    table = np.array([make_header(template), *ROWS], object)
    assert_spectra_equal(write_rows(tmp_path / "t.csv", table[0], table[1:]))
    shuffled = np.random.default_rng(0).permutation(table, axis=1)
    assert_spectra_equal(write_rows(tmp_path / "t.csv", shuffled[0], shuffled[1:]))


def test_numbered_replicates_do_not_hide_wavelengths(tmp_path):
    rows = [[39, 40, 41, *row] for row in ROWS]
    assert_spectra_equal(write_rows(tmp_path / "t.csv", ["R1", "R2", "R3", *make_header("R{nm}")], rows))


def test_wavelength_stem_identifies_camera_bands(tmp_path):
    path = write_rows(tmp_path / "t.csv", ["Wave_560", "Wave_650", "Wave_860", "SPAD_420"], [[10, 5, 50, 250]])
    assert [band.wavelength for band in read_sample_table(path).measurements.bands] == [560, 650, 860]


@pytest.mark.parametrize("other_template", ["trans_{nm}", "SD_{nm}"])
def test_other_quantities_are_not_read_as_reflectance(tmp_path, other_template):
    header = [*make_header("leaf_{nm}"), *make_header(other_template)[2:]]
    assert_spectra_equal(write_rows(tmp_path / "t.csv", header, [[*row, *PERCENT_REFLECTANCE[0] / 2] for row in ROWS]))


def test_ambiguous_spectra_are_rejected(tmp_path):
    header = [*make_header("adaxial_{nm}"), *make_header("abaxial_{nm}")[2:]]
    with pytest.raises(InputError, match="'adaxial_400' and those like 'abaxial_400'"):
        read_sample_table(write_rows(tmp_path / "t.csv", header, [[*row, *row[2:]] for row in ROWS]))


@pytest.mark.parametrize("template", ["V{}", "X{}", "{}"])
def test_band_indices_are_not_wavelengths(tmp_path, template):
    header = ["sample", *map(template.format, range(1, 801))]
    with pytest.raises(InputError, match=r"no band columns|values, not titles"):
        read_sample_table(write_rows(tmp_path / "t.csv", header, [["a", *[0.3] * 800]] * 2))


@pytest.mark.parametrize("factor", [0.03, 1, 100])
@pytest.mark.parametrize("row_count", [2, 4])
def test_data_row_is_never_the_header(tmp_path, factor, row_count):
    rows = [["S", 40, *(factor * spectrum).round(3)] for spectrum in PERCENT_REFLECTANCE[:row_count]]
    with pytest.raises(InputError, match=r"no band columns.*absorbance_400"):
        read_sample_table(write_rows(tmp_path / "t.csv", make_header("absorbance_{nm}"), rows))


def test_sample_numbers_in_a_transposed_table_are_not_wavelengths(tmp_path):
    column_names = [f"plot{block + plot}" for block in (300, 400) for plot in range(1, 11)]
    rows = np.column_stack([WAVELENGTHS, np.tile(PERCENT_REFLECTANCE.T, 5)])
    assert (
        read_sample_table(write_rows(tmp_path / "t.csv", ["nm", *column_names], rows)).raw_table.get_texts(0)
        == column_names
    )
