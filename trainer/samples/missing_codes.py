"""Detection of numeric codes for a missing reading, such as 0, -9 or 99, before they enter a mean."""

from collections.abc import Sequence

import numpy as np

from edge_runtime.core.errors import InputError

_HIGH_CODES = (99, 99.9, 199.9, 999, 9999)  # conventional codes, and the limit of a SPAD-502's display
# The difference between a code and the nearest comparable reading, as a fraction of the median reading. That is about
# 10 SPAD. It is a design choice, not a measurement.
_MIN_RELATIVE_DIFFERENCE = 0.25


def check_missing_codes(
    values: np.ndarray, groups: Sequence[Sequence[int]], line_numbers: Sequence[int], source: str
) -> None:
    """Raise if a reading has the value of a missing-value code, and is far from its replicates.

    Parameters
    ----------
    values : ndarray of shape (reading,)
        The readings of one trait, with NaN for missing ones.
    groups : sequence of sequence of int
        The indices of each set of replicates. A set that contains only codes is compared with all of `values`.
    line_numbers : sequence of int
        The line of each reading.
    source : str
        The file and the column, for the message.
    """
    is_code = (values <= 0) | np.isin(values, _HIGH_CODES)
    is_reading = np.isfinite(values) & ~is_code
    if not is_code.any() or not is_reading.any():
        return
    readings = values[is_reading]
    is_code &= (values <= 0) | (values > readings.max())
    min_difference = _MIN_RELATIVE_DIFFERENCE * np.median(readings)
    for group in groups:
        replicates = values[[index for index in group if is_reading[index]]]
        references = replicates if len(replicates) else readings
        for index in (index for index in group if is_code[index]):
            nearest = references[np.abs(references - values[index]).argmin()]
            is_count = values[index] == 0 and nearest == 1
            if abs(nearest - values[index]) > min_difference and not is_count:
                raise InputError(
                    f"{source}, line {line_numbers[index]}: {values[index]:g} looks like a code for a missing "
                    f"reading, as the nearest comparable reading is {nearest:g}; empty the cell, or correct it "
                    "(write a true zero as 0.01)"
                )
