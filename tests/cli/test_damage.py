"""Corrupt and oversized inputs give a clear error in bounded memory and time."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import rasterio

from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mqtt.messages import iter_map_messages
from edge_runtime.zones.zone_tables import zone_table
from tests.support.builders import (
    MAVIC_BANDS,
    UTM_PROFILE,
    make_forest_model,
    read_scene,
    write_file,
    write_raster,
    write_rows,
)
from tests.support.cameras import CaptureSpec, write_dji_capture, write_micasense_capture
from tests.support.commands import build_argv, run_cli, run_cli_expecting_error
from tests.support.plot_files import STRIP_PLOTS, write_plots
from tests.support.processes import REPOSITORY_ROOT
from trainer.simulation.scans import simulate_leaf_scan, write_specim

ROUND_COUNT = int(os.environ.get("DAMAGE_ROUNDS", "25"))


def write_mosaic(directory, orchard):
    values = read_scene(orchard.scene)[:, :150, :200]
    return write_raster(directory / "mosaic.tif", values, list(map(str, MAVIC_BANDS)), tiled=True, compress="deflate")


def prepare_target(file_type, directory, orchard):
    """Write a valid file of `file_type`. Return its path, and the command that reads it (empty for a message)."""
    image_path = write_mosaic(directory, orchard)
    map_path = directory / "map.tif"
    run_cli("map", image_path, out=map_path)
    plots_path = write_plots(directory / "plots.gpkg", STRIP_PLOTS)
    if file_type in ("tile", "item", "zones"):
        messages = list(iter_map_messages(MapFile.open(map_path), zone_table(map_path, plots_path), "d", ["full"]))
        paths = [write_file(message.payload, directory / f"{index}.bin") for index, message in enumerate(messages)]
        topics = [(message.topic, path.name) for message, path in zip(messages, paths, strict=True)]
        (directory / "topics.json").write_text(json.dumps(topics))
        message_index = {"zones": 0, "tile": 1, "item": -1}[file_type]
        return paths[message_index], []
    if file_type in ("map", "plots"):
        command = build_argv("zones", map_path, plots=plots_path, out=directory / "z.csv", overwrite=True)
        return map_path if file_type == "map" else plots_path, command
    output_options = build_argv(out=directory / "out.tif", overwrite=True)
    if file_type in ("dji", "micasense"):
        write_capture = write_dji_capture if file_type == "dji" else write_micasense_capture
        band_paths = write_capture(directory / "card", CaptureSpec())
        return band_paths[0], ["map", directory / "card", *output_options]
    if file_type in ("header", "cube"):
        header_path = write_specim(directory / "tray", "leaves", simulate_leaf_scan()[0])
        target_path = header_path if file_type == "header" else header_path.with_suffix(".raw")
        return target_path, ["map", header_path, *output_options]
    model_path = write_file(make_forest_model("NDRE", "GCI"), directory / "model.onnx")
    target_path = image_path if file_type == "mosaic" else model_path
    return target_path, ["map", image_path, "--model", model_path, *output_options]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the memory limit needs Linux")
@pytest.mark.parametrize(
    "file_type", ["dji", "micasense", "mosaic", "header", "cube", "model", "map", "plots", "tile", "item", "zones"]
)
def test_corrupt_file_gives_clear_error_in_bounded_memory_and_time(file_type, orchard, tmp_path):
    target_path, command = prepare_target(file_type, tmp_path, orchard)
    argv = [sys.executable, "-m", "tests.support.damage", target_path, str(ROUND_COUNT), *command]
    result = subprocess.run(argv, cwd=REPOSITORY_ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-1500:]
    assert json.loads(result.stdout)["refused"] >= (ROUND_COUNT * 0.8 if file_type in ("model", "tile") else 1)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"width": 200_001, "height": 16}, "outside the limits"),
        ({"width": 16_384, "height": 16_384, "tiled": True, "blockxsize": 16_384, "blockysize": 16_384}, "1 GB each"),
    ],
)
def test_image_size_limits_are_enforced(layout, message, tmp_path):
    sparse_profile = {"count": 4, "dtype": "float32", "sparse_ok": True, "compress": "deflate", "bigtiff": "yes"}
    rasterio.open(tmp_path / "huge.tif", "w", "GTiff", **sparse_profile, **layout, **UTM_PROFILE).close()
    assert message in run_cli_expecting_error("map", tmp_path / "huge.tif", out=tmp_path / "map.tif")


@pytest.mark.parametrize(
    ("name", "size_megabytes", "command"),
    [
        ("t.csv", 301, ["predict", "--out", "p.csv"]),
        ("p.toml", 2, ["run"]),
        ("m.onnx", 257, ["inspect"]),
        ("c.hdr", 3, ["inspect"]),
    ],
)
def test_file_size_limits_are_enforced(name, size_megabytes, command, tmp_path):
    with (tmp_path / name).open("wb") as file:
        file.truncate(size_megabytes * 10**6)
    assert "over the limit" in run_cli_expecting_error(*command, tmp_path / name)


def test_column_limit_is_enforced(tmp_path):
    table_path = write_rows(tmp_path / "wide.csv", range(5001), [np.ones(5001)] * 2)
    assert "5,000 columns" in run_cli_expecting_error("predict", table_path, out=tmp_path / "p.csv")


@pytest.mark.slow
def test_plot_limit_is_enforced(orchard, tmp_path):
    run_cli("map", write_mosaic(tmp_path, orchard), out=tmp_path / "map.tif")
    plots_path = write_rows(tmp_path / "many.csv", ["x", "y"], [(1, 2)] * 100_001)
    assert "over the limit" in run_cli_expecting_error(
        "zones", tmp_path / "map.tif", plots=plots_path, out=tmp_path / "z.csv"
    )
