"""The levels that a block's cells are compared with.

Each is a mean between two quantiles of tiles of a fixed size, so it does not depend on the machine's cell size. It is
monotone and continuous in every tile, and falls by no more than the largest fall of any tile. The guarantee that
paler plants get no less rests on that, so no estimate of noise or uncertainty may enter a level.
"""

from typing import NamedTuple

import numpy as np

from edge_runtime.mapping.aggregation import CellStatistics
from edge_runtime.mapping.summary import MAX_FLAGGED_FRACTION

TILE_METRES = 4.0  # a few plants, and little of a field's own trend

# The virtual reference of Holland and Schepers (2013) is the quantile 0.95, which one compact dark patch can set.
# This wider interval was chosen by painting pale patches on three real blocks and a simulated one.
_REFERENCE_QUANTILES = (0.85, 0.97)
_TYPICAL_QUANTILES = (0.6, 0.8)  # above the median, so that a deficiency on over half of the block does not move it
# The means of a standard normal variable between those quantiles, which is what noise adds in a uniform block.
_REFERENCE_Z_SCORE = 1.376
_TYPICAL_Z_SCORE = 0.532


class BaselineLevel(NamedTuple):
    """A level in the map's unit. Noise biases `value` upwards by `z_score` times the SD of a tile's mean."""

    value: float
    z_score: float = 0.0


class BlockLevels(NamedTuple):
    """`reference` is the level of the best tenth of the crop, and `typical` the level that gets the middle class."""

    reference: BaselineLevel
    typical: BaselineLevel


def compute_block_levels(tiles: CellStatistics) -> BlockLevels | None:
    """Return the levels of a block, or None if it has no plants that the model knows.

    Parameters
    ----------
    tiles : CellStatistics
        The block's own ground, on a metric grid of about `TILE_METRES`.
    """
    is_valid = (tiles.plant_fraction > 0) & (tiles.flagged_fraction <= MAX_FLAGGED_FRACTION)
    if not is_valid.any():
        return None
    means = tiles.mean[is_valid].astype(float)
    weights = tiles.plant_fraction[is_valid].astype(float)
    return BlockLevels(
        reference=BaselineLevel(_compute_quantile_mean(means, weights, _REFERENCE_QUANTILES), _REFERENCE_Z_SCORE),
        typical=BaselineLevel(_compute_quantile_mean(means, weights, _TYPICAL_QUANTILES), _TYPICAL_Z_SCORE),
    )


def _compute_quantile_mean(values: np.ndarray, weights: np.ndarray, quantiles: tuple[float, float]) -> float:
    """Return the mean of the weighted distribution of `values` between the two `quantiles`."""
    order = np.argsort(values)
    edges = np.clip(np.concatenate([[0], np.cumsum(weights[order])]) / weights.sum(), *quantiles)
    return float(np.average(values[order], weights=np.diff(edges)))
