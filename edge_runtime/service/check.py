"""The pre-flight check. It runs the service's start-up code, without changing state or disturbing a running service."""

import math
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from os.path import getmtime
from pathlib import Path
from typing import Literal, NamedTuple

from edge_runtime.core.bands import Band, describe_bands
from edge_runtime.core.error_registry import ErrorRegistry
from edge_runtime.core.errors import DeliveryError, InputError, OutputError, SpadmapError
from edge_runtime.features.feature_set import ImageChannels
from edge_runtime.inputs.loading import load_panel_captures, open_scenes
from edge_runtime.io.outputs import find_existing_directory, stage_outputs
from edge_runtime.mapping.model_loading import load_model
from edge_runtime.mapping.plan import plan_map
from edge_runtime.model.file import ModelFile
from edge_runtime.model.model import Model
from edge_runtime.model.starters import select_starter
from edge_runtime.mqtt.connection import Connection
from edge_runtime.mqtt.topics import MAX_MESSAGE_BYTES, build_device_topic
from edge_runtime.sensors.cameras.registry import get_camera_bands
from edge_runtime.sensors.radiometry.panel import parse_reflectances
from edge_runtime.service.autopilot import Autopilot
from edge_runtime.service.camera import MicaSenseCamera
from edge_runtime.service.directory_watcher import DirectoryWatcher
from edge_runtime.service.model_store import ModelStore
from edge_runtime.service.models import read_deployed_cards
from edge_runtime.service.panels import check_panel_capture
from edge_runtime.service.profile import Profile
from edge_runtime.service.state_inspection import MODELS_DIRECTORY, check_state_directory, inspect_state
from edge_runtime.service.storage import RESERVE_BYTES
from edge_runtime.service.warm_up import warm_up_kernels
from edge_runtime.service.zoning import ZoneTableBuilder

_MAX_CHECKED_IMAGE_COUNT = 20
_MIN_FREE_BYTES = 5 * RESERVE_BYTES
_TEST_PAYLOAD_BYTES = MAX_MESSAGE_BYTES - 300  # leaves space for the topic and the packet header


class CheckResult(NamedTuple):
    """The outcome of one check. The level "warn" marks damage that the service repairs or tolerates."""

    name: str
    level: Literal["ok", "warn", "FAIL"]
    message: str


def run_checks(profile: Profile) -> Iterator[CheckResult]:
    """Yield each check's results as they become known."""
    checks: dict[str, Callable[[Profile], str | list[str]]] = {
        "model": _check_model,
        "deployment": _check_deployment,
        "kernels": _check_kernels,
        "source": _check_source,
        "bands": _check_bands,
        "zones": _check_zones,
        "disk": _check_disk,
        "outbox": _check_outbox,
        "broker": _check_broker,
    }
    if profile.input.panel:
        checks["panel"] = _check_panel
    if profile.mavlink:
        checks["autopilot"] = _check_autopilot
    for name, check in checks.items():
        try:
            result = check(profile)
        except (SpadmapError, OSError) as error:
            yield CheckResult(name, "FAIL", str(error))
            continue
        if isinstance(result, str):
            yield CheckResult(name, "ok", result)
        else:
            yield from (CheckResult(name, "warn", warning) for warning in result)


def _check_kernels(profile: Profile) -> str:
    model = None
    with suppress(SpadmapError, OSError):  # the model's own check reports it
        model = load_model(profile.model, profile.map)
    warm_up_kernels(model, Path(tempfile.gettempdir()))
    return "they compile and run"


def _check_panel(profile: Profile) -> str:
    panel_captures = load_panel_captures(profile.input)
    for panel_capture in panel_captures:
        check_panel_capture(panel_capture, profile.input)
    return ", ".join(panel_capture.name for panel_capture in panel_captures)


def _check_model(profile: Profile) -> str:
    if not profile.model:
        return "none is named, so each input gets the starter that fits it"
    model = load_model(profile.model, profile.map)
    assert model is not None
    card = model.card
    if card.estimate.quality == "of no use":
        raise InputError(f"{profile.model} is of no use: its held-out R2 was {card.estimate.flight_r2:.2f}")
    return card.lineage or f"{card.target} by {card.provenance.method}, RMSE {card.estimate.rmse:.3g}"


def _check_deployment(profile: Profile) -> str | list[str]:
    cards, warnings = read_deployed_cards(ModelStore(profile.state / MODELS_DIRECTORY))
    key_count = len(profile.deploy.keys)
    policy = f"{key_count} keys may deploy" if key_count else "deploy.keys is empty, so none is accepted"
    return warnings or f"{len(cards)} deployed models are held; {policy}"


