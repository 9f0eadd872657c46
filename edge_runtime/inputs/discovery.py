"""Grouping of files into inputs (captures, mosaics and cubes), for the commands and the service."""

import glob
import os
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from edge_runtime.core.errors import InputError
from edge_runtime.inputs.projects import find_project_directories, is_by_product
from edge_runtime.io.raster.band_labels import find_sidecar_header
from edge_runtime.io.raster.raster_file import RasterFile
from edge_runtime.sensors.cameras.frame import Frame
from edge_runtime.sensors.cameras.registry import get_camera_bands, is_raw_frame, read_frame
from edge_runtime.sensors.cameras.tags import TIFF_SUFFIXES, read_tags
from edge_runtime.sensors.cubes.files import DATA_SUFFIXES, find_header_path, find_tiff_for_header
from edge_runtime.sensors.cubes.reference_names import is_reference
from edge_runtime.sensors.options import InputOptions
from edge_runtime.sensors.orthomosaic import SUMMARY_TAG, parse_band_from_file_name, strip_band_from_file_name

INPUT_SUFFIXES = (*TIFF_SUFFIXES, ".hdr", *DATA_SUFFIXES)
MAX_SINGLE_BAND_LAYERS = 2  # a file of one band may have a second layer, such as alpha
_CALIBRATED_PREFIX = "REFLECTANCE_"
# Of directories that contain no inputs. The last two have the files that were deleted from a card or a disk on Windows.
_SKIPPED_PREFIXES = (".", "lost+found", "System Volume Information", "$RECYCLE.BIN", "$Recycle.Bin")

# A raster's side files are the colour images, index maps and the like that stitchers leave beside its bands.
FileContent = Frame | InputError | Literal["unread", "unused", "bands", "band", "side file"]


class DiscoveredInput(NamedTuple):
    """The files of one scene. `paths` are the files to open, and `files` are all that the scene depends on."""

    input_type: Literal["capture", "mosaic", "cube", "lone band", "side file", "unused", "unreadable"]
    name: Path
    paths: tuple[Path, ...]
    files: tuple[Path, ...] = ()
    frames: tuple[Frame, ...] = ()
    error: InputError | None = None


def expand_input_paths(inputs: Sequence[Path]) -> list[Path]:
    """Return the distinct files of `inputs`, which are files, directories or unexpanded glob patterns."""
    files: list[Path] = []
    os_errors: list[OSError] = []
    for entry in inputs:
        matches = [entry] if entry.exists() else sorted(map(Path, glob.glob(str(entry))))  # noqa: PTH207
        if not matches:
            raise InputError(f"{entry}: no such file or directory")
        for match in matches:
            files += sorted(iter_directory_files(match, os_errors)) if match.is_dir() else [match]
    if os_errors:
        raise os_errors[0]
    return list(dict.fromkeys(files))


def iter_directory_files(directory: Path, errors: list[OSError]) -> Iterator[Path]:
    """Yield the files under `directory`, and append any `OSError` to `errors`.

    Hidden files are skipped: they are the partial files of sync tools, or the ``._`` metadata files of macOS.
    """
    for parent, subdirectories, names in os.walk(directory, onerror=errors.append):
        subdirectories[:] = [name for name in subdirectories if not name.startswith(_SKIPPED_PREFIXES)]
        yield from (Path(parent, name) for name in names if not name.startswith("."))


def identify_file(path: Path) -> FileContent:
    """Return the content type of `path`, from its tags. A file that is not a TIFF is "unread"."""
    if path.suffix.lower() not in TIFF_SUFFIXES:
        return "unread"
    try:
        tags = read_tags(path)
        if is_raw_frame(tags):
            frame = None if is_by_product(path) else read_frame(tags)
            return frame or "unused"
        if path.suffix.lower() == ".dng":  # a colour camera's
            return "unused"
        file = RasterFile(path)
    except InputError as error:
        return "unused" if is_by_product(path) else error
    is_multiband = len(file.layers) > MAX_SINGLE_BAND_LAYERS
    is_colour_image = is_multiband and file.dtype.itemsize == 1
    if is_by_product(path) or SUMMARY_TAG in file.tags or is_colour_image:
        return "side file"
    return "bands" if is_multiband else "band"


