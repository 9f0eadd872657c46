"""Which of a device's maps replace which, as when it maps a flight again with another model."""

from collections.abc import Collection
from pathlib import Path

from edge_runtime.io.outputs import replace_file, stage_outputs

REPLACED_DIRECTORY = "replaced"
_MAP_SUFFIXES = (".tif", ".png", ".qml", ".zones.csv")
_SUFFIX = ".replaces"


def archive_file(path: Path) -> None:
    """Move `path` into `REPLACED_DIRECTORY` beside it."""
    (path.parent / REPLACED_DIRECTORY).mkdir(exist_ok=True)
    replace_file(path, path.parent / REPLACED_DIRECTORY / path.name)


def archive_map(device_directory: Path, map_id: str) -> None:
    """Move those files of a replaced map that exist into `REPLACED_DIRECTORY`."""
    for suffix in _MAP_SUFFIXES:
        if (path := device_directory / f"{map_id}{suffix}").exists():
            archive_file(path)


class ReplacementLog:
    """Stores in `frames_directory`, for each frame, the ids of all earlier maps of its capture.

    `successors` gives the id of the current frame for the id of each replaced map.
    """

    def __init__(self, frames_directory: Path) -> None:
        self._directory = frames_directory
        self._predecessors: dict[str, list[str]] = {}
        self.successors: dict[str, str] = {}
        # A crash may have left the file of a replaced frame, which is older than that of its successor.
        for path in sorted(frames_directory.glob(f"*{_SUFFIX}"), key=lambda path: path.stat().st_mtime_ns):
            self._register_successor(path.stem, path.read_text("utf-8", errors="replace").split())

    def is_obsolete(self, map_id: str, replaced_ids: Collection[str]) -> bool:
        """Return whether `map_id`, which replaces `replaced_ids`, is a late copy of a replaced map.

        After a rollback of the model, a replaced map returns with the same id, but it replaces its own successor.
        """
        return map_id in self.successors and self.successors[map_id] not in replaced_ids

    def record_replacement(self, map_id: str, replaced_id: str) -> None:
        """Store that `map_id` replaces `replaced_id`, and so every map which that replaced."""
        known_ids = self._predecessors.get(map_id, [])
        if replaced_id in known_ids:
            return
        replaced_ids = sorted({replaced_id, *known_ids, *self._predecessors.get(replaced_id, [])} - {map_id})
        with stage_outputs(self._directory) as temp_directory:
            (temp_directory / f"{map_id}{_SUFFIX}").write_text("\n".join(replaced_ids), "utf-8")
        self.delete_entry(replaced_id)
        self._register_successor(map_id, replaced_ids)

    def delete_entry(self, map_id: str) -> None:
        """Delete what is stored about the maps that `map_id` replaces."""
        for replaced_id in self._predecessors.pop(map_id, []):
            if self.successors.get(replaced_id) == map_id:
                del self.successors[replaced_id]
        (self._directory / f"{map_id}{_SUFFIX}").unlink(missing_ok=True)

    def _register_successor(self, map_id: str, replaced_ids: list[str]) -> None:
        self._predecessors[map_id] = replaced_ids
        self.successors.pop(map_id, None)
        self.successors |= dict.fromkeys(replaced_ids, map_id)
