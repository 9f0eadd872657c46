"""Sparse linear least squares in which small groups of unknowns are eliminated by the Schur complement.

A group is a tie point's three coordinates, or a ground cell's reflectance. See Triggs et al. (2000), "Bundle
adjustment: a modern synthesis", section 6.1.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy  # it loads its subpackages on first use, so a single capture does not wait for them

_DAMPING = 1e-8  # keeps an unknown that no equation constrains at its current value


class Equations(NamedTuple):
    """Linear equations, each of which has the same number of unknowns. Arrays have one row for each equation.

    Attributes
    ----------
    residuals : ndarray of shape (equation, ...)
    weights : ndarray of shape (equation,)
        The reciprocal of each equation's standard error.
    columns, derivatives : ndarray of shape (equation, entry)
        The shared unknowns of each equation, and the residual's derivatives by them.
    groups : ndarray of shape (equation,), optional
        The group of each equation.
    group_derivatives : ndarray of shape (equation, group size), optional
    """

    residuals: np.ndarray
    weights: np.ndarray
    columns: np.ndarray
    derivatives: np.ndarray
    groups: np.ndarray | None = None
    group_derivatives: np.ndarray | None = None


class ReducedSystem:
    """The factorised normal equations of `equations`, with `unknown_count` shared unknowns and groups of unknowns."""

    def __init__(self, equations: Sequence[Equations], unknown_count: int, group_count: int, group_size: int) -> None:
        self._equations = equations
        information = np.tile(_DAMPING * np.eye(group_size), (group_count, 1, 1))
        for part in equations:
            if part.groups is not None and part.group_derivatives is not None:
                weighted = part.group_derivatives * part.weights[:, None]
                for row, column in np.ndindex(group_size, group_size):
                    products = weighted[:, row] * weighted[:, column]
                    information[:, row, column] += np.bincount(part.groups, products, group_count)
        # In these coordinates, the Jacobian of the groups has orthonormal columns.
        self._whitening = np.linalg.inv(np.linalg.cholesky(information))
        self._shared_jacobian = scipy.sparse.vstack(
            [_build_matrix(part.columns, part.derivatives * part.weights[:, None], unknown_count) for part in equations]
        )
        self._group_jacobian = scipy.sparse.vstack([self._build_group_jacobian(part) for part in equations])
        transposed = self._shared_jacobian.T.tocsr()
        self._coupling = transposed @ self._group_jacobian
        normal = transposed @ self._shared_jacobian - self._coupling @ self._coupling.T
        self._factor = scipy.sparse.linalg.splu(
            (normal + _DAMPING * scipy.sparse.eye_array(unknown_count)).tocsc(),
            permc_spec="MMD_AT_PLUS_A",
            diag_pivot_thresh=0,
            options={"SymmetricMode": True},
        )

    def _build_group_jacobian(self, part: Equations) -> scipy.sparse.csr_array:
        group_count, group_size, _ = self._whitening.shape
        if part.groups is None or part.group_derivatives is None:
            return scipy.sparse.csr_array((len(part.weights), group_count * group_size))
        values = np.einsum("eij,ej->ei", self._whitening[part.groups], part.group_derivatives * part.weights[:, None])
        columns = part.groups[:, None] * group_size + np.arange(group_size)
        return _build_matrix(columns, values, group_count * group_size)

    def compute_step(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the changes to the shared unknowns and to the groups that minimise the weighted residuals."""
        return self.solve_residuals(np.concatenate([(part.residuals.T * part.weights).T for part in self._equations]))

    def solve_residuals(self, weighted_residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As `compute_step`, for any residuals (equation, ...) in units of their standard errors."""
        group_gradient = self._group_jacobian.T @ weighted_residuals
        step = self._factor.solve(self._coupling @ group_gradient - self._shared_jacobian.T @ weighted_residuals)
        whitened = (-group_gradient - self._coupling.T @ step).reshape(*self._whitening.shape[:2], *step.shape[1:])
        return step, np.einsum("gji,gj...->gi...", self._whitening, whitened)


def compute_robust_weights(errors: np.ndarray, scale: float | np.ndarray) -> np.ndarray:
    """Return the factors on `Equations.weights` that give a Cauchy loss. An error of `scale` counts half."""
    return 1 / np.sqrt(1 + (errors / scale) ** 2)


def _build_matrix(columns: np.ndarray, values: np.ndarray, column_count: int) -> scipy.sparse.csr_array:
    row_starts = np.arange(0, values.size + 1, values.shape[1], dtype=np.int32)
    entries = (values.ravel(), columns.ravel().astype(np.int32), row_starts)
    return scipy.sparse.csr_array(entries, shape=(len(values), column_count))
