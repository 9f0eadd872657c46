"""Output paths and atomic writes. An existing file is replaced only on request."""

import os
import secrets
import shutil
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from edge_runtime.core.errors import OutputError

# 1.5 s in all: enough for a scanner or the live page to finish reading one file.
_RETRY_DELAYS_SECONDS = (0.1, 0.2, 0.4, 0.8)


def check_suffix(output_path: Path, *suffixes: str) -> None:
    """Raise `OutputError` unless `output_path` ends in one of `suffixes`, in any letter case."""
    if output_path.suffix.lower() not in suffixes:
        raise OutputError(f"--out {output_path} must be a file name that ends in {' or '.join(suffixes)}")


def build_output_paths(output_path: Path, sources: Sequence[str]) -> list[Path]:
    """Return one output path for each scene, given the scenes' `sources`.

    A single scene uses `output_path`. For several, the name of each scene's first capture is appended to its stem.
    """
    if len(sources) == 1:
        return [output_path]
    names = [source.split(" to ")[0] for source in sources]
    if len(set(names)) < len(names):  # cameras restart their numbering in each directory
        names = [f"{number}-{name}" for number, name in enumerate(names, 1)]
    return [output_path.with_name(f"{output_path.stem}-{name}{output_path.suffix}") for name in names]


def get_preview_path(path: Path) -> Path:
    """Return the path of the PNG preview of the output `path`."""
    return path.with_suffix(".png")


def get_ground_image_path(path: Path) -> Path:
    """Return the path of the true-colour image beside the map or reflectance file `path`."""
    return path.with_suffix(".ground.png")


def check_output_paths(paths: Iterable[Path], *, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    """Raise `OutputError` if one of `paths` is an input or a directory, or exists without `overwrite`.

    Call it before any work is done.
    """
    input_paths = {path.resolve() for path in inputs}
    for path in paths:
        if path.resolve() in input_paths:
            raise OutputError(f"{path} is an input; choose another --out")
        if path.is_dir():
            raise OutputError(f"{path} is a directory; give a file name")
        if path.exists() and not overwrite:
            raise OutputError(f"{path} exists; add --overwrite to replace it")


def check_derived_output_paths(
    output_paths: Sequence[Path], map_paths: Iterable[Path], *, overwrite: bool, inputs: Iterable[Path | None] = ()
) -> None:
    """Check outputs made from `map_paths` like `check_output_paths`. The maps' PNG files count as inputs."""
    map_paths = list(map_paths)
    image_paths = [*map(get_preview_path, map_paths), *map(get_ground_image_path, map_paths)]
    existing_images = {path.resolve() for path in image_paths if path.exists()}
    for path in output_paths:
        if path.resolve() in existing_images:
            raise OutputError(f"{path} would replace the map's own PNG image; choose another --out")
    check_output_paths(output_paths, overwrite=overwrite, inputs=[*map_paths, *filter(None, inputs)])


@contextmanager
def stage_outputs(output_directory: Path) -> Iterator[Path]:
    """Yield a temporary directory whose files move into `output_directory` once the block has succeeded."""
    # On the destination's file system, so that the move is a rename. A failure then leaves no new directory either.
    existing_directory = find_existing_directory(output_directory)
    # Not by `tempfile`: on Windows its directories are private to their owner, and moved files keep that access list.
    temp_directory = existing_directory / f".spadmap-{secrets.token_hex(4)}"
    try:
        temp_directory.mkdir()
    except OSError as error:
        raise OutputError(f"cannot write in {output_directory}: {error.strerror}") from error
    try:
        yield temp_directory
        files = sorted(path for path in temp_directory.rglob("*") if path.is_file())
        for file in files:
            with file.open("r+b") as handle:
                os.fsync(handle.fileno())
        for file in files:
            destination = output_directory / file.relative_to(temp_directory)
            destination.parent.mkdir(parents=True, exist_ok=True)
            replace_file(file, destination)
    finally:
        shutil.rmtree(temp_directory, ignore_errors=True)


def find_existing_directory(path: Path) -> Path:
    """Return `path` if it exists, or else its nearest ancestor that does."""
    for candidate in (path.absolute(), *path.absolute().parents):
        if candidate.exists():
            return candidate
    raise OutputError(f"cannot write in {path}: the drive {path.anchor} does not exist")


def replace_file(source: Path, destination: Path) -> None:
    """Rename `source` to `destination`. Windows refuses while either is open, as by a virus scanner, so retry."""
    for delay_seconds in _RETRY_DELAYS_SECONDS:
        with suppress(PermissionError):
            source.replace(destination)
            return
        time.sleep(delay_seconds)
    try:
        source.replace(destination)
    except PermissionError as error:
        raise OutputError(f"cannot write {destination}: {error.strerror}; is it open in another program?") from error


def sync_directory(directory: Path) -> None:
    """Make the renames in `directory` durable. Windows cannot open a directory, and NTFS journals renames itself."""
    if sys.platform != "win32":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
