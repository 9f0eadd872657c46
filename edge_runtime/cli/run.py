"""The `spadmap run` command."""

import signal
import threading
from pathlib import Path

import click

from edge_runtime.cli.options import PATH_TYPE
from edge_runtime.core.allocator import configure_gc_for_long_run


@click.command()
@click.argument("profile_path", metavar="PROFILE.toml", type=PATH_TYPE)
@click.option("--check", is_flag=True, help="Only test the profile, models, source, bands, zones, state and broker.")
def run(profile_path: Path, check: bool) -> None:
    """Map and publish each new input from a directory or a camera, until stopped."""
    from edge_runtime.io.text import read_settings
    from edge_runtime.service.check import run_checks
    from edge_runtime.service.profile import Profile
    from edge_runtime.service.service import Service

    profile = read_settings(profile_path, Profile)
    if check:
        click.echo(f"ok    profile: {profile.device}")
        failed_checks = []
        for name, level, message in run_checks(profile):
            click.echo(f"{level:4}  {name}: {message}")
            if level == "FAIL":
                failed_checks.append(name)
        if failed_checks:
            raise click.ClickException(f"not ready: {', '.join(failed_checks)}")
        return
    stop_event = threading.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: stop_event.set())
    configure_gc_for_long_run()
    Service(profile).run(stop_event)
