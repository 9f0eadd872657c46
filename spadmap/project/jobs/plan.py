"""The step that plans where a survey's readings are taken."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import shapely

from edge_runtime.core.diagnostics import DiagnosticType, Severity
from edge_runtime.core.errors import InputError
from edge_runtime.core.formatting import format_list
from edge_runtime.core.geodesy import WGS84, compute_crs_transform, compute_distance, reproject_shapes
from edge_runtime.field.options import PlanOptions
from edge_runtime.field.sampling.files import write_plan_files
from edge_runtime.field.sampling.planning import SamplePoint, SamplingPlan, find_slivers, plan_readings
from edge_runtime.inputs.loading import open_scenes
from edge_runtime.io.tables.csv_output import write_csv
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mapping.position_errors import read_position_errors
from edge_runtime.sensors.options import InputOptions
from edge_runtime.zones.detection.blocks import Block
from edge_runtime.zones.detection.planting import Planting
from edge_runtime.zones.plots import Plots
from spadmap.project.edits import read_boundary_area
from spadmap.project.graph import LATER_PLAN_COUNT, MODEL, PLOTS, describe_plot_state, get_default_plan_count
from spadmap.project.jobs.job import Job
from spadmap.project.jobs.row_directions import describe_row_directions
from spadmap.project.layout import PLAN_NAME
from spadmap.project.results import PlanPoint
from spadmap.project.season.fit import MIN_PLANT_COUNT
from spadmap.project.season.outlines import read_outlines
from spadmap.project.steps import StepResult

_WITHOUT_IMAGE_CODE = "plan-without-image"  # its advice cannot be followed for a finished map
_NUMBERED_POINTS_CODE = "places-in-uncertain-regions"  # it names points by their numbers in a new plan
_MIN_PLAN_COUNT = 3  # as `PlanOptions` has
# These are design choices.
_MAX_EDGE_DISTANCE_METRES = 1.0  # a block that is nearer to the map's edge is cut by it
_MIN_KEPT_FRACTION = 0.5  # of a plan that has no readings; if fewer of its points remain valid, it is replaced
_FRAGMENTS_SKIPPED = DiagnosticType(
    "fragments-skipped",
    Severity.NOTE,
    "the plan leaves out block(s) {block_ids}, which the map's edge cuts to a sliver and which may be a neighbour's; "
    "a boundary says which ground is yours",
)


def write_plan(job: Job) -> StepResult:
    """Write the survey's plan. If it had one, the points that are still valid keep their numbers."""
    plot_state = describe_plot_state(job.snapshot)
    map_file = job.open_base_map()
    planting = job.open_planting(job.boundary)
    job.release_result("planting")  # no later step of this survey needs it
    blocks = planting.blocks
    skipped_ids = [] if job.boundary else _list_fragment_ids(blocks, planting.reader.footprint)
    plan = _compute_plan(job, map_file, planting, skipped_ids)
    points = _revise_points(job, plan.places)
    ignored_codes = [_WITHOUT_IMAGE_CODE]
    if points != plan.places:
        points = [point._replace(block=_find_nearest_block(point, blocks).id) for point in points]
        positions = np.array([(point.longitude, point.latitude) for point in points])
        pixels = np.column_stack(~compute_crs_transform(map_file.grid, WGS84) @ positions.T)
        plan = replace(plan, places=points, pixels=pixels)
        ignored_codes.append(_NUMBERED_POINTS_CODE)
    notes = [str(diagnostic) for diagnostic in plan.diagnostics if diagnostic.code not in ignored_codes]
    if skipped_ids:
        notes.append(str(_FRAGMENTS_SKIPPED(block_ids=format_list(skipped_ids))))
    has_outlines = job.survey.field and job.layout.register.exists() and not job.snapshot.has_user_plots
    outlines = read_outlines(job.layout.register) if has_outlines else []
    directions = describe_row_directions(points, outlines, blocks, job.survey.get_raster_path(job.layout))
    rows = [point._asdict() | {"directions": text} for point, text in zip(points, directions, strict=True)]
    sheet_path = job.stage_survey_file(PLAN_NAME)
    write_plan_files(sheet_path, map_file, plan)
    column_names = [name for name in rows[0] if any(row[name] != "" for row in rows)]
    write_csv(sheet_path, [*column_names, "spad"], ([*(row[name] for name in column_names), None] for row in rows))
    data = {
        "points": rows,
        "settings": job.settings.plan.model_dump(),
        "plot_state": plot_state,
        "position_error": round(read_position_errors(map_file).base_error, 1),
    }
    return StepResult(data, notes)


def _list_fragment_ids(blocks: Sequence[Block], footprint: shapely.Geometry) -> list[str]:
    """Return the ids of the blocks that are slivers at the edge of the map's `footprint`."""
    outlines = np.array([block.outline for block in blocks], object)
    is_cut = shapely.dwithin(outlines, footprint.boundary, _MAX_EDGE_DISTANCE_METRES)
    return [block.id for block in itertools.compress(blocks, is_cut & find_slivers(shapely.area(outlines)))]


