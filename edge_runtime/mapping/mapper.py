"""Computes the estimates of a map, one window at a time."""

from typing import NamedTuple

import cv2
import numpy as np

from edge_runtime.core.jit import compile_kernel
from edge_runtime.core.resampling import compute_area_means
from edge_runtime.core.windows import Window, make_tiles
from edge_runtime.features.plant_channels import ChannelPatch
from edge_runtime.mapping.plan import MapPlan
from edge_runtime.mapping.planes import (
    COVER,
    ESTIMATE,
    FLAGS,
    PLANE_COUNT,
    UNCERTAINTY,
    decode_flags,
    encode_flags,
    round_flags,
)
from edge_runtime.mapping.stride import sample_strided_pixels
from edge_runtime.mapping.vigour import VigourAccumulator
from edge_runtime.model.model import SamplePredictions
from edge_runtime.model.thin_canopy import GROUND_CODE, SampleContext

_STRIP_WIDTH = 2048  # pixels


class MapBlock(NamedTuple):
    """The four planes of one window of a map, with the counts of the scene pixels that it covers."""

    window: Window
    planes: np.ndarray
    estimate_count: int  # scene pixels with an estimate
    data_pixel_count: int  # scene pixels with data
    thin_pixel_count: int  # scene pixels of thin canopy


