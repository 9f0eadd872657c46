"""The `spadmap map` command."""

from pathlib import Path
from typing import Any

import click

from edge_runtime.cli.options import (
    PATH_TYPE,
    add_model_options,
    build_broker,
    device_option,
    input_parameters,
    model_option,
    mqtt_options,
    overwrite_option,
)
from edge_runtime.core.errors import DeliveryError, InputError
from edge_runtime.mapping.options import MapOptions
from edge_runtime.sensors.options import InputOptions


@click.command("map")
@model_option
@click.option(
    "--out", type=PATH_TYPE, required=True, help="The map, a GeoTIFF. PNGs of it and of the ground go beside it."
)
@input_parameters
@add_model_options(MapOptions, "map_options")
@click.option("--mqtt", metavar="URL", help="Also publish the map, to mqtt://host:port or mqtts://host:port.")
@device_option
@mqtt_options
@click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON, one line per map.")
@overwrite_option
def map_command(
    inputs: tuple[Path, ...],
    options: InputOptions,
    map_options: MapOptions,
    model_name: Path | None,
    out: Path,
    mqtt: str | None,
    device: str | None,
    as_json: bool,
    overwrite: bool,
    **broker_options: Any,
) -> None:
    """Map INPUT: an orthomosaic, a capture's band files, a flight's directory or a cube."""
    from edge_runtime.mqtt.topics import resolve_device_name
    from edge_runtime.zones.map_files import iter_maps

    broker = build_broker(mqtt, broker_options) if mqtt else None
    has_certificate_option = any(broker_options[name] for name in ("mqtt_ca", "mqtt_certificate", "mqtt_key"))
    if not broker and (device or has_certificate_option):
        raise InputError("--device and the certificate options need --mqtt")
    device_name = resolve_device_name(device)
    map_files = []
    for map_file, output_paths in iter_maps(inputs, out, model_name, options, map_options, overwrite):
        map_files.append(map_file)
        if as_json:
            click.echo(map_file.summary.model_dump_json())
        else:
            click.echo("\n".join([*map(str, output_paths), map_file.summary.format_text()]))
    if broker:
        from edge_runtime.mqtt.publish import publish_maps

        try:
            publish_maps(map_files, broker, device_name)
        except DeliveryError as error:
            raise DeliveryError(f"{error}. The map is saved; spadmap publish sends it again") from error
