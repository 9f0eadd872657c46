"""Real ENVI headers, cubes and spectrometer files, compared with their check values."""

import math
import shutil

import cv2
import numpy as np
import pytest

from edge_runtime.core.errors import InputError
from edge_runtime.core.windows import Window
from edge_runtime.features.leaves import try_find_leaves
from edge_runtime.inputs.loading import open_scenes
from edge_runtime.io.raster.envi_header import read_header
from edge_runtime.sensors.cubes.files import open_cube_file
from edge_runtime.sensors.cubes.references import compute_flat_field_correction
from edge_runtime.sensors.cubes.scene import open_cube
from edge_runtime.sensors.options import InputOptions
from tests.support.builders import read_scene
from tests.support.commands import SHARED_DATA_DIRECTORY, requires_shared_data, run_cli_expecting_error
from trainer.samples.spectrometers.files import read_spectrum

pytestmark = requires_shared_data

LAB_DIRECTORY = SHARED_DATA_DIRECTORY / "lab"
HEADERS = {
    "enmap_micrometers": (177, 460, 2409),
    "envi_wl_implicit_nm": (2, 400, 500),
    "envi_wl_implicit_um": (2, 400, 500),
    "filter-camera_scale-factor-zero": (30, 430, 720),
    "plantcv-written_no-byte-order": (978, 365.534, 987.878),
    "resonon-pika2_mean.spec": (240, 394.6, 885.2192),
    "resonon-pika2_reflectance.bip": (240, 394.6, 885.2192),
    "roijoy_before-crop": (110, 370, 806),
    "soc710_decimal-comma_offset": (128, 377.804178, 1035.990343),
    "soc710_rad.cube": (128, 377.8, 1035.9703),
    "specim-iq_REFLECTANCE_1972": (204, 397.32, 1003.58),
    "specim-lumo-fenix": (363, 379.87, 2503.73),
    "spy-written_nested-braces": (110, 370, 806),
    "vtt-fpi": (4, 481.32, 840),
}
SPECTRA = {
    "svc-sig/BNL13001_000.sig": {550.1: 0.0849, 670.4: 0.0244, 799.9: 0.4596},
    "svc-sig/BNL13001_000_moc.sig": {799.9: 0.4418},
    "svc-sig/250527_0942_R001_T002-de.sig": {549.4: 0.1270, 669.7: 0.0475, 800.3: 0.4067},
    "svc-sig/250527_0942_R001_T002-en.sig": {549.4: 0.1270, 669.7: 0.0475, 800.3: 0.4067},
    "asd/PM01_TIAM_B_LC_REFL00005.asd": {550: 0.08192, 670: 0.03737, 800: 0.39920},
    "asd/ribb00003.asd": {550: 0.06889, 670: 0.03453, 800: 0.39478},
    "asd/3L9257.000": {550: 0.05172, 670: 0.12372, 800: 0.16519},
    "sed/cvars_grape_leaf1_lc_rg_01236.sed": {550: 0.16745, 670: 0.05055, 800: 0.50197},
    "sed/1566060_09506_working.sed": {550: 0.12417, 670: 0.069049, 800: 0.429675},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", HEADERS)
def test_vendor_header_gives_expected_bands(name, tmp_path):
    path = tmp_path / f"{name}.hdr"
    shutil.copyfile(LAB_DIRECTORY / "envi-headers" / path.name, path)
    header = read_header(path)
    with (tmp_path / name).open("wb") as data:
        data.truncate(header.parse_integer("header offset", 0) + math.prod(header.shape) * header.dtype.itemsize)
    bands = open_cube(path, InputOptions()).bands
    band_count, first_wavelength, last_wavelength = HEADERS[name]
    assert len(bands) == band_count
    assert bands[0].centre == first_wavelength
    assert bands[-1].centre == last_wavelength


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("envi-headers/esri-style_not-envi.hdr", "not an ENVI header"),
        ("envi-headers/vtt-fpi.hdr", "data file is missing"),
        ("cube-specim-sediment", "1312 samples by 8 bands, but CORE_XYZ.tif has 1199"),
        ("cube-maize-plant", "raw counts"),
        ("references/headwall-mvx", "is a reference"),
        ("references/hyperbrick-dark", "'data gain values' give radiance"),
    ],
)
def test_unusable_cube_is_rejected_with_cause(tmp_path, path, message):
    assert message in run_cli_expecting_error("calibrate", LAB_DIRECTORY / path, out=tmp_path / "r.tif")


def test_spectrum_without_white_reference_is_rejected():
    with pytest.raises(InputError, match="no white reference"):
        read_spectrum(LAB_DIRECTORY / "asd/v7sample00001.asd")


