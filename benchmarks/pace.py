"""The service's throughput, from full-size raw captures of a flight over closed canopy to published maps."""

import os
import platform
import subprocess
import time
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestRegressor

from benchmarks.commands import MEMORY_LIMIT_MB
from benchmarks.inputs import SIX_INDICES, get_program_path, make_mavic_tags, make_temp_directory
from benchmarks.moving_flight import FLIGHT_HEIGHT, write_survey
from benchmarks.size import IS_TINY, select_size
from edge_runtime.core.windows import Window
from edge_runtime.features.plant_channels import PlantChannels
from edge_runtime.features.texture import STATISTICS
from edge_runtime.inputs.loading import open_scenes
from edge_runtime.sensors.options import InputOptions
from spadmap import train
from tests.support.builders import make_feature_set, make_model_card, write_file
from tests.support.cameras import (
    compute_local_coordinates,
    compute_true_spad,
    make_small_dji_tags,
    write_dji_capture,
    write_micasense_capture,
)
from tests.support.processes import Listener, Mosquitto, make_service_process, wait_until
from trainer.domain import fit_domain
from trainer.export.verification import export_model


class BenchmarkCamera(NamedTuple):
    """A camera's `write_capture(directory, capture_spec)`, its starter model, and its shortest interval."""

    write_capture: Callable
    starter: str
    interval_seconds: float


CAMERAS = {
    "RedEdge": BenchmarkCamera(partial(write_micasense_capture, zoom=select_size(2, tiny=1)), "rededge", 1),
    "Mavic 3M": BenchmarkCamera(
        partial(write_dji_capture, make_tags=select_size(make_mavic_tags, tiny=make_small_dji_tags)), "mavic3m", 2
    ),
}
UNTIMED_CAPTURE_COUNT = select_size(24, tiny=1)  # until the adjustment's window of 32 frames is nearly full
TIMED_CAPTURE_COUNT = select_size(14, tiny=1)
MAX_INTERVAL_FRACTION = 2 / 3
_INPUT_OPTIONS = InputOptions(height=FLIGHT_HEIGHT)
_SSE_ENVIRONMENT = {
    "NUMBA_CPU_NAME": "nehalem",
    "NUMBA_CPU_FEATURES": "",
    "NPY_DISABLE_CPU_FEATURES": "X86_V3 X86_V4 AVX512_ICL AVX512_SPR",
    "OPENCV_CPU_DISABLE": "AVX,FP16,AVX2,AVX512-SKX",
    "OPENBLAS_CORETYPE": "Nehalem",
}


