"""A join by id explains every column that the readings and the plots share, or it is refused."""

from pathlib import Path

import numpy as np
import pytest

from edge_runtime.core.errors import InputError
from edge_runtime.zones.id_evidence import check_shared_columns
from edge_runtime.zones.id_search import describe_missing_join, find_id_joins, select_id_join
from tests.support.trial_files import COLUMNS, PLOT_NUMBERS, ROW_NUMBERS, ROWS, make_table, select_rows

EXPECTED = {index: index for index in range(24)}
GENOTYPES = [f"G{number:02}" for number in PLOT_NUMBERS]
SPLIT_PLOTS = {"plot": [index // 2 + 1 for index in range(24)], "subplot": list("ab" * 12)}


def join_tables(reading_columns, plot_columns, id_option=None):
    """Return the `JoinCheck` of the selected join, or raise InputError as `extract` does."""
    table = make_table(Path("readings.csv"), reading_columns)
    plots = make_table(Path("plots.csv"), plot_columns)
    join = select_id_join(find_id_joins(table, plots, id_option))
    if join is None:
        raise InputError(describe_missing_join(table, plots))
    return check_shared_columns(join)


def format_ids(template):
    return [template.format(number) for number in PLOT_NUMBERS]


@pytest.mark.parametrize(
    ("reading_columns", "plot_columns"),
    [
        ({"rep": ROWS, "plot": COLUMNS}, {"plot_id": ROW_NUMBERS, "rep": ROWS, "plot": COLUMNS}),
        ({"Row": ROWS, "Tree": COLUMNS}, {"tree_id": ROW_NUMBERS, "row": ROWS, "tree": COLUMNS}),
        ({"Row No": ROWS, "Col": COLUMNS}, {"plot": ROW_NUMBERS, "row": ROWS, "column": COLUMNS}),
        ({"row": ["ABCD"[row - 1] for row in ROWS], "col": COLUMNS}, {"row": ROWS, "column": COLUMNS}),
        ({"id": ROW_NUMBERS, "rep": [1, 2, 3] * 8}, {"id": ROW_NUMBERS}),
        ({"id": ROW_NUMBERS, "row": ROWS, "col": COLUMNS}, {"id": ROW_NUMBERS}),
        (SPLIT_PLOTS, SPLIT_PLOTS),
        (SPLIT_PLOTS, SPLIT_PLOTS | {"id": PLOT_NUMBERS}),
        ({"plot": format_ids("P{}")}, {"plot": format_ids("P{:02}")}),
        ({"plot": format_ids("P{}")}, {"plot": PLOT_NUMBERS, "ID": ROW_NUMBERS}),
        ({"ID": PLOT_NUMBERS[::-1], "plot": format_ids("P{}")}, {"ID": ROW_NUMBERS, "name": format_ids("Plot {}")}),
        (
            {"plot": PLOT_NUMBERS, "treatment": ["N0", "N1"] * 12},
            {"plot": PLOT_NUMBERS, "treatment": ["low", "high"] * 12},
        ),
        ({"plot": PLOT_NUMBERS, "site": ["Ames"] * 24}, {"plot": PLOT_NUMBERS, "site": ["Ames farm"] * 24}),
        ({"plot": PLOT_NUMBERS, "trial": ["N-rate 1"] * 24}, {"plot": PLOT_NUMBERS, "trial": ["Nrate1"] * 24}),
        ({"plot": PLOT_NUMBERS, "Range": ROWS, "Row": COLUMNS}, {"plot": PLOT_NUMBERS, "row": ROWS, "column": COLUMNS}),
        ({"plot": PLOT_NUMBERS, "notes": ["ok", "wet"] * 12}, {"plot": PLOT_NUMBERS, "notes": ["wet", "ok"] * 12}),
    ],
)
def test_unambiguous_key_is_joined(reading_columns, plot_columns):
    assert join_tables(reading_columns, plot_columns).plot_indices == EXPECTED


@pytest.mark.parametrize(
    ("reading_columns", "plot_columns", "message"),
    [
        ({"Row": ROWS, "Tree": COLUMNS}, {"id": ROW_NUMBERS}, "'Tree' seems to count within each 'Row'.*add the same"),
        ({"row": ROWS, "tree": COLUMNS}, {"tree": ROW_NUMBERS, "row": ROWS}, "within each 'row'.*add the same"),
        ({"unit": PLOT_NUMBERS * 3, "plant": sorted([1, 2, 3] * 24)}, {"plot": PLOT_NUMBERS}, "give --id unit=plot$"),
        ({"plot": PLOT_NUMBERS, "genotype": GENOTYPES}, {"plot": ROW_NUMBERS, "genotype": GENOTYPES}, "--id genotype"),
        ({"plot": PLOT_NUMBERS, "treatment": COLUMNS}, {"plot": ROW_NUMBERS, "treatment": COLUMNS}, "'treatment' is"),
        (
            {"plot": PLOT_NUMBERS, "trial": ["B"] * 24},
            {"plot": PLOT_NUMBERS, "trial": ["A"] * 24},
            "'trial' is 'B', but 'A'",
        ),
        (
            {"plot": PLOT_NUMBERS, "Range": ROWS, "Row": COLUMNS},
            {"plot": ROW_NUMBERS, "row": ROWS, "column": COLUMNS},
            "'Row' is",
        ),
        ({"id": PLOT_NUMBERS}, {"id": ROW_NUMBERS, "plot": PLOT_NUMBERS}, "--id id or --id id=plot"),
        ({"id": ROW_NUMBERS, "plot": format_ids("X{}")}, {"id": PLOT_NUMBERS, "name": GENOTYPES}, "no column clearly"),
        ({"plot": format_ids("A{}")}, {"plot": format_ids("B{}")}, "no column clearly"),
    ],
)
def test_join_with_unexplained_columns_is_rejected(reading_columns, plot_columns, message):
    with pytest.raises(InputError, match=message):
        join_tables(reading_columns, plot_columns)


@pytest.mark.parametrize("column_name", ["trial", "Versuch"])
def test_rows_of_another_trial_are_not_joined(column_name):
    check = join_tables(
        {column_name: sorted("AB" * 24), "plot": PLOT_NUMBERS * 2}, {column_name: ["A"] * 24, "plot": PLOT_NUMBERS}
    )
    assert check.plot_indices == EXPECTED
    assert set(check.rejections.values()) == {f"'{column_name}' is 'B', but 'A' in plots.csv"}


def test_mistyped_cells_are_reported_and_ambiguous_row_is_skipped():
    check = join_tables(
        {"plot": PLOT_NUMBERS, "genotype": ["GO1", "G09", *GENOTYPES[2:]]},
        {"plot": PLOT_NUMBERS, "genotype": GENOTYPES},
    )
    assert check.plot_indices == {index: index for index in EXPECTED if index != 1}
    assert "line(s) 2, 3" in check.notes[0]


@pytest.mark.parametrize(("column_name", "plot_count"), [("rep", 24), ("leaf", 8), ("plant", 2)])
def test_replicate_counter_is_no_evidence_against_a_join(column_name, plot_count):
    readings = {"plot": PLOT_NUMBERS[:plot_count] * 3, column_name: sorted([1, 2, 3] * plot_count)}
    check = join_tables(readings, {"plot": PLOT_NUMBERS, "rep": ROWS})
    assert check.plot_indices == {row: row % plot_count for row in range(3 * plot_count)}


def test_rep_with_more_combinations_than_plots_numbers_readings():
    readings = {"plot": ROW_NUMBERS[:10] * 3, "rep": sorted([1, 2, 3] * 10)}
    assert join_tables(readings, {"plot": ROW_NUMBERS}).plot_indices == {row: row % 10 for row in range(30)}


def test_partial_sheet_that_looks_nested_is_joined_with_the_suggested_option():
    readings = {"plant": [1, 2] * 9, "plot": sorted(ROW_NUMBERS[:6] * 3), "rep": [1, 2, 3] * 6}
    with pytest.raises(InputError, match=r"'plot' seems to count within.*only those plots were read, give --id plot;"):
        join_tables(readings, {"plot": ROW_NUMBERS})
    assert join_tables(readings, {"plot": ROW_NUMBERS}, "plot").plot_indices == {row: row // 3 for row in range(18)}


def test_ids_that_differ_only_in_padding_stay_distinct():
    check = join_tables({"plot": ["P01", "P1", "P002"]}, {"plot": ["P1", "P01", "P2"]})
    assert check.plot_indices == {0: 1, 1: 0}


def test_generated_trials_join_correctly_or_are_rejected():
    rng = np.random.default_rng(0)
    joined_count = 0
    for _ in range(200):
        row_count, column_count = rng.integers(3, 8, 2)
        outer, inner = np.mgrid[1 : row_count + 1, 1 : column_count + 1].reshape(2, -1)
        outer_name, inner_name = rng.choice([("row", "tree"), ("rep", "plot"), ("block", "plot"), ("Row", "Col")])
        key = {str(outer_name): outer, str(inner_name): inner}
        plot_count = len(outer)
        # More readings than one row has plots, so that the sheet shows that its numbers start again.
        indices = rng.choice(plot_count, rng.integers(column_count + 1, plot_count + 1), replace=False)
        indices = rng.permutation(np.repeat(indices, rng.choice([1, 3])))
        readings = select_rows(key, indices)
        if rng.random() < 0.5:
            readings["ID"] = range(1, len(indices) + 1)
        order = rng.permutation(plot_count)
        has_key = rng.random() < 0.6
        plots = select_rows(key, order) if has_key else {}
        plots[str(rng.choice(["id", "plot_id", "tree_id", "fid"]))] = range(1, plot_count + 1)
        try:
            check = join_tables(readings, plots)
        except InputError:
            assert not has_key, (readings, plots)
        else:
            assert [order[check.plot_indices[row]] for row in range(len(indices))] == indices.tolist(), (key, plots)
            joined_count += 1
    assert joined_count > 100
