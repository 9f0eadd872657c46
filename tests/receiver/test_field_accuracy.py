"""The position accuracy of a field map."""

import cv2
import numpy as np
import pytest
import shapely

from edge_runtime.mapping.uncertain_regions import read_uncertain_regions
from edge_runtime.receiver.field_accuracy import pool_percentiles
from edge_runtime.receiver.flights import FlightTracker
from edge_runtime.render.drawing import UNCERTAIN_OUTLINE_COLOUR
from tests.support.corrected_maps import (
    TIED_SUMMARY_FIELDS,
    UNTIED_SUMMARY_FIELDS,
    MapSpec,
    convert_to_metres,
    read_estimates,
    write_field_map,
)


def count_outline_pixels(field_map):
    return (cv2.imread(field_map.path.with_suffix(".png")) == UNCERTAIN_OUTLINE_COLOUR).all(axis=2).sum()


def simulate_percentile(percentiles, weights):
    """Return the 90th percentile of circular normal errors that are drawn from each component by its weight."""
    rng = np.random.default_rng(0)
    distances = np.hypot(*rng.normal(size=(2, 400_000)))
    scales = rng.choice(percentiles, len(distances), p=np.divide(weights, sum(weights)))
    return np.percentile(scales * distances / np.percentile(distances, 90), 90)


@pytest.mark.parametrize(
    ("percentiles", "weights"), [([0.3], [1]), ([0.1, 5], [95, 5]), ([0.1, 5], [85, 15]), ([0, 1, 2], [1, 1, 1])]
)
def test_pooled_percentile_matches_simulation(percentiles, weights):
    assert pool_percentiles(percentiles, weights) == pytest.approx(simulate_percentile(percentiles, weights), rel=0.02)


def test_untied_ground_is_stored_and_named_until_correction_ties_it(tmp_path):
    error_fields = {"tie_error": 0.1, "cross_line_error": 0.15}
    specs = [
        MapSpec(0, 0, summary_fields=TIED_SUMMARY_FIELDS | error_fields | {"gps_residual": 0.1}),
        MapSpec(1, 20, summary_fields=TIED_SUMMARY_FIELDS | error_fields | {"gps_residual": 0.7}),
        MapSpec(2, 40, summary_fields=UNTIED_SUMMARY_FIELDS),
    ]
    tracker = FlightTracker(tmp_path)
    for spec in specs:
        tracker.add_map(spec.write_map_file(tmp_path, 40 + spec.index))
    (field_map,) = tracker.update_field_maps()
    summary = field_map.summary
    assert summary.position_error == pytest.approx(simulate_percentile([0.2, 5], [60, 20]), rel=0.02)
    expected = error_fields | {
        "shared_position_error": 1.5,
        "gps_residual": 0.5,
        "frame_count": 3,
        "tied_frame_count": 2,
    }
    assert summary.model_dump(include=set(expected)) == expected
    assert summary.placement.startswith("2 of 3 frames were tied")
    assert "within 3.2 m" in summary.placement
    assert summary.notes[-2:] == (
        "outlined ground may be 5 m off, as only untied frames show it: IMG_0002",
        "blended from 3 maps",
    )
    (region,) = read_uncertain_regions(field_map)
    assert region.kind == "untied"
    assert region.captures == ("IMG_0002",)
    assert region.error == 5
    assert count_outline_pixels(field_map) > 1000
    assert convert_to_metres(shapely.from_wkt(region.outline)).bounds == pytest.approx((40, -15, 60, 15), abs=0.2)

    correction = specs[2].build_correction(number=2, is_tied=True, position_error=0.2)
    tracker.add_map(MapSpec(3, 60).write_map_file(tmp_path, 43, [correction]))
    (field_map,) = tracker.update_field_maps()
    assert read_uncertain_regions(field_map) == ()
    assert field_map.summary.position_error == 0.2
    assert field_map.summary.tied_frame_count == 4
    assert count_outline_pixels(field_map) == 0
    assert not any("untied" in note for note in field_map.summary.notes)
    assert read_estimates(field_map, [39]) == pytest.approx([42], abs=0.01)


def test_untied_frame_inside_tied_ground_does_not_raise_position_error(tmp_path):
    specs = [MapSpec(0, 0), MapSpec(1, 10, shape=(100, 100), summary_fields=UNTIED_SUMMARY_FIELDS), MapSpec(2, 20)]
    field_map = write_field_map(tmp_path, [spec.write_map_file(tmp_path, 40) for spec in specs])
    assert field_map.summary.position_error == 0.2
    assert read_uncertain_regions(field_map) == ()


def test_flight_without_ties_has_no_region(tmp_path):
    map_files = [
        MapSpec(index, 20 * index, summary_fields=UNTIED_SUMMARY_FIELDS).write_map_file(tmp_path, 40)
        for index in range(2)
    ]
    field_map = write_field_map(tmp_path, map_files)
    assert field_map.summary.position_error == 5
    assert field_map.summary.tie_error is None
    assert "no overlap to check it" in field_map.summary.placement
    assert read_uncertain_regions(field_map) == ()


def test_map_without_stated_accuracy_clears_field_accuracy(tmp_path):
    map_files = [
        MapSpec(0, 0, summary_fields={}).write_map_file(tmp_path, 40),
        MapSpec(1, 20).write_map_file(tmp_path, 40),
    ]
    summary = write_field_map(tmp_path, map_files).summary
    assert summary.position_error is None
    assert summary.tied_frame_count is None
    assert "expect a few metres" in summary.placement
