"""Converts counts to signal on any grid, in one pass: homography, lens distortion, interpolation and radiometry."""

from functools import lru_cache, partial
from threading import Lock

import cv2
import numpy as np
from cachetools import LRUCache, cached

from edge_runtime.core.jit import compile_inner_kernel, compile_kernel
from edge_runtime.core.windows import Shape, Window
from edge_runtime.sensors.cameras.counts import STRIP_ROW_COUNT, FrameCounts
from edge_runtime.sensors.cameras.frame import Frame, Lens, RadiometricResponse

_COUNTS_CACHE_BYTES = 48 * 2**20  # one capture of a Mavic 3M, or four of a RedEdge
_IDENTITY_LENS = Lens(1.0, 1.0, 0.0, 0.0)
_MIN_DISTORTION_SLOPE = 0.3  # the derivative of the distorted radius at which the lens model is cut off


@cached(LRUCache(_COUNTS_CACHE_BYTES, lambda counts: counts.values.nbytes), lock=Lock())
def load_counts(frame: Frame) -> FrameCounts:
    """Return the raw counts of `frame`. The last few frames are cached, since adjacent windows share files."""
    return FrameCounts(frame)


def read_raw_signal(frame: Frame, window: Window, scale: float = 1.0) -> np.ndarray:
    """Return the signal times `scale` in `window` of the file's own pixels, with NaN where it is saturated."""
    signal = np.empty(window.shape, np.float32)
    row_origins = _make_row_origins(np.array([[window.left, window.top]]), len(signal))
    _warp_frame(frame, _IDENTITY_LENS, np.eye(3), row_origins, signal, scale=scale, max_squared_radius=np.inf)
    return signal


def warp_signal(
    frame: Frame,
    to_rays: np.ndarray,
    window: Window,
    scale: float,
    signal: np.ndarray,
    heights: np.ndarray | None = None,
    radial_term: float = 0.0,
) -> np.ndarray:
    """Resample a frame to `window` of a grid by bilinear interpolation, and convert it to signal.

    Parameters
    ----------
    frame : Frame
        The band file.
    to_rays : ndarray of shape (3, 3) or (3, 4)
        Takes the grid's (column, row, 1) to this lens's rays. A fourth column multiplies the pixel's height.
    window : Window
        The part of the grid to compute.
    scale : float
        Multiplies the signal.
    signal : ndarray of float32, with the shape of `window`
        The output buffer.
    heights : ndarray of float32, with the shape of `window`, optional
        The height of each pixel, for a `to_rays` with four columns.
    radial_term : float
        Added to the lens's k1.

    Returns
    -------
    ndarray
        `signal`, with NaN outside the frame and wherever a saturated pixel contributes.
    """
    lens = frame.lens._replace(k1=frame.lens.k1 + radial_term) if radial_term else frame.lens
    _warp_frame(
        frame,
        lens,
        to_rays,
        _make_row_origins(np.array([[window.left, window.top]]), len(signal)),
        signal,
        scale=scale,
        max_squared_radius=_compute_max_squared_radius(frame.lens),
        heights=heights,
    )
    return signal


def warp_patches(frame: Frame, to_rays: np.ndarray, corners: np.ndarray, patch_size: int) -> np.ndarray:
    """Return `warp_signal` in squares of `patch_size`, as (patch, row, column). `corners` are their (left, top)."""
    signal = np.empty((len(corners) * patch_size, patch_size), np.float32)
    row_origins = _make_row_origins(corners, patch_size)
    max_squared_radius = _compute_max_squared_radius(frame.lens)
    _warp_frame(frame, frame.lens, to_rays, row_origins, signal, scale=1.0, max_squared_radius=max_squared_radius)
    return signal.reshape(-1, patch_size, patch_size)


