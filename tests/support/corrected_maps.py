"""Builds maps and corrections as a device sends them. Positions are complex: metres east and north of `ORIGIN`."""

from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

import numpy as np
import shapely
from affine import Affine
from rasterio.crs import CRS
from rasterio.warp import transform as transform_points
from scipy.interpolate import RegularGridInterpolator

from edge_runtime.core.scene import Grid
from edge_runtime.core.windows import Window
from edge_runtime.mapping.corrections import NODES_PER_AXIS, Correction, build_correction_tags
from edge_runtime.mapping.map_file import write_map
from edge_runtime.mapping.summary import Summary
from edge_runtime.receiver.flights import FlightTracker

UTM_CRS = CRS.from_epsg(32632)
ORIGIN = complex(500_000, 5_000_000)
START_TIME = datetime(2026, 6, 1, 10, tzinfo=UTC)
PIXEL_SIZE = 0.2
TIED_SUMMARY_FIELDS = {"position_error": 0.2, "shared_position_error": 1.5, "frame_count": 1, "tied_frame_count": 1}
UNTIED_SUMMARY_FIELDS = TIED_SUMMARY_FIELDS | {"position_error": 5.0, "tied_frame_count": 0}


@dataclass
class MapSpec:
    """One map as sent, and the correction that positions it. `shifts` are complex metres at the nodes."""

    index: int
    centre: complex
    shape: tuple[int, int] = (150, 200)
    move: tuple[float, float, float, float] = (0, 0, 0, 1)
    shifts: np.ndarray | None = None
    summary_fields: dict = field(default_factory=TIED_SUMMARY_FIELDS.copy)
    pixel_size: float = PIXEL_SIZE

    @property
    def grid(self):
        corner = ORIGIN + self.centre + self.pixel_size * complex(-self.shape[1], self.shape[0]) / 2
        return Grid(
            self.shape,
            UTM_CRS,
            Affine(self.pixel_size, 0, corner.real, 0, -self.pixel_size, corner.imag),
            self.pixel_size,
        )

    def compute_positions(self, columns, rows):
        """Return the corrected positions of pixel coordinates, computed without the receiver's code."""
        row_count, column_count = self.shape
        east, north, degrees, scale = self.move
        from_centre = self.pixel_size * (columns - column_count / 2 - 1j * (rows - row_count / 2))
        positions = self.centre + complex(east, north) + from_centre * scale * np.exp(1j * np.radians(degrees))
        if self.shifts is None:
            return positions
        axes = np.linspace(0, row_count, NODES_PER_AXIS), np.linspace(0, column_count, NODES_PER_AXIS)
        return positions + RegularGridInterpolator(axes, np.round(self.shifts, 2))((rows, columns))

    def build_correction(self, **fields):
        defaults = {"id": self.build_summary().id, "number": 1, "move": self.move, "offsets": [0] * NODES_PER_AXIS**2}
        if self.shifts is not None:
            defaults["shifts"] = [round(100 * part) for shift in self.shifts.flat for part in (shift.real, shift.imag)]
        return Correction(**(defaults | fields))

    def build_summary(self):
        defaults = {
            "id": f"map-{self.index}",
            "source": f"IMG_{self.index:04}",
            "captured_at": START_TIME + timedelta(seconds=2 * self.index),
            "target": "spad",
            "unit": "SPAD",
            "ranking": False,
            "model_sha256": "0" * 64,
            "model_simulated": False,
            "radiometry": "reflectance",
            "calibration": "panel",
            "alignment_error": None,
            "placement": "of one frame",
            "width": self.shape[1],
            "height": self.shape[0],
            "pixel_size": self.pixel_size,
            "support_pixels": 1,
            "pixels": self.shape[0] * self.shape[1],
            "cover": 1,
            "minimum": -1000,
            "maximum": 1000,
            "outside_domain": 0,
            "verdict": "ok",
            "notes": (),
        }
        return Summary(**(defaults | self.summary_fields))

    def write_map_file(self, directory, ground, corrections=None):
        """Write the map of `ground`, a constant or a function of position. It carries its own correction by default."""
        rows, columns = np.indices(self.shape) + 0.5
        planes = np.zeros((4, *self.shape), np.float32)
        planes[0] = ground(self.compute_positions(columns, rows)) if callable(ground) else ground
        planes[3] = np.where(np.isnan(planes[0]), np.nan, 1)
        tags = build_correction_tags([self.build_correction()] if corrections is None else corrections)
        directory.mkdir(parents=True, exist_ok=True)
        blocks = [(Window.from_shape(self.shape), planes)]
        return write_map(directory / f"{self.build_summary().id}.tif", self.grid, blocks, self.build_summary, 1, tags)


def make_shifts(amplitude, seed=0):
    """Return a smooth field of complex shifts with noise at each node, of about `amplitude` metres."""
    rng = np.random.default_rng(seed)
    v, u = np.meshgrid(*[np.linspace(-1, 1, NODES_PER_AXIS)] * 2, indexing="ij")
    noise = rng.uniform(-0.2, 0.2, (NODES_PER_AXIS, NODES_PER_AXIS, 2)) @ [1, 1j]
    return amplitude * (0.8 * u * v + 0.3 + 1j * (0.7 * u**2 - 0.4 * v) + noise)


def write_field_map(directory, map_files):
    """Blend `map_files`, which must be of one flight, and return the field map."""
    flights = FlightTracker(directory)
    for map_file in map_files:
        flights.add_map(map_file)
    (field_map,) = flights.update_field_maps()
    return field_map


def compute_pixel_positions(map_file):
    """Return the complex position of each pixel's centre."""
    rows, columns = np.indices(map_file.grid.shape) + 0.5
    x, y = map_file.grid.transform @ (columns, rows)
    return x + 1j * y - ORIGIN


def read_estimates(map_file, positions):
    """Return the map's estimate at each of the complex `positions`."""
    absolute = ORIGIN + np.asarray(positions)
    columns, rows = ~map_file.grid.transform @ (absolute.real, absolute.imag)
    return map_file.read()[0, rows.astype(int), columns.astype(int)]


def convert_to_degrees(shape):
    def convert_points(points):
        return np.column_stack(transform_points(UTM_CRS, "EPSG:4326", *np.add(points, (ORIGIN.real, ORIGIN.imag)).T))

    return shapely.transform(shape, convert_points)


def convert_to_metres(shape):
    def convert_points(points):
        return np.column_stack(transform_points("EPSG:4326", UTM_CRS, *points.T)) - (ORIGIN.real, ORIGIN.imag)

    return shapely.transform(shape, convert_points)
