"""Error handling, logging and output for the `spadmap` and `spadmap-train` commands."""

import atexit
import gc
import io
import logging
import os
import platform
import re
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from typing import Any

import click

from edge_runtime import __version__
from edge_runtime.core.allocator import GDAL_CACHE_BYTES, INITIAL_GC_THRESHOLD, configure_allocator
from edge_runtime.core.errors import SpadmapError

_VERSION_HELP = "Show the versions of spadmap, Python and the libraries, for a bug report."


class CommandGroup(click.Group):
    """A click group that shows a `SpadmapError` or an I/O error as one message, without a traceback."""

    def main(self, *arguments: Any, **options: Any) -> Any:
        """Run the command with UTF-8 standard streams."""
        _use_utf8_streams()
        return super().main(*arguments, **options)

    def invoke(self, ctx: click.Context) -> Any:
        """Invoke the subcommand, and convert its expected errors to `click.ClickException`."""
        try:
            return super().invoke(ctx)
        except SpadmapError as error:
            raise click.ClickException(str(error)) from error
        except EOFError as error:  # click would treat it as the end of a prompt, and print only "Aborted!"
            raise click.ClickException(_format_eof_error(error)) from error
        except BrokenPipeError:
            raise
        except OSError as error:
            message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
            raise click.ClickException(message) from error


def _use_utf8_streams() -> None:
    """Windows would encode redirected output in a legacy code page, which lacks most users' plot and file names."""
    for stream, errors in ((sys.stdout, "surrogateescape"), (sys.stderr, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=errors)


def _format_eof_error(error: EOFError) -> str:
    """Return a message that names the function that raised `error`, since `EOFError` names no file."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"a file is empty or truncated: {error!r} in {frame.name} ({frame.filename}, line {frame.lineno})"


def _echo_versions(context: click.Context, _: click.Parameter, is_requested: bool) -> None:
    if not is_requested:
        return
    from importlib.metadata import distributions, requires

    dependencies = {re.split(r"[^\w-]", line)[0] for line in requires("spadmap") or () if "'dev'" not in line}
    library_versions = {
        f"{distribution.name.lower()} {distribution.version}"
        for distribution in distributions()
        if distribution.name.lower() in dependencies
    }
    python_version = f"Python {platform.python_version()} on {platform.platform()}"
    click.echo("\n".join([f"spadmap {__version__}", python_version, *sorted(library_versions)]))
    context.exit()


def make_command_group(function: Callable[[], None]) -> click.Group:
    """Return a top-level group with the name and docstring of `function`, which configures the process."""

    @click.group(
        function.__name__,
        cls=CommandGroup,
        help=function.__doc__,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    @click.option(
        "--version", is_flag=True, is_eager=True, expose_value=False, callback=_echo_versions, help=_VERSION_HELP
    )
    @click.option("--quiet", "-q", is_flag=True, help="Show no progress.")
    def configure_process(quiet: bool) -> None:
        for package in ("edge_runtime", "trainer", "spadmap"):
            logger = logging.getLogger(package)
            logger.handlers = [logging.StreamHandler(sys.stderr)]
            logger.setLevel(logging.WARNING if quiet else logging.INFO)
        logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # its failures are reported as one InputError
        # Work is already spread over threads and processes; BLAS threads beneath them would only contend.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        os.environ.setdefault("GDAL_CACHEMAX", str(GDAL_CACHE_BYTES))
        # The libraries' objects live until exit, and scanning them for garbage takes a tenth of a short command's time.
        gc.set_threshold(INITIAL_GC_THRESHOLD)
        atexit.register(gc.freeze)
        configure_allocator()
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that temporary files are removed
        function()

    return configure_process


def echo_outputs(paths: Iterable[object], notes: Iterable[str] = (), *messages: str) -> None:
    """Log `notes` as warnings, then print `paths` and `messages`, one to a line."""
    for note in notes:
        logging.getLogger(__name__).warning("note: %s", note)
    click.echo("\n".join([*map(str, paths), *messages]))


def echo_properties(properties: dict[str, Any]) -> None:
    """Print each of `properties` as ``name: value``, and a list as bullets. None and empty lists are omitted."""
    for name, value in properties.items():
        if isinstance(value, list):
            if value:
                click.echo("\n  - ".join([f"{name}:", *value]))
        elif value is not None:
            click.echo(f"{name}: {value}")
