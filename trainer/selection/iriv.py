"""Iteratively retaining informative variables (Yun et al. 2014)."""

from typing import ClassVar

import numpy as np
from scipy.stats import mannwhitneyu

from trainer.learners.constraints import POSITIVE_NUMBER, SEED, Constraints, require_integer
from trainer.selection.base import Selector
from trainer.selection.pls_scores import PlsSubsetScorer

# (minimum column count, number of random subsets in a round)
_SUBSET_COUNTS = ((500, 500), (300, 300), (100, 200), (50, 100), (10, 50), (0, 20))
IRIV_CATEGORIES = ("strongly informative", "weakly informative", "uninformative", "interfering")
_MIN_ROUND_COLUMN_COUNT = 7  # with fewer, a matrix with two ones in every row can hardly be drawn
_SIGNIFICANCE_LEVEL = 0.05  # of the Mann-Whitney U test


class IRIV(Selector):
    """Select features by iteratively retaining informative variables [Yun2014]_.

    Each round drops the columns whose presence raises the mean PLS error of random subsets. Backward elimination
    follows.

    Parameters
    ----------
    components : int
        The maximum number of PLS components.
    folds : int
        The number of folds that score each subset.
    effort : float
        Scales the number of random subsets.
    max_rounds : int
        The maximum number of rounds.
    random_state : int
        The seed of the random subsets.

    Attributes
    ----------
    rounds_ : list of tuple
        Each round's counts of strongly informative, weakly informative, uninformative and interfering columns.

    References
    ----------
    .. [Yun2014] Yun et al. (2014). Analytica Chimica Acta 807, 36-43. doi:10.1016/j.aca.2013.11.032

    Examples
    --------
    >>> from spadmap.train import IRIV
    >>> x = np.random.default_rng(0).normal(size=(60, 12))
    >>> y = 2 * x[:, 3] - 2 * x[:, 7] + np.random.default_rng(1).normal(0, 0.1, 60)
    >>> IRIV(components=2, effort=0.3).fit(x, y).get_support(indices=True).tolist()
    [3, 7]
    """

    _parameter_constraints: ClassVar[Constraints] = {
        "components": require_integer(1),
        "folds": require_integer(2),
        "effort": POSITIVE_NUMBER,
        "max_rounds": require_integer(0),
        "random_state": SEED,
    }

    def __init__(
        self, *, components: int = 10, folds: int = 5, effort: float = 1.0, max_rounds: int = 100, random_state: int = 0
    ) -> None:
        self.components = components
        self.folds = folds
        self.effort = effort
        self.max_rounds = max_rounds
        self.random_state = random_state

    def _select_columns(self, x: np.ndarray, y: np.ndarray, groups: np.ndarray) -> np.ndarray:
        rng = np.random.default_rng(self.random_state)
        scorer = PlsSubsetScorer(x, y, groups, self.folds)
        columns = np.arange(x.shape[1])
        errors = scorer.compute_rmse_by_component_count(columns, self.components)
        component_count = int(errors.argmin()) + 1
        self.path_ = [(len(columns), float(errors.min()))]
        self.rounds_: list[tuple[int, ...]] = []
        while len(columns) >= _MIN_ROUND_COLUMN_COUNT and len(self.rounds_) < self.max_rounds:
            gains, is_significant = self._run_round(scorer, columns, component_count, rng)
            is_informative = gains >= 0
            category_masks = (
                is_informative & is_significant,
                is_informative & ~is_significant,
                ~is_informative & ~is_significant,
                ~is_informative & is_significant,
            )
            self.rounds_.append(tuple(int(mask.sum()) for mask in category_masks))
            self.steps_.append({"features": len(columns)} | dict(zip(IRIV_CATEGORIES, self.rounds_[-1], strict=True)))
            if is_informative.all():
                break
            columns = columns[is_informative] if is_informative.any() else columns[[gains.argmax()]]
            self.path_.append((len(columns), scorer.score_subset(columns, component_count)))
        while len(columns) > 1:
            current_error, errors_without = scorer.score_toggled_subsets(columns, columns, component_count)
            if errors_without.min() > current_error:
                break
            columns = np.delete(columns, errors_without.argmin())
            self.path_.append((len(columns), float(errors_without.min())))
        return columns

    def _run_round(
        self, scorer: PlsSubsetScorer, columns: np.ndarray, component_count: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return how much each of `columns` lowers the mean error, and whether that is significant."""
        base_count = next(count for min_column_count, count in _SUBSET_COUNTS if len(columns) >= min_column_count)
        subset_count = 2 * max(5, round(base_count * self.effort / 2))
        # Each column is in exactly half of the subsets.
        balanced_matrix = np.tile(np.arange(subset_count)[:, None] % 2 == 0, len(columns))
        inclusion_matrix = rng.permuted(balanced_matrix, axis=0)
        while inclusion_matrix.sum(axis=1).min() < 2:
            inclusion_matrix = rng.permuted(balanced_matrix, axis=0)
        results = [scorer.score_toggled_subsets(columns[row], columns, component_count) for row in inclusion_matrix]
        subset_errors = np.array([error for error, _ in results])[:, None]
        toggled_errors = np.array([errors for _, errors in results])
        errors_with = np.where(inclusion_matrix, subset_errors, toggled_errors)
        errors_without = np.where(inclusion_matrix, toggled_errors, subset_errors)
        p_values = mannwhitneyu(errors_without, errors_with, method="asymptotic").pvalue
        return (errors_without - errors_with).mean(axis=0), p_values < _SIGNIFICANCE_LEVEL
