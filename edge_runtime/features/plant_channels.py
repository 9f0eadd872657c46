"""The channels of a scene's plant pixels, from which both maps and sample tables are computed."""

from typing import Literal, NamedTuple

import cv2
import numpy as np

from edge_runtime.core.arrays import compute_finite_mask
from edge_runtime.core.bands import find_band
from edge_runtime.core.errors import InputError
from edge_runtime.core.scene import Scene
from edge_runtime.core.windows import Window
from edge_runtime.features import mask as plant_mask
from edge_runtime.features.crop_mask import CropMask
from edge_runtime.features.feature_set import FeatureSet, ImageChannels
from edge_runtime.features.leaves import find_leaves
from edge_runtime.features.shade import ShadeCorrection
from edge_runtime.features.window_means import fill_window_means

MaskMode = Literal["auto", "none"]


class ChannelPatch(NamedTuple):
    """The channels and masks of one window of a scene.

    Attributes
    ----------
    linear, textures : ndarray
        The linear and the texture channels, as (channel, row, column).
    regions : ndarray
        True on plants, or each pixel's leaf number in a scan of leaves.
    has_texture : ndarray of bool
        The pixels whose texture window is entirely on plants.
    has_data : ndarray of bool
        The pixels at which the scene has data.
    red_and_nir : ndarray or None
        (2, row, column) reflectance, if the scene has both bands and no plant mask was applied.
    tissue_labels : ndarray or None
        In a scan of leaves, the regions that a support window is confined to.
    """

    linear: np.ndarray
    textures: np.ndarray
    regions: np.ndarray
    has_texture: np.ndarray
    has_data: np.ndarray
    red_and_nir: np.ndarray | None = None
    tissue_labels: np.ndarray | None = None

    def compute_window_means(
        self, inputs: FeatureSet, core: Window, radius: int, is_selected: np.ndarray | None = None
    ) -> np.ndarray:
        """Return a table of each channel's mean over the support window of each selected pixel.

        Parameters
        ----------
        inputs : FeatureSet
            Defines the table's rows. Only the rows of the channels are filled.
        core : Window
            The pixels to compute, relative to the patch.
        radius : int
            The radius of the support window, in pixels.
        is_selected : ndarray of bool, optional
            A mask with the shape of `core`. The default is all of its plant pixels.

        Returns
        -------
        ndarray
            float32 (table row, selected pixel).
        """
        if is_selected is None:
            is_selected = self.regions[core.slices] != 0
        table = np.empty((inputs.table_row_count, np.count_nonzero(is_selected)), np.float32)
        linear_rows, texture_rows = np.split(inputs.channel_row_indices, [len(self.linear)])
        labels = self.regions if self.tissue_labels is None else self.tissue_labels
        fill_window_means(
            self.linear,
            self.has_data,
            labels,
            core,
            radius,
            means=table,
            row_indices=linear_rows,
            is_selected=is_selected,
        )
        fill_window_means(
            self.textures,
            self.has_texture,
            self.regions,
            core,
            radius,
            means=table,
            row_indices=texture_rows,
            is_selected=is_selected,
        )
        return table


