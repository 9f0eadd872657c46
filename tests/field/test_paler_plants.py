"""Plants that are paler than a model's readings, or too thin to rank, in maps, zone tables and reports."""

from xml.etree import ElementTree

import cv2
import numpy as np
import pytest
import rasterio

from edge_runtime.core.geodesy import build_metric_grid
from edge_runtime.field.report.survey import build_survey
from edge_runtime.field.report.zones import ZoneCategory
from edge_runtime.mapping.aggregation import aggregate_map
from edge_runtime.mapping.planes import ESTIMATE, FLAGS
from edge_runtime.render import drawing
from edge_runtime.zones.options import ZoneOptions
from edge_runtime.zones.zone_diagnostics import LOW_COVER
from edge_runtime.zones.zone_tables import zone_table
from tests.support.builders import UTM_PROFILE, get_float_column, read_rows, write_raster
from tests.support.commands import run_cli, run_cli_expecting_error
from tests.support.fields import MAVIC_BAND_NAMES
from tests.support.pale_plants import (
    CHLOROTIC_CANOPIES,
    MODEL_TYPES,
    TREE_COUNT,
    WAVELENGTHS,
    map_image,
    write_tree_plots,
    write_trees,
)
from tests.support.reports import render_report
from trainer.simulation.spectra import compute_leaf_reflectance, compute_soil_reflectance

PRESCRIPTION = {"cell": 3, "rule": "sufficiency", "full_rate": 120, "fallback": 60, "unit": "kg/ha"}
HEALTHY_LEAF = compute_leaf_reflectance(WAVELENGTHS, np.array(45.0))
THIN_CANOPY = 0.55 * HEALTHY_LEAF + 0.45 * compute_soil_reflectance(WAVELENGTHS)


@pytest.fixture
def plots(tmp_path):
    return ZoneOptions(plots=write_tree_plots(tmp_path / "trees.csv"), crs=UTM_PROFILE["crs"])


def measure_trees(map_file, plots):
    return zone_table(map_file, plots.plots, crs=plots.crs)


def count_paler_pixels(image_path):
    colours = cv2.imread(str(image_path)).reshape(-1, 3) @ [65536, 256, 1]
    return np.isin(colours, drawing.PALER_COLOURMAP @ [65536, 256, 1]).sum()


@pytest.mark.slow
@pytest.mark.parametrize("model_type", [*MODEL_TYPES, None])
@pytest.mark.parametrize("seed", range(2))
def test_paler_trees_never_gain_spad_or_leave_the_list(model_type, seed, plots, tmp_path):
    rng = np.random.default_rng(seed)
    spad = rng.uniform(38, 52, TREE_COUNT)
    previous_means = np.full(TREE_COUNT, np.inf)
    previous_reported_zones = set()
    paled_indices = rng.choice(TREE_COUNT, 11, replace=False)
    for _ in range(5):
        map_file = map_image(write_trees(tmp_path / "trees.tif", spad), model_type)
        means = np.array([row.mean for row in measure_trees(map_file, plots)], float)
        reported_zones = [
            int(zone.name)
            for zone in build_survey([map_file], plots).assessment.zones
            if zone.category == ZoneCategory.PALER
        ]
        assert (means[paled_indices] < previous_means[paled_indices]).all()
        assert previous_reported_zones <= set(reported_zones) <= set(paled_indices)
        assert map_file.summary.verdict != "unfit"
        previous_means = means
        previous_reported_zones = set(reported_zones)
        spad[paled_indices] *= rng.uniform(0.5, 0.8, len(paled_indices))
    assert reported_zones or not model_type  # a starter has seen such pale leaves


