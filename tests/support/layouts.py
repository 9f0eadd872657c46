"""Simulated plant masks of rows, crowns and plots. Coordinates are metres east and south of the map's corner."""

import json

import cv2
import numpy as np
import shapely

from edge_runtime.core.windows import Window
from edge_runtime.mapping.map_file import MapFile, write_map
from edge_runtime.mapping.planes import COVER, ESTIMATE
from tests.support.commands import SHARED_DATA_DIRECTORY, run_cli
from tests.support.prescription_maps import DEFAULT_SITE, EAST, SOUTH, write_spad_map

_REAL_FLIGHTS = {
    "rededge3-vineyard": {"panel_reflectance": 0.5},
    "rededge-p-four-lines": {},
    "rededge3-orchard": {"panel_reflectance": "blue=0.67,green=0.69,red=0.68,nir=0.61,rededge=0.67"},
}


def compute_row_axes(direction):
    """Return each pixel's metres along and across rows that head `direction` degrees from north."""
    sine = np.sin(np.radians(direction))
    cosine = np.cos(np.radians(direction))
    return EAST * sine - SOUTH * cosine, EAST * cosine + SOUTH * sine


def simulate_rows(direction=90, spacing=2.5, width=1.2, bend=0.0, seed=0):
    """Return ragged rows. Their centres are half a spacing off the corner, and are displaced by `bend` metres."""
    across = compute_row_axes(direction)[1] - bend
    raggedness = np.random.default_rng(seed).normal(0, 0.08, EAST.shape)
    return np.abs(across % spacing - spacing / 2) < width / 2 + raggedness


def simulate_crowns(direction=90, row_spacing=6.0, tree_spacing=4.0, radius=1.2):
    """Return the mask of circular crowns on a rectangular lattice. Distances are in metres."""
    along, across = compute_row_axes(direction)
    return np.hypot(along % tree_spacing - tree_spacing / 2, across % row_spacing - row_spacing / 2) < radius


def select_disc(east, south, radius):
    return np.hypot(EAST - east, SOUTH - south) < radius


def write_layout(path, is_plant, spad=45.0, site=DEFAULT_SITE):
    """Write a SPAD map whose plant pixels are `is_plant`, and return `path`."""
    return write_spad_map(path, np.where(is_plant, spad, np.nan), site)


def write_perturbed_map(source_path, path, seed):
    """Copy a map, with up to a tenth of the pixels along its plants' edges swapped between plant and soil."""
    source = MapFile.open(source_path)
    with source.open_dataset() as dataset:
        planes = dataset.read()
    is_plant = planes[COVER] > 0
    gradient = cv2.morphologyEx(is_plant.view(np.uint8), cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    rng = np.random.default_rng(seed)
    probabilities = np.where(is_plant, *rng.uniform(0, 0.1, 2))
    is_swapped = (gradient > 0) & np.isfinite(planes[COVER]) & (rng.random(is_plant.shape) < probabilities)
    planes[COVER][is_swapped] = ~is_plant[is_swapped]
    planes[ESTIMATE][is_swapped] = np.where(is_plant[is_swapped], np.nan, np.nanmean(planes[ESTIMATE]))
    return write_map(path, source.grid, [(Window.from_shape(is_plant.shape), planes)], lambda: source.summary).path


def write_boundary(path, *boxes):
    """Write each (west, north, east, south) as a GeoJSON polygon."""
    polygons = shapely.transform(
        [shapely.box(*box) for box in boxes], lambda xy: DEFAULT_SITE.convert_to_degrees(*xy.T).T
    )
    features = [{"type": "Feature", "properties": {}, "geometry": polygon.__geo_interface__} for polygon in polygons]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


def get_outlines(detected_plots, site=DEFAULT_SITE):
    """Return the outlines of `detected_plots` as (east, south)."""
    return shapely.transform(detected_plots.outlines, site.convert_to_metres)


def get_centres(detected_plots, site=DEFAULT_SITE):
    return shapely.get_coordinates(shapely.centroid(get_outlines(detected_plots, site)))


def map_real_flight(name, directory):
    """Map a real flight into `directory`, unless its map is there already, and return the map's path."""
    path = directory / f"{name}.tif"
    if not path.exists():
        run_cli("map", SHARED_DATA_DIRECTORY / "drone" / name, out=path, **_REAL_FLIGHTS[name])
    return path
