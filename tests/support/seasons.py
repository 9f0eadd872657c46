"""The simulated two-date orchard, and errors of georeference to plant in it."""

from dataclasses import replace
from functools import cache

from affine import Affine

from trainer.simulation.season import simulate_season


@cache
def get_season():
    return simulate_season(6, 8)


def move_scene(scene, east, north, rotation_degrees=0.0, scale=1.0):
    """Return `scene` with an error in its georeference. The rotation and the scale are about its centre."""
    grid = scene.grid
    centre = grid.transform @ (grid.shape[1] / 2, grid.shape[0] / 2)
    error = Affine.translation(centre[0] + east, centre[1] + north) @ Affine.rotation(rotation_degrees)
    error = error @ Affine.scale(scale) @ Affine.translation(-centre[0], -centre[1])
    return scene.copy_with(grid=replace(grid, transform=error @ grid.transform))


def get_true_scene(survey_index):
    """Return a survey's scene without its GPS bias."""
    surveys = get_season().surveys
    return surveys[survey_index].scene.copy_with(grid=surveys[0].scene.grid)
