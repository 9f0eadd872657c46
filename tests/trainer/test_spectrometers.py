"""Spectrometer files, and their join to readings."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_runtime.core.errors import InputError
from tests.support.builders import get_float_column, read_rows, write_rows
from tests.support.commands import run_cli, run_cli_expecting_error
from tests.support.spectra import SPECTRUM_FILES, encode_asd, encode_sig
from trainer.samples.spectrometers.files import read_spectrum
from trainer.simulation.spectra import compute_leaf_reflectance


def test_files_are_joined_to_readings_by_name(tmp_path):
    extra_files = {"white.sig": encode_sig(None), "cut.asd": encode_asd(30)[:3000], "spare.asd": encode_asd(30)}
    for name, content in (SPECTRUM_FILES | extra_files).items():
        (tmp_path / name).write_bytes(content)
    names = ["A.sig", "b", r"C:\day 1\c.sed", "d.sed", "e", "f.000", "white", "cut", "lost"]
    write_rows(tmp_path / "readings.csv", ["File name", "SPAD"], zip(names, range(20, 65, 5), strict=True))
    messages = run_cli("extract", tmp_path, samples=tmp_path / "readings.csv", out=tmp_path / "t.csv").stderr
    rows = read_rows(tmp_path / "t.csv")
    wavelengths = np.arange(350, 1101)
    expected = compute_leaf_reflectance(wavelengths, get_float_column(rows, "SPAD"))
    assert len(rows) == 6
    np.testing.assert_allclose([get_float_column(rows, str(nm)) for nm in wavelengths], expected, atol=5e-4)
    reasons = [row["reason"] for row in read_rows(tmp_path / "t.unmatched.csv")]
    for fragment, reason in zip(["white panel", "truncated", "no input file"], reasons, strict=True):
        assert fragment in reason
    assert "detectors matched and some not" in messages
    assert "spare.asd" in messages


def test_duplicate_file_names_require_directory(tmp_path):
    for day, spad in (("mon", 20), ("tue", 50)):
        (tmp_path / day).mkdir()
        (tmp_path / day / "1.asd").write_bytes(encode_asd(spad))
    readings = write_rows(tmp_path / "readings.csv", ["file", "spad"], [["1.asd", 50]])
    assert "add its directory" in run_cli_expecting_error("extract", tmp_path, samples=readings, out=tmp_path / "t.csv")
    run_cli(
        "extract", tmp_path, samples=write_rows(readings, ["file", "spad"], [["tue/1", 50]]), out=tmp_path / "t.csv"
    )
    assert get_float_column(read_rows(tmp_path / "t.csv"), "550") == pytest.approx(compute_leaf_reflectance(550, 50.0))


@given(name=st.sampled_from(list(SPECTRUM_FILES)), fraction=st.floats(0, 1))
def test_truncated_file_is_rejected_or_correct(tmp_path_factory, name, fraction):
    path = tmp_path_factory.mktemp("spectra") / name
    path.write_bytes(SPECTRUM_FILES[name][: int(fraction * len(SPECTRUM_FILES[name]))])
    try:
        spectrum = read_spectrum(path)
    except InputError:
        return
    assert spectrum.wavelengths[-1] > 950
    assert spectrum.reflectance[-2] == pytest.approx(0.48, abs=0.01)
