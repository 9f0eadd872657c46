"""Fast checks for the truncation of files that spadmap wrote. They read few bytes, and decode no pixels."""

import os
from pathlib import Path

import numpy as np
import tifffile

_TAIL_BYTES = 64
_CHECKSUM_BYTES = 4  # the Adler-32 that ends a deflate stream
_DEFLATE = (tifffile.COMPRESSION.ADOBE_DEFLATE, tifffile.COMPRESSION.DEFLATE)
_ENDINGS = {
    ".csv": (b"\n",),
    ".geojson": (b"]}", b"}\n"),
    ".png": (b"IEND\xae\x42\x60\x82",),
    ".qml": (b"</qgis>", b"</qgis>\n", b"</qgis>\r\n"),
}


def is_truncated(path: Path) -> bool:
    """Return whether the file is empty, truncated, or filled with zeros at its end.

    A file that is absent, unreadable or of an unknown type is not known to be truncated, and gives False.
    """
    try:
        if path.suffix == ".tif":
            return _is_tiff_truncated(path)
        if path.suffix not in _ENDINGS:
            return False
        with path.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
            return not file.read().endswith(_ENDINGS[path.suffix])
    except OSError:
        return False


def _is_tiff_truncated(path: Path) -> bool:
    """The full-resolution tiles come last in a Cloud Optimized GeoTIFF, so only its first page is read."""
    with path.open("rb") as file:
        try:
            with tifffile.TiffFile(file) as tiff:
                page = tiff.pages.first
                data_end = int(np.add(page.dataoffsets, page.databytecounts).max())
        except Exception:  # a damaged header raises errors of many types
            return True
        if data_end > file.seek(0, os.SEEK_END):
            return True
        if page.compression not in _DEFLATE or not data_end:
            return False
        file.seek(data_end - _CHECKSUM_BYTES)
        return not any(file.read(_CHECKSUM_BYTES))