@pytest.mark.slow
def test_paler_trees_lead_the_report_and_count_in_every_table(plots, tmp_path):
    spad = np.full(TREE_COUNT, 45.0)
    spad[20:] = np.linspace(22, 6, 10)
    spad[0] = 38
    map_file = map_image(write_trees(tmp_path / "trees.tif", spad), "kernel")
    assert map_file.summary.paler == pytest.approx(1 / 3, abs=0.02)
    assert map_file.summary.minimum >= 0
    flags = map_file.read()[FLAGS]
    assert set(np.unique(flags[np.isfinite(flags)])) == {0, 1}

    run_cli("zones", map_file.path, plots=plots.plots, crs=plots.crs, by="line", out=tmp_path / "zones.csv")
    rows = read_rows(tmp_path / "zones.csv")
    np.testing.assert_array_equal(get_float_column(rows, "paler_than"), np.where(spad < 30, 35, np.nan))
    np.testing.assert_allclose(get_float_column(rows, "below"), spad < 30, atol=0.01)
    np.testing.assert_allclose(get_float_column(rows, "mean")[20:], spad[20:], atol=6)
    assert get_float_column(read_rows(tmp_path / "zones.groups.csv"), "paler_plots").tolist() == [0, 0, 0, 4, 6]

    report = render_report(tmp_path, map_file.path, plots=plots.plots, crs=plots.crs)
    reported_zones = [(row["Plot"], row["SPAD"]) for row in report.tables["zones"]]
    assert reported_zones[:10] == [(str(index), "under 35") for index in range(29, 19, -1)]
    assert reported_zones[10][0] == "0"

    assert count_paler_pixels(tmp_path / "map.png") > 3000
    assert count_paler_pixels(tmp_path / "zones.png") > 3000
    items = list(ElementTree.parse(tmp_path / "map.qml").iter("item"))
    assert items[0].get("label") == "under 35"
    assert (np.diff([float(item.get("value")) for item in items]) > 0).all()


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["adapted", None])
def test_nearly_white_tree_keeps_its_cover_and_leads_the_list(model_type, plots, tmp_path):
    previous_mean = np.inf
    for spectrum in CHLOROTIC_CANOPIES:
        map_file = map_image(write_trees(tmp_path / "trees.tif", np.full(TREE_COUNT, 45), {7: spectrum}), model_type)
        healthy, pale = measure_trees(map_file, plots)[6:8]
        assert pale.cover > 0.95 * healthy.cover
        assert pale.mean < min(previous_mean, healthy.mean)
        assert build_survey([map_file], plots).assessment.zones[0].name == "7"
        previous_mean = pale.mean
    assert pale.paler_than is not None


def test_yellow_tree_in_a_thin_stand_is_paler(plots, tmp_path):
    spectra = dict.fromkeys(range(18, TREE_COUNT), THIN_CANOPY) | {26: [0.31, 0.22, 0.4, 0.46]}
    rows = measure_trees(map_image(write_trees(tmp_path / "trees.tif", np.full(TREE_COUNT, 45), spectra), None), plots)
    assert rows[26].paler_than is not None
    assert rows[27].mean is None


def test_sparse_crop_beside_a_dense_one_is_thin_and_not_yellow(plots, tmp_path):
    """The sparse crop has fewer layers of leaves, so it is greener for its NIR than any mixture of the dense one."""
    spectra = dict.fromkeys(range(18), (0.07, 0.035, 0.3, 0.58))
    spectra |= dict.fromkeys(range(18, TREE_COUNT), (0.1, 0.072, 0.28, 0.34))
    rows = measure_trees(map_image(write_trees(tmp_path / "trees.tif", np.zeros(TREE_COUNT), spectra), None), plots)
    assert [row.note for row in rows[24:]] == ["too thin a canopy to rank"] * 6


def test_healthy_remainder_of_a_dead_tree_is_noted_and_listed(plots, tmp_path):
    image = write_trees(tmp_path / "trees.tif", np.full(TREE_COUNT, 45))
    with rasterio.open(image, "r+") as dataset:
        values = dataset.read()
        values[:, 30:48, 30:60] = compute_soil_reflectance(WAVELENGTHS)[:, None, None]
        dataset.write(values)
    map_file = map_image(image, "linear")
    assert [row.id for row in measure_trees(map_file, plots) if row.has_diagnostic(LOW_COVER)] == ["7"]
    stop, *_ = render_report(tmp_path, map_file.path, plots=plots.plots, crs=plots.crs).tables["walk"]
    assert stop["Start at"] == "7"
    assert stop["What is there"] == "thin"


