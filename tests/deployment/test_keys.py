"""Signing keys, on the command line and in a profile."""

import stat
import sys
import tomllib

import pytest

from edge_runtime.core.errors import InputError
from edge_runtime.deployment.keys import read_public_key
from edge_runtime.io.text import read_settings
from edge_runtime.service.profile import Profile
from tests.support.commands import run_cli, run_cli_expecting_error
from tests.support.processes import write_profile

UNUSED_URL = "mqtt://127.0.0.1:1"


def test_created_key_is_private_and_its_public_key_is_printed_as_toml(tmp_path):
    path = tmp_path / "new" / "deploy.key"
    output = run_cli("deploy", create_key=True, key=path).stdout
    assert tomllib.loads(output) == {"deploy": {"keys": [read_public_key(path)]}}
    assert run_cli("deploy", show_key=True, key=path).stdout == output
    if sys.platform != "win32":
        assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_existing_key_is_never_replaced(key_path):
    content = key_path.read_bytes()
    assert "exists" in run_cli_expecting_error("deploy", create_key=True)
    assert key_path.read_bytes() == content


@pytest.mark.parametrize(("name", "expected_error"), [("absent.key", "--create-key"), ("model.onnx", "Ed25519")])
def test_missing_or_invalid_key_is_reported(directory, name, expected_error):
    options = {"mqtt": UNUSED_URL, "device": "drone", "key": directory / name}
    assert expected_error in run_cli_expecting_error("deploy", directory / "model.onnx", **options)


def test_private_key_in_a_profile_is_refused_and_not_echoed(tmp_path, key_path):
    path = write_profile(tmp_path, UNUSED_URL, deploy={"keys": [key_path.read_text()]})
    with pytest.raises(InputError, match=r"deploy\.keys\.0: expected a public key") as error_info:
        read_settings(path, Profile)
    assert "PRIVATE" not in str(error_info.value)
