"""Tells what each input is: imagery, a finished map, readings, plots, a boundary or a model."""

import glob
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import shapely

from edge_runtime.core.errors import InputError
from edge_runtime.core.formatting import format_list
from edge_runtime.core.progress import track_progress
from edge_runtime.field.meter_columns import find_replicate_names, find_spad_columns
from edge_runtime.inputs.discovery import INPUT_SUFFIXES, expand_input_paths, find_inputs, identify_file
from edge_runtime.io.raster.raster_file import RasterFile
from edge_runtime.io.tables.text_table import TextTable
from edge_runtime.io.vector.options import VECTOR_SUFFIXES, VectorFileOptions, resolve_task_path
from edge_runtime.io.vector.reader import VectorFile
from edge_runtime.model.traits import detect_trait, is_spad
from edge_runtime.receiver.field_catalog import list_field_records
from edge_runtime.sensors.cameras.tags import TIFF_SUFFIXES
from edge_runtime.sensors.options import InputOptions
from edge_runtime.sensors.orthomosaic import SUMMARY_TAG
from spadmap.project.layout import Layout
from spadmap.project.options import AddOptions
from spadmap.project.settings import ImageType

type InputType = ImageType | Literal["map", "model", "boundary", "plots", "readings"]

_ORDER = ("model", "card", "mosaic", "scan", "map", "boundary", "plots", "readings")  # each may need those before it
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".xls", ".ods")
_SHAPEFILE_PARTS = (".shx", ".dbf", ".prj", ".cpg", ".qix", ".qmd", ".sbn", ".sbx")
_FIELD_MAP_PATTERNS = ("field-*.tif", "mosaics/field-*.tif", "*/mosaics/field-*.tif")
_PLOT_COLUMN_NAMES = ("plot", "plot id", "tree", "tree id", "segment", "treatment")
_BOUNDARY_WORDS = re.compile(r"boundar(y|ies)|borders?|perimeters?|fields?|blocks?|paddocks?")
_PLOT_WORDS = re.compile(r"plots?|trees?|crowns?|rows?|segments?|zones?|strips?")
_MAX_BLOCK_COUNT = 20  # a file of more polygons, which nothing calls a boundary, is of plots


class RecognisedInput(NamedTuple):
    """Paths that are read together. `files` are those of them that imagery is made of."""

    input_type: InputType
    paths: tuple[Path, ...]
    files: tuple[Path, ...] = ()


def recognise_inputs(inputs: Sequence[Path], options: AddOptions, target: str, layout: Layout) -> list[RecognisedInput]:
    """Return `inputs` in the order in which to store them. Raise `InputError` if one is missing or ambiguous."""
    recognised = []
    image_groups: list[list[Path]] = [[]]  # the loose files, and then each directory
    paths = list(_iter_existing_paths(inputs))
    for path in paths:
        suffix = path.suffix.lower()
        if suffix in _SHAPEFILE_PARTS and any(other.suffix.lower() == ".shp" for other in paths):
            continue
        if path.resolve() in (layout.readings.resolve(), layout.directory.resolve()):
            raise InputError(f"{path} is the project's own; to pick up an edit, run spadmap project update")
        if suffix == ".onnx" or options.kind == "model":
            recognised.append(RecognisedInput("model", (path,)))
        elif map_paths := _find_maps(path):
            recognised += [RecognisedInput("map", (map_path,), (map_path,)) for map_path in map_paths]
        elif options.kind != "survey" and _is_vector_input(path):
            recognised.append(RecognisedInput(_recognise_vector_file(path, options, target), (path,)))
        elif path.is_dir():
            image_groups.append([path])
        else:
            image_groups[0].append(path)
    images = [recognise_images(group, options, layout) for group in image_groups if group]
    # A panel shot and its flight may be in different directories.
    if cards := [image for image in images if image.input_type == "card"]:
        card_paths = tuple(path for card in cards for path in card.paths)
        card_files = tuple(path for card in cards for path in card.files)
        recognised.append(RecognisedInput("card", card_paths, card_files))
    recognised += [image for image in images if image.input_type != "card"]
    return sorted(recognised, key=lambda item: _ORDER.index(item.input_type))


