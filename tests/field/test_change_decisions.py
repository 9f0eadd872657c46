"""The conclusions of `change`, on simulated maps that are written directly."""

import json
import re

import cv2
import numpy as np
import pytest
import rasterio

from edge_runtime.field.change.files import map_change
from edge_runtime.field.change.series import LOST_COLOUR
from edge_runtime.sensors.orthomosaic import SUMMARY_TAG
from tests.support.builders import read_rows
from tests.support.commands import run_cli
from tests.support.fields import make_smooth_noise, make_utm_box
from tests.support.plot_files import write_plots
from tests.support.prescription_maps import (
    DEFAULT_SITE,
    EAST,
    PALLOR_THRESHOLD,
    PIXEL_SIZE,
    SOUTH,
    Site,
    select_box,
    write_spad_map,
)

RANKING = {"ranking": True, "uncertainty": None, "unit": "", "target": "relative chlorophyll"}
PATCH_MASK = select_box(20, 20, 40, 35)  # 300 m²
PATCH_CELLS = np.s_[20:35, 20:40]
PLOTS = {"patch": make_utm_box(20, 20, 40, 35), "control": make_utm_box(70, 40, 90, 55)}


def generate_noise(seed, blur):
    return make_smooth_noise(seed, blur, EAST.shape)


def simulate_rows(seed=0, day=0):
    """Return rows 3 m apart, whose plants differ by an SD of 3 SPAD. Each day adds its own noise."""
    row_mask = np.cos(2 * np.pi * EAST / 3) + 0.4 * generate_noise([seed, 0], 2) > -0.3
    return np.where(row_mask, 45 + 3 * generate_noise([seed, 1], 3) + generate_noise([seed, 2, day], 1), np.nan)


def write_map(path, spad, site=DEFAULT_SITE, no_data_mask=False, is_outside_domain=False, **summary_fields):
    """Write a map with an interval of ±1.5."""
    write_spad_map(path, spad, site, is_outside_domain)
    with rasterio.open(path, "r+") as dataset:
        planes = dataset.read()
        planes[1][np.isfinite(planes[0])] = 1.5
        dataset.write(np.where(no_data_mask, np.float32("nan"), planes))
        statistics = {"minimum": np.nanmin(spad), "median": np.nanmedian(spad), "maximum": np.nanmax(spad)}
        summary = json.loads(dataset.tags()[SUMMARY_TAG]) | {"uncertainty": 1.5} | summary_fields
        summary |= {name: float(value) for name, value in statistics.items()}
        dataset.update_tags(**{SUMMARY_TAG: json.dumps(summary)})
    return path


def compare_arrays(directory, previous, current, summary_fields=None, current_options=None, **options):
    paths = [
        write_map(directory / "earlier.tif", previous, **summary_fields or {}),
        write_map(directory / "later.tif", current, **(summary_fields or {}) | (current_options or {})),
    ]
    return map_change(paths, directory / "change.tif", overwrite=True, **options)


def read_marks(directory):
    return {row["id"]: row["marked"] for row in read_rows(directory / "change.zones.csv")[1::2]}


def parse_shift(change):
    return sum(float(match[1]) for note in change.notes if (match := re.search(r"moved by ([\d.]+) m", note)))


@pytest.mark.slow
@pytest.mark.parametrize("summary_fields", [{}, RANKING])
def test_lost_canopy_is_a_fall_with_its_own_class(tmp_path, summary_fields):
    previous = simulate_rows()
    previous_path = write_map(tmp_path / "earlier.tif", previous, **summary_fields)
    current_path = write_map(
        tmp_path / "later.tif", np.where(PATCH_MASK, np.nan, simulate_rows(day=1)), **summary_fields
    )
    plots_path = write_plots(tmp_path / "plots.gpkg", PLOTS)
    output = run_cli("change", previous_path, current_path, plots=plots_path, out=tmp_path / "change.tif").output
    expected_fraction = PATCH_MASK[np.isfinite(previous)].mean()
    assert f"{expected_fraction:.1%} of the crop clearly fell" in output
    assert f"{expected_fraction:.1%} as lost canopy" in output
    with rasterio.open(tmp_path / "change.tif") as dataset:
        assert dataset.descriptions == ("clear change", "difference", "uncertainty")
        clear_change = dataset.read(1)
    assert np.nanmax(clear_change[PATCH_CELLS]) < -30
    assert np.isfinite(clear_change[PATCH_CELLS]).mean() > 0.7
    assert (cv2.imread(str(tmp_path / "change.png")) == LOST_COLOUR).all(axis=2).mean() > 0.015
    assert read_marks(tmp_path) == {"patch": "lost", "control": ""}
    assert [float(row["lost"]) for row in read_rows(tmp_path / "change.zones.csv")[1::2]] == [1, 0]


