"""Readings from a phone, from a user's table, and from edits of readings.csv."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from edge_runtime.core.errors import InputError
from spadmap.project import Reading
from spadmap.project.readings import read_readings
from tests.support.builders import read_rows, write_rows
from tests.support.projects import read_files, update_project

SURVEY_IDS = ("2026-06-15", "2026-06-29")


def make_reading(reading_id="a", **fields):
    return Reading(**{"id": reading_id, "survey": SURVEY_IDS[0], "values": (40.0,), "plot": "T001"} | fields)


@pytest.mark.parametrize(
    "content",
    [
        b"id,survey,plot,spad1,spad2\na,2026-06-15,T001,41.5,43\n",
        b"\xef\xbb\xbfid;survey;plot;spad1;spad2\r\na;15.06.2026;T001;41,5;43\r\n;;;;\r\n",
        b"ID,Survey,Plot,SPAD1,SPAD2\r\na,6/15/26,T001,41.5,43\r\nb,6/15/26,T002,,\r\n",
        "id\tsurvey\tplot\tspad1\tspad2\na\t15/06/2026\tT001\t41.5\t43\n".encode("utf-16"),
    ],
)
def test_file_is_read_as_spreadsheets_save_it(tmp_path, content):
    (tmp_path / "readings.csv").write_bytes(content)
    assert read_readings(tmp_path / "readings.csv", "spad", SURVEY_IDS) == [make_reading(values=(41.5, 43))]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("a,2026-06-15,T001,forty", "expected a number"),
        ("a,2026-06-15,T001,41,5", "has 5 cells"),
        ("a,2026-06-15,,41", "no location"),
        ("a,,T001,41", "2026-06-15 or 2026-06-29"),
    ],
)
def test_invalid_row_is_named(tmp_path, row, message):
    (tmp_path / "readings.csv").write_text(f"id,survey,plot,spad\n{row}\n", "utf-8")
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        read_readings(tmp_path / "readings.csv", "spad", SURVEY_IDS)


@pytest.mark.slow
def test_reading_is_stored_once_then_corrected_and_deleted(ranked_project):
    reading = make_reading(plot="", point=2, note="=1+1")
    ranked_project.put_readings([reading])
    revision = ranked_project.get_revision()
    ranked_project.put_readings([reading])
    assert ranked_project.get_revision() == revision
    assert [point.id for point in ranked_project.get_plan() if point.is_done] == [2]
    assert read_rows(ranked_project.directory / "readings.csv")[0]["note"] == "'=1+1"
    ranked_project.put_readings([reading.model_copy(update={"values": (30.0, 31.0)})])
    (stored,) = ranked_project.get_readings()
    assert (stored.values, stored.note, stored.plot) == ((30, 31), "=1+1", ranked_project.get_plan()[1].plot)
    with pytest.raises(InputError, match="412"):
        ranked_project.put_readings([make_reading("b"), make_reading("c", values=(412,))])
    ranked_project.delete_reading("a")
    ranked_project.delete_reading("a")
    assert ranked_project.get_readings() == []


def test_concurrent_writers_keep_every_reading_and_the_users_columns(ranked_project):
    write_rows(ranked_project.directory / "readings.csv", ["plot", "spad", "operator"], [("T002", 38, "Zoë")] * 2)
    with ThreadPoolExecutor() as executor:
        list(executor.map(lambda number: ranked_project.put_readings([make_reading(f"r{number}")]), range(8)))
    assert len({reading.id for reading in ranked_project.get_readings()}) == 10
    assert read_rows(ranked_project.directory / "readings.csv")[0]["operator"] == "Zoë"


@pytest.mark.slow
def test_plan_that_is_filled_in_place_is_imported_and_never_overwritten(ranked_project):
    path = ranked_project.directory / "surveys/2026-06-15/plan.csv"
    rows = read_rows(path)
    write_rows(path, list(rows[0]), [(row | {"spad": 40 + index}).values() for index, row in enumerate(rows[:4])])
    content = path.read_bytes()
    points = [(point.plot, point.longitude) for point in ranked_project.get_plan()]
    ranked_project.add([path])
    update_project(ranked_project)
    assert [(point.plot, point.longitude) for point in ranked_project.get_plan()] == points
    assert [point.is_done for point in ranked_project.get_plan()] == [True] * 4 + [False] * 11
    assert content in read_files(ranked_project.directory).values()


@pytest.mark.slow
def test_undated_table_belongs_to_the_next_survey_unless_it_is_a_repeat(ranked_project, sources, tmp_path):
    def add_table(first_value, **options):
        write_rows(tmp_path / "meter.csv", ["tree", "spad"], [(f"T00{n}", first_value + n) for n in range(1, 5)])
        (added,) = ranked_project.add([tmp_path / "meter.csv"], options)
        return added.survey_ids, added.is_new

    assert add_table(30) == (SURVEY_IDS[:1], True)
    ranked_project.add([sources / "second.tif"])
    assert add_table(30) == (SURVEY_IDS[:1], False)
    assert add_table(40) == (SURVEY_IDS[1:], True)
    with pytest.raises(InputError) as error:
        add_table(50)
    assert error.value.option_names == ("survey",)
    add_table(50, survey=SURVEY_IDS[1])
    assert [reading.values[0] for reading in ranked_project.get_readings()] == [31, 32, 33, 34, 51, 52, 53, 54]
