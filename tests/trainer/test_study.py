"""The `study` command, from a sample table to a model that maps an image."""

import functools
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from distributed import LocalCluster
from sklearn.metrics import mean_absolute_error, r2_score, root_mean_squared_error

from edge_runtime.model.file import read_model_file
from tests.support.builders import get_float_column, read_raster, read_rows, write_rows
from tests.support.commands import (
    SHARED_DATA_DIRECTORY,
    requires_shared_data,
    run_cli,
    run_cli_expecting_error,
    run_cli_json,
)
from tests.support.processes import wait_until
from trainer import folds
from trainer.simulation.scans import SCAN_WAVELENGTHS, simulate_leaf_scan, write_envi
from trainer.simulation.spectra import compute_leaf_reflectance
from trainer.study import split_run

pytestmark = pytest.mark.slow

BANDS = ["green", "red", "rededge", "nir"]
RECIPES = ["auto", "potato", "litchi", "wheat", "pepper", "pear"]


def write_plot_samples(path, row_count=72, transform_rows=lambda rows: rows):
    """Write a table of plots on three sites, each measured at three points in two growth stages."""
    rng = np.random.default_rng(0)
    row_indices = np.arange(row_count)
    spad = rng.uniform(25, 45, row_count)[row_indices // 6] + 8 * (row_indices % 2) + rng.normal(0, 2, row_count)
    bands = compute_leaf_reflectance(np.array([560, 650, 730, 860]), spad) * rng.normal(1, 0.015, (4, row_count))
    rows = [
        [
            index,
            f"P{index // 6}",
            ["early", "late / 2"][index % 2],
            "ABC"[index // 6 % 3],
            spad[index],
            *bands[:, index],
        ]
        for index in row_indices
    ]
    return write_rows(path, ["id", "plot", "stage", "site", "spad", *BANDS], transform_rows(rows))


def write_spectral_samples(path, row_count=60):
    """Write a table of leaf spectra with SPAD and anthocyanin readings."""
    rng = np.random.default_rng(0)
    spad = rng.uniform(20, 58, row_count)
    anthocyanin = rng.uniform(0.04, 0.16, row_count)
    gains = rng.normal(1, 0.03, row_count)
    noise = rng.normal(0, 5e-4, (110, row_count))
    values = compute_leaf_reflectance(SCAN_WAVELENGTHS, spad, anthocyanin) * gains + noise
    return write_rows(path, ["spad", "anthocyanin", *SCAN_WAVELENGTHS], np.vstack([spad, anthocyanin, values]).T)


def run_study_cli(table_path, output_directory, **options):
    return run_cli_json("study", table_path, out=output_directory, **({"target": "spad"} | options))


@pytest.fixture(scope="module")
def tree_study(tmp_path_factory):
    """The output directory and printed results of a study of PLSR and the tree learners."""
    directory = tmp_path_factory.mktemp("tree_study")
    table = write_plot_samples(directory / "t.csv")
    return directory, run_study_cli(table, directory, learner="plsr,rf,gbm,xgboost", group="plot")


def test_estimate_scores_held_out_rows(tree_study):
    directory, results = tree_study
    rows = read_rows(directory / "tables/held-out.csv")
    measured = get_float_column(rows, "measured")
    predicted = get_float_column(rows, "predicted")
    rmse = root_mean_squared_error(measured, predicted)
    expected = [
        r2_score(measured, predicted),
        rmse,
        mean_absolute_error(measured, predicted),
        measured.std(ddof=1) / rmse,
    ]
    np.testing.assert_allclose([results["estimate"][name] for name in ("r2", "rmse", "mae", "rpd")], expected)
    assert results["estimate"]["r2"] > 0.8


def test_each_group_is_in_one_fold(tree_study):
    directory, _ = tree_study
    rows = read_rows(directory / "tables/held-out.csv")
    assert len({(row["group"], row["fold"]) for row in rows}) == 12


def test_results_file_equals_printed_results(tree_study):
    directory, results = tree_study
    assert json.loads((directory / "results.json").read_text()) == results


def test_leaderboard_has_requested_learners(tree_study):
    _, results = tree_study
    learners = {line["candidate"].split(" on ")[0] for line in results["leaderboard"]}
    assert learners == {"PLSR", "random forest", "GBM", "XGBoost"}


def test_output_directory_has_expected_files(tree_study):
    directory, _ = tree_study
    assert sorted(path.name for path in directory.iterdir()) == [
        "candidates.json.gz",
        "figures",
        "methods.txt",
        "model.onnx",
        "report.html",
        "results.json",
        "t.csv",
        "tables",
    ]


@pytest.mark.parametrize("recipe", RECIPES)
def test_held_out_readings_do_not_affect_predictions(tmp_path, recipe):
    def invert_site_c_readings(rows):
        return [[*row[:4], 99 - row[4] if row[3] == "C" else row[4], *row[5:]] for row in rows]

    for name, transform_rows in (("a", lambda rows: rows), ("b", invert_site_c_readings)):
        results = run_study_cli(
            write_plot_samples(tmp_path / f"{name}.csv", transform_rows=transform_rows),
            tmp_path / name,
            recipe=recipe,
            holdout="site=c",
            folds=2,
        )
    first, second = (read_rows(tmp_path / name / "tables/held-out.csv") for name in "ab")
    assert get_float_column(first, "predicted").tolist() == get_float_column(second, "predicted").tolist()
    assert results["estimate"]["r2"] < 0
    assert results["internal"]["r2"] > 0.3
    assert read_model_file(tmp_path / "b/model.onnx").card.provenance.rows <= 48


@pytest.mark.parametrize("recipe", ["potato", "litchi", "pepper"])
def test_groups_reach_every_inner_split(tmp_path, monkeypatch, recipe):
    mean_group_sizes = []
    encode_groups = folds._encode_groups

    def record_group_size(groups):
        mean_group_sizes.append(len(groups) / len(set(groups)))
        return encode_groups(groups)

    monkeypatch.setattr(folds, "_encode_groups", record_group_size)
    run_study_cli(write_plot_samples(tmp_path / "t.csv"), tmp_path, recipe=recipe, folds=3)
    assert len(mean_group_sizes) > 20
    assert min(mean_group_sizes) > 4  # six rows per plot, minus outliers


def test_repeated_plots_are_grouped_by_default(tmp_path):
    results = run_study_cli(write_plot_samples(tmp_path / "t.csv"), tmp_path / "study", learner="ridge")
    assert "grouped by plot" in results["estimate"]["validation"]


def test_disabled_grouping_warns_of_leakage(tmp_path):
    results = run_study_cli(write_plot_samples(tmp_path / "t.csv"), tmp_path / "study", learner="ridge", group="none")
    assert any("far too good" in note for note in results["notes"])


def test_shuffled_target_gives_unfit_model(field, tmp_path):
    def shuffle_readings(rows):
        readings = np.random.default_rng(1).permutation([row[4] for row in rows])
        return [[*row[:4], reading, *row[5:]] for row, reading in zip(rows, readings, strict=True)]

    results = run_study_cli(write_plot_samples(tmp_path / "t.csv", transform_rows=shuffle_readings), tmp_path)
    assert results["estimate"]["r2"] <= 0.05
    assert "The model is of no use" in (tmp_path / "report.html").read_text()
    summary = run_cli_json("map", field / "orchard.tif", model=tmp_path / "model.onnx", out=tmp_path / "m.tif")
    assert summary["verdict"] == "unfit"


@pytest.mark.parametrize("recipe", ["auto", "potato", "litchi", "pear"])
def test_canopy_recipe_maps_orchard(field, orchard, tmp_path, recipe):
    results = run_study_cli(field / "samples.csv", tmp_path, recipe=recipe)
    assert any("textures" in line["candidate"] for line in results["leaderboard"]) == (recipe != "potato")
    run_cli("map", field / "orchard.tif", model=tmp_path / "model.onnx", out=tmp_path / "m.tif")
    assert np.sqrt(np.nanmean((read_raster(tmp_path / "m.tif")[0] - orchard.true_spad) ** 2)) < 3


@pytest.mark.parametrize(("recipe", "target"), [("auto", "spad"), ("pepper", "spad"), ("wheat", "anthocyanin")])
def test_spectral_recipe_maps_cube(tmp_path, recipe, target):
    results = run_study_cli(write_spectral_samples(tmp_path / "t.csv"), tmp_path, recipe=recipe, target=target)
    assert results["estimate"]["r2"] > 0.8
    truth = {
        "spad": np.linspace(25, 55, 30)[:, None] * np.ones(30),
        "anthocyanin": np.ones((30, 1)) * np.linspace(0.06, 0.14, 30),
    }
    wavelengths = np.arange(395, 965, 3.1)  # of a different instrument than the table's
    cube = write_envi(
        tmp_path / "cube.raw",
        compute_leaf_reflectance(wavelengths, *truth.values()).astype("f4"),
        wavelengths=wavelengths,
    )
    run_cli("map", cube, model=tmp_path / "model.onnx", out=tmp_path / "m.tif")
    assert np.sqrt(np.nanmean((read_raster(tmp_path / "m.tif")[0] - truth[target]) ** 2)) < 0.5 * truth[target].std()


def test_camera_option_resamples_spectra(field, tmp_path):
    run_study_cli(write_spectral_samples(tmp_path / "t.csv"), tmp_path, camera="mavic3m", learner="ridge")
    bands = read_model_file(tmp_path / "model.onnx").card.inputs.bands
    assert [band.wavelength for band in bands] == [560, 650, 730, 860]
    summary = run_cli_json("map", field / "orchard.tif", model=tmp_path / "model.onnx", out=tmp_path / "m.tif")
    assert summary["pixels"] > 0
    run_cli("predict", tmp_path / "t.csv", model=tmp_path / "model.onnx", out=tmp_path / "p.csv")
    rows = read_rows(tmp_path / "p.csv")
    assert np.corrcoef(get_float_column(rows, "prediction"), get_float_column(rows, "spad"))[0, 1] > 0.95


def test_stage_models_are_written_and_removed_on_overwrite(tmp_path):
    results = run_study_cli(write_plot_samples(tmp_path / "t.csv"), tmp_path, stage="stage", learner="ridge")
    assert [model["path"] for model in results["stage_models"].values()] == [
        "stages/early/model.onnx",
        "stages/late_2/model.onnx",
    ]
    early = results["stage_models"]["early"]
    assert early["cross_stage"] == pytest.approx(results["by_stage"]["early"])
    assert read_model_file(tmp_path / early["path"]).card.provenance.rows == 36
    assert results["estimate"]["within_stage_r2"] < results["estimate"]["r2"]
    run_study_cli(tmp_path / "t.csv", tmp_path, learner="ridge", overwrite=True)
    assert not list(tmp_path.glob("stages/**/*.*"))


@pytest.mark.parametrize("validation", ["random", "stratified", "spxy"])
def test_holdout_scheme_is_described(tmp_path, validation):
    results = run_study_cli(write_plot_samples(tmp_path / "t.csv"), tmp_path, learner="ridge", validation=validation)
    assert results["estimate"]["validation"].lower() == f"{validation} hold-out of 24 rows, grouped by plot"


def test_copied_recipe_accepts_custom_formula(tmp_path):
    (tmp_path / "mine.toml").write_text(
        run_cli("recipe", "potato").stdout.replace('"cars", "ffs", "affs"', '"none"').replace('"affs"', '"none"')
    )
    results = run_study_cli(
        write_plot_samples(tmp_path / "t.csv"),
        tmp_path,
        recipe=tmp_path / "mine.toml",
        learner="plsr",
        formula="<b>=NDRE / green^2",
    )
    assert results["winner"]["features"][-1] == {"name": "<b>", "formula": "NDRE / green^2"}
    assert len(results["convergence"]) == 8


def test_labels_are_escaped_in_html_and_csv(tmp_path):
    def inject_markup(rows):
        return [[row[0], f"={row[1]}", f"<script>$\\frac${row[2]}", *row[3:]] for row in rows]

    run_study_cli(write_plot_samples(tmp_path / "t.csv", transform_rows=inject_markup), tmp_path, learner="ridge")
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert "http" not in page.split("base64,")[0].replace("http-equiv", "")
    assert read_rows(tmp_path / "tables/groups.csv")[0]["group"] == "'=P0"


@pytest.mark.parametrize("recipe", RECIPES)
def test_small_degenerate_table_is_studied(tmp_path, recipe):
    def corrupt_rows(rows):
        rows[1][4] = "NA"
        rows[2][6] = ""
        return [[*row[:7], row[5], 0.5] for row in rows]

    results = run_study_cli(write_plot_samples(tmp_path / "t.csv", 24, corrupt_rows), tmp_path, recipe=recipe)
    assert len(results["held_out"]) == 22
    assert {
        "left out 1 row(s) with no spad (line 3)",
        "left out 1 row(s) with a missing or impossible band (line 4)",
    } <= set(results["notes"])
    assert results["estimate"]["rmse"] < 1.5 * results["samples"][0]["sd"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "chl"}, "no column 'chl'; it has id, plot"),
        ({"target": "nir"}, "is one of the inputs"),
        ({"target": "plot"}, "'P0' is not a number"),
        ({"group": "stage"}, "only 2 value(s)"),
        ({"holdout": "site=D"}, "no row has site 'd'"),
        ({"holdout": "stage=early"}, "splits 12 group(s)"),
        ({"learner": "lasso"}, "unknown learner 'lasso'"),
        ({"recipe": "barley"}, "no recipe 'barley'"),
        ({"formula": "x=blue / red"}, "the formula x cannot be used"),
        ({"formula": "x=open('f')"}, "not allowed"),
    ],
)
def test_invalid_option_is_rejected(tmp_path, options, message):
    assert message in run_cli_expecting_error(
        "study", write_plot_samples(tmp_path / "t.csv"), **({"target": "spad", "out": tmp_path / "study"} | options)
    )


