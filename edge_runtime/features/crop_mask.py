"""The crop mask of a canopy: the plant mask without ground cover and without cloud shadow."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from edge_runtime.core.diagnostics import Diagnostic
from edge_runtime.core.scene import Scene
from edge_runtime.core.windows import Window
from edge_runtime.features.cloud_shadow import CloudShadow, find_cloud_shadow
from edge_runtime.features.mask import PlantMask
from edge_runtime.features.overview import Overview, find_overview_bands
from edge_runtime.features.weeds import CELL_METRES, WeedMask, find_weeds


@dataclass(frozen=True)
class CropMask:
    """The plant mask by colour, together with the regions that are excluded from it.

    All thresholds and regions are fitted once per scene, so the result does not depend on the windows that are read.
    """

    colour_mask: PlantMask
    shadow: CloudShadow | None = None
    weeds: WeedMask | None = None
    overview: Overview | None = None  # of the sunlit scene; None for leaves

    @classmethod
    def from_scene(
        cls,
        scene: Scene,
        *,
        exclude_shaded_soil: bool = True,
        exclude_weeds: bool = True,
        exclude_cloud_shadow: bool = True,
    ) -> CropMask:
        """Fit the mask to a scene. Nothing is excluded from a scan of leaves.

        Parameters
        ----------
        scene : Scene
            It needs red and NIR bands.
        exclude_shaded_soil : bool
            As for `PlantMask.from_scene`.
        exclude_weeds : bool
            Whether vegetation between regularly spaced crowns or rows counts as ground.
        exclude_cloud_shadow : bool
            Whether a wide shadow counts as no data.

        Returns
        -------
        CropMask
            The fitted mask.

        Raises
        ------
        BandError
            If `scene` lacks a red or a NIR band.
        """
        mask = cls(PlantMask.from_scene(scene, exclude_shaded_soil=exclude_shaded_soil))
        if scene.metadata.close_range:
            return mask
        overview = Overview(scene, find_overview_bands(scene, mask.colour_mask.bands), CELL_METRES)
        if exclude_cloud_shadow and (shadow := find_cloud_shadow(overview)):
            sunlit_scene = replace(mask, shadow=shadow).mask_excluded_regions(scene)
            mask = cls(PlantMask.from_scene(sunlit_scene, exclude_shaded_soil=exclude_shaded_soil), shadow)
            overview = Overview(sunlit_scene, overview.bands, CELL_METRES)
        if exclude_weeds and (weeds := find_weeds(overview, mask.colour_mask)):
            mask = replace(mask, weeds=weeds)
            # Refit the NIR and hue levels to the crop alone. Keep ndvi_threshold, whose fit needs soil pixels.
            refitted = PlantMask.from_scene(mask.mask_excluded_regions(scene), exclude_shaded_soil=exclude_shaded_soil)
            mask = replace(mask, colour_mask=replace(refitted, ndvi_threshold=mask.colour_mask.ndvi_threshold))
        return replace(mask, overview=overview)

    @property
    def cautions(self) -> list[Diagnostic]:
        """The diagnostics that report a defect of the scene."""
        return [self.shadow.diagnostic] if self.shadow else []

    @property
    def notes(self) -> list[Diagnostic]:
        """The diagnostics that report an exclusion which is not a defect."""
        return [self.weeds.diagnostic] if self.weeds else []

    def mask_excluded_regions(self, scene: Scene) -> Scene:
        """Return a view of `scene` that has no data in the shadow and the alleys, for fitting to the crop alone."""
        regions = [region for region in (self.shadow, self.weeds) if region]
        return _MaskedScene(scene, regions) if regions else scene

    def classify_window(
        self, window: Window, mask_planes: Sequence[np.ndarray], has_data: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return (is_crop, has_data) for `window`, given its planes of `colour_mask.bands` and its valid pixels."""
        if self.shadow:
            has_data = has_data & ~self.shadow.read_window(window)
        is_crop = self.colour_mask.compute_plant_mask(*mask_planes) & has_data
        if self.weeds:
            is_crop &= ~self.weeds.read_window(window)
        return is_crop, has_data


class _MaskedScene(Scene):
    """A scene with no data in `regions`."""

    def __init__(self, scene: Scene, regions: Sequence[CloudShadow | WeedMask]) -> None:
        super().__init__(
            scene.bands,
            scene.grid,
            scene.metadata,
            stored_in_rows=scene.is_striped,
            sampling_threads=scene.sampling_thread_count,
        )
        self._scene = scene
        self._regions = regions

    def read_window(self, window: Window, bands: Sequence[int]) -> np.ndarray:
        """Return the wrapped scene's values, with NaN in the excluded regions."""
        values = self._scene.read_window(window, bands)
        for region in self._regions:
            np.copyto(values, np.float32(np.nan), where=region.read_window(window))
        return values
