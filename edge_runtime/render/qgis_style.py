"""The QML style file that QGIS loads from beside a GeoTIFF."""

from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement

from edge_runtime.render.drawing import PALER_COLOURMAP, ColourScale

_LAST_PALER_FRACTION = 0.999  # of the bound, so that the colour steps there


def get_style_path(raster_path: Path) -> Path:
    """Return the path of the style file of `raster_path`."""
    return raster_path.with_suffix(".qml")


def _list_paler_items(scale: ColourScale) -> list[tuple[float, str, str]]:
    """Return the (value, label, colour) of the stops from 0 to just under `scale.paler_than`."""
    if scale.paler_than is None:
        return []
    stops = ColourScale(0, scale.paler_than * _LAST_PALER_FRACTION, PALER_COLOURMAP).compute_stops()
    items = [(value, f"under {scale.paler_than:g}", colour) for value, colour in (stops[0], stops[-1])]
    if scale.low > scale.paler_than:  # so that unflagged values under the scale do not blend into orange
        (_, lowest_colour), *_ = scale.compute_stops()
        items.append((scale.paler_than, f"{scale.paler_than:g}", lowest_colour))
    return items


def write_style(raster_path: Path, scale: ColourScale) -> None:
    """Write a style that shows the first band of `raster_path` with `scale`.

    Without a style, QGIS would show the first three bands as red, green and blue.
    """
    root = Element("qgis", version="3.22", styleCategories="Symbology")
    items = _list_paler_items(scale) + [(value, f"{value:.3g}", colour) for value, colour in scale.compute_stops()]
    minimum, *_ = items[0]
    limits = {"classificationMin": f"{minimum:g}", "classificationMax": f"{scale.high:g}"}
    renderer = SubElement(
        SubElement(root, "pipe"),
        "rasterrenderer",
        limits,
        type="singlebandpseudocolor",
        band="1",
        opacity="1",
        alphaBand="-1",
    )
    shader = SubElement(
        SubElement(renderer, "rastershader"),
        "colorrampshader",
        colorRampType="INTERPOLATED",
        clip="0",
        minimumValue=f"{minimum:g}",
        maximumValue=f"{scale.high:g}",
    )
    for value, label, colour in items:
        SubElement(shader, "item", value=f"{value:g}", label=label, color=colour, alpha="255")
    ElementTree(root).write(get_style_path(raster_path), "utf-8")
