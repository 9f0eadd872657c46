"""The options that the page's forms offer, under the labels that the page gives them."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from edge_runtime.core.errors import InputError
from edge_runtime.sensors.cameras.registry import CAMERAS


class FormField(NamedTuple):
    """One input of a form. A "file" is one of the uploaded files, and a "survey" is one of the project's."""

    label: str
    hint: str = ""
    type: Literal["text", "number", "date", "checkbox", "choice", "file", "survey"] = "text"
    choices: Sequence[tuple[str, str]] = ()


# By the name of the field in `AddOptions`. No other option is accepted from the page.
ADD_FIELDS = {
    "panel_reflectance": FormField(
        "Panel reflectance", "From the panel's certificate: one value such as 0.5, or blue=0.67,green=0.69,..."
    ),
    "light": FormField(
        "Calibrated by",
        "Without a panel, each flight needs its own readings.",
        "choice",
        [("panel", "A panel"), ("sensor", "The drone's light sensor"), ("both", "A panel and the light sensor")],
    ),
    "bands": FormField("Band order", "By name or in nm, such as green,red,rededge,nir."),
    "camera": FormField("Camera", "", "choice", [(name, name) for name in CAMERAS]),
    "scale": FormField("Scale", "The stored value that means a reflectance of 1, such as 32768.", "number"),
    "date": FormField("Date", "For images that state none.", "date"),
    "height": FormField("Flying height", "In metres above the ground.", "number"),
    "camera_turn": FormField("Camera turn", "Degrees by which the image's top points right of the nose.", "number"),
    "panel": FormField("Panel shot", "One of its files.", "file"),
    "panel_region": FormField("Panel region", "In pixels: left,top,right,bottom."),
    "telemetry": FormField("Autopilot log", "The .tlog file.", "file"),
    "gimbal": FormField("The camera is on a gimbal", "", "checkbox"),
    "white": FormField("White reference", "", "file"),
    "dark": FormField("Dark reference", "", "file"),
    "white_dark": FormField("Dark reference of the white", "If the white has another exposure.", "file"),
    "no_dark": FormField("The dark is already subtracted", "", "checkbox"),
    "kind": FormField(
        "Contents",
        "",
        "choice",
        [
            ("survey", "A flight, mosaic or scan"),
            ("readings", "Meter readings"),
            ("plots", "Outlines of plots or trees"),
            ("boundary", "The field's boundary"),
            ("model", "A model"),
        ],
    ),
    "survey": FormField("Survey", "The survey that the readings belong to.", "survey"),
    "target": FormField("Column of readings"),
    "id": FormField("Column of plot ids"),
    "radius": FormField("Radius", "In metres around each point.", "number"),
    "gps_error": FormField("GPS error", "In metres, of the readings' positions.", "number"),
    "crs": FormField("Coordinate system", "Such as EPSG:32611."),
    "layer": FormField("Layer"),
    "encoding": FormField("Text encoding", "Such as cp1254."),
}
# Offered before an upload, since leaving them out is not always an error that would ask for them.
INITIAL_FIELD_NAMES = ("panel_reflectance", "light", "camera", "bands", "scale", "date", "kind")

# By the name of the field in `PrescriptionOptions`. The others name files, and are not accepted from the page.
PRESCRIPTION_LABELS = {
    "cell": "Working width",
    "rates": "Rates",
    "breaks": "Limits",
    "rule": "Method",
    "full_rate": "Full rate",
    "least_rate": "Least rate",
    "unfertilised": "Unfertilised index",
    "dead_band": "Dead band",
    "fallback": "Fallback rate",
    "unit": "Unit",
    "format": "Terminal",
    "terminal": "Terminal",
    "product": "Product",
    "max_polygons": "Polygon limit",
}
OPTION_LABELS = (
    {name: form_field.label for name, form_field in ADD_FIELDS.items()}
    | PRESCRIPTION_LABELS
    | {"reference": "Reference", "count": "Plants in the plan", "segment": "Segment length", "spacing": "Tree spacing"}
)


def check_option_names(options: Mapping[str, Any], accepted_fields: Mapping[str, Any]) -> None:
    """Raise InputError if `options` has a key that `accepted_fields` lacks."""
    if unknown_names := sorted(options.keys() - accepted_fields.keys()):
        raise InputError(f"{unknown_names[0]!r} is not an option of this form")


def describe_fields(
    names: Sequence[str], file_paths: Sequence[str] = (), survey_ids: Sequence[str] = ()
) -> list[dict[str, Any]]:
    """Return the form for those of the options `names` that `ADD_FIELDS` has, as JSON."""
    values_by_type: dict[str, Sequence[str]] = {"file": file_paths, "survey": survey_ids}
    descriptions = []
    for name in filter(ADD_FIELDS.__contains__, names):
        form_field = ADD_FIELDS[name]
        if form_field.type in values_by_type:
            choices = [(value, value) for value in values_by_type[form_field.type]]
            form_field = form_field._replace(type="choice", choices=choices)
        descriptions.append({"name": name, **form_field._asdict()})
    return descriptions
