"""Keypoints with binary descriptors that can be rotated after the fact.

Leaves and clods have no stable orientation of their own, so ORB and SIFT lose most of their matches to a wrong one.
Between two frames of a survey, however, all keypoints turn by one angle. So the descriptor is sampled on rings in the
frame's own orientation, with one byte for each direction, and rotating it is a cyclic shift of its bytes.
"""

from typing import NamedTuple

import cv2
import numpy as np

from edge_runtime.core.jit import compile_inner_kernel, compile_kernel
from edge_runtime.flight.camera import Intrinsics
from edge_runtime.sensors.alignment.warp import read_downsampled_signal
from edge_runtime.sensors.capture import Capture

DIRECTION_COUNT = 32

_IMAGE_WIDTH = 640
_MAX_KEYPOINT_COUNT = 1500
_PIXELS_PER_KEYPOINT = 100
_CONTRAST_WINDOW = (9, 9)
_LOG_OFFSET_FRACTION = 0.2  # of the mean signal, so that noise in deep shade is not amplified
_MIN_CONTRAST = 0.02  # of log signal; weaker texture is not amplified further
_BLUR_PIXELS = 1.3
_PEAK_WINDOW = np.ones((5, 5), np.uint8)
_RADIUS_PIXELS = 13
_RING_RADII = _RADIUS_PIXELS * np.array([0.3, 0.5, 0.68, 0.85, 1.0])
# Each bit compares a ring's sample with another ring's: (ring, other ring, offset in directions).
_COMPARISONS = ((0, 2, 9), (0, 4, 19), (1, 3, 5), (1, 2, 14), (2, 4, 3), (3, 4, 11), (3, 1, 22), (4, 3, 27))
_MAX_DISTANCE_RATIO = 0.8  # of the best to the second best descriptor


class Keypoints(NamedTuple):
    """`rays` (keypoint, 2) have a forward component of 1. `descriptors` (keypoint, direction) are bytes."""

    rays: np.ndarray
    descriptors: np.ndarray


def compute_pixel_angle(intrinsics: Intrinsics) -> float:
    """Return the angle in radians of one pixel of the image in which keypoints are detected."""
    return max(1.0, intrinsics.shape[1] / _IMAGE_WIDTH) / intrinsics.focal_length


