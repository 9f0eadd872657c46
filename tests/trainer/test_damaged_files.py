"""If a file that the trainer wrote is empty or truncated, the trainer recovers or names the file."""

import shutil

import pytest

from tests.support.commands import run_cli, run_cli_expecting_error
from tests.support.replicate_scans import simulate_scans, write_scans
from trainer.recipes.recipe import load_recipe
from trainer.report.files import CHECKPOINT_DIRECTORY_NAME
from trainer.samples.settings import TableSettings, get_settings_path
from trainer.samples.table import read_sample_table
from trainer.study.archive import ARCHIVE_FILE
from trainer.study.options import StudyOptions
from trainer.study.study import Study, make_directory_names

DAMAGES = {
    "empty": lambda content: b"",
    "half": lambda content: content[: len(content) // 2],
    "last byte missing": lambda content: content[:-1],
    "zero-filled": lambda content: bytes(len(content)),
    "partial UTF-8 character": lambda content: content[:5] + "é".encode()[:1],
}
OPTIONS = {"target": "spad", "recipe": "index"}


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    _, readings, reflectance = simulate_scans([1] * 20)
    run_cli("study", write_scans(directory / "t.csv", readings, reflectance), out=directory, **OPTIONS)
    return directory


@pytest.mark.slow
def test_damaged_checkpoints_are_recomputed(study_directory, tmp_path):
    options = StudyOptions(target="spad", budget="quick")
    study = Study(read_sample_table(study_directory / "t.csv"), load_recipe("index"), options)
    expected = study.run(tmp_path / CHECKPOINT_DIRECTORY_NAME, worker_count=1)
    paths = sorted((tmp_path / CHECKPOINT_DIRECTORY_NAME).iterdir())
    assert len(paths) > 2 * len(DAMAGES)
    for path, damage in zip(paths, 2 * list(DAMAGES.values()), strict=False):
        path.write_bytes(damage(path.read_bytes()))
    resumed = study.run(tmp_path / CHECKPOINT_DIRECTORY_NAME, worker_count=1)
    assert resumed.report == expected.report
    assert resumed.model_files == expected.model_files


@pytest.mark.parametrize("damage", DAMAGES)
def test_damaged_archive_is_named(study_directory, tmp_path, damage):
    (tmp_path / ARCHIVE_FILE).write_bytes(DAMAGES[damage]((study_directory / ARCHIVE_FILE).read_bytes()))
    message = run_cli_expecting_error("export", study_directory / "t.csv", tmp_path, line=1, out=tmp_path / "m.onnx")
    assert f"{tmp_path / ARCHIVE_FILE} is damaged" in message


@pytest.mark.parametrize("damage", ["empty", "half", "last byte missing", "zero-filled"])  # the file is ASCII
def test_damaged_table_settings_are_named(study_directory, tmp_path, damage):
    table_path = tmp_path / "t.csv"
    shutil.copy(study_directory / "t.csv", table_path)
    get_settings_path(table_path).write_bytes(DAMAGES[damage](TableSettings().model_dump_json().encode()))
    assert "t.settings.json" in run_cli_expecting_error("study", table_path, out=tmp_path / "study", **OPTIONS)
    assert "t.settings.json" in run_cli_expecting_error(
        "adapt", "leaf-chlorophyll", table_path, target="spad", out=tmp_path / "m.onnx"
    )


def test_stage_directories_avoid_names_that_windows_reserves():
    assert make_directory_names(["CON", "low N"]) == ["1-CON", "2-low_N"]
