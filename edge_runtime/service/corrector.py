"""Computes corrections for maps that were already sent, from later results of the flight's adjustment."""

import cmath
import logging
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edge_runtime.core.strict_model import StrictModel
from edge_runtime.flight.frame_store import MAX_ARRAY_FILE_COUNT, FrameStore
from edge_runtime.flight.incremental import CaptureEstimate
from edge_runtime.flight.json_array import JsonArray
from edge_runtime.mapping.corrections import MAX_CORRECTIONS, NODES_PER_AXIS, Correction
from edge_runtime.mapping.plan import MapPlan
from edge_runtime.mapping.repeatability import make_cell_estimator

log = logging.getLogger(__name__)

# Smaller changes are not worth sending.
_MIN_SHIFT_METRES = 0.06
_MIN_LOG_GAIN = 0.005
_MIN_ERROR_RATIO = 1.5
_SPECTRUM_COUNT = 16  # a tree model is piecewise constant, so its prediction is averaged over several cells
_SENT_SUFFIX = "sent.json"
_CENTIMETRES_PER_METRE = 100


class SentMap(StrictModel):
    """A map as it was sent, at the nodes of a correction. It is stored, so that corrections go on after a restart."""

    map_id: str
    model_sha256: str
    pixels: JsonArray  # (node, 2), in the capture's frame
    points: JsonArray  # (node, 2), on the ground
    log_gains: JsonArray  # (node, band)


class _NodeState(NamedTuple):
    """One estimate of a sent map's nodes. `spectra` (band, cell) are uncorrected log reflectances of its plants."""

    points: np.ndarray
    log_gains: np.ndarray
    spectra: np.ndarray | None
    position_error: float
    is_tied: bool


@dataclass
class _TrackedMap:
    """`published` is what receivers know, or None after a restart."""

    sent: SentMap
    latest: _NodeState
    published: _NodeState | None


class Corrector:
    """Tracks the sent maps of a flight, and selects those whose position or gain has changed enough to correct."""

    def __init__(self, store: FrameStore) -> None:
        self._store = store
        self._maps: dict[int, _TrackedMap] = {}

    def collect_corrections(
        self, estimates: Mapping[str, CaptureEstimate], capture_id: str | None, plan: MapPlan, sequence: int
    ) -> tuple[list[Correction], Callable[[str], None]]:
        """Return the largest changes, and a function to call with the new map's id once it is queued with them.

        `plan` is of the capture `capture_id`, and `sequence` is the number that its map will have.
        """
        for other_id, estimate in estimates.items():
            if other_id != capture_id:
                self._update_map(estimate)
        change_ratios = {
            number: _measure_change(tracked)
            for number, tracked in self._maps.items()
            if estimates and tracked.sent.model_sha256 == plan.model.sha256
        }
        numbers = sorted(
            (number for number in change_ratios if change_ratios[number] > 1),
            key=change_ratios.__getitem__,
            reverse=True,
        )
        changed_maps = [self._maps[number] for number in numbers[:MAX_CORRECTIONS]]
        corrections = []
        if changed_maps:
            unit_scale = plan.model.typical_value if plan.applicability.ranking_reason else 1
            predict = make_cell_estimator(plan.source, plan.model, unit_scale)
            corrections = [_build_correction(tracked, sequence, predict) for tracked in changed_maps]

        def mark_queued(map_id: str) -> None:
            for tracked in changed_maps:
                tracked.published = tracked.latest
            if capture_id and capture_id in estimates:
                self._add_map(map_id, estimates[capture_id], plan)

        return corrections, mark_queued

    def _update_map(self, estimate: CaptureEstimate) -> None:
        if tracked := self._maps.get(estimate.number):
            tracked.latest = _evaluate_nodes(tracked.sent.pixels, estimate)
            return
        path = self._store.get_path(estimate.number, _SENT_SUFFIX)
        with suppress(OSError):  # the capture has no georeferenced map
            try:
                sent = SentMap.model_validate_json(path.read_bytes())
                self._maps[estimate.number] = _TrackedMap(sent, _evaluate_nodes(sent.pixels, estimate), None)
            except ValueError:
                log.warning("deleting %s, which is damaged; its map gets no further corrections", path)
                path.unlink()

    def _add_map(self, map_id: str, estimate: CaptureEstimate, plan: MapPlan) -> None:
        assert plan.grid.transform is not None
        rows, columns = np.meshgrid(
            *(np.linspace(0, length, NODES_PER_AXIS) for length in plan.grid.shape), indexing="ij"
        )
        points = np.array([plan.grid.transform @ node for node in zip(columns.flat, rows.flat, strict=True)])
        pixels = estimate.camera.project_points(estimate.terrain.append_heights(points))
        state = _evaluate_nodes(pixels, estimate)
        sent = SentMap(
            map_id=map_id, model_sha256=plan.model.sha256, pixels=pixels, points=points, log_gains=state.log_gains
        )
        self._maps[estimate.number] = _TrackedMap(sent, state, state)
        self._maps.pop(estimate.number - MAX_ARRAY_FILE_COUNT, None)
        with suppress(OSError):  # the map is queued, and this costs only its corrections after a restart
            self._store.get_path(estimate.number, _SENT_SUFFIX).write_text(sent.model_dump_json(), encoding="utf-8")


