"""Windows and macOS behaviour, as far as it can be simulated on Linux."""

import os
import re
import subprocess
import sys
from pathlib import Path

import click
import pytest
from click.testing import CliRunner
from pydantic import ValidationError

from edge_runtime.cli.common import CommandGroup
from edge_runtime.core.errors import OutputError
from edge_runtime.inputs.discovery import expand_input_paths
from edge_runtime.io import outputs
from edge_runtime.io.outputs import stage_outputs
from edge_runtime.service.profile import MavlinkSettings
from edge_runtime.service.state_inspection import check_state_directory
from spadmap.cli import main as runtime_main
from tests.support import windows_rules
from tests.support.processes import REPOSITORY_ROOT
from trainer.cli.main import main as trainer_main


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the simulation reads /proc")
def test_all_commands_run_under_windows_restrictions(tmp_path):
    directory = tmp_path / "果園 #1 é"  # outside cp1252, and with characters that a URI must escape
    directory.mkdir()
    result = subprocess.run(
        [sys.executable, "-X", "warn_default_encoding", "-m", windows_rules.__name__],
        cwd=directory,
        env=os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT), "PYTHONIOENCODING": "cp1252"},
        capture_output=True,
        encoding="utf-8",
        timeout=900,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    assert "Traceback" not in result.stderr
    assert "葉.tif" in result.stdout
    # demo only calls other commands.
    expected = {*runtime_main.commands, *trainer_main.commands} - {"demo"}
    assert set(re.findall(r"passed: (\w+)", result.stdout)) == expected


def lock_destination(monkeypatch, failure_count):
    real_replace = Path.replace
    errors = [PermissionError(13, "Access is denied")] * failure_count

    def replace(source, destination):
        if errors:
            raise errors.pop()
        return real_replace(source, destination)

    monkeypatch.setattr(Path, "replace", replace)
    monkeypatch.setattr(outputs, "_RETRY_DELAYS_SECONDS", (0, 0))


def test_output_rename_retries_while_destination_is_locked(tmp_path, monkeypatch):
    lock_destination(monkeypatch, 2)
    with stage_outputs(tmp_path) as temp_directory:
        (temp_directory / "zones.csv").write_bytes(b"new")
    assert (tmp_path / "zones.csv").read_bytes() == b"new"


def test_locked_output_is_named_in_error(tmp_path, monkeypatch):
    lock_destination(monkeypatch, 3)
    with pytest.raises(OutputError) as error_info, stage_outputs(tmp_path) as temp_directory:
        (temp_directory / "zones.csv").write_bytes(b"new")
    assert f"{tmp_path / 'zones.csv'}: Access is denied; is it open" in str(error_info.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "address", ["COM12", "/dev/cu.usbmodem01", "/dev/tty.usbserial-A1", "/dev/serial/by-id/usb-PX4_FMU_v5.x_0-if00"]
)
def test_serial_ports_of_each_system_are_accepted(address):
    assert MavlinkSettings(address=address).address == address


@pytest.mark.parametrize("address", ["COM3.elf", "/dev/serial/by-id/../../x", "/dev/cu./../x"])
def test_other_paths_are_not_serial_ports(address):
    with pytest.raises(ValidationError):
        MavlinkSettings(address=address)


def test_recycle_bin_is_skipped(tmp_path):
    (tmp_path / "$RECYCLE.BIN").mkdir()
    (tmp_path / "$RECYCLE.BIN/$R1.tif").touch()
    (tmp_path / "field.tif").touch()
    assert expand_input_paths([tmp_path]) == [tmp_path / "field.tif"]


def test_ds_store_does_not_make_state_directory_foreign(tmp_path):
    (tmp_path / ".DS_Store").touch()
    check_state_directory(tmp_path)
    (tmp_path / "thesis.txt").touch()
    with pytest.raises(ValueError, match="holds other files"):
        check_state_directory(tmp_path)


def test_eof_error_is_not_shown_as_abort():
    def read_cache():
        raise EOFError("Ran out of input")

    result = CliRunner().invoke(CommandGroup(commands=[click.Command("read", callback=read_cache)]), ["read"])
    assert result.exit_code == 1
    assert re.match(r"Error: a file is empty or truncated: .*Ran out of input.* in read_cache", result.stderr)
