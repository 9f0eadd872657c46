"""Opens imagery with the options that the user gave and those that the project remembers."""

from collections.abc import Mapping
from typing import Any

from edge_runtime.core.errors import InputError, UnusedOptionError
from edge_runtime.core.scene import Scene, require_reflectance
from edge_runtime.core.strict_model import validate_model
from edge_runtime.inputs.loading import open_scenes
from edge_runtime.sensors.options import InputOptions
from spadmap.project.intake.recognition import RecognisedInput

# The options that describe a camera or a workflow. The others, such as `date` and `height`, describe one flight.
REMEMBERED_OPTIONS = frozenset(
    {"bands", "camera", "scale", "panel_reflectance", "light", "camera_turn", "gimbal", "view_angle", "no_dark"}
)
_FALLBACK_OPTIONS = ("bands", "scale")  # a file's own statement takes precedence over what is remembered


def open_with_remembered_options(
    images: RecognisedInput, given: Mapping[str, Any], remembered: Mapping[str, Any]
) -> tuple[list[Scene], dict[str, Any]]:
    """Return the scenes of `images`, and the options with which they were opened.

    Each of `given` applies. Each of `remembered` applies unless it has no effect on these files.
    """
    defaults = {name: value for name, value in remembered.items() if name not in given}
    if "panel_reflectance" in given and defaults.get("light") == "sensor":
        del defaults["light"]
    fallbacks = {name: defaults.pop(name) for name in _FALLBACK_OPTIONS if name in defaults}
    while True:
        options = defaults | dict(given)
        try:
            return _open_reflectance(images, validate_model(InputOptions, options)), options
        except InputError as error:
            names = error.option_names
            if isinstance(error, UnusedOptionError) and (name := next((n for n in names if n in defaults), None)):
                del defaults[name]
            elif name := next((name for name in names if name in fallbacks), None):
                defaults[name] = fallbacks.pop(name)
            else:
                raise


def _open_reflectance(images: RecognisedInput, options: InputOptions) -> list[Scene]:
    scenes = open_scenes(images.paths, options, require_known_panel=True)
    for scene in scenes:
        try:
            require_reflectance(scene)
        except InputError as error:
            error.option_names = ("white", "dark", "scale") if images.input_type == "scan" else ("scale",)
            raise
    return scenes
