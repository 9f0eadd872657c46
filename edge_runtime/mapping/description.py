"""The properties of a file or scene, as `spadmap inspect` and `spadmap calibrate` print them."""

from pathlib import Path
from typing import Any

from edge_runtime.core.bands import describe_bands
from edge_runtime.core.diagnostics import format_diagnostics
from edge_runtime.core.errors import BandError, InputError
from edge_runtime.core.input_types import PathInput
from edge_runtime.core.scene import Grid, Scene
from edge_runtime.core.strict_model import StrictModel
from edge_runtime.io.raster.raster_file import RasterFile
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.model.description import describe_model
from edge_runtime.model.model import Model
from edge_runtime.model.starters import STARTERS, resolve_model_path
from edge_runtime.sensors.cameras.registry import is_raw_frame, read_frame
from edge_runtime.sensors.cameras.tags import Tags, read_tags
from edge_runtime.sensors.cubes.files import find_header_path
from edge_runtime.sensors.cubes.scene import open_cube
from edge_runtime.sensors.options import InputOptions
from edge_runtime.sensors.orthomosaic import SUMMARY_TAG, open_orthomosaic

Properties = dict[str, Any]


def inspect_file(file: PathInput) -> dict[str, Any]:
    """Describe a model, a map, a camera's frame, an orthomosaic or a cube, as ``spadmap inspect`` does.

    Parameters
    ----------
    file : path or str
        The file, or the name of a starter model.

    Returns
    -------
    dict
        The properties by name, of which `kind` says what the file is. A property that is unknown is None.

    Raises
    ------
    SpadmapError
        If the file is missing, damaged or of no known kind.

    Examples
    --------
    >>> properties = spadmap.inspect_file("orchard.tif")
    >>> properties["kind"], properties["radiometry"]
    ('orthomosaic', 'reflectance')
    """
    properties, _ = describe_file(Path(file))
    return properties


def describe_file(path: Path) -> tuple[Properties, StrictModel | None]:
    """Return the properties of the file or starter model `path`, and its model card or map summary, if any."""
    if str(path).lower() in STARTERS:
        path = resolve_model_path(path)
    if not path.is_file():
        reason = "a directory; give one of its files" if path.is_dir() else "no such file"
        raise InputError(f"{path}: {reason}")
    if path.suffix.lower() == ".onnx":
        model = Model.load(path)
        return describe_model(model.card, model.engine.name, model.sha256), model.card
    if find_header_path(path):
        return {"kind": "cube", **describe_scene(open_cube(path, InputOptions()))}, None
    tags = read_tags(path)
    if is_raw_frame(tags):
        return _describe_frame(tags), None
    if SUMMARY_TAG in RasterFile(path).tags:
        map_file = MapFile.open(path)
        return {"kind": "map", **map_file.summary.model_dump(mode="json", exclude={"format"})}, map_file.summary
    try:
        return {"kind": "orthomosaic", **describe_scene(open_orthomosaic([path], InputOptions()))}, None
    except BandError:
        file = RasterFile(path)
        bands = f"{len(file.layers)} of {file.dtype}, not all named; give their order with --bands"
        return {"kind": "orthomosaic", "bands": bands, **_describe_grid(file.grid)}, None


def describe_scene(scene: Scene) -> Properties:
    """Return the bands, grid, calibration and notes of `scene`. A property that is unknown is None."""
    metadata = scene.metadata
    return {
        "bands": describe_bands(scene.bands),
        **_describe_grid(scene.grid),
        "captured": metadata.captured_at and metadata.captured_at.isoformat(),
        "bands with no values": len(metadata.dead_bands) or None,
        "radiometry": metadata.radiometry,
        "calibration": metadata.calibration,
        "band offset left": None if metadata.alignment_error is None else f"{metadata.alignment_error:.2f} px",
        "placement": metadata.placement,
        "view angle": metadata.view_angle,
        "notes": list(format_diagnostics(metadata.cautions)),
    }


def _describe_grid(grid: Grid) -> Properties:
    return {
        "size": f"{grid.shape[1]} x {grid.shape[0]}",
        "crs": grid.crs.to_string() if grid.crs else None,
        "pixel size": grid.pixel_size and f"{grid.pixel_size:.3g} m",
    }


def _describe_frame(tags: Tags) -> Properties:
    frame = read_frame(tags)
    if frame is None:
        return {"kind": "a colour, panchromatic or thermal picture, which is not used"}
    pose = frame.pose
    return {
        "kind": "raw frame",
        "camera": frame.camera,
        "band": str(frame.band),
        "size": f"{frame.shape[1]} x {frame.shape[0]}",
        "capture": frame.capture_id,
        "captured": frame.time and frame.time.isoformat(),
        "position": pose and f"{pose.latitude:.7f}, {pose.longitude:.7f}, {pose.altitude:.1f} m",
        "light sensor": f"{frame.irradiance:.5g}" if frame.irradiance else "no usable reading",
        "tagged as a panel shot": "yes" if frame.panel else None,
    }
