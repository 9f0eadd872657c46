"""An estimate's 90 % prediction interval."""

from itertools import pairwise

import numpy as np
from pydantic import Field, NonNegativeFloat, model_validator

from edge_runtime.core.jit import compile_kernel
from edge_runtime.core.strict_model import StrictModel
from edge_runtime.model.domain import Ellipsoid

_DROPPED_BITS = 17  # a half-width is rounded up by at most 1.6 %, so that its band compresses


class Interval(StrictModel):
    """The 90 % half-width as a function of the estimate: linear between `estimates`, and constant beyond them.

    With `leverage`, it is multiplied by ``sqrt(1 + d)``, where ``d`` is a sample's squared distance from the readings.
    """

    estimates: tuple[float, ...] = Field(min_length=1, max_length=32)
    half_widths: tuple[NonNegativeFloat, ...]
    leverage: Ellipsoid | None = None

    @model_validator(mode="after")
    def _validate_knots(self) -> Interval:
        is_rising = not any(lower >= upper for lower, upper in pairwise(self.estimates))
        if len(self.estimates) != len(self.half_widths) or not is_rising:
            raise ValueError(
                "an interval needs rising estimates, with a half-width for each; "
                f"got estimates={self.estimates} and {len(self.half_widths)} half-widths"
            )
        return self

    def compute_half_widths(
        self, estimates: np.ndarray, leverage: np.ndarray | None = None, drift: float = 0, bias: float = 0
    ) -> np.ndarray:
        """Compute ``sqrt(width**2 * (1 + leverage) + drift**2) + bias`` for each estimate.

        Parameters
        ----------
        estimates : ndarray
            The estimates, from which ``width`` is interpolated.
        leverage : ndarray, optional
            Each sample's squared distance from the readings.
        drift, bias : float
            Additional half-widths, in the unit of the estimates.

        Returns
        -------
        ndarray
            The float32 half-widths, rounded up by at most 1.6 %; NaN where the estimate is NaN.
        """
        widths = np.empty(len(estimates), np.float32)
        estimates = np.ascontiguousarray(estimates, np.float32)
        _interpolate_widths(estimates, np.array([self.estimates, self.half_widths], np.float64), widths)
        if leverage is not None or drift or bias:
            variance_factor = 1 if leverage is None else 1 + leverage
            widths[:] = np.sqrt(widths**2 * variance_factor + drift**2) + bias
        _round_up_widths(estimates, widths, widths.view(np.uint32))
        return widths


@compile_kernel
def _interpolate_widths(estimates: np.ndarray, knots: np.ndarray, widths: np.ndarray) -> None:
    """Interpolate `knots`, whose rows are estimates and half-widths, as a sum of ramps, which needs no search."""
    widths[:] = knots[1, 0]
    for k in range(knots.shape[1] - 1):
        start = np.float32(knots[0, k])
        length = np.float32(knots[0, k + 1] - knots[0, k])
        slope = np.float32((knots[1, k + 1] - knots[1, k]) / (knots[0, k + 1] - knots[0, k]))
        for i in range(len(widths)):
            distance = estimates[i] - start
            distance = distance if distance > 0 else np.float32(0)
            widths[i] += slope * (distance if distance < length else length)


@compile_kernel
def _round_up_widths(estimates: np.ndarray, widths: np.ndarray, bits: np.ndarray) -> None:
    """Round `widths` up through `bits`, their integer view, and set them to NaN where `estimates` are NaN."""
    for i in range(len(bits)):
        bits[i] = (bits[i] + (1 << _DROPPED_BITS) - 1) >> _DROPPED_BITS << _DROPPED_BITS
    for i in range(len(widths)):
        widths[i] = widths[i] if estimates[i] == estimates[i] else np.float32(np.nan)