def read_downsampled_signal(frame: Frame, to_rays: np.ndarray, step: float, shape: Shape) -> np.ndarray:
    """Return the signal as an image of `shape`, with one pixel for every `step` of the grid of `to_rays`."""
    oversampled_window = Window(0, 2 * shape[0], 0, 2 * shape[1])
    oversampled_to_rays = to_rays @ np.array([[step / 2, 0, -step / 4], [0, step / 2, -step / 4], [0, 0, 1]])
    signal = warp_signal(
        frame, oversampled_to_rays, oversampled_window, 1.0, np.empty(oversampled_window.shape, np.float32)
    )
    return cv2.resize(signal, shape[::-1], interpolation=cv2.INTER_AREA)


def _make_row_origins(corners: np.ndarray, row_count: int) -> np.ndarray:
    """Return the grid's (column, row) at the start of each row of windows whose (left, top) are `corners`."""
    origins = np.repeat(corners[:, None].astype(np.int64), row_count, axis=1)
    origins[..., 1] += np.arange(row_count)
    return origins.reshape(-1, 2)


@lru_cache(maxsize=64)
def _compute_max_squared_radius(lens: Lens) -> float:
    """Return the squared ray radius beyond which the distortion polynomial folds back and repeats the image."""
    squared_radii = np.linspace(0, 4, 801)
    is_folding = (
        1 + squared_radii * (3 * lens.k1 + squared_radii * (5 * lens.k2 + squared_radii * 7 * lens.k3))
        <= _MIN_DISTORTION_SLOPE
    )
    return float(squared_radii[is_folding.argmax() if is_folding.any() else -1])


def _warp_frame(
    frame: Frame,
    lens: Lens,
    to_rays: np.ndarray,
    row_origins: np.ndarray,
    signal: np.ndarray,
    *,
    scale: float,
    max_squared_radius: float,
    heights: np.ndarray | None = None,
) -> None:
    """Convert the arguments to the types of `_warp_rows`, and run it, loading the strips that it needs."""
    counts = load_counts(frame)
    response = frame.response
    projection = np.zeros((3, 4), np.float32)
    projection[:, : to_rays.shape[1]] = to_rays
    if heights is None:
        heights = np.zeros((1, signal.shape[1]), np.float32)
    warp_rows = partial(
        _warp_rows,
        counts=counts.values,
        is_loaded=counts.is_loaded,
        response=response,
        lens=lens,
        projection=projection,
        radial_terms=response.radial.astype(np.float32),
        surface=response.surface.astype(np.float32),
        max_squared_radius=max_squared_radius,
        row_origins=row_origins,
        scale=scale,
        heights=heights,
        work=np.empty((5, signal.shape[1]), np.float32),
        positions=np.empty((2, signal.shape[1]), np.uint32),
        signal=signal,
    )
    row, first_strip, last_strip = warp_rows(first_row=0)
    while row < len(signal):
        counts.load_strips(first_strip, last_strip)
        row, first_strip, last_strip = warp_rows(first_row=row)


