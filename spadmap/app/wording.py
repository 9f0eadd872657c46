"""Rewrites the library's messages, which name flags, commands and paths, in the words of the page."""

import re
from pathlib import Path

from spadmap.app.forms import ADD_FIELDS, OPTION_LABELS

_QUOTED_PATTERN = r"""(?<!\w)(?:'[^']*'|"[^"]*")(?!\w)"""  # users' text, which stays as it is
_FLAG_PATTERN = re.compile(
    rf"{_QUOTED_PATTERN}|(?<![^\s(])--(?P<flag>[a-z]+(?:-[a-z]+)*)(?![\w/\\-]|\.\w)(?P<value> [a-z]+\b)?"
)
_COMMAND_PATTERN = re.compile(r"\bspadmap-train \w|\bspadmap (?:map|plan|plots|project|zones) ")
_VALIDATION_KEY_PATTERN = re.compile(r"^(?:[a-z_]+\.)*(?P<name>[a-z_]+)(?:\.\d+)?: ")  # as in "rates.0: ..."
_CHOICE_LABELS = {
    (name, value): label for name, form_field in ADD_FIELDS.items() for value, label in form_field.choices
}
_PHRASES = {
    "spadmap-train adapt gives it a unit, from 10 to 30 readings": "10 to 30 meter readings give it a unit",
    "adapt the model": "enter meter readings",
    " and adapt again": "",
    "--reference names a well-fertilised strip": "you can mark a well-fertilised plot under Outlines",
    "give --boundary": "draw a boundary",
    "--boundary": "the boundary",
}
_FOREIGN_FLAGS = ("radiometric_calibration",)  # of a stitching program, where the user does type them


def reword_message(message: str, project_directory: Path | None = None) -> str:
    """Return `message` as a sentence for the page.

    A flag becomes its field's label. A remedy that only the command line offers is left out, and so is the directory
    of a path in `project_directory`, which for an upload leaves the name that the user chose.
    """
    if project_directory:
        upload_pattern = r"\.app[\\/]uploads[\\/]\w+[\\/]\w+[\\/]?"
        message = re.sub(rf"{re.escape(str(project_directory))}[\\/](?:{upload_pattern})?", "", message)
    for phrase, replacement in _PHRASES.items():
        message = message.replace(phrase, replacement)
    finding, *remedies = message.split("; ")
    message = "; ".join([finding, *filter(_is_available, remedies)])
    message = _FLAG_PATTERN.sub(_replace_flag, _VALIDATION_KEY_PATTERN.sub(_replace_key, message))
    if re.match(r"[a-z]+[ ,]", message):  # not a file's name
        message = message[0].upper() + message[1:]
    return message if message.endswith((".", "?")) or not message else f"{message}."


def _is_available(remedy: str) -> bool:
    """Return whether the page offers what `remedy` advises."""
    names = [match["flag"].replace("-", "_") for match in _FLAG_PATTERN.finditer(remedy) if match["flag"]]
    has_known_flag = any(name in OPTION_LABELS or name in _FOREIGN_FLAGS for name in names)
    return not _COMMAND_PATTERN.search(remedy) and (has_known_flag or not names)


def _replace_flag(match: re.Match[str]) -> str:
    name = (match["flag"] or "").replace("-", "_")
    if not name or name in _FOREIGN_FLAGS:
        return match[0]
    label = OPTION_LABELS.get(name, name.replace("_", " "))
    value = match["value"] or ""
    if choice_label := _CHOICE_LABELS.get((name, value.strip())):
        return f"“{label}: {choice_label}”"
    return f"“{label}”{value}"


def _replace_key(match: re.Match[str]) -> str:
    return f"“{OPTION_LABELS[match['name']]}”: " if match["name"] in OPTION_LABELS else match[0]
