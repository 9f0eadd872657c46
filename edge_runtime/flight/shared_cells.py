"""The ground cells that several tied frames show."""

from collections.abc import Sequence

import cv2
import numpy as np

from edge_runtime.flight.cell_observations import CellObservations

_MAX_SEAM = 0.3  # in log reflectance
_MIN_OVERLAP_WEIGHT = 0.15  # a cell with no overlap within about one cell keeps its own level
_MIN_CENTRALITY = 0.01


class SharedCells:
    """The observations of cells that two or more frames of one block show, concatenated in frame order.

    Attributes
    ----------
    frames, cells : ndarray of shape (observation,)
        The index of each observation's frame and cell. Cells are numbered without gaps.
    """

    def __init__(self, observations: Sequence[CellObservations], blocks: Sequence[int | None]) -> None:
        """`blocks` has each frame's block, or None for an untied frame."""
        self._observations = observations
        counts = [len(frame.pixels) for frame in observations]
        frames = np.repeat(np.arange(len(observations), dtype=np.int32), counts)
        # An untied frame is a block of its own, so it shares no cell.
        groups = np.array([len(blocks) + index if block is None else block for index, block in enumerate(blocks)])
        _, cells = np.unique(np.concatenate([frame.cell_ids for frame in observations]), return_inverse=True)
        _, keys, key_counts = np.unique(
            cells * 2 * len(blocks) + groups[frames], return_inverse=True, return_counts=True
        )
        self._is_shared = key_counts[keys] > 1
        self._frame_ends = np.cumsum(counts)
        self.frames = frames[self._is_shared]
        self.cells = (np.cumsum(key_counts > 1) - 1)[keys[self._is_shared]]
        self.cell_count = int((key_counts > 1).sum())

    def gather_values(self, frame_values: Sequence[np.ndarray]) -> np.ndarray:
        """Concatenate each frame's values (cell, component), and keep those of the shared cells."""
        return np.concatenate(frame_values, dtype=np.float32)[self._is_shared]

    def select_sample(self, max_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of up to about `max_count` observations of random cells, and the renumbered cells."""
        is_sampled = np.random.default_rng(0).random(self.cell_count) * len(self.cells) < max_count
        rows = np.flatnonzero(is_sampled[self.cells])
        return rows, (np.cumsum(is_sampled) - 1)[self.cells[rows]]

    def compute_seam_corrections(self, log_reflectance: np.ndarray) -> list[np.ndarray]:
        """Return the smooth log gain (band, row, column) that takes each frame to the weighted mean of all frames.

        `log_reflectance` (observation, band) has the radiometric correction applied.
        """
        offsets = self.gather_values(
            [frame.camera.intrinsics.normalise_pixels(frame.pixels) for frame in self._observations]
        )
        centralities = (1 - offsets**2).clip(_MIN_CENTRALITY).prod(axis=1)
        sums = np.column_stack([np.bincount(self.cells, centralities * band) for band in log_reflectance.T])
        means = sums / np.bincount(self.cells, centralities)[:, None]
        # The last column marks the shared cells.
        differences = np.zeros((len(self._is_shared), log_reflectance.shape[1] + 1), np.float32)
        differences[self._is_shared, :-1] = (means[self.cells] - log_reflectance).clip(-_MAX_SEAM, _MAX_SEAM)
        differences[:, -1] = self._is_shared
        corrections = []
        for frame, frame_differences in zip(
            self._observations, np.split(differences, self._frame_ends[:-1]), strict=True
        ):
            planes = np.zeros((differences.shape[1], *frame.lattice.shape), np.float32)
            planes[:, frame.is_observed] = frame_differences.T
            blurred = np.array([cv2.GaussianBlur(plane, (0, 0), 1) for plane in planes])
            corrections.append(blurred[:-1] / np.maximum(blurred[-1], _MIN_OVERLAP_WEIGHT))
        return corrections
