"""A mosaic's map by rasterio, NumPy, OpenCV and ONNX Runtime, without any of spadmap's code.

It writes the same GeoTIFF bands and both images, and runs the model on plant pixels only. It has no shade correction,
and does not search for weeds or cloud shadows.
"""

import cv2
import numpy as np
import onnxruntime
import rasterio
from rasterio.windows import Window

_STRIP_ROW_COUNT = 512
_BATCH_ROW_COUNT = 8192
_SAMPLE_SHAPE = (500, 500)
_SUPPORT_METRES = 0.25
_MIN_NDVI = 0.5
_MIN_NIR_FRACTION = 0.5  # of the plants' median; darker pixels are shade
_PREVIEW_SIZE = 1280
_GROUND_IMAGE_SIZE = 2000


def compute_six_indices(green, red, rededge, nir):
    """Return NDVI, NDRE, GNDVI, GRVI, MCARI and OSAVI."""
    return [
        (nir - red) / (nir + red),
        (nir - rededge) / (nir + rededge),
        (nir - green) / (nir + green),
        (green - red) / (green + red),
        ((rededge - red) - np.float32(0.2) * (rededge - green)) * rededge / red,
        (nir - red) / (nir + red + np.float32(0.16)),
    ]


def _compute_ndvi_mask(bands):
    _, _, red, _, nir = bands
    return nir - red > _MIN_NDVI * (nir + red)


def _compute_support_means(bands, is_plant, is_selected, support_pixels):
    """Return each band's mean over the plants around each selected pixel."""
    weights = is_plant.astype(np.float32)

    def sum_windows(plane):
        return cv2.blur(plane, (support_pixels, support_pixels), borderType=cv2.BORDER_CONSTANT)[is_selected]

    counts = sum_windows(weights)
    return [sum_windows(band * weights) / counts for band in bands]


def _write_images(output_path, estimates, colours):
    """Write a preview of `estimates`, and the reduced (row, column, channel) reflectance `colours`."""
    scale = min(_PREVIEW_SIZE / max(estimates.shape), 1)
    reduced = cv2.resize(estimates, None, fx=scale, fy=scale, interpolation=cv2.INTER_NEAREST)
    low, high = np.nanpercentile(reduced, [2, 98])
    levels = np.nan_to_num(255 * (reduced - low) / (high - low)).clip(0, 255).astype(np.uint8)
    cv2.imwrite(output_path.with_suffix(".png"), cv2.applyColorMap(levels, cv2.COLORMAP_VIRIDIS))
    white_level = np.percentile(colours[::8, ::8], 99.5)
    cv2.imwrite(output_path.with_suffix(".ground.png"), cv2.convertScaleAbs(np.sqrt(colours / white_level), alpha=255))


def map_mosaic(mosaic_path, model_path, output_path, domain, half_width):
    """Map a five-band mosaic in strips, on one thread. `domain` is the (low, high) range of each feature."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model_path, options)
    low, high = np.float32(domain)
    colour_strips = []
    with rasterio.open(mosaic_path) as source:
        margin = int(_SUPPORT_METRES / source.res[0] // 2)
        sample = source.read(out_shape=(source.count, *_SAMPLE_SHAPE))
        min_nir = _MIN_NIR_FRACTION * np.median(sample[-1][_compute_ndvi_mask(sample)])
        scale = min(_GROUND_IMAGE_SIZE / max(source.shape), 1)
        planes = np.full((4, *source.shape), np.nan, np.float32)
        for top in range(0, source.height, _STRIP_ROW_COUNT):
            first_row = max(top - margin, 0)
            bottom = min(top + _STRIP_ROW_COUNT, source.height)
            rows = first_row, min(bottom + margin, source.height)
            bands = source.read(window=Window.from_slices(rows, (0, source.width)))
            core = slice(top - first_row, bottom - first_row)
            is_plant = _compute_ndvi_mask(bands) & (bands[-1] > min_nir)
            is_selected = np.zeros_like(is_plant)
            is_selected[core] = is_plant[core]
            means = _compute_support_means(bands[1:], is_plant, is_selected, 2 * margin + 1)
            features = np.stack(compute_six_indices(*means), axis=1)
            batches = np.split(features, range(_BATCH_ROW_COUNT, len(features), _BATCH_ROW_COUNT))
            values = np.concatenate([session.run(None, {"features": batch})[0] for batch in batches])
            estimates, uncertainties, flags, cover = planes[:, top:bottom]
            estimates[is_plant[core]] = values.ravel()
            uncertainties[is_plant[core]] = half_width
            flags[is_plant[core]] = ((features < low) | (features > high)).any(axis=1)
            cover[:] = is_plant[core]
            colours = cv2.merge(list(bands[:3, core]))
            colour_strips.append(cv2.resize(colours, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA))
        profile = {"crs": source.crs, "transform": source.transform, "dtype": "float32", "nodata": np.nan}
    layout = {"compress": "deflate", "level": 1, "resampling": "average"}
    with rasterio.open(output_path, "w", "COG", *planes.shape[::-1], **profile, **layout) as target:
        target.write(planes)
    _write_images(output_path, planes[0], np.concatenate(colour_strips))
