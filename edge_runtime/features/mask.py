"""The plant mask, which separates plant pixels from soil, shade and the stage.

Its thresholds are fitted to one fixed sample of the scene, so the result does not depend on the windows that are read.
*Hue* here is the ratio of green to red reflectance. See docs/maps.md.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from edge_runtime.core.arrays import compute_median, select_pixels
from edge_runtime.core.bands import describe_bands, find_band
from edge_runtime.core.errors import BandError
from edge_runtime.core.jit import compile_kernel
from edge_runtime.core.scene import Scene

NDVI_LIMITS = (0.3, 0.55)  # the range to which Otsu's threshold is clamped
_MIN_PLANT_CLASS_NDVI = 0.5  # if the median of Otsu's upper class is lower, the scene is bare soil
PURE_NDVI = 0.7  # no mixture with sunlit soil reaches it
# Soil is redder than it is green. Yellow leaves are not, though their NDVI can be as low as red soil's.
MIN_LEAF_GREEN_TO_RED = 1.3
# Fractions of the plants' median NIR. Soil under a crown is lit through leaves, so it has their NDVI but not their hue.
DEEP_SHADE_NIR_FRACTION = 0.35
HALF_SHADE_NIR_FRACTION = 0.5
SUNLIT_NIR_FRACTION = 0.9
# So the darker a pixel of a canopy is, the greener it must be: this green over red when sunlit, and in half shade.
SUNLIT_HUE = 1.05
SHADED_HUE = 1.32
_MIN_GREEN_CROP_HUE = 1.55  # for a crop with a lower median hue, both limits are scaled down
# Noise on water or a black stage has any NDVI, so plants must also reflect this much NIR.
MIN_CANOPY_NIR = 0.04
MIN_LEAF_NIR = 0.15

MARGIN_PIXELS = 1  # how far a pixel's class depends on its neighbours
# Pixel classes; 0 is not plant.
_BROWN = 1  # passes on NDVI, but has the hue of shaded soil
_BY_NDVI = 2  # passes on NDVI alone, so it may be mixed with soil
_CERTAIN = 3  # has a leaf's hue, or an NDVI over PURE_NDVI
_GREEN, _RED, _NIR = range(3)  # row indices of a pixel sample
_SQUARE_3 = np.ones((3, 3), np.uint8)

# Chlorotic foliage can have soil's NDVI. These limits were chosen on the real frames, with painted crowns.
_MIN_PALE_NDVI = 0.1  # grey surfaces have less
_MIN_PALE_HUE = 0.95  # green over red; soil and straw have less
_MIN_PALE_GREEN_FRACTION = 0.35  # of the plants' median NIR; shade and green foliage have less
_PALE_GREEN_MARGIN = 1.15  # over the green of the ground, and of its mixtures with the plants
_MAX_SOIL_HUE = 1.1
_MIN_GROUND_FRACTION = 0.01  # of the sample, for the ground's colour to be measured
_DEFAULT_GROUND_RATIOS = (0.52, 0.62)  # green and red over NIR, of a greyish soil
_MIN_RED_RATIO_SPAN = 0.1  # between the plants and the ground


class PaleFoliageLimits(NamedTuple):
    """The limits of chlorotic foliage, which is bright, and greener than the ground and any mixture of it with plants.

    Such mixtures have ``green = nir_weight * nir + red_weight * red``. Every field includes its margin. Colour alone
    is not enough: beside a dense crop a sparse one has that colour too, since fewer layers of leaves lower its NIR.
    """

    min_hue: float
    nir_weight: float
    red_weight: float
    min_green: float
    min_nir: float

    @classmethod
    def from_samples(
        cls, plants: np.ndarray, ground: np.ndarray, nir_level: float, min_plant_nir: float
    ) -> PaleFoliageLimits:
        """Fit the limits to samples of a scene.

        Parameters
        ----------
        plants, ground : ndarray
            The (3, sample) green, red and NIR reflectance of plant pixels and of sunlit ground pixels.
        nir_level, min_plant_nir : float
            The median NIR reflectance of `plants`, and the lowest of any plant.

        Returns
        -------
        PaleFoliageLimits
            The limits. With too few ground pixels, the colour of a greyish soil is assumed.
        """
        plant_green, plant_red = compute_median(plants[:_NIR] / plants[_NIR])
        ground_green, ground_red = _DEFAULT_GROUND_RATIOS
        if ground.shape[1] > _MIN_GROUND_FRACTION * plants.shape[1]:
            ground_green, ground_red = compute_median(ground[:_NIR] / ground[_NIR])
        red_span = max(ground_red - plant_red, _MIN_RED_RATIO_SPAN)
        red_weight = (ground_green - plant_green) / red_span
        ground_hue = ground_green / max(ground_red, _MIN_RED_RATIO_SPAN)
        return cls(
            min_hue=max(_MIN_PALE_HUE, _PALE_GREEN_MARGIN * float(ground_hue)),
            nir_weight=_PALE_GREEN_MARGIN * float(plant_green - red_weight * plant_red),
            red_weight=_PALE_GREEN_MARGIN * float(red_weight),
            min_green=_MIN_PALE_GREEN_FRACTION * nir_level,
            min_nir=max(min_plant_nir, HALF_SHADE_NIR_FRACTION * nir_level),
        )

    def apply_gain(self, gain: float) -> PaleFoliageLimits:
        """Return the limits for bands that were multiplied by `gain`."""
        return self._replace(min_green=gain * self.min_green, min_nir=gain * self.min_nir)

    def compute_pale_mask(self, green: np.ndarray, red: np.ndarray, nir: np.ndarray) -> np.ndarray:
        """Return which samples have the colour and the brightness of chlorotic foliage."""
        is_pale = np.empty(red.shape, bool)
        _mark_pale_pixels(green.ravel(), red.ravel(), nir.ravel(), np.array(self, np.float32), is_pale.reshape(-1))
        return is_pale


@dataclass(frozen=True)
class PlantMask:
    """The fitted thresholds that classify a scene's pixels as plant.

    Attributes
    ----------
    bands : tuple of int
        The indices of the scene's green, red and NIR bands. Red replaces a missing green.
    ndvi_threshold : float
        The NDVI above which a pixel may be plant.
    min_nir : float
        The lowest NIR reflectance of a plant; 0 if the scene's level is not calibrated.
    nir_level : float or None
        The median NIR of the plants, or None if the sample has none.
    hue_scale : float
        The factor on `SUNLIT_HUE` and `SHADED_HUE`. 0 disables the hue test, as on a stage, where there is no soil and
        a leaf may have any colour.
    pale_limits : PaleFoliageLimits or None
        None on a stage, and without a green band.
    """

    bands: tuple[int, int, int]
    ndvi_threshold: float
    min_nir: float
    nir_level: float | None
    hue_scale: float = 0.0
    pale_limits: PaleFoliageLimits | None = None

    @classmethod
    def from_scene(cls, scene: Scene, *, exclude_shaded_soil: bool = True) -> PlantMask:
        """Fit the thresholds to a sample of the pixels of `scene`.

        Parameters
        ----------
        scene : Scene
            A canopy or a scan of leaves.
        exclude_shaded_soil : bool
            Whether shaded pixels with the hue of soil are excluded.

        Returns
        -------
        PlantMask
            The fitted mask.

        Raises
        ------
        BandError
            If `scene` lacks a red or a NIR band.
        """
        band_indices = scene.valid_band_indices
        valid_bands = [scene.bands[index] for index in band_indices]
        green, red, nir = (find_band(valid_bands, name) for name in ("green", "red", "nir"))
        if red is None or nir is None:
            raise BandError(
                f"the plant mask needs red and nir bands, but the input has {describe_bands(valid_bands)}; "
                "supply them, or give --mask none if every pixel is plant"
            )
        # Red replaces a missing green band, so that no pixel passes the MIN_LEAF_GREEN_TO_RED test.
        bands = (band_indices[red if green is None else green], band_indices[red], band_indices[nir])
        metadata = scene.metadata
        min_nir = 0.0
        if metadata.level_known:
            min_nir = MIN_LEAF_NIR if metadata.close_range else MIN_CANOPY_NIR

        def has_plant_ndvi(values: np.ndarray) -> np.ndarray:
            difference = values[_NIR] - values[_RED]
            return (values[_NIR] > min_nir) & (difference > NDVI_LIMITS[1] * (values[_NIR] + values[_RED]))

        pixels = scene.sample_pixels(bands, has_plant_ndvi)
        pixels = select_pixels(pixels, pixels[_NIR] > min_nir)
        ndvi = (pixels[_NIR] - pixels[_RED]) / np.maximum(pixels[_NIR] + pixels[_RED], 1e-12)
        ndvi_mask = cls(bands, _compute_ndvi_threshold(ndvi), min_nir, nir_level=None)
        is_plant = ndvi_mask.classify_by_colour(*pixels)
        plants = select_pixels(pixels, is_plant)
        if not plants.size:
            return ndvi_mask

        nir_level = float(compute_median(plants[_NIR]))
        hue_scale = 0.0
        pale_limits = None
        if green is not None and not metadata.close_range:
            if exclude_shaded_soil:
                hue = compute_median(plants[_GREEN]) / np.maximum(compute_median(plants[_RED]), 1e-12)
                hue_scale = min(float(hue) / _MIN_GREEN_CROP_HUE, 1.0)
            is_ground = ~is_plant & (pixels[_NIR] > HALF_SHADE_NIR_FRACTION * nir_level)
            if metadata.level_known:  # then what is greener than soil is foliage, however much of it there is
                is_ground &= pixels[_GREEN] < _MAX_SOIL_HUE * pixels[_RED]
            ground = select_pixels(pixels, is_ground)
            pale_limits = PaleFoliageLimits.from_samples(plants, ground, nir_level, min_nir)
        return cls(bands, ndvi_mask.ndvi_threshold, min_nir, nir_level, hue_scale=hue_scale, pale_limits=pale_limits)

    def classify_by_colour(self, green: np.ndarray, red: np.ndarray, nir: np.ndarray) -> np.ndarray:
        """Return whether each pixel is plant by its own reflectance, without regard to its neighbours."""
        return np.asarray((self._compute_classes(green, red, nir) > _BROWN) | self._find_pale_pixels(green, red, nir))

    def _find_pale_pixels(self, green: np.ndarray, red: np.ndarray, nir: np.ndarray) -> np.ndarray:
        return self.pale_limits.compute_pale_mask(green, red, nir) if self.pale_limits else np.zeros(red.shape, bool)

    def _compute_classes(self, green: np.ndarray, red: np.ndarray, nir: np.ndarray) -> np.ndarray:
        nir_levels = (
            max(self.min_nir, fraction * (self.nir_level or 0))
            for fraction in (DEEP_SHADE_NIR_FRACTION, HALF_SHADE_NIR_FRACTION, SUNLIT_NIR_FRACTION)
        )
        limits = np.array([self.ndvi_threshold, self.hue_scale, *nir_levels], np.float32)
        classes = np.empty(red.shape, np.uint8)
        _classify_pixels(green.ravel(), red.ravel(), nir.ravel(), limits, classes.reshape(-1))
        return classes

    def compute_plant_mask(self, green: np.ndarray, red: np.ndarray, nir: np.ndarray) -> np.ndarray:
        """Return the plant pixels of an image, without the mixed pixels at the edges of crowns.

        At a crown's edge, a pixel that passes on NDVI alone is partly soil, and would be mapped as a yellow rim.

        Parameters
        ----------
        green, red, nir : ndarray
            (row, column) reflectance. A pixel's class depends on its neighbours within `MARGIN_PIXELS`.

        Returns
        -------
        ndarray of bool
            (row, column).
        """
        classes = self._compute_classes(green, red, nir)
        is_plant = (classes == _CERTAIN) | ((classes == _BY_NDVI) & (cv2.erode(classes, _SQUARE_3) > 0))
        is_pale = self._find_pale_pixels(green, red, nir)
        is_added = is_pale & (classes != _CERTAIN)
        if is_added.any():
            # Noise and a crown's rim give single pixels this colour. So they must be the majority of their 3 x 3 block,
            # or are inside pale foliage.
            is_majority = cv2.medianBlur(is_added.view(np.uint8), 3).view(bool)
            is_interior = cv2.erode((is_pale | (classes == _CERTAIN)).view(np.uint8), _SQUARE_3).view(bool)
            is_plant |= is_added & (is_majority | is_interior)
        return np.asarray(is_plant)


def _compute_ndvi_threshold(ndvi: np.ndarray) -> float:
    """Return Otsu's threshold of `ndvi`, clamped to `NDVI_LIMITS`.

    Otsu's method splits any histogram. The clamp handles a closed canopy, and bare soil gets the upper limit.
    """
    low, high = NDVI_LIMITS
    if not len(ndvi):
        return high
    levels = (np.clip(ndvi, 0, 1) * 255).astype(np.uint8)
    threshold_level, _ = cv2.threshold(levels[None], 0, 1, cv2.THRESH_OTSU)
    upper_class = ndvi.compress(levels > threshold_level)
    if not len(upper_class) or compute_median(upper_class) < _MIN_PLANT_CLASS_NDVI:
        return high
    return float(np.clip((threshold_level + 1) / 255, low, high))


@compile_kernel
def _classify_pixels(
    green: np.ndarray, red: np.ndarray, nir: np.ndarray, limits: np.ndarray, classes: np.ndarray
) -> None:
    """Fill `classes` with each pixel's class. ``green[i] == green[i]`` is false for NaN."""
    f32 = np.float32
    ndvi_threshold = limits[0]
    hue_scale = limits[1]
    deep_shade_nir = limits[2]
    half_shade_nir = limits[3]
    sunlit_nir = limits[4]
    sunlit_hue = hue_scale * f32(SUNLIT_HUE)
    shaded_hue = hue_scale * f32(SHADED_HUE)
    hue_slope = (shaded_hue - sunlit_hue) / max(sunlit_nir - half_shade_nir, f32(1e-9))
    for i in range(len(red)):
        difference = nir[i] - red[i]
        total = nir[i] + red[i]
        has_leaf_hue = (
            (green[i] > f32(MIN_LEAF_GREEN_TO_RED) * red[i])
            & (difference > f32(NDVI_LIMITS[0]) * total)
            & (nir[i] > deep_shade_nir)
        )
        has_plant_ndvi = (difference > ndvi_threshold * total) & (nir[i] > half_shade_nir) & (green[i] == green[i])
        is_pure = has_plant_ndvi & (difference > f32(PURE_NDVI) * total)
        min_hue = sunlit_hue + hue_slope * max(sunlit_nir - nir[i], f32(0))
        # A sunlit pixel with an NDVI over PURE_NDVI is a leaf even if it is red.
        is_brown = (min_hue > 0) & (green[i] < min_hue * red[i]) & ~(is_pure & (nir[i] > sunlit_nir))
        # Conditional expressions keep the loop free of branches, so that it vectorises.
        plant_class = _CERTAIN if has_leaf_hue | is_pure else _BY_NDVI
        candidate_class = _BROWN if is_brown else plant_class
        classes[i] = candidate_class if has_leaf_hue | has_plant_ndvi else 0


@compile_kernel
def _mark_pale_pixels(
    green: np.ndarray, red: np.ndarray, nir: np.ndarray, limits: np.ndarray, is_pale: np.ndarray
) -> None:
    """Fill `is_pale`. `limits` contains the fields of `PaleFoliageLimits`, in order."""
    min_hue = limits[0]
    nir_weight = limits[1]
    red_weight = limits[2]
    min_green = limits[3]
    min_nir = limits[4]
    for i in range(len(red)):
        is_bright = (green[i] > min_green) & (nir[i] > min_nir)
        is_greener = (green[i] > min_hue * red[i]) & (green[i] > nir_weight * nir[i] + red_weight * red[i])
        is_pale[i] = is_bright & is_greener & (nir[i] - red[i] > np.float32(_MIN_PALE_NDVI) * (nir[i] + red[i]))
