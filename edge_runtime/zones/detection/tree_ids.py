"""Assigns tree ids that persist from one flight to the next. The thresholds are empirical."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import shapely

_ROW_BREAK_SPACINGS = 0.4  # of the median neighbour distance; a larger offset normal to the rows starts a new row
_MAX_SHIFT_SPACINGS = 0.6  # of the previous trees' spacing, for a pair to count in the shift between flights
_MAX_MATCH_SPACINGS = 0.4  # of that spacing, between a shifted tree and the previous one whose id it takes


def compute_row_major_order(centres: np.ndarray) -> list[int]:
    """Return the indices of `centres`, (tree, 2) as east and north, row by row from the north or west.

    The rows may run in any direction, which is estimated from the offsets to each tree's nearest neighbour.
    """
    if len(centres) < 3:
        return list(np.lexsort((centres[:, 0], -centres[:, 1])).tolist())
    points = shapely.points(centres)
    _, neighbour_indices = shapely.STRtree(points).query_nearest(points, exclusive=True, all_matches=False)
    offsets = centres[neighbour_indices] - centres
    directions = np.exp(1j * np.arctan2(offsets[:, 1], offsets[:, 0]))
    # On a square pattern the nearest tree is along either axis. The rows are then the axis nearer to east.
    row_angle = np.angle((directions**4).sum()) / 4
    alignment = np.mean((directions * np.exp(-1j * row_angle)) ** 2).real  # 1 if parallel, -1 if perpendicular
    if alignment < -0.5:
        row_angle += math.pi / 2
    rotated_centres = (centres[:, 0] + 1j * centres[:, 1]) * np.exp(-1j * row_angle)
    order = np.argsort(-rotated_centres.imag)
    starts_row = -np.diff(rotated_centres.imag[order]) > _ROW_BREAK_SPACINGS * np.median(np.hypot(*offsets.T))
    row_indices = np.empty(len(order))
    row_indices[order] = np.r_[0, np.cumsum(starts_row)]
    return list(np.lexsort((rotated_centres.real, row_indices)).tolist())


def inherit_tree_ids(centres: np.ndarray, previous_centres: np.ndarray, previous_ids: Sequence[str]) -> list[str]:
    """Return an id for each tree: that of the previous tree at its position, or else a new, higher number.

    Parameters
    ----------
    centres, previous_centres : ndarray
        (tree, 2), as east and north in metres.
    previous_ids : sequence of str
        The id of each of `previous_centres`.
    """
    tree_ids = [""] * len(centres)
    if len(previous_centres) > 1 and len(centres):
        for index, previous_index in _match_trees(centres, previous_centres).items():
            tree_ids[index] = previous_ids[previous_index]
    new_ids = generate_tree_ids(previous_ids)
    return [tree_id or next(new_ids) for tree_id in tree_ids]


def generate_tree_ids(previous_ids: Iterable[str]) -> Iterator[str]:
    """Return an endless iterator of ids such as T007, from the number after the highest in `previous_ids`."""
    id_matches = (re.fullmatch(r"T(\d{1,9})", tree_id) for tree_id in previous_ids)
    last_number = max((int(match[1]) for match in id_matches if match), default=0)
    return (f"T{number:03}" for number in itertools.count(last_number + 1))


def _match_trees(centres: np.ndarray, previous_centres: np.ndarray) -> dict[int, int]:
    """Return, by index into `centres`, the index of the previous tree at the same position. No index is used twice."""
    previous_points = shapely.points(previous_centres)
    search_tree = shapely.STRtree(previous_points)
    _, neighbour_distances = search_tree.query_nearest(
        previous_points, exclusive=True, all_matches=False, return_distance=True
    )
    spacing = np.median(neighbour_distances)

    # The GPS positions of two flights differ by about the same shift at every tree. It is estimated only from mutual
    # nearest neighbours, since the flights may cover different ground.
    points = shapely.points(centres)
    nearest_indices = search_tree.nearest(points)
    reverse_indices = shapely.STRtree(points).nearest(previous_points)
    is_mutual = reverse_indices[nearest_indices] == np.arange(len(centres))
    offsets = (previous_centres[nearest_indices] - centres)[is_mutual]
    offsets = offsets[np.hypot(*offsets.T) < _MAX_SHIFT_SPACINGS * spacing]
    shift = np.median(offsets, axis=0) if len(offsets) else np.zeros(2)

    nearest_indices = search_tree.nearest(shapely.points(centres + shift))
    distances = np.hypot(*(previous_centres[nearest_indices] - centres - shift).T)
    candidate_count = np.count_nonzero(distances < _MAX_MATCH_SPACINGS * spacing)
    unmatched_indices = set(range(len(previous_centres)))
    matches = {}
    for index in np.argsort(distances)[:candidate_count].tolist():
        previous_index = int(nearest_indices[index])
        if previous_index in unmatched_indices:
            unmatched_indices.remove(previous_index)
            matches[index] = previous_index
    return matches
