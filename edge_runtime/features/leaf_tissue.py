"""White, yellow and brown leaf tissue: what differs from the stage, and is neither a shadow nor a manufactured object.

The constants were chosen on the simulated scans and the four real cubes of the tests.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from edge_runtime.core.windows import Window
from edge_runtime.features.outline_shape import OutlineShape, dilate_by_square, fill_convex_hull, measure_shape
from edge_runtime.features.stage import MAX_TISSUE_NIR, MIN_TISSUE_NIR, Stage, compute_coordinates, fit_stage

MIN_LEAF_PIXELS = 30
_EDGE_PIXELS = 2  # the width of the optical blur at an outline
_MIN_NIR_TO_VISIBLE = 0.85  # no tissue reflects less NIR than green or red; the rest is a margin for noise
_MAX_SURROUND_CONTRAST = 0.6  # of the stage just outside a region, if its outline is a step and not a gradient
_DEFAULT_SOLIDITY = 0.9  # of a leaf, in a scan with no green one
_MIN_AREA_FRACTION = 0.4  # of the smallest green leaf, for a leaf with no green tissue
_MAX_SOLIDITY_DEFICIT = 0.15  # below the least solid green leaf, for a leaf with no green tissue
_MIN_INSIDE_FRACTION = 0.8  # of a region, within the convex hull of the green tissue that it touches
_MIN_JOINT_SOLIDITY = 0.9  # of a region with the green tissue next to it, if it continues the leaf's outline
_MAX_SHADOW_THICKNESS_RATIO = 0.3  # to the leaf's width
_MIN_TIP_THICKNESS_RATIO = 0.15  # to the leaf's width
_MAX_TIP_CONTACT_RATIO = 1.15  # to the leaf's width
_MAX_MIXTURE_RESIDUAL_RATIO = 0.12  # to the colour's norm
_MAX_MIXTURE_SUM = 1.15  # of the weights of the stage and the leaf in a shadow's colour
_SQUARE_3 = np.ones((3, 3), np.uint8)


class Tissue(NamedTuple):
    """The tissue that is not green, with the stage that it was found against and the number of rejected objects."""

    mask: np.ndarray
    stage: Stage | None
    object_count: int


def find_foreground(
    values: np.ndarray, green_mask: np.ndarray, stage: Stage | None, leaf_nir: float, y: np.ndarray, x: np.ndarray
) -> np.ndarray:
    """Return the pixels outside `green_mask` that differ from `stage` and reflect enough NIR to be tissue.

    `values` is green, red and NIR at the coordinates `y` and `x`. An outline is at half of its local contrast.
    """
    green, red, nir = values
    foreground = (nir > MIN_TISSUE_NIR * leaf_nir) & (nir > _MIN_NIR_TO_VISIBLE * np.maximum(green, red)) & ~green_mask
    if stage is None:
        return np.asarray(foreground)
    contrast = stage.compute_contrast(values, stage.predict_reflectance(y, x)).astype(np.float32, copy=False)
    contrast[np.isnan(contrast)] = 0
    local_maximum = cv2.dilate(contrast, _SQUARE_3, iterations=_EDGE_PIXELS)
    edge_mask = dilate_by_square(contrast <= 1, _EDGE_PIXELS) & (2 * contrast < local_maximum)
    return np.asarray(foreground & (contrast > 1) & ~edge_mask)


def find_tissue(values: np.ndarray, green_mask: np.ndarray, leaf_nir: float) -> Tissue:
    """Find the leaf tissue that is not green.

    Parameters
    ----------
    values : ndarray
        Green, red and NIR as (band, row, column), over the whole frame.
    green_mask : ndarray
        The tissue that is known by its colour.
    leaf_nir : float
        The median NIR of that tissue.

    Returns
    -------
    Tissue
        The (row, column) mask of that tissue, the fitted stage and the number of rejected objects.
    """
    y, x = (compute_coordinates(np.arange(size), size) for size in green_mask.shape)
    foreground = _remove_rims(find_foreground(values, green_mask, None, leaf_nir, y, x), green_mask)
    if not foreground.any():  # green leaves on a dark stage, which then needs no fit
        return Tissue(foreground, None, 0)

    _, green_labels, green_stats, _ = cv2.connectedComponentsWithStats(green_mask.view(np.uint8), connectivity=8)
    leaf_labels = np.flatnonzero(green_stats[1:, cv2.CC_STAT_AREA] >= MIN_LEAF_PIXELS) + 1
    green_boxes = {int(label): get_bounds(green_stats[label]) for label in leaf_labels}
    background_mask = np.isfinite(values).all(axis=0) & ~dilate_by_square(green_mask, 1)
    stage = fit_stage(values, background_mask, _build_surround_mask(green_boxes, green_mask.shape), leaf_nir)
    foreground = _remove_rims(find_foreground(values, green_mask, stage, leaf_nir, y, x), green_mask)
    if not foreground.any():
        return Tissue(foreground, stage, 0)

    label_count, labels, stats, _ = cv2.connectedComponentsWithStats(foreground.view(np.uint8), connectivity=8)
    green_shapes = {label: measure_shape(green_labels[box.slices] == label) for label, box in green_boxes.items()}
    classifier = _RegionClassifier(values, green_labels, green_shapes, stage, leaf_nir)
    # A region that nowhere borders the stage is enclosed by green tissue.
    is_tissue = np.bincount(labels[foreground & _find_outline_zone(foreground, green_mask)], minlength=label_count) == 0
    is_tissue[0] = False
    object_count = 0
    for label in np.flatnonzero(~is_tissue)[1:]:
        bounds = get_bounds(stats[label])
        window = bounds.expand_by_margin(min(bounds.shape) // 2 + 2 * _EDGE_PIXELS, green_mask.shape)
        region = labels[window.slices] == label
        if classifier.is_shadow(region, window) or classifier.is_uneven_lighting(region, window):
            continue
        is_tissue[label] = classifier.is_tissue(region, window)
        if not is_tissue[label] and stats[label, cv2.CC_STAT_AREA] >= classifier.min_leaf_area:
            object_count += 1
    return Tissue(is_tissue[np.asarray(labels, np.int32)], stage, object_count)


def get_bounds(stats: np.ndarray) -> Window:
    """Return the bounding window in one row of OpenCV's component statistics."""
    left, top, width, height = stats[:4].tolist()
    return Window(top, top + height, left, left + width)


