"""The features that an adapted model adds to its base model's. They are ratios, so invariant to brightness."""

from itertools import combinations, compress

import numpy as np

from edge_runtime.core.bands import is_spectrum
from edge_runtime.features.feature_set import Feature, FeatureSet
from trainer.samples.table import Measurements

_WAVELENGTHS_NM = range(450, 901, 10)
_REFERENCE_NM = 780
_MAX_BAND_DISTANCE_NM = 5  # a wavelength is used only if the table has a band this close


def extend_feature_set(inputs: FeatureSet, measurements: Measurements) -> FeatureSet:
    """Return `inputs` followed by the band ratios that are finite in every row of `measurements`."""
    bands = measurements.bands
    named_bands = {band.symbol: band for band in inputs.bands}
    reads_spectra = any(channel.wavelength and str(channel.base) not in named_bands for channel in inputs.channels)
    if is_spectrum(bands) and reads_spectra:
        formulas = _list_spectrum_formulas([band.centre for band in bands])
    else:
        # A camera's model keeps to camera bands, even if it is adapted to spectra.
        named_bands = {band.symbol: band for band in bands if band.name} | named_bands
        ratio_bands = sorted(named_bands.values() if is_spectrum(bands) else bands, key=lambda band: band.centre)
        formulas = [f"log({long.symbol} / {short.symbol})" for short, long in combinations(ratio_bands, 2)]

    def append_formulas(texts: list[str]) -> FeatureSet:
        features = (*inputs.features, *(Feature(name=text, formula=text) for text in texts))
        return FeatureSet(
            features=features,
            bands=tuple(named_bands.values()),
            smoothing=inputs.smoothing,
            texture=inputs.texture,
            scatter=inputs.scatter,
        )

    added_features = measurements.compute_features(append_formulas(formulas))[len(inputs.features) :]
    is_finite = np.isfinite(added_features).all(axis=1)
    return append_formulas(list(compress(formulas, is_finite)))


def _list_spectrum_formulas(centres: list[float]) -> list[str]:
    """Return the log ratios and relative derivatives at each of `_WAVELENGTHS_NM` that the band `centres` cover."""
    grid = [
        nm
        for nm in _WAVELENGTHS_NM
        if np.abs(np.subtract(centres, nm)).min() <= _MAX_BAND_DISTANCE_NM and min(centres) <= nm <= max(centres)
    ]
    reference = min(grid, key=lambda nm: abs(nm - _REFERENCE_NM), default=0)
    return [
        *(f"log(S{nm} / S{reference})" for nm in grid if nm != reference),
        *(f"D{nm} / S{nm}" for nm in grid),
    ]
