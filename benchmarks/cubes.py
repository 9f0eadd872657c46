"""A raw leaf scan to its map, pictures and leaf table with default options, against NumPy and SciPy on one thread."""

import csv
import warnings
from functools import partial

import cv2
import numpy as np
import rasterio
from rasterio.errors import NotGeoreferencedWarning
from scipy import ndimage
from scipy.signal import savgol_coeffs

from benchmarks.inputs import (
    check_speedup,
    make_linear_model,
    make_temp_directory,
    measure_io_seconds,
    measure_min_seconds,
    write_raw_cube,
)
from benchmarks.size import select_size
from edge_runtime.sensors.options import InputOptions
from edge_runtime.zones.map_files import map_images
from tests.support.builders import read_raster, read_rows, write_file
from trainer.simulation.scans import SCAN_WAVELENGTHS

_FILE_AXES = {"bil": (1, 0, 2), "bip": (1, 2, 0), "bsq": (0, 1, 2)}  # the file's order of (band, line, sample)
_COLOUR_BANDS = [int(np.abs(SCAN_WAVELENGTHS - nm).argmin()) for nm in (475, 555, 670, 800)]  # blue to NIR
_STRIP_LINE_COUNT = 16
_SUPPORT_PIXELS = 5


def _open_memory_map(header_path):
    """Return an ENVI file as (band, line, sample)."""
    header = dict(line.split(" = ") for line in header_path.read_text().splitlines() if " = " in line)
    axes = _FILE_AXES[header["interleave"]]
    shape = [int(header[("bands", "lines", "samples")[axis]]) for axis in axes]
    return np.memmap(header_path.with_suffix(".raw"), np.uint16, "r", shape=shape).transpose(np.argsort(axes))


def _project_cube(scan, white, dark, weights):
    """Return the weighted sum of the calibrated bands, and the reflectance of `_COLOUR_BANDS`."""
    cube = _open_memory_map(scan)
    dark_counts = _open_memory_map(dark).mean(axis=1, dtype=np.float32)
    gains = 1 / (_open_memory_map(white).mean(axis=1, dtype=np.float32) - dark_counts)
    folded_weights = weights[:, None] * gains
    if cube.strides[0] < cube.strides[2]:  # einsum is fastest if the weights have the file's order
        folded_weights = np.asfortranarray(folded_weights)
    sums = np.empty(cube.shape[1:], np.float32)
    colours = np.empty((len(_COLOUR_BANDS), *sums.shape), np.float32)
    for top in range(0, len(sums), _STRIP_LINE_COUNT):
        lines = slice(top, top + _STRIP_LINE_COUNT)
        strip = cube[:, lines].astype(np.float32)
        sums[lines] = np.einsum("bls,bs->ls", strip, folded_weights)
        colours[:, lines] = (strip[_COLOUR_BANDS] - dark_counts[_COLOUR_BANDS, None]) * gains[_COLOUR_BANDS, None]
    return sums - (dark_counts * folded_weights).sum(axis=0), colours


