"""The properties of a model, as `spadmap inspect` prints them and a notebook shows them."""

from typing import Any

from edge_runtime.core.bands import describe_bands
from edge_runtime.model.card import Card
from edge_runtime.model.scope import SamplingSession

_MAX_LISTED_ITEMS = 30


def describe_model(card: Card, engine_name: str, sha256: str) -> dict[str, Any]:
    """Return the target, lineage, error and inputs of a model. A property that is unknown is None."""
    metrics = card.estimate
    provenance = card.provenance
    features = [
        feature.name if feature.name == feature.formula else f"{feature.name} = {feature.formula}"
        for feature in card.inputs.features
    ]
    if len(features) > _MAX_LISTED_ITEMS:
        features[_MAX_LISTED_ITEMS:] = [f"and {len(features) - _MAX_LISTED_ITEMS} more; --json lists all"]
    return {
        "kind": "model",
        "target": card.ranking_name if card.relative else card.target,
        "unit": None if card.relative else card.unit or None,
        "lineage": card.lineage,
        "method": provenance.method,
        "trained on": f"{provenance.rows} {'simulated ' if provenance.simulated else ''}rows of {provenance.table}",
        "adapted to": [f"{adaptation.rows} readings of {adaptation.table}" for adaptation in card.adaptations],
        "held-out error": f"RMSE {metrics.rmse:.3g}, R2 {metrics.r2:.2f} ({metrics.quality}); {metrics.validation}",
        "90 % interval": card.interval
        and f"±{min(card.interval.half_widths):.2g} to ±{max(card.interval.half_widths):.2g}",
        "bands": describe_bands(card.inputs.bands) or "by wavelength, as in the features",
        "radiometry": card.radiometry,
        "readings": card.scope and [_describe_session(session) for session in card.scope.occasions[:_MAX_LISTED_ITEMS]],
        "support": str(card.support or "the default"),
        "pixel size": card.pixel_size and f"{card.pixel_size:g} m",
        "engine": engine_name,
        "sha256": sha256,
        "features": features,
    }


def _describe_session(session: SamplingSession) -> str:
    position = None
    if session.bounds:
        west, south, *_ = session.bounds
        position = f"{south:.3f}, {west:.3f}"
    day = session.day or "an unknown day"
    location = session.field or position or "an unknown place"
    return f"{session.readings} on {day} at {location}"
