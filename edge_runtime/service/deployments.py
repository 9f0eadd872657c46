"""The device's side of a deployment. The MQTT thread verifies and receives, and the mapping thread installs."""

import logging
import secrets
import shutil
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from pydantic import ValidationError

from edge_runtime.core.clock import Clock
from edge_runtime.core.error_registry import ErrorRegistry
from edge_runtime.core.strict_model import format_validation_error
from edge_runtime.deployment.keys import parse_public_key
from edge_runtime.deployment.orders import DeploymentRefusedError, verify_order
from edge_runtime.mqtt.deployment import ChunkAddress, Order, Outcome, Query, Report
from edge_runtime.service.model_store import MAX_OUTCOME_COUNT, ModelStore, PartialModel
from edge_runtime.service.profile import Profile
from edge_runtime.service.storage import RESERVE_BYTES

log = logging.getLogger(__name__)

CHALLENGE_LIFETIME_SECONDS = 600  # the default timeout of a sender, which signs the next challenge if it still runs
_CHALLENGE_BYTES = 16
_MAX_MESSAGE_LENGTH = 400  # characters

OrderExecutor = Callable[[Order, PartialModel | None], Outcome]


@dataclass
class _ActiveOrder:
    order: Order
    partial_model: PartialModel | None  # None for a rollback
    is_executing: bool = False

    @property
    def received_bytes(self) -> int:
        return self.partial_model.size if self.partial_model else 0

    @property
    def is_complete(self) -> bool:
        return not self.partial_model or self.received_bytes >= self.order.size


class DeploymentHandler:
    """Accepts one signed order at a time, and stores its model's chunks.

    An order must be signed for the current challenge, which is random and is replaced by each accepted order and by
    each start. The protection against replay therefore depends on no stored state and not on the time of day. The
    challenge also expires, so that an order which was recorded and never delivered cannot be delivered days later.
    """

    def __init__(
        self, profile: Profile, store: ModelStore, errors: ErrorRegistry, clock: Clock = time.monotonic
    ) -> None:
        self._clock = clock
        self._profile = profile
        self._store = store
        self._errors = errors
        self._public_keys = [parse_public_key(key) for key in profile.deploy.keys]
        self._lock = threading.Lock()
        self._replace_challenge()
        self._token: str | None = None
        self._active: _ActiveOrder | None = None
        self._refusals: list[Outcome] = []
        self._completions = store.index.outcomes  # stored, so that a restart repeats no rollback
        self._is_report_due = False
        self._has_new_chunk = False

    def _replace_challenge(self) -> None:
        self._challenge = secrets.token_hex(_CHALLENGE_BYTES)
        self._challenge_expires_at = self._clock() + CHALLENGE_LIFETIME_SECONDS

    def _get_current_challenge(self) -> str:
        if self._clock() >= self._challenge_expires_at:
            self._replace_challenge()
        return self._challenge

    def handle_query(self, query: Query) -> None:
        """Schedule a report that answers `query`."""
        with self._lock:
            self._token = query.token
            self._is_report_due = True

    def handle_order(self, payload: bytes) -> None:
        """Start the order in `payload` if it is authentic and its model fits, or else report why not."""
        try:
            order = Order.model_validate_json(payload)
        except ValidationError as error:
            reason = format_validation_error(error)
            self._errors.report_error("deployment", f"refused a deployment: the order is not valid: {reason}")
            return
        with self._lock:
            self._is_report_due = True
            if self._active and (self._active.order == order or self._active.is_executing):
                return  # a sender repeats an order that the reports do not show
            try:
                verify_order(order, self._public_keys, self._profile.device, self._get_current_challenge())
            except DeploymentRefusedError as error:
                # An expired challenge ends no order: after a restart, an honest sender signs the new one.
                is_current = self._active and self._active.order.id == order.id
                self._refuse_order(order, error, is_final=error.code != "replayed" and not is_current)
                return
            self._replace_challenge()
            self._errors.clear_error("deployment")
            try:
                self._start_order(order)
            except DeploymentRefusedError as error:
                self._refuse_order(order, error)
            except OSError as error:
                self._refuse_order(order, DeploymentRefusedError(f"cannot store the model: {error}", "storage"))

    def _start_order(self, order: Order) -> None:
        max_megabytes = self._profile.deploy.max_model_mb
        if order.size > max_megabytes * 1e6:
            raise DeploymentRefusedError(
                f"the model has {order.size / 1e6:.3g} MB, over deploy.max_model_mb = {max_megabytes:g}", "oversized"
            )
        if order.size and shutil.disk_usage(self._store.directory).free < order.size + RESERVE_BYTES:
            raise DeploymentRefusedError(f"the disk has no room for {order.size / 1e6:.3g} MB", "storage")
        if self._active and self._active.order.id != order.id:
            self._record_refusal(self._active.order, DeploymentRefusedError("a later order came", "superseded"))
        self._active = None
        is_upload = order.action == "deploy"
        partial_model = PartialModel(self._store.directory, order.sha256 or "none") if is_upload else None
        self._active = _ActiveOrder(order, partial_model)

    def handle_chunk(self, address: ChunkAddress, chunk: bytes) -> None:
        """Store `chunk` if it is the next one of the active order. Bytes beyond the signed size are dropped."""
        with self._lock:
            active = self._active
            if not (active and active.partial_model) or active.is_complete:
                return
            if address != (active.order.id, active.received_bytes):
                return
            self._has_new_chunk = True
            try:
                active.partial_model.append_chunk(chunk[: active.order.size - active.received_bytes])
            except OSError as error:
                self._active = None
                self._refuse_order(active.order, DeploymentRefusedError(f"cannot store the model: {error}", "storage"))

    def poll_report(self) -> Report | None:
        """Return a report if one is due. One that only answers chunks omits the outcomes, to save bandwidth."""
        with self._lock:
            if not (self._is_report_due or self._has_new_chunk):
                return None
            outcomes = (*self._completions, *self._refusals) if self._is_report_due else ()
            self._is_report_due = False
            self._has_new_chunk = False
            return Report(
                challenge=self._get_current_challenge(),
                token=self._token,
                order=self._active.order.id if self._active else None,
                received=self._active.received_bytes if self._active else 0,
                outcomes=outcomes,
            )

    def execute_complete_order(self, execute: OrderExecutor) -> None:
        """Call `execute` on the active order if all of it has arrived. Call this from the mapping thread."""
        with self._lock:
            active = self._active
            if not (active and active.is_complete):
                return
            active.is_executing = True
        refusal = None
        try:
            outcome = execute(active.order, active.partial_model)
        except DeploymentRefusedError as error:
            refusal = error
        with self._lock:
            self._active = None
            self._is_report_due = True
            if refusal:
                self._refuse_order(active.order, refusal)
                return
            self._completions = (*self._completions, outcome)[-MAX_OUTCOME_COUNT:]
            log.info("%s", outcome.message)

    def _refuse_order(self, order: Order, error: DeploymentRefusedError, *, is_final: bool = True) -> None:
        self._errors.report_error("deployment", f"refused a deployment ({error.code}): {error}")
        if is_final:
            self._record_refusal(order, error)

    def _record_refusal(self, order: Order, error: DeploymentRefusedError) -> None:
        outcome = Outcome(order=order.id, code=error.code, message=str(error)[:_MAX_MESSAGE_LENGTH])
        self._is_report_due = True
        self._refusals = [*self._refusals, outcome][-MAX_OUTCOME_COUNT:]
