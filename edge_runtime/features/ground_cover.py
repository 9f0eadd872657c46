"""Separation of crowns or rows from the vegetation between them, in one tile of an overview. See docs/maps.md.

Colour alone never identifies ground cover, because a pale crop has any weed's colour. `planting_examples.py` selects
examples of the crop and of its alleys, and only cells that resemble the alleys' own vegetation are excluded.
All thresholds were chosen on the real and simulated scenes that docs/accuracy.md scores.
"""

import math
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import cv2
import numpy as np

from edge_runtime.core.windows import Window, intersect_windows
from edge_runtime.features.gaussian_mixture import GaussianMixture
from edge_runtime.features.morphology import close_mask, dilate_mask, label_components, open_mask, smooth_masked
from edge_runtime.features.planting_examples import (
    CROWN_AREA_RATIOS,
    FIRST_COLOUR,
    MAX_ALLEY_PREDICTION,
    MIN_CELL_COUNT,
    MIN_COLOUR_SEPARATION,
    MIN_FEATURE_SD,
    MIN_LOG_ROUGHNESS_RATIO,
    MIN_REPEAT_PREDICTION,
    MIN_SITE_PREDICTION,
    RIM_METRES,
    ROUGHNESS,
    Candidate,
    Examples,
    Tile,
    compute_features,
    find_candidates,
    select_examples,
)
from edge_runtime.features.planting_pattern import find_round_components, predict_mask

_OUTLIER_QUANTILE = 0.02
_MAX_LOG_ODDS = 4.0
_SITE_LOG_ODDS = 3.0  # the prior where the pattern predicts a plant
_ALLEY_LOG_ODDS = -1.5
_SITE_ITERATION_COUNT = 2  # the plants found at the rim of a pale patch predict those in its middle
_MAX_SMOOTHNESS_SCORE = 2.0  # of a site's cell, in SDs under the crop's median roughness
_MAD_TO_SD = 1.4826  # of a normal distribution
_MAX_STRAND_METRES = 0.4  # half the width
_MAX_PATTERN_COUNT = 2  # per tile: two blocks may meet in it
_MIN_REMAINING_FRACTION = 0.15  # of the plants, for a further pattern to be searched for
_HEADLAND_WINDOW_METRES = 2.5
_MIN_HEADLAND_PURITY = 0.9
_MIN_DETECTED_CROWN_RATIO = 0.6  # of the median area
_GAP_RADIUS_CELLS = 1.5  # reaches a cell's eight neighbours
_VOTE_WINDOW_METRES = 10.0  # about two planting distances
_MIN_EXAMPLE_DENSITY = 0.01  # gives a vote to the cells that have no example around them


class GroundCover(NamedTuple):
    """The cells of the crop, of the other plants, and of the `extent` in which those are excluded.

    `is_presumed` is the part of the crop that looks like the cover, and was kept for its position alone.
    """

    is_crop: np.ndarray
    is_presumed: np.ndarray
    is_cover: np.ndarray
    extent: np.ndarray

    @property
    def is_alley(self) -> np.ndarray:
        """The cells of the alleys, bare ones included, and the crop's cells that are mixed with the cover."""
        # Beside soil, the crop's outermost cells are left to the pixel mask.
        return np.asarray(self.extent & (dilate_mask(self.is_cover, 1) | ~dilate_mask(self.is_crop, 1)))


@dataclass(frozen=True)
class Planting:
    """The classification of a window by one planting pattern. It is compressed, since a scene has thousands.

    Attributes
    ----------
    packed_masks : bytes
        The masks of a `GroundCover`, followed by those of the crop's and the cover's `Examples`.
    window : Window
        The cells of the overview that the masks cover.
    contrast : float
        That of the `PlantingPattern`. It is low if the window spans two plantings.
    """

    packed_masks: bytes
    window: Window
    contrast: float

    @classmethod
    def from_ground_cover(cls, ground_cover: GroundCover, examples: Examples, window: Window) -> Planting:
        """Compress the `ground_cover` of `window`, which was classified by `examples`."""
        bits = np.packbits([*ground_cover, examples.crop, examples.cover], axis=-1)
        return cls(zlib.compress(bits.tobytes(), zlib.Z_BEST_SPEED), window, examples.candidate.pattern.contrast)

    def compute_votes(self, part: Window, cell_metres: float) -> tuple[GroundCover, np.ndarray]:
        """Return the classes of the overview's cells in `part`, and the weight of each cell's vote.

        The weight is `contrast` times the harmonic mean of the densities of the two classes' examples around the cell.
        So it falls towards the edge of the window, and wherever the examples of either class are scarce.
        """
        row_count, column_count = self.window.shape
        buffer = np.frombuffer(zlib.decompress(self.packed_masks), np.uint8)
        bits = buffer.reshape(-1, row_count, math.ceil(column_count / 8))
        *masks, crop_examples, cover_examples = np.unpackbits(bits, axis=-1, count=column_count)
        kernel_shape = (round(_VOTE_WINDOW_METRES / cell_metres) | 1,) * 2
        slices = part.to_relative(self.window).slices
        crop_density, cover_density = (
            cv2.boxFilter(mask, cv2.CV_32F, kernel_shape, borderType=cv2.BORDER_CONSTANT)[slices] + _MIN_EXAMPLE_DENSITY
            for mask in (crop_examples, cover_examples)
        )
        weights = self.contrast * 2 / (1 / crop_density + 1 / cover_density)
        return GroundCover(*(mask[slices].view(bool) for mask in masks)), weights


