"""Colour maps, text and legends for all rendered images. Colours are (blue, green, red), as in OpenCV."""

import textwrap
import threading
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple, Protocol

import cv2
import numpy as np
from noto_cjk_sans_jp_regular import FONT_PATH

from edge_runtime.core.formatting import escape_surrogates

Colour = tuple[int, ...]
BACKGROUND_COLOUR = (255, 255, 255)
FOREGROUND_COLOUR = (40, 40, 40)
GROUND_COLOUR = (228, 234, 238)
GREY = (145, 145, 145)
WARNING_COLOUR = (30, 30, 190)
UNCERTAIN_OUTLINE_COLOUR = (200, 30, 200)
_STOP_COUNT = 9
_TICK_COUNT = 5
_MAX_NOTE_LINES = 10

# Lengths in pixels.
HEADING_FONT_SIZE = 21
_BODY_FONT_SIZE = 17
_CHARACTER_WIDTH = 8  # approximate, at _BODY_FONT_SIZE
_LINE_HEIGHT = 20
_MARGIN = 12
_MIN_WIDTH = 480
_LEGEND_BASE_HEIGHT = 124  # without notes, and with at most two keys
_BAR_TOP = 38
_BAR_HEIGHT = 20
_MAX_BAR_WIDTH = 520
_KEY_COLUMN_WIDTH = 200
_KEY_SPACING = 22
_SWATCH_SIZE = 16
_MARKER_RADIUS = 9
_MARKER_LABEL_OFFSET = 21

_font_lock = threading.Lock()  # the font stores its current size, so threads must not use it at the same time


def build_colourmap(*stops: Colour) -> np.ndarray:
    """Return 256 colours (index, channel) that are interpolated linearly between the evenly spaced `stops`."""
    positions = np.linspace(0, len(stops) - 1, 256)
    channels = [np.interp(positions, range(len(stops)), channel) for channel in np.transpose(stops)]
    return np.rint(channels).T.astype(np.uint8, "C")


