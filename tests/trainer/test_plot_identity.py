"""Readings are joined to plots on evidence in both files."""

from types import SimpleNamespace

import numpy as np
import pytest
import shapely

from edge_runtime.core.errors import InputError
from edge_runtime.zones.options import ZoneOptions
from tests.support.trial_files import (
    COLUMNS,
    EASTINGS,
    GRID,
    NORTHINGS,
    OUTLINES,
    PLOT_NUMBERS,
    ROW_NUMBERS,
    ROWS,
    select_rows,
    sort_rows,
    write_columns,
)
from trainer.samples.joining import join_readings

SCENE = SimpleNamespace(grid=GRID, metadata=SimpleNamespace(source="trial", position_accuracy=None, placement=None))
SPAD = [20.5 + number for number in PLOT_NUMBERS]
EXPECTED = dict(enumerate(SPAD))
NAMES = [f"P{number:02}" for number in PLOT_NUMBERS]
COORDINATES = {"x": EASTINGS, "y": NORTHINGS}


@pytest.fixture
def join(tmp_path):
    def run_join(reading_columns, plot_columns, **options):
        """Return the mean SPAD of each plot by its index in `OUTLINES`, and the notes."""
        plots = write_columns(tmp_path / "plots.csv", {"wkt": OUTLINES} | plot_columns)
        samples = write_columns(tmp_path / "readings.csv", reading_columns)
        readings = join_readings(samples, ZoneOptions(plots=plots, **options), SCENE, 3.0)
        means = readings.raw_table.parse_numbers(readings.raw_table.require_column("spad")).tolist()
        pairs = [(region, mean) for region, mean in zip(readings.regions, means, strict=True) if region]
        means_by_plot = {OUTLINES.index(shapely.to_wkt(region.geometry)): mean for region, mean in pairs}
        assert len(means_by_plot) == len(pairs)
        return means_by_plot, " ".join(readings.notes)

    return run_join


def make_readings(**columns):
    """Return one reading of each plot, in the order of the plot numbers."""
    return sort_rows(columns | {"spad": SPAD}, "spad")


@pytest.mark.parametrize(
    ("reading_columns", "plot_columns", "description"),
    [
        ({"PlotID": PLOT_NUMBERS}, {"ID": ROW_NUMBERS, "PlotID": PLOT_NUMBERS}, "'PlotID' to 'PlotID'"),
        ({"PlotID": PLOT_NUMBERS}, {"Plot": ROW_NUMBERS, "plot_id": PLOT_NUMBERS}, "'PlotID' to 'plot_id'"),
        ({"plot": PLOT_NUMBERS}, {"PlotName": PLOT_NUMBERS}, "'plot' to 'PlotName'"),
        ({"plot": PLOT_NUMBERS}, {"fid": ROW_NUMBERS, "name": PLOT_NUMBERS}, "'plot' to 'name'"),
        ({"plot": PLOT_NUMBERS}, {"Parzelle": PLOT_NUMBERS, "label": ["Tree"] * 24}, "'plot' to 'Parzelle'"),
        ({"Parzelle": PLOT_NUMBERS}, {"id": ROW_NUMBERS, "Parzelle": PLOT_NUMBERS}, "'Parzelle' to 'Parzelle'"),
        ({"id": PLOT_NUMBERS, "code": NAMES}, {"id": ROW_NUMBERS, "unit": NAMES}, "'code' to 'unit'"),
        ({"id": PLOT_NUMBERS, "rep": ROWS}, {"id": PLOT_NUMBERS}, "'id' to 'id'"),
        ({"Range": ROWS, "Row": COLUMNS}, {"id": ROW_NUMBERS, "range": ROWS, "row": COLUMNS}, "'Range,Row' to"),
        ({"row": ROWS, "tree": COLUMNS}, {"id": ROW_NUMBERS, "row": ROWS, "tree": COLUMNS}, "'row,tree' to"),
    ],
)
def test_join_selects_matching_columns(join, reading_columns, plot_columns, description):
    means, notes = join(make_readings(**reading_columns), plot_columns)
    assert means == EXPECTED
    assert description in notes


@pytest.mark.parametrize("plot_columns", [{}, {"label": ["Tree"] * 24}, {"fid": ROW_NUMBERS}])
def test_position_in_the_file_is_not_matched_to_plot_numbers(join, plot_columns):
    with pytest.raises(InputError, match="no coordinates locate the readings"):
        join(make_readings(plot=PLOT_NUMBERS), plot_columns)


def test_counter_does_not_replace_mismatched_id_column(join):
    with pytest.raises(InputError, match="'plot' \\(101"):
        join(make_readings(plot=PLOT_NUMBERS), {"ID": ROW_NUMBERS, "plot": [100 + number for number in PLOT_NUMBERS]})


@pytest.mark.parametrize(
    ("reading_columns", "plot_columns", "options"),
    [
        ({"plot": PLOT_NUMBERS}, {"ID": ROW_NUMBERS, "Parzelle": PLOT_NUMBERS}, ["plot=Parzelle", "plot=ID"]),
        ({"id": ROW_NUMBERS, "Parzelle": PLOT_NUMBERS}, {"plot": PLOT_NUMBERS}, ["Parzelle=plot", "id=plot"]),
        (
            {"plot": PLOT_NUMBERS, "range": ROWS, "row": COLUMNS},
            {"plot": ROW_NUMBERS, "range": ROWS, "row": COLUMNS},
            ["range,row", "plot"],
        ),
    ],
)
def test_conflicting_joins_error_lists_id_options(join, reading_columns, plot_columns, options):
    readings = make_readings(**reading_columns)
    with pytest.raises(InputError, match="give different plots") as error:
        join(readings, plot_columns)
    for option in options:
        assert f"--id {option}" in str(error.value)
    assert join(readings, plot_columns, id=options[0])[0] == EXPECTED


