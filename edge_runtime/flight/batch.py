"""The batch driver: solves all captures of a flight at once."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from edge_runtime.core.geodesy import get_utm_crs
from edge_runtime.core.progress import track_progress
from edge_runtime.core.windows import map_threaded
from edge_runtime.features.mask import PlantMask
from edge_runtime.flight.cell_observations import make_thumbnail
from edge_runtime.flight.keypoints import Keypoints
from edge_runtime.flight.matching import FramePair, Matches, match_frames, select_neighbours
from edge_runtime.flight.priors import FramePrior, HeightPrior, build_prior, get_track_point
from edge_runtime.flight.solution import FlightInputs, FlightSolution
from edge_runtime.sensors.calibrated_capture import CalibratedCapture
from edge_runtime.sensors.options import InputOptions


def solve_batch(
    sources: Sequence[CalibratedCapture],
    heights: Sequence[HeightPrior | None],
    keypoints: Sequence[Keypoints],
    mask: PlantMask | None,
    options: InputOptions,
) -> FlightSolution:
    """Solve one flight, whose captures have a GPS fix and are in time order. A lone capture needs no `keypoints`."""
    first_point = get_track_point(sources[0].capture)
    crs = get_utm_crs(first_point.longitude, first_point.latitude)
    priors = [build_prior(source.capture, height, crs) for source, height in zip(sources, heights, strict=True)]

    @lru_cache(maxsize=1)  # a lone frame's is used twice
    def load_thumbnail(frame: int) -> np.ndarray:
        assert mask is not None
        return make_thumbnail(sources[frame], mask, is_lone_frame=len(sources) == 1)

    inputs = FlightInputs(
        bands=sources[0].capture.bands,
        crs=crs,
        priors=priors,
        keypoint_rays=[frame_keypoints.rays for frame_keypoints in keypoints],
        matches=_match_neighbours(priors, keypoints, options.threads),
        load_thumbnail=load_thumbnail if mask else None,
    )
    return FlightSolution(inputs, options)


def _match_neighbours(priors: Sequence[FramePrior], keypoints: Sequence[Keypoints], threads: int | None) -> Matches:
    positions = np.array([prior.position for prior in priors])
    pairs = sorted(
        {
            (min(frame, neighbour), max(frame, neighbour))
            for frame in range(len(priors))
            for neighbour in select_neighbours(positions, frame)
        }
    )

    def match_pair(pair: FramePair) -> np.ndarray | None:
        first, second = pair
        return match_frames(keypoints[first], keypoints[second], priors[first], priors[second])

    results = track_progress(map_threaded(match_pair, pairs, threads), len(pairs), "matching frames")
    return {pair: indices for pair, indices in zip(pairs, results, strict=True) if indices is not None}
