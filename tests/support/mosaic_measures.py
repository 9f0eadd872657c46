"""Independent measures of a mosaic. They read output files only, and use none of the product's code."""

import itertools
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import rasterio
import tifffile
from affine import Affine
from rasterio.crs import CRS
from rasterio.warp import Resampling, reproject, transform, transform_bounds
from scipy import ndimage
from scipy.optimize import least_squares
from scipy.sparse.csgraph import breadth_first_order, minimum_spanning_tree
from scipy.spatial.transform import Rotation

from trainer.simulation.landscape import LOCAL_CRS

RED_NM = 660
RED_EDGE_NM = 720
NIR_NM = 850

_MIN_CORRELATION = 0.2  # a chance match above this is anywhere in the search window, so its error is large too
_MIN_TEMPLATE_PIXEL_COUNT = 100
_MIN_MATCH_COUNT = 12
_MIN_LOG_CONTRAST = 0.01  # below this, local contrast is not amplified
_MIN_REFLECTANCE = 0.002
_NOISE_BLUR_PIXELS = 0.5
_MEDIAN_KERNEL_PIXELS = 9
_CONTRAST_BLUR_PIXELS = 2.0
_SIFT_HIGH_PASS_PIXELS = 16.0
_SIFT_LEVELS_PER_SD = 45
_SIFT_RATIO = 0.8
_ROBUST_ITERATION_COUNT = 20

_TRUTH_PIXEL_METRES = 0.1
_TRUTH_BLOCK_ROW_COUNT = 128
_AREA_FIT_SCALE_METRES = 1.0
_AREA_INLIER_METRES = 2.0
_MAP_COVER_BAND = 4
_PLANT_NDVI = 0.5

STITCH_PIXEL_METRES = 0.04
_STITCH_PATCH_METRES = 1.6
_STITCH_SEARCH_METRES = 5.0
_STITCH_FIT_SCALE_METRES = 0.25
_STITCH_BACKGROUND_LEVEL = 245
_STITCH_MARGIN_PIXELS = 4
_STITCH_BLACK_OFFSET = 0.1  # keeps JPEG noise in black shadows from dominating the logarithm

_PANEL_ALTITUDE_METRES = 10.0  # a capture this far below the median altitude is of a panel
_SATURATED_COUNT = 65520
_FEATURE_COUNT = 2500
_MATCHES_PER_PAIR = 40
_HOMOGRAPHY_TOLERANCE = 0.005  # in focal lengths
_TIE_SD = 0.002  # in camera heights
_GPS_SD_METRES = 1.0
_TREND_CELL_METRES = 2.0

_ROW_PIXEL_METRES = 0.1
_SOIL_LINE_SLOPE = 1.5  # NIR over red of bare soil
_ROW_SPACING_RANGE_METRES = (2.0, 5.0)
_ROW_STATION_METRES = 1.0
_MIN_ROW_LENGTH_METRES = 12.0
_ROW_MARGIN_METRES = 1.0
_FIELD_BLUR_METRES = 1.0
_OUTER_ROW_FRACTION = 0.2  # of the rows, on each side


# Reading and matching


class _Grid(NamedTuple):
    crs: CRS | str
    transform: Affine
    shape: tuple[int, int]


def _find_band(dataset, wavelength):
    """Return the (1-based index, centre in nm) of the band nearest to `wavelength`."""
    if "wavelength" not in dataset.tags(1):
        raise ValueError(f"{dataset.name} has no wavelength tags: expected the output of spadmap calibrate")
    centres = np.array([float(dataset.tags(index)["wavelength"]) for index in dataset.indexes])
    nearest = int(np.abs(centres - wavelength).argmin())
    return nearest + 1, centres[nearest]


def _make_grid(dataset, crs, pixel_size, margin=0.0):
    """Return a north-up grid that covers `dataset` and `margin` metres more."""
    if dataset.crs is None:
        raise ValueError(f"{dataset.name} is not georeferenced")
    west, south, east, north = transform_bounds(dataset.crs, crs, *dataset.bounds)
    shape = tuple(int(np.ceil((extent + 2 * margin) / pixel_size)) for extent in (north - south, east - west))
    return _Grid(crs, Affine(pixel_size, 0, west - margin, 0, -pixel_size, north + margin), shape)


def _resample_band(dataset, band_index, grid, resampling=Resampling.bilinear):
    crs, grid_transform, shape = grid
    values = np.full(shape, np.nan, np.float32)
    reproject(
        rasterio.band(dataset, band_index),
        values,
        dst_transform=grid_transform,
        dst_crs=crs,
        dst_nodata=np.nan,
        resampling=resampling,
    )
    return values