def test_unknown_recipe_key_is_named(tmp_path):
    (tmp_path / "r.toml").write_text(run_cli("recipe", "pear").stdout.replace("test_share", "share"))
    assert "validation.share: unknown key" in run_cli_expecting_error(
        "study", write_plot_samples(tmp_path / "t.csv"), target="spad", recipe=tmp_path / "r.toml", out=tmp_path / "s"
    )


class TestRepeatability:
    OPTIONS = (("recipe", "potato"), ("folds", 3), ("seed", 7))

    @pytest.fixture(scope="class")
    @classmethod
    def reference(cls, tmp_path_factory):
        directory = tmp_path_factory.mktemp("reference")
        run_study_cli(write_plot_samples(directory / "t.csv"), directory, **dict(cls.OPTIONS))
        return directory

    def assert_same_outputs(self, reference, output_directory, **options):
        run_study_cli(reference / "t.csv", output_directory, **(dict(self.OPTIONS) | options))
        for name in ("results.json", "model.onnx"):
            assert (output_directory / name).read_bytes() == (reference / name).read_bytes()

    def test_on_two_processes(self, reference, tmp_path):
        self.assert_same_outputs(reference, tmp_path, jobs=2)

    def test_on_dask_cluster(self, reference, tmp_path, monkeypatch):
        with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
            monkeypatch.setattr(split_run.SplitRun, "_build_search", None)  # fails if a job runs in this process
            self.assert_same_outputs(reference, tmp_path, scheduler=cluster.scheduler_address)

    def test_after_dask_worker_is_killed(self, reference, tmp_path):
        with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
            worker_pid = cluster.workers[0].pid

            def kill_midway():
                wait_until(lambda: len(list(tmp_path.glob(".checkpoints/*"))) > 5)
                os.kill(worker_pid, signal.SIGKILL)
                return (tmp_path / "model.onnx").exists()

            with ThreadPoolExecutor() as pool:
                was_study_finished = pool.submit(kill_midway)
                self.assert_same_outputs(reference, tmp_path, scheduler=cluster.scheduler_address)
        assert not was_study_finished.result()

    def test_after_interrupt(self, reference, tmp_path, monkeypatch):
        calls = []
        tune = split_run.SplitRun.tune_hyperparameters

        @functools.wraps(tune)
        def interrupt_tuning(*arguments):
            calls.append(arguments[1:])
            if len(calls) == 40:
                raise KeyboardInterrupt
            return tune(*arguments)

        monkeypatch.setattr(split_run.SplitRun, "tune_hyperparameters", interrupt_tuning)
        with pytest.raises(AssertionError, match="Aborted"):
            run_study_cli(reference / "t.csv", tmp_path, **dict(self.OPTIONS))
        assert not (tmp_path / "model.onnx").exists()
        self.assert_same_outputs(reference, tmp_path)
        assert calls[40] == calls[39]


