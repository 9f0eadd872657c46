"""Projects of a simulated orchard that is surveyed on two dates. Tests that change one take a copy."""

import pytest

from spadmap.project import Project
from tests.support.commands import run_cli
from tests.support.projects import copy_project, update_project
from trainer.simulation.season import simulate_season


@pytest.fixture(scope="session")
def project_season():
    return simulate_season(6, 8)


@pytest.fixture(scope="session")
def sources(project_season, tmp_path_factory):
    """Return a directory with first.tif, second.tif, and 15 and 5 readings in first.csv and second.csv."""
    directory = tmp_path_factory.mktemp("sources")
    for name, survey, count in zip(("first", "second"), project_season.surveys, (15, 5), strict=True):
        survey.write_mosaic(directory / f"{name}.tif")
        survey.write_readings(directory / f"{name}.csv", count)
    return directory


@pytest.fixture(scope="session")
def ranked_directory(sources, tmp_path_factory):
    """Return a project with the first survey and no readings."""
    directory = tmp_path_factory.mktemp("ranked") / "farm"
    run_cli("project", "add", directory, sources / "first.tif")
    return directory


@pytest.fixture(scope="session")
def adapted_directory(ranked_directory, sources, tmp_path_factory):
    """Return a project with the first survey and its readings."""
    project = copy_project(ranked_directory, tmp_path_factory.mktemp("adapted") / "farm")
    run_cli("project", "add", project.directory, sources / "first.csv")
    return project.directory


@pytest.fixture(scope="session")
def two_date_directory(adapted_directory, sources, tmp_path_factory):
    """Return a project with both surveys and their readings."""
    project = copy_project(adapted_directory, tmp_path_factory.mktemp("two-dates") / "farm")
    project.add([sources / "second.tif"])
    project.add([sources / "second.csv"])
    update_project(project)
    return project.directory


@pytest.fixture
def empty_project(tmp_path):
    return Project.open(tmp_path / "farm", create=True)


@pytest.fixture
def ranked_project(ranked_directory, tmp_path):
    return copy_project(ranked_directory, tmp_path / "farm")


@pytest.fixture
def adapted_project(adapted_directory, tmp_path):
    return copy_project(adapted_directory, tmp_path / "farm")


@pytest.fixture
def two_date_project(two_date_directory, tmp_path):
    return copy_project(two_date_directory, tmp_path / "farm")
