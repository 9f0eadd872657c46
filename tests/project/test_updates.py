"""Which steps an update computes, and what failures, kills and other processes do to a project."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from edge_runtime.core.errors import InputError
from edge_runtime.zones.detection import planting
from spadmap.project import Project, Reading
from tests.support import projects
from tests.support.commands import invoke_cli, run_cli_expecting_error
from tests.support.processes import REPOSITORY_ROOT
from tests.support.projects import RATES, read_files, read_zone_rows, update_project

pytestmark = pytest.mark.slow


def run_python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True, timeout=900, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_update_of_a_copy_writes_nothing_and_imports_no_numerical_library(two_date_project):
    files = read_files(two_date_project.directory)
    script = "import sys; sys.modules['numpy'] = None; from spadmap.cli import main; main()"
    assert "nothing to update" in run_python("-c", script, "project", "update", two_date_project.directory)
    assert read_files(two_date_project.directory) == files


def test_only_dependent_steps_are_computed(adapted_project):
    adapted_project.change_settings({"title": "North"})
    assert update_project(adapted_project) == {"report"}
    adapted_project.change_settings({"plots": {"below": 40}})
    assert update_project(adapted_project) == {"zones", "tables", "report"}
    (adapted_project.directory / "plots.gpkg").unlink()
    assert update_project(adapted_project) == {"tables"}
    assert "# [prescription]" in (adapted_project.directory / "project.toml").read_text("utf-8")


def test_new_readings_and_a_later_survey_do_not_recompute_a_plan(ranked_project, sources):
    first_id = ranked_project.get_survey().id
    for name in ("second.tif", "first.csv"):
        ranked_project.add([sources / name])
        assert ("plan", first_id) not in [(step.step, step.survey_id) for step in ranked_project.update().computed]


def test_earlier_map_is_computed_again_only_if_the_model_changes(adapted_project, sources):
    first_map = ("map", adapted_project.get_survey().id)
    for name, is_expected in {"second.tif": False, "second.csv": True}.items():
        adapted_project.add([sources / name])
        computed = [(step.step, step.survey_id) for step in adapted_project.update().computed]
        assert ("model", None) in computed
        assert (first_map in computed) == is_expected


def test_outlines_and_plan_share_one_detection(empty_project, sources, monkeypatch):
    detect_blocks = Mock(wraps=planting.detect_blocks)
    find_block_trees = Mock(wraps=planting.find_block_trees)
    monkeypatch.setattr(planting, "detect_blocks", detect_blocks)
    monkeypatch.setattr(planting, "find_block_trees", find_block_trees)
    empty_project.add([sources / "first.tif"])
    assert {"outlines", "plan"} <= update_project(empty_project)
    assert detect_blocks.call_count == 1
    assert find_block_trees.call_count == 1


def test_deleted_cache_gives_the_same_tables(adapted_project):
    rows = read_zone_rows(adapted_project)
    shutil.rmtree(adapted_project.directory / ".spadmap")
    assert adapted_project.get_downloads() == []
    update_project(adapted_project)
    assert [row["mean"] for row in read_zone_rows(adapted_project).values()] == [row["mean"] for row in rows.values()]
    assert not list(adapted_project.directory.rglob("plan-edited*"))


def test_invalid_readings_leave_no_model_or_prescription(adapted_project):
    adapted_project.set_prescription(RATES)
    update_project(adapted_project)
    with (adapted_project.directory / "readings.csv").open("a", encoding="utf-8") as file:
        file.write(",2026-06-15,,T001,,,,,412,\n")
    assert adapted_project.get_survey().state == "pending"
    assert "prescription" not in {download.kind for download in adapted_project.get_downloads()}
    result = invoke_cli(("project", "update", adapted_project.directory), {})
    assert result.exit_code == 1
    assert "readings.csv, line 17: spad is 412" in result.stderr
    assert not [*adapted_project.directory.glob("prescription*"), *adapted_project.directory.glob("*.onnx")]
    assert adapted_project.get_survey().summary["ranking"]


def test_failed_survey_does_not_block_another(two_date_project):
    two_date_project.get_survey("2026-06-15").reflectance_path.write_bytes(b"damaged")
    assert {step.survey_id for step in two_date_project.update().failed} == {"2026-06-15"}
    first, second = two_date_project.get_surveys()
    assert (first.state, first.map_path, first.table_path) == ("failed", None, None)
    assert second.change_path is None
    assert len(read_zone_rows(two_date_project)) == 48


def test_removed_survey_leaves_no_results(two_date_project):
    two_date_project.remove_survey("2026-06-29")
    update_project(two_date_project)
    assert not [name for name in read_files(two_date_project.directory) if "06-29" in name]
    assert len(two_date_project.get_accuracy().unused) == 5


def test_edit_during_an_update_is_included_and_progress_never_falls(ranked_project):
    fractions = []

    def record_progress(progress):
        if progress.step == "report" and not ranked_project.get_readings():
            ranked_project.put_readings([Reading(id="a", survey="2026-06-15", values=(40,), point=1)])
        fractions.append(progress.fraction)

    ranked_project.change_settings({"title": "North"})
    ranked_project.update(record_progress)
    assert ranked_project.get_status().is_current
    assert ranked_project.get_accuracy().reading_count == 1
    assert fractions == sorted(fractions)
    assert fractions[-1] == 1


def test_concurrent_updates_compute_each_step_once(ranked_project):
    ranked_project.change_settings({"plots": {"buffer": 0.1}})
    with ThreadPoolExecutor() as executor:
        results = list(executor.map(lambda _: Project.open(ranked_project.directory).update(), range(3)))
    computed = [step for result in results for step in result.computed]
    assert len(computed) == len(set(computed)) > 0
    assert ranked_project.get_status().is_current


@pytest.mark.skipif(sys.platform == "win32", reason="it forks")
def test_killed_commands_end_in_the_same_project(sources, ranked_directory, tmp_path):
    kill_count = int(run_python("-m", projects.__name__, tmp_path / "farm", sources / "first.tif"))
    assert kill_count > 10
    files = read_files(tmp_path / "farm")
    expected_files = read_files(ranked_directory)
    assert files.keys() == expected_files.keys()
    for name in ("zones.csv", "surveys/2026-06-15/map.tif", "surveys/2026-06-15/plan.csv"):
        assert files[name] == expected_files[name]


def test_without_the_trainer_readings_are_kept_until_it_is_installed(ranked_project, sources):
    script = "import sys; sys.modules['sklearn'] = None; from spadmap.cli import main; main()"
    output = run_python("-c", script, "project", "add", ranked_project.directory, sources / "first.csv")
    assert "trainer is not installed" in output
    assert "usable readings" not in output
    assert (ranked_project.directory / "report.html").exists()
    update_project(ranked_project)
    assert ranked_project.get_accuracy().is_adapted


def test_newer_format_is_refused(empty_project):
    (empty_project.directory / "project.toml").write_text("format = 2\nnew_key = 1\n", "utf-8")
    assert "upgrade spadmap" in run_cli_expecting_error("project", "update", empty_project.directory)


def test_invalid_settings_are_not_stored(empty_project):
    files = read_files(empty_project.directory)
    with pytest.raises(InputError, match=r"plots\.kind"):
        empty_project.change_settings({"plots": {"kind": "hedges"}})
    assert read_files(empty_project.directory) == files


def test_new_project_replaces_no_file_of_the_user(tmp_path):
    (tmp_path / "readings.csv").write_text("mine", "utf-8")
    with pytest.raises(InputError, match=r"readings\.csv"):
        Project.open(tmp_path, create=True)
    assert [path.name for path in tmp_path.iterdir()] == ["readings.csv"]