def _read_band(dataset, wavelength, grid, resampling=Resampling.bilinear):
    band_index, _ = _find_band(dataset, wavelength)
    return _resample_band(dataset, band_index, grid, resampling)


def _blur_valid(values, sigma, vertical_sigma=0):
    """Return the Gaussian mean of the finite values, and NaN where `values` is NaN."""
    is_valid = np.isfinite(values)
    total = cv2.GaussianBlur(np.where(is_valid, values, np.float32(0)), (0, 0), sigma, sigmaY=vertical_sigma)
    weight = cv2.GaussianBlur(is_valid.astype(np.float32), (0, 0), sigma, sigmaY=vertical_sigma)
    return np.divide(total, weight, out=np.full_like(total, np.nan), where=is_valid)


def _extract_texture(values):
    """Return the fine detail of the log image, with unit local contrast.

    Subtracting a median removes step edges, which would make every crown of an orchard resemble its neighbours.
    """
    log_values = _blur_valid(np.log(np.maximum(values, _MIN_REFLECTANCE)), _NOISE_BLUR_PIXELS)
    filled = np.where(np.isnan(log_values), np.nanmean(log_values), log_values)
    # OpenCV's median filter takes only 8-bit images at this size.
    minimum = filled.min()
    step = max(np.ptp(filled), _MIN_LOG_CONTRAST) / 255
    median = cv2.medianBlur(np.rint((filled - minimum) / step).astype(np.uint8), _MEDIAN_KERNEL_PIXELS)
    detail = log_values - (minimum + step * median.astype(np.float32))
    detail -= _blur_valid(detail, _MEDIAN_KERNEL_PIXELS)
    return detail / np.sqrt(_blur_valid(detail**2, _CONTRAST_BLUR_PIXELS) + _MIN_LOG_CONTRAST**2)


def _match_patches(image, reference, patch_pixels, search_radius):
    """Locate in `reference` every tile of `image` that has a finite pixel.

    Returns
    -------
    centres, shifts : ndarray
        (tile, 2) in (x, y) pixels: the centroid of the tile's data, and from there to its match, or NaN.
    pixel_counts : ndarray
        The number of finite pixels in each tile.
    """
    padding = patch_pixels + search_radius
    padded_image = np.pad(image, padding, constant_values=np.nan)
    padded_reference = np.pad(np.nan_to_num(reference), padding)
    centres = []
    shifts = []
    pixel_counts = []
    for top, left in itertools.product(*(range(0, length, patch_pixels) for length in image.shape)):
        rows, columns = np.nonzero(np.isfinite(image[top : top + patch_pixels, left : left + patch_pixels]))
        if not rows.size:
            continue
        centre = np.array([left + columns.mean(), top + rows.mean()])
        # Centring the template on the data gives a tile at the mosaic's edge more pixels to match.
        x, y = np.rint(centre - (patch_pixels - 1) / 2).astype(int) + padding
        template = padded_image[y : y + patch_pixels, x : x + patch_pixels]
        window = padded_reference[y - search_radius : y + padding, x - search_radius : x + padding]
        centres.append(centre)
        shifts.append(_locate_template(template, window) - search_radius)
        pixel_counts.append(rows.size)
    if not centres:
        raise ValueError("the mosaic has no finite pixel")
    return np.array(centres), np.array(shifts), np.array(pixel_counts)


def _locate_template(template, window):
    """Return the subpixel (x, y) of the peak normalised correlation of two zero-mean textures, or NaN."""
    mask = np.isfinite(template).astype(np.float32)
    filled = np.nan_to_num(template)
    if mask.sum() < _MIN_TEMPLATE_PIXEL_COUNT:
        return np.full(2, np.nan)
    window_energy = cv2.matchTemplate(window**2, mask, cv2.TM_CCORR)
    min_energy = _MIN_LOG_CONTRAST * mask.sum()
    norm = np.sqrt(np.maximum(window_energy, min_energy) * max((filled**2).sum(), min_energy))
    scores = cv2.matchTemplate(window, filled, cv2.TM_CCORR) / norm
    y, x = np.unravel_index(scores.argmax(), scores.shape)
    if scores[y, x] < _MIN_CORRELATION or min(x, y) == 0 or max(x, y) == len(scores) - 1:
        return np.full(2, np.nan)
    return np.array([x + _refine_peak(*scores[y, x - 1 : x + 2]), y + _refine_peak(*scores[y - 1 : y + 2, x])])


def _refine_peak(before, peak, after):
    """Return the offset of the vertex of the parabola through three samples."""
    return 0.5 * (before - after) / np.minimum(before - 2 * peak + after, -1e-12)


