"""Computes the sun's direction, and the horizontal irradiance from the reading of a tilted light sensor."""

import itertools
import math
from datetime import UTC, datetime

import numpy as np

_EPOCH = datetime(2000, 1, 1, 12, tzinfo=UTC)  # J2000
_DIFFUSE_FRACTION = 1 / 6  # of the direct beam, under a clear sky
_DIFFUSER_INDICES = (1.000277, 1.6, 1.38)  # refractive indices of air and of the diffuser's two layers
_MIN_INCIDENCE_COSINE = 0.1  # of the angle between the sun and the sensor's normal
_MIN_ELEVATION_SINE = 0.05  # about 3 degrees above the horizon


def compute_sun_direction(time: datetime, latitude: float, longitude: float) -> np.ndarray:
    """Compute the direction to the sun by the almanac's low-precision formulas, to about 0.02 degrees.

    Parameters
    ----------
    time : datetime
        With a time zone.
    latitude, longitude : float
        In degrees north and east.

    Returns
    -------
    ndarray of shape (3,)
        The unit vector (north, east, down).
    """
    days = (time - _EPOCH).total_seconds() / 86400
    mean_anomaly = math.radians(357.529 + 0.98560028 * days)
    ecliptic_longitude = math.radians(
        280.459 + 0.98564736 * days + 1.915 * math.sin(mean_anomaly) + 0.020 * math.sin(2 * mean_anomaly)
    )
    obliquity = math.radians(23.439 - 3.6e-7 * days)
    right_ascension = math.atan2(math.cos(obliquity) * math.sin(ecliptic_longitude), math.cos(ecliptic_longitude))
    declination = math.asin(math.sin(obliquity) * math.sin(ecliptic_longitude))
    hour_angle = math.radians(280.46061837 + 360.98564736629 * days + longitude) - right_ascension
    latitude_radians = math.radians(latitude)
    meridian_component = math.cos(declination) * math.cos(hour_angle)
    return np.array(
        [
            math.cos(latitude_radians) * math.sin(declination) - math.sin(latitude_radians) * meridian_component,
            -math.cos(declination) * math.sin(hour_angle),
            -(math.sin(latitude_radians) * math.sin(declination) + math.cos(latitude_radians) * meridian_component),
        ]
    )


def compute_horizontal_irradiance(reading: float, sun: np.ndarray, sensor_normal: np.ndarray) -> float | None:
    """Convert the reading of a first-generation MicaSense light sensor to irradiance on level ground.

    It corrects for the diffuser's transmission and for the sensor's tilt, assuming a clear sky.

    Parameters
    ----------
    reading : float
        The spectral irradiance on the sensor.
    sun : ndarray of shape (3,)
        The unit vector (north, east, down) to the sun.
    sensor_normal : ndarray of shape (3,)
        The unit vector (north, east, down) that the sensor faces.

    Returns
    -------
    float or None
        In the unit of `reading`. None if the sun is near or below the horizon or the sensor's plane.
    """
    incidence_cosine = float(np.clip(sun @ sensor_normal, -1, 1))
    if incidence_cosine < _MIN_INCIDENCE_COSINE or sun[2] > -_MIN_ELEVATION_SINE:
        return None
    return (
        reading
        / _compute_transmission(math.acos(incidence_cosine))
        * (-sun[2] + _DIFFUSE_FRACTION)
        / (incidence_cosine + _DIFFUSE_FRACTION)
    )


def _compute_transmission(angle: float) -> float:
    """Return the Fresnel transmission of unpolarised light at `angle` radians through the diffuser's interfaces."""
    transmission = 1.0
    for outer_index, inner_index in itertools.pairwise(_DIFFUSER_INDICES):
        angle = math.asin(math.sin(angle) / outer_index)
        cos_incident = math.cos(angle)
        cos_refracted = math.sqrt(1 - (outer_index / inner_index * math.sin(angle)) ** 2)
        s_reflectance = (
            (outer_index * cos_incident - inner_index * cos_refracted)
            / (outer_index * cos_incident + inner_index * cos_refracted)
        ) ** 2
        p_reflectance = (
            (outer_index * cos_refracted - inner_index * cos_incident)
            / (outer_index * cos_refracted + inner_index * cos_incident)
        ) ** 2
        transmission *= 1 - (s_reflectance + p_reflectance) / 2
    return transmission
