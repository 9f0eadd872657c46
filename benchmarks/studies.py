"""Benchmarks of studies: their time, their error, and their score on a shuffled target."""

import json
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.commands import time_command
from benchmarks.inputs import make_temp_directory, require_real_data
from benchmarks.size import select_size
from edge_runtime.sensors.reflectance_file import write_reflectance
from tests.support.builders import read_rows, write_rows
from tests.support.commands import run_cli_json
from tests.support.real_tables import SPECTRAL_TABLES, TABLES, get_table_path
from trainer.learners.catalogue import LEARNER_NAMES
from trainer.simulation.orchard import simulate_orchard

RECIPES = select_size(["auto", "potato", "litchi", "wheat", "pepper", "pear"], tiny=["index"])


def _get_table_options(name: str) -> dict:
    _, target, group = TABLES[name]
    return {"target": target} | ({"group": group} if group else {})


@require_real_data
def benchmark_budgets() -> bool:
    """Time each recipe on the quick and standard budgets. There is no target."""
    print("\nStudies of the Angers table, 276 rows by 601 bands")
    with tempfile.TemporaryDirectory() as output_directory:
        for budget in select_size(("quick", "standard"), tiny=("quick",)):
            for recipe in RECIPES:
                options = _get_table_options("angers") | {
                    "recipe": recipe,
                    "budget": budget,
                    "out": output_directory,
                    "overwrite": True,
                }
                time_command(
                    f"{recipe}, {budget}",
                    "study",
                    get_table_path("angers"),
                    command="spadmap-train",
                    repeats=1,
                    **options,
                )
                results = json.loads(Path(output_directory, "results.json").read_text())
                print(f"    RMSE {results['estimate']['rmse']:.2f}")
    return True


def benchmark_sizes() -> bool:
    """Time each learner and recipe on a small and a large table. There is no target."""
    print("\nQuick studies of 50 and of 5,000 simulated trees, with five bands and 40 textures")
    with make_temp_directory() as directory:
        command_options = {"command": "spadmap-train", "repeats": 1, "overwrite": True}
        for shape in select_size(((5, 10), (50, 100)), tiny=((4, 6),)):
            orchard = simulate_orchard(*shape, camera="rededge")
            table = directory / "samples.csv"
            write_reflectance(orchard.scene, directory / "orchard.tif")
            orchard.write_readings(directory / "readings.csv")
            row_count = len(orchard.trees)
            model = directory / "study/model.onnx"
            time_command(
                f"{row_count}: extract",
                "extract",
                directory / "orchard.tif",
                samples=directory / "readings.csv",
                out=table,
                **command_options,
            )
            for option_name, name in [
                *(("learner", name) for name in select_size(LEARNER_NAMES, tiny=("plsr",))),
                *(("recipe", name) for name in RECIPES),
            ]:
                options = {option_name: name, "target": "spad", "budget": "quick", "out": model.parent}
                time_command(f"{row_count}: study --{option_name} {name}", "study", table, **options, **command_options)
            time_command(
                f"{row_count}: predict",
                "predict",
                table,
                model=model,
                out=directory / "predicted.csv",
                **command_options,
            )
    return True


@require_real_data
def benchmark_auto() -> bool:
    """Compare the RMSE of the `auto` recipe with that of PLSR on the real tables."""
    print("\nRMSE of auto and of inner-tuned PLSR on the same folds")
    ratios = []
    for name in select_size(SPECTRAL_TABLES, tiny=("angers",)):
        with tempfile.TemporaryDirectory() as output_directory:
            results = run_cli_json(
                "study",
                get_table_path(name),
                out=output_directory,
                budget=select_size("standard", tiny="quick"),
                jobs=select_size(2, tiny=1),
                **_get_table_options(name),
            )
        auto_rmse = results["estimate"]["rmse"]
        plsr_rmse = results["baselines"]["PLSR on all bands"]["rmse"]
        ratios.append(auto_rmse / plsr_rmse)
        print(f"  {name:30} {auto_rmse:5.2f} {plsr_rmse:5.2f} {auto_rmse / plsr_rmse:5.2f}", flush=True)
    print(f"  geometric mean {np.exp(np.mean(np.log(ratios))):.3f}")
    return np.exp(np.mean(np.log(ratios))) <= 0.83 and max(ratios) <= 1.02


@require_real_data
def benchmark_shuffled() -> bool:
    """Check that no recipe reports an R2 above 0.05 for a shuffled target, in the median."""
    print("\nEstimated R2 with the target shuffled five times, on the quick budget")
    medians = []
    for recipe in RECIPES:
        for name in select_size(("korea", "angers"), tiny=("korea",)):
            rows = read_rows(get_table_path(name))
            options = _get_table_options(name)
            scores = []
            warning_count = 0
            for seed in range(select_size(5, tiny=1)):
                readings = np.random.default_rng(seed).permutation([row[options["target"]] for row in rows])
                shuffled_rows = (
                    (row | {options["target"]: value}).values() for row, value in zip(rows, readings, strict=True)
                )
                with tempfile.TemporaryDirectory() as output_directory:
                    path = write_rows(Path(output_directory, "table.csv"), rows[0], shuffled_rows)
                    r2 = run_cli_json(
                        "study", path, out=output_directory, recipe=recipe, jobs=select_size(2, tiny=1), **options
                    )["estimate"]["r2"]
                    scores.append(r2)
                    if "The model is of no use" in Path(output_directory, "report.html").read_text():
                        warning_count += 1
            medians.append(np.median(scores))
            print(f"  {recipe:7} {name:22} median {medians[-1]:5.2f}, of no use {warning_count} times", flush=True)
    return max(medians) <= 0.05