@requires_shared_data
@pytest.mark.parametrize(
    ("recipe", "table", "options", "min_r2"),
    [
        ("potato", "korea-wheat-uav-spad", {"group": "plot"}, 0.7),
        ("litchi", "korea-wheat-uav-spad", {"group": "plot"}, 0.7),
        ("pear", "korea-wheat-uav-spad", {"holdout": "plot=1,2"}, 0.6),
        ("pepper", "angers2003-leaf-chl", {"target": "chl_ab", "group": "species"}, 0.8),
        ("wheat", "angers2003-leaf-chl", {"target": "chl_ab", "group": "species"}, 0.8),
        ("auto", "korea-wheat-uav-spad", {}, 0.7),
    ],
)
def test_recipe_on_real_table_maps_image(tmp_path, recipe, table, options, min_r2):
    results = run_study_cli(SHARED_DATA_DIRECTORY / "tables" / table / "tidy.csv", tmp_path, recipe=recipe, **options)
    assert results["estimate"]["r2"] > min_r2
    image = SHARED_DATA_DIRECTORY / "drone/rededge3-orchard/IMG_0001_*.tif"
    if "angers" in table:
        wavelengths = np.arange(398, 1004, 2.7)
        image = write_envi(
            tmp_path / "cube.raw",
            compute_leaf_reflectance(wavelengths, np.nan_to_num(simulate_leaf_scan()[1], nan=40)).astype("f4"),
            wavelengths=wavelengths,
        )
    assert run_cli_json("map", image, model=tmp_path / "model.onnx", out=tmp_path / "m.tif")["pixels"] > 1000


