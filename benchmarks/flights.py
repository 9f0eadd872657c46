"""The accuracy and the cost of the flight adjustment. See docs/accuracy.md and docs/performance.md."""

import os

import cv2
import numpy as np

from benchmarks.commands import measure_process
from benchmarks.inputs import get_program_path, make_temp_directory, require_real_data
from benchmarks.size import select_size
from tests.support import flight_checks, mosaic_measures
from tests.support.commands import SHARED_DATA_DIRECTORY, run_cli, run_cli_json
from tests.support.flight_checks import HILLS, HILLY_CROP, measure_mosaic_accuracy, write_survey_directory
from trainer.simulation.dji_writer import write_dji_capture
from trainer.simulation.landscape import Landscape
from trainer.simulation.rendering import RADIAL_DISTORTION, render_capture
from trainer.simulation.survey import RTK_GPS, SINGLE_POINT_GPS, SurveyErrors, SurveyPlan, simulate_survey
from trainer.simulation.terrain import Terrain

SEED_COUNT = select_size(6, tiny=1)
TINY_SURVEY_SIZE = (2, 3)
MAX_FLIGHT_MEGABYTES = 600
# The plan's lines and captures a line, the GPS, the landscape, and the largest 90th percentile in metres.
SURVEYS = {
    "RTK, 40 captures": ((5, 8), RTK_GPS, HILLY_CROP, 0.3),
    "GPS error of 1 m, 40 captures": ((5, 8), SINGLE_POINT_GPS, HILLY_CROP, 0.8),
    "GPS error of 1 m, 96 captures": ((8, 12), SINGLE_POINT_GPS, HILLY_CROP, 0.8),
    "RTK, 3 m trees, 96 captures": ((8, 12), RTK_GPS, Landscape("orchard", HILLS), 0.3),
}


@require_real_data
def benchmark_real_flights() -> bool:
    """Check the real flights' positions against a stitch, and that an injected trend survives the adjustment."""
    print("\nThe two real flights, with no options")
    targets_met = []
    for name in select_size(("rededge-p-four-lines", "rededge3-vineyard"), tiny=("rededge-p-four-lines",)):
        flight = SHARED_DATA_DIRECTORY / "drone" / name
        with make_temp_directory() as directory:
            mosaic_path = directory / "mosaic.tif"
            run_cli("calibrate", flight, out=mosaic_path)
            summary = run_cli_json("map", mosaic_path, out=directory / "map.tif")
            print(f"  {name}: {summary['placement']}")
            print("    repeat SD {repeat_sd_uncorrected} to {repeat_sd}; cells differ by {cell_sd}".format(**summary))
            stitch_path = flight / "odm-stitch.jpg"
            if stitch_path.exists():
                errors = mosaic_measures.compare_with_stitch(mosaic_path, stitch_path).errors
                fraction = errors.compute_fraction_within(0.25)
                print(f"    {fraction:.1%} within 0.25 m of the stitch; median {errors.compute_percentile(50):.3f} m")
                targets_met += [fraction >= 0.95, summary["repeat_sd"] < summary["cell_sd"] / 5]
            else:
                rows = mosaic_measures.measure_row_straightness(mosaic_path)
                print(f"    rows are {rows.rms:.2f} m from straight, and the outer ones {rows.outer_rms:.2f} m")
            for direction in select_size(("along", "across"), tiny=("along",)):
                trend = mosaic_measures.inject_trend(flight, directory / direction, direction)
                injected_path = directory / f"{direction}.tif"
                run_cli("calibrate", directory / direction, out=injected_path)
                recovery = mosaic_measures.measure_trend_recovery(mosaic_path, injected_path, trend)
                print(f"    {recovery:.0%} of a trend {direction} the lines is recovered", flush=True)
                targets_met.append(recovery >= 0.85)
    return all(targets_met)


