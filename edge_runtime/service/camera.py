"""Copies new captures from a MicaSense camera's HTTP API into the inbox."""

import http.client
import json
import re
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from edge_runtime.core.clock import Clock
from edge_runtime.core.errors import InputError
from edge_runtime.core.formatting import format_list
from edge_runtime.io.outputs import stage_outputs
from edge_runtime.service.state_store import FileFingerprint, StateStore

_TIMEOUT_SECONDS = 10
_RETRY_SECONDS = 30
_MAX_LISTING_BYTES = 2_000_000
_MAX_FILE_BYTES = 100_000_000
# Some of the camera's GET routes delete or reformat, so nothing but these names is ever put in a URL.
# A directory's pattern is at the index of its depth. A Dual's sets are SYNCnnnnSET, and other cameras' nnnnSET.
_DIRECTORY_PATTERNS = (
    re.compile(r"(?P<series>[A-Z]*)(?P<number>\d{4})SET", re.ASCII | re.IGNORECASE),
    re.compile(r"(?P<series>)(?P<number>\d{3})", re.ASCII),
)
_FRAME_FILE = re.compile(r"IMG_\d{4}_(?P<band>\d\d?)\.(tif|dng)", re.ASCII | re.IGNORECASE)
_IMAGE_SUFFIXES = (".tif", ".tiff", ".dng", ".jpg", ".jpeg")
_SYSTEM_DIRECTORY_PREFIXES = (".", "$", "System Volume Information", "LOST.DIR")
_BANDS_PER_CAMERA = 5
_FIRST_DUAL_ONLY_BAND = 8  # a lone camera's files end at 7; its 6 and 7 are panchromatic or thermal


class _Listing(NamedTuple):
    """One directory of the card. `unrecognised` is empty if it has any band file or known subdirectory."""

    subdirectories: list[str]  # in order of number
    newest_subdirectories: set[str]  # of each series of names, since each series is numbered on its own
    files: list[tuple[str, int]]
    has_second_camera: bool
    unrecognised: list[str]


def _parse_listing(content: bytes, depth: int) -> _Listing:
    listing = json.loads(content)
    directory_names = listing["directories"]
    sizes = {file["name"]: int(file["size"]) for file in listing["files"]}
    matches = [
        match
        for pattern in _DIRECTORY_PATTERNS[depth : depth + 1]
        for name in directory_names
        if (match := pattern.fullmatch(name))
    ]
    matches.sort(key=lambda match: match["number"])
    newest = {match["series"]: match.string for match in matches}
    bands = {name: int(match["band"]) for name in sizes if (match := _FRAME_FILE.fullmatch(name))}
    last_band = max(bands.values(), default=0)
    has_second_camera = last_band >= _FIRST_DUAL_ONLY_BAND
    # The second camera's bands are the last five: 6 to 10, or 7 to 11 after a panchromatic band.
    files = sorted(
        (name, sizes[name])
        for name, band in bands.items()
        if band <= _BANDS_PER_CAMERA or (has_second_camera and band > last_band - _BANDS_PER_CAMERA)
    )
    unrecognised = []
    if not (matches or files):
        unrecognised += [f"{name}/" for name in directory_names if not name.startswith(_SYSTEM_DIRECTORY_PREFIXES)]
        unrecognised += [name for name in sizes if name.lower().endswith(_IMAGE_SUFFIXES)]
    return _Listing([match.string for match in matches], set(newest.values()), files, has_second_camera, unrecognised)