@requires_shared_data
def test_real_table_with_little_signal_gets_no_good_verdict(tmp_path):
    results = run_study_cli(SHARED_DATA_DIRECTORY / "tables/ds4-uav-spad/tidy.csv", tmp_path)
    assert results["estimate"]["rmse"] < 1.25 * results["samples"][0]["sd"]
    assert results["verdict"][0].startswith(("The model is of no use", "The model is weak"))
    assert results["verdict"][-1].startswith("With only 18 test rows")


@pytest.mark.parametrize("column_names", [["tree", "leaf"], ["Sample_ID", "leaf no"], ["Plot Label", "sample"]])
def test_common_unit_columns_prevent_leakage(tmp_path, column_names):
    rng = np.random.default_rng(0)
    units = np.column_stack([rng.uniform(30, 50, 30), rng.uniform(0.05, 0.5, (30, 4))])
    rows = [[unit, repeat, *(units[unit] * rng.normal(1, 0.002, 5))] for unit in range(30) for repeat in range(3)]
    results = run_study_cli(
        write_rows(tmp_path / "t.csv", [*column_names, "spad", "G", "R", "RE", "NIR"], rows), tmp_path, learner="kelm"
    )
    assert results["estimate"]["validation"].endswith(f"grouped by {column_names[0]}")
    assert results["estimate"]["r2"] < 0.3
    assert results["bands"] == "green, red, rededge, nir"


