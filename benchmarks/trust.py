"""Intervals, domain flags, starters and adaptation on the real tables."""

import tempfile
from pathlib import Path

import numpy as np
from scipy.stats import gmean

from benchmarks.inputs import require_real_data
from benchmarks.size import select_size
from edge_runtime.core.errors import BandError
from edge_runtime.model.model import Model
from edge_runtime.model.starters import CANOPY_STARTERS
from tests.support import real_tables as real
from trainer.adaptation.conversion import from_spad
from trainer.folds import make_k_fold_splits
from trainer.predict import predict_table


def _train_model(table, name, recipe="auto"):
    with tempfile.TemporaryDirectory() as directory:
        return real.run_study(table, name, Path(directory), recipe, jobs=None)[0]


def _predict_held_out_rows(table, name, groups, folds, recipe="auto"):
    """Return each row's estimate, half-width and flag, from a study that excludes the row's group."""
    results = np.empty((3, len(groups)))
    for train, test in make_k_fold_splits(groups, folds, 1):
        model = _train_model(real.select_table_rows(table, train), name, recipe)
        results[:, test] = predict_table(real.select_table_rows(table, test), model).estimates
    return results


@require_real_data
def benchmark_intervals() -> bool:
    """Check that the 90 % interval covers 85 to 95 % of held-out rows."""
    print("\nRows within the 90 % interval of a study that never saw them")
    coverages = []
    for name, folds in select_size((("korea", 8), ("angers", 5), ("pine", 5)), tiny=[("korea", 2)]):
        table = real.read_real_table(name)
        group = real.TABLES[name][2]
        values, half_widths, _ = _predict_held_out_rows(table, name, real.get_text_column(table, group or "id"), folds)
        coverages.append(np.mean(np.abs(values - real.get_readings(table, name)) <= half_widths))
        low, high = np.percentile(half_widths, [5, 95])
        print(f"  {name:8} by {group or 'row':8} {coverages[-1]:.1%}, half-widths {low:.1f} to {high:.1f}", flush=True)
    return all(0.85 <= coverage <= 0.95 for coverage in coverages)


@require_real_data
def benchmark_domain() -> bool:
    """Check that a model of early growth stages flags the late stages, and few rows of its own."""
    print("\nKorean rows flagged by a model of the first four stages: harvest, four weeks after flowering, its own")
    table = real.read_real_table("korea")
    targets_met = []
    stages = real.get_text_column(table, "stage")
    early_table = real.select_table_rows(table, ~np.isin(stages, real.LATE_STAGES))
    for recipe in select_size(("auto", "potato", "litchi", "pear"), tiny=["pear"]):
        flags = predict_table(table, _train_model(early_table, "korea", recipe)).estimates.outside_domain
        late, harvest = (flags[stages == stage].mean() for stage in real.LATE_STAGES)
        held_out_fraction = _predict_held_out_rows(
            early_table, "korea", real.get_text_column(early_table, "plot"), select_size(8, tiny=2), recipe
        )[2].mean()
        print(f"  {recipe:8} {harvest:4.0%} {late:4.0%} {held_out_fraction:5.1%}", flush=True)
        targets_met.append(harvest >= 0.9 and late >= 0.8 and held_out_fraction <= 0.1)
    return all(targets_met)


@require_real_data
def benchmark_starters() -> bool:
    """Print each starter's metrics on each real table, and check the leaf starter's RMSE on Angers."""
    print(
        "\nStarters on every table that their bands allow: r, the share flagged, and for a unit, RMSE, bias, coverage"
    )
    tables = [(name, name, real.read_real_table(name)) for name in real.TABLES]
    errors = {}
    for starter in ("leaf-chlorophyll", *CANOPY_STARTERS):
        for label, name, table in [*tables, ("korea, NDVI > 0.5", "korea", real.read_green_korea_table())]:
            try:
                predictions = predict_table(table, Model.load(starter))
            except BandError:
                continue
            values, half_widths, flags = predictions.estimates
            y = real.get_readings(table, name)
            y = from_spad(y) if real.TABLES[name][1] == "spad" else y
            metrics = f"{np.corrcoef(values, y)[0, 1]:5.2f} {flags.mean():4.0%}"
            if not predictions.is_ranking:
                errors[label] = real.compute_rms(values - y)
                metrics += (
                    f" {errors[label]:5.1f} {np.mean(values - y):6.1f} {np.mean(abs(values - y) <= half_widths):4.0%}"
                )
            print(f"  {starter:17} {label:18} {metrics}")
    return errors["angers"] <= 6


@require_real_data
def benchmark_adaptation() -> bool:
    """Compare `adapt` with PLSR and with a linear fit to the starter, on 15 and 30 readings."""
    draw_count = select_size(200, tiny=1)
    print(f"\n{draw_count} draws. RMSE of adapt, PLSR and a line on the starter; the same within dates; coverage")
    targets_met = []
    for reading_count, max_ratio in ((15, 0.72), (30, 0.8)):
        results = {name: real.run_adaptation_trial(name, reading_count, draw_count) for name in real.SPECTRAL_TABLES}
        for name, (*errors, coverage) in results.items():
            print(f"  {reading_count} {name:7}", *(f"{error:5.2f}" for error in errors), f"{coverage:4.0%}")
            targets_met += [errors[0] <= 1.03 * errors[2], 0.85 <= coverage <= 0.95]
        ratio = gmean([metrics[0] / metrics[1] for metrics in results.values()])
        print(f"  geometric mean of adapt over PLSR {ratio:.3f}", flush=True)
        targets_met.append(ratio <= max_ratio)
    return all(targets_met) and results["korea"][0] <= 7.5


@require_real_data
def benchmark_next_date() -> bool:
    """Check the interval's coverage on the date of the readings and on the next."""
    print("\nModels of 15 readings of one Korean date: coverage and share flagged, on that date and on the next")
    results = real.run_next_date_trial(15, select_size(40, tiny=3))
    for date, counts in (results | {"all": sum(results.values())}).items():
        coverage = counts[:, 0] / counts[:, 1]
        flagged = 1 - counts[:, 1] / counts[:, 2]
        print(f"  {date:10} {coverage[0]:4.0%} {flagged[0]:4.0%}   {coverage[1]:4.0%} {flagged[1]:4.0%}")
    return 0.85 <= coverage[0] <= 0.95 and coverage[1] >= 0.85 and flagged[1] <= 0.5
