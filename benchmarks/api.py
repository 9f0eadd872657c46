"""Times each function of the Python API against its command, on a small and a large simulated orchard.

``python -m benchmarks.api 4`` runs only an orchard of 4 by 4 trees.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

import pandas as pd

import spadmap
from benchmarks.commands import measure_process
from benchmarks.inputs import get_program_path, make_temp_directory, measure_min_seconds
from benchmarks.size import IS_TINY, select_size
from spadmap import train
from tests.support.api_examples import write_orchard_files
from tests.support.commands import run_cli

TREES_PER_SIDE = select_size((6, 25), tiny=(5,))
_REPEAT_COUNT = 2  # the first call also loads modules and compiled kernels
_RATES = {"cell": 4, "rates": [120, 80, 40], "fallback": 80, "unit": "kg/ha", "format": "shapefile"}


class Comparison(NamedTuple):
    """A command line, and the calls that do its work, by label."""

    command: str
    calls: dict[str, Callable[[], object]]


def _list_comparisons() -> list[Comparison]:
    """Return the comparisons, whose files are in the current directory. Data in memory is loaded beforehand."""
    array = spadmap.open_scene("orchard.tif").to_xarray()
    wavelengths = array.wavelength.values
    trees = pd.read_csv("trees.csv")
    spectra = pd.read_csv("samples.csv")[array.band_name.values].to_numpy()
    readings = pd.read_csv("readings.csv")
    samples = train.read_samples("samples.csv")
    frame = samples.to_pandas()
    maps = ["map.tif", "later.tif"]
    return [
        Comparison("spadmap inspect orchard.tif", {"inspect_file": lambda: spadmap.inspect_file("orchard.tif")}),
        Comparison(
            "spadmap calibrate orchard.tif --out a.tif --overwrite",
            {
                "calibrate": lambda: spadmap.calibrate("orchard.tif", "a.tif", overwrite=True),
                "open_scene, to_xarray": lambda: spadmap.open_scene("orchard.tif").to_xarray(),
            },
        ),
        Comparison(
            "spadmap map orchard.tif --model field.onnx --out b.tif --overwrite",
            {
                "map_images": lambda: spadmap.map_images("orchard.tif", "b.tif", "field.onnx", overwrite=True),
                "map_images, xarray": lambda: spadmap.map_images(array, model="field.onnx"),
                "map_array": lambda: spadmap.map_array(array.values, wavelengths, "field.onnx", pixel_size=0.06),
            },
        ),
        Comparison(
            "spadmap zones map.tif --plots trees.csv --out c.csv --overwrite",
            {"zone_table, data frame": lambda: spadmap.zone_table("map.tif", trees, out="c.csv", overwrite=True)},
        ),
        Comparison(
            "spadmap plots map.tif --trees --out d.geojson --overwrite",
            {"find_trees": lambda: spadmap.find_trees("map.tif", "d.geojson", overwrite=True)},
        ),
        Comparison(
            "spadmap plan map.tif --count 3 --out e.csv --overwrite",
            {"plan_sampling": lambda: spadmap.plan_sampling("map.tif", "e.csv", count=3, overwrite=True)},
        ),
        Comparison(
            "spadmap change map.tif later.tif --out f.tif --overwrite",
            {"map_change": lambda: spadmap.map_change(maps, "f.tif", overwrite=True)},
        ),
        Comparison(
            "spadmap prescribe map.tif --cell 4 --rates 120,80,40 --fallback 80 --unit kg/ha --format shapefile "
            "--out g --overwrite",
            {"prescribe": lambda: spadmap.prescribe("map.tif", "g", overwrite=True, **_RATES)},
        ),
        Comparison(
            "spadmap report map.tif --plots trees.csv --out h.html --overwrite",
            {"write_report": lambda: spadmap.write_report("map.tif", "h.html", plots=trees, overwrite=True)},
        ),
        Comparison(
            "spadmap-train predict samples.csv --model field.onnx --out i.csv --overwrite",
            {
                "predict_spectra": lambda: spadmap.Model.load("field.onnx").predict_spectra(spectra, wavelengths),
                "predict_table, frame": lambda: train.predict_table(frame, "field.onnx"),
            },
        ),
        Comparison(
            "spadmap-train extract orchard.tif --samples readings.csv --out j.csv --overwrite",
            {"extract_samples, frame": lambda: train.extract_samples("orchard.tif", readings).to_pandas()},
        ),
        Comparison(
            "spadmap-train adapt mavic3m samples.csv --target spad --out k.onnx --overwrite",
            {
                "adapt_model": lambda: train.adapt_model("mavic3m", samples, target="spad"),
                "adapt_model, frame": lambda: train.adapt_model("mavic3m", frame, target="spad"),
            },
        ),
        Comparison(
            "spadmap-train study samples.csv --target spad --budget quick --learner ridge --out study --overwrite",
            {"run_study, frame": lambda: train.run_study(frame, target="spad", budget="quick", learner="ridge").model},
        ),
        Comparison(
            "spadmap-train export samples.csv study --line 2 --out l.onnx --overwrite",
            {"export_candidate": lambda: train.export_candidate("study", 2, table=samples)},
        ),
    ]


def _measure_command_seconds(program: str, arguments: Sequence[str]) -> float:
    """Return the time of a command. A tiny run calls it in this process, since 14 start-ups would take 30 s."""
    if IS_TINY:
        seconds, _ = measure_min_seconds(lambda: run_cli(*arguments))
        return seconds
    argv = [get_program_path(program), "-q", *arguments]
    return min(measure_process(argv).seconds for _ in range(_REPEAT_COUNT))


def _time_comparison(comparison: Comparison) -> bool:
    """Print the times of `comparison`, and return whether no call is slower than the command."""
    program, *arguments = comparison.command.split()
    command_seconds = _measure_command_seconds(program, arguments)
    is_met = True
    for label, call in comparison.calls.items():
        seconds, _ = measure_min_seconds(call, _REPEAT_COUNT)
        remark = "" if IS_TINY or seconds <= command_seconds else "  MISSED"
        print(f"  {label:24} {seconds:7.2f} s, {arguments[0]:10} {command_seconds:7.2f} s{remark}", flush=True)
        is_met &= seconds <= command_seconds
    return is_met


def benchmark_api(trees_per_side: Sequence[int] = TREES_PER_SIDE) -> bool:
    """Check that no call is slower than its command, whose time includes the start of its process."""
    results = []
    for tree_count in trees_per_side:
        print(f"\nThe Python API and the commands, on a simulated orchard of {tree_count} x {tree_count} trees")
        with make_temp_directory() as directory, chdir(directory):
            write_orchard_files(Path(), tree_count)
            results += map(_time_comparison, _list_comparisons())
    return all(results)


if __name__ == "__main__":
    sys.exit(not benchmark_api(list(map(int, sys.argv[1:])) or TREES_PER_SIDE))