def _evaluate_nodes(pixels: np.ndarray, estimate: CaptureEstimate) -> _NodeState:
    log_gains = estimate.correction.compute_log_gains(pixels) if estimate.correction else np.zeros((len(pixels), 1))
    spectra = None
    if estimate.observations and (cell_count := len(estimate.observations.pixels)):
        spectra = estimate.observations.log_reflectance[:, np.linspace(0, cell_count - 1, _SPECTRUM_COUNT).astype(int)]
    points = estimate.terrain.locate_pixels(estimate.camera, pixels)[:, :2]
    return _NodeState(points, log_gains, spectra, estimate.position_error, estimate.is_tied)


def _measure_change(tracked: _TrackedMap) -> float:
    """Return the change since the last publication, in multiples of the least that is worth sending."""
    latest = tracked.latest
    published = tracked.published
    if published is None or latest.is_tied != published.is_tied:
        return math.inf
    if latest is published:
        return 0.0
    shift = np.linalg.norm(latest.points - published.points, axis=1).mean()
    log_gain = np.abs(latest.log_gains - published.log_gains).mean(axis=0).max()
    errors = [state.position_error + _MIN_SHIFT_METRES for state in (latest, published)]
    return float(max(shift / _MIN_SHIFT_METRES, log_gain / _MIN_LOG_GAIN, max(errors) / min(errors) / _MIN_ERROR_RATIO))


def _build_correction(tracked: _TrackedMap, sequence: int, predict: Callable[[np.ndarray], np.ndarray]) -> Correction:
    """Return the correction from the sent to the latest state of a map.

    `move` is the least-squares similarity transform, which is all that receivers of earlier releases apply.
    """
    sent = tracked.sent
    latest = tracked.latest
    old_points = sent.points @ [1, 1j]
    new_points = latest.points @ [1, 1j]
    old_offsets = old_points - old_points.mean()
    new_offsets = new_points - new_points.mean()
    shift = new_points.mean() - old_points.mean()
    factor = np.vdot(old_offsets, new_offsets) / np.vdot(old_offsets, old_offsets)
    centimetres = np.rint(_CENTIMETRES_PER_METRE * (new_offsets - factor * old_offsets).view(float)).astype(int)
    offsets = np.zeros(NODES_PER_AXIS**2)
    if latest.spectra is not None:
        after, before = (
            predict(np.exp(latest.spectra[:, :, None] + log_gains.T[:, None]).reshape(len(latest.spectra), -1))
            for log_gains in (latest.log_gains, sent.log_gains)
        )
        offsets = np.ma.masked_invalid(after - before).reshape(_SPECTRUM_COUNT, -1).mean(axis=0).filled(0)
    degrees = math.degrees(cmath.phase(factor))
    return Correction(
        id=sent.map_id,
        number=sequence,
        move=(round(shift.real, 3), round(shift.imag, 3), round(degrees, 3), round(abs(factor), 5)),
        offsets=tuple(float(f"{offset:.2g}") for offset in offsets),
        shifts=tuple(centimetres.tolist()),
        position_error=latest.position_error,
        is_tied=latest.is_tied,
    )
