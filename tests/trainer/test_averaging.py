"""Which rows of a plot are averaged. All readings are simulated."""

from pathlib import Path

import numpy as np
import pytest

from edge_runtime.core.errors import InputError
from edge_runtime.io.tables.text_table import TextTable
from trainer.samples.replicates import average_replicates

PLOT_SPAD = dict(enumerate((26 + 2.4 * np.random.default_rng(3).permutation(12)).round(1).tolist(), 1))


def average_rows(header, rows):
    """Return the averaged rows as dictionaries, and the notes. The column `plot` identifies the plots."""
    raw_table = TextTable(
        Path("sheet.csv"), header, [list(map(str, row)) for row in rows], list(range(2, len(rows) + 2))
    )
    averaged = average_replicates(raw_table, raw_table.get_texts(header.index("plot")))
    return [dict(zip(header, row, strict=True)) for row in averaged.raw_table.rows], averaged.notes


def get_means(rows, column_name="spad"):
    return sorted((int(row["plot"]), round(float(row[column_name]), 6)) for row in rows)


def make_expected_means(*offsets):
    return sorted((plot, round(spad + offset, 6)) for plot, spad in PLOT_SPAD.items() for offset in offsets)


@pytest.mark.parametrize("reading_name", ["spad", "Reading", "Wert"])
@pytest.mark.parametrize(
    "make_cell",
    [
        pytest.param(lambda _, leaf: leaf, id="leaf number"),
        pytest.param(lambda _, leaf: f"L{leaf}", id="leaf label"),
        pytest.param(lambda _, leaf: "abc"[leaf - 1], id="letter"),
        pytest.param(lambda plot, leaf: 3 * plot + leaf - 3, id="record counter"),
        pytest.param(lambda plot, leaf: 3 * plot + leaf + 500, id="continued record counter"),
        pytest.param(lambda _, leaf: f"09:{leaf:02}", id="time of day"),
        pytest.param(lambda plot, leaf: f"2026-06-15 09:{plot:02}:{leaf:02}.000-05:00", id="timestamp"),
        pytest.param(lambda _, leaf: f"2026-06-{15 + leaf // 3}T{(21 + leaf) % 24:02}:10Z", id="across midnight"),
        pytest.param(lambda plot, leaf: 1_781_500_000 + 60 * plot + leaf, id="unix time"),
        pytest.param(lambda plot, leaf: f"IMG_{plot}{leaf}.jpg", id="photograph"),
        pytest.param(lambda _, leaf: "torn" if leaf == 1 else "", id="remark"),
        pytest.param(lambda plot, leaf: 20 + plot / 7 + leaf / 3, id="temperature"),
    ],
)
def test_replicate_labels_do_not_prevent_averaging(make_cell, reading_name):
    rows = [
        [plot, make_cell(plot, leaf), spad + 2 * leaf - 4] for plot, spad in PLOT_SPAD.items() for leaf in (1, 2, 3)
    ]
    rows, _ = average_rows(["plot", "extra", reading_name], rows)
    assert get_means(rows, reading_name) == make_expected_means(0)


@pytest.mark.parametrize(
    ("column_name", "levels", "offset"),
    [
        ("Datum", ("15.06.2026", "16.06.2026"), 0),
        ("when", ("2026-06-15T09:00", "2026-07-15T09:00"), 0),
        ("when", ("15 Jun", "2 Jul"), 0),
        ("when", (20260615, 20260616), 0),
        ("when", (46188.4, 46189.4), 0),
        ("DAS", (30, 60), 0),
        ("scan", (1, 2), 0),
        ("Termin", (1, 2), 8),
        ("Stadium", ("V6", "R1"), 4),
        ("position", ("upper", "lower"), -6),
        ("Timepoint", ("T1", "T2"), 0),
        ("Termin", ("T1", "T2"), 0),
        ("EC", (65, 69), 0),
        ("Stadium", ("Z31", "Z39"), 0),
        ("Monat", ("Juni", "Juli"), 0),
        ("leaf", ("flag", "lower"), 0),
        ("Merkmal", ("SPAD", "Höhe"), 0),
        ("treatment", (1, 2), 2),
        ("subplot", ("a", "b"), 2),
        ("Round", (1, 2), 2),
        ("trial", (1, 2), 0),
        ("site", ("A", "B"), 0),
        ("block", (1, 2), 0),
        ("Time", (1, 2), 2),
        ("side", ("sun", "shade"), 8),
        ("leaf", (3, 7), 8),
    ],
)
@pytest.mark.parametrize("leaf_count", [1, 3])
def test_factor_prevents_averaging(column_name, levels, offset, leaf_count):
    rows = [
        [plot, level, leaf + 1, spad + index * offset + leaf - (leaf_count - 1) / 2]
        for plot, spad in PLOT_SPAD.items()
        for index, level in enumerate(levels)
        for leaf in range(leaf_count)
    ]
    rows, notes = average_rows(["plot", column_name, "n", "value"], rows)
    assert get_means(rows, "value") == make_expected_means(0, offset)
    assert f"not averaged across {column_name!r}" in notes[-1]


