"""Single leaves on a stage: segmented against the stage, split where they touch, and numbered in reading order."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from edge_runtime.core.diagnostics import Diagnostic, DiagnosticType, Severity
from edge_runtime.core.errors import BandError, InputError
from edge_runtime.core.formatting import format_list
from edge_runtime.core.scene import Scene
from edge_runtime.core.windows import Window
from edge_runtime.features.leaf_splitting import split_touching_leaves
from edge_runtime.features.leaf_tissue import MIN_LEAF_PIXELS, Tissue, find_foreground, find_tissue, get_bounds
from edge_runtime.features.leaf_tracing import trace_outlines
from edge_runtime.features.mask import PlantMask
from edge_runtime.features.outline_shape import (
    OutlineShape,
    dilate_by_square,
    find_outer_contours,
    measure_contours,
    measure_shape,
)
from edge_runtime.features.stage import compute_coordinates

MAX_PIXELS = 40_000_000
_MAX_OVERVIEW_PIXELS = 250_000  # the stage and the objects on it are classified on a subsample of this size
_DEFAULT_LEAF_NIR = 0.45  # a typical leaf's reflectance at 800 nm, for a scan with no green tissue
_MIN_AREA_FRACTION = 0.01  # of the largest leaf
_MAX_COLOURLESS_GREEN_FRACTION = 0.02
_MAX_NOTCHED_SOLIDITY = 0.985  # a more solid region has no notch to cut at
_MAX_NECK_FRACTION = 0.75  # of the width of the blades on either side
# A region is reported as several leaves if it is both larger and less solid than the others, by these empirical limits.
_UNSPLIT_MIN_AREA_RATIO = 1.5
_UNSPLIT_AREA_PERCENTILE = 40
_UNSPLIT_MAX_SOLIDITY_RATIO = 0.96
_UNSPLIT_SOLIDITY_PERCENTILE = 60
_NECK_DEPTH_FRACTIONS = (0.2, 0.35, 0.5, 0.65)  # of the inscribed radius: the erosions that are tried to open a neck
_MIN_NECK_DEPTH_DIFFERENCE_PIXELS = 2
_SQUARE_3 = np.ones((3, 3), np.uint8)
_SQUARE_5 = np.ones((5, 5), np.uint8)

LEAVES_UNSEPARATED = DiagnosticType(
    "leaves-unseparated",
    Severity.NOTE,
    "number {numbers} seems to hold several leaves that touch; lay them apart to measure each",
)
LEAVES_SPLIT = DiagnosticType(
    "leaves-split", Severity.NOTE, "leaves {numbers} touch, and were split; check their numbers in the picture"
)
LEAF_COLOURLESS = DiagnosticType(
    "leaf-colourless", Severity.NOTE, "number {numbers} has no green tissue, and counts as a leaf by its shape"
)
OBJECTS_EXCLUDED = DiagnosticType(
    "objects-excluded", Severity.NOTE, "objects left out as tiles, labels or rulers: {object_count}"
)
STAGE_HIDES_WHITE_TISSUE = DiagnosticType(
    "stage-hides-white-tissue",
    Severity.NOTE,
    "the stage has the reflectance of white tissue, which may therefore be missed; use a black stage",
)


@dataclass(frozen=True)
class Leaves:
    """The leaves of one scan.

    Attributes
    ----------
    numbers : ndarray
        Each pixel's leaf number, or 0 off the leaves.
    centres : ndarray
        `centres[n - 1]` is the (column, row) of leaf n.
    bounds : tuple of Window
        The bounding window of each leaf.
    unsplit_numbers : tuple of int
        The numbers that seem to contain more than one leaf, but could not be split.
    notes : tuple of Diagnostic
        The decisions on which the numbering depends, for the user to check.
    green_mask : ndarray or None
        The green tissue, or None if there is no other.
    """

    numbers: np.ndarray
    centres: np.ndarray
    bounds: tuple[Window, ...]
    unsplit_numbers: tuple[int, ...]
    notes: tuple[Diagnostic, ...] = ()
    green_mask: np.ndarray | None = None

    @cached_property
    def outlines(self) -> np.ndarray:
        """A valid multipolygon along the edges of each leaf's pixels, in (column, row)."""
        return trace_outlines(self.numbers, self.bounds)

    def label_tissue(self, window: Window, numbers: np.ndarray) -> np.ndarray:
        """Return `numbers`, the leaf numbers in `window`, with a separate label for each leaf's non-green tissue.

        An estimate is not linear in reflectance, so a support that mixed white and green tissue would bias it.
        """
        if self.green_mask is None:
            return numbers
        return 2 * numbers.astype(np.int32) - (self.green_mask[window.slices] & (numbers != 0))


