"""Simulated raw captures of known ground. The optics use OpenCV and SciPy, and none of the product's code."""

import base64
import struct
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from fractions import Fraction
from functools import cache

import cv2
import numpy as np
from PIL import Image, TiffImagePlugin
from rasterio.warp import transform
from scipy.spatial.transform import Rotation

from trainer.simulation.landscape import Landscape
from trainer.simulation.spectra import compute_leaf_reflectance, compute_soil_reflectance
from trainer.simulation.survey import SimulatedCapture

ORIGIN_LATITUDE = 37.0
ORIGIN_LONGITUDE = 127.0
FLIGHT_START_TIME = datetime(2026, 6, 15, 3, tzinfo=UTC)
DJI_SENSOR_SCALE = 0.15  # the factor, common to all bands, by which the simulated DJI light sensor is off
SENSOR_BIAS = {475: 1.2, 560: 1.1, 668: 1.1, 840: 0.85, 717: 1.1}  # DLS reading / true irradiance, by wavelength
_LOCAL_CRS = f"+proj=aeqd +lat_0={ORIGIN_LATITUDE} +lon_0={ORIGIN_LONGITUDE} +datum=WGS84"
_GROUND_PIXEL_METRES = 0.1
_GROUND_SIZE_PIXELS = 2000
# Each band is (name, centre in nm, width in nm).
_DJI_BANDS = {"G": ("Green", 560, 16), "R": ("Red", 650, 16), "RE": ("RedEdge", 730, 16), "NIR": ("NIR", 860, 26)}
_DUAL_CAMERA_BANDS = [
    (f"{name}-{wavelength}", wavelength, 14)
    for name, wavelength in (("Blue", 444), ("Green", 531), ("Red", 650), ("Red edge", 705), ("Red edge", 740))
]
_MICASENSE_BANDS = [("Blue", 475, 20), ("Green", 560, 20), ("Red", 668, 10), ("NIR", 840, 40), ("Red edge", 717, 10)]


@cache
def _make_ground_planes():
    """Return the ground's leaf cover, SPAD and relative brightness."""
    rng = np.random.default_rng(1)
    fields = [
        cv2.GaussianBlur(rng.standard_normal((_GROUND_SIZE_PIXELS,) * 2, np.float32), (0, 0), blur)
        for blur in (9, 40, 2)
    ]
    cover, spad, light = (field / field.std() for field in fields)
    return np.clip(0.6 + 2 * cover, 0, 1), np.clip(40 + 7 * spad, 18, 60), 1 + 0.1 * light


def compute_ground_reflectance(wavelength, east, north, min_cover=0):
    """Return the true reflectance at `east` and `north` metres from the origin."""
    x, y = ((_GROUND_SIZE_PIXELS / 2 + metres / _GROUND_PIXEL_METRES).astype(np.float32) for metres in (east, -north))
    cover, spad, light = (
        cv2.remap(field, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT) for field in _make_ground_planes()
    )
    cover = np.maximum(cover, min_cover)
    return light * (
        cover * compute_leaf_reflectance(wavelength, spad)[0] + (1 - cover) * compute_soil_reflectance(wavelength)
    )


def compute_true_spad(east, north):
    """Return the ground's SPAD at one point, `east` and `north` metres from the origin."""
    column, row = (round(_GROUND_SIZE_PIXELS / 2 + metres / _GROUND_PIXEL_METRES) for metres in (east, -north))
    return float(_make_ground_planes()[1][row, column])


def compute_closed_canopy_reflectance(wavelength, east, north):
    """Return the reflectance of a fully covered ground, with brightness variation at the scale of leaves."""
    return (
        compute_ground_reflectance(wavelength, east, north, 1)
        * compute_ground_reflectance(800, 9 * north, 9 * east, 1)
        / 0.5
    )


def compute_bare_soil_reflectance(wavelength, east, north):
    """Return the reflectance of uniform soil."""
    return np.full(east.shape, compute_soil_reflectance(wavelength))


