"""Fixtures and Hypothesis settings for all tests."""

from contextlib import ExitStack

import pytest
from hypothesis import settings

from edge_runtime.sensors.reflectance_file import write_reflectance
from tests.support.commands import run_cli
from tests.support.fields import write_row_crop_map
from tests.support.processes import Mosquitto
from trainer.simulation.orchard import simulate_orchard

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def orchard():
    """Return a simulated orchard of 8 by 10 trees."""
    return simulate_orchard(8, 10)


@pytest.fixture(scope="session")
def field(orchard, tmp_path_factory):
    """Return a directory with the simulated orchard's orchard.tif, readings.csv and samples.csv."""
    directory = tmp_path_factory.mktemp("field")
    write_reflectance(orchard.scene, directory / "orchard.tif")
    orchard.write_readings(directory / "readings.csv")
    run_cli("extract", directory / "orchard.tif", samples=directory / "readings.csv", out=directory / "samples.csv")
    return directory


@pytest.fixture
def mosquitto(tmp_path_factory):
    """Yield a function that starts a broker on loopback, with extra lines of configuration."""
    with ExitStack() as brokers:
        yield lambda *config_lines: brokers.enter_context(Mosquitto(tmp_path_factory.mktemp("broker"), *config_lines))


@pytest.fixture(scope="session")
def spad_model(field, tmp_path_factory):
    """Return the path of the mavic3m starter, adapted to the simulated orchard's readings."""
    path = tmp_path_factory.mktemp("model") / "field.onnx"
    run_cli("adapt", "mavic3m", field / "samples.csv", target="spad", out=path)
    return path


@pytest.fixture(scope="session")
def row_crop_maps(spad_model, tmp_path_factory):
    """Return a directory with maps of a simulated row crop, in SPAD and, with the prefix ranked-, as rankings.

    even.tif is uniform. still-even.tif and pale.tif are of the next day, with a GPS error, and the latter has a pale
    patch. pale-today.tif is pale.tif with the first day's date.
    """
    directory = tmp_path_factory.mktemp("maps")
    next_day = {"day": 1, "gps_error": (1.3, -0.8), "date": "2026-06-16"}
    for prefix, model in (("", spad_model), ("ranked-", None)):
        write_row_crop_map(directory, f"{prefix}even", model)
        write_row_crop_map(directory, f"{prefix}still-even", model, **next_day)
        write_row_crop_map(directory, f"{prefix}pale", model, deficit=13, **next_day)
    write_row_crop_map(directory, "pale-today", spad_model, deficit=13, **next_day | {"date": "2026-06-15"})
    return directory
