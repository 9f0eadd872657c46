"""Decides which survey each row of a table of readings belongs to."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from pathlib import PureWindowsPath

from edge_runtime.core.errors import InputError
from edge_runtime.core.formatting import format_list
from edge_runtime.io.tables.cell_parsing import MISSING_VALUE_TOKENS
from edge_runtime.io.tables.text_table import TextTable
from spadmap.project.season.fit import MAX_DAY_DIFFERENCE
from spadmap.project.season.readings import SeasonSurvey
from trainer.samples.readings import make_file_keys

# A column of dates is not enough, as it may hold the dates of sowing.
_DATE_COLUMN_NAMES = (
    *("flight date", "image_date", "date", "datum", "fecha", "data", "日期"),
    *(f"{word} date" for word in ("sampling", "sample", "measurement", "reading", "collection", "observation")),
    *(f"date {word}" for word in ("sampled", "measured", "collected", "time")),
    *("date/time", "datetime", "day", "timestamp", "time"),
)
_SURVEY_COLUMN_NAMES = ("survey", "scan", "file", "file name", "cube", "image")
_TIME_OF_DAY = re.compile(r"[T ,_]+\d{1,2}:\d\d.*")
_DATE_SEPARATORS = re.compile(r"[ ,./-]+")
_UNAMBIGUOUS_FORMATS = ("%Y %m %d", "%Y%m%d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y")
_DAY_FIRST_FORMATS = ("%d %m %y", "%d %m %Y", *_UNAMBIGUOUS_FORMATS)
_MONTH_FIRST_FORMATS = ("%m %d %y", "%m %d %Y", *_UNAMBIGUOUS_FORMATS)


def assign_rows(
    table: TextTable, candidates: dict[int, list[SeasonSurvey]], survey_id: str | None, *, has_leaves: bool
) -> dict[int, SeasonSurvey | str]:
    """Return the survey of each row, or the reason why it has none.

    A column that names surveys decides first. Then the row's date selects the nearest survey within
    `MAX_DAY_DIFFERENCE` days. `survey_id` decides what remains open, and overrules dates of which none is near it.

    Parameters
    ----------
    table : TextTable
    candidates : dict
        By row index, the surveys that can contain the row's plant.
    survey_id : str, optional
        The survey that the user has named.
    has_leaves : bool
        Whether the rows are located by leaf number, which means nothing in another scan than the one that a row names.

    Raises
    ------
    InputError
        If a row could belong to several surveys, or its date could have the day or the month first.
    """
    results: dict[int, SeasonSurvey | str] = {
        row: "no survey contains its location" for row, surveys in candidates.items() if not surveys
    }
    remaining = _filter_by_name(
        table, {row: surveys for row, surveys in candidates.items() if surveys}, results, has_leaves=has_leaves
    )
    remaining = _filter_by_date(table, remaining, results, survey_id)
    for row, surveys in remaining.items():
        surveys = [survey for survey in surveys if survey.id == survey_id] or surveys
        if len(surveys) > 1:
            raise InputError(
                f"{table.path}, line {table.line_numbers[row]}: the reading could belong to "
                f"{format_list(survey.id for survey in surveys)}; give --survey, or add a date or a survey column"
            ).with_options("survey")
        results[row] = surveys[0]
    return dict(sorted(results.items()))


def _filter_by_name(
    table: TextTable,
    candidates: dict[int, list[SeasonSurvey]],
    results: dict[int, SeasonSurvey | str],
    *,
    has_leaves: bool,
) -> dict[int, list[SeasonSurvey]]:
    """Add to `results` the rows that name a survey or a scan, and return the other `candidates`."""
    if (column := table.find_column(*_SURVEY_COLUMN_NAMES)) is None:
        return candidates
    names = {row: name for row in candidates if (name := table.rows[row][column])}
    matches = {
        row: survey
        for row, name in names.items()
        for survey in candidates[row]
        if survey.id.casefold() in make_file_keys(PureWindowsPath(name).name)
    }
    if not matches and not has_leaves:
        return candidates  # the column names photographs or source files
    results |= {row: matches.get(row, f"no survey called {name!r} has been added") for row, name in names.items()}
    return {row: surveys for row, surveys in candidates.items() if row not in names}


def _filter_by_date(
    table: TextTable,
    candidates: dict[int, list[SeasonSurvey]],
    results: dict[int, SeasonSurvey | str],
    survey_id: str | None,
) -> dict[int, list[SeasonSurvey]]:
    """Return the `candidates` that are nearest to each row's date. The rows that have none are added to `results`."""
    if (column := table.find_column(*_DATE_COLUMN_NAMES)) is None:
        return candidates
    texts = {row: text for row in candidates if (text := table.rows[row][column]).lower() not in MISSING_VALUE_TOKENS}
    orders = [
        {row: _parse_date(text, formats) for row, text in texts.items()}
        for formats in (_DAY_FIRST_FORMATS, _MONTH_FIRST_FORMATS)
    ]
    if not any(day for days in orders for day in days.values()):
        return candidates  # times of day, or days after sowing
    selections = [{row: _find_nearest(day, candidates[row]) for row, day in days.items()} for days in orders]
    counts = [sum(map(bool, selection.values())) for selection in selections]
    nearest = selections[counts.index(max(counts))]
    if survey_id and not any(survey.id == survey_id for surveys in nearest.values() for survey in surveys):
        return candidates
    if counts[0] == counts[1] and selections[0] != selections[1]:
        row = next(row for row in texts if selections[0][row] != selections[1][row])
        raise InputError(
            f"{table.path}, line {table.line_numbers[row]}: {texts[row]!r} could have the day or the month first; "
            "write dates as 2026-06-15"
        )
    for row, surveys in nearest.items():
        if not surveys:
            results[row] = f"no survey is within {MAX_DAY_DIFFERENCE} days of {texts[row]!r}"
    return {row: surveys for row, surveys in (candidates | nearest).items() if surveys}


def _parse_date(text: str, formats: Sequence[str]) -> date | None:
    text = _DATE_SEPARATORS.sub(" ", _TIME_OF_DAY.sub("", text)).strip()
    for date_format in formats:
        with suppress(ValueError):
            return date.strptime(text, date_format)
    return None


def _find_nearest(day: date | None, surveys: Sequence[SeasonSurvey]) -> list[SeasonSurvey]:
    """Return the `surveys` that are nearest to `day` if it is within the limit, or else those that have no date."""
    differences = [abs((survey.day - day).days) if survey.day and day else None for survey in surveys]
    least = min((value for value in differences if value is not None and value <= MAX_DAY_DIFFERENCE), default=-1)
    nearest = [survey for survey, value in zip(surveys, differences, strict=True) if value == least]
    return nearest or [survey for survey in surveys if not survey.day]
