"""The `spadmap subscribe` command."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from edge_runtime.cli.options import PATH_TYPE, POSITIVE_FLOAT, build_broker, mqtt_options
from edge_runtime.core.allocator import configure_gc_for_long_run
from edge_runtime.core.errors import DeliveryError
from edge_runtime.web import require_app_extra

if TYPE_CHECKING:
    from edge_runtime.receiver.receiver import Receiver

log = logging.getLogger(__name__)


@click.command()
@click.argument("url")
@click.option("--out", type=PATH_TYPE, required=True, help="Maps are written to OUT/<device>/<id>.tif.")
@click.option("--device", multiple=True, help="Listen to this device only. Repeat it for several.")
@click.option(
    "--name", default="receiver", show_default=True, help="Signs the receipts; see a profile's mqtt.receiver."
)
@click.option("--full", is_flag=True, help="Ask for every map in full detail.")
@click.option("--serve", type=click.IntRange(0, 65535), metavar="PORT", help="Show the maps live in a browser.")
@click.option("--host", default="127.0.0.1", show_default=True, help="0.0.0.0 serves a phone too, with a secret.")
@click.option("--secret", is_flag=True, help="Ask for the secret on loopback too, as behind a proxy.")
@click.option(
    "--plain-http", is_flag=True, help="Do not encrypt a page that has a secret. A phone then gives no position."
)
@click.option("--count", type=click.IntRange(1), help="Stop after this many maps.")
@click.option(
    "--timeout",
    type=POSITIVE_FLOAT,
    metavar="SECONDS",
    help="Stop after this long; an error if --count was not reached.",
)
@mqtt_options
def subscribe(
    url: str,
    out: Path,
    device: tuple[str, ...],
    name: str,
    full: bool,
    serve: int | None,
    host: str,
    secret: bool,
    plain_http: bool,
    count: int | None,
    timeout: float | None,
    **broker_options: Any,
) -> None:
    """Rebuild the maps that devices publish to the broker at URL."""
    from edge_runtime.mqtt.topics import resolve_device_name
    from edge_runtime.receiver.receiver import Receiver

    if serve is not None:
        require_app_extra()
    broker = build_broker(url, broker_options)
    device_names = tuple(map(resolve_device_name, device))
    receiver = Receiver(broker, out, device_names, resolve_device_name(name), "full" if full else None)
    with receiver, ExitStack() as stack:
        if serve is not None:
            stack.enter_context(_serve_page(receiver, host, serve, requires_secret=secret, use_tls=not plain_http))
        configure_gc_for_long_run()
        log.info("listening on %s", broker)
        received_count = receiver.receive_maps(count, timeout, lambda map_file: click.echo(map_file.path))
    if count and received_count < count:
        raise DeliveryError(f"only {received_count} of {count} maps arrived")


@contextmanager
def _serve_page(receiver: Receiver, host: str, port: int, *, requires_secret: bool, use_tls: bool) -> Iterator[None]:
    """Serve the live page and the API of `receiver` while the context is open."""
    from edge_runtime.web.access import AccessPolicy
    from edge_runtime.web.api import build_api_router
    from edge_runtime.web.receiver_source import ReceiverSource
    from edge_runtime.web.server import PageExtension, announce_urls, build_application, serve_application

    directory = receiver.output_directory
    access = AccessPolicy.for_host(host, directory / ".page", requires_secret=requires_secret, use_tls=use_tls)
    source = ReceiverSource(directory, receiver.map_index, receiver.subscriber)
    application = build_application(source, access, PageExtension(routers=[build_api_router(receiver)]))
    with serve_application(application, host, port, access) as urls:
        announce_urls(urls, access)
        yield
