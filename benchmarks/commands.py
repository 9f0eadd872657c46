"""Benchmarks of whole commands, including start-up, with their peak memory."""

import subprocess
import time
from typing import NamedTuple

import numpy as np
from sklearn.ensemble import RandomForestRegressor

import spadmap
from benchmarks.inputs import (
    FRAME_PATTERNS,
    HAS_REAL_DATA,
    SIX_INDICES,
    check_speedup,
    get_program_path,
    load_training_rows,
    make_linear_model,
    make_mavic_tags,
    make_temp_directory,
    measure_io_seconds,
    measure_min_seconds,
    write_raw_cube,
    write_tiled_mosaic,
)
from benchmarks.size import IS_TINY, select_size
from edge_runtime.core.windows import get_cpu_count
from tests.support.builders import UTM_PROFILE, make_model_card, write_file, write_rows
from tests.support.cameras import CaptureSpec, make_small_dji_tags, write_dji_capture
from tests.support.commands import SHARED_DATA_DIRECTORY, build_argv
from trainer.export.verification import export_model
from trainer.learners.catalogue import LEARNER_NAMES, LearnerConfig
from trainer.study.split_run import build_estimator

MEMORY_LIMIT_MB = 400
POINT_COUNT = select_size(2000, tiny=20)
# A small process starts the command, which would otherwise be charged with this one's peak memory.
_MEMORY_PROBE_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class Measurement(NamedTuple):
    """The wall time and peak resident memory of one process."""

    seconds: float
    peak_megabytes: float


def measure_process(argv, **run_options) -> Measurement:
    """Run `argv`, assert that it succeeds, and measure it."""
    started = time.perf_counter()
    probe_argv = [get_program_path("python"), "-S", "-c", _MEMORY_PROBE_SCRIPT, *argv]
    result = subprocess.run(probe_argv, capture_output=True, text=True, **run_options)
    assert result.returncode == 0, result.stderr
    return Measurement(time.perf_counter() - started, int(result.stdout) / 1024)


def time_command(label, *arguments, command="spadmap", repeats=2, **options) -> Measurement:
    """Print and return the fastest of `repeats` runs. For `map`, also print the time of its file I/O alone."""
    argv = [get_program_path(command), "-q", *build_argv(*arguments, **options)]
    fastest = min(measure_process(argv) for _ in range(select_size(repeats, tiny=1)))
    line = f"  {label:58} {fastest.seconds:7.2f} s {fastest.peak_megabytes:5.0f} MB"
    if arguments[0] == "map":
        line += f", floor {measure_io_seconds(_list_input_files(arguments[1:]), options['out']):.2f} s"
    print(line, flush=True)
    return fastest


def _time_python_api(image_path, map_options):
    seconds, _ = measure_min_seconds(lambda: spadmap.map_images(image_path, **map_options))
    print(f"  {'the same by the Python API':58} {seconds:7.2f} s")


def _list_input_files(inputs):
    patterns = (path / "*" if path.is_dir() else path.with_suffix(".*") for path in inputs)
    return [file for pattern in patterns for file in pattern.parent.glob(pattern.name)]


def _prepare_map_options(directory, estimator=None):
    """Fit and write a model, by default a 150-tree forest, and return the options of `map` that use it."""
    x, y = load_training_rows()
    if estimator is None:
        estimator = RandomForestRegressor(150, min_samples_leaf=5, max_features=0.5, random_state=0)
    model = write_file(export_model(estimator.fit(x, y), x, make_model_card(SIX_INDICES, x)), directory / "model.onnx")
    return {"model": model, "out": directory / "map.tif", "overwrite": True}


def write_random_points(output_directory, size_pixels):
    """Write `POINT_COUNT` random points within a square mosaic of `size_pixels`, and return the file's path."""
    positions = [
        UTM_PROFILE["transform"] @ xy
        for xy in np.random.default_rng(0).uniform(0, size_pixels, (POINT_COUNT, 2)).tolist()
    ]
    return write_rows(output_directory / "points.csv", ["x", "y"], positions)


def _check_peak_memory(runs):
    peak_megabytes = max(run.peak_megabytes for run in runs)
    print(f"  peak {peak_megabytes:.0f} MB, against a bound of {MEMORY_LIMIT_MB} MB")
    return peak_megabytes < MEMORY_LIMIT_MB


