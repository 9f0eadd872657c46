"""Renders a map as a colour image, with its legend and verdict."""

from collections.abc import Sequence

import cv2
import numpy as np
import shapely

from edge_runtime.core.scene import Grid
from edge_runtime.core.windows import Shape
from edge_runtime.features import cloud_shadow
from edge_runtime.features.leaves import Leaves
from edge_runtime.mapping.planes import compute_paler_mask
from edge_runtime.mapping.summary import Summary
from edge_runtime.render.decorations import add_scale_bar_and_north_arrow
from edge_runtime.render.drawing import (
    BACKGROUND_COLOUR,
    DEFAULT_COLOURMAP,
    GROUND_COLOUR,
    PALER_COLOURMAP,
    UNCERTAIN_OUTLINE_COLOUR,
    ColourScale,
    append_legend,
    build_colour_scale,
    build_flag_keys,
    draw_label,
    encode_png,
)

SHADOW_COLOUR = (215, 190, 170)
_GREYS = np.repeat(np.linspace(190, 100, 256).astype(np.uint8)[:, None], 3, axis=1)
_PALETTE = np.concatenate([DEFAULT_COLOURMAP, _GREYS, np.array([GROUND_COLOUR], np.uint8), PALER_COLOURMAP])
_PADDED_PALETTE = np.pad(_PALETTE, [(0, 0), (0, 1)])  # NumPy takes rows of four bytes several times as fast
_GROUND_INDEX = len(DEFAULT_COLOURMAP) + len(_GREYS)
_LEVEL_COUNT = 256  # colours in each colour map of _PALETTE
_LEAF_INDEX = 110  # in _PALETTE
_MAX_ENLARGED_SIZE = 800  # pixels
_LEAF_IMAGE_SIZE = 1280  # pixels


def compute_preview_shape(shape: Shape, max_size: int) -> Shape:
    """Return the preview's shape. A large map shrinks to `max_size`, and a small one grows by an integer factor."""
    scale = max_size / max(shape) if max(shape) > max_size else max(1, min(max_size, _MAX_ENLARGED_SIZE) // max(shape))
    return max(1, round(shape[0] * scale)), max(1, round(shape[1] * scale))


def apply_colormap(estimates: np.ndarray, flags: np.ndarray, summary: Summary) -> np.ndarray:
    """Return the BGR image of `estimates`. Out-of-domain pixels are grey, and paler ones have their own colours."""
    levels = build_colour_scale(summary).compute_colour_indices(estimates) + np.float32(_LEVEL_COUNT) * (flags >= 0.5)
    indices = np.fmin(levels, _GROUND_INDEX).astype(np.uint16)
    if summary.paler:
        is_paler = compute_paler_mask(estimates, flags, summary.paler_bound)
        indices[is_paler] = (
            _GROUND_INDEX + 1 + ColourScale(0, summary.paler_bound).compute_colour_indices(estimates[is_paler])
        )
    return cv2.cvtColor(_PADDED_PALETTE.take(indices, axis=0), cv2.COLOR_BGRA2BGR)


def has_cloud_shadow(summary: Summary) -> bool:
    """Return whether part of the map has no data because of a cloud's shadow."""
    return cloud_shadow.CLOUD_SHADOW.code in summary.codes


def decorate_preview(
    image: np.ndarray,
    grid: Grid,
    summary: Summary,
    leaves: Leaves | None = None,
    region_outlines: Sequence[shapely.Geometry] = (),
) -> np.ndarray:
    """Return `image` with the numbers of `leaves`, a scale bar, a north arrow, the legend and the verdict.

    `region_outlines` are the uncertain regions, in the pixels of `grid`.
    """
    _draw_leaf_numbers(image, leaves)
    heading = f"{summary.label}  |  {summary.source}"
    legend_keys = build_flag_keys(summary) | {"no estimate": GROUND_COLOUR}
    if has_cloud_shadow(summary):
        legend_keys["shadow or no data"] = SHADOW_COLOUR
    if region_outlines:
        _draw_region_outlines(image, grid, region_outlines)
        legend_keys["position in doubt"] = UNCERTAIN_OUTLINE_COLOUR
    scale = build_colour_scale(summary) if summary.pixels else None
    return append_legend(
        add_scale_bar_and_north_arrow(image, grid), heading, scale, summary, summary.notes, legend_keys
    )


def draw_leaves(leaves: Leaves) -> bytes:
    """Return a PNG of `leaves` with their numbers, by which readings are matched to them."""
    rows, columns = compute_preview_shape((leaves.numbers.shape[0], leaves.numbers.shape[1]), _LEAF_IMAGE_SIZE)
    leaf_mask = cv2.resize((leaves.numbers > 0).astype(np.uint8), (columns, rows), interpolation=cv2.INTER_NEAREST)
    image = _PALETTE[np.where(leaf_mask, _LEAF_INDEX, _GROUND_INDEX)]
    _draw_leaf_numbers(image, leaves)
    return encode_png(image)


def _draw_region_outlines(image: np.ndarray, grid: Grid, outlines: Sequence[shapely.Geometry]) -> None:
    zoom = np.divide(image.shape[:2], grid.shape)[::-1]
    # Clipped, so that a region which extends beyond the image still has a closed outline.
    visible = shapely.intersection(outlines, shapely.box(0, 0, *grid.shape[::-1]))
    scaled = shapely.transform(visible, lambda points: points * zoom - 0.5)
    rings = [np.rint(ring.coords).astype(np.int32) for ring in shapely.get_rings(shapely.get_parts(scaled))]
    for colour, thickness in ((BACKGROUND_COLOUR, 4), (UNCERTAIN_OUTLINE_COLOUR, 2)):
        cv2.polylines(image, rings, True, colour, thickness, cv2.LINE_AA)


def _draw_leaf_numbers(image: np.ndarray, leaves: Leaves | None) -> None:
    centres = leaves.centres * image.shape[1] / leaves.numbers.shape[1] if leaves else []
    for number, (x, y) in enumerate(centres, 1):
        draw_label(image, str(number), x, y)
