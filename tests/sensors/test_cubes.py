"""Hyperspectral cubes, simulated: ENVI layouts, headers, references, scaling and leaves."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter

from edge_runtime.core import scene as core_scene
from edge_runtime.core.errors import InputError
from edge_runtime.core.windows import Window
from edge_runtime.io.raster.envi_header import read_header
from edge_runtime.sensors.cubes import files as cube_files
from edge_runtime.sensors.cubes.scene import open_cube
from edge_runtime.sensors.options import InputOptions
from tests.support.builders import get_float_column, make_identity_model, read_raster, read_rows, read_scene, write_file
from tests.support.captures import open_single_scene
from tests.support.commands import run_cli, run_cli_expecting_error, run_cli_json
from trainer.simulation.scans import SCAN_WAVELENGTHS, simulate_leaf_scan, simulate_raw_counts, write_envi, write_specim

REFLECTANCE, TRUTH, LEAF_SPAD = simulate_leaf_scan()
WHITE = np.ones((len(SCAN_WAVELENGTHS), 5, REFLECTANCE.shape[2]))


def open_with_references(directory, scan=None, white=None, **options):
    """Write a raw scan with its references, and open it. `scan` and `white` replace the simulated counts."""
    if white is None:
        white = simulate_raw_counts(WHITE, seed=1)
    if scan is None:
        scan = simulate_raw_counts(REFLECTANCE)
    white_path = write_envi(directory / "w.raw", white, "bip", wavelengths=None)
    dark_path = write_envi(directory / "d.raw", simulate_raw_counts(0 * WHITE, seed=2))
    return open_single_scene(write_envi(directory / "scan.raw", scan), white=white_path, dark=dark_path, **options)


@pytest.mark.parametrize("interleave", ["bil", "BIP", "Bsq"])
@pytest.mark.parametrize(("dtype", "scale"), [("<f4", 0), (">f8", False), (">u2", 10000), ("<i2", 10000)])
def test_interleaves_and_dtypes_read_identically(tmp_path, interleave, dtype, scale):
    raw_values = (REFLECTANCE * (scale or 1)).astype(dtype)
    scene = open_single_scene(
        write_envi(tmp_path / "a.b c.DAT", raw_values, interleave, offset=77, reflectance_scale_factor=scale)
    )
    np.testing.assert_allclose(
        scene.read_window(Window(3, 40, 5, 31), [70, 2]), REFLECTANCE[[70, 2], 3:40, 5:31], atol=1e-4
    )
    assert scene.metadata.radiometry == "reflectance"


@pytest.mark.parametrize("interleave", ["bil", "bip", "bsq"])
@pytest.mark.parametrize("dtype", ["u1", "<u2", ">u2", "<i2", "<f8"])
@pytest.mark.parametrize("window", [Window(0, 72, 0, 78), Window(3, 40, 5, 31), Window(69, 72, 75, 78)])
def test_masked_strips_equal_calibrated_values(tmp_path, monkeypatch, interleave, dtype, window):
    monkeypatch.setattr(cube_files, "_MAPPED_BYTES", 200_000)
    monkeypatch.setattr(cube_files, "_TRANSPOSED_BYTES", 200_000)
    monkeypatch.setattr(core_scene, "_CACHED_VALUE_COUNT", 10_000)
    rng = np.random.default_rng(0)
    counts = rng.integers(20, 256, REFLECTANCE.shape)
    references = {
        name: write_envi(tmp_path / f"{name}.raw", rng.integers(*levels, WHITE.shape).astype(dtype))
        for name, levels in {"white": (200, 240), "dark": (5, 15)}.items()
    }
    scene = open_single_scene(write_envi(tmp_path / "scan.raw", counts.astype(dtype), interleave), **references)
    calibrated = (counts.astype(np.float32) - scene.correction.dark) * scene.correction.gain
    expected = np.where(counts == 255, np.nan, calibrated)[:, *window.slices]
    mask = rng.random(window.shape) < rng.random((window.shape[0], 1))
    mask[1] = False
    mask[-1] = True  # the last values of the file
    bands = [109, *range(40)]
    _, pixels, planes = zip(*scene.iter_masked_strips(window, mask, bands, [109, 3]), strict=True)
    np.testing.assert_array_equal(np.concatenate(pixels, axis=1), expected[bands][:, mask])
    np.testing.assert_array_equal(np.concatenate(planes, axis=1), expected[[109, 3]])
    np.testing.assert_array_equal(scene.read_window(window, bands), expected[bands])


@pytest.mark.parametrize(
    "wavelength_entry",
    [
        "wavelength = {450.5, 550.25, 700}",
        "Wavelength={\r\n450,5, 550,25, 700,0}",
        "wavelength  = {450.5\n,550.25\n;a comment\n,700,\n}",
        "wavelength units = Unknown\nwavelength = {0.4505,0.55025,0.7}",
        'description = {{a = b}\n{c}}\nband names = {"a, b", "c", "d"}\nwavelength = {450.5,550.25,700}',
    ],
)
def test_header_syntax_variants_are_parsed(tmp_path, wavelength_entry):
    (tmp_path / "a.hdr").write_bytes(
        f"ENVI\n{wavelength_entry}\n;Exposure (ms) = 12,5\nsamples=1\nLines = 2\nbands = 3".encode()
    )
    header = read_header(tmp_path / "a.hdr")
    assert [band.centre for band in header.bands] == [450.5, 550.25, 700]
    assert header.shape == (3, 2, 1)
    assert header.exposure.tolist() == [12.5]


@given(data=st.data())
def test_damaged_header_is_rejected_or_matches_data(tmp_path_factory, data):
    header = write_envi(
        tmp_path_factory.mktemp("cube") / "a.raw", REFLECTANCE[:3, :4, :5].astype("f4"), wavelengths=[550, 670, 800]
    )
    text = header.read_text()
    position = data.draw(st.integers(0, len(text)))
    insertion = data.draw(st.sampled_from([*"{}=,;-9\n", "nan", "9" * 30]))
    deletion_length = data.draw(st.integers(0, 9))
    header.write_text(text[:position] + insertion + text[position + deletion_length :])
    try:
        scene = open_single_scene(header)
    except InputError:
        return
    assert read_scene(scene).size == 60


def test_negative_integers_and_infinite_counts_are_read_correctly(tmp_path):
    signed_values = (REFLECTANCE * 1e4).astype("i2")
    signed_values[:, 0, 0] = -100
    scene = open_single_scene(write_envi(tmp_path / "a.raw", signed_values, reflectance_scale_factor=10000))
    np.testing.assert_allclose(read_scene(scene)[:, 0, 0], -0.01)
    counts = (REFLECTANCE * 1e4).astype("f4")
    counts[0, 0, :3] = -np.inf, np.inf, -1e30
    scene = open_cube(write_envi(tmp_path / "b.raw", counts), InputOptions())
    assert scene.metadata.radiometry == "counts"
    assert np.isnan(read_scene(scene)[0, 0, :3]).tolist() == [True, True, False]


def test_no_data_and_bad_bands_are_undefined(tmp_path):
    raw_values = (REFLECTANCE * 1e4).astype("i2")
    raw_values[:, 0, 0] = -99
    good_band_list = "{" + ",".join("0.0" if 690 < wavelength < 750 else "1" for wavelength in SCAN_WAVELENGTHS) + "}"
    header = write_envi(
        tmp_path / "a.raw", raw_values, reflectance_scale_factor=10000, data_ignore_value=-99, bbl=good_band_list
    )
    assert np.isnan(read_scene(open_single_scene(header))[:, 0, 0]).all()
    model = write_file(make_identity_model("R720"), tmp_path / "model.onnx")
    assert "needs 720 nm" in run_cli_expecting_error("map", header, model=model, out=tmp_path / "m.tif")


def test_specim_directory_is_calibrated_across_exposures(tmp_path):
    write_specim(tmp_path, "leaves", REFLECTANCE)
    np.testing.assert_allclose(read_scene(open_single_scene(tmp_path))[20:], REFLECTANCE[20:], atol=0.008)


def test_camera_reflectance_is_preferred_and_not_recalibrated(tmp_path):
    raw_path = write_specim(tmp_path, "7", REFLECTANCE)
    reflectance_path = write_envi(tmp_path / "results" / "REFLECTANCE_7.dat", 0.9 * REFLECTANCE.astype("f4"))
    np.testing.assert_allclose(read_scene(open_single_scene(tmp_path)), 0.9 * REFLECTANCE, atol=1e-6)
    assert "reflectance already" in run_cli_expecting_error(
        "calibrate", reflectance_path, white=raw_path, dark=raw_path, out=tmp_path / "r.tif"
    )


def test_saturated_pixels_and_unlit_columns_are_nan(tmp_path):
    scan = simulate_raw_counts(REFLECTANCE)
    white = simulate_raw_counts(WHITE * np.where(np.arange(WHITE.shape[2]) < 10, 0.05, 1), seed=1)
    scan[60, 5, 40] = 4095
    white[61, 2, 50] = 4095
    scene = open_with_references(tmp_path, scan, white, panel_reflectance="50%")
    expected = 0.5 * REFLECTANCE
    expected[:, :, :10] = np.nan
    expected[60, 5, 40] = np.nan
    expected[61, :, 50] = np.nan
    np.testing.assert_allclose(read_scene(scene)[20:], expected[20:], atol=0.008)
    assert "13% of the width unlit" in str(scene.metadata.cautions[0])


def test_unlit_and_saturated_bands_are_dead(tmp_path):
    white = simulate_raw_counts(WHITE, seed=1)
    white[:3] = simulate_raw_counts(0 * WHITE)[:3]
    white[70] = 4095
    assert open_with_references(tmp_path, white=white).metadata.dead_bands == (0, 1, 2, 70)


def test_frame_camera_uses_whole_frame_reference(tmp_path):
    illumination = np.linspace(1, 0.8, REFLECTANCE.shape[1])[:, None] * np.ones_like(REFLECTANCE)
    references = {
        name: write_envi(tmp_path / f"{name}.raw", simulate_raw_counts(values), "bsq")
        for name, values in {"white": illumination, "dark": 0 * illumination}.items()
    }
    scene = open_single_scene(
        write_envi(tmp_path / "a.raw", simulate_raw_counts(REFLECTANCE * illumination, seed=3), "bsq"), **references
    )
    np.testing.assert_allclose(read_scene(scene)[30:], REFLECTANCE[30:], atol=0.012)


@pytest.mark.parametrize(
    ("reference_names", "message"),
    [
        ({}, "--white and --dark"),
        ({"white": "w"}, "no dark reference"),
        ({"white": "d", "dark": "w"}, "swapped"),
        ({"white": "narrow", "dark": "d"}, "77 samples"),
    ],
)
def test_missing_or_mismatched_references_are_rejected(tmp_path, reference_names, message):
    reflectances = {"w": WHITE, "d": 0 * WHITE, "narrow": WHITE[:, :, 1:]}
    scan_path = write_envi(tmp_path / "a.raw", simulate_raw_counts(REFLECTANCE))
    references = {
        option: write_envi(tmp_path / f"{name}.raw", simulate_raw_counts(reflectances[name]))
        for option, name in reference_names.items()
    }
    assert message in run_cli_expecting_error("calibrate", scan_path, out=tmp_path / "r.tif", **references)


@pytest.mark.parametrize(
    ("name", "entries", "message"), [("b_RAD.raw", {}, "radiance"), ("c.raw", {"data_type": 6}, "complex")]
)
def test_unsupported_values_are_rejected(tmp_path, name, entries, message):
    header_path = write_envi(tmp_path / name, REFLECTANCE, **entries)
    assert message in run_cli_expecting_error("calibrate", header_path, out=tmp_path / "r.tif")


def test_truncated_data_file_is_rejected(tmp_path):
    header_path = write_envi(tmp_path / "a.raw", simulate_raw_counts(REFLECTANCE))
    header_path.with_suffix(".raw").write_bytes(bytes(1000))
    assert "cut short" in run_cli_expecting_error("calibrate", header_path, out=tmp_path / "r.tif")


def test_leaf_table_is_in_reading_order_and_survives_calibrate(tmp_path):
    write_specim(tmp_path / "in", "leaves", REFLECTANCE)
    model = write_file(make_identity_model("R550 / R800"), tmp_path / "model.onnx")
    summary = run_cli_json("map", tmp_path / "in", model=model, out=tmp_path / "m.tif")
    rows = read_rows(tmp_path / "m.leaves.csv")
    assert np.corrcoef(get_float_column(rows, "mean"), LEAF_SPAD)[0, 1] < -0.97
    assert get_float_column(rows, "pixels").sum() == summary["pixels"]
    assert get_float_column(rows, "mean")[4] == pytest.approx(
        np.nanmean(read_raster(tmp_path / "m.tif")[0, 36:, 26:52]), rel=1e-4
    )
    assert "leaves: 6, numbered in" in run_cli("calibrate", tmp_path / "in", out=tmp_path / "r.tif").stdout
    run_cli("map", tmp_path / "r.tif", model=model, out=tmp_path / "again.tif")
    assert [row | {"map": summary["id"], "file": "m.tif"} for row in read_rows(tmp_path / "again.leaves.csv")] == rows


def test_overexposed_scan_is_unfit_and_keeps_leaf_numbers(tmp_path):
    write_specim(tmp_path / "in", "leaves", REFLECTANCE, exposure=29)
    model = write_file(make_identity_model("R550 / R800"), tmp_path / "model.onnx")
    summary = run_cli_json("map", tmp_path / "in", model=model, out=tmp_path / "m.tif")
    assert summary["verdict"] == "unfit"
    assert "saturation" in summary["notes"][0]
    assert len(read_rows(tmp_path / "m.leaves.csv")) == 6
    run_cli("map", tmp_path / "in", model=model, out=tmp_path / "m.tif", mask="none", overwrite=True)
    assert not (tmp_path / "m.leaves.csv").exists()


def test_envi_band_names_get_camera_wavelengths(tmp_path):
    header = write_envi(
        tmp_path / "a.raw", REFLECTANCE[[33, 52, 68, 93]], wavelengths=None, band_names="{Green, Red, Red edge, NIR}"
    )
    assert [str(band) for band in open_single_scene(header, camera="mavic3m").bands][2] == "rededge 730 nm"


def assert_calibrated(scene, columns=slice(None)):
    np.testing.assert_allclose(read_scene(scene)[30:90, :, columns], REFLECTANCE[30:90, :, columns], atol=0.01)


@pytest.mark.parametrize(
    "names",
    [
        ("WHITEREF_tray", "DARKREF_tray"),
        ("white", "dark"),
        ("tray_white", "tray_dark"),
        ("white tile 2", "DarkCurrent"),
    ],
)
@pytest.mark.parametrize(
    ("convert_counts", "entries"),
    [(lambda counts: (counts / 4095).astype("f4"), {}), (np.asarray, {"reflectance_scale_factor": 4095})],
)
def test_sibling_references_are_applied_to_any_dtype(tmp_path, names, convert_counts, entries):
    for name, reflectance in zip(("tray", *names), (REFLECTANCE, WHITE, 0 * WHITE), strict=True):
        write_envi(tmp_path / f"{name}.raw", convert_counts(simulate_raw_counts(reflectance)), **entries)
    assert_calibrated(open_single_scene(tmp_path))


def test_calibrated_scan_ignores_white_with_caution(tmp_path):
    for name, values in {
        "white_clover": REFLECTANCE.astype("f4"),
        "white": simulate_raw_counts(WHITE),
        "dark": simulate_raw_counts(0 * WHITE),
    }.items():
        write_envi(tmp_path / f"{name}.raw", values)
    scene = open_single_scene(tmp_path)
    assert_calibrated(scene)
    assert "white.hdr was not applied" in str(scene.metadata.cautions[0])


@pytest.mark.parametrize("interleave", ["bil", "bsq"])
def test_partial_white_tile_is_detected(tmp_path, interleave):
    tile = np.full(REFLECTANCE.shape, 0.03)
    tile[:, 20:45, 8:] = 1
    for name, values in {"tray": REFLECTANCE, "white": gaussian_filter(tile, (0, 1, 0)), "dark": 0 * tile}.items():
        write_envi(tmp_path / f"{name}.raw", simulate_raw_counts(values), interleave)
    scene = open_single_scene(tmp_path)
    assert_calibrated(scene, slice(8, None))
    assert np.isnan(read_scene(scene)[:, :, :8]).all()


def test_no_dark_option_accepts_subtracted_scan(tmp_path):
    for name, reflectance in {"tray": REFLECTANCE, "whiteReference": WHITE}.items():
        write_envi(
            tmp_path / f"{name}.raw",
            simulate_raw_counts(reflectance).astype("f4") - simulate_raw_counts(0 * WHITE).mean(1, "f4", keepdims=True),
        )
    assert "--no-dark if it is subtracted already" in run_cli_expecting_error("map", tmp_path, out=tmp_path / "m.tif")
    assert_calibrated(open_single_scene(tmp_path, no_dark=True))


def format_header_list(values):
    """Return `values`, broadcast to one for each band, as an ENVI header list."""
    return "{" + ", ".join(map(str, np.broadcast_to(values, len(SCAN_WAVELENGTHS)))) + "}"


@pytest.mark.parametrize(
    ("prefix", "gains"), [("data", 1e-4), ("data_reflectance", np.linspace(1e-4, 2e-4, len(SCAN_WAVELENGTHS)))]
)
def test_header_gains_and_offsets_are_applied(tmp_path, prefix, gains):
    raw_values = ((REFLECTANCE + 0.1) / np.reshape(gains, (-1, 1, 1))).round().astype("u2")
    entries = {f"{prefix}_gain_values": format_header_list(gains), f"{prefix}_offset_values": format_header_list(-0.1)}
    np.testing.assert_allclose(
        read_scene(open_single_scene(write_envi(tmp_path / "a.raw", raw_values, **entries))), REFLECTANCE, atol=2e-4
    )


@pytest.mark.parametrize(
    "entries",
    [
        {"data_gain_values": format_header_list(SCAN_WAVELENGTHS / 1e6)},
        {"data_gain_values": format_header_list(2), "reflectance_scale_factor": 100},
    ],
)
def test_unsupported_scaling_is_rejected_by_name(tmp_path, entries):
    with pytest.raises(InputError, match="'data gain values'"):
        open_single_scene(write_envi(tmp_path / "a.raw", simulate_raw_counts(REFLECTANCE), **entries))


def test_touching_leaves_get_separate_rows(tmp_path):
    touching = np.concatenate([REFLECTANCE[:, :, :19], REFLECTANCE[:, :, 33:]], axis=2)
    touching = np.concatenate(
        [np.pad(touching[:, :36], [(0, 0), (0, 0), (0, 14)], "edge"), REFLECTANCE[:, 36:]], axis=1
    )
    summary = run_cli_json("map", write_envi(tmp_path / "a.raw", touching.astype("f4")), out=tmp_path / "m.tif")
    assert get_float_column(read_rows(tmp_path / "m.leaves.csv"), "pixels") == pytest.approx([260] * 6, abs=50)
    assert "leaves 1, 2 touch, and were split" in " ".join(summary["notes"])
