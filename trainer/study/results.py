"""The results of a study: the content of results.json and of the report."""

from typing import Any, Literal

from pydantic import Field

from edge_runtime.core.strict_model import StrictModel
from edge_runtime.features.feature_set import Feature
from edge_runtime.model.card import ValidationMetrics
from trainer.recipes.recipe import BudgetName
from trainer.study.scores import Scores


class SampleStatistics(StrictModel):
    """Statistics of the readings in one subset of the table, in the unit of the target.

    Attributes
    ----------
    part : str
        The name of the subset: all, training, hold-out, external, or a growth stage.
    rows : int
        The number of rows in the subset.
    """

    part: str
    rows: int
    minimum: float
    maximum: float
    mean: float
    sd: float


class RmseDifference(StrictModel):
    """The difference between two RMSEs on the same rows, in the unit of the target.

    Attributes
    ----------
    rmse : float
        The difference. A negative value favours the model that is compared with the reference.
    low, high : float or None
        Its 95 % confidence limits, or None if they cannot be computed.
    """

    rmse: float
    low: float | None
    high: float | None

    @property
    def is_better(self) -> bool:
        """Whether the whole confidence interval is below zero."""
        return self.high is not None and self.high < 0

    @property
    def is_worse(self) -> bool:
        """Whether the whole confidence interval is above zero."""
        return self.low is not None and self.low > 0

    @property
    def comparison_label(self) -> str:
        """The result of the comparison, as text for the report."""
        if self.low is None or self.high is None:
            return "not comparable"
        if self.is_worse:
            return "worse"
        return "better" if self.is_better else "no clear difference"


class LeaderboardRow(StrictModel):
    """The held-out results of one candidate, as one line of the leaderboard.

    Attributes
    ----------
    line : int
        The 1-based rank by held-out RMSE, which `export --line` takes.
    stage : int
        The 1-based number of the stage of model selection, which is not a growth stage.
    difference : RmseDifference
        This candidate's RMSE minus that of the exported one.
    inner_rmse : float
        The RMSE on the inner folds of the final fit.
    features : int
        The number of features that the final fit selected.
    selected : tuple of str
        The names of those features.
    settings : dict
        The tuned hyperparameters.
    stability : float or None
        The agreement between the feature selections of the runs.
    operations : int
        The estimated number of operations per pixel.
    wins : int
        The number of outer folds in which this candidate won.
    exported, headline : bool
        Whether this is the exported model, and whether it is the recipe's `Headline`.
    """

    line: int
    stage: int
    candidate: str
    scores: Scores
    difference: RmseDifference
    inner_rmse: float
    features: int
    selected: tuple[str, ...]
    settings: dict[str, dict[str, Any]]
    stability: float | None
    operations: int
    wins: int
    exported: bool
    headline: bool


class SearchComparison(StrictModel):
    """The comparison of one hyperparameter search with random search.

    Attributes
    ----------
    seeds : int
        The number of runs in which both searches were tried.
    lower_inner_rmse : float
        The fraction of trials in which this search reached the lower inner RMSE.
    difference : RmseDifference
        Its held-out RMSE minus that of random search.
    """

    search: str
    seeds: int
    lower_inner_rmse: float
    difference: RmseDifference


class Outlier(StrictModel):
    """A table row that was removed from at least one training set.

    Attributes
    ----------
    line : int
        The row's line number in the table file.
    name : str
        Its id, sample or name cell, or an empty string.
    share_of_runs : float
        The fraction of the runs with this row in their training set that removed it.
    """

    line: int
    name: str
    measured: float
    share_of_runs: float


class Winner(StrictModel):
    """The description of the exported model.

    Attributes
    ----------
    settings : dict
        The tuned hyperparameters.
    importance : dict of str to float
        By feature name, the RMS change in the predictions when that feature is permuted.
    stability : dict of str to float
        For each feature that any run selected, the fraction of the runs that did.
    """

    description: str
    settings: dict[str, dict[str, Any]]
    features: tuple[Feature, ...]
    importance: dict[str, float]
    stability: dict[str, float]


class HeldOutPrediction(StrictModel):
    """The prediction for one table row by a model that was not fitted to it.

    Attributes
    ----------
    line : int
        The row's line number in the table file.
    name : str
        Its id, sample or name cell, or an empty string.
    group, stage : str or None
        The labels of its group and its growth stage, if the study has them.
    fold : int or "external"
        The 1-based outer split that held the row out, or "external" for the external test set.
    """

    line: int
    name: str
    group: str | None
    stage: str | None
    fold: int | Literal["external"]
    measured: float
    predicted: float


class StageModel(StrictModel):
    """The comparison of one growth stage's model with the model of all stages.

    Attributes
    ----------
    path : str
        The model file, relative to the study's output directory.
    own, cross_stage : Scores
        The scores of the two models on this stage's held-out rows.
    """

    path: str
    description: str
    own: Scores
    cross_stage: Scores
    leaderboard: tuple[LeaderboardRow, ...]


class Curve(StrictModel):
    """A named series of (count, RMSE) points: a selector's path or a search's convergence."""

    name: str
    points: tuple[tuple[int, float], ...]
    is_random_search: bool = Field(default=False, exclude=True)  # for the chart; not in results.json


class StudyReport(StrictModel):
    """The results of a study, as stored in results.json. Errors are in `unit`. See docs/studies.md.

    Attributes
    ----------
    table, bands : str
        The table's file name, and a description of its bands.
    simulated : bool
        Whether the table was extracted from simulated data.
    verdict : tuple of str
        The study's conclusions, as text.
    estimate : ValidationMetrics
        The validation metrics on the exported model's card.
    coverage : float or None
        The fraction of held-out rows that are inside the interval fitted to the other folds. None with one split.
    coverage_by_fold : tuple of float
        That fraction for each outer fold.
    best_index : str
        The name of the best single index on the final fit's training rows.
    selection_rule : str
        How the winner was chosen, as text.
    internal : Scores or None
        The scores of the outer folds if `estimate` is of an external test set, or else None.
    baselines : dict of str to Scores
        The scores of the baseline models, by display name.
    samples : tuple of SampleStatistics
        Statistics of the readings in each subset of the table.
    by_group, by_stage : dict of str to Scores
        The held-out scores for each group label and for each growth stage.
    selection_paths, convergence : tuple of Curve
        The RMSE against the feature count for selectors, and against the evaluation count for searches.
    """

    format: Literal[1] = 1
    table: str
    bands: str
    target: str
    unit: str
    recipe: str
    budget: BudgetName
    seed: int
    simulated: bool
    verdict: tuple[str, ...]
    notes: tuple[str, ...]
    estimate: ValidationMetrics
    coverage: float | None
    coverage_by_fold: tuple[float, ...]
    best_index: str
    selection_rule: str
    internal: Scores | None
    winner: Winner
    baselines: dict[str, Scores]
    leaderboard: tuple[LeaderboardRow, ...]
    searches: tuple[SearchComparison, ...]
    outliers: tuple[Outlier, ...]
    samples: tuple[SampleStatistics, ...]
    by_group: dict[str, Scores]
    by_stage: dict[str, Scores]
    stage_models: dict[str, StageModel]
    selection_paths: tuple[Curve, ...]
    convergence: tuple[Curve, ...]
    held_out: tuple[HeldOutPrediction, ...]
