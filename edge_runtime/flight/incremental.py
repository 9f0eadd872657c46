"""The incremental driver: solves the neighbourhood of each new capture, in bounded time and memory."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rasterio.crs import CRS

from edge_runtime.core.geodesy import get_utm_crs
from edge_runtime.features.mask import PlantMask
from edge_runtime.flight.camera import Camera
from edge_runtime.flight.cell_observations import CellObservations, make_thumbnail
from edge_runtime.flight.frame_store import MAX_ARRAY_FILE_COUNT, FrameArrays, FrameRecord, FrameStore
from edge_runtime.flight.keypoints import Keypoints
from edge_runtime.flight.matching import match_frames, select_neighbours
from edge_runtime.flight.priors import HeightPrior, build_prior, get_track_point
from edge_runtime.flight.radiometry import FrameCorrection
from edge_runtime.flight.solution import FlightInputs, FlightSolution
from edge_runtime.flight.splitting import is_same_flight
from edge_runtime.flight.surface import Surface
from edge_runtime.sensors.calibrated_capture import CalibratedCapture
from edge_runtime.sensors.options import InputOptions

WINDOW_FRAME_COUNT = 32  # the time for each capture grows in proportion


class CaptureEstimate(NamedTuple):
    """The latest estimate of one georeferenced capture. `correction` and `observations` are None together."""

    number: int
    camera: Camera
    terrain: Surface
    correction: FrameCorrection | None
    observations: CellObservations | None
    position_error: float
    is_tied: bool


class IncrementalFlight:
    """Ties each capture to the stored ones, and solves the nearest frames with the code that the batch uses.

    Attributes
    ----------
    estimates : dict
        By capture id, the estimates of the last `solve_capture` that are worth keeping: those of its own capture, and
        of the frames whose tied neighbours were all solved with them.
    """

    def __init__(self, directory: Path) -> None:
        self.store = FrameStore(directory)
        self.estimates: dict[str, CaptureEstimate] = {}

    def solve_capture(
        self,
        source: CalibratedCapture,
        height: HeightPrior | None,
        keypoints: Keypoints,
        mask: PlantMask | None,
        setup: str,
        options: InputOptions,
    ) -> tuple[FlightSolution, int]:
        """Return the solution around a capture with a GPS fix, and its index there. It may be solved again later.

        `setup` identifies the camera and the calibration. Captures of different setups are never compared.
        """
        record = self._find_record(source, setup) or self._add_capture(source, height, keypoints, mask, setup)
        flight_records = self._get_flight_records(record.flight)
        distances = [np.linalg.norm(other.prior.position - record.prior.position) for other in flight_records]
        nearest = {flight_records[index].number for index in np.argsort(distances)[:WINDOW_FRAME_COUNT]}
        nearest.add(record.number)
        window = {
            other.number: (other, arrays)
            for other in flight_records
            if other.number in nearest and (arrays := self.store.load_arrays(other.number))
        }
        indices = {number: index for index, number in enumerate(window)}
        records, frames = zip(*window.values(), strict=True)
        inputs = FlightInputs(
            bands=source.capture.bands,
            crs=CRS.from_epsg(record.epsg),
            priors=[other.prior for other in records],
            keypoint_rays=[frame.keypoints.rays for frame in frames],
            matches={
                (indices[previous_number], index): keypoint_indices
                for index, frame in enumerate(frames)
                for previous_number, keypoint_indices in frame.matches.items()
                if previous_number in indices
            },
            load_thumbnail=(lambda index: frames[index].thumbnail) if mask else None,
        )
        solution = FlightSolution(inputs, options)
        # A frame at the window's edge lacks some of its ties here, so its previous estimate is the better one.
        distant_records = [other for other in flight_records if other.number not in nearest]
        distant_numbers = {other.number for other in distant_records}
        edge_numbers = {number for other in distant_records for number in other.tied_numbers}
        edge_numbers |= {other.number for other in records if distant_numbers.intersection(other.tied_numbers)}
        self.estimates = _collect_estimates(solution, records, edge_numbers - {record.number})
        return solution, indices[record.number]

    def _get_flight_records(self, flight: int) -> list[FrameRecord]:
        return [record for record in self.store.records[-MAX_ARRAY_FILE_COUNT:] if record.flight == flight]

    def _find_record(self, source: CalibratedCapture, setup: str) -> FrameRecord | None:
        key = source.capture.reference.capture_id, setup
        records = reversed(self.store.records[-MAX_ARRAY_FILE_COUNT:])
        record = next((record for record in records if (record.capture_id, record.setup) == key), None)
        return record if record and self.store.load_arrays(record.number) else None

    def _find_flight(self, source: CalibratedCapture, setup: str) -> FrameRecord | None:
        """Return a record of the latest flight that the capture continues, so that a stray fix ends no flight."""
        flights: dict[int, list[FrameRecord]] = {}
        for record in self.store.records:
            if record.setup == setup:
                flights.setdefault(record.flight, []).append(record)
        point = get_track_point(source.capture)
        for records in reversed(flights.values()):
            if is_same_flight([record.prior.track_point for record in records], point):
                return records[-1]
        return None

    def _add_capture(
        self,
        source: CalibratedCapture,
        height: HeightPrior | None,
        keypoints: Keypoints,
        mask: PlantMask | None,
        setup: str,
    ) -> FrameRecord:
        previous = self._find_flight(source, setup)
        point = get_track_point(source.capture)
        crs = CRS.from_epsg(previous.epsg) if previous else get_utm_crs(point.longitude, point.latitude)
        prior = build_prior(source.capture, height, crs)
        candidates = self._get_flight_records(previous.flight) if previous else []
        positions = np.array([*(candidate.prior.position for candidate in candidates), prior.position])
        matches = {}
        for index in sorted(select_neighbours(positions, len(candidates))):
            neighbour = candidates[index]
            if arrays := self.store.load_arrays(neighbour.number):
                indices = match_frames(arrays.keypoints, keypoints, neighbour.prior, prior)
                if indices is not None:
                    matches[neighbour.number] = indices
        record = FrameRecord(
            number=self.store.next_number,
            flight=previous.flight if previous else self.store.next_number,
            capture_id=source.capture.reference.capture_id,
            setup=setup,
            epsg=crs.to_epsg(),
            prior=prior,
            tied_numbers=tuple(matches),
        )
        thumbnail = make_thumbnail(source, mask) if mask else np.empty(0)
        self.store.add_frame(record, FrameArrays(keypoints, thumbnail, matches))
        return record


def _collect_estimates(
    solution: FlightSolution, records: Sequence[FrameRecord], excluded_numbers: set[int]
) -> dict[str, CaptureEstimate]:
    geometry = solution.geometry
    radiometry = solution.radiometry
    return {
        records[frame].capture_id: CaptureEstimate(
            number=records[frame].number,
            camera=camera,
            terrain=geometry.terrain,
            correction=radiometry.corrections[index] if radiometry else None,
            observations=radiometry.observations[index] if radiometry else None,
            position_error=solution.accuracy.compute_frame_error(frame),
            is_tied=frame in geometry.blocks,
        )
        for index, (frame, camera) in enumerate(geometry.cameras.items())
        if records[frame].number not in excluded_numbers
    }
