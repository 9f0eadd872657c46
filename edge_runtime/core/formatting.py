"""Formatting of values for messages."""

from collections.abc import Iterable


def format_list(items: Iterable[object], max_count: int = 8) -> str:
    """Join the first `max_count` of `items` and count the rest, as in ``a, b, c and 12 more``."""
    names = [str(item) for item in items]
    text = ", ".join(names[:max_count])
    if len(names) > max_count:
        text += f" and {len(names) - max_count} more"
    return text


def escape_surrogates(text: object) -> str:
    """Return `text` with the non-UTF-8 bytes of a file name escaped, since SQLite and JSON reject them."""
    return str(text).encode("utf-8", "backslashreplace").decode()
