"""A linear spectral model as a function of a few projections of its channels. See docs/methods.md.

Projection commutes with averaging over the support, so a map needs to average only the projected planes.
"""

from dataclasses import dataclass

import numpy as np

from edge_runtime.features.formula import Channel, parse_channel
from edge_runtime.features.scatter import SCATTER_METHODS
from edge_runtime.model.card import Card
from edge_runtime.model.engines.linear import LinearEngine
from edge_runtime.model.model import Model
from edge_runtime.model.subspace import Subspace, compute_lengths

# A model is projected only if that changes its unflagged estimates by less than this fraction of its RMSE.
MAX_ERROR_RMSE_FRACTION = 0.1


@dataclass(frozen=True)
class ProjectedModel:
    """Computes the estimate as ``offset + numerator / divisor``, and tests the domain, from projections alone.

    Attributes
    ----------
    weights : ndarray
        (projection, channel): the subspace's axes, the numerator, and for MSC the divisor.
    scatter_method : {"SNV", "MSC", None}
        With SNV, the divisor is the length of the subspace's coordinates. With None, it is 1.
    """

    subspace: Subspace
    weights: np.ndarray
    offset: float
    scatter_method: str | None

    def predict_flagged(self, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the float32 (values, flags) of a table whose first rows are the projections."""
        axis_count = len(self.subspace.axes)
        coordinates = table[:axis_count]
        values = table[axis_count]
        with np.errstate(divide="ignore", invalid="ignore"):
            if self.scatter_method == "SNV":
                values = values / compute_lengths(coordinates)
            elif self.scatter_method == "MSC":
                gains = table[axis_count + 1]
                values = np.where(gains > 0, values / gains, np.float32(np.nan))
        flags = self.subspace.compute_distances(coordinates) > 1
        return values + np.float32(self.offset), flags.astype(np.float32)


def project_model(model: Model) -> ProjectedModel | None:
    """Return `model` as a function of projections, or None if its estimates or its flags need more than those."""
    card = model.card
    subspace = card.domain.subspace
    engine = model.engine
    features = [channel for feature in card.inputs.features if (channel := parse_channel(feature.formula))]
    scatter_methods = {channel.source if channel.source in SCATTER_METHODS else None for channel in features}
    is_linear = isinstance(engine, LinearEngine) and len(features) == len(card.inputs.features)
    if not (subspace and is_linear and len(scatter_methods) == 1) or card.leverage:
        return None
    assert isinstance(engine, LinearEngine)
    (scatter_method,) = scatter_methods
    if subspace.channels != tuple(map(str, card.inputs.channels)):
        return None
    if scatter_method == "SNV" and subspace.normalisation != "snv":
        return None
    rows, offset = _fold_weights(card, features, engine.weights, scatter_method)
    projected = ProjectedModel(subspace, np.vstack([subspace.axes, *rows]), engine.offset + offset, scatter_method)
    max_error = MAX_ERROR_RMSE_FRACTION * card.estimate.rmse
    return projected if _estimate_error(model, projected, engine.weights) <= max_error else None


def _fold_weights(
    card: Card, features: list[Channel], weights: np.ndarray, scatter_method: str | None
) -> tuple[list[np.ndarray], float]:
    """Return the numerator's weights by channel, followed by any divisor's, and the offset that MSC adds."""
    indices = {channel: index for index, channel in enumerate(card.inputs.channels)}

    def index_weights(channels: list[Channel], channel_weights: np.ndarray) -> np.ndarray:
        return np.bincount([indices[channel] for channel in channels], channel_weights, minlength=len(indices))

    scatter = card.inputs.scatter
    if not (scatter and scatter_method):
        return [index_weights(features, weights)], 0.0
    numerator = index_weights([channel._replace(source="S") for channel in features], weights)
    numerator -= index_weights(scatter.channels, np.full(len(scatter.channels), weights.sum() / len(scatter.channels)))
    if scatter_method == "SNV":
        return [numerator], 0.0
    return [numerator, index_weights(scatter.channels, scatter.gain_weights)], weights.sum() * np.mean(
        scatter.reference
    )


def _estimate_error(model: Model, projected: ProjectedModel, weights: np.ndarray) -> float:
    """Return about the largest change that projection makes to an unflagged estimate.

    It comes from float32 rounding of the largest terms. With SNV, the sketch may also miss or double the part of the
    spectrum's variance that is outside the principal components, which is under the limit of Q.
    """
    domain = model.card.domain
    magnitudes = np.maximum(np.abs(domain.low), np.abs(domain.high))
    error = float(np.finfo(np.float32).eps * (np.abs(weights) @ magnitudes))
    if projected.scatter_method == "SNV":
        max_residual = projected.subspace.radii[-1] ** 2
        error += max_residual * abs(model.typical_value - projected.offset) / 2
    return error
