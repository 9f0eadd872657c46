"""The options that control how a scene is mapped."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, PositiveFloat, model_validator

from edge_runtime.core.strict_model import FilePath, make_option_field
from edge_runtime.features.support import Support
from edge_runtime.io.vector.options import VectorFileOptions

_Support = Annotated[
    Support, BeforeValidator(lambda size: size if isinstance(size, Support) else Support.from_text(str(size)))
]


class MapOptions(VectorFileOptions):
    """The options of `spadmap map`, described in docs/maps.md. None selects the value in the model card."""

    mask: Literal["auto", "none"] | None = make_option_field(
        "none takes soil and shadow too. Default: the model's, or auto."
    )
    shade: Literal["auto", "none"] | None = make_option_field(
        "none leaves shade in, as it is. Default: the model's, or auto."
    )
    weeds: Literal["auto", "keep"] = make_option_field(
        "keep maps the vegetation between crowns or rows too.", default="auto"
    )
    cloud_shadow: Literal["auto", "keep"] = make_option_field("keep maps a wide shadow as it is.", default="auto")
    boundary: FilePath | None = make_option_field(
        "Map only inside the polygons of this file, such as a GeoJSON or KML.", "FILE"
    )
    support: _Support | None = make_option_field(
        "A map's averaging window, such as 0.5m or 7px; 0 for raw pixels.", "SIZE"
    )
    gsd: PositiveFloat | None = make_option_field("Average to this pixel size, or state an unknown one.", "METRES")
    engine: Literal["auto", "onnxruntime"] = make_option_field("auto uses spadmap's own kernels.", default="auto")
    provider: tuple[str, ...] = make_option_field(
        "An execution provider of ONNX Runtime.", default=("CPUExecutionProvider",)
    )

    @model_validator(mode="after")
    def _check_vector_options(self) -> MapOptions:
        self.require_file("--boundary")
        return self
