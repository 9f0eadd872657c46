"""Detects and measures a calibration panel."""

import re
from dataclasses import dataclass

import cv2
import numpy as np

from edge_runtime.core.bands import Band, parse_band
from edge_runtime.core.errors import InputError, prefix_errors
from edge_runtime.core.windows import Window
from edge_runtime.sensors.alignment.warp import load_counts, read_raw_signal
from edge_runtime.sensors.cameras.frame import Frame
from edge_runtime.sensors.capture import Capture

MAX_SATURATED_FRACTION = 0.01
MAX_NON_UNIFORMITY = 0.15  # from the 5th to the 95th percentile, over the median; sunlit panels have 0.03 to 0.09
_MAX_SOIL_REFLECTANCE = 0.7  # reflectance
_SEARCH_WIDTH = 640  # pixels, of the downsampled image in which the panel is detected
_MAX_HAND_HELD_METRES = 3.0  # above or below the take-off point
_MAX_PANEL_HEIGHT_METRES = 20.0  # above the take-off point; a 30 cm panel is too small to detect from this height
_MIN_REGION_PIXELS = 25
_MIN_PANEL_REFLECTANCE = 0.02
_MAX_BAND_RATIO_FACTOR = 2.5  # the largest of the bands' panel-to-sensor ratios over the smallest
# Empirical lower limits on the panel-to-sensor ratio, by the apparent reflectance of the ground around the panel.
_MIN_SENSOR_RATIO = 0.5
_MIN_SENSOR_RATIO_BRIGHT_GROUND = 0.75  # above _MAX_SOIL_REFLECTANCE
_MIN_SENSOR_RATIO_IMPOSSIBLE_GROUND = 1.5  # 1 or more
# Empirical limits on a candidate square, in the downsampled image.
_MAX_RELATIVE_GRADIENT = 0.06  # the range within 3 x 3 pixels over the brightness
_MIN_SQUARE_PIXELS = 150
_SQUARE_MARGIN = 7  # pixels around it that must be inside the image
_MIN_BOUNDING_BOX_FILL = 0.4
_MIN_RECTANGLE_FILL = 0.85  # of its minimum-area rectangle
_MAX_ASPECT_RATIO = 1.35
_MAX_BORDER_BRIGHTNESS = 0.75  # relative to its interior
_MEASURED_WIDTH_FRACTION = 0.75  # only the central part of a detected square is measured


@dataclass(frozen=True)
class PanelReading:
    """The irradiance that a panel shot implies in each band, and what the light sensor read at that moment."""

    capture: Capture
    irradiance: dict[Band, float]
    sensor_irradiance: dict[Band, float | None]
    reflectances: dict[Band, float]

    @property
    def panel_to_sensor_ratio(self) -> float | None:
        """The median ratio of the panel's irradiance to the light sensor's, or None without absolute units."""
        ratios = [self.irradiance[band] / reading for band, reading in self.sensor_irradiance.items() if reading]
        return float(np.median(ratios)) if ratios and self.capture.reference.is_level_known else None


def is_panel_capture(capture: Capture, *, is_in_transit: bool = False) -> bool:
    """Return whether `capture` is tagged as a panel shot, or shows a uniform square with a QR code or at low height.

    The pixels are not searched if the capture `is_in_transit`, or is far above the take-off point.
    """
    if any(frame.panel for frame in capture.frames):
        return True
    height = capture.pose.height_above_take_off if capture.pose else None
    if is_in_transit or (height is not None and height > _MAX_PANEL_HEIGHT_METRES):
        load_counts(capture.reference)  # raises InputError for a damaged file, as the search would
        return False
    image = _read_search_image(capture.reference)
    if not _find_squares(image):
        return False
    return (height is not None and abs(height) < _MAX_HAND_HELD_METRES) or _find_qr_centre(image) is not None


