"""The Python API's errors and notes name keywords, where the commands name flags."""

import pickle

import pytest

import spadmap
from edge_runtime.core.diagnostics import DiagnosticType, Severity
from edge_runtime.core.errors import InputError, OutputError
from edge_runtime.zones import map_files
from edge_runtime.zones.plot_files import PlotResults
from spadmap._keywords import translate_flags


def translate_error(message, *arguments):
    def raise_error(*_):
        raise InputError(message)

    with pytest.raises(InputError) as error_info:
        translate_flags(raise_error)(*arguments)
    return str(error_info.value)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("it is unknown; give --panel-reflectance", "it is unknown; give panel_reflectance="),
        ("give --panel and --light panel", 'give panel= and light="panel"'),
        ("give --cell 7 or more", "give cell=7 or more"),
        ("give --dark, or --no-dark if it is subtracted", "give dark=, or no_dark=True if it is subtracted"),
        ("the model's --bands isn't the cube's", "the model's bands= isn't the cube's"),
        ("use --rows or --blocks for them", "use find_rows() or write_blocks() for them"),
    ],
)
def test_flags_become_keywords(message, expected):
    assert translate_error(message) == expected


@pytest.mark.parametrize(
    "message",
    [
        "north--panel.tif and data/--panel/a.tif are empty",
        "--panel.tif is empty",
        "no plot is called 'trial --cell 2'",
        "stitch again with --radiometric-calibration camera+sun",
    ],
)
def test_other_text_with_dashes_is_unchanged(message):
    assert translate_error(message) == message


def test_file_name_in_input_directory_is_unchanged(tmp_path):
    (tmp_path / "a --panel b.tif").touch()
    assert translate_error("a --panel b.tif: check --panel", tmp_path) == "a --panel b.tif: check panel="


def test_only_public_api_translates_flags(tmp_path):
    output_path = tmp_path / "june --out north.tif"
    output_path.touch()
    for function, expected in ((spadmap.map_images, "overwrite=True"), (map_files.map_images, "--overwrite")):
        with pytest.raises(OutputError) as error_info:
            function(tmp_path / "input.tif", output_path)
        assert str(error_info.value) == f"{output_path} exists; add {expected} to replace it"


def test_notes_name_keywords_and_keep_their_parameters():
    diagnostic_type = DiagnosticType("example", Severity.NOTE, "{block} is too small for --cell {size:g}")
    result = translate_flags(lambda: PlotResults([], [], (diagnostic_type(block="--cell", size=2.0),)))()
    assert result.notes == ["--cell is too small for cell=2"]


def test_public_functions_can_be_pickled():
    assert pickle.loads(pickle.dumps(spadmap.map_images)) is spadmap.map_images
