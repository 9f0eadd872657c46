"""Ed25519 keys. The private key is a PEM file, and the public key is one line of a device's profile."""

import base64
import os
from pathlib import Path

import click
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, load_pem_private_key

from edge_runtime.core.errors import InputError, OutputError

KEY_VARIABLE = "SPADMAP_DEPLOY_KEY"
_PUBLIC_KEY_PREFIX = "ed25519:"
_OWNER_ONLY_MODE = 0o600
_MAX_KEY_FILE_BYTES = 10_000


def get_default_key_path() -> Path:
    """Return the path in `KEY_VARIABLE`, or else deploy.key in the user's configuration directory."""
    return Path(os.environ.get(KEY_VARIABLE) or Path(click.get_app_dir("spadmap"), "deploy.key"))


def create_key(path: Path) -> str:
    """Write a new private key that only its owner can read to `path`, and return its public key.

    Raise OutputError if `path` exists, since devices may trust that key.
    """
    private_key = Ed25519PrivateKey.generate()
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, _OWNER_ONLY_MODE)
    except FileExistsError:
        raise OutputError(
            f"{path} exists, and a key is never replaced; --show-key prints its public key, or give another --key"
        ) from None
    with os.fdopen(descriptor, "wb") as file:
        file.write(private_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    return format_public_key(private_key.public_key())


def read_private_key(path: Path) -> Ed25519PrivateKey:
    """Return the key in the PEM file `path`. Raise InputError unless it is an unencrypted Ed25519 private key."""
    if not path.is_file():
        raise InputError(f"there is no signing key at {path}; make one with spadmap deploy --create-key, or give --key")
    error = InputError(f"{path} is not a signing key: expected an unencrypted Ed25519 private key in PEM format")
    with path.open("rb") as file:
        try:
            private_key = load_pem_private_key(file.read(_MAX_KEY_FILE_BYTES), password=None)
        except ValueError, TypeError, UnsupportedAlgorithm:
            raise error from None
    if not isinstance(private_key, Ed25519PrivateKey):
        raise error
    return private_key


def read_public_key(path: Path) -> str:
    """Return the public key of the private key at `path`, as a profile's `deploy.keys` lists it."""
    return format_public_key(read_private_key(path).public_key())


def format_public_key(public_key: Ed25519PublicKey) -> str:
    """Return `public_key` as ``ed25519:BASE64``."""
    return _PUBLIC_KEY_PREFIX + base64.b64encode(public_key.public_bytes_raw()).decode()


def parse_public_key(text: str) -> Ed25519PublicKey:
    """Invert `format_public_key`. The InputError does not repeat `text`, which may be a private key."""
    error = InputError(f"expected a public key such as {_PUBLIC_KEY_PREFIX}BASE64, from spadmap deploy --show-key")
    if not text.startswith(_PUBLIC_KEY_PREFIX):
        raise error
    try:
        return Ed25519PublicKey.from_public_bytes(base64.b64decode(text.removeprefix(_PUBLIC_KEY_PREFIX)))
    except ValueError:
        raise error from None