def resolve_panel_reflectances(capture: Capture, reflectance_option: str | None) -> dict[Band, float] | None:
    """Return the panel's reflectance in each band, from --panel-reflectance, the tags or the QR code, or None."""
    if reflectance_option:
        return parse_reflectances(reflectance_option, capture.bands)
    # The tagged reflectance is linear in wavelength, but is written only in the bands that detected the panel.
    by_wavelength = {
        frame.band.centre: frame.panel.reflectance
        for frame in capture.frames
        if frame.panel and frame.panel.reflectance
    }
    if len(by_wavelength) < 2:
        by_wavelength = _decode_qr_reflectances(capture)
    if not by_wavelength:
        return None
    line = np.polynomial.Polynomial.fit(list(by_wavelength), list(by_wavelength.values()), 1)
    return {band: by_wavelength.get(band.centre) or float(line(band.centre)) for band in capture.bands}


def measure_panel(capture: Capture, reflectances: dict[Band, float], region: str | None) -> PanelReading:
    """Measure the irradiance in each band of a panel shot, as ``pi * signal / reflectance``.

    Parameters
    ----------
    capture : Capture
        The panel shot.
    reflectances : dict
        The panel's reflectance in each band, as a fraction.
    region : str or None
        The panel's pixels as `LEFT,TOP,RIGHT,BOTTOM`. By default, they come from the tags or are detected.

    Returns
    -------
    PanelReading
        The irradiance, in the unit of the camera's signal.

    Raises
    ------
    InputError
        If the panel is not found, is saturated, shaded or not uniform, or its spectrum disagrees with the light
        sensor's.
    """
    irradiance = {}
    ground_reflectances = {}
    for frame in capture.frames:
        with prefix_errors(frame.path):
            signal = read_raw_signal(frame, Window.from_shape(frame.shape))
            level = _measure_panel_signal(signal, _find_panel_corners(frame, region))
        irradiance[frame.band] = np.pi * level / reflectances[frame.band]
        ground_reflectances[frame] = (
            np.median(np.nan_to_num(signal[::8, ::8], nan=np.inf)) / level * reflectances[frame.band]
        )
    reading = PanelReading(
        capture, irradiance, {frame.band: frame.irradiance for frame in capture.frames}, reflectances
    )
    sensor_ratios = [irradiance[frame.band] / frame.irradiance for frame in capture.frames if frame.irradiance]
    if _is_shaded(reading.panel_to_sensor_ratio, ground_reflectances[capture.reference]):
        raise InputError(
            f"{capture.name}: the panel is in shade; shoot it again in the open, or use --light sensor"
        ).with_options("light")
    if sensor_ratios and max(sensor_ratios) > _MAX_BAND_RATIO_FACTOR * min(sensor_ratios):
        raise InputError(
            f"{capture.name}: the panel's band ratios disagree with the light sensor's by a factor of "
            f"{max(sensor_ratios) / min(sensor_ratios):.1f}; check --panel-region and --panel-reflectance"
        ).with_options("panel_reflectance", "panel_region")
    return reading


def _is_shaded(sensor_ratio: float | None, ground_reflectance: float) -> bool:
    """Return whether the panel is in uniform shade: it has less light than the sensor, or the ground is too bright.

    White ground is that bright too. It is accepted up to a reflectance of 1, if the sensor had no more light.
    """
    if sensor_ratio is None:
        return ground_reflectance > _MAX_SOIL_REFLECTANCE
    min_ratio = _MIN_SENSOR_RATIO_BRIGHT_GROUND if ground_reflectance < 1 else _MIN_SENSOR_RATIO_IMPOSSIBLE_GROUND
    return sensor_ratio < _MIN_SENSOR_RATIO or (ground_reflectance > _MAX_SOIL_REFLECTANCE and sensor_ratio < min_ratio)


