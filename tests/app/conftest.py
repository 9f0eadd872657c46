"""Projects of a simulated orchard, which each test copies."""

import shutil

import pytest

from spadmap.project import Project
from tests.support.project_app import run_app
from trainer.simulation.season import simulate_season


@pytest.fixture(scope="package")
def season():
    return simulate_season(6, 8)


@pytest.fixture(scope="package")
def ranked_template(season, tmp_path_factory):
    """Return a project with the first date, and no readings."""
    directory = tmp_path_factory.mktemp("ranked")
    project = Project.open(directory / "project", create=True)
    project.add([season.surveys[0].write_mosaic(directory / "june.tif")])
    project.update()
    return directory / "project"


@pytest.fixture(scope="package")
def spad_template(season, ranked_template, tmp_path_factory):
    """Return a project with the first date, in SPAD."""
    directory = tmp_path_factory.mktemp("spad")
    project = Project.open(shutil.copytree(ranked_template, directory / "project"))
    project.add([season.surveys[0].write_readings(directory / "readings.csv", 14)])
    project.update()
    return directory / "project"


@pytest.fixture
def empty_app(tmp_path):
    with run_app(tmp_path / "farm") as app:
        yield app


@pytest.fixture
def ranked_app(ranked_template, tmp_path):
    with run_app(tmp_path / "farm", ranked_template) as app:
        yield app


@pytest.fixture
def spad_app(spad_template, tmp_path):
    with run_app(tmp_path / "farm", spad_template) as app:
        yield app
