"""The ids of a plot file, and the join of a trial's design to its grid."""

import json

import numpy as np
import pytest
import shapely

from edge_runtime.core.errors import InputError
from edge_runtime.zones.options import GridOptions, ZoneOptions
from edge_runtime.zones.plots import Plots
from edge_runtime.zones.trial_design import join_design
from tests.support.builders import read_rows, write_rows
from tests.support.commands import run_cli, run_cli_expecting_error
from tests.support.fields import make_utm_box
from tests.support.trial_files import (
    COLUMNS,
    GRID,
    OUTLINES,
    PLOT_NUMBERS,
    ROW_NUMBERS,
    ROWS,
    select_rows,
    sort_rows,
    write_columns,
)

GENOTYPES = [f"G{number:02}" for number in PLOT_NUMBERS]
POSITIONS = list(zip(ROWS, COLUMNS, strict=True))
EXPECTED_GENOTYPES = dict(zip(POSITIONS, GENOTYPES, strict=True))


def read_plots(directory, columns, **options):
    return Plots.from_options(
        ZoneOptions(plots=write_columns(directory / "plots.csv", columns | {"wkt": OUTLINES}), **options)
    )


@pytest.mark.parametrize(
    ("columns", "expected_ids", "note"),
    [
        ({"ID": ROW_NUMBERS, "PlotID": PLOT_NUMBERS}, PLOT_NUMBERS, "named by 'PlotID', not by 'ID'"),
        ({"PlotName": PLOT_NUMBERS}, PLOT_NUMBERS, ""),
        ({"n": ROW_NUMBERS, "Parzelle": PLOT_NUMBERS}, PLOT_NUMBERS, "named by 'Parzelle', not by 'n'"),
        ({"label": ["Tree"] * 24, "score": np.linspace(0.9, 0.4, 24)}, ROW_NUMBERS, "'label' does not tell them apart"),
        ({"label": ["Alive", "Dead"] * 12}, ROW_NUMBERS, "'label' does not tell them apart"),
        ({"height": [70 + 3 * number for number in PLOT_NUMBERS]}, ROW_NUMBERS, ""),
    ],
)
def test_ids_come_from_the_column_that_tells_plots_apart(tmp_path, caplog, columns, expected_ids, note):
    for ordered_columns in (columns, dict(reversed(columns.items()))):
        assert read_plots(tmp_path, ordered_columns).ids == list(map(str, expected_ids))
    assert note in caplog.text
    assert bool(note) == bool(caplog.text)


def test_id_column_with_an_unknown_name_stays_an_attribute(tmp_path):
    zone = read_plots(tmp_path, {"genotype": GENOTYPES}).build_zones(GRID)[0]
    assert zone.id == "G01"
    assert zone.attributes == {"genotype": "G01"}


def test_id_option_may_list_columns(tmp_path):
    assert read_plots(tmp_path, {"range": ROWS, "row": COLUMNS}, id="range,row").ids[7] == "2-2"


def test_reference_that_names_different_plots_in_two_columns_is_refused(tmp_path):
    columns = {"id": ROW_NUMBERS, "Parzelle": PLOT_NUMBERS}
    with pytest.raises(InputError, match="one plot by 'id' and another by 'Parzelle'"):
        read_plots(tmp_path, columns, reference="7")
    assert read_plots(tmp_path, columns, reference="7", id="Parzelle").reference_indices == {11}


def assign_genotypes(directory, columns, grid_numbers=ROW_NUMBERS, positions=POSITIONS, **options):
    """Return the genotype that the design gives each (row, column)."""
    design = write_columns(directory / "design.csv", columns)
    positions_by_number = dict(zip(grid_numbers, positions, strict=True))
    joined, _ = join_design(GridOptions(corners=design, design=design, **options), positions_by_number)
    return {position: joined[number]["genotype"] for number, position in positions_by_number.items()}


def make_design(**columns):
    return sort_rows(columns | {"genotype": GENOTYPES}, "genotype")


@pytest.mark.parametrize(
    ("row_name", "column_name"), [("Range", "Row"), ("Row", "Range"), ("Range", "Pass"), ("row", "col")]
)
def test_stated_positions_locate_the_plots(tmp_path, row_name, column_name):
    design = make_design(Plot=PLOT_NUMBERS, **{row_name: ROWS, column_name: COLUMNS})
    assert assign_genotypes(tmp_path, design) == EXPECTED_GENOTYPES


