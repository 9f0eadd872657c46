"""Finds a scan's white and dark references by their file names."""

import re
from pathlib import Path
from typing import Literal

from edge_runtime.core.errors import InputError
from edge_runtime.core.formatting import format_list
from edge_runtime.sensors.cameras.tags import TIFF_SUFFIXES
from edge_runtime.sensors.cubes.files import DATA_SUFFIXES, find_tiff_for_header

ReferenceType = Literal["white", "dark", "whitedark"]

_TYPES = r"(white[ _-]?dark|white|dark|black)"
_NOUNS = r"(?:ref(?:erence)?|current|cal(?:ibration)?|tile|panel|board|frame)"
# A noun is required, or else white_clover would be a reference.
_REFERENCE_PATTERN = re.compile(
    rf"(?<![a-z])(?:{_TYPES}[ _-]?{_NOUNS}|ref(?:erence)?[ _-]?{_TYPES})(?![a-z])|^{_TYPES}$"
)
_SCAN_AFFIX_PATTERN = re.compile(rf"(.+)[ _-]{_TYPES}|{_TYPES}[ _-](.+)")


def _get_stem(path: Path) -> str:
    """Return the file name in lower case, without suffixes such as `.bil.hdr`."""
    stem = Path(path.stem.lower())
    return stem.stem if stem.suffix and stem.suffix in (*DATA_SUFFIXES, *TIFF_SUFFIXES) else stem.name


def _parse_reference_name(path: Path) -> tuple[str, str] | None:
    """Return the reference type and the rest of the file name, or None if `path` is not named as a reference."""
    stem = _get_stem(path)
    if match := _REFERENCE_PATTERN.search(stem):
        reference_type = next(filter(None, match.groups()))
        rest = stem[: match.start()] + stem[match.end() :]
    elif (match := _SCAN_AFFIX_PATTERN.fullmatch(stem)) and _has_scan(path, match):
        reference_type = match[2] or match[3]
        rest = match[1] or match[4]
    else:
        return None
    return re.sub("[ _-]", "", reference_type).replace("black", "dark"), rest.strip(" _-")


def _has_scan(path: Path, match: re.Match[str]) -> bool:
    """Return whether the scan that `path` is named after exists, such as `tray.hdr` for `tray_white.hdr`."""
    start, end = match.span(1 if match[1] else 4)
    return path.with_name(path.name[start:end] + path.name[len(match[0]) :]).exists()


def is_reference(path: Path) -> bool:
    """Return whether `path` is named as a white or dark reference."""
    return _parse_reference_name(path) is not None


def find_reference_file(path: Path, reference_type: ReferenceType) -> Path | None:
    """Return the reference of `reference_type` for the scan at `path`, or None.

    It is the one named after this scan, or else the one named after no scan in the directory. Raises InputError if
    several qualify.
    """
    if is_reference(path):
        return None
    files = [path.with_name(entry.name) for entry in sorted(path.absolute().parent.iterdir())]
    files = [
        file for file in files if file.suffix.lower() in (".hdr", *TIFF_SUFFIXES) and not file.name.startswith(".")
    ]
    scan_stems = set()
    references = {}  # the rest of the name of each reference of reference_type
    for file in files:
        parsed_name = _parse_reference_name(file)
        if not parsed_name:
            scan_stems.add(_get_stem(file))
            continue
        file_type, rest = parsed_name
        if file_type == reference_type and not find_tiff_for_header(file):
            references[file] = rest
    named_after_scan = [file for file, rest in references.items() if rest == _get_stem(path)]
    candidates = named_after_scan or [file for file, rest in references.items() if rest not in scan_stems]
    candidates = [file for file in candidates if file.suffix.lower() == path.suffix.lower()] or candidates
    if len(candidates) > 1:
        names = format_list(file.name for file in candidates)
        option = reference_type.replace("whited", "white-d")
        raise InputError(f"{path}: its {reference_type} reference could be {names}; name one with --{option}")
    return candidates[0] if candidates else None