def test_overlapping_regions_prevent_leakage(field, orchard, tmp_path):
    rng = np.random.default_rng(0)
    rows = [
        [x + shift, y, reading]
        for (x, y, _), reading in zip(orchard.trees, rng.uniform(30, 50, 80), strict=True)
        for shift in (0, 0.07, 0.14)
    ]
    readings = write_rows(tmp_path / "r.csv", ["Easting (m)", "Northing (m)", "spad"], rows)
    run_cli("extract", field / "orchard.tif", samples=readings, radius=0.6, out=tmp_path / "t.csv")
    assert len({row["overlap_group"] for row in read_rows(tmp_path / "t.csv")}) == 80
    assert run_study_cli(tmp_path / "t.csv", tmp_path, learner="kelm")["estimate"]["r2"] < 0.1


def zero_first_row_bands(rows):
    return [[*rows[0][:5], 0, 0, 0, 0], *rows[1:]]


def test_row_of_zeros_is_omitted(tmp_path):
    table = write_plot_samples(tmp_path / "t.csv", transform_rows=zero_first_row_bands)
    results = run_study_cli(table, tmp_path, learner="kelm")
    assert results["winner"]["description"].endswith(("log + ratios", "bands"))
    assert "left out 1 row(s) with a missing or impossible band (line 2)" in results["notes"]


