"""Fits a card's scope: the days and fields of the readings, and the error to expect on others. See docs/trust.md."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from datetime import date

import numpy as np

from edge_runtime.core.errors import InputError
from edge_runtime.model.applicability import InputConditions
from edge_runtime.model.scope import (
    MAX_POSITION_COUNT,
    SCOPE_REVISION,
    Bounds,
    Position,
    SamplingSession,
    Scope,
    add_to_fields,
    is_same_field,
)
from trainer.folds import Split, make_k_fold_splits
from trainer.uncertainty import compute_conformal_quantile

# As a fraction of the mean reading: what the interval needed on the next date of a wheat season, for a one-date model.
OTHER_DAY_ERROR_FRACTION = 0.3
MAX_SESSION_COUNT = 1000
_MIN_TESTED_FOLDS = 3  # with fewer, the measured error is at least the default
_MAX_FOLDS = 8
_MIN_TRAINING_ROWS = 8
_MIN_ROWS_PER_NAME = 2  # on average; a column with fewer names plants and not fields
_POSITION_STEP_DEGREES = 1e-6  # about 0.1 m, as `extract` writes them
# With more rows to a position, on one field and day, the table states the position of a field and not of its plants.
_MAX_ROWS_PER_POSITION = 10
_MIN_POSITION_COUNT = 3


_FieldKey = Bounds | str | None  # a located field's bounding box, or the name of a field with no position


@dataclass(frozen=True)
class SessionAssignment:
    """The sampling session of each training row. A session is one field on one day.

    Attributes
    ----------
    conditions : sequence of InputConditions
        Each row's conditions, with the day of its image and the name of its field.
    field_keys : sequence
        Each row's field.
    session_indices : ndarray of shape (row,)
        Each row's session, from 0.
    """

    conditions: Sequence[InputConditions]
    field_keys: Sequence[_FieldKey]
    session_indices: np.ndarray

    @classmethod
    def from_conditions(cls, conditions: Sequence[InputConditions]) -> SessionAssignment:
        """Divide the rows into fields and days that a map can distinguish. See `edge_runtime.model.scope`."""
        conditions = _unify_image_days(_drop_plant_names(conditions))
        field_keys = _assign_fields(conditions)
        session_indices = _encode_keys(
            [(key, row.day or row.image_fingerprint) for key, row in zip(field_keys, conditions, strict=True)]
        )
        _check_session_count(session_indices.max() + 1)
        return cls(conditions, field_keys, session_indices)

    def fit_scope(
        self,
        readings: np.ndarray,
        half_width: float,
        predict_split: Callable[[Split], np.ndarray],
        offsets: np.ndarray | None = None,
    ) -> Scope:
        """Record the sessions, and measure the error on held-out days and fields.

        Parameters
        ----------
        readings : ndarray of shape (row,)
            The target values.
        half_width : float
            That of the usual 90 % interval, in the readings' unit.
        predict_split : callable
            Fits a split's training rows, and returns the predictions for its test rows.
        offsets : ndarray of shape (session,), optional
            What is added to the predictions in each session. The default is 0.

        Returns
        -------
        Scope
        """
        default_excess = OTHER_DAY_ERROR_FRACTION * float(np.abs(readings).mean())

        def measure_excess_error(keys: Sequence[Hashable]) -> float | None:
            splits = _hold_out_keys(keys)
            if len(splits) < 2:
                return None
            errors = np.concatenate([predict_split((train, test)) - readings[test] for train, test in splits])
            excess = np.sqrt(max(compute_conformal_quantile(np.abs(errors)) ** 2 - half_width**2, 0))
            return float(excess if len(splits) >= _MIN_TESTED_FOLDS else max(excess, default_excess))

        has_days = any(row.day for row in self.conditions)
        other_day_excess = measure_excess_error(
            [row.day if has_days else row.image_fingerprint for row in self.conditions]
        )
        panels = {row.panel for row in self.conditions}
        offsets = np.zeros(self.session_indices.max() + 1) if offsets is None else offsets
        return Scope(
            occasions=self._list_sessions(offsets),
            other_day=default_excess if other_day_excess is None else other_day_excess,
            other_field=measure_excess_error(self._list_distinct_fields()),
            days_tested=other_day_excess is not None,
            panel=panels.pop() if len(panels) == 1 else None,
            positions=self._collect_positions(),
            revision=SCOPE_REVISION,
        )

    def _list_distinct_fields(self) -> list[_FieldKey]:
        """Return each row's field, or None for a name that may be that of a located field."""
        names = _collect_names(self.conditions, self.field_keys)
        has_unnamed_position = any(isinstance(key, tuple) and not names[key] for key in self.field_keys)
        located_names = {name for key in names if isinstance(key, tuple) for name in names[key]}
        return [
            None if isinstance(key, str) and (has_unnamed_position or key in located_names) else key
            for key in self.field_keys
        ]

    def _collect_positions(self) -> tuple[Position, ...]:
        """Return the distinct positions of the readings, or none unless the table locates every reading.

        Beyond `MAX_POSITION_COUNT`, one reading stands for each square of a coarser grid.
        """
        points = np.array([row.bounds[:2] for row in self.conditions if row.bounds])
        if len(points) < len(self.conditions):
            return ()
        distinct_count = len(np.unique(np.column_stack([points, self.session_indices]), axis=0))
        points = np.unique(points, axis=0)
        if len(points) < _MIN_POSITION_COUNT or len(self.conditions) > _MAX_ROWS_PER_POSITION * distinct_count:
            return ()
        step_degrees = _POSITION_STEP_DEGREES
        while len(points) > MAX_POSITION_COUNT:
            step_degrees *= 2
            points = points[np.unique(points // step_degrees, axis=0, return_index=True)[1]]
        return tuple((longitude, latitude) for longitude, latitude in points.tolist())

    def _list_sessions(self, offsets: np.ndarray) -> tuple[SamplingSession, ...]:
        names = _collect_names(self.conditions, self.field_keys)
        sessions = []
        for session_index, offset in enumerate(offsets):
            indices = np.flatnonzero(self.session_indices == session_index).tolist()
            rows = [self.conditions[index] for index in indices]
            key = self.field_keys[indices[0]]
            sessions.append(
                SamplingSession(
                    day=rows[0].day,
                    field=min(names[key]) if len(names[key]) == 1 else None,
                    bounds=key if isinstance(key, tuple) else None,
                    images=tuple(sorted({row.image_fingerprint for row in rows if row.image_fingerprint})),
                    readings=len(rows),
                    offset=offset,
                )
            )
        return tuple(sessions)


def _drop_plant_names(conditions: Sequence[InputConditions]) -> Sequence[InputConditions]:
    """Remove the field names if they hardly repeat, as in a column `location` with values such as `row 3, tree 5`."""
    counts = Counter(row.field for row in conditions if row.field)
    if counts.total() >= _MIN_ROWS_PER_NAME * len(counts):
        return conditions
    return [row._replace(field=None) for row in conditions]


def _unify_image_days(conditions: Sequence[InputConditions]) -> list[InputConditions]:
    """Give all rows of one image the earliest of their days, since a map of that image has only one."""
    days: dict[str | None, date] = {}
    for row in conditions:
        if row.image_fingerprint and row.day:
            days[row.image_fingerprint] = min(row.day, days.get(row.image_fingerprint, row.day))
    return [row._replace(day=days.get(row.image_fingerprint, row.day)) for row in conditions]


def _assign_fields(conditions: Sequence[InputConditions]) -> list[_FieldKey]:
    """Return each row's field: by its position, else by its name, else the only field that there is."""
    positions = sorted({row.bounds for row in conditions if row.bounds})
    boxes: list[Bounds] = []
    for position in positions:
        boxes = add_to_fields(boxes, position)
        _check_session_count(len(boxes))
    box_by_position = {position: next(box for box in boxes if is_same_field(box, position)) for position in positions}
    boxes_by_name = defaultdict(set)
    for row in conditions:
        if row.bounds and row.field:
            boxes_by_name[row.field].add(box_by_position[row.bounds])
    named_boxes: dict[str | None, Bounds] = {
        name: min(name_boxes) for name, name_boxes in boxes_by_name.items() if len(name_boxes) == 1
    }
    keys = [box_by_position[row.bounds] if row.bounds else named_boxes.get(row.field, row.field) for row in conditions]
    stated_keys = set(keys) - {None}
    return [stated_keys.pop()] * len(keys) if len(stated_keys) == 1 else keys


def _collect_names(conditions: Sequence[InputConditions], field_keys: Sequence[_FieldKey]) -> dict[_FieldKey, set[str]]:
    """Return the names that each field's rows state."""
    names: dict[_FieldKey, set[str]] = {key: set() for key in field_keys}
    for row, key in zip(conditions, field_keys, strict=True):
        if row.field:
            names[key].add(row.field)
    return names


def _hold_out_keys(keys: Sequence[Hashable]) -> list[Split]:
    """Return splits that each hold out some days or fields. A row whose key is None is no evidence, and only trains."""
    keyed_rows = np.flatnonzero([key is not None for key in keys])
    codes = _encode_keys([keys[row] for row in keyed_rows.tolist()])
    if not codes.any():
        return []
    tests = [keyed_rows[test] for _, test in make_k_fold_splits(codes, _MAX_FOLDS, 0)]
    splits = [(np.setdiff1d(np.arange(len(keys)), test), test) for test in tests]
    return [(train, test) for train, test in splits if len(train) >= _MIN_TRAINING_ROWS]


def _check_session_count(session_count: int) -> None:
    if session_count > MAX_SESSION_COUNT:
        raise InputError(f"the readings are of over {MAX_SESSION_COUNT} fields and days, which is the limit")


def _encode_keys(keys: Sequence[Hashable]) -> np.ndarray:
    """Return a code from 0 for each key, in order of first occurrence."""
    codes: dict[Hashable, int] = {}
    return np.array([codes.setdefault(key, len(codes)) for key in keys], int)
