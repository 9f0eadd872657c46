"""Groups patches of plants into plantings, by telling alleys from roads.

An alley repeats: a row, crown or plot has a gap of similar width on its opposite side. A road does not.
The thresholds were chosen on three real flights and on simulated plantings, which also test them.
"""

from typing import NamedTuple

import cv2
import numpy as np

from edge_runtime.features.morphology import close_gaps, compute_depth, label_components, open_mask

_MIN_PLANT_COVER = 0.2  # of a cell
_CLOSING_METRES = 0.6  # narrower gaps are within a patch
_MIN_TRACK_METRES = 1.7  # no tractor is narrower
_MAX_ALLEY_METRES = 14.0  # walnuts and olives are planted up to 15 m apart
_MAX_PLOT_WIDTH_METRES = 15.0  # a wider patch is a field, not a row or a trial plot
_MAX_PLOT_AREA = 300.0  # m²
_MAX_PLOT_ALLEY_METRES = 3.5
_BRIDGE_METRES = 1.5  # narrower parts of a solid patch are weeds at its edge
_MAX_BRIDGE_AREA = 5.0  # m²; a larger narrow part is a row
_MIN_SOLID_METRES = 4.0
_MAX_WIDTH_RATIO = 3.0  # between neighbours in one planting, such as a tree and a replant
_MAX_TWIN_RATIO = 1.5  # of the widths and of the areas of two trial plots
_MAX_AREA_RATIO = 10.0  # a patch is no evidence of an alley beside one that is this much larger
_MAX_ALLEY_WIDTH_RATIO = 1.35  # between two alleys
_MIN_OPPOSITE_COSINE = 0.85  # between the directions of two borders on opposite sides of a patch
_MAX_NEIGHBOUR_COUNT = 16  # bounds the borders of one patch that are compared with each other
_MAX_TRACK_METRES = 10.0  # specks are removed from gaps up to this wide
_SPECK_AREA = 2.0  # m²
_SPECK_FRACTION = 0.1  # of the typical patch's area


class _Borders(NamedTuple):
    """The Voronoi border of each pair of neighbouring patches. `distance` is in metres, lengths in cells."""

    first: np.ndarray
    second: np.ndarray
    distance: np.ndarray
    direction: np.ndarray  # a complex unit vector from `first` to `second`
    length: np.ndarray
    narrow_length: np.ndarray  # where the gap is too narrow for a track


def compute_weighted_median(values: np.ndarray, weights: np.ndarray) -> float:
    """Return the value that has half of the weight below it."""
    order = np.argsort(values)
    return float(values[order[np.searchsorted(weights[order].cumsum(), weights.sum() / 2)]])


def group_patches(cover: np.ndarray, cell_size: float) -> np.ndarray:
    """Return each plant cell's planting, from 1, and 0 for ground and specks. Cells are `cell_size` metres wide."""
    mask = close_gaps(cover > _MIN_PLANT_COVER, _CLOSING_METRES / cell_size)
    mask = _remove_track_specks(_remove_bridges(mask, cell_size), cell_size)
    if not mask.any():
        return np.zeros(mask.shape, np.int32)
    labels, statistics = label_components(mask)
    areas = statistics[:, cv2.CC_STAT_AREA] * cell_size**2
    borders = _measure_borders(labels, cell_size)
    is_alley = _classify_alleys(borders, _measure_widths(labels) * cell_size, areas)
    groups = _merge_patches(borders, is_alley, len(areas))
    groups = np.unique(groups, return_inverse=True)[1].astype(np.int32)
    members = np.split(np.argsort(groups, kind="stable"), np.bincount(groups).cumsum()[:-1])
    typical_areas = np.array([compute_weighted_median(areas[patches], areas[patches]) for patches in members])
    groups[areas < np.minimum(_SPECK_AREA, _SPECK_FRACTION * typical_areas[groups])] = 0
    return np.asarray(groups[labels])