def plan_windows(plan: MapPlan) -> tuple[list[Window], int]:
    """Return the map's windows in the order that reads fastest, and the width of the strips that they form."""
    scene = plan.source.scene
    margin = plan.radius + plan.source.margin + plan.source.read_margin
    shape = plan.grid.shape
    plane_count = plan.source.plane_count + plan.estimator.evidence_reader.inputs.table_row_count
    source_window_shape = scene.make_windows(plane_count, margin)[0].shape
    rows, columns = (max(1, int(length / plan.reduction)) for length in source_window_shape)
    follows_tiles = scene.is_tiled and plan.reduction == 1 and _STRIP_WIDTH % rows == _STRIP_WIDTH % columns == 0
    # Shift the windows up by margin, so that each padded window ends on a tile boundary.
    row_offset = margin if follows_tiles and margin < rows / 2 else 0
    windows = make_tiles(shape, (rows, columns), row_offset)
    # Process strips of _STRIP_WIDTH columns, to bound the writer's tile buffer.
    strip_width = _STRIP_WIDTH if follows_tiles else shape[1]
    return sorted(windows, key=lambda window: window.left // strip_width), strip_width


def compute_map_block(plan: MapPlan, window: Window, vigour: VigourAccumulator | None = None) -> MapBlock:
    """Compute one window of the map, and add its plants to `vigour`."""
    if plan.reduction == 1:
        return _compute_source_block(plan, window, vigour)
    source_blocks: list[MapBlock] = []

    def compute_source_planes(source_window: Window) -> np.ndarray:
        source_blocks.append(_compute_source_block(plan, source_window, vigour))
        return encode_flags(source_blocks[0].planes, plan.estimator.paler_bound)

    means = compute_area_means(compute_source_planes, plan.source.scene.grid.shape, window, plan.reduction, 0.0)
    planes = round_flags(decode_flags(means, plan.estimator.paler_bound))
    return source_blocks[0]._replace(window=window, planes=planes)


def _compute_source_block(plan: MapPlan, window: Window, vigour: VigourAccumulator | None) -> MapBlock:
    """Compute one window of the map at the scene's pixel size."""
    shape = plan.source.scene.grid.shape
    stride = plan.stride
    # Align to the stride, so that no pixel's result depends on the bounds of its window.
    aligned_window = window.align_to_step(stride).clip_to_shape(shape)
    padded_window = aligned_window.expand_by_margin(plan.radius + plan.source.margin, shape)
    core = aligned_window.to_relative(padded_window)
    patch = plan.source.read_patch(padded_window)
    is_valid = is_sampled = patch.regions[core.slices] != 0
    has_data = np.ascontiguousarray(patch.has_data[core.slices])
    sample_indices = None
    if stride > 1:
        is_valid, is_sampled, sample_indices = sample_strided_pixels(patch, core, plan.radius, stride)
    # Average the bands and textures before evaluating the formulas, as for a training row.
    evidence_reader = plan.estimator.evidence_reader
    table = patch.compute_window_means(evidence_reader.inputs, core, plan.radius, is_sampled)
    if vigour and table.size:
        red, nir = (
            patch.linear[evidence_reader.inputs.channels.index(evidence_reader.channels[name])]
            for name in ("red", "nir")
        )
        vigour.add_window(window, window.to_relative(padded_window), red, nir, patch.regions)
        del red, nir
    context = _build_sample_context(plan, patch, aligned_window, core, is_sampled)
    red_and_nir = patch.red_and_nir
    del patch  # it is as large as the table, and each thread would keep one while the model runs
    predictions, is_thin = plan.estimator.predict_table(table, plan.applicability, context)
    if sample_indices is not None:
        predictions = SamplePredictions(*(values.take(sample_indices) for values in predictions))
    planes = np.empty((PLANE_COUNT, *aligned_window.shape), np.float32)
    window_slices = window.to_relative(aligned_window).slices
    estimate_count = _scatter_predictions(
        *predictions, is_valid.ravel(), has_data.ravel(), planes.reshape(PLANE_COUNT, -1)
    )
    if red_and_nir is not None:
        plan.estimator.flag_non_leaves(planes[ESTIMATE], planes[FLAGS], *red_and_nir[:, *core.slices])
    if aligned_window != window:
        planes = np.ascontiguousarray(planes[:, *window_slices])
        estimate_count = int(np.count_nonzero(np.isfinite(planes[ESTIMATE])))
    thin_count = 0 if is_thin is None else round(estimate_count * np.count_nonzero(is_thin) / max(len(is_thin), 1))
    return MapBlock(window, planes, estimate_count, int(np.count_nonzero(has_data[window_slices])), thin_count)


def _build_sample_context(
    plan: MapPlan, patch: ChannelPatch, window: Window, core: Window, is_sampled: np.ndarray
) -> SampleContext | None:
    """Return the thin-canopy context of the sampled pixels of the scene's `window`, which is `core` of `patch`."""
    if not plan.estimator.checks_thin_canopy or plan.thin_stands is None:
        return None
    in_thin_stand = plan.thin_stands.read_window(window)[is_sampled]
    mask = plan.source.mask
    pale_limits = mask.pale_limits.apply_gain(plan.source.gain) if mask and mask.pale_limits else None
    if not in_thin_stand.any():
        return SampleContext(in_thin_stand, in_thin_stand.view(np.uint8), pale_limits)
    ground = (patch.has_data > patch.regions).view(np.uint8) * np.uint8(GROUND_CODE)
    kernel_size = 2 * plan.radius + 1
    ground_codes = cv2.blur(ground, (kernel_size, kernel_size), borderType=cv2.BORDER_CONSTANT)[core.slices]
    return SampleContext(in_thin_stand, ground_codes[is_sampled], pale_limits)


@compile_kernel
def _scatter_predictions(
    values: np.ndarray,
    half_widths: np.ndarray,
    flags: np.ndarray,
    is_valid: np.ndarray,
    has_data: np.ndarray,
    flat_planes: np.ndarray,
) -> int:
    """Write the predictions to the pixels of `flat_planes` where `is_valid`, and return the estimate count."""
    nan = np.float32(np.nan)
    prediction_count = 0
    estimate_count = 0
    for i in range(len(is_valid)):
        index = np.uint64(prediction_count)
        prediction = (values[index], half_widths[index], flags[index]) if is_valid[i] else (nan, nan, nan)
        flat_planes[ESTIMATE, i], flat_planes[UNCERTAINTY, i], flat_planes[FLAGS, i] = prediction
        flat_planes[COVER, i] = np.float32(prediction[0] == prediction[0]) if has_data[i] else nan
        prediction_count = prediction_count + is_valid[i]
        estimate_count = estimate_count + (prediction[0] == prediction[0])
    return estimate_count
