"""The starting point of the bundle adjustment: one similarity transform for each frame, on level ground.

Ground points are complex numbers here, which makes the fit linear. A frame shows the ray (x, y) at
`centre + factor (x - iy)`, so the modulus of `factor` is the frame's height, and its argument is the heading.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from edge_runtime.flight.camera import Camera, compute_heading, make_nadir_rotation
from edge_runtime.flight.least_squares import compute_robust_weights
from edge_runtime.flight.matching import Matches
from edge_runtime.flight.priors import MAX_HEIGHT, MIN_HEIGHT, FramePrior
from edge_runtime.flight.tracks import label_components, sample_pair_rays

_MATCHES_PER_PAIR = 16
_ITERATION_COUNT = 8
_INLIER_PERCENTILE = 30  # half of the pairs may be false
_MAX_PAIR_ERROR_FRACTION = 0.06  # of the height
_TIE_ERROR = 1.0  # metres, for a whole pair, as tilt and relief are ignored
_CENTRE_ERROR = 1.0  # metres between the camera and the ground that the frame's centre shows
_OUTLIER_SCALE = 3.0  # in typical errors
_MIN_BASELINE_SIGNIFICANCE = 4.0  # standard errors
_MIN_RELATIVE_BASELINE = 0.08  # of the height


class _Problem(NamedTuple):
    """`points` (pair, frame, match) are the rays of `pairs` (pair, 2). `fixes` are relative to `origin`."""

    pairs: np.ndarray
    points: np.ndarray
    origin: complex
    fixes: np.ndarray
    fix_errors: np.ndarray


def _build_problem(
    priors: Sequence[FramePrior], rays: Sequence[np.ndarray], matches: Matches, frames: Sequence[int]
) -> _Problem:
    fixes = np.array([complex(*priors[frame].position[:2]) for frame in frames])
    return _Problem(
        pairs=np.searchsorted(frames, list(matches)),
        points=sample_pair_rays(rays, matches, _MATCHES_PER_PAIR) @ [1, -1j],
        origin=fixes.mean(),
        fixes=fixes - fixes.mean(),
        fix_errors=np.hypot([priors[frame].position_errors[0] for frame in frames], _CENTRE_ERROR),
    )


def reject_outlier_pairs(priors: Sequence[FramePrior], rays: Sequence[np.ndarray], matches: Matches) -> Matches:
    """Remove the pairs that grossly contradict the others and the GPS, as a shift by one row of trees does.

    A banked frame contradicts them too, so the best pair that connects it stays, for the adjustment to judge.
    """
    if not matches:
        return matches
    frames = np.unique(list(matches)).tolist()
    _, factors, pair_errors = _fit_similarities(_build_problem(priors, rays, matches, frames), {})
    max_error = max(
        _MAX_PAIR_ERROR_FRACTION * np.median(np.abs(factors)), 2 * _OUTLIER_SCALE * _estimate_scatter(pair_errors)
    )
    selected = {pair: matches[pair] for pair, error in zip(matches, pair_errors, strict=True) if error <= max_error}
    components = label_components(np.array(list(selected)), len(priors))
    for pair in sorted(matches.keys() - selected.keys(), key=lambda pair: (-len(matches[pair]), pair)):
        first, second = components[list(pair)]
        if first != second:
            selected[pair] = matches[pair]
            components[components == second] = first
    return selected


def initialise_block(
    priors: Sequence[FramePrior],
    rays: Sequence[np.ndarray],
    matches: Matches,
    frames: Sequence[int],
    *,
    uses_tags: bool,
) -> dict[int, tuple[Camera, float]] | None:
    """Estimate the cameras of one connected block of `frames`, whose pairs are `matches`.

    The scale and heading come from the GPS track. If that is too short, as in a hover, they come from the tags if
    `uses_tags` is true.

    Returns
    -------
    dict or None
        For each frame, its camera and the altitude of the ground. None if neither source gives scale and heading.
    """
    block_priors = [priors[frame] for frame in frames]
    problem = _build_problem(priors, rays, matches, frames)
    centres, factors, _ = _fit_similarities(problem, {})
    if _has_baseline(centres, factors, problem.fix_errors):
        # Errors in the ties shrink the block, so its scale is fitted again.
        offsets = centres - centres.mean()
        scale = np.vdot(offsets, problem.fixes) / np.vdot(offsets, offsets)
        centres = scale * offsets
        factors = scale * factors
    elif uses_tags and (tagged_factors := _get_tagged_factors(block_priors)):
        centres, factors, _ = _fit_similarities(problem, tagged_factors)
    else:
        return None
    heights = np.abs(factors)
    ground_altitude = float(np.median([prior.position[2] for prior in block_priors] - heights))
    centres = centres + problem.origin
    positions = np.column_stack([centres.real, centres.imag, ground_altitude + heights])
    return {
        frame: (Camera(prior.intrinsics, position, make_nadir_rotation(heading)), ground_altitude)
        for frame, prior, position, heading in zip(frames, block_priors, positions, np.angle(factors), strict=True)
    }


def _has_baseline(centres: np.ndarray, factors: np.ndarray, fix_errors: np.ndarray) -> bool:
    """Return whether the motion that both the images and the GPS show is large enough to give a scale."""
    distances = np.abs(centres - centres.mean())
    height = np.median(np.abs(factors))
    return bool(
        np.linalg.norm(distances / fix_errors) > _MIN_BASELINE_SIGNIFICANCE
        and 2 * distances.max() > _MIN_RELATIVE_BASELINE * height
        and MIN_HEIGHT < height < MAX_HEIGHT
    )


def _get_tagged_factors(priors: Sequence[FramePrior]) -> dict[int, complex]:
    return {
        index: prior.height.height * np.exp(1j * compute_heading(prior.rotation))
        for index, prior in enumerate(priors)
        if prior.height and prior.rotation is not None
    }


def _estimate_scatter(errors: np.ndarray) -> float:
    return float(np.percentile(errors, _INLIER_PERCENTILE))


def _compute_initial_weights(problem: _Problem) -> np.ndarray:
    """Return starting weights, which favour the pairs whose image shift is as long as their GPS baseline implies."""
    means = problem.points.mean(axis=2)
    offsets = problem.points - means[..., None]
    rotations = np.exp(1j * np.angle((offsets[:, 0] * offsets[:, 1].conj()).sum(axis=1)))
    shifts = np.abs(means[:, 0] - rotations * means[:, 1])
    baselines = np.abs(np.diff(problem.fixes[problem.pairs], axis=1))[:, 0]
    errors = np.abs(baselines - np.median(baselines / (shifts + 1e-6)) * shifts)
    return compute_robust_weights(errors, _OUTLIER_SCALE * _estimate_scatter(errors) + 0.1 * _TIE_ERROR) ** 2


def _fit_similarities(
    problem: _Problem, tagged_factors: dict[int, complex]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each frame's centre and factor, and each pair's error in metres. False pairs lose their weight."""
    pairs, points, _, fixes, fix_errors = problem
    frame_count = len(fixes)
    ones = np.ones(points[:, 0].shape)
    derivatives = np.stack([ones, points[:, 0], -ones, -points[:, 1]], axis=-1)
    unknowns = (2 * pairs[:, :, None] + [0, 1]).reshape(-1, 4)
    pair_normals = derivatives.conj().transpose(0, 2, 1) @ derivatives / (_MATCHES_PER_PAIR * _TIE_ERROR**2)
    diagonal = np.arange(2 * frame_count)
    entry_indices = np.append(np.repeat(unknowns, 4, axis=1), diagonal), np.append(np.tile(unknowns, 4), diagonal)
    targets = np.column_stack([fixes, np.zeros(frame_count)])
    prior_weights = np.column_stack([1 / fix_errors, np.full(frame_count, 1e-4)])
    for index, factor in tagged_factors.items():
        targets[index, 1] = factor
        prior_weights[index, 1] = 1 / _TIE_ERROR
    pair_weights = _compute_initial_weights(problem)
    for _ in range(_ITERATION_COUNT):
        entries = np.append(pair_normals * pair_weights[:, None, None] ** 2, prior_weights**2)
        normal = scipy.sparse.csc_array((entries, entry_indices))
        solution = scipy.sparse.linalg.spsolve(normal, (prior_weights**2 * targets).ravel())
        pair_errors = np.abs(derivatives @ solution[unknowns][..., None]).mean(axis=(1, 2))
        pair_weights = compute_robust_weights(
            pair_errors, _OUTLIER_SCALE * _estimate_scatter(pair_errors) + 0.1 * _TIE_ERROR
        )
        fix_residuals = np.abs(solution[0::2] - fixes) / fix_errors
        fix_scale = _OUTLIER_SCALE * max(1.0, float(np.median(fix_residuals)))
        prior_weights[:, 0] = compute_robust_weights(fix_residuals, fix_scale) / fix_errors
    return solution[0::2], solution[1::2], pair_errors
