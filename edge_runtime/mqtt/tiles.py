"""Tile encoding. Each tile is a small standalone GeoTIFF of 16-bit codes."""

import io
import math

import numpy as np
import tifffile
from affine import Affine
from pydantic import Field
from rasterio.io import MemoryFile

from edge_runtime.core.errors import MessageError
from edge_runtime.core.scene import Grid
from edge_runtime.core.strict_model import StrictModel
from edge_runtime.core.windows import Shape, Window
from edge_runtime.io.raster.datasets import open_raster
from edge_runtime.mapping.planes import COVER, ESTIMATE, FLAGS, PLANE_COUNT, UNCERTAINTY, get_plane_labels
from edge_runtime.mapping.summary import Summary

TILE_SIZE = 96  # it fits in one message even if the estimate and its uncertainty do not compress at all
NO_DATA = 65535
_MIN_LEVEL_COUNT = 250  # quantisation levels between the 2nd and 98th percentiles
_UNCERTAINTY_RANGE_FACTOR = 20  # the codes reach this multiple of the summary's uncertainty
_MIN_RELATIVE_RANGE = 1e-2  # of the maximum, for a map that is nearly constant
_MIN_RANGE = 1e-30  # keeps the logarithm finite for a map of zeros
_COVER_STEP = 0.01


class Quantisation(StrictModel):
    """The conversion of a tile's integer codes to values in the map's unit.

    Estimate = offset + step x code, and uncertainty = step x code. Each is within half a step of the device's value.
    """

    offset: float
    step: float = Field(gt=0)

    @classmethod
    def from_summary(cls, summary: Summary) -> Quantisation:
        """Return a quantisation whose step is a power of ten.

        The step gives the range from p02 to p98 at least `_MIN_LEVEL_COUNT` levels, unless the codes would then not
        reach the extremes.
        """
        low = summary.minimum or 0.0
        high = summary.maximum or 0.0
        central_range = (summary.p98 or 0.0) - (summary.p02 or 0.0) or abs(high) or 1.0
        uncertainty_range = _UNCERTAINTY_RANGE_FACTOR * (summary.uncertainty or 0.0)
        full_range = max(high - low, uncertainty_range, abs(high) * _MIN_RELATIVE_RANGE, _MIN_RANGE)
        min_step = full_range / (NO_DATA - 2)
        step = 10.0 ** max(math.floor(math.log10(central_range / _MIN_LEVEL_COUNT)), math.ceil(math.log10(min_step)))
        return cls(offset=math.floor(low / step) * step, step=step)

    @property
    def scales(self) -> np.ndarray:
        """The value of one code in each plane."""
        steps = {ESTIMATE: self.step, UNCERTAINTY: self.step, FLAGS: 1.0, COVER: _COVER_STEP}
        return np.array([steps[band] for band in range(PLANE_COUNT)])

    @property
    def offsets(self) -> np.ndarray:
        """The value of code 0 in each plane."""
        return np.where(np.arange(PLANE_COUNT) == ESTIMATE, self.offset, 0.0)


def encode_tile(planes: np.ndarray, window: Window, grid: Grid, summary: Summary, quantisation: Quantisation) -> bytes:
    """Return the GeoTIFF of `planes`, which have the shape (plane, row, column) and cover `window` of `grid`."""
    codes = np.rint((planes - quantisation.offsets[:, None, None]) / quantisation.scales[:, None, None])
    transform = grid.transform @ Affine.translation(window.left, window.top) if grid.transform else None
    row_count, column_count = window.shape
    creation_options = {"compress": "deflate", "predictor": 2, "interleave": "band", "blockysize": row_count}
    with MemoryFile() as memory_file:
        with open_raster(
            memory_file.name,
            "w",
            driver="GTiff",
            width=column_count,
            height=row_count,
            count=PLANE_COUNT,
            crs=grid.crs,
            transform=transform,
            dtype="uint16",
            nodata=NO_DATA,
            **creation_options,
        ) as tile:
            tile.descriptions, tile.units = get_plane_labels(summary.target, summary.unit)
            tile.scales = quantisation.scales
            tile.offsets = quantisation.offsets
            tile.write(np.where(np.isnan(codes), NO_DATA, codes.clip(0, NO_DATA - 1)).astype(np.uint16))
        return bytes(memory_file.read())


def decode_tile(payload: bytes, shape: Shape, quantisation: Quantisation) -> np.ndarray:
    """Return the float32 planes of a tile of `shape`, with NaN for no data. Raise MessageError if it is invalid.

    GDAL is not used, because it would follow a disguised file's links to other files and hosts.
    """
    try:
        with tifffile.TiffFile(io.BytesIO(payload)) as file:
            page = file.pages.first
            is_valid = page.shape == (PLANE_COUNT, *shape) and page.dtype == np.uint16 and not page.is_tiled
            codes = page.asarray() if is_valid else None
    except Exception as error:  # tifffile raises many exception types for a corrupt file
        raise MessageError("a tile is not a readable TIFF") from error
    if codes is None:
        raise MessageError(
            f"a tile does not have the size and type that the manifest states: expected uint16 of shape {shape}"
        )
    planes = codes * quantisation.scales[:, None, None] + quantisation.offsets[:, None, None]
    return np.where(codes == NO_DATA, np.nan, planes).astype(np.float32)
