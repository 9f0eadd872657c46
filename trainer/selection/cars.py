"""Competitive adaptive reweighted sampling (Li et al. 2009), and its stability and simplified forms."""

import math
from typing import ClassVar, Literal

import numpy as np

from trainer.learners.constraints import BOOLEAN, SEED, Constraints, require_integer, require_option
from trainer.learners.pls import compute_column_scales, solve_pls_path
from trainer.selection.base import Selector
from trainer.selection.pls_scores import PlsSubsetScorer

# The fraction of the rows in each Monte Carlo sample:
_ORIGINAL_SAMPLE_FRACTION = 0.9
_STABILITY_SAMPLE_FRACTION = 0.8


class CARS(Selector):
    """Select features by competitive adaptive reweighted sampling.

    The set of columns shrinks along an exponential decay, keeping those with large PLS coefficients. The subset with
    the lowest cross-validated RMSE is selected.

    Parameters
    ----------
    variant : {"original", "stability", "simplified"}
        "original" follows [Li2009]_. "stability" is sCARS [Zheng2012]_, which weights a column by ``|mean| / SD``
        of its coefficient. "simplified" uses all rows and draws nothing at random.
    runs : int
        The number of subsets along the decay.
    components : int
        The maximum number of PLS components.
    folds : int
        The number of folds that score each subset.
    scale : bool
        Whether to standardise the columns.
    stability_fits : int
        The number of row samples per run, for "stability".
    random_state : int
        The seed of the sampling.

    References
    ----------
    .. [Li2009] Li et al. (2009). Analytica Chimica Acta 648(1), 77-84. doi:10.1016/j.aca.2009.06.046
    .. [Zheng2012] Zheng et al. (2012). Chemometrics and Intelligent Laboratory Systems 112, 48-54.
       doi:10.1016/j.chemolab.2012.01.002

    Examples
    --------
    >>> from spadmap.train import CARS
    >>> x = np.random.default_rng(0).normal(size=(60, 12))
    >>> y = 2 * x[:, 3] - 2 * x[:, 7] + np.random.default_rng(1).normal(0, 0.1, 60)
    >>> CARS(components=2).fit(x, y).get_support(indices=True).tolist()
    [3, 7]
    """

    _parameter_constraints: ClassVar[Constraints] = {
        "variant": require_option("original", "stability", "simplified"),
        "runs": require_integer(2),
        "components": require_integer(1),
        "folds": require_integer(2),
        "scale": BOOLEAN,
        "stability_fits": require_integer(2),
        "random_state": SEED,
    }

    def __init__(
        self,
        variant: Literal["original", "stability", "simplified"] = "original",
        *,
        runs: int = 50,
        components: int = 10,
        folds: int = 5,
        scale: bool = False,
        stability_fits: int = 20,
        random_state: int = 0,
    ) -> None:
        self.variant = variant
        self.runs = runs
        self.components = components
        self.folds = folds
        self.scale = scale
        self.stability_fits = stability_fits
        self.random_state = random_state

    def _select_columns(self, x: np.ndarray, y: np.ndarray, groups: np.ndarray) -> np.ndarray:
        rng = np.random.default_rng(self.random_state)
        column_count = x.shape[1]
        decay = math.log(column_count / 2) / (self.runs - 1)
        column_scales = compute_column_scales(x) if self.scale else np.ones(column_count)
        rows = np.column_stack([(x - x.mean(axis=0)) / column_scales, y - y.mean()])
        products = rows.T @ rows
        subsets = [np.arange(column_count)]
        for run in range(1, self.runs):
            weights = self._compute_weights(rows, products, rng)
            if self.variant != "stability":
                weights = weights / column_scales[subsets[-1]]
            retained_count = math.floor(column_count * math.exp(-decay * run) + 0.5)
            top_indices = np.argsort(-weights, kind="stable")[:retained_count]
            if self.variant != "simplified" and weights[top_indices].sum() > 0:
                cumulative_weights = np.cumsum(weights[top_indices])
                top_indices = top_indices[
                    np.searchsorted(cumulative_weights / cumulative_weights[-1], rng.random(column_count), "right")
                ]
            retained_indices = np.flatnonzero(np.bincount(top_indices))
            subsets.append(subsets[-1][retained_indices])
            retained_indices = np.append(retained_indices, -1)  # the target
            rows = rows.take(retained_indices, axis=1)
            products = products.take(retained_indices, axis=0).take(retained_indices, axis=1)
        scorer = PlsSubsetScorer(x, y, groups, self.folds, self.scale)
        self.path_ = [(len(subset), scorer.score_subset(subset, self.components)) for subset in subsets]
        return subsets[int(np.argmin([error for _, error in self.path_]))]

    def _compute_weights(self, rows: np.ndarray, products: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if self.variant == "stability":
            coefficients = np.array(
                [
                    self._fit_row_sample(rows, products, _STABILITY_SAMPLE_FRACTION, rng)
                    for _ in range(self.stability_fits)
                ]
            )
            return np.abs(coefficients.mean(axis=0)) / (coefficients.std(axis=0, ddof=1) + 1e-30)
        sample_fraction = 1.0 if self.variant == "simplified" else _ORIGINAL_SAMPLE_FRACTION
        return np.abs(self._fit_row_sample(rows, products, sample_fraction, rng))

    def _fit_row_sample(
        self, rows: np.ndarray, products: np.ndarray, sample_fraction: float, rng: np.random.Generator
    ) -> np.ndarray:
        """Return the PLS coefficients of a random sample of `rows`, by subtracting the others from `products`."""
        sample_size = math.floor(sample_fraction * len(rows))
        excluded_rows = rows[rng.permutation(len(rows))[sample_size:]]
        # The extra row re-centres the cross-products on the sample's mean.
        excluded_rows = np.vstack([excluded_rows, excluded_rows.sum(axis=0) / math.sqrt(sample_size)])
        sample_products = excluded_rows.T @ excluded_rows
        np.subtract(products, sample_products, out=sample_products)
        return solve_pls_path(sample_products, sample_products[-1, :-1], self.components)[-1]
