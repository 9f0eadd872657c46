"""Each parser as a function of bytes, with valid inputs to start a fuzzer from."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edge_runtime.features.formula import parse_formula
from edge_runtime.io.raster.envi_header import read_header
from edge_runtime.io.vector.options import VectorOptions
from edge_runtime.sensors.cameras.registry import is_raw_frame, read_frame
from edge_runtime.sensors.cameras.tags import Tags, read_counts, read_tags
from edge_runtime.sensors.cubes.scaling import parse_header_scaling
from tests.support.builders import write_file
from tests.support.cameras import CaptureSpec, write_dji_capture, write_micasense_capture, write_sequoia_capture
from tests.support.spectra import SPECTRUM_FILES
from trainer.samples.readings import read_readings
from trainer.samples.spectrometers.files import read_spectrum
from trainer.samples.table import read_sample_table
from trainer.samples.target import read_target


class Parser(NamedTuple):
    """`read(directory, content)` parses one input, and `make_seeds(directory)` returns valid inputs."""

    read: Callable[[Path, bytes], object]
    make_seeds: Callable[[Path], list[bytes]]


def _parse_envi_header(directory, content):
    header = read_header(write_file(content, directory / "a.hdr"))
    return header.shape, header.bands, header.exposure, parse_header_scaling(header), header.dtype, header.interleave


def _write_band_files(directory):
    return [
        write_capture(directory, CaptureSpec())[0]
        for write_capture in (write_dji_capture, write_micasense_capture, write_sequoia_capture)
    ]


def _parse_tag_values(_, content):
    """Parse one `key=value` tag per line, so that every mutation reaches the camera readers."""
    tags = Tags(Path("a.tif"), (4, 4), dict(line.partition("=")[::2] for line in content.decode("latin-1").split("\n")))
    return is_raw_frame(tags) and read_frame(tags)


def _parse_tiff(directory, content):
    path = write_file(content, directory / "a.tif")
    tags = read_tags(path)
    return is_raw_frame(tags) and read_frame(tags), read_counts(path)


def _make_tiff_seeds(directory):
    from PIL import Image

    for path in _write_band_files(directory):
        with Image.open(path) as image:
            tags = {code: image.tag_v2[code] for code in (271, 272, 700)}
        Image.fromarray(np.full((2, 2), 9000, np.uint16)).save(path, tiffinfo=tags)
        yield path.read_bytes()


def _parse_spectrum(directory, content):
    """Parse a spectrometer file whose format is selected by the first byte of `content`."""
    suffix = ("sig", "sed", "asd")[content[0] % 3 if content else 0]
    return read_spectrum(write_file(content[1:], directory / f"a.{suffix}"))


def _parse_formula_text(_, content):
    formula = parse_formula(content.decode("latin-1"))
    return formula.compute_values({channel: np.ones(2, np.float32) for channel in formula.channels})


_TABLE_SEEDS = [
    b"Trial\n\nid;spad1;spad2;green;red;nir\n;SPAD;SPAD;%;%;%\na;30,5;31;10;5;50\nb;35;33;11;4;52\nMean;32,75;32;10,5;4,5;51\n",
    b'wavelength,a,b\n550,0.1,0.2\n670,"0,05",NA\n800,0.5,0.5\n',
    b"tree,lon,lat,radius (cm)\n#1,87 30 12.5 E,N 41:30.2,70\nSD,87.5,41.5,\n",
    b'plot,wkt\nA,"POLYGON ((0 0, 1 0, 1 1, 0 0))"\n',
    b"file,left,top,right,bottom,leaf\na.tif,1,2,30,40,1\n",
]
_ENVI_HEADER_SEED = b"""ENVI
samples = 2
lines = 2
bands = 3
data type = 4
interleave = bil
;Exposure (ms) = 12,5
tint1 = 1
tint2 = 2
band names = {Band 1 (475 nm), red, 0.8 um}
wavelength = {450,5, 550,25, 700,0}
reflectance scale factor = 1
data gain values = {2, 2, 2}
"""

PARSERS = {
    "envi": Parser(_parse_envi_header, lambda _: [_ENVI_HEADER_SEED]),
    "tags": Parser(
        _parse_tag_values,
        lambda directory: [
            "\n".join(f"{key}={value}" for key, value in read_tags(path).values.items()).encode()
            for path in _write_band_files(directory)
        ],
    ),
    "tiff": Parser(_parse_tiff, lambda directory: list(_make_tiff_seeds(directory))),
    "spectra": Parser(
        _parse_spectrum,
        lambda _: [bytes([index]) + SPECTRUM_FILES[name] for index, name in enumerate(["a.sig", "c.sed", "f.000"])],
    ),
    "formula": Parser(_parse_formula_text, lambda _: [b"sqrt(nir - R550.5) / log(D700) ** -2 + abs(red_mean * 1e3)"]),
    "samples": Parser(
        lambda directory, content: read_target(read_sample_table(write_file(content, directory / "a.csv")), "spad", []),
        lambda _: _TABLE_SEEDS,
    ),
    "readings": Parser(
        lambda directory, content: read_readings(write_file(content, directory / "a.csv"), VectorOptions()),
        lambda _: _TABLE_SEEDS,
    ),
}
