"""Detection of the columns that distinguish the rows of one plot, such as a trait, a day or a growth stage.

The thresholds were chosen by reasoning about SPAD meters, and were not fitted to data.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from edge_runtime.field.meter_columns import find_spad_columns, is_numeric_column, parse_numbers
from edge_runtime.io.tables.cell_parsing import MISSING_VALUE_TOKENS
from edge_runtime.io.tables.text_table import TextTable, normalise_label, normalise_name_without_unit
from edge_runtime.model.traits import detect_trait
from trainer.samples.long_tables import VALUE_COLUMN_NAMES, LongLayout
from trainer.samples.timestamps import TIME_OF_DAY_PATTERN, parse_day_ordinals

# Leaves 1 and 2 look the same in a table as visits 1 and 2, unless the readings differ. These names mark sessions.
_SESSION_NAME = re.compile(
    r"(?:image|sampling|flight|growth)?"
    r"(?:date|day|stage|flight|visit|scan|campaign|week|month|year|season|timepoint|bbch|zadoks|feekes)(?:no|number|id)?"
)
# A counter with such a column name or prefix numbers replicates.
_SAMPLE_NAME = re.compile(
    r"(?:leaf|plant|tree|vine|rep|replicate|(?:sub)?sample|reading|record|point|number)(?:no|number|id|#)?"
)
_SAMPLE_NUMBER = re.compile(r"\d+|[ivx]+")  # the numbers of selected samples, such as plants 3, 5 and 7
_SAMPLE_PREFIXES = ("", "#", "l")  # T1, V1 and R1 may be time points or growth stages
# Any labels in a column with such a name are replicates.
_REPLICATE_NAME = re.compile(
    r"(?:rep|replicate|person|operator|observer|technician|scorer|rater|collector|assessor|initials"
    r"|(?:measured|recorded|collected|read)by)(?:no|number|id|name|#)?"
)
# Any labels in a column with such a name are replicates, unless the readings differ between them.
_SUBSAMPLE_NAME = re.compile(r"(?:row|side|quadrant|meter|device)(?:no|number|id|#)?")
# Recurring labels in a column with such a name are sites, treatments or sessions, however small their effect is.
_FACTOR_NAME = re.compile(
    r"(?:trial|experiment|study|site|location|field|farm|environment|block"
    r"|treatment|trt|genotype|variety|cultivar|entry|subplot|n?(?:level|rate|dose)"
    r"|round|session|occasion|time|harvest|cut|[dw]a[pst])(?:no|number|id|name|code|#)?"
)

# Under an unknown column name, only the readings distinguish visits from leaves. As a fraction of the plot's
# mean this is about 4.5 SPAD, more than is usual between successive leaves of a plant.
_MIN_COUNTER_EFFECT = 0.11
_MAX_P_VALUE = 1e-4  # an unrelated column passes once in 10,000 tables
_MIN_COVERAGE_FRACTION = 0.5  # of the plot-by-level combinations; a factor's levels recur from plot to plot
_MIN_COUNTER_FRACTION = 0.75  # of the plots, because a discarded reading leaves a gap in the count

RowGroup = list[int]
Levels = Sequence[Hashable | None]  # for each row; None is a missing value


@dataclass(frozen=True)
class Factor:
    """A column that distinguishes rows. `effect` is as in `_Contrast`, and None for traits and sessions."""

    column_index: int
    effect: float | None = None


@dataclass(frozen=True)
class _Candidate:
    """A column of labels that may be a factor, with its normalised name and cells."""

    column_name: str
    labels: list[str | None]


def split_by_factors(
    raw_table: TextTable,
    groups: list[RowGroup],
    layout: LongLayout | None,
    reading_columns: Sequence[int] | None = None,
) -> tuple[list[RowGroup], list[Factor]]:
    """Split groups of rows until each contains only replicates.

    Rows are split by a long table's trait, by the day in any column of dates, and by any column of labels whose
    levels recur across the groups, unless they count replicates or are assigned as if at random. The order of rows and
    columns is no evidence.

    Parameters
    ----------
    raw_table : TextTable
        The readings.
    groups : list of list of int
        The row indices of each plot.
    layout : LongLayout or None
        The layout of `raw_table`, if it is a long table.
    reading_columns : sequence of int, optional
        The columns of readings. By default they are found by name, or else by content.

    Returns
    -------
    groups : list of list of int
    factors : list of Factor
        The columns that split at least one group.
    """
    if reading_columns is None:
        reading_columns = find_reading_columns(raw_table, groups, layout)
    columns = sorted(set(range(len(raw_table.header))) - set(reading_columns), key=raw_table.header.__getitem__)
    factors = []
    candidates = {}
    for column in columns:
        texts = raw_table.get_texts(column)
        column_name = normalise_name_without_unit(raw_table.header[column])
        labels = _normalise_labels(texts)
        if layout and column == layout.trait_column:
            trait_by_row = {row: name for name, rows in layout.rows_by_trait.items() for row in rows}
            # A row with no trait has a level of its own, because it may be of any trait.
            levels: Levels | None = [trait_by_row.get(row, row) for row in range(len(texts))]
        else:
            levels = _find_session_levels(texts, column_name, len(groups))
        if levels is None:
            # A column such as SPAD_420_intensity is a meter's own measurement.
            is_measurement = is_numeric_column(texts) and detect_trait(raw_table.header[column])
            if not is_measurement and _can_be_labels(texts) and not _REPLICATE_NAME.fullmatch(column_name):
                candidates[column] = _Candidate(column_name, labels)
        elif len(subgroups := _split_groups(groups, levels)) > len(groups):
            groups = subgroups
            factors.append(Factor(column))
    readings = [parse_numbers(raw_table.get_texts(column)) for column in reading_columns]
    # The strongest factor goes first, because a counter may only appear to matter through it.
    while effects := _find_effects(candidates, groups, readings):
        column = max(effects, key=effects.__getitem__)
        groups = _split_groups(groups, candidates.pop(column).labels)
        factors.append(Factor(column, effects[column]))
    return groups, factors


def is_counter(texts: Sequence[str], groups: Collection[RowGroup]) -> bool:
    """Return whether `texts` count from 0, 1 or A, over the table or within each group, as 1, 2, 3 or L1, L2 do."""
    labels = _normalise_labels(texts)
    matches = {label: re.fullmatch(r"(\D*)(\d{1,9})|(|.*[\W_])([a-z])", label) for label in labels if label}
    if len({match and (match[1] or match[3] or "") for match in matches.values()}) != 1:
        return False
    ordinals = {
        label: int(match[2]) if match[2] else ord(match[4]) - ord("a") + 1 for label, match in matches.items() if match
    }
    if not ordinals:
        return False
    first_ordinal = min(ordinals.values())
    if first_ordinal > 1:
        return False
    if len(ordinals) == len(texts):
        return max(ordinals.values()) <= 2 * len(texts)
    counts = [{ordinals[label] for row in group if (label := labels[row])} for group in groups]
    is_consecutive = [
        count == set(range(first_ordinal, first_ordinal + len(count))) for count in counts if len(count) > 1
    ]
    return bool(is_consecutive) and np.mean(is_consecutive).item() >= _MIN_COUNTER_FRACTION


def _normalise_labels(texts: Sequence[str]) -> list[str | None]:
    # "None" is a common name for a control treatment.
    return [None if text.lower() in MISSING_VALUE_TOKENS - {"none"} else normalise_label(text) for text in texts]


def _find_session_levels(texts: Sequence[str], column_name: str, group_count: int) -> Levels | None:
    """Return each row's day, stage or scan, or None if neither dates nor `column_name` mark such a column."""
    levels = parse_day_ordinals(texts) or (_normalise_labels(texts) if _SESSION_NAME.fullmatch(column_name) else None)
    non_missing_levels = [level for level in levels or () if level is not None]
    if levels and 1 < len(set(non_missing_levels)) == len(non_missing_levels) < group_count / 2:
        # Each day is written once, above its rows. The order of rows is no evidence, so none are averaged.
        return range(len(texts))
    return levels


