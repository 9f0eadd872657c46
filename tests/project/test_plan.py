"""A project's plan: its directions, the ground that it leaves out, and what an edit does to it."""

import re

import numpy as np
import pytest
import shapely
from affine import Affine

from edge_runtime.core.geodesy import WGS84, get_utm_crs, reproject_shapes
from spadmap.project import Project
from spadmap.project.readings import Reading
from tests.support.builders import read_rows, write_raster
from tests.support.projects import update_project

pytestmark = pytest.mark.slow

PIXEL_METRES = 0.125
WEST, NORTH = 500_000, 4_600_000
CRS = get_utm_crs(87, 41)
ROW_SPACING = 2.5
ROW_COUNT = 20
NORTH_END = 14  # metres from the image's north edge; the rows run out of its south edge


def create_vineyard_project(directory, headland_metres):
    """Return a project of north-south rows, with a scrap of another crop beyond a road in the north-west corner."""
    width = ROW_COUNT * ROW_SPACING + 2 * headland_metres
    south, east = np.mgrid[0:60:PIXEL_METRES, 0:width:PIXEL_METRES] + PIXEL_METRES / 2
    is_row = np.abs((east - headland_metres) % ROW_SPACING - ROW_SPACING / 2) < 0.6
    is_plant = is_row & (south > NORTH_END) & (np.abs(east - width / 2) < ROW_COUNT * ROW_SPACING / 2)
    is_plant |= (south < 7) & (east < 12)
    plant = np.array([0.08, 0.04, 0.3, 0.5])[:, None, None] * np.ones_like(east)
    plant[2] += 0.03 * np.sin(east / 7) * np.cos(south / 9)
    reflectance = np.where(is_plant, plant, np.array([0.15, 0.2, 0.23, 0.26])[:, None, None])
    reflectance *= np.random.default_rng(0).normal(1, 0.02, reflectance.shape)
    transform = Affine(PIXEL_METRES, 0, WEST, 0, -PIXEL_METRES, NORTH)
    path = directory / "vineyard.tif"
    write_raster(path, reflectance.astype(np.float32), ["green", "red", "rededge", "nir"], crs=CRS, transform=transform)
    project = Project.open(directory / "farm", create=True)
    project.add([path], {"date": "2026-06-15", "camera": "mavic3m"})
    update_project(project)
    return project


def locate_point(point):
    """Return the metres east and south of the image's corner."""
    (position,) = reproject_shapes(np.array([shapely.Point(point.longitude, point.latitude)]), WGS84, CRS)
    return position.x - WEST, NORTH - position.y


def test_rows_are_counted_from_visible_edges_and_the_neighbours_scrap_is_left_out(tmp_path):
    project = create_vineyard_project(tmp_path, headland_metres=6)
    plan = project.get_plan()
    assert len(plan) == 15
    assert any("may be a neighbour's" in note for note in project.get_survey().notes)
    for point in plan:
        east, south = locate_point(point)
        match = re.fullmatch(r"row (\d+) from the (west|east) edge, (\d+) m from the row's north end", point.directions)
        row_number = int((east - 6) // ROW_SPACING) + 1
        assert int(match[1]) == (row_number if match[2] == "west" else ROW_COUNT + 1 - row_number)
        assert int(match[3]) == pytest.approx(south - NORTH_END, abs=1.5)
    sheet = read_rows(project.directory / "surveys/2026-06-15/plan.csv")
    assert [row["directions"] for row in sheet] == [point.directions for point in plan]


def test_rows_are_counted_from_the_previous_point_if_the_survey_shows_neither_side(tmp_path):
    plan = create_vineyard_project(tmp_path, headland_metres=0).get_plan()
    row_indices = [int(locate_point(point)[0] // ROW_SPACING) for point in plan]
    assert not any("edge" in point.directions for point in plan)
    for point, step in zip(plan[1:], np.diff(row_indices), strict=True):
        expected = f"{abs(step)} rows? {'east' if step > 0 else 'west'}" if step else "in the row"
        assert re.match(f"{expected} of point {point.id - 1},", point.directions)


@pytest.mark.parametrize("reading_count", [0, 4])
def test_boundary_keeps_the_numbers_of_measured_points_and_of_those_inside(ranked_project, reading_count):
    before = ranked_project.get_plan()
    by_longitude = sorted(before, key=lambda point: -point.longitude)
    measured = by_longitude[1 : 1 + reading_count]
    survey_id = ranked_project.get_survey().id
    ranked_project.put_readings(Reading(id=f"r{p.id}", survey=survey_id, values=(40,), point=p.id) for p in measured)
    west, south, _, north = shapely.MultiPoint([(p.longitude, p.latitude) for p in before]).buffer(1e-4).bounds
    east = by_longitude[0].longitude - 1.5e-5
    ranked_project.set_boundary([shapely.geometry.mapping(shapely.box(west, south, east, north))])
    update_project(ranked_project)

    after = ranked_project.get_plan()
    kept = {point.id: point.plot for point in before if point in measured or point.longitude < east}
    assert {point.id: point.plot for point in after if point.id <= 15} == kept
    assert len(kept) < len({point.id for point in after}) == len({point.plot for point in after}) == 15
    assert {point.id for point in after if point.is_done} == {point.id for point in measured}
