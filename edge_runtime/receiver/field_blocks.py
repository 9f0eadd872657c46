"""The blocks without readings of a growing field map."""

from collections.abc import Sequence

from edge_runtime.core.geodesy import apply_affine
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mapping.reading_positions import read_reading_positions
from edge_runtime.mapping.unsampled_blocks import UnsampledBlock
from edge_runtime.model.scope import Position
from edge_runtime.receiver.frames import CorrectedMap
from edge_runtime.zones.block_sampling import find_unsampled_blocks

# Of the frames. All searches of a growing field map then cost as much as four of the final one.
_MAX_UNSEARCHED_FRACTION = 0.25


class FieldBlocks:
    """Finds the blocks in which the model has no readings, and reuses them while the field map changes little.

    Attributes
    ----------
    ground_blocks : list of UnsampledBlock
        The result of the last search, with outlines in the field map's CRS.
    is_search_due : bool
        Whether `find_blocks` searches again. Set it to force a search.
    """

    def __init__(self) -> None:
        self.ground_blocks: list[UnsampledBlock] = []
        self.is_search_due = False
        self._positions: set[Position] = set()
        self._copy_keys: set[tuple[str, int]] = set()  # the id and the reduction of each frame that was registered
        self._searched_count = 0
        self._is_current = True

    @property
    def is_provisional(self) -> bool:
        """Whether the field map has changed since the last search, so that another may find other blocks."""
        return bool(self._positions) and not self._is_current

    def register_frames(self, frames: Sequence[CorrectedMap]) -> None:
        """Take the readings' positions from the new ones of `frames`, and decide whether a search is due."""
        for frame in frames:
            summary = frame.map_file.summary
            if not summary.ranking and (summary.id, summary.reduction) not in self._copy_keys:
                self._positions.update(read_reading_positions(frame.map_file))
                self._copy_keys.add((summary.id, summary.reduction))
        self._is_current = False
        unsearched_count = len(self._copy_keys) - self._searched_count
        self.is_search_due |= unsearched_count > _MAX_UNSEARCHED_FRACTION * len(frames)

    def find_blocks(self, field_map: MapFile) -> list[UnsampledBlock]:
        """Return the blocks without readings, with outlines in the pixels of `field_map`."""
        transform = field_map.grid.transform
        assert transform is not None
        if self.is_search_due:
            can_search = self._positions and field_map.summary.pixels
            blocks = find_unsampled_blocks(field_map, sorted(self._positions)) if can_search else []
            self.ground_blocks = [block._replace(outline=apply_affine(block.outline, transform)) for block in blocks]
            self._searched_count = len(self._copy_keys)
            self._is_current = True
            self.is_search_due = False
        return [block._replace(outline=apply_affine(block.outline, ~transform)) for block in self.ground_blocks]
