"""The simulated inputs of the walk-throughs and the demo."""

from pathlib import Path
from typing import Literal

import numpy as np

from edge_runtime.core.errors import InputError
from edge_runtime.core.input_types import PathInput
from edge_runtime.io.outputs import check_output_paths, stage_outputs
from edge_runtime.io.tables.csv_output import write_csv
from edge_runtime.sensors.reflectance_file import write_reflectance
from trainer.simulation.orchard import METER_ERROR_SD, simulate_orchard
from trainer.simulation.scans import simulate_leaf_scan, write_specim
from trainer.simulation.season import simulate_season
from trainer.simulation.spectra import interpolate_prospect_reflectance
from trainer.simulation.trial import write_trial


def write_example(
    kind: Literal["drone", "lab", "season", "trial"], out: PathInput, *, overwrite: bool = False
) -> list[Path]:
    """Write a set of simulated files to try spadmap on, as ``spadmap-train example`` does, and return their paths.

    Parameters
    ----------
    kind : {"drone", "lab", "season", "trial"}
        An orchard, a scan of leaves, an orchard on two dates, or a nitrogen trial. Each has meter readings.
    out : path
        The directory.
    overwrite : bool
        Whether to replace existing files.

    Examples
    --------
    >>> from spadmap import train
    >>> [path.name for path in train.write_example("trial", "trial")]
    ['plots.geojson', 'readings.csv', 'trial.tif']
    """
    writers = {
        "drone": _write_drone_example,
        "lab": _write_lab_example,
        "season": _write_season_example,
        "trial": write_trial,
    }
    if kind not in writers:
        raise InputError(f"kind={kind!r}: expected one of {', '.join(writers)}")
    output_directory = Path(out)
    with stage_outputs(output_directory) as temp_directory:
        writers[kind](temp_directory)
        paths = [
            output_directory / path.relative_to(temp_directory)
            for path in sorted(temp_directory.rglob("*"))
            if path.is_file()
        ]
        check_output_paths(paths, overwrite=overwrite)
    return paths


def _write_drone_example(output_directory: Path) -> None:
    orchard = simulate_orchard()
    write_reflectance(orchard.scene, output_directory / "orchard.tif")
    orchard.write_readings(output_directory / "readings.csv", tree_step=14)
    orchard.write_readings(output_directory / "survey.csv", tree_step=2)
    orchard.write_readings(output_directory / "trees.csv", includes_readings=False)


def _write_lab_example(output_directory: Path) -> None:
    reflectance, _, spad = simulate_leaf_scan(3, 8, reflectance_model=interpolate_prospect_reflectance)
    write_specim(output_directory / "tray", "simulated-leaves", reflectance)
    readings = spad + np.random.default_rng(0).normal(0, METER_ERROR_SD, len(spad))
    write_csv(output_directory / "leaves.csv", ["leaf", "spad"], enumerate(readings.round(1).tolist(), 1))


def _write_season_example(output_directory: Path) -> None:
    for survey, reading_count in zip(simulate_season(12, 16).surveys, (16, 5), strict=True):
        survey.write_mosaic(output_directory / f"{survey.day}.tif")
        survey.write_readings(output_directory / f"{survey.day}.csv", reading_count)
