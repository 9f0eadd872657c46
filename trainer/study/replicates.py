"""Detects replicates, which are rows that measure one sample several times. See docs/studies.md.

Both tests use each row's nearest neighbours. `ReplicateDetector.is_replicate_partition` tests given labels, and works
at noise levels at which the samples overlap. `ReplicateDetector.find_near_identical_pairs` needs no labels.

The second test rests on a property of independent rows on a manifold of dimension d. With r_k the distance to the
k-th neighbour, the gap score ``k d log(r_(k+1) / r_k)`` has a unit exponential distribution (Denti et al. 2022,
Scientific Reports 12: 20005). A set of k + 1 replicates has a far larger score at rank k.
"""

from operator import attrgetter
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from scipy.stats import gamma, poisson

# The constants were chosen on the real tables of docs/accuracy.md, with and without simulated replicate scans.
_MAX_BIN_COUNT = 32  # averaging adjacent bands suppresses detector noise
_LOG_OFFSET = 0.01  # reflectance; bounds the noise of dark bands
_COMPONENT_COUNT = 8
_VARIANCE_FLOOR = 0.01  # a fraction of the total variance; limits how far whitening amplifies a component
_READING_WEIGHT = 2.0  # of the standardised reading, beside the whitened components
_NEIGHBOUR_COUNT = 32
_MAX_EXACT_ROW_COUNT = 2000  # above it the search is approximate, which keeps its time near linear
_MIN_DISTANCE = 1e-6  # in whitened units; smaller distances are rounding errors
_SIGNIFICANCE_LEVEL = 1e-3
MIN_SAMPLE_COUNT = 8  # fewer clusters are dates, sites or treatments, unless their rows are near-identical
_MIN_ENRICHMENT = 3  # observed over expected neighbour pairs that share a label
_MAX_GAP_SCORE = 5.0  # clips the scores in a mean, so that a few isolated sets cannot decide it
_DIAMETER_TOLERANCE = 1.5  # a set of k + 1 rows may be wider than the median set by this fraction, divided by k
_MAX_EDGE_DIAMETERS = 2  # from a set to a row that is in no other, in diameters of the median set
_MAX_RELATIVE_DIAMETER = 0.05  # of a near-identical set, as a fraction of the RMS distance between all rows
# The variance of the readings within samples, as a fraction of their total variance:
_MAX_SIMILAR_READING_VARIANCE = 0.1  # allows for the error of a meter that is read again for each scan
_MAX_EQUAL_READING_VARIANCE = 0.01


class _NeighbourGraph(NamedTuple):
    """Each row's nearest other rows, in order of distance."""

    indices: np.ndarray  # (row, rank)
    distances: np.ndarray  # (row, rank), as fractions of the RMS distance between all rows


class _Links(NamedTuple):
    pairs: np.ndarray  # (pair, 2)
    evidence: float  # the sum of the gap scores behind them


_NO_LINKS = _Links(np.empty((0, 2), int), 0)


