"""Helpers for tests of projects. As a script, it kills a project's commands at one rename after another."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import shapely

from spadmap.project import Project
from tests.support.builders import read_rows

RATES = {"cell": 4, "rates": [120, 80, 40], "fallback": 80, "unit": "kg/ha", "format": "shapefile"}


def copy_project(directory, destination):
    """Return the project at `destination`, a copy of `directory` with new modification times."""
    return Project.open(shutil.copytree(directory, destination, copy_function=shutil.copyfile))


def update_project(project):
    """Update `project`, assert that no step fails, and return the names of the computed steps."""
    result = project.update()
    assert result.failed == ()
    return {step.step for step in result.computed}


def read_files(directory):
    """Return the content of each file of a project, by its relative path."""
    paths = (path for path in Path(directory).rglob("*") if path.is_file() and path.suffix != ".lock")
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def read_zone_rows(project, survey_id=None):
    """Return the rows of a survey's table, by id."""
    return {row["id"]: row for row in read_rows(project.get_survey(survey_id).table_path)}


def read_outlines(project):
    """Return the outlines in use, by id."""
    features = json.loads(project.get_plots_path().read_bytes())["features"]
    return {feature["properties"]["id"]: shapely.geometry.shape(feature["geometry"]) for feature in features}


def run_until_rename(directory, inputs, rename_count):
    """Add `inputs` and update in a child that is killed before that many renames. Return whether it finished."""
    if process_id := os.fork():
        _, status = os.waitpid(process_id, 0)
        exit_code = os.waitstatus_to_exitcode(status)
        assert exit_code in (0, -signal.SIGKILL), exit_code
        return exit_code == 0
    rename_counts = iter(range(1, rename_count))
    real_replace = Path.replace

    def replace_or_die(source, destination):
        is_staged = ".spadmap/staging-" in Path(destination).as_posix()
        if not is_staged and next(rename_counts, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        return real_replace(source, destination)

    Path.replace = replace_or_die
    try:
        project = Project.open(directory, create=True)
        project.add(inputs)
        update_project(project)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    os._exit(0)


def kill_repeatedly(directory, *inputs):
    """Restart after each kill, with a cycling number of renames, until a run finishes. Print the number of kills."""
    import spadmap.project.intake.inputs
    import spadmap.project.jobs.registry  # noqa: F401  so that the children start quickly

    kill_count = 0
    while not run_until_rename(directory, inputs, 2 + kill_count % 7):
        kill_count += 1
        project = Project.open(directory)
        assert all(download.path.stat().st_size for download in project.get_downloads())
        assert all(step.state != "failed" for step in project.get_status().steps)
    print(kill_count)


if __name__ == "__main__":
    kill_repeatedly(*sys.argv[1:])