def _find_nearest_block(point: SamplePoint, blocks: Sequence[Block]) -> Block:
    (position,) = reproject_shapes(np.array([shapely.Point(point.longitude, point.latitude)]), WGS84, blocks[0].crs)
    return min(blocks, key=lambda block: block.outline.distance(position))


def _compute_plan(job: Job, map_file: MapFile, planting: Planting, skipped_ids: Collection[str]) -> SamplingPlan:
    """Return a new plan, of plots or of positions, whichever has room for the most points."""
    survey = job.survey
    plot_choices: list[Plots | None] = [None]
    if plots := job.read_plots(job.get_sampling_options(survey)):
        plot_choices = [plots, None] if job.schedule.get_data(PLOTS)["is_sampled_by_plot"] else [None, plots]
    image = open_scenes([survey.get_raster_path(job.layout)], InputOptions())[0] if survey.has_reflectance else None
    block_count = len(planting.blocks) - len(skipped_ids)
    errors = []
    for count, plots in itertools.product(_list_plan_counts(job, block_count), plot_choices):
        try:
            options = PlanOptions(count=count, boundary=job.boundary, **job.settings.plan.model_dump(exclude={"count"}))
            return plan_readings(map_file, options, plots, image, skipped_ids, planting)
        except InputError as error:
            errors.append(error)
    raise InputError(f"the map of {survey.id}: {errors[-len(plot_choices)]}")


def _list_plan_counts(job: Job, block_count: int) -> list[int]:
    """Return the settings' count, or else the default and smaller ones. Each gives every block a point."""
    if count := job.settings.plan.count:
        return [count]
    default_count = get_default_plan_count(job.snapshot, job.survey)
    counts = (default_count, MIN_PLANT_COUNT, LATER_PLAN_COUNT, _MIN_PLAN_COUNT)
    return sorted({max(count, block_count) for count in counts if count <= default_count}, reverse=True)


def _revise_points(job: Job, new_points: list[SamplePoint]) -> list[SamplePoint]:
    """Return the previous plan's points that are measured or still valid, made up to the count of `new_points`.

    A printed sheet, and a phone that is out of reach, therefore stay right. No number is given to a second plant.
    """
    previous_data = job.schedule.get_data(job.key)
    previous_points = [PlanPoint(**fields) for fields in previous_data.get("points", ())]
    readings = job.snapshot.list_readings(job.survey.id)
    plot_ids = job.schedule.get_data(MODEL).get("plot_ids", {})
    measured_points = [point for point in previous_points if point.list_reading_ids(readings, plot_ids)]
    valid_points = _select_valid_points(job, previous_points, names_plots=bool(new_points[0].plot))
    has_same_design = previous_data.get("settings") == job.settings.plan.model_dump()
    has_same_design &= len(previous_points) == len(new_points)
    if not measured_points and not (has_same_design and len(valid_points) >= _MIN_KEPT_FRACTION * len(new_points)):
        return new_points
    open_points = [point for point in valid_points if point not in measured_points]
    kept_points = measured_points + open_points[: max(len(new_points) - len(measured_points), 0)]
    points = [
        SamplePoint(*(getattr(point, name) for name in SamplePoint._fields))
        for point in previous_points
        if point in kept_points
    ]
    additions: list[SamplePoint] = []
    while len(points) + len(additions) < len(new_points):
        additions.append(max(new_points, key=lambda point: _measure_clearance(point, points + additions)))
    first_id = max(point.id for point in previous_points) + 1
    return points + [point._replace(id=number) for number, point in enumerate(sorted(additions), first_id)]


def _select_valid_points(job: Job, points: Sequence[PlanPoint], *, names_plots: bool) -> list[PlanPoint]:
    """Return the `points` that are inside the boundary, and in their plots if the plan `names_plots`."""
    boundary = read_boundary_area(job.layout)
    outlines = {}
    if names_plots and (plots := job.read_plots(job.get_sampling_options(job.survey))):
        outlines = {name: area.geometry for name, area in zip(plots.ids, plots.locations, strict=True) if area}

    def is_valid(point: PlanPoint) -> bool:
        position = shapely.Point(point.longitude, point.latitude)
        if boundary and not boundary.contains(position):
            return False
        return position.within(outlines.get(point.plot, shapely.Polygon())) if names_plots else not point.plot

    return list(filter(is_valid, points))


def _measure_clearance(point: SamplePoint, others: Sequence[SamplePoint]) -> float:
    """Return the distance in metres from `point` to the nearest of `others`."""
    position = point.longitude, point.latitude
    return min((compute_distance(position, (other.longitude, other.latitude)) for other in others), default=math.inf)
