"""Seeded properties of prescriptions, on simulated maps."""

import cv2
import numpy as np
import pytest
from rasterio.warp import transform as transform_points

from edge_runtime.core.strict_model import validate_model
from edge_runtime.field.options import PrescriptionOptions
from edge_runtime.field.prescription.computation import compute_prescription
from edge_runtime.field.prescription.polygon_limit import limit_polygon_count
from edge_runtime.field.prescription.rates import compute_paler_weights, compute_rate_resolution, compute_rule_rates
from edge_runtime.zones.options import ZoneOptions
from spadmap import MapFile, prescribe
from tests.support.fields import make_utm_box
from tests.support.plot_files import write_plots
from tests.support.prescription_maps import (
    BREAK_OPTIONS,
    CLASS_OPTIONS,
    DEFAULT_SITE,
    EAST,
    HEIGHT,
    HOLLAND_SCHEPERS_OPTIONS,
    OPTIONS_BY_METHOD,
    PALLOR_THRESHOLD,
    SOUTH,
    SUFFICIENCY_OPTIONS,
    WIDTH,
    Site,
    sample_shapefile_rates,
    select_box,
    simulate_spad,
    write_spad_map,
)

pytestmark = pytest.mark.slow

SEEDS = range(3)
# The greenest fraction of a block that its levels are taken from, as docs/field.md states. Breaks use no level.
LEVEL_FRACTIONS = {
    "sufficiency": 0.15,
    "holland-schepers": 0.15,
    "three classes": 0.4,
    "four classes": 0.4,
    "breaks": 0,
}
each_method = pytest.mark.parametrize("method", OPTIONS_BY_METHOD)
each_rule = pytest.mark.parametrize("method", ["sufficiency", "holland-schepers"])


@pytest.fixture
def prescribe_spad(tmp_path):
    """Return a function from a SPAD array and options to the prescription of the whole extent."""
    boundary = write_plots(tmp_path / "extent.gpkg", {"field": make_utm_box(0.01, 0.01, WIDTH - 0.01, HEIGHT - 0.01)})

    def compute_for_spad(spad, options, reference=None, **changes):
        map_file = MapFile.open(write_spad_map(tmp_path / "map.tif", spad))
        settings = validate_model(PrescriptionOptions, {"boundary": boundary} | options | changes)
        return compute_prescription(map_file, settings, ZoneOptions(reference=reference))

    return compute_for_spad


def get_rates(prescription):
    (block,) = prescription.blocks
    return block.rates


