"""Publishes saved maps to a broker that keywords describe, as `spadmap publish` does."""

from collections.abc import Sequence
from typing import Literal

from edge_runtime.core.input_types import PathInput
from edge_runtime.mapping.map_file import MapInput, to_map_file
from edge_runtime.mapping.scenes import list_items
from edge_runtime.mqtt.broker_options import build_broker
from edge_runtime.mqtt.publish import publish_maps
from edge_runtime.mqtt.topics import resolve_device_name


def publish(
    maps: MapInput | Sequence[MapInput],
    mqtt: str,
    *,
    device: str | None = None,
    mqtt_version: Literal["5", "3.1.1"] = "5",
    mqtt_client_id: str | None = None,
    mqtt_ca: PathInput | None = None,
    mqtt_certificate: PathInput | None = None,
    mqtt_key: PathInput | None = None,
) -> None:
    """Send maps in full detail, and wait until the broker has them, as ``spadmap publish`` does.

    Parameters
    ----------
    maps : MapFile, path, xarray.Dataset or a sequence of them
        The maps.
    mqtt : str
        The broker's URL: ``mqtt://[user@]host[:port]``, or the same with mqtts, ws or wss. A password is read from the
        environment, as by the command.
    device : str, optional
        This device's name in topics. By default, the host name.
    mqtt_version : {"5", "3.1.1"}
        The protocol's version.
    mqtt_client_id : str, optional
        The client id, if the broker requires a specific one.
    mqtt_ca, mqtt_certificate, mqtt_key : path, optional
        PEM files: the certificates to trust in place of the system's, this client's certificate, and its private key.

    Raises
    ------
    SpadmapError
        If a map or an option is invalid, the broker cannot be reached, or a receiver reports missing parts.

    Examples
    --------
    >>> spadmap.publish("map.tif", broker_url, device="laptop", mqtt_version="3.1.1")
    """
    map_files = list(map(to_map_file, list_items(maps)))
    publish_maps(map_files, build_broker(mqtt, locals()), resolve_device_name(device))
