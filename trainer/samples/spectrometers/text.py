"""Readers for the SVC .sig and Spectral Evolution .sed text formats."""

import re

import numpy as np

from edge_runtime.core.errors import InputError
from trainer.samples.spectrometers.spectrum import Spectrum

_SED_REFLECTANCE_SCALES = {"reflect. [1.0]": 1, "reflect. %": 100, "tgt./ref. %": 100}


def read_sig(text: str) -> Spectrum:
    """Parse the `text` of an SVC .sig file."""
    header, rows = _split_header(text, r"data=")
    table = _parse_matrix(rows, 4)
    # A reprocessed file has its previous entry appended; the first is current.
    matching = re.search(r"Matching Type:\s*([^,@\]/]*)", header)
    is_matched = matching and not matching[1].lower().startswith("none")
    overlap_match = re.search(r"Overlap: *(?:Preserve|Remove @ *(\d{3,4}) *, *(\d{3,4}))", header)
    join_wavelengths = (
        [float(join) for join in overlap_match.groups() if join] if overlap_match and not is_matched else []
    )
    return Spectrum.from_detectors(
        table[:, 0], table[:, 3] / 100, join_wavelengths, "detectors matched" if is_matched else "detectors not matched"
    )


def read_sed(text: str) -> Spectrum:
    """Parse the `text` of a Spectral Evolution .sed file."""
    header, (header_row, *rows) = _split_header(text, r"Data:")
    column_names = [column_name.strip().lower() for column_name in header_row.strip().split("\t")]
    table = _parse_matrix(rows, len(column_names))
    count_match = re.search(r"^Channels:\s*(\d{1,6})", header, re.MULTILINE)
    if count_match and len(table) < int(count_match[1]):
        raise InputError(f"it has {len(table)} of {count_match[1]} channels, so it is truncated; copy it again")
    wavelengths = table[:, column_names.index("wvl") if "wvl" in column_names else 0]
    for column_name, scale in _SED_REFLECTANCE_SCALES.items():
        if column_name in column_names:
            return Spectrum.from_detectors(wavelengths, table[:, column_names.index(column_name)] / scale)
    target_column, reference_column = (
        next((index for index, column_name in enumerate(column_names) if column_name.endswith(suffix)), None)
        for suffix in ("(target)", "(ref.)")
    )
    if target_column is None or reference_column is None:
        raise InputError("it has no reflectance column, and no reference to compute it from")
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = table[:, target_column] / table[:, reference_column]
    return Spectrum.from_detectors(
        wavelengths, ratio, caution="it has no reflectance column, so target / reference is used instead"
    )


def _split_header(text: str, marker: str) -> tuple[str, list[str]]:
    """Return the text before the line `marker`, and the non-empty lines after it."""
    parts = re.split(rf"^{marker}[ \t]*\r?$", text, maxsplit=1, flags=re.MULTILINE | re.IGNORECASE)
    rows = [line for line in parts[-1].splitlines() if line.strip()]
    if len(parts) < 2 or len(rows) < 2:
        raise InputError(f"it has no rows after {marker!r}, so it is truncated or in another format")
    return parts[0], rows


def _parse_matrix(rows: list[str], column_count: int) -> np.ndarray:
    try:
        # The instrument's computer may write decimal commas.
        return np.array([row.replace(",", ".").split() for row in rows], float).reshape(len(rows), column_count)
    except ValueError:
        raise InputError(f"its rows are not {column_count} numbers each, so it is truncated or damaged") from None