def _measure_panel_signal(signal: np.ndarray, corners: np.ndarray) -> float:
    """Return the mean signal inside `corners`. Raise InputError if that region is small, saturated or not uniform."""
    panel_mask = cv2.fillConvexPoly(np.zeros(signal.shape, np.uint8), np.rint(corners).astype(np.int32), (1,)) > 0
    values = signal[panel_mask]
    if len(values) < _MIN_REGION_PIXELS:
        raise InputError(
            f"the panel's region has {len(values)} pixels in the frame, expected at least {_MIN_REGION_PIXELS}; "
            "check --panel-region"
        ).with_options("panel_region", "light")
    saturated_fraction = np.isnan(values).mean()
    if saturated_fraction > MAX_SATURATED_FRACTION:
        raise InputError(
            f"{saturated_fraction:.0%} of the panel is saturated; shoot it again, or use --light sensor"
        ).with_options("light")
    level = float(np.nanmean(values))
    smoothed: np.ndarray = cv2.blur(np.nan_to_num(signal, nan=level), (5, 5))
    low, high = np.percentile(smoothed[panel_mask], [5, 95])
    if not high - low < MAX_NON_UNIFORMITY * level:
        raise InputError(
            "the panel is partly shaded, or its region is off it; shoot it again, or give --panel-region"
        ).with_options("panel_region", "light")
    return level


def _find_panel_corners(frame: Frame, region: str | None) -> np.ndarray:
    """Return the (x, y) corners of the area to measure: from `region`, the frame's tags, or a detected square."""
    if region:
        if not re.fullmatch(r"\d{1,5}( *, *\d{1,5}){3}", region.strip()):
            raise InputError(f"--panel-region {region!r} is not LEFT,TOP,RIGHT,BOTTOM in pixels").with_options(
                "panel_region", "light"
            )
        left, top, right, bottom = map(int, region.split(","))
        return np.array([(left, top), (right, top), (right, bottom), (left, bottom)])
    if frame.panel and frame.panel.corners is not None:
        return frame.panel.corners
    image = _read_search_image(frame)
    squares = _find_squares(image)
    qr_centre = _find_qr_centre(image) if len(squares) > 1 else None
    if qr_centre is not None:
        squares = [min(squares, key=lambda square: float(np.hypot(*(square.mean(axis=0) - qr_centre))))]
    if len(squares) != 1:
        problem = (
            "several squares could be the panel"
            if squares
            else "no evenly lit panel was found; it may be partly shaded"
        )
        raise InputError(f"{problem}; give its pixel bounds with --panel-region").with_options("panel_region", "light")
    centre = squares[0].mean(axis=0)
    return (centre + _MEASURED_WIDTH_FRACTION * (squares[0] - centre) + 0.5) * frame.shape[1] / image.shape[1]


