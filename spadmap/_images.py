"""The public names for images, models and maps."""

from edge_runtime.mapping import api, calibration, description, scenes
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mapping.scenes import Scene
from edge_runtime.mapping.summary import Summary
from edge_runtime.model.model import Model
from edge_runtime.model.predictions import Predictions
from edge_runtime.zones import map_files
from spadmap._keywords import translate_flags

calibrate = translate_flags(calibration.calibrate)
inspect_file = translate_flags(description.inspect_file)
map_array = translate_flags(api.map_array, gsd="pixel_size=")
map_images = translate_flags(map_files.map_images)
open_all_scenes = translate_flags(scenes.open_all_scenes)
open_scene = translate_flags(scenes.open_scene)

__all__ = [
    "MapFile",
    "Model",
    "Predictions",
    "Scene",
    "Summary",
    "calibrate",
    "inspect_file",
    "map_array",
    "map_images",
    "open_all_scenes",
    "open_scene",
]
