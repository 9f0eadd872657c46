"""A real raw capture to aligned reflectance, against NumPy and OpenCV, each on one thread."""

from functools import partial

import cv2
import numpy as np
import tifffile

from benchmarks.inputs import FRAME_PATTERNS, check_speedup, measure_min_seconds, require_real_data
from benchmarks.size import select_size
from tests.support.builders import read_scene
from tests.support.captures import open_single_scene, read_captures
from tests.support.commands import SHARED_DATA_DIRECTORY

_ECC_TERMINATION = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 20, 1e-4


def _compute_reflectance(frame):
    """Return a frame's reflectance by the vendor's formula, in NumPy."""
    counts = tifffile.imread(frame.path).astype(np.float32)
    response = frame.response
    rows, columns = np.ogrid[: counts.shape[0], : counts.shape[1]]
    radius = np.hypot(columns - response.centre[0], rows - response.centre[1]).astype(np.float32)
    falloff = np.polyval(np.append(response.radial[::-1], 1).astype(np.float32), radius)
    scale = np.pi * response.gain / frame.irradiance / (1 + response.row_slope * rows)
    return np.maximum(counts - response.black_level, 0) * scale.astype(np.float32) / falloff


def _compute_gradient_magnitude(image):
    return cv2.magnitude(*(cv2.Sobel(np.log(image + 0.005), cv2.CV_32F, dx, 1 - dx, ksize=5) for dx in (1, 0)))


def _compute_aligned_reflectance(capture):
    """Return a capture's reflectance as (band, row, column), aligned to its reference band.

    Each band is undistorted, initialised from the rig's angles and a phase correlation, and refined by ECC on a pyramid
    of gradient magnitudes.
    """
    reference = capture.reference
    size = capture.reference.shape[::-1]
    images = {f: cv2.undistort(_compute_reflectance(f), f.lens.matrix, np.array(f.lens[4:])) for f in capture.frames}
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    aligned = []

    def build_pyramid(image):
        half = cv2.pyrDown(image)
        return {4: _compute_gradient_magnitude(cv2.pyrDown(half)), 2: _compute_gradient_magnitude(half)}

    fixed = build_pyramid(images[reference])
    for frame, image in images.items():
        warp = frame.lens.matrix @ frame.from_rig @ capture.pixels_to_rays
        for step, moving in build_pyramid(image).items() if frame is not reference else ():
            downscale = np.diag([1 / step, 1 / step, 1])
            level_warp = downscale @ warp @ np.linalg.inv(downscale)
            if step == 4:
                (dx, dy), _ = cv2.phaseCorrelate(
                    fixed[4], cv2.warpPerspective(moving, level_warp, moving.shape[::-1], flags=flags)
                )
                level_warp = level_warp @ [[1, 0, dx], [0, 1, dy], [0, 0, 1]]
            initial_warp = (level_warp / level_warp[2, 2]).astype(np.float32)
            level_warp = cv2.findTransformECC(
                fixed[step], moving, initial_warp, cv2.MOTION_HOMOGRAPHY, _ECC_TERMINATION, None, 1
            )[1]
            warp = np.linalg.inv(downscale) @ level_warp @ downscale
        aligned.append(cv2.warpPerspective(image, warp, size, flags=flags))
    return np.array(aligned)


def _read_reflectance(pattern, **options):
    return read_scene(open_single_scene(pattern, threads=1, **options))


@require_real_data
def benchmark_captures() -> bool:
    """Compare the calibration and band alignment of real captures with NumPy and OpenCV."""
    print("\nA raw capture to aligned reflectance. Seconds: NumPy and OpenCV's ECC, ours, and their ratio")
    cv2.setNumThreads(1)
    speedups = []
    for name in select_size(("orchard", "vineyard"), tiny=("orchard",)):
        pattern = SHARED_DATA_DIRECTORY / "drone" / FRAME_PATTERNS[name]
        # The baseline is given the parsed tags. It neither searches for a panel nor corrects for the view angle.
        (capture,) = read_captures([pattern])
        baseline_seconds, expected = measure_min_seconds(partial(_compute_aligned_reflectance, capture), 5)
        seconds, _ = measure_min_seconds(partial(_read_reflectance, pattern), 5)
        interior = np.s_[:, 60:-60, 60:-60]
        # The baseline interpolates twice, which blurs it: single pixels differ by a few percent, and levels do not.
        relative_errors = expected[interior] / _read_reflectance(pattern, view_angle="none")[interior] - 1
        assert np.nanmedian(np.abs(relative_errors), axis=(1, 2)).max() < 0.04, name
        assert np.abs(np.nanmedian(relative_errors, axis=(1, 2))).max() < 0.01, name
        speedups.append(baseline_seconds / seconds)
        print(f"  {name:50} {baseline_seconds:7.3f} {seconds:7.3f} {speedups[-1]:6.1f}x", flush=True)
    return check_speedup(min(speedups), 5)