# Low is yellow and high is dark green, like the leaves. The stops are equally far apart in CIELAB,
# and their lightness falls monotonically, so the map is legible without colour vision.
DEFAULT_COLOURMAP = build_colourmap(
    (90, 225, 250), (77, 195, 178), (78, 165, 114), (78, 131, 57), (72, 91, 9), (55, 52, 0)
)
# Plants that are paler than the readings, from a rank of 0 to the bound: red to orange, which the scale does not use.
PALER_COLOURMAP = build_colourmap((50, 50, 225), (60, 140, 250))
PALER_COLOUR: Colour = tuple(PALER_COLOURMAP[len(PALER_COLOURMAP) // 2].tolist())
_MIN_SCALE_SPAN_FRACTION = 0.2  # of the bound, for a map that is nearly all paler
# A decrease is brown and an increase is blue, which no common colour blindness confuses.
CHANGE_COLOURMAP = build_colourmap((5, 60, 120), (70, 150, 220), (245, 245, 245), (210, 165, 110), (130, 65, 20))


class ColourScale(NamedTuple):
    """A linear mapping of the values from `low` to `high` onto `colourmap`."""

    low: float
    high: float
    colourmap: np.ndarray = DEFAULT_COLOURMAP
    end_labels: tuple[str, str] | None = None  # shown instead of numeric ticks
    paler_than: float | None = None  # the bound of `PALER_COLOURMAP`, if the map has paler plants

    def compute_colour_indices(self, values: np.ndarray) -> np.ndarray:
        """Return the fractional index into `colourmap` of each of `values`, clipped to 0-255."""
        return np.clip((values - self.low) * (255 / (self.high - self.low or 1)), 0, 255)

    def get_colour(self, value: float) -> Colour:
        """Return the colour of `value`."""
        return tuple(self.colourmap[int(self.compute_colour_indices(np.array(value)))].tolist())

    def compute_stops(self) -> list[tuple[float, str]]:
        """Return evenly spaced (value, CSS hex colour) pairs from `low` to `high`."""
        values = np.linspace(self.low, self.high, _STOP_COUNT).tolist()
        colours = self.colourmap[np.linspace(0, 255, _STOP_COUNT).astype(int), ::-1]
        return [(value, f"#{bytes(colour).hex()}") for value, colour in zip(values, colours, strict=True)]


class LegendSummary(Protocol):
    """The fields of a map's summary that its legend shows."""

    @property
    def p02(self) -> float | None: ...
    @property
    def p98(self) -> float | None: ...
    @property
    def paler(self) -> float | None: ...
    @property
    def paler_than(self) -> float | None: ...
    @property
    def paler_label(self) -> str: ...
    @property
    def thin(self) -> float | None: ...
    @property
    def ranking(self) -> bool: ...
    @property
    def model_simulated(self) -> bool: ...
    @property
    def verdict(self) -> str: ...


def build_colour_scale(summary: LegendSummary, low: float | None = None, high: float | None = None) -> ColourScale:
    """Return the scale from `low` to `high`, or by default from the 2nd to the 98th percentile of `summary`.

    The scale starts no lower than ``summary.paler_than`` if the map has paler plants, which use `PALER_COLOURMAP`.
    """
    if low is None or high is None:
        low = summary.p02 or 0.0
        high = summary.p98 or 0.0
    paler_than = summary.paler_than if summary.paler else None
    if paler_than is not None and low < paler_than:
        low = paler_than
        high = max(high, paler_than * (1 + _MIN_SCALE_SPAN_FRACTION))
    return ColourScale(low, high, end_labels=("lower", "higher") if summary.ranking else None, paler_than=paler_than)


def build_flag_keys(summary: LegendSummary) -> dict[str, Colour]:
    """Return the legend's keys for the flagged plants of a map."""
    keys = {summary.paler_label: PALER_COLOUR} if summary.paler else {}
    return keys | {"thin or unlike" if summary.thin else "unlike training": GREY}


def encode_png(image: np.ndarray) -> bytes:
    """Return the 8-bit (row, column, channel) `image` as a PNG file's bytes."""
    return cv2.imencode(".png", image)[1].tobytes()


def append_legend(
    image: np.ndarray,
    title: str,
    scale: ColourScale | None,
    summary: LegendSummary,
    notes: Sequence[str],
    keys: Mapping[str, Colour],
) -> np.ndarray:
    """Return `image` above a legend of `title`, the colour bar of `scale`, `keys`, the verdict and `notes`."""
    padding = max(_MIN_WIDTH - image.shape[1], 0)
    left_padding = padding // 2
    image = cv2.copyMakeBorder(
        image,
        top=0,
        bottom=0,
        left=left_padding,
        right=padding - left_padding,
        borderType=cv2.BORDER_CONSTANT,
        value=BACKGROUND_COLOUR,
    )
    width = image.shape[1]
    line_length = (width - 2 * _MARGIN) // _CHARACTER_WIDTH
    lines = [line for note in notes for line in textwrap.wrap(f"- {note}", line_length)]
    if len(lines) > _MAX_NOTE_LINES:
        lines[_MAX_NOTE_LINES - 1 :] = ["(more in the summary)"]
    extra_height = _KEY_SPACING * max(len(keys) - 2, 0)  # two keys fit beside the colour bar
    height = _LEGEND_BASE_HEIGHT + extra_height + _LINE_HEIGHT * len(lines)
    legend = np.full((height, width, 3), BACKGROUND_COLOUR, np.uint8)
    draw_text(legend, title, _MARGIN, 24, HEADING_FONT_SIZE)

    bar_width = min(width - _KEY_COLUMN_WIDTH, _MAX_BAR_WIDTH)
    if scale:
        _draw_colour_bar(legend, scale, bar_width)
    _draw_keys(legend, keys, left=bar_width + 36)

    verdict_text = f"verdict: {summary.verdict}"
    if summary.model_simulated:
        verdict_text += "  |  simulated model"
    verdict_colour = WARNING_COLOUR if summary.verdict == "unfit" else FOREGROUND_COLOUR
    draw_text(legend, verdict_text, _MARGIN, 106 + extra_height, font_size=HEADING_FONT_SIZE, colour=verdict_colour)
    for index, line in enumerate(lines):
        draw_text(legend, line, _MARGIN, 128 + extra_height + _LINE_HEIGHT * index)
    return np.vstack([image, legend])


def _draw_colour_bar(legend: np.ndarray, scale: ColourScale, width: int) -> None:
    bottom = _BAR_TOP + _BAR_HEIGHT
    legend[_BAR_TOP:bottom, _MARGIN : _MARGIN + width] = scale.colourmap[np.linspace(0, 255, width).astype(int)]
    for fraction in np.linspace(0, 1, _TICK_COUNT):
        if scale.end_labels:
            low_label, high_label = scale.end_labels
            text = {0.0: low_label, 1.0: high_label}.get(float(fraction), "")
        else:
            text = f"{scale.low + fraction * (scale.high - scale.low):.3g}"
        draw_text(legend, text, _MARGIN + int(fraction * (width - _CHARACTER_WIDTH * len(text))), bottom + 18)


def _draw_keys(legend: np.ndarray, keys: Mapping[str, Colour], left: int) -> None:
    right = left + _SWATCH_SIZE
    for index, (text, colour) in enumerate(keys.items()):
        top = _BAR_TOP + _KEY_SPACING * index
        legend[top : top + _SWATCH_SIZE, left:right] = colour
        draw_text(legend, text, right + 6, top + 13)


def draw_label(image: np.ndarray, text: str, x: float, y: float) -> None:
    """Draw `text` on a white rectangle that is centred on (`x`, `y`)."""
    with _font_lock:
        _, _, text_width, _ = cv2.getTextSize((0, 0), escape_surrogates(text), (0, 0), _load_font(), _BODY_FONT_SIZE)
    half_width = text_width // 2
    top_left = int(x) - half_width - 3, int(y) - 8
    bottom_right = int(x) + half_width + 3, int(y) + 8
    cv2.rectangle(image, top_left, bottom_right, BACKGROUND_COLOUR, cv2.FILLED)
    draw_text(image, text, int(x) - half_width, int(y) + 5)


def draw_marker(image: np.ndarray, text: str, x: float, y: float) -> None:
    """Draw a circle around (`x`, `y`), with the label `text` above it, or below it near the top edge."""
    for colour, thickness in ((BACKGROUND_COLOUR, 4), (WARNING_COLOUR, 2)):
        cv2.circle(image, (round(x), round(y)), _MARKER_RADIUS, colour, thickness=thickness, lineType=cv2.LINE_AA)
    label_x = min(max(x, 14), image.shape[1] - 14)
    label_y = y - _MARKER_LABEL_OFFSET if y > 32 else y + _MARKER_LABEL_OFFSET
    draw_label(image, text, label_x, label_y)


def draw_text(
    image: np.ndarray, text: str, x: int, y: int, font_size: int = _BODY_FONT_SIZE, colour: Colour = FOREGROUND_COLOUR
) -> None:
    """Draw `text` with the left end of its baseline at (`x`, `y`)."""
    with _font_lock:
        cv2.putText(image, escape_surrogates(text), (x, y), colour, _load_font(), font_size)


@cache
def _load_font() -> cv2.FontFace:
    return cv2.FontFace(str(FONT_PATH))