def make_panel_surface(reflectance=0.5, shade=None, code=None):
    """Return a reflectance function of soil with a 30 cm panel in a black case.

    `code` is the text of a QR code beside the panel. The panel is shaded east of `shade` metres.
    """

    def compute_reflectance(wavelength, east, north):
        values = compute_bare_soil_reflectance(wavelength, east, north) * (
            1 + 0.1 * np.sin(90 * east) * np.sin(70 * north)
        )
        values[(np.abs(east) < 0.2) & (np.abs(north) < 0.2)] = 0.04
        is_panel = (np.abs(east) < 0.15) & (np.abs(north) < 0.15)
        values[is_panel] = reflectance
        if shade is not None:
            values[is_panel & (east > shade)] *= 0.15
        if code:
            modules = np.pad(cv2.QRCodeEncoder.create().encode(code), 2, constant_values=255) / 255
            column, row = ((metres / 0.36 * len(modules)).astype(int) for metres in (east - 0.22, 0.18 - north))
            is_code = (east > 0.22) & (north < 0.18) & (column < len(modules)) & (row < len(modules))
            values[is_code] = 0.04 + 0.45 * modules[row[is_code], column[is_code]]
        return values

    return compute_reflectance


def compute_local_coordinates(grid):
    """Return the metres east and north of the origin of each pixel of a georeferenced `grid`."""
    rows, columns = np.mgrid[: grid.shape[0], : grid.shape[1]] + 0.5
    corners = [grid.transform @ xy for xy in ((0, 0), (1000, 0), (0, 1000))]
    local = np.array(transform(grid.crs, _LOCAL_CRS, *zip(*corners, strict=True))).T
    east, north = (
        local[0, i] + (columns * (local[1, i] - local[0, i]) + rows * (local[2, i] - local[0, i])) / 1000
        for i in (0, 1)
    )
    return east, north


def compute_true_reflectance(grid, wavelengths):
    """Return the true reflectance on `grid` as (wavelength, row, column)."""
    return np.array(
        [compute_ground_reflectance(wavelength, *compute_local_coordinates(grid)) for wavelength in wavelengths]
    )


@dataclass(frozen=True)
class CaptureSpec:
    """The pose, illumination and errors of one simulated capture.

    Angles are in degrees, and a pitch of -90 is nadir. The `*_error` fields affect the tags, not the pixels.
    """

    number: int = 1
    east: float = 0
    north: float = 0
    height: float = 40
    yaw: float = 0
    pitch: float = -90
    roll: float = 0
    seconds: float = 0
    sun: float = 1
    sensor_shade: float = 1  # the fraction of the light that reaches the light sensor
    surface: object = compute_ground_reflectance
    gps_error: tuple = (0, 0)
    yaw_error: float = 0
    drift: float = 0.004  # radians by which each lens has moved since the factory
    landscape: Landscape | None = None  # replaces `surface`; `height` is then above the landscape's elevation 0
    capture: SimulatedCapture | None = None  # replaces the angles, and adds its gain errors; needs `landscape`
    altitude_error: float = 0
    gps_accuracy: tuple | None = None  # the (horizontal, vertical) metres that MicaSense and Sequoia files state
    counts: tuple = ()  # the uint16 pixels of each band, which replace those of a DJI or MicaSense capture

    @property
    def position(self):
        """The tagged (latitude, longitude), including `gps_error`."""
        longitudes, latitudes = transform(
            _LOCAL_CRS, "EPSG:4326", [self.east + self.gps_error[0]], [self.north + self.gps_error[1]]
        )
        return latitudes[0], longitudes[0]

    def render_reflectance(self, wavelength, rays, band):
        """Return the reflectance along the rig's `rays` (row, column, right-down-forward), for the lens of `band`."""
        lens_drift = Rotation.from_rotvec(
            self.drift * np.array([np.sin(2.0 * band), np.sin(3.0 * band), 0.3 * np.sin(band)])
        )
        body_rotation = Rotation.from_euler("ZYX", [self.yaw, self.pitch, self.roll], degrees=True).as_matrix()
        camera_rays = rays @ lens_drift.as_matrix().T
        north, east, down = np.moveaxis(camera_rays[..., [2, 0, 1]] @ body_rotation.T, -1, 0)
        if self.landscape is None:
            return self.surface(
                wavelength, self.east + self.height * east / down, self.north + self.height * north / down
            )
        directions = np.array([east, north, -down])
        gain = 1
        if self.capture is not None:
            directions = np.moveaxis(camera_rays @ self.capture.attitude.compute_rotation().T, -1, 0)
            gain = self.capture.compute_gain(band, rays.shape[:2])
        origin = np.array([self.east, self.north, self.height], float)
        return gain * self.landscape.render_rays([wavelength], origin, directions, self.number)[0].astype(float)


