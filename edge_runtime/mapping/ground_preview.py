"""Draws the colour image of a scene, with a scale bar and a caption, and reads it back."""

from pathlib import Path

import cv2
import numpy as np

from edge_runtime.core.scene import Grid, SceneMetadata
from edge_runtime.mapping.preview import compute_preview_shape
from edge_runtime.render import drawing
from edge_runtime.render.decorations import add_scale_bar_and_north_arrow, remove_margins
from edge_runtime.render.png import encode_bgr_png
from edge_runtime.render.thumbnail import MAX_THUMBNAIL_SIZE, Thumbnail

_MIN_WIDTH = 480  # pixels, like all sizes here
_CAPTION_HEIGHT = 56
_MARGIN = 12
_HEADING_Y = 24  # from the top of the caption
_DESCRIPTION_Y = 46
_MAX_WIDTH_ERROR = 0.02  # relative; the shapes of a scene, its map and its image are each rounded


def draw_ground_image(thumbnail: Thumbnail, metadata: SceneMetadata) -> bytes:
    """Return a PNG of a completed `thumbnail`, captioned with the source and with whether it is in true colour."""
    image = thumbnail.render_image()
    rows, columns = compute_preview_shape((image.shape[0], image.shape[1]), MAX_THUMBNAIL_SIZE)
    if (rows, columns) != image.shape[:2]:
        image = cv2.resize(image, (columns, rows), interpolation=cv2.INTER_NEAREST)
    image = add_scale_bar_and_north_arrow(image, thumbnail.grid)
    caption_top = len(image)
    padding = max(_MIN_WIDTH - image.shape[1], 0)
    image = cv2.copyMakeBorder(
        image, 0, _CAPTION_HEIGHT, 0, padding, cv2.BORDER_CONSTANT, value=drawing.BACKGROUND_COLOUR
    )
    description = thumbnail.colour_bands.description
    if not metadata.bands_aligned:
        description += "; the bands are not aligned"
    caption: np.ndarray = image[caption_top:]
    drawing.draw_text(caption, metadata.source, _MARGIN, _HEADING_Y, drawing.HEADING_FONT_SIZE)
    drawing.draw_text(caption, description, _MARGIN, _DESCRIPTION_Y)
    return encode_bgr_png(image)


def read_ground_image(path: Path, grid: Grid) -> np.ndarray | None:
    """Return the BGR image of the extent of `grid` from a PNG of `draw_ground_image`, without its margins.

    The result is None if `path` is missing or unreadable, or has another aspect ratio than `grid`.
    """
    content = np.fromfile(path, np.uint8) if path.is_file() else np.empty(0)
    framed_image = cv2.imdecode(content, cv2.IMREAD_COLOR) if content.size else None
    if framed_image is None:
        return None
    image = remove_margins(framed_image[:-_CAPTION_HEIGHT], grid)
    expected_width = round(len(image) * grid.shape[1] / grid.shape[0])
    is_match = abs(max(expected_width, _MIN_WIDTH) / image.shape[1] - 1) <= _MAX_WIDTH_ERROR
    if not expected_width or not is_match:
        return None
    return image if image.shape[1] > _MIN_WIDTH else image[:, :expected_width]
