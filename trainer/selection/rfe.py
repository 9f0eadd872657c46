"""Recursive feature elimination with a random forest, as in the pear paper."""

from typing import ClassVar

import numpy as np

from trainer.learners.constraints import FRACTION, Constraints, require_integer
from trainer.learners.fast_trees import draw_bootstrap_counts, grow_forest
from trainer.learners.split_search import RankedFeatures, TreeParams
from trainer.selection.base import Selector

_MAX_TREE_DEPTH = 30
_MAX_NODE_FEATURE_COUNT = 30  # bounds the cost of a node on a wide spectrum


class RFE(Selector):
    """Select features by recursive elimination with a random forest.

    The least important columns are removed step by step. Importances are those of the first forest, on all columns,
    since among few columns one would get nearly all of it. Trees draw whole groups, so the out-of-bag errors in `path_`
    are of unseen groups.

    Parameters
    ----------
    importance : float
        The fraction of the total importance that the selected columns must have.
    trees : int
        The number of trees in each forest.
    step : float
        The fraction of the remaining columns to remove at each step. At least one is removed.
    random_state : int
        The seed of the forests.

    References
    ----------
    Guyon et al. (2002). Machine Learning 46, 389-422. doi:10.1023/A:1012487302797

    Examples
    --------
    >>> from spadmap.train import RFE
    >>> x = np.random.default_rng(0).normal(size=(60, 12))
    >>> y = 2 * x[:, 3] - 2 * x[:, 7] + np.random.default_rng(1).normal(0, 0.1, 60)
    >>> RFE(importance=0.5).fit(x, y).support_[[0, 3, 7]].tolist()
    [False, True, True]
    """

    _parameter_constraints: ClassVar[Constraints] = {
        "importance": FRACTION,
        "trees": require_integer(1),
        "step": FRACTION,
        "random_state": require_integer(0),
    }

    def __init__(self, *, importance: float = 0.9, trees: int = 100, step: float = 0.1, random_state: int = 0) -> None:
        self.importance = importance
        self.trees = trees
        self.step = step
        self.random_state = random_state

    def _select_columns(self, x: np.ndarray, y: np.ndarray, groups: np.ndarray) -> np.ndarray:
        ranked_features = RankedFeatures.from_rows(x, x[:0])
        bootstrap_counts = draw_bootstrap_counts(groups, self.trees, self.random_state)
        is_out_of_bag = bootstrap_counts == 0
        is_scored = is_out_of_bag.any(axis=0)
        columns = np.arange(x.shape[1])
        subsets = []
        importances = None
        while len(columns):
            tree_params = TreeParams(
                max_depth=_MAX_TREE_DEPTH,
                min_samples_split=5,
                min_samples_leaf=2,
                max_features=max(1, min(len(columns) // 3, _MAX_NODE_FEATURE_COUNT)),
            )
            forest = grow_forest(ranked_features, y, bootstrap_counts, columns, tree_params, self.random_state)
            predictions = forest.predict_by_tree(self.trees)
            gains = forest.gains
            errors = (predictions * is_out_of_bag).sum(axis=0)[is_scored] / is_out_of_bag.sum(axis=0)[is_scored] - y[
                is_scored
            ]
            columns = columns[np.argsort(-gains[columns], kind="stable")]
            subsets.append(columns)
            if importances is None:
                importances = gains / (gains.sum() or 1)
            self.path_.append((len(columns), float(np.sqrt(np.mean(errors**2))) if len(errors) else float(y.std())))
            columns = columns[: -max(1, int(self.step * len(columns)))]
        assert importances is not None
        # The last to be removed come first.
        ranking = np.array(list(dict.fromkeys(np.concatenate(subsets[::-1]).tolist())))
        self.importances_ = dict(zip(ranking.tolist(), importances[ranking].tolist(), strict=True))
        return ranking[: 1 + np.searchsorted(np.cumsum(importances[ranking]), self.importance)]
