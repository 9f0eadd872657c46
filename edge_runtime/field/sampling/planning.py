"""Selects the locations of meter readings on a map, and orders them as a short route."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import shapely

from edge_runtime.core.bands import Band, is_spectrum
from edge_runtime.core.diagnostics import Diagnostic, DiagnosticType, Severity, format_diagnostics
from edge_runtime.core.errors import InputError
from edge_runtime.core.formatting import format_list
from edge_runtime.core.geodesy import compute_metric_transform, compute_pixel_transform, convert_pixels_to_degrees
from edge_runtime.core.polygons import compute_bounding_window, rasterise_polygon
from edge_runtime.core.scene import Scene
from edge_runtime.core.windows import Window
from edge_runtime.field.options import PlanOptions
from edge_runtime.field.sampling.candidates import Candidates, find_candidates
from edge_runtime.field.sampling.design import (
    MAX_CANDIDATE_COUNT,
    Quotas,
    compute_log_band_ratios,
    select_optimal_candidates,
)
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mapping.planes import COVER
from edge_runtime.mapping.position_errors import PositionErrors, format_distance, read_position_errors
from edge_runtime.zones.detection.blocks import Block
from edge_runtime.zones.detection.canopy import CanopyReader
from edge_runtime.zones.detection.planting import Planting
from edge_runtime.zones.plots import Plots

# The thresholds are empirical.
_MAX_MAP_ERROR_METRES = 20.0  # it bounds the filter kernel, as the limit of --gps-error does
_RESERVED_FRACTION = 0.6  # of an equal allocation of the readings, which every block gets; the design places the rest
_MIN_BLOCK_READINGS = 3  # the fewest that give a mean and a spread
_MAX_SLIVER_AREA = 1000.0  # m²
_MAX_SLIVER_FRACTION = 0.05  # of the largest block; a block under both limits is promised one reading
# The part of a spectrum that pigments affect, and the most bands that are read from it.
_MIN_WAVELENGTH_NM = 450
_MAX_WAVELENGTH_NM = 900
_MAX_FEATURE_BAND_COUNT = 16
_READ_ORDER_ROWS = 256  # candidates are read in strips of this many map rows
_MIN_PLANT_COVER = 0.5  # of a pixel
_MAX_UNCOVERED_FRACTION = 0.5  # of the candidates; if more have no data in an image, it is not the map's
_MIN_ROUTE_SAVING_METRES = 1e-6  # 2-opt stops when no reversal saves more
_PLAN_WITHOUT_IMAGE = DiagnosticType(
    "plan-without-image",
    Severity.NOTE,
    "with --image, the places also span the variety of the bands, which teaches a model more",
)
_BLOCKS_WITHOUT_PLOTS = DiagnosticType(
    "blocks-without-plots", Severity.NOTE, "block(s) {block_ids} get no readings, as --plots has no whole plant there"
)
_BLOCKS_WITHOUT_PLANTS = DiagnosticType(
    "blocks-without-plants",
    Severity.NOTE,
    "block(s) {block_ids} get no readings, as there is no whole, well-covered plant to read",
)
_PLAN_POSITION_ERROR = DiagnosticType(
    "plan-position-error", Severity.NOTE, "{caveat}, so check each place against the picture"
)
_UNCERTAIN_REGIONS_AVOIDED = DiagnosticType(
    "uncertain-regions-avoided", Severity.NOTE, "the places avoid the outlined ground, whose position is in doubt"
)
_PLACES_IN_UNCERTAIN_REGIONS = DiagnosticType(
    "places-in-uncertain-regions",
    Severity.NOTE,
    "for lack of room, place(s) {place_ids} lie on or beside the outlined ground, which may be {distance} off",
)


class SamplePoint(NamedTuple):
    """The location of one reading. The field names are the columns of the field sheet.

    Attributes
    ----------
    id : int
        The position along the route, from 1.
    longitude, latitude : float
        In degrees.
    radius : float
        The radius in metres within which to read the plants.
    plot : str
        The plot's id, which is empty unless plots were given.
    block : str
        The block's id.
    """

    id: int
    longitude: float
    latitude: float
    radius: float
    plot: str = ""
    block: str = ""


@dataclass(frozen=True)
class SamplingPlan:
    """The locations at which to take readings.

    Attributes
    ----------
    places : list of SamplePoint
        In walking order.
    pixels : ndarray
        (point, 2): the column and row of each in the map.
    route_metres : float
        The length of the route along straight lines.
    diagnostics : tuple of Diagnostic
        The caveats of the plan.
    """

    places: list[SamplePoint]
    pixels: np.ndarray
    route_metres: float
    diagnostics: tuple[Diagnostic, ...]

    @property
    def notes(self) -> list[str]:
        """The message of each diagnostic."""
        return list(format_diagnostics(self.diagnostics))


def plan_readings(
    map_file: MapFile,
    options: PlanOptions,
    plots: Plots | None,
    image: Scene | None,
    skipped_block_ids: Collection[str] = (),
    planting: Planting | None = None,
) -> SamplingPlan:
    """Select `options.count` locations to read, with some in every block.

    Parameters
    ----------
    map_file : MapFile
        A georeferenced map.
    options : PlanOptions
        The number and size of the readings, the phone's error and any boundary.
    plots : Plots or None
        If given, the locations are the centres of these plots.
    image : Scene or None
        The image from which the map was made, so that the locations also span its bands.
    skipped_block_ids : collection of str
        The blocks that get no location.
    planting : Planting, optional
        That of `map_file` within `options.boundary`, if some of it is detected already.

    Raises
    ------
    InputError
        If there are too few candidates, or `options.count` is less than the number of blocks.
    """
    position_errors = read_position_errors(map_file)
    # The phone's error and the map's are independent.
    miss_distance = math.hypot(options.gps_error, min(position_errors.base_error, _MAX_MAP_ERROR_METRES))
    planting = planting or Planting(CanopyReader(map_file), options.boundary, options)
    blocks, candidates, candidate_diagnostics = find_candidates(
        map_file, planting, options, plots, miss_distance, skipped_block_ids
    )
    candidates = _sample_candidates(candidates)
    features = np.empty((len(candidates.points), 0))
    if image and len(features):
        features = _read_features(map_file, image, candidates)
    has_features = np.isfinite(features).all(axis=1)
    if not has_features.any():
        raise InputError("it shows no well-covered canopy to choose from; check any --plots and --boundary")
    candidates = candidates.select_subset(has_features)
    features = features[has_features]
    metric_points = np.column_stack(compute_metric_transform(map_file.grid) @ candidates.points.T)
    min_distance = 0 if plots else 2 * options.radius + options.gps_error

    def find_conflicts(index: int) -> np.ndarray:
        is_too_close = np.hypot(*(metric_points - metric_points[index]).T) < min_distance
        return np.asarray(is_too_close & (candidates.block_indices == candidates.block_indices[index]))

    search_radii = (candidates.radii + (0 if plots else miss_distance)) / (map_file.grid.pixel_size or 1)
    search_areas = shapely.buffer(shapely.points(candidates.points), search_radii)
    is_uncertain = position_errors.compute_uncertain_mask(search_areas, options.radius)
    quotas = _compute_quotas(blocks, candidates, options.count)
    selected_indices = select_optimal_candidates(
        candidates.estimates,
        features,
        options.count,
        errors=candidates.errors,
        find_conflicts=find_conflicts,
        is_low_priority=is_uncertain,
        quotas=quotas,
    )
    if len(selected_indices) < options.count:
        raise InputError(
            f"it has room for only {len(selected_indices)} places in well-covered canopy; "
            "lower --count, --radius or --gps-error"
        )
    selected_indices = [selected_indices[index] for index in compute_route_order(metric_points[selected_indices])]
    candidates = candidates.select_subset(selected_indices)
    sample_points = _build_sample_points(map_file, candidates, blocks)
    diagnostics = [] if image else [_PLAN_WITHOUT_IMAGE()]
    diagnostics += candidate_diagnostics
    if unsampled_ids := [block.id for index, block in enumerate(blocks) if index not in candidates.block_indices]:
        diagnostic_type = _BLOCKS_WITHOUT_PLOTS if plots else _BLOCKS_WITHOUT_PLANTS
        diagnostics.append(diagnostic_type(block_ids=format_list(unsampled_ids)))
    if caveat := position_errors.build_caveat(options.radius):
        diagnostics.append(_PLAN_POSITION_ERROR(caveat=str(caveat)))
    if is_uncertain.any():
        diagnostics.append(
            _describe_uncertain_points(position_errors, search_areas[selected_indices], is_uncertain[selected_indices])
        )
    route_metres = float(np.hypot(*np.diff(metric_points[selected_indices], axis=0).T).sum())
    return SamplingPlan(sample_points, candidates.points, route_metres, tuple(diagnostics))


def _sample_candidates(candidates: Candidates) -> Candidates:
    """Keep an even sample of each block's range, so that small blocks and rare pale plants stay among them."""
    block_indices = np.unique(candidates.block_indices)
    retained_indices: list[int] = []
    for block_index in block_indices:
        members = np.flatnonzero(candidates.block_indices == block_index)
        fraction = (len(members) / len(candidates.points) + 1 / len(block_indices)) / 2
        ranks = np.linspace(0, len(members) - 1, min(len(members), math.ceil(fraction * MAX_CANDIDATE_COUNT))).astype(
            int
        )
        retained_indices += members[np.argsort(candidates.estimates[members], kind="stable")[ranks]].tolist()
    return candidates.select_subset(retained_indices)