def find_inputs(
    contents: Mapping[Path, FileContent], options: InputOptions, *, prefer_raw: bool = False
) -> list[DiscoveredInput]:
    """Group files into inputs: the captures in order of time, then the rasters, then the cubes.

    `contents` has the result of `identify_file` for each file. If a scan exists both raw and calibrated, the calibrated
    copy is used, unless `prefer_raw` or ``options.white`` is set.
    """
    tiffs = {path: content for path, content in contents.items() if path.suffix.lower() in TIFF_SUFFIXES}
    rasters = [path for path, content in tiffs.items() if content in ("bands", "band", "side file")]
    reference_directories = set(filter(_has_references, {path.parent for path in rasters}))
    reference_siblings = (path for path in rasters if path.parent in reference_directories)
    scans = [path for path in reference_siblings if is_reference(path) or contents[path] == "bands"]
    if options.white or options.dark:
        scans = rasters
    headers = [path for path in contents if path.suffix.lower() == ".hdr" and not find_tiff_for_header(path)]
    cubes = _group_cubes(headers or scans, list(contents), options, prefer_raw or bool(options.white))
    non_cubes = {path: content for path, content in tiffs.items() if headers or path not in scans}
    raster_inputs = list(_group_rasters(non_cubes, contents))
    project_directories = find_project_directories(
        raster.paths[0] for raster in raster_inputs if raster.input_type == "mosaic"
    )
    return [*_group_captures(non_cubes, project_directories, options), *raster_inputs, *cubes]


def _has_references(directory: Path) -> bool:
    return any(is_reference(path) for path in directory.iterdir() if path.suffix.lower() in (*TIFF_SUFFIXES, ".hdr"))


def _group_captures(
    contents: Mapping[Path, FileContent], project_directories: set[Path], options: InputOptions
) -> Iterator[DiscoveredInput]:
    groups: dict[str, list[Frame]] = {}
    for frame in contents.values():
        if isinstance(frame, Frame):
            groups.setdefault(frame.capture_id, []).append(frame)
    for frames in sorted(groups.values(), key=lambda frames: (str(frames[0].time), frames[0].path)):
        paths = tuple(sorted(frame.path for frame in frames))
        if not project_directories.isdisjoint(paths[0].absolute().parents):
            yield DiscoveredInput("unused", paths[0], (), paths)
        else:
            # Only --camera can say that five bands are half of a Dual's.
            band_count = len(get_camera_bands(options.camera)) if options.camera else 0
            frames = [
                replace(frame, band_count=band_count) if band_count == 2 * frame.band_count else frame
                for frame in frames
            ]
            yield DiscoveredInput("capture", paths[0], paths, files=paths, frames=tuple(frames))


def _group_rasters(
    contents: Mapping[Path, FileContent], discovered_paths: Container[Path | None]
) -> Iterator[DiscoveredInput]:
    groups: dict[Path, list[Path]] = {}
    for path, content in contents.items():
        if isinstance(content, InputError):
            yield DiscoveredInput("unreadable", path, (), (path,), error=content)
        elif content == "unused":
            yield DiscoveredInput("unused", path, (), (path,))
        elif not isinstance(content, Frame):
            is_band_file = content in ("band", "unread") and not is_by_product(path) and parse_band_from_file_name(path)
            name = path.parent / strip_band_from_file_name(path) if is_band_file else path
            groups.setdefault(name, []).append(path)
    for name, paths in groups.items():
        input_type: Literal["mosaic", "lone band", "side file"]
        if len(paths) > 1 or contents[paths[0]] == "bands":
            input_type = "mosaic"
        elif name == paths[0]:
            input_type = "side file"
        else:
            input_type = "lone band"
        headers = [header for header in map(find_sidecar_header, paths) if header and header in discovered_paths]
        yield DiscoveredInput(input_type, name, tuple(sorted(paths)), tuple(sorted([*paths, *headers])))


def _group_cubes(
    paths: Sequence[Path], files: Sequence[Path], options: InputOptions, prefer_raw: bool
) -> Iterator[DiscoveredInput]:
    reference_options = (options.white, options.dark, options.white_dark)
    references = {(find_header_path(path) or path).resolve() for path in reference_options if path and path.exists()}
    scans = [path for path in paths if not is_reference(path) and path.resolve() not in references]
    if not scans:
        return
    # References are keyed by their directory, and other files by their path with and without its suffix.
    related_files: dict[Path, list[Path]] = {}
    for file in files:
        keys = {file.parent} if is_reference(file) else {file, file.with_suffix("")}
        for key in keys:
            related_files.setdefault(key, []).append(file)
    # A Specim IQ writes each scan twice: raw, and calibrated by the camera.
    stems = {(path.parent.parent, path.stem.upper()) for path in scans}
    for path in scans:
        stem = path.stem.upper()
        preferred_stem = stem.removeprefix(_CALIBRATED_PREFIX) if prefer_raw else _CALIBRATED_PREFIX + stem
        cube_files = (*sorted(related_files[path.with_suffix("")]), *related_files.get(path.parent, ()))
        if preferred_stem != stem and (path.parent.parent, preferred_stem) in stems:
            yield DiscoveredInput("unused", path, (), cube_files)
        else:
            yield DiscoveredInput("cube", path, (path,), cube_files)