def make_flight_line(count, first_number=1, east=0.0, seconds=0.0, **fields):
    """Return `count` CaptureSpecs along a line to the north, 12 m and 2 s apart."""
    return [CaptureSpec(first_number + i, east, 12.0 * i - 18, seconds=seconds + 2 * i, **fields) for i in range(count)]


def _compute_pixel_rays(shape, matrix, distortion):
    """Return each pixel's ray, interpolated from a coarse lattice because cv2.undistortPoints is slow."""
    rows, columns = (np.linspace(0, length - 1, 65) for length in shape)
    lattice = np.stack(np.meshgrid(columns, rows), axis=-1).reshape(-1, 1, 2)
    rays = cv2.undistortPoints(lattice, matrix, np.array(distortion)).reshape(65, 65, 2)
    for axis, length in enumerate(shape):
        weights = np.array([np.interp(np.linspace(0, 64, length), range(65), unit) for unit in np.eye(65)])
        rays = np.moveaxis(np.tensordot(weights.T, rays, (1, axis)), 0, axis)
    return np.dstack([rays, np.ones(shape)])


def _encode_xmp(attributes, elements):
    namespaces = (
        'xmlns:drone-dji="http://www.dji.com/drone-dji/1.0/" xmlns:Camera="http://pix4d.com/camera/1.0" '
        'xmlns:MicaSense="http://micasense.com/MicaSense/1.0/" xmlns:DLS="http://micasense.com/DLS/1.0/"'
    )

    def format_value(value):
        return (
            f"<rdf:Seq>{''.join(f'<rdf:li>{item}</rdf:li>' for item in value)}</rdf:Seq>"
            if isinstance(value, list)
            else value
        )

    attribute_text = " ".join(f'drone-dji:{name}="{value}"' for name, value in attributes.items())
    element_text = "".join(
        f"<{name}>{format_value(value)}</{name}>" for name, value in elements.items() if value is not None
    )
    description = f"<rdf:Description {namespaces} {attribute_text}>{element_text}</rdf:Description>"
    rdf = f'<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">{description}</rdf:RDF>'
    return f'<x:xmpmeta xmlns:x="adobe:ns:meta/">{rdf}</x:xmpmeta>'.encode()


