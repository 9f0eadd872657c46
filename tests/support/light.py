"""Measurements of the effect of illumination on a map, on real and simulated flights, for tests and benchmarks."""

from dataclasses import replace
from datetime import timedelta

import numpy as np
from rasterio.warp import transform
from scipy import ndimage

import spadmap as api
from edge_runtime.inputs.loading import open_scenes
from edge_runtime.model.model import Model
from edge_runtime.sensors.options import InputOptions
from edge_runtime.sensors.radiometry.sun import compute_sun_direction
from tests.support.builders import get_float_column, read_rows, read_scene, write_rows
from tests.support.cameras import (
    FLIGHT_START_TIME,
    ORIGIN_LATITUDE,
    ORIGIN_LONGITUDE,
    CaptureSpec,
    make_panel_capture_spec,
    write_micasense_capture,
)
from tests.support.commands import SHARED_DATA_DIRECTORY, run_cli, run_cli_json
from trainer.adaptation.conversion import to_spad

DRONE_DATA_DIRECTORY = SHARED_DATA_DIRECTORY / "drone"
ORCHARD_PANEL_REFLECTANCE = "blue=0.67,green=0.69,red=0.68,nir=0.61,rededge=0.67"
VINEYARD_DIRECTORY = DRONE_DATA_DIRECTORY / "rededge3-vineyard"
# Each frame's files, and its panel's reflectance.
REAL_FRAMES = {
    **{
        f"vineyard {n}": ([VINEYARD_DIRECTORY / f"IMG_{n:04}_*", VINEYARD_DIRECTORY / "IMG_0000_*"], "0.5")
        for n in range(8, 12)
    },
    "orchard": ([DRONE_DATA_DIRECTORY / "rededge3-orchard"], ORCHARD_PANEL_REFLECTANCE),
    "maize": ([DRONE_DATA_DIRECTORY / "rededge-p-maize"], None),
}
RANKING_SCALE = Model.load("rededge").typical_value  # converts a ranking to the starter's scale
PALE_BAND_GAINS = np.array([1.06, 1.39, 1.13, 1.26, 1])  # about 12 µg/cm² less chlorophyll, from blue to NIR
YELLOW_BAND_GAINS = np.array([1.46, 2.02, 1.95, 1.62, 1])  # from 40 to 15 µg/cm², by PROSAIL


def open_real_frame(name, **options):
    """Return the scene of `REAL_FRAMES[name]`. `options` are InputOptions fields."""
    patterns, panel_reflectance = REAL_FRAMES[name]
    return open_scenes(patterns, InputOptions(panel_reflectance=panel_reflectance, **options))[0]


def compute_estimates(scene, values=None, **options):
    """Return the starter's estimate for each pixel of `scene`, or of `values` in place of the scene's own."""
    values = read_scene(scene) if values is None else values
    bands = [band.wavelength for band in scene.bands]
    return RANKING_SCALE * api.map_array(values, bands, pixel_size=scene.grid.pixel_size, **options)[0][0]


