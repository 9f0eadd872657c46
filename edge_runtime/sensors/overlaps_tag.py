"""A flight's overlaps as a tag of its reflectance file, from which any model's repeatability can be computed."""

import base64
from collections.abc import Sequence
from typing import Literal

import numpy as np
from isal import isal_zlib
from pydantic import Field, NonNegativeFloat, PositiveInt, ValidationError

from edge_runtime.core.errors import InputError
from edge_runtime.core.scene import OverlapObservations
from edge_runtime.core.strict_model import StrictModel, format_validation_error

OVERLAPS_TAG = "SPADMAP_OVERLAPS"
_MAX_VALUE_COUNT = 50_000_000
_ITEM_BYTES = 4
# Reflectance is rounded to 16 significant bits, a relative error of at most 1.5e-5, so its lowest byte is zero.
_ROUNDING_OFFSET = np.uint32(0x80)
_SIGNIFICANT_BITS_MASK = np.uint32(0xFFFFFF00)


class _StoredOverlaps(StrictModel):
    """The tag's JSON. `cells` is int32 (observation), and `reflectance` is float32 (2, band, observation).

    The first axis of `reflectance` is uncorrected, then corrected. Both arrays are encoded by `_encode_array`.
    """

    format: Literal[1] = 1
    band_count: PositiveInt
    look_count: int = Field(ge=1, le=_MAX_VALUE_COUNT)
    cell_metres: NonNegativeFloat
    cells: str
    reflectance: str


def build_overlap_tags(overlaps: OverlapObservations | None, band_order: Sequence[int]) -> dict[str, str]:
    """Return the tag that stores `overlaps` for a file whose bands are the scene's `band_order`, or no tag."""
    if overlaps is None or not len(overlaps.cell_indices):
        return {}
    reflectance = np.array([overlaps.uncorrected, overlaps.corrected], "<f4")[:, band_order]
    rounded_bits = (reflectance.view("<u4") + _ROUNDING_OFFSET) & _SIGNIFICANT_BITS_MASK
    record = _StoredOverlaps(
        band_count=len(band_order),
        look_count=len(overlaps.cell_indices),
        cell_metres=overlaps.cell_metres,
        cells=_encode_array(overlaps.cell_indices.astype("<i4")),
        reflectance=_encode_array(rounded_bits),
    )
    return {OVERLAPS_TAG: record.model_dump_json()}


def parse_overlaps(text: str, band_indices: Sequence[int]) -> OverlapObservations:
    """Return the overlaps in the tag's `text`, at the file's zero-based `band_indices`.

    Raises
    ------
    InputError
        If the tag is damaged, or lacks one of the bands.
    """
    try:
        record = _StoredOverlaps.model_validate_json(text)
        cells = _decode_array(record.cells, "<i4", record.look_count)
        values = _decode_array(record.reflectance, "<f4", 2 * record.band_count * record.look_count)
        uncorrected, corrected = values.reshape(2, record.band_count, -1)[:, band_indices].astype(float)
    except (ValueError, IndexError, isal_zlib.error) as error:  # type: ignore[misc]  # the stub mistypes it
        problem = format_validation_error(error) if isinstance(error, ValidationError) else error
        raise InputError(f"invalid {OVERLAPS_TAG} tag ({problem}); calibrate the captures again") from None
    return OverlapObservations(cells, uncorrected, corrected, record.cell_metres)


def _encode_array(values: np.ndarray) -> str:
    """Group the bytes of 4-byte items by significance, compress them with zlib, and encode them as base64."""
    shuffled = values.ravel().view(np.uint8).reshape(-1, _ITEM_BYTES).T
    return base64.b64encode(isal_zlib.compress(shuffled.tobytes())).decode()


def _decode_array(text: str, dtype: str, count: int) -> np.ndarray:
    if count > _MAX_VALUE_COUNT:
        raise ValueError(f"{count:,} values exceed the limit of {_MAX_VALUE_COUNT:,}")
    byte_count = count * _ITEM_BYTES
    decompressor = isal_zlib.decompressobj()
    data = decompressor.decompress(base64.b64decode(text, validate=True), byte_count + 1)
    if len(data) != byte_count or not decompressor.eof:
        raise ValueError(f"expected a complete stream of {byte_count} bytes, got {len(data)} bytes")
    return np.frombuffer(data, np.uint8).reshape(_ITEM_BYTES, count).T.ravel().view(dtype)
