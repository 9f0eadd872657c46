"""The model file: an ordinary ONNX graph whose metadata contains the card and a checksum."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from pydantic import ValidationError

from edge_runtime.core.errors import ModelError, prefix_errors
from edge_runtime.core.strict_model import format_validation_error
from edge_runtime.model.card import MAX_FORMAT_VERSION, Card
from edge_runtime.model.scope import Scope

CARD_KEY = "spadmap.card"
CHECKSUM_KEY = "spadmap.sha256"
POSITIONS_KEY = "spadmap.positions"
SCOPE_REVISION_KEY = "spadmap.scope_revision"
MAX_BYTES = 256_000_000

# The checksum is computed with this placeholder in its position, so it does not depend on protobuf's field order.
_CHECKSUM_PLACEHOLDER = b"sha256-of-this-file-goes-here".ljust(64, b"-")
_SCOPE_KEYS = {
    "positions": (POSITIONS_KEY, "a list of [longitude, latitude]"),
    "revision": (SCOPE_REVISION_KEY, "a positive integer"),
}
_ADVICE = "copy it again, or make it again with spadmap-train study"


@dataclass(frozen=True)
class ModelFile:
    """A verified model file: its ONNX graph, its card, and the SHA-256 of the whole file in hexadecimal."""

    graph: onnx.ModelProto
    card: Card
    sha256: str


def serialise_model(graph: onnx.ModelProto, card: Card) -> bytes:
    """Return the bytes of a model file: `graph` with `card` and a checksum in its metadata."""
    model_proto = onnx.ModelProto()
    model_proto.CopyFrom(graph)
    metadata = {CARD_KEY: card.model_dump_json(), CHECKSUM_KEY: _CHECKSUM_PLACEHOLDER.decode()}
    if card.scope and card.scope.positions:
        metadata[POSITIONS_KEY] = json.dumps(card.scope.positions)
    if card.scope:
        metadata[SCOPE_REVISION_KEY] = str(card.scope.revision)
    onnx.helper.set_model_props(model_proto, metadata)
    content = model_proto.SerializeToString()
    return content.replace(_CHECKSUM_PLACEHOLDER, hashlib.sha256(content).hexdigest().encode())


def deserialise_model(content: bytes) -> ModelFile:
    """Parse the bytes of a model file. Raise ModelError if `content` is too large, damaged or of a newer format."""
    if len(content) > MAX_BYTES:
        raise ModelError(f"the model is over the limit of {MAX_BYTES // 10**6} MB")
    try:
        graph = onnx.load_model_from_string(content)
    except DecodeError:
        raise ModelError(f"the model is damaged or is not an ONNX file; {_ADVICE}") from None
    metadata = {entry.key: entry.value for entry in graph.metadata_props}
    if CARD_KEY not in metadata or not isinstance(metadata.get(CHECKSUM_KEY), str):
        raise ModelError(f"the model has no spadmap card, so it is damaged or came from another program; {_ADVICE}")
    checksum = metadata[CHECKSUM_KEY]
    if not _is_checksum_valid(content, checksum):
        raise ModelError(f"the model is damaged: its checksum does not match its content; {_ADVICE}")
    card = _complete_scope(_parse_card(metadata[CARD_KEY]), metadata)
    return ModelFile(graph, card, hashlib.sha256(content).hexdigest())


def read_model_file(path: Path) -> ModelFile:
    """Read and verify the model file at `path`. Errors name the path."""
    with prefix_errors(path), path.open("rb") as file:
        return deserialise_model(file.read(min(path.stat().st_size, MAX_BYTES + 1)))


def _is_checksum_valid(content: bytes, checksum: str) -> bool:
    if len(checksum) != len(_CHECKSUM_PLACEHOLDER):
        return False
    return hashlib.sha256(content.replace(checksum.encode(), _CHECKSUM_PLACEHOLDER)).hexdigest() == checksum


def _complete_scope(card: Card, metadata: dict[str, str]) -> Card:
    """Return `card` with the fields of its scope that are stored beside it."""
    scope = card.scope
    for name, (key, expected) in _SCOPE_KEYS.items():
        if scope and metadata.get(key):
            try:
                scope = Scope.model_validate(dict(scope) | {name: json.loads(metadata[key])})
            except ValueError, RecursionError:
                raise ModelError(f"the model's {key} is not {expected}; {_ADVICE}") from None
    return card.model_copy(update={"scope": scope})


def _parse_card(text: str) -> Card:
    try:
        return Card.model_validate_json(text)
    except ValidationError as error:
        if any(detail["loc"] == ("format",) for detail in error.errors()):
            format_version = json.loads(text)["format"]
            raise ModelError(
                f"the model has format {format_version} and this release reads up to {MAX_FORMAT_VERSION}; "
                "upgrade spadmap"
            ) from None
        raise ModelError(f"the model's card is not valid: {format_validation_error(error)}") from None
