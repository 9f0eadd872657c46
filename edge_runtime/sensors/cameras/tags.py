"""Reads the TIFF, EXIF, GPS and XMP tags of a camera file as one flat mapping, and reads its raw counts."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from fractions import Fraction
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from edge_runtime.core.errors import InputError, SpadmapError

MAX_FRAME_PIXELS = 50_000_000
TIFF_SUFFIXES = (".tif", ".tiff", ".dng")
FIRST_VALID_YEAR = 2014  # no supported camera is older, so an earlier time is from a clock that was never set
_MAX_TAG_MAGNITUDE = 1e15  # a larger magnitude means a damaged tag

# BitsPerSample, Make, Model, Software, DateTime, BlackLevel and WhiteLevel.
_TIFF_TAG_CODES = (258, 271, 272, 305, 306, 50714, 50717)
_RDF = "{http://www.w3.org/1999/02/22-rdf-syntax-ns#}"
# Key prefixes, by a substring of the namespace URI, since the rest of it varies between firmware versions.
_NAMESPACES = {"drone-dji": "dji", "pix4d.com": "Camera", "/DLS/": "DLS", "/MicaSense/": "MicaSense"}


@dataclass(frozen=True)
class Tags:
    """The tags of one file, with keys such as `Make`, `ExposureTime` or, for XMP, `dji:SensorGain`.

    The getters raise InputError, with the path and the key, for a tag that is invalid or missing without a default.
    """

    path: Path
    shape: tuple[int, ...]
    values: dict[str, Any]

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def get_text(self, key: str, default: str | None = None) -> str:
        """Return the tag `key` as stripped text, or `default` if it is absent."""
        if key not in self and default is None:
            raise InputError(f"{self.path}: the tag {key} is missing; use the file as the camera wrote it")
        return str(self.values.get(key, default)).strip()

    def get_numbers(self, key: str, count: int | None = None) -> list[float]:
        """Return the tag `key` as finite numbers, of which there must be `count` if that is given."""
        # A list of numbers may follow a date and a semicolon.
        parts = self.get_text(key).strip("()[],").rstrip(".").rpartition(";")[2].split(",")
        try:
            numbers = [float(part) for part in parts]
        except ValueError:
            numbers = [math.nan]
        if not all(abs(number) < _MAX_TAG_MAGNITUDE for number in numbers) or len(numbers) != (count or len(numbers)):
            raise InputError(f"{self.path}: the tag {key} is damaged: {self.get_text(key)[:60]!r}")
        return numbers

    def get_number(self, key: str, default: float | None = None) -> float:
        """Return the tag `key` as one number, or `default` if it is absent."""
        return default if default is not None and key not in self else self.get_numbers(key, 1)[0]

    def get_positive_number(self, key: str) -> float:
        """Return the tag `key` as one number above zero."""
        if self.get_number(key) <= 0:
            raise InputError(f"{self.path}: the tag {key} is {self.get_number(key):g}, but must be above zero")
        return self.get_number(key)

    def get_accuracy(self, key: str, default: float) -> float:
        """Return a stated accuracy, which may be a fraction such as 1391/1000, or `default` if it is not usable."""
        try:
            accuracy = float(Fraction(self.get_text(key, "0")))
        except ValueError, ZeroDivisionError, OverflowError:
            return default
        return accuracy if 0 < accuracy < _MAX_TAG_MAGNITUDE else default

    def get_utc_time(self) -> datetime | None:
        """Return `DateTimeOriginal` as UTC, with its fraction of a second, or None if it is missing, damaged or unset.

        EXIF pairs it with `SubsecTimeOriginal`. MicaSense writes only `SubsecTime`, which may be negative.
        """
        try:
            time = datetime.strptime(self.get_text("DateTimeOriginal", ""), "%Y:%m:%d %H:%M:%S").replace(tzinfo=UTC)
            fraction = re.fullmatch(
                r"(-?)(\d+)", self.get_text("SubsecTimeOriginal", "") or self.get_text("SubsecTime", "")
            )
            time += timedelta(seconds=float(f"{fraction[1]}0.{fraction[2]}") if fraction else 0)
        except ValueError, OverflowError:
            return None
        return time if time.year >= FIRST_VALID_YEAR else None

    @property
    def bit_depth(self) -> int:
        """The significant bits of each count. A DNG may store 12 bits in 16."""
        bits_per_sample = self.get_number("BitsPerSample")
        bit_depth = 12 if bits_per_sample == 16 and 4000 < self.get_number("WhiteLevel", 0) < 4096 else bits_per_sample
        if bit_depth not in (8, 12, 16):
            raise InputError(f"{self.path}: it has {bit_depth:g} bits a pixel, but raw frames have 8, 12 or 16")
        return int(bit_depth)

    def get_rationals(self, key: str) -> list[float]:
        """Return the tag `key`, a list of EXIF rationals, as floats."""
        numbers = self.get_numbers(key)
        if len(numbers) % 2 or not all(numbers[1::2]):
            raise InputError(f"{self.path}: the tag {key} is damaged: {self.get_text(key)[:60]!r}")
        return [numerator / denominator for numerator, denominator in zip(numbers[::2], numbers[1::2], strict=True)]


@contextmanager
def _open_pages(path: Path) -> Iterator[tuple[Any, Any]]:
    """Yield the page with the tags and the page with the pixels, which differ in a DNG that starts with a preview."""
    try:
        with tifffile.TiffFile(path) as file:
            first_page: Any = file.pages.first
            full_size_pages = (page for page in first_page.pages or () if first_page.is_reduced and not page.is_reduced)
            yield first_page, next(full_size_pages, first_page)
    except SpadmapError, OSError:
        raise
    except Exception as error:  # tifffile raises many exception types for a truncated or overwritten file
        raise InputError(f"{path}: the file is cut short or is not a TIFF; copy it again") from error


def read_tags(path: Path) -> Tags:
    """Read the tags of the TIFF or DNG at `path`. Raise InputError if it is another type of file, or truncated."""
    if path.suffix.lower() not in TIFF_SUFFIXES:
        raise InputError(f"{path}: not a TIFF, an ENVI cube or a model, by its name")
    with _open_pages(path) as (first_page, page):
        values = {tag.name: tag.value for tag in (*first_page.tags, *page.tags) if tag.code in _TIFF_TAG_CODES}
        for ifd_name in ("ExifTag", "GPSTag"):
            values |= first_page.tags.valueof(ifd_name, {})
        if packet := first_page.tags.valueof("XMP"):
            values |= _parse_xmp(packet)
        # The Mavic 3M writes its tags first, so a truncated file still parses.
        if max(np.add(page.dataoffsets, page.databytecounts)) > path.stat().st_size:
            raise InputError(f"{path}: the file is cut short; copy it again")
        return Tags(path, page.shape, values)


def read_counts(path: Path) -> np.ndarray:
    """Return the uint16 counts in stored order, to which the calibration refers, ignoring any orientation tag."""
    with _open_pages(path) as (_, page):
        if not _is_band_of_counts(page):
            raise InputError(
                f"{path}: not one band of raw counts of at most {MAX_FRAME_PIXELS:,} pixels: "
                f"got shape {page.shape} of {page.dtype}"
            )
        if page.bitspersample == 12 and page.compression == tifffile.COMPRESSION.NONE and not page.is_tiled:
            counts = _unpack_12_bit(page)
        elif page.compression in tifffile.TIFF.DECOMPRESSORS:
            counts = np.asarray(page.asarray(), np.uint16)
        else:
            raise InputError(f"{path}: its pixels are compressed; use the file as the camera wrote it")
    # A sensor's black level is above zero. A last row of zeros means a preallocated file that is still being copied.
    if not counts[-1].any():
        raise InputError(f"{path}: the file ends in zeros, so it is only half written; copy it again")
    return counts


def find_counts_offset(path: Path, shape: tuple[int, int]) -> int | None:
    """Return the byte offset at which the file stores an array of `shape` as native uint16.

    Return None if the counts need `read_counts`, either to be decoded or to be rejected.
    """
    with _open_pages(path) as (_, page):
        is_native_uint16 = page.dtype == np.uint16 and np.dtype(f"{page.parent.byteorder}u2").isnative
        if not (_is_band_of_counts(page) and is_native_uint16 and page.is_final and page.shape == shape):
            return None
        offset = page.dataoffsets[0]
        row_bytes = page.nbytes // shape[0]
        page.parent.filehandle.seek(offset + page.nbytes - row_bytes)
        last_row = page.parent.filehandle.read(row_bytes)
    return offset if len(last_row) == row_bytes and any(last_row) else None


def _is_band_of_counts(page: Any) -> bool:
    """Return whether `page` is one plane of unsigned integers, with the 2 x 2 pixels that interpolation reads."""
    has_valid_shape = page.ndim == 2 and min(page.shape) >= 2 and page.size <= MAX_FRAME_PIXELS
    return bool(has_valid_shape and page.dtype.kind == "u" and page.dtype.itemsize <= 2)


def _unpack_12_bit(page: Any) -> np.ndarray:
    """Unpack 12-bit counts, two to every three bytes. For this, tifffile would need a dependency of 25 MB."""
    strips = page.parent.filehandle.read_segments(page.dataoffsets, page.databytecounts, sort=False)
    packed = np.frombuffer(b"".join(strip for strip, _ in strips), np.uint8, page.size * 3 // 2)
    a, b, c = packed.reshape(-1, 3).T.astype(np.uint16)
    return np.stack([a << 4 | b >> 4, (b & 15) << 8 | c], axis=1).reshape(page.shape)


def _parse_xmp(packet: bytes) -> dict[str, str]:
    """Return the values of the known namespaces in an XMP packet, by `prefix:name`. Lists are joined by commas."""
    values = {}
    for description in ElementTree.fromstring(packet.strip(b"\0 \n")).iter(f"{_RDF}Description"):
        entries = dict(description.attrib)
        for element in description:
            entries[element.tag] = ",".join(item.text or "" for item in element.iter(f"{_RDF}li")) or element.text or ""
        for name, value in entries.items():
            namespace, _, local_name = name.rpartition("}")
            for part, prefix in _NAMESPACES.items():
                if part in namespace:
                    values[f"{prefix}:{local_name}"] = value
    return values
