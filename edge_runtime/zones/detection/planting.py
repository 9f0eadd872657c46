"""The blocks and trees of one map or image, each detected once however many steps use them."""

from functools import cached_property
from pathlib import Path

from edge_runtime.io.vector.options import VectorFileOptions
from edge_runtime.zones.detection.blocks import Block, detect_blocks
from edge_runtime.zones.detection.canopy import CanopyReader
from edge_runtime.zones.detection.trees import Tree, find_block_trees


class Planting:
    """Detects the blocks of `reader` and their trees on first use.

    Parameters
    ----------
    reader : CanopyReader
        The plant cover.
    boundary : path, optional
        A vector file whose polygons are the blocks.
    options : VectorFileOptions, optional
        The layer, CRS and encoding of `boundary`.
    """

    def __init__(
        self, reader: CanopyReader, boundary: Path | None = None, options: VectorFileOptions | None = None
    ) -> None:
        self.reader = reader
        self._boundary = boundary
        self._options = options
        self._trees: dict[tuple[str, float | None], list[Tree]] = {}

    @cached_property
    def blocks(self) -> list[Block]:
        """The result of `detect_blocks`."""
        return detect_blocks(self.reader, self._boundary, self._options)

    def find_trees(self, block: Block, tree_spacing: float | None = None) -> list[Tree]:
        """Return the result of `find_block_trees` for one of `blocks`."""
        key = block.id, tree_spacing
        if key not in self._trees:
            self._trees[key] = find_block_trees(
                self.reader, block, None if self._boundary else self.blocks, tree_spacing
            )
        return self._trees[key]