def _fit_robustly(design, targets, initial_residuals, scale):
    """Return the linear least-squares coefficients under a Cauchy loss. The arrays may be complex."""
    residuals = initial_residuals
    for _ in range(_ROBUST_ITERATION_COUNT):
        root_weights = 1 / np.hypot(1, np.abs(residuals) / scale)
        coefficients = np.linalg.lstsq(design * root_weights[:, None], targets * root_weights)[0]
        residuals = design @ coefficients - targets
    return coefficients


def _convert_to_complex(points):
    return points[..., 0] + 1j * points[..., 1]


def _detect_features(values):
    """Return the SIFT (points, descriptors) of an image, in which NaN marks no data."""
    log_values = np.log(np.maximum(values, _MIN_REFLECTANCE))
    detail = log_values - _blur_valid(log_values, _SIFT_HIGH_PASS_PIXELS)
    contrast = np.sqrt(_blur_valid(detail**2, _SIFT_HIGH_PASS_PIXELS) + _MIN_LOG_CONTRAST**2)
    image = np.clip(128 + _SIFT_LEVELS_PER_SD * np.nan_to_num(detail / contrast), 0, 255).astype(np.uint8)
    keypoints, descriptors = cv2.SIFT_create(_FEATURE_COUNT).detectAndCompute(image, None)
    return np.array([keypoint.pt for keypoint in keypoints]).reshape(-1, 2), descriptors


def _match_features(first, second):
    """Return (match, 2) points in each of two (points, descriptors)."""
    first_points, first_descriptors = first
    second_points, second_descriptors = second
    if min(len(first_points), len(second_points)) < _MIN_MATCH_COUNT:
        return np.empty((0, 2)), np.empty((0, 2))
    # SIFT descriptors have a norm of 512, so one matrix product gives all squared distances.
    distances = 1 - first_descriptors @ second_descriptors.T / 512**2
    rows = np.arange(len(distances))
    nearest = distances.argmin(axis=1)
    nearest_distances = distances[rows, nearest]
    distances[rows, nearest] = np.inf
    is_distinct = nearest_distances < _SIFT_RATIO**2 * distances.min(axis=1)
    return first_points[is_distinct], second_points[nearest[is_distinct]]


# Position errors


@dataclass(frozen=True)
class PatchErrors:
    """The position errors of patches that tile a mosaic. Statistics are weighted by area.

    Attributes
    ----------
    positions : ndarray
        (patch, 2): metres east and north, as mapped. The origin is the landscape's, or the stitch's top left corner.
    offsets : ndarray
        (patch, 2): the mapped minus the true position in metres, or NaN where no match was found.
    areas : ndarray
        The square metres of data in each patch.
    """

    positions: np.ndarray
    offsets: np.ndarray
    areas: np.ndarray

    @property
    def distances(self):
        """Metres, and infinity where no match was found."""
        return np.nan_to_num(np.hypot(*self.offsets.T), nan=np.inf)

    def compute_percentile(self, percent):
        return float(np.percentile(self.distances, percent, weights=self.areas, method="inverted_cdf"))

    def compute_fraction_within(self, distance):
        return float(np.average(self.distances <= distance, weights=self.areas))

    def compute_area_ratio(self):
        """Return the mapped over the true area by an affine fit, or NaN if most of the mosaic does not follow it."""
        is_matched = np.isfinite(self.distances)
        if is_matched.sum() < _MIN_MATCH_COUNT:
            return np.nan
        mapped = self.positions[is_matched]
        true_positions = _convert_to_complex(mapped - self.offsets[is_matched])
        design = np.column_stack([mapped, np.ones(len(mapped))])
        coefficients = _fit_robustly(design, true_positions, np.zeros(len(true_positions)), _AREA_FIT_SCALE_METRES)
        is_inlier = np.abs(design @ coefficients - true_positions) < _AREA_INLIER_METRES
        if self.areas[is_matched][is_inlier].sum() < self.areas.sum() / 2:
            return np.nan
        per_east, per_north, _ = coefficients
        return float(1 / (per_east.conjugate() * per_north).imag)

    def select_patches(self, mask):
        return PatchErrors(self.positions[mask], self.offsets[mask], self.areas[mask])


