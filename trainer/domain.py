"""Fits a card's applicability domain to the training rows. See docs/methods.md."""

import numpy as np

from edge_runtime.features.feature_set import FeatureSet
from edge_runtime.features.mask import NDVI_LIMITS
from edge_runtime.features.scatter import SCATTER_METHODS
from edge_runtime.model.domain import (
    LIMIT_MEAN_FRACTION,
    LIMIT_RANGE_FRACTION,
    MAX_ELLIPSOID_CHANNELS,
    Domain,
    Ellipsoid,
    PallorScale,
    find_spectrum_features,
)
from edge_runtime.model.evidence import EvidenceReader, list_reflectance_bands, select_index_bands
from edge_runtime.model.pallor import MIN_BOUND_FRACTION, round_bound
from edge_runtime.model.subspace import Normalisation
from trainer.folds import make_k_fold_splits
from trainer.samples.table import Measurements
from trainer.subspace import fit_subspace, recentre_subspace
from trainer.uncertainty import compute_conformal_quantile

_ELLIPSOID_COVERAGE = 0.96  # the fraction of the held-out groups' rows that the ellipsoid contains
_ELLIPSOID_FOLD_COUNT = 5
_RANGE_MARGIN_FRACTION = 0.1  # of each feature's range, on either side
_MIN_SUBSPACE_CHANNEL_COUNT = 24  # about twice a subspace's axes; with fewer, projection would save little
_FORMULA_MARGIN_FRACTION = 1.0  # beside a subspace, a formula's range only has to catch a value that diverges
_MIN_VARIANCE_FRACTION = 1e-3  # of the total variance, for each axis; a narrower axis would flag sensor noise
_MIN_LEVERAGE_VARIANCE_FRACTION = 0.03
_NDVI_MARGIN = 0.02  # below the lowest NDVI of the training rows
_PALEST_PERCENTILE = 2  # of the rows' absorption indices; the minimum may be a faulty row's
_NEW_FEATURE_SDS = 10  # a few readings underestimate a feature's range, and pixels are noisier than sample means
# A row is the mean of a whole sample, and a pixel varies about that mean. These were chosen on the simulated lab scan.
_PIXEL_BRIGHTNESS_SD = 0.03  # relative; from the tilt of the surface
_PIXEL_BRIGHTNESS_SD_COUNT = 2
_PIXEL_DERIVATIVE_NOISE = 2e-4  # reflectance per nm
_TEXTURE_RANGE_MARGIN_FRACTION = 1.5  # a support contains far fewer pixel pairs than a sample


def fit_domain(inputs: FeatureSet, channels: np.ndarray, groups: np.ndarray) -> Domain:
    """Fit the domain that contains the training samples' pixels: a subspace for a spectrum, or else an ellipsoid.

    Parameters
    ----------
    inputs : FeatureSet
        The model's features.
    channels : ndarray of shape (channel, row)
        The training rows' values of `inputs.channels`.
    groups : ndarray of shape (row,)
        Rows of one group are held out together when the limits are set.

    Returns
    -------
    Domain
        Its limits for the estimate and for NDVI are not set; see `add_domain_limits`.
    """
    linear_channels = [channel for channel in inputs.channels if not channel.statistic]
    if len(linear_channels) < _MIN_SUBSPACE_CHANNEL_COUNT:
        return fit_ellipsoid_domain(inputs, channels, groups)
    normalisation = _detect_normalisation(inputs, channels)
    subspace = fit_subspace(linear_channels, channels[: len(linear_channels)], groups, normalisation)
    is_in_spectrum = find_spectrum_features(inputs, subspace)
    low, high = _fit_ranges(
        inputs, channels, np.where(is_in_spectrum, _RANGE_MARGIN_FRACTION, _FORMULA_MARGIN_FRACTION)
    )
    return Domain(low=low.tolist(), high=high.tolist(), subspace=subspace)


