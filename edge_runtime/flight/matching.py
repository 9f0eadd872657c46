"""Chooses the pairs of frames that may overlap, and finds their verified matches."""

import math
from collections.abc import Iterator

import cv2
import numpy as np

from edge_runtime.flight.keypoints import (
    DIRECTION_COUNT,
    Keypoints,
    compute_pixel_angle,
    find_nearest_descriptors,
    rotate_descriptors,
)
from edge_runtime.flight.priors import MAX_HEIGHT, FramePrior

type FramePair = tuple[int, int]
type Matches = dict[FramePair, np.ndarray]  # for each pair, the keypoint indices (match, 2) in its two frames

_SECTOR_COUNT = 6
_NEIGHBOURS_PER_SECTOR = 2
_MIN_MATCH_COUNT = 20
_AMPLE_MATCH_COUNT = 80
_VOTING_KEYPOINT_COUNT = 150
_MAX_PARALLAX = 0.03  # radians from the dominant plane, which admits the tops of trees
_MAX_EPIPOLAR_PIXELS = 1.5
_MAX_SCALE_RATIO = 1.6


def select_neighbours(positions: np.ndarray, index: int) -> set[int]:
    """Return the previous frame, and the nearest frames in each compass sector, which ties flight lines together.

    `positions` (frame, 3) are in time order. The flight height is unknown here, so some neighbours do not overlap.
    """
    offsets = positions[:, :2] - positions[index, :2]
    order = np.argsort(np.hypot(*offsets.T), kind="stable")
    order = order[order != index]
    bearings = np.arctan2(offsets[order, 1], offsets[order, 0])
    sectors = np.floor(bearings / math.tau * _SECTOR_COUNT) % _SECTOR_COUNT
    neighbours = {index - 1} if index else set()
    for sector in range(_SECTOR_COUNT):
        neighbours.update(order[sectors == sector][:_NEIGHBOURS_PER_SECTOR].tolist())
    return neighbours


def match_frames(
    first: Keypoints, second: Keypoints, first_prior: FramePrior, second_prior: FramePrior
) -> np.ndarray | None:
    """Return the keypoint indices (match, 2) that agree with one view of nearly flat ground, or None."""
    if min(len(first.rays), len(second.rays)) < _MIN_MATCH_COUNT:
        return None
    best = np.empty((0, 2), np.uint16)
    is_opposite = _has_opposite_heading(first_prior, second_prior)
    for rotation in _iter_rotations(first.descriptors, second.descriptors, is_opposite=is_opposite):
        indices = _match_descriptors(rotate_descriptors(first.descriptors, rotation), second.descriptors)
        rays = np.array([first.rays[indices[:, 0]], second.rays[indices[:, 1]]])
        is_inlier = _verify_matches(rays, compute_pixel_angle(first_prior.intrinsics))
        if is_inlier.sum() > len(best) and _is_plausible(rays[:, is_inlier], first_prior, second_prior):
            best = indices[is_inlier].astype(np.uint16)
        if len(best) >= _AMPLE_MATCH_COUNT:
            break
    return best if len(best) >= _MIN_MATCH_COUNT else None


def _has_opposite_heading(first: FramePrior, second: FramePrior) -> bool:
    """Return whether the tags state headings that differ by more than a right angle."""
    if first.rotation is None or second.rotation is None:
        return False
    return bool(first.rotation[:, 0] @ second.rotation[:, 0] < 0)


def _iter_rotations(first: np.ndarray, second: np.ndarray, *, is_opposite: bool) -> Iterator[int]:
    """Yield the same heading and the opposite one, the likelier first, and then the one for which keypoints vote."""
    default_rotations = (DIRECTION_COUNT // 2, 0) if is_opposite else (0, DIRECTION_COUNT // 2)
    yield from default_rotations
    voters = first[:_VOTING_KEYPOINT_COUNT]
    rotated = np.concatenate([rotate_descriptors(voters, rotation) for rotation in range(DIRECTION_COUNT)])
    votes = (find_nearest_descriptors(rotated, second) >= 0).reshape(DIRECTION_COUNT, -1).sum(axis=1)
    best = int(np.argmax(2 * votes + np.roll(votes, 1) + np.roll(votes, -1)))
    if best not in default_rotations:
        yield best


def _match_descriptors(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the indices (match, 2) of the nearest neighbours that are distinct and one-to-one."""
    nearest = find_nearest_descriptors(first, second)
    first_indices = np.flatnonzero(nearest >= 0)
    second_indices = nearest[first_indices]
    is_unique = np.bincount(second_indices)[second_indices] == 1
    return np.column_stack([first_indices, second_indices])[is_unique]


def _verify_matches(rays: np.ndarray, pixel_angle: float) -> np.ndarray:
    """Return which matches (frame, match, 2) fit both one homography and the epipolar constraint."""
    no_inliers = np.zeros(rays.shape[1], bool)
    if rays.shape[1] < _MIN_MATCH_COUNT:
        return no_inliers
    first, second = rays / pixel_angle
    homography, inliers = cv2.findHomography(first, second, cv2.RANSAC, _MAX_PARALLAX / pixel_angle, maxIters=300)
    if homography is None or inliers.sum() < _MIN_MATCH_COUNT:
        return no_inliers
    is_inlier = inliers.ravel() > 0
    fundamental, inliers = cv2.findFundamentalMat(
        first[is_inlier], second[is_inlier], cv2.FM_RANSAC, _MAX_EPIPOLAR_PIXELS, 0.999, 200
    )
    if fundamental is not None:  # an exactly flat scene may determine none
        is_inlier[is_inlier] = inliers.ravel() > 0
    return is_inlier


def _is_plausible(rays: np.ndarray, first_prior: FramePrior, second_prior: FramePrior) -> bool:
    """Reject matches that change the scale, or that stay fixed in the frame while the drone moves, as dust does."""
    ray_sds = np.sqrt(rays.var(axis=1).sum(axis=1))
    if not _MAX_PARALLAX < ray_sds.max() < _MAX_SCALE_RATIO * ray_sds.min():
        return False
    baseline = math.dist(first_prior.position[:2], second_prior.position[:2])
    gps_error = math.hypot(first_prior.position_errors[0], second_prior.position_errors[0])
    disparity = np.median(np.linalg.norm(rays[0] - rays[1], axis=1))
    return bool(baseline - 4 * gps_error - 1 < MAX_HEIGHT * disparity)
