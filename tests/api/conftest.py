"""Fixtures for the tests of the Python API."""

import shutil

import pytest

from tests.support.api_examples import write_example_files


@pytest.fixture(scope="session")
def example_directory(tmp_path_factory):
    """Return a directory with the files of `write_example_files`. Tests must not change it."""
    directory = tmp_path_factory.mktemp("examples")
    write_example_files(directory)
    return directory


@pytest.fixture
def working_directory(example_directory, tmp_path, monkeypatch):
    """Change to a copy of `example_directory`, and return it."""
    directory = shutil.copytree(example_directory, tmp_path / "work")
    monkeypatch.chdir(directory)
    return directory
