"""Vegetation indices, texture indices and other formulas as a transformer."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from edge_runtime.core.bands import NOMINAL_CENTRES, Band, describe_bands, is_spectrum
from edge_runtime.core.errors import BandError, FormulaError
from edge_runtime.core.strict_model import validate_model
from edge_runtime.features.feature_set import Feature, FeatureSet
from edge_runtime.features.formula import parse_formula
from edge_runtime.features.indices import get_index_formula
from edge_runtime.features.scatter import SCATTER_METHODS
from edge_runtime.features.texture import TextureSettings
from edge_runtime.sensors.cameras.registry import complete_bands, get_camera_bands
from edge_runtime.sensors.options import InputOptions
from edge_runtime.sensors.radiometry.sample_scale import convert_to_fractions, detect_scale
from trainer.preprocessing.base import BandTransformer, Wavelengths, select_columns


class Indices(BandTransformer):
    """Compute vegetation indices, texture indices and other formulas, as a device does.

    Parameters
    ----------
    formulas : sequence of str, or mapping of str to str
        Index names such as ``"NDRE"``, or formulas such as ``"R750 / R705"`` and ``"nir_contrast / red_contrast"``.
        A mapping gives each one's output name. A texture is read from the column of that name.
    wavelengths : sequence of float or str, optional
        The wavelength in nm or the name of each column of `X`. By default, a data frame's column names give them.
    camera : str, optional
        The camera whose bands the names in a formula refer to. Spectra are resampled to those, or by default read at
        the nominal centres.
    scale : float, optional
        The value that means a reflectance of 1. By default, `fit` detects fractions and percent.

    Attributes
    ----------
    feature_set_ : FeatureSet
        The outputs, as a model card states them.
    bands_ : tuple of Band
        The bands of `X`. Their columns are the first of `column_indices_`, and those of the textures follow.
    scale_ : float
        The value that means a reflectance of 1.

    Examples
    --------
    >>> from spadmap.train import Indices
    >>> indices = Indices(["NDVI", "nir / green"]).set_output(transform="pandas")
    >>> indices.fit_transform(pd.DataFrame({"green": [0.1], "red": [0.05], "nir": [0.45]})).round(2)
       NDVI  nir / green
    0   0.8          4.5
    """

    def __init__(
        self,
        formulas: Sequence[str] | Mapping[str, str] = ("NDVI",),
        *,
        wavelengths: Wavelengths | None = None,
        camera: str | None = None,
        scale: float | None = None,
    ) -> None:
        self.formulas = formulas
        self.wavelengths = wavelengths
        self.camera = camera
        self.scale = scale

    def _fit_columns(self, x: Any) -> None:
        options = validate_model(InputOptions, {"camera": self.camera, "scale": self.scale})
        columns = self._require_columns()
        self.bands_ = complete_bands(list(columns.bands), options.camera)
        self.feature_set_ = self._build_feature_set()
        textures = self.feature_set_.texture_channels
        if missing_textures := [channel for channel in textures if channel not in columns.textures]:
            raise BandError(f"formulas reads the texture {missing_textures[0]}, but X has no column of that name")
        band_indices = list(columns.bands.values())
        self.column_indices_ = [*band_indices, *(columns.textures[channel] for channel in textures)]
        self.scale_ = options.scale or (detect_scale(select_columns(x, band_indices)) if band_indices else 1.0)
        self.transform_values(select_columns(x, self.column_indices_))  # raises BandError for a missing band
        self.output_names_ = self.feature_set_.names

    def _build_feature_set(self) -> FeatureSet:
        formulas = [self.formulas] if isinstance(self.formulas, str) else self.formulas
        formula_by_name = formulas if isinstance(formulas, Mapping) else {formula: formula for formula in formulas}
        if not formula_by_name:
            raise FormulaError("formulas is empty; give an index name such as 'NDVI', or a formula")
        channels = [channel for formula in formula_by_name.values() for channel in parse_formula(formula).channels]
        if corrected := [channel for channel in channels if channel.source in SCATTER_METHODS]:
            raise FormulaError(f"formulas reads {corrected[0]}; use the transformers SNV and MSC instead")
        named_bands = {band.name: band for band in self._list_named_bands()}
        for channel in channels:
            if channel.wavelength is None and channel.source not in named_bands:
                if not channel.statistic:
                    raise BandError(f"formulas reads {channel}, but X has {describe_bands(self.bands_) or 'no band'}")
                named_bands[channel.source] = Band(name=channel.source)
        sources = {channel.source for channel in channels}
        # The textures in X are already computed, so their grey ranges are never used.
        ranges = {str(channel.base): (0.0, 1.0) for channel in channels if channel.statistic}
        return FeatureSet(
            features=tuple(
                Feature(name=name, formula=get_index_formula(formula) or formula)
                for name, formula in formula_by_name.items()
            ),
            bands=tuple(band for name, band in named_bands.items() if name in sources),
            texture=TextureSettings(ranges=ranges) if ranges else None,
        )

    def _list_named_bands(self) -> Sequence[Band]:
        if not is_spectrum(self.bands_):
            return self.bands_
        if self.camera:
            return get_camera_bands(self.camera)
        return [Band(name=name, wavelength=wavelength) for name, wavelength in NOMINAL_CENTRES.items()]

    def transform_values(self, values: np.ndarray) -> np.ndarray:
        inputs = self.feature_set_
        reflectance, texture_values = np.split(values, [len(self.bands_)])
        if self.bands_:
            reflectance, _ = convert_to_fractions(reflectance, self.bands_, self.scale_)
        textures = dict(zip(inputs.texture_channels, texture_values, strict=True))
        return inputs.compute_features(inputs.compute_sample_channels(self.bands_, reflectance, textures))
