"""Digests of values and files, by which an update tells what has changed. They survive a copy of the project."""

import hashlib
import json
from pathlib import Path

_DIGEST_LENGTH = 20  # hexadecimal digits, which are 80 bits
_RASTER_SAMPLE_BYTES = 256 * 1024


def compute_digest(*values: object) -> str:
    """Return the digest of `values`. Those that are not JSON must have a deterministic `repr`."""
    text = json.dumps(values, default=repr, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_LENGTH]


def compute_file_digest(path: Path) -> str | None:
    """Return the digest of the content of `path`, or None if it does not exist."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:_DIGEST_LENGTH]
    except FileNotFoundError:
        return None


def compute_raster_digest(path: Path) -> str | None:
    """Return a digest of a cloud-optimised GeoTIFF in constant time, or None if it does not exist.

    It covers the size and the start of the file, which has the tags and the compressed size of each tile.
    """
    try:
        with path.open("rb") as file:
            return compute_digest(path.stat().st_size, hashlib.sha256(file.read(_RASTER_SAMPLE_BYTES)).hexdigest())
    except FileNotFoundError:
        return None
