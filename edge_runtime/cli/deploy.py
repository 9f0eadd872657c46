"""The `spadmap deploy` command."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from edge_runtime.cli.options import PATH_TYPE, POSITIVE_FLOAT, build_broker, mqtt_options

if TYPE_CHECKING:
    from edge_runtime.deployment.client import DeploymentProgress

log = logging.getLogger(__name__)

_LOG_INTERVAL_SECONDS = 5


@click.command()
@click.argument("model", metavar="[MODEL]", required=False, type=PATH_TYPE)
@click.option("--mqtt", metavar="URL", help="mqtt://host:port, or the same with mqtts, ws or wss.")
@click.option("--device", metavar="NAME", help="The device's name, as in its profile.")
@click.option("--rollback", is_flag=True, help="Remove MODEL from the device. Without MODEL, undo the last deployment.")
@click.option(
    "--key",
    "key_path",
    type=PATH_TYPE,
    help="The private signing key. Default: $SPADMAP_DEPLOY_KEY, or deploy.key in your configuration directory.",
)
@click.option("--create-key", is_flag=True, help="Make the signing key, and print the lines for devices' profiles.")
@click.option("--show-key", is_flag=True, help="Print those lines for the existing key.")
@click.option(
    "--timeout",
    "timeout_seconds",
    type=POSITIVE_FLOAT,
    default=600,
    show_default=True,
    metavar="SECONDS",
    help="How long to wait without progress, as for a device that is offline.",
)
@mqtt_options
def deploy(
    model: Path | None,
    mqtt: str | None,
    device: str | None,
    rollback: bool,
    key_path: Path | None,
    create_key: bool,
    show_key: bool,
    timeout_seconds: float,
    **broker_options: Any,
) -> None:
    """Send a signed model to a device, and wait until it is in use."""
    if create_key or show_key:
        if model or rollback:
            raise click.UsageError("--create-key and --show-key take neither MODEL nor --rollback")
        _echo_public_key(key_path, is_new=create_key)
        return
    if not (mqtt and device and (model or rollback)):
        raise click.UsageError("give MODEL or --rollback, with --mqtt URL and --device NAME")

    from edge_runtime.deployment.client import deploy_model, roll_back_model

    broker = build_broker(mqtt, broker_options)
    options: dict[str, Any] = {"key_path": key_path, "timeout_seconds": timeout_seconds}
    if model and not rollback:
        result = deploy_model(model, broker, device, on_progress=_make_progress_logger(), **options)
    else:
        result = roll_back_model(broker, device, model=model, on_progress=_make_progress_logger(), **options)
    click.echo(result.message)


def _echo_public_key(key_path: Path | None, *, is_new: bool) -> None:
    from edge_runtime.deployment.keys import create_key, get_default_key_path, read_public_key

    key_path = key_path or get_default_key_path()
    public_key = create_key(key_path) if is_new else read_public_key(key_path)
    log.info("keep %s secret, and add these lines to each device's profile:", key_path)
    click.echo(f'[deploy]\nkeys = ["{public_key}"]')


def _make_progress_logger() -> Callable[[DeploymentProgress], None]:
    """Return a callback that logs every change, but the bytes sent only every `_LOG_INTERVAL_SECONDS`."""
    logged_at = 0.0

    def log_progress(progress: DeploymentProgress) -> None:
        nonlocal logged_at
        if progress.stage != "sending" or time.monotonic() > logged_at + _LOG_INTERVAL_SECONDS:
            log.info("%s", progress.message)
            logged_at = time.monotonic()

    return log_progress