class PlantChannels:
    """Reads windows of a scene as the channels of a feature set, masked and corrected for shade.

    Parameters
    ----------
    scene : Scene
        Its bands must be aligned.
    features : FeatureSet
        Defines the channels.
    mask : {"auto", "none"}
        Whether to fit a plant mask, or to treat every pixel with data as plant.
    corrects_shade : bool
        Whether to exclude shaded soil and to correct the tint of shaded leaves.
    exclude_weeds, exclude_cloud_shadow : bool
        As for `CropMask.from_scene`.

    Attributes
    ----------
    gain : float
        Multiplies the bands. Callers set it for scenes whose overall level is not calibrated.
    margin : int
        The radius of the texture window, in pixels.
    """

    def __init__(
        self,
        scene: Scene,
        features: FeatureSet,
        mask: MaskMode,
        *,
        corrects_shade: bool,
        exclude_weeds: bool = True,
        exclude_cloud_shadow: bool = True,
    ) -> None:
        if not scene.metadata.bands_aligned:
            raise InputError("the bands are not aligned, as the image was calibrated with --no-warp")
        valid_indices = scene.valid_band_indices
        valid_bands = [scene.bands[index] for index in valid_indices]
        self.scene = scene
        self.image_channels = ImageChannels(features, valid_bands)
        self.crop_mask: CropMask | None = None
        if mask == "auto":
            self.crop_mask = CropMask.from_scene(
                scene,
                exclude_shaded_soil=corrects_shade,
                exclude_weeds=exclude_weeds,
                exclude_cloud_shadow=exclude_cloud_shadow,
            )
        self.mask = self.crop_mask.colour_mask if self.crop_mask else None
        self.leaves = find_leaves(scene, self.mask) if self.mask and scene.metadata.close_range else None
        self.gain = 1.0
        self.margin = self.image_channels.margin
        self._channel_count = len(features.channels)
        self._texture_count = len(features.texture_channels)
        self._red_nir_indices: list[int] = []
        if not self.mask:
            red, nir = (find_band(valid_bands, name) for name in ("red", "nir"))
            if red is not None and nir is not None:
                self._red_nir_indices = [valid_indices[red], valid_indices[nir]]
        mixer_indices = [valid_indices[index] for index in self.image_channels.mixer.used_band_indices]
        mask_indices = self.mask.bands if self.mask and not self.leaves else self._red_nir_indices
        # The mixer's bands come first, so that read_patch can take them as a slice.
        self._band_indices = list(dict.fromkeys([*mixer_indices, *mask_indices]))
        self.shade_correction: ShadeCorrection | None = None
        if corrects_shade and self.crop_mask and not self.leaves:
            self.shade_correction = ShadeCorrection.from_scene(
                self.crop_mask.mask_excluded_regions(scene), self.crop_mask.colour_mask, self._band_indices
            )

    @property
    def read_margin(self) -> int:
        """The number of pixels beyond a window that `read_patch` reads."""
        mask_margin = plant_mask.MARGIN_PIXELS if self.mask and not self.leaves else 0
        shade_margin = self.shade_correction.margin if self.shade_correction else 0
        return mask_margin + shade_margin

    @property
    def plane_count(self) -> int:
        """The number of values that a patch keeps in memory per pixel."""
        return len(self._band_indices) + self._channel_count

    def read_plant_regions(self, window: Window) -> np.ndarray:
        """Return the `regions` of the patch of `window`, without computing its channels."""
        outer = window.expand_by_margin(plant_mask.MARGIN_PIXELS, self.scene.grid.shape)
        regions, _ = self._classify_window(outer, self.scene.read_window(outer, self._band_indices))
        return regions[window.to_relative(outer).slices]

    def _classify_window(self, window: Window, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return (regions, has_data) for the band `values` of `window`."""
        has_data = compute_finite_mask(values)
        regions = has_data
        if self.leaves:
            regions = self.leaves.numbers[window.slices] * has_data
        elif self.crop_mask:
            mask_planes = [values[self._band_indices.index(band)] for band in self.crop_mask.colour_mask.bands]
            regions, has_data = self.crop_mask.classify_window(window, mask_planes, has_data)
        return regions, has_data

    def read_patch(self, window: Window) -> ChannelPatch:
        """Read `window`, and return its channels and masks.

        Textures within `margin` pixels of the window's edge are undefined, so callers expand it by that much.
        """
        outer = window.expand_by_margin(self.read_margin, self.scene.grid.shape)
        inner = window.to_relative(outer).slices
        values = self.scene.read_window(outer, self._band_indices)
        outer_regions, outer_has_data = self._classify_window(outer, values)
        regions = np.ascontiguousarray(outer_regions[inner])
        has_data = np.ascontiguousarray(outer_has_data[inner])
        if not regions.any():
            zeros = np.broadcast_to(np.float32(0), (self._channel_count, *window.shape))
            return ChannelPatch(
                linear=zeros[self._texture_count :],
                textures=zeros[: self._texture_count],
                regions=regions,
                has_texture=regions != 0,
                has_data=has_data,
            )

        red_and_nir = None
        if self._red_nir_indices:
            red_and_nir = values[list(map(self._band_indices.index, self._red_nir_indices)), *inner]
        outer_values = values[: len(self.image_channels.mixer.used_band_indices)]
        if self.gain != 1:
            outer_values = outer_values * np.float32(self.gain)
        mixer_values = outer_values[:, *inner]
        # Textures measure light and shade, so they are computed before the shade correction.
        textures = self.image_channels.compute_texture_channels(mixer_values)
        if self.shade_correction and self.mask:
            core = window.to_relative(outer)
            red, nir = (values[self._band_indices.index(band)] for band in self.mask.bands[1:])
            contrast = self.shade_correction.compute_contrast(red, nir, outer_regions, core)
            mixer_values = self.shade_correction.correct_bands(outer_values, contrast, core)
        return ChannelPatch(
            linear=self.image_channels.compute_linear_channels(mixer_values),
            textures=textures,
            regions=regions,
            has_texture=self._compute_texture_mask(regions),
            has_data=has_data,
            red_and_nir=red_and_nir,
            tissue_labels=self.leaves.label_tissue(window, regions) if self.leaves else None,
        )

    def _compute_texture_mask(self, regions: np.ndarray) -> np.ndarray:
        """Return the pixels whose texture window is entirely on plants.

        The contrast of a crown's outline against the soil would otherwise dominate the texture of its foliage.
        """
        is_plant: np.ndarray = regions != 0
        if not self.margin:
            return is_plant
        kernel_size = 2 * self.margin + 1
        kernel = np.ones((kernel_size, kernel_size), np.uint8)
        return cv2.erode(is_plant.view(np.uint8), kernel, borderType=cv2.BORDER_CONSTANT, borderValue=(0,)) > 0
