"""Splits of rows into training and test parts. Rows of one group always stay together."""

import numpy as np
from scipy.spatial.distance import cdist

Split = tuple[np.ndarray, np.ndarray]


def make_k_fold_splits(groups: np.ndarray, fold_count: int, seed: int) -> list[Split]:
    """Return grouped k-fold splits of nearly equal size.

    The groups are shuffled, then assigned from the largest to the smallest, each to the fold with the fewest rows.

    Parameters
    ----------
    groups : ndarray of shape (row,)
        Each row's group. If there is only one group, each row is treated as its own.
    fold_count : int
        The number of folds. It is reduced to the number of groups if that is smaller.
    seed : int
        Seeds the shuffle.

    Returns
    -------
    list of (ndarray, ndarray)
        The training and test row indices of each fold.
    """
    group_indices, group_sizes = _encode_groups(groups)
    shuffled_groups = np.random.default_rng(seed).permutation(len(group_sizes))
    fold_sizes = np.zeros(min(fold_count, len(group_sizes)))
    fold_by_group = np.empty(len(group_sizes), int)
    for group in shuffled_groups[np.argsort(-group_sizes[shuffled_groups], kind="stable")]:
        fold_by_group[group] = fold_sizes.argmin()
        fold_sizes[fold_by_group[group]] += group_sizes[group]
    return [_make_split(fold_by_group[group_indices] == fold) for fold in range(len(fold_sizes))]


def make_interleaved_splits(y: np.ndarray, groups: np.ndarray, fold_count: int) -> list[Split]:
    """Return libPLS's folds: `groups` are sorted by their mean `y`, and assigned to the folds round-robin."""
    group_indices, group_sizes = _encode_groups(groups)
    group_ranks = np.argsort(np.argsort(np.bincount(group_indices, y) / group_sizes, kind="stable"))
    return [
        _make_split(group_ranks[group_indices] % fold_count == fold)
        for fold in range(min(fold_count, len(group_sizes)))
    ]


def make_random_holdout(groups: np.ndarray, test_fraction: float, seed: int) -> Split:
    """Return a split that holds out a random `test_fraction` of the `groups`."""
    group_indices, group_sizes = _encode_groups(groups)
    test_groups = np.random.default_rng(seed).permutation(len(group_sizes))[
        : _count_test_groups(group_sizes, test_fraction)
    ]
    return _make_split(np.isin(group_indices, test_groups))


def make_stratified_holdout(y: np.ndarray, groups: np.ndarray, test_fraction: float, seed: int) -> Split:
    """Return a split that holds out one random group from each stratum of `groups` sorted by their mean `y`."""
    group_indices, group_sizes = _encode_groups(groups)
    sorted_groups = np.argsort(np.bincount(group_indices, y) / group_sizes, kind="stable")
    strata = np.array_split(sorted_groups, _count_test_groups(group_sizes, test_fraction))
    rng = np.random.default_rng(seed)
    return _make_split(np.isin(group_indices, [rng.choice(stratum) for stratum in strata]))


def make_spxy_holdout(x: np.ndarray, y: np.ndarray, groups: np.ndarray, test_fraction: float) -> Split:
    """Return Galvao's SPXY split, which trains on the groups that are farthest apart in `x` and `y` jointly.

    Parameters
    ----------
    x : ndarray of shape (row, band)
        The predictors.
    y : ndarray of shape (row,)
        The target.
    groups : ndarray of shape (row,)
        Each row's group. Distances are between the groups' means.
    test_fraction : float
        The fraction of the groups to hold out.

    Returns
    -------
    (ndarray, ndarray)
        The training and test row indices.
    """
    group_indices, group_sizes = _encode_groups(groups)
    distances = np.zeros((len(group_sizes), len(group_sizes)), np.float32)
    for values in (x, y[:, None]):
        means = np.column_stack([np.bincount(group_indices, column) / group_sizes for column in values.T])
        partial_distances = cdist(means, means)
        distances += partial_distances / (partial_distances.max() or 1)
    train = [int(distances.max(axis=1).argmax())]
    nearest_distances = distances[train[0]].copy()
    while len(train) < len(group_sizes) - _count_test_groups(group_sizes, test_fraction):
        nearest_distances[train] = -1
        train.append(int(nearest_distances.argmax()))
        nearest_distances = np.minimum(nearest_distances, distances[train[-1]])
    return _make_split(~np.isin(group_indices, train))


def _encode_groups(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's group index, and each group's row count."""
    _, group_indices, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(group_sizes) < 2:  # one group cannot be split, as in the innermost folds of a study of three sites
        return np.arange(len(groups)), np.ones(len(groups), int)
    return group_indices, group_sizes


def _count_test_groups(group_sizes: np.ndarray, test_fraction: float) -> int:
    return max(1, min(round(test_fraction * len(group_sizes)), len(group_sizes) - 2))


def _make_split(is_test: np.ndarray) -> Split:
    return np.flatnonzero(~is_test), np.flatnonzero(is_test)
