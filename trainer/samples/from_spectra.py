"""Conversion of spectrometer files to a sample table, with or without readings."""

import math
import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath

import numpy as np

from edge_runtime.core.errors import InputError
from edge_runtime.core.formatting import format_list
from edge_runtime.core.progress import track_progress
from edge_runtime.io.tables.text_table import TextTable
from trainer.samples.extracted import ExtractionResult
from trainer.samples.readings import Readings, make_file_keys
from trainer.samples.settings import TableSettings
from trainer.samples.spectrometers.files import get_scan_name, is_spectrum_file, read_spectrum
from trainer.samples.spectrometers.spectrum import Spectrum
from trainer.samples.table import SampleTable, parse_sample_table

MIN_WAVELENGTH_NM = 350
MAX_WAVELENGTH_NM = 2500
_SETTINGS = TableSettings(shade=True)


def extract_from_spectra(spectrum_paths: Sequence[Path], readings: Readings) -> ExtractionResult:
    """Join each reading to the spectrum that its file column names."""
    if readings.file_names is None:
        raise InputError(f"{readings.raw_table.path}: add a file column with each reading's spectrometer file")
    paths_by_key: dict[str, list[Path]] = {}
    for path in spectrum_paths:
        for key in make_file_keys(path.name) | {get_scan_name(path)}:
            paths_by_key.setdefault(key, []).append(path)
    paths: dict[int, Path] = {}
    spectra: dict[Path, Spectrum] = {}
    unmatched_reasons = {}
    for row, name in enumerate(track_progress(readings.file_names, len(readings.file_names), "reading spectra")):
        try:
            path = _find_named_file(name, paths_by_key)
            spectra[path] = _read_sample_spectrum(path)
            paths[row] = path
        except InputError as error:
            unmatched_reasons[row] = str(error)
    wavelengths, reflectance = _resample_spectra(spectra)
    extraction = ExtractionResult(
        readings.raw_table, list(map(str, wavelengths)), _SETTINGS, unmatched_reasons=unmatched_reasons
    )
    for row, path in paths.items():
        extraction.add_row(row, reflectance[path])
    extraction.notes += _describe_spectra(spectra)
    if unused_paths := sorted(set(_drop_duplicate_exports(spectrum_paths)) - spectra.keys()):
        extraction.notes.append(f"no row came from {format_list(path.name for path in unused_paths)}")
    return extraction


def tabulate_spectra(spectrum_paths: Sequence[Path], camera: str | None = None) -> SampleTable:
    """Return a table with a row for each spectrum. Its notes name each file that is unreadable or a white panel.

    The column `file` has each path relative to the files' common directory.
    """
    spectrum_paths = _drop_duplicate_exports(spectrum_paths)
    spectra = {}
    errors = []
    for path in track_progress(spectrum_paths, len(spectrum_paths), "reading spectra"):
        try:
            spectra[path] = _read_sample_spectrum(path)
        except InputError as error:
            errors.append(str(error))
    if not spectra:
        raise InputError("; ".join(errors[:3]))
    directory = Path(os.path.commonpath([path.absolute().parent for path in spectrum_paths]))
    wavelengths, reflectance = _resample_spectra(spectra)
    rows = [
        [path.absolute().relative_to(directory).as_posix(), *map(str, values.astype(np.float32))]
        for path, values in reflectance.items()
    ]
    raw_table = TextTable(directory, ["file", *map(str, wavelengths)], rows, list(range(2, len(rows) + 2)))
    table = parse_sample_table(raw_table, _SETTINGS, camera)
    return replace(
        table, notes=(*table.notes, *_describe_spectra(spectra), *(f"no row: {message}" for message in errors))
    )


def _drop_duplicate_exports(files: Collection[Path]) -> list[Path]:
    """Return `files` without the text exports whose instrument file is in the same directory."""
    scans = {(path.parent, get_scan_name(path)) for path in files if is_spectrum_file(path)}
    return [path for path in files if is_spectrum_file(path) or (path.parent, get_scan_name(path)) not in scans]


def _find_named_file(name: str, paths_by_key: dict[str, list[Path]]) -> Path:
    """Return the one path that `name` refers to. Raise InputError if there are none or several."""
    parts = PureWindowsPath(name.casefold()).parts
    paths = paths_by_key.get(parts[-1], []) if parts else []
    # Instruments restart their numbering each day, so a directory in `name` distinguishes equal file names.
    if len(paths) > 1 and len(parts) > 1:
        paths = [path for path in paths if path.absolute().parent.name.casefold() == parts[-2]]
    paths = list(filter(is_spectrum_file, paths)) or paths  # an instrument's file precedes its export
    if len(paths) != 1:
        raise InputError(
            f"it could be {format_list(paths)}; add its directory or extension"
            if paths
            else "no input file has that name"
        )
    return paths[0]


def _read_sample_spectrum(path: Path) -> Spectrum:
    spectrum = read_spectrum(path)
    if spectrum.is_white_panel:
        raise InputError(f"{path.name} is a scan of the white panel")
    return spectrum


def _resample_spectra(spectra: dict[Path, Spectrum]) -> tuple[np.ndarray, dict[Path, np.ndarray]]:
    """Interpolate to whole nanometres over the range that all cover, because instruments' grids differ."""
    first_nm = max([MIN_WAVELENGTH_NM, *(spectrum.wavelengths[0] for spectrum in spectra.values())])
    last_nm = min([MAX_WAVELENGTH_NM, *(spectrum.wavelengths[-1] for spectrum in spectra.values())])
    grid = np.arange(math.ceil(first_nm), math.floor(last_nm) + 1)
    return grid, {path: np.interp(grid, scan.wavelengths, scan.reflectance) for path, scan in spectra.items()}


def _describe_spectra(spectra: dict[Path, Spectrum]) -> list[str]:
    """Return notes on the cautions of `spectra`, and on inconsistent vendor processing."""
    notes = []
    for caution in dict.fromkeys(filter(None, (spectrum.caution for spectrum in spectra.values()))):
        names = dict.fromkeys(path.name for path, spectrum in spectra.items() if spectrum.caution == caution)
        notes.append(f"{format_list(names)}: {caution}")
    if len({spectrum.processing for spectrum in spectra.values() if spectrum.processing}) > 1:
        notes.append(
            "some SVC files have had their detectors matched and some not, which shifts reflectance by about 4 %"
        )
    return notes
