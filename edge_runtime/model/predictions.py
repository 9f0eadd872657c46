"""The result of predicting samples."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from edge_runtime.core.diagnostics import DiagnosedResult, Diagnostic
from edge_runtime.core.display import format_repr, render_card
from edge_runtime.core.tabular import Tabular

PREDICTION_COLUMNS = ("prediction", "lower", "upper", "outside_domain", "paler_than")


@dataclass(frozen=True, repr=False, eq=False)
class Predictions(Tabular, DiagnosedResult):
    """A model's estimates for some samples. It unpacks as ``values, lower, upper, flags``.

    Every array has the shape (sample,), and is NaN where a sample has no estimate.

    Attributes
    ----------
    values : ndarray
        The estimates, in `unit`.
    half_widths : ndarray
        Of the 90 % intervals. NaN for a ranking, and for a model without an interval.
    flags : ndarray
        1 for a sample that is unlike the training data, paler than the readings or thin canopy, and otherwise 0.
    paler_than : ndarray
        For a sample that is paler than the readings, the bound that its value is under. Its estimate is only a rank.
    target, unit : str
        The estimated quantity and its unit. A ranking has no unit.
    ranking : bool
        Whether the estimates are comparable only with each other.
    diagnostics : tuple of Diagnostic
        The findings, whose messages are `notes`.
    index : pandas.Index or None
        The row labels of the pandas frame that was predicted, which `to_pandas` keeps.

    Examples
    --------
    >>> model = spadmap.Model.load("mavic3m")
    >>> predictions = model.predict_spectra([[0.08, 0.03, 0.27, 0.45]], [560, 650, 730, 860])
    >>> predictions.ranking, predictions.target
    (True, 'relative chlorophyll')
    >>> list(predictions.to_pandas())
    ['prediction', 'lower', 'upper', 'outside_domain', 'paler_than']
    """

    values: np.ndarray
    half_widths: np.ndarray
    flags: np.ndarray
    paler_than: np.ndarray
    target: str
    unit: str
    ranking: bool
    diagnostics: tuple[Diagnostic, ...]
    index: Any = field(default=None, kw_only=True)

    @property
    def lower(self) -> np.ndarray:
        """The lower limits of the 90 % intervals, which are 0 for the samples that are paler than the readings."""
        return np.where(np.isnan(self.paler_than + self.half_widths), self.values - self.half_widths, 0)

    @property
    def upper(self) -> np.ndarray:
        """The upper limits of the 90 % intervals."""
        return np.where(np.isnan(self.paler_than), self.values, self.paler_than).astype(np.float32) + self.half_widths

    def to_dict(self) -> dict[str, list[Any]]:
        """Return the columns that ``spadmap-train predict`` writes."""
        arrays = (self.values, self.lower, self.upper, self.flags, self.paler_than)
        columns = {
            name: np.where(np.isnan(array), None, array).tolist()  # type: ignore[call-overload]
            for name, array in zip(PREDICTION_COLUMNS, arrays, strict=True)
        }
        return columns | {
            "outside_domain": [flag if flag is None else bool(flag) for flag in columns["outside_domain"]]
        }

    def to_pandas(self) -> Any:
        """Return a ``pandas.DataFrame`` with the row labels of the input, since pandas assigns a column by label.

        Examples
        --------
        >>> rows = pd.read_csv("samples.csv").loc[[7, 2], ["green", "red", "rededge", "nir"]]
        >>> spadmap.Model.load("field.onnx").predict_spectra(rows).to_pandas().index.tolist()
        [7, 2]
        """
        frame = super().to_pandas()
        if self.index is None:
            return frame
        return frame.drop(columns=self.index.names, errors="ignore").set_axis(self.index)

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter((self.values, self.lower, self.upper, self.flags))

    def __repr__(self) -> str:
        flagged_count = int(np.nansum(self.flags))
        return format_repr(self, f"{len(self.values):,} samples", self._label, f"{flagged_count:,} flagged")

    def _repr_html_(self) -> str:
        return render_card(f"Predictions of {self._label}", columns=self.to_dict(), notes=self.notes)

    @property
    def _label(self) -> str:
        return f"{self.target} ({self.unit or 'no unit'})"
