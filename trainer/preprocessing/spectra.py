"""Resampling, smoothing, derivatives and scatter corrections as transformers."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from edge_runtime.core.bands import Band, assign_band_names, describe_bands, is_spectrum
from edge_runtime.core.errors import BandError
from edge_runtime.core.strict_model import validate_model
from edge_runtime.features.feature_set import Feature, FeatureSet
from edge_runtime.features.formula import Channel
from edge_runtime.features.scatter import Scatter
from edge_runtime.features.spectra import Smoothing
from edge_runtime.model.spectra_input import parse_band_labels
from edge_runtime.sensors.cameras.registry import get_camera_bands
from trainer.preprocessing.base import BandTransformer, Wavelengths, select_columns


class LinearTransformer(BandTransformer):
    """A transformer whose outputs are the runtime's linear channels.

    Attributes
    ----------
    bands_ : tuple of Band
        The bands of the columns that are read.
    feature_set_ : FeatureSet
        The outputs, as a model card states them.
    mixer_ : BandMixer
        Computes them. Its `matrix` has the shape (output, column).
    """

    def _define_outputs(self, bands: Sequence[Band]) -> FeatureSet:
        """Return the channels to compute from the input's `bands`."""
        raise NotImplementedError

    def _fit_columns(self, x: Any) -> None:
        index_by_band = self._require_columns().bands
        bands = assign_band_names(list(index_by_band))
        column_indices = list(index_by_band.values())
        self.feature_set_ = self._define_outputs(bands)
        self.mixer_ = self.feature_set_.build_mixer(self.feature_set_.channels, bands)
        self.bands_ = tuple(bands[index] for index in self.mixer_.used_band_indices)
        self.column_indices_ = [column_indices[index] for index in self.mixer_.used_band_indices]
        self.output_names_ = self.feature_set_.names

    def transform_values(self, values: np.ndarray) -> np.ndarray:
        return self.mixer_.mix_bands(values)


def _make_features(symbols: Sequence[str]) -> tuple[Feature, ...]:
    return tuple(Feature(name=symbol, formula=symbol) for symbol in symbols)


class Resampler(LinearTransformer):
    """Resample spectra to a camera's bands or to other wavelengths, as a device does.

    A band with a width gets a Gaussian response, and one without is interpolated.

    Parameters
    ----------
    bands : str or sequence of float
        A camera's name, or the output wavelengths in nm.
    fwhm : float, optional
        The full width at half maximum of each output wavelength, in nm. A camera's bands have their own.
    wavelengths : sequence of float or str, optional
        The wavelength in nm or the name of each column of `X`. By default, a data frame's column names give them.

    Examples
    --------
    >>> from spadmap.train import Resampler
    >>> resampler = Resampler("mavic3m", wavelengths=np.arange(400, 1000, 5))
    >>> resampler.set_output(transform="pandas").fit_transform(np.full((1, 120), 0.25))
       green   red  rededge   nir
    0   0.25  0.25     0.25  0.25
    """

    def __init__(
        self, bands: str | Wavelengths, *, fwhm: float | None = None, wavelengths: Wavelengths | None = None
    ) -> None:
        self.bands = bands
        self.fwhm = fwhm
        self.wavelengths = wavelengths

    def _define_outputs(self, bands: Sequence[Band]) -> FeatureSet:
        if not isinstance(self.bands, str):
            parsed_bands = parse_band_labels(self.bands, None)
            targets = tuple(validate_model(Band, dict(band) | {"fwhm": self.fwhm}) for band in parsed_bands)
        elif self.fwhm is None:
            targets = get_camera_bands(self.bands)
        else:
            raise BandError(f"the bands of the {self.bands} have their own widths; leave out fwhm={self.fwhm}")
        symbols = [band.symbol for band in targets]
        if len(set(symbols)) < len(symbols):
            raise BandError(f"bands has {max(symbols, key=symbols.count)} twice")
        return FeatureSet(features=_make_features(symbols), bands=targets)