class ReplicateDetector:
    """Finds the replicates among a table's rows. Its results do not depend on the order of the rows.

    Parameters
    ----------
    reflectance : ndarray of shape (band, row)
        Finite reflectance, in order of wavelength.
    readings : ndarray of shape (row,)
        The finite target values.
    """

    def __init__(self, reflectance: np.ndarray, readings: np.ndarray) -> None:
        bins = np.array_split(reflectance, min(len(reflectance), _MAX_BIN_COUNT))
        spectra = np.column_stack([bands.mean(axis=0, dtype=float) for bands in bins])
        # Sorts the rows into a canonical order. Exact copies count once, since a zero distance has no gap score.
        order = np.argsort(readings, kind="stable")
        spectra, first_indices = np.unique(spectra[order], axis=0, return_index=True)
        self._row_indices = order[first_indices]
        self._readings = (readings[self._row_indices] - readings.mean()) / (readings.std() or 1)
        self._spectral_graphs: list[_NeighbourGraph] = []
        self._joint_graphs: list[_NeighbourGraph] = []
        if len(spectra) < MIN_SAMPLE_COUNT:
            return
        # The three views suit additive noise, multiplicative noise, and a brightness that differs between scans.
        logarithms = np.log(np.maximum(spectra, 0) + _LOG_OFFSET)
        for view in (spectra, logarithms, logarithms - logarithms.mean(axis=1, keepdims=True)):
            points = _whiten(view)
            if np.ptp(points) > 0:
                self._spectral_graphs.append(_build_graph(points))
                self._joint_graphs.append(_build_graph(np.column_stack([points, _READING_WEIGHT * self._readings])))

    def is_replicate_partition(self, labels: np.ndarray, groups: np.ndarray, *, strict: bool) -> bool:
        """Test whether rows that share a label are replicates which `groups` would separate.

        Their readings must agree. They must also be each other's nearest neighbours far more often than rows of the
        labels with the next lower and higher reading, since equal chlorophyll alone makes spectra alike.

        Parameters
        ----------
        labels, groups : ndarray of shape (row,)
            Integer codes of the partition to test, and of the rows that are already kept together.
        strict : bool
            Require readings that are almost equal, and not only similar.
        """
        _, codes, sizes = np.unique(labels[self._row_indices], return_inverse=True, return_counts=True)
        if not MIN_SAMPLE_COUNT <= len(sizes) < len(codes):
            return False
        means = np.bincount(codes, self._readings) / sizes
        variance = np.sum((self._readings - means[codes]) ** 2) / (len(codes) - len(sizes))
        if variance > (_MAX_EQUAL_READING_VARIANCE if strict else _MAX_SIMILAR_READING_VARIANCE):
            return False
        order = np.argsort(means, kind="stable")
        ranks = np.argsort(order)[codes]
        padded_sizes = np.pad(sizes[order], 1)
        weights = (sizes[codes] - 1) / (padded_sizes[ranks] + padded_sizes[ranks + 2])
        for graph in self._spectral_graphs:
            nearest = graph.indices[:, 0]
            is_separated = groups[self._row_indices] != groups[self._row_indices[nearest]]
            # Two rows that are each other's nearest neighbour are one observation.
            counts = is_separated * np.where(nearest[nearest] == np.arange(len(nearest)), 0.5, 1)
            observed = counts[ranks == ranks[nearest]].sum()
            expected = 1 + (counts * weights)[np.abs(ranks - ranks[nearest]) == 1].sum()
            if observed >= _MIN_ENRICHMENT * expected and poisson.sf(observed - 1, expected) < _SIGNIFICANCE_LEVEL:
                return True
        return False

    def find_near_identical_pairs(self, *, strict: bool) -> np.ndarray:
        """Find rows that are far closer together than independent rows do.

        Parameters
        ----------
        strict : bool
            Accept only sets whose diameter is negligible. Otherwise a wider set counts if its readings agree.

        Returns
        -------
        ndarray of shape (pair, 2)
            Row indices. Each connected component of these pairs is one set of replicates.
        """
        pairs = self._link_sets(self._spectral_graphs + self._joint_graphs, strict)
        # Coarsely rounded reflectance is on a lattice, whose gaps chain most of a large table into one component.
        components = label_components(pairs, len(self._row_indices))
        is_sample = np.bincount(components) <= len(self._row_indices) / 2
        return np.asarray(self._row_indices[pairs[is_sample[components[pairs[:, 0]]]]])

    def _link_sets(self, graphs: list[_NeighbourGraph], strict: bool) -> np.ndarray:
        """Return the pairs that the clearest of `graphs` shows. A view that amplifies noise merges similar samples."""
        isolated_sets = [_NO_LINKS]
        modal_sets = [_NO_LINKS]
        for graph in graphs:
            is_plausible = graph.distances[:, :-1] <= _MAX_RELATIVE_DIAMETER
            if not strict:
                is_plausible |= self._find_agreeing_neighbourhoods(graph)
            scores = np.where(is_plausible, _compute_gap_scores(graph), 0)
            isolated_sets.append(_link_isolated_sets(graph, scores))
            modal_sets.append(_link_sets_of_modal_size(graph, scores))
        return np.concatenate([max(links, key=attrgetter("evidence")).pairs for links in (isolated_sets, modal_sets)])

    def _find_agreeing_neighbourhoods(self, graph: _NeighbourGraph) -> np.ndarray:
        """Return whether each row's reading agrees with its neighbours' up to each rank, as (row, rank)."""
        differences = self._readings[graph.indices[:, :-1]] - self._readings[:, None]
        ranks = np.arange(1, differences.shape[1] + 1)
        variances = np.cumsum(differences**2 / 2, axis=1) / ranks
        return np.asarray(
            (variances <= _MAX_SIMILAR_READING_VARIANCE) & (MIN_SAMPLE_COUNT * (ranks + 1) <= len(differences))
        )


