"""Small changes of a simulated mask must not change the trees of a block without rows."""

import cv2
import numpy as np
import pytest

from edge_runtime.mapping.map_file import MapFile
from edge_runtime.zones.detection.canopy import CanopyReader
from edge_runtime.zones.detection.planting import Planting
from tests.support.layouts import write_boundary, write_perturbed_map
from tests.support.prescription_maps import write_spad_map

PIXEL_SIZE = 0.06
BLOCK_SIZE_METRES = 24
SOUTH, EAST = (np.mgrid[:400, :400] + 0.5) * PIXEL_SIZE


def simulate_noise(rng, sigma_metres):
    noise = cv2.GaussianBlur(rng.standard_normal(EAST.shape), (0, 0), sigma_metres / PIXEL_SIZE)
    return noise / noise.std()


def count_trees_in_perturbed_maps(is_plant, directory):
    """Return the set of tree counts in six perturbed copies of the map of `is_plant`."""
    source_path = write_spad_map(directory / "map.tif", np.where(is_plant, 45.0, np.nan), pixel_size=PIXEL_SIZE)
    boundary = write_boundary(directory / "block.geojson", (0, 0, BLOCK_SIZE_METRES, BLOCK_SIZE_METRES))
    counts = set()
    for seed in range(6):
        path = write_perturbed_map(source_path, directory / f"{seed}.tif", seed)
        planting = Planting(CanopyReader(MapFile.open(path)), boundary)
        (block,) = planting.blocks
        assert block.row_spacing is None
        counts.add(len(planting.find_trees(block)))
    return counts


@pytest.mark.parametrize("cover", [0.25, 0.35, 0.45, 0.55])
@pytest.mark.parametrize("patch_metres", [0.3, 0.7])
def test_thin_cover_has_no_trees(tmp_path, cover, patch_metres):
    rng = np.random.default_rng(0)
    density = simulate_noise(rng, patch_metres) + 2 * simulate_noise(rng, PIXEL_SIZE)
    assert count_trees_in_perturbed_maps(density > np.quantile(density, 1 - cover), tmp_path) == {0}


@pytest.mark.parametrize(("gap_fraction", "max_split_count"), [(0, 0), (0.1, 0), (0.2, 2)])
def test_scattered_ragged_crowns_are_all_found(tmp_path, gap_fraction, max_split_count):
    rng = np.random.default_rng(0)
    centres = [(3, 4), (8, 3), (15, 5), (21, 3), (5, 10), (11, 9), (19, 12), (3, 19), (9, 16), (14, 21), (20, 18)]
    distance = np.min([np.hypot(EAST - east, SOUTH - south) for east, south in centres], axis=0)
    gaps = simulate_noise(rng, PIXEL_SIZE)
    is_plant = (distance < 1.4 + 0.1 * simulate_noise(rng, 0.25)) & (gaps >= np.quantile(gaps, gap_fraction))
    counts = count_trees_in_perturbed_maps(is_plant, tmp_path)
    assert len(centres) <= min(counts) <= max(counts) <= len(centres) + max_split_count  # a deep gap splits a crown
