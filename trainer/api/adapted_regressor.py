"""Adaptation as a scikit-learn estimator."""

import warnings
from typing import Any, Self

import narwhals as nw
import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_array, check_consistent_length, check_is_fitted, column_or_1d

from edge_runtime.core.errors import BandError
from edge_runtime.core.input_types import PathInput
from edge_runtime.model.model import Model
from edge_runtime.model.spectra_input import parse_band_labels
from trainer.api.adaptation import adapt_model
from trainer.api.samples import get_row_indices, parse_columns, to_table_path
from trainer.predict import compute_model_channels
from trainer.preprocessing.base import Wavelengths
from trainer.samples.conditions import read_row_conditions
from trainer.samples.table import SampleTable, read_sample_table

_GROUP_COLUMN = "groups"
_DEFAULT_TARGET = "spad"


class AdaptedRegressor(RegressorMixin, BaseEstimator):
    """A model that `fit` adapts to ten or more readings, by the code of ``spadmap-train adapt``.

    `X` is a sample table as a data frame, whose dates and positions give each field and day its offset, or an array
    of shape (sample, band). Only bands and textures are ever features.

    Parameters
    ----------
    model : Model, path or str
        The base model, its file or a starter's name.
    target : str, optional
        The name of `y`. The default is the name of a series, or else "spad".
    unit : str, optional
        The unit of `y`. The default is SPAD if `target` says so.
    wavelengths : sequence of float or str, optional
        The wavelength in nm or the name of each column of `X`. By default, a data frame's column names give them.
    camera : str, optional
        The camera whose wavelengths apply to bands that have only a name.
    scale : float, optional
        The value that means a reflectance of 1. By default, fractions and percent are detected.

    Attributes
    ----------
    model_ : Model
        The adapted model, which maps images.
    result_ : AdaptationResult
        Its cross-validated errors, and notes.

    Examples
    --------
    >>> from sklearn.model_selection import cross_val_score
    >>> from spadmap.train import AdaptedRegressor
    >>> samples = pd.read_csv("samples.csv")
    >>> regressor = AdaptedRegressor("mavic3m", camera="mavic3m")
    >>> bool(cross_val_score(regressor, samples, samples["spad"], cv=3).mean() > 0.5)
    True
    >>> regressor.fit(samples, samples["spad"]).model_.card.unit
    'SPAD'
    """

    def __init__(
        self,
        model: Model | PathInput,
        *,
        target: str | None = None,
        unit: str | None = None,
        wavelengths: Wavelengths | None = None,
        camera: str | None = None,
        scale: float | None = None,
    ) -> None:
        self.model = model
        self.target = target
        self.unit = unit
        self.wavelengths = wavelengths
        self.camera = camera
        self.scale = scale

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Adapt the model to the readings `y`. Rows with equal `groups` are held out together in its validation."""
        check_consistent_length(X, y, groups)
        target = self.target or str(getattr(y, "name", None) or _DEFAULT_TARGET)
        raw_table = self._read_table(X).raw_table
        row_indices = get_row_indices(raw_table)
        columns = parse_columns(raw_table)
        columns[target] = column_or_1d(y, dtype=float, warn=True)[row_indices].tolist()
        if groups is not None:
            columns[_GROUP_COLUMN] = column_or_1d(groups)[row_indices].tolist()
        self.result_ = adapt_model(
            self.model,
            columns,
            target=target,
            unit=self.unit,
            group=None if groups is None else _GROUP_COLUMN,
            camera=self.camera,
            scale=self.scale,
        )
        self.model_ = self.result_.model
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return the estimate for each row of `X`, with the offset of its field and day; NaN if a band is missing.

        It warns of rows for which a map would be only a ranking. `predict_table` also gives intervals and flags.
        """
        check_is_fitted(self)
        table = self._read_table(X)
        model = self.model_
        estimates = model.predict(model.card.inputs.compute_features(compute_model_channels(table, model)))
        conditions = read_row_conditions(table, [])
        applicabilities = {row: model.assess_applicability(row) for row in dict.fromkeys(conditions)}
        if reason := next(filter(None, (item.ranking_reason for item in applicabilities.values())), None):
            warnings.warn(f"the model has not been validated for some rows of X: {reason}", stacklevel=2)
        predictions = np.full(len(X), np.nan)
        predictions[get_row_indices(table.raw_table)] = estimates + [applicabilities[row].offset for row in conditions]
        return predictions

    def _read_table(self, x: Any) -> SampleTable:
        frame = nw.from_native(x, eager_only=True, pass_through=True)
        labels = frame.columns if isinstance(frame, nw.DataFrame) else None
        if self.wavelengths is not None:
            values = check_array(x, ensure_all_finite="allow-nan")
            bands = parse_band_labels(self.wavelengths, labels)
            columns = dict(zip(map(str, bands), values.T, strict=False))
            if not len(columns) == len(bands) == values.shape[1]:
                raise BandError(f"wavelengths has {len(columns)} distinct bands, but X has {values.shape[1]} columns")
            # A pandas frame keeps its attrs, which state the conditions of a sample table.
            x = x.set_axis(list(columns), axis=1) if nw.dependencies.is_pandas_dataframe(x) else columns
        elif labels is None:
            raise BandError("X does not label its bands; give a data frame, or wavelengths= in nm or as band names")
        return read_sample_table(to_table_path(x), self.camera, self.scale)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags
