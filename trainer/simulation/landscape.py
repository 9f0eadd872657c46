"""Simulated ground with known geometry and reflectance, in metres east and north of a fixed origin."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, get_args

import numpy as np
from rasterio.warp import transform

from trainer.simulation.crowns import NO_CROWN, CrownLattice
from trainer.simulation.spectra import SPAD_RANGE, compute_leaf_reflectance, compute_soil_reflectance
from trainer.simulation.terrain import Terrain
from trainer.simulation.texture import compute_noise

Cover = Literal["orchard", "crop", "soil", "featureless", "water"]

LOCAL_CRS = "+proj=aeqd +lat_0=37.0 +lon_0=127.0 +datum=WGS84"

# Lattice spacings of the noise octaves, in metres.
_BRIGHTNESS_CELL_SIZES = (0.16, 0.37, 0.9, 2.9)
_LEAF_COVER_CELL_SIZES = (0.45, 1.7)
_SPAD_CELL_SIZES = (17.0,)
_WAVE_CELL_SIZES = (0.25, 0.7)
_BRIGHTNESS_LOG_SD = 0.15
_MEAN_SPAD = 40.0
_FIELD_SPAD_SD = 5.0
_TREE_SPAD_SD = 5.0
_SPAD_TABLE_STEP = 0.05
_MEAN_LEAF_COVER = 0.85
_LEAF_COVER_SD = 0.5
_GLINT_THRESHOLD_SD = 1.6  # in standard deviations of the wave noise
_GLINT_REFLECTANCE = 0.3  # per standard deviation above the threshold
_SHADOW_BRIGHTNESS = 0.4
# Horizontal metres per metre of descent of sunlight at the origin at 03:00 UTC in mid June.
_SUNLIGHT_EAST_RATE = -0.135
_SUNLIGHT_NORTH_RATE = 0.238
_ORCHARD_HALF_WIDTH_METRES = 1000.0
_TREE_OFFSET_FRACTION = 0.05  # of tree_spacing
_CROWN_RADIUS_FRACTIONS = (0.28, 0.38)  # of tree_spacing
_CROWN_HALF_DEPTH_FRACTION = 0.4  # of tree_height
# Allows for ground that is higher at a tree than where the ray behind the tree ends.
_MAX_RISE_FRACTION = 1.5  # of tree_height


@dataclass(frozen=True)
class Strip:
    """A rectangle of another cover, as (minimum, maximum) metres along each axis. An omitted axis is unbounded."""

    cover: Cover
    east: tuple[float, float] = (-math.inf, math.inf)
    north: tuple[float, float] = (-math.inf, math.inf)

    def compute_mask(self, east: np.ndarray, north: np.ndarray) -> np.ndarray:
        """Return which points are inside."""
        return (east >= self.east[0]) & (east < self.east[1]) & (north >= self.north[0]) & (north < self.north[1])


def convert_to_degrees(east: np.ndarray, north: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the WGS 84 (longitude, latitude) of local coordinates in metres, as flat arrays."""
    longitude, latitude = transform(LOCAL_CRS, "EPSG:4326", np.ravel(east), np.ravel(north))
    return np.array(longitude), np.array(latitude)


