"""The messages of a model's deployment; see docs/fleet.md."""

import re
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from edge_runtime.mqtt.control import MAX_LIST_LENGTH, ControlMessage, Identifier

QUERY_SUBTOPIC = "deploy/query"
ORDER_SUBTOPIC = "deploy/order"
REPORT_SUBTOPIC = "deploy/report"
CHUNK_FILTER = "deploy/chunk/#"
_CHUNK_SUBTOPIC = re.compile(r"deploy/chunk/([\w-]+)/(\d{1,10})", re.ASCII)

Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
RefusalCode = Literal["unsigned", "replayed", "altered", "oversized", "unsuitable", "not-held", "superseded", "storage"]


class Query(ControlMessage):
    """A request for a report."""

    token: Identifier


class Order(ControlMessage):
    """An instruction to install a model, or to remove one. The signature covers every other field."""

    id: Identifier = Field(description="random, and the same in every order of one run of spadmap deploy")
    device: Identifier
    action: Literal["deploy", "rollback"]
    sha256: Sha256 | None = Field(default=None, description="of the model file; a rollback without it undoes the last")
    size: int = Field(default=0, ge=0, lt=2**53, description="of the model file, in bytes")
    challenge: Identifier = Field(description="from the device's latest report")
    signature: str = Field(default="", description="Ed25519, in base64")


class Outcome(ControlMessage):
    """How an order ended."""

    order: Identifier
    code: Literal["done"] | RefusalCode
    message: str
    sha256: Sha256 | None = Field(default=None, description="of the model that was installed or removed")


class Report(ControlMessage):
    """A device's answer to a query, an order or a chunk."""

    challenge: Identifier = Field(description="random, and valid for one order; a restart replaces it, and it expires")
    token: Identifier | None = Field(default=None, description="of the latest query")
    order: Identifier | None = Field(default=None, description="the id of the order in progress")
    received: int = Field(default=0, ge=0, description="the bytes of that order's model that are stored")
    outcomes: tuple[Outcome, ...] = Field(default=(), max_length=MAX_LIST_LENGTH, description="of the latest orders")


class ChunkAddress(NamedTuple):
    """The order that a chunk belongs to, and the chunk's offset in the model file, in bytes."""

    order_id: str
    offset: int

    @classmethod
    def from_subtopic(cls, subtopic: str) -> ChunkAddress | None:
        """Parse `subtopic`. Return None unless it is a chunk's."""
        match = _CHUNK_SUBTOPIC.fullmatch(subtopic)
        return cls(match[1], int(match[2])) if match else None

    @property
    def subtopic(self) -> str:
        """The chunk's topic under its device."""
        return f"deploy/chunk/{self.order_id}/{self.offset}"
