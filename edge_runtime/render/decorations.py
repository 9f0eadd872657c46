"""The scale bar, north arrow and corner coordinates of a georeferenced image."""

import math

import cv2
import numpy as np

from edge_runtime.core.geodesy import compute_displacement, convert_pixels_to_degrees
from edge_runtime.core.scene import Grid
from edge_runtime.render.drawing import BACKGROUND_COLOUR, FOREGROUND_COLOUR, draw_text

# All lengths are in pixels.
_TOP_MARGIN = 22
_BOTTOM_MARGIN = 48
_COORDINATE_FONT_SIZE = 14
_COORDINATE_CHARACTER_WIDTH = 7
_MIN_IMAGE_SIZE = 240  # a smaller image gets no decorations
_MIN_OUTPUT_WIDTH = 340
_ARROW_HALF_LENGTH = 11
_SCALE_BAR_LEFT = 12
_SCALE_BAR_TICK_HEIGHT = 8


def add_scale_bar_and_north_arrow(image: np.ndarray, grid: Grid) -> np.ndarray:
    """Return `image` with margins that contain a scale bar, a north arrow and the coordinates of two corners.

    `grid` covers the same ground as `image`, at any resolution. The image is returned unchanged if it is small or
    `grid` is not georeferenced.
    """
    row_count, column_count = image.shape[:2]
    if not grid.compute_corners() or max(row_count, column_count) < _MIN_IMAGE_SIZE:
        return image
    width = max(column_count, _MIN_OUTPUT_WIDTH)
    image_bottom = _TOP_MARGIN + row_count
    canvas = cv2.copyMakeBorder(
        image,
        top=_TOP_MARGIN,
        bottom=_BOTTOM_MARGIN,
        left=0,
        right=width - column_count,
        borderType=cv2.BORDER_CONSTANT,
        value=BACKGROUND_COLOUR,
    )

    grid_scale = grid.shape[1] / column_count
    top_left, bottom_right = convert_pixels_to_degrees(grid, grid_scale * np.array([(0, 0), (column_count, row_count)]))
    draw_text(canvas, f"\N{NORTH WEST ARROW} {_format_position(*top_left)}", 2, _TOP_MARGIN - 6, _COORDINATE_FONT_SIZE)
    text = f"{_format_position(*bottom_right)} \N{NORTH EAST ARROW}"
    text_left = width - _COORDINATE_CHARACTER_WIDTH * len(text) - 4
    draw_text(canvas, text, text_left, image_bottom + 16, _COORDINATE_FONT_SIZE)

    pixel_metres, north = measure_pixel(grid)
    _draw_scale_bar(canvas, pixel_metres * grid_scale, max_length=width // 4, y=image_bottom + 38)
    _draw_arrow(canvas, centre=np.array([width - 24, image_bottom + 34]), direction=north)
    draw_text(canvas, "N", width - 50, image_bottom + 40)
    return canvas


def remove_margins(image: np.ndarray, grid: Grid) -> np.ndarray:
    """Return the rows of `image` that `add_scale_bar_and_north_arrow` was given, if that was not a small image."""
    return image[_TOP_MARGIN:-_BOTTOM_MARGIN] if grid.compute_corners() else image


def measure_pixel(grid: Grid) -> tuple[float, np.ndarray]:
    """Return the width in metres of a pixel of a georeferenced `grid`, and north as a (column, row) direction."""
    row_count, column_count = grid.shape
    corners = np.array([(0, 0), (column_count, 0), (0, row_count)])
    top_left, top_right, bottom_left = convert_pixels_to_degrees(grid, corners)
    column_step = compute_displacement(top_left, top_right) / column_count
    row_step = compute_displacement(top_left, bottom_left) / row_count
    return float(np.hypot(*column_step)), np.linalg.solve(np.column_stack([column_step, row_step]), [0, 1])


def round_scale_length(max_metres: float) -> float:
    """Return the largest of 1, 2 or 5 times a power of ten that is at most `max_metres`."""
    decade = 10.0 ** math.floor(math.log10(max_metres))
    return decade * max(step for step in (1, 2, 5) if step * decade <= max_metres)


def _format_position(longitude: float, latitude: float) -> str:
    north_south = "S" if latitude < 0 else "N"
    east_west = "W" if longitude < 0 else "E"
    return f"{abs(latitude):.5f}° {north_south}, {abs(longitude):.5f}° {east_west}"


def _draw_arrow(image: np.ndarray, centre: np.ndarray, direction: np.ndarray) -> None:
    offset = _ARROW_HALF_LENGTH * direction / np.hypot(*direction)
    tail = np.rint(centre - offset).astype(int)
    tip = np.rint(centre + offset).astype(int)
    cv2.arrowedLine(image, tail, tip, FOREGROUND_COLOUR, thickness=2, line_type=cv2.LINE_AA, tipLength=0.45)


def _draw_scale_bar(image: np.ndarray, metres_per_pixel: float, max_length: int, y: int) -> None:
    """Draw the longest bar of a round length that fits in `max_length` pixels."""
    metres = round_scale_length(metres_per_pixel * max_length)
    right = _SCALE_BAR_LEFT + round(metres / metres_per_pixel)
    tick_top = y - _SCALE_BAR_TICK_HEIGHT
    vertices = np.array([(_SCALE_BAR_LEFT, tick_top), (_SCALE_BAR_LEFT, y), (right, y), (right, tick_top)])
    cv2.polylines(image, [vertices], isClosed=False, color=FOREGROUND_COLOUR, thickness=2)
    draw_text(image, f"{metres:g} m", right + 8, y + 2)