def _can_be_labels(texts: Sequence[str]) -> bool:
    """Return False for times of day and for fractional numbers, which differ between replicates too."""
    if is_numeric_column(texts):
        return not np.nan_to_num(parse_numbers(texts) % 1).any()
    return 2 * sum(bool(TIME_OF_DAY_PATTERN.match(text)) for text in texts) <= sum(map(bool, texts))


def find_reading_columns(raw_table: TextTable, groups: Sequence[RowGroup], layout: LongLayout | None) -> list[int]:
    """Return the indices of the columns of readings.

    They are the columns named for a pigment, or else the numeric columns that vary within `groups` and are not a
    counter, a date or a design factor.
    """
    if layout:
        return [layout.value_column]
    numeric_columns = [
        column for column in range(len(raw_table.header)) if is_numeric_column(raw_table.get_texts(column))
    ]
    named_columns = find_spad_columns(raw_table) or [
        column for column in numeric_columns if detect_trait(raw_table.header[column])
    ]
    if named_columns:
        return named_columns
    columns = []
    for column in numeric_columns:
        texts = raw_table.get_texts(column)
        if is_counter(texts, groups) or _SESSION_NAME.fullmatch(normalise_name_without_unit(raw_table.header[column])):
            continue
        labels = _normalise_labels(texts)
        is_design = _can_be_labels(texts) and _is_complete_design(labels, groups)
        is_varying = len(_split_groups(groups, labels)) > len(groups)
        if is_varying and not is_design and parse_day_ordinals(texts) is None:
            columns.append(column)
    value_columns = [
        column for column in columns if normalise_name_without_unit(raw_table.header[column]) in VALUE_COLUMN_NAMES
    ]
    return value_columns or columns


