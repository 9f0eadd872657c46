"""Stores imagery and finished maps as surveys."""

import datetime
import itertools
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from edge_runtime.core.errors import InputError
from edge_runtime.core.progress import track_progress
from edge_runtime.core.scene import Grid, Scene
from edge_runtime.io.outputs import replace_file, sync_directory
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mapping.verdict import ID_DIGEST_LENGTH
from edge_runtime.sensors.options import InputOptions
from edge_runtime.sensors.reflectance_file import write_reflectance
from edge_runtime.zones.leaf_table import read_leaf_zones
from edge_runtime.zones.zone_tables import MAX_MAP_COUNT
from spadmap.project.digests import compute_digest, compute_file_digest
from spadmap.project.intake.calibration import REMEMBERED_OPTIONS, open_with_remembered_options
from spadmap.project.intake.placement import align_raster
from spadmap.project.intake.recognition import RecognisedInput, recognise_images
from spadmap.project.layout import RECORD_NAME, Layout, sync_file
from spadmap.project.results import AddedInput
from spadmap.project.settings import ImageType, SurveySettings, change_settings, read_settings
from spadmap.project.survey_records import SurveyRecord, read_survey_records

_DEGREES_PER_HOUR = 15
_MAX_NAME_LENGTH = 60  # characters of a survey's id
_WINDOWS_DEVICE_NAME = re.compile(r"con|prn|aux|nul|com\d|lpt\d", re.IGNORECASE)
# A field map is named by the id of its first capture's map, whose digest depends on the model.
_MAP_ID_DIGEST = re.compile(rf"-[0-9a-f]{{{ID_DIGEST_LENGTH}}}$")
_DESCRIPTIONS = {"card": "raw captures", "mosaic": "a mosaic", "scan": "a scan", "map": "a finished map"}


class _FileDigests(dict[Path, str]):
    """The digest of each file, computed on first use."""

    def __missing__(self, path: Path) -> str:
        self[path] = compute_file_digest(path) or ""
        return self[path]


def add_images(
    layout: Layout, images: RecognisedInput, image_type: ImageType, given_options: Mapping[str, Any]
) -> AddedInput:
    """Calibrate `images`, and store each of their scenes as a survey. The caller holds the lock "add".

    Files that the project has already are calibrated again only if `given_options` differ from their survey's.
    """
    digests = _FileDigests()
    files = track_progress(images.files, len(images.files), "reading files")
    input_digest = compute_digest(sorted(digests[path] for path in files))
    surveys, _ = read_survey_records(layout)
    known_surveys = [survey for survey in surveys if survey.input_digest == input_digest]
    settings = read_settings(layout.settings)
    defaults = settings.inputs.get(image_type, InputOptions())
    if known_surveys:  # their own options, which the user may have edited since
        survey_settings = settings.surveys.get(known_surveys[0].id)
        defaults = survey_settings.inputs if survey_settings else InputOptions(**known_surveys[0].options)
    remembered = defaults.model_dump(mode="json", exclude_defaults=True)
    if known_surveys and all(_is_stored(layout, survey, remembered | dict(given_options)) for survey in known_surveys):
        for survey in known_surveys:
            _store_survey_settings(layout, survey, images.paths)
        return _describe_surveys(images, known_surveys, is_new=False)
    scenes, options = open_with_remembered_options(images, given_options, remembered)
    results = [_add_scene(layout, scene, images, options, digests, input_digest) for scene in scenes]
    if new_defaults := {name: value for name, value in given_options.items() if name in REMEMBERED_OPTIONS}:
        if "light" not in options:
            new_defaults["light"] = None
        with layout.lock("edit"):
            change_settings(layout.settings, {"inputs": {image_type: new_defaults}})
    is_new = any(is_written for _, is_written in results)
    return _describe_surveys(images, [survey for survey, _ in results], is_new=is_new)