def test_impossible_reading_is_rejected_with_its_line(tmp_path):
    table = write_plot_samples(
        tmp_path / "t.csv", transform_rows=lambda rows: [*rows, [*rows[0][:4], 999, *rows[0][5:]]]
    )
    assert "line 74: no meter reads 999" in run_cli_expecting_error("study", table, target="spad", out=tmp_path / "s")


def test_wrong_scale_is_rejected(tmp_path):
    write_plot_samples(tmp_path / "t.csv", transform_rows=zero_first_row_bands)
    assert "check --scale 100" in run_cli_expecting_error(
        "study", tmp_path / "t.csv", target="spad", scale=100, out=tmp_path / "s"
    )


@pytest.mark.parametrize(("within_date_sd", "quality"), [(0, "of no use"), (0.7, "weak")])
def test_verdict_uses_within_date_error(within_date_sd, quality, tmp_path):
    rng = np.random.default_rng(0)
    days = np.arange(120) % 2
    level = 20 * days + within_date_sd * rng.normal(size=120)
    bands = (0.2 + level / 200) * rng.normal(1, 0.001, (4, 120))
    rows = zip([f"2026-06-1{day}" for day in days], 30 + level + rng.normal(size=120), *bands, strict=True)
    results = run_study_cli(write_rows(tmp_path / "t.csv", ["date", "spad", *BANDS], rows), tmp_path, learner="ridge")
    assert results["estimate"]["r2"] > 0.9
    assert results["verdict"][0].startswith(f"The model is {quality}")


def test_baseline_beats_poor_recipe_and_best_index_is_exportable(tmp_path):
    table = write_plot_samples(tmp_path / "t.csv")
    (tmp_path / "poor.toml").write_text(
        'name = "poor"\nindices = ["NDVI"]\n[[stage]]\nname = "a"\n'
        '[[stage.candidates]]\nfeatures = ["indices"]\nlearners = ["knn"]'
    )
    results = run_study_cli(table, tmp_path / "a", recipe=tmp_path / "poor.toml")
    assert "KNN" not in results["winner"]["description"]
    assert results["estimate"]["rmse"] <= 1.1 * min(scores["rmse"] for scores in results["baselines"].values())
    assert len(results["coverage_by_fold"]) == 5
    assert min(results["coverage_by_fold"]) < results["coverage"] < max(results["coverage_by_fold"])
    run_study_cli(table, tmp_path / "b", recipe="index")
    assert read_model_file(tmp_path / "b/model.onnx").card.inputs.names == [results["best_index"]]


@pytest.mark.parametrize("seed", range(4))
def test_holdout_error_matches_exported_candidate(seed, tmp_path):
    options = {"validation": "random", "learner": "ridge,plsr,kelm,svr,knn", "group": "none", "seed": seed}
    results = run_study_cli(write_plot_samples(tmp_path / "t.csv"), tmp_path / "study", **options)
    (exported,) = (line for line in results["leaderboard"] if line["exported"])
    assert exported["scores"]["rmse"] == pytest.approx(results["estimate"]["rmse"], rel=1e-3)
