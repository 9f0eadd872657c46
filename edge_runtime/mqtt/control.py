"""The JSON control messages that synchronise a device and its receivers."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from edge_runtime.core.strict_model import StrictModel
from edge_runtime.mapping.summary import ID_PATTERN

MAX_REQUESTED_MAPS = 10
MAX_LIST_LENGTH = 50
MAX_REPLACED_COUNT = 8
MAX_HOST_LENGTH = 64
MAX_LISTED_MODEL_COUNT = 10
MAX_CONTROL_BYTES = 6000  # the largest control message that is parsed

Detail = Literal["coarse", "full"]
Identifier = Annotated[str, Field(pattern=ID_PATTERN)]
PositiveSafeInt = Annotated[int, Field(ge=1, lt=2**53)]


class ControlMessage(StrictModel):
    """The base of all control messages."""

    model_config = ConfigDict(extra="ignore")  # later releases may add keys


class Serial(ControlMessage):
    """A map's sequence number on its device. Numbers restart, under a new `outbox`, if the state is deleted."""

    outbox: Identifier
    sequence: PositiveSafeInt
    replaces: Identifier | None = Field(default=None, description="the id of the previous map of the same input")
    also_replaces: Annotated[tuple[Identifier, ...], Field(max_length=MAX_REPLACED_COUNT)] | None = Field(
        default=None, description="the ids of still earlier maps of that input"
    )

    @property
    def replaced_ids(self) -> tuple[str, ...]:
        """The ids of all earlier maps of the same input, newest first."""
        return tuple(filter(None, (self.replaces, *(self.also_replaces or ()))))


class ModelStatus(ControlMessage):
    """A model that a device holds."""

    sha256: str
    origin: Literal["deployed", "profile"]
    target: str
    unit: str = Field(description="empty if the model only ranks")
    bounds: tuple[float, float, float, float] | None = Field(
        default=None, description="west, south, east and north of its readings, in degrees"
    )


class CaptureStatus(ControlMessage):
    """The latest input that a device has mapped."""

    name: str
    captured_at: datetime | None = None


class PanelStatus(ControlMessage):
    """Whether a panel calibrated a device's latest input, and the device's latest panel capture."""

    state: Literal["used", "ready", "missing", "not needed"] = Field(description="ready: held, for later captures")
    name: str | None = None
    captured_at: datetime | None = None


class Status(ControlMessage):
    """A device's state and queues. Only `state` is set in the will, and by a one-off `map`.

    Attributes
    ----------
    outbox : str or None
        The id of the device's outbox, within which sequence numbers are unique.
    held : tuple of (int, int)
        The oldest ranges of sequence numbers of the maps that the device still stores.
    receiver : str or None
        The name of the receiver whose receipt counts as delivery. If None, any receiver's does.
    undelivered : int
        The number of maps that have not been delivered.
    set_aside : int
        The number of inputs that were quarantined.
    disk_used, disk_budget : int
        The storage in use and its limit, in bytes.
    """

    state: Literal["online", "paused", "stopped", "offline"] = Field(
        description="paused: sending, but taking nothing in"
    )
    outbox: Identifier | None = None
    held: tuple[tuple[PositiveSafeInt, PositiveSafeInt], ...] = Field(
        default=(), max_length=MAX_LIST_LENGTH, description="ranges, ends included"
    )
    receiver: Identifier | None = None
    awaiting: tuple[PositiveSafeInt, ...] = Field(
        default=(), max_length=MAX_LIST_LENGTH, description="the oldest maps with no receipt"
    )
    coarse_only: tuple[PositiveSafeInt, ...] = Field(
        default=(), max_length=MAX_LIST_LENGTH, description="the oldest maps whose full detail should use an idle link"
    )
    detail: Detail | None = Field(default=None, description="what the receiver must have for a map to be delivered")
    undelivered: int = 0
    backlog: int = Field(default=0, description="messages that the broker has yet to take")
    sending: PositiveSafeInt | None = Field(default=None, description="the oldest map with tiles yet to go")
    waiting: int = Field(default=0, description="captures yet to be mapped")
    set_aside: int = 0
    disk_used: int = Field(default=0, description="bytes")
    disk_budget: int = 0
    model_sha256: str | None = None
    problems: tuple[str, ...] = ()
    version: str | None = Field(default=None, description="of spadmap")
    host: str | None = None
    models: tuple[ModelStatus, ...] = Field(default=(), max_length=MAX_LIST_LENGTH, description="the newest first")
    model_count: int = 0
    last_capture: CaptureStatus | None = None
    panel: PanelStatus | None = None
    remapping: int = Field(default=0, description="inputs yet to be mapped again with another model")
    unconfirmed: int = Field(default=0, description="held maps that no receiver has confirmed")
    ended_sequence: PositiveSafeInt | None = Field(
        default=None, description="all maps up to this number are of flights that have ended"
    )
    name_conflict: tuple[str, ...] = Field(
        default=(), max_length=MAX_LIST_LENGTH, description="the hosts of all devices that use this name at once"
    )

    @property
    def is_running(self) -> bool:
        """Whether the device is connected, and answers requests."""
        return self.state in ("online", "paused")


class Instance(ControlMessage):
    """Identifies the process that uses a device's name, so that a second one is detected."""

    id: Identifier = Field(description="random, and new at each start")
    host: str = Field(max_length=MAX_HOST_LENGTH)
    outbox: Identifier = Field(description="its name at the start")


class Receipt(ControlMessage):
    """A receiver's confirmation that it has completely stored the maps `sequences` of `outbox`, in `detail`."""

    receiver: Identifier
    outbox: Identifier
    sequences: tuple[PositiveSafeInt, ...] = Field(max_length=MAX_LIST_LENGTH)
    detail: Detail = "full"


class Inventory(ControlMessage):
    """The tiles that a receiver has of one copy of a map."""

    id: Identifier
    level: int
    columns: PositiveSafeInt
    bits: str = Field(description="a bit for each tile, row by row and highest first, in zlib and then base64")


class Request(ControlMessage):
    """A request to resend maps, by sequence number or by id. Without `detail`, the device's setting applies."""

    sequences: tuple[PositiveSafeInt, ...] = Field(default=(), max_length=MAX_REQUESTED_MAPS)
    ids: tuple[Identifier, ...] = Field(default=(), max_length=MAX_REQUESTED_MAPS)
    detail: Detail | None = None
    has: tuple[Inventory, ...] = Field(
        default=(), max_length=MAX_REQUESTED_MAPS, description="these tiles are left out"
    )


class Ping(ControlMessage):
    """A flow control probe among the tiles. `count` is the number of messages that were sent before it."""

    sender: Identifier
    count: PositiveSafeInt
    ids: tuple[Identifier, ...] = Field(
        default=(), max_length=MAX_LIST_LENGTH, description="maps that should be here in full"
    )


class Pong(ControlMessage):
    """A receiver's reply to a ping."""

    receiver: Identifier
    sender: Identifier
    count: PositiveSafeInt
    lacking: tuple[Identifier, ...] = Field(default=(), max_length=MAX_LIST_LENGTH, description="of the ping's `ids`")