def test_kernel_cube_matches_check_values():
    directory = LAB_DIRECTORY / "cube-plantcv-kernel"
    options = InputOptions(white=directory / "white_reference_crop.raw", dark=directory / "dark_reference_crop.raw")
    (scene,) = open_scenes([directory], options)
    np.testing.assert_allclose(read_scene(scene)[[160, 270, 380], 15, 21], [0.49268, 0.82784, 0.87391], atol=1e-5)
    raw = open_cube_file(scene.files[0]).read_window(Window.from_shape(scene.grid.shape), range(580))
    assert np.nanmedian((raw - scene.correction.dark) * scene.correction.gain) == pytest.approx(0.28863, abs=1e-4)
    assert scene.bands[max(scene.metadata.dead_bands)].centre == pytest.approx(410, abs=10)
    assert len(try_find_leaves(scene).centres) == 0


def test_ice_cube_matches_check_values():
    (scene,) = open_scenes([LAB_DIRECTORY / "cube-specim-fx10-ice"], InputOptions())
    np.testing.assert_allclose(
        [read_scene(scene).mean(), read_scene(scene)[200, 0, 500]], [0.488612, 0.572085], atol=1e-6
    )
    assert len(try_find_leaves(scene).centres) == 0


def test_maize_plant_mask_matches_reference():
    (scene,) = open_scenes([LAB_DIRECTORY / "cube-maize-plant"], InputOptions())
    red, nir = read_scene(scene)[[26, 53]].astype(float)
    assert [((nir - red) / (nir + red) > threshold).sum() for threshold in (0.2, 0.3, 0.4)] == [12189, 11089, 9972]
    actual_mask = try_find_leaves(scene).numbers > 0
    reference_mask = cv2.imread(str(LAB_DIRECTORY / "cube-maize-plant/binary.jpg"), cv2.IMREAD_GRAYSCALE) > 127
    assert reference_mask[actual_mask].mean() > 0.85  # the reference mask omits much of the stem
    assert actual_mask[reference_mask].mean() > 0.75


def test_unlit_reference_columns_are_invalid():
    white, dark = (
        open_cube_file(LAB_DIRECTORY / f"references/headwall-mvx/{reference_type}Reference.hdr")
        for reference_type in ("white", "dark")
    )
    lit_columns = np.flatnonzero(compute_flat_field_correction(dark, white, dark, None, 1, 0).is_valid[150, 0])
    assert (lit_columns[0], lit_columns[-1] + 1) == (55 + 10, 931 - 10)  # without the panel's blurred edge
    assert dark.header.exposure == pytest.approx([100.003], abs=1e-3)


def test_saturated_white_reference_gives_dead_bands():
    white, dark = (
        open_cube_file(LAB_DIRECTORY / f"cube-specim-sediment/{reference_type}REF_CORE_XYZ.tif")
        for reference_type in ("WHITE", "DARK")
    )
    assert compute_flat_field_correction(dark, white, dark, None, 1, 0).dead_bands[-2:].all()


def test_per_band_exposure_is_parsed():
    assert len(open_cube_file(LAB_DIRECTORY / "references/hyperbrick-dark/obory_dark.dat").header.exposure) == 81


@pytest.mark.parametrize("name", SPECTRA)
def test_spectrum_matches_check_values(name):
    spectrum = read_spectrum(LAB_DIRECTORY / name)
    actual = np.interp(list(SPECTRA[name]), spectrum.wavelengths, spectrum.reflectance)
    np.testing.assert_allclose(actual, list(SPECTRA[name].values()), atol=6e-6)


@pytest.mark.parametrize("name", ["ribb00003", "ribb00004"])
def test_asd_spectrum_matches_vendor_export(name):
    exported = np.loadtxt(LAB_DIRECTORY / f"asd/{name}.asd.txt", delimiter=";", skiprows=1)
    np.testing.assert_allclose(
        read_spectrum(LAB_DIRECTORY / f"asd/{name}.asd").reflectance[:651], exported[:651, 1], atol=1e-11
    )


def test_spectrometer_files_have_increasing_wavelengths_and_expected_flags():
    paths = [
        *LAB_DIRECTORY.glob("svc-sig/*.sig"),
        *LAB_DIRECTORY.glob("sed/*.sed"),
        *(path for path in LAB_DIRECTORY.glob("asd/*.asd") if "v7" not in path.name),
    ]
    spectra = {path.name: read_spectrum(path) for path in paths}
    assert all(
        (np.diff(spectrum.wavelengths) > 0).all() and spectrum.wavelengths[-1] >= 2500 for spectrum in spectra.values()
    )
    assert [name for name, spectrum in spectra.items() if spectrum.is_white_panel] == ["ACPL_D2_P1_T_1_WR_000.sig"]
    assert [name for name, spectrum in spectra.items() if "column" in str(spectrum.caution)] == [
        "1566060_15025_not_working.sed"
    ]


@pytest.mark.parametrize("name", ["asd/ribb00003.asd", "svc-sig/BNL13001_000.sig"])
def test_detector_step_is_removed(name):
    """The uncorrected steps in these files are 0.009 and 0.05."""
    spectrum = read_spectrum(LAB_DIRECTORY / name)
    assert np.abs(np.diff(spectrum.reflectance[np.abs(spectrum.wavelengths - 1000) < 8])).max() < 0.005