class SavitzkyGolay(LinearTransformer):
    """Smooth spectra with a Savitzky-Golay filter, or take the smoothed first derivative.

    The filter is stated in nm, so it carries over to another instrument. Outputs are named ``S550`` or ``D550``.

    Parameters
    ----------
    window : float
        The width of the polynomial fit in nm, from its first point to its last.
    order : int
        The degree of the polynomial.
    derivative : bool
        Whether to return the first derivative, per nm.
    step : float
        The derivative is the central difference of the smoothed spectrum over plus and minus `step` nm.
    wavelengths : sequence of float, optional
        The wavelength in nm of each column of `X`. By default, a data frame's column names give them.

    Examples
    --------
    >>> from spadmap.train import SavitzkyGolay
    >>> nm = np.arange(400, 900)
    >>> slopes = SavitzkyGolay(derivative=True, wavelengths=nm).fit_transform([nm / 1000])
    >>> slopes[0, :3].round(4).tolist()
    [0.001, 0.001, 0.001]
    """

    def __init__(
        self,
        window: float = 10.0,
        order: int = 2,
        *,
        derivative: bool = False,
        step: float = 1.0,
        wavelengths: Wavelengths | None = None,
    ) -> None:
        self.window = window
        self.order = order
        self.derivative = derivative
        self.step = step
        self.wavelengths = wavelengths

    def _define_outputs(self, bands: Sequence[Band]) -> FeatureSet:
        if self.derivative not in (False, True):
            raise BandError(f"derivative must be True or False, got {self.derivative!r}; chain two for a second one")
        if not is_spectrum(bands):
            raise BandError(f"SavitzkyGolay needs a spectrum, but X has {describe_bands(bands) or 'no band'}")
        smoothing = validate_model(Smoothing, {"window": self.window, "order": self.order, "step": self.step})
        symbols = [str(Channel("D" if self.derivative else "S", band.centre)) for band in bands]
        return FeatureSet(features=_make_features(symbols), smoothing=smoothing)


class ScatterTransformer(BandTransformer):
    """A scatter correction of the band columns of `X`, or of all columns if none is named as a band.

    Attributes
    ----------
    reference_ : ndarray of shape (band,)
        The mean of the complete training spectra.
    """

    _source: ClassVar[str]

    def _fit_columns(self, x: Any) -> None:
        index_by_band = self._find_columns().bands
        self.column_indices_ = list(index_by_band.values()) or list(range(self.n_features_in_))
        if len(self.column_indices_) < 2:
            raise BandError(f"{self._source} needs a spectrum, but X has 1 feature(s)")
        values = select_columns(x, self.column_indices_)
        is_complete = np.isfinite(values).all(axis=0)
        if not is_complete.any():
            raise BandError(f"{self._source} needs complete spectra, but every row of X has NaN; drop those bands")
        self.reference_ = values[:, is_complete].mean(axis=1)
        has_wavelengths = index_by_band and all(band.wavelength for band in index_by_band)
        self.output_names_ = (
            [str(Channel(self._source, band.centre)) for band in index_by_band] if has_wavelengths else None
        )

    def transform_values(self, values: np.ndarray) -> np.ndarray:
        # The correction does not depend on the wavelengths, so the column numbers stand for them.
        scatter = Scatter.model_construct(wavelengths=tuple(range(len(values))), reference=tuple(self.reference_))
        outputs = [channel._replace(source=self._source) for channel in scatter.channels]
        corrected = scatter.correct_channels(outputs, dict(zip(scatter.channels, values, strict=True)))
        return np.array(list(corrected.values()))


class SNV(ScatterTransformer):
    """Apply the standard normal variate: subtract each spectrum's mean, and divide by its standard deviation.

    It reads a data frame's band columns, or all columns of an array. It does not smooth.

    Examples
    --------
    >>> from spadmap.train import SNV
    >>> SNV().fit_transform([[0.1, 0.2, 0.3], [0.2, 0.4, 0.6]]).round(3).tolist()
    [[-1.0, ...0.0, 1.0], [-1.0, ...0.0, 1.0]]
    """

    _source = "SNV"


class MSC(ScatterTransformer):
    """Apply the multiplicative scatter correction: remove each spectrum's offset and gain against the training mean.

    It reads a data frame's band columns, or all columns of an array. A spectrum whose gain is not positive gives NaN.

    Examples
    --------
    >>> from spadmap.train import MSC
    >>> MSC().fit([[0.1, 0.2, 0.5]]).transform([[0.25, 0.45, 1.05]]).round(3).tolist()
    [[0.1, 0.2, 0.5]]
    """

    _source = "MSC"