def measure_position_errors(mosaic_path, landscape, patch_size=None, search_radius=8.0):
    """Measure a mosaic against the true orthographic image, with no fitted transform.

    Water and featureless ground cannot be matched, so their errors are infinite. A map has only its plant cover
    to match, so the same applies to its bare soil. Exclude such patches explicitly, with `select_patches`.

    Parameters
    ----------
    mosaic_path : Path
        The GeoTIFF of `spadmap calibrate` or `spadmap map`.
    landscape : Landscape
        The ground that was flown.
    patch_size : float, optional
        In metres. The default is 4, or 8 for a map.
    search_radius : float
        In metres along each axis.

    Returns
    -------
    PatchErrors
    """
    with rasterio.open(mosaic_path) as dataset:
        grid = _make_grid(dataset, LOCAL_CRS, _TRUTH_PIXEL_METRES, search_radius)
        is_map = "wavelength" not in dataset.tags(1)
        if is_map:
            image = 1 + _resample_band(dataset, _MAP_COVER_BAND, grid)
            red, nir = _render_truth(landscape, [RED_NM, NIR_NM], grid)
            truth = 1 + ((nir - red) / (nir + red) > _PLANT_NDVI).astype(np.float32)
        else:
            band_index, wavelength = _find_band(dataset, NIR_NM)
            image = _resample_band(dataset, band_index, grid)
            (truth,) = _render_truth(landscape, [wavelength], grid)
    patch_pixels = round((patch_size or (8.0 if is_map else 4.0)) / _TRUTH_PIXEL_METRES)
    centres, shifts, pixel_counts = _match_patches(
        _extract_texture(image), _extract_texture(truth), patch_pixels, round(search_radius / _TRUTH_PIXEL_METRES)
    )
    positions = np.column_stack(grid.transform @ (centres + 0.5).T)
    return PatchErrors(positions, shifts * [-1, 1] * _TRUTH_PIXEL_METRES, pixel_counts * _TRUTH_PIXEL_METRES**2)


def _render_truth(landscape, wavelengths, grid):
    _, grid_transform, (row_count, column_count) = grid
    truth = np.empty((len(wavelengths), row_count, column_count), np.float32)
    for top in range(0, row_count, _TRUTH_BLOCK_ROW_COUNT):
        bottom = min(top + _TRUTH_BLOCK_ROW_COUNT, row_count)
        rows, columns = np.mgrid[top:bottom, :column_count] + 0.5
        truth[:, top:bottom] = landscape.compute_reflectance(wavelengths, *(grid_transform @ (columns, rows)))
    return truth


# Comparison with a stitcher's orthophoto


@dataclass(frozen=True)
class StitchComparison:
    """Residuals after one similarity transform, with a pixel of the stitch taken as `STITCH_PIXEL_METRES`.

    Attributes
    ----------
    errors : PatchErrors
        For all of the mosaic that the transform puts inside the stitch.
    stitch_pixel_size : float
        The mosaic's metres per pixel of the stitch.
    rotation : float
        Degrees clockwise from the mosaic to the stitch.
    compared_fraction : float
        The fraction of the mosaic's area that is inside the stitch.
    """

    errors: PatchErrors
    stitch_pixel_size: float
    rotation: float
    compared_fraction: float


def compare_with_stitch(mosaic_path, stitch_path):
    """Measure 1.6 m patches of a mosaic against a stitcher's image that has no georeference.

    Parameters
    ----------
    mosaic_path : Path
        The GeoTIFF of `spadmap calibrate`.
    stitch_path : Path
        A true-colour image on a white background.

    Returns
    -------
    StitchComparison

    Raises
    ------
    ValueError
        If the two images have no features in common.
    """
    stitch = read_stitch(stitch_path)
    with rasterio.open(mosaic_path) as dataset:
        grid = _make_grid(dataset, dataset.crs, STITCH_PIXEL_METRES)
        image = _read_band(dataset, RED_NM, grid)
    fit_scale = _STITCH_FIT_SCALE_METRES / STITCH_PIXEL_METRES
    image_points, stitch_points = _match_features(_detect_features(image), _detect_features(stitch))
    matrix = None
    if len(image_points) >= _MIN_MATCH_COUNT:
        matrix, inliers = cv2.estimateAffinePartial2D(image_points, stitch_points, ransacReprojThreshold=fit_scale)
    if matrix is None or inliers.sum() < _MIN_MATCH_COUNT:
        raise ValueError(f"{mosaic_path} and {stitch_path} share fewer than {_MIN_MATCH_COUNT} features")
    initial_factor = complex(matrix[0, 0], matrix[1, 0])
    warped = cv2.warpAffine(image, matrix, stitch.shape[::-1], borderValue=np.nan)
    warped[np.isnan(stitch)] = np.nan
    centres, shifts, pixel_counts = _match_patches(
        _extract_texture(warped),
        _extract_texture(stitch),
        round(_STITCH_PATCH_METRES / STITCH_PIXEL_METRES),
        round(_STITCH_SEARCH_METRES / STITCH_PIXEL_METRES),
    )
    is_matched = np.isfinite(shifts[:, 0])
    design = np.column_stack([_convert_to_complex(centres), np.ones(len(centres))])
    targets = _convert_to_complex(centres + shifts)
    initial_residuals = _convert_to_complex(shifts[is_matched])
    coefficients = _fit_robustly(design[is_matched], targets[is_matched], initial_residuals, fit_scale)
    residuals = design @ coefficients - targets
    errors = PatchErrors(
        centres * [1, -1] * STITCH_PIXEL_METRES,
        np.column_stack([residuals.real, -residuals.imag]) * STITCH_PIXEL_METRES,
        pixel_counts * STITCH_PIXEL_METRES**2,
    )
    factor = initial_factor * coefficients[0]
    return StitchComparison(
        errors,
        stitch_pixel_size=float(STITCH_PIXEL_METRES / abs(factor)),
        rotation=float(np.angle(factor, deg=True)),
        compared_fraction=float(pixel_counts.sum() / abs(initial_factor) ** 2 / np.isfinite(image).sum()),
    )


