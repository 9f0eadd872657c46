"""The readings and surveys of a season, and the checks of a reading's values that need no image."""

from datetime import date
from pathlib import Path
from typing import NamedTuple

from edge_runtime.core.formatting import format_list
from edge_runtime.core.scene import Scene
from edge_runtime.inputs.loading import open_scenes
from edge_runtime.model.traits import is_spad
from edge_runtime.sensors.options import InputOptions
from edge_runtime.zones.options import ZoneOptions
from spadmap.project.readings import MAX_SPAD, MIN_SPAD

DEFAULT_RADIUS_METRES = 1.0  # as `plan` has
# A slipped decimal point changes a value tenfold. Leaves of one plant are taken to differ by less than both of these.
_MAX_LEAF_RATIO = 5.0
_MAX_LEAF_DIFFERENCE_SPAD = 20.0


class PlantReading(NamedTuple):
    """The meter's values at one plant or leaf of the survey `survey`.

    `leaf` locates it in a scan. In a field, `plot` does, or else the position in degrees with a `radius` in metres.
    """

    id: str
    survey: str
    values: tuple[float, ...]
    plot: str = ""
    leaf: int | None = None
    longitude: float | None = None
    latitude: float | None = None
    radius: float | None = None


class SeasonSurvey(NamedTuple):
    """A flight, mosaic or scan that readings may belong to.

    Attributes
    ----------
    day : date or None
        When it was captured.
    reflectance_path : Path
        Its calibrated bands, with the alignment applied.
    plots : ZoneOptions or None
        The outlines that are valid on it.
    shift_metres : float
        The distance by which the alignment moved it.
    """

    id: str
    day: date | None
    reflectance_path: Path
    plots: ZoneOptions | None = None
    shift_metres: float = 0.0

    def open_scene(self) -> Scene:
        """Open the reflectance."""
        (scene,) = open_scenes([self.reflectance_path], InputOptions())
        return scene


def describe_value_error(values: tuple[float, ...], target: str) -> str | None:
    """Return why the `values` of one plant cannot be readings of `target`, or None if they can."""
    if not is_spad(target):
        return None
    for value in values:
        if not MIN_SPAD <= value <= MAX_SPAD:
            return f"{value:g} is outside a meter's range of {MIN_SPAD:g} to {MAX_SPAD:g}"
    if max(values) > max(_MAX_LEAF_RATIO * min(values), min(values) + _MAX_LEAF_DIFFERENCE_SPAD):
        return f"its values {format_list(f'{value:g}' for value in values)} differ too much to be of one plant"
    return None
