"""The options that apply to every vector file of a command."""

from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import (
    ConfigDict,
    PositiveFloat,
    PrivateAttr,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
)

from edge_runtime.core.errors import InputError
from edge_runtime.core.strict_model import StrictModel, make_option_field
from edge_runtime.io.temporary import TemporaryPath

VECTOR_SUFFIXES = (".geojson", ".json", ".gpkg", ".shp", ".zip", ".kml", ".kmz", ".fgb", ".gpx")
VECTOR_FORMATS = "GeoJSON, GeoPackage, shapefile, KML, KMZ, FlatGeobuf, GPX, ISOXML, or a table"

# The option through which a file was given.
Role = Literal["plots", "boundary", "reference", "corners", "samples"]


def resolve_task_path(path: Path) -> Path:
    """Return the TASKDATA.XML in the directory `path` or in its TASKDATA subdirectory, or else `path`."""
    patterns = ("taskdata.xml", "taskdata/taskdata.xml")
    return next((match for pattern in patterns for match in path.glob(pattern, case_sensitive=False)), path)


class VectorFileOptions(StrictModel):
    """How to read vector files. One value of each option serves all the files of a command; see docs/inputs.md."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    crs: str | None = make_option_field(
        "Of a vector file, such as EPSG:32611. Default: the file's own, or else the image's."
    )
    layer: str | None = make_option_field(
        "A vector file's layer, KML folder or ISOXML field. For two files: A,B or plots=A,boundary=B.", "NAME"
    )
    encoding: str | None = make_option_field(
        "Of a table or shapefile that is not in UTF-8, such as cp1254. Default: detected."
    )
    _shared_paths: tuple[Path, ...] = PrivateAttr(())

    @field_validator("boundary", "plots", check_fields=False)
    @classmethod
    def _resolve_directory(cls, path: Path | None) -> Path | None:
        """Store the task file instead of its directory, so that it is protected from being overwritten."""
        return path and resolve_task_path(path)

    @field_validator("boundary", "plots", "previous", "corners", "design", mode="wrap", check_fields=False)
    @classmethod
    def _accept_data(cls, value: object, validate_path: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        """Write data in memory to a temporary file, which lasts as long as these options. Settings files have paths."""
        if isinstance(value, TemporaryPath):
            return value
        if value is None or isinstance(value, str | PathLike) or info.context:
            return validate_path(value)
        from edge_runtime.io.in_memory import to_input_path  # too slow to load for --help

        return to_input_path(value, str(info.field_name))

    def list_paths(self) -> list[Path]:
        """Return the files that these options apply to."""
        option_paths = [value for _, value in self if isinstance(value, Path)]
        return list(dict.fromkeys([*option_paths, *self._shared_paths]))

    def with_shared_paths(self, *paths: Path | str | None) -> Self:
        """Return a copy that also applies to `paths`. A value that names no existing file is ignored."""
        options = self.model_copy()
        existing_paths = [resolve_task_path(Path(path)) for path in paths if path and Path(path).exists()]
        options._shared_paths = (*self._shared_paths, *existing_paths)
        return options

    def inherit_from(self, other: VectorFileOptions) -> Self:
        """Return a copy that also applies to the files of `other`, with the values of `other` where it has none."""
        values = {name: getattr(self, name) or getattr(other, name) for name in VectorFileOptions.model_fields}
        return self.model_copy(update=values).with_shared_paths(*other.list_paths())

    def require_file(self, file_options: str) -> None:
        """Raise an InputError that names `file_options` if `crs` or `layer` is given without a file."""
        if (self.crs or self.layer) and not self.list_paths():
            raise InputError(f"--crs and --layer need a vector file; give {file_options}, or omit them")


class VectorOptions(VectorFileOptions):
    """The options of a file that may contain points."""

    radius: PositiveFloat | None = make_option_field("Round each point, unless the file has a radius column.", "METRES")
