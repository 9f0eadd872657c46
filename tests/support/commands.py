"""Helpers that run `spadmap` and `spadmap-train` commands in the test's process."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from spadmap.cli import main as runtime_main
from trainer.cli.main import main as trainer_main

SHARED_DATA_DIRECTORY = Path(__file__).parents[3] / "shared" / "data"
requires_shared_data = pytest.mark.skipif(not SHARED_DATA_DIRECTORY.is_dir(), reason="the shared data is absent")


def build_argv(*arguments, **options):
    """Return a command line. `light="panel"` becomes `--light panel`, and `overwrite=True` becomes `--overwrite`."""
    argv = [str(argument) for argument in arguments]
    for name, value in options.items():
        argv.append(f"--{name.replace('_', '-')}")
        if value is not True:
            argv.append(str(value))
    return argv


def invoke_cli(arguments, options):
    """Run a command and return click's result. A study defaults to one job and the quick budget."""
    main = trainer_main if arguments[0] in trainer_main.commands else runtime_main
    if arguments[0] == "study":
        options = {"jobs": 1, "budget": "quick"} | options
    return CliRunner().invoke(main, build_argv(*arguments, **options), catch_exceptions=False)


def run_cli(*arguments, **options):
    """Run a command, assert that it succeeds, and return click's result."""
    result = invoke_cli(arguments, options)
    assert result.exit_code == 0, result.output
    return result


def run_cli_json(*arguments, **options):
    """Run a command with `--json`, and return its parsed output."""
    return json.loads(run_cli(*arguments, json=True, **options).stdout)


def run_cli_expecting_error(*arguments, **options):
    """Assert that a command fails with one error and leaves no new file beside `out`. Return the message."""
    output_directory = Path(options["out"]).parent if "out" in options else None
    paths_before = set(output_directory.rglob("*")) if output_directory else set()
    result = invoke_cli(arguments, options)
    assert result.exit_code == 1, result.output
    assert result.stdout == ""
    assert result.stderr.count("Error: ") == 1
    assert (set(output_directory.rglob("*")) if output_directory else set()) == paths_before
    return result.stderr.partition("Error: ")[2]