def _measure_widths(labels: np.ndarray) -> np.ndarray:
    """Return the diameter in cells of each label's largest inscribed circle."""
    mask = labels > 0
    widths = np.zeros(labels.max() + 1, np.float32)
    np.maximum.at(widths, labels[mask], compute_depth(np.pad(mask, 1))[1:-1, 1:-1][mask])
    return 2 * widths


def _measure_areas(mask: np.ndarray, cell_size: float) -> np.ndarray:
    """Return the area in m² of each cell's connected component, and 0 for false cells."""
    labels, statistics = label_components(mask)
    areas = (statistics[:, cv2.CC_STAT_AREA] * cell_size**2).astype(np.float32)
    areas[0] = 0
    return np.asarray(areas[labels])


def _remove_bridges(mask: np.ndarray, cell_size: float) -> np.ndarray:
    """Remove the small, narrow parts of mostly solid patches, so that a weed on a track does not join two fields."""
    labels, statistics = label_components(mask)
    solid_counts = np.bincount(labels[open_mask(mask, _MIN_SOLID_METRES / 2 / cell_size)], minlength=len(statistics))
    is_solid = 2 * solid_counts > statistics[:, cv2.CC_STAT_AREA]
    is_narrow = mask & is_solid[labels] & ~open_mask(mask, _BRIDGE_METRES / 2 / cell_size)
    return np.asarray(mask & ~(is_narrow & (_measure_areas(is_narrow, cell_size) <= _MAX_BRIDGE_AREA)))


def _remove_track_specks(mask: np.ndarray, cell_size: float) -> np.ndarray:
    """Remove the specks between large patches, so that the weeds on a track do not divide it into narrow gaps."""
    areas = _measure_areas(mask, cell_size)
    is_between = close_gaps(areas >= _SPECK_AREA / _SPECK_FRACTION, _MAX_TRACK_METRES / cell_size)
    return np.asarray(mask & ~(is_between & (areas < _SPECK_AREA)))