def recalibrate_survey(layout: Layout, survey: SurveyRecord, settings: SurveySettings) -> None:
    """Store `survey` again from its source, with the options of `settings`."""
    with layout.lock("add"):
        if not survey.has_reflectance:
            settings.inputs.reject_options("a finished map", *InputOptions.model_fields)
            add_map(layout, settings.source[0])
            return
        images = recognise_images(settings.source, settings.inputs, layout)
        options = settings.inputs.model_dump(mode="json", exclude_defaults=True)
        scenes, _ = open_with_remembered_options(images, options, {})
        digests = _FileDigests()
        for scene in scenes:
            if {digests[path] for path in scene.files} >= set(survey.file_digests):
                _add_scene(layout, scene, images, options, digests, survey.input_digest)
                return
    raise InputError(f"{settings.source[0]} holds other files than when it was added; add {survey.source} again")


def _is_stored(layout: Layout, survey: SurveyRecord, options: Mapping[str, Any]) -> bool:
    """Return whether the raster of `survey` exists, and was calibrated with `options`."""
    return survey.options == _omit_threads(options) and survey.get_raster_path(layout).exists()


def _omit_threads(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name != "threads"}


def _add_scene(
    layout: Layout,
    scene: Scene,
    images: RecognisedInput,
    options: Mapping[str, Any],
    digests: _FileDigests,
    input_digest: str,
) -> tuple[SurveyRecord, bool]:
    """Store `scene` unless the project has it. Return its survey, and whether anything was written."""
    metadata = scene.metadata
    survey = SurveyRecord(
        sequence=0,
        kind="leaves" if metadata.close_range else "field",
        input_type=cast("ImageType", images.input_type),
        source=metadata.source,
        options=_omit_threads(options),
        input_digest=input_digest,
        file_digests=tuple(sorted({digests[path] for path in scene.files})),
        **_locate_survey(metadata.captured_at, scene.grid, options.get("date")),
    )
    surveys, _ = read_survey_records(layout)
    own_digests = set(survey.file_digests)
    replaced = None
    for other in surveys:
        other_digests = set(other.file_digests)
        is_same = own_digests == other_digests and survey.options == other.options
        if (is_same or own_digests < other_digests) and other.get_raster_path(layout).exists():
            return other, False
        if own_digests >= other_digests:  # the same files with other options, or a card that was copied in part
            replaced = other
    threads = options.get("threads")
    return _store_survey(
        layout, survey, replaced, images.paths, lambda path: write_reflectance(scene, path, threads, keeps_source=True)
    ), True


def add_map(layout: Layout, path: Path) -> AddedInput:
    """Store the finished map `path` as a survey. It replaces an earlier map of the same flight."""
    map_file = MapFile.open(path)
    digest = _FileDigests()[path]
    survey = SurveyRecord(
        sequence=0,
        kind="field" if read_leaf_zones(map_file) is None else "leaves",
        input_type="map",
        source=path.stem,
        options={},
        input_digest=digest,
        file_digests=(digest,),
        **_locate_survey(map_file.summary.captured_at, map_file.grid, None),
    )
    maps = [other for other in read_survey_records(layout)[0] if not other.has_reflectance]
    recognised = RecognisedInput("map", (path,))
    for other in maps:
        if other.input_digest == digest and other.get_raster_path(layout).exists():
            return _describe_surveys(recognised, [other], is_new=False)
    same_maps = (other for other in maps if other.input_digest == digest or _is_same_flight(other, survey))
    survey = _store_survey(layout, survey, next(same_maps, None), [path], lambda target: shutil.copyfile(path, target))
    return _describe_surveys(recognised, [survey], is_new=True)


def _is_same_flight(first: SurveyRecord, second: SurveyRecord) -> bool:
    """Return whether two finished maps are of one flight, which has since grown or been mapped with another model."""
    if first.captured_at and first.bounds and (first.captured_at, first.bounds) == (second.captured_at, second.bounds):
        return True
    first_name, second_name = (_MAP_ID_DIGEST.sub("", survey.source) for survey in (first, second))
    return first_name.startswith("field-") and first_name == second_name


