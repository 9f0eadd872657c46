"""Checks that a model is applicable to a scene, and resolves the parameters of its map."""

from dataclasses import dataclass
from pathlib import Path

from edge_runtime.core.diagnostics import Diagnostic, DiagnosticType, Severity
from edge_runtime.core.errors import InputError, prefix_errors
from edge_runtime.core.resampling import PIXEL_SIZE_TOLERANCE_RATIO, downsample_scene, with_default_pixel_size
from edge_runtime.core.scene import Grid, Scene, SceneMetadata, require_reflectance
from edge_runtime.features.leaf_channels import LeafChannels
from edge_runtime.features.plant_channels import PlantChannels
from edge_runtime.features.support import compute_support_radius
from edge_runtime.mapping.options import MapOptions
from edge_runtime.mapping.repeatability import Repeatability, compute_repeatability
from edge_runtime.mapping.thin_stands import ThinStands, find_thin_stands
from edge_runtime.model.applicability import Applicability, InputConditions
from edge_runtime.model.card import Card
from edge_runtime.model.estimator import Estimator
from edge_runtime.model.model import Model
from edge_runtime.model.starters import select_starter

MAX_TEXTURE_PIXEL_SIZE_RATIO = 1.5  # the scene's pixel size over the model's
MAX_REDUCTION = 500  # the map's pixel size over the scene's
_STRIDE = 3  # pixels
_MIN_STRIDED_RADIUS = 6  # the support radius in pixels from which a costly model is strided

BANDS_MATCHED_BY_NAME = DiagnosticType(
    "bands-matched-by-name", Severity.CAUTION, "{bands} matched by name alone: the {remedy} with --camera"
)
BRIGHTNESS_MATCHED = DiagnosticType(
    "brightness-matched",
    Severity.NOTE,
    "only the ratios between bands are calibrated, so brightness was matched to the model's",
)
OUTSIDE_BOUNDARY = DiagnosticType(
    "outside-boundary", Severity.CAUTION, "the scene lies wholly outside the boundary in {file}"
)
TEXTURE_SIZE_UNKNOWN = DiagnosticType(
    "texture-size-unknown",
    Severity.CAUTION,
    "the model's textures have no pixel size: they hold only for the optics it was trained on",
)
SUPPORT_SIZE_UNKNOWN = DiagnosticType(
    "support-size-unknown",
    Severity.CAUTION,
    "with no pixel size, {pixels} px stand in for a support of {support}; give --gsd",
)
SUPPORT_TOO_SMALL = DiagnosticType(
    "support-too-small",
    Severity.CAUTION,
    "the support is smaller than the model's, so pixels stray further than the interval says",
)


@dataclass(frozen=True)
class MapPlan:
    """The model, the input and the resolved parameters from which a map is computed."""

    model: Model
    estimator: Estimator
    source: PlantChannels
    radius: int  # of the support, in the source's pixels
    reduction: float  # the map's pixel size over the source's
    applicability: Applicability
    repeatability: Repeatability | None
    cautions: tuple[Diagnostic, ...]
    notes: tuple[Diagnostic, ...]
    thin_stands: ThinStands | None = None  # None if every pixel may be thin, or none is tested

    @property
    def grid(self) -> Grid:
        """The map's grid."""
        return self.source.scene.grid.scale_pixel_size(self.reduction)

    @property
    def stride(self) -> int:
        """The spacing of the pixels that the model runs on. Means over a wide support vary slowly."""
        is_format_1 = self.model.card.format == 1  # such a model must give the same map in every release
        is_exact = is_format_1 or self.model.is_linear or self.source.leaves or self.radius < _MIN_STRIDED_RADIUS
        return 1 if is_exact else _STRIDE

    @property
    def metadata(self) -> SceneMetadata:
        """The scene's metadata."""
        return self.source.scene.metadata


