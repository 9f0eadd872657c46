"""Property tests: for any text, each parser returns a valid value or raises `SpadmapError`."""

import re
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_runtime.core.bands import BAND_NAMES, parse_band
from edge_runtime.core.errors import SpadmapError
from edge_runtime.core.strict_model import validate_model
from edge_runtime.features.formula import Channel, parse_channel
from edge_runtime.features.support import Support
from edge_runtime.io.tables.csv_output import write_csv
from edge_runtime.io.tables.layout import read_text_table
from edge_runtime.io.text import read_settings
from edge_runtime.mqtt.broker import Broker
from edge_runtime.mqtt.topics import MapTopic, resolve_device_name
from edge_runtime.sensors.cameras.registry import CAMERAS
from edge_runtime.sensors.radiometry.panel import parse_reflectances
from edge_runtime.service.profile import Profile
from edge_runtime.zones.options import ZoneOptions
from edge_runtime.zones.plots import Plots
from tests.support.builders import read_rows, write_file
from tests.support.processes import REPOSITORY_ROOT
from tests.trainer.test_spectrometers import SPECTRUM_FILES
from trainer.recipes.recipe import Recipe, resolve_recipe_path
from trainer.samples.spectrometers.files import read_spectrum

NOISE = st.text("0123456789.,;:=%-+eE _/#[]{}()'\"\\\n\t\0µ²٣nmrR", max_size=12)
NAMES = st.from_regex(r"[A-Za-z0-9][A-Za-z0-9_-]{0,20}", fullmatch=True)


@st.composite
def mutate_text(draw, text):
    """Draw `text` with a random substring replaced by `NOISE`."""
    start = draw(st.integers(0, len(text)))
    return text[:start] + draw(NOISE) + text[start + draw(st.integers(0, 8)) :]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("parsers")


@given(st.integers(3000, 26000), st.sampled_from(["{}", "R{}", "{} nm", "X{}", "band_{}nm"]), st.sampled_from(".,"))
def test_wavelength_parses_in_any_spelling(tenths, template, decimal_mark):
    assert parse_band(template.format(f"{tenths // 10}{decimal_mark}{tenths % 10}")).wavelength == tenths / 10


@given(mutate_text("Red Edge (717 nm)") | mutate_text("R550"))
def test_any_label_gives_valid_band_or_none(text):
    band = parse_band(text)
    assert band is None or band.name in BAND_NAMES or 300 <= band.wavelength <= 2600


@given(st.sampled_from("RSD"), st.integers(3000, 26000), st.sampled_from([None, "entropy"]))
def test_channel_round_trips_through_symbol(channel_type, tenths, statistic):
    assert parse_channel(str(Channel(channel_type, tenths / 10, statistic))) == Channel(
        channel_type, tenths / 10, statistic
    )


@given(mutate_text("0.25m") | mutate_text("7px"))
def test_parsed_support_is_finite(text):
    with suppress(SpadmapError):
        assert 0 <= Support.from_text(text).size < np.inf


@given(mutate_text("green=0.5,red=51%,rededge=0,52;nir=0.5") | NOISE)
def test_parsed_panel_reflectance_is_in_range(text):
    with suppress(SpadmapError):
        assert all(0.02 <= value <= 1 for value in parse_reflectances(text, CAMERAS["mavic3m"]).values())


@given(mutate_text("mqtts://user@broker.example:8883"))
def test_parsed_broker_url_has_host_and_port(text):
    with suppress(SpadmapError):
        broker = validate_model(Broker, {"url": text})
        assert broker.host
        assert 0 < broker.port < 65536


@pytest.mark.slow
@given(NAMES, NAMES, st.integers(0, 17), st.none() | st.tuples(*[st.integers(0, 9999)] * 2), st.integers(0, 999))
def test_topic_round_trips(device, map_id, level, tile, part):
    for topic in (MapTopic(device, map_id, level, tile), MapTopic(device, map_id, zone_part=part)):
        assert MapTopic.from_topic(str(topic)) == topic


@given(mutate_text("spadmap/v1/drone/map/a-1/tile/0-1-2"), mutate_text("drone"))
def test_names_cannot_escape_topic_level_or_directory(text, name):
    if topic := MapTopic.from_topic(text):
        assert re.fullmatch(r"[\w-]+", topic.device + topic.map_id, re.ASCII)
    with suppress(SpadmapError):
        assert re.fullmatch(r"[\w-]+", resolve_device_name(name), re.ASCII)


@given(st.lists(st.text(st.characters(exclude_categories=["Cs"]), min_size=1), min_size=1))
def test_csv_cells_are_never_formulas(directory, cells):
    cells += [f"{start}{cells[0]}x" for start in (*"=+-@\t\r", "\0=")]
    write_csv(directory / "cells.csv", ["id", "n"], [[cell, 1] for cell in cells])
    for cell, row in zip(cells, read_rows(directory / "cells.csv"), strict=True):
        text = cell.replace("\0", "").replace("\r\n", "\n").replace("\r", "\n")
        assert row["id"] in (text, f"'{text}")
        assert not re.match(r"[=@\t\r]|[+-].*[^\d.,eE%+-]", row["id"], re.DOTALL)


@given(
    st.lists(st.tuples(*[st.floats(-900, 900).map(lambda value: round(value, 4))] * 3), min_size=1, max_size=9),
    st.sampled_from([(",", "."), (";", ","), ("\t", ","), ("\t", "."), ("|", ".")]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_numbers_round_trip_in_any_csv_dialect(directory, rows, marks, encoding, line_ending):
    separator, decimal_mark = marks
    header = ["Parcelle é", "a", "b", "c"]
    body = [["né", *(f"{value:.4f}".replace(".", decimal_mark) for value in row)] for row in rows]
    content = line_ending.join(map(separator.join, [header, *body])).encode(encoding)
    table = read_text_table(write_file(content, directory / "numbers.csv"), lambda _: True)
    assert table.header == header
    assert table.parse_matrix(1, 2, 3).tolist() == list(map(list, rows))


@given(mutate_text("POLYGON ((1 1, 2 1, 2 2, 1 1))"), mutate_text("0.5"))
def test_parsed_plot_geometry_is_finite(directory, wkt, radius):
    write_file(f'id,wkt,radius\na,"{wkt}",\nb,POINT (1 2),"{radius}"\n'.encode(), directory / "plots.csv")
    with suppress(SpadmapError):
        plots = Plots.from_options(ZoneOptions(plots=directory / "plots.csv"))
        assert all(location is None or np.isfinite(location.geometry.bounds).all() for location in plots.locations)


@given(
    mutate_text((REPOSITORY_ROOT / "firmware_configs/rededge.toml").read_text("utf-8")),
    mutate_text(resolve_recipe_path("potato").read_text("utf-8")),
)
def test_mutated_settings_parse_or_raise(directory, profile, recipe):
    for model_class, text in ((Profile, profile), (Recipe, recipe)):
        with suppress(SpadmapError):
            assert isinstance(
                read_settings(write_file(text.encode(), directory / "settings.toml"), model_class), model_class
            )


@given(st.sampled_from(list(SPECTRUM_FILES)), st.integers(0, 700), st.binary(min_size=1, max_size=6))
def test_parsed_spectrum_has_increasing_wavelengths(directory, name, start, noise):
    path = write_file(
        SPECTRUM_FILES[name][:start] + noise + SPECTRUM_FILES[name][start + len(noise) :], directory / name
    )
    with suppress(SpadmapError):
        assert (np.diff(read_spectrum(path).wavelengths) > 0).all()
