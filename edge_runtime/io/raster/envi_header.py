"""A parser of ENVI headers that tolerates the deviations of real instruments."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edge_runtime.core.bands import Band, parse_band
from edge_runtime.core.errors import InputError

MAX_BYTES = 2_000_000
MAX_BANDS = 5000

_DTYPE_BY_CODE = {1: "u1", 2: "i2", 3: "i4", 4: "f4", 5: "f8", 12: "u2", 13: "u4", 14: "i8", 15: "u8"}
_EXPOSURE_KEYS = ("tint", "exposure (ms)", "shutter", "integration time", "exposure time", "exposure")
_MAX_MICROMETRE_WAVELENGTH = 20  # wavelengths that are all smaller are in micrometres
_MIN_WAVELENGTH_NM = 100
_MAX_WAVELENGTH_NM = 1e6
_SENSOR_BOUNDARY_NM = 970  # approximately where the two sensors of a dual-sensor instrument meet


@dataclass(frozen=True)
class EnviHeader:
    """The entries of an ENVI header, by lower-case key. Methods and properties raise `InputError` for invalid ones.

    Exposure settings in comments, where Headwall writes them, are entries too.
    """

    entries: dict[str, str]

    def parse_integer(self, key: str, default: int | None = None) -> int:
        """Return the non-negative integer under `key`. Without `default`, the key is required."""
        text = self.entries.get(key) or default
        if text is None or not re.fullmatch(r"\d{1,15}", str(text)):
            raise InputError(f"the header's {key!r} is {'missing' if text is None else 'not a whole number'}")
        return int(text)

    def parse_floats(self, key: str, expected_count: int) -> np.ndarray | None:
        """Return the numbers under `key`, or None if there are none.

        `expected_count` serves only to recognise decimal commas, and is not enforced.
        """
        text = self.entries.get(key, "").strip(" ,\n")
        parts = re.split(r"[,\s]+", text)
        # With decimal commas, only a space separates two values.
        if len(parts) != expected_count and "." not in text and len(text.split()) == expected_count:
            parts = [part.rstrip(",").replace(",", ".") for part in text.split()]
        try:
            return np.array(parts, float) if text else None
        except ValueError:
            raise InputError(f"the header's {key!r} is not a list of numbers") from None

    def parse_float(self, key: str) -> float | None:
        """Return the first number under `key`, or None."""
        numbers = self.parse_floats(key, 1)
        return None if numbers is None else float(numbers[0])

    def parse_band_values(self, key: str) -> np.ndarray | None:
        """Return the numbers under `key`, one for each band, or None."""
        numbers = self.parse_floats(key, self.shape[0]) if key in self.entries else None
        if numbers is not None and len(numbers) != self.shape[0]:
            raise InputError(f"the header has {len(numbers)} values of {key!r} for {self.shape[0]} bands")
        return numbers

    @property
    def shape(self) -> tuple[int, int, int]:
        """The numbers of bands, lines and samples."""
        band_count = self.parse_integer("bands")
        line_count = self.parse_integer("lines")
        sample_count = self.parse_integer("samples")
        if min(band_count, line_count, sample_count) < 1 or band_count > MAX_BANDS:
            raise InputError(
                f"the header states {band_count} bands of {sample_count} x {line_count}; "
                f"from 1 to {MAX_BANDS} can be read"
            )
        return band_count, line_count, sample_count

    @property
    def dtype(self) -> np.dtype:
        """The type and byte order of the data file's values."""
        type_code = self.parse_integer("data type")
        if type_code not in _DTYPE_BY_CODE:
            raise InputError(f"the header's data type {type_code} is complex or unknown")
        byte_order = ">" if self.parse_integer("byte order", 0) else "<"
        return np.dtype(byte_order + _DTYPE_BY_CODE[type_code])

    @property
    def interleave(self) -> str:
        """The data file's axis order: "bil", "bip" or "bsq"."""
        interleave = self.entries.get("interleave", "").lower()
        if interleave not in ("bil", "bip", "bsq"):
            raise InputError(f"the header's interleave is {interleave or 'missing'}; it must be bil, bip or bsq")
        return interleave

    @property
    def bands(self) -> tuple[Band, ...] | None:
        """The bands from the wavelengths, or else from the band names. None if neither identifies them all."""
        wavelengths = self.parse_band_values("wavelength")
        if wavelengths is None:
            named_bands = tuple(filter(None, map(parse_band, self.entries.get("band names", "").split(","))))
            return named_bands if len(named_bands) == self.shape[0] else None
        unit = self.entries.get("wavelength units", "")
        if unit.lower() in ("wavenumber", "ghz", "mhz", "index"):
            raise InputError(f"the header's wavelength units are {unit}; give them in nanometres")
        # The unit is inferred from the magnitude, since the stated unit is often absent or "Unknown".
        nm_per_unit = 1000 if wavelengths.max() < _MAX_MICROMETRE_WAVELENGTH else 1
        if not (wavelengths.min() * nm_per_unit >= _MIN_WAVELENGTH_NM and wavelengths.max() < _MAX_WAVELENGTH_NM):
            raise InputError("the header's wavelengths are neither nanometres nor micrometres; give them with --bands")
        return tuple(Band(wavelength=round(wavelength * nm_per_unit, 6)) for wavelength in wavelengths.tolist())

    def parse_linear_scaling(self, key_prefix: str) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the bands' (gains, offsets) for the `key_prefix` "data" or "data reflectance".

        Return None if they change no value. Gains that are all zero count as absent.
        """
        gains = self.parse_band_values(f"{key_prefix} gain values")
        offsets = self.parse_band_values(f"{key_prefix} offset values")
        if gains is None or not gains.any():
            gains = np.ones(1)
        if offsets is None:
            offsets = np.zeros(1)
        return (gains, offsets) if (gains != 1).any() or offsets.any() else None

    @property
    def exposure(self) -> np.ndarray | None:
        """The exposure time in the instrument's unit, as one value or one per band. None if it is not stated."""
        if "tint1" in self.entries and "tint2" in self.entries:
            first_sensor = self.parse_float("tint1")
            second_sensor = self.parse_float("tint2")
            exposures = [
                first_sensor if band.centre < _SENSOR_BOUNDARY_NM else second_sensor for band in self.bands or ()
            ]
            return np.array(exposures or [first_sensor], float)
        key = next((key for key in _EXPOSURE_KEYS if re.fullmatch(r"[\d.,\s]+", self.entries.get(key, ""))), "")
        exposure = self.parse_floats(key, 1)
        return exposure if exposure is not None and len(exposure) in (1, self.shape[0]) and exposure.min() > 0 else None


