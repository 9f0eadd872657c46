"""Pools the samples of a season's surveys, screens their readings, and adapts a model. It needs the trainer."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
from pydantic import TypeAdapter, ValidationError

from edge_runtime.core.diagnostics import Diagnostic, DiagnosticType, Severity
from edge_runtime.core.errors import BandError, InputError
from edge_runtime.core.scene import Scene
from edge_runtime.io.outputs import stage_outputs
from edge_runtime.io.tables.csv_output import write_csv
from edge_runtime.io.tables.text_table import TextTable
from edge_runtime.mapping.options import MapOptions
from edge_runtime.model.model import Model
from edge_runtime.model.starters import select_starter
from edge_runtime.model.traits import detect_trait
from spadmap.project.season.extraction import Sample, extract_survey
from spadmap.project.season.fit import MIN_PLANT_COUNT, SeasonFit
from spadmap.project.season.readings import PlantReading, SeasonSurvey, describe_value_error
from trainer.adaptation.adapt import AdaptationProblem, fit_adaptation, prepare_adaptation
from trainer.adaptation.learning_curve import compute_learning_curve, has_plateaued
from trainer.adaptation.readings import find_gross_errors
from trainer.predict import compute_model_channels
from trainer.samples.from_images import ExtractOptions
from trainer.samples.settings import RADIOMETRY_COLUMN, TableSettings, get_settings_path
from trainer.samples.table import SampleTable, parse_sample_table

_TABLE_NAME = "samples.csv"
_CURVE_CACHE_NAME = "learning-curve.json"
_PLANT_COLUMN = "plant"
_CURVE_CACHE = TypeAdapter(dict[str, float])

_READINGS_NEEDED = DiagnosticType(
    "readings-needed",
    Severity.NOTE,
    "{plant_count} plants have a usable reading; read {missing_count} more, and the maps get a unit",
)
_SURVEY_NOTE = DiagnosticType("readings-note", Severity.NOTE, "readings of {survey_id}: {message}")
_NOT_FITTED = DiagnosticType("model-not-fitted", Severity.CAUTION, "no model was fitted: {reason}")
_NO_SKILL = DiagnosticType(
    "model-without-skill",
    Severity.CAUTION,
    "the images do not tell these readings apart (R² {r2:.2f}), so the maps get no unit from them; "
    "read the palest and the darkest plants of the map",
)


class _Row(NamedTuple):
    """A sample, and those of its readings that are still in use."""

    sample: Sample
    survey_id: str
    readings: tuple[PlantReading, ...]


class SeasonTrainer:
    """One fit of a season's model. The parameters are those of `fit_season_model`."""

    def __init__(
        self,
        output_directory: Path,
        base_model: Path | str | None,
        target: str,
        map_options: MapOptions,
        gps_error: float,
    ) -> None:
        self._output_directory = output_directory
        self._base_model = base_model
        self._target = target
        self._map_options = map_options
        self._gps_error = gps_error
        self._unused: dict[str, str] = {}
        self._diagnostics: list[Diagnostic] = []

    def fit_model(self, readings: Sequence[PlantReading], surveys: Sequence[SeasonSurvey]) -> SeasonFit:
        """Return what `fit_season_model` does."""
        scenes = {survey.id: survey.open_scene() for survey in surveys}
        survey_ids = _select_comparable_surveys(scenes, readings)
        self._reject_other_surveys(readings, scenes, survey_ids)
        fit = SeasonFit(survey_ids=survey_ids)
        if survey_ids:
            model = self._load_base_model(scenes[survey_ids[0]])
            rows, settings = self._extract_rows(readings, [s for s in surveys if s.id in survey_ids], model)
            plot_ids = {reading.id: row.sample.plot_id for row in rows for reading in row.readings}
            fit = replace(fit, plot_ids={reading_id: plot for reading_id, plot in plot_ids.items() if plot})
            if settings:
                fit = self._adapt_model(fit, self._screen_rows(rows, settings, model), settings, model)
        if fit.missing_count:
            self._diagnostics.append(_READINGS_NEEDED(plant_count=fit.plant_count, missing_count=fit.missing_count))
        unused = {reading.id: self._unused[reading.id] for reading in readings if reading.id in self._unused}
        return replace(fit, unused=unused, diagnostics=tuple(self._diagnostics))

    def _reject_other_surveys(
        self, readings: Sequence[PlantReading], scenes: dict[str, Scene], survey_ids: Sequence[str]
    ) -> None:
        for reading in readings:
            if reading.survey not in scenes:
                self._unused[reading.id] = f"there is no survey {reading.survey!r} with reflectance"
            elif reading.survey not in survey_ids:
                self._unused[reading.id] = (
                    f"{reading.survey} has another camera or calibration than {survey_ids[0]}, whose readings are "
                    "used; add it to a project of its own"
                )

    def _load_base_model(self, scene: Scene) -> Model:
        if self._base_model:
            return Model.load(self._base_model)
        if scene.metadata.close_range and detect_trait(self._target) == "anthocyanin":
            return Model.load("leaf-anthocyanin")
        return Model(select_starter(scene.bands, close_range=scene.metadata.close_range))

    def _extract_rows(
        self, readings: Sequence[PlantReading], surveys: Sequence[SeasonSurvey], model: Model
    ) -> tuple[list[_Row], TableSettings | None]:
        """Return the samples in the order of their first readings, and the settings of the first survey's."""
        map_options = self._map_options
        card = model.card
        options = ExtractOptions(
            mask=map_options.mask or card.mask,
            texture=card.inputs.texture,
            support=map_options.support,
            gsd=map_options.gsd or (card.pixel_size if card.inputs.texture else None),
            corrects_shade=map_options.shade != "none",
            exclude_weeds=map_options.weeds == "auto",
            exclude_cloud_shadow=map_options.cloud_shadow == "auto",
            gps_error=self._gps_error,
        )
        readings_by_id = {reading.id: reading for reading in readings}
        rows = []
        settings = None
        for survey in surveys:
            if survey_readings := [reading for reading in readings if reading.survey == survey.id]:
                result = extract_survey(survey_readings, survey, options, self._output_directory)
                settings = settings or (result.settings if result.samples else None)
                self._unused |= result.reasons
                self._diagnostics += [_SURVEY_NOTE(survey_id=survey.id, message=note) for note in result.notes]
                for sample in result.samples:
                    rows.append(_Row(sample, survey.id, tuple(map(readings_by_id.__getitem__, sample.reading_ids))))
        order = {reading_id: index for index, reading_id in enumerate(readings_by_id)}
        return sorted(rows, key=lambda row: min(order[reading.id] for reading in row.readings)), settings

    def _screen_rows(self, rows: list[_Row], settings: TableSettings, model: Model) -> list[_Row]:
        """Return `rows` without the readings that are mistyped, or for whose plant `model` has no estimate."""
        features = model.card.inputs.compute_features(compute_model_channels(self._build_table(rows, settings), model))
        candidates = []
        for row, estimate in zip(rows, model.predict(features).tolist(), strict=True):
            for reading in row.readings:
                if reason := describe_value_error(reading.values, self._target):
                    self._unused[reading.id] = reason
                elif not np.isfinite(estimate):
                    self._unused[reading.id] = "a band of its plant has no data"
                else:
                    candidates.append((reading, estimate))
        if len(candidates) >= MIN_PLANT_COUNT:
            values = np.array([fmean(reading.values) for reading, _ in candidates])
            estimates = np.array([estimate for _, estimate in candidates])
            survey_codes = np.unique([reading.survey for reading, _ in candidates], return_inverse=True)[1]
            for index in find_gross_errors(estimates, values, survey_codes):
                self._reject_outlier(candidates[index][0])
        rows = [row._replace(readings=tuple(r for r in row.readings if r.id not in self._unused)) for row in rows]
        return [row for row in rows if row.readings]

    def _reject_outlier(self, reading: PlantReading) -> None:
        self._unused[reading.id] = (
            f"{fmean(reading.values):.3g} is far off the trend of the other readings; check the value and its plant"
        )

    def _build_table(self, rows: Sequence[_Row], settings: TableSettings) -> SampleTable:
        measured_names = list(dict.fromkeys(name for row in rows for name in row.sample.cells))
        cells = [
            [
                row.sample.plant_key,
                f"{fmean(value for reading in row.readings for value in reading.values):.6g}",
                settings.radiometry,
                *(row.sample.cells.get(name, "") for name in measured_names),
            ]
            for row in rows
        ]
        header = [_PLANT_COLUMN, self._target, RADIOMETRY_COLUMN, *measured_names]
        table = TextTable(self._output_directory / _TABLE_NAME, header, cells, list(range(2, len(rows) + 2)))
        return parse_sample_table(table, settings)

    def _adapt_model(self, fit: SeasonFit, rows: list[_Row], settings: TableSettings, model: Model) -> SeasonFit:
        fit = replace(fit, plant_count=len(rows))
        if len(rows) < MIN_PLANT_COUNT:
            return fit
        table = self._build_table(rows, settings)
        path = table.raw_table.path
        with stage_outputs(path.parent) as temp_directory:
            write_csv(temp_directory / path.name, table.raw_table.header, table.raw_table.rows)
            get_settings_path(temp_directory / path.name).write_text(settings.model_dump_json(indent=1), "utf-8")
        try:
            problem = prepare_adaptation(model, table, self._target, group_column=_PLANT_COLUMN)
        except BandError:
            raise
        except InputError as error:
            self._diagnostics.append(_NOT_FITTED(reason=str(error).removeprefix(f"{path}: ")))
            return fit
        for index in np.setdiff1d(np.arange(len(rows)), problem.rows):
            for reading in rows[index].readings:
                self._reject_outlier(reading)
        content, results = fit_adaptation(problem)
        metrics = results.estimate
        has_skill = metrics.quality != "of no use"
        if not has_skill:
            self._diagnostics.append(_NO_SKILL(r2=metrics.flight_r2))
        return replace(
            fit,
            model=content if has_skill else None,
            plant_count=results.rows,
            unit=results.unit,
            rmse=metrics.rmse,
            history=(*self._compute_history(problem), (results.rows, metrics.rmse)),
            has_plateaued=has_plateaued(problem.data, metrics),
        )

    def _compute_history(self, problem: AdaptationProblem) -> list[tuple[int, float]]:
        path = self._output_directory / _CURVE_CACHE_NAME
        cache = {}
        with suppress(FileNotFoundError, ValidationError):
            cache = _CURVE_CACHE.validate_json(path.read_bytes())
        history = compute_learning_curve(problem.data, cache)
        with stage_outputs(path.parent) as temp_directory:
            (temp_directory / path.name).write_bytes(_CURVE_CACHE.dump_json(cache))
        return history


def _select_comparable_surveys(scenes: dict[str, Scene], readings: Sequence[PlantReading]) -> tuple[str, ...]:
    """Return the ids of the surveys of one camera, calibration and subject that have the most `readings`."""
    groups = defaultdict(list)
    for survey_id, scene in scenes.items():
        bands = tuple(scene.bands[index] for index in scene.valid_band_indices)
        groups[bands, scene.metadata.radiometry, scene.metadata.close_range].append(survey_id)
    return tuple(max(groups.values(), key=lambda ids: sum(reading.survey in ids for reading in readings), default=()))