def _read_search_image(frame: Frame) -> np.ndarray:
    """Return the counts above the black level, at least 1, downsampled to at most `_SEARCH_WIDTH` columns."""
    width = min(_SEARCH_WIDTH, frame.shape[1])
    downsampled = cv2.resize(
        load_counts(frame).read_all(), (width, frame.shape[0] * width // frame.shape[1]), interpolation=cv2.INTER_AREA
    )
    return np.maximum(downsampled - np.float32(frame.response.black_level), 1)


def _find_squares(image: np.ndarray) -> list[np.ndarray]:
    """Return the corners of each uniform square in `image` that is brighter than its border."""
    smoothed = cv2.blur(image, (3, 3))
    kernel = np.ones((3, 3), np.uint8)
    is_uniform = cv2.morphologyEx(smoothed, cv2.MORPH_GRADIENT, kernel) < _MAX_RELATIVE_GRADIENT * smoothed
    _, labels, boxes, _ = cv2.connectedComponentsWithStats(is_uniform.astype(np.uint8), connectivity=4)
    squares = []
    for label in np.flatnonzero(boxes[1:, cv2.CC_STAT_AREA] >= _MIN_SQUARE_PIXELS) + 1:
        left, top, width, height, area = boxes[label]
        bounds = Window(top, top + height, left, left + width)
        padded_bounds = bounds.expand_by_margin(_SQUARE_MARGIN, (image.shape[0], image.shape[1]))
        has_margin = padded_bounds.shape == (height + 2 * _SQUARE_MARGIN, width + 2 * _SQUARE_MARGIN)
        if not has_margin or area < _MIN_BOUNDING_BOX_FILL * width * height:
            continue
        component_mask = (labels[padded_bounds.slices] == label).astype(np.uint8)
        rectangle = cv2.minAreaRect(cv2.findNonZero(component_mask))
        min_length, max_length = sorted(rectangle[1])
        border_mask = cv2.dilate(component_mask, kernel, iterations=6) > cv2.dilate(
            component_mask, kernel, iterations=3
        )
        patch = image[padded_bounds.slices]
        if (
            area > _MIN_RECTANGLE_FILL * min_length * max_length
            and max_length < _MAX_ASPECT_RATIO * min_length
            and np.median(patch[border_mask]) < _MAX_BORDER_BRIGHTNESS * patch[component_mask > 0].mean()
        ):
            squares.append(cv2.boxPoints(rectangle) + np.array([padded_bounds.left, padded_bounds.top]))
    return squares


def _convert_to_8_bit(image: np.ndarray) -> np.ndarray:
    return (255 * np.sqrt(image / image.max())).astype(np.uint8)


def _find_qr_centre(image: np.ndarray) -> np.ndarray | None:
    """Return the (x, y) centre of a QR code in `image`, or None."""
    upsampled = cv2.resize(_convert_to_8_bit(image), None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC)
    is_detected, corners = cv2.QRCodeDetectorAruco().detect(upsampled)
    return corners.reshape(4, 2).mean(axis=0) / 2 if is_detected else None


def _decode_qr_reflectances(capture: Capture) -> dict[float, float]:
    """Return the reflectances in the panel's QR code by wavelength in nm, or an empty dict.

    MicaSense panels from RP04 on end their code with two wavelengths, each with its reflectance in thousandths.
    """
    for frame in capture.frames:
        counts = load_counts(frame).read_all()
        image = _convert_to_8_bit(np.maximum(counts - np.float32(frame.response.black_level), 1))
        text = cv2.QRCodeDetectorAruco().detectAndDecode(image)[0]
        if match := re.fullmatch(r"RP\d\d-.*_(\d{4})(\d{3})(\d{4})(\d{3})", text):
            return {float(match[1]): int(match[2]) / 1000, float(match[3]): int(match[4]) / 1000}
        if text:
            break
    return {}


def parse_reflectances(text: str, bands: tuple[Band, ...]) -> dict[Band, float]:
    """Parse --panel-reflectance, which is one value or `band=value` entries, to a value for each of `bands`."""
    if "=" not in text:
        return dict.fromkeys(bands, parse_reflectance(text))
    entries = {}
    for entry in re.split(r"[,;]\s*(?=[^,;=]+=)", text):
        name, _, value = entry.partition("=")
        band = parse_band(name)
        if band is None:
            raise InputError(f"--panel-reflectance: {name.strip()!r} is not a band").with_options("panel_reflectance")
        entries[band.name or band.wavelength] = parse_reflectance(value)
    reflectances = {band: entries.get(band.name) or entries.get(band.wavelength, 0.0) for band in bands}
    if missing_bands := [band.symbol for band, value in reflectances.items() if not value]:
        raise InputError(f"--panel-reflectance gives no value for {', '.join(missing_bands)}").with_options(
            "panel_reflectance"
        )
    return reflectances


def parse_reflectance(text: str) -> float:
    """Parse one reflectance, such as `0.49`, `0,49` or `49%`, to a fraction."""
    match = re.fullmatch(r"\s*(\d*[.,]?\d+) ?(%?)\s*", text)
    value = 0.0
    if match:
        digits, percent_sign = match.groups()
        value = float(digits.replace(",", ".")) / (100 if percent_sign else 1)
    if not _MIN_PANEL_REFLECTANCE <= value <= 1:
        raise InputError(
            f"--panel-reflectance: {text.strip()!r} is not from {_MIN_PANEL_REFLECTANCE} to 1; write 0.49 or 49%"
        ).with_options("panel_reflectance")
    return value