def make_texture_forest_model(paths):
    """Return a model file of 200 full trees on six indices and 26 textures.

    It is trained on 380 patches of the capture `paths`, so that all of the features are used.
    """
    (scene,) = open_scenes(paths, _INPUT_OPTIONS)
    names = [f"{band}_{statistic}" for statistic in STATISTICS for band in ("green", "red", "rededge", "nir")]
    inputs = make_feature_set(*SIX_INDICES.names, *names[:26], bands=scene.bands)
    rng = np.random.default_rng(0)
    rows, columns = scene.grid.shape
    window = Window(rows // 2 - 300, rows // 2 + 300, columns // 2 - 300, columns // 2 + 300)
    patch = PlantChannels(scene, inputs, "auto", corrects_shade=True).read_patch(window)
    means = patch.compute_window_means(inputs, Window(10, 590, 10, 590), 5)[inputs.channel_row_indices]
    channels = np.ascontiguousarray(rng.choice(means[:, np.isfinite(means).all(axis=0)], 380, axis=1))
    x = inputs.compute_features(channels).T.astype(float)
    y = 40 + 7 * (x[:, 1] - x[:, 1].mean()) / x[:, 1].std() + rng.normal(0, 3, len(x))
    card_fields = {"radiometry": "sensor-only", "pixel_size": scene.grid.pixel_size}
    card_fields |= {"domain": fit_domain(inputs, channels, np.arange(len(x)))}
    return export_model(
        RandomForestRegressor(select_size(200, tiny=10), random_state=0).fit(x, y),
        x,
        make_model_card(inputs, x, **card_fields),
    )


def make_adapted_starter_model(paths, starter):
    """Return the model file of `starter`, adapted to 24 readings within the capture `paths`."""
    (scene,) = open_scenes(paths, _INPUT_OPTIONS)
    rng = np.random.default_rng(0)
    rows, columns = (rng.integers(length // 3, 2 * length // 3, 24) for length in scene.grid.shape)
    east, north = (metres[rows, columns] for metres in compute_local_coordinates(scene.grid))
    x, y = scene.grid.transform @ (columns, rows)
    spad = np.array(list(map(compute_true_spad, east, north, strict=True))) + rng.normal(0, 1, len(x))
    readings = pd.DataFrame({"x": x, "y": y, "spad": spad})
    samples = train.extract_samples(
        paths, readings, _INPUT_OPTIONS, crs=str(scene.grid.crs), radius=0.5, gps_error=0.1, textures=False
    )
    with make_temp_directory() as directory:
        train.adapt_model(starter, samples, target="spad", out=directory / "model.onnx")
        return (directory / "model.onnx").read_bytes()


def _time_service(directory, survey, model_bytes):
    """Map `survey`, and return the seconds and CPU seconds for each timed capture, and the peak megabytes."""
    write_file(model_bytes, directory / "model.onnx")
    (directory / "card").mkdir()
    for path in chain.from_iterable(survey):
        (directory / "card" / path.name).hardlink_to(path)
    with (
        Mosquitto(directory) as broker,
        Listener(broker.url) as listener,
        make_service_process(directory, broker.url, input={"threads": None, "height": FLIGHT_HEIGHT}) as service,
    ):

        def read_clocks_after(map_count):
            wait_until(lambda: sum("/item" in topic for topic, _ in list(listener.messages)) >= map_count, 600)
            return np.array([time.monotonic(), service.read_cpu_seconds()])

        start_times = read_clocks_after(UNTIMED_CAPTURE_COUNT)
        durations = read_clocks_after(UNTIMED_CAPTURE_COUNT + TIMED_CAPTURE_COUNT) - start_times
        return *durations / TIMED_CAPTURE_COUNT, service.read_memory_megabytes("VmHWM")


def benchmark_pace() -> bool:
    """Check the service's time per capture and its peak memory."""
    print(f"\nThe service on {TIMED_CAPTURE_COUNT} captures in the middle of a simulated flight, for each capture:")
    # The last capture is not timed, since no further one is opened while it is mapped.
    capture_count = UNTIMED_CAPTURE_COUNT + TIMED_CAPTURE_COUNT + 1
    targets_met = []
    for camera_name, camera in CAMERAS.items():
        max_seconds = MAX_INTERVAL_FRACTION * camera.interval_seconds
        with make_temp_directory() as survey_directory:
            survey = write_survey(camera.write_capture, survey_directory, capture_count)
            os.sync()  # or the maps would wait for the disk behind this burst
            models = {
                "an adapted starter": make_adapted_starter_model(survey[0], camera.starter),
                "200 trees, 26 textures": make_texture_forest_model(survey[0]),
            }
            for model_name, model_bytes in models.items():
                with make_temp_directory() as directory:
                    seconds, cpu_seconds, megabytes = _time_service(directory, survey, model_bytes)
                print(
                    f"  {camera_name:9} {model_name:23} {seconds:.2f} s against {max_seconds:.2f} s; "
                    f"{cpu_seconds:.2f} CPU s; peak {megabytes:.0f} MB",
                    flush=True,
                )
                targets_met.append(seconds <= max_seconds and megabytes < MEMORY_LIMIT_MB)
    return all(targets_met)


def benchmark_without_avx() -> bool:
    """Run `trees`, `glcm` and `pace` with 128-bit vectors. Only the target of `pace` is enforced."""
    print("\nThe kernels, NumPy, OpenCV and BLAS on 128-bit vectors. ONNX Runtime still uses AVX2", flush=True)
    with make_temp_directory() as directory:
        environment = os.environ | {"NUMBA_CACHE_DIR": str(directory)}
        if platform.machine() in ("x86_64", "AMD64"):
            environment |= _SSE_ENVIRONMENT

        def run_benchmarks(*names):
            argv = [get_program_path("python"), "-m", "benchmarks", *names]
            return subprocess.run(argv, env=environment, check=IS_TINY).returncode == 0

        run_benchmarks(*select_size(["trees", "glcm"], tiny=["glcm"]))
        return IS_TINY or run_benchmarks("pace")  # compiling all of the service's kernels takes a minute
