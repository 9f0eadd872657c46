"""Tests of the flight adjustment on simulated surveys, whose true geometry is known."""

import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
import shapely

from edge_runtime.inputs.loading import open_scenes
from edge_runtime.sensors.options import InputOptions
from tests.support import flight_checks
from tests.support.builders import read_scene
from tests.support.commands import run_cli, run_cli_json
from tests.support.flight_checks import (
    HILLS,
    HILLY_CROP,
    measure_mosaic_accuracy,
    measure_tree_joins,
    write_survey_directory,
)
from tests.support.surveys import SEQUOIA_FIELD_OF_VIEW, write_sequoia_survey
from trainer.simulation.landscape import Landscape, Strip, convert_to_degrees
from trainer.simulation.rendering import write_survey
from trainer.simulation.survey import SINGLE_POINT_GPS, GpsModel, SurveyErrors, SurveyPlan, simulate_survey
from trainer.simulation.terrain import Terrain

pytestmark = pytest.mark.slow

SMALL_PLAN = SurveyPlan(3, 5)


@pytest.mark.parametrize(("take_off_elevation", "follows_terrain"), [(-20, False), (20, True)])
def test_rtk_survey_of_hills_has_accurate_positions_and_area(tmp_path, take_off_elevation, follows_terrain):
    plan = SurveyPlan(4, 6, take_off_elevation=take_off_elevation, follows_terrain=follows_terrain)
    result = measure_mosaic_accuracy(write_survey_directory(tmp_path, plan, seed=1))
    assert result.true_error < 0.3
    assert result.errors.compute_area_ratio() == pytest.approx(1, abs=0.01)
    # The stated error does not fall much under one pixel, which is 0.09 m here.
    assert result.true_error / 2 < result.accuracy.error < max(2 * result.true_error, 0.12)
    assert result.accuracy.cross_line_error < 0.1
    assert not result.cautions


@pytest.mark.parametrize("take_off_elevation", [-20, 20])
def test_survey_of_hills_averages_the_gps_error(tmp_path, take_off_elevation):
    plan = SurveyPlan(6, 12, take_off_elevation=take_off_elevation, frame_shape=(240, 320))
    result = measure_mosaic_accuracy(
        write_survey_directory(tmp_path, plan, SurveyErrors(SINGLE_POINT_GPS), seed=take_off_elevation % 3)
    )
    assert result.true_error < 0.8
    assert 0.5 < result.stated_ratio < 2
    assert result.accuracy.gps_residual == pytest.approx(np.sqrt(2), rel=0.25)


def test_gps_bias_is_stated_as_shared_error(tmp_path):
    gps = GpsModel(0.2, 0.3, bias=(1.5, -1.0, 2.0), rtk_flag=16, stated_sd=(1.4, 2.0))
    result = measure_mosaic_accuracy(write_survey_directory(tmp_path, SurveyPlan(4, 6), SurveyErrors(gps)))
    assert result.accuracy.error < result.true_error < result.accuracy.shared_error


@pytest.mark.parametrize("amplitude_pixels", [1, 3])
def test_stated_error_tracks_image_distortion(tmp_path, amplitude_pixels):
    card_directory = write_survey_directory(tmp_path, SurveyPlan(4, 6))
    for number in range(1, 25):
        flight_checks.distort_capture(card_directory, number, amplitude_pixels)
    result = measure_mosaic_accuracy(card_directory)
    assert result.true_error > 0.25 * amplitude_pixels
    assert 0.5 < result.stated_ratio < 2


def test_wrong_lens_calibration_does_not_bend_the_block(tmp_path):
    card_directory = write_survey_directory(tmp_path, SurveyPlan(4, 6))
    for number in range(1, 25):
        flight_checks.add_radial_distortion(card_directory, number, 4)
    assert measure_mosaic_accuracy(card_directory).true_error < 0.15


def test_frames_that_contradict_their_gps_do_not_move_the_others(tmp_path):
    card_directory = write_survey_directory(tmp_path, SurveyPlan(4, 6))
    flight_checks.copy_capture_pixels(card_directory, 3, 9)
    flight_checks.copy_capture_pixels(card_directory, 20, 15)
    assert measure_mosaic_accuracy(card_directory).true_error < 0.15


@pytest.mark.parametrize(
    "errors", [SurveyErrors(attitude_bias=(180, 50, 0)), SurveyErrors(attitude_bias=(70, 0, 0), attitude_sd=10)]
)
def test_bad_attitude_tags_lose_no_capture(tmp_path, errors):
    result = measure_mosaic_accuracy(write_survey_directory(tmp_path, SurveyPlan(3, 5, attitude_jitter=6), errors))
    assert result.accuracy.tied_frame_count == 15
    assert result.true_error < 0.3