def read_stitch(stitch_path):
    """Return the red channel of an image on a scale that ends near 1, with NaN for its white background."""
    stitch_image = cv2.imread(str(stitch_path))
    labels, _ = ndimage.label(np.pad(stitch_image.min(axis=2) > _STITCH_BACKGROUND_LEVEL, 1, constant_values=True))
    is_background = ndimage.binary_dilation(labels == labels[0, 0], iterations=_STITCH_MARGIN_PIXELS)[1:-1, 1:-1]
    return np.where(is_background, np.nan, stitch_image[..., 2] / 255 + _STITCH_BLACK_OFFSET).astype(np.float32)


# Injected trends


@dataclass(frozen=True)
class InjectedTrend:
    """A log gain that is linear in ground coordinates.

    Attributes
    ----------
    wavelength : float
        The band's centre in nm.
    azimuth : float
        The compass direction in degrees in which the gain rises.
    slope : float
        The log gain per metre.
    tie_error : float
        The median distance in metres between the ground positions that two frames give one feature.
    """

    wavelength: float
    azimuth: float
    slope: float
    tie_error: float


@dataclass(frozen=True)
class _RawFrame:
    """One MicaSense band file. `fix` is (longitude, latitude, altitude), and `distortion` is in OpenCV's order."""

    path: Path
    counts: np.ndarray
    black_level: float
    fix: tuple
    camera_matrix: np.ndarray
    distortion: np.ndarray

    def undistort_pixels(self, pixels):
        return cv2.undistortPoints(pixels.reshape(-1, 1, 2), self.camera_matrix, self.distortion).reshape(-1, 2)


def inject_trend(flight_directory, output_directory, direction, amplitude=0.06, wavelength=RED_EDGE_NM):
    """Copy a MicaSense flight over level ground, with one band multiplied by a trend in ground coordinates.

    The frames of that band are located by SIFT matches and GPS, as calibrated cameras above one plane.

    Parameters
    ----------
    flight_directory, output_directory : Path
        Every IMG_*.tif is copied. Panel captures are left as they are.
    direction : {"along", "across"} or float
        Relative to the flight lines, or a compass direction in degrees.
    amplitude : float
        The log gain runs from -amplitude to +amplitude over the ground that the frames cover.
    wavelength : float
        The nearest band is changed.

    Returns
    -------
    InjectedTrend

    Raises
    ------
    ValueError
        If the frames do not form one block.
    """
    paths = sorted(flight_directory.glob("IMG_*.tif"))
    centres = np.array([_read_xmp_numbers(path, "CentralWavelength")[0] for path in paths])
    band_centre = centres[np.abs(centres - wavelength).argmin()]
    frames = [_read_raw_frame(path) for path in itertools.compress(paths, centres == band_centre)]
    min_altitude = np.median([frame.fix[2] for frame in frames]) - _PANEL_ALTITUDE_METRES
    frames = [frame for frame in frames if frame.fix[2] > min_altitude]
    longitudes, latitudes, _ = np.transpose([frame.fix for frame in frames])
    local_crs = _make_local_crs(longitudes.mean(), latitudes.mean())
    fixes = _convert_to_complex(np.transpose(transform("EPSG:4326", local_crs, longitudes, latitudes)))
    poses, tie_error = _locate_frames(frames, fixes)

    azimuth = direction
    if direction in ("along", "across"):
        steps = np.diff(fixes)
        # Squaring makes opposite directions equal. The line direction is the medoid of the steps.
        axes = (steps / np.abs(steps)) ** 2
        line_axis = axes[np.abs(axes[:, None] - axes).sum(axis=1).argmin()]
        azimuth = 90 - np.angle(line_axis, deg=True) / 2 + (90 if direction == "across" else 0)
    distances = [_compute_pixel_distances(frame, pose, azimuth) for frame, pose in zip(frames, poses, strict=True)]
    start = min(distance.min() for distance in distances)
    end = max(distance.max() for distance in distances)
    slope = 2 * amplitude / (end - start)

    output_directory.mkdir(parents=True, exist_ok=True)
    for path in paths:
        shutil.copyfile(path, output_directory / path.name)
    for frame, distance in zip(frames, distances, strict=True):
        gain = np.exp(slope * (distance - (start + end) / 2))
        counts = np.rint(frame.black_level + (frame.counts - frame.black_level) * gain).clip(0, _SATURATED_COUNT)
        pixels = tifffile.memmap(output_directory / frame.path.name, mode="r+")
        pixels[:] = np.where(frame.counts >= _SATURATED_COUNT, frame.counts, counts)
        pixels.flush()
    return InjectedTrend(float(band_centre), float(azimuth), float(slope), tie_error)


