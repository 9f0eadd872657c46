"""Inputs and timing helpers. The inputs are real where ../shared has them, and simulated otherwise."""

import os
import shutil
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import cache, wraps
from pathlib import Path

import numpy as np
import rasterio

from benchmarks.size import select_size
from edge_runtime.core.bands import Band
from edge_runtime.core.windows import make_tiles
from edge_runtime.features.spectra import Smoothing
from edge_runtime.inputs.loading import open_scenes
from edge_runtime.sensors.options import InputOptions
from tests.support.builders import UTM_PROFILE, make_feature_set, make_model_card, make_scene, read_scene
from tests.support.cameras import make_small_dji_tags
from tests.support.commands import SHARED_DATA_DIRECTORY
from trainer.domain import fit_domain
from trainer.export.verification import export_model
from trainer.learners.pls import PLSR
from trainer.samples.table import Measurements, read_sample_table
from trainer.simulation.orchard import simulate_orchard
from trainer.simulation.scans import SCAN_WAVELENGTHS, simulate_leaf_scan, simulate_raw_counts, write_envi
from trainer.simulation.spectra import compute_leaf_reflectance

HAS_REAL_DATA = SHARED_DATA_DIRECTORY.is_dir()
INPUT_DESCRIPTION = "real frames and tables" if HAS_REAL_DATA else "SIMULATED, as ../shared is absent"
BANDS = [Band(name=name) for name in ("blue", "green", "red", "rededge", "nir")]
SIX_INDICES = make_feature_set("NDVI", "NDRE", "GNDVI", "GRVI", "MCARI", "OSAVI", bands=BANDS)
FRAME_PATTERNS = {
    "orchard": "rededge3-orchard/IMG_0001_*",
    "vineyard": "rededge3-vineyard/IMG_0010_*",
    "maize": "rededge-p-maize/IMG_0010_*",
}


@cache
def load_frames() -> dict:
    """Return five-band reflectance scenes in memory, by name."""
    if not HAS_REAL_DATA:
        return {"simulated": make_scene(simulate_orchard(camera="rededge").scene.values, BANDS)}
    scenes = {
        name: open_scenes([SHARED_DATA_DIRECTORY / "drone" / pattern], InputOptions())[0]
        for name, pattern in FRAME_PATTERNS.items()
    }
    return {name: make_scene(read_scene(scene), BANDS) for name, scene in scenes.items()}


def load_training_rows() -> tuple[np.ndarray, np.ndarray]:
    """Return the six indices (row, feature) and the SPAD readings of 380 random rows."""
    rng = np.random.default_rng(0)
    if HAS_REAL_DATA:
        table = read_sample_table(SHARED_DATA_DIRECTORY / "tables/korea-wheat-uav-spad/tidy.csv")
        x = table.measurements.compute_features(SIX_INDICES)
        y = table.raw_table.parse_numbers(table.raw_table.require_column("spad"))
    else:
        orchard = simulate_orchard(camera="rededge")
        is_crown = np.isfinite(orchard.true_spad)
        x = Measurements(BANDS, orchard.scene.values[:, is_crown], {}).compute_features(SIX_INDICES)
        y = orchard.true_spad[is_crown]
    rows = rng.permutation(len(y))[:380]
    return x.T[rows].astype(float), y[rows]


def measure_min_seconds(function, repeats=3):
    """Return the shortest time in seconds of `repeats` calls of `function`, and the last call's result."""
    durations = []
    for _ in range(select_size(repeats, tiny=1)):
        started = time.perf_counter()
        result = function()
        durations.append(time.perf_counter() - started)
    return min(durations), result


def measure_io_seconds(input_paths, output_path: Path) -> float:
    """Return the seconds needed just to read `input_paths`, and to write and sync a copy of `output_path`."""

    def copy_files():
        with Path(os.devnull).open("wb") as null_file, tempfile.TemporaryFile(dir=output_path.parent) as temp_file:
            for path, target in [*((path, null_file) for path in input_paths), (output_path, temp_file)]:
                with path.open("rb") as source:
                    shutil.copyfileobj(source, target)
            os.fsync(temp_file.fileno())

    return measure_min_seconds(copy_files, 2)[0]


def get_program_path(name: str) -> Path:
    """Return the path of the program `name` in the current virtual environment."""
    return Path(sys.executable).with_name(name)


def check_speedup(ratio: float, target: float) -> bool:
    """Print and return whether the speed-up `ratio` reaches `target`."""
    print(f"  {'met' if ratio >= target else 'MISSED'}: at least {ratio:.1f}x, against a target of {target:g}x")
    return ratio >= target