def benchmark_surveys() -> bool:
    """Check the true and stated position errors of SURVEYS, and that readings are joined to their trees."""
    print(f"\nSimulated hills with slopes of 15 %, take-off 20 m above or below, {SEED_COUNT} seeds each")
    targets_met = []
    for label, (size, gps, landscape, max_error) in select_size(SURVEYS.items(), tiny=list(SURVEYS.items())[:1]):
        checks = []
        for seed in range(SEED_COUNT):
            plan = SurveyPlan(*select_size(size, tiny=TINY_SURVEY_SIZE), take_off_elevation=20 * (-1) ** seed)
            with make_temp_directory() as directory:
                card_directory = write_survey_directory(directory, plan, SurveyErrors(gps), landscape, seed)
                checks.append(measure_mosaic_accuracy(card_directory, landscape))
        true_errors = np.array([check.true_error for check in checks])
        ratios = np.array([check.stated_ratio for check in checks])
        area_errors = np.array([abs(check.errors.compute_area_ratio() - 1) for check in checks])
        print(f"  {label}: {np.sort(true_errors).round(2)} m; stated over true {np.sort(ratios).round(1)}")
        print(f"    area off by up to {area_errors.max():.1%}", flush=True)
        targets_met += [true_errors.max() < max_error, 0.5 < ratios.min() <= ratios.max() < 2]
        targets_met.append(gps != RTK_GPS or area_errors.max() < 0.01)
    orchard = Landscape("orchard", Terrain(east_slope=0.15))
    gps_models = [("RTK", RTK_GPS), ("GPS error of 1 m", SINGLE_POINT_GPS)]
    plan = SurveyPlan(*select_size((6, 10), tiny=(3, 4)), take_off_elevation=-20)
    for label, gps in select_size(gps_models, tiny=gps_models[:1]):
        survey = simulate_survey(orchard, plan, SurveyErrors(gps))
        with make_temp_directory() as directory:
            correct_fraction, incorrect_fraction = flight_checks.measure_tree_joins(survey, directory)
        print(
            f"  {label}: {correct_fraction:.1%} of {len(survey.get_trees())} readings join their tree, "
            f"and {incorrect_fraction:.1%} another"
        )
        targets_met.append(correct_fraction >= 0.98)
    return all(targets_met)


def benchmark_large_surveys() -> bool:
    """Check that the time of `map` per capture stays level from 150 to 1,500 captures."""
    print("\n`map` of simulated surveys of 320 x 240 captures")
    seconds_per_capture = []
    for size in select_size(((10, 15), (20, 25), (30, 50)), tiny=(TINY_SURVEY_SIZE,)):
        plan = SurveyPlan(*size, follows_terrain=True, frame_shape=(240, 320))
        with make_temp_directory() as directory:
            card_directory = write_survey_directory(directory, plan, SurveyErrors(SINGLE_POINT_GPS))
            seconds, megabytes = measure_process(
                [get_program_path("spadmap"), "-q", "map", card_directory, "--out", directory / "map.tif"]
            )
        seconds_per_capture.append(seconds / np.prod(size))
        print(f"  {np.prod(size):5} captures: {seconds:.0f} s, {megabytes:.0f} MB", flush=True)
    return seconds_per_capture[-1] < 1.25 * seconds_per_capture[0]


def write_enlarged_survey(output_directory, size, zoom):
    """Write a simulated survey of `size` (lines, captures a line). A `zoom` of 4 gives a Mavic 3M's frame size.

    Frames are rendered small and enlarged, which is much faster, and then given texture at the scale of pixels.
    Each band has its own offset, which varies by 0.7 pixels from capture to capture.
    """
    plan = SurveyPlan(*size, height=40, frame_shape=(486, 648))
    survey = simulate_survey(Landscape("crop", Terrain(hill_slope=0.05)), plan)
    shape = tuple(zoom * length for length in plan.frame_shape)
    rng = np.random.default_rng(0)
    texture = 1 + 0.5 * cv2.GaussianBlur(rng.standard_normal(shape, np.float32), (0, 0), 1.2)
    band_offsets = rng.normal(0, 3, (4, 2))
    for index, capture in enumerate(survey.captures):
        frame_texture = np.roll(texture, rng.integers(shape), (0, 1))
        planes = []
        for plane, offset in zip(render_capture(survey, index), band_offsets, strict=True):
            enlarged = cv2.resize(plane, shape[::-1], interpolation=cv2.INTER_CUBIC) * frame_texture
            shift = np.column_stack([np.eye(2), offset + rng.normal(0, 0.5, 2)])
            planes.append(cv2.warpAffine(enlarged, shift, shape[::-1], borderMode=cv2.BORDER_REFLECT))
        write_dji_capture(output_directory, np.array(planes), capture.tags, zoom * plan.focal_length, RADIAL_DISTORTION)


def benchmark_full_size_flight() -> bool:
    """Time `map` on a flight of simulated Mavic 3M captures at their full size, and check its peak memory."""
    size = select_size((6, 8), tiny=TINY_SURVEY_SIZE)
    print(f"\n`map` of {np.prod(size)} simulated full-size Mavic 3M captures")
    with make_temp_directory() as card_directory, make_temp_directory() as directory:
        write_enlarged_survey(card_directory, size, zoom=select_size(4, tiny=1))
        argv = [get_program_path("spadmap"), "-q", "map", card_directory, "--out", directory / "map.tif"]
        times_before = os.times()
        seconds, megabytes = measure_process(argv)
        times = os.times()
    cpu_seconds = times.children_user + times.children_system
    cpu_seconds -= times_before.children_user + times_before.children_system
    print(f"  {seconds:.1f} s, {cpu_seconds / np.prod(size):.2f} CPU s a capture, {megabytes:.0f} MB")
    return megabytes < MAX_FLIGHT_MEGABYTES
