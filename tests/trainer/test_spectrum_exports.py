"""Text exports of spectra, and predictions from spectrometer files."""

import numpy as np
import pytest

from edge_runtime.core.errors import InputError
from tests.support.builders import get_float_column, read_rows, write_rows
from tests.support.commands import SHARED_DATA_DIRECTORY, requires_shared_data, run_cli, run_cli_expecting_error
from tests.support.spectra import encode_asd, encode_sig
from trainer.samples.spectrometers.files import find_spectrum_files, read_spectrum
from trainer.simulation.spectra import compute_leaf_reflectance

WAVELENGTHS = np.arange(350, 1101)


def write_export(path, spad=40.0, header="Wavelength;leaf.asd", format_row="{}; {:.6E} ".format, encoding="ascii"):
    rows = map(format_row, WAVELENGTHS, compute_leaf_reflectance(WAVELENGTHS, spad), strict=True)
    path.write_text("\n".join([header, *rows, ""]), encoding)
    return path


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"header": "2026-06-15 10:30\n751 channels"},
        {"header": "", "format_row": "{},{:.6f}".format},
        {"format_row": lambda nm, value: f"{nm:.1f}\t{value:.6f}".replace(".", ","), "encoding": "utf-16"},
        {"format_row": lambda nm, value: f"{nm / 1000}  {value}"},
        {
            "header": "Scans to average: 10\n>>>>>Begin Spectral Data<<<<<",
            "format_row": lambda nm, value: f"{nm}\t{100 * value}",
        },
    ],
)
def test_export_formats_give_the_same_spectrum(tmp_path, options):
    spectrum = read_spectrum(write_export(tmp_path / "leaf.txt", **options))
    np.testing.assert_allclose(spectrum.wavelengths, WAVELENGTHS)
    np.testing.assert_allclose(spectrum.reflectance, compute_leaf_reflectance(WAVELENGTHS, 40.0), atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"header": "Wavelength;Radiance"}, "says 'Radiance'"),
        ({"format_row": lambda nm, value: f"{nm};{30000 * value}"}, "expected reflectance"),
        ({"format_row": lambda nm, value: f"{nm};{'O.1' if nm == 351 else value}"}, "line 3 is '351;O.1'"),
        ({"format_row": lambda nm, value: f"{nm};{'O.1' if nm == 350 else value}"}, "line 2 is '350;O.1'"),
        ({"format_row": lambda nm, value: f"{nm};{'' if nm < 353 else value}"}, "line 2 is '350;'"),
        ({"format_row": lambda nm, value: f"{'35O' if nm == 350 else nm};{value}"}, "line 2 is '35O;"),
        ({"format_row": lambda nm, value: f"{nm:_};{value}".replace("_", " ")}, "line 652 is"),
    ],
)
def test_invalid_export_is_rejected(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        read_spectrum(write_export(tmp_path / "leaf.txt", **options))


def test_panel_calibration_among_images_is_ignored(tmp_path):
    assert find_spectrum_files([write_export(tmp_path / "panel.csv"), tmp_path / "scan.hdr"]) == []


def test_directory_of_exports_is_extracted(tmp_path):
    for spad in (30, 50):
        write_export(tmp_path / f"leaf{spad}.asd.txt", spad)
    readings = write_rows(tmp_path / "readings.csv", ["file", "spad"], [["leaf50", 50], ["leaf30.asd", 30]])
    run_cli("extract", tmp_path, samples=readings, out=tmp_path / "t.csv")
    expected = compute_leaf_reflectance(np.array([550]), np.array([50.0, 30.0])).ravel()
    np.testing.assert_allclose(get_float_column(read_rows(tmp_path / "t.csv"), "550"), expected, rtol=1e-5)


def test_predict_rejects_empty_directory(tmp_path):
    directory = tmp_path / "spectra"
    directory.mkdir()
    assert "spectrometer files: SVC" in run_cli_expecting_error("predict", directory, out=tmp_path / "out.csv")


def test_spectrometer_files_are_predicted_without_readings(tmp_path):
    directory = tmp_path / "spectra"
    output_path = tmp_path / "out.csv"
    directory.mkdir()
    for name, content in {
        "a.asd": encode_asd(30),
        "white.sig": encode_sig(None),
        "cut.asd": encode_asd(30)[:3000],
    }.items():
        (directory / name).write_bytes(content)
    write_export(directory / "a.asd.txt", 30.0)
    write_export(directory / "b.txt", 50.0, header="")
    messages = run_cli("predict", directory, out=output_path).stderr
    predictions = {row["file"]: float(row["prediction"]) for row in read_rows(output_path)}
    assert list(predictions) == ["a.asd", "b.txt"]
    assert predictions["a.asd"] < predictions["b.txt"]
    assert "white.sig is a scan of the white panel" in messages
    assert "cut.asd" in messages
    for name, prediction in predictions.items():
        run_cli("predict", directory / name, out=output_path, overwrite=True)
        assert get_float_column(read_rows(output_path), "prediction") == pytest.approx([prediction], rel=1e-4)


@requires_shared_data
def test_real_export_equals_its_binary_file():
    binary, export = (
        read_spectrum(SHARED_DATA_DIRECTORY / f"lab/asd/ribb00003{suffix}") for suffix in (".asd", ".asd.txt")
    )
    np.testing.assert_allclose(export.reflectance[:651], binary.reflectance[:651], atol=1e-11)
