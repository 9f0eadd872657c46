"""Leaf segmentation and numbering, on simulated scans."""

import cv2
import numpy as np
import pytest
from scipy.ndimage import binary_erosion, gaussian_filter

from edge_runtime.core import scene as core_scene
from edge_runtime.core.diagnostics import format_diagnostics
from edge_runtime.features.leaves import try_find_leaves
from edge_runtime.inputs.loading import open_scenes
from edge_runtime.sensors.options import InputOptions
from edge_runtime.zones.leaf_table import compute_leaf_rows
from edge_runtime.zones.map_files import map_images
from edge_runtime.zones.zone_rows import write_zone_csv
from tests.support.builders import get_float_column, make_scene, read_rows
from tests.support.commands import SHARED_DATA_DIRECTORY, requires_shared_data, run_cli
from trainer.simulation.scans import SCAN_WAVELENGTHS, simulate_leaf_scan, write_specim
from trainer.simulation.spectra import interpolate_prospect_reflectance

# Green, red, red edge and NIR.
GREEN = (0.11, 0.05, 0.36, 0.48)
TISSUES = {"white": (0.47, 0.47, 0.48, 0.48), "cream": (0.42, 0.4, 0.48, 0.5), "brown": (0.1, 0.17, 0.24, 0.3)}
STAGES = {"black": 0.03, "grey": 0.22, "white": 0.9}
SHAPE = (120, 200)
ROWS, COLUMNS = np.indices(SHAPE)
CENTRES = [(x, y) for y in (25, 70) for x in (30, 75, 120)]


def draw_ellipse(x, y, half_width=12, half_height=18, degrees=0):
    mask = cv2.ellipse(np.zeros(SHAPE, np.uint8), (x, y), (half_width, half_height), degrees, 0, 360, 1, cv2.FILLED)
    return mask > 0


def draw_rectangle(x, y, width, height, degrees=0):
    corners = np.rint(cv2.boxPoints(((x, y), (width, height), degrees))).astype(np.int32)
    return cv2.fillConvexPoly(np.zeros(SHAPE, np.uint8), corners, 1) > 0


def draw_lobed_leaf(x, y, radius, lobe_count, depth):
    angles = np.arctan2(ROWS - y, COLUMNS - x)
    return np.hypot(ROWS - y, COLUMNS - x) < radius * (1 + depth * np.cos(lobe_count * angles))


LEAF_MASKS = [draw_ellipse(*centre) for centre in CENTRES]
GREEN_LAYERS = [(mask, GREEN) for mask in LEAF_MASKS]


def segment_layers(layers, stage=0.03, falloff=0.0, zoom=1):
    """Paint each (mask, colour) over the stage, and return the leaves of the blurred, noisy scan."""
    values = np.full((4, *SHAPE), stage)
    for mask, colour in layers:
        values[:, mask] = np.reshape(colour, (-1, 1))
    values *= 1 - falloff * ((COLUMNS / SHAPE[1]) ** 2 + ROWS / SHAPE[0]) / 2
    values = gaussian_filter(values.repeat(zoom, 1).repeat(zoom, 2), (0, 0.6, 0.6))
    return try_find_leaves(
        make_scene(values + np.random.default_rng(0).normal(0, 0.006, values.shape), close_range=True)
    )


def count_pixels(leaves):
    return np.bincount(leaves.numbers.ravel())[1:]


@pytest.mark.slow
@pytest.mark.parametrize("falloff", [0, 0.4])
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("tissue", TISSUES)
def test_discoloured_tissue_preserves_numbering_and_area(tissue, stage, falloff):
    painted_mask = (
        LEAF_MASKS[1]
        | (LEAF_MASKS[2] & (ROWS < 27))
        | (LEAF_MASKS[3] & (np.abs(ROWS - 70) < 6))
        | (LEAF_MASKS[4] & draw_ellipse(75, 70, 5, 5))
    )
    expected = segment_layers(GREEN_LAYERS)
    actual = segment_layers([*GREEN_LAYERS, (painted_mask, TISSUES[tissue])], STAGES[stage], falloff)
    np.testing.assert_allclose(actual.centres, CENTRES, atol=1.5)
    np.testing.assert_allclose(count_pixels(actual), count_pixels(expected), rtol=0.2)


