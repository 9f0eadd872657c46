"""Stores each recognised input in the way that its type needs."""

import shutil
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from edge_runtime.core.errors import InputError, UnusedOptionError
from edge_runtime.core.progress import redirect_progress
from edge_runtime.io.vector.options import VectorOptions
from edge_runtime.model.model import Model
from edge_runtime.sensors.options import InputOptions
from spadmap.project.digests import compute_file_digest
from spadmap.project.intake.reading_tables import add_readings
from spadmap.project.intake.recognition import RecognisedInput, recognise_inputs
from spadmap.project.intake.surveys import add_images, add_map
from spadmap.project.intake.vectors import add_boundary, add_plots
from spadmap.project.layout import Layout, write_atomically
from spadmap.project.options import AddOptions
from spadmap.project.progress import ProgressReporter
from spadmap.project.results import AddedInput
from spadmap.project.settings import read_settings
from spadmap.project.snapshot import Snapshot

_IMAGE_TYPES = ("card", "mosaic", "scan")
# The input types to which each option applies. The others are of `InputOptions`, and apply to imagery.
_OPTION_SCOPES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(VectorOptions.model_fields, ("readings", "plots", "boundary")),
    "radius": ("readings", "plots"),
    "id": ("readings", "plots"),
    "survey": ("readings",),
    "target": ("readings",),
    "gps_error": ("readings",),
    "date": (*_IMAGE_TYPES, "readings"),
}


def add_inputs(
    layout: Layout, inputs: Sequence[Path], options: AddOptions, progress: ProgressReporter
) -> list[AddedInput]:
    """Recognise all `inputs`, and then store one after the other."""
    results: list[AddedInput] = []
    with redirect_progress(progress.report_items) if progress.has_listener else nullcontext():
        recognised = recognise_inputs(inputs, options, options.target or read_settings(layout.settings).target, layout)
        _check_option_scopes(options, recognised)
        for index, item in enumerate(recognised):
            step_name = "reflectance" if item.input_type in _IMAGE_TYPES else item.input_type
            progress.start_step(step_name, None, index, len(recognised))
            new_survey_ids = [name for result in results if result.kind == "survey" for name in result.survey_ids]
            results.append(_add_input(layout, item, options, new_survey_ids))
    progress.finish()
    return results


def _check_option_scopes(options: AddOptions, recognised: Sequence[RecognisedInput]) -> None:
    input_types = {item.input_type for item in recognised}
    for name in options.select_fields(AddOptions).keys() - {"kind", "threads"}:
        if input_types.isdisjoint(_OPTION_SCOPES.get(name, _IMAGE_TYPES)):
            message = f"--{name.replace('_', '-')} does not apply to {' or '.join(sorted(input_types))}; leave it out"
            raise UnusedOptionError(message).with_options(name)


def _add_input(layout: Layout, item: RecognisedInput, options: AddOptions, new_survey_ids: Sequence[str]) -> AddedInput:
    path = item.paths[0]
    match item.input_type:
        case "model":
            return _add_model(layout, path)
        case "boundary":
            return add_boundary(Snapshot.read(layout), path, options)
        case "plots":
            return add_plots(Snapshot.read(layout), path, options)
        case "readings":
            return add_readings(Snapshot.read(layout), path, options, new_survey_ids)
    with layout.lock("add"):
        if item.input_type == "map":
            return add_map(layout, path)
        return add_images(layout, item, item.input_type, options.select_fields(InputOptions))


def _add_model(layout: Layout, path: Path) -> AddedInput:
    """Store the model `path` as the one that maps surveys until readings arrive, and that is then adapted to them."""
    if path.resolve() == layout.model.resolve():
        raise InputError(f"{path} is fitted to this project's readings, so they could not test it; give another model")
    card = Model.load(path).card
    is_new = compute_file_digest(path) != compute_file_digest(layout.base_model)
    with layout.lock("edit"), write_atomically(layout.base_model) as temp_path:
        shutil.copyfile(path, temp_path)
    return AddedInput("model", str(path), f"a model of {card.target}, to start from", is_new=is_new)
