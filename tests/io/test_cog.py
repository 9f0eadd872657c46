"""The Cloud Optimized GeoTIFF writer and its overviews."""

import numpy as np
import pytest
import rasterio
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from rasterio.crs import CRS

from edge_runtime.core.scene import Grid
from edge_runtime.core.windows import make_tiles
from edge_runtime.io.raster import cog_header
from edge_runtime.io.raster.cog import write_cog
from tests.support.builders import UTM_PROFILE


def write_in_blocks(path, values, window_shape, skipped_indices=(), strip_width=1000):
    """Write `values` window by window. The windows at `skipped_indices` are omitted, and set to NaN in `values`."""
    windows = sorted(make_tiles(values.shape[1:], window_shape), key=lambda window: window.left // strip_width)
    for index in skipped_indices:
        values[:, *windows[index % len(windows)].slices] = np.nan
    blocks = ((window, values[:, *window.slices]) for window in windows)
    valid_blocks = ((window, planes) for window, planes in blocks if not np.isnan(planes).all())
    grid = Grid(values.shape[1:], CRS.from_string(UTM_PROFILE["crs"]), UTM_PROFILE["transform"])
    write_cog(
        path,
        grid,
        len(values),
        valid_blocks,
        lambda dataset: dataset.update_tags(note="µ"),
        threads=2,
        strip_width=strip_width,
    )
    return path


@pytest.mark.slow
@given(
    st.tuples(*[st.integers(1, 700)] * 2),
    st.tuples(*[st.integers(20, 600)] * 2),
    st.lists(st.integers(0, 99)),
    st.integers(1, 20),
)
def test_any_window_layout_gives_image_and_overviews(
    tmp_path_factory, shape, window_shape, skipped_indices, windows_per_strip
):
    values = np.random.default_rng(0).random((2, *shape), np.float32)
    path = write_in_blocks(
        tmp_path_factory.getbasetemp() / "any.tif",
        values,
        window_shape,
        skipped_indices,
        windows_per_strip * window_shape[1],
    )
    with tifffile.TiffFile(path) as file:
        np.testing.assert_array_equal(file.pages.first.asarray().reshape(values.shape), values)
        for level, page in enumerate(file.pages[1:], 1):
            padding = [(0, 0), *((0, -length % 2**level) for length in shape)]
            padded = np.ma.masked_invalid(np.pad(values, padding, constant_values=np.nan))
            means = padded.reshape(2, page.shape[1], 2**level, -1, 2**level).mean(axis=(2, 4)).filled(np.nan)
            np.testing.assert_allclose(page.asarray(), means, rtol=1e-5)
        assert max(file.pages[-1].shape[1:]) <= 128


@pytest.mark.parametrize("is_bigtiff", [False, True])
def test_gdal_recognises_cog_layout(tmp_path, monkeypatch, is_bigtiff):
    monkeypatch.setattr(cog_header, "MAX_CLASSIC_TIFF_BYTES", 0 if is_bigtiff else cog_header.MAX_CLASSIC_TIFF_BYTES)
    values = np.random.default_rng(0).random((3, 600, 900), np.float32)
    path = write_in_blocks(tmp_path / "a.tif", values, (512, 512))
    with rasterio.open(path) as dataset:
        assert dataset.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert dataset.overviews(1) == [2, 4, 8]
        assert dataset.crs == UTM_PROFILE["crs"]
        assert dataset.transform == UTM_PROFILE["transform"]
        assert dataset.tags()["note"] == "µ"
        assert np.isnan(dataset.nodata)
        np.testing.assert_array_equal(dataset.read(), values)
    with tifffile.TiffFile(path) as file:
        offsets = [offset for page in file.pages[::-1] for offset in page.dataoffsets]
        assert file.is_bigtiff == is_bigtiff
        assert offsets == sorted(offsets)
        assert max(page.offset for page in file.pages) < offsets[0]


def test_overviews_weight_valid_pixels_equally(tmp_path):
    rng = np.random.default_rng(0)
    is_plant = rng.random((512, 512)) < np.linspace(0.05, 1, 512)
    values = np.array([np.where(is_plant, rng.random(is_plant.shape), np.nan), is_plant], np.float32)
    with rasterio.open(write_in_blocks(tmp_path / "a.tif", values, (512, 512)), overview_level=1) as dataset:
        expected = np.ma.masked_invalid(values).reshape(2, 128, 4, 128, 4).mean(axis=(2, 4)).filled(np.nan)
        np.testing.assert_allclose(dataset.read(), expected, rtol=1e-5)
