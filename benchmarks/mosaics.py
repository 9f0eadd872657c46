"""A mosaic to its written map, with the default options, against `mosaic_baseline.py`, each on one thread."""

from functools import partial

import cv2
import numpy as np

import spadmap
from benchmarks import mosaic_baseline
from benchmarks.inference import ENSEMBLES
from benchmarks.inputs import (
    SIX_INDICES,
    check_speedup,
    load_training_rows,
    make_temp_directory,
    measure_io_seconds,
    measure_min_seconds,
    write_tiled_mosaic,
)
from benchmarks.size import select_size
from tests.support.builders import make_model_card, read_raster, write_file
from trainer.export.verification import export_model

SPEEDUP_TARGET = 20
_SUPPORT_PIXELS = 5  # the default support at the mosaic's pixel size


def _check_agreement(estimates, baseline_estimates):
    """Assert that two maps agree wherever both plant masks contain the whole support."""
    is_common = np.isfinite(estimates) & np.isfinite(baseline_estimates)
    is_interior = cv2.erode(is_common.view(np.uint8), np.ones((_SUPPORT_PIXELS, _SUPPORT_PIXELS), np.uint8)).view(bool)
    assert np.count_nonzero(is_interior) > 0.1 * np.count_nonzero(np.isfinite(estimates))
    # Rounding in the last bit of a window mean can move a pixel across a tree's threshold.
    assert np.mean(np.abs(estimates - baseline_estimates)[is_interior] < 1e-3) > 0.99


def benchmark_mosaics() -> bool:
    """Compare mapping a mosaic by tree ensembles with rasterio, NumPy and ONNX Runtime."""
    size = select_size(3072, tiny=512)
    print(f"\nA {size} x {size} mosaic to a written map and its images. Seconds: the baseline, ours, and their ratio")
    x, y = load_training_rows()
    card = make_model_card(SIX_INDICES, x)
    (half_width,) = card.interval.half_widths
    options = spadmap.InputOptions(light="panel", threads=1)
    speedups = []
    with make_temp_directory() as directory:
        mosaic = write_tiled_mosaic(directory / "mosaic.tif", size)
        baseline_path = directory / "baseline.tif"
        map_path = directory / "map.tif"
        for name, estimator in list(ENSEMBLES.items())[: select_size(3, tiny=1)]:
            model = write_file(export_model(estimator.fit(x, y), x, card), directory / "model.onnx")
            domain = card.domain.low, card.domain.high
            run_baseline = partial(mosaic_baseline.map_mosaic, mosaic, model, baseline_path, domain, half_width)
            baseline_seconds, _ = measure_min_seconds(run_baseline, 1)
            baseline_estimates = read_raster(baseline_path)[0]
            map_mosaic = partial(spadmap.map_images, mosaic, map_path, model, options, overwrite=True)
            # The baseline does not correct shade. It also gives no rank to the plants that are paler than the readings.
            estimates, _, flags, _ = map_mosaic(shade="none")[0].read()
            _check_agreement(np.where(flags == 0, estimates, np.nan), baseline_estimates)
            seconds, (map_file,) = measure_min_seconds(map_mosaic, 2)
            speedups.append(baseline_seconds / seconds)
            print(f"  {name:50} {baseline_seconds:7.3f} {seconds:7.3f} {speedups[-1]:6.1f}x", flush=True)
        baseline_count = np.count_nonzero(np.isfinite(baseline_estimates))
        print(f"  plant pixels: {baseline_count:,} in the baseline's mask, and {map_file.summary.pixels:,} in ours")
        print(f"  the floor is {measure_io_seconds([mosaic], map_path):.3f} s")
    return check_speedup(min(speedups), SPEEDUP_TARGET)