def benchmark_commands() -> bool:
    """Time the usual commands, and check their start-up time and peak memory."""
    print(f"\nCommands with a 150-tree forest on six indices, on {get_cpu_count()} cores")
    with make_temp_directory() as directory:
        map_options = _prepare_map_options(directory)
        small_mosaic = write_tiled_mosaic(directory / "small.tif", 200)
        import_argv = [
            get_program_path("python"),
            "-c",
            "import cv2, numba, onnx, onnxruntime, pydantic.main, rasterio",
        ]
        seconds, megabytes = min(measure_process(import_argv) for _ in range(select_size(4, tiny=1)))
        print(f"  {'loading the libraries, and nothing else':58} {seconds:7.2f} s {megabytes:5.0f} MB")
        help_run = time_command("--help", "--help")
        small_map_run = time_command("map, 200 x 200 mosaic", "map", small_mosaic, repeats=4, **map_options)
        runs = [help_run, small_map_run]
        _time_python_api(small_mosaic, map_options)
        if HAS_REAL_DATA and not IS_TINY:
            capture, flight = (
                SHARED_DATA_DIRECTORY / "drone" / name for name in (FRAME_PATTERNS["orchard"], "rededge3-vineyard")
            )
            calibrate_options = {"out": directory / "reflectance.tif", "overwrite": True}
            runs.append(time_command("calibrate, raw RedEdge capture", "calibrate", capture, **calibrate_options))
            runs.append(time_command("map, raw RedEdge capture", "map", capture, **map_options))
            runs.append(time_command("map, flight of four RedEdge captures", "map", flight, **map_options))
        mavic = write_dji_capture(
            directory / "m3m", CaptureSpec(), select_size(make_mavic_tags, tiny=make_small_dji_tags)
        )
        runs.append(time_command("map, simulated raw Mavic 3M capture", "map", *mavic, **map_options))
        size = select_size(5000, tiny=300)
        mosaic = write_tiled_mosaic(directory / "mosaic.tif", size)
        points = write_random_points(directory, size)
        runs.append(time_command(f"map, {size} x {size} mosaic", "map", mosaic, **map_options))
        _time_python_api(mosaic, map_options)
        compressed_mosaic = write_tiled_mosaic(
            directory / "packed.tif", size, compress="deflate", blockxsize=512, blockysize=512
        )
        runs.append(time_command("the same from Deflate tiles of 512 px", "map", compressed_mosaic, **map_options))
        table_options = {"radius": 1, "out": directory / "table.csv", "overwrite": True}
        runs.append(
            time_command(
                f"zones, {POINT_COUNT:,} trees on that map", "zones", map_options["out"], plots=points, **table_options
            )
        )
        time_command(
            f"extract, {POINT_COUNT:,} points with textures",
            "extract",
            mosaic,
            command="spadmap-train",
            samples=points,
            gps_error=0,
            **table_options,
        )
    return _check_peak_memory(runs) and help_run.seconds < 0.3 and small_map_run.seconds < 1.5


def benchmark_learners() -> bool:
    """Time `map` with each learner, and check its peak memory."""
    size = select_size(3072, tiny=200)
    print(f"\nmap of a {size} x {size} mosaic with each learner, untuned")
    with make_temp_directory() as directory:
        mosaic = write_tiled_mosaic(directory / "mosaic.tif", size)
        names = select_size(list(LEARNER_NAMES), tiny=list(LEARNER_NAMES)[:3])
        estimators = {name: build_estimator(name, {}, LearnerConfig(380, 6, 0)) for name in names}
        runs = [
            time_command(name, "map", mosaic, **_prepare_map_options(directory, estimator))
            for name, estimator in estimators.items()
        ]
        return _check_peak_memory(runs)


def benchmark_large() -> bool:
    """Check that `map` scales with the input's size and with threads, within the memory limit."""
    print("\nLarge inputs; they need 12 GB of scratch space")
    with make_temp_directory() as directory:
        map_options = _prepare_map_options(directory)
        small_size, large_size = select_size((6325, 20_000), tiny=(200, 632))
        mosaic = write_tiled_mosaic(directory / "mosaic.tif", small_size)
        runs = [time_command(f"map, {small_size} x {small_size} mosaic", "map", mosaic, threads=2, **map_options)]
        time_command("the same on one thread", "map", mosaic, threads=1, **map_options)
        write_tiled_mosaic(mosaic, large_size)
        runs.append(time_command(f"map, {large_size} x {large_size} mosaic", "map", mosaic, threads=2, **map_options))
        map_options["repeats"] = 1
        runs.append(time_command("the same on one thread", "map", mosaic, threads=1, **map_options))
        small_seconds, large_seconds, single_thread_seconds = (run.seconds for run in runs)
        size_ratio = large_seconds / small_seconds
        print(f"  ten times the input takes {size_ratio:.1f} times as long; two threads against one:")
        is_scalable = check_speedup(single_thread_seconds / large_seconds, 1.7) and size_ratio <= 11
        mosaic.unlink()
        table_options = {
            "plots": write_random_points(directory, large_size),
            "radius": 3,
            "out": directory / "zones.csv",
            "repeats": 1,
        }
        runs.append(
            time_command(f"zones, {POINT_COUNT:,} plots on that map", "zones", map_options["out"], **table_options)
        )
        capture_count = select_size(200, tiny=3)
        for number in range(capture_count):
            line, step = divmod(number, 20)
            capture_spec = CaptureSpec(
                number + 1, 14.0 * line - 70, (9.0 * step - 85) * (-1) ** line, seconds=2 * number
            )
            write_dji_capture(directory / "flight", capture_spec)
        runs.append(
            time_command(
                f"map, flight of {capture_count} simulated 640 x 480 captures",
                "map",
                directory / "flight",
                **map_options,
            )
        )
        map_options["model"] = write_file(make_linear_model(4, True)[0], directory / "linear.onnx")
        cube_bytes, zoom = select_size((4e9, 8), tiny=(3e7, 1))
        for interleave in select_size(("bil", "bip", "bsq"), tiny=("bil",)):
            scan, white, dark = write_raw_cube(directory, cube_bytes, interleave, leaves=(2, 5), zoom=zoom)
            label = f"map, simulated raw {cube_bytes / 1e9:g} GB cube, {interleave}, 25 smoothed bands"
            runs.append(time_command(label, "map", scan, white=white, dark=dark, **map_options))
    return _check_peak_memory(runs) and is_scalable