def _check_source(profile: Profile) -> str:
    if profile.source.micasense:
        band_files = MicaSenseCamera(profile.source.micasense).list_band_files()
        return f"the camera answers, with {len(band_files)} band files"
    if not (profile.source.folder and profile.source.folder.is_dir()):
        raise InputError(f"{profile.source.folder} is not a folder; is the card in?")
    watcher = DirectoryWatcher(profile.source.folder, profile.input, math.inf)
    watcher.scan_jobs()
    if watcher.read_errors:
        raise watcher.read_errors[0]
    return str(profile.source.folder)


def _check_bands(profile: Profile) -> str:
    """Check the model's bands against the latest inputs or, if there are none, against `input.camera`."""
    model = load_model(profile.model, profile.map)
    options = profile.input
    directory = profile.source.folder
    jobs = DirectoryWatcher(directory, options, 0).scan_jobs() if directory and directory.is_dir() else []
    jobs = [job for job in jobs if not job.error]
    image_jobs = sorted((job for job in jobs if job.inputs), key=lambda job: max(map(getmtime, job.file_signatures)))
    camera_band_sets = dict.fromkeys(tuple(job.capture.bands) for job in jobs if job.capture)
    if not (image_jobs or camera_band_sets):
        if not options.camera:
            raise InputError("there is nothing to test them against; put a file in the source, or name input.camera")
        camera_band_sets[tuple(get_camera_bands(options.camera))] = None
    band_descriptions = []
    for job in image_jobs[-_MAX_CHECKED_IMAGE_COUNT:]:
        scene = open_scenes(job.inputs, options)[0]
        plan_map(scene, model, profile.map)
        band_descriptions.append(describe_bands(scene.bands))
    for bands in camera_band_sets:
        _check_camera_bands(bands, model or select_starter(bands, close_range=False), options.panel_reflectance)
    return "; ".join(dict.fromkeys([*band_descriptions, *map(describe_bands, camera_band_sets)]))


def _check_camera_bands(bands: tuple[Band, ...], model: Model | ModelFile, panel_reflectance: str | None) -> None:
    """Raise an error unless `bands` provide the inputs of `model` and match any `panel_reflectance`."""
    ImageChannels(model.card.inputs, bands)
    if panel_reflectance:
        parse_reflectances(panel_reflectance, bands)


def _check_zones(profile: Profile) -> str:
    plots = ZoneTableBuilder(profile.zones).plots
    return f"{len(plots.ids)} plots" if plots else "no plots are named"


def _check_autopilot(profile: Profile) -> str:
    assert profile.mavlink is not None
    errors = ErrorRegistry(quiet=True)
    autopilot = Autopilot(profile.mavlink, errors)
    autopilot.start()
    while not (autopilot.latest_timestamp or errors.messages) and autopilot.is_alive():
        time.sleep(0.1)
    autopilot.stop_event.set()
    autopilot.join()
    if not autopilot.latest_timestamp:
        raise InputError("; ".join(errors.messages) or f"cannot open {profile.mavlink.address}")
    return "it sends its time, position and attitude"


def _check_disk(profile: Profile) -> str:
    check_state_directory(profile.state)
    existing_directory = find_existing_directory(profile.state)
    with stage_outputs(existing_directory):  # raises unless it is writable
        free_bytes = shutil.disk_usage(existing_directory).free
    if free_bytes < _MIN_FREE_BYTES:
        raise OutputError(f"the disk of {profile.state} has only {free_bytes / 1e6:.0f} MB free")
    return f"{free_bytes / 1e6:.0f} MB free, for a budget of {profile.disk_budget_mb:g} MB"


def _check_outbox(profile: Profile) -> str | list[str]:
    """Return the findings that the service would report at its start, if there are any."""
    report = inspect_state(profile)
    return report.format_warnings() or f"{report.map_count} maps are held"


def _check_broker(profile: Profile) -> str:
    # The client id differs from the service's, or the broker would disconnect a running service.
    client_id = f"{profile.mqtt.client_id or f'spadmap-{profile.device}'}-check"
    connection = Connection(profile.mqtt.model_copy(update={"client_id": None}), client_id)
    refusals = list[str | None]()
    # The test message is as large as any other, and is under map/ like the tiles.
    topic = build_device_topic(profile.device, "map/check")
    try:
        connection.subscribe_topics(
            [build_device_topic(profile.device, subtopic) for subtopic in ("receipt", "request", "pong")],
            refusals.append,
        )
        connection.publish_message(topic, bytes(_TEST_PAYLOAD_BYTES), refusals.append)
        while connection.in_flight_count:
            connection.poll_network()
        connection.close()
    finally:
        connection.abort_connection()
    if refusal := next(filter(None, refusals), None):
        raise DeliveryError(f"the broker at {connection.broker} refused a test of the device's topics ({refusal})")
    caveat = "" if connection.can_retain else ", but retains none, so a new subscriber waits for the next status"
    return f"{connection.broker} takes the device's messages{caveat}"