def plan_map(scene: Scene, model: Model | None, options: MapOptions) -> MapPlan:
    """Check that `model` is applicable to `scene`, and return the plan of its map.

    If `model` is None, a starter model is selected. Raises InputError if `scene` is not reflectance, or if its pixel
    size does not suit the model's textures or `options.gsd`.
    """
    require_reflectance(scene)
    metadata = scene.metadata
    overlaps = scene.overlaps
    cautions = list(metadata.cautions)
    with prefix_errors(metadata.source):
        if model is None:
            starter = select_starter(
                [scene.bands[band] for band in scene.valid_band_indices], close_range=metadata.close_range
            )
            model = Model(starter, options.engine, options.provider)
        card = model.card
        applicability = model.assess_applicability(InputConditions.from_scene(scene))
        is_ranking = bool(applicability.ranking_reason)
        scene = _resample_for_textures(with_default_pixel_size(scene, options.gsd), card, cautions)
        if options.boundary:
            scene = _apply_boundary(scene, options.boundary, options, cautions)
        corrects_shade = options.shade == "auto" if options.shade else card.shade
        is_masked = (options.mask or card.mask) == "auto"
        estimator = Estimator(
            model,
            [scene.bands[band] for band in scene.valid_band_indices],
            is_ranking=is_ranking,
            is_leaves=metadata.close_range,
            is_masked=is_masked,
        )
        radius = _resolve_support_radius(scene.grid.pixel_size, card, options, is_ranking, cautions)
        source: PlantChannels
        if metadata.close_range and is_masked:
            source = LeafChannels(scene, estimator.evidence_reader.inputs, radius)
        else:
            source = PlantChannels(
                scene,
                estimator.evidence_reader.inputs,
                options.mask or card.mask,
                corrects_shade=corrects_shade,
                exclude_weeds=options.weeds == "auto",
                exclude_cloud_shadow=options.cloud_shadow == "auto",
            )
        reduction = _compute_reduction(scene.grid.pixel_size, options.gsd)
        if source.leaves and reduction != 1:
            raise InputError("--gsd would average across leaves; leave it out")
    model_band_names = {channel.source for channel in card.inputs.channels}
    name_matched_bands = [name for name in source.image_channels.mixer.matched_by_name if name in model_band_names]
    if name_matched_bands:
        lacks_wavelengths = any(band.wavelength is None for band in card.inputs.bands)
        remedy = "model states no wavelengths; train it" if lacks_wavelengths else "input states none; give them"
        cautions.append(BANDS_MATCHED_BY_NAME(bands=", ".join(name_matched_bands), remedy=remedy))
    notes = list(source.leaves.notes) if source.leaves else []
    if source.crop_mask:
        cautions += source.crop_mask.cautions
        notes += source.crop_mask.notes
    level_matters = not metadata.level_known and is_ranking and not card.domain.is_scale_invariant
    if level_matters and card.nir_level and source.mask and source.mask.nir_level:
        source.gain = card.nir_level / source.mask.nir_level
        notes.append(BRIGHTNESS_MATCHED())
    unit_scale = model.typical_value if is_ranking and overlaps else 1
    repeatability = compute_repeatability(overlaps, source, model, unit_scale) if overlaps else None
    thin_stands = None
    if source.crop_mask and (overview := source.crop_mask.overview):
        if estimator.checks_thin_canopy:
            thin_stands = find_thin_stands(overview, source.crop_mask.colour_mask)
        overview.release_cells()
    return MapPlan(
        model=model,
        estimator=estimator,
        source=source,
        radius=radius,
        reduction=reduction,
        applicability=applicability,
        repeatability=repeatability,
        cautions=tuple(cautions),
        notes=tuple(notes),
        thin_stands=thin_stands,
    )


def _apply_boundary(scene: Scene, boundary: Path, options: MapOptions, cautions: list[Diagnostic]) -> Scene:
    from edge_runtime.mapping.boundary import BoundedScene  # its libraries take a tenth of a second to load

    bounded_scene = BoundedScene(scene, boundary, options)
    if bounded_scene.is_empty:
        cautions.append(OUTSIDE_BOUNDARY(file=boundary.name))
    return bounded_scene


def _resample_for_textures(scene: Scene, card: Card, cautions: list[Diagnostic]) -> Scene:
    """Return `scene` at the model's training pixel size, if the model has textures, which depend on that size."""
    if not card.inputs.texture_channels:
        return scene
    pixel_size = scene.grid.pixel_size
    if card.pixel_size is None:
        cautions.append(TEXTURE_SIZE_UNKNOWN())
        return scene
    if pixel_size is None:
        raise InputError(f"the model's textures need pixels of {card.pixel_size:g} m; give this input's with --gsd")
    if pixel_size > MAX_TEXTURE_PIXEL_SIZE_RATIO * card.pixel_size:
        raise InputError(
            f"pixels of {pixel_size:.3g} m are too coarse for textures learnt at {card.pixel_size:g} m; "
            "fly lower, or use a model without textures"
        )
    return downsample_scene(scene, card.pixel_size)


def _resolve_support_radius(
    pixel_size: float | None, card: Card, options: MapOptions, is_ranking: bool, cautions: list[Diagnostic]
) -> int:
    """Return the support radius in pixels, and append any diagnostics of it to `cautions`."""
    support = options.support or card.support
    radius = compute_support_radius(support, pixel_size)
    if support and support.unit == "m" and support.size and not pixel_size:
        cautions.append(SUPPORT_SIZE_UNKNOWN(pixels=2 * radius + 1, support=str(support)))
    if card.interval and not is_ranking and radius < compute_support_radius(card.support, pixel_size):
        cautions.append(SUPPORT_TOO_SMALL())
    return radius


def _compute_reduction(pixel_size: float | None, gsd: float | None) -> float:
    """Return the map's pixel size `gsd` over the scene's `pixel_size`, or 1 if they match or either is unknown."""
    if not gsd or not pixel_size or 1 / PIXEL_SIZE_TOLERANCE_RATIO <= gsd / pixel_size <= PIXEL_SIZE_TOLERANCE_RATIO:
        return 1.0
    if not 1 < gsd / pixel_size <= MAX_REDUCTION:
        raise InputError(
            f"--gsd {gsd:g} must lie between the estimates' own {pixel_size:.3g} m and {MAX_REDUCTION} times that"
        )
    return gsd / pixel_size