@pytest.mark.slow
def test_large_scan_is_outlined_at_full_resolution():
    painted_layer = (LEAF_MASKS[1] | (LEAF_MASKS[2] & (ROWS < 27)), TISSUES["white"])
    expected = segment_layers(GREEN_LAYERS, zoom=7)
    actual = segment_layers([*GREEN_LAYERS, painted_layer], zoom=7)
    np.testing.assert_allclose(count_pixels(actual), count_pixels(expected), rtol=0.01)
    assert format_diagnostics(actual.notes) == ("number 2 has no green tissue, and counts as a leaf by its shape",)


@pytest.mark.parametrize("stage", STAGES)
def test_white_tip_is_leaf(stage):
    leaves = segment_layers([*GREEN_LAYERS, (LEAF_MASKS[0] & (ROWS < 15), TISSUES["white"])], STAGES[stage])
    assert leaves.numbers[11, 30] == 1


def test_white_margin_is_leaf():
    layers = [(mask, TISSUES["white"]) for mask in LEAF_MASKS]
    layers += [(draw_ellipse(*centre, 8, 13), GREEN) for centre in CENTRES]
    expected = count_pixels(segment_layers(GREEN_LAYERS))
    np.testing.assert_allclose(count_pixels(segment_layers(layers)), expected, rtol=0.05)


OBJECTS = {
    "white tile": (draw_rectangle(170, 25, 30, 30), 0.98),
    "white disc": (draw_ellipse(170, 25, 15, 15), 0.98),
    "grey disc": (draw_ellipse(170, 25, 15, 15), 0.5),
    "reference strip": (ROWS > 105, 0.95),
    "tilted label": (draw_rectangle(170, 40, 22, 32, 25) & ~draw_rectangle(170, 40, 3, 18, 25), 0.6),
    "label under a leaf": (draw_rectangle(143, 25, 28, 16), 0.8),
    "wooden ruler": (draw_rectangle(90, 105, 150, 10) & ((COLUMNS % 5 > 0) | (ROWS > 103)), (0.25, 0.35, 0.42, 0.5)),
    "ruler against leaves": (draw_rectangle(90, 93, 150, 10), 0.5),
}


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["black", "grey"])
@pytest.mark.parametrize("name", OBJECTS)
def test_manufactured_object_is_excluded(name, stage):
    leaves = segment_layers([OBJECTS[name], *GREEN_LAYERS], STAGES[stage])
    np.testing.assert_allclose(leaves.centres, CENTRES, atol=0.7)
    assert format_diagnostics(leaves.notes) == ("objects left out as tiles, labels or rulers: 1",)


@pytest.mark.parametrize("shadow_level", [0.45, 0.7])
def test_shadow_on_white_stage_is_excluded(shadow_level):
    shadow_layers = [(draw_ellipse(x + 5, y + 3), shadow_level) for x, y in CENTRES]
    leaves = segment_layers([*shadow_layers, *GREEN_LAYERS], STAGES["white"])
    np.testing.assert_allclose(leaves.centres, CENTRES, atol=0.5)


def test_shaded_part_of_white_stage_is_excluded():
    shading = 1 - 0.5 * np.exp(-((COLUMNS - 160) ** 2 + (ROWS - 60) ** 2) / (2 * 18**2))
    leaves = segment_layers(GREEN_LAYERS, STAGES["white"] * shading)
    np.testing.assert_allclose(leaves.centres, CENTRES, atol=0.5)


@pytest.mark.parametrize(("sheet", "stage"), [(0.9, 0.03), (0.03, 0.9), (0.03, 0.4)])
def test_sheet_under_leaves_is_classified_as_stage(sheet, stage):
    layers = [(draw_rectangle(52, 30, 100, 56), sheet), (LEAF_MASKS[0], GREEN), (LEAF_MASKS[1], GREEN)]
    leaves = segment_layers([*layers, (LEAF_MASKS[1] & (ROWS < 25), TISSUES["cream"])], stage)
    np.testing.assert_allclose(leaves.centres, CENTRES[:2], atol=1.5)


