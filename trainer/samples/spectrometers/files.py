"""Discovery and reading of spectrometer files."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from edge_runtime.core.errors import InputError, prefix_errors
from edge_runtime.io.text import read_text
from edge_runtime.sensors.cameras.tags import TIFF_SUFFIXES
from trainer.samples.spectrometers.asd import is_asd, read_asd
from trainer.samples.spectrometers.export import is_text_export, read_text_export
from trainer.samples.spectrometers.spectrum import Spectrum
from trainer.samples.spectrometers.text import read_sed, read_sig

MAX_SPECTRUM_FILE_BYTES = 5_000_000
SPECTRUM_FORMATS = "SVC .sig, Spectral Evolution .sed, ASD, or a text export with wavelength and reflectance"
_EXPORT_SUFFIXES = (".txt", ".csv", ".tsv", ".asc", ".dat", ".prn")


def is_spectrum_file(path: Path) -> bool:
    """Return whether `path` has the suffix of an instrument's own format."""
    return bool(re.fullmatch(r"\.(sig|sed|asd|\d{3})", path.suffix.lower()))


def find_spectrum_files(paths: Sequence[Path], exclude: Iterable[Path] = ()) -> list[Path]:
    """Return the spectrometer files among `paths`, other than those in `exclude`.

    Text exports count only where no path is an image, because a panel's calibration file has the same form.
    """
    excluded = {path.resolve() for path in exclude}
    has_images = any(path.suffix.lower() in (*TIFF_SUFFIXES, ".hdr") for path in paths)
    return [
        path
        for path in paths
        if is_spectrum_file(path) or (not has_images and path.resolve() not in excluded and _is_export_file(path))
    ]


def get_scan_name(path: Path) -> str:
    """Return `leaf1` for both `Leaf1.asd` and its export `Leaf1.asd.txt`."""
    return re.sub(r"\.(?:asd|sig|sed)(?:\.[a-z]{3})?$", "", path.stem.casefold())


def read_spectrum(path: Path) -> Spectrum:
    """Read the file at `path` in the format that its suffix implies. Raise InputError if it is invalid."""
    if path.suffix.lower() in _EXPORT_SUFFIXES:
        text, _ = read_text(path, MAX_SPECTRUM_FILE_BYTES)
        with prefix_errors(path):
            return read_text_export(text)
    with prefix_errors(path):
        if path.stat().st_size > MAX_SPECTRUM_FILE_BYTES:
            raise InputError(f"a spectrometer file is at most {MAX_SPECTRUM_FILE_BYTES // 10**6} MB")
        if reader := {".sig": read_sig, ".sed": read_sed}.get(path.suffix.lower()):
            return reader(path.read_text("latin-1"))
        content = path.read_bytes()
        if not is_asd(content):
            raise InputError("not an ASD file: it does not start with ASD or as2 to as8")
        return read_asd(content)


def _is_export_file(path: Path) -> bool:
    if path.suffix.lower() not in _EXPORT_SUFFIXES:
        return False
    try:
        text, _ = read_text(path, MAX_SPECTRUM_FILE_BYTES)
        return is_text_export(text)
    except InputError:  # too large, or not text
        return False
