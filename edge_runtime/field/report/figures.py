"""The pictures of a report. Their pins, outlines, scale bars and legends are data, which the page draws as vectors."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import cv2
import numpy as np
import shapely

from edge_runtime.core.windows import Shape
from edge_runtime.features.morphology import dilate_mask, erode_mask
from edge_runtime.field.change.series import LOST_COLOUR
from edge_runtime.field.report.rate_map import RateArea
from edge_runtime.field.report.stops import find_central_zone
from edge_runtime.field.report.survey import Survey
from edge_runtime.field.report.terms import Terms
from edge_runtime.field.report.zones import ZoneCategory
from edge_runtime.mapping.planes import ESTIMATE, FLAGS, compute_paler_mask
from edge_runtime.mapping.summary import MIN_DISPLAYED_FRACTION
from edge_runtime.mapping.unsampled_blocks import read_unsampled_blocks
from edge_runtime.render import drawing
from edge_runtime.render.decorations import measure_pixel, round_scale_length
from edge_runtime.render.outlines import extract_rings

_IMAGE_SIZE = 1500  # pixels along the longer side, which is about 220 dpi on A4
_JPEG_OPTIONS = (cv2.IMWRITE_JPEG_QUALITY, 80, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444)
# Under colours that carry values, the ground keeps these fractions of its saturation and of its contrast with white.
_GROUND_SATURATION = 0.35
_GROUND_CONTRAST = 0.6
_RATE_OPACITY = 0.75
# The colour scale spans at least these multiples of the median, so that an even field has one colour.
_MIN_SCALE_RANGE = (0.75, 1.1)
_MIN_SCALE_HIGH_THRESHOLDS = 1.4  # the scale's least upper end, so that a wholly chlorotic field is not green
_MAX_SCALE_BAR_FRACTION = 0.22  # of the width
_MAX_LABEL_COUNT = 60
_MAX_LABEL_LENGTH = 6
_MIN_PIN_DISTANCE = 0.06  # of the longer side; a nearer pin, or one as near the top, hangs under its point
_OUTLINE_MARGIN = 4  # pixels between a stop's zones and its outline
_MAX_CLOSING_RADIUS = 120  # pixels
_OUTLINE_TOLERANCE = 1.0  # pixels
_UNJUDGED_COLOUR = (205, 165, 170)
_UNCHANGED_COLOUR = (140, 160, 140)
_MARK_COLOURS = {"fell": (20, 105, 225), "dipped": (70, 185, 250), "lost": LOST_COLOUR, "rose": (190, 115, 35)}


class Marker(NamedTuple):
    """A `text` at (`x`, `y`), in percent of a figure's width and height."""

    text: str
    x: float
    y: float
    is_flipped: bool = False


class ColourBar(NamedTuple):
    """The CSS colours of a scale from low to high, and evenly spaced labels."""

    title: str
    colours: Sequence[str]
    labels: Sequence[str]


class Figure(NamedTuple):
    """A JPEG of `shape`, and what the page draws on and under it.

    Attributes
    ----------
    paths : mapping of str to str
        SVG path data in the JPEG's pixels, by CSS class.
    keys : mapping of str to str
        CSS colours by their meaning.
    scale_bar : tuple or None
        Its length in percent of the width, its label, and the clockwise angle of north in degrees.
    """

    jpeg: bytes
    shape: Shape
    paths: Mapping[str, str]
    pins: Sequence[Marker]
    labels: Sequence[Marker]
    keys: Mapping[str, str]
    colour_bar: ColourBar | None
    scale_bar: tuple[float, str, float] | None


def compute_figure_shape(map_shape: Shape) -> Shape:
    """Return the shape of the figures of a map of `map_shape`."""
    zoom = _IMAGE_SIZE / max(map_shape)
    return max(round(map_shape[0] * zoom), 1), max(round(map_shape[1] * zoom), 1)


def format_css_colour(colour: drawing.Colour) -> str:
    """Return a BGR colour as "#rrggbb"."""
    return f"#{bytes(colour[::-1]).hex()}"


