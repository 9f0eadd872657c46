"""Exact best-subset least squares, by branch and bound."""

from typing import ClassVar

import numpy as np

from edge_runtime.core.jit import compile_allocating_kernel
from trainer.learners.constraints import BOOLEAN, Constraints, require_integer
from trainer.selection.base import Selector, standardise_columns
from trainer.selection.stepwise import COLLINEARITY_TOLERANCE, compute_forward_order

MAX_COLUMN_COUNT = 45  # an exact search of more columns would take hours
_MIN_ERROR = 1e-12  # as a fraction of the target's variance; a closer fit is rounding error
_MIN_PIVOT = 1e-13  # as a fraction of a column's variance


class BestSubset(Selector):
    """Select the least-squares subset with the lowest Bayesian information criterion (BIC).

    The search is exact. With more than 45 columns it would take hours, so forward selection first picks 45, and `note_`
    says so.

    Parameters
    ----------
    max_features : int
        The maximum size of the subset.
    each_size : bool
        Whether `path_` and `steps_` describe the best subset of every size, which takes longer.

    Examples
    --------
    >>> from spadmap.train import BestSubset
    >>> x = np.random.default_rng(0).normal(size=(60, 12))
    >>> y = 2 * x[:, 3] - 2 * x[:, 7] + np.random.default_rng(1).normal(0, 0.1, 60)
    >>> BestSubset(2).fit(x, y).get_support(indices=True).tolist()
    [3, 7]
    """

    _parameter_constraints: ClassVar[Constraints] = {
        "max_features": require_integer(1),
        "each_size": BOOLEAN,
    }

    def __init__(self, max_features: int = 9, *, each_size: bool = False) -> None:
        self.max_features = max_features
        self.each_size = each_size

    def _select_columns(self, x: np.ndarray, y: np.ndarray, groups: np.ndarray) -> np.ndarray:
        # With the strongest columns first, the bound prunes soonest.
        forward_order, _ = compute_forward_order(x, y, MAX_COLUMN_COUNT)
        order = np.array(list(dict.fromkeys([*forward_order, *range(x.shape[1])]))[:MAX_COLUMN_COUNT])
        if x.shape[1] > MAX_COLUMN_COUNT:
            self.note_ = (
                f"best subset searched the {MAX_COLUMN_COUNT} of {x.shape[1]} features "
                "that forward selection ranks first"
            )
        standardised = standardise_columns(np.column_stack([x[:, order], y]))
        row_count = len(y)
        products = standardised.T @ standardised / row_count
        max_size = max(1, min(self.max_features, row_count - 3, len(order)))
        best_subset = order[_search_subsets(products, max_size, row_count ** (1 / row_count))]
        subsets = (
            [order[_search_subsets(products, size, 1.0)] for size in range(1, max_size + 1)]
            if self.each_size
            else [best_subset]
        )
        for size, subset in {len(subset): subset for subset in subsets}.items():
            _, unexplained_fractions = compute_forward_order(x[:, subset], y, size)
            unexplained = max(unexplained_fractions[-1], _MIN_ERROR)
            adjusted_r2 = 1 - unexplained * (row_count - 1) / (row_count - size - 1)
            bic = row_count * np.log(unexplained) + size * np.log(row_count)
            self.path_.append((size, float(np.sqrt(unexplained) * y.std())))
            self.steps_.append({"features": size, "adjusted R2": adjusted_r2, "BIC": float(bic)})
        return best_subset


@compile_allocating_kernel
def _eliminate_column(source: np.ndarray, column: int, target: np.ndarray) -> None:
    """Write to `target` the upper triangle of the later columns' cross-products, with `column` projected out."""
    pivots = source[column]
    inverse = 1 / source[column, column]
    for i in range(column + 1, len(source)):
        factor = pivots[i] * inverse
        source_row = source[i, i:]
        target_row = target[i, i:]
        pivot = pivots[i:]
        for j in range(len(target_row)):
            target_row[j] = source_row[j] - factor * pivot[j]