def _find_outline_zone(foreground: np.ndarray, green_mask: np.ndarray) -> np.ndarray:
    """Return the pixels within `_EDGE_PIXELS` of what is neither `foreground` nor green."""
    return dilate_by_square(~(foreground | green_mask), _EDGE_PIXELS)


def _remove_rims(foreground: np.ndarray, green_mask: np.ndarray) -> np.ndarray:
    """Return `foreground` without thin rims of mixed pixels. Veins and spots are thin too, but are inside a leaf."""
    thick_mask = cv2.morphologyEx(foreground.view(np.uint8), cv2.MORPH_OPEN, _SQUARE_3) > 0
    return np.asarray(foreground & (dilate_by_square(thick_mask, 1) | ~_find_outline_zone(foreground, green_mask)))


def _build_surround_mask(boxes: dict[int, Window], shape: tuple[int, ...]) -> np.ndarray:
    """Return the mask of `boxes`, each expanded by its shorter side."""
    mask = np.zeros(shape, bool)
    for box in boxes.values():
        mask[box.expand_by_margin(min(box.shape), (shape[0], shape[1])).slices] = True
    return mask


@dataclass(frozen=True)
class _RegionClassifier:
    """Classifies a foreground region, given as a mask within a window, by comparison with the green leaves."""

    values: np.ndarray
    green_labels: np.ndarray
    green_shapes: dict[int, OutlineShape]
    stage: Stage | None
    leaf_nir: float

    @property
    def min_leaf_area(self) -> float:
        """The smallest area in pixels of a leaf that has no green tissue."""
        smallest_area = min((shape.area for shape in self.green_shapes.values()), default=0)
        return max(MIN_LEAF_PIXELS, _MIN_AREA_FRACTION * smallest_area)

    def is_shadow(self, region: np.ndarray, window: Window) -> bool:
        """Return whether `region` is a fringe along a leaf, with a colour between black, the stage and the leaf."""
        contact_mask, touched_labels = self._find_contact(region, window)
        if self.stage is None or not touched_labels:
            return False
        leaf_width = max(self.green_shapes[label].width for label in touched_labels)
        contact_length = np.count_nonzero(contact_mask)
        thickness = np.count_nonzero(region) / contact_length
        # A leaf's tip is convex and meets the green tissue across the leaf. A shadow is a crescent or runs along it.
        is_tip = (
            contact_length < _MAX_TIP_CONTACT_RATIO * leaf_width
            and thickness > _MIN_TIP_THICKNESS_RATIO * leaf_width
            and measure_shape(region).solidity > _MIN_JOINT_SOLIDITY
        )
        if is_tip or thickness > _MAX_SHADOW_THICKNESS_RATIO * leaf_width:
            return False
        values = self.values[:, *window.slices]
        leaf_colour = np.median(values[:, np.isin(self.green_labels[window.slices], touched_labels)], axis=1)
        colour = np.median(values[:, region], axis=1)
        end_members = np.column_stack([self.stage.colour, leaf_colour])
        weights = np.maximum(np.linalg.lstsq(end_members, colour)[0], 0)
        residual = np.linalg.norm(end_members @ weights - colour) / np.linalg.norm(colour)
        return bool(residual < _MAX_MIXTURE_RESIDUAL_RATIO and weights.sum() < _MAX_MIXTURE_SUM)

    def is_uneven_lighting(self, region: np.ndarray, window: Window) -> bool:
        """Return whether `region` fades into the stage, as lighting does that the stage's surface does not follow."""
        if self.stage is None:
            return False
        y = compute_coordinates(np.arange(window.top, window.bottom), self.values.shape[1])
        x = compute_coordinates(np.arange(window.left, window.right), self.values.shape[2])
        contrast = self.stage.compute_contrast(self.values[:, *window.slices], self.stage.predict_reflectance(y, x))
        ring_mask = dilate_by_square(region, 2 * _EDGE_PIXELS) & ~dilate_by_square(region, _EDGE_PIXELS)
        stage_contrast = contrast[ring_mask & (contrast <= 1)]
        return bool(len(stage_contrast) and np.median(stage_contrast) > _MAX_SURROUND_CONTRAST)

    def is_tissue(self, region: np.ndarray, window: Window) -> bool:
        """Return whether `region` is a leaf or a part of one."""
        shape = measure_shape(region)
        _, _, nir = self.values
        is_bright = np.median(nir[window.slices][region]) > MAX_TISSUE_NIR * self.leaf_nir
        if any(map(shape.is_similar_to, self.green_shapes.values())) and not (is_bright and shape.is_geometric):
            return True
        _, touched_labels = self._find_contact(region, window)
        if touched_labels:
            leaf_mask = np.isin(self.green_labels[window.slices], touched_labels)
            is_backing_sheet = bool(is_bright and shape.area >= self.min_leaf_area)
            return not shape.is_geometric or _is_leaf_continuation(
                region, shape, leaf_mask, is_backing_sheet=is_backing_sheet
            )
        if is_bright or shape.is_geometric or shape.area < self.min_leaf_area:
            return False
        min_solidity = min((other.solidity for other in self.green_shapes.values()), default=_DEFAULT_SOLIDITY)
        # Holes lower the solidity here, so that the blurred rim of an object is not classified as a leaf.
        return shape.solidity * int(region.sum()) / shape.area > min_solidity - _MAX_SOLIDITY_DEFICIT

    def _find_contact(self, region: np.ndarray, window: Window) -> tuple[np.ndarray, list[int]]:
        """Return the green pixels next to `region`, and the labels of the green leaves among them."""
        labels = self.green_labels[window.slices]
        contact_mask = dilate_by_square(region, 1) & (labels > 0)
        return contact_mask, [label for label in np.unique(labels[contact_mask]).tolist() if label in self.green_shapes]


def _is_leaf_continuation(
    region: np.ndarray, shape: OutlineShape, leaf_mask: np.ndarray, *, is_backing_sheet: bool
) -> bool:
    """Return whether a rectangular or round `region` is a stripe or a section of the leaf that it touches."""
    if fill_convex_hull(leaf_mask)[region].mean() > _MIN_INSIDE_FRACTION:
        return True
    joint_mask = region | (leaf_mask & dilate_by_square(region, max(round(shape.width / 2), 1)))
    # A sheet under the leaves contains them, whereas a section of a leaf is extended by them.
    is_extended = fill_convex_hull(region)[leaf_mask].mean() < _MIN_INSIDE_FRACTION
    return bool(not is_backing_sheet and is_extended and measure_shape(joint_mask).solidity > _MIN_JOINT_SOLIDITY)
