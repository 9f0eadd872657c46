"""The field's table when the device restarts with other plots or settings during a flight."""

import pytest
import shapely

from edge_runtime.mqtt.zones import PlotOutline
from edge_runtime.receiver.frames import OUTLINES_ADAPTER, get_outlines_path
from tests.support.builders import read_rows
from tests.support.corrected_maps import MapSpec, convert_to_degrees, write_field_map

# The first map spans -20 to 20 m east, and the second 10 to 50 m.
PLOT_EASTINGS = {"west": -10, "middle": 15, "east": 40}


def make_plot(position, plot_id=None, half_width=2, **fields):
    east = PLOT_EASTINGS[position]
    outline = convert_to_degrees(shapely.box(east - half_width, -half_width, east + half_width, half_width))
    return PlotOutline(id=plot_id or position, wkt=outline.wkt, **({"role": "plot"} | fields))


def read_field_table(directory, *plot_lists):
    """Return the rows for two maps of SPAD 40 + east / 2, which were sent with these plots."""
    map_files = []
    for index, plots in enumerate(plot_lists):
        path = get_outlines_path(directory, f"map-{index}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(OUTLINES_ADAPTER.dump_json(plots))
        map_files.append(
            MapSpec(index, 30 * index).write_map_file(directory, lambda positions: 40 + positions.real / 2)
        )
    return read_rows(write_field_map(directory, map_files).path.with_suffix(".zones.csv"))


@pytest.mark.slow
@pytest.mark.parametrize("revision", [None, "b"])
@pytest.mark.parametrize("change", [{"below": 45}, {"half_width": 1}, {"role": "compared"}])
def test_reconfigured_plot_is_listed_once(tmp_path, change, revision):
    before = [make_plot(position) for position in ("west", "middle")]
    after = [make_plot(position, revision=revision, **change) for position in ("middle", "east")]
    rows = read_field_table(tmp_path, before, after)
    assert [row["id"] for row in rows] == ["east", "west", "middle"]
    assert [float(row["mean"]) for row in rows] == pytest.approx([60, 35, 47.5], abs=0.2)
    assert rows[2]["looks"] == ("1" if "half_width" in change else "2")


def test_newest_reference_and_threshold_apply_to_all_plots(tmp_path):
    old = {"revision": "a", "below": 10}
    new = {"revision": "b", "below": 40}
    before = [make_plot("west", role="reference", **old), make_plot("middle", role="compared", **old)]
    after = [make_plot("middle", role="compared", **new), make_plot("east", role="reference", **new)]
    rows = read_field_table(tmp_path, before, after)
    assert [float(row["sufficiency"]) for row in rows] == pytest.approx([1, 35 / 60, 47.5 / 60], abs=0.01)
    assert [float(row["below"]) for row in rows] == [0, 1, 0]


def test_renamed_plot_keeps_only_its_new_id(tmp_path):
    before = [make_plot(position, revision="a") for position in ("west", "middle")]
    rows = read_field_table(tmp_path, before, [make_plot("middle", "renamed", revision="b")])
    assert [row["id"] for row in rows] == ["west", "renamed"]


def test_separate_plots_with_one_id_are_all_listed(tmp_path):
    west, middle, east = (make_plot(position, "N0", revision="a") for position in PLOT_EASTINGS)
    rows = read_field_table(tmp_path, [west, middle], [middle, east])
    assert sorted(float(row["mean"]) for row in rows) == pytest.approx([35, 47.5, 60], abs=0.2)