def fit_ellipsoid_domain(inputs: FeatureSet, channels: np.ndarray, groups: np.ndarray) -> Domain:
    """Fit each feature's range, and an ellipsoid over a few channels. The parameters are those of `fit_domain`."""
    low, high = _fit_ranges(inputs, channels, _RANGE_MARGIN_FRACTION)
    return Domain(low=low.tolist(), high=high.tolist(), ellipsoid=_fit_ellipsoid(inputs, channels, groups))


def _fit_ranges(
    inputs: FeatureSet, channels: np.ndarray, margin_fractions: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray]:
    """Return each feature's lower and upper limit. `margin_fractions` are of its range, unless it is a texture."""
    features = inputs.compute_features(channels).astype(float)
    is_texture = [any(channel.statistic for channel in feature.channels) for feature in inputs.features]
    margin = np.where(is_texture, _TEXTURE_RANGE_MARGIN_FRACTION, margin_fractions) * np.ptp(features, axis=1)
    margin = np.maximum(margin + 1e-6 * np.abs(features).max(axis=1), _propagate_pixel_noise(inputs, channels))
    return features.min(axis=1) - margin, features.max(axis=1) + margin


def _detect_normalisation(inputs: FeatureSet, channels: np.ndarray) -> Normalisation:
    """Return the normalisation that removes what the features ignore."""
    sources = {channel.source for feature in inputs.features for channel in feature.channels}
    if inputs.scatter and sources <= set(SCATTER_METHODS) and set(inputs.channels) == set(inputs.scatter.channels):
        return "snv"
    return "brightness" if _is_scale_invariant(inputs, channels) else "none"


def _is_scale_invariant(inputs: FeatureSet, channels: np.ndarray) -> bool:
    return np.allclose(inputs.compute_features(2 * channels), inputs.compute_features(channels), rtol=1e-4, atol=1e-6)


def _propagate_pixel_noise(inputs: FeatureSet, channels: np.ndarray) -> np.ndarray:
    """Return how far each feature of a pixel may be from its sample's mean, with shape (feature,).

    A feature that hardly differs between samples, such as a slope on the NIR plateau, has a range that is narrower than
    this noise. One such feature among a hundred would otherwise flag every pixel.
    """
    is_reflectance = np.array(
        [not channel.statistic and channel.source not in SCATTER_METHODS for channel in inputs.channels]
    )
    is_derivative = np.array([channel.source == "D" for channel in inputs.channels])
    gains = 1 + _PIXEL_BRIGHTNESS_SD_COUNT * _PIXEL_BRIGHTNESS_SD * is_reflectance[:, None]
    offsets = _PIXEL_DERIVATIVE_NOISE * is_derivative[:, None]
    perturbed = [
        inputs.compute_features(values.astype(channels.dtype)) for values in (channels * gains, channels + offsets)
    ]
    changes = np.nan_to_num(np.abs(np.subtract(perturbed, inputs.compute_features(channels), dtype=float)))
    return np.asarray(np.hypot(*np.median(changes, axis=2)))


def add_domain_limits(domain: Domain, inputs: FeatureSet, measurements: Measurements, readings: np.ndarray) -> Domain:
    """Return `domain` with limits for the estimate and for NDVI, and with the scale that ranks paler plants."""
    red_and_nir = measurements.red_and_nir
    margin = max(LIMIT_RANGE_FRACTION * np.ptp(readings), LIMIT_MEAN_FRACTION * np.abs(readings).mean())
    min_ndvi = None
    if red_and_nir is not None:
        red, nir = red_and_nir.astype(float)
        min_ndvi = float(np.nanmin([NDVI_LIMITS[0], *((nir - red) / (nir + red) - _NDVI_MARGIN)]))
    estimate_limits = float(readings.min() - margin), float(readings.max() + margin)
    pallor = fit_pallor_scale(inputs, measurements, readings)
    return domain.model_copy(update={"estimates": estimate_limits, "least_ndvi": min_ndvi, "pallor": pallor})


