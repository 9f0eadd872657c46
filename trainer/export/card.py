"""The card of a newly trained model."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edge_runtime import __version__
from edge_runtime.features.feature_set import FeatureSet
from edge_runtime.model.card import Card, Provenance, ValidationMetrics
from edge_runtime.model.uncertainty import Interval
from trainer.domain import add_domain_limits, fit_domain
from trainer.folds import Split
from trainer.samples.table import Measurements, SampleTable
from trainer.scope import SessionAssignment


class TrainingRows(NamedTuple):
    """The rows that a model was fitted to. `readings` and `groups` have the shape (row,)."""

    measurements: Measurements
    readings: np.ndarray
    groups: np.ndarray
    sessions: SessionAssignment


class Method(NamedTuple):
    """How a model was trained, as its provenance states it."""

    recipe: str
    description: str
    seed: int


def build_card(
    table: SampleTable,
    rows: TrainingRows,
    inputs: FeatureSet,
    *,
    target: str,
    unit: str,
    metrics: ValidationMetrics,
    interval: Interval,
    predict_split: Callable[[Split], np.ndarray],
    method: Method,
) -> Card:
    """Return the card of a model of the features `inputs` that was fitted to `rows` of `table`.

    The domain and the scope are fitted here. For the scope, `predict_split` fits the training rows of a split of
    `rows`, and returns the predictions for its test rows.
    """
    settings = table.settings
    table_path = table.raw_table.path
    domain = fit_domain(inputs, rows.measurements.compute_channels(inputs), rows.groups)
    return Card(
        target=target,
        unit=unit,
        inputs=inputs,
        mask=settings.mask,
        shade=settings.shade,
        support=settings.support,
        pixel_size=settings.pixel_size,
        radiometry=settings.radiometry,
        nir_level=rows.measurements.nir_level,
        domain=add_domain_limits(domain, inputs, rows.measurements, rows.readings),
        interval=interval,
        scope=rows.sessions.fit_scope(rows.readings, metrics.interval or 0, predict_split),
        estimate=metrics,
        provenance=Provenance(
            software=f"spadmap {__version__}",
            table=table_path.name,
            table_sha256=hash_table_file(table_path),
            rows=len(rows.readings),
            recipe=method.recipe,
            method=method.description,
            seed=method.seed,
            simulated=settings.simulated,
        ),
    )


def hash_table_file(table_path: Path) -> str:
    """Return the SHA-256 digest of a table's file, in hexadecimal."""
    return hashlib.sha256(table_path.read_bytes()).hexdigest()
