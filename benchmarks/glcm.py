"""The GLCM textures against Orfeo ToolBox's, each on one thread."""

import os
import shutil
import subprocess

import cv2
import numpy as np

from benchmarks.inputs import (
    check_speedup,
    load_frames,
    make_temp_directory,
    measure_min_seconds,
    report_missing_dependency,
)
from benchmarks.size import select_size
from edge_runtime.features.texture import STATISTICS, TextureSettings, compute_textures
from tests.support.builders import read_raster, write_raster

GLCM_SPEEDUP_TARGET = 500


def benchmark_glcm() -> bool:
    """Compare the GLCM textures with Orfeo ToolBox's."""
    print("\nEight 3 x 3 textures of one band of a frame. Seconds: Orfeo ToolBox, ours, and their ratio")
    orfeo = shutil.which("otbcli_HaralickTextureExtraction")
    if not orfeo:
        return report_missing_dependency("Orfeo ToolBox (Debian's otb-bin)")
    max_size = select_size(None, tiny=64)
    nir = next(iter(load_frames().values())).values[4, :max_size, :max_size]
    grey = np.floor(np.nan_to_num(nir).clip(0, 0.79) * 80) + np.float32(0.5)
    with make_temp_directory() as directory:

        def time_orfeo(image):
            write_raster(directory / "in.tif", image[None])
            settings = {"xrad": 1, "yrad": 1, "xoff": 1, "yoff": 1, "min": 0, "max": 63, "nbbin": 64}
            argv = [orfeo, "-in", directory / "in.tif", "-texture", "simple", "-out", directory / "out.tif"]
            argv += [argument for name, value in settings.items() for argument in (f"-parameters.{name}", str(value))]
            single_thread_environment = os.environ | {"ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS": "1"}
            return measure_min_seconds(
                lambda: subprocess.run(argv, check=True, capture_output=True, env=single_thread_environment), 1
            )[0]

        startup_seconds = time_orfeo(grey[:8, :8])
        baseline_seconds = time_orfeo(grey) - startup_seconds
        inertia = read_raster(directory / "out.tif")[4]
    seconds, textures = measure_min_seconds(
        lambda: compute_textures(grey, "nir", TextureSettings(ranges={"nir": (0, 64)}), STATISTICS), 9
    )
    # Orfeo pairs all nine pixels with a neighbour, even one outside the window. Its contrast is then that of our 4 x 4.
    contrast = textures[STATISTICS.index("contrast")]
    squared_differences = (grey[:-1, :-1] - grey[1:, 1:]) ** 2
    np.testing.assert_allclose(inertia[1:-2, 1:-2], cv2.blur(squared_differences, (3, 3))[1:-1, 1:-1], atol=1e-2)
    np.testing.assert_allclose(contrast[1:-1, 1:-1], cv2.blur(squared_differences, (2, 2))[1:, 1:], atol=1e-2)
    label = f"{grey.shape[1]} x {grey.shape[0]}, without Orfeo's start-up"
    print(f"  {label:50} {baseline_seconds:7.3f} {seconds:7.4f} {baseline_seconds / seconds:6.1f}x")
    return check_speedup(baseline_seconds / seconds, GLCM_SPEEDUP_TARGET)
