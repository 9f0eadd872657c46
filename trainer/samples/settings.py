"""How the rows of a sample table were measured. A file beside the table states it, or a column of the table."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, get_args

from pydantic import PositiveFloat, ValidationError

from edge_runtime.core.bands import Band
from edge_runtime.core.errors import InputError
from edge_runtime.core.strict_model import StrictModel, format_validation_error
from edge_runtime.features.plant_channels import MaskMode
from edge_runtime.features.support import Support
from edge_runtime.features.texture import TextureSettings
from edge_runtime.io.tables.text_table import TextTable
from edge_runtime.model.card import Calibration, Subject

RADIOMETRY_COLUMN = "radiometry"
SETTINGS_COLUMN = "spadmap_settings"  # of a data frame, which has no file beside it
_PIXEL_SIZE_RATIO_RANGE = (0.9, 1.5)  # a table's over a model's, within which textures are comparable


class TableSettings(StrictModel):
    """How a table's rows were measured. `extract` writes this beside the table.

    Attributes
    ----------
    bands : tuple of Band
        The named bands of the images.
    radiometry : Calibration
        How the images were calibrated.
    mask, shade : MaskMode or bool
        The mode of the plant mask, and whether the shade correction was applied.
    support : Support or None
        The size of the area over which a map should average pixels to resemble a row.
    pixel_size : PositiveFloat or None
        The largest pixel size of the images, in metres.
    simulated : bool
        Whether any image was simulated.
    subject : Subject or None
        Whether the images show leaves at close range, or a canopy.
    """

    format: Literal[1, 2] = 2
    bands: tuple[Band, ...] = ()
    radiometry: Calibration = "reflectance"
    mask: MaskMode = "auto"
    shade: bool = False
    support: Support | None = None
    pixel_size: PositiveFloat | None = None
    texture: TextureSettings | None = None
    simulated: bool = False
    subject: Subject | None = None


# A table with no settings contains means over whole plots, which the shade correction does not change.
DEFAULT_SETTINGS = TableSettings(shade=True)


def get_settings_path(table_path: Path) -> Path:
    """Return the path of the `TableSettings` file for the table at `table_path`."""
    return table_path.with_suffix(".settings.json")


def read_settings_file(table_path: Path) -> TableSettings | None:
    """Return the settings beside the table at `table_path`, or None if there is no such file."""
    path = get_settings_path(table_path)
    try:
        return TableSettings.model_validate_json(path.read_text("utf-8-sig")) if path.exists() else None
    except (ValidationError, UnicodeDecodeError) as error:
        problem = format_validation_error(error) if isinstance(error, ValidationError) else "not text in UTF-8"
        raise InputError(f"{path}: {problem}; copy it again, or run extract again") from None


def read_settings_column(raw_table: TextTable, band_columns: Sequence[int]) -> TableSettings | None:
    """Return the common settings of the rows that have a value in `band_columns`, or None if no row states any.

    Raises
    ------
    InputError
        If a cell is invalid, or the rows differ in their bands, calibration or shade correction.
    """
    column = raw_table.find_column(SETTINGS_COLUMN)
    if column is None:
        return None
    line_by_text: dict[str, int] = {}
    for row, line_number in zip(raw_table.rows, raw_table.line_numbers, strict=True):
        if any(row[band_column] for band_column in band_columns):
            line_by_text.setdefault(row[column], line_number)
    if not any(line_by_text):
        return None
    settings_by_line = {
        line: _parse_cell(text, f"{raw_table.path}, line {line}") for text, line in line_by_text.items()
    }
    (first_line, first), *others = settings_by_line.items()
    for line, settings in others:
        if names := [
            name for name in ("bands", "radiometry", "shade") if getattr(settings, name) != getattr(first, name)
        ]:
            raise InputError(
                f"{raw_table.path}: lines {first_line} and {line} differ in the {' and '.join(names)} of their "
                f"{SETTINGS_COLUMN}; one model needs rows that were extracted alike"
            )
    return merge_settings(list(settings_by_line.values()))


def _parse_cell(text: str, location: str) -> TableSettings:
    try:
        return TableSettings.model_validate_json(text) if text else DEFAULT_SETTINGS
    except ValidationError as error:
        raise InputError(f"{location}, {SETTINGS_COLUMN}: {format_validation_error(error)}; extract again") from None


def merge_settings(all_settings: Sequence[TableSettings]) -> TableSettings:
    """Return the first of `all_settings` for the pooled rows, with textures only if they are comparable in all."""
    first = all_settings[0]
    has_comparable_textures = all(
        settings.texture == first.texture and is_comparable_pixel_size(settings.pixel_size, first.pixel_size)
        for settings in all_settings
    )
    return first.model_copy(
        update={
            "texture": first.texture if has_comparable_textures else None,
            "simulated": any(settings.simulated for settings in all_settings),
        }
    )


def is_comparable_pixel_size(pixel_size: float | None, reference: float | None) -> bool:
    """Return whether textures of `pixel_size` resemble those of `reference`. An unknown size is accepted."""
    min_ratio, max_ratio = _PIXEL_SIZE_RATIO_RANGE
    return not (pixel_size and reference) or min_ratio <= pixel_size / reference <= max_ratio


def apply_radiometry_column(settings: TableSettings, raw_table: TextTable) -> TableSettings:
    """Return `settings` with the calibration that the table's radiometry column states, if any.

    The column keeps light-sensor values from being read as reflectance when the settings file is lost.
    """
    column = raw_table.find_column(RADIOMETRY_COLUMN)
    stated_values = set() if column is None else {text.lower() for text in raw_table.get_texts(column) if text}
    if len(stated_values) > 1 or stated_values - set(get_args(Calibration)):
        raise InputError(
            f"{raw_table.path}: radiometry must be the same in every row: reflectance, sensor-only or unstated"
        )
    return settings.model_copy(update={"radiometry": stated_values.pop()}) if stated_values else settings
