"""Builders of field models and orders, and a device's deployment code without a broker."""

import hashlib
import secrets
from contextlib import closing, contextmanager

from edge_runtime.core.error_registry import ErrorRegistry
from edge_runtime.deployment.orders import sign_order
from edge_runtime.io.text import read_settings
from edge_runtime.model.file import deserialise_model, serialise_model
from edge_runtime.model.scope import SCOPE_REVISION, SamplingSession, Scope
from edge_runtime.mqtt.deployment import ChunkAddress, Order, Query
from edge_runtime.service.deployments import DeploymentHandler
from edge_runtime.service.model_installer import ModelInstaller
from edge_runtime.service.model_store import ModelStore
from edge_runtime.service.models import ModelSet
from edge_runtime.service.profile import Profile
from edge_runtime.service.storage import Storage
from tests.support.builders import make_identity_model
from tests.support.cameras import FLIGHT_START_TIME, CaptureSpec
from tests.support.clocks import ManualClock

FLIGHT_DAY = FLIGHT_START_TIME.date()


def compute_sha256(content):
    return hashlib.sha256(content).hexdigest()


def convert_to_position(east, north):
    """Return the (longitude, latitude) of a point in metres from the simulated origin."""
    return CaptureSpec(east=east, north=north).position[::-1]


def make_field_scope(east=0, north=0, half_width=20, day=FLIGHT_DAY, **fields):
    """Return the scope of readings at the corners of a square around `east` and `north`, in metres."""
    offsets = (-half_width, half_width)
    positions = [convert_to_position(east + x, north + y) for x in offsets for y in offsets]
    session = SamplingSession(day=day, bounds=(*positions[0], *positions[-1]), readings=20)
    return Scope(occasions=[session], other_day=3, positions=positions, revision=SCOPE_REVISION, **fields)


def make_large_model(size_bytes):
    """Return a model file of a little over `size_bytes`."""
    model_file = deserialise_model(make_identity_model("90 * NDRE"))
    model_file.graph.doc_string = "x" * size_bytes
    return serialise_model(model_file.graph, model_file.card)


class OfflineDevice:
    """The deployment code of a service, to which a test hands messages directly."""

    def __init__(self, profile, storage, errors):
        self.errors = errors
        self.models = ModelSet(profile, ModelStore(storage.models_directory), storage.state_store, errors)
        self.clock = ManualClock()
        self.handler = DeploymentHandler(profile, self.models.store, errors, self.clock)
        self._installer = ModelInstaller(profile, self.models, storage, on_change=lambda: 0)

    @property
    def active_sha256(self):
        return self.models.statuses[0].sha256

    def get_report(self):
        self.handler.handle_query(Query(token="test"))
        return self.handler.poll_report()

    def make_order(self, private_key, content=None, **fields):
        """Return a signed order to deploy the model `content`, or without that to roll back."""
        defaults = {"id": secrets.token_hex(4), "device": "drone", "challenge": self.get_report().challenge}
        if content:
            defaults |= {"action": "deploy", "sha256": compute_sha256(content), "size": len(content)}
        return sign_order(Order(**({"action": "rollback"} | defaults | fields)), private_key)

    def send_order(self, order, content=b""):
        """Hand over `order` and what the device lacks of `content`. Return the order's outcome code, if it has one."""
        self.handler.handle_order(order.model_dump_json().encode())
        offset = self.get_report().received
        self.handler.handle_chunk(ChunkAddress(order.id, offset), content[offset:])
        self.handler.execute_complete_order(self._installer.execute_order)
        return next((outcome.code for outcome in self.get_report().outcomes if outcome.order == order.id), None)


@contextmanager
def open_offline_device(profile_path):
    """Yield the `OfflineDevice` of a profile, as after a start of the service."""
    profile = read_settings(profile_path, Profile)
    errors = ErrorRegistry(quiet=True)
    with closing(Storage(profile, errors)) as storage:
        yield OfflineDevice(profile, storage, errors)
