"""Corrections to a flight's previous maps, which a later map carries in a tag and in its manifest."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import ConfigDict, Field, TypeAdapter

from edge_runtime.core.strict_model import StrictModel
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mapping.summary import ID_PATTERN

MAX_CORRECTIONS = 24
NODES_PER_AXIS = 6  # of the grid of `offsets` and `shifts`
_TAG = "SPADMAP_CORRECTIONS"


class Correction(StrictModel):
    """A correction to the position and the estimates of the map `id`, relative to that map as it was sent.

    Of several corrections to one map, only that with the highest `number` applies.
    """

    model_config = ConfigDict(extra="ignore")  # later releases may add keys

    id: str = Field(pattern=ID_PATTERN)
    number: int
    move: tuple[float, float, float, float] = Field(
        description="east and north of the map's centre in metres, then degrees anticlockwise and a scale about it"
    )
    offsets: tuple[float, ...] = Field(
        min_length=NODES_PER_AXIS**2,
        max_length=NODES_PER_AXIS**2,
        description="added to the estimate: row by row from corner to corner of the map, and bilinear between",
    )
    shifts: tuple[int, ...] | None = Field(
        default=None,
        min_length=2 * NODES_PER_AXIS**2,
        max_length=2 * NODES_PER_AXIS**2,
        description="added to the position after `move`: east and north in centimetres, at each node of `offsets`",
    )
    position_error: float | None = Field(
        default=None, ge=0, description="the 90th percentile of the corrected map's position error, in metres"
    )
    is_tied: bool | None = Field(default=None, description="whether the map's capture matches another capture")


Corrections = Annotated[tuple[Correction, ...], Field(max_length=MAX_CORRECTIONS)]
_adapter = TypeAdapter[Corrections](Corrections)


def build_correction_tags(corrections: Sequence[Correction]) -> dict[str, str]:
    """Return the GeoTIFF tags that store `corrections` as JSON, or no tag if there are none."""
    return {_TAG: _adapter.dump_json(tuple(corrections)).decode()} if corrections else {}


def read_corrections(map_file: MapFile) -> Corrections:
    """Return the corrections that `map_file` carries, which are none if it has no such tag."""
    with map_file.open_dataset() as dataset:
        return _adapter.validate_json(dataset.tags().get(_TAG, "[]"))
