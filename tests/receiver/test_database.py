"""The receiver's GeoPackage."""

import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pyogrio.raw
import pytest
import shapely

from edge_runtime.core.error_registry import ErrorRegistry
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mqtt.broker import Broker
from edge_runtime.receiver.database import DATABASE_NAME, FieldDatabase
from edge_runtime.receiver.field_catalog import FieldCatalog
from edge_runtime.receiver.field_records import FieldPlot, delete_field_record, write_field_record
from edge_runtime.receiver.receiver import Receiver
from tests.released.serialised_names import RELEASED_DIRECTORY
from tests.support.builders import read_rows
from tests.support.corrected_maps import START_TIME
from tests.support.processes import require_program
from tests.support.replay import write_frame

OUTLINE = shapely.box(9, 45, 9.0001, 45.0001)
GDAL_VALIDATOR = Path("/usr/lib/python3/dist-packages/osgeo_utils/samples/validate_gpkg.py")


def record_flight(directory, day, mean):
    captured_at = START_TIME.replace(day=day)
    map_file = write_frame(directory / "drone", "b", day, captured_at=captured_at)
    fields = {"map": "m", "file": "f", "captured_at": captured_at, "target": "spad", "unit": "SPAD", "verdict": "ok"}
    plots = [
        FieldPlot(id="007", mean=mean, wkt=OUTLINE.wkt, codes=("a", "b"), **fields),
        FieldPlot(id="'; DROP TABLE plots; --", **fields),
    ]
    write_field_record(directory / "drone", map_file, plots)


def query_database(directory, query):
    with closing(sqlite3.connect(directory / DATABASE_NAME)) as connection:
        return connection.execute(query).fetchall()


@pytest.fixture
def synchronise(tmp_path):
    """Yield a function that brings one open database up to date with the records."""
    errors = ErrorRegistry()
    catalog = FieldCatalog(tmp_path)

    def synchronise_database():
        catalog.refresh_device("drone")
        database.synchronise_fields(catalog.get_records())
        assert errors.messages == ()

    with closing(FieldDatabase(tmp_path / DATABASE_NAME, (), errors)) as database:
        yield synchronise_database


def test_plots_show_their_latest_figures(tmp_path, synchronise):
    for day, mean in {2: 42, 1: 41}.items():
        record_flight(tmp_path, day, mean)
        synchronise()
    assert query_database(tmp_path, "SELECT flight, mean, codes FROM plots WHERE id = '007'") == [("b-2", 42, "a b")]
    assert query_database(tmp_path, "SELECT count(*) FROM figures") == [(4,)]
    # Not the open file: GDAL has its own SQLite, and two of them in one process do not see each other's locks.
    query_database(tmp_path, f"VACUUM INTO '{tmp_path}/copy.gpkg'")
    _, _, geometries, _ = pyogrio.raw.read(tmp_path / "copy.gpkg", layer="plots", bbox=OUTLINE.bounds)
    assert [shape.equals(OUTLINE) for shape in shapely.from_wkb(geometries)] == [True]
    delete_field_record(tmp_path / "drone", "b-2")
    synchronise()
    assert query_database(tmp_path, "SELECT flight, mean FROM plots WHERE id = '007'") == [("b-1", 41)]
    assert query_database(tmp_path, "SELECT id FROM flights") == [("b-1",)]


def test_open_reader_neither_blocks_a_write_nor_sees_half_of_it(tmp_path, synchronise):
    record_flight(tmp_path, 1, 41)
    synchronise()
    with closing(sqlite3.connect(tmp_path / DATABASE_NAME, autocommit=False)) as reader:
        assert reader.execute("SELECT count(*) FROM flights").fetchone() == (1,)
        record_flight(tmp_path, 2, 42)
        synchronise()
        assert reader.execute("SELECT count(*) FROM figures").fetchone() == (2,)
        reader.commit()
        assert reader.execute("SELECT count(*) FROM figures").fetchone() == (4,)


@pytest.mark.slow
def test_gdal_accepts_the_open_database(tmp_path, synchronise):
    path = tmp_path / DATABASE_NAME
    for day in (1, 2):
        record_flight(tmp_path, day, 40 + day)
        synchronise()
        command = [require_program("ogrinfo"), "-update", path, "plots"]  # QGIS opens a file for update too
        result = subprocess.run(command, capture_output=True, text=True, check=True)
        assert result.stderr == ""
        assert f"mean (Real) = {40 + day}" in result.stdout
    if GDAL_VALIDATOR.exists():
        subprocess.run(["/usr/bin/python3", GDAL_VALIDATOR, "--extra", "--warning-as-error", path], check=True)


@pytest.mark.parametrize("damage", ["delete", "truncate", "overwrite", "drop a table"])
def test_damaged_database_is_rebuilt(tmp_path, damage):
    record_flight(tmp_path, 1, 41)
    catalog = FieldCatalog(tmp_path)
    catalog.refresh_device("drone")
    path = tmp_path / DATABASE_NAME
    with closing(FieldDatabase(path, (), ErrorRegistry())) as database:
        database.synchronise_fields(catalog.get_records())
        database.close()
        if damage == "delete":
            path.unlink()
        elif damage == "drop a table":
            query_database(tmp_path, "DROP TABLE figures")
        else:
            path.write_bytes(path.read_bytes()[:30_000] if damage == "truncate" else b"not a database" * 100)
        database.synchronise_fields(catalog.get_records())
    assert query_database(tmp_path, "SELECT mean FROM figures WHERE id = '007'") == [(41,)]


@pytest.mark.slow
@pytest.mark.parametrize("format_name", ["format-1", "format-2"])
def test_database_is_built_from_a_released_directory(tmp_path, mosquitto, format_name):
    directory = shutil.copytree(RELEASED_DIRECTORY / format_name / "received", tmp_path / "received")
    (field_path,) = directory.glob("drone/mosaics/*.tif")
    broker = Broker(url=mosquitto().url)
    for _ in range(2):
        with Receiver(broker, directory):
            pass
        table_path = field_path.with_suffix(".zones.csv")
        expected = [(row["id"], float(row["mean"]), 1) for row in read_rows(table_path)] if table_path.exists() else []
        assert query_database(directory, "SELECT id, mean, geom IS NOT NULL FROM figures") == expected
        assert query_database(directory, "SELECT id, mean FROM flights") == [
            (field_path.stem, MapFile.open(field_path).summary.mean)
        ]
        (record_path,) = directory.glob("drone/mosaics/.fields/*.jsonl")
        record_path.write_bytes(record_path.read_bytes()[:-20])
        (directory / DATABASE_NAME).unlink()
