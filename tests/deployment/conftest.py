"""Fixtures for the tests of deployment."""

import pytest

from edge_runtime.deployment.keys import KEY_VARIABLE, create_key, read_private_key, read_public_key
from tests.support.builders import make_identity_model, write_file


@pytest.fixture
def key_path(tmp_path, monkeypatch):
    """Return the path of a new private key, which is the default one."""
    path = tmp_path / "deploy.key"
    create_key(path)
    monkeypatch.setenv(KEY_VARIABLE, str(path))
    return path


@pytest.fixture
def private_key(key_path):
    return read_private_key(key_path)


@pytest.fixture
def deploy_settings(key_path):
    """Return the [deploy] table of a profile that trusts `key_path`."""
    return {"keys": [read_public_key(key_path)]}


@pytest.fixture(scope="session")
def profile_model():
    return make_identity_model("100 * NDRE")


@pytest.fixture(scope="session")
def new_model():
    return make_identity_model("120 * NDRE")


@pytest.fixture
def directory(tmp_path, profile_model):
    """Return a device's directory, with the profile's model."""
    write_file(profile_model, tmp_path / "model.onnx")
    return tmp_path