def detect_keypoints(capture: Capture) -> Keypoints:
    """Return the strongest bright and dark spots of the capture's reference band, strongest first."""
    frame = capture.reference
    step = max(1.0, frame.shape[1] / _IMAGE_WIDTH)
    shape = int(frame.shape[0] / step), int(frame.shape[1] / step)
    image = _extract_texture(read_downsampled_signal(frame, np.linalg.inv(frame.lens.matrix), step, shape))
    pixels = _find_peaks(np.abs(image), min(_MAX_KEYPOINT_COUNT, image.size // _PIXELS_PER_KEYPOINT))
    if not len(pixels):
        return Keypoints(np.empty((0, 2), np.float32), np.empty((0, DIRECTION_COUNT), np.uint8))
    rays = Intrinsics.from_capture(capture).compute_rays(step * pixels)
    return Keypoints(rays.astype(np.float32), _describe_points(image, pixels))


def _extract_texture(signal: np.ndarray) -> np.ndarray:
    """Normalise the contrast locally, so that shadows and bright tracks do not take all the keypoints."""
    is_valid = signal > 0
    mean_signal = signal[is_valid].mean() if is_valid.any() else np.float32(1)
    image = np.log(np.where(is_valid, signal / mean_signal, 1) + np.float32(_LOG_OFFSET_FRACTION))
    image -= cv2.blur(image, _CONTRAST_WINDOW)
    image /= np.sqrt(cv2.blur(image * image, _CONTRAST_WINDOW) + np.float32(_MIN_CONTRAST**2))
    return cv2.GaussianBlur(image * is_valid, (0, 0), _BLUR_PIXELS)


def _find_peaks(strength: np.ndarray, max_count: int) -> np.ndarray:
    """Return (column, row) of the strongest local maxima, refined by a parabola along each axis."""
    is_peak = (strength == cv2.dilate(strength, _PEAK_WINDOW)) & (strength > 0)
    rows, columns = np.add(
        np.nonzero(is_peak[_RADIUS_PIXELS:-_RADIUS_PIXELS, _RADIUS_PIXELS:-_RADIUS_PIXELS]), _RADIUS_PIXELS
    )
    strongest = np.argsort(-strength[rows, columns], kind="stable")[:max_count]
    rows, columns = rows[strongest], columns[strongest]
    before = np.column_stack([strength[rows, columns - 1], strength[rows - 1, columns]])
    after = np.column_stack([strength[rows, columns + 1], strength[rows + 1, columns]])
    curvatures = np.maximum(2 * strength[rows, columns, None] - before - after, 1e-9)
    return np.column_stack([columns, rows]) + (after - before) / (2 * curvatures)


def _describe_points(image: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    directions = np.arange(DIRECTION_COUNT) + 0.5 * (np.arange(len(_RING_RADII)) % 2)[:, None]
    offsets = (_RING_RADII[:, None] * np.exp(2j * np.pi * directions / DIRECTION_COUNT)).ravel()
    columns, rows = pixels.T.astype(np.float32)
    xs = np.add.outer(columns, offsets.real.astype(np.float32))
    ys = np.add.outer(rows, offsets.imag.astype(np.float32))
    samples = cv2.remap(image, xs, ys, cv2.INTER_LINEAR).reshape(len(pixels), *directions.shape)
    descriptors = np.zeros((len(pixels), DIRECTION_COUNT), np.uint8)
    for bit, (ring, other_ring, shift) in enumerate(_COMPARISONS):
        descriptors |= (samples[:, ring] > np.roll(samples[:, other_ring], shift, axis=1)).view(np.uint8) << bit
    return descriptors


def rotate_descriptors(descriptors: np.ndarray, direction_count: int) -> np.ndarray:
    """Return the descriptors of the frame rotated clockwise by `direction_count` of the DIRECTION_COUNT directions."""
    return np.roll(descriptors, direction_count, axis=1)


def find_nearest_descriptors(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the index in `second` that is nearest to each of `first`, or -1 where Lowe's ratio test fails."""
    nearest = np.empty(len(first), np.int32)
    second_transposed = second.view(np.uint64).T.copy()
    _find_nearest(first.view(np.uint64), second_transposed, np.empty(len(second), np.int32), nearest)
    return nearest


@compile_inner_kernel
def _count_bits(word: np.uint64) -> np.uint64:
    """LLVM compiles this idiom to the processor's population count."""
    word = word - ((word >> np.uint64(1)) & np.uint64(0x5555555555555555))
    word = (word & np.uint64(0x3333333333333333)) + ((word >> np.uint64(2)) & np.uint64(0x3333333333333333))
    word = (word + (word >> np.uint64(4))) & np.uint64(0x0F0F0F0F0F0F0F0F)
    return (word * np.uint64(0x0101010101010101)) >> np.uint64(56)


@compile_kernel
def _find_nearest(first: np.ndarray, second_transposed: np.ndarray, keys: np.ndarray, nearest: np.ndarray) -> None:
    """Fill `nearest` with each descriptor's match or -1. A key contains a Hamming distance above a 16-bit index."""
    no_key = np.int32(1 << 30)
    for row in range(len(first)):
        best_key = no_key
        for column in range(len(keys)):
            distance = np.uint64(0)
            for word in range(4):
                distance += _count_bits(first[row, word] ^ second_transposed[word, column])
            keys[column] = np.int32(distance) << 16 | column
        for column in range(len(keys)):
            best_key = min(best_key, keys[column])
        second_key = no_key
        for column in range(len(keys)):
            second_key = min(second_key, keys[column] if keys[column] != best_key else no_key)
        is_distinct = (best_key >> 16) < _MAX_DISTANCE_RATIO * (second_key >> 16)
        nearest[row] = best_key & 0xFFFF if is_distinct else -1