def merge_plantings(plantings: Iterable[Planting], window: Window, cell_metres: float) -> GroundCover:
    """Return the classes of the cells of `window`, by a weighted majority of the `plantings` that overlap each cell.

    A window that spans two plantings has mixed examples, and noise can change its pattern. So no single one decides.
    The extent is the union of the plantings' extents, since each knows only its own block.
    """
    margins = np.zeros((3, *window.shape), np.float32)
    extent = np.zeros(window.shape, bool)
    for planting in plantings:
        part = intersect_windows(planting.window, window)
        if min(part.shape) <= 0:
            continue
        votes, weights = planting.compute_votes(part, cell_metres)
        slices = part.to_relative(window).slices
        margins[:, *slices] += np.where([votes.is_crop, votes.is_presumed, votes.is_cover], weights, -weights)
        extent[slices] |= votes.extent
    is_crop, is_presumed, is_cover = margins > 0
    return GroundCover(is_crop=is_crop, is_presumed=is_presumed, is_cover=is_cover, extent=extent)


def find_plantings(cells: np.ndarray, is_plant: np.ndarray, window: Window, cell_metres: float) -> list[Planting]:
    """Find the weeds and grass between regularly spaced crowns or rows.

    Parameters
    ----------
    cells : ndarray
        (plane, row, column) reflectance of an `Overview`, about 40 m square.
    is_plant : ndarray of bool
        The cells that have a plant's colour.
    window : Window
        The position of `cells` in the overview.
    cell_metres : float
        The cell size.

    Returns
    -------
    list of Planting
        One for each pattern. It is empty if the tile has no such pattern, or its alleys are bare.
    """
    has_data = np.isfinite(cells).all(axis=0)
    is_plant = is_plant & has_data
    if np.count_nonzero(is_plant) < 2 * MIN_CELL_COUNT:
        return []
    tile = Tile(compute_features(cells, is_plant), is_plant, has_data, cell_metres)
    min_plant_count = max(2 * MIN_CELL_COUNT, _MIN_REMAINING_FRACTION * np.count_nonzero(is_plant))
    remainder = tile
    plantings = []
    for _ in range(_MAX_PATTERN_COUNT):
        if np.count_nonzero(remainder.is_plant) < min_plant_count:
            break
        candidates = find_candidates(remainder)
        if not candidates:
            break
        examples = next(filter(None, (select_examples(remainder, candidate) for candidate in candidates)), None)
        is_explained = candidates[0].extent
        if examples:
            # The whole tile is classified, since the extent of a previous pattern may include part of this planting.
            log_odds = _compute_crop_odds(tile, examples)
            is_crop = _classify_plants(tile, examples, log_odds)
            is_cover = tile.remove_small_regions(tile.is_plant & ~is_crop)
            extent = _compute_planting_extent(tile, examples, is_crop, is_cover)
            ground_cover = GroundCover(
                is_crop=is_crop, is_presumed=is_crop & (log_odds < 0), is_cover=is_cover, extent=extent
            )
            plantings.append(Planting.from_ground_cover(ground_cover, examples, window))
            is_explained = close_mask(extent, examples.candidate.pattern.spacing / 2)
        remainder = replace(
            remainder, is_plant=remainder.is_plant & ~is_explained, has_data=remainder.has_data & ~is_explained
        )
    return plantings


def _find_crowns(mask: np.ndarray, crown_area: float) -> np.ndarray:
    """Return the round components of `mask` of about `crown_area` cells."""
    labels, round_areas = find_round_components(mask)
    min_ratio, max_ratio = CROWN_AREA_RATIOS
    is_crown = (round_areas > min_ratio * crown_area) & (round_areas < max_ratio * crown_area)
    return np.asarray(is_crown[labels])


