"""The options that describe an input where its files do not."""

from collections.abc import Mapping, Sequence
from datetime import date
from os import PathLike
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import BeforeValidator, ConfigDict, PositiveFloat, field_validator

from edge_runtime.core.errors import UnusedOptionError
from edge_runtime.core.input_types import PathInput
from edge_runtime.core.strict_model import FilePath, StrictModel, make_option_field

LightCalibration = Literal["auto", "panel", "sensor", "both"]
_Day = Annotated[date, BeforeValidator(lambda day: date.fromisoformat(day) if isinstance(day, str) else day)]
CommaSeparated = Annotated[
    str, BeforeValidator(lambda value: ",".join(map(str, value)) if isinstance(value, list | tuple) else value)
]


class InputOptions(StrictModel):
    """The options for reading and calibrating an input. Each is also a command-line option; see docs/inputs.md.

    Attributes
    ----------
    bands : str or None
        A mosaic's bands in order, by name or in nm, separated by commas.
    camera : str or None
        The camera that gives named bands their wavelengths, such as "mavic3m".
    scale : float or None
        The stored value that means a reflectance of 1.
    panel : tuple of Path
        For each panel shot, one of its files or a pattern.
    panel_reflectance : str or None
        One value, or one for each band, as in "blue=0.67,green=0.69" or the same as a dict.
    panel_region : str or None
        The panel's left, top, right and bottom in pixels, if it is not detected.
    light : {"auto", "panel", "sensor", "both"}
        Whether a panel, the light sensor or both calibrate the input.
    height : float or None
        The camera's height above the ground, in metres.
    telemetry : Path or None
        The autopilot's .tlog file, for each capture's position and attitude.
    camera_turn : float or None
        The angle in degrees by which the image's top points right of the drone's nose.
    gimbal : bool
        With `telemetry`, whether the camera stays level and follows only the heading.
    date : date or None
        The day of an input that states none.
    view_angle : {"auto", "none"}
        "none" disables the view-angle correction of raw captures.
    white, dark : Path or None
        A cube's white and dark references. The defaults are those beside it.
    no_dark : bool
        Whether the dark is already subtracted from a cube and its white reference.
    white_dark : Path or None
        A dark reference at the white reference's exposure, if that differs from the cube's.
    no_warp : bool
        Whether each band stays on its file's own pixels, to check the radiometry.
    threads : int or None
        The thread count. The default is the number of cores, up to 4.

    Examples
    --------
    >>> options = spadmap.InputOptions(bands=["green", "red", "rededge", "nir"], camera="mavic3m", date="2026-06-15")
    >>> options.bands
    'green,red,rededge,nir'
    """

    model_config = ConfigDict(coerce_numbers_to_str=True)

    bands: CommaSeparated | None = make_option_field("A mosaic's bands in order, by name or nm: green,red,rededge,nir.")
    camera: str | None = make_option_field(
        "Gives named bands their wavelengths: mavic3m, p4m, rededge or another camera."
    )
    scale: PositiveFloat | None = make_option_field(
        "The stored value that means a reflectance of 1, such as 32768.", "NUMBER"
    )
    panel: tuple[FilePath, ...] = make_option_field("A panel shot: one of its files, or a quoted pattern.", "PATH", ())
    panel_reflectance: str | None = make_option_field("One value, or blue=0.67,green=0.69,...")
    panel_region: CommaSeparated | None = make_option_field(
        "The panel's pixels, if it is not found.", "LEFT,TOP,RIGHT,BOTTOM"
    )
    light: LightCalibration = make_option_field(
        "Whether a panel, the light sensor or both calibrate the input.", default="auto"
    )
    height: PositiveFloat | None = make_option_field("The camera's height above the ground.", "METRES")
    telemetry: FilePath | None = make_option_field(
        "The autopilot's .tlog, for each capture's position and attitude.", "PATH"
    )
    camera_turn: float | None = make_option_field(
        "How far the picture's top points right of the drone's nose.", "DEGREES"
    )
    gimbal: bool = make_option_field(
        "With telemetry: the camera is held level, and follows only the heading.", default=False
    )
    date: _Day | None = make_option_field("The day of an input that states none, such as 2026-06-15.", "DAY")
    view_angle: Literal["auto", "none"] = make_option_field(
        "none leaves raw captures as they were seen.", default="auto"
    )
    white: FilePath | None = make_option_field("A cube's white reference. Default: the one beside it.", "PATH")
    dark: FilePath | None = make_option_field("A cube's dark reference. Default: the one beside it.", "PATH")
    no_dark: bool = make_option_field(
        "The dark is subtracted already, from a cube and its white reference.", default=False
    )
    white_dark: FilePath | None = make_option_field(
        "A dark reference taken at the white's exposure, if that differs.", "PATH"
    )
    no_warp: bool = make_option_field(
        "Keep each band on its file's own pixels, to check the radiometry.", default=False
    )
    threads: int | None = make_option_field("Default: the cores, up to 4.", "INTEGER", ge=1, le=256)

    if TYPE_CHECKING:  # the fields' own types are those after validation

        def __init__(
            self,
            *,
            bands: str | Sequence[str | float] | None = ...,
            camera: str | None = ...,
            scale: float | None = ...,
            panel: PathInput | Sequence[PathInput] = ...,
            panel_reflectance: str | float | Mapping[str, float] | None = ...,
            panel_region: str | Sequence[int] | None = ...,
            light: LightCalibration = ...,
            height: float | None = ...,
            telemetry: PathInput | None = ...,
            camera_turn: float | None = ...,
            gimbal: bool = ...,
            date: _Day | str | None = ...,
            view_angle: Literal["auto", "none"] = ...,
            white: PathInput | None = ...,
            dark: PathInput | None = ...,
            no_dark: bool = ...,
            white_dark: PathInput | None = ...,
            no_warp: bool = ...,
            threads: int | None = ...,
        ) -> None: ...

    @field_validator("panel", mode="before")
    @classmethod
    def _accept_one_panel(cls, panel: object) -> object:
        return [panel] if isinstance(panel, str | PathLike) else panel

    @field_validator("panel_reflectance", mode="before")
    @classmethod
    def _accept_reflectance_by_band(cls, values: object) -> object:
        return ",".join(f"{band}={value}" for band, value in values.items()) if isinstance(values, Mapping) else values

    @field_validator("camera")
    @classmethod
    def _validate_camera(cls, camera: str | None) -> str | None:
        if camera:
            from edge_runtime.sensors.cameras.registry import get_camera_bands  # too slow to load for --help

            get_camera_bands(camera)
        return camera

    def reject_options(self, input_description: str, *names: str) -> None:
        """Raise InputError if any option in `names` is set, since it would have no effect on `input_description`."""
        for name in names:
            if getattr(self, name) != InputOptions.model_fields[name].default:
                message = f"--{name.replace('_', '-')} does not apply to {input_description}; leave it out"
                raise UnusedOptionError(message).with_options(name)
