"""Matches ids that two tables spell differently, such as `P1`, `P01` and `1`, where the mapping is one-to-one."""

import re

from edge_runtime.zones.identifiers import PLOT_NOUNS, POSITION_COLUMN_NAMES, KeyColumn

_PREFIXED_NUMBER = re.compile(r"([^\W\d_]*)[\s_#-]*?0*(\d+)")
_PADDING = re.compile(r"(?<![\d.,])0+(?=\d)")

Spellings = dict[str, str]  # from a column's key to the form in which it is compared


def align_keys(column: KeyColumn, plot_column: KeyColumn, *, is_same_quantity: bool) -> tuple[list[str], list[str]]:
    """Return the keys of both columns in the spelling that matches the most, without merging any ids of one column.

    Parameters
    ----------
    column, plot_column : KeyColumn
        The id columns of the table and of the plots.
    is_same_quantity : bool
        Whether the column names or the user say that the columns correspond. Otherwise a prefix is dropped only if it
        abbreviates a column name, so that the genotype ``G1`` is not the plot ``1``.
    """
    columns = (column, plot_column)
    if column.distinct_keys <= plot_column.distinct_keys:
        return column.keys, plot_column.keys
    candidates = [
        [{key: key for key in key_column.distinct_keys} for key_column in columns],
        [{key: _PADDING.sub("", key) for key in key_column.distinct_keys} for key_column in columns],
        _remove_prefixes(column, plot_column, is_same_quantity),
    ]
    if column.subject == plot_column.subject and column.subject in POSITION_COLUMN_NAMES:
        candidates.append([convert_letters(key_column) for key_column in columns])
    one_to_one = [pair for pair in candidates if pair and all(map(_is_one_to_one, pair))]
    spellings, plot_spellings = max(one_to_one, key=lambda pair: len(set(pair[0].values()) & set(pair[1].values())))
    return [spellings.get(key, "") for key in column.keys], [plot_spellings.get(key, "") for key in plot_column.keys]


def _is_one_to_one(spellings: Spellings) -> bool:
    return len(set(spellings.values())) == len(spellings)


def convert_letters(column: KeyColumn) -> Spellings:
    """Return 1, 2, 3 for the keys A, B, C. A column that contains anything but single letters keeps its keys."""
    is_lettered = all(re.fullmatch("[a-z]", key) for key in column.distinct_keys)
    return {key: str(ord(key) - ord("a") + 1) if is_lettered else key for key in column.distinct_keys}


def _split_prefix(column: KeyColumn) -> tuple[str, Spellings] | None:
    """Return the prefix that all keys share, which may be empty, and their numbers. None if there is no such prefix."""
    prefixes = set()
    numbers = {}
    for key in column.distinct_keys:
        if not (match := _PREFIXED_NUMBER.fullmatch(key)) or not key[0].isalnum():
            return None
        prefixes.add(match[1])
        numbers[key] = match[2]
    return (prefixes.pop(), numbers) if len(prefixes) == 1 else None


def _remove_prefixes(column: KeyColumn, plot_column: KeyColumn, is_same_quantity: bool) -> list[Spellings]:
    """Return the numbers of both columns, or an empty list if their prefixes could mean different things."""
    parts = _split_prefix(column)
    if parts is None:
        return []
    plot_parts = _split_prefix(plot_column)
    if plot_parts is None:
        return []
    prefix, numbers = parts
    plot_prefix, plot_numbers = plot_parts
    shorter, longer = sorted([prefix, plot_prefix], key=len)
    is_name_abbreviation = longer in PLOT_NOUNS or any(
        key_column.subject.startswith(longer) for key_column in (column, plot_column)
    )
    are_ids = bool(column.rank and plot_column.rank)
    if longer.startswith(shorter) and (shorter or is_same_quantity or (are_ids and is_name_abbreviation)):
        return [numbers, plot_numbers]
    return []
