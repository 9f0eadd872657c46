"""The options of ``spadmap project add``."""

from typing import Any, Literal

from pydantic import NonNegativeFloat

from edge_runtime.core.strict_model import StrictModel, make_option_field
from edge_runtime.io.vector.options import VectorOptions
from edge_runtime.sensors.options import InputOptions


class AddOptions(InputOptions, VectorOptions):
    """The options of ``spadmap project add``: those of an image, those of a vector file, and the following."""

    kind: Literal["survey", "readings", "plots", "boundary", "model"] | None = make_option_field(
        "What a table or vector file is. Default: recognised from its content."
    )
    survey: str | None = make_option_field("The survey that the readings belong to, such as 2026-06-15.", "ID")
    target: str | None = make_option_field("The column of readings. Default: spad.", "COLUMN", min_length=1)
    id: str | None = make_option_field("The column that names each plot.", "COLUMN")
    gps_error: NonNegativeFloat | None = make_option_field(
        "What the readings' positions may be off by. Default: 3, or the last value given.", "METRES", le=20
    )

    def select_fields(self, model_class: type[StrictModel]) -> dict[str, Any]:
        """Return the options that differ from their defaults and are fields of `model_class`, as JSON values."""
        return self.model_dump(mode="json", exclude_defaults=True, include=set(model_class.model_fields))
