"""Search spaces. Searches move in the unit cube, and each dimension maps its coordinates to a parameter's value."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Real:
    """A real-valued dimension of a search space.

    Parameters
    ----------
    low, high : float
        The inclusive bounds.
    log : bool
        Whether to search on a logarithmic scale, which requires ``low > 0``.

    Examples
    --------
    >>> from spadmap.train import Real
    >>> Real(0.1, 1000, log=True).decode_coordinates(np.array([0.5]))
    10.0
    """

    low: float
    high: float
    log: bool = False
    size = 1

    def decode_coordinates(self, coordinates: np.ndarray) -> float:
        """Return the value at one coordinate between 0 and 1."""
        fraction = float(coordinates[0])
        if self.log:
            return self.low * (self.high / self.low) ** fraction
        return self.low + fraction * (self.high - self.low)


@dataclass(frozen=True)
class Integer:
    """An integer dimension of a search space.

    Parameters
    ----------
    low, high : int
        The inclusive bounds.

    Examples
    --------
    >>> from spadmap.train import Integer
    >>> Integer(1, 9).decode_coordinates(np.array([0.5]))
    5
    """

    low: int
    high: int
    size = 1

    def decode_coordinates(self, coordinates: np.ndarray) -> int:
        """Return the value at one coordinate between 0 and 1."""
        return min(self.low + int(coordinates[0] * (self.high - self.low + 1)), self.high)


@dataclass(frozen=True)
class Vector:
    """A parameter of `size` real values, each between `low` and `high`."""

    low: float
    high: float
    size: int

    def decode_coordinates(self, coordinates: np.ndarray) -> tuple[float, ...]:
        """Return the values at `size` coordinates between 0 and 1."""
        return tuple((self.low + coordinates * (self.high - self.low)).tolist())


SearchSpace = Mapping[str, Real | Integer | Vector]


def check_space(space: Mapping[str, Any], *, is_grid: bool) -> None:
    """Raise a ValueError unless each entry is a list of values for a grid, or a valid dimension for another search."""
    for name, entry in space.items():
        if is_grid:
            if isinstance(entry, str) or not isinstance(entry, Collection) or len(entry) == 0:
                raise ValueError(f"space[{name!r}] must be a non-empty list for method='grid', got {entry!r}")
        elif not isinstance(entry, Real | Integer | Vector):
            raise ValueError(f"space[{name!r}] must be a Real or an Integer unless method='grid', got {entry!r}")
        elif entry.low > entry.high or (isinstance(entry, Real) and entry.log and entry.low <= 0):
            raise ValueError(f"space[{name!r}] needs low <= high, and low > 0 with log=True, got {entry!r}")


def count_dimensions(space: SearchSpace) -> int:
    """Return the number of coordinates of a point in `space`."""
    return sum(dimension.size for dimension in space.values())


def decode_point(space: SearchSpace, point: np.ndarray) -> dict[str, Any]:
    """Return the parameters of `space`, by name, at `point` in the unit cube."""
    parts = np.split(point, np.cumsum([dimension.size for dimension in space.values()])[:-1])
    return {
        name: dimension.decode_coordinates(part) for (name, dimension), part in zip(space.items(), parts, strict=True)
    }