def test_frames_with_arbitrary_relative_heading_are_matched(tmp_path):
    first, second = (simulate_survey(HILLY_CROP, SurveyPlan(2, 3, heading=heading)) for heading in (0, 63))
    flight_checks.write_surveys_in_sequence([first, second], tmp_path / "card")
    result = measure_mosaic_accuracy(tmp_path / "card")
    assert result.accuracy.tied_frame_count == 12
    assert not result.accuracy.regions


def test_banked_frames_are_tied_and_add_no_oblique_ground(tmp_path):
    survey = simulate_survey(HILLY_CROP, SMALL_PLAN)
    captures = list(survey.captures)
    for index, roll in {4: 25, 5: -25, 9: 20, 10: -20}.items():
        attitude = captures[index].attitude._replace(roll=roll)
        captures[index] = replace(
            captures[index], attitude=attitude, tags=captures[index].tags._replace(attitude=attitude)
        )
    write_survey(replace(survey, captures=tuple(captures)), tmp_path / "card")
    result = measure_mosaic_accuracy(tmp_path / "card")
    assert result.accuracy.tied_frame_count == 15
    assert result.true_error < 0.5


def test_false_pairs_in_a_faint_orchard_do_not_untie_the_flight(tmp_path):
    orchard = Landscape("orchard")
    card_directory = write_survey_directory(tmp_path, SMALL_PLAN, landscape=orchard)
    for number in range(1, 16):
        flight_checks.edit_capture(
            card_directory, number, lambda counts, _: cv2.medianBlur(cv2.medianBlur(counts, 5), 5)
        )
    result = measure_mosaic_accuracy(card_directory, orchard)
    assert result.accuracy.tied_frame_count >= 13
    assert result.errors.compute_percentile(50) < 0.3


def test_unused_saturated_frame_gets_no_caution(tmp_path):
    card_directory = write_survey_directory(tmp_path, SMALL_PLAN)
    flight_checks.edit_capture(card_directory, 8, lambda counts, _: np.full_like(counts, 65535))
    assert "saturated" not in measure_mosaic_accuracy(card_directory).cautions


@pytest.mark.parametrize("band", ["G", "NIR"])
def test_blank_band_file_drops_only_its_capture(tmp_path, band):
    card_directory = write_survey_directory(tmp_path, SurveyPlan(2, 3))
    flight_checks.edit_capture(card_directory, 4, lambda counts, suffix: counts * (suffix != band))
    result = measure_mosaic_accuracy(card_directory)
    assert result.accuracy.frame_count == 5
    assert "left out SIMULATED_0004" in result.cautions


def test_fixes_that_are_worse_than_tagged_get_a_caution(tmp_path):
    gps = GpsModel(0.6, 0.6, stated_sd=(0.02, 0.03))
    card_directory = write_survey_directory(tmp_path, SMALL_PLAN, SurveyErrors(gps))
    assert "check the RTK link" in measure_mosaic_accuracy(card_directory).cautions


def test_sequoia_survey_is_georeferenced(tmp_path):
    gps = GpsModel(0.2, 0.3, rtk_flag=None)
    survey = simulate_survey(HILLY_CROP, SurveyPlan(3, 4, field_of_view=SEQUOIA_FIELD_OF_VIEW), SurveyErrors(gps))
    write_sequoia_survey(survey, tmp_path / "card")
    result = measure_mosaic_accuracy(tmp_path / "card")
    assert result.accuracy.tied_frame_count == 12
    assert result.true_error < 1.5  # twelve fixes of unstated accuracy leave the block free to tilt
    assert 0.5 < result.stated_ratio < 2


def test_crowns_are_projected_at_their_height(tmp_path):
    orchard = Landscape("orchard", HILLS)
    result = measure_mosaic_accuracy(
        write_survey_directory(tmp_path, SurveyPlan(4, 7, take_off_elevation=-20), landscape=orchard), orchard
    )
    is_stereo = (np.abs(result.errors.positions) < 22).all(axis=1)  # the rim is seen by one frame only
    assert result.errors.select_patches(is_stereo).compute_percentile(90) < 0.3
    assert 0.5 < result.stated_ratio < 2
    assert not result.accuracy.regions


def test_exact_readings_join_their_trees_on_a_slope(tmp_path):
    orchard = Landscape("orchard", Terrain(east_slope=0.15))
    correct_fraction, incorrect_fraction = measure_tree_joins(
        simulate_survey(orchard, SurveyPlan(4, 7, take_off_elevation=-20)), tmp_path
    )
    assert correct_fraction >= 0.98
    assert incorrect_fraction == 0


def test_untied_frame_is_named_and_outlined(tmp_path):
    survey = simulate_survey(HILLY_CROP, SurveyPlan(3, 5, isolated_count=1))
    card_directory = write_survey_directory(tmp_path, survey.plan)
    summary = run_cli_json("map", card_directory, out=tmp_path / "map.tif")
    (feature,) = json.loads((tmp_path / "map.uncertain.geojson").read_text())["features"]
    outline = shapely.geometry.shape(feature["geometry"])
    assert outline.contains(shapely.Point(np.ravel(convert_to_degrees(*survey.captures[-1].position[:2, None]))))
    assert not outline.contains(shapely.Point(np.ravel(convert_to_degrees(np.zeros(1), np.zeros(1)))))
    assert summary["verdict"] == "caution"
    assert any(note.startswith("SIMULATED_0016: not tied") for note in summary["notes"])
    assert summary["main_block_position_error"] < 0.3 < feature["properties"]["position_error"]