@pytest.mark.parametrize(
    ("column_name", "labels"),
    [
        ("Initials", ("JK", "MB")),
        ("Measured by", ("Ann", "Bo")),
        ("Meter", ("old", "new")),
        ("side", ("east", "west")),
        ("row", (2, 3)),
        ("plant", (3, 7)),
        ("tree", ("T1", "T2")),
        ("subsample", ("I", "II")),
    ],
)
def test_balanced_sample_labels_are_averaged(column_name, labels):
    rows = [
        [plot, label, spad + offset]
        for plot, spad in PLOT_SPAD.items()
        for label, offset in zip(labels, (-1, 1), strict=True)
    ]
    assert get_means(average_rows(["plot", column_name, "spad"], rows)[0]) == make_expected_means(0)


def test_factor_with_equal_means_prevents_averaging():
    late_spad = list(PLOT_SPAD.values())[::-1]
    rows = [[plot, "early", spad] for plot, spad in PLOT_SPAD.items()]
    rows += [[plot, "late", spad] for plot, spad in zip(PLOT_SPAD, late_spad, strict=True)]
    assert len(average_rows(["plot", "round", "spad"], rows)[0]) == len(rows)


def test_factor_with_missing_rows_prevents_averaging():
    rows = [
        [plot, level, spad + leaf]
        for plot, spad in PLOT_SPAD.items()
        for level in ("early", "late")[: 1 if plot <= 2 else 2]
        for leaf in (-1, 0, 1)
    ]
    assert len(average_rows(["plot", "round", "spad"], rows[1:])[0]) == 22


def test_note_lists_varying_columns():
    people = ("Ann", "Bo", "Cy")
    rows = [[plot, leaf + 1, people[leaf], "x", spad + leaf] for plot, spad in PLOT_SPAD.items() for leaf in range(3)]
    _, notes = average_rows(["plot", "leaf", "person", "constant", "spad"], rows)
    assert notes == ("36 readings were averaged into 12 rows, across 'leaf', 'person'",)


@pytest.mark.parametrize("empty_cell", ["", "NA"])
def test_rows_without_a_trait_are_not_averaged(empty_cell):
    rows = [[1, "SPAD", 40], [1, empty_cell, 42], [1, empty_cell, 90], [2, empty_cell, 30], [2, empty_cell, 80]]
    averaged, notes = average_rows(["plot", "trait", "value"], rows)
    assert len(averaged) == len(rows)
    assert "'trait' names no trait on line 3" in notes[0]


@pytest.mark.parametrize(
    ("column_name", "unit"), [("spad", ""), ("chlorophyll", ""), ("Reading", "SPAD"), ("Reading", "")]
)
@pytest.mark.parametrize("code", [0, -9, -1, 99.9])
def test_missing_value_code_is_not_averaged(column_name, unit, code):
    rows = [[1, unit, 44], [1, unit, code], [1, unit, 44], [2, unit, 31], [2, unit, 32]]
    with pytest.raises(InputError, match=f"line 3: {code} looks like a code"):
        average_rows(["plot", "Units", column_name], rows)


def test_zero_among_low_readings_is_averaged():
    rows = [[1, 3], [1, 0], [1, 6], [2, 40], [2, 42], [3, 45], [3, 47]]
    assert get_means(average_rows(["plot", "spad"], rows)[0]) == [(1, 3), (2, 41), (3, 46)]


def test_dates_written_once_a_day_prevent_averaging():
    rows = [
        [plot, date if plot == 1 else "", spad + offset]
        for date, offset in (("2026-06-15", 0), ("2026-07-15", 5))
        for plot, spad in PLOT_SPAD.items()
    ]
    assert get_means(average_rows(["plot", "when", "spad"], rows)[0]) == make_expected_means(0, 5)


