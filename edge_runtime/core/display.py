"""The text and the HTML by which a result shows itself at a prompt and in a notebook."""

import base64
from collections.abc import Mapping, Sequence
from html import escape

type Properties = Mapping[str, object]
type Columns = Mapping[str, Sequence[object]]

# These limits keep a saved notebook small, whatever the size of the result.
_MAX_ROWS = 10
_MAX_COLUMNS = 40
_MAX_NOTES = 12
_MAX_TEXT_LENGTH = 400
_SIGNIFICANT_DIGITS = 4
_COORDINATE_COLUMNS = ("longitude", "latitude")
_COORDINATE_DECIMALS = 6  # of a degree: about 0.1 m
# No colour is set, so that the notebook's light or dark theme applies.
_CELL_STYLE = "padding:1px 10px 1px 0;vertical-align:top"
_NUMBER_STYLE = 'style="padding:1px 6px;text-align:right"'


def format_repr(result: object, *descriptions: object) -> str:
    """Return ``<Type: a, b>`` from the type of `result` and those of `descriptions` that are not empty."""
    return f"<{type(result).__name__}: {', '.join(str(text) for text in descriptions if text)}>"


def render_card(
    title: str,
    properties: Properties | None = None,
    *,
    jpeg: bytes | None = None,
    columns: Columns | None = None,
    shown_columns: Sequence[str] | None = None,
    notes: Sequence[str] = (),
) -> str:
    """Return an HTML fragment for ``_repr_html_``, in which all text is escaped.

    Parameters
    ----------
    title : str
        The heading.
    properties : mapping, optional
        Values by name. None and empty lists are omitted, and a list's items are shown on separate lines.
    jpeg : bytes, optional
        An image to show beside the properties.
    columns : mapping of str to sequence, optional
        A table, of which only the first rows are shown.
    shown_columns : sequence of str, optional
        The names of the columns to show. By default, all that have a value.
    notes : sequence of str
        Shown as a list.
    """
    image = ""
    if jpeg:
        source = f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
        image = f'<img src="{source}" alt="{_format_text(title)}" style="max-width:100%;max-height:640px">'
    details = _render_properties(properties or {}) + _render_notes(notes)
    # The classes keep MathJax from reading the dollar signs in users' text as formulas.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p><strong>{_format_text(title)}</strong></p>'
        '<div style="display:flex;flex-wrap:wrap;gap:4px 16px;align-items:flex-start">'
        f'{image}<div style="flex:1 1 20em">{details}</div></div>{_render_table(columns or {}, shown_columns)}</div>'
    )


def _format_text(value: object) -> str:
    text = str(value).encode("utf-8", "backslashreplace").decode()  # a file name may have surrogates
    return escape(text if len(text) <= _MAX_TEXT_LENGTH else f"{text[:_MAX_TEXT_LENGTH]}…")


def _format_value(value: object, name: str) -> str:
    if value is None or value != value:
        return ""
    if isinstance(value, list):
        return "<br>".join(map(_format_text, value))
    if isinstance(value, float) and name in _COORDINATE_COLUMNS:
        return f"{value:.{_COORDINATE_DECIMALS}f}"
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 10**_SIGNIFICANT_DIGITS else f"{value:.{_SIGNIFICANT_DIGITS}g}"
    return _format_text(value)


def _render_properties(properties: Properties) -> str:
    style = f'style="{_CELL_STYLE};text-align:left"'
    rows = [
        f"<tr><th {style}>{_format_text(name)}</th><td {style}>{_format_value(value, name)}</td></tr>"
        for name, value in properties.items()
        if value not in (None, [])
    ]
    return f'<table style="margin:0">{"".join(rows)}</table>' if rows else ""


def _render_notes(notes: Sequence[str]) -> str:
    lines = list(notes[:_MAX_NOTES])
    if len(notes) > _MAX_NOTES:
        lines.append(f"and {len(notes) - _MAX_NOTES} more notes")
    return f"<ul>{''.join(f'<li>{_format_text(line)}</li>' for line in lines)}</ul>" if lines else ""


def _render_table(columns: Columns, shown_columns: Sequence[str] | None) -> str:
    row_count = max(map(len, columns.values()), default=0)
    if not row_count:
        return ""
    filled_names = [
        name for name in shown_columns or columns if any(_format_value(value, name) for value in columns[name])
    ]
    names = filled_names[:_MAX_COLUMNS]
    header = "".join(f"<th {_NUMBER_STYLE}>{_format_text(name)}</th>" for name in names)
    rows = "".join(
        f"<tr>{''.join(f'<td {_NUMBER_STYLE}>{_format_value(columns[name][index], name)}</td>' for name in names)}</tr>"
        for index in range(min(row_count, _MAX_ROWS))
    )
    footer = f"{min(row_count, _MAX_ROWS)} of {row_count:,} rows, {len(names)} of {len(columns)} columns"
    return (
        '<div style="overflow-x:auto"><table class="dataframe" style="margin:8px 0 0;white-space:nowrap">'
        f"<thead><tr>{header}</tr></thead><tbody>{rows}</tbody></table></div><small>{footer}</small>"
    )
