"""Simulated captures of the RedEdge Dual and the Sequoia, 12-bit files, and a shaded light sensor."""

from dataclasses import replace

import numpy as np
import pytest
import tifffile

from edge_runtime.core.errors import InputError
from edge_runtime.sensors.options import InputOptions
from edge_runtime.service.directory_watcher import DirectoryWatcher
from tests.support.builders import read_rows, read_scene, write_rows
from tests.support.cameras import (
    CaptureSpec,
    compute_ground_reflectance,
    make_panel_capture_spec,
    make_panel_surface,
    write_dji_capture,
    write_micasense_capture,
    write_sequoia_capture,
)
from tests.support.captures import assert_reflectance_recovered, open_single_scene
from tests.support.commands import run_cli, run_cli_json
from trainer.simulation.spectra import compute_leaf_reflectance

pytestmark = pytest.mark.slow

DUAL_BAND_NAMES = ["444", "blue", "531", "green", "650", "red", "705", "rededge", "740", "nir"]
PANEL_OPTIONS = {"panel_reflectance": "0.5", "height": 40}


def test_dual_keeps_ten_bands_through_map_extract_and_study(tmp_path):
    panel_path = write_micasense_capture(tmp_path / "in", make_panel_capture_spec(), dual=True)[0]
    options = PANEL_OPTIONS | {"panel": panel_path}
    band_paths = write_micasense_capture(tmp_path / "flight", CaptureSpec(), dual=True)
    assert_reflectance_recovered(open_single_scene(*band_paths, **PANEL_OPTIONS, panel=[panel_path]))
    assert run_cli_json("map", *band_paths, **options, out=tmp_path / "m.tif")["model_starter"] == "rededge-dual"
    squares = [[x, y, x + 30, y + 30, 30 + x / 20 + y / 50] for x in range(100, 500, 80) for y in range(100, 400, 80)]
    samples_path = write_rows(tmp_path / "r.csv", ["left", "top", "right", "bottom", "spad"], squares)
    run_cli("extract", *band_paths, **options, samples=samples_path, no_textures=True, out=tmp_path / "t.csv")
    assert list(read_rows(tmp_path / "t.csv")[0])[-10:] == DUAL_BAND_NAMES
    run_cli("study", tmp_path / "t.csv", target="spad", learner="ridge", out=tmp_path / "study")
    assert run_cli_json("map", *band_paths, **options, model=tmp_path / "study/model.onnx", out=tmp_path / "s.tif")[
        "mean"
    ]


def test_spectra_are_resampled_to_dual_bands(tmp_path):
    spad = np.linspace(20, 58, 30)
    wavelengths = np.arange(400, 951, 3)
    table = write_rows(
        tmp_path / "t.csv", ["spad", *wavelengths], np.c_[spad, compute_leaf_reflectance(wavelengths, spad).T]
    )
    run_cli("study", table, target="spad", learner="ridge", camera="rededge-dual", recipe="pepper", out=tmp_path / "a")
    run_cli("adapt", "rededge-dual", table, target="spad", out=tmp_path / "m.onnx")
    assert "740 nm" in run_cli("inspect", tmp_path / "m.onnx").stdout


@pytest.mark.parametrize(("directory", "camera"), [("SYNC0001SET/000", None), ("card", "rededge-dual")])
def test_watcher_reports_incomplete_dual_capture(tmp_path, directory, camera):
    paths = write_micasense_capture(tmp_path / directory, CaptureSpec(), dual=True)
    for path in paths[5:]:
        path.unlink()
    (job,) = DirectoryWatcher(tmp_path, InputOptions(camera=camera), 0).scan_jobs()
    assert job.error == "only 5 of its 10 band files came"


