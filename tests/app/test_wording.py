"""The library's messages in the words of the page."""

from pathlib import Path

import pytest

from edge_runtime.field.options import PrescriptionOptions
from spadmap.app.forms import ADD_FIELDS, PRESCRIPTION_LABELS
from spadmap.app.wording import reword_message
from spadmap.project.options import AddOptions

PROJECT_DIRECTORY = Path("/data/north (2026)")


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("the panel is unknown; give --panel-reflectance", "The panel is unknown; give “Panel reflectance”."),
        ("it is in shade; use --light sensor", "It is in shade; use “Calibrated by: The drone's light sensor”."),
        ("are --white and --dark swapped?", "Are “White reference” and “Dark reference” swapped?"),
        ("no starter fits; train one with spadmap-train, and give --model", "No starter fits."),
        ("it has no pixel size; give --gsd", "It has no pixel size."),
        ("stitch with --radiometric-calibration camera", "Stitch with --radiometric-calibration camera."),
        ("rates.0: Input should be a valid number", "“Rates”: Input should be a valid number."),
        ("no column ' --bands x' in a--scale.csv", "No column ' --bands x' in a--scale.csv."),
        (f"{PROJECT_DIRECTORY / '.app/uploads/1f/2e/card/a.tif'}: truncated", f"{Path('card/a.tif')}: truncated."),
    ],
)
def test_message_names_fields_and_chosen_files(message, expected):
    assert reword_message(message, PROJECT_DIRECTORY) == expected


def test_every_form_field_is_an_option_and_every_path_option_is_a_file_field():
    assert ADD_FIELDS.keys() <= AddOptions.model_fields.keys()
    assert PRESCRIPTION_LABELS.keys() <= PrescriptionOptions.model_fields.keys() - {"boundary"}
    for name, form_field in ADD_FIELDS.items():
        assert ("Path" in str(AddOptions.model_fields[name].annotation)) == (form_field.type == "file"), name