def test_pointed_tip_leaves_no_mixed_pixel():
    reflectance, truth, _ = simulate_leaf_scan(3, 8)
    band_indices = SCAN_WAVELENGTHS.searchsorted([560, 650, 730, 860])
    is_leaf = try_find_leaves(make_scene(reflectance[band_indices], close_range=True)).numbers > 0
    np.testing.assert_array_equal(is_leaf, binary_erosion(np.isfinite(truth), np.ones((3, 3))))


def test_narrow_stalk_keeps_its_outline():
    stalk = draw_rectangle(30, 100, 2, 26)
    leaves = segment_layers([*GREEN_LAYERS, (stalk, GREEN)])
    assert (leaves.numbers[92:][stalk[92:]] == 4).all()


def test_white_veins_and_spots_are_leaf():
    vein_mask = draw_ellipse(30, 25, 8, 13) & (COLUMNS % 6 < 2)
    leaves = segment_layers([*GREEN_LAYERS, (vein_mask, TISSUES["white"])])
    assert (leaves.numbers[vein_mask] == 1).all()


def test_stage_that_hides_white_tissue_is_noted():
    assert "use a black stage" in str(segment_layers(GREEN_LAYERS, 0.48).notes[0])


def test_frame_filling_leaf_includes_lesions():
    layers = [(ROWS >= 0, GREEN), (draw_ellipse(60, 60, 30, 30), TISSUES["white"]), (COLUMNS > 170, TISSUES["brown"])]
    assert (segment_layers(layers).numbers == 1).all()


def test_single_white_leaf_is_detected():
    np.testing.assert_allclose(segment_layers([(LEAF_MASKS[1], TISSUES["white"])]).centres, CENTRES[1:2], atol=0.5)


TOUCHING_CENTRES = {
    "pair alone": [(30, 25), (53, 27)],
    "tip to tip": [(30, 25), (30, 60)],
    "chain alone": [(30 + 23 * index, 25) for index in range(6)],
    "block of four": [(30, 25), (53, 25), (30, 60), (53, 60)],
    "overlap among others": [(30, 25), (48, 28), (100, 25), (140, 25)],
}


@pytest.mark.parametrize("name", TOUCHING_CENTRES)
@pytest.mark.parametrize("first_colour", [GREEN, TISSUES["white"]])
def test_touching_leaves_are_split(name, first_colour):
    centres = TOUCHING_CENTRES[name]
    layers = [(draw_ellipse(*centre), GREEN) for centre in centres]
    leaves = segment_layers([*layers, (layers[0][0], first_colour)])
    np.testing.assert_allclose(leaves.centres, centres, atol=2)
    assert not leaves.unsplit_numbers


def test_touching_lobed_leaves_are_split():
    centres = [(30, 40), (76, 40), (150, 40)]
    leaves = segment_layers([(draw_lobed_leaf(*centre, 20, 6, 0.2), GREEN) for centre in centres])
    np.testing.assert_allclose(leaves.centres, centres, atol=2)


def draw_blade(half_width, bend=0):
    return (np.abs(ROWS - 80 - bend * np.sin(COLUMNS / 30)) < half_width) & (np.abs(COLUMNS - 100) < 85)


SINGLE_LEAVES = {
    "three lobes": draw_lobed_leaf(100, 80, 24, 3, 0.45),
    "five lobes": draw_lobed_leaf(100, 80, 24, 5, 0.45),
    "waisted": draw_lobed_leaf(100, 80, 24, 2, 0.45),
    "trifoliate": draw_ellipse(100, 65) | draw_ellipse(87, 87, degrees=60) | draw_ellipse(113, 87, degrees=-60),
    "pinnately lobed": draw_blade(14 + 6 * np.sin(COLUMNS / 5)),
    "curved": draw_blade(6, bend=18),
    "twisted": draw_blade(1.5 + 7 * np.abs(np.sin((COLUMNS - 15) / 18))),
}


