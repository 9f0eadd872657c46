"""The warp between a corrected map's pixels and the ground."""

import json

import numpy as np
import pytest
import shapely

from edge_runtime.mapping.corrections import NODES_PER_AXIS
from edge_runtime.mqtt.zones import PlotOutline
from edge_runtime.receiver.flights import FlightTracker
from edge_runtime.receiver.frame_warp import FrameWarp
from edge_runtime.receiver.frames import OUTLINES_ADAPTER, get_outlines_path
from tests.support.builders import read_rows
from tests.support.corrected_maps import (
    ORIGIN,
    TIED_SUMMARY_FIELDS,
    MapSpec,
    compute_pixel_positions,
    convert_to_degrees,
    convert_to_metres,
    make_shifts,
    write_field_map,
)

MOVES = [(0, 0, 0, 1), (3, -2, 180, 0.3), (-5, 4, 77, 1.2), (1, 1, -130, 3)]


def build_warp(spec):
    return FrameWarp.from_correction(spec.grid.transform, spec.shape[::-1], spec.build_correction())


def compute_footprint(spec):
    pixels = shapely.get_coordinates(shapely.box(0, 0, *spec.shape[::-1]).segmentize(1))
    positions = spec.compute_positions(*pixels.T)
    return shapely.Polygon(np.column_stack([positions.real, positions.imag]))


def compute_waves(positions):
    return 40 + 10 * np.sin(positions.real / 2) + 10 * np.sin(positions.imag / 2)


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("amplitude", [0, 3])
def test_forward_and_inverse_mapping_match_reference(move, amplitude):
    spec = MapSpec(0, 10j, move=move, shifts=make_shifts(amplitude * move[3]) if amplitude else None)
    pixels = np.random.default_rng(0).uniform(0, spec.shape[::-1], (5000, 2))
    expected = ORIGIN + spec.compute_positions(*pixels.T)
    expected_points = np.column_stack([expected.real, expected.imag])
    np.testing.assert_allclose(build_warp(spec).project_points(pixels), expected_points, rtol=0, atol=1e-6)
    np.testing.assert_allclose(build_warp(spec).unproject_points(expected_points), pixels, rtol=0, atol=0.01)


def test_folding_shifts_give_valid_outline_and_no_false_solution():
    shifts = np.random.default_rng(0).uniform(-8, 8, (NODES_PER_AXIS, NODES_PER_AXIS, 2)) @ [1, 1j]
    warp = build_warp(MapSpec(0, 0, shifts=shifts))
    positions = warp.project_points(np.random.default_rng(1).uniform(-50, 250, (5000, 2)))
    pixels = warp.unproject_points(positions)
    is_solved = np.isfinite(pixels[:, 0])
    assert is_solved.mean() > 0.9
    np.testing.assert_allclose(warp.project_points(pixels[is_solved]), positions[is_solved], rtol=0, atol=1e-3)
    assert warp.project_polygon(shapely.box(0, 0, 200, 150)).is_valid


@pytest.mark.slow
@pytest.mark.parametrize("move", MOVES)
def test_field_map_matches_ground_and_footprints_after_shifts(tmp_path, move):
    scale = move[3]
    specs = [MapSpec(index, 12 * scale * index, move=move, shifts=make_shifts(3 * scale, index)) for index in range(3)]
    field_map = write_field_map(tmp_path, [spec.write_map_file(tmp_path, compute_waves) for spec in specs])
    estimates = field_map.read()[0]
    positions = compute_pixel_positions(field_map)
    footprint = shapely.union_all([compute_footprint(spec) for spec in specs])
    margin = 0.25 * max(scale, 1)
    is_inside = shapely.contains_xy(footprint.buffer(-2 * margin), positions.real, positions.imag)
    is_outside = ~shapely.contains_xy(footprint.buffer(margin), positions.real, positions.imag)
    # The waves' slope reaches 7 per metre, so this allows a position error of about 5 cm.
    assert np.abs(estimates - compute_waves(positions))[is_inside].max() < 0.35
    assert np.isnan(estimates[is_outside]).all()


@pytest.mark.slow
def test_later_correction_and_restart_give_same_field_map(tmp_path):
    specs = [MapSpec(index, 40 * index, shifts=make_shifts(2, index)) for index in range(6)]
    tracker = FlightTracker(tmp_path / "live")
    for spec in specs:
        corrections = [specs[spec.index - 1].build_correction()] if spec.index else []
        tracker.add_map(spec.write_map_file(tmp_path / "live", compute_waves, corrections))
        written_maps = tracker.update_field_maps()
    (actual,) = written_maps
    planes = actual.read()
    for marker in tmp_path.glob("live/mosaics/.frames/*.written"):
        marker.unlink()
    actual.path.unlink()
    (expected,) = FlightTracker(tmp_path / "live").update_field_maps()
    np.testing.assert_array_equal(planes, expected.read())
    assert actual.summary == expected.summary


def test_plot_observations_follow_shifts(tmp_path):
    specs = [MapSpec(index, 4 * index, move=(1, 2, 90 * index, 1), shifts=make_shifts(3, index)) for index in range(3)]
    plot = PlotOutline(id="A", wkt=convert_to_degrees(shapely.box(5, 5, 8, 7)).wkt, role="plot")
    for spec in specs:
        path = get_outlines_path(tmp_path, f"map-{spec.index}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(OUTLINES_ADAPTER.dump_json([plot]))
    map_files = [
        spec.write_map_file(tmp_path, lambda positions, bias=spec.index: 3 * positions.real + 5 * positions.imag + bias)
        for spec in specs
    ]
    (row,) = read_rows(write_field_map(tmp_path, map_files).path.with_suffix(".zones.csv"))
    assert row["looks"] == "3"
    assert float(row["looks_sd"]) == pytest.approx(1, abs=0.15)
    assert float(row["mean"]) == pytest.approx(3 * 6.5 + 5 * 6 + 1, abs=1)


def test_refly_outline_follows_shifts(tmp_path):
    level = MapSpec(0, 0, shifts=make_shifts(3))
    tilted = MapSpec(1, 20, shifts=make_shifts(3, seed=1), summary_fields=TIED_SUMMARY_FIELDS | {"tilt": 40})
    field_map = write_field_map(tmp_path, [spec.write_map_file(tmp_path, 40) for spec in (level, tilted)])
    features = json.loads(field_map.path.with_suffix(".refly.geojson").read_text())["features"]
    actual = convert_to_metres(shapely.union_all([shapely.geometry.shape(feature["geometry"]) for feature in features]))
    expected = compute_footprint(tilted) - compute_footprint(level)
    assert actual.symmetric_difference(expected).area < 0.04 * expected.area