def test_ground_without_data_is_not_lost_canopy(tmp_path):
    change = compare_arrays(
        tmp_path, simulate_rows(), simulate_rows(day=1), current_options={"no_data_mask": PATCH_MASK}
    )
    assert change.changed_fractions == (0, 0)
    assert np.isnan(change.marked[PATCH_CELLS]).all()


def test_thinned_canopy_is_lost_canopy(tmp_path):
    removed_mask = PATCH_MASK & (generate_noise(9, 0.7) > -0.3)
    change = compare_arrays(tmp_path, simulate_rows(), np.where(removed_mask, np.nan, simulate_rows(day=1)))
    expected_area = np.isfinite(simulate_rows()[removed_mask]).sum() * PIXEL_SIZE**2
    assert change.areas.lost == pytest.approx(expected_area, rel=0.1)


def test_rows_that_cannot_be_co_registered_are_not_lost_canopy(tmp_path):
    previous, current = (np.where((EAST + offset) % 3 < 1.75, 45.0, np.nan) for offset in (0, 1.25))
    change = compare_arrays(tmp_path, previous, current)
    assert "nothing ties" in change.notes[0]
    assert change.lost_fraction < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("current_options", [{}, {"paler_than": None}])
def test_plants_paler_than_the_readings_fall(tmp_path, current_options):
    current = simulate_rows(day=1) - 25 * PATCH_MASK
    change = compare_arrays(tmp_path, simulate_rows(), current, current_options=current_options)
    assert np.nanmean(change.marked[PATCH_CELLS]) == -1
    assert not change.out_of_domain.any()


def test_crossing_the_bound_is_a_fall_within_the_uncertainty(tmp_path):
    previous = PALLOR_THRESHOLD + 1 + 0.1 * generate_noise(0, 1)
    plots_path = write_plots(tmp_path / "plots.gpkg", PLOTS)
    change = compare_arrays(tmp_path, previous, previous - 1.8 * PATCH_MASK, plots=plots_path)
    assert change.areas.decreased == pytest.approx(300, abs=5)
    assert read_marks(tmp_path) == {"patch": "fell", "control": ""}


def test_plants_unlike_the_training_data_are_reported(tmp_path):
    change = compare_arrays(
        tmp_path, simulate_rows(), simulate_rows(day=1), current_options={"is_outside_domain": PATCH_MASK}
    )
    assert change.out_of_domain[PATCH_CELLS].mean() > 0.7
    assert "3% of the crop became unlike" in change.notes[-1]


def test_crop_pattern_is_not_noise(tmp_path):
    change = compare_arrays(tmp_path, simulate_rows(), simulate_rows())
    assert change.mean_uncertainty == pytest.approx(np.hypot(1.5, 1.5), abs=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("cell", [0.5, None, 4, 15])
def test_uniform_fall_is_marked_at_any_cell_size(tmp_path, cell):
    change = compare_arrays(tmp_path, simulate_rows(), simulate_rows(day=1) - 5, cell=cell)
    assert change.changed_fractions[0] > 0.99
    assert np.nanmean(change.marked) < -0.99


def test_noise_beyond_the_interval_is_not_change(tmp_path):
    change = compare_arrays(tmp_path, simulate_rows(), simulate_rows() + 4 * generate_noise(7, 1.5))
    assert sum(change.changed_fractions) < 0.005


def test_change_of_alternate_rows_is_not_noise(tmp_path):
    change = compare_arrays(tmp_path, simulate_rows(), simulate_rows(day=1) - 6 * ((EAST + 1.5) % 6 < 3))
    assert change.changed_fractions == pytest.approx((0.5, 0), abs=0.03)


PALE_AREAS = {
    "stripe": lambda shift: select_box(30 + shift, 10, 54 + shift, 70),
    "disc": lambda shift: np.hypot(EAST - 55 - shift, SOUTH - 40) < 35,
    "patches": lambda shift: np.roll(generate_noise(3, 20) > 0.8, round(shift / PIXEL_SIZE), axis=1),
}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "fixed_sd"), [("stripe", 0), ("disc", 0), ("patches", 0.7)])
def test_moved_pale_area_does_not_move_the_map(tmp_path, name, fixed_sd):
    """Patches that all move alike are told from a GPS shift only by a fine pattern of `fixed_sd` that stays."""
    base = 45 + fixed_sd * generate_noise(2, 1)
    previous_mask, current_mask = (PALE_AREAS[name](shift) for shift in (0, 6))
    previous = base - 8 * previous_mask + generate_noise(0, 0.8)
    change = compare_arrays(tmp_path, previous, base - 8 * current_mask + generate_noise(1, 0.8))
    assert parse_shift(change) == 0
    expected_fractions = ((current_mask & ~previous_mask).mean(), (previous_mask & ~current_mask).mean())
    assert change.changed_fractions == pytest.approx(expected_fractions, rel=0.12)


