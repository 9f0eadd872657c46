"""Reading a user's table, and assigning its rows to surveys."""

from datetime import date

import pytest

from edge_runtime.core.errors import InputError
from spadmap.project.season.reading_files import read_reading_file
from tests.support.seasons import get_season

FIRST = "2026-06-15"
SECOND = "2026-06-29"


@pytest.fixture
def read_text(tmp_path, surveys):
    def read(text, candidates=None, **options):
        (tmp_path / "readings.csv").write_text(text, "utf-8")
        return read_reading_file(tmp_path / "readings.csv", candidates or surveys, **options)

    return read


@pytest.mark.parametrize(
    "dates",
    [
        ("2026-06-16", "2026-06-27T09:30:00Z"),
        ("16.06.2026", "1.7.2026"),
        ("6/14/26", "6/29/26"),
        ("15 Jun 2026", "20260630"),
    ],
)
@pytest.mark.parametrize("survey_id", [None, SECOND])
def test_each_row_goes_to_the_survey_nearest_its_date(read_text, dates, survey_id):
    readings, _ = read_text(f"date,tree,spad\n{dates[0]},T001,40\n{dates[1]},T002,41\n", survey_id=survey_id)
    assert [(reading.survey, reading.plot) for reading in readings] == [(FIRST, "T001"), (SECOND, "T002")]


@pytest.mark.parametrize(
    "text", ["tree,spad\nT001,40\n", "date,tree,spad\n2026-06-22,T001,40\n", "date,tree,spad\n2026-08-01,T001,40\n"]
)
def test_undecided_survey_is_an_error_until_it_is_named(read_text, text):
    with pytest.raises(InputError) as raised:
        read_text(text)
    assert raised.value.option_names == ("survey",)
    assert read_text(text, survey_id=SECOND).readings[0].survey == SECOND


@pytest.mark.parametrize("column_name", ["Datum", "Date measured", "measurement_date", "Date/Time"])
def test_readings_of_another_date_are_refused_under_any_usual_heading(read_text, surveys, column_name):
    with pytest.raises(InputError, match="no survey is within 7 days"):
        read_text(f"{column_name},tree,spad\n2026-04-01,T001,40\n", surveys[:1])
    assert read_text("sowing date,tree,spad\n2026-04-01,T001,40\n", surveys[:1]).readings


def test_date_that_fits_two_surveys_in_either_order_is_an_error(read_text, surveys):
    candidates = [surveys[0]._replace(day=date(2026, 6, 7)), surveys[1]._replace(day=date(2026, 7, 6))]
    with pytest.raises(InputError, match="day or the month first"):
        read_text("date,tree,spad\n06/07/2026,T001,40\n", candidates)


def test_bad_rows_are_reported_by_line_and_a_correction_keeps_the_ids(read_text, surveys):
    text = "tree,spad1,spad2\nT001,40,42\nT002,450,44\nT003,,\nT004,4o,41\nT001,39,\n"
    readings, diagnostics = read_text(text, surveys[:1])
    assert [reading.values for reading in readings] == [(40, 42), (39,)]
    assert [diagnostic.parameters["lines"] for diagnostic in diagnostics] == ["3", "5"]
    corrected, _ = read_text(text.replace("450", "45").replace("40,", "41,"), surveys[:1])
    assert [corrected[0].id, corrected[2].id] == [reading.id for reading in readings]
    assert len({reading.id for reading in corrected}) == 3


def test_long_table_gives_only_the_target(read_text, surveys):
    readings, _ = read_text("tree,trait,value\nT001,SPAD,40\nT001,height,2.5\nT002,SPAD,43\n", surveys[:1])
    assert [(reading.plot, reading.values) for reading in readings] == [("T001", (40,)), ("T002", (43,))]


def test_projected_coordinates_become_degrees(read_text, surveys):
    readings, diagnostics = read_text(
        "easting,northing,spad\n500001.68,4599998.32,40\n501000,4599998,41\n", surveys[:1]
    )
    assert (readings[0].longitude, readings[0].latitude) == pytest.approx(get_season().positions[0], abs=3e-6)
    assert "no survey contains" in str(diagnostics[0])


@pytest.mark.slow
def test_leaf_numbers_go_to_the_scan_that_the_row_names(read_text, surveys, scans):
    text = "scan,leaf,spad\ntray-b.hdr,1,40\nTray-A,1,41\ntray-c,1,42\n"
    readings, diagnostics = read_text(text, [*surveys, *scans])
    assert [(reading.survey, reading.leaf) for reading in readings] == [("tray-b", 1), ("tray-a", 1)]
    assert "tray-c" in str(diagnostics[0])
    assert read_text("leaf,spad\n2,40\n", [*surveys, next(iter(scans))]).readings[0].survey == "tray-a"
