"""Raw DJI and MicaSense captures, simulated: calibration, alignment, panels and flights."""

from dataclasses import replace

import numpy as np
import pytest
import rasterio

from edge_runtime.flight.opening import FlightState, open_flight
from edge_runtime.inputs.loading import open_scenes
from edge_runtime.sensors.options import InputOptions
from tests.support.builders import make_identity_model, read_raster, read_scene, write_file
from tests.support.cameras import (
    DJI_SENSOR_SCALE,
    SENSOR_BIAS,
    CaptureSpec,
    compute_bare_soil_reflectance,
    compute_true_reflectance,
    make_flight_line,
    make_panel_capture_spec,
    write_dji_capture,
    write_micasense_capture,
)
from tests.support.captures import (
    assert_reflectance_recovered,
    measure_reflectance_error,
    open_single_scene,
    read_captures,
)
from tests.support.commands import run_cli, run_cli_expecting_error, run_cli_json
from tests.support.offsets import measure_median_offset

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("angles", [{"yaw": 30}, {"yaw": 210, "roll": 180}, {"yaw": -100, "pitch": -78, "roll": 4}])
def test_dji_capture_recovers_reflectance_at_any_attitude(tmp_path, angles):
    scene = open_single_scene(*write_dji_capture(tmp_path, CaptureSpec(**angles)))
    assert scene.metadata.radiometry == "sensor-only"
    assert scene.metadata.cautions == ()
    assert_reflectance_recovered(scene, DJI_SENSOR_SCALE)


def test_micasense_light_sensor_calibration(tmp_path):
    scene = open_single_scene(*write_micasense_capture(tmp_path, CaptureSpec(yaw=70, pitch=-84)), height=40)
    assert [str(band) for band in scene.bands][3:] == ["rededge 717 nm", "nir 840 nm"]
    assert_reflectance_recovered(scene, [1 / SENSOR_BIAS[band.centre] for band in scene.bands])


def test_bands_align_without_factory_angles(tmp_path):
    scene = open_single_scene(
        *write_micasense_capture(tmp_path, CaptureSpec(drift=0.02), elements={"Camera:RigRelatives": None}), height=40
    )
    truth = compute_true_reflectance(scene.grid, [band.centre for band in scene.bands])
    offsets = [
        measure_median_offset(actual, expected, 64) for actual, expected in zip(read_scene(scene), truth, strict=True)
    ]
    assert max(offsets) < 0.2
    assert scene.metadata.alignment_error < 0.3


def test_featureless_capture_reuses_last_alignment(tmp_path):
    write_micasense_capture(tmp_path, CaptureSpec(1, surface=compute_bare_soil_reflectance))
    write_micasense_capture(tmp_path, CaptureSpec(2, seconds=2))
    write_micasense_capture(tmp_path, CaptureSpec(3, seconds=4, surface=compute_bare_soil_reflectance))
    first, textured, featureless = open_scenes([tmp_path], InputOptions())
    assert "only the factory geometry" in str(first.metadata.cautions[0])
    assert "the last good alignment" in str(featureless.metadata.cautions[0])
    np.testing.assert_array_equal(featureless.source.alignment.to_rays, textured.source.alignment.to_rays)


def test_early_dls2_firmware_uses_direct_and_scattered_irradiance(tmp_path):
    elements = {"DLS:DirectIrradiance": 100, "DLS:ScatteredIrradiance": 10}
    band_paths = write_micasense_capture(tmp_path, CaptureSpec(), "Altum", "v1.2.0", elements)
    # The sun's elevation is 75 degrees at the capture's position and time, and sin(75 degrees) is 0.966.
    assert float(run_cli("inspect", band_paths[0]).stdout.split("light sensor: ")[1]) == pytest.approx(
        0.966 + 0.1, abs=0.01
    )


def test_captures_are_grouped_by_tags_and_other_files_skipped(tmp_path):
    for number, path in enumerate(write_micasense_capture(tmp_path / "card", CaptureSpec())):
        path.rename(path.with_name(f"IMG_00~{9 - number}.TIF"))
    write_micasense_capture(tmp_path / "pan", CaptureSpec(), elements={"Camera:BandName": "Panchro"})[0].rename(
        tmp_path / "card/IMG_0001_6.tif"
    )
    (tmp_path / "card/._IMG_0001_1.tif").write_bytes(b"from macOS")
    assert len(open_single_scene(tmp_path / "card").bands) == 5