def _iter_existing_paths(inputs: Sequence[Path]) -> Iterator[Path]:
    """Yield the paths of `inputs`, with patterns expanded, and a directory without imagery replaced by its files."""
    for entry in dict.fromkeys(inputs):
        matches = [entry] if entry.exists() else sorted(map(Path, glob.glob(str(entry))))  # noqa: PTH207
        if not matches:
            raise InputError(f"{entry}: no such file or directory")
        for match in matches:
            files = expand_input_paths([match]) if match.is_dir() and not _is_vector_input(match) else []
            has_imagery = any(path.suffix.lower() in INPUT_SUFFIXES for path in files)
            vector_paths = [] if has_imagery else list(filter(_is_vector_input, files))
            yield from vector_paths or [match]


def recognise_images(paths: Sequence[Path], options: InputOptions, layout: Layout) -> RecognisedInput:
    """Return whether `paths` are a card, scans or mosaics, with the precedence of `open_scenes`."""
    project_directory = layout.directory.absolute()
    files = [path for path in expand_input_paths(paths) if not path.absolute().is_relative_to(project_directory)]
    files = files or expand_input_paths(paths)
    contents = {path: identify_file(path) for path in track_progress(files, len(files), "recognising files")}
    discovered = find_inputs(contents, options)
    input_type: ImageType
    for discovered_type, input_type in (("cube", "scan"), ("capture", "card")):
        if items := [item for item in discovered if item.input_type == discovered_type]:
            own_files = dict.fromkeys(path for item in items for path in item.files)
            return RecognisedInput(input_type, tuple(paths), tuple(own_files))
    has_tiff = any(path.suffix.lower() in TIFF_SUFFIXES for path in files)
    return RecognisedInput("mosaic" if has_tiff else "scan", tuple(paths), tuple(files))


def _find_maps(path: Path) -> list[Path]:
    """Return `path` if it is a finished map, or the field maps in it if it is a receiver's directory."""
    if path.is_dir():
        if not (paths := [match for pattern in _FIELD_MAP_PATTERNS for match in sorted(path.glob(pattern))]):
            return []
        return [record.map_path for _, record in list_field_records(path)] or list(filter(_is_map, paths))
    return [path] if _is_map(path) else []


def _is_map(path: Path) -> bool:
    is_side_file = path.suffix.lower() in TIFF_SUFFIXES and identify_file(path) == "side file"
    return is_side_file and SUMMARY_TAG in RasterFile(path).tags


def _is_vector_input(path: Path) -> bool:
    suffix = resolve_task_path(path).suffix.lower()
    return resolve_task_path(path).is_file() and suffix in (*_TABLE_SUFFIXES, *VECTOR_SUFFIXES, ".xml")


def _recognise_vector_file(path: Path, options: AddOptions, target: str) -> Literal["readings", "plots", "boundary"]:
    if options.kind in ("readings", "plots", "boundary"):
        return options.kind
    if resolve_task_path(path).suffix.lower() == ".xml":
        return "boundary"
    file_options = VectorFileOptions(**options.select_fields(VectorFileOptions))
    vector_file = VectorFile.from_path(path, file_options, (target, f"{target}1", *_PLOT_COLUMN_NAMES, "leaf"))
    table = vector_file.table
    if _has_target_column(table, target):
        return "readings"
    if vector_file.parse_geometries() is None or any(map(detect_trait, table.header)):
        raise InputError(
            f"{path} has no column {target!r}; it has {format_list(table.header, 20)}. For readings, name their column "
            "with --target. Plots need coordinates, and --kind plots"
        ).with_options("target", "kind")
    dimensions = shapely.get_dimensions(vector_file.shapes or [])
    polygon_count = int((dimensions == 2).sum())
    if not polygon_count or table.find_column(*_PLOT_COLUMN_NAMES) is not None:
        return "plots"
    words = re.findall(r"[a-z]+", path.stem.lower())
    is_named_boundary, is_named_plots = (
        any(map(pattern.fullmatch, words)) for pattern in (_BOUNDARY_WORDS, _PLOT_WORDS)
    )
    if is_named_plots or (polygon_count > _MAX_BLOCK_COUNT and not is_named_boundary):
        return "plots"
    if is_named_boundary or polygon_count == 1:
        return "boundary"
    raise InputError(
        f"the {polygon_count} polygons of {path} may be plots, which each get figures, or a boundary, outside which "
        "nothing is mapped; give --kind plots or --kind boundary"
    ).with_options("kind")


def _has_target_column(table: TextTable, target: str) -> bool:
    if table.find_column(target) is not None or find_replicate_names(table.header, target):
        return True
    return is_spad(target) and bool(find_spad_columns(table))