class FigureRenderer:
    """Draws the figures of `survey` on `ground`, a BGR image of `compute_figure_shape`, or None."""

    def __init__(self, survey: Survey, terms: Terms, ground: np.ndarray | None) -> None:
        map_file = survey.map_file
        self._survey = survey
        self._terms = terms
        self._ground = ground
        self._shape = compute_figure_shape(map_file.grid.shape)
        self._zoom = np.divide(self._shape, map_file.grid.shape)[::-1]
        with map_file.open_dataset() as dataset:
            self._estimates, self._flags = dataset.read([ESTIMATE + 1, FLAGS + 1], out_shape=(2, *self._shape))
        self._plant_mask = np.isfinite(self._estimates)
        self._background: np.ndarray = np.full((*self._shape, 3), drawing.GROUND_COLOUR, np.uint8)
        if ground is not None:
            grey = cv2.cvtColor(cv2.cvtColor(ground, cv2.COLOR_BGR2GRAY), cv2.COLOR_GRAY2BGR)
            muted = cv2.addWeighted(ground, _GROUND_SATURATION, grey, 1 - _GROUND_SATURATION, 0)
            self._background = cv2.convertScaleAbs(muted, alpha=_GROUND_CONTRAST, beta=255 * (1 - _GROUND_CONTRAST))
        self._stop_path = self._trace_stops()
        self._labels = self._list_labels()

    def draw_values(self) -> Figure:
        """Return the map's estimates over the ground, with the stops."""
        summary = self._survey.summary
        terms = self._terms
        scale = self._build_colour_scale()
        image = self._background.copy()
        estimates = self._estimates[self._plant_mask]
        image[self._plant_mask] = scale.colourmap[scale.compute_colour_indices(estimates).astype(int)]
        is_unjudged = self._plant_mask & (self._flags >= 0.5)
        is_paler = compute_paler_mask(self._estimates, self._flags, summary.paler_bound)
        unsampled_blocks = read_unsampled_blocks(self._survey.map_file)
        is_unsampled = self._plant_mask & self._rasterise(block.outline for block in unsampled_blocks)
        is_unjudged = (is_unjudged & ~is_paler) | is_unsampled
        image[is_paler] = drawing.PALER_COLOUR
        image[is_unjudged] = _UNJUDGED_COLOUR
        keys = {}
        has_paler_zones = self._survey.assessment.count_zones(ZoneCategory.PALER)
        if has_paler_zones or summary.paler >= MIN_DISPLAYED_FRACTION:
            bound = "" if summary.ranking else f": {summary.paler_label}"
            keys[f"very {terms.pale}{bound}"] = drawing.PALER_COLOUR
        if is_unjudged.sum() > MIN_DISPLAYED_FRACTION * len(estimates):
            keys["not judged"] = _UNJUDGED_COLOUR
        labels = [terms.paler, terms.darker]
        if not summary.ranking:
            labels = [f"{value:.3g}" for value in np.linspace(scale.low, scale.high, 3)]
        title = f"Ranking of {terms.trait}" if summary.ranking else summary.label
        colour_bar = ColourBar(title, [colour for _, colour in scale.compute_stops()], labels)
        return self._build_figure(image, keys, colour_bar, has_stops=True)

    def draw_ground(self) -> Figure | None:
        """Return the photograph with the stops, or None if there is no photograph."""
        return None if self._ground is None else self._build_figure(self._ground, {}, has_stops=True)

    def draw_change(self) -> Figure:
        """Return the zones in the colours of their changes."""
        image = self._background.copy()
        image[self._plant_mask] = _UNCHANGED_COLOUR
        keys: dict[str, drawing.Colour] = {}
        for mark, colour in _MARK_COLOURS.items():
            if zones := self._survey.list_marked_zones(mark):
                image[self._rasterise(zone.outline for zone in zones)] = colour
                keys[self._terms.get_mark_label(mark)] = colour
        return self._build_figure(image, keys | {"no clear change": _UNCHANGED_COLOUR})

    def draw_rates(self, classes: Iterable[tuple[drawing.Colour, Sequence[RateArea]]]) -> Figure:
        """Return the areas of each class in its colour, through which the ground shows."""
        image = self._background.copy()
        for colour, areas in classes:
            image[self._rasterise(area.outline for area in areas)] = colour
        return self._build_figure(cv2.addWeighted(image, _RATE_OPACITY, self._background, 1 - _RATE_OPACITY, 0), {})

    def _build_colour_scale(self) -> drawing.ColourScale:
        summary = self._survey.summary
        ends = np.multiply(_MIN_SCALE_RANGE, summary.median or 0)
        low = min(summary.p02 or 0, *ends)
        high = max(summary.p98 or 0, *ends, _MIN_SCALE_HIGH_THRESHOLDS * (self._survey.threshold or 0))
        if summary.paler >= MIN_DISPLAYED_FRACTION:
            return drawing.build_colour_scale(summary, low, high)
        return drawing.ColourScale(low, high)

    def _scale_outlines(self, outlines: Iterable[shapely.Geometry | None]) -> np.ndarray:
        shapes = np.array([outline for outline in outlines if outline is not None], object)
        return np.asarray(shapely.transform(shapes, lambda points: points * self._zoom - 0.5))

    def _rasterise(self, outlines: Iterable[shapely.Geometry | None]) -> np.ndarray:
        mask = np.zeros(self._shape, np.uint8)
        for outline in self._scale_outlines(outlines):
            cv2.fillPoly(mask, extract_rings(outline), (1,))
        return mask.view(bool)

    def _trace_stops(self) -> str:
        """Return SVG path data around the zones of each numbered stop, with the gaps between them closed."""
        spacing = min(self._survey.assessment.spacing * self._zoom[0], _MAX_CLOSING_RADIUS)
        rings: list[np.ndarray] = []
        for stop in self._survey.stops:
            mask = self._rasterise(zone.outline for zone in stop.zones).view(np.uint8)
            left, top, width, height = cv2.boundingRect(mask)
            closing_radius = spacing if len(stop.zones) > 1 else 0
            # Without padding, the closing would fill the space between the zones and the array's edge.
            padding = math.ceil(closing_radius + _OUTLINE_MARGIN) + 1
            is_inside = np.pad(mask[top : top + height, left : left + width], padding).view(bool)
            is_inside = erode_mask(dilate_mask(is_inside, closing_radius + _OUTLINE_MARGIN), closing_radius)
            offset = left - padding, top - padding
            contours, _ = cv2.findContours(
                is_inside.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE, offset=offset
            )
            rings += [cv2.approxPolyDP(contour, _OUTLINE_TOLERANCE, closed=True)[:, 0] for contour in contours]
        return _format_path(rings)

    def _locate_marker(self, text: str, pixel: np.ndarray) -> Marker:
        x, y = np.clip(100 * pixel / self._survey.map_file.grid.shape[::-1], 0, 100).round(2).tolist()
        return Marker(text, x, y)

    def _list_pins(self) -> list[Marker]:
        pins: list[Marker] = []
        to_longer_side = np.divide(self._shape[::-1], 100 * _IMAGE_SIZE)
        for number, stop in enumerate(self._survey.stops, 1):
            pin = self._locate_marker(str(number), stop.pixel)
            offsets = [(0, pin.y), *((pin.x - other.x, pin.y - other.y) for other in pins if not other.is_flipped)]
            is_crowded = np.hypot(*np.multiply(offsets, to_longer_side).T).min() < _MIN_PIN_DISTANCE
            pins.append(pin._replace(is_flipped=bool(is_crowded)))
        return pins

    def _list_labels(self) -> list[Marker]:
        """Return the names of the zones if they are few and short, or else those of several blocks."""
        zones = [zone for zone in self._survey.assessment.zones if zone.category != ZoneCategory.OFF_MAP]
        named_zones = [(zone.name, zone) for zone in zones]
        if len(zones) > _MAX_LABEL_COUNT or not all(0 < len(zone.name) <= _MAX_LABEL_LENGTH for zone in zones):
            blocks = self._survey.assessment.group_by_block()
            is_labelled = 1 < len(blocks) <= _MAX_LABEL_COUNT
            named_zones = [(name, find_central_zone(members)) for name, members in blocks.items() if is_labelled]
        return [
            self._locate_marker(name, shapely.get_coordinates(shapely.point_on_surface(zone.outline))[0])
            for name, zone in named_zones
        ]

    def _build_figure(
        self,
        image: np.ndarray,
        keys: Mapping[str, drawing.Colour],
        colour_bar: ColourBar | None = None,
        *,
        has_stops: bool = False,
    ) -> Figure:
        map_file = self._survey.map_file
        _, region_outlines = map_file.read_region_outlines()
        region_rings = extract_rings(self._scale_outlines(region_outlines))
        paths = {"region": _format_path(region_rings), "stop": self._stop_path if has_stops else ""}
        scale_bar = None
        if map_file.grid.compute_corners():
            pixel_metres, north = measure_pixel(map_file.grid)
            width_metres = pixel_metres * map_file.grid.shape[1]
            metres = round_scale_length(_MAX_SCALE_BAR_FRACTION * width_metres)
            angle = math.degrees(math.atan2(north[0], -north[1]))
            scale_bar = round(100 * metres / width_metres, 2), f"{metres:g} m", round(angle, 1)
        has_pins = has_stops and self._survey.assessment.kind != "leaf"  # a leaf has its own number
        return Figure(
            jpeg=cv2.imencode(".jpg", image, _JPEG_OPTIONS)[1].tobytes(),
            shape=self._shape,
            paths={name: path for name, path in paths.items() if path},
            pins=self._list_pins() if has_pins else [],
            labels=self._labels,
            keys={meaning: format_css_colour(colour) for meaning, colour in keys.items()},
            colour_bar=colour_bar,
            scale_bar=scale_bar,
        )


def _format_path(rings: Iterable[np.ndarray]) -> str:
    return "".join(f"M{' '.join(map(str, ring.ravel().tolist()))}Z" for ring in rings)
