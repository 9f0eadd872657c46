"""The selectors by name, each configured for a budget."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sklearn.base import BaseEstimator

from trainer.selection.base import Selector
from trainer.selection.best_subset import BestSubset
from trainer.selection.cars import CARS
from trainer.selection.iriv import IRIV
from trainer.selection.rfe import RFE
from trainer.selection.spa import SPA, ChainedSelector
from trainer.selection.stepwise import AFFS, FFS, SpearmanFilter

_MIN_ROWS_PER_FEATURE = 5  # a rule of thumb for least squares


@dataclass(frozen=True)
class SelectorConfig:
    """The inputs that a selector's parameters depend on.

    `effort` is 1 for the papers' own counts. `has_mixed_units` is true for indices and textures, and false for a
    spectrum. `estimator` is the learner of a wrapper selector.
    """

    row_count: int
    fold_count: int
    seed: int
    effort: float
    has_mixed_units: bool
    estimator: BaseEstimator | None = None
    cars_run_count: int = 50
    is_reported: bool = False  # whether this fit's trace is shown

    @property
    def max_feature_count(self) -> int:
        """The most features that least squares can fit to `row_count` rows."""
        return max(1, self.row_count // _MIN_ROWS_PER_FEATURE)


def _make_cars_factory(variant: Any) -> Callable[[SelectorConfig], Selector]:
    return lambda config: CARS(
        variant,
        runs=config.cars_run_count,
        folds=config.fold_count,
        scale=config.has_mixed_units,
        stability_fits=max(8, round(30 * config.effort)),
        random_state=config.seed,
    )


def _make_iriv(config: SelectorConfig, components: int = 10) -> IRIV:
    return IRIV(components=components, folds=config.fold_count, effort=config.effort, random_state=config.seed)


def _make_spa(config: SelectorConfig) -> SPA:
    return SPA(max_features=min(25, config.max_feature_count), scale=config.has_mixed_units)


def _make_affs(config: SelectorConfig) -> AFFS:
    max_feature_count = min(4 + round(4 * config.effort), config.max_feature_count)
    return AFFS(
        config.estimator,
        max_features=max_feature_count,
        candidates=max(5, round(20 * config.effort)),
        folds=config.fold_count,
        random_state=config.seed,
    )


SELECTORS: dict[str, Callable[[SelectorConfig], Selector]] = {
    "spearman": lambda _: SpearmanFilter(),
    "cars": _make_cars_factory("original"),
    "scars": _make_cars_factory("stability"),
    "simplified-cars": _make_cars_factory("simplified"),
    "iriv": _make_iriv,
    "spa": _make_spa,
    "iriv-spa": lambda config: ChainedSelector(_make_iriv(config, components=20), _make_spa(config)),
    "ffs": lambda config: FFS(max_features=min(10, config.max_feature_count)),
    "affs": _make_affs,
    "best-subset": lambda config: BestSubset(min(9, config.max_feature_count), each_size=config.is_reported),
    "rfe": lambda config: RFE(trees=max(30, round(200 * config.effort)), random_state=config.seed),
}
WRAPPER_SELECTORS = {"affs"}  # their selection depends on the learner
_DISPLAY_NAMES = {
    "spearman": "Spearman filter",
    "scars": "sCARS",
    "simplified-cars": "simplified CARS",
    "best-subset": "best subset",
}


def get_selector_display_name(name: str) -> str:
    """Return the name of the selector `name` as reports show it."""
    return _DISPLAY_NAMES.get(name, name.upper())
