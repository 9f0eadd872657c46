"""Converts a prescription's shapes to longitude and latitude, also where the field crosses 180°."""

from typing import Any

import numpy as np
import shapely
from shapely.affinity import translate

from edge_runtime.core.geodesy import convert_pixels_to_degrees
from edge_runtime.field.prescription.result import BlockPrescription, Prescription


def wrap_longitude(longitude: Any) -> Any:
    """Return `longitude` in the interval from -180 up to 180."""
    return (longitude + 180) % 360 - 180


def convert_to_degrees(outlines: Any, block: BlockPrescription, prescription: Prescription) -> Any:
    """Return shapes in the cells of `block` as longitude and latitude.

    Longitudes are continuous over all of `prescription`, so they may exceed ±180.
    """
    origin_longitude = convert_pixels_to_degrees(prescription.blocks[0].grid, np.zeros(2))[0, 0]

    def convert_points(points: np.ndarray) -> np.ndarray:
        degrees = convert_pixels_to_degrees(block.grid, points)
        degrees[:, 0] -= 360 * np.rint((degrees[:, 0] - origin_longitude) / 360)
        return degrees

    return shapely.transform(outlines, convert_points)


def split_at_antimeridian(polygon: shapely.Polygon) -> list[shapely.Geometry]:
    """Return the parts of `polygon`, whose longitudes may exceed ±180, each within ±180."""
    west, _, east, _ = polygon.bounds
    if west >= -180 and east <= 180:
        return [polygon]
    copies = shapely.make_valid([translate(polygon, offset) for offset in (-360, 0, 360)])
    parts = shapely.get_parts(shapely.intersection(copies, shapely.box(-180, -90, 180, 90)))
    return [part for part in parts if part.area > 0]
