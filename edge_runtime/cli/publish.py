"""The `spadmap publish` command."""

from pathlib import Path
from typing import Any

import click

from edge_runtime.cli.options import PATH_TYPE, device_option, mqtt_options


@click.command()
@click.argument("maps", metavar="MAP.tif...", nargs=-1, required=True, type=PATH_TYPE)
@click.option("--mqtt", metavar="URL", required=True, help="mqtt://host:port, or the same with mqtts, ws or wss.")
@device_option
@mqtt_options
def publish(maps: tuple[Path, ...], mqtt: str, device: str | None, **broker_options: Any) -> None:
    """Send saved maps in full detail."""
    from edge_runtime.mqtt import api

    api.publish(maps, mqtt, device=device, **broker_options)