def _classify_plants(tile: Tile, examples: Examples, log_odds: np.ndarray) -> np.ndarray:
    """Return the crop: every plant that is unlike `examples.cover`, with a prior for crop at planting sites."""
    pattern = examples.candidate.pattern
    is_possible_crop = tile.is_plant & ~_find_smooth_cells(tile, examples)
    is_crop = tile.remove_small_regions(log_odds > 0)
    for _ in range(_SITE_ITERATION_COUNT):
        prediction = predict_mask(is_crop, tile.has_data, pattern.peak_lags)
        # Relative to the nearest peak, which is lower inside a wide patch of plants that were not recognised.
        peaks = cv2.dilate(prediction, np.ones((round(pattern.spacing),) * 2, np.uint8))
        is_site = is_possible_crop & (prediction > MIN_SITE_PREDICTION * np.maximum(peaks, MIN_SITE_PREDICTION))
        prior = _SITE_LOG_ODDS * is_site + _ALLEY_LOG_ODDS * (prediction < MAX_ALLEY_PREDICTION)
        is_crop = tile.remove_small_regions(log_odds + prior > 0)
        is_crop |= _find_cover_coloured_plants(tile, examples, is_site & ~is_crop)
    is_crop = close_mask(is_crop, _GAP_RADIUS_CELLS)
    if examples.crown_area:
        # Ground cover that is unlike its examples remains attached to the crowns as thin strands.
        strand_radius = min(_MAX_STRAND_METRES / tile.cell_metres, math.sqrt(examples.crown_area) / 4)
        is_crown = open_mask(is_crop | ~tile.has_data, strand_radius)
        # A replanted tree is no wider than a strand, but it is apart from the crowns and not in an alley.
        is_replant = (log_odds > 0) & (prediction > MAX_ALLEY_PREDICTION) & ~dilate_mask(is_crown & is_crop, 2)
        is_crop &= is_crown | tile.remove_small_regions(is_replant)
        # A crown with the cover's colour may be detected in fragments only, so its site is classified as a whole.
        vacant_sites = _find_vacant_sites(is_site, tile.remove_small_regions(log_odds > 0))
        is_crop |= _find_cover_coloured_plants(tile, examples, vacant_sites)
        is_crop |= _complete_crowns(tile, is_crop, is_site, log_odds)
        is_crop |= _find_isolated_crowns(tile, examples.crown_area, is_crop, prediction)
    return is_crop


def _find_smooth_cells(tile: Tile, examples: Examples) -> np.ndarray:
    """Return the cells that are too smooth to be part of a rougher crop, so that their position is no evidence.

    Otherwise a few rough cells at a planting site could turn all of the site's cover into crop.
    """
    if not examples.is_crop_rougher:
        return np.zeros_like(tile.is_plant)
    roughness = tile.get_samples(examples.crop)[ROUGHNESS]
    median = np.median(roughness)
    sd = _MAD_TO_SD * np.median(np.abs(roughness - median))
    return np.asarray(tile.features[ROUGHNESS] < median - _MAX_SMOOTHNESS_SCORE * sd)


def _find_vacant_sites(is_site: np.ndarray, is_detected: np.ndarray) -> np.ndarray:
    """Return the components of `is_site` that have no cell of `is_detected`."""
    labels, statistics = label_components(is_site, connectivity=4)
    is_occupied = np.bincount(labels[is_detected], minlength=len(statistics)) > 0
    return np.asarray(is_site & ~is_occupied[labels])


def _find_isolated_crowns(tile: Tile, crown_area: float, is_crop: np.ndarray, prediction: np.ndarray) -> np.ndarray:
    """Return the round plants of a crown's size that stand alone, which are trees whatever their colour.

    A patch of cover looks round too if it adjoins a crown or is cut by the edge of the data. So of those shapes,
    only the cells at which `prediction` expects the crop are returned.
    """
    is_round = _find_crowns(tile.remove_small_regions(tile.is_plant), crown_area)
    labels, statistics = label_components(is_round, connectivity=4)
    label_count = len(statistics)
    is_edge = dilate_mask(np.pad(~tile.has_data, 1, constant_values=True), 1)[1:-1, 1:-1]
    is_cut = np.bincount(labels[is_edge], minlength=label_count) > 0
    is_mostly_crop = np.bincount(labels[is_crop], minlength=label_count) >= np.bincount(labels.ravel()) / 2
    has_crown = np.bincount(labels[is_crop], minlength=label_count) > _MIN_DETECTED_CROWN_RATIO * crown_area
    is_ambiguous = (is_cut | has_crown)[labels] & (prediction < MIN_REPEAT_PREDICTION)
    return np.asarray(is_round & ~is_mostly_crop[labels] & ~is_ambiguous)


