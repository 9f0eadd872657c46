"""The record of how each row of a sample table was measured, which its pandas frame keeps in `attrs`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from edge_runtime.core.bands import SPECTRUM_MIN_BANDS, Band
from edge_runtime.core.strict_model import StrictModel
from edge_runtime.model.applicability import InputConditions

SAMPLE_RECORD_ATTRIBUTE = "spadmap_rows"


class SampleRecord(StrictModel):
    """The conditions of a table's rows. A row is recognised by its reflectance, since pandas may renumber it.

    Attributes
    ----------
    bands : tuple of Band
        The named bands of the images, with their wavelengths.
    conditions : tuple of InputConditions
        Of each row.
    key_columns : dict of str to tuple of float
        Some band columns by name, with 0 for a missing value.
    """

    bands: tuple[Band, ...]
    conditions: tuple[InputConditions, ...]
    key_columns: dict[str, tuple[float, ...]]

    @classmethod
    def from_frame(
        cls, frame: Any, band_names: Sequence[str], bands: Sequence[Band], conditions: Sequence[InputConditions]
    ) -> SampleRecord:
        """Return the record of `frame`. Its keys are the columns `band_names`, or for a spectrum some of them."""
        key_names = band_names[:: math.ceil(len(band_names) / SPECTRUM_MIN_BANDS) or 1]
        key_columns = dict(zip(key_names, _read_keys(frame, key_names).T.tolist(), strict=True))
        return cls(bands=tuple(bands), conditions=tuple(conditions), key_columns=key_columns)

    @classmethod
    def from_attributes(cls, data: object) -> SampleRecord | None:
        """Return the record that the pandas frame or series `data` has kept, or None."""
        attributes: Mapping[str, Any] = getattr(data, "attrs", {})
        text = attributes.get(SAMPLE_RECORD_ATTRIBUTE)
        return cls.model_validate_json(text) if text else None

    def match_rows(self, data: Any) -> list[frozenset[InputConditions]]:
        """Return the possible conditions of each row of a frame, or of a series that is one row.

        They are those of the table's rows with the same values. A mean or another derived row may be of any row.
        """
        frame = data.to_frame().T if data.ndim == 1 else data
        names = [name for name in self.key_columns if name in frame]
        table_keys = np.array([self.key_columns[name] for name in names], np.float32).reshape(-1, len(self.conditions))
        conditions_by_key: dict[bytes, set[InputConditions]] = {}
        for key, conditions in zip(table_keys.T, self.conditions, strict=True):
            conditions_by_key.setdefault(key.tobytes(), set()).add(conditions)
        matches = {key: frozenset(conditions) for key, conditions in conditions_by_key.items()}
        all_conditions = frozenset(self.conditions)
        return [matches.get(key.tobytes(), all_conditions) for key in _read_keys(frame, names)]


def _read_keys(frame: Any, names: Sequence[str]) -> np.ndarray:
    """Return the columns `names` as finite float32 of shape (row, column)."""
    return np.nan_to_num(frame[list(names)].to_numpy(np.float32, na_value=np.nan))