def test_saturated_pixels_are_nan(tmp_path):
    def compute_glint_reflectance(wavelength, east, north):
        return np.where(np.hypot(east, north) < 1, 9.0, 0.2)

    run_cli(
        "calibrate",
        *write_micasense_capture(tmp_path, CaptureSpec(surface=compute_glint_reflectance)),
        no_warp=True,
        out=tmp_path / "r.tif",
    )
    green = read_raster(tmp_path / "r.tif")[1]
    assert np.isnan(green).sum() == pytest.approx(np.pi * (700 / 40) ** 2, rel=0.03)
    np.testing.assert_allclose(green[np.isfinite(green)], 0.2 / SENSOR_BIAS[560], rtol=0.02)
    model = write_file(make_identity_model("nir"), tmp_path / "model.onnx")
    assert "not aligned" in run_cli_expecting_error("map", tmp_path / "r.tif", model=model, out=tmp_path / "m.tif")


def test_missing_height_gives_map_without_georeference(tmp_path):
    model = write_file(make_identity_model("nir", low=0), tmp_path / "model.onnx")
    summary = run_cli_json(
        "map", *write_micasense_capture(tmp_path, CaptureSpec()), model=model, out=tmp_path / "m.tif", mask="none"
    )
    assert summary["west"] is None
    assert summary["width"] == 640
    assert summary["target"] == "relative chlorophyll"
    assert any("give --height" in note for note in summary["notes"])


def test_unknown_dji_level_is_matched_to_model(tmp_path):
    model = write_file(make_identity_model("nir", nir_level=0.45), tmp_path / "model.onnx")
    summary = run_cli_json("map", *write_dji_capture(tmp_path, CaptureSpec()), model=model, out=tmp_path / "m.tif")
    assert summary["ranking"]
    assert summary["median"] == pytest.approx(0.45, rel=0.03)


def test_missing_or_truncated_band_file_is_rejected(tmp_path):
    paths = write_dji_capture(tmp_path, CaptureSpec())
    model = write_file(make_identity_model("NDRE"), tmp_path / "model.onnx")
    assert "needs nir 860 nm" in run_cli_expecting_error("map", *paths[:3], model=model, out=tmp_path / "r.tif")
    paths[2].write_bytes(paths[2].read_bytes()[:300_000])
    message = run_cli_expecting_error("calibrate", *paths, out=tmp_path / "r.tif")
    assert f"{paths[2]}: the file is cut short" in message


@pytest.mark.parametrize(
    ("tags", "message"), [({"LS_status": 0}, "only raw counts"), ({"SensorGain": "?"}, "dji:SensorGain is damaged")]
)
def test_unusable_calibration_tag_is_rejected(tmp_path, tags, message):
    paths = write_dji_capture(tmp_path, CaptureSpec(), **tags)
    assert message in run_cli_expecting_error("calibrate", *paths, out=tmp_path / "r.tif")


def write_tagged_micasense_capture(directory, spec):
    """Write a MicaSense capture, tagged as a panel shot if its number is 0."""
    return write_micasense_capture(
        directory, spec, elements={"Camera:CalibrationPicture": 2 if spec.number == 0 else 0}
    )