@pytest.mark.parametrize(
    "columns",
    [
        {"Range": [row + 1 for row in ROWS], "Row": [column + 1 for column in COLUMNS]},
        {"Pass": ROWS, "Column": COLUMNS},
        {"Range": COLUMNS, "Pass": ROWS},
        {"Row": ["ABCD"[row - 1] for row in ROWS], "Column": COLUMNS},
        {"Row No": ROWS, "Col No": COLUMNS},
    ],
)
def test_positions_may_be_offset_lettered_or_named_differently(tmp_path, columns):
    assert assign_genotypes(tmp_path, make_design(Plot=PLOT_NUMBERS, **columns)) == EXPECTED_GENOTYPES


def test_square_grid_is_oriented_by_the_numbers_or_by_the_id_option(tmp_path):
    positions = [(1, 1), (1, 2), (2, 1), (2, 2)]
    design = {"Row": [1, 1, 2, 2], "Range": [1, 2, 1, 2], "genotype": list("abcd")}
    grid = {"grid_numbers": [1, 2, 3, 4], "positions": positions}
    expected = dict(zip(positions, "abcd", strict=True))
    with pytest.raises(InputError, match="--id Range,Row or --id Row,Range"):
        assign_genotypes(tmp_path, design, **grid)
    assert assign_genotypes(tmp_path, design, id="Row,Range", **grid) == expected
    assert assign_genotypes(tmp_path, design | {"plot": [101, 102, 202, 201]}, **grid) == expected


@pytest.mark.parametrize("name", ["Row", "Spalte"])
def test_one_position_column_is_checked_against_the_numbers(tmp_path, name):
    design = make_design(Plot=PLOT_NUMBERS, **{name: COLUMNS})
    with pytest.raises(InputError, match=f"positions in '{name}' contradict.*--serpentine"):
        assign_genotypes(tmp_path, design)
    assert assign_genotypes(tmp_path, design, PLOT_NUMBERS) == EXPECTED_GENOTYPES


@pytest.mark.slow
@pytest.mark.parametrize("id_name", ["plot", "PlotName", "id", "Parzelle"])
def test_design_join_is_invariant_or_the_option_is_named(tmp_path, id_name):
    rng = np.random.default_rng(0)
    unrelated = [{}, {"n": ROW_NUMBERS}, {"No": ROW_NUMBERS}, {"name": ["Trial"] * 24}, {"rep": rng.integers(1, 4, 24)}]
    for extra_columns in unrelated * 3:
        design = select_rows(make_design(**{id_name: PLOT_NUMBERS}), rng.permutation(24)) | extra_columns
        design = {name: design[name] for name in rng.permutation(list(design)).tolist()}
        options = {}
        if id_name == "Parzelle" or (id_name == "id" and ROW_NUMBERS in map(list, extra_columns.values())):
            with pytest.raises(InputError, match="--id"):
                assign_genotypes(tmp_path, design, PLOT_NUMBERS)
            options = {"id": id_name}
        assert assign_genotypes(tmp_path, design, PLOT_NUMBERS, **options) == EXPECTED_GENOTYPES


def write_treatments(path, treatments):
    outlines = [
        shapely.to_wkt(make_utm_box(10 * index, 10, 10 * index + 8, 20)) for index in range(1, len(treatments) + 1)
    ]
    return write_rows(path, ["treatment", "wkt"], zip(treatments, outlines, strict=True))


def test_unicode_forms_are_one_group_and_stale_groups_are_removed(row_crop_maps, tmp_path):
    treatments = ["t\N{LATIN SMALL LETTER E WITH ACUTE}moin", "te\N{COMBINING ACUTE ACCENT}moin", "N120"]
    options = {"plots": write_treatments(tmp_path / "plots.csv", treatments), "out": tmp_path / "z.csv"}
    run_cli("zones", row_crop_maps / "even.tif", by="treatment", **options)
    assert [row["plots"] for row in read_rows(tmp_path / "z.groups.csv")] == ["2", "1"]
    assert "--overwrite" in run_cli_expecting_error("zones", row_crop_maps / "even.tif", **options)
    run_cli("zones", row_crop_maps / "even.tif", overwrite=True, **options)
    assert not (tmp_path / "z.groups.csv").exists()


@pytest.mark.slow
def test_detected_crowns_with_a_constant_label_keep_distinct_ids(field, orchard, tmp_path):
    rows = [["Tree", easting, northing, 1] for easting, northing, _ in orchard.trees]
    previous = write_rows(tmp_path / "detected.csv", ["label", "x", "y", "radius"], rows)
    result = run_cli("plots", field / "orchard.tif", trees=True, previous=previous, out=tmp_path / "trees.geojson")
    features = json.loads((tmp_path / "trees.geojson").read_text())["features"]
    assert sorted(int(feature["properties"]["tree"]) for feature in features) == list(range(1, 81))
    assert "80 trees kept their ids, 0 are new" in result.output