@compile_allocating_kernel
def _fill_error_bounds(products: np.ndarray, first_column: int, workspace: np.ndarray, bounds: np.ndarray) -> None:
    """Set ``bounds[c]`` to the error of all columns from ``c`` on, which is a lower bound for their subsets."""
    target_index = len(products) - 1
    column_count = target_index - first_column
    reversed_products = workspace[target_index - column_count :, target_index - column_count :]
    for i in range(column_count):
        for j in range(i, column_count):
            reversed_products[i, j] = products[target_index - 1 - j, target_index - 1 - i]
        reversed_products[i, column_count] = products[target_index - 1 - i, target_index]
    reversed_products[column_count, column_count] = products[target_index, target_index]
    for i in range(column_count):
        if reversed_products[i, i] > _MIN_PIVOT:
            _eliminate_column(workspace, target_index - column_count + i, workspace)
        bounds[target_index - 1 - i] = reversed_products[column_count, column_count]


@compile_allocating_kernel
def _find_best_last_column(residuals: np.ndarray, column: int, error: float) -> tuple[int, float]:
    """Return the best column to follow `column`, and the resulting error. The last level needs no projected matrix."""
    target_index = len(residuals) - 1
    inverse = 1 / residuals[column, column]
    best_column = column
    gain = 0.0
    for next_column in range(column + 1, target_index):
        variance = residuals[next_column, next_column] - residuals[column, next_column] ** 2 * inverse
        covariance = (
            residuals[next_column, target_index]
            - residuals[column, next_column] * residuals[column, target_index] * inverse
        )
        if variance > COLLINEARITY_TOLERANCE and covariance * covariance > gain * variance:
            best_column = next_column
            gain = covariance * covariance / variance
    return best_column, error - gain


@compile_allocating_kernel
def _search_subsets(products: np.ndarray, max_size: int, size_penalty: float) -> np.ndarray:
    """Return the subset that minimises ``error * size_penalty ** size``, by depth-first branch and bound.

    `products` has the cross-products of the standardised columns, with the target last. A `size_penalty` of
    ``n ** (1 / n)`` for n rows orders subsets as BIC does.
    """
    target_index = len(products) - 1
    levels = np.empty((max_size + 1, target_index + 1, target_index + 1))
    workspace = np.empty((target_index + 1, target_index + 1))
    bounds = np.zeros((max_size + 1, target_index))
    path = np.full(max_size + 1, -1)
    penalties = size_penalty ** np.arange(max_size + 2)
    best_subset: np.ndarray = np.zeros(1, np.int64)
    levels[0] = products
    best_cost = np.inf
    depth = 0
    _fill_error_bounds(products, 0, workspace, bounds[0])
    while depth >= 0:
        path[depth] += 1
        column = path[depth]
        residuals = levels[depth]
        if column == target_index or max(bounds[depth, column], _MIN_ERROR) * penalties[depth + 1] >= best_cost:
            depth -= 1
            continue
        if residuals[column, column] <= COLLINEARITY_TOLERANCE:
            continue
        error = residuals[target_index, target_index] - residuals[column, target_index] ** 2 / residuals[column, column]
        if max(error, _MIN_ERROR) * penalties[depth + 1] < best_cost:
            best_cost = max(error, _MIN_ERROR) * penalties[depth + 1]
            best_subset = path[: depth + 1].copy()
        if depth + 1 == max_size or max(bounds[depth, column], _MIN_ERROR) * penalties[depth + 2] >= best_cost:
            continue
        if depth + 2 == max_size:
            next_column, error = _find_best_last_column(residuals, column, error)
            if max(error, _MIN_ERROR) * penalties[max_size] < best_cost:
                path[depth + 1] = next_column
                best_cost = max(error, _MIN_ERROR) * penalties[max_size]
                best_subset = path[:max_size].copy()
            continue
        _eliminate_column(residuals, column, levels[depth + 1])
        depth += 1
        path[depth] = column
        if depth + 3 <= max_size:
            _fill_error_bounds(levels[depth], column + 1, workspace, bounds[depth])
        else:  # this near the leaves, a new bound costs more than it saves
            bounds[depth] = bounds[depth - 1, column]
    return best_subset