def test_id_option_may_name_the_column_of_one_file(join):
    readings = make_readings(plot=PLOT_NUMBERS)
    assert join(readings, {"ID": ROW_NUMBERS, "Parzelle": PLOT_NUMBERS}, id="Parzelle")[0] == EXPECTED
    assert join(make_readings(Nummer=PLOT_NUMBERS), {"plot": PLOT_NUMBERS}, id="Nummer")[0] == EXPECTED


def test_id_option_with_unknown_column_is_rejected(join):
    readings = make_readings(plot=PLOT_NUMBERS)
    with pytest.raises(InputError, match="no column 'absent'"):
        join(readings, {"plot": PLOT_NUMBERS}, id="absent")


@pytest.mark.parametrize(
    ("reading_columns", "plot_columns"),
    [
        pytest.param({"id": PLOT_NUMBERS, "plot": ROW_NUMBERS}, {"id": ROW_NUMBERS}, id="plan's sheet"),
        pytest.param({"id": PLOT_NUMBERS, "plot": ROW_NUMBERS}, {}, id="plan's sheet for plots without ids"),
        pytest.param({"name": PLOT_NUMBERS}, {"plot": ROW_NUMBERS}, id="waypoint numbers"),
    ],
)
def test_coordinates_decide_between_counters_and_ids(join, reading_columns, plot_columns):
    assert join(make_readings(**reading_columns, **COORDINATES), plot_columns)[0] == EXPECTED


def test_ids_contradicting_coordinates_are_rejected(join):
    with pytest.raises(InputError, match=r"lie up to 28 m from the plot that 'plot' names.*--id plot"):
        join(make_readings(plot=PLOT_NUMBERS, **COORDINATES), {"plot": ROW_NUMBERS})


def test_single_stale_fix_is_noted(join):
    means, notes = join(
        make_readings(plot=PLOT_NUMBERS, x=[EASTINGS[5], *EASTINGS[1:]], y=NORTHINGS), {"plot": PLOT_NUMBERS}
    )
    assert means == EXPECTED
    assert "line(s) 2 lie up to" in notes


def test_single_site_position_is_ignored(join):
    site = {"x": EASTINGS[:1] * 24, "y": NORTHINGS[:1] * 24}
    assert join(make_readings(plot=PLOT_NUMBERS, **site), {"plot": PLOT_NUMBERS})[0] == EXPECTED


def test_escaped_and_decomposed_ids_match(join):
    plot_ids = ["+N", "-N", "=N", "caf\N{LATIN SMALL LETTER E WITH ACUTE}", *NAMES[4:]]
    reading_ids = ["'+N", "'-N", "'=N", "cafe\N{COMBINING ACUTE ACCENT}", *NAMES[4:]]
    assert join(make_readings(plot=reading_ids), {"plot": plot_ids})[0] == EXPECTED


def perturb_table(columns, rng):
    """Return `columns` with shuffled rows and columns, and up to two unrelated columns."""
    row_count = len(next(iter(columns.values())))
    columns = select_rows(columns, rng.permutation(row_count))
    unrelated = [
        ("ID", range(1, row_count + 1)),
        ("n", range(1, row_count + 1)),
        ("fid", range(row_count)),
        ("label", ["Tree"] * row_count),
        ("batch", [7] * row_count),
        ("score", rng.random(row_count).round(3)),
    ]
    for index in rng.choice(len(unrelated), rng.integers(3), replace=False):
        column_name, values = unrelated[index]
        if column_name.lower() not in columns:
            columns[column_name] = list(values)
    return {column_name: columns[column_name] for column_name in rng.permutation(list(columns)).tolist()}


@pytest.mark.slow
@pytest.mark.parametrize("ids", [PLOT_NUMBERS, NAMES], ids=["numbers", "names"])
@pytest.mark.parametrize("id_name", ["plot", "TreeNo", "id", "name", "Parzelle"])
def test_perturbed_tables_join_identically_or_report_conflict(join, id_name, ids):
    rng = np.random.default_rng(0)
    error_messages = []
    for _ in range(20):
        plot_indices = rng.choice(24, rng.choice([9, 24]), replace=False).tolist()
        offsets = [(0,), (-1, 0, 1)][rng.integers(2)]
        readings = {
            id_name: [ids[index] for index in plot_indices for _ in offsets],
            "spad": [SPAD[index] + offset for index in plot_indices for offset in offsets],
        }
        try:
            means, _ = join(perturb_table(readings, rng), perturb_table({id_name: ids, "wkt": OUTLINES}, rng))
        except InputError as error:
            error_messages.append(str(error))
        else:
            assert means == {index: SPAD[index] for index in plot_indices}
    assert all(f"{id_name!r} to {id_name!r}" in message and "--id" in message for message in error_messages)
    is_certain = ids is NAMES or id_name in ("plot", "TreeNo")
    assert len(error_messages) <= (0 if is_certain else 15)