def average_to_cells(plane):
    """Return the means over the 4 m cells of the whole extent."""
    return plane.reshape(HEIGHT // 4, 16, WIDTH // 4, 16).mean(axis=(1, 3))


def expand_to_pixels(cells):
    return np.kron(cells, np.ones((16, 16)))


def simulate_plant_differences(seed, sd):
    """Return an offset of `sd` for each square metre."""
    return np.kron(np.random.default_rng([2, seed]).normal(0, sd, (HEIGHT, WIDTH)), np.ones((4, 4)))


def sample_patch_mask(rng):
    """Return a mask of whole cells that covers 2 % of the extent."""
    west = 4 * rng.integers(WIDTH // 4 - 3)
    north = 4 * rng.integers(HEIGHT // 4 - 2)
    return select_box(west, north, west + 16, north + 12)


@each_method
@pytest.mark.parametrize("seed", SEEDS)
def test_paling_plants_below_the_level_lowers_no_rate(prescribe_spad, method, seed):
    rng = np.random.default_rng(seed)
    spad = simulate_spad(seed, trend_sd=3)
    means = average_to_cells(spad)
    is_eligible = means < np.quantile(means, 1 - LEVEL_FRACTIONS[method] - 0.01)
    deficits = rng.uniform(0, 25, means.shape) * is_eligible * (rng.random(means.shape) < [0.03, 0.3, 1][seed])
    before = get_rates(prescribe_spad(spad, OPTIONS_BY_METHOD[method]))
    after = get_rates(prescribe_spad(spad - expand_to_pixels(deficits), OPTIONS_BY_METHOD[method]))
    assert (after >= before).all()
    assert (after > before).any()


@each_method
@pytest.mark.parametrize("seed", SEEDS)
def test_small_patch_anywhere_gets_no_less_and_moves_the_total_little(prescribe_spad, method, seed):
    rng = np.random.default_rng([1, seed])
    spad = simulate_spad(seed, trend_sd=[0, 1.5, 4][seed])
    patch = sample_patch_mask(rng)
    is_patch_cell = average_to_cells(patch) > 0
    baseline = prescribe_spad(spad, OPTIONS_BY_METHOD[method])
    previous_rates = get_rates(baseline)
    max_total = 120 * WIDTH * HEIGHT / 1e4
    for deficit in (2, 6, 25):
        prescription = prescribe_spad(spad - deficit * patch, OPTIONS_BY_METHOD[method])
        assert (get_rates(prescription) >= previous_rates)[is_patch_cell].all()
        assert abs(prescription.total - baseline.total) <= 2 * patch.mean() * max_total
        previous_rates = get_rates(prescription)
    assert (previous_rates[is_patch_cell] == 120).all()


@each_method
@pytest.mark.parametrize(("seed", "plant_sd"), [(0, 0), (1, 2)])
def test_equal_paling_of_any_cells_never_lowers_their_rate(prescribe_spad, method, seed, plant_sd):
    rng = np.random.default_rng([3, seed])
    spad = simulate_spad(seed, trend_sd=3) + simulate_plant_differences(seed, plant_sd)
    means = average_to_cells(spad)
    baseline = get_rates(prescribe_spad(spad, OPTIONS_BY_METHOD[method]))
    selections = [means >= np.quantile(means, quantile) for quantile in (0.85, 0.6, 0)]
    selections += [rng.random(means.shape) < 0.6, average_to_cells(EAST) < WIDTH / 2]
    for is_paled in selections:
        rates = get_rates(
            prescribe_spad(spad - rng.uniform(0.2, 8) * expand_to_pixels(is_paled), OPTIONS_BY_METHOD[method])
        )
        assert (rates >= baseline)[is_paled].all()


@each_rule
def test_paling_the_darkest_patch_lowers_other_rates_by_a_bounded_amount(prescribe_spad, method):
    patch = select_box(40, 24, 64, 44)
    spad = simulate_spad(trend_sd=0.8) + 2.5 * patch
    baseline = get_rates(prescribe_spad(spad, OPTIONS_BY_METHOD[method]))
    rates = get_rates(prescribe_spad(spad - 8 * patch, OPTIONS_BY_METHOD[method]))
    sorted_means = np.sort(average_to_cells(spad), axis=None)
    ranks = np.arange(round(0.85 * sorted_means.size), round(0.97 * sorted_means.size))
    reference = sorted_means[ranks].mean()
    max_reference_fall = reference - sorted_means[ranks - round(patch.mean() * sorted_means.size)].mean()
    assert (baseline - rates).max() <= 120 * max_reference_fall / (0.05 * reference) + 1
    assert rates.sum() > baseline.sum()


@each_rule
@pytest.mark.parametrize("plant_sd", [0, 2])
def test_paling_outside_a_reference_strip_lowers_no_rate(prescribe_spad, tmp_path, method, plant_sd):
    strip = str(write_plots(tmp_path / "strip.gpkg", {"strip": make_utm_box(1, 1, 7, HEIGHT - 1)}))
    is_outside_strip = EAST > 8
    spad = np.where(is_outside_strip, simulate_spad(trend_sd=3), 47) + simulate_plant_differences(0, plant_sd)
    deficits = np.maximum(simulate_spad(1, trend_sd=3, level=2), 0) * is_outside_strip
    before = get_rates(prescribe_spad(spad, OPTIONS_BY_METHOD[method], strip))
    after = get_rates(prescribe_spad(spad - deficits, OPTIONS_BY_METHOD[method], strip))
    assert (after >= before).all()
    assert (after > before).any()


@each_method
def test_scattered_pale_plants_do_not_pass_for_noise(prescribe_spad, method):
    is_paled = (simulate_plant_differences(0, 1) > 0) & (EAST < 88)
    rates = get_rates(prescribe_spad(simulate_spad() - 14 * is_paled, OPTIONS_BY_METHOD[method]))
    assert np.median(rates[:, :22]) >= 80
    assert np.median(rates[:, :22]) > rates[:, 22:].max()


@pytest.mark.parametrize("method", ["sufficiency", "holland-schepers", "three classes"])
@pytest.mark.parametrize("cell", [1, 2, 4, 12])
def test_uniform_noisy_field_gets_one_rate(prescribe_spad, method, cell):
    correlated_noise = cv2.GaussianBlur(simulate_spad(1, level=0), (0, 0), 1.5)
    for noise in (4 * simulate_spad(level=0), 1.5 * correlated_noise / correlated_noise.std()):
        assert len(prescribe_spad(45 + noise, OPTIONS_BY_METHOD[method], cell=cell).classes) == 1


@each_rule
@pytest.mark.parametrize("seed", SEEDS)
def test_tiny_change_of_the_map_moves_no_rate_by_over_the_resolution(prescribe_spad, method, seed):
    spad = simulate_spad(seed, trend_sd=[2, 4, 7][seed]) + simulate_plant_differences(seed, seed)
    change = expand_to_pixels(np.random.default_rng(seed).uniform(-0.002, 0.002, (HEIGHT // 4, WIDTH // 4)))
    before = get_rates(prescribe_spad(spad, OPTIONS_BY_METHOD[method]))
    assert len(np.unique(before)) > 20
    assert np.abs(get_rates(prescribe_spad(spad + change, OPTIONS_BY_METHOD[method])) - before).max() <= 1


@each_rule
@pytest.mark.parametrize("dead_band", [0, 2.25, 9, 30])
@pytest.mark.parametrize("min_rate", [0, 33.3])
def test_rule_is_continuous_and_monotone_from_the_least_to_the_full_rate(method, dead_band, min_rate):
    options = validate_model(PrescriptionOptions, OPTIONS_BY_METHOD[method] | {"least_rate": min_rate})
    means = np.arange(50, 0, -0.001)
    paler_weights = compute_paler_weights(means, np.zeros_like(means), PALLOR_THRESHOLD)
    rates = compute_rule_rates(means, options, 45, dead_band, paler_weights)
    assert np.diff(rates).min() >= 0
    assert np.diff(rates).max() <= 1
    assert (rates[means >= max(45 - dead_band, 1.02 * PALLOR_THRESHOLD)] == min_rate).all()
    assert (rates[means <= PALLOR_THRESHOLD] == 120).all()


@pytest.mark.parametrize(
    ("options", "expected_rates"),
    [(SUFFICIENCY_OPTIONS, [0, 60, 120, 120, 120]), (HOLLAND_SCHEPERS_OPTIONS, [0, 30, 69, 98, 120])],
)
def test_rule_gives_its_documented_rates(options, expected_rates):
    means = 50 * np.array([0.95, 0.925, 0.9, 0.8, 0.7])
    assert compute_rule_rates(means, validate_model(PrescriptionOptions, options), 50, 2.5).tolist() == expected_rates


@pytest.mark.parametrize(("full_rate", "expected"), [(0.5, 0.01), (3, 0.02), (60, 0.5), (120, 1), (300, 2), (1000, 10)])
def test_resolution_is_a_round_number_of_at_most_one_percent(full_rate, expected):
    assert compute_rate_resolution(full_rate) == pytest.approx(expected)


def test_intermediate_rates_are_described_in_one_line(prescribe_spad):
    _, full_line, intermediate_line, min_rate_line, _ = (
        prescribe_spad(simulate_spad(trend_sd=3), SUFFICIENCY_OPTIONS).format_summary().split("\n")
    )
    assert full_line.startswith("  120 kg/ha on ")
    assert intermediate_line.endswith(" on average")
    assert min_rate_line.startswith("  0 kg/ha on ")


@each_method
def test_small_dark_patch_moves_the_total_little(prescribe_spad, method):
    spad = simulate_spad()
    baseline = prescribe_spad(spad, OPTIONS_BY_METHOD[method])
    prescription = prescribe_spad(spad + 15 * select_box(0, 0, 16, 12), OPTIONS_BY_METHOD[method])
    assert prescription.total == pytest.approx(baseline.total, rel=0.02)


@pytest.mark.parametrize("pale_fraction", [0.03, 0.3, 0.55])
def test_pale_patch_gets_more_and_the_rest_keeps_the_middle_rate(prescribe_spad, pale_fraction):
    width = 4 * round(pale_fraction * WIDTH / 4)
    rates = get_rates(prescribe_spad(simulate_spad() - 6 * (width > EAST), CLASS_OPTIONS))
    assert (rates[:, : width // 4] == 120).all()
    assert (rates[:, width // 4 :] == 80).all()


@pytest.mark.parametrize("seed", SEEDS)
def test_merging_polygons_lowers_no_rate_and_adds_product_gradually(prescribe_spad, seed):
    cell_offsets = np.random.default_rng(seed).normal(0, 2, (HEIGHT // 4, WIDTH // 4))
    spad = simulate_spad(seed, trend_sd=3) + expand_to_pixels(cell_offsets)
    unmerged = prescribe_spad(spad, BREAK_OPTIONS)
    assert len(unmerged.blocks[0].polygons) > 50
    merged = [limit_polygon_count(prescribe_spad(spad, BREAK_OPTIONS, max_polygons=limit)) for limit in (45, 44)]
    for prescription in merged:
        assert len(prescription.blocks[0].polygons) <= prescription.options.max_polygons
        assert (get_rates(prescription) >= get_rates(unmerged)).all()
    assert merged[1].total == pytest.approx(merged[0].total, rel=0.02)


@each_rule
@pytest.mark.parametrize(("limit", "max_added_fraction"), [(100, 0.1), (30, 0.3)])
def test_rule_meets_the_polygon_limit_without_lowering_a_rate(prescribe_spad, method, limit, max_added_fraction):
    unmerged = prescribe_spad(simulate_spad(trend_sd=3), OPTIONS_BY_METHOD[method], max_polygons=limit)
    merged = limit_polygon_count(unmerged)
    assert len(merged.blocks[0].polygons) <= limit < len(unmerged.blocks[0].polygons)
    assert (get_rates(merged) >= get_rates(unmerged)).all()
    assert merged.total <= (1 + max_added_fraction) * unmerged.total


@pytest.mark.parametrize("method", ["sufficiency", "three classes"])
def test_cell_size_changes_no_conclusion(prescribe_spad, method):
    spad = simulate_spad(trend_sd=0.3) - 8 * select_box(24, 24, 72, 48)
    totals = [prescribe_spad(spad, OPTIONS_BY_METHOD[method], cell=cell).total for cell in (1, 2, 4, 6, 12)]
    base_rate = 0 if method == "sufficiency" else 80
    expected = (base_rate * WIDTH * HEIGHT + (120 - base_rate) * 48 * 24) / 1e4
    np.testing.assert_allclose(totals, expected, rtol=0.01)


def test_crs_changes_no_conclusion(tmp_path):
    spad = simulate_spad() - 8 * select_box(24, 24, 72, 48)
    longitude, latitude = DEFAULT_SITE.convert_to_degrees(0, 0)
    (west,), (north,) = transform_points("EPSG:4326", "EPSG:3857", longitude, latitude)
    sites = [
        DEFAULT_SITE,
        Site("EPSG:3857", west, north, 1 / np.cos(np.radians(latitude[0]))),
        Site("EPSG:2227", 6_500_000, 2_000_000, 1 / 0.3048),  # US survey feet
    ]
    for index, site in enumerate(sites):
        prescription = prescribe(
            write_spad_map(tmp_path / "map.tif", spad, site), tmp_path / str(index), **SUFFICIENCY_OPTIONS
        )
        rates = sample_shapefile_rates(tmp_path / str(index), [30, 66, 10, 100], [30, 42, 10, 60], site)
        assert rates.tolist() == [120, 120, 0, 0]
        assert prescription.total == pytest.approx(120 * 48 * 24 / 1e4, rel=0.12)


@each_method
def test_neighbour_outside_the_boundary_changes_no_rate(prescribe_spad, tmp_path, method):
    boundary = write_plots(tmp_path / "west.gpkg", {"field": make_utm_box(1, 1, 70, 79)})
    spad = simulate_spad(trend_sd=3)
    baseline = get_rates(prescribe_spad(spad, OPTIONS_BY_METHOD[method], boundary=boundary))
    assert len(np.unique(baseline)) > 1
    for neighbour in (spad + 12, spad - 25, np.where(SOUTH % 3 < 1, spad, np.nan)):
        prescription = prescribe_spad(
            np.where(EAST < 70, spad, neighbour), OPTIONS_BY_METHOD[method], boundary=boundary
        )
        np.testing.assert_array_equal(get_rates(prescription), baseline)