@compile_kernel
def _warp_rows(
    counts: np.ndarray,
    is_loaded: np.ndarray,
    response: RadiometricResponse,
    lens: Lens,
    projection: np.ndarray,
    radial_terms: np.ndarray,
    surface: np.ndarray,
    max_squared_radius: float,
    row_origins: np.ndarray,
    scale: float,
    heights: np.ndarray,
    work: np.ndarray,
    positions: np.ndarray,
    signal: np.ndarray,
    first_row: int,
) -> tuple[int, int, int]:
    """Project each row of `signal` from `first_row` into the frame with the Brown model, and sample it there.

    It stops at a row that needs a strip which is not loaded, and returns that row with its first and last strip.
    When it is complete, the returned row is the length of `signal`.

    Each step is a separate loop over the row, so that all but the four-pixel fetch vectorise, and no loop waits on a
    long chain of dependent operations. `heights` may have a single row, which then applies to all rows. `work` and
    `positions` are buffers.
    """
    f32 = np.float32
    height, width = counts.shape
    column_count = signal.shape[1]
    xs, ys, gains = work[2], work[3], work[4]
    fx, fy, cx, cy = f32(lens.fx), f32(lens.fy), f32(lens.cx), f32(lens.cy)
    k1, k2, k3, p1, p2 = f32(lens.k1), f32(lens.k2), f32(lens.k3), f32(lens.p1), f32(lens.p2)
    gain = f32(response.gain * scale)
    limit = f32(max_squared_radius)
    zero, one, two = f32(0), f32(1), f32(2)
    right, bottom = f32(width - 1), f32(height - 1)
    # The projection's coefficients of the column (a), of the height (z), and of the rest for one row (b).
    ax, ay, aw = projection[0, 0], projection[1, 0], projection[2, 0]
    zx, zy, zw = projection[0, 3], projection[1, 3], projection[2, 3]
    for row in range(first_row, len(signal)):
        row_heights = heights[min(row, len(heights) - 1)]
        left = row_origins[row, 0]
        grid_row = f32(row_origins[row, 1])
        bx, by, bw = (
            projection[0, 1] * grid_row + projection[0, 2],
            projection[1, 1] * grid_row + projection[1, 2],
            projection[2, 1] * grid_row + projection[2, 2],
        )
        for i in range(column_count):
            column = f32(np.int32(left + i))
            z = row_heights[i]
            depth = aw * column + bw + zw * z
            xs[i] = (ax * column + bx + zx * z) / depth if depth > 0 else f32(np.nan)
            ys[i] = (ay * column + by + zy * z) / depth
        for i in range(column_count):
            u, v = xs[i], ys[i]
            r2 = u * u + v * v
            radial_factor = one + r2 * (k1 + r2 * (k2 + r2 * k3))
            x = fx * (u * radial_factor + two * p1 * u * v + p2 * (r2 + two * u * u)) + cx
            y = fy * (v * radial_factor + two * p2 * u * v + p1 * (r2 + two * v * v)) + cy
            is_inside = (r2 <= limit) & (x >= 0) & (x <= right) & (y >= 0) & (y <= bottom)
            xs[i] = x if is_inside else zero
            ys[i] = y if is_inside else zero
            gains[i] = gain if is_inside else f32(np.nan)
        # Trim the pixels outside the frame, whose gain is NaN, from both ends of the row.
        target = signal[row]
        first = 0
        last = column_count
        while first < last and gains[first] != gains[first]:
            first += 1
        while first < last and gains[last - 1] != gains[last - 1]:
            last -= 1
        target[:first] = target[last:] = np.nan
        span = slice(first, last)
        first_strip, last_strip = _find_strips(ys[span], height)
        for strip in range(first_strip, last_strip + 1):
            if not is_loaded[strip]:
                return row, first_strip, last_strip
        _sample_signal(
            counts, response, radial_terms, surface, xs[span], ys[span], gains[span], work, positions, target[span]
        )
    return len(signal), 0, 0


@compile_inner_kernel
def _find_strips(ys: np.ndarray, height: int) -> tuple[int, int]:
    """Return the first and the last strip that interpolation at the file rows `ys` reads. No `ys` give no strips."""
    top = np.int32(height + STRIP_ROW_COUNT + 1)
    bottom = np.int32(0)
    for i in range(len(ys)):
        top = min(top, np.int32(ys[i]))
        bottom = max(bottom, np.int32(ys[i]))
    return max(int(top) - 1, 0) // STRIP_ROW_COUNT, min(int(bottom) + 1, height - 1) // STRIP_ROW_COUNT


