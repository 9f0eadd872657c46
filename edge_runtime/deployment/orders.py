"""Signs and verifies deployment orders."""

import base64
from collections.abc import Sequence

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from edge_runtime.core.errors import DeliveryError
from edge_runtime.mqtt.deployment import Order, RefusalCode

_SIGNATURE_CONTEXT = "spadmap deployment 1"  # so that a signature made for another purpose is never valid here


class DeploymentRefusedError(DeliveryError):
    """A device refused a deployment, for the reason `code`. Its models are unchanged."""

    def __init__(self, message: str, code: RefusalCode = "unsuitable") -> None:
        super().__init__(message)
        self.code = code


def sign_order(order: Order, private_key: Ed25519PrivateKey) -> Order:
    """Return `order` with a signature of all its other fields."""
    signature = private_key.sign(_encode_signed_fields(order))
    return order.model_copy(update={"signature": base64.b64encode(signature).decode()})


def verify_order(order: Order, public_keys: Sequence[Ed25519PublicKey], device: str, challenge: str) -> None:
    """Raise DeploymentRefusedError unless one of `public_keys` signed `order` for this `device` and `challenge`."""
    if not public_keys:
        raise DeploymentRefusedError(
            "the profile names no deploy.keys; add the line from spadmap deploy --show-key, and restart the service",
            "unsigned",
        )
    if not any(_is_signed_by(order, public_key) for public_key in public_keys):
        raise DeploymentRefusedError(
            "the order is not signed by a key in the profile's deploy.keys, or was altered after signing", "unsigned"
        )
    if order.device != device:
        raise DeploymentRefusedError(f"the order was signed for the device {order.device}, not {device}", "replayed")
    if order.challenge != challenge:
        raise DeploymentRefusedError("the order is replayed: its challenge has expired", "replayed")


def _is_signed_by(order: Order, public_key: Ed25519PublicKey) -> bool:
    try:
        public_key.verify(base64.b64decode(order.signature), _encode_signed_fields(order))
    except InvalidSignature, ValueError:
        return False
    return True


def _encode_signed_fields(order: Order) -> bytes:
    """Return one field to a line. The fields' patterns exclude line breaks, so the encoding is unambiguous."""
    fields = (_SIGNATURE_CONTEXT, order.device, order.action, order.sha256 or "", order.size, order.challenge, order.id)
    return "\n".join(map(str, fields)).encode()