class MicaSenseCamera:
    """A read-only client of the camera at `url`. It sends only ``GET /files/...``, without redirects or a proxy."""

    def __init__(self, url: str, clock: Clock = time.monotonic) -> None:
        self._clock = clock
        self._url = url
        self._sizes: dict[str, int] = {}
        self._card_number: int | None = None
        self._listings: dict[str, _Listing] = {}
        self._stable_directories: set[str] = set()
        self.retry_times: dict[str, float] = {}  # when to retry each listed file whose download failed

    def list_band_files(self) -> list[tuple[str, int]]:
        """Return the path and size of each band file on the card: the newest flight first, and each flight in order.

        Raises
        ------
        InputError
            If the card has no band file, but has images or directories with other names.
        """
        listings = list(self._walk_directory("", is_newest=True))
        files = [(directory + name, size) for directory, listing in listings for name, size in listing.files]
        unrecognised = [directory + name for directory, listing in listings for name in listing.unrecognised]
        if unrecognised and not files:
            raise InputError(
                f"the camera at {self._url} has no band files such as 0000SET/000/IMG_0000_1.tif, "
                f"only {format_list(unrecognised, 3)}; set it to save TIFF or DNG, or map its card with source.folder"
            )
        return files

    def _walk_directory(self, directory: str, *, is_newest: bool) -> Iterator[tuple[str, _Listing]]:
        """Yield (path, listing) for `directory` and its subdirectories.

        The camera writes only to its newest directory, so any other is listed only until two listings are equal.
        """
        depth = directory.count("/")
        if is_newest or directory not in self._stable_directories:
            previous = self._listings.get(directory)
            current = self._listings[directory] = self._list_directory(directory, depth)
            if previous == current and not is_newest:
                self._stable_directories.add(directory)
            elif previous and not set(previous.subdirectories) <= set(current.subdirectories):
                self._stable_directories.clear()
        listing = self._listings[directory]
        yield directory, listing
        for name in listing.subdirectories if depth else reversed(listing.subdirectories):
            is_newest_child = is_newest and name in listing.newest_subdirectories
            yield from self._walk_directory(f"{directory}{name}/", is_newest=is_newest_child)

    def _list_directory(self, directory: str, depth: int) -> _Listing:
        try:
            return _parse_listing(self._download_path(directory, _MAX_LISTING_BYTES) or b"", depth)
        except (json.JSONDecodeError, UnicodeDecodeError, AttributeError, KeyError, TypeError, OverflowError) as error:
            raise InputError(f"{self._url} does not list its files as a MicaSense camera does") from error

    def _get_inbox_directory(self, path: str) -> str:
        """Return the relative directory for the copy of the card's file `path`.

        A capture in a SYNCnnnnSET directory is complete only with ten bands. Each camera of a Dual serves its own card,
        so a set that contains only the first camera's five gets another name, and is mapped as a RedEdge's.
        """
        directory = path[: path.rfind("/") + 1]
        if self._listings[directory].has_second_camera:
            return directory
        return re.sub(r"^SYNC(?=\d)", "SYNC-", directory)

    def fetch_files(self, inbox_directory: Path, state_store: StateStore, max_file_count: int) -> int:
        """Copy up to `max_file_count` files whose size is unchanged since the last call. Return the number left."""
        try:
            previous_sizes = self._sizes
            self._sizes = dict(self.list_band_files())
            if any(self._sizes.get(card_path, -1) < size for card_path, size in previous_sizes.items()):
                self._card_number = None
                self._stable_directories.clear()
                self._sizes = dict(self.list_band_files())
            card_number = self._card_number = self._card_number or self._identify_card(state_store)
            pending_paths = [
                card_path
                for card_path, size in self._sizes.items()
                if _get_fetched_size(state_store, card_number, card_path) != size
            ]
            self.retry_times = {
                card_path: retry_at for card_path, retry_at in self.retry_times.items() if card_path in pending_paths
            }
            ready_paths = [
                card_path
                for card_path in pending_paths
                if previous_sizes.get(card_path) == self._sizes[card_path]
                and self._clock() > self.retry_times.get(card_path, 0)
            ][:max_file_count]
            for card_path in ready_paths:
                content = self._download_path(card_path, _MAX_FILE_BYTES)
                if content is None:
                    self.retry_times[card_path] = self._clock() + _RETRY_SECONDS
                    continue
                with stage_outputs(
                    inbox_directory / str(card_number) / self._get_inbox_directory(card_path)
                ) as temp_directory:
                    (temp_directory / Path(card_path).name).write_bytes(content)
                state_store.set_file_fingerprint(card_number, card_path, FileFingerprint.from_content(content))
        except InputError:
            self._card_number = None  # the card may be swapped while the camera is off
            self._stable_directories.clear()
            raise
        return len(pending_paths) - len(ready_paths)

    def find_card_path(self, inbox_path: Path, inbox_directory: Path) -> str | None:
        """Return the path on the current card of the file that was fetched to `inbox_path`, or None."""
        card_directory = inbox_directory / str(self._card_number)
        if not inbox_path.is_relative_to(card_directory):
            return None
        card_path = re.sub(r"^SYNC-", "SYNC", inbox_path.relative_to(card_directory).as_posix())
        return card_path if card_path in self._sizes else None

    def fetch_copy(self, inbox_path: Path, inbox_directory: Path, output_directory: Path) -> Path:
        """Fetch the file that was at `inbox_path` again, into `output_directory`, and return the copy's path."""
        card_path = self.find_card_path(inbox_path, inbox_directory)
        content = self._download_path(card_path, _MAX_FILE_BYTES) if card_path else None
        if content is None:
            raise InputError(f"the camera at {self._url} does not give {inbox_path.name} at the moment")
        path = output_directory / inbox_path.relative_to(inbox_directory)  # the directories' names identify a Dual
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return path

    def _identify_card(self, state_store: StateStore) -> int:
        """Return the number of the current card, which increases when the card is replaced or erased.

        A new card repeats the names and sizes of the old one, so the content of one fetched file is compared.
        """
        card_number = state_store.get_card_number()
        fetched_path = next((name for name in self._sizes if state_store.get_file_fingerprint(card_number, name)), None)
        content = self._download_path(fetched_path, _MAX_FILE_BYTES) if fetched_path else b""
        if content is None:
            raise InputError(f"the camera at {self._url} does not give {fetched_path} at the moment")
        if not fetched_path or FileFingerprint.from_content(content) != state_store.get_file_fingerprint(
            card_number, fetched_path
        ):
            card_number += 1
            state_store.set_card_number(card_number)
        return card_number

    def _download_path(self, path: str, max_bytes: int) -> bytes | None:
        """Return the content at `path`, or None if it is refused, truncated or longer than `max_bytes`."""
        try:
            connection = http.client.HTTPConnection(urlsplit(self._url).netloc, timeout=_TIMEOUT_SECONDS)
            with closing(connection):
                connection.request("GET", f"/files/{path}")
                response = connection.getresponse()
                content = response.read(max_bytes)
                if response.status != http.HTTPStatus.OK or response.length or response.read(1):
                    return None
        except (OSError, http.client.HTTPException) as error:
            raise InputError(f"cannot reach the camera at {self._url}: {error}") from error
        return content


def _get_fetched_size(state_store: StateStore, card_number: int, card_path: str) -> int | None:
    fingerprint = state_store.get_file_fingerprint(card_number, card_path)
    return fingerprint.size if fingerprint else None
