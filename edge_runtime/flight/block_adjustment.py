"""From matches to adjusted cameras and a surface: finds the blocks, adjusts them, and removes false pairs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edge_runtime.flight.bundle import BundleAdjustment, ErrorSamples
from edge_runtime.flight.camera import Camera
from edge_runtime.flight.initialisation import initialise_block, reject_outlier_pairs
from edge_runtime.flight.keypoints import compute_pixel_angle
from edge_runtime.flight.matching import FramePair, Matches
from edge_runtime.flight.priors import FramePrior
from edge_runtime.flight.surface import Surface, add_surface_detail
from edge_runtime.flight.tracks import (
    Observations,
    build_tracks,
    label_components,
    sample_pair_rays,
    triangulate_tracks,
)

_MAX_ROUNDS = 4
_MATCHES_PER_PAIR = 16
_MAX_MISFIT_PIXELS = 2.0
_MAX_RELIEF_FRACTION = 0.3  # of the flight height
MIN_CONVERGENCE = 0.03  # radians; rays that are more nearly parallel give no height


@dataclass(frozen=True)
class AdjustedBlocks:
    """The tied frames. All frame indices, except those in `frames` itself, are indices into `frames`.

    Attributes
    ----------
    frames : list of int
        The indices of the tied frames in the flight, ascending.
    blocks : ndarray of shape (frame,)
        Each frame's block, where 0 is the largest.
    terrain, surface : Surface
        The smooth mean height of the tie points, and the same with the detail of crowns and rows.
    held_out : Observations
        The tracks that neither the adjustment nor the surface used.
    """

    frames: list[int]
    cameras: list[Camera]
    blocks: np.ndarray
    terrain: Surface
    surface: Surface
    flight_height: float
    held_out: Observations
    error_samples: ErrorSamples


def adjust_blocks(priors: Sequence[FramePrior], rays: Sequence[np.ndarray], matches: Matches) -> AdjustedBlocks | None:
    """Adjust all frames that `matches` tie together. Return None if no block can be georeferenced."""
    selected = reject_outlier_pairs(priors, rays, matches)
    for _ in range(_MAX_ROUNDS):
        initial, blocks = _initialise_blocks(priors, rays, selected)
        if not initial:
            return None
        frames = sorted(initial)
        local_rays = [rays[frame] for frame in frames]
        local_matches = _renumber_matches(selected, frames)
        tracks = build_tracks(local_rays, local_matches)
        if not (tracks.bundle.track_count and tracks.held_out.track_count):
            return None
        adjustment = BundleAdjustment(
            [priors[frame] for frame in frames],
            [initial[frame][0] for frame in frames],
            np.array([initial[frame][1] for frame in frames]),
            blocks[frames],
            tracks.bundle,
        )
        error_samples = adjustment.solve_bundle()
        # Every pair is tested again, since a false one may have made a true one look wrong.
        candidates = _renumber_matches(matches, frames)
        pairs = _find_consistent_pairs(adjustment, local_rays, candidates)
        if set(pairs) >= local_matches.keys() and all(
            blocks[frames[first]] == blocks[frames[second]] for first, second in pairs
        ):
            break
        selected = {(frames[first], frames[second]): candidates[first, second] for first, second in pairs}
    return AdjustedBlocks(
        frames=frames,
        cameras=adjustment.cameras,
        blocks=blocks[frames],
        terrain=adjustment.terrain,
        surface=_build_surface(adjustment, tracks.fitted),
        flight_height=adjustment.flight_height,
        held_out=tracks.held_out,
        error_samples=error_samples,
    )


def _renumber_matches(matches: Matches, frames: Sequence[int]) -> Matches:
    """Return the matches among `frames`, renumbered as indices into `frames`."""
    local_indices = {frame: local_index for local_index, frame in enumerate(frames)}
    return {
        (local_indices[first], local_indices[second]): indices
        for (first, second), indices in matches.items()
        if first in local_indices and second in local_indices
    }


def _initialise_blocks(
    priors: Sequence[FramePrior], rays: Sequence[np.ndarray], matches: Matches
) -> tuple[dict[int, tuple[Camera, float]], np.ndarray]:
    """Return the result of `initialise_block` for all blocks together, and each frame's block by descending size."""
    initial: dict[int, tuple[Camera, float]] = {}
    blocks = np.full(len(priors), -1)
    if not matches:
        return initial, blocks
    components = label_components(np.array(list(matches)), len(priors))
    component_matches: dict[int, Matches] = {}
    for pair, indices in matches.items():
        component_matches.setdefault(components[pair[0]], {})[pair] = indices
    sizes = np.bincount(components)
    # Beside a block with a measured scale, a tagged one would distort the terrain: it may be a drone on the ground.
    for uses_tags in (False, True):
        for component in sorted(component_matches, key=lambda component: -sizes[component]):
            frames = np.flatnonzero(components == component).tolist()
            if block := initialise_block(priors, rays, component_matches[component], frames, uses_tags=uses_tags):
                initial |= block
                blocks[frames] = blocks.max() + 1
        if initial:
            break
    return initial, blocks


def _assess_tracks(
    adjustment: BundleAdjustment, observations: Observations
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each track's point, whether its rays meet near the terrain, and whether they determine its height."""
    cameras = adjustment.cameras
    altitudes = np.array([camera.position[2:] for camera in cameras])
    points, misfits, convergences = triangulate_tracks(observations, cameras)
    terrain_heights = adjustment.terrain.sample_heights(points)
    heights = observations.average_by_track(altitudes[observations.frames])[:, 0] - terrain_heights
    has_height = convergences > MIN_CONVERGENCE
    has_plausible_relief = ~has_height | (np.abs(points[:, 2] - terrain_heights) < _MAX_RELIEF_FRACTION * heights)
    pixel_sizes = compute_pixel_angle(cameras[0].intrinsics) * heights
    return points, has_plausible_relief & (misfits < _MAX_MISFIT_PIXELS * pixel_sizes), has_height


def _find_consistent_pairs(
    adjustment: BundleAdjustment, rays: Sequence[np.ndarray], matches: Matches
) -> list[FramePair]:
    """Return the pairs most of whose matches fit. Crop rows repeat, so a verified pair may still be false."""
    pair_rays = sample_pair_rays(rays, matches, _MATCHES_PER_PAIR)
    observations = Observations(
        np.repeat(list(matches), _MATCHES_PER_PAIR, axis=0).ravel(),
        np.repeat(np.arange(len(matches) * _MATCHES_PER_PAIR), 2),
        pair_rays.transpose(0, 2, 1, 3).reshape(-1, 2),
    )
    _, is_consistent, _ = _assess_tracks(adjustment, observations)
    fractions = is_consistent.reshape(len(matches), -1).mean(axis=1)
    return [pair for pair, fraction in zip(matches, fractions, strict=True) if fraction >= 0.5]


def _build_surface(adjustment: BundleAdjustment, observations: Observations) -> Surface:
    points, is_consistent, has_height = _assess_tracks(adjustment, observations)
    return add_surface_detail(adjustment.terrain, points[is_consistent & has_height], adjustment.flight_height)
