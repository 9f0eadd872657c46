"""Opening of the INPUT paths of a command as scenes."""

import glob
import logging
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime, time
from pathlib import Path

from edge_runtime.core.diagnostics import DiagnosticType, Severity
from edge_runtime.core.errors import InputError
from edge_runtime.core.formatting import format_list
from edge_runtime.core.progress import track_progress
from edge_runtime.core.scene import Scene
from edge_runtime.inputs.discovery import (
    MAX_SINGLE_BAND_LAYERS,
    DiscoveredInput,
    expand_input_paths,
    find_inputs,
    identify_file,
)
from edge_runtime.io.raster.raster_file import RasterFile
from edge_runtime.sensors.cameras.tags import TIFF_SUFFIXES
from edge_runtime.sensors.capture import Capture, group_captures
from edge_runtime.sensors.cubes.files import find_header_path, find_tiff_for_header
from edge_runtime.sensors.cubes.scene import open_cube
from edge_runtime.sensors.options import InputOptions
from edge_runtime.sensors.orthomosaic import open_orthomosaic

log = logging.getLogger(__name__)

FILES_UNREADABLE = DiagnosticType(
    "files-unreadable", Severity.CAUTION, "left out {file_count} unreadable file(s), the first being {error}"
)


def open_scenes(
    inputs: Sequence[Path], options: InputOptions, *, allow_panel_only: bool = False, require_known_panel: bool = False
) -> list[Scene]:
    """Return one scene for each cube or mosaic in `inputs`, and a flight's mosaics or ungeoreferenced captures.

    `allow_panel_only` accepts a flight that has only panel captures. `require_known_panel` refuses a panel shot of
    unknown reflectance, for which the light sensor would otherwise be used.
    """
    scenes = _open_inputs(inputs, options, allow_panel_only, require_known_panel)
    return [apply_date_option(scene, options) for scene in scenes]


def apply_date_option(scene: Scene, options: InputOptions) -> Scene:
    """Return `scene` with noon UTC on ``options.date`` as its capture time, if it has none.

    Raise `InputError` if its own time differs by more than one day, which is as much as a local date can.
    """
    captured_at = scene.metadata.captured_at
    if options.date and not captured_at:
        noon = datetime.combine(options.date, time(12), UTC)
        return scene.copy_with(metadata=replace(scene.metadata, captured_at=noon))
    if options.date and captured_at and abs((captured_at.date() - options.date).days) > 1:
        raise InputError(f"{scene.metadata.source} was taken on {captured_at:%Y-%m-%d}; leave out --date").with_options(
            "date"
        )
    return scene


def _open_inputs(
    inputs: Sequence[Path], options: InputOptions, allow_panel_only: bool, require_known_panel: bool
) -> list[Scene]:
    has_directory = any(entry.is_dir() for entry in inputs)
    files = _list_supported_files(inputs, has_directory=has_directory)
    discovered = _discover_inputs(files, options)
    if not any(item.frames for item in discovered):
        options.reject_options("anything but raw captures", "telemetry", "camera_turn", "gimbal")
    if cubes := [item.name for item in discovered if item.input_type == "cube"]:
        if other_paths := [path for item in discovered if item.input_type != "cube" for path in item.paths]:
            if not set(other_paths).isdisjoint(inputs):
                raise InputError(f"{other_paths[0]} is not a cube, but {cubes[0]} is; give one kind of input at a time")
            log.warning("passed over %s", format_list(other_paths))
        return [open_cube(path, options) for path in cubes]
    if not discovered:
        raise InputError(f"{files[0]} is a reference; give a scan, and its references with --white and --dark")
    captures = _collect_captures(discovered)
    errors = [item.error for item in discovered if item.error]
    rasters = [item for item in discovered if item.input_type in ("mosaic", "lone band", "side file")]
    # An unreadable file is skipped in a flight, but is an error if there is only one scene.
    if errors and (len(captures) < 2 or not any(capture.is_complete for capture in captures)):
        raise errors[0]
    if captures and rasters and not has_directory:
        raise InputError(
            f"{rasters[0].paths[0]} is not a raw frame, but {captures[0].paths[0]} is; give one kind of input at a time"
        )
    if captures:
        from edge_runtime.flight.opening import open_flight  # other inputs start faster without it and SciPy

        diagnostics = [FILES_UNREADABLE(file_count=len(errors), error=str(errors[0]))] if errors else []
        return open_flight(
            captures,
            load_panel_captures(options),
            options,
            diagnostics,
            allow_panel_only=allow_panel_only,
            require_known_panel=require_known_panel,
        )
    if not rasters:
        raise InputError(f"{files[0]}: a colour, panchromatic or thermal picture; give the capture's band files")
    return [open_orthomosaic(paths, options) for paths in _select_mosaics(rasters, files, has_directory=has_directory)]