class _Region(NamedTuple):
    """One connected region of leaf tissue. `is_split` is true if it was cut from a larger one."""

    bounds: Window
    mask: np.ndarray  # within bounds
    centre: tuple[float, float]  # (column, row) in the scene
    shape: OutlineShape
    is_split: bool = False


def try_find_leaves(scene: Scene) -> Leaves | None:
    """Return the leaves, or None for a canopy and for a scan without red and NIR bands."""
    try:
        return find_leaves(scene, PlantMask.from_scene(scene)) if scene.metadata.close_range else None
    except BandError:
        return None


def find_leaves(scene: Scene, mask: PlantMask) -> Leaves:
    """Segment and number the leaves of a close-range scan.

    Parameters
    ----------
    scene : Scene
        The scan, of at most `MAX_PIXELS` pixels.
    mask : PlantMask
        Identifies green tissue. Tissue of other colours is found by its contrast with the stage.

    Returns
    -------
    Leaves
        The leaves, numbered from 1 in reading order.

    Raises
    ------
    InputError
        If `scene` has more than `MAX_PIXELS` pixels.
    """
    pixel_count = math.prod(scene.grid.shape)
    if pixel_count > MAX_PIXELS:
        raise InputError(
            f"the scan has {pixel_count:,} pixels, but leaves are numbered in scans of up to {MAX_PIXELS:,} pixels; "
            "split the scan"
        )
    stride = math.ceil(math.sqrt(pixel_count / _MAX_OVERVIEW_PIXELS))
    green_mask, overview = _read_green_mask(scene, mask, stride)
    leaf_nir = mask.nir_level or _DEFAULT_LEAF_NIR
    tissue = find_tissue(overview, np.ascontiguousarray(green_mask[::stride, ::stride]), leaf_nir)
    leaf_mask = _add_tissue(scene, mask.bands, green_mask, tissue, stride, leaf_nir)
    regions = _sort_in_reading_order(_split_regions(_find_regions(leaf_mask)))
    numbers = np.zeros(scene.grid.shape, np.min_scalar_type(len(regions)))
    for number, region in enumerate(regions, 1):
        numbers[region.bounds.slices][region.mask] = number
    numbers[_find_mixed_outline(leaf_mask)] = 0
    unsplit_numbers = _find_unsplit_numbers(regions)
    return Leaves(
        numbers=numbers,
        centres=np.array([region.centre for region in regions]).reshape(-1, 2),
        bounds=tuple(region.bounds for region in regions),
        unsplit_numbers=unsplit_numbers,
        notes=_describe_decisions(regions, unsplit_numbers, green_mask, tissue, leaf_nir),
        green_mask=green_mask if tissue.mask.any() else None,
    )


