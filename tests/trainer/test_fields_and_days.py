"""A field and a day mean the same to the trainer and to a map."""

from datetime import date

import numpy as np
import pytest

from edge_runtime.model.applicability import InputConditions, assess_applicability
from edge_runtime.model.model import Model
from edge_runtime.model.scope import SamplingSession, Scope
from tests.support.builders import MAVIC_BANDS, write_rows
from tests.support.commands import run_cli
from trainer.simulation.spectra import compute_leaf_reflectance

JUNE = date(2026, 6, 15)
JULY = date(2026, 7, 15)
JULY_SHIFT = 10
ROW_COUNT = 12
DEGREES_PER_METRE = 1 / 111_320  # at the equator


def to_longitude(east_metres):
    return 30 + DEGREES_PER_METRE * east_metres


def make_columns(day, shift=0, east_metres=0, **extra_columns):
    """Return the columns of one visit. With `east_metres` None, it states no position."""
    rng = np.random.default_rng(day.month)
    spad = rng.uniform(25, 50, ROW_COUNT)
    centres = np.array([band.centre for band in MAVIC_BANDS])
    reflectance = compute_leaf_reflectance(centres, spad) * rng.normal(1, 0.003, (4, ROW_COUNT))
    columns = {"date": str(day), "spad": spad + shift}
    columns |= dict(zip([band.name for band in MAVIC_BANDS], reflectance, strict=True))
    if east_metres is not None:
        columns |= {"longitude": to_longitude(east_metres + np.arange(ROW_COUNT)), "latitude": 1.0}
    return {column_name: np.resize(values, ROW_COUNT) for column_name, values in (columns | extra_columns).items()}


def train_model(directory, *visits, command="adapt"):
    column_names = list(dict.fromkeys(column_name for visit in visits for column_name in visit))
    rows = [
        [visit[name][row] if name in visit else "" for name in column_names]
        for visit in visits
        for row in range(ROW_COUNT)
    ]
    path = write_rows(directory / "t.csv", column_names, rows)
    if command == "adapt":
        run_cli("adapt", "mavic3m", path, target="spad", out=directory / "model.onnx", overwrite=True)
    else:
        run_cli("study", path, target="spad", recipe="index", out=directory, overwrite=True)
    return Model.load(directory / "model.onnx")


def make_image_conditions(day, east_metres=0, width_metres=50):
    bounds = (to_longitude(east_metres), 0.9999, to_longitude(east_metres + width_metres), 1.0001)
    return InputConditions("reflectance", None, day, bounds)


def measure_july_shift(model, east_metres=0):
    june, july = (model.assess_applicability(make_image_conditions(day, east_metres)).offset for day in (JUNE, JULY))
    return july - june


HALVES = {"location": ["west half", "east half"]}
PLANT_NAMES = {"location": [f"tree {index}" for index in range(ROW_COUNT)]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("june_columns", "july_columns"),
    [
        ({"field": "Home"}, {}),
        (HALVES, HALVES),
        (PLANT_NAMES, PLANT_NAMES),
        ({"field": "Home"}, {"site": "Home farm"}),
        ({}, {"east_metres": None}),
        ({"field": "Home"}, {"east_metres": None, "site": "HOME"}),
        ({}, {"east_metres": None, "location": "1.00001; 30.00002"}),
        ({}, {"date": "", "flight date": "15 July 2026"}),
    ],
)
def test_columns_do_not_divide_one_field(tmp_path, june_columns, july_columns):
    model = train_model(tmp_path, make_columns(JUNE, **june_columns), make_columns(JULY, JULY_SHIFT, **july_columns))
    assert len(model.card.scope.occasions) == 2
    assert measure_july_shift(model) == pytest.approx(JULY_SHIFT, abs=1)
    assert model.assess_applicability(make_image_conditions(JUNE, 50_000)).ranking_reason


@pytest.mark.slow
def test_study_of_named_halves_ranks_other_field(tmp_path):
    model = train_model(tmp_path, make_columns(JUNE, **HALVES), make_columns(JULY, **HALVES), command="study")
    assert not model.assess_applicability(make_image_conditions(JUNE)).ranking_reason
    assert model.assess_applicability(make_image_conditions(JUNE, 50_000)).ranking_reason


def test_names_without_positions_keep_each_days_offset(tmp_path):
    visits = make_columns(JUNE, 0, None, **HALVES), make_columns(JULY, JULY_SHIFT, None, **HALVES)
    assert measure_july_shift(train_model(tmp_path, *visits)) == pytest.approx(JULY_SHIFT, abs=1)


def test_long_field_has_each_days_offset_at_both_ends(tmp_path):
    model = train_model(tmp_path, make_columns(JUNE), make_columns(JULY, JULY_SHIFT, east_metres=450))
    assert measure_july_shift(model, -400) == pytest.approx(JULY_SHIFT, abs=1)
    assert measure_july_shift(model, 850) == pytest.approx(JULY_SHIFT, abs=1)


def test_map_near_two_fields_uses_own_field_offset(tmp_path):
    model = train_model(tmp_path, make_columns(JUNE), make_columns(JUNE, 8, east_metres=600, red=0.05))
    west, east = model.card.scope.occasions
    assert west.offset != east.offset
    assert model.assess_applicability(make_image_conditions(JUNE, 0, 300)).offset == west.offset
    assert model.assess_applicability(make_image_conditions(JUNE, 350, 300)).offset == east.offset
    notes = model.assess_applicability(make_image_conditions(JUNE, 0, 700)).notes
    assert "several-fields" in [note.code for note in notes]


def test_undated_rows_are_no_evidence_of_another_day(tmp_path):
    model = train_model(tmp_path, make_columns(JUNE), make_columns(JULY, date=""))
    applicability = model.assess_applicability(make_image_conditions(date(2026, 10, 1)))
    assert applicability.ranking_reason.code == "ranking-distant-day"


def test_readings_of_one_image_share_one_day(tmp_path):
    model = train_model(tmp_path, make_columns(JUNE, image_id="abc"), make_columns(JULY, image_id="abc"))
    assert [session.day for session in model.card.scope.occasions] == [JUNE]


def test_utc_timestamp_is_read_as_the_local_day(tmp_path):
    model = train_model(tmp_path, make_columns(JUNE, date="2026-06-14T23:10:00Z"))
    assert [session.day for session in model.card.scope.occasions] == [JUNE]


def test_stored_scope_with_named_halves_keeps_its_estimates(tmp_path):
    conditions = make_image_conditions(JUNE)
    halves = [SamplingSession(day=JUNE, field=name, bounds=conditions.bounds, readings=6, offset=3) for name in "ab"]
    stored_scope = Scope.model_validate_json(Scope(occasions=halves, other_day=5, other_field=4).model_dump_json())
    card = train_model(tmp_path, make_columns(JUNE)).card.model_copy(update={"scope": stored_scope})
    applicability = assess_applicability(card, conditions, typical_value=40)
    assert applicability.offset == 0
    assert applicability.drift == 5
