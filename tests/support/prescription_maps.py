"""Simulated SPAD maps that are written directly, and a reader of the prescriptions that are made from them."""

from dataclasses import dataclass
from xml.etree import ElementTree

import cv2
import numpy as np
import pyogrio.raw
import rasterio
import shapely
from affine import Affine
from rasterio.warp import transform as transform_points

from edge_runtime.mapping.summary import Summary
from edge_runtime.sensors.orthomosaic import SUMMARY_TAG
from tests.support.builders import UTM_PROFILE

PIXEL_SIZE = 0.25
WIDTH = 120
HEIGHT = 80
# The centre of each pixel, in metres from the north-west corner.
SOUTH, EAST = (np.mgrid[: int(HEIGHT / PIXEL_SIZE), : int(WIDTH / PIXEL_SIZE)] + 0.5) * PIXEL_SIZE
PALLOR_THRESHOLD = 30.0

SPREADER_OPTIONS = {"cell": 4, "fallback": 60, "unit": "kg/ha", "format": "shapefile"}
SUFFICIENCY_OPTIONS = SPREADER_OPTIONS | {"rule": "sufficiency", "full_rate": 120}
HOLLAND_SCHEPERS_OPTIONS = SUFFICIENCY_OPTIONS | {"rule": "holland-schepers"}
CLASS_OPTIONS = SPREADER_OPTIONS | {"rates": (120, 80, 40)}
BREAK_OPTIONS = CLASS_OPTIONS | {"breaks": (41, 46)}
OPTIONS_BY_METHOD = {
    "sufficiency": SUFFICIENCY_OPTIONS,
    "holland-schepers": HOLLAND_SCHEPERS_OPTIONS,
    "three classes": CLASS_OPTIONS,
    "four classes": SPREADER_OPTIONS | {"rates": (120, 90, 50, 20)},
    "breaks": BREAK_OPTIONS,
}


@dataclass(frozen=True)
class Site:
    """The position of a map's north-west corner. `scale` is the CRS's units in a metre."""

    crs: str = UTM_PROFILE["crs"]
    west: float = UTM_PROFILE["transform"].c
    north: float = UTM_PROFILE["transform"].f
    scale: float = 1.0

    def convert_to_degrees(self, east, south):
        x = self.west + self.scale * np.ravel(east)
        y = self.north - self.scale * np.ravel(south)
        return np.array(transform_points(self.crs, "EPSG:4326", x, y))

    def convert_to_metres(self, degrees):
        x, y = np.array(transform_points("EPSG:4326", self.crs, *degrees.T))
        return np.column_stack([x - self.west, self.north - y]) / self.scale


DEFAULT_SITE = Site()


def simulate_spad(seed=0, trend_sd=0.0, level=45.0):
    """Return SPAD with pixel noise of SD 1, and a pattern of `trend_sd` that varies over about 20 m."""
    rng = np.random.default_rng(seed)
    trend = cv2.resize(rng.standard_normal((5, 7)), EAST.shape[::-1], interpolation=cv2.INTER_CUBIC)
    return level + trend_sd * trend / trend.std() + rng.standard_normal(EAST.shape)


def select_box(west, north, east, south):
    return (west < EAST) & (east > EAST) & (north < SOUTH) & (south > SOUTH)


def write_spad_map(path, spad, site=DEFAULT_SITE, is_outside_domain=False, verdict="ok", pixel_size=PIXEL_SIZE):
    """Write a map of `spad`, in which NaN is soil. Flag values under PALLOR_THRESHOLD and `is_outside_domain`."""
    is_plant = np.isfinite(spad)
    flags = (spad < PALLOR_THRESHOLD) | is_outside_domain
    half_widths = 2 + 0.3 * np.abs(spad - 45)  # as a model's interval grows away from its readings
    summary = Summary(
        id="simulated",
        source="simulated",
        captured_at=None,
        target="spad",
        unit="SPAD",
        ranking=False,
        model_sha256="0" * 64,
        model_simulated=True,
        radiometry="reflectance",
        calibration="panel",
        alignment_error=None,
        placement=None,
        width=spad.shape[1],
        height=spad.shape[0],
        pixel_size=pixel_size,
        support_pixels=1,
        pixels=int(is_plant.sum()),
        cover=is_plant.mean(),
        outside_domain=flags[is_plant].mean(),
        paler_than=PALLOR_THRESHOLD,
        minimum=np.nanmin(spad),
        maximum=np.nanmax(spad),
        verdict=verdict,
        notes=(),
    )
    planes = np.stack([spad, half_widths, np.where(is_plant, flags, np.nan), is_plant]).astype(np.float32)
    step = pixel_size * site.scale
    transform = Affine(step, 0, site.west, 0, -step, site.north)
    with rasterio.open(path, "w", "GTiff", *spad.shape[::-1], 4, site.crs, transform, "float32", np.nan) as dataset:
        dataset.write(planes)
        dataset.update_tags(**{SUMMARY_TAG: summary.model_dump_json()})
    return path


def read_rate_polygons(directory, site=DEFAULT_SITE):
    """Return a shapefile's polygons as (east, south) in metres, and their rates."""
    metadata, _, geometries, columns = pyogrio.raw.read(directory / "rx.shp")
    assert metadata["crs"] == "EPSG:4326"
    assert metadata["fields"][0] == "RATE"
    polygons = shapely.from_wkb(geometries)
    assert shapely.is_valid(polygons).all()
    return shapely.transform(polygons, site.convert_to_metres), columns[0]


def sample_shapefile_rates(directory, east, south, site=DEFAULT_SITE):
    """Return the rate at each point, or NaN where no polygon covers it."""
    rates = np.full(np.shape(east), np.nan)
    for polygon, rate in zip(*read_rate_polygons(directory, site), strict=True):
        rates[shapely.intersects_xy(polygon, east, south)] = rate
    return rates


def sample_isoxml_rates(directory, east, south, site=DEFAULT_SITE):
    """Return the rate in kg/ha at each point."""
    grid = ElementTree.parse(directory / "TASKDATA/TASKDATA.XML").find("TSK/GRD").attrib
    rates = np.fromfile(directory / "TASKDATA/GRD00001.BIN", "<i4").reshape(int(grid["F"]), int(grid["E"])) / 100
    longitudes, latitudes = site.convert_to_degrees(east, south)
    rows = ((latitudes - float(grid["A"])) / float(grid["C"])).astype(int)
    columns = ((longitudes - float(grid["B"])) % 360 / float(grid["D"])).astype(int)
    return rates[rows, columns].reshape(np.shape(east))
