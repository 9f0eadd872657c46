"""Broker settings, and the creation of a paho client from them."""

import os
import ssl
from typing import Annotated, Any, Literal, Self
from urllib.parse import unquote, urlsplit

from paho.mqtt.client import Client, MQTTv5, MQTTv311
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode
from pydantic import BeforeValidator, Field, model_validator

from edge_runtime.core.errors import DeliveryError, InputError, UnreachableError
from edge_runtime.core.formatting import format_list
from edge_runtime.core.strict_model import FilePath, StrictModel, validate_model

PASSWORD_VARIABLE = "SPADMAP_MQTT_PASSWORD"
KEEPALIVE_SECONDS = 60
_SESSION_EXPIRY_SECONDS = 86_400
_MAX_INCOMING_BYTES = 1_000_000  # the broker withholds a larger message, which paho would read whole into memory
_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883, "ws": 80, "wss": 443}
_NAME_MISMATCH_CODES = (62, 64)  # OpenSSL's X509_V_ERR_HOSTNAME_MISMATCH and X509_V_ERR_IP_ADDRESS_MISMATCH


class Broker(StrictModel):
    """The URL, protocol version and credentials of an MQTT broker."""

    url: str
    version: Annotated[Literal["5", "3.1.1"], BeforeValidator(str)] = "5"
    ca: FilePath | None = None  # certificates to trust in place of the system's
    certificate: FilePath | None = None
    key: FilePath | None = None
    password_file: FilePath | None = None
    client_id: str | None = Field(default=None, min_length=1, max_length=200)

    @model_validator(mode="after")
    def _validate_settings(self) -> Self:
        # The URL is never echoed, in case it contains a password.
        url_error = ValueError("the broker's URL must be mqtt://[user@]host[:port], or the same with mqtts, ws or wss")
        try:
            parts = urlsplit(self.url)
            _ = parts.port
        except ValueError:
            raise url_error from None
        if parts.password is not None:
            raise ValueError(f"other users of this machine can read a password in the URL; set {PASSWORD_VARIABLE}")
        if (
            parts.scheme not in _DEFAULT_PORTS
            or not parts.hostname
            or parts.query
            or (parts.path.strip("/") and not self.uses_websocket)
        ):
            raise url_error
        if (self.ca or self.certificate or self.key) and not self.uses_tls:
            raise ValueError("certificates need an mqtts:// or wss:// URL; the others are not encrypted")
        if self.key and not self.certificate:
            raise ValueError("a key needs its certificate")
        if self.password_file and not parts.username:
            raise ValueError("a password needs a user, as in mqtt://user@host")
        return self

    @classmethod
    def from_argument(cls, broker: Broker | str) -> Broker:
        """Return `broker`, or the broker at that URL. Raise InputError if the URL is invalid."""
        return validate_model(Broker, {"url": broker}) if isinstance(broker, str) else broker

    @property
    def uses_tls(self) -> bool:
        """Whether the URL's scheme is mqtts or wss."""
        return urlsplit(self.url).scheme in ("mqtts", "wss")

    @property
    def uses_websocket(self) -> bool:
        """Whether the URL's scheme is ws or wss."""
        return urlsplit(self.url).scheme in ("ws", "wss")

    @property
    def host(self) -> str:
        """The host name or IP address in the URL."""
        return str(urlsplit(self.url).hostname)

    @property
    def port(self) -> int:
        """The port in the URL, or the default port of its scheme."""
        return urlsplit(self.url).port or _DEFAULT_PORTS[urlsplit(self.url).scheme]

    def __str__(self) -> str:
        return f"{urlsplit(self.url).scheme}://{self.host}:{self.port}"

    def create_client(self, client_id: str = "", *, persistent: bool = False) -> Client:
        """Return an unconnected client with the credentials and TLS settings applied.

        A configured client id overrides `client_id`. The broker queues messages for a `persistent` client while it is
        disconnected.
        """
        client = Client(
            CallbackAPIVersion.VERSION2,
            self.client_id or client_id,
            clean_session=None if self.version == "5" else not persistent,
            protocol=MQTTv5 if self.version == "5" else MQTTv311,
            transport="websockets" if self.uses_websocket else "tcp",
        )
        client.ws_set_options(urlsplit(self.url).path or "/mqtt")
        # The files are read for each connection, so that a corrected file takes effect without a restart.
        try:
            if user := urlsplit(self.url).username:
                file_password = self.password_file and self.password_file.read_text("utf-8-sig").rstrip("\r\n")
                client.username_pw_set(unquote(user), file_password or os.environ.get(PASSWORD_VARIABLE))
            if self.uses_tls:
                context = ssl.create_default_context(cafile=self.ca)
                # The commands in mosquitto-tls(7) omit the key usage and key identifier extensions that strict mode
                # requires. The chain, the validity period and the host name are verified without it.
                context.verify_flags &= ~ssl.VERIFY_X509_STRICT
                if self.certificate:
                    context.load_cert_chain(self.certificate, self.key, password="")  # "" prevents a prompt
                client.tls_set_context(context)
        except (OSError, UnicodeError) as error:
            file_list = format_list(filter(None, (self.password_file, self.ca, self.certificate, self.key)))
            raise InputError(
                f"cannot use one of {file_list}: {getattr(error, 'strerror', 'it is not UTF-8')}"
            ) from None
        return client

    def connect_client(self, client: Client, *, persistent: bool = False) -> None:
        """Open the socket of `client` and send CONNECT, without waiting for the CONNACK."""
        session_options: dict[str, Any] = {}
        if self.version == "5":
            session_options["properties"] = Properties(PacketTypes.CONNECT)
            session_options["properties"].MaximumPacketSize = _MAX_INCOMING_BYTES
            if persistent:
                session_options["clean_start"] = False
                session_options["properties"].SessionExpiryInterval = _SESSION_EXPIRY_SECONDS
        try:
            client.connect(self.host, self.port, KEEPALIVE_SECONDS, **session_options)
        except ssl.SSLCertVerificationError as error:
            hint = "check the CA file and this clock"
            if error.verify_code in _NAME_MISMATCH_CODES:
                hint = "use the host name that it was issued for; an IP address must be in its subjectAltName"
            raise DeliveryError(f"{self}: its certificate is not trusted ({error.verify_message}); {hint}") from error
        except (OSError, UnicodeError) as error:
            raise UnreachableError(f"cannot reach the broker at {self}: {error}") from error

    def describe_refusal(self, reason: ReasonCode) -> str:
        """Return the error message for a CONNACK with this `reason`, and the remedy that fits it."""
        login_hint = f"check the user and the password in {self.password_file or PASSWORD_VARIABLE}"
        hints = {
            "Bad user name or password": login_hint,
            "Not authorized": login_hint + (", and the client certificate" if self.certificate else ""),
            "Unsupported protocol version": "if it speaks only MQTT 3.1.1, set the MQTT version to that",
            "Client identifier not valid": "set the client id that it expects",
            "QoS not supported": "it offers only QoS 0, which loses messages",
        }
        hint = hints.get(str(reason), "see the broker's log")
        return f"the broker at {self} refused the connection ({reason}); {hint}"
