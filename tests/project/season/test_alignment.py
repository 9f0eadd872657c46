"""Alignment of a survey to the earlier ones."""

from dataclasses import replace

import numpy as np
import pytest
import shapely

from edge_runtime.core.geodesy import convert_shapes_to_degrees
from edge_runtime.core.position_accuracy import PositionAccuracy, UncertainRegion
from edge_runtime.core.scene import ArrayScene
from edge_runtime.inputs.loading import open_scenes
from edge_runtime.sensors.options import InputOptions
from spadmap.project.season.alignment import Alignment, align_survey, apply_alignment
from tests.support.commands import SHARED_DATA_DIRECTORY
from tests.support.painting import copy_scene
from tests.support.seasons import get_season, get_true_scene, move_scene
from trainer.simulation.orchard import simulate_orchard

TREE_SPACING_METRES = 3.36
TREE_SPACING_PIXELS = 56


def measure_corner_error(scene, expected):
    corners = np.array([(x, y) for x in (0, scene.grid.shape[1]) for y in (0, scene.grid.shape[0])]).T
    return np.hypot(*np.subtract(scene.grid.transform @ corners, expected.grid.transform @ corners)).max()


def replace_values(scene, values):
    return ArrayScene(values, scene.bands, scene.grid, scene.metadata)


@pytest.mark.parametrize(
    "error",
    [(0, 0), (TREE_SPACING_METRES, 0), (-TREE_SPACING_METRES, 2 * TREE_SPACING_METRES), (1.7, 1.7), (3, -1, 4, 1.03)],
)
def test_bias_of_whole_tree_spacings_is_removed(error):
    scene = move_scene(get_true_scene(1), *error)
    alignment = align_survey(scene, [get_true_scene(0)])
    assert alignment.status == "aligned"
    assert alignment.shift_east == pytest.approx(-error[0], abs=0.3)
    assert alignment.shift_north == pytest.approx(-error[1], abs=0.3)
    assert measure_corner_error(apply_alignment(scene, alignment), get_true_scene(1)) < 0.25
    assert Alignment.model_validate_json(alignment.model_dump_json()) == alignment


def test_identical_trees_on_plain_ground_are_undecided():
    original = get_true_scene(0)
    planting = np.tile(original.values[:, :TREE_SPACING_PIXELS, :TREE_SPACING_PIXELS], (1, 6, 8))
    noise = np.random.default_rng(0).normal(1, 0.02, (2, *planting.shape))
    reference, scene = (replace_values(original, planting * factor) for factor in noise)
    scene = move_scene(scene, 2.5, 0)
    alignment = align_survey(scene, [reference])
    assert not alignment.is_decided
    assert [diagnostic.code for diagnostic in alignment.diagnostics] == ["survey-not-aligned"]
    assert apply_alignment(scene, alignment) is scene


@pytest.mark.parametrize("seed", [1, 2])
def test_other_trees_on_the_same_pattern_are_undecided(seed):
    alignment = align_survey(simulate_orchard(6, 8, seed=seed).scene, [get_true_scene(0)])
    assert alignment.status == "undecided"


def test_halves_with_different_shifts_are_undecided():
    values = get_true_scene(1).values.copy()
    values[:, :168] = np.roll(values[:, :168], TREE_SPACING_PIXELS, axis=2)
    assert align_survey(replace_values(get_true_scene(1), values), [get_true_scene(0)]).status == "undecided"


@pytest.mark.parametrize("east_metres", [25, 400])
def test_neighbouring_or_distant_field_is_its_own_reference(east_metres):
    other_field = move_scene(simulate_orchard(6, 8, seed=1).scene, east_metres, 0)
    assert align_survey(other_field, [get_true_scene(0)]) == Alignment(status="reference")
    assert align_survey(get_season().surveys[1].scene, [other_field, get_true_scene(0)]).reference_index == 1


def test_aligned_survey_states_the_errors_of_its_reference():
    true_scene = get_true_scene(1)
    scene = move_scene(true_scene, 3, 0)
    box = shapely.box(10, 10, 60, 60)
    region = UncertainRegion("untied", ("IMG_1",), 6.0, convert_shapes_to_degrees(box, scene.grid).wkt)
    accuracy = PositionAccuracy(0.1, 0.05, regions=(region,))
    scene = scene.copy_with(metadata=replace(scene.metadata, position_accuracy=accuracy))
    reference = get_true_scene(0)
    reference = reference.copy_with(metadata=replace(reference.metadata, position_accuracy=PositionAccuracy(0.9, 2.8)))
    result = apply_alignment(scene, align_survey(scene, [reference])).metadata.position_accuracy
    assert result.shared_error == 2.8
    assert result.error >= 0.9
    expected_outline = convert_shapes_to_degrees(box, true_scene.grid)
    assert shapely.from_wkt(result.regions[0].outline).intersection(expected_outline).area > 0.9 * expected_outline.area


@pytest.mark.slow
@pytest.mark.skipif(not SHARED_DATA_DIRECTORY.exists(), reason="needs the real captures")
def test_disjoint_real_captures_align_alike_with_a_bias_of_one_row():
    directory = SHARED_DATA_DIRECTORY / "drone" / "rededge3-vineyard"
    reference, scene = (
        copy_scene(open_scenes(sorted(directory.glob(pattern)), InputOptions(light="sensor"))[0])
        for pattern in ("IMG_000[89]_*", "IMG_001[01]_*")
    )
    biased = move_scene(scene, 2.5, -4)
    expected, result = (apply_alignment(member, align_survey(member, [reference])) for member in (scene, biased))
    assert measure_corner_error(result, expected) < 0.3
