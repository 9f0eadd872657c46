"""The channels of a scan of leaves for its map. The leaves are known in advance, so only their pixels are mixed."""

from collections import defaultdict
from dataclasses import replace
from itertools import count

import numpy as np
import shapely

from edge_runtime.core.arrays import compute_finite_mask
from edge_runtime.core.scene import Scene
from edge_runtime.core.segments import Runs
from edge_runtime.core.windows import Window
from edge_runtime.features.feature_set import FeatureSet
from edge_runtime.features.leaves import Leaves
from edge_runtime.features.plant_channels import ChannelPatch, PlantChannels


class LeafChannels(PlantChannels):
    """Reads a scan in strips, so that the bands of a whole window are never in memory.

    A patch's `regions` are not the leaves' numbers. Leaves that no support window of `radius` pixels can join share a
    label, so that they are averaged in one pass.
    """

    def __init__(self, scene: Scene, features: FeatureSet, radius: int) -> None:
        super().__init__(scene, features, "auto", corrects_shade=False)
        assert self.leaves is not None
        self._groups = _group_leaves(self.leaves, radius + self.margin)
        valid_indices = scene.valid_band_indices
        self._mixer_band_indices = [valid_indices[index] for index in self.image_channels.mixer.used_band_indices]

    @property
    def plane_count(self) -> int:
        """The number of values that a patch keeps in memory per pixel."""
        return super().plane_count if self.margin else len(self.image_channels.mixer.channels)

    def read_patch(self, window: Window) -> ChannelPatch:
        """Read `window`, and return its channels and masks. The linear channels are undefined off the leaves."""
        labels = self._groups.numbers[window.slices]
        if self.margin:  # textures need whole planes
            patch = super().read_patch(window)
            linear, textures, has_data, has_texture = patch.linear, patch.textures, patch.has_data, patch.has_texture
        else:
            linear, has_data = self._mix_strips(window, labels != 0)
            textures = linear[:0]
            has_texture = has_data & (labels != 0)
        regions = labels * has_data
        tissue_labels = self._groups.label_tissue(window, regions)
        return ChannelPatch(linear, textures, regions, has_texture, has_data, tissue_labels=tissue_labels)

    def _mix_strips(self, window: Window, is_leaf: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (channel, row, column) linear channels at the pixels of `is_leaf`, and the pixels with data.

        A pixel of the stage has data if the bands of the plant mask have.
        """
        assert self.mask is not None
        mixer = self.image_channels.mixer
        linear = np.empty((len(mixer.channels), *window.shape), np.float32)
        has_data = np.empty(window.shape, bool)
        for strip in self.scene.iter_masked_strips(window, is_leaf, self._mixer_band_indices, self.mask.bands):
            rows, _ = strip.window.to_relative(window).slices
            channels = mixer.mix_bands(strip.pixels if self.gain == 1 else strip.pixels * np.float32(self.gain))
            Runs.from_mask(is_leaf[rows]).unpack_pixels(channels, linear, rows.start)
            has_data[rows] = np.isfinite(strip.planes).all(axis=0)
            has_data[rows][is_leaf[rows]] = compute_finite_mask(channels)  # NaN in any band propagates to a channel
        return linear, has_data


def _group_leaves(leaves: Leaves, distance: int) -> Leaves:
    """Return `leaves` with few distinct numbers, such that leaves within `distance` pixels have different ones."""
    tops, bottoms, lefts, rights = np.reshape(leaves.bounds, (-1, 4)).T
    boxes = shapely.box(lefts, tops, rights + distance, bottoms + distance)
    earlier_neighbours = defaultdict(list)
    for index, other_index in shapely.STRtree(boxes).query(boxes).T.tolist():
        if other_index < index:
            earlier_neighbours[index].append(other_index)
    groups = [1] * len(boxes)
    for index in sorted(earlier_neighbours):
        used_groups = {groups[other_index] for other_index in earlier_neighbours[index]}
        groups[index] = next(group for group in count(1) if group not in used_groups)
    group_by_number = np.array([0, *groups], np.min_scalar_type(max(groups, default=0)))
    return replace(leaves, numbers=group_by_number[leaves.numbers])