def read_header(path: Path) -> EnviHeader:
    """Parse the ENVI header file `path`. Raise `InputError` if it is too large, truncated or not ENVI."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"the header is over the limit of {MAX_BYTES // 10**6} MB")
    lines = iter(path.read_text("utf-8-sig", errors="replace").strip().splitlines())
    if not next(lines, "").upper().startswith("ENVI"):
        raise InputError("not an ENVI header, which starts with the word ENVI; export the cube as ENVI")
    entries: dict[str, str] = {}
    for line in lines:
        key, equals, value = line.partition("=")
        parts = [value.strip()]
        brace_depth = value.count("{") - value.count("}")
        is_comment = key.lstrip().startswith(";")
        while brace_depth > 0 and parts[0].startswith("{") and not is_comment:
            next_line = next(lines, None)
            if next_line is None:
                raise InputError(f"the header is cut short: the brace after {key.strip()!r} is never closed")
            if not next_line.lstrip().startswith(";") or "}" in next_line:
                parts.append(next_line)
            brace_depth += next_line.count("{") - next_line.count("}")
        name = " ".join(key.lower().lstrip("; ").split())
        if equals and (not is_comment or name in _EXPOSURE_KEYS):
            entries[name] = "\n".join(parts).strip().removeprefix("{").removesuffix("}").strip()
    return EnviHeader(entries)