def measure_trend_recovery(original_path, injected_path, trend, reference_wavelength=None):
    """Return the slope of the log ratio of two mosaics as a fraction of the injected slope: 1 is full recovery.

    Parameters
    ----------
    original_path, injected_path : Path
        The GeoTIFFs of `spadmap calibrate` for the flight and for its copy.
    trend : InjectedTrend
        What `inject_trend` returned.
    reference_wavelength : float, optional
        Measure the injected band divided by this band, as an index would use it.
    """
    with rasterio.open(original_path) as original, rasterio.open(injected_path) as injected:
        grid = _make_grid(original, _make_local_crs(*original.lnglat()), _TREND_CELL_METRES)

        def compute_log_ratio(wavelength):
            injected_means = _read_band(injected, wavelength, grid, Resampling.average)
            return np.log(injected_means / _read_band(original, wavelength, grid, Resampling.average))

        log_ratio = compute_log_ratio(trend.wavelength)
        if reference_wavelength is not None:
            log_ratio -= compute_log_ratio(reference_wavelength)
    # Cells at the edge average different ground if the two outlines differ.
    rows, columns = np.nonzero(ndimage.binary_erosion(np.isfinite(log_ratio)))
    design = np.column_stack([*(grid.transform @ (columns, rows)), np.ones(len(rows))])
    east_slope, north_slope, _ = np.linalg.lstsq(design, log_ratio[rows, columns])[0]
    azimuth = np.radians(trend.azimuth)
    return float((east_slope * np.sin(azimuth) + north_slope * np.cos(azimuth)) / trend.slope)


def _make_local_crs(longitude, latitude):
    return f"+proj=aeqd +lat_0={latitude} +lon_0={longitude} +datum=WGS84"


def _read_xmp_numbers(path, name):
    with tifffile.TiffFile(path) as tiff:
        xmp = tiff.pages[0].tags["XMP"].value.decode()
    content = re.search(f"<Camera:{name}>(.*?)</Camera:{name}>", xmp, re.DOTALL)[1]
    return [float(number) for number in re.sub("<[^>]*>|,", " ", content).split()]


def _read_raw_frame(path):
    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages[0]
        counts = page.asarray()
        black_level = float(np.mean(page.tags["BlackLevel"].value))
        gps = page.tags["GPSTag"].value
        pixels_per_mm = np.divide(*page.tags["ExifTag"].value["FocalPlaneXResolution"])
    longitude, latitude = (
        np.divide(gps[key][::2], gps[key][1::2]) @ [1, 1 / 60, 1 / 3600] * (-1 if gps[f"{key}Ref"] in "SW" else 1)
        for key in ("GPSLongitude", "GPSLatitude")
    )
    focal_length = _read_xmp_numbers(path, "PerspectiveFocalLength")[0] * pixels_per_mm
    centre_x, centre_y = np.multiply(_read_xmp_numbers(path, "PrincipalPoint"), pixels_per_mm)
    k1, k2, k3, p1, p2 = _read_xmp_numbers(path, "PerspectiveDistortion")
    return _RawFrame(
        path,
        counts,
        black_level,
        fix=(longitude, latitude, np.divide(*gps["GPSAltitude"])),
        camera_matrix=np.array([[focal_length, 0, centre_x], [0, focal_length, centre_y], [0, 0, 1]]),
        distortion=np.array([k1, k2, p1, p2, k3]),
    )


def _project_rays(poses, frame_indices, rays):
    """Return east + i north on the plane. `poses` is (frame, 6): east, north, height, and angles about z, y and x."""
    matrices = Rotation.from_euler("ZYX", poses[:, 3:]).as_matrix()[frame_indices]
    east, north, up = (matrices[..., 0] * rays[:, :1] - matrices[..., 1] * rays[:, 1:] - matrices[..., 2]).T
    return _convert_to_complex(poses)[frame_indices] - poses[frame_indices, 2] * (east + 1j * north) / up