class TestPanel:
    @pytest.mark.parametrize("write_capture", [write_dji_capture, write_tagged_micasense_capture])
    def test_detected_panel_gives_true_reflectance(self, tmp_path, write_capture):
        write_capture(tmp_path, make_panel_capture_spec())
        write_capture(tmp_path, CaptureSpec())
        scene = open_single_scene(tmp_path, panel_reflectance="0.5", height=40)
        assert scene.metadata.source.endswith("0001")
        assert scene.metadata.radiometry == "reflectance"
        assert scene.metadata.calibration == "panel"
        assert_reflectance_recovered(scene)

    def test_qr_code_identifies_panel_and_reflectance(self, tmp_path):
        write_micasense_capture(tmp_path, make_panel_capture_spec(code="RP06-1234567-OB_04005001000500"))
        write_micasense_capture(tmp_path, CaptureSpec())
        assert_reflectance_recovered(open_single_scene(tmp_path, height=40))

    def test_tags_give_region_and_reflectance(self, tmp_path):
        tags = {
            "Camera:CalibrationPicture": 2,
            "Camera:ReflectArea": "290,210,350,210,350,270,290,270",
            "Camera:Albedo": 0.5,
        }
        write_micasense_capture(tmp_path, make_panel_capture_spec(), elements=tags)
        write_micasense_capture(tmp_path, CaptureSpec())
        assert_reflectance_recovered(open_single_scene(tmp_path, height=40))

    def test_region_and_per_band_reflectance_options(self, tmp_path):
        panel_paths = write_micasense_capture(tmp_path, make_panel_capture_spec())
        band_paths = write_micasense_capture(tmp_path, CaptureSpec())
        values = "Blue=25%,green=0.5,red=0.5,red edge=0.5,NIR=0.5"
        scene = open_single_scene(
            *band_paths, panel=(panel_paths[0],), panel_region="290,210,350,270", panel_reflectance=values, height=40
        )
        assert_reflectance_recovered(scene, [0.5, 1, 1, 1, 1])

    def test_unknown_reflectance_gives_only_height(self, tmp_path):
        panel_paths = write_micasense_capture(tmp_path, make_panel_capture_spec())
        band_paths = write_micasense_capture(tmp_path, CaptureSpec())
        scene = open_single_scene(*band_paths, panel=tuple(panel_paths))
        assert scene.metadata.radiometry == "sensor-only"
        assert scene.grid.pixel_size == pytest.approx(40 / 700, rel=0.02)
        assert "--panel-reflectance" in run_cli_expecting_error(
            "calibrate", *band_paths, panel=panel_paths[0], light="panel", out=tmp_path / "r.tif"
        )

    @pytest.mark.parametrize(
        ("spec", "options", "message"),
        [
            (replace(make_panel_capture_spec(), sun=2.2), {}, "saturated"),
            (make_panel_capture_spec(shade=0.03), {}, "partly shaded"),
            (make_panel_capture_spec(shade=0.03), {"panel_region": "280,200,370,280"}, "partly shaded"),
            (make_panel_capture_spec(shade=-1), {"panel_region": "290,210,350,270"}, "in shade"),
        ],
    )
    def test_saturated_or_shaded_panel_is_rejected(self, tmp_path, spec, options, message):
        panel_paths = write_micasense_capture(tmp_path, spec)
        band_paths = write_micasense_capture(tmp_path, CaptureSpec())
        assert message in run_cli_expecting_error(
            "calibrate", *band_paths, panel=panel_paths[0], panel_reflectance=0.5, out=tmp_path / "r.tif", **options
        )

    def test_panel_capture_is_not_mapped(self, tmp_path):
        model = write_file(make_identity_model("NDRE"), tmp_path / "model.onnx")
        assert "never mapped" in run_cli_expecting_error(
            "map", *write_dji_capture(tmp_path, make_panel_capture_spec()), model=model, out=tmp_path / "m.tif"
        )

    @pytest.mark.parametrize(
        ("sun", "light", "method", "level"),
        [
            (0.85, "auto", "panel", 0.85),
            (0.85, "both", "panel and light sensor", 1),
            (0.5, "auto", "panel and light sensor", 1),
            (0.5, "panel", "panel", 0.5),
        ],
    )
    def test_auto_uses_sensor_only_above_change_threshold(self, tmp_path, sun, light, method, level):
        write_dji_capture(tmp_path, make_panel_capture_spec())
        write_dji_capture(tmp_path, CaptureSpec(sun=sun))
        scene = open_single_scene(tmp_path, panel_reflectance="0.5", light=light)
        assert scene.metadata.calibration == method
        assert any("the light changed" in str(note) for note in scene.metadata.cautions) == (sun == 0.5)
        assert_reflectance_recovered(scene, level)


