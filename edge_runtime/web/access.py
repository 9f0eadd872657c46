"""The secret and the certificate of the page. Beyond loopback, it requires the secret and is encrypted."""

import ipaddress
import logging
import secrets
import ssl
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import ifaddr

from edge_runtime.io.outputs import stage_outputs

log = logging.getLogger(__name__)

_SECRET_BYTES = 16
_SECRET_LENGTH = 22  # of `_SECRET_BYTES` in unpadded base64


class AccessPolicy(NamedTuple):
    """The secret that requests must carry, and the server's TLS context. None disables either."""

    secret: str | None = None
    tls_context: ssl.SSLContext | None = None

    @classmethod
    def for_host(
        cls, host: str, directory: Path, *, requires_secret: bool = False, use_tls: bool = True
    ) -> AccessPolicy:
        """Return the policy for listening on `host`. Only loopback is open, and only without `requires_secret`."""
        if is_loopback(host) and not requires_secret:
            return cls()
        return cls.from_directory(directory, use_tls=use_tls)

    @classmethod
    def from_directory(cls, directory: Path, *, use_tls: bool) -> AccessPolicy:
        """Load or create the secret and the certificate in `directory`, so that URLs stay valid after a restart."""
        secret = _load_or_create(directory / "secret", _read_secret, _create_secret)
        if not use_tls:
            return cls(secret)
        return cls(secret, _load_or_create(directory / "certificate.pem", _read_certificate, _create_certificate))

    def is_authorised(self, key: str) -> bool:
        """Return whether `key` equals the secret, or no secret is required."""
        return self.secret is None or bool(key and secrets.compare_digest(key.encode(), self.secret.encode()))

    def list_urls(self, host: str, port: int) -> list[str]:
        """Return the page's URLs. If `host` is 0.0.0.0, there is one for each non-loopback IPv4 address."""
        hosts = []
        if host == "0.0.0.0":
            addresses = [ip.ip for adapter in ifaddr.get_adapters() for ip in adapter.ips if isinstance(ip.ip, str)]
            hosts = [address for address in addresses if not is_loopback(address)]
        scheme = "https" if self.tls_context else "http"
        query = f"?key={quote(self.secret)}" if self.secret else ""
        return [f"{scheme}://{address}:{port}/{query}" for address in hosts or [host]]


def _load_or_create[Value](path: Path, read: Callable[[Path], Value], create: Callable[[], bytes]) -> Value:
    """Return `read(path)`. A file that is absent or damaged is first written with the result of `create`."""
    if path.exists():
        try:
            return read(path)
        except ValueError, ssl.SSLError:
            log.warning("%s is damaged, and is replaced; open the page again by the address that is printed", path)
    path.parent.mkdir(0o700, exist_ok=True)
    with stage_outputs(path.parent) as temp_directory:
        (temp_directory / path.name).write_bytes(create())
    return read(path)


def _read_secret(path: Path) -> str:
    secret = path.read_text("utf-8").strip()
    if len(secret) < _SECRET_LENGTH or not secret.isprintable():  # a truncated secret could be guessed
        raise ValueError(f"{path}: expected at least {_SECRET_LENGTH} printable characters")
    return secret


def _create_secret() -> bytes:
    return secrets.token_urlsafe(_SECRET_BYTES).encode()


def _read_certificate(path: Path) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(path)
    return context


def _create_certificate() -> bytes:
    import trustme  # its libraries are slow to load

    return trustme.CA().issue_cert("spadmap").private_key_and_cert_chain_pem.bytes()


def is_loopback(host: str) -> bool:
    """Return whether `host` is localhost or a loopback IP address."""
    with suppress(ValueError):
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    return False


def is_ip_or_localhost(host: str | None) -> bool:
    """Return whether `host` is localhost or an IP address.

    Any other name could come from DNS rebinding, by which another site would read the maps.
    """
    with suppress(ValueError):
        return host == "localhost" or bool(ipaddress.ip_address(host or ""))
    return False