def label_components(pairs: np.ndarray, row_count: int) -> np.ndarray:
    """Return each row's connected component, as (row,), in the graph whose edges are `pairs`, of shape (pair, 2)."""
    edges = coo_array((np.ones(len(pairs)), (pairs[:, 0], pairs[:, 1])), shape=(row_count, row_count))
    return np.asarray(connected_components(edges, directed=False)[1], int)


def _whiten(spectra: np.ndarray) -> np.ndarray:
    """Return the leading principal components of (row, band), with the weak ones not fully scaled up."""
    centred = spectra - spectra.mean(axis=0)
    variances, axes = np.linalg.eigh(centred.T @ centred / len(centred))
    scales = np.sqrt(variances[-_COMPONENT_COUNT:] + _VARIANCE_FLOOR * variances.sum() + _MIN_DISTANCE**2)
    return np.asarray(centred @ axes[:, -_COMPONENT_COUNT:] / scales)


def _build_graph(points: np.ndarray) -> _NeighbourGraph:
    neighbour_count = min(_NEIGHBOUR_COUNT, len(points) // 2)
    tolerance = 0 if len(points) <= _MAX_EXACT_ROW_COUNT else 1
    distances, indices = KDTree(points).query(points, neighbour_count + 1, eps=tolerance)
    rms_distance = max(np.sqrt(2 * points.var(axis=0).sum()), _MIN_DISTANCE)
    return _NeighbourGraph(indices[:, 1:], np.maximum(distances[:, 1:], _MIN_DISTANCE) / rms_distance)


def _compute_gap_scores(graph: _NeighbourGraph) -> np.ndarray:
    """Return the gap score after each neighbour, as (row, rank). The farther half of the ranks gives the dimension."""
    log_ratios = np.diff(np.log(graph.distances), axis=1)
    log_ratios *= np.arange(1, log_ratios.shape[1] + 1)
    return np.asarray(log_ratios / max(log_ratios[:, log_ratios.shape[1] // 2 :].mean(), _MIN_DISTANCE))


def _link_isolated_sets(graph: _NeighbourGraph, scores: np.ndarray) -> _Links:
    """Link the rows of sets of any size whose gap is significant, by the Benjamini-Hochberg procedure."""
    row_scores = scores.max(axis=1)
    descending = np.sort(row_scores)[::-1]
    discovery_counts = np.arange(1, len(descending) + 1)
    is_significant = descending >= np.log(scores.size / (_SIGNIFICANCE_LEVEL * discovery_counts))
    if not is_significant.any():
        return _NO_LINKS
    is_isolated = row_scores >= descending[is_significant].min()
    is_inside = np.arange(scores.shape[1]) <= scores.argmax(axis=1)[:, None]
    return _Links(_list_mutual_pairs(graph, is_inside & is_isolated[:, None]), row_scores[is_isolated].sum())


def _link_sets_of_modal_size(graph: _NeighbourGraph, scores: np.ndarray) -> _Links:
    """Link the rows of sets of one common size, whose gaps are significant together though not singly."""
    set_counts = len(scores) / np.arange(2, scores.shape[1] + 2)
    mean_scores = np.minimum(scores, _MAX_GAP_SCORE).mean(axis=0)
    is_significant = gamma.sf(set_counts * mean_scores, set_counts) < _SIGNIFICANCE_LEVEL
    if not is_significant.any():
        return _NO_LINKS
    rank = int(np.where(is_significant, mean_scores, 0).argmax())
    diameter = np.median(graph.distances[scores[:, rank] >= mean_scores[rank], rank])
    max_distance = diameter * (1 + _DIAMETER_TOLERANCE / (rank + 1))
    pairs = _list_mutual_pairs(graph, graph.distances[:, : rank + 1] <= max_distance)
    # A noisy scan at the edge of its set is not among the nearest neighbours of any other.
    is_unlinked = ~np.isin(np.arange(len(scores)), pairs)
    rows = np.flatnonzero(is_unlinked & (graph.distances[:, 0] <= _MAX_EDGE_DIAMETERS * diameter))
    return _Links(np.vstack([pairs, np.column_stack([rows, graph.indices[rows, 0]])]), scores[:, rank].sum())


def _list_mutual_pairs(graph: _NeighbourGraph, is_selected: np.ndarray) -> np.ndarray:
    """Return the pairs of rows that select each other in `is_selected`, of shape (row, rank)."""
    rows, ranks = np.nonzero(is_selected)
    neighbours = graph.indices[rows, ranks]
    row_count = len(is_selected)
    is_mutual = np.isin(rows * row_count + neighbours, neighbours * row_count + rows)
    return np.column_stack([rows, neighbours])[is_mutual & (rows < neighbours)]