def fit_pallor_scale(inputs: FeatureSet, measurements: Measurements, readings: np.ndarray) -> PallorScale | None:
    """Measure the absorption index and the reading of the palest and of the typical training rows.

    Parameters
    ----------
    inputs : FeatureSet
        The model's features, which determine the bands of the index.
    measurements : Measurements
        The training rows.
    readings : ndarray of shape (row,)
        Their target values.

    Returns
    -------
    PallorScale or None
        None if the table has no pair of bands for the index, or if the typical index or reading is not positive.
    """
    bands = select_index_bands(list(list_reflectance_bands(inputs).values()), measurements.bands)
    if bands is None:
        return None
    reader = EvidenceReader(inputs, measurements.bands, bands, ())
    evidence = reader.read_evidence(reader.inputs.build_table(measurements.compute_channels(reader.inputs)))
    assert evidence.absorbing is not None
    assert evidence.reference is not None
    is_valid = (evidence.absorbing > 0) & (evidence.reference > 0)
    if not is_valid.any():
        return None
    indices = np.log(evidence.reference[is_valid] / evidence.absorbing[is_valid])
    palest_index, typical_index = np.percentile(indices, [_PALEST_PERCENTILE, 50]).tolist()
    typical_reading = float(np.median(readings))
    if min(typical_index, typical_reading) <= 0:
        return None
    return PallorScale(
        bands=bands,
        indices=(max(palest_index, MIN_BOUND_FRACTION * typical_index), typical_index),
        values=(round_bound(max(readings.min(), MIN_BOUND_FRACTION * typical_reading)), typical_reading),
    )


def fit_leverage(inputs: FeatureSet, channels: np.ndarray) -> Ellipsoid | None:
    """Fit the ellipsoid whose squared distance is a sample's leverage in a ridge regression on the given rows.

    Parameters
    ----------
    inputs : FeatureSet
        The model's features.
    channels : ndarray of shape (channel, row)
        The training rows' values of `inputs.channels`.

    Returns
    -------
    Ellipsoid or None
        None if fewer than two channels are neither textures nor derivatives.
    """
    channel_indices, is_scale_invariant = _select_ellipsoid_channels(inputs, channels)
    if len(channel_indices) < 2:
        return None
    x = _build_sample_matrix(channels[channel_indices], is_scale_invariant)
    return Ellipsoid(
        channels=tuple(str(inputs.channels[index]) for index in channel_indices),
        centre=x.mean(axis=0).tolist(),
        whitening=(_compute_whitening(x, _MIN_LEVERAGE_VARIANCE_FRACTION) / np.sqrt(len(x))).tolist(),
        any_brightness=is_scale_invariant,
    )


def _select_ellipsoid_channels(inputs: FeatureSet, channels: np.ndarray) -> tuple[np.ndarray, bool]:
    """Return the indices of the ellipsoid's channels, and whether the features are invariant to brightness."""
    # Textures and derivatives are far noisier over a pixel's support than over a whole sample.
    candidates = [
        index for index, channel in enumerate(inputs.channels) if not channel.statistic and channel.source != "D"
    ]
    candidates.sort(key=lambda index: inputs.channels[index].wavelength or 0)
    channel_count = min(len(candidates), MAX_ELLIPSOID_CHANNELS)
    evenly_spaced = np.unique(np.linspace(0, len(candidates) - 1, channel_count).round().astype(int))
    return np.array(candidates, int)[evenly_spaced], _is_scale_invariant(inputs, channels)


def _fit_ellipsoid(inputs: FeatureSet, channels: np.ndarray, groups: np.ndarray) -> Ellipsoid | None:
    channel_indices, is_scale_invariant = _select_ellipsoid_channels(inputs, channels)
    if len(channel_indices) < 2:
        return None
    x = _build_sample_matrix(channels[channel_indices], is_scale_invariant)

    def fit_whitening(rows: np.ndarray) -> np.ndarray:
        return _compute_whitening(rows if is_scale_invariant else _add_pixel_brightness(rows))

    distances = [
        np.linalg.norm((x[test] - x[train].mean(axis=0)) @ fit_whitening(x[train]).T, axis=1)
        for train, test in make_k_fold_splits(groups, _ELLIPSOID_FOLD_COUNT, seed=0)
    ]
    radius = max(compute_conformal_quantile(np.concatenate(distances), _ELLIPSOID_COVERAGE), 1.0)
    return Ellipsoid(
        channels=tuple(str(inputs.channels[index]) for index in channel_indices),
        centre=x.mean(axis=0).tolist(),
        whitening=(fit_whitening(x) / radius).tolist(),
        any_brightness=is_scale_invariant,
    )