def test_wholly_paler_field_gets_a_caution(tmp_path):
    summary = map_image(write_trees(tmp_path / "trees.tif", np.full(TREE_COUNT, 15)), "forest").summary
    assert summary.paler > 0.99
    assert summary.verdict == "caution"


@pytest.mark.slow
@pytest.mark.parametrize("remnant_size", [0, 5])
def test_tree_that_lost_its_foliage_stays_in_the_list(remnant_size, plots, tmp_path):
    image = write_trees(tmp_path / "trees.tif", np.full(TREE_COUNT, 45), {7: compute_soil_reflectance(WAVELENGTHS)})
    with rasterio.open(image, "r+") as dataset:
        values = dataset.read()
        values[:, 42 : 42 + remnant_size, 42 : 42 + remnant_size] = HEALTHY_LEAF[:, None, None]
        dataset.write(values)
    worst_zone = build_survey([map_image(image, "linear")], plots).assessment.zones[0]
    assert worst_zone.name == "7"
    assert worst_zone.category == ZoneCategory.NO_PLANTS


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"gsd": 0.6}])
def test_averaging_does_not_turn_paler_plants_into_unlike_ones(options, tmp_path):
    """Two thirds of the pixels are flagged, and their mean with the rest is above the bound."""
    spad = np.where(np.indices((256, 256))[1] % 3, 29.0, 54.0)
    image = write_raster(
        tmp_path / "stripes.tif", compute_leaf_reflectance(WAVELENGTHS, spad).astype(np.float32), MAVIC_BAND_NAMES
    )
    map_file = map_image(image, "forest", support=0, **options)
    cells = aggregate_map(map_file, build_metric_grid(map_file.grid, 3))
    is_inside = cells.data_fraction > 0.9
    assert cells.mean[is_inside].min() > cells.paler_than
    assert cells.flagged_fraction[is_inside].max() < 0.01
    assert cells.is_valid[is_inside].all()


def test_ground_without_a_mask_is_not_paler(tmp_path):
    map_file = map_image(write_trees(tmp_path / "trees.tif", np.full(TREE_COUNT, 45)), "linear", mask="none", support=0)
    assert map_file.summary.paler == 0
    assert map_file.summary.verdict == "unfit"
    assert np.nanmin(map_file.read()[ESTIMATE]) > 0


def test_ranking_of_thin_canopy_is_not_chlorophyll_and_sets_no_rates(tmp_path):
    image = write_trees(tmp_path / "trees.tif", np.zeros(TREE_COUNT), dict.fromkeys(range(TREE_COUNT), THIN_CANOPY))
    map_file = map_image(image, None)
    assert map_file.summary.target == "relative vigour"
    assert map_file.summary.verdict == "unfit"
    assert "thin canopy" in run_cli_expecting_error(
        "prescribe", map_file.path, format="shapefile", out=tmp_path / "rx", **PRESCRIPTION
    )


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"gsd": 0.3}])
def test_zones_tell_thin_from_pale(options, plots, tmp_path):
    spad = np.full(TREE_COUNT, 45.0)
    spad[1] = 12
    thin_trees = dict.fromkeys(range(18, TREE_COUNT), THIN_CANOPY)
    map_file = map_image(write_trees(tmp_path / "trees.tif", spad, thin_trees), None, **options)
    healthy, pale, *_, thin = measure_trees(map_file, plots)
    assert map_file.summary.target == "relative chlorophyll"
    assert pale.mean < 0.7 * healthy.mean
    assert thin.mean is None
    assert thin.note == "too thin a canopy to rank"
    for row, (_, red, _, nir) in ((healthy, HEALTHY_LEAF), (thin, THIN_CANOPY)):
        assert row.vigour == pytest.approx((nir - red) / (nir + red), abs=0.01)


def test_one_thin_tree_among_closed_crowns_is_no_thin_stand(tmp_path):
    image = write_trees(tmp_path / "trees.tif", np.full(TREE_COUNT, 45), {14: THIN_CANOPY})
    assert map_image(image, None).summary.thin == 0