def compute_local_mean(plane, is_plant, window_metres, scene):
    """Return, for each plant pixel, the mean of `plane` over the plant pixels in a window around it."""
    window_size = 2 * int(window_metres / scene.grid.pixel_size // 2) + 1
    sums, counts = (ndimage.uniform_filter(np.where(is_plant, values, 0.0), window_size) for values in (plane, 1))
    return sums[is_plant] / counts[is_plant]


def measure_shade_bias(scene, **options):
    """Return the mean estimate of the locally darkest fifth minus that of the brightest, by NIR and by green."""
    values = read_scene(scene)
    estimates = compute_estimates(scene, **options)
    is_plant = np.isfinite(estimates)
    biases = []
    for band in values[[4, 1]]:
        ratio = compute_local_mean(band, is_plant, 0.25, scene) / compute_local_mean(band, is_plant, 2.5, scene)
        dark_limit, bright_limit = np.percentile(ratio, [20, 80])
        biases.append(estimates[is_plant][ratio < dark_limit].mean() - estimates[is_plant][ratio > bright_limit].mean())
    return np.array(biases)


def make_patch_mask(scene):
    """Return a mask of 1 m squares, 6 m apart."""
    patch_size = round(1 / scene.grid.pixel_size)
    return (np.indices(scene.grid.shape) % (6 * patch_size) < patch_size).all(axis=0)


def make_isolated_crown_mask(scene):
    """Return a mask of every third isolated crown."""
    crowns, _ = ndimage.label(ndimage.binary_closing(np.isfinite(compute_estimates(scene)), iterations=2))
    areas = np.bincount(crowns.ravel()) * scene.grid.pixel_size**2
    return ndimage.binary_dilation(np.isin(crowns, np.flatnonzero((areas > 1.5) & (areas < 6))[::3]), iterations=4)


def measure_patch_response(scene, patch_mask, gains=PALE_BAND_GAINS, **options):
    """Return how much `gains` lower the estimate inside `patch_mask`, relative to the plants outside it."""
    values = read_scene(scene)
    paler_values = np.where(patch_mask, values * gains[:, None, None], values)
    change = compute_estimates(scene, paler_values, **options) - compute_estimates(scene, values, **options)
    is_interior = ndimage.binary_erosion(patch_mask, np.ones((3, 3)), iterations=round(0.15 / scene.grid.pixel_size))
    return np.nanmean(change[~ndimage.binary_dilation(patch_mask, iterations=8)]) - np.nanmean(change[is_interior])


def compute_cell_means(estimate_plane, scene_grid):
    """Return the means of 3.3 m cells, or NaN where no more than a fifth of a cell is plant."""
    cell_size = round(3.3 / scene_grid.pixel_size)
    rows, columns = (length // cell_size for length in estimate_plane.shape)
    blocks = estimate_plane[: rows * cell_size, : columns * cell_size].reshape(rows, cell_size, columns, cell_size)
    counts = np.isfinite(blocks).sum(axis=(1, 3))
    return np.where(counts > cell_size**2 / 5, np.nansum(blocks, axis=(1, 3)) / np.maximum(counts, 1), np.nan)


def measure_eastward_trend(map_file):
    """Return the change in the estimate per 50 m eastward, fitted within each row of cells."""
    cells = np.ma.masked_invalid(compute_cell_means(RANKING_SCALE * map_file.read()[0], map_file.grid))
    east = np.ma.array(3.3 * np.indices(cells.shape)[1], mask=cells.mask)
    x, y = (values - values.mean(axis=1, keepdims=True) for values in (east, cells))
    return 50 * (x * y).sum() / (x * x).sum()


def write_vineyard_map(output_path, *, corrected=True):
    """Map the real vineyard, with or without the view angle and shade corrections, and return the map."""
    options = InputOptions(panel_reflectance="0.5", view_angle="auto" if corrected else "none")
    return api.map_images(VINEYARD_DIRECTORY, output_path, options=options, shade="auto" if corrected else "none")[0]


def measure_phase_trend(name, **options):
    """Return the slope of a frame's estimates per radian of phase angle: overall, and within each crop."""
    scene = open_real_frame(name, **options)
    capture = scene.frames[0].source.capture
    pose = capture.pose
    grid = scene.grid
    cells = compute_cell_means(compute_estimates(scene), scene.grid)
    (x,), (y,) = transform("EPSG:4326", grid.crs, [pose.longitude], [pose.latitude])
    rows, columns = (np.array(np.nonzero(np.isfinite(cells))) + 0.5) * round(3.3 / grid.pixel_size)
    east, north = grid.transform @ (columns, rows)
    height = grid.pixel_size * capture.reference.lens.fx
    view_directions = np.array([y - north, x - east, np.full(len(east), -height)])
    phase = np.arccos(
        compute_sun_direction(capture.time, pose.latitude, pose.longitude)
        @ view_directions
        / np.linalg.norm(view_directions, axis=0)
    )
    is_among_trees = (name == "orchard") & (columns < 0.58 * grid.shape[1] + 0.36 * (rows - 0.9 * grid.shape[0]))
    designs = np.c_[phase, np.ones(len(phase))], np.c_[phase, is_among_trees, ~is_among_trees]
    return np.array([np.linalg.lstsq(design, cells[np.isfinite(cells)])[0][0] for design in designs])


def write_simulated_flight(
    output_directory, hours, diffuse, lines=(-9, 9), norths=(-15, -5, 5, 15), write_capture=write_micasense_capture
):
    """Write a flight over the simulated row crop, and return the sun's elevation in degrees.

    `hours` is the time after FLIGHT_START_TIME, which is about noon, and `diffuse` is the diffuse fraction of the
    light. `lines` and `norths` are the captures' metres east and north.
    """
    from trainer.simulation.row_crop import RowCrop

    north, east, down = compute_sun_direction(
        FLIGHT_START_TIME + timedelta(hours=hours), ORIGIN_LATITUDE, ORIGIN_LONGITUDE
    )
    crop = RowCrop(np.array([east, north, -down]), diffuse)
    seconds = 3600 * hours
    write_capture(output_directory, replace(make_panel_capture_spec(code="RP02-1234567-SC"), seconds=seconds - 60))
    waypoints = [(x, y) for line, x in enumerate(lines) for y in norths[:: (-1) ** line]]
    for number, (x, y) in enumerate(waypoints, 1):

        def compute_reflectance(wavelength, east, north, camera=(x, y, 40)):
            return crop.compute_reflectance(wavelength, east, north, np.array(camera))

        write_capture(
            output_directory, CaptureSpec(number, x, y, seconds=seconds + 2 * number, surface=compute_reflectance)
        )
    return np.degrees(np.arcsin(-down))


def measure_plot_rmse(flight_directory, output_directory, starter, *, corrected=True):
    """Return the RMSE in SPAD of the means of 3 m circular plots, and the map's summary.

    The means are calibrated by a linear fit to exact readings of 15 other plots. `adapt` is not used, because it would
    itself compensate for some of the illumination's effect.
    """
    from trainer.simulation.row_crop import compute_true_chlorophyll

    rng = np.random.default_rng(0)
    east, north = (axis.ravel() for axis in np.meshgrid(np.arange(-21.0, 22, 3), np.arange(-21.0, 22, 3)))
    ring = np.exp(2j * np.pi * np.arange(8) / 8)[:, None]
    truth = to_spad(compute_true_chlorophyll(east + ring.real, north + ring.imag).mean(axis=0))
    rows = [
        (index, *CaptureSpec(east=x, north=y).position) for index, (x, y) in enumerate(zip(east, north, strict=True))
    ]
    sampled_indices = rng.permutation(len(rows))[:15]
    output_directory.mkdir()
    plots = write_rows(output_directory / "plots.csv", ["id", "latitude", "longitude"], rows)
    write_rows(
        output_directory / "readings.csv",
        ["id", "latitude", "longitude", "spad"],
        [(*rows[index], truth[index]) for index in sampled_indices],
    )
    options = {"panel_reflectance": 0.5, "height": 40} | ({} if corrected else {"view_angle": "none", "shade": "none"})
    summary = run_cli_json("map", flight_directory, model=starter, out=output_directory / "map.tif", **options)
    run_cli("zones", output_directory / "map.tif", plots=plots, radius=1.5, out=output_directory / "zones.csv")
    means = get_float_column(read_rows(output_directory / "zones.csv"), "mean")
    training_indices = sampled_indices[np.isfinite(means[sampled_indices])]
    coefficients = np.polyfit(means[training_indices], truth[training_indices], 1)
    errors = np.delete(np.polyval(coefficients, means) - truth, sampled_indices)
    return float(np.sqrt(np.nanmean(errors**2))), summary