def _locate_survey(captured_at: datetime.datetime | None, grid: Grid, date_option: str | None) -> dict[str, Any]:
    """Return the time, date and bounds of a `SurveyRecord`. The date is by solar time, since no time zone is known."""
    bounds = tuple(grid.compute_bounds().values()) or None
    offset = datetime.timedelta(hours=bounds[0] / _DEGREES_PER_HOUR if bounds else 0)
    date = date_option or (captured_at and (captured_at.astimezone(datetime.UTC) + offset).date())
    return {"captured_at": captured_at, "date": date, "bounds": bounds}


def _store_survey(
    layout: Layout,
    survey: SurveyRecord,
    replaced: SurveyRecord | None,
    source_paths: Sequence[Path],
    write_raster: Callable[[Path], object],
) -> SurveyRecord:
    """Write and align the raster of `survey`, and move it into the project. A new survey appears by one rename."""
    surveys, _ = read_survey_records(layout)
    if not replaced and sum(other.kind == "field" for other in surveys) >= MAX_MAP_COUNT and survey.kind == "field":
        raise InputError(f"{layout.directory} has {MAX_MAP_COUNT} surveys, which is the limit; start another project")
    sequence = replaced.sequence if replaced else 1 + max((other.sequence for other in surveys), default=0)
    survey_id = replaced.id if replaced else _select_survey_id(layout, survey)
    survey = survey.model_copy(update={"id": survey_id, "sequence": sequence})
    with layout.open_staging_directory("add") as staging_directory:
        staged_path = survey.get_raster_path(Layout(staging_directory))
        staged_path.parent.mkdir(parents=True)
        write_raster(staged_path)
        survey = align_raster(layout, staged_path, survey, surveys)
        record_path = staged_path.with_name(RECORD_NAME)
        record_path.write_text(survey.format_json(), "utf-8")
        for path in (staged_path, record_path):
            sync_file(path)
        directory = layout.get_survey_directory(survey.id)
        with layout.lock("edit"):
            if replaced:
                replace_file(staged_path, directory / staged_path.name)
                replace_file(record_path, directory / RECORD_NAME)
            else:
                change_settings(layout.settings, {"surveys": {survey.id: None}})  # of one that was deleted by hand
                layout.surveys.mkdir(exist_ok=True)
                replace_file(staged_path.parent, directory)
            sync_directory(layout.surveys)
    _store_survey_settings(layout, survey, source_paths)
    return survey


def _store_survey_settings(layout: Layout, survey: SurveyRecord, source_paths: Sequence[Path]) -> None:
    source = [str(path.absolute()) for path in source_paths]
    changes = {"source": source, "inputs": InputOptions.model_validate(survey.options)}
    with layout.lock("edit"):
        change_settings(layout.settings, {"surveys": {survey.id: changes}})


def _select_survey_id(layout: Layout, survey: SurveyRecord) -> str:
    """Return an unused name for a directory on any system: a field survey's date, or else the name of its source."""
    name = re.sub(r"[^\w-]+", "-", survey.source).strip("-")[:_MAX_NAME_LENGTH]
    if survey.date and survey.is_georeferenced_field:
        name = survey.date.isoformat()
    elif not name or name.isdecimal() or _WINDOWS_DEVICE_NAME.fullmatch(name):  # a spreadsheet would turn 007 into 7
        name = f"{survey.input_type}-{name}".rstrip("-")
    used_names = {path.name.casefold() for path in layout.surveys.glob("*")}
    candidates = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate.casefold() not in used_names)


def _describe_surveys(images: RecognisedInput, surveys: Sequence[SurveyRecord], *, is_new: bool) -> AddedInput:
    description = _DESCRIPTIONS[images.input_type]
    if options := ", ".join(f"{name} {value}" for name, value in surveys[0].options.items()):
        description += f" ({options})"
    source = str(images.paths[0]) + (f" and {len(images.paths) - 1} more" if len(images.paths) > 1 else "")
    return AddedInput("survey", source, description, tuple(survey.id for survey in surveys), is_new)
