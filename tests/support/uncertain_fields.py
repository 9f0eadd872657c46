"""A simulated row crop whose scene states a position accuracy."""

from dataclasses import replace

import shapely

from edge_runtime.core.position_accuracy import PositionAccuracy, UncertainRegion
from edge_runtime.inputs.loading import open_scenes
from edge_runtime.sensors.options import InputOptions
from edge_runtime.sensors.reflectance_file import write_reflectance
from tests.support.commands import run_cli
from tests.support.fields import convert_to_degrees, write_row_crop

RTK_ACCURACY = PositionAccuracy(0.08, 0.03, 0.04, 0.05, 0.02, frame_count=40, tied_frame_count=40)
GPS_ACCURACY = replace(RTK_ACCURACY, error=0.7, shared_error=2.4)  # 2.5 m in quadrature


def add_region(accuracy, left, top, right, bottom, error=6.0):
    """Return `accuracy` with an untied region, given in metres from the field's top left corner."""
    outline = shapely.transform(shapely.box(left, top, right, bottom), lambda points: convert_to_degrees(*points.T))
    region = UncertainRegion("untied", ("IMG_0007", "IMG_0008"), error, outline.wkt)
    return replace(accuracy, tied_frame_count=38, regions=(*accuracy.regions, region))


def open_field_scene(directory, accuracy):
    """Return a row crop with a pale patch, as if it came from raw captures with that `accuracy`."""
    image_path = write_row_crop(directory / "bands.tif", deficit=13)
    (scene,) = open_scenes([image_path], InputOptions(light="panel", camera="mavic3m"))
    return scene.copy_with(metadata=replace(scene.metadata, placement="by GPS", position_accuracy=accuracy))


def write_field_map(directory, accuracy, **options):
    """Write `reflectance.tif` and its `map.tif`, and return the map's path."""
    write_reflectance(open_field_scene(directory, accuracy), directory / "reflectance.tif")
    run_cli("map", directory / "reflectance.tif", out=directory / "map.tif", **options)
    return directory / "map.tif"
