"""ASD FieldSpec binary files, versions 1 to 8."""

import re
import struct

import numpy as np

from edge_runtime.core.errors import InputError
from trainer.samples.spectrometers.spectrum import Spectrum

_HEADER_BYTES = 484
_REFERENCE_HEADER = struct.Struct("<hddH")
_REFLECTANCE_TYPE = 1
_METADATA_OFFSET = 186  # bytes to the data type, first wavelength, step, value format and channel count
_JOINS_OFFSET = 444  # bytes to the two wavelengths at which the detectors join


def is_asd(content: bytes) -> bool:
    """Return whether `content` starts with an ASD signature. Old files have suffixes such as .000 instead of .asd."""
    return bool(re.match(rb"ASD|as[2-8]", content))


def read_asd(content: bytes) -> Spectrum:
    """Parse the `content` of an ASD file. Raise InputError if it is damaged or has no white reference."""
    try:
        data_type, first_nm, step_nm, value_format, channel_count = struct.unpack_from(
            "<B4xffB4xH", content, _METADATA_OFFSET
        )
        dtype = np.dtype({0: "<f4", 2: "<f8"}[value_format])
        target = np.frombuffer(content, dtype, channel_count, _HEADER_BYTES).astype(float)
        join_wavelengths = struct.unpack_from("<2f", content, _JOINS_OFFSET)
        reference = None
        if not content.startswith(b"ASD"):
            reference_offset = _HEADER_BYTES + channel_count * dtype.itemsize
            has_reference, _, _, description_length = _REFERENCE_HEADER.unpack_from(content, reference_offset)
            reference_values = np.frombuffer(
                content, dtype, channel_count, reference_offset + _REFERENCE_HEADER.size + description_length
            )
            reference = reference_values if has_reference else None
    except struct.error, ValueError, KeyError:
        raise InputError("the file is truncated or damaged; copy it again") from None
    wavelengths = first_nm + step_nm * np.arange(channel_count)
    if reference is not None:  # the target is then counts, even where the type says reflectance
        with np.errstate(divide="ignore", invalid="ignore"):
            return Spectrum.from_detectors(wavelengths, target / reference, join_wavelengths)
    if data_type == _REFLECTANCE_TYPE and content.startswith(b"ASD"):
        return Spectrum.from_detectors(wavelengths, target, join_wavelengths)
    raise InputError("no white reference was taken for this scan, so it has no reflectance")
