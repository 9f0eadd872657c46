"""A rename of Python names must change no name that is stored, sent or typed.

`serialised-names.json` lists the names of commits 8b5c69f and aec59b1, and later ones that the manual shows.
Add names to it with each release, and never remove one.
"""

import json
from contextlib import chdir

import pytest

from tests.released.serialised_names import (
    RELEASED_DIRECTORY,
    collect_estimator_parameters,
    collect_option_names,
    collect_output_names,
    collect_schema_names,
)

RECORDED_NAMES = json.loads((RELEASED_DIRECTORY / "serialised-names.json").read_text("utf-8"))


def find_missing_names(recorded_names, current_names):
    missing = {group: set(names) - current_names.get(group, set()) for group, names in recorded_names.items()}
    return {group: sorted(names) for group, names in missing.items() if names}


def test_commands_keep_their_option_names():
    assert find_missing_names(RECORDED_NAMES["options"], collect_option_names()) == {}


def test_stored_records_and_messages_keep_their_keys():
    assert find_missing_names(RECORDED_NAMES["schemas"], collect_schema_names()) == {}


@pytest.mark.slow
def test_outputs_keep_their_file_names_columns_and_keys(tmp_path):
    with chdir(tmp_path):
        output_names = collect_output_names()
    assert find_missing_names(RECORDED_NAMES["outputs"], output_names) == {}
    assert set(RECORDED_NAMES["outputs"]) <= set(output_names)


def test_estimators_keep_their_parameters():
    assert find_missing_names(RECORDED_NAMES["estimators"], collect_estimator_parameters()) == {}