def _list_supported_files(inputs: Sequence[Path], *, has_directory: bool) -> list[Path]:
    """Return the TIFF files and ENVI headers of `inputs`. A cube's data file is replaced by its header."""
    files = [
        path if has_directory else find_tiff_for_header(path) or find_header_path(path) or path
        for path in expand_input_paths(inputs)
    ]
    supported = [path for path in dict.fromkeys(files) if path.suffix.lower() in (*TIFF_SUFFIXES, ".hdr")]
    unsupported = [path for path in files if path not in supported and path.suffix.lower() not in (".jpg", ".jpeg")]
    if has_directory and not supported:
        raise InputError(f"{inputs[0]}: the directory holds no TIFF or ENVI files")
    if not has_directory and (unsupported or not supported):
        raise InputError(f"{(unsupported or files)[0]}: not a TIFF or an ENVI cube, by its name")
    return supported


def _discover_inputs(files: Sequence[Path], options: InputOptions) -> list[DiscoveredInput]:
    return find_inputs(
        {path: identify_file(path) for path in track_progress(files, len(files), "reading tags")}, options
    )


def _collect_captures(discovered: Sequence[DiscoveredInput]) -> list[Capture]:
    return group_captures(frame for item in discovered for frame in item.frames)


def _select_mosaics(
    rasters: Sequence[DiscoveredInput], files: Sequence[Path], *, has_directory: bool
) -> list[Sequence[Path]]:
    """Return the files of each mosaic to open.

    In a directory, only the mosaics at the shallowest level are used. Single-band files that are listed together form
    one mosaic.
    """
    members = {path for item in rasters for path in item.paths}
    paths = [path for path in files if path in members]
    single_band_paths = [path for path in paths if len(RasterFile(path).layers) <= MAX_SINGLE_BAND_LAYERS]
    if not has_directory:
        return [paths] if single_band_paths else [[path] for path in paths]
    mosaics: list[Sequence[Path]] = [item.paths for item in rasters if item.input_type == "mosaic"]
    depth = min((len(group[0].parts) for group in mosaics), default=0)
    mosaics = [group for group in mosaics if len(group[0].parts) == depth] or [single_band_paths or paths[:1]]
    if skipped := [path for path in paths if not any(path in group for group in mosaics)]:
        log.warning("passed over %s", format_list(skipped))
    return mosaics


def load_panel_captures(options: InputOptions) -> list[Capture]:
    """Return the captures of ``options.panel``. One band file selects its whole capture."""
    panel_paths = [path for path in expand_input_paths(options.panel) if path.suffix.lower() in TIFF_SUFFIXES]
    discovered = _discover_inputs(panel_paths, options)
    captures = _collect_captures(discovered)
    for item in discovered:
        if item.error:
            raise item.error
    if options.panel and not captures:
        raise InputError(f"--panel: {options.panel[0]} is not a raw frame of a supported camera")
    if all(capture.is_complete for capture in captures):
        return captures
    # Cameras vary only the end of the name within a capture.
    sibling_paths = {
        sibling for path in panel_paths for sibling in path.parent.glob(f"{glob.escape(path.stem[:-3])}*{path.suffix}")
    }
    capture_ids = {capture.reference.capture_id for capture in captures}
    return [
        capture
        for capture in _collect_captures(_discover_inputs(sorted(sibling_paths), options))
        if capture.reference.capture_id in capture_ids
    ]
