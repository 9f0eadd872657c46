"""Exhaustive search for the bands or textures that make an index correlate best with the target."""

import ast
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from edge_runtime.features.formula import Channel, parse_formula

_MIN_DENOMINATOR_RATIO = 0.02  # of a denominator's smallest magnitude to its mean; below it an index is near-singular
_MIN_RELATIVE_DEVIATION = 1e-5  # an index that varies less is constant up to float32 rounding
_VALUES_PER_BLOCK = 100_000  # keeps the temporary arrays in cache


@dataclass(frozen=True)
class IndexSearchResult:
    """The absolute Pearson correlations, with one axis per symbol. NaN marks an undefined or near-singular index."""

    symbols: tuple[Channel, ...]
    abs_correlations: np.ndarray

    @property
    def best_indices(self) -> tuple[int, ...] | None:
        """The best candidate's index for each symbol, or None if every combination is NaN."""
        if np.isnan(self.abs_correlations).all():
            return None
        return tuple(int(i) for i in np.unravel_index(np.nanargmax(self.abs_correlations), self.abs_correlations.shape))


def search_index_bands(
    formula: str, candidate_values: Mapping[Channel, np.ndarray], y: np.ndarray
) -> IndexSearchResult:
    """Correlate an index with the target for every combination of candidates.

    Parameters
    ----------
    formula : str
        The index, such as ``(nir - red) / (nir + red)``.
    candidate_values : mapping of Channel to ndarray of shape (candidate_count, row_count)
        The candidates for each symbol of `formula`.
    y : ndarray of shape (row_count,)

    Returns
    -------
    IndexSearchResult
        Its axes are in the order of `candidate_values`.
    """
    index_formula = parse_formula(formula)
    divisions = (
        node for node in ast.walk(ast.parse(formula)) if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div)
    )
    divisors = [node.right for node in divisions if not isinstance(node.right, ast.Constant)]
    denominators = [parse_formula(ast.unparse(divisor)) for divisor in divisors]
    symbols = tuple(candidate_values)
    shape = tuple(len(candidate_values[symbol]) for symbol in symbols)
    target = ((y - y.mean()) / (np.linalg.norm(y - y.mean()) or 1)).astype(np.float32)
    # The trailing axes are broadcast together, as many as stay in cache; the leading ones are looped over.
    looped_axis_count = next(
        n for n in range(len(shape)) if math.prod(shape[n:]) * len(y) <= _VALUES_PER_BLOCK or n == len(shape) - 1
    )
    abs_correlations = np.empty(shape)
    for leading_indices in itertools.product(*map(range, shape[:looped_axis_count])):
        values = {symbol: candidate_values[symbol][i] for symbol, i in zip(symbols, leading_indices, strict=False)}
        for axis, symbol in enumerate(symbols[looped_axis_count:], looped_axis_count):
            values[symbol] = candidate_values[symbol].reshape(shape[axis], *[1] * (len(shape) - 1 - axis), len(y))
        with np.errstate(all="ignore"):
            index_values = index_formula.compute_values(values)
            centred = index_values - index_values.mean(axis=-1, keepdims=True)
            norms = np.sqrt(np.einsum("...i,...i", centred, centred))
            is_valid = norms > _MIN_RELATIVE_DEVIATION * np.abs(index_values[..., 0]) * math.sqrt(len(y))
            for denominator in denominators:
                denominator_values = denominator.compute_values(values)
                margin = _MIN_DENOMINATOR_RATIO * denominator_values.mean(axis=-1)
                is_valid = is_valid & np.where(
                    margin > 0, denominator_values.min(axis=-1) > margin, denominator_values.max(axis=-1) < margin
                )
            abs_correlations[leading_indices] = np.where(is_valid, np.abs(centred @ target) / norms, np.nan)
    return IndexSearchResult(symbols, abs_correlations)
