"""A project's settings, and project.toml, whose comments survive every change."""

import tomllib
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, field_validator

from edge_runtime.core.errors import InputError, prefix_errors
from edge_runtime.core.strict_model import FilePath, StrictModel, make_option_field, validate_model
from edge_runtime.field.options import PlanOptions, PrescriptionOptions
from edge_runtime.io.text import MAX_BYTES, read_text
from edge_runtime.io.vector.options import VectorFileOptions
from edge_runtime.mapping.options import MapOptions
from edge_runtime.sensors.options import InputOptions
from spadmap.project.layout import write_text_atomically

FORMAT = 1
type ImageType = Literal["card", "mosaic", "scan"]

TEMPLATE = f"""\
# A spadmap project. After an edit, run: spadmap project update DIRECTORY
format = {FORMAT}

# For a prescription, remove the # of these lines, and move them to the end of the file.
# [prescription]
# cell = 6                # the machine's working width in metres
# rates = [120, 80, 40]   # from the palest crop to the darkest
# fallback = 80
# unit = "kg/ha"
# format = "shapefile"
"""


class PlotSettings(StrictModel):
    """Which outlines get figures, and how they are measured."""

    kind: Literal["auto", "trees", "rows", "cells", "blocks", "file"] = make_option_field(
        "auto takes the plot file if one was added, or else trees, rows or cells, block by block.", default="auto"
    )
    segment: PositiveFloat | None = make_option_field("The length of a row segment. Default: 5.", "METRES", ge=0.5)
    spacing: PositiveFloat | None = make_option_field("Cut a hedge into trees this far apart.", "METRES")
    cell: PositiveFloat = make_option_field("The side of a cell. Default: 10.", "METRES", 10.0, ge=1)
    below: PositiveFloat | None = make_option_field("Give the share of plant pixels below this.", "NUMBER")
    reference: str | None = make_option_field("What is well fertilised: a plot, or COLUMN=VALUE.", "PLOT")
    buffer: PositiveFloat | None = make_option_field("Leave out this much along each plot's edge.", "METRES")


class PlanSettings(StrictModel):
    """How many readings a plan asks for, and how precisely they can be located."""

    count: int | None = make_option_field("Default: 15, or 5 once earlier surveys have a model.", "N", ge=3, le=200)
    radius: PositiveFloat = PlanOptions.model_fields["radius"]  # type: ignore[assignment]
    gps_error: NonNegativeFloat = PlanOptions.model_fields["gps_error"]  # type: ignore[assignment]


class SurveySettings(StrictModel):
    """Where a survey came from, and how it is calibrated. A change to `inputs` needs `source` to be readable."""

    source: tuple[FilePath, ...] = ()
    inputs: InputOptions = Field(default_factory=InputOptions)


class Settings(StrictModel):
    """The content of project.toml.

    Attributes
    ----------
    format : int
        The version of the project's layout.
    title : str or None
        The title of the report.
    target : str
        What the readings measure, which is also their column in readings.csv.
    inputs : dict of str to InputOptions
        The remembered options of a new "card", "mosaic" or "scan".
    map : MapOptions
        The options of every map.
    plots : PlotSettings
    plan : PlanSettings
    prescription : PrescriptionOptions or None
        If set, the latest survey gets a prescription.
    surveys : dict of str to SurveySettings
        By survey id.
    """

    format: Literal[1]
    title: str | None = Field(None, max_length=200)
    target: str = Field("spad", min_length=1, max_length=60)
    inputs: dict[ImageType, InputOptions] = Field(default_factory=dict)
    map: MapOptions = Field(default_factory=MapOptions)
    plots: PlotSettings = Field(default_factory=PlotSettings)
    plan: PlanSettings = Field(default_factory=PlanSettings)
    prescription: PrescriptionOptions | None = None
    surveys: dict[str, SurveySettings] = Field(default_factory=dict)

    @field_validator("map", "prescription")
    @classmethod
    def _reject_boundary[Options: VectorFileOptions](cls, options: Options | None) -> Options | None:
        if options and (options.list_paths() or options.crs or options.layer):
            raise ValueError("boundary, crs and layer do not apply here; give the boundary to spadmap project add")
        return options


def read_settings(path: Path) -> Settings:
    """Read project.toml, or raise `InputError` if it is invalid or of a newer format."""
    return _parse_settings(_read_toml_text(path), path)


def _read_toml_text(path: Path) -> str:
    text, _ = read_text(path, MAX_BYTES, "utf-8")
    return text


def _parse_settings(text: str, path: Path) -> Settings:
    with prefix_errors(path):
        try:
            fields = tomllib.loads(text)
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise InputError(f"not valid TOML ({error}); put Windows paths in 'single quotes'") from None
        if isinstance(fields.get("format"), int) and fields["format"] > FORMAT:
            raise InputError(f"it has format {fields['format']}, and this release reads {FORMAT}; upgrade spadmap")
        return validate_model(Settings, fields)


def change_settings(path: Path, changes: Mapping[str, Any]) -> Settings:
    """Merge the nested `changes` into project.toml, if the result is valid. The caller holds the lock "edit".

    A value of None deletes its key, and a `StrictModel` replaces its table.
    """
    import tomlkit

    original_text = _read_toml_text(path)
    _parse_settings(original_text, path)
    document = tomlkit.parse(original_text)
    _merge_tables(document, changes)
    text = tomlkit.dumps(document)
    settings = _parse_settings(text, path)
    if text != original_text:
        write_text_atomically(path, text)
    return settings


def _merge_tables(table: MutableMapping[str, Any], changes: Mapping[str, Any]) -> None:
    for key, change in changes.items():
        value = change
        if isinstance(change, StrictModel):
            value = dict.fromkeys(table.get(key, {})) | change.model_dump(mode="json", exclude_defaults=True)
        if value is None:
            table.pop(key, None)
        elif isinstance(value, Mapping):
            has_subtable = isinstance(table.get(key), MutableMapping)
            subtable = table[key] if has_subtable else {}
            _merge_tables(subtable, value)
            if subtable and not has_subtable:
                table[key] = subtable
        elif table.get(key) != value:
            table[key] = value