def test_reading_column_is_averaged_beside_a_record_counter():
    rows = [
        [plot, "SPAD", spad + offset] for plot, spad in PLOT_SPAD.items() for offset in ((0,), (-1, 0, 1))[plot % 2]
    ]
    rows, _ = average_rows(["Sample", "plot", "Units", "Reading"], [[index, *row] for index, row in enumerate(rows, 1)])
    assert get_means(rows, "Reading") == make_expected_means(0)
    assert rows[0]["Sample"] == ""


def test_other_meter_columns_are_merged_without_range_check():
    rows = [
        [plot, spad + offset, 250 + 10 * offset, 1000, "over" if plot + offset == 0 else 1]
        for plot, spad in PLOT_SPAD.items()
        for offset in (-1, 1)
    ]
    rows, _ = average_rows(["plot", "SPAD", "SPAD_420_intensity", "SPAD_650_intensity", "PAR"], rows)
    assert get_means(rows, "SPAD") == make_expected_means(0)
    assert list(rows[0].values())[2:] == ["250", "1000", "over"]


@pytest.mark.parametrize(("column_name", "unit"), [("spad", ""), ("leaf SPAD", ""), ("Reading", "SPAD")])
@pytest.mark.parametrize(("cell", "message"), [(310, "no meter reads 310"), ("3O.5", "is not a number")])
def test_mistyped_replicate_is_rejected(column_name, unit, cell, message):
    with pytest.raises(InputError, match=f"line 3.*{message}"):
        average_rows(["plot", "Units", column_name], [[1, unit, 30], [1, unit, cell], [1, unit, 32]])


def make_field_book_export(rng):
    """Return a long table with two days of SPAD, a height and a text trait, and the expected numeric rows."""
    header = ["plot", "seed_name", "trait", "value", "timestamp", "person", "location", "number"]
    rows = []
    expected = []
    for plot, spad in PLOT_SPAD.items():
        for trait, day, values in (
            ("SPAD", 15, rng.normal(spad, 2, rng.integers(1, 5)).round(1)),
            ("SPAD", 29, rng.normal(spad, 2, 3).round(1)),
            ("height", 15, rng.normal(45, 5, 2).round()),
        ):
            expected.append((plot, round(values.mean(), 6)))
            for number, value in enumerate(values, 1):
                timestamp = f"2026-06-{day} 09:{plot:02}:{number:02}.120-05:00"
                rows.append([plot, "Kite", trait, value, timestamp, "Ann", f"41.{plot}{number}; -93.1", number])
        rows.append([plot, "Kite", "notes", "lodged", "2026-06-15 10:00:00.000-05:00", "Ann", "", 1])
    return header, rows, sorted(expected)


def make_wide_sheet(rng):
    """Return a table with two growth stages and three leaves, and the expected rows."""
    rows = []
    expected = []
    for plot, spad in PLOT_SPAD.items():
        for stage, offset in (("tillering", 0), ("heading", 7)):
            values = rng.normal(spad + offset, 2, 3).round(1)
            expected.append((plot, round(values.mean(), 6)))
            rows += [[plot, stage, leaf, value] for leaf, value in enumerate(values, 1)]
    return ["plot", "Stadium", "Blatt", "value"], rows, sorted(expected)


@pytest.mark.slow
@pytest.mark.parametrize("make_table", [make_field_book_export, make_wide_sheet])
@pytest.mark.parametrize("seed", range(12))
def test_means_are_invariant_to_order_and_unrelated_columns(make_table, seed):
    rng = np.random.default_rng(seed)
    header, rows, expected = make_table(rng)
    unrelated_columns = {
        "colour": rng.choice(["tan", "grey"], len(rows)),
        "score": rng.integers(1, 4, len(rows)),
        "noise": rng.normal(0, 1, len(rows)),
        "barcode": rng.integers(10**5, 10**6, len(rows)),
        "batch": np.arange(len(rows)) % 2,
        "constant": ["x"] * len(rows),
    }
    header = [*header, *unrelated_columns]
    rows = [[*row, *unrelated_values] for row, *unrelated_values in zip(rows, *unrelated_columns.values(), strict=True)]
    column_order = rng.permutation(len(header))
    shuffled = [[rows[row][column] for column in column_order] for row in rng.permutation(len(rows))]
    averaged, _ = average_rows([header[column] for column in column_order], shuffled)
    assert get_means([row for row in averaged if row["value"] != "lodged"], "value") == expected
