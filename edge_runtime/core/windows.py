"""Rectangular pixel windows, and a threaded map over them in bounded memory."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

Shape = tuple[int, int]

# Each thread keeps a window in memory, so more would break the memory bound on large machines.
MAX_DEFAULT_THREADS = 4


class Window(NamedTuple):
    """Rows `top` to `bottom` and columns `left` to `right`, ends excluded."""

    top: int
    bottom: int
    left: int
    right: int

    @classmethod
    def from_shape(cls, shape: Shape) -> Window:
        """Return the window that covers an image of `shape`."""
        return cls(0, shape[0], 0, shape[1])

    @property
    def shape(self) -> Shape:
        """The numbers of rows and columns."""
        return self.bottom - self.top, self.right - self.left

    @property
    def slices(self) -> tuple[slice, slice]:
        """The row and column slices that index an array."""
        return slice(self.top, self.bottom), slice(self.left, self.right)

    @property
    def ranges(self) -> tuple[Shape, Shape]:
        """The (start, stop) pairs of the rows and columns, as rasterio takes them."""
        return (self.top, self.bottom), (self.left, self.right)

    def clip_to_shape(self, shape: Shape) -> Window:
        """Return the part of this window that is inside an image of `shape`."""
        return self.expand_by_margin(0, shape)

    def expand_by_margin(self, margin: int, shape: Shape) -> Window:
        """Return this window with `margin` pixels added on each side, clipped to an image of `shape`."""
        return Window(
            max(self.top - margin, 0),
            min(self.bottom + margin, shape[0]),
            max(self.left - margin, 0),
            min(self.right + margin, shape[1]),
        )

    def align_to_step(self, step: int) -> Window:
        """Return the smallest enclosing window whose edges are multiples of `step`."""
        return Window(
            self.top // step * step,
            -(-self.bottom // step) * step,
            self.left // step * step,
            -(-self.right // step) * step,
        )

    def split_tiles(self, tile_shape: Shape) -> list[Window]:
        """Return windows of at most `tile_shape` that cover this window, in row-major order."""
        return [
            Window(top, min(top + tile_shape[0], self.bottom), left, min(left + tile_shape[1], self.right))
            for top in range(self.top, self.bottom, tile_shape[0])
            for left in range(self.left, self.right, tile_shape[1])
        ]

    def to_relative(self, outer: Window) -> Window:
        """Return this window relative to the top left corner of `outer`."""
        return Window(self.top - outer.top, self.bottom - outer.top, self.left - outer.left, self.right - outer.left)


def intersect_windows(first: Window, second: Window) -> Window:
    """Return the overlap of two windows. A side of its shape is not positive if there is none."""
    return Window(
        max(first.top, second.top),
        min(first.bottom, second.bottom),
        max(first.left, second.left),
        min(first.right, second.right),
    )


def make_tiles(shape: Shape, tile_shape: Shape, row_offset: int = 0) -> list[Window]:
    """Return windows that cover an image of `shape`, in row-major order.

    Each is at most `tile_shape`, and those of the first row are shorter by `row_offset`.
    """
    windows = Window(-row_offset, shape[0], 0, shape[1]).split_tiles(tile_shape)
    return [window._replace(top=0) if window.top < 0 else window for window in windows]


def get_cpu_count() -> int:
    """Return the number of CPUs that this process may use."""
    return os.process_cpu_count() or 1


def resolve_thread_count(requested_count: int | None) -> int:
    """Return `requested_count`, or by default the CPU count up to `MAX_DEFAULT_THREADS`."""
    return requested_count or min(get_cpu_count(), MAX_DEFAULT_THREADS)


def map_threaded[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], threads: int | None = None
) -> Iterator[Result]:
    """Yield `function` of each of `items` in order, computing at most `threads` results in advance."""
    threads = resolve_thread_count(threads)
    if threads == 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(function, items, buffersize=threads)
