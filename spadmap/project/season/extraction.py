"""Measures the plants of one survey's readings, and caches the result, which does not depend on their values."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import shapely
from pydantic import ValidationError

from edge_runtime.core.errors import InputError
from edge_runtime.core.scene import Scene
from edge_runtime.core.strict_model import StrictModel
from edge_runtime.io.outputs import stage_outputs
from edge_runtime.io.tables.text_table import TextTable
from edge_runtime.io.vector.reader import Location, project_locations
from spadmap.project.digests import compute_digest, compute_file_digest, compute_raster_digest
from spadmap.project.season.plants import Plant, find_plants, get_gps_error
from spadmap.project.season.readings import PlantReading, SeasonSurvey
from trainer.samples.extracted import ExtractionResult
from trainer.samples.from_images import ExtractOptions, extract_from_images
from trainer.samples.readings import Readings
from trainer.samples.settings import TableSettings
from trainer.samples.table import OVERLAP_COLUMN

_MIN_COVER_RATIO = 0.15  # of the median cover of the plots that were read; a design choice


class Sample(StrictModel):
    """One plant on one survey: the ids of its readings, and the `cells` of its row in a sample table, by column."""

    plant_key: str
    plot_id: str
    reading_ids: tuple[str, ...]
    cells: dict[str, str]


class SurveySamples(StrictModel):
    """The samples of one survey, and the reason why each other reading has none. `digest` identifies the inputs."""

    digest: str
    settings: TableSettings | None = None
    samples: tuple[Sample, ...] = ()
    reasons: dict[str, str]
    notes: tuple[str, ...] = ()


def extract_survey(
    readings: Sequence[PlantReading], survey: SeasonSurvey, options: ExtractOptions, cache_directory: Path
) -> SurveySamples:
    """Return the samples of the `readings` of `survey`, from `cache_directory` unless their inputs have changed."""
    plots = survey.plots
    digest = compute_digest(
        version("spadmap"),
        compute_raster_digest(survey.reflectance_path),
        plots and plots.plots and (compute_file_digest(plots.plots), plots.model_dump(exclude={"plots"})),
        survey.shift_metres,
        options,
        [reading._replace(values=()) for reading in readings],
    )
    cache_path = cache_directory / f"survey-{compute_digest(survey.id)}.json"
    with suppress(FileNotFoundError, ValidationError):
        cached = SurveySamples.model_validate_json(cache_path.read_bytes())
        if cached.digest == digest:
            return cached
    scene = survey.open_scene()
    try:
        result = _extract_samples(readings, survey, scene, options, digest)
    except InputError as error:
        return SurveySamples(digest=digest, reasons={reading.id: str(error) for reading in readings})
    with stage_outputs(cache_directory) as temp_directory:
        (temp_directory / cache_path.name).write_text(result.model_dump_json(), "utf-8")
    return result


def _extract_samples(
    readings: Sequence[PlantReading], survey: SeasonSurvey, scene: Scene, options: ExtractOptions, digest: str
) -> SurveySamples:
    options = replace(options, gps_error=get_gps_error(survey, scene, options.gps_error))
    matches = find_plants(readings, survey, scene, options.gps_error)
    plants: dict[str, Plant] = {}
    reading_ids: dict[str, list[str]] = {}
    for reading_id, plant in matches.plants.items():
        plants.setdefault(plant.key, plant)
        reading_ids.setdefault(plant.key, []).append(reading_id)
    if not plants:
        return SurveySamples(digest=digest, reasons=matches.reasons, notes=tuple(matches.notes))
    table = TextTable(Path(survey.id), ["plant"], [[key] for key in plants], list(range(1, len(plants) + 1)))
    regions = Readings(table, None, [plant.region for plant in plants.values()])
    extraction = extract_from_images([scene], regions, options)
    unmatched_reasons = extraction.unmatched_reasons | _find_bare_plots(list(plants.values()), extraction, scene)
    reasons = dict(matches.reasons)
    samples = []
    for row, plant in enumerate(plants.values()):
        if row in unmatched_reasons:
            reasons |= dict.fromkeys(reading_ids[plant.key], unmatched_reasons[row])
            continue
        texts = ("" if value is None or value != value else str(value) for value in extraction.rows[row])
        cells = dict(zip(extraction.column_names, texts, strict=True)) | {"source": survey.id}
        if survey.day:
            cells["image_date"] = cells["image_date"] or survey.day.isoformat()
        if OVERLAP_COLUMN in cells:  # every survey numbers its groups from 1
            cells[OVERLAP_COLUMN] = f"{survey.id}/{cells[OVERLAP_COLUMN]}"
        samples.append(
            Sample(plant_key=plant.key, plot_id=plant.plot_id, reading_ids=tuple(reading_ids[plant.key]), cells=cells)
        )
    return SurveySamples(
        digest=digest,
        settings=extraction.settings,
        samples=tuple(samples),
        reasons=reasons,
        notes=(*matches.notes, *extraction.notes),
    )


def _find_bare_plots(plants: Sequence[Plant], extraction: ExtractionResult, scene: Scene) -> dict[int, str]:
    """Return a reason for each row whose plot has lost its plant, so that its few pixels are weeds or a neighbour."""
    locations = {
        row: plant.region
        for row, plant in enumerate(plants)
        if plant.plot_id and isinstance(plant.region, Location) and row in extraction.rows
    }
    if not locations:
        return {}
    column = extraction.column_names.index("pixels")
    pixel_counts = np.array([extraction.rows[row][column] for row in locations], float)
    covers = pixel_counts / shapely.area(project_locations(list(locations.values()), scene.grid))
    return {
        row: f"the plot {plants[row].plot_id!r} has almost no plant on this date"
        for row, is_bare in zip(locations, covers < _MIN_COVER_RATIO * np.median(covers), strict=True)
        if is_bare
    }
