"""Loads the model of a map, with the engine that its options select."""

from os import PathLike

from edge_runtime.core.input_types import PathInput
from edge_runtime.mapping.options import MapOptions
from edge_runtime.model.model import Model


def load_model(model: Model | PathInput | None, options: MapOptions) -> Model | None:
    """Return `model`, loaded from its path, or reloaded if `options` explicitly sets an engine or a provider."""
    if isinstance(model, str | PathLike):
        return Model.load(model, options.engine, options.provider)
    engine_options = options.model_fields_set & {"engine", "provider"}
    return Model(model.file, options.engine, options.provider) if model and engine_options else model
