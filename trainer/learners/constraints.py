"""The parameter constraints that the estimators declare in `_parameter_constraints`, and check in `fit`."""

from numbers import Integral, Real

import numpy as np

# scikit-learn has no public name for the constraints that `BaseEstimator._validate_params` reads.
from sklearn.utils._param_validation import HasMethods, Interval, StrOptions

Constraints = dict[str, list[object]]

BOOLEAN: list[object] = ["boolean"]
POSITIVE_NUMBER: list[object] = [Interval(Real, 0, None, closed="neither")]
FRACTION: list[object] = [Interval(Real, 0, 1, closed="both")]
REGRESSOR: list[object] = [HasMethods(["fit", "predict"])]


def require_integer(minimum: int) -> list[object]:
    """Return the constraint for an integer of at least `minimum`."""
    return [Interval(Integral, minimum, None, closed="left")]


def require_option(*options: str) -> list[object]:
    """Return the constraint for one of the strings in `options`."""
    return [StrOptions(set(options))]


SEED: list[object] = [*require_integer(0), np.random.Generator, np.random.RandomState, None]
