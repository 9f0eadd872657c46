"""Finds damage in the state directory, and changes nothing. `run` repairs it, and `run --check` only reports it."""

import os
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from edge_runtime.core.errors import InputError
from edge_runtime.io.database import Database, is_database_corrupt
from edge_runtime.io.truncation import is_truncated
from edge_runtime.mqtt.outbox import Outbox, read_format_version
from edge_runtime.service.panels import find_corrupt_panel_captures
from edge_runtime.service.profile import Profile

MARKER_FILE = "spadmap.lock"
OUTBOX_FILE = "outbox.sqlite"
MAPS_DIRECTORY = "maps"
PANELS_DIRECTORY = "panels"
MODELS_DIRECTORY = "models"
# What Linux, macOS and Windows put into a directory that its user regards as empty.
_SYSTEM_NAMES = {"lost+found", ".DS_Store", "desktop.ini", "Thumbs.db", "System Volume Information", "$RECYCLE.BIN"}
_MAX_MAP_WARNING_COUNT = 20  # each is one of the status's problems, and the status must fit in one message


@dataclass(frozen=True)
class StateReport:
    """What `inspect_state` found.

    Attributes
    ----------
    is_outbox_missing
        The outbox is missing or empty, although maps are held.
    orphan_map_paths
        Intact maps that the outbox does not list, oldest first.
    corrupt_orphan_paths
        Damaged maps that the outbox does not list.
    corrupt_map_paths
        Damaged maps that are listed and undelivered. Their queued messages are still good.
    corrupt_panel_captures
        The directory of each panel capture that cannot be read, with the error.
    """

    outbox_path: Path
    is_outbox_corrupt: bool
    is_outbox_missing: bool
    map_count: int
    orphan_map_paths: list[Path]
    corrupt_orphan_paths: list[Path]
    corrupt_map_paths: list[Path]
    corrupt_panel_captures: dict[Path, str]

    def format_warnings(self) -> list[str]:
        """Return one message for each damaged file, with what the service does about it."""
        warnings = []
        remedy = f"the service rebuilds it from the {len(self.orphan_map_paths)} held maps"
        if self.is_outbox_corrupt:
            warnings.append(f"{self.outbox_path} is damaged; {remedy}, and keeps it as damaged-*")
        elif self.is_outbox_missing:
            warnings.append(f"{self.outbox_path} is missing or empty; {remedy}")
        map_paths = [*self.corrupt_orphan_paths, *self.corrupt_map_paths]
        for path in map_paths[:_MAX_MAP_WARNING_COUNT]:
            warnings.append(f"{path} is damaged; it can be made again only if its input is in the source")
        if len(map_paths) > _MAX_MAP_WARNING_COUNT:
            warnings.append(f"{len(map_paths) - _MAX_MAP_WARNING_COUNT} more maps in {map_paths[0].parent} are damaged")
        for error in self.corrupt_panel_captures.values():
            warnings.append(f"a stored panel shot is damaged, and is used only if it is still in the source: {error}")
        return warnings


def check_state_directory(directory: Path) -> None:
    """Raise unless `directory` is absent, empty or the service's own, since the service deletes within it."""
    if not directory.exists() or (directory / MARKER_FILE).exists():
        return
    if any(path.name not in _SYSTEM_NAMES for path in directory.iterdir()):
        raise InputError(f"state: {directory} holds other files; give the service an empty folder of its own")


def inspect_state(profile: Profile) -> StateReport:
    """Report the damage in `profile.state`. Raise if the service could not start on it."""
    outbox_path = profile.state / OUTBOX_FILE
    map_paths = sorted((profile.state / MAPS_DIRECTORY).glob("[!.]*.tif"))
    is_outbox_corrupt = is_database_corrupt(outbox_path)
    has_outbox = False
    outbox_ids: set[str] = set()
    undelivered_ids: set[str] = set()
    if outbox_path.exists() and not is_outbox_corrupt:
        with closing(Database(outbox_path, read_only=True)) as database:
            if has_outbox := bool(read_format_version(database)):
                outbox = Outbox(database, profile.mqtt.required_detail)
                outbox_ids = outbox.get_map_ids()
                undelivered_ids = outbox.get_undelivered_ids()
    orphan_paths = sorted((path for path in map_paths if path.stem not in outbox_ids), key=os.path.getmtime)
    corrupt_orphan_paths = [path for path in orphan_paths if is_truncated(path)]
    return StateReport(
        outbox_path=outbox_path,
        is_outbox_corrupt=is_outbox_corrupt,
        is_outbox_missing=bool(map_paths) and not has_outbox,
        map_count=len(map_paths),
        orphan_map_paths=[path for path in orphan_paths if path not in corrupt_orphan_paths],
        corrupt_orphan_paths=corrupt_orphan_paths,
        corrupt_map_paths=[path for path in map_paths if path.stem in undelivered_ids and is_truncated(path)],
        corrupt_panel_captures=find_corrupt_panel_captures(profile.state / PANELS_DIRECTORY),
    )