@compile_inner_kernel
def _sample_signal(
    counts: np.ndarray,
    response: RadiometricResponse,
    radial_terms: np.ndarray,
    surface: np.ndarray,
    xs: np.ndarray,
    ys: np.ndarray,
    gains: np.ndarray,
    work: np.ndarray,
    positions: np.ndarray,
    target: np.ndarray,
) -> None:
    """Write the signal at the file coordinates (`xs`, `ys`) to `target`. It overwrites `xs`, `ys` and `gains`."""
    f32 = np.float32
    height, width = counts.shape
    count = len(target)
    flat_counts = counts.flat
    surfaces = work[0, :count]
    terms = work[1, :count]
    stride = np.uint32(width)
    zero, one = f32(0), f32(1)
    v1, v2, v3 = radial_terms[0], radial_terms[1], radial_terms[2]
    v4, v5, v6 = radial_terms[3], radial_terms[4], radial_terms[5]
    centre_x, centre_y = f32(response.centre[0]), f32(response.centre[1])
    row_slope = f32(response.row_slope)
    black_level = f32(response.black_level)
    saturation = f32(np.uint16(response.saturation))
    divides = response.radial_divides
    # Evaluate the vignetting surface by Horner's rule in both coordinates.
    surfaces[:] = surface[0, 0] if surface.size == 1 else 0
    for m in range(surface.shape[0] - 1 if surface.size > 1 else -1, -1, -1):
        terms[:] = 0
        for n in range(surface.shape[1] - 1, -1, -1):
            coefficient = surface[m, n]
            per_row = f32(1 / height)
            for i in range(count):
                terms[i] = terms[i] * ys[i] * per_row + coefficient
        per_column = f32(1 / width)
        for i in range(count):
            surfaces[i] = surfaces[i] * xs[i] * per_column + terms[i]
    for i in range(count):
        terms[i] = np.sqrt((xs[i] - centre_x) * (xs[i] - centre_x) + (ys[i] - centre_y) * (ys[i] - centre_y))
    for i in range(count):
        r = terms[i]
        terms[i] = one + r * (v1 + r * (v2 + r * (v3 + r * (v4 + r * (v5 + r * v6)))))
    for i in range(count):
        radial = terms[i]
        gains[i] *= (one if divides else radial) / (
            (radial if divides else one) * surfaces[i] * (one + row_slope * ys[i])
        )
    uppers, lowers = positions[0, :count], positions[1, :count]
    # The upper left of the four pixels is never in the last row or column, so that all four are in the frame.
    max_x0, max_y0 = np.int32(width - 2), np.int32(height - 2)
    for i in range(count):
        x0, y0 = min(np.int32(xs[i]), max_x0), min(np.int32(ys[i]), max_y0)
        xs[i], ys[i] = xs[i] - f32(x0), ys[i] - f32(y0)
        uppers[i] = y0 * stride + x0
    for i in range(count):
        # Replace the flat index with the upper and the lower pair of 16-bit counts. Each pair compiles to one load.
        upper_index = np.uint64(uppers[i])
        lower_index = upper_index + np.uint64(width)
        uppers[i], lowers[i] = (
            flat_counts[upper_index] | flat_counts[upper_index + np.uint64(1)] << 16,
            flat_counts[lower_index] | flat_counts[lower_index + np.uint64(1)] << 16,
        )
    for i in range(count):
        a, b = f32(np.int32(uppers[i] & 65535)), f32(np.int32(uppers[i] >> 16))
        c, d = f32(np.int32(lowers[i] & 65535)), f32(np.int32(lowers[i] >> 16))
        x, y = xs[i], ys[i]
        upper, lower = a + (b - a) * x, c + (d - c) * x
        signal = upper + (lower - upper) * y - black_level
        # A saturated pixel with zero weight does not count.
        is_upper_saturated = ((a >= saturation) & (x < one)) | ((b >= saturation) & (x > zero))
        is_lower_saturated = ((c >= saturation) & (x < one)) | ((d >= saturation) & (x > zero))
        is_saturated = (is_upper_saturated & (y < one)) | (is_lower_saturated & (y > zero))
        value = (signal if signal > 0 else zero) * gains[i]
        target[i] = f32(np.nan) if is_saturated else value