@pytest.mark.slow
@pytest.mark.parametrize("is_closed", [False, True])
@pytest.mark.parametrize("offset", [(0.6, 0), (3, -2), (-6, 6)])
def test_gps_shift_is_found_despite_a_change(tmp_path, offset, is_closed):
    previous, current = (simulate_rows(day=day) for day in (0, 1))
    if is_closed:
        previous, current = (45 + 2 * generate_noise(0, 1.5) + generate_noise([1, day], 1) for day in (0, 1))
    current = np.where(PATCH_MASK, np.nan, current - 8 * PALE_AREAS["stripe"](30))
    site = Site(west=DEFAULT_SITE.west + offset[0], north=DEFAULT_SITE.north + offset[1])
    change = compare_arrays(tmp_path, previous, current, current_options={"site": site})
    assert parse_shift(change) == pytest.approx(np.hypot(*offset), abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_cell_size_and_crs_change_no_conclusion(tmp_path, seed):
    rng = np.random.default_rng(seed)
    pattern = generate_noise([seed, 5], 25)
    previous = simulate_rows(seed)
    current = np.where(
        pattern > 1.5, np.nan, simulate_rows(seed, day=1) + 7 * np.sign(pattern) * (np.abs(pattern) > 0.8)
    )
    expected = compare_arrays(tmp_path, previous, current)
    assert min(*expected.changed_fractions, expected.lost_fraction) > 0.02
    sites = [Site("EPSG:3857", 1_000_000, 8_399_738, 2.0), Site("EPSG:2227", 6_000_000, 2_000_000, 3937 / 1200)]
    for site in sites:
        actual = compare_arrays(tmp_path, previous, current, {"site": site}, cell=rng.uniform(0.5, 8))
        assert actual.changed_fractions == pytest.approx(expected.changed_fractions, abs=0.015)
        assert actual.lost_fraction == pytest.approx(expected.lost_fraction, abs=0.005)
        assert actual.mean_difference == pytest.approx(expected.mean_difference, abs=0.1)
    coarse = compare_arrays(tmp_path, previous, current, cell=4)
    assert coarse.format_summary() == expected.format_summary()
    assert np.mean(coarse.marked < 0) == pytest.approx(expected.changed_fractions[0], abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("summary_fields", [{}, RANKING])
@pytest.mark.parametrize("seed", range(6))
def test_paler_or_removed_plants_never_rise(tmp_path, seed, summary_fields):
    rng = np.random.default_rng(seed)
    previous = simulate_rows(seed) - 12 * (generate_noise([seed, 6], 1.5) > 1)
    pattern = generate_noise([seed, 7], rng.uniform(3, 25))
    paler_mask = pattern < np.quantile(pattern, (seed + 1) / 7.5)
    # The palest plants are the ones whose removal raises a mean the most.
    removed_mask = (previous < rng.uniform(38, 46)) & (rng.uniform(0, 60) < EAST)
    current = np.where(removed_mask, np.nan, previous - rng.uniform(4, 18) * paler_mask)
    plots = {f"{x}-{y}": make_utm_box(x, y, x + 5, y + 5) for x in range(5, 115, 11) for y in range(5, 75, 14)}
    plots_path = write_plots(tmp_path / "plots.gpkg", plots)
    change = compare_arrays(tmp_path, previous, current, summary_fields, plots=plots_path, cell=rng.uniform(1, 5))
    assert change.changed_fractions[1] == 0
    assert change.changed_fractions[0] > 0.6 * paler_mask.mean()
    assert not (change.marked > 0).any()
    assert "rose" not in read_marks(tmp_path).values()


@pytest.mark.slow
@pytest.mark.parametrize("has_dead_tree", [False, True])
def test_rims_and_weeds_that_grass_exclusion_removes_are_not_lost_canopy(tmp_path, has_dead_tree):
    radii = np.hypot(EAST % 5 - 2.5, SOUTH % 5 - 2.5)
    is_weed = select_box(60, 20, 80, 40) & (generate_noise(0, 0.5) > 1)
    is_dead = select_box(20, 20, 25, 25) & has_dead_tree
    previous = np.where((radii < 1.5) | is_weed, 45.0, np.nan)
    current = np.where((radii < 1) & ~is_dead, 45.0, np.nan)
    change = compare_arrays(tmp_path, previous, current, current_options={"weed_area": 5000})
    assert change.areas.lost == pytest.approx(7 * has_dead_tree, abs=3)
    assert compare_arrays(tmp_path, previous, current).lost_fraction > 0.1