def _compute_pixel_distances(frame, pose, azimuth):
    """Return each pixel's ground coordinate in metres along the compass direction `azimuth`."""
    rows, columns = np.indices(frame.counts.shape, np.float32)
    rays = frame.undistort_pixels(np.dstack([columns, rows]))
    ground = _project_rays(pose[None], 0, rays).reshape(rows.shape)
    return ground.real * np.sin(np.radians(azimuth)) + ground.imag * np.cos(np.radians(azimuth))


def _tie_frames(frames):
    """Return {(first index, second index): (first rays, second rays)} for the pairs that fit a homography."""
    features = []
    for frame in frames:
        points, descriptors = _detect_features((frame.counts - frame.black_level).astype(np.float32))
        features.append((frame.undistort_pixels(points) if len(points) else points, descriptors))
    ties = {}
    for first, second in itertools.combinations(range(len(frames)), 2):
        first_rays, second_rays = _match_features(features[first], features[second])
        if len(first_rays) < _MIN_MATCH_COUNT:
            continue
        homography, inliers = cv2.findHomography(first_rays, second_rays, cv2.RANSAC, _HOMOGRAPHY_TOLERANCE)
        # Many features that match one feature fit a degenerate homography, so only distinct ones count.
        if homography is not None and len(np.unique(second_rays[inliers.ravel() > 0], axis=0)) >= _MIN_MATCH_COUNT:
            selected = np.random.default_rng(0).permutation(np.flatnonzero(inliers))[:_MATCHES_PER_PAIR]
            ties[first, second] = first_rays[selected], second_rays[selected]
    return ties


def _chain_similarities(ties, fixes):
    """Return initial (frame, 6) poses: similarity transforms chained over a spanning tree, then fitted to `fixes`."""
    costs = np.zeros((len(fixes), len(fixes)))
    for pair, (rays, _) in ties.items():
        costs[pair] = 1 / len(rays)
    order, parents = breadth_first_order(minimum_spanning_tree(costs), 0, directed=False)
    if len(order) < len(fixes):
        raise ValueError(f"only {len(order)} of {len(fixes)} frames are tied to the first")
    factors = np.ones(len(fixes), complex)
    centres = np.zeros(len(fixes), complex)
    for child in order[1:]:
        parent = parents[child]
        rays = ties[parent, child] if parent < child else ties[child, parent][::-1]
        parent_points, child_points = _convert_to_complex(np.array(rays)).conjugate()
        factors[child], centres[child] = np.polyfit(child_points, factors[parent] * parent_points + centres[parent], 1)
    block_factor, block_offset = np.polyfit(centres, fixes, 1)
    centres = block_factor * centres + block_offset
    factors *= block_factor
    return np.column_stack([centres.real, centres.imag, np.abs(factors), np.angle(factors), np.zeros((len(fixes), 2))])


def _locate_frames(frames, fixes):
    """Return the (frame, 6) poses of `_project_rays`, and the median disagreement of the ties in metres."""
    ties = _tie_frames(frames)
    initial_poses = _chain_similarities(ties, fixes)
    first_indices, second_indices = np.repeat(list(ties), [len(rays) for rays, _ in ties.values()], axis=0).T
    first_rays, second_rays = np.concatenate([np.array(rays) for rays in ties.values()], axis=1)

    def compute_tie_offsets(poses):
        return _project_rays(poses, first_indices, first_rays) - _project_rays(poses, second_indices, second_rays)

    def compute_residuals(parameters):
        poses = parameters.reshape(-1, 6)
        # Dividing by the height removes the incentive to shrink the block.
        tie_residuals = compute_tie_offsets(poses) / poses[first_indices, 2] / _TIE_SD
        gps_residuals = (_convert_to_complex(poses) - fixes) / _GPS_SD_METRES
        return np.concatenate([tie_residuals, gps_residuals]).view(float)

    solution = least_squares(compute_residuals, initial_poses.ravel(), loss="soft_l1", x_scale="jac", max_nfev=30)
    poses = solution.x.reshape(-1, 6)
    return poses, float(np.median(np.abs(compute_tie_offsets(poses))))


# Row straightness


@dataclass(frozen=True)
class RowStraightness:
    """The deviations of traced crop rows from straight lines.

    Attributes
    ----------
    deviations : tuple of ndarray
        For each row in order across the field, the metres from its own fitted line, at stations 1 m apart.
    spacing : float
        Metres between rows.
    """

    deviations: tuple
    spacing: float

    @property
    def row_rms(self):
        return np.array([_compute_rms([row]) for row in self.deviations])

    @property
    def rms(self):
        return _compute_rms(self.deviations)

    @property
    def outer_rms(self):
        """The RMS of the outer fifth of the rows, on the side where it is larger."""
        row_count = max(1, round(_OUTER_ROW_FRACTION * len(self.deviations)))
        return max(_compute_rms(self.deviations[:row_count]), _compute_rms(self.deviations[-row_count:]))