@pytest.mark.parametrize("peer_count", [0, 3])
@pytest.mark.parametrize("name", SINGLE_LEAVES)
def test_lobed_or_long_leaf_is_not_split(name, peer_count):
    leaves = segment_layers([*GREEN_LAYERS[:peer_count], (SINGLE_LEAVES[name], GREEN)])
    assert len(leaves.centres) == peer_count + 1


def test_crossing_blades_are_reported_as_unsplit():
    crossing_mask = draw_ellipse(100, 80, 8, 35, 40) | draw_ellipse(100, 80, 8, 35, -40)
    assert segment_layers([*GREEN_LAYERS[:3], (crossing_mask, GREEN)]).unsplit_numbers == (4,)


@requires_shared_data
def test_real_sorghum_leaf_fills_the_frame():
    (scene,) = open_scenes([SHARED_DATA_DIRECTORY / "lab/cube-sorghum-leaf"], InputOptions())
    assert (try_find_leaves(scene).numbers == 1).all()


def write_painted_example(directory, leaf_number, white_fraction):
    """Write the lab example's scan, with the top `white_fraction` of one leaf of its first row white."""
    reflectance, truth, _ = simulate_leaf_scan(3, 8, reflectance_model=interpolate_prospect_reflectance)
    rows, columns = np.nonzero(np.isfinite(truth[:36]))
    indices = np.flatnonzero(columns // 26 == leaf_number - 1)
    indices = indices[: round(white_fraction * len(indices))]
    nir = reflectance[SCAN_WAVELENGTHS.searchsorted(800)]
    reflectance[:, rows[indices], columns[indices]] = nir[rows[indices], columns[indices]]
    write_specim(directory, "leaves", reflectance)
    return directory


@pytest.fixture(scope="module")
def lab_directory(tmp_path_factory):
    """The lab example, with its extracted spectra and its adapted model."""
    directory = tmp_path_factory.mktemp("lab")
    run_cli("example", "lab", out=directory)
    run_cli("extract", directory / "tray", samples=directory / "leaves.csv", out=directory / "spectra.csv")
    run_cli("adapt", "leaf-chlorophyll", directory / "spectra.csv", target="spad", out=directory / "model.onnx")
    return directory


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"support": 0}])
def test_half_white_leaf_is_mapped_as_pale(lab_directory, tmp_path, options):
    scan_path = write_painted_example(tmp_path / "tray", 6, 0.55)
    run_cli("map", scan_path, model=lab_directory / "model.onnx", out=tmp_path / "map.tif", **options)
    row = read_rows(tmp_path / "map.leaves.csv")[5]
    assert float(row["mean"]) == pytest.approx(26, abs=2)
    assert float(row["below"]) == pytest.approx(0.55, abs=0.02)


@pytest.mark.parametrize("window_pixels", [512 * 512, 600])
def test_leaf_table_equals_zones_of_written_map(lab_directory, tmp_path, monkeypatch, window_pixels):
    monkeypatch.setattr(core_scene, "_WINDOW_PIXELS", window_pixels)
    scan_path = write_painted_example(tmp_path / "tray", 6, 0.55)
    (map_file,) = map_images(scan_path, tmp_path / "map.tif", lab_directory / "model.onnx")
    write_zone_csv(tmp_path / "expected.csv", compute_leaf_rows(map_file))
    expected_rows = read_rows(tmp_path / "expected.csv")
    assert len(expected_rows) == 24
    assert read_rows(tmp_path / "map.leaves.csv") == expected_rows


def test_white_leaf_preserves_pairing_of_readings(lab_directory, tmp_path):
    scan_path = write_painted_example(tmp_path / "tray", 3, 1)
    run_cli("extract", scan_path, samples=lab_directory / "leaves.csv", out=tmp_path / "spectra.csv")
    expected_rows = read_rows(lab_directory / "spectra.csv")
    actual_rows = read_rows(tmp_path / "spectra.csv")
    band_column = next(column_name for column_name in expected_rows[0] if column_name.lstrip("RS").startswith("55"))
    differences = np.subtract(get_float_column(actual_rows, band_column), get_float_column(expected_rows, band_column))
    assert np.flatnonzero(np.abs(differences) > 0.002).tolist() == [2]
