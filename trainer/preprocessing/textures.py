"""Grey-level co-occurrence textures of image patches as a transformer."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from edge_runtime.core.bands import assign_band_names
from edge_runtime.core.errors import InputError
from edge_runtime.core.strict_model import validate_model
from edge_runtime.features.texture import STATISTICS, TextureSettings, compute_textures, get_default_grey_range
from edge_runtime.model.spectra_input import parse_band_labels
from edge_runtime.sensors.radiometry.plausibility import MAX_REFLECTANCE
from trainer.preprocessing.base import Wavelengths


class Textures(TransformerMixin, BaseEstimator):
    """Compute the mean grey-level co-occurrence (GLCM) statistics of image patches, with a device's code.

    `X` is a sequence of (band, row, column) arrays of reflectance as fractions, which may differ in size. Windows
    that contain NaN are left out, so NaN masks the soil. Outputs are named like ``nir_contrast``.

    Parameters
    ----------
    wavelengths : sequence of float or str
        The wavelength in nm or the name of each band.
    statistics : sequence of str
        By default all eight: mean, variance, homogeneity, contrast, dissimilarity, entropy, second_moment, correlation.
    window : int
        The side of the moving window in pixels; odd.
    offset : (int, int)
        The (row, column) offset between the pixels of a pair.
    levels : int
        The number of grey levels.
    ranges : mapping of str to (float, float), optional
        By band, the reflectance at the bottom and the top of the grey scale. It is never taken from the data.

    Examples
    --------
    >>> from spadmap.train import Textures
    >>> textures = Textures(["red", "nir"], ["contrast"]).set_output(transform="pandas")
    >>> textures.fit_transform(np.full((1, 2, 8, 8), 0.2))
       red_contrast  nir_contrast
    0           0.0           0.0
    """

    def __init__(
        self,
        wavelengths: Wavelengths,
        statistics: Sequence[str] = STATISTICS,
        *,
        window: int = 3,
        offset: tuple[int, int] = (1, 1),
        levels: int = 64,
        ranges: Mapping[str, tuple[float, float]] | None = None,
    ) -> None:
        self.wavelengths = wavelengths
        self.statistics = statistics
        self.window = window
        self.offset = offset
        self.levels = levels
        self.ranges = ranges

    def fit(self, X: Any, y: Any = None) -> Self:
        """Check the parameters, and store them as `settings_`. Nothing is learned from `X` or `y`."""
        if not self.statistics or len(set(self.statistics) & set(STATISTICS)) < len(self.statistics):
            raise InputError(f"statistics must be distinct names from {STATISTICS}, got {self.statistics!r}")
        bands = assign_band_names(parse_band_labels(self.wavelengths, None))
        ranges = {band.symbol: get_default_grey_range(band.centre) for band in bands} | dict(self.ranges or {})
        if len(ranges) != len(bands):
            raise InputError(f"ranges must be keyed by {[band.symbol for band in bands]}, got {self.ranges!r}")
        settings = {"ranges": ranges, "window": self.window, "offset": self.offset, "levels": self.levels}
        self.settings_ = validate_model(TextureSettings, settings)
        return self

    def transform(self, X: Any) -> Any:
        """Return the statistics of the patches `X`, of shape (patch, feature). A patch with no valid window has NaN."""
        check_is_fitted(self)
        rows = [self._compute_patch_means(patch, index) for index, patch in enumerate(X)]
        return np.reshape(rows, (len(rows), len(self.get_feature_names_out())))

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the names of the output columns. `input_features` is ignored."""
        check_is_fitted(self)
        return np.array([f"{band}_{name}" for band in self.settings_.ranges for name in self.statistics], object)

    def _compute_patch_means(self, patch: Any, index: int) -> np.ndarray:
        symbols = list(self.settings_.ranges)
        if np.ndim(patch) != 3 or len(patch) != len(symbols):
            raise InputError(
                f"expected patches of shape ({len(symbols)} bands, rows, columns), but X[{index}] has {np.shape(patch)}"
            )
        images = np.ma.masked_invalid(np.ma.asarray(patch, np.float32))
        if (level := np.ma.median(images, axis=(1, 2)).max()) > MAX_REFLECTANCE:
            raise InputError(f"expected reflectance as fractions, but a band of X[{index}] has a median of {level:g}")
        planes = [
            compute_textures(np.ascontiguousarray(image), symbol, self.settings_, self.statistics)
            for symbol, image in zip(symbols, images.filled(np.nan), strict=True)
        ]
        return np.ma.masked_invalid(np.concatenate(planes)).mean(axis=(1, 2), dtype=float).filled(np.nan)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False
        tags.input_tags.allow_nan = True
        return tags