def _write_band_file(path, counts, tags):
    path.parent.mkdir(parents=True, exist_ok=True)
    if counts.dtype != np.uint16:
        noisy = counts + np.random.default_rng(len(path.name) + int(counts[0, 0])).normal(0, 12, counts.shape)
        counts = (np.clip(noisy, 0, 65520) // 16 * 16).astype(np.uint16)
    Image.fromarray(counts).save(path, "TIFF", tiffinfo=tags)
    return path


def make_small_dji_tags(band_index):
    """Return synthetic tags of a camera like the Mavic 3M, with a quarter of its width and height."""
    cx = 3 * np.sin(band_index + 1)
    cy = 2 * np.cos(2 * band_index)
    return {
        "CalibratedOpticalCenterX": 320,
        "CalibratedOpticalCenterY": 240,
        "CalibratedFocalLength": 540,
        "DewarpData": f"2026-01-01;540,540,{cx},{cy},-0.06,0.03,0.001,-0.0005,0",
        "CalibratedHMatrix": f"1,0,{-cx},0,1,{-cy},0,0,1",
        "VignettingData": "1e-4, 4e-6, 1e-9, 0, 0, 0",
        "BlackLevel": 3200,
        "SensorGain": 1.25,
        "ExposureTime": 900 + 100 * band_index,
        "SensorGainAdjustment": 0.6 + 0.1 * band_index,
        "Irradiance": 11000 - 500 * band_index,
        "LS_status": 2,
    }


def _render_dji_counts(capture_spec, tags, wavelength, band):
    def parse_numbers(key):
        return [float(part) for part in str(tags[key]).split(";")[-1].split(",")]

    (x0,), (y0,), (focal,) = (
        parse_numbers(f"Calibrated{key}") for key in ("OpticalCenterX", "OpticalCenterY", "FocalLength")
    )
    shape = round(2 * y0), round(2 * x0)
    fx, fy, cx, cy, *distortion = parse_numbers("DewarpData")
    lens = np.array([[fx, 0, x0 + cx], [0, fy, y0 + cy], [0, 0, 1]])
    to_rig = (
        np.linalg.inv([[focal, 0, x0], [0, focal, y0], [0, 0, 1]])
        @ np.reshape(parse_numbers("CalibratedHMatrix"), (3, 3))
        @ lens
    )
    reflectance = capture_spec.render_reflectance(
        wavelength, _compute_pixel_rays(shape, lens, distortion) @ to_rig.T, band
    )
    vignetting = np.polyval(
        [*parse_numbers("VignettingData")[::-1], 1],
        np.hypot(*np.meshgrid(np.arange(shape[1]) - x0, np.arange(shape[0]) - y0)),
    )
    irradiance = tags["Irradiance"] * capture_spec.sun
    signal = reflectance * DJI_SENSOR_SCALE / np.pi * irradiance / tags["SensorGainAdjustment"]
    return tags["BlackLevel"] + signal * 65536 * tags["SensorGain"] * tags["ExposureTime"] / 1e6 / vignetting


def write_dji_capture(output_directory, capture_spec, make_tags=make_small_dji_tags, **overrides):
    """Write a Mavic 3M capture, and return its paths. `overrides` replace XMP tags without changing the pixels.

    As in the real camera, the light sensor is correct only up to a factor common to the bands.
    """
    paths = []
    for band, (suffix, (name, wavelength, half_width)) in enumerate(_DJI_BANDS.items()):
        tags = make_tags(band)
        counts = (
            capture_spec.counts[band]
            if capture_spec.counts
            else _render_dji_counts(capture_spec, tags, wavelength, band)
        )
        time = FLIGHT_START_TIME + timedelta(seconds=capture_spec.seconds)
        tags |= {
            "BandName": name,
            "Irradiance": tags["Irradiance"] * capture_spec.sun * capture_spec.sensor_shade,
            "CaptureUUID": f"capture{capture_spec.number}",
            "UTCAtExposure": f"{time:%Y-%m-%dT%H:%M:%S.%f}",
            "GpsLatitude": capture_spec.position[0],
            "GpsLongitude": capture_spec.position[1],
            "AbsoluteAltitude": f"{100 + capture_spec.height + capture_spec.altitude_error:+}",
            "RelativeAltitude": f"{capture_spec.height:+}",
            "GimbalYawDegree": f"{capture_spec.yaw + capture_spec.yaw_error:+}",
            "GimbalPitchDegree": f"{capture_spec.pitch:+}",
            "GimbalRollDegree": f"{capture_spec.roll:+}",
        }
        xmp = _encode_xmp(
            tags | overrides, {"Camera:CentralWavelength": wavelength, "Camera:WavelengthFWHM": half_width}
        )
        path = output_directory / f"DJI_{time:%Y%m%d%H%M%S}_{capture_spec.number:04}_MS_{suffix}.TIF"
        paths.append(_write_band_file(path, counts, {271: "DJI", 272: "M3M", 700: xmp}))
    return paths


def _make_rational(value):
    fraction = Fraction(value).limit_denominator(10**7)
    return TiffImagePlugin.IFDRational(fraction.numerator, fraction.denominator)


def _make_gps_tags(capture_spec):
    latitude, longitude = (
        (_make_rational(int(degrees)), _make_rational(0), _make_rational(round(degrees % 1 * 3600, 4)))
        for degrees in capture_spec.position
    )
    return {
        1: "N",
        2: latitude,
        3: "E",
        4: longitude,
        6: _make_rational(100 + capture_spec.height + capture_spec.altitude_error),
    }


def _make_gps_accuracy_tags(capture_spec):
    if capture_spec.gps_accuracy is None:
        return {}
    horizontal_accuracy, vertical_accuracy = capture_spec.gps_accuracy
    return {"Camera:GPSXYAccuracy": horizontal_accuracy, "Camera:GPSZAccuracy": vertical_accuracy}


def _make_dls_attitude_tags(capture_spec):
    if capture_spec.capture is None:
        yaw = np.radians(capture_spec.yaw + capture_spec.yaw_error)
        return {"DLS:Yaw": yaw, "DLS:Pitch": np.radians(capture_spec.pitch + 90), "DLS:Roll": 0}
    if capture_spec.capture.tags.attitude is None:
        return {}
    return dict(zip(("DLS:Yaw", "DLS:Pitch", "DLS:Roll"), np.radians(capture_spec.capture.tags.attitude), strict=True))


def write_micasense_capture(
    output_directory, capture_spec, model="RedEdge-M", firmware="v7.1.0", elements=None, zoom=1, dual=False
):
    """Write a RedEdge capture of `zoom` times 640 x 480 pixels with DLS 2 tags, and return its paths.

    `elements` adds XMP tags, or removes those whose value is None. `dual` adds the five bands of a second camera.
    """
    paths = []
    shape = (480 * zoom, 640 * zoom)
    exposure = 0.001
    for band, (name, wavelength, width) in enumerate(_MICASENSE_BANDS + _DUAL_CAMERA_BANDS * dual):
        rig = [0.0] * 3 if name == "Green" else [0.5 * np.sin(band + 1), 0.6 * np.cos(band), 0.1]
        k1 = -0.1
        k2 = 0.12
        k3 = 0.01
        p1 = 0.0005
        p2 = -0.0008
        irradiance = (1.3 - wavelength / 1500) * capture_spec.sun
        if capture_spec.counts:
            counts = capture_spec.counts[band]
        else:
            rays = _compute_pixel_rays(
                shape, zoom * np.array([[700, 0, 324], [0, 700, 238], [0, 0, 1 / zoom]]), [k1, k2, p1, p2, k3]
            )
            reflectance = capture_spec.render_reflectance(
                wavelength, rays @ Rotation.from_euler("XYZ", rig, degrees=True).as_matrix().T, band - 1
            )
            columns, rows = np.meshgrid(np.arange(shape[1]), np.arange(shape[0]))
            falloff = 1 - 1.5e-6 * ((columns / zoom - 330) ** 2 + (rows / zoom - 230) ** 2)
            falloff *= 1 + 1e-7 * rows / exposure - 2e-5 * rows
            counts = 4800 + reflectance * irradiance / np.pi * falloff * 2 * exposure * 65536 / 6e-4
        xmp = {
            "Camera:BandName": name,
            "Camera:CentralWavelength": wavelength,
            "Camera:WavelengthFWHM": width,
            "Camera:VignettingCenter": [330 * zoom, 230 * zoom],
            "Camera:VignettingPolynomial": [0, -1.5e-6 / zoom**2, 0, 0, 0, 0],
            "Camera:PrincipalPoint": "3.24,2.38",
            "Camera:PerspectiveFocalLength": 7,
            "Camera:PerspectiveFocalLengthUnits": "mm",
            "Camera:PerspectiveDistortion": [k1, k2, k3, p1, p2],
            "Camera:RigRelatives": ", ".join(map(str, rig)),
            "MicaSense:RadiometricCalibration": [6e-4, 1e-7, 2e-5],
            "MicaSense:CaptureId": f"capture{capture_spec.number}",
            "DLS:HorizontalIrradiance": 100 * irradiance * SENSOR_BIAS.get(wavelength, 1) * capture_spec.sensor_shade,
            **_make_dls_attitude_tags(capture_spec),
            **_make_gps_accuracy_tags(capture_spec),
        }
        time = FLIGHT_START_TIME + timedelta(seconds=capture_spec.seconds)
        exif = {
            33434: _make_rational(exposure),
            34867: 200,
            36867: f"{time:%Y:%m:%d %H:%M:%S}",
            37520: "-173676",
            41486: _make_rational(100 * zoom),
        }
        gps = _make_gps_tags(capture_spec)
        tags = {
            271: "MicaSense",
            272: model,
            305: firmware,
            700: _encode_xmp({}, xmp | (elements or {})),
            50714: (4800,) * 4,
        }
        path = output_directory / f"IMG_{capture_spec.number:04}_{band + 1}.tif"
        paths.append(_write_band_file(path, counts, tags | {34665: exif, 34853: gps}))
    return paths


def write_sequoia_capture(output_directory, capture_spec, gain=1, with_gps=False):
    """Write a Sequoia capture of 640 x 480 pixels through its fisheye lens, and return its paths.

    `gain` is the gain index of the sunshine sensor. The position, its accuracy and the time are tagged only if
    `with_gps` is true.
    """
    paths = []
    columns, rows = np.meshgrid(np.arange(640), np.arange(480))
    x = (columns - 324) / 830
    y = (rows - 238) / 830
    angles = np.linspace(0, 1, 500)
    radii = np.maximum(np.hypot(x, y), 1e-9)
    ray_scale = np.tan(np.pi / 2 * np.interp(radii, angles + 0.01 * angles**2 - 0.14 * angles**3, angles)) / radii
    rays = np.dstack([x * ray_scale, y * ray_scale, np.ones(radii.shape)])
    for band, (name, wavelength) in enumerate([("Green", 550), ("Red", 660), ("Red edge", 735), ("NIR", 790)]):
        falloff = 0.75 + 0.8 * columns / 640 - 0.8 * (columns / 640) ** 2
        reflectance = capture_spec.render_reflectance(wavelength, rays, band)
        counts = 3000 + reflectance * capture_spec.sun * 0.2 * (1 + band / 4) * falloff * 155_000 / 2**2 * 2
        sensor_count = round(900 * capture_spec.sun * (1 + band) * (1 / 24, 1, 17)[gain])
        records = struct.pack("<Q4H3f", 1, 1, 1, 1, 100, 0, 0, 0) + struct.pack(
            "<Q4H3f", 2, sensor_count, 1, gain, 100, 0, 0, 0
        )
        xmp = {
            "BandName": name,
            "CentralWavelength": wavelength,
            "WavelengthFWHM": 40,
            "CaptureUUID": f"capture{capture_spec.number}",
            "CalibrationPicture": int(capture_spec.height < 3),
            "SensorModel": "300000,3000,5000.",
            "VignettingPolynomial2D": "0.75,-0.8,0.8",
            "VignettingPolynomial2DName": "0,0,2,0,1,0",
            "PrincipalPoint": "3.24,2.38",
            "FisheyeAffineMatrix": "830,0,0,830",
            "FisheyePolynomial": "0,1,0.01,-0.14",
            "IrradianceCalibrationMeasurement": "0,600,10,1,1,600,240,1,2,600,4080,1,3,600,65535,1",
            "IrradianceList": base64.b64encode(records).decode(),
        }
        exif = {33434: _make_rational(0.005), 33437: _make_rational(2), 34855: 100, 41486: _make_rational(100)}
        elements = {f"Camera:{key}": [value] for key, value in xmp.items()}
        tags = {271: "Parrot", 272: "Sequoia", 34665: exif}
        if with_gps:
            exif[36867] = f"{FLIGHT_START_TIME + timedelta(seconds=capture_spec.seconds):%Y:%m:%d %H:%M:%S}"
            elements |= _make_gps_accuracy_tags(capture_spec)
            tags[34853] = _make_gps_tags(capture_spec)
        tags[700] = _encode_xmp({}, elements)
        suffix = ("GRE", "RED", "REG", "NIR")[band]
        paths.append(_write_band_file(output_directory / f"IMG_{capture_spec.number:04}_{suffix}.TIF", counts, tags))
    return paths


def make_panel_capture_spec(**panel_options):
    """Return the CaptureSpec of a panel from 1.5 m, a minute before the flight. See `make_panel_surface`."""
    return replace(CaptureSpec(0, height=1.5, seconds=-60), surface=make_panel_surface(**panel_options))
