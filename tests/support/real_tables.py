"""The real tables, and experiments on them that both the tests and the benchmarks run."""

from dataclasses import replace
from functools import cache
from itertools import pairwise

import numpy as np

from edge_runtime.core.bands import Band
from edge_runtime.core.errors import InputError
from edge_runtime.io.tables.text_table import TextTable
from edge_runtime.model.file import deserialise_model
from edge_runtime.model.model import Model
from tests.support.builders import make_feature_set
from tests.support.commands import SHARED_DATA_DIRECTORY
from trainer.adaptation.adapt import adapt_model
from trainer.learners.pls import PLSR
from trainer.predict import predict_table
from trainer.recipes.recipe import load_recipe
from trainer.samples.table import read_sample_table
from trainer.search.search_cv import SearchCV
from trainer.study.options import StudyOptions
from trainer.study.study import MODEL_FILE, Study

# Each table's directory name, target column and group column.
TABLES = {
    "korea": ("korea-wheat-uav-spad", "spad", "plot"),
    "angers": ("angers2003-leaf-chl", "chl_ab", "species"),
    "pine": ("divittorio-pine-needle-chl", "chl_ab", None),
    "arctic": ("ngee-arctic-leaf-chl", "chl_ab", None),
    "grass": ("hsdar-grass-canopy-spad", "spad", "plot"),
    "tomato": ("tomato-leaf-spad", "spad", "plant"),
    "ds4": ("ds4-uav-spad", "spad", None),
}
SPECTRAL_TABLES = [name for name in TABLES if name != "ds4"]  # it has only indices
STARTERS = dict.fromkeys(TABLES, "leaf-chlorophyll") | {"korea": "rededge"}
LATE_STAGES = ("flowering_plus_4wk", "harvest")


def get_table_path(name):
    return SHARED_DATA_DIRECTORY / "tables" / TABLES[name][0] / "tidy.csv"


@cache
def read_real_table(name):
    return read_sample_table(get_table_path(name))


def get_text_column(table, column_name):
    return np.array(table.raw_table.get_texts(table.raw_table.require_column(column_name)))


def get_readings(table, name):
    """Return the target column of the table `name` as floats."""
    return get_text_column(table, TABLES[name][1]).astype(float)


def select_table_rows(table, row_selection):
    """Return the sample table of the rows in `row_selection`, which is a mask, indices or a slice."""
    raw_table = table.raw_table
    indices = np.arange(len(raw_table.rows))[row_selection]
    rows = [raw_table.rows[index] for index in indices]
    line_numbers = [raw_table.line_numbers[index] for index in indices]
    subset = TextTable(raw_table.path, raw_table.header, rows, line_numbers)
    return replace(table, raw_table=subset, measurements=table.measurements.select_rows(indices))


def compute_spectral_index(table, formula):
    """Return `formula` for each row, from the RedEdge's red, red edge and NIR bands."""
    centres = {"red": 668, "rededge": 717, "nir": 840}
    bands = [Band(name=name, wavelength=nm, fwhm=10) for name, nm in centres.items()]
    return table.measurements.compute_features(make_feature_set(formula, bands=bands))[0].astype(float)


def read_green_korea_table():
    """Return the rows of the Korean table whose NDVI is above 0.5."""
    return select_table_rows(read_real_table("korea"), compute_spectral_index(read_real_table("korea"), "NDVI") > 0.5)


def run_study(table, name, output_directory, recipe="auto", budget="quick", jobs=1):
    """Run a study of `table`, and return its model and its report."""
    options = StudyOptions(target=TABLES[name][1], group=TABLES[name][2], budget=budget)
    artifacts = Study(table, load_recipe(recipe), options).run(output_directory, jobs)
    return Model(deserialise_model(artifacts.model_files[MODEL_FILE])), artifacts.report


def compute_rms(errors):
    return float(np.sqrt(np.mean(np.square(errors))))


def adapt_starter(table, name, rows, starter=None):
    """Return `starter`, by default that of the table `name`, adapted to the readings of `rows`."""
    model = Model.load(starter or STARTERS[name])
    model_bytes = adapt_model(model, select_table_rows(table, rows), TABLES[name][1], group_column="none")[0]
    return Model(deserialise_model(model_bytes))


def run_adaptation_trial(name, reading_count, draw_count):
    """Return seven test metrics, averaged over `draw_count` random training sets of `reading_count` rows.

    They are the RMSE of `adapt`, of inner-tuned PLSR and of a linear fit to the starter's predictions; the same three
    with each date's mean error removed; and the coverage of the adapted model's interval.
    """
    table = read_real_table(name)
    rng = np.random.default_rng(0)
    results = []
    y = get_readings(table, name)
    x = table.measurements.reflectance.T.astype(float)
    starter_predictions = predict_table(table, Model.load(STARTERS[name])).estimates.values
    dates = get_text_column(table, "date") if "date" in table.raw_table.header else np.zeros(len(y))
    plsr = SearchCV(PLSR(), {"n_components": range(1, min(reading_count // 2, 10) + 1)}, method="grid", folds=5)
    for _ in range(draw_count):
        train_rows, test_rows = np.split(rng.permutation(len(y)), [reading_count])
        values, half_widths, _ = predict_table(table, adapt_starter(table, name, train_rows)).estimates
        coefficients = np.polyfit(starter_predictions[train_rows], y[train_rows], 1)
        linear_predictions = np.polyval(coefficients, starter_predictions)
        plsr_predictions = plsr.fit(x[train_rows], y[train_rows]).predict(x).ravel()
        errors = (np.array([values, plsr_predictions, linear_predictions]) - y)[:, test_rows]
        is_same_date = dates[test_rows] == dates[test_rows, None]
        within_date_errors = errors - errors @ is_same_date / is_same_date.sum(axis=0)
        results.append(
            [
                *map(compute_rms, errors),
                *map(compute_rms, within_date_errors),
                np.mean(np.abs(errors[0]) <= half_widths[test_rows]),
            ]
        )
    return np.mean(results, axis=0)


def run_next_date_trial(reading_count, draw_count):
    """Return row counts for each Korean date, summed over `draw_count` models of `reading_count` of its readings.

    Each value has the shape (2, 3). Its rows are that date and the next. Its columns are the unflagged rows within the
    interval, the unflagged rows, and all rows.
    """
    table = read_real_table("korea")
    rng = np.random.default_rng(0)
    results = {}
    y = get_readings(table, "korea")
    dates = get_text_column(table, "date")
    for date, next_date in pairwise(np.unique(dates)):
        counts = []
        for _ in range(draw_count):
            train_rows, test_rows = np.split(rng.permutation(np.flatnonzero(dates == date)), [reading_count])
            try:
                model = adapt_starter(table, "korea", train_rows)
            except InputError:  # the readings correlate negatively with the starter, so `adapt` refuses them
                continue
            for rows in (test_rows, np.flatnonzero(dates == next_date)):
                values, half_widths, flags = predict_table(select_table_rows(table, rows), model).estimates
                is_unflagged = flags == 0
                is_covered = np.abs(values - y[rows]) <= half_widths
                counts.append([np.sum(is_covered & is_unflagged), np.sum(is_unflagged), len(rows)])
        results[date] = np.reshape(counts, (-1, 2, 3)).sum(axis=0)
    return results
