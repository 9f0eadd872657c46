"""Matches a search against what the list of maps shows."""

from datetime import UTC, timedelta

from edge_runtime.web.source import MapEntry

# In English whatever the locale, as on the page.
_MONTH_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")


def matches_search(entry: MapEntry, search_text: str, utc_offset_minutes: int) -> bool:
    """Return whether `search_text` is in the title, group, id or capture time of `entry`.

    The time is that of the user's zone, which is `utc_offset_minutes` ahead of UTC, as "15 Jun 2026, 14:05",
    "2026-06-15" and "20260615".
    """
    details = entry.group
    if entry.summary.captured_at:
        time = entry.summary.captured_at.astimezone(UTC) + timedelta(minutes=utc_offset_minutes)
        details += f" · {time.day} {_MONTH_NAMES[time.month - 1]} {time:%Y, %H:%M %Y-%m-%d %Y%m%d}"
    return search_text.casefold().strip() in f"{entry.title}\n{details}\n{entry.id}".casefold()
