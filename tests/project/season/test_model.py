"""The season's model, from readings on the simulated orchard and on simulated scans."""

import sys
from datetime import date

import numpy as np
import pytest

from edge_runtime.model.file import deserialise_model
from edge_runtime.model.model import Model
from spadmap.project.season import extraction
from spadmap.project.season.fit import MIN_PLANT_COUNT
from spadmap.project.season.model import fit_season_model
from spadmap.project.season.readings import PlantReading
from tests.support.seasons import get_season
from trainer.adaptation.readings import MIN_READING_COUNT


def make_readings(survey_index, count, *, offset=0.0, has_ids=True, has_positions=False):
    survey = get_season().surveys[survey_index]
    readings = []
    for tree in survey.select_trees(count):
        reading = PlantReading(
            f"{survey_index}-{tree}", survey.day.isoformat(), (survey.meter_readings[tree] + offset,)
        )
        if has_ids:
            reading = reading._replace(plot=f"T{tree + 1:03}")
        if has_positions:
            reading = reading._replace(longitude=survey.positions[tree, 0], latitude=survey.positions[tree, 1])
        readings.append(reading)
    return readings


def list_codes(fit):
    return [diagnostic.code for diagnostic in fit.diagnostics]


def test_under_ten_plants_give_no_model_and_the_missing_count(surveys, tmp_path):
    readings = make_readings(0, 7)
    repeats = [reading._replace(id=f"{reading.id}-again") for reading in readings]
    fit = fit_season_model(readings + repeats, surveys, tmp_path)
    assert fit.model is None
    assert fit.missing_count == 3
    assert list_codes(fit) == ["readings-needed"]
    assert MIN_PLANT_COUNT == MIN_READING_COUNT


@pytest.mark.slow
def test_second_date_gets_its_offset_from_five_readings_without_redoing_the_first(surveys, tmp_path, monkeypatch):
    first = fit_season_model(make_readings(0, 12), surveys, tmp_path)
    extracted_paths = []
    extract = extraction.extract_from_images

    def record_extraction(scenes, *arguments):
        extracted_paths.extend(scenes[0].files)
        return extract(scenes, *arguments)

    monkeypatch.setattr(extraction, "extract_from_images", record_extraction)
    second = fit_season_model(make_readings(0, 12) + make_readings(1, 5, offset=6), surveys, tmp_path)
    assert extracted_paths == [surveys[1].reflectance_path]
    assert not second.unused
    assert second.rmse < 3
    assert [count for count, _ in second.history] == list(range(10, 18))
    assert np.array(second.history[:3]) == pytest.approx(np.array(first.history))
    offsets = {session.day: session.offset for session in Model(deserialise_model(second.model)).card.scope.occasions}
    assert offsets[date(2026, 6, 29)] - offsets[date(2026, 6, 15)] == pytest.approx(6, abs=2)


@pytest.mark.slow
def test_bad_readings_are_reported_by_id_and_leave_the_model_as_without_them(surveys, tmp_path):
    readings = make_readings(0, 12)
    first_id, second_id = (survey.id for survey in surveys)
    longitude, latitude = get_season().positions[0]
    bad_readings = {
        "range of 0 to 99.9": PlantReading("a", first_id, (450.0,), "T002"),
        "4.5 is far off": PlantReading("b", first_id, (4.5,), "T003"),
        "4.8 is far off": PlantReading("c", first_id, (4.8,), readings[0].plot),
        "differ too much": PlantReading("d", first_id, (45.0, 4.6, 44.0), "T004"),
        "no plot called": PlantReading("e", first_id, (45.0,), "T999"),
        "plant": PlantReading("f", second_id, (45.0,), f"T{get_season().removed_index + 1:03}"),
        "outside the image": PlantReading("g", first_id, (45.0,), longitude=longitude + 1, latitude=latitude),
        "m from the plot": PlantReading("h", first_id, (45.0,), "T048", longitude=longitude, latitude=latitude),
        "no survey": PlantReading("i", "2020-01-01", (45.0,), "T005"),
    }
    fit = fit_season_model([*readings, *bad_readings.values()], surveys, tmp_path)
    assert list(fit.unused) == [reading.id for reading in bad_readings.values()]
    for expected_text, reading in bad_readings.items():
        assert expected_text in fit.unused[reading.id]
    assert fit.rmse == pytest.approx(fit_season_model(readings, surveys, tmp_path).rmse)


@pytest.mark.parametrize("has_other_numbering", [False, True])
def test_positions_find_the_trees(surveys, tmp_path, has_other_numbering):
    expected = {reading.id: reading.plot for reading in make_readings(0, 9)}
    readings = make_readings(0, 9, has_ids=False, has_positions=True)
    if has_other_numbering:
        readings = [reading._replace(plot=f"T{number:03}") for number, reading in enumerate(readings, 1)]
    assert fit_season_model(readings, surveys, tmp_path).plot_ids == expected


def test_readings_unrelated_to_the_image_give_no_model_and_no_plateau(surveys, tmp_path):
    readings = [reading._replace(values=(44.0 + index % 2,)) for index, reading in enumerate(make_readings(0, 10))]
    fit = fit_season_model(readings, surveys, tmp_path)
    assert fit.model is None
    assert not fit.has_plateaued
    assert set(list_codes(fit)) & {"model-without-skill", "model-not-fitted"}


@pytest.mark.slow
def test_leaves_of_several_scans_are_pooled_apart_from_a_field(surveys, scans, tmp_path):
    readings = [
        PlantReading(f"{scan.id}-{leaf}", scan.id, (value,), leaf=leaf)
        for scan, spad in scans.items()
        for leaf, value in enumerate(spad.tolist(), 1)
    ]
    unusable = [PlantReading("absent", "tray-a", (40.0,), leaf=7), *make_readings(0, 1)]
    fit = fit_season_model(readings + unusable, [*surveys, *scans], tmp_path)
    assert fit.survey_ids == ("tray-a", "tray-b")
    assert list(fit.unused) == [reading.id for reading in unusable]
    assert fit.plant_count == 12
    assert fit.rmse < 3


def test_missing_trainer_is_a_diagnostic(surveys, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "spadmap.project.season.training", None)
    assert list_codes(fit_season_model(make_readings(0, 12), surveys, tmp_path)) == ["trainer-missing"]
