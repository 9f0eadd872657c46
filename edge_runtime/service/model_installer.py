"""Executes a verified order: tests and installs its model, or rolls one back."""

from collections.abc import Callable
from contextlib import suppress

from edge_runtime.core.errors import InputError, ModelError
from edge_runtime.core.formatting import escape_surrogates
from edge_runtime.deployment.orders import DeploymentRefusedError
from edge_runtime.model.applicability import assess_applicability
from edge_runtime.model.card import Card
from edge_runtime.mqtt.deployment import Order, Outcome
from edge_runtime.service.model_selection import get_field_bounds, is_general, is_superseded
from edge_runtime.service.model_store import PartialModel
from edge_runtime.service.models import SHORT_HASH_LENGTH, ModelSet, describe_band_mismatch
from edge_runtime.service.profile import Profile
from edge_runtime.service.storage import Storage
from edge_runtime.service.warm_up import warm_up_model

MAX_DEPLOYED_COUNT = 100


class ModelInstaller:
    """Changes the deployed models of `models`. `on_change` then returns how many inputs will be mapped again."""

    def __init__(self, profile: Profile, models: ModelSet, storage: Storage, on_change: Callable[[], int]) -> None:
        self._panel_reflectance = profile.input.panel_reflectance
        self._models = models
        self._store = models.store
        self._flight_log = storage.flight_log
        self._on_change = on_change

    def execute_order(self, order: Order, partial_model: PartialModel | None) -> Outcome:
        """Execute `order` and return its outcome, or raise DeploymentRefusedError and change nothing."""
        try:
            outcome = self._install_model(order, partial_model) if partial_model else self._roll_back_model(order)
        except DeploymentRefusedError:
            raise
        except OSError as error:
            raise DeploymentRefusedError(f"cannot store the change: {escape_surrogates(error)}", "storage") from error
        finally:
            with suppress(OSError):  # the next order deletes it
                if partial_model:
                    partial_model.path.unlink(missing_ok=True)
        self._models.reload_deployed_cards()
        if remap_count := self._on_change():
            return outcome.model_copy(update={"message": f"{outcome.message}; inputs to map again: {remap_count}"})
        return outcome

    def _install_model(self, order: Order, partial_model: PartialModel) -> Outcome:
        if not (order.sha256 and partial_model.is_intact()):
            raise DeploymentRefusedError("the content does not have the signed SHA-256; deploy it again", "altered")
        try:
            card = self._test_model(partial_model)
        except Exception as error:  # ONNX Runtime raises its own types
            reason = escape_surrogates(str(error).removeprefix(f"{partial_model.path}: "))
            raise DeploymentRefusedError(f"the model is unsuitable: {reason}", "unsuitable") from error
        deployed = list(self._store.index.deployed)
        if deployed[-1:] != [order.sha256]:
            deployed = self._drop_superseded_model([*deployed, order.sha256], order.sha256, card)
        message = f"the model {order.sha256[:SHORT_HASH_LENGTH]} is in use {_describe_fields(card)}"
        if not self._models.band_sets:
            message += "; the camera is not known yet, so the first capture will check its bands"
        outcome = Outcome(order=order.id, code="done", message=message, sha256=order.sha256)
        self._store.add_model_file(partial_model, order.sha256)
        self._store.commit_index(deployed, outcome)
        return outcome

    def _test_model(self, partial_model: PartialModel) -> Card:
        """Load and run the model, and return its card. Raise if it could not map this device's inputs."""
        model = self._models.read_model(partial_model.path)
        card = model.card
        if mismatch := describe_band_mismatch(card, self._models.band_sets):
            raise InputError(mismatch)
        if card.estimate.quality == "of no use":
            raise ModelError(f"it is of no use: its held-out R2 was {card.estimate.flight_r2:.2f}")
        for flight in self._flight_log.list_flights(1):
            conditions = flight.setup.apply_panel_option(self._panel_reflectance)
            assess_applicability(card, conditions, typical_value=1)  # raises if the panels conflict
        warm_up_model(model)
        return card

    def _drop_superseded_model(self, deployed: list[str], new_sha256: str, new_card: Card) -> list[str]:
        """Return `deployed`, less the oldest entry that a later one supersedes if it exceeds `MAX_DEPLOYED_COUNT`."""
        if len(deployed) <= MAX_DEPLOYED_COUNT:
            return deployed
        cards = self._models.deployed_cards | {new_sha256: new_card}
        for index, sha256 in enumerate(deployed):
            newer_cards = (cards[other] for other in deployed[index + 1 :] if other in cards)
            if sha256 not in cards or any(is_superseded(cards[sha256], newer) for newer in newer_cards):
                return deployed[:index] + deployed[index + 1 :]
        raise DeploymentRefusedError(
            f"it holds models of {MAX_DEPLOYED_COUNT} fields; remove one with spadmap deploy MODEL --rollback",
            "storage",
        )

    def _roll_back_model(self, order: Order) -> Outcome:
        deployed = self._store.index.deployed
        if order.sha256 and order.sha256 not in deployed:
            raise DeploymentRefusedError(f"it has no deployed model {order.sha256[:SHORT_HASH_LENGTH]}", "not-held")
        if not deployed:
            raise DeploymentRefusedError("it has no deployed model to roll back", "not-held")
        sha256 = order.sha256 or deployed[-1]
        remaining = [other for other in deployed if other != sha256] if order.sha256 else deployed[:-1]
        newest = f"the newest is {remaining[-1][:SHORT_HASH_LENGTH]}" if remaining else "the profile's is in use"
        message = f"the model {sha256[:SHORT_HASH_LENGTH]} is rolled back, and {newest}"
        outcome = Outcome(order=order.id, code="done", message=message, sha256=sha256)
        self._store.commit_index(remaining, outcome, withdrawn=[sha256])
        return outcome


def _describe_fields(card: Card) -> str:
    if is_general(card):
        return "for every field that has no model of its own"
    (west, south, east, north), *other_fields = get_field_bounds(card)
    others = f" and {len(other_fields)} more" if other_fields else ""
    return f"for the field at {(south + north) / 2:.4f}, {(west + east) / 2:.4f}{others}"
