"""A real Mosquitto on loopback, with certificates as its manual makes them, and without retained messages."""

import subprocess

import pytest
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.reasoncodes import ReasonCode

from edge_runtime.core.errors import DeliveryError
from edge_runtime.mqtt.broker import Broker
from edge_runtime.mqtt.connection import Connection
from tests.support.processes import Listener, require_program, wait_until

STATUS_TOPIC = "spadmap/v1/drone/status"


@pytest.fixture(scope="module")
def certificate_directory(tmp_path_factory):
    """Two authorities, and a server's and a client's certificate from `ca`, none with key usage or subjectAltName."""
    directory = tmp_path_factory.mktemp("certificates")
    new_key = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
    commands = [
        f"req -new -x509 -days 2 -extensions v3_ca {new_key} -subj /CN={name} -keyout {name}.key -out {name}.crt"
        for name in ("ca", "other")
    ]
    for name, common_name in (("server", "localhost"), ("client", "drone")):
        commands += [
            f"req -new {new_key} -subj /CN={common_name} -keyout {name}.key -out {name}.csr",
            f"x509 -req -in {name}.csr -CA ca.crt -CAkey ca.key -CAcreateserial -out {name}.crt -days 2",
        ]
    for command in commands:
        subprocess.run([require_program("openssl"), *command.split()], cwd=directory, check=True, capture_output=True)
    return directory


def publish_status(connection):
    """Return the broker's refusal, or None."""
    refusals = []
    connection.publish_message(STATUS_TOPIC, b"online", refusals.append, retain=True)
    while connection.in_flight_count:
        connection.poll_network()
    return refusals[0]


@pytest.mark.parametrize(
    ("host", "authority", "expected_error"),
    [
        ("localhost", "ca", None),
        ("localhost", "other", "not trusted.*check the CA file"),
        ("localhost", None, "not trusted.*check the CA file"),
        ("127.0.0.1", "ca", "not trusted.*use the host name"),
    ],
)
def test_certificates_without_extensions_are_verified(
    mosquitto, certificate_directory, host, authority, expected_error
):
    server = mosquitto(
        f"cafile {certificate_directory / 'ca.crt'}",
        f"certfile {certificate_directory / 'server.crt'}",
        f"keyfile {certificate_directory / 'server.key'}",
        "require_certificate true",
    )
    broker = Broker(
        url=f"mqtts://{host}:{server.port}",
        ca=authority and certificate_directory / f"{authority}.crt",
        certificate=certificate_directory / "client.crt",
        key=certificate_directory / "client.key",
    )
    if expected_error:
        with pytest.raises(DeliveryError, match=expected_error):
            Connection(broker, "drone")
    else:
        connection = Connection(broker, "drone")
        assert publish_status(connection) is None
        connection.abort_connection()


def test_certificate_of_another_host_is_refused(mosquitto, certificate_directory):
    server = mosquitto(
        f"certfile {certificate_directory / 'client.crt'}", f"keyfile {certificate_directory / 'client.key'}"
    )
    with pytest.raises(DeliveryError, match="Hostname mismatch"):
        Connection(Broker(url=f"mqtts://localhost:{server.port}", ca=certificate_directory / "ca.crt"), "drone")


@pytest.mark.parametrize("version", ["5", "3.1.1"])
@pytest.mark.parametrize("can_retain", [True, False])
def test_status_and_will_arrive_with_or_without_retained_messages(mosquitto, version, can_retain):
    url = mosquitto(f"retain_available {str(can_retain).lower()}").url
    with Listener(url) as listener:
        connection = Connection(Broker(url=url, version=version), "drone", will=(STATUS_TOPIC, b"offline"))
        assert connection.can_retain == can_retain
        assert publish_status(connection) is None
        connection.abort_connection()
        wait_until(lambda: len(listener.messages) >= 2)
    assert listener.messages == [(STATUS_TOPIC, b"online"), (STATUS_TOPIC, b"offline")]


@pytest.mark.parametrize("code", [128, 132, 133, 134, 135, 136, 137, 138, 144, 149, 151, 154, 155, 159])
def test_only_login_failures_mention_the_password(code):
    reason = ReasonCode(PacketTypes.CONNACK, identifier=code)
    message = Broker(url="mqtt://drone@127.0.0.1").describe_refusal(reason)
    assert str(reason) in message
    assert ("password" in message) == (code in (134, 135))