def _split_groups(groups: Sequence[RowGroup], levels: Levels) -> list[RowGroup]:
    """Split each group that has several levels. Its rows with no level then stay single."""
    subgroups = []
    for group in groups:
        rows_by_level: dict[Hashable, RowGroup] = {}
        for row in group:
            rows_by_level.setdefault(levels[row], []).append(row)
        single_rows = [[row] for row in rows_by_level.pop(None, [])]
        subgroups += [*rows_by_level.values(), *single_rows] if len(rows_by_level) > 1 else [group]
    return subgroups


def _measure_coverage(levels: Levels, groups: Sequence[RowGroup]) -> float:
    """Return the fraction of group-by-level combinations that occur, among the groups with several levels."""
    all_level_sets = ({levels[row] for row in group} - {None} for group in groups)
    level_sets = [level_set for level_set in all_level_sets if len(level_set) > 1]
    if len(level_sets) < 2:
        return 0.0
    return sum(map(len, level_sets)) / (len(level_sets) * len(set().union(*level_sets)))


def _is_complete_design(levels: Levels, groups: Sequence[RowGroup]) -> bool:
    """Return whether every group of several rows has every level."""
    groups = [group for group in groups if len(group) > 1]
    return _measure_coverage(levels, groups) == 1 and all(len({levels[row] for row in group}) > 1 for group in groups)


def _is_balanced(levels: Levels, groups: Sequence[RowGroup]) -> bool:
    """Return whether the groups repeat one count of rows per level, as a design does and a random column does not."""
    profiles = [Counter(levels[row] for row in group if levels[row] is not None) for group in groups]
    frequencies = Counter(frozenset(profile.items()) for profile in profiles if len(profile) > 1)
    max_frequency = max(frequencies.values(), default=0)
    if max_frequency < 2:
        return False
    if max_frequency == sum(profile.total() > 1 for profile in profiles):
        return True
    level_counts = Counter(levels[row] for group in groups for row in group if levels[row] is not None)
    for items, frequency in frequencies.items():
        row_count = sum(count for _, count in items)
        # The multinomial probability of this profile, if levels were assigned to rows at random.
        log_probability = math.lgamma(row_count + 1) + sum(
            count * math.log(level_counts[level] / level_counts.total()) - math.lgamma(count + 1)
            for level, count in items
        )
        trial_count = sum(profile.total() == row_count for profile in profiles)
        if special.bdtrc(frequency - 1, trial_count, math.exp(log_probability)) < _MAX_P_VALUE:
            return True
    return False