def report_missing_dependency(dependency: str) -> bool:
    """Print that a comparison is skipped, and return True so that it does not count as a missed target."""
    print(f"  MISSING: {dependency}, so there is no comparison")
    return True


def require_real_data(benchmark):
    """Decorate a `benchmark` that has no simulated inputs, so that it reports their absence instead of running."""

    @wraps(benchmark)
    def run_benchmark() -> bool:
        return benchmark() if HAS_REAL_DATA else report_missing_dependency(f"the real data of {benchmark.__name__}")

    return run_benchmark


@contextmanager
def make_temp_directory():
    """Yield a temporary directory as a Path."""
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


def write_tiled_mosaic(path, size_pixels, **layout):
    """Write a square orthomosaic of random crops of the frames, so that no two tiles are equal."""
    rng = np.random.default_rng(0)
    images = [np.nan_to_num(scene.values, nan=0.3).clip(0.003) for scene in load_frames().values()]
    layout |= {"dtype": "float32", "tiled": True, "bigtiff": "yes", "num_threads": "all_cpus"}
    with rasterio.open(path, "w", "GTiff", size_pixels, size_pixels, 5, **layout, **UTM_PROFILE) as dataset:
        dataset.descriptions = [band.name for band in BANDS]
        for number, window in enumerate(make_tiles((size_pixels, size_pixels), (512, 512))):
            image = images[number % len(images)]
            top, left = (rng.integers(60, length - 570) for length in image.shape[1:])
            dataset.write(image[:, top:, left:][:, : window.shape[0], : window.shape[1]], window=window.ranges)
    os.sync()  # or the map's own write would wait behind this one
    return path


def write_raw_cube(output_directory, size_bytes, interleave, leaves=(2, 40), zoom=1):
    """Write a simulated line scan of about `size_bytes`. Return the header paths of it, its white and its dark."""
    tray = simulate_raw_counts(simulate_leaf_scan(*leaves)[0].repeat(zoom, 1).repeat(zoom, 2))
    repeat_count = int(size_bytes / tray.nbytes)
    unit_reflectance = np.ones_like(tray[:, :4], float)
    header = write_envi(output_directory / "scan.raw", tray, interleave, lines=repeat_count * tray.shape[1])
    content = np.fromfile(output_directory / "scan.raw", tray.dtype)
    with (output_directory / "scan.raw").open("wb") as file:
        for part in np.split(content, len(tray) if interleave == "bsq" else 1):
            file.writelines([part.tobytes()] * repeat_count)
    os.sync()
    return header, *(
        write_envi(output_directory / f"{level}.raw", simulate_raw_counts(level * unit_reflectance), interleave)
        for level in (1, 0)
    )


def make_linear_model(step, smoothed):
    """Return (model file, band indices, weights, offset) of a PLSR on every `step`th band of the simulated cube."""
    rng = np.random.default_rng(0)
    bands = np.arange(7, len(SCAN_WAVELENGTHS) - 3, step)
    spad = rng.uniform(15, 60, 200)
    x = (compute_leaf_reflectance(SCAN_WAVELENGTHS[bands], spad) + rng.normal(0, 0.005, (len(bands), 200))).T
    prefix = "S" if smoothed else "R"
    plsr = PLSR(3).fit(x, spad)
    inputs = make_feature_set(*(f"{prefix}{wavelength:g}" for wavelength in SCAN_WAVELENGTHS[bands]), bands=())
    inputs = inputs.model_copy(update={"smoothing": Smoothing(window=24)})  # five bands
    model_card = make_model_card(inputs, x, domain=fit_domain(inputs, x.T.astype(np.float32), np.arange(200)))
    return (
        export_model(plsr, x, model_card),
        bands,
        plsr.coef_.astype(np.float32),
        plsr.y_mean_ - plsr.centre_ @ plsr.coef_,
    )


def make_mavic_tags(band_index):
    """Return synthetic tags of a Mavic 3M band at its full size of 2592 x 1944."""
    size = {"CalibratedOpticalCenterX": 1296, "CalibratedOpticalCenterY": 972, "CalibratedFocalLength": 2170}
    lens = {"DewarpData": "2026-01-01;2170,2170,0,0,0.005,-0.05,0,0,0", "CalibratedHMatrix": "1,0,0,0,1,0,0,0,1"}
    return make_small_dji_tags(band_index) | size | lens | {"VignettingData": "0, 5e-7, 0, 0, 0, 0"}