def find_slivers(areas: np.ndarray) -> np.ndarray:
    """Return whether each block is a sliver, from the `areas` of all blocks in m²."""
    return np.asarray(areas < min(_MAX_SLIVER_AREA, _MAX_SLIVER_FRACTION * areas.max(initial=0)))


def _compute_quotas(blocks: Sequence[Block], candidates: Candidates, count: int) -> Quotas:
    """Give each block one reading, and divide `_RESERVED_FRACTION` of `count` among those that are not slivers."""
    block_indices = np.unique(candidates.block_indices)
    if count < len(block_indices):
        raise InputError(
            f"it has {len(block_indices)} blocks, and each needs a reading; raise --count from {count}, "
            "or give a --boundary"
        )
    areas = shapely.area([blocks[index].outline for index in block_indices])
    is_main = ~find_slivers(areas)
    available = (count - np.count_nonzero(~is_main)) // np.count_nonzero(is_main)
    reserved = max(_MIN_BLOCK_READINGS, int(_RESERVED_FRACTION * available))
    min_counts = np.ones(len(blocks), int)
    min_counts[block_indices[is_main]] = min(available, reserved)
    return Quotas(candidates.block_indices, min_counts)


def _build_sample_points(map_file: MapFile, candidates: Candidates, blocks: Sequence[Block]) -> list[SamplePoint]:
    positions = convert_pixels_to_degrees(map_file.grid, candidates.points).round(8).tolist()
    return [
        SamplePoint(
            id=index + 1,
            longitude=longitude,
            latitude=latitude,
            radius=round(float(candidates.radii[index]), 2),
            plot=str(candidates.plot_ids[index]),
            block=blocks[candidates.block_indices[index]].id,
        )
        for index, (longitude, latitude) in enumerate(positions)
    ]


