"""The models that a device holds: the deployed ones, the profile's, and the profile's last one that worked."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Literal

from edge_runtime.core.bands import Band, parse_band_list
from edge_runtime.core.error_registry import ErrorRegistry
from edge_runtime.core.errors import BandError, ModelError, SpadmapError
from edge_runtime.features.feature_set import ImageChannels
from edge_runtime.model.applicability import InputConditions
from edge_runtime.model.card import Card
from edge_runtime.model.file import read_model_file
from edge_runtime.model.model import Model
from edge_runtime.model.scope import Bounds
from edge_runtime.mqtt.control import MAX_LISTED_MODEL_COUNT, ModelStatus
from edge_runtime.sensors.cameras.registry import complete_bands, get_camera_bands
from edge_runtime.sensors.options import InputOptions
from edge_runtime.service.model_selection import get_field_bounds, rank_models
from edge_runtime.service.model_store import ModelStore
from edge_runtime.service.profile import Profile
from edge_runtime.service.state_store import StateStore

log = logging.getLogger(__name__)

STARTER_KEY = ""  # in place of a SHA-256: the starter that fits each input
SHORT_HASH_LENGTH = 12
_LOADED_MODEL_COUNT = 3
_MAX_BAND_SET_COUNT = 4  # of the latest cameras


def describe_band_mismatch(card: Card, band_sets: Sequence[Sequence[Band]]) -> str | None:
    """Return why the model's inputs cannot be computed from any of `band_sets`. None if they can, or none is given."""
    errors = []
    for bands in band_sets:
        try:
            ImageChannels(card.inputs, bands)
        except SpadmapError as error:
            errors.append(str(error))
        else:
            return None
    return errors[0] if errors else None


def read_deployed_cards(store: ModelStore) -> tuple[dict[str, Card], list[str]]:
    """Return the cards of the intact deployed models by SHA-256, newest first, and a warning for each damaged file."""
    cards = {}
    warnings = [store.index_error] if store.index_error else []
    for sha256 in dict.fromkeys(reversed(store.index.deployed)):
        try:
            cards[sha256] = read_model_file(store.get_model_path(sha256)).card
        except SpadmapError, OSError:
            warnings.append(f"the deployed model {sha256[:SHORT_HASH_LENGTH]} is damaged, and unused; deploy it again")
    return cards, warnings