def measure_row_straightness(mosaic_path):
    """Trace the rows of the largest green field in a mosaic, and fit a straight line to each.

    Rows are traced to 1 m from the field's edge. A step at a seam is measured modulo the row spacing.

    Parameters
    ----------
    mosaic_path : Path
        The GeoTIFF of `spadmap calibrate`, with rows 2 to 5 m apart.

    Returns
    -------
    RowStraightness
    """
    with rasterio.open(mosaic_path) as dataset:
        grid = _make_grid(dataset, dataset.crs, _ROW_PIXEL_METRES, _ROW_SPACING_RANGE_METRES[1])
        red = _read_band(dataset, RED_NM, grid)
        nir = _read_band(dataset, NIR_NM, grid)
    labels, field_count = ndimage.label(
        _blur_valid((nir - red) / (nir + red), _FIELD_BLUR_METRES / _ROW_PIXEL_METRES) > _PLANT_NDVI
    )
    if not field_count:
        raise ValueError(f"{mosaic_path} has no area with NDVI above {_PLANT_NDVI}")
    is_field = ndimage.binary_fill_holes(labels == 1 + np.bincount(labels.ravel())[1:].argmax())
    canopy, spacing = _rotate_rows_upright(np.where(is_field, nir - _SOIL_LINE_SLOPE * red, np.nan))
    station_step = round(_ROW_STATION_METRES / _ROW_PIXEL_METRES)
    # The blur across the rows leaves one maximum to a row.
    profiles = _blur_valid(canopy, spacing / 6, station_step)
    is_interior = ndimage.distance_transform_edt(np.isfinite(canopy)) > _ROW_MARGIN_METRES / _ROW_PIXEL_METRES
    traces = _trace_rows(profiles[::station_step], is_interior[::station_step], spacing)
    deviations = []
    for trace in sorted(traces, key=lambda trace: np.mean(trace, axis=0)[1]):
        stations, columns = np.transpose(trace)
        if len(stations) * _ROW_STATION_METRES >= _MIN_ROW_LENGTH_METRES:
            deviations.append((columns - np.polyval(np.polyfit(stations, columns, 1), stations)) * _ROW_PIXEL_METRES)
    if not deviations:
        raise ValueError(f"{mosaic_path} has no row of {_MIN_ROW_LENGTH_METRES} m")
    return RowStraightness(tuple(deviations), spacing * _ROW_PIXEL_METRES)


def _compute_rms(arrays):
    return float(np.sqrt(np.mean(np.concatenate(arrays) ** 2)))


def _rotate_rows_upright(canopy):
    """Return the image rotated so that its rows are vertical, and their spacing in pixels."""
    transform_size = cv2.getOptimalDFTSize(int(np.hypot(*canopy.shape)))
    power = np.abs(np.fft.rfft2(np.nan_to_num(canopy - np.nanmean(canopy)), (transform_size, transform_size)))
    frequencies = np.fft.rfftfreq(transform_size) + 1j * np.fft.fftfreq(transform_size)[:, None]
    max_frequency, min_frequency = _ROW_PIXEL_METRES / np.array(_ROW_SPACING_RANGE_METRES)
    power[(np.abs(frequencies) < min_frequency) | (np.abs(frequencies) > max_frequency)] = 0
    frequency = frequencies.ravel()[power.argmax()]
    centre = np.array(canopy.shape[::-1]) / 2
    matrix = cv2.getRotationMatrix2D(tuple(centre), np.angle(frequency, deg=True), 1)
    matrix[:, 2] += transform_size / 2 - centre
    rotated_canopy = cv2.warpAffine(canopy, matrix, (transform_size, transform_size), borderValue=np.nan)
    return rotated_canopy, float(1 / abs(frequency))


def _trace_rows(profiles, is_interior, spacing):
    """Link the maxima of each (station, column) profile into lists of (station, column)."""
    traces = []
    for station, profile in enumerate(profiles):
        neighbourhood_max = ndimage.maximum_filter1d(np.nan_to_num(profile), int(spacing))
        for peak in np.flatnonzero((profile == neighbourhood_max) & is_interior[station]):
            column = peak + _refine_peak(*profile[peak - 1 : peak + 2])
            # Any maximum within half a spacing continues a trace, so that a step cannot hide by splitting it.
            nearest = min(traces, key=lambda trace, column=column: abs(trace[-1][1] - column), default=None)
            if nearest is None or abs(nearest[-1][1] - column) > spacing / 2:
                traces.append([(station, column)])
            else:
                nearest.append((station, column))
    return traces
