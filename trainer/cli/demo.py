"""`spadmap-train demo` and `spadmap-train example`."""

import shlex
import shutil
from pathlib import Path
from typing import Any

import click

from edge_runtime.cli.map import map_command
from edge_runtime.cli.options import PATH_TYPE, overwrite_option
from edge_runtime.core.errors import DeliveryError
from trainer.cli.extract import extract
from trainer.cli.study import study

_DEVICE_NAME = "demo"
_RECEIVE_TIMEOUT_SECONDS = 60


@click.command()
@click.argument("kind", type=click.Choice(["drone", "lab", "season", "trial"]))
@click.option("--out", type=PATH_TYPE, required=True, help="The output directory.")
@overwrite_option
def example(kind: Any, out: Path, overwrite: bool) -> None:
    """Write the simulated files of the drone or the lab walk-through, of an orchard on two dates, or of a trial."""
    from trainer.simulation.examples import write_example

    click.echo("\n".join(map(str, write_example(kind, out, overwrite=overwrite))))


@click.command()
@click.option("--out", type=PATH_TYPE, default="demo-output", show_default=True)
@overwrite_option
def demo(out: Path, overwrite: bool) -> None:
    """Simulate an orchard, train on it, map it, and fly it live through a broker on loopback."""
    import numpy as np

    from edge_runtime.io.outputs import get_preview_path
    from edge_runtime.receiver.map_index import MapIndex
    from edge_runtime.receiver.subscriber import Subscriber
    from edge_runtime.web.access import AccessPolicy
    from edge_runtime.web.receiver_source import ReceiverSource
    from edge_runtime.web.server import build_application, serve_application
    from trainer.demo_flight import FLIGHT_DEVICE_NAME, run_demo_flight
    from trainer.embedded_broker import run_embedded_broker
    from trainer.simulation.examples import write_example
    from trainer.simulation.orchard import simulate_orchard

    image_path = out / "orchard.tif"
    readings_path = out / "survey.csv"
    table_path = out / "samples.csv"
    map_path = out / "map.tif"
    overwrite_args = ["--overwrite"] if overwrite else []
    click.echo("Simulating an orchard and its meter readings. The first run also compiles the kernels.")
    write_example("drone", out, overwrite=overwrite)
    _run_command("spadmap-train", extract, image_path, "--samples", readings_path, "--out", table_path, *overwrite_args)
    _run_command(
        "spadmap-train",
        study,
        table_path,
        "--target",
        "spad",
        "--budget",
        "quick",
        "--out",
        out / "study",
        *overwrite_args,
    )
    for device in (_DEVICE_NAME, FLIGHT_DEVICE_NAME):  # otherwise the receiver would skip the same maps as duplicates
        shutil.rmtree(out / "received" / device, ignore_errors=True)
    with run_embedded_broker() as broker, Subscriber(broker, out / "received") as subscriber:
        mqtt_args = ["--mqtt", broker, "--mqtt-version", broker.version, "--device", _DEVICE_NAME]
        _run_command(
            "spadmap",
            map_command,
            image_path,
            "--model",
            out / "study" / "model.onnx",
            "--out",
            map_path,
            *mqtt_args,
            *overwrite_args,
        )
        received = next(filter(None, subscriber.iter_received_maps(_RECEIVE_TIMEOUT_SECONDS)), None)
        if not received:
            raise DeliveryError(
                f"the map was not received from the embedded broker within {_RECEIVE_TIMEOUT_SECONDS} s"
            )
        estimates, *_ = received.map_file.read()
        rmse = np.sqrt(np.nanmean((estimates - simulate_orchard().true_spad) ** 2))
        click.echo(f"\nThe map came back over MQTT, {rmse:.1f} SPAD RMS from the simulated truth.")
        click.echo(f"  picture:  {get_preview_path(map_path)}\n  report:   {out / 'study' / 'report.html'}")
        map_index = MapIndex(out / "received")
        application = build_application(ReceiverSource(out / "received", map_index, subscriber), AccessPolicy())
        with serve_application(application, "127.0.0.1", 0, AccessPolicy()) as (url,):
            click.secho(f"\nA simulated drone now flies the orchard. Watch its field map grow at {url}", bold=True)
            click.pause("Open that page, and press any key to take off.")
            for capture_count, field_map in run_demo_flight(out, broker, subscriber, map_index):
                crown_area = field_map.summary.pixels * (field_map.grid.pixel_size or 0) ** 2
                click.echo(f"  after {capture_count} captures, the field map shows {crown_area:.0f} m² of crowns")
            click.echo(f"  field map: {get_preview_path(field_map.path)}")
            click.pause("Press any key to close the page.")


def _run_command(program: str, command: click.Command, *arguments: object) -> None:
    """Print `command` with its `arguments` as a user would type them, and run it."""
    argv = [str(argument) for argument in arguments]
    click.secho(f"\n$ {program} {command.name} {shlex.join(argv)}", bold=True)
    with command.make_context(command.name, argv) as context:
        command.invoke(context)