def test_sequoia_is_undistorted_and_calibrated_across_sensor_gains(tmp_path):
    write_sequoia_capture(tmp_path, make_panel_capture_spec(), gain=2)
    write_sequoia_capture(tmp_path, CaptureSpec(sun=0.6, drift=0), gain=1)
    scene = open_single_scene(tmp_path, **PANEL_OPTIONS)
    lens = scene.source.capture.reference.lens
    columns, rows = np.meshgrid(np.arange(640), np.arange(480))
    assert lens.fx == pytest.approx(830 * 2 / np.pi, rel=0.002)
    truth = [
        compute_ground_reflectance(band.centre, 40 * (columns - 324) / lens.fx, 40 * (238 - rows) / lens.fx)
        for band in scene.bands
    ]
    assert np.nanpercentile(np.abs(read_scene(scene) / truth - 1), 75) < 0.02
    assert scene.metadata.calibration == "panel and light sensor"
    assert "shoot a panel" in str(open_single_scene(tmp_path, light="sensor").metadata.cautions[0])


def pack_to_12_bits(path, black_level):
    """Rewrite the frame at `path` in place with 12 bits a pixel, and with `black_level` in its tag."""
    with tifffile.TiffFile(path, mode="r+b") as file:
        page = file.pages.first
        bits = np.unpackbits(page.asarray().astype(">u2").view(np.uint8)).reshape(-1, 16)[:, :12]
        start = page.dataoffsets[0]
        file.filehandle.seek(start)
        file.filehandle.write(np.packbits(bits).tobytes())
        sizes = np.array(page.databytecounts) * 3 // 4
        changes = {
            "StripOffsets": start + sizes.cumsum() - sizes,
            "StripByteCounts": sizes,
            "BlackLevel": [black_level] * 4,
        }
        for name, values in (changes | {"BitsPerSample": [12]}).items():
            page.tags[name].overwrite(list(map(int, values)))


@pytest.mark.parametrize(("suffix", "black_level"), [(".tif", 300), (".dng", 4800)])
def test_12_bit_files_match_16_bit_reflectance(tmp_path, suffix, black_level):
    paths = write_micasense_capture(tmp_path, CaptureSpec())
    expected = read_scene(open_single_scene(tmp_path, no_warp=True))
    for path in paths:
        pack_to_12_bits(path.rename(path.with_suffix(suffix)), black_level)
    np.testing.assert_allclose(read_scene(open_single_scene(tmp_path, no_warp=True)), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("write_capture", "sensor_light_fraction"),
    [(write_micasense_capture, 0.25), (write_micasense_capture, 0.5), (write_dji_capture, 0.25)],
)
def test_shaded_sensor_at_panel_capture_is_ignored(tmp_path, write_capture, sensor_light_fraction):
    panel_path = write_capture(
        tmp_path / "panel", replace(make_panel_capture_spec(), sensor_shade=sensor_light_fraction)
    )[0]
    scene = open_single_scene(*write_capture(tmp_path, CaptureSpec()), **PANEL_OPTIONS, panel=[panel_path])
    assert_reflectance_recovered(scene)
    assert "the light sensor was shaded" in str(scene.metadata.cautions[0])


@pytest.mark.parametrize("write_capture", [write_micasense_capture, write_dji_capture])
def test_true_irradiance_increase_is_applied(tmp_path, write_capture):
    panel_path = write_capture(tmp_path / "panel", replace(make_panel_capture_spec(), sun=0.35))[0]
    assert_reflectance_recovered(
        open_single_scene(*write_capture(tmp_path, CaptureSpec()), **PANEL_OPTIONS, panel=[panel_path])
    )


def test_shade_detection_accepts_white_ground(tmp_path):
    def open_with_panel_on_ground(ground_reflectance, panel_light_fraction):
        def surface(wavelength, east, north):
            return np.where(
                np.maximum(abs(east), abs(north)) < 0.2,
                panel_light_fraction * make_panel_surface()(wavelength, east, north),
                ground_reflectance,
            )

        panel_path = write_micasense_capture(
            tmp_path / str(ground_reflectance), replace(make_panel_capture_spec(), surface=surface)
        )[0]
        return open_single_scene(
            *write_micasense_capture(tmp_path / "flight", CaptureSpec()),
            **PANEL_OPTIONS,
            panel=[panel_path],
            panel_region="290,210,350,270",
        )

    assert_reflectance_recovered(open_with_panel_on_ground(0.8, 1))
    with pytest.raises(InputError, match="the panel is in shade"):
        open_with_panel_on_ground(0.25, 0.3)