def map_with_numpy(scan, white, dark, bands, weights, offset, output_path):
    """Write a scan's map, two pictures and a leaf table, without testing saturation or the model's domain.

    The smoothing and the white reference are folded into the weights, and only the estimate is averaged.
    """
    band_weights = np.zeros(len(SCAN_WAVELENGTHS), np.float32)
    band_weights[bands] = weights
    smoothed_weights = np.convolve(band_weights, savgol_coeffs(5, 2), "same").astype(np.float32)
    sums, colours = _project_cube(scan, white, dark, smoothed_weights)
    red, nir = colours[2:]
    is_leaf = ndimage.binary_erosion((nir > 0.15) & (nir - red > 0.3 * (nir + red)), np.ones((3, 3)))
    labels, _ = ndimage.label(is_leaf)
    counts = ndimage.uniform_filter(is_leaf.astype(np.float32), _SUPPORT_PIXELS)
    estimates = np.full(sums.shape, np.nan, np.float32)
    np.divide(ndimage.uniform_filter(sums * is_leaf, _SUPPORT_PIXELS), counts, out=estimates, where=is_leaf)
    estimates += np.float32(offset)

    flags = np.where(is_leaf, (estimates < 0) | (estimates > 99.9), np.float32(np.nan))
    planes = np.array([estimates, 0 * estimates + 3.25, flags, is_leaf], np.float32)
    layout = {"compress": "deflate", "level": 1, "resampling": "average", "nodata": np.nan}
    with rasterio.open(output_path, "w", "COG", *estimates.shape[::-1], 4, dtype="float32", **layout) as dataset:
        dataset.write(planes)
    levels = np.nan_to_num((estimates - 20) * 6).clip(0, 255).astype(np.uint8)
    cv2.imwrite(output_path.with_suffix(".png"), cv2.applyColorMap(levels, cv2.COLORMAP_VIRIDIS))
    cv2.imwrite(output_path.with_suffix(".colour.png"), cv2.convertScaleAbs(cv2.merge(list(colours[:3])), alpha=1000))
    with output_path.with_suffix(".csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "pixels", "mean", "sd", "p10", "median", "p90"])
        for label, box in enumerate(ndimage.find_objects(labels), 1):
            values = estimates[box][labels[box] == label]
            writer.writerow([label, len(values), values.mean(), values.std(), *np.percentile(values, [10, 50, 90])])


def _check_agreement(map_path, baseline_path) -> int:
    """Check that both maps have the same leaves and unflagged estimates, and return the number of leaves."""
    estimates, _, flags, _ = read_raster(map_path)
    differences = np.abs(estimates - read_raster(baseline_path)[0])[flags == 0]
    # The masks differ at the leaves' edges, and SciPy takes the bands as evenly spaced, which they are not quite.
    assert np.nanpercentile(differences, 90) < 0.3
    leaf_count = len(read_rows(map_path.with_suffix(".leaves.csv")))
    assert leaf_count == len(read_rows(baseline_path.with_suffix(".csv")))
    return leaf_count


def benchmark_cubes() -> bool:
    """Compare mapping a raw leaf scan by a linear model with a memory map, NumPy and SciPy."""
    print("\nA simulated raw leaf scan to a map and a leaf table, by a PLSR on 100 smoothed bands")
    print("Seconds: the baseline, ours, and their ratio")
    cv2.setNumThreads(1)
    warnings.simplefilter("ignore", NotGeoreferencedWarning)
    model_bytes, *linear_model = make_linear_model(1, True)
    large_leaves = {"size_bytes": select_size(4e8, tiny=3e7), "leaves": (1, 6), "zoom": select_size(8, tiny=2)}
    small_leaves = {"size_bytes": select_size(5e8, tiny=2e7), "leaves": (2, 40)}
    speedups = []
    with make_temp_directory() as directory:
        model_path = write_file(model_bytes, directory / "model.onnx")
        map_path = directory / "map.tif"
        baseline_path = directory / "baseline.tif"
        for interleave, layout in [*((name, large_leaves) for name in _FILE_AXES), ("bil", small_leaves)]:
            scan, white, dark = write_raw_cube(directory, interleave=interleave, **layout)
            options = InputOptions(white=white, dark=dark, threads=1)
            seconds, _ = measure_min_seconds(partial(map_images, scan, map_path, model_path, options, overwrite=True))
            baseline_seconds, _ = measure_min_seconds(
                partial(map_with_numpy, scan, white, dark, *linear_model, baseline_path)
            )
            leaf_count = _check_agreement(map_path, baseline_path)
            speedups.append(baseline_seconds / seconds)
            data_path = scan.with_suffix(".raw")
            label = f"{interleave}, {data_path.stat().st_size / 1e9:.1f} GB, {leaf_count:,} leaves"
            print(f"  {label:50} {baseline_seconds:7.3f} {seconds:7.3f} {speedups[-1]:6.1f}x", flush=True)
        print(f"  the floor is {measure_io_seconds([data_path], map_path):.3f} s")
    return check_speedup(min(speedups), 2)