def test_blocks_on_either_side_of_a_river_are_separate(tmp_path):
    landscape = Landscape("crop", HILLS, strips=(Strip("water", east=(-22, 22)),))
    result = measure_mosaic_accuracy(write_survey_directory(tmp_path, SurveyPlan(9, 4), landscape=landscape), landscape)
    assert "separate block" in [region.kind for region in result.accuracy.regions]
    assert "not tied to the main block" in result.cautions
    assert result.errors.select_patches(np.abs(result.errors.positions[:, 0]) > 26).compute_percentile(90) < 0.3


@pytest.mark.parametrize(
    ("cover", "plan"),
    [("water", SurveyPlan(2, 4)), ("featureless", SurveyPlan(2, 4)), ("crop", SurveyPlan(2, 2, -0.2, -0.2))],
    ids=["water", "blank soil", "no overlap"],
)
def test_flight_without_ties_gets_caution(tmp_path, cover, plan):
    card_directory = write_survey_directory(tmp_path, plan, SurveyErrors(SINGLE_POINT_GPS), Landscape(cover))
    summary = run_cli_json("map", card_directory, out=tmp_path / "map.tif")
    assert summary["tied_frame_count"] == 0
    assert summary["position_error"] > 2
    assert summary["verdict"] != "ok"
    assert any("only the tags position it" in note for note in summary["notes"])


def test_textured_bare_soil_is_tied_and_has_no_plants(tmp_path):
    summary = run_cli_json(
        "map", write_survey_directory(tmp_path, SMALL_PLAN, landscape=Landscape("soil")), out=tmp_path / "map.tif"
    )
    assert summary["tied_frame_count"] == 15
    assert summary["verdict"] == "empty"


def test_hover_takes_its_scale_from_the_tags(tmp_path):
    plan = SurveyPlan(1, 1, hover_count=7)
    result = measure_mosaic_accuracy(
        write_survey_directory(tmp_path, plan, SurveyErrors(SINGLE_POINT_GPS), Landscape()), Landscape()
    )
    assert result.accuracy.tied_frame_count == 8
    assert result.errors.compute_area_ratio() == pytest.approx(1, abs=0.1)
    assert result.true_error < result.accuracy.error


def test_hover_without_a_height_is_not_georeferenced(tmp_path):
    plan = SurveyPlan(1, 1, hover_count=3, field_of_view=SEQUOIA_FIELD_OF_VIEW)
    write_sequoia_survey(simulate_survey(Landscape(), plan, SurveyErrors(SINGLE_POINT_GPS)), tmp_path)
    scenes = open_scenes([tmp_path], InputOptions())
    assert [scene.grid.crs for scene in scenes] == [None] * 4
    assert "not georeferenced" in str(scenes[0].metadata.cautions[-1])


@pytest.mark.parametrize("turns_on_return", [True, False])
def test_flat_field_and_light_errors_are_removed(tmp_path, turns_on_return):
    plan = SurveyPlan(3, 5, turns_on_return=turns_on_return)
    clean_card_directory = write_survey_directory(tmp_path / "clean", plan)
    card_directory = write_survey_directory(
        tmp_path / "uneven", plan, SurveyErrors(flat_field=0.18, light_sd=0.05, band_light_sd=0.01)
    )

    def compute_log_ratios(directory, view_angle):
        values = read_scene(open_scenes([directory], InputOptions(view_angle=view_angle))[0])[2:, :600, :600]
        means = values.reshape(2, 12, 50, 12, 50).mean(axis=(2, 4))
        return np.log(means[0] / means[1])

    expected = compute_log_ratios(clean_card_directory, "none")
    before, after = (
        np.nanstd(compute_log_ratios(card_directory, view_angle) - expected) for view_angle in ("none", "auto")
    )
    assert before > 0.04
    assert after < before / 4


def test_calibrated_file_preserves_quality_metrics(tmp_path):
    card_directory = write_survey_directory(tmp_path, SMALL_PLAN, SurveyErrors(flat_field=0.1))
    run_cli("calibrate", card_directory, out=tmp_path / "reflectance.tif")
    expected = run_cli_json("map", card_directory, out=tmp_path / "direct.tif")
    actual = run_cli_json("map", tmp_path / "reflectance.tif", out=tmp_path / "stored.tif")
    assert actual["placement"] == expected["placement"]
    for key in ("position_error", "cross_line_error", "gps_residual", "repeat_sd", "cell_sd"):
        assert expected[key]
        assert actual[key] == pytest.approx(expected[key], rel=0.01)