@dataclass(frozen=True)
class Landscape:
    """Terrain and its cover. Everything but the trees is procedural, so memory does not depend on the area flown.

    Parameters
    ----------
    cover : {"orchard", "crop", "soil", "featureless", "water"}
        An orchard has ellipsoidal crowns and their shadows on textured soil, to 1 km from the origin.
        The other covers have no height. Water has waves and glints that differ in every frame.
    terrain : Terrain
        The elevation of the ground.
    strips : tuple of Strip
        Rectangles that replace `cover`. A later one replaces an earlier one.
    tree_spacing, tree_height : float
        In metres.
    seed : int
        Selects the texture and the trees.
    """

    cover: Cover = "crop"
    terrain: Terrain = field(default_factory=Terrain)
    strips: tuple[Strip, ...] = ()
    tree_spacing: float = 4.5
    tree_height: float = 3.0
    seed: int = 0

    def __post_init__(self) -> None:
        if unknown_covers := self._covers - set(get_args(Cover)):
            raise ValueError(f"expected cover in {get_args(Cover)}, got {sorted(unknown_covers)}")

    def get_trees(self, east: tuple[float, float], north: tuple[float, float]) -> np.ndarray:
        """Return (tree, 3): the east, north and SPAD of each crown centred within the (minimum, maximum) metres."""
        centres = self._crowns.centres
        is_inside = Strip("orchard", east, north).compute_mask(centres[..., 0], centres[..., 1])
        is_selected = is_inside & (self._crowns.radii > 0)
        return np.column_stack([centres[is_selected][:, :2], self._crowns.spad[is_selected]])

    def compute_cover_mask(self, cover: Cover, east: np.ndarray, north: np.ndarray) -> np.ndarray:
        """Return which points have `cover`."""
        mask = np.full(np.shape(east), self.cover == cover)
        for strip in self.strips:
            mask[strip.compute_mask(east, north)] = strip.cover == cover
        return mask

    def compute_reflectance(self, wavelengths: Sequence[float], east: np.ndarray, north: np.ndarray) -> np.ndarray:
        """Compute the true orthographic reflectance, in which water has no waves.

        Parameters
        ----------
        wavelengths : sequence of float
            In nm.
        east, north : ndarray
            Local coordinates in metres, of equal shape.

        Returns
        -------
        ndarray
            float32 (band, *east.shape).
        """
        points = np.array([east, north, self.terrain.compute_elevation(east, north)], np.float32).reshape(3, -1)
        rate = np.zeros(points.shape[1], np.float32)
        return self._shade_rays(wavelengths, points, rate, rate, None).reshape(-1, *np.shape(east))

    def render_rays(
        self, wavelengths: Sequence[float], origin: np.ndarray, directions: np.ndarray, wave_seed: int = 0
    ) -> np.ndarray:
        """Compute the reflectance of the first surface that each ray intersects.

        Parameters
        ----------
        wavelengths : sequence of float
            In nm.
        origin : ndarray
            The camera's (east, north, up) in metres.
        directions : ndarray
            (3, ...): the east, north and up components of each ray, of any length.
        wave_seed : int
            Selects the waves and glints on water.

        Returns
        -------
        ndarray
            float32 (band, ...).

        Raises
        ------
        ValueError
            If a ray does not reach the ground.
        """
        flat_directions = directions.reshape(3, -1).astype(np.float32, copy=False)
        if flat_directions[2].max() >= 0:
            raise ValueError(f"directions must descend, got an up component of {flat_directions[2].max():.3g}")
        east_rate, north_rate = flat_directions[:2] / -flat_directions[2]
        descent = self.terrain.intersect_rays(origin, east_rate, north_rate)
        east, north, up = origin.tolist()
        points = np.array([east + descent * east_rate, north + descent * north_rate, up - descent])
        reflectance = self._shade_rays(wavelengths, points, east_rate, north_rate, wave_seed)
        return reflectance.reshape(-1, *directions.shape[1:])

    @property
    def _covers(self) -> set[Cover]:
        return {self.cover, *(strip.cover for strip in self.strips)}

    def _compute_noise(
        self, east: np.ndarray, north: np.ndarray, cell_sizes: tuple[float, ...], layer: str
    ) -> np.ndarray:
        return compute_noise(east, north, cell_sizes, int.from_bytes(f"{layer} {self.seed}".encode()))

    def _compute_field_spad(self, east: np.ndarray, north: np.ndarray) -> np.ndarray:
        return _MEAN_SPAD + _FIELD_SPAD_SD * self._compute_noise(east, north, _SPAD_CELL_SIZES, "spad")

    @cached_property
    def _crowns(self) -> CrownLattice:
        rng = np.random.default_rng(self.seed)
        cell_count = 2 * math.ceil(_ORCHARD_HALF_WIDTH_METRES / self.tree_spacing)
        axis = np.arange(cell_count) + 0.5 - cell_count / 2
        offsets = rng.uniform(-_TREE_OFFSET_FRACTION, _TREE_OFFSET_FRACTION, (2, cell_count, cell_count))
        east, north = self.tree_spacing * (np.array(np.meshgrid(axis, axis)) + offsets)
        half_depth = _CROWN_HALF_DEPTH_FRACTION * self.tree_height
        up = self.terrain.compute_elevation(east, north) + self.tree_height - half_depth
        radii = self.tree_spacing * rng.uniform(*_CROWN_RADIUS_FRACTIONS, east.shape)
        radii[~self.compute_cover_mask("orchard", east, north)] = 0
        spad = np.clip(self._compute_field_spad(east, north) + rng.normal(0, _TREE_SPAD_SD, east.shape), *SPAD_RANGE)
        return CrownLattice(float(self.tree_spacing), half_depth, np.dstack([east, north, up]), radii, spad)

    def _shade_rays(
        self,
        wavelengths: Sequence[float],
        ground_points: np.ndarray,
        east_rate: np.ndarray,
        north_rate: np.ndarray,
        wave_seed: int | None,
    ) -> np.ndarray:
        """Return the (band, ray) reflectance of rays that end at the (3, ray) `ground_points` unless occluded."""
        east, north, _ = ground_points
        leaf_cover = np.zeros_like(east)
        spad = np.full_like(east, _MEAN_SPAD)
        brightness = np.ones_like(east)
        is_ground = np.ones(east.shape, bool)
        if "crop" in self._covers:
            cover_noise = self._compute_noise(east, north, _LEAF_COVER_CELL_SIZES, "cover")
            leaf_cover = np.clip(_MEAN_LEAF_COVER + _LEAF_COVER_SD * cover_noise, 0, 1)
            leaf_cover *= self.compute_cover_mask("crop", east, north)
            spad = self._compute_field_spad(east, north)
        if "orchard" in self._covers:
            max_rise = _MAX_RISE_FRACTION * self.tree_height
            crown_indices, rises = self._crowns.intersect_rays(ground_points, east_rate, north_rate, max_rise)
            shading_indices, _ = self._crowns.intersect_rays(
                ground_points,
                np.full_like(east, _SUNLIGHT_EAST_RATE),
                np.full_like(east, _SUNLIGHT_NORTH_RATE),
                max_rise,
            )
            is_ground = crown_indices == NO_CROWN
            brightness[is_ground & (shading_indices != NO_CROWN)] = _SHADOW_BRIGHTNESS
            leaf_cover[~is_ground] = 1
            spad[~is_ground] = self._crowns.spad.ravel()[crown_indices[~is_ground]]
            east = east - rises * east_rate
            north = north - rises * north_rate
        texture = self._compute_noise(east, north, _BRIGHTNESS_CELL_SIZES, "brightness")
        texture[is_ground & self.compute_cover_mask("featureless", east, north)] = 0
        brightness *= np.exp(_BRIGHTNESS_LOG_SD * texture)
        reflectance = _mix_spectra(wavelengths, spad, leaf_cover) * brightness
        is_water = is_ground & self.compute_cover_mask("water", east, north)
        if is_water.any():
            reflectance[:, is_water] = self._shade_water(wavelengths, east[is_water], north[is_water], wave_seed)
        return reflectance

    def _shade_water(
        self, wavelengths: Sequence[float], east: np.ndarray, north: np.ndarray, wave_seed: int | None
    ) -> np.ndarray:
        calm_reflectance = np.interp(wavelengths, [400, 560, 700, 900], [0.04, 0.06, 0.03, 0.015])[:, None]
        if wave_seed is None:
            return calm_reflectance
        waves = self._compute_noise(east, north, _WAVE_CELL_SIZES, f"waves {wave_seed}")
        glints = _GLINT_REFLECTANCE * np.maximum(waves - _GLINT_THRESHOLD_SD, 0)
        return calm_reflectance * np.exp(_BRIGHTNESS_LOG_SD * waves) + glints


def _mix_spectra(wavelengths: Sequence[float], spad: np.ndarray, leaf_cover: np.ndarray) -> np.ndarray:
    """Return the (band, point) linear mixture of leaves and soil."""
    table_spad = np.arange(*SPAD_RANGE, _SPAD_TABLE_STEP)
    leaf_table = compute_leaf_reflectance(np.array(wavelengths), table_spad).astype(np.float32)
    table_indices = np.rint((spad - SPAD_RANGE[0]) / _SPAD_TABLE_STEP).astype(np.intp)
    soil = compute_soil_reflectance(np.array(wavelengths)).astype(np.float32)[:, None]
    return soil + leaf_cover * (leaf_table - soil).take(table_indices, axis=1, mode="clip")
