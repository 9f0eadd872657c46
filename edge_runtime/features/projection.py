"""Linear projections of many channels, which fold with the smoothing into one small matrix over an input's bands."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from edge_runtime.core.bands import Band
from edge_runtime.core.jit import compile_kernel
from edge_runtime.core.segments import (
    SEGMENT_LENGTH,
    broadcast_to_segment,
    load_nth_segment,
    load_segment,
    prefetch_value,
    store_segment,
)
from edge_runtime.core.vectors import allocate_aligned, store_vector
from edge_runtime.features.feature_set import FeatureSet
from edge_runtime.features.formula import Channel
from edge_runtime.features.spectra import BandMixer, SparseMatrix

_TILE_SIZE = 4  # the kernel's inner loop adds this many inputs to every output
_BLOCK_SEGMENT_COUNT = 16  # segments of samples at a time, so that their sums stay in the L1 cache


class DenseMatrix:
    """A matrix of (output, input) `weights` whose products are summed in float32, in a fixed order.

    Input ``i`` is row ``row_indices[i]`` of the array that it multiplies.
    """

    def __init__(self, weights: np.ndarray, row_indices: np.ndarray) -> None:
        self.output_count, input_count = weights.shape
        input_padding = -input_count % _TILE_SIZE
        padded_weights = np.pad(weights.astype(np.float32), [(0, 0), (0, input_padding)])
        tiles = padded_weights.reshape(self.output_count, -1, _TILE_SIZE)
        self._weights = np.ascontiguousarray(tiles.swapaxes(0, 1))  # (tile, output, input of the tile)
        self._row_indices = np.pad(row_indices.astype(np.int64), (0, input_padding), mode="edge")

    def fill_product(self, values: np.ndarray, product: np.ndarray) -> None:
        """Fill the (output, sample) `product` from the contiguous float32 (row, sample) `values`."""
        sums = allocate_aligned(_BLOCK_SEGMENT_COUNT * self.output_count * SEGMENT_LENGTH, np.float32)
        _accumulate_tiles(values, self._row_indices, self._weights, sums, product)


class ProjectingMixer(BandMixer):
    """Computes the channels of `inputs` from the `bands` of an input, without computing those that are projected."""

    def __init__(self, inputs: ProjectedFeatureSet, bands: Sequence[Band]) -> None:
        source_count = len(inputs.source_channels)
        bands_by_symbol = {band.symbol: band for band in inputs.bands}
        super().__init__([*inputs.source_channels, *inputs.direct_channels], bands_by_symbol, inputs.smoothing, bands)
        self.channels = inputs.channels
        source_matrix, direct_matrix = np.split(self.matrix, [source_count])
        band_indices = np.flatnonzero(source_matrix.any(axis=0))
        self._projection = DenseMatrix(np.array(inputs.weights) @ source_matrix[:, band_indices], band_indices)
        self._direct = SparseMatrix(direct_matrix)

    def _mix_samples(self, bands: np.ndarray) -> np.ndarray:
        mixed = np.empty((len(self.channels), bands.shape[1]), np.float32)
        self._projection.fill_product(bands, mixed[: self._projection.output_count])
        self._direct.fill_product(bands, mixed[self._projection.output_count :])
        return mixed


class ProjectedFeatureSet(FeatureSet):
    """The layout of a table whose rows are projections of `source_channels`, followed by `direct_channels`.

    `weights` is (projection, source channel). The table has no rows for the features.
    """

    source_channels: tuple[Channel, ...]
    weights: tuple[tuple[float, ...], ...]
    direct_channels: tuple[Channel, ...]

    @cached_property
    def channels(self) -> tuple[Channel, ...]:
        """A channel for each projection, and then `direct_channels`."""
        return (*(Channel(f"projection {index}") for index in range(len(self.weights))), *self.direct_channels)

    @cached_property
    def _row_indices(self) -> tuple[int, ...]:
        return tuple(range(len(self.channels)))

    @property
    def table_row_count(self) -> int:
        """The number of rows of a table, which is one for each channel."""
        return len(self.channels)

    def build_mixer(self, channels: Sequence[Channel], bands: Sequence[Band]) -> BandMixer:
        """Return the mixer that computes `channels`, which must be all of the set's, from an input's `bands`."""
        assert tuple(channels) == self.channels
        return ProjectingMixer(self, bands)


@compile_kernel
def _accumulate_tiles(
    values: np.ndarray, row_indices: np.ndarray, weights: np.ndarray, sums: np.ndarray, product: np.ndarray
) -> None:
    """Fill `product`. Each pass over a block adds four inputs, ``a`` to ``d``, to the (segment, output) `sums`."""
    output_count = len(product)
    block_size = _BLOCK_SEGMENT_COUNT * SEGMENT_LENGTH
    for first in range(0, values.shape[1], block_size):
        stop = min(first + block_size, values.shape[1])
        sums[:] = 0
        for tile in range(len(weights)):
            tile_weights = weights[tile]
            tile_rows = row_indices[_TILE_SIZE * tile :]
            rows = values[tile_rows[0]], values[tile_rows[1]], values[tile_rows[2]], values[tile_rows[3]]
            sum_index = 0
            for x in range(first, stop, SEGMENT_LENGTH):
                for row in rows:
                    prefetch_value(row, x + block_size)
                a = load_segment(rows[0], x)
                b = load_segment(rows[1], x)
                c = load_segment(rows[2], x)
                d = load_segment(rows[3], x)
                for output in range(output_count):
                    w = tile_weights[output]
                    first_pair = broadcast_to_segment(w[0]) * a + broadcast_to_segment(w[1]) * b
                    second_pair = broadcast_to_segment(w[2]) * c + broadcast_to_segment(w[3]) * d
                    store_vector(sums, sum_index, load_nth_segment(sums, sum_index) + (first_pair + second_pair))
                    sum_index += 1
        sum_index = 0
        for x in range(first, stop, SEGMENT_LENGTH):
            for output in range(output_count):
                store_segment(product[output], x, load_nth_segment(sums, sum_index))
                sum_index += 1