def _read_green_mask(scene: Scene, mask: PlantMask, stride: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the mask of green tissue, and green, red and NIR at every `stride`-th row and column."""
    green_mask = np.zeros(scene.grid.shape, bool)
    overview = np.empty((len(mask.bands), *green_mask[::stride, ::stride].shape), np.float32)
    for window in scene.make_windows(len(mask.bands)):
        values = scene.read_with_saturated(window, mask.bands)
        green_mask[window.slices] = mask.classify_by_colour(*values)
        samples = values[:, -window.top % stride :: stride, -window.left % stride :: stride]
        top = math.ceil(window.top / stride)
        left = math.ceil(window.left / stride)
        overview[:, top : top + samples.shape[1], left : left + samples.shape[2]] = samples
    return green_mask, overview


def _add_tissue(
    scene: Scene, bands: Sequence[int], green_mask: np.ndarray, tissue: Tissue, stride: int, leaf_nir: float
) -> np.ndarray:
    """Return `green_mask` with the tissue of the overview, whose outline is refined at full resolution."""
    if stride == 1:
        return np.asarray(green_mask | tissue.mask)
    if not tissue.mask.any():
        return green_mask
    leaf_mask = green_mask.copy()
    search_mask = dilate_by_square(tissue.mask, 2)
    for window in scene.make_windows(len(bands)):
        outer = window.expand_by_margin(len(_SQUARE_5), scene.grid.shape)
        rows = np.arange(outer.top, outer.bottom)
        columns = np.arange(outer.left, outer.right)
        is_searched = search_mask[np.ix_(rows // stride, columns // stride)]
        if is_searched.any():
            y = compute_coordinates(rows, scene.grid.shape[0])
            x = compute_coordinates(columns, scene.grid.shape[1])
            values = scene.read_with_saturated(outer, bands)
            foreground = find_foreground(values, green_mask[outer.slices], tissue.stage, leaf_nir, y, x)
            leaf_mask[window.slices] |= (foreground & is_searched)[window.to_relative(outer).slices]
    return leaf_mask


def _find_mixed_outline(leaf_mask: np.ndarray) -> np.ndarray:
    """Return the outermost pixels of the leaves, which are mixed with the stage.

    A blade or a stalk under 5 pixels wide keeps them, since little else would remain. A tip that extends at most 2
    pixels beyond a wider part is neither, and its pixels are the most mixed of all.
    """
    binary_image = leaf_mask.view(np.uint8)
    wide_image = cv2.morphologyEx(binary_image, cv2.MORPH_OPEN, _SQUARE_5)
    narrow_cores = binary_image > cv2.dilate(wide_image, _SQUARE_5)
    is_narrow = cv2.dilate(narrow_cores.view(np.uint8), _SQUARE_5) > wide_image
    return np.asarray((binary_image > cv2.erode(binary_image, _SQUARE_3)) & ~is_narrow)


def _find_regions(leaf_mask: np.ndarray) -> list[_Region]:
    """Return the connected components of `leaf_mask` that are large enough to be leaves."""
    binary_image = leaf_mask.view(np.uint8)
    # OpenCV's statistics of components take seven times as long as their labels. Contours and moments replace them.
    _, labels = cv2.connectedComponents(binary_image, connectivity=8)
    contours, hierarchy = cv2.findContours(binary_image, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    components = []
    for index in np.flatnonzero(hierarchy[0, :, 3] < 0)[::-1].tolist() if contours else []:  # those that are not holes
        left, top, width, height = cv2.boundingRect(contours[index])
        if width * height >= MIN_LEAF_PIXELS:
            bounds = Window(top, top + height, left, left + width)
            column, row = contours[index][0, 0].tolist()
            mask = labels[bounds.slices] == labels[row, column]
            components.append((bounds, mask, contours[index], cv2.moments(mask.view(np.uint8))))
    max_area = max((moments["m00"] for *_, moments in components), default=0)
    min_area = max(MIN_LEAF_PIXELS, _MIN_AREA_FRACTION * max_area)
    return [
        _Region(bounds, mask, _compute_centre(moments, bounds), measure_contours([contour]))
        for bounds, mask, contour, moments in components
        if moments["m00"] >= min_area
    ]


def _compute_centre(moments: Mapping[str, float], bounds: Window) -> tuple[float, float]:
    """Return the scene's (column, row) of the centroid of a mask within `bounds`, from its `moments`."""
    area = moments["m00"]
    return (moments["m10"] + bounds.left * area) / area, (moments["m01"] + bounds.top * area) / area


def _split_regions(regions: Sequence[_Region]) -> list[_Region]:
    """Return `regions`, with each that contains several leaves replaced by those leaves."""
    leaves = []
    shapes = [region.shape for region in regions]
    for index, region in enumerate(regions):
        parts = [region.mask]
        if region.shape.solidity < _MAX_NOTCHED_SOLIDITY:
            parts = split_touching_leaves(region.mask, shapes[:index] + shapes[index + 1 :])
        if len(parts) == 1:
            leaves.append(region)
        else:
            leaves += [_crop_part(part, region.bounds) for part in parts]
    return leaves


def _crop_part(part: np.ndarray, parent: Window) -> _Region:
    """Return the region of `part`, a mask within the window `parent`."""
    box = np.array(cv2.boundingRect(part.astype(np.uint8)))
    mask = np.ascontiguousarray(part[get_bounds(box).slices])
    box[:2] += (parent.left, parent.top)
    bounds = get_bounds(box)
    centre = _compute_centre(cv2.moments(mask.view(np.uint8)), bounds)
    return _Region(bounds, mask, centre, measure_shape(mask), is_split=True)


def _sort_in_reading_order(regions: Sequence[_Region]) -> list[_Region]:
    """Sort by row, then by column. A row is the leaves whose centres are above the bottom of its first leaf."""
    rows: list[list[_Region]] = []
    for region in sorted(regions, key=lambda region: region.centre[1]):
        if rows and region.centre[1] < rows[-1][0].bounds.bottom:
            rows[-1].append(region)
        else:
            rows.append([region])
    return [region for row in rows for region in sorted(row, key=lambda region: region.centre[0])]


def _find_unsplit_numbers(regions: Sequence[_Region]) -> tuple[int, ...]:
    """Return the numbers with a neck between two blades, or with the area of two and notches that the others lack."""
    if not regions:
        return ()
    areas = [region.shape.area for region in regions]
    solidities = [region.shape.solidity for region in regions]
    min_area = _UNSPLIT_MIN_AREA_RATIO * np.percentile(areas, _UNSPLIT_AREA_PERCENTILE)
    max_solidity = _UNSPLIT_MAX_SOLIDITY_RATIO * np.percentile(solidities, _UNSPLIT_SOLIDITY_PERCENTILE)
    return tuple(
        number
        for number, region in enumerate(regions, 1)
        if (region.shape.area > min_area and region.shape.solidity < max_solidity)
        or (region.shape.solidity < _MAX_NOTCHED_SOLIDITY and _has_neck(region.mask))
    )


def _has_neck(mask: np.ndarray) -> bool:
    """Return whether an erosion divides `mask` into several parts that are each wider than their connection."""
    padded = np.pad(mask, 1)
    filled = cv2.drawContours(padded.astype(np.uint8), find_outer_contours(padded), -1, (1,), cv2.FILLED)
    depth = cv2.distanceTransform(filled, cv2.DIST_L2, 5)
    for level in (depth.max() * np.array(_NECK_DEPTH_FRACTIONS)).tolist():
        core_mask = depth > level
        if len(find_outer_contours(core_mask)) < 2:
            continue
        _, core_labels = cv2.connectedComponents(core_mask.view(np.uint8))
        min_blade_depth = max(level / _MAX_NECK_FRACTION, level + _MIN_NECK_DEPTH_DIFFERENCE_PIXELS)
        if len(np.unique(core_labels[depth > min_blade_depth])) > 1:
            return True
    return False


def _describe_decisions(
    regions: Sequence[_Region], unsplit_numbers: Sequence[int], green_mask: np.ndarray, tissue: Tissue, leaf_nir: float
) -> tuple[Diagnostic, ...]:
    """Return a note for each decision that affects the numbering."""
    notes = []
    if unsplit_numbers:
        notes.append(LEAVES_UNSEPARATED(numbers=format_list(unsplit_numbers)))
    if split_numbers := [number for number, region in enumerate(regions, 1) if region.is_split]:
        notes.append(LEAVES_SPLIT(numbers=format_list(split_numbers)))
    colourless_numbers = [
        number
        for number, region in enumerate(regions if tissue.mask.any() else [], 1)
        if np.count_nonzero(green_mask[region.bounds.slices] & region.mask)
        < _MAX_COLOURLESS_GREEN_FRACTION * region.shape.area
    ]
    if colourless_numbers:
        notes.append(LEAF_COLOURLESS(numbers=format_list(colourless_numbers)))
    if regions and tissue.object_count:
        notes.append(OBJECTS_EXCLUDED(object_count=tissue.object_count))
    if regions and tissue.stage and tissue.stage.is_similar_to_white_tissue(leaf_nir):
        notes.append(STAGE_HIDES_WHITE_TISSUE())
    return tuple(notes)