def _describe_uncertain_points(
    position_errors: PositionErrors, search_areas: np.ndarray, is_uncertain: np.ndarray
) -> Diagnostic:
    """Return the diagnostic of a map with uncertain regions. The arrays have an item per point, in walking order."""
    if not is_uncertain.any():
        return _UNCERTAIN_REGIONS_AVOIDED()
    largest_error = position_errors.compute_errors(search_areas[is_uncertain]).max()
    return _PLACES_IN_UNCERTAIN_REGIONS(
        place_ids=format_list(np.flatnonzero(is_uncertain) + 1), distance=format_distance(largest_error)
    )


def _read_features(map_file: MapFile, image: Scene, candidates: Candidates) -> np.ndarray:
    """Return the log band ratios of each candidate's plants in `image`, as (candidate, pair); NaN outside `image`."""
    if not image.grid.compute_corners():
        raise InputError(f"{image.metadata.source} is not georeferenced, so it is not this map's image")
    bands = select_feature_bands(image.bands, image.valid_band_indices)
    to_image = compute_pixel_transform(map_file.grid, image.grid)
    means = np.full((len(candidates.points), len(bands)), np.nan)
    with map_file.open_dataset() as dataset:
        for index in np.lexsort((candidates.points[:, 0], candidates.points[:, 1] // _READ_ORDER_ROWS)):
            radius_pixels = max(candidates.radii[index] / (map_file.grid.pixel_size or 1), 1)
            circle = shapely.Point(candidates.points[index]).buffer(radius_pixels)
            window = compute_bounding_window(circle).clip_to_shape(map_file.grid.shape)
            is_plant = dataset.read(COVER + 1, window=window.ranges) > _MIN_PLANT_COVER
            rows, columns = np.nonzero(is_plant & rasterise_polygon(circle, window))
            if not len(rows):
                continue
            map_points = (columns + window.left + 0.5, rows + window.top + 0.5)
            image_columns, image_rows = np.floor(to_image @ map_points).astype(int)
            image_window = Window(image_rows.min(), image_rows.max() + 1, image_columns.min(), image_columns.max() + 1)
            height, width = image.grid.shape
            if (
                min(image_window.top, image_window.left) < 0
                or image_window.bottom > height
                or image_window.right > width
            ):
                continue  # some of the plants are outside the image
            values = image.read_window(image_window, bands)
            plant_values = values[:, image_rows - image_window.top, image_columns - image_window.left]
            means[index] = np.ma.masked_invalid(plant_values).mean(axis=1).filled(np.nan)
    if np.isnan(means).any(axis=1).mean() > _MAX_UNCOVERED_FRACTION:
        raise InputError(f"{image.metadata.source} does not cover the map; give the image that it was made of")
    return compute_log_band_ratios(means)


def select_feature_bands(bands: Sequence[Band], valid_band_indices: Sequence[int]) -> list[int]:
    """Return the indices of all valid bands of a camera, or of up to 16 evenly spaced ones of a spectrum."""
    if not is_spectrum(bands):
        return list(valid_band_indices)
    indices = [index for index in valid_band_indices if _MIN_WAVELENGTH_NM <= bands[index].centre <= _MAX_WAVELENGTH_NM]
    return indices[:: 1 + len(indices) // _MAX_FEATURE_BAND_COUNT]


def compute_route_order(points: np.ndarray) -> Sequence[int]:
    """Return the indices of `points`, (point, 2), along a short open path: nearest neighbour, improved by 2-opt."""
    # A dummy node at distance 0 from every point closes the path, which leaves both of its real ends free.
    dummy_index = len(points)
    distances = np.pad(np.linalg.norm(points[:, None] - points, axis=2), (0, 1))
    order = [dummy_index, int(points.sum(axis=1).argmin())]
    unvisited = set(range(len(points))) - {order[-1]}
    while unvisited:
        order.append(min(sorted(unvisited), key=lambda index: distances[order[-1], index]))
        unvisited.remove(order[-1])
    path = np.array([*order, dummy_index])
    while True:
        starts = path[:-1]
        ends = path[1:]
        lengths = distances[starts, ends]
        # savings[i, j] is the length saved by reversing the path between its edges i and j.
        savings = lengths[:, None] + lengths - distances[np.ix_(starts, starts)] - distances[np.ix_(ends, ends)]
        savings = np.triu(savings, 2)
        first, last = np.unravel_index(savings.argmax(), savings.shape)
        if savings[first, last] < _MIN_ROUTE_SAVING_METRES:
            return list(path[1:-1].tolist())
        path[first + 1 : last + 1] = path[first + 1 : last + 1][::-1]
