"""Extraction of a sample table from readings and scenes, with the channels and the mask that a map uses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import PureWindowsPath
from typing import cast

import numpy as np

from edge_runtime.core.bands import BAND_NAMES, Band, describe_bands, find_band, is_spectrum
from edge_runtime.core.errors import InputError, prefix_errors
from edge_runtime.core.formatting import format_list
from edge_runtime.core.polygons import compute_tile_order
from edge_runtime.core.progress import track_progress
from edge_runtime.core.resampling import downsample_scene, with_default_pixel_size
from edge_runtime.core.scene import Scene, require_reflectance
from edge_runtime.core.windows import Window, map_threaded
from edge_runtime.features.feature_set import Feature, FeatureSet
from edge_runtime.features.plant_channels import MaskMode, PlantChannels
from edge_runtime.features.support import Support
from edge_runtime.features.texture import STATISTICS, TextureSettings, get_default_grey_range
from edge_runtime.io.vector.reader import Location, check_axis_order
from edge_runtime.model.applicability import InputConditions
from edge_runtime.model.card import Calibration
from trainer.samples.conditions import IMAGE_COLUMNS, build_image_column_values
from trainer.samples.crown_join import match_crowns
from trainer.samples.extracted import ExtractionResult
from trainer.samples.position_join import DEFAULT_GPS_ERROR_METRES
from trainer.samples.position_notes import describe_uncertain_readings
from trainer.samples.readings import Readings, Region, make_file_keys
from trainer.samples.regions import (
    PixelOutline,
    PixelRegion,
    RegionMean,
    UnmatchedError,
    compute_ground_positions,
    compute_overlap_groups,
    compute_region_mean,
    project_regions,
)
from trainer.samples.settings import TableSettings
from trainer.samples.snapping import SNAP_COLUMN, compute_snapped_mean
from trainer.samples.table import OVERLAP_COLUMN

# Upper bounds on the side of the default support, in pixels. A larger support only loses detail.
MAX_LEAF_SUPPORT = 9
MAX_CANOPY_SUPPORT = 21
_SUPPORT_SIZE_FRACTION = 0.75  # of the side of the median sample
_MIN_GSD_RATIO = 0.98  # --gsd may be this fraction of the input's pixel size, which allows for rounding
_MIN_THREADED_AREA_PIXELS = 10_000
_MAX_FLIGHT_SECONDS = 4 * 3600


@dataclass(frozen=True)
class ExtractOptions:
    """The options of `extract_from_images`.

    A band that is missing from `texture.ranges` gets its default grey range. `gsd` and `gps_error` are in metres.
    """

    mask: MaskMode = "auto"
    texture: TextureSettings | None = None
    support: Support | None = None
    gsd: float | None = None
    thread_count: int | None = None
    corrects_shade: bool = True
    exclude_weeds: bool = True
    exclude_cloud_shadow: bool = True
    gps_error: float = DEFAULT_GPS_ERROR_METRES


def extract_from_images(scenes: Sequence[Scene], readings: Readings, options: ExtractOptions) -> ExtractionResult:
    """Measure the mean reflectance and textures of the plant pixels in each reading's region.

    Parameters
    ----------
    scenes : sequence of Scene
        Reflectance images with the same bands and calibration.
    readings : Readings
        The readings and their regions.
    options : ExtractOptions
        The mask, texture and resampling options.

    Returns
    -------
    ExtractionResult
        A row for each matched reading, and a reason for each other one.

    Raises
    ------
    InputError
        If the readings have no regions, the scenes are not comparable, or a reading's scene is ambiguous.
    """
    regions = readings.regions
    if regions is None:
        raise InputError(
            f"{readings.raw_table.path}: no columns locate the readings; give longitude and latitude, x and y, "
            f"wkt, left, top, right and bottom, or leaf. It has {format_list(readings.raw_table.header, 20)}"
        )
    is_georeferenced = all(isinstance(region, Location) for region in regions if region is not None)
    if len(scenes) > 1 and readings.file_names is None and not is_georeferenced:
        raise InputError(
            f"{readings.raw_table.path}: with {len(scenes)} images, add a file column to say which each reading is in"
        )
    notes = list(
        dict.fromkeys(f"{scene.metadata.source}: {note}" for scene in scenes for note in scene.metadata.cautions)
    )
    sized_scenes = _harmonise_scenes(scenes, regions, options)
    bands = _get_common_bands(sized_scenes)
    features = _build_feature_set(bands, _resolve_texture_settings(bands, sized_scenes, options.texture, notes))
    matches: dict[int, list[tuple[Scene, RegionMean]]] = {row: [] for row in range(len(regions))}
    source_list = format_list([scene.metadata.source for scene in scenes], 3)
    reasons = dict.fromkeys(matches, f"its file is not among the inputs ({source_list})")
    for scene, original_scene in zip(sized_scenes, scenes, strict=True):
        rows = _find_scene_rows(original_scene, readings, len(regions))
        if not rows and len(scenes) == 1 and readings.raw_table.find_column("file", "scan") is None:
            rows = list(matches)  # a column such as `image` then names other files, such as photographs
        with prefix_errors(scene.metadata.source):
            source = PlantChannels(
                scene,
                features,
                options.mask,
                corrects_shade=options.corrects_shade,
                exclude_weeds=options.exclude_weeds,
                exclude_cloud_shadow=options.exclude_cloud_shadow,
            )
            if crop_mask := source.crop_mask:
                notes.extend(f"{scene.metadata.source}: {note}" for note in crop_mask.cautions + crop_mask.notes)
            if source.leaves:
                notes.extend(f"{scene.metadata.source}: {note}" for note in source.leaves.notes)
            for row, result in _measure_rows(source, readings, rows, options, notes).items():
                if isinstance(result, str):
                    reasons[row] = result
                else:
                    matches[row].append((scene, result))
    best_matches = {
        row: _select_best_match(candidates, readings, row) for row, candidates in matches.items() if candidates
    }
    if not best_matches:
        locations = [region for region in regions if isinstance(region, Location)]
        check_axis_order(readings.raw_table.path, locations, [scene.grid for scene in scenes])
    shifts = [mean.shift_metres for _, mean in best_matches.values() if mean.shift_metres]
    if shifts:
        notes.append(f"{len(shifts)} point(s) were moved onto a crown, by up to {max(shifts):.1f} m; see {SNAP_COLUMN}")
    georeferenced = {row: match for row, match in best_matches.items() if isinstance(regions[row], Location)}
    notes += describe_uncertain_readings(georeferenced, readings.raw_table.line_numbers)
    settings = _build_table_settings(
        sized_scenes, bands, features.texture, [mean.pixel_count for _, mean in best_matches.values()], options
    )
    groups = compute_overlap_groups(list(best_matches.values())) + 1 if best_matches else np.empty(0)
    has_overlaps = len(set(groups)) < len(groups)
    if len(set(groups)) < len(groups) / 4:
        notes.append(f"the regions overlap into only {len(set(groups))} group(s); is the radius in metres?")

    column_names = ["source", *IMAGE_COLUMNS]
    if shifts:
        column_names.append(SNAP_COLUMN)
    column_names.append("pixels")
    if has_overlaps:
        column_names.append(OVERLAP_COLUMN)
    column_names += [band.name or f"{band.wavelength:g}" for band in bands]
    column_names += [str(channel) for channel in features.texture_channels]

    extraction = ExtractionResult(readings.raw_table, column_names, settings, notes=[*readings.notes, *notes])
    conditions = {scene: InputConditions.from_scene(scene) for scene in sized_scenes}
    positions = compute_ground_positions(list(best_matches.values()))
    for (row, (scene, mean)), group, position in zip(best_matches.items(), groups, positions, strict=True):
        leading_values = [scene.metadata.source, *build_image_column_values(conditions[scene], position)]
        if shifts:
            leading_values.append(round(mean.shift_metres, 2))
        leading_values.append(mean.pixel_count)
        if has_overlaps:
            leading_values.append(group)
        extraction.add_row(row, mean.channels, *leading_values)
    extraction.unmatched_reasons = {row: reason for row, reason in reasons.items() if row not in best_matches}
    return extraction


def _find_scene_rows(scene: Scene, readings: Readings, row_count: int) -> list[int]:
    """Return the indices of the rows whose file column names `scene`, or all indices if there is no such column."""
    names = [scene.metadata.source, *(file.name for file in scene.files)]
    if scene.metadata.close_range:  # a scan's directory, or the parent of Specim's capture directory
        names += [directory.name for directory in scene.files[0].absolute().parents[:2]]
    keys = {key for name in names for key in make_file_keys(name)}
    return [
        row
        for row in range(row_count)
        if not readings.file_names or PureWindowsPath(readings.file_names[row]).name.casefold() in keys
    ]


def _select_thread_count(regions: Sequence[PixelRegion], options: ExtractOptions) -> int | None:
    """Return the thread count, or None for the default. Small regions get one thread, as they are bound by the GIL."""
    areas = [region.polygon.area for region in regions if isinstance(region, PixelOutline) and region.polygon]
    return options.thread_count or (1 if areas and np.mean(areas) < _MIN_THREADED_AREA_PIXELS else None)


def _measure_rows(
    source: PlantChannels, readings: Readings, rows: Sequence[int], options: ExtractOptions, notes: list[str]
) -> dict[int, RegionMean | str]:
    """Return the mean of each of `rows`, or the reason why it has none. Adds to `notes`."""
    assert readings.regions is not None
    regions = dict(zip(rows, project_regions([readings.regions[row] for row in rows], source.scene.grid), strict=True))
    circles = {
        row: region
        for row, region in regions.items()
        if isinstance(region, PixelOutline) and _is_point(readings.regions[row])
    }
    crowns = match_crowns(source, {} if readings.is_joined else circles, options.gps_error)
    notes.extend(crowns.notes)
    regions |= crowns.circles
    results: dict[int, RegionMean | str] = {
        row: readings.unlocated_reasons[row] for row in rows if row in readings.unlocated_reasons
    }
    results |= crowns.reasons
    pending = [(row, region) for row, region in regions.items() if row not in results]
    order = compute_tile_order([region.polygon if isinstance(region, PixelOutline) else None for _, region in pending])
    pending = [pending[index] for index in order]
    entries = [(region, row in circles) for row, region in pending]
    means = map_threaded(
        partial(_measure_region, source), entries, _select_thread_count(list(regions.values()), options)
    )
    for (row, _), mean in zip(pending, track_progress(means, len(pending), "measuring"), strict=True):
        shift = crowns.distances.get(row, 0)
        results[row] = mean if isinstance(mean, str) else mean._replace(shift_metres=mean.shift_metres + shift)
    return results


def _is_point(region: Region) -> bool:
    return isinstance(region, Location) and region.geometry.geom_type == "Point"


def _measure_region(source: PlantChannels, entry: tuple[PixelRegion, bool]) -> RegionMean | str:
    """Return the mean of the region in `entry`, which is (region, is_point), or the reason why it has none."""
    region, is_point = entry
    try:
        if is_point and isinstance(region, PixelOutline):
            return compute_snapped_mean(source, region)
        return compute_region_mean(source, region)
    except UnmatchedError as error:
        return str(error)


def _select_best_match(
    candidates: list[tuple[Scene, RegionMean]], readings: Readings, row: int
) -> tuple[Scene, RegionMean]:
    """Return the match with the most pixels. Raise InputError unless all `candidates` are from one flight."""
    times = [
        scene.metadata.captured_at.timestamp() if scene.metadata.captured_at else math.nan for scene, _ in candidates
    ]
    if len(candidates) > 1 and not np.ptp(times) < _MAX_FLIGHT_SECONDS:
        raise InputError(
            f"{readings.raw_table.path}, line {readings.raw_table.line_numbers[row]}: the reading lies in "
            f"{format_list(scene.metadata.source for scene, _ in candidates)}; add a file column that names one"
        )
    return max(candidates, key=lambda match: match[1].pixel_count)


def _harmonise_scenes(scenes: Sequence[Scene], regions: Sequence[Region], options: ExtractOptions) -> list[Scene]:
    """Return `scenes`, at one pixel size if `options` has a GSD or textures. They must share a calibration."""
    for scene in scenes:
        require_reflectance(scene)
    if len({scene.metadata.radiometry for scene in scenes}) > 1:
        raise InputError(
            "the inputs differ in their calibration, by a panel or by the light sensor; extract them separately"
        )
    sized_scenes = [with_default_pixel_size(scene, options.gsd) for scene in scenes]
    sizes = [scene.grid.pixel_size for scene in sized_scenes if scene.grid.pixel_size]
    if not sizes or not (options.gsd or options.texture):
        return sized_scenes
    if options.gsd and options.gsd < _MIN_GSD_RATIO * max(sizes):
        raise InputError(f"--gsd {options.gsd:g} is finer than the input's {max(sizes):.3g} m")
    resampled = [downsample_scene(scene, options.gsd or max(sizes)) for scene in sized_scenes]
    is_resampled = any(new_scene is not scene for new_scene, scene in zip(resampled, sized_scenes, strict=True))
    if is_resampled and any(isinstance(region, Window) for region in regions):
        raise InputError(
            "pixel rectangles would shift if the pixels were averaged; leave out --gsd, or give --no-textures"
        )
    return resampled


def _get_common_bands(scenes: Sequence[Scene]) -> list[Band]:
    """Return the bands that are dead in no scene, by wavelength. All `scenes` must have the same bands."""
    first_scene = scenes[0]
    for scene in scenes:
        if scene.bands != first_scene.bands:
            raise InputError(
                f"{scene.metadata.source} has {describe_bands(scene.bands)}, but {first_scene.metadata.source} has "
                f"{describe_bands(first_scene.bands)}; extract each camera's images separately"
            )
    working_bands = [
        band for i, band in enumerate(first_scene.bands) if not any(i in scene.metadata.dead_bands for scene in scenes)
    ]
    return sorted({band.symbol: band for band in working_bands}.values(), key=lambda band: band.centre)


def _resolve_texture_settings(
    bands: Sequence[Band], scenes: Sequence[Scene], requested: TextureSettings | None, notes: list[str]
) -> TextureSettings | None:
    """Return `requested` with a default grey range for each band that has none, or None if no textures apply."""
    if requested and not all(scene.metadata.level_known for scene in scenes):
        notes.append("no textures: only the ratios between bands are calibrated, so no grey range would fit")
        return None
    band_indices = [find_band(bands, name) for name in BAND_NAMES] if is_spectrum(bands) else range(len(bands))
    ranges = {
        bands[index].symbol: get_default_grey_range(bands[index].centre) for index in band_indices if index is not None
    }
    if requested and (unknown_bands := requested.ranges.keys() - ranges.keys()):
        raise InputError(
            f"--grey-range names {format_list(unknown_bands)}, but textures are taken of {format_list(ranges)}"
        )
    return requested.model_copy(update={"ranges": ranges | requested.ranges}) if requested and ranges else None


def _build_feature_set(bands: Sequence[Band], texture: TextureSettings | None) -> FeatureSet:
    symbols = [band.symbol for band in bands]
    symbols += [f"{band}_{statistic}" for band in (texture.ranges if texture else ()) for statistic in STATISTICS]
    features = tuple(Feature(name=symbol, formula=symbol) for symbol in symbols)
    return FeatureSet(features=features, bands=tuple(band for band in bands if band.name), texture=texture)


def _build_table_settings(
    scenes: Sequence[Scene],
    bands: Sequence[Band],
    texture: TextureSettings | None,
    pixel_counts: list[int],
    options: ExtractOptions,
) -> TableSettings:
    metadata = scenes[0].metadata
    pixel_size = max((scene.grid.pixel_size or 0 for scene in scenes), default=0) or None
    max_size_pixels = MAX_LEAF_SUPPORT if metadata.close_range else MAX_CANOPY_SUPPORT
    size_pixels = min(_SUPPORT_SIZE_FRACTION * math.sqrt(np.median(pixel_counts or [1])), max_size_pixels)
    size_pixels = 2 * int(size_pixels // 2) + 1  # odd, so that the window has a centre pixel
    support = (
        Support(size=float(f"{size_pixels * pixel_size:.3g}"), unit="m")
        if pixel_size
        else Support(size=size_pixels, unit="px")
    )
    return TableSettings(
        bands=tuple(band for band in bands if band.name),
        radiometry=cast("Calibration", metadata.radiometry),
        mask=options.mask,
        shade=options.corrects_shade,
        support=options.support or support,
        pixel_size=pixel_size,
        texture=texture,
        subject="leaves" if metadata.close_range else "canopy",
        simulated=any(scene.metadata.simulated for scene in scenes),
    )