def _complete_crowns(tile: Tile, is_crop: np.ndarray, is_site: np.ndarray, log_odds: np.ndarray) -> np.ndarray:
    """Return the cells of each planting site that have the colour of the crown that was recognised in it."""
    labels, statistics = label_components(is_site, connectivity=4)
    label_count = len(statistics)
    is_detected = is_site & is_crop
    sizes = np.bincount(labels[is_detected], minlength=label_count)
    squared_distances = np.zeros(is_crop.shape)
    for plane, min_sd in zip(tile.features[FIRST_COLOUR:], MIN_FEATURE_SD[FIRST_COLOUR:], strict=False):
        means = np.bincount(labels[is_detected], plane[is_detected], label_count) / np.maximum(sizes, 1)
        residuals = plane - means[labels]
        variance = np.square(residuals[is_detected]).sum() / max(sizes.sum(), 1) + min_sd**2
        squared_distances += residuals**2 / variance
    has_crown = np.bincount(labels[is_detected & (log_odds > 0)], minlength=label_count) > 0
    is_similar = is_site & has_crown[labels] & (squared_distances < MIN_COLOUR_SEPARATION**2)
    return tile.remove_small_regions(is_similar | is_crop)


def _compute_planting_extent(tile: Tile, examples: Examples, is_crop: np.ndarray, is_cover: np.ndarray) -> np.ndarray:
    """Return the crowns or rows with the ground between and around them."""
    pattern = examples.candidate.pattern
    planted = _find_crowns(is_crop, examples.crown_area) if examples.crown_area else is_crop
    planting = Candidate(planted, pattern, tile.has_data)
    extent = examples.candidate.extent
    if examples.crown_area:
        extent = extent | planting.extent
    # Beyond the examples there may be another crop, so only wide areas that continue the alleys' cover are taken.
    label_count, label_image = cv2.connectedComponents(is_cover.view(np.uint8), connectivity=4)
    labels = np.asarray(label_image, np.intp)
    is_continued = is_cover & (np.bincount(labels[examples.cover], minlength=label_count) >= MIN_CELL_COUNT)[labels]
    kernel_size = round(_HEADLAND_WINDOW_METRES / tile.cell_metres) | 1
    purity = smooth_masked(is_cover, tile.is_plant & ~planting.repeated, kernel_size)
    is_adjacent = dilate_mask(extent | planting.extent, pattern.spacing)
    headland = dilate_mask(is_continued & (purity > _MIN_HEADLAND_PURITY), kernel_size) & is_adjacent
    extent = (extent | headland) & tile.has_data
    # A cell on the edge of the data has no mean, but some of its pixels have values.
    return np.asarray(extent | (dilate_mask(extent, _GAP_RADIUS_CELLS) & ~tile.has_data))


def _compute_crop_odds(tile: Tile, examples: Examples) -> np.ndarray:
    """Return the smoothed log odds that each plant cell is crop. Whatever is unlike both classes counts as crop."""
    min_sd = np.array(MIN_FEATURE_SD[: len(tile.features)])
    cover_samples = tile.get_samples(examples.cover)
    cover_model = GaussianMixture.fit_samples(cover_samples, min_sd)
    crop_model = GaussianMixture.fit_samples(tile.get_samples(examples.crop), min_sd)
    outlier_density = np.quantile(cover_model.compute_log_density(cover_samples), _OUTLIER_QUANTILE) - 1
    samples = tile.features[:, tile.is_plant]
    crop_density = np.maximum(crop_model.compute_log_density(samples), outlier_density)
    log_odds = np.zeros(tile.is_plant.shape, np.float32)
    log_odds[tile.is_plant] = crop_density - cover_model.compute_log_density(samples)
    clipped_log_odds = log_odds.clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS)
    return tile.plant_smoother.smooth_plane(clipped_log_odds) * tile.is_plant


def _find_cover_coloured_plants(tile: Tile, examples: Examples, vacant_sites: np.ndarray) -> np.ndarray:
    """Return the `vacant_sites` that may contain a pale plant of the ground cover's colour, and not a gap.

    A site is a gap if it is as smooth as the cover of a rougher crop, or if it is greener than the crop.
    """
    vacant_sites = open_mask(vacant_sites, RIM_METRES / tile.cell_metres)
    label_count, labels = cv2.connectedComponents(vacant_sites.view(np.uint8), connectivity=4)
    sizes = np.bincount(labels[vacant_sites], minlength=label_count)
    crop_medians = tile.compute_medians(examples.crop)

    def compute_means(feature: int) -> np.ndarray:
        sums = np.bincount(labels[vacant_sites], tile.features[feature][vacant_sites], label_count)
        return sums / np.maximum(sizes, 1)

    is_plant = (sizes > 0) & (compute_means(-1) > crop_medians[-1])
    if examples.is_crop_rougher:
        min_roughness = tile.compute_medians(examples.cover)[ROUGHNESS] + MIN_LOG_ROUGHNESS_RATIO / 2
        is_plant = (sizes > 0) & (compute_means(ROUGHNESS) > min_roughness)
    return np.asarray(is_plant.take(np.asarray(labels, np.intp)))