def _measure_borders(labels: np.ndarray, cell_size: float) -> _Borders:
    is_ground = labels == 0
    _, nearest = cv2.distanceTransformWithLabels(
        is_ground.view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_5, labelType=cv2.DIST_LABEL_PIXEL
    )
    # OpenCV numbers the plant cells from 1, in raster order.
    plant_indices = np.r_[0, np.flatnonzero(~is_ground)].astype(np.int32)
    nearest = plant_indices[nearest]
    owners = labels.ravel()[nearest]
    differs_in_y = owners[:-1] != owners[1:]
    differs_in_x = owners[:, :-1] != owners[:, 1:]
    starts = np.r_[nearest[:-1][differs_in_y], nearest[:, :-1][differs_in_x]]
    ends = np.r_[nearest[1:][differs_in_y], nearest[:, 1:][differs_in_x]]
    is_reversed = labels.ravel()[starts] > labels.ravel()[ends]
    starts[is_reversed], ends[is_reversed] = ends[is_reversed], starts[is_reversed]
    width = labels.shape[1]
    steps = (ends % width - starts % width + 1j * (ends // width - starts // width)).astype(np.complex64)
    distances = (np.abs(steps) - 1) * cell_size
    keys = labels.ravel()[starts].astype(np.int64) << 32 | labels.ravel()[ends]
    order = np.lexsort((distances, keys))
    order = order[distances[order] < _MAX_ALLEY_METRES]
    pair_keys, offsets, lengths = np.unique(keys[order], return_index=True, return_counts=True)
    narrow_counts = np.r_[0, np.cumsum(distances[order] < _MIN_TRACK_METRES)]
    # The lower quartile stands for the gap, since a border runs on past the ends of its patches.
    quartiles = order[offsets + lengths // 4]
    step_sums = np.r_[0, np.cumsum(steps[order], dtype=complex)]
    directions = step_sums[offsets + lengths // 2 + 1] - step_sums[offsets]
    return _Borders(
        first=pair_keys >> 32,
        second=pair_keys & 0xFFFFFFFF,
        distance=distances[quartiles],
        direction=np.exp(1j * np.angle(directions)),
        length=lengths,
        narrow_length=narrow_counts[offsets + lengths] - narrow_counts[offsets],
    )


def _compute_ratio(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.asarray(np.maximum(first, second) / np.minimum(first, second))


def _classify_alleys(borders: _Borders, widths: np.ndarray, areas: np.ndarray) -> np.ndarray:
    """Return whether each border is an alley between two rows, crowns or plots of one planting."""
    width_ratios = _compute_ratio(widths[borders.first], widths[borders.second])
    is_small = np.maximum(widths[borders.first], widths[borders.second]) <= _MAX_PLOT_WIDTH_METRES
    is_similar = is_small & (width_ratios <= _MAX_WIDTH_RATIO)
    # Each border is listed from both of its patches, and compared with the patch's other borders.
    indices = np.tile(np.arange(len(borders.distance)), 2)
    patches = np.r_[borders.first, borders.second]
    directions = np.r_[borders.direction, -borders.direction]
    order = np.lexsort((-borders.length[indices], patches))
    is_evidence = is_similar[indices] & (
        _MAX_AREA_RATIO * areas[patches] >= areas[np.r_[borders.second, borders.first]]
    )
    order = order[is_evidence[order]]
    is_repeated = np.zeros(len(borders.distance), bool)
    for offset in range(1, _MAX_NEIGHBOUR_COUNT):
        left = order[:-offset]
        right = order[offset:]
        distance_ratios = _compute_ratio(
            borders.distance[indices[left]] + _CLOSING_METRES, borders.distance[indices[right]] + _CLOSING_METRES
        )
        is_opposite = (directions[left] * directions[right].conj()).real < -_MIN_OPPOSITE_COSINE
        is_match = (patches[left] == patches[right]) & is_opposite & (distance_ratios <= _MAX_ALLEY_WIDTH_RATIO)
        is_repeated[indices[left[is_match]]] = True
        is_repeated[indices[right[is_match]]] = True
    # A trial that is two plots wide has an alley that does not repeat.
    is_twin = is_small & (width_ratios <= _MAX_TWIN_RATIO) & (borders.distance <= _MAX_PLOT_ALLEY_METRES)
    is_twin &= _compute_ratio(areas[borders.first], areas[borders.second]) <= _MAX_TWIN_RATIO
    is_twin &= areas[borders.first] <= _MAX_PLOT_AREA
    return np.asarray(is_repeated | is_twin)


def _merge_patches(borders: _Borders, is_alley: np.ndarray, patch_count: int) -> np.ndarray:
    """Return each patch's group. From the narrowest gap on, two groups merge if most of their border is no road."""
    parents = list(range(patch_count))

    def find_root(patch: int) -> int:
        while parents[patch] != patch:
            parents[patch] = parents[parents[patch]]
            patch = parents[patch]
        return patch

    inner_lengths = np.where(is_alley, borders.length, borders.narrow_length)
    votes: list[dict[int, int]] = [{} for _ in parents]
    pairs = np.column_stack([borders.first, borders.second])
    for (first, second), vote in zip(pairs.tolist(), (2 * inner_lengths - borders.length).tolist(), strict=True):
        votes[first][second] = votes[second][first] = vote
    order = np.argsort(borders.distance, kind="stable")
    candidates = pairs[order[inner_lengths[order] > 0]].tolist()
    for pair in candidates * 2:  # a merge can change the vote on an earlier border
        smaller, larger = sorted(map(find_root, pair), key=lambda root: len(votes[root]))
        if smaller == larger or votes[smaller][larger] < 0:
            continue
        parents[smaller] = larger
        for neighbour, vote in votes[smaller].items():
            del votes[neighbour][smaller]
            if neighbour != larger:
                votes[larger][neighbour] = votes[neighbour][larger] = votes[larger].get(neighbour, 0) + vote
        votes[smaller] = {}
    return np.array([find_root(patch) for patch in range(patch_count)])
