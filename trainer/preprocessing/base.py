"""The base class of the transformers, which finds the bands and textures among the columns of `X`."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import narwhals as nw
import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import _check_feature_names_in, check_array, check_is_fitted, validate_data

from edge_runtime.core.bands import Band
from edge_runtime.core.errors import BandError
from edge_runtime.features.formula import Channel, parse_channel
from edge_runtime.model.spectra_input import parse_band_labels
from trainer.samples.band_titles import find_band_columns

type Wavelengths = Sequence[float | str] | np.ndarray


class InputColumns(NamedTuple):
    """The column index of each band, in wavelength order, and of each texture."""

    bands: dict[Band, int]
    textures: dict[Channel, int]


class BandTransformer(TransformerMixin, BaseEstimator):
    """A transformer of the band and texture columns of `X`. It ignores a data frame's other columns.

    Attributes
    ----------
    column_indices_ : list of int
        The indices of the columns of `X` that are read, in the order in which `transform_values` gets them.
    output_names_ : list of str or None
        The names of the output columns, or None if they are those of the input.
    """

    wavelengths: Wavelengths | None = None
    column_indices_: list[int]
    output_names_: list[str] | None

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the bands of `X`, a data frame or an array of shape (sample, band). `y` is ignored."""
        self._fit_columns(self._validate_input(X, reset=True))
        return self

    def transform(self, X: Any) -> Any:
        """Return the features of `X`, of shape (sample, feature), with NaN where one is undefined."""
        check_is_fitted(self, "output_names_")
        values = select_columns(self._validate_input(X, reset=False), self.column_indices_)
        return np.ascontiguousarray(self.transform_values(values).T, float)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the names of the output columns. `input_features`, if given, must be the names that `fit` saw."""
        check_is_fitted(self, "output_names_")
        input_names = _check_feature_names_in(self, input_features)
        return np.asarray(self.output_names_ or input_names[self.column_indices_], object)

    def _fit_columns(self, x: Any) -> None:
        """Set the fitted attributes from `x`, which is a 2-D array or a data frame."""
        raise NotImplementedError

    def transform_values(self, values: np.ndarray) -> np.ndarray:
        """Return (feature, sample) from the (column, sample) `values` of `column_indices_`."""
        raise NotImplementedError

    def _validate_input(self, x: Any, *, reset: bool) -> Any:
        if nw.dependencies.is_pandas_like_dataframe(x) and list(x.columns) != list(range(x.shape[1])):
            x = x.rename(columns=str)  # scikit-learn would discard wavelengths that are numbers
        is_frame = nw.dependencies.is_into_dataframe(x)
        return validate_data(self, x, reset=reset, skip_check_array=is_frame, ensure_all_finite="allow-nan")

    def _find_columns(self) -> InputColumns:
        """Return the columns that `wavelengths` or the column names give. There may be none."""
        names = list(getattr(self, "feature_names_in_", []))
        channels = list(map(parse_channel, names))
        textures = {channel: index for index, channel in enumerate(channels) if channel and channel.statistic}
        if self.wavelengths is not None:
            bands = parse_band_labels(self.wavelengths, names or None)
            if len(bands) != self.n_features_in_:
                raise BandError(f"wavelengths has {len(bands)} items, but X has {self.n_features_in_} columns")
            columns = list(zip(bands, range(len(bands)), strict=True))
        elif channels and all(channel and channel.wavelength and not channel.statistic for channel in channels):
            # These are the outputs of another transformer, such as D550.
            columns = [(Band(wavelength=channel.wavelength), i) for i, channel in enumerate(filter(None, channels))]
        else:
            columns = find_band_columns(names)
        index_by_band = dict(sorted(columns, key=lambda column: column[0].centre))
        if len(index_by_band) < len(columns):
            raise BandError(f"{next(band for band, index in columns if index_by_band[band] != index)} is given twice")
        return InputColumns(index_by_band, textures)

    def _require_columns(self) -> InputColumns:
        """Return `_find_columns`, or raise BandError if it is empty."""
        columns = self._find_columns()
        if not columns.bands and not columns.textures:
            raise BandError(
                f"{type(self).__name__} found no column of X that is named by a band or a wavelength; give it "
                "wavelengths=, or a data frame, which a pipeline passes on after set_output(transform='pandas')"
            )
        return columns

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


def select_columns(x: Any, column_indices: list[int]) -> np.ndarray:
    """Return the columns of the array or data frame `x` at `column_indices` as floats of shape (column, sample)."""
    columns = x[:, column_indices] if isinstance(x, np.ndarray) else nw.from_native(x)[:, column_indices].to_native()
    return np.asarray(check_array(columns, dtype=float, ensure_all_finite="allow-nan")).T