class TestFlight:
    def test_mosaic_corrects_compass_error(self, tmp_path):
        for spec in make_flight_line(5, yaw=5, yaw_error=-13):
            write_micasense_capture(tmp_path, spec)
        scene = open_single_scene(tmp_path, height=40)
        assert "5 of 5 frames were tied" in scene.metadata.placement
        _, scatter = measure_reflectance_error(scene)
        assert scatter < 0.12  # it is over 0.5 with the uncorrected yaw error of 13 degrees

    def test_gps_outliers_and_unreadable_files_are_skipped_with_cautions(self, tmp_path):
        specs = make_flight_line(6)
        specs[0], specs[3] = (replace(spec, gps_error=(9000, 0)) for spec in (specs[0], specs[3]))
        band_paths = [write_dji_capture(tmp_path, spec) for spec in specs]
        band_paths[5][1].write_bytes(b"")
        scene = open_single_scene(tmp_path)
        notes = " ".join(map(str, scene.metadata.cautions))
        assert "0001, DJI_20260615030006_0004: a stray GPS fix" in notes
        assert "0006: band files are missing" in notes
        assert "1 unreadable file" in notes
        assert_reflectance_recovered(scene, DJI_SENSOR_SCALE, max_scatter=0.05)

    def test_flight_splits_at_time_and_distance_gaps(self, tmp_path):
        later_specs = make_flight_line(2, first_number=3, seconds=3600)
        distant_specs = make_flight_line(2, first_number=5, seconds=3700, east=2000)
        for spec in [*make_flight_line(2), *later_specs, *distant_specs]:
            write_dji_capture(tmp_path / "card", spec)
        run_cli(
            "map",
            tmp_path / "card",
            model=write_file(make_identity_model("NDRE"), tmp_path / "model.onnx"),
            out=tmp_path / "maps/m.tif",
        )
        map_paths = sorted((tmp_path / "maps").glob("*.tif"))
        assert [path.stem[-4:] for path in map_paths] == ["0001", "0003", "0005"]
        for path in map_paths:
            with rasterio.open(path) as dataset:
                assert max(dataset.shape) < 800

    def test_explicit_panel_keeps_detected_panel_and_skips_capture_without_irradiance(self, tmp_path):
        panel_paths = write_dji_capture(
            tmp_path / "other", replace(make_panel_capture_spec(), number=9, seconds=3000, sun=0.6), LS_status=0
        )
        write_dji_capture(tmp_path / "card", make_panel_capture_spec())
        first, second = make_flight_line(2, sun=0.5)
        write_dji_capture(tmp_path / "card", first)
        write_dji_capture(tmp_path / "card", second, LS_status=0)
        scene = open_single_scene(tmp_path / "card", panel=tuple(panel_paths), panel_reflectance="0.5")
        assert "0002: no light sensor reading" in " ".join(map(str, scene.metadata.cautions))
        assert_reflectance_recovered(scene)

    @pytest.mark.parametrize("options", [{}, {"height": 70}])
    def test_overlaps_override_missing_or_wrong_height(self, tmp_path, options):
        for spec in make_flight_line(4):
            write_micasense_capture(tmp_path, spec)
        scene = open_single_scene(tmp_path, **options)
        assert scene.metadata.cautions == ()
        assert scene.grid.pixel_size == pytest.approx(40 / 700, rel=0.02)

    def test_saturation_tilt_and_light_change_give_cautions(self, tmp_path):
        for spec in (CaptureSpec(1), CaptureSpec(2, north=10, seconds=2, pitch=-70, sun=2.4)):
            write_micasense_capture(tmp_path, spec)
        metadata = open_single_scene(tmp_path, height=40).metadata
        assert metadata.saturation > 0.02
        assert metadata.light_change == 2.4
        assert metadata.tilt == pytest.approx(20, abs=0.2)  # measured from the overlap
        assert all(word in " ".join(map(str, metadata.cautions)) for word in ("saturated", "light changed", "tilted"))


def test_reopened_capture_is_compared_with_previous_capture(tmp_path):
    state = FlightState()
    specs = (CaptureSpec(1), CaptureSpec(2, seconds=2, sun=0.5))
    first, second = (read_captures(write_dji_capture(tmp_path, spec))[0] for spec in specs)
    scenes = [open_flight([capture], [], InputOptions(), state=state)[0] for capture in (first, second, second)]
    assert [scene.metadata.light_change for scene in scenes] == [None, 2, 2]