def _has_sample_prefix(labels: Sequence[str | None]) -> bool:
    """Return True for counts such as 1, A, L1 or leaf 1, and False for T1 or V1."""
    prefixes = {re.sub(r"[\s_-]*(?:\d+|[a-z])$", "", label) for label in labels if label}
    return all(prefix in _SAMPLE_PREFIXES or _SAMPLE_NAME.fullmatch(prefix) for prefix in prefixes)


def _is_subsample(candidate: _Candidate, is_counting: bool) -> bool:
    """Return whether `candidate` labels samples of one plot, so that only a large effect makes it a factor."""
    if _SUBSAMPLE_NAME.fullmatch(candidate.column_name):
        return True
    if _SAMPLE_NAME.fullmatch(candidate.column_name):
        return all(_SAMPLE_NUMBER.fullmatch(label) for label in candidate.labels if label)
    return is_counting and _has_sample_prefix(candidate.labels)


def _find_effects(
    candidates: dict[int, _Candidate], groups: Sequence[RowGroup], readings: Sequence[np.ndarray]
) -> dict[int, float]:
    """Return the effect on the readings of each candidate column that is a factor, by column index."""
    effects = {}
    for column, candidate in candidates.items():
        labels = candidate.labels
        is_counting = is_counter([label or "" for label in labels], groups)
        if _measure_coverage(labels, groups) < _MIN_COVERAGE_FRACTION:
            continue
        if is_counting and _SAMPLE_NAME.fullmatch(candidate.column_name):
            continue
        contrasts = [contrast for values in readings if (contrast := _compare_levels(labels, groups, values))]
        significant_effects = [contrast.effect for contrast in contrasts if contrast.p_value < _MAX_P_VALUE]
        if _FACTOR_NAME.fullmatch(candidate.column_name):
            is_factor = True
        elif _is_subsample(candidate, is_counting):
            is_factor = max(significant_effects, default=0.0) > _MIN_COUNTER_EFFECT
        else:
            is_factor = bool(significant_effects) or _is_balanced(labels, groups)
        if is_factor:
            effects[column] = max((contrast.effect for contrast in contrasts), default=0.0)
    return effects


@dataclass(frozen=True)
class _Contrast:
    """How one column of readings differs between the levels of a factor, within plots."""

    effect: float  # the largest gap between the levels' sorted means, as a fraction of the plot's mean
    p_value: float


def _compare_levels(levels: Levels, groups: Sequence[RowGroup], values: np.ndarray) -> _Contrast | None:
    """Return a one-way analysis of variance of the readings' relative deviations from their group's mean."""
    deviations: dict[Hashable, list[float]] = {}
    group_means = []
    for group in groups:
        rows = [row for row in group if levels[row] is not None and np.isfinite(values[row])]
        subgroups = _split_groups([rows], levels)
        if len(subgroups) < 2:
            continue
        scale = np.abs(values[rows]).mean()
        if not scale:
            continue
        group_means.append(values[rows].mean())
        for subgroup in subgroups:
            deviations.setdefault(levels[subgroup[0]], []).append((values[subgroup].mean() - group_means[-1]) / scale)
    if len(group_means) < 2:
        return None
    samples = [np.array(sample) for sample in deviations.values()]
    between_sum_of_squares = sum(len(sample) * sample.mean() ** 2 for sample in samples)
    within_sum_of_squares = sum(len(sample) * sample.var() for sample in samples)
    total_dof = sum(map(len, samples)) - len(group_means)
    within_dof = total_dof - (len(samples) - 1)
    p_value = 1.0
    if within_dof > 0 and between_sum_of_squares > 0:
        # The survival function of F, in a form that allows `within_sum_of_squares` to be 0.
        p_value = special.betainc(
            within_dof / 2,
            (len(samples) - 1) / 2,
            within_sum_of_squares / (within_sum_of_squares + between_sum_of_squares),
        )
    effect = np.diff(np.sort([sample.mean() for sample in samples])).max()
    return _Contrast(round(float(effect), 9), p_value)