def _add_pixel_brightness(x: np.ndarray) -> np.ndarray:
    """Return (row, channel) as darker and brighter copies, if some channel varies less than pixels do."""
    min_relative_variance = np.min(x.var(axis=0) / np.maximum(x.mean(axis=0) ** 2, 1e-30))
    if min_relative_variance >= _PIXEL_BRIGHTNESS_SD**2:
        return x
    step = np.sqrt(_PIXEL_BRIGHTNESS_SD**2 - min_relative_variance)
    return np.vstack([x * (1 - step), x * (1 + step)])


def _build_sample_matrix(channels: np.ndarray, is_scale_invariant: bool) -> np.ndarray:
    """Return `channels` as (row, channel). If `is_scale_invariant`, each row is normalised to a sum of 1."""
    x = channels.T.astype(float)
    return x / x.sum(axis=1, keepdims=True) if is_scale_invariant else x


def _compute_whitening(x: np.ndarray, min_variance_fraction: float = _MIN_VARIANCE_FRACTION) -> np.ndarray:
    """Return the whitening matrix of `x`. It is triangular, which halves the work at each pixel."""
    scales = np.maximum(x.std(axis=0), 1e-3 * np.abs(x).mean() + 1e-30)
    scaled = (x - x.mean(axis=0)) / scales
    variances, axes = np.linalg.eigh(scaled.T @ scaled / len(x))
    scaled_axes = axes / np.sqrt(np.maximum(variances, min_variance_fraction * x.shape[1]))
    return np.linalg.qr(scaled_axes.T, mode="r") / scales


def recentre_domain(domain: Domain, inputs: FeatureSet, channels: np.ndarray) -> Domain:
    """Return the domain for a new field: feature ranges at least as wide, and its joint limits centred on the new rows.

    Parameters
    ----------
    domain : Domain
        The base model's domain.
    inputs : FeatureSet
        The features of `domain`, followed by any additional ones.
    channels : ndarray of shape (channel, row)
        The new rows' values of `inputs.channels`.

    Returns
    -------
    Domain
        Its limits for the estimate and for NDVI are not set; see `add_domain_limits`.
    """
    features = inputs.compute_features(channels).astype(float)
    added_features = features[len(domain.low) :]
    added_means = added_features.mean(axis=1)
    added_half_ranges = _NEW_FEATURE_SDS * added_features.std(axis=1) + 1e-6
    low = np.r_[domain.low, added_means - added_half_ranges]
    high = np.r_[domain.high, added_means + added_half_ranges]
    margin = _RANGE_MARGIN_FRACTION * (high - low)
    names = list(map(str, inputs.channels))
    subspace = domain.subspace
    if subspace:
        subspace = recentre_subspace(subspace, channels[[names.index(name) for name in subspace.channels]])
    ellipsoid = domain.ellipsoid
    if ellipsoid:
        x = _build_sample_matrix(channels[[names.index(name) for name in ellipsoid.channels]], ellipsoid.any_brightness)
        centre = x.mean(axis=0)
        # A light sensor may leave the overall level far from the training rows'.
        whitening = np.array(ellipsoid.whitening) * np.linalg.norm(ellipsoid.centre) / np.linalg.norm(centre)
        distances = np.linalg.norm((x - centre) @ whitening.T, axis=1)
        whitening /= max(float(np.quantile(distances, _ELLIPSOID_COVERAGE)), 1.0)
        ellipsoid = Ellipsoid.model_validate(
            dict(ellipsoid) | {"centre": centre.tolist(), "whitening": whitening.tolist()}
        )
    return Domain(
        low=np.minimum(low, features.min(axis=1) - margin).tolist(),
        high=np.maximum(high, features.max(axis=1) + margin).tolist(),
        ellipsoid=ellipsoid,
        subspace=subspace,
    )