class ModelSet:
    """The held models, by SHA-256. Construction raises if the profile's model cannot be loaded.

    Attributes
    ----------
    deployed_cards : dict of str to Card
        The intact deployed models, newest first.
    statuses : tuple of ModelStatus
        The newest of all models that the camera's bands suit, in order of precedence.
    usable_count : int
        The number of all such models.
    """

    def __init__(self, profile: Profile, store: ModelStore, state_store: StateStore, errors: ErrorRegistry) -> None:
        self._profile = profile
        self._state_store = state_store
        self._errors = errors
        self.store = store
        self._load_deployed_model = lru_cache(_LOADED_MODEL_COUNT)(self._read_deployed_model)
        self._seen_band_sets = state_store.get_band_sets()
        self._file_signature = profile.model and _read_file_signature(profile.model)
        self._profile_model = self.read_model(profile.model) if profile.model else None
        self._fallback_model: Model | None = None
        if profile.model:
            with suppress(SpadmapError, OSError):  # it is written again below
                self._fallback_model = self.read_model(store.fallback_path)
        self.reload_deployed_cards()
        if self._profile_model and not self._fallback_model:
            self.mark_working(self._profile_model.sha256)

    def read_model(self, path: Path) -> Model:
        """Load the model at `path` with the profile's engine and providers."""
        return Model.load(path, self._profile.map.engine, self._profile.map.provider)

    def _read_deployed_model(self, sha256: str) -> Model:
        return self.read_model(self.store.get_model_path(sha256))

    def reload_deployed_cards(self) -> None:
        """Read the cards of the models that the store lists."""
        self.deployed_cards, warnings = read_deployed_cards(self.store)
        self._errors.update_error("deployed models", "; ".join(warnings))
        self._update_status()

    def refresh_profile_model(self) -> bool:
        """Reload the profile's model if its file has changed and is valid. Return whether it was replaced."""
        path = self._profile.model
        if not path or (signature := _read_file_signature(path)) == self._file_signature:
            return False
        self._file_signature = signature
        try:
            self._profile_model = self.read_model(path)
        except (SpadmapError, OSError) as error:
            self._errors.report_error("model", f"still using the earlier model: {error}")
            return False
        self._errors.clear_error("model")
        if not describe_band_mismatch(self._profile_model.card, self.band_sets):
            log.info("took up the model %s", path)
        self._update_status()
        return True

    @property
    def band_sets(self) -> list[tuple[Band, ...]]:
        """The bands of the latest cameras, and those that the profile states. It may be empty."""
        return [*self._seen_band_sets, *_list_configured_band_sets(self._profile.input)]

    def record_bands(self, bands: Sequence[Band]) -> None:
        """Remember `bands` as those of the latest input."""
        if self._seen_band_sets[:1] != [tuple(bands)]:
            self._seen_band_sets = list(dict.fromkeys([tuple(bands), *self._seen_band_sets]))[:_MAX_BAND_SET_COUNT]
            self._state_store.set_band_sets(self._seen_band_sets)
            self._update_status()

    def mark_working(self, key: str) -> None:
        """Note that the model `key` suits an input. If it is the profile's, keep a copy against a bad replacement."""
        model = self._profile_model
        if not (model and self._profile.model and model.sha256 == key) or key == self._get_fallback_key():
            return
        with suppress(ModelError, OSError):  # the next input tries again
            self.store.write_fallback(self._profile.model, key)
            self._fallback_model = model
            self._update_status()

    def _get_fallback_key(self) -> str | None:
        return self._fallback_model.sha256 if self._fallback_model else None

    def _get_profile_models(self) -> dict[str, Model]:
        return {model.sha256: model for model in (self._profile_model, self._fallback_model) if model}

    def rank_keys(self, track: Sequence[Bounds], conditions: InputConditions) -> list[str]:
        """Return the keys of the models for a flight, the best first. See `rank_models`."""
        profile_keys = list(self._get_profile_models()) or [STARTER_KEY]
        return list(dict.fromkeys([*rank_models(self.deployed_cards, track, conditions), *profile_keys]))

    def is_held(self, key: str) -> bool:
        """Return whether `get_model` can return the model `key`."""
        return key in self.deployed_cards or key in (self._get_profile_models() or [STARTER_KEY])

    def get_card(self, key: str) -> Card | None:
        """Return the card of the held model `key`, or None for `STARTER_KEY`."""
        model = self._get_profile_models().get(key)
        return model.card if model else self.deployed_cards.get(key)

    def get_model(self, key: str) -> Model | None:
        """Return the held model `key`, or None for `STARTER_KEY`."""
        if key == STARTER_KEY:
            return None
        return self._get_profile_models().get(key) or self._load_deployed_model(key)

    def _update_status(self) -> None:
        """Set `statuses`, and report the first model that the camera's bands do not suit."""
        band_sets = self.band_sets
        statuses = []
        mismatches = []
        for sha256, origin, card in self._iter_cards():
            if mismatch := describe_band_mismatch(card, band_sets):
                name = self._profile.model if origin == "profile" else sha256[:SHORT_HASH_LENGTH]
                mismatches.append(f"the model {name} does not suit the camera: {mismatch}")
                continue
            statuses.append(_build_model_status(sha256, origin, card))
            if origin == "profile":
                break
        has_alternative = statuses or not self._profile_model
        prefix = "still using the earlier model, since " if has_alternative else ""
        self._errors.update_error("model bands", mismatches and prefix + mismatches[0])
        self.usable_count = len(statuses)
        self.statuses = tuple(statuses[:MAX_LISTED_MODEL_COUNT])

    def _iter_cards(self) -> Iterator[tuple[str, Literal["deployed", "profile"], Card]]:
        for sha256, card in self.deployed_cards.items():
            yield sha256, "deployed", card
        for sha256, model in self._get_profile_models().items():
            yield sha256, "profile", model.card


def _build_model_status(sha256: str, origin: Literal["deployed", "profile"], card: Card) -> ModelStatus:
    bounds = None
    if fields := get_field_bounds(card):
        west, south, east, north = zip(*fields, strict=True)
        bounds = (min(west), min(south), max(east), max(north))
    unit = "" if card.relative else card.unit
    return ModelStatus(sha256=sha256, origin=origin, target=card.target, unit=unit, bounds=bounds)


def _list_configured_band_sets(options: InputOptions) -> list[tuple[Band, ...]]:
    if options.bands:
        with suppress(BandError):  # opening an input reports it
            return [complete_bands(parse_band_list(options.bands.split(",")), options.camera)]
    return [get_camera_bands(options.camera)] if options.camera else []


def _read_file_signature(path: Path) -> tuple[int, ...] | None:
    try:
        file_stat = path.stat()
    except OSError:
        return None
    # A copy may keep the source's mtime, and on Windows ctime is the time of creation.
    return file_stat.st_ino, file_stat.st_size, file_stat.st_ctime_ns, file_stat.st_mtime_ns
