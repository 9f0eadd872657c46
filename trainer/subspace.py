"""Fits the limits of Hotelling's T² and of the residual Q to a spectral model's training rows. See docs/methods.md.

The constants were chosen on the real tables and cubes of ``python -m benchmarks spectral_domain``.
"""

from typing import NamedTuple

import numpy as np

from edge_runtime.features.formula import Channel
from edge_runtime.model.subspace import Normalisation, Subspace
from trainer.folds import make_k_fold_splits
from trainer.uncertainty import compute_conformal_quantile

_SCORE_COUNT = 5
_SKETCH_COUNT = 6
_AXIS_COUNT = _SCORE_COUNT + _SKETCH_COUNT
_COVERAGE = 0.92  # the fraction of the held-out groups' rows that each of the two limits contains
_FOLD_COUNT = 5
# Pixels are noisier than the rows, which are means. So these fractions of the total variance are lower limits.
_MIN_SCORE_VARIANCE_FRACTION = 2e-4
_MIN_RESIDUAL_FRACTION = 0.02
# A channel is divided by its SD, combined with this noise level so that a nearly constant one is not amplified.
_REFLECTANCE_NOISE = 0.005
_DERIVATIVE_NOISE = 1e-3  # reflectance per nm
_BRIGHTNESS_SD = 0.03  # relative; from the tilt of a leaf's surface
_PADDING_FRACTION = 1e-6  # of the values' magnitude
_SIGNIFICANT_DIGITS = 8  # of the axes in the card, which the runtime reads as float32


class _Components(NamedTuple):
    """A principal component model. `axes` is (coordinate, channel), and `variances` are those of the scores."""

    axes: np.ndarray
    centre: np.ndarray
    variances: np.ndarray
    min_residual: float


def fit_subspace(
    channels: list[Channel], values: np.ndarray, groups: np.ndarray, normalisation: Normalisation
) -> Subspace:
    """Fit the principal components of the training rows, and limits of T² and Q that hold for held-out rows.

    Parameters
    ----------
    channels : list of Channel
        The linear channels. There must be more than the subspace has axes.
    values : ndarray of shape (channel, row)
        The training rows' values of `channels`.
    groups : ndarray of shape (row,)
        Rows of one group are held out together when the limits are set.
    normalisation : {"none", "brightness", "snv"}
        Whether the model ignores nothing, a spectrum's gain, or its gain and its offset.

    Returns
    -------
    Subspace
        Its radii include the limits.
    """
    x = values.T.astype(float)
    noise = np.array([_DERIVATIVE_NOISE if channel.source == "D" else _REFLECTANCE_NOISE for channel in channels])
    t_squared = np.empty(len(x))
    residuals = np.empty(len(x))
    for train, test in make_k_fold_splits(groups, _FOLD_COUNT, seed=0):
        components = _fit_components(x[train], noise, normalisation)
        squares = (_normalise_rows(x[test] @ components.axes.T, normalisation) - components.centre) ** 2
        t_squared[test] = (squares[:, :_SCORE_COUNT] / components.variances).sum(axis=1)
        residuals[test] = squares[:, _SCORE_COUNT:].sum(axis=1)
    components = _fit_components(x, noise, normalisation)
    max_t_squared = max(compute_conformal_quantile(t_squared, _COVERAGE), _SCORE_COUNT)
    max_residual = max(compute_conformal_quantile(residuals, _COVERAGE), components.min_residual)
    return Subspace(
        channels=tuple(map(str, channels)),
        axes=tuple(tuple(float(f"{weight:.{_SIGNIFICANT_DIGITS}g}") for weight in axis) for axis in components.axes),
        centre=components.centre.tolist(),
        radii=np.sqrt([*(max_t_squared * components.variances), *[max_residual] * _SKETCH_COUNT]).tolist(),
        score_count=_SCORE_COUNT,
        normalisation=normalisation,
    )


def recentre_subspace(subspace: Subspace, values: np.ndarray) -> Subspace:
    """Return `subspace` centred on the (channel, row) `values` of a new field, and widened to contain most of them."""
    coordinates = _normalise_rows(values.T.astype(float) @ np.transpose(subspace.axes), subspace.normalisation)
    centre = coordinates.mean(axis=0)
    # A light sensor may leave the overall level far from the training rows'.
    radii = np.array(subspace.radii) * np.linalg.norm(centre) / np.linalg.norm(subspace.centre)
    for part in np.s_[: subspace.score_count], np.s_[subspace.score_count :]:
        distances = np.linalg.norm(((coordinates - centre) / radii)[:, part], axis=1)
        radii[part] *= max(float(np.quantile(distances, _COVERAGE)), 1.0)
    return Subspace.model_validate(dict(subspace) | {"centre": centre.tolist(), "radii": radii.tolist()})


def _normalise_rows(x: np.ndarray, normalisation: Normalisation) -> np.ndarray:
    return x if normalisation == "none" else x / np.linalg.norm(x, axis=1, keepdims=True)


def _fit_components(x: np.ndarray, noise: np.ndarray, normalisation: Normalisation) -> _Components:
    """Fit the components to `x`, of shape (row, channel). `noise` is each channel's noise level."""
    channel_count = x.shape[1]
    if normalisation == "snv":
        scales = np.full(channel_count, np.sqrt(channel_count - 1))
        x = x - x.mean(axis=1, keepdims=True)
        total_variance = _normalise_rows(x, normalisation).var(axis=0).sum()
    elif normalisation == "brightness":
        x = _normalise_rows(x, normalisation) * np.median(np.linalg.norm(x, axis=1))
        scales = np.hypot(x.std(axis=0), noise)
        total_variance = channel_count / np.mean(np.sum((x / scales) ** 2, axis=1))
    else:
        x = np.vstack([x * (1 - _BRIGHTNESS_SD), x * (1 + _BRIGHTNESS_SD)])
        scales = np.hypot(x.std(axis=0), noise)
        total_variance = channel_count
    scaled = _normalise_rows(x / scales, normalisation)
    score_axes, sketch_axes = _fit_axes(scaled)
    variances, rotation = np.linalg.eigh(np.cov(scaled @ score_axes.T, rowvar=False, bias=True))
    axes = np.vstack([rotation.T @ score_axes, sketch_axes]) / scales
    if normalisation == "snv":
        axes -= axes.mean(axis=1, keepdims=True)
    return _Components(
        axes=axes,
        centre=_normalise_rows(x @ axes.T, normalisation).mean(axis=0),
        variances=np.maximum(variances, _MIN_SCORE_VARIANCE_FRACTION * total_variance),
        min_residual=_MIN_RESIDUAL_FRACTION * total_variance,
    )


def _fit_axes(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the principal axes of the uncentred (row, channel) `x`, and the axes of the residual's sketch.

    Each sketch axis is one of the next principal axes, plus a random combination of all remaining dimensions. So the
    sketch's sum of squares is exact for the usual residuals, and unbiased for any other.
    """
    rng = np.random.default_rng(0)
    channel_count = x.shape[1]
    padding = _PADDING_FRACTION * np.abs(x).mean() * rng.normal(size=(_AXIS_COUNT, channel_count))  # for few rows
    basis = np.linalg.svd(np.vstack([x, padding]), full_matrices=False).Vh[:_AXIS_COUNT]
    random_axes = rng.choice([-1, 1], (_SKETCH_COUNT, channel_count)) / np.sqrt(_SKETCH_COUNT)
    return basis[:_SCORE_COUNT], basis[_SCORE_COUNT:] + random_axes - random_axes @ basis.T @ basis
