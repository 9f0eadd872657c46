"""Opening rasters with rasterio."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import rasterio
from rasterio.errors import CRSError, NotGeoreferencedWarning, RasterioError
from rasterio.io import DatasetReader, DatasetWriter

from edge_runtime.core.errors import InputError
from edge_runtime.core.geodesy import GdalError

_warning_filter_lock = threading.Lock()


def open_raster(*arguments: Any, **options: Any) -> DatasetReader | DatasetWriter:
    """Call `rasterio.open`, and suppress its warning for a raster without a georeference, such as a lab scan."""
    with _warning_filter_lock, warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning):
        return rasterio.open(*arguments, **options)


@contextmanager
def convert_read_errors(path: Path) -> Iterator[None]:
    """Convert the block's GDAL and rasterio errors to an `InputError` that names `path`."""
    try:
        yield
    except (RasterioError, CRSError, GdalError, UnicodeDecodeError) as error:
        raise InputError(f"{path}: the file is damaged or is not a GeoTIFF; copy or export it again") from error
