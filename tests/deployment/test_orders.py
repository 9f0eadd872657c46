"""What a device accepts and refuses, and what a kill leaves behind. No broker is involved."""

import itertools
import os
import shutil
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from edge_runtime.mqtt.deployment import ChunkAddress
from edge_runtime.sensors.cameras.registry import CAMERAS
from edge_runtime.service import model_installer
from edge_runtime.service.deployments import CHALLENGE_LIFETIME_SECONDS
from tests.support.builders import make_identity_model, write_file
from tests.support.deployments import compute_sha256, make_field_scope, open_offline_device
from tests.support.processes import write_profile

UNUSED_URL = "mqtt://127.0.0.1:1"


@pytest.fixture
def profile_path(directory, deploy_settings):
    return write_profile(directory, UNUSED_URL, deploy=deploy_settings, input={"camera": "mavic3m"})


@pytest.fixture
def device(profile_path):
    with open_offline_device(profile_path) as device:
        yield device


def deploy(device, private_key, content):
    return device.send_order(device.make_order(private_key, content), content)


def assert_refused(device, profile_model, code):
    assert device.active_sha256 == compute_sha256(profile_model)
    assert f"refused a deployment ({code})" in device.errors.messages[0]
    assert [path.name for path in device.models.store.directory.iterdir()] == ["fallback.model"]


def test_device_without_keys_accepts_nothing(directory, private_key, profile_model, new_model):
    with open_offline_device(write_profile(directory, UNUSED_URL)) as device:
        assert deploy(device, private_key, new_model) == "unsigned"
        assert_refused(device, profile_model, "unsigned")


def test_order_of_another_key_is_refused(device, profile_model, new_model):
    assert deploy(device, Ed25519PrivateKey.generate(), new_model) == "unsigned"
    assert_refused(device, profile_model, "unsigned")


@pytest.mark.parametrize(
    "change",
    [
        {"signature": ""},
        {"signature": "not base64 é"},
        {"device": "other"},
        {"action": "rollback"},
        {"sha256": "0" * 64},
        {"size": 10},
        {"challenge": "other"},
        {"id": "other"},
    ],
    ids=str,
)
def test_signature_covers_every_field(device, private_key, profile_model, new_model, change):
    order = device.make_order(private_key, new_model).model_copy(update=change)
    assert device.send_order(order, new_model) == "unsigned"
    assert_refused(device, profile_model, "unsigned")


def test_order_for_another_device_is_refused(device, private_key, profile_model, new_model):
    device.send_order(device.make_order(private_key, new_model, device="other"), new_model)
    assert_refused(device, profile_model, "replayed")


def test_malformed_order_is_reported(device):
    device.handler.handle_order(b'{"action": "deploy"}')
    assert "the order is not valid" in device.errors.messages[0]


def test_altered_content_is_refused_without_being_parsed(device, private_key, profile_model, new_model, monkeypatch):
    monkeypatch.setattr(device.models, "read_model", lambda _: pytest.fail("unsigned content was parsed"))
    assert device.send_order(device.make_order(private_key, new_model), profile_model + bytes(100)) == "altered"
    assert_refused(device, profile_model, "altered")


def test_chunks_cannot_exceed_the_signed_size(device, private_key, new_model):
    order = device.make_order(private_key, new_model)
    device.handler.handle_order(order.model_dump_json().encode())
    for offset in (5000, 0, len(new_model), 100_000):
        device.handler.handle_chunk(ChunkAddress(order.id, offset), bytes(100_000))
    assert [path.stat().st_size for path in device.models.store.directory.glob("*.part")] == [len(new_model)]


def test_oversized_model_is_refused_before_its_transfer(device, private_key, profile_model, new_model):
    assert device.send_order(device.make_order(private_key, new_model, size=65_000_000), new_model) == "oversized"
    assert_refused(device, profile_model, "oversized")


@pytest.mark.parametrize("is_model", [True, False], ids=["other bands", "not a model"])
def test_unsuitable_content_is_refused(device, private_key, profile_model, is_model):
    content = make_identity_model("blue / red", CAMERAS["rededge"]) if is_model else b"a letter"
    assert deploy(device, private_key, content) == "unsuitable"
    assert_refused(device, profile_model, "unsuitable")


@pytest.mark.parametrize("event", ["rollback", "restart", "lost database", "lost state"])
def test_order_cannot_be_replayed(profile_path, private_key, profile_model, new_model, event):
    with open_offline_device(profile_path) as device:
        order = device.make_order(private_key, new_model)
        assert device.send_order(order, new_model) == "done"
        assert device.send_order(device.make_order(private_key)) == "done"
        if event == "rollback":
            device.send_order(order, new_model)
            assert "replayed" in device.errors.messages[0]
    state_directory = profile_path.parent / "state"
    if event == "lost database":
        (state_directory / "outbox.sqlite").unlink()
    if event == "lost state":
        shutil.rmtree(state_directory)
    with open_offline_device(profile_path) as device:
        if event != "rollback":
            device.send_order(order, new_model)
            assert "replayed" in device.errors.messages[0]
        assert device.active_sha256 == compute_sha256(profile_model)


def test_undelivered_order_expires(device, private_key, profile_model, new_model):
    order = device.make_order(private_key, new_model)
    device.clock.advance(CHALLENGE_LIFETIME_SECONDS)
    assert device.send_order(order, new_model) is None
    assert "replayed" in device.errors.messages[0]
    assert device.active_sha256 == compute_sha256(profile_model)
    assert device.send_order(device.make_order(private_key, new_model, id=order.id), new_model) == "done"


def test_transfer_outlasts_its_challenge(device, private_key, new_model):
    order = device.make_order(private_key, new_model)
    assert device.send_order(order, new_model[:100]) is None
    device.clock.advance(2 * CHALLENGE_LIFETIME_SECONDS)
    assert device.send_order(order, new_model) == "done"


def test_rollback_undoes_one_deployment_at_a_time(device, private_key, profile_model, new_model):
    third_model = make_identity_model("130 * NDRE")
    for content in (new_model, third_model, new_model):
        assert deploy(device, private_key, content) == "done"
    for expected in (third_model, new_model, profile_model):
        assert device.send_order(device.make_order(private_key)) == "done"
        assert device.active_sha256 == compute_sha256(expected)
    assert device.send_order(device.make_order(private_key)) == "not-held"


def test_rollback_of_a_named_model_keeps_the_later_one(device, private_key, new_model):
    third_model = make_identity_model("130 * NDRE")
    deploy(device, private_key, new_model)
    deploy(device, private_key, third_model)
    assert device.send_order(device.make_order(private_key, sha256=compute_sha256(new_model))) == "done"
    assert list(device.models.deployed_cards) == [compute_sha256(third_model)]


def test_later_order_supersedes_an_unfinished_one(device, private_key, profile_model, new_model):
    order = device.make_order(private_key, profile_model)
    assert device.send_order(order, profile_model[:100]) is None
    assert deploy(device, private_key, new_model) == "done"
    assert {outcome.order: outcome.code for outcome in device.get_report().outcomes}[order.id] == "superseded"


def test_full_store_drops_only_a_superseded_model(device, private_key, monkeypatch):
    monkeypatch.setattr(model_installer, "MAX_DEPLOYED_COUNT", 2)
    west, east, newer_east, north = (
        make_identity_model(f"{100 + index} * NDRE", scope=make_field_scope(*centre))
        for index, centre in enumerate([(0, 0), (2000, 0), (2005, 0), (0, 2000)])
    )
    codes = [deploy(device, private_key, content) for content in (west, east, newer_east, north)]
    assert codes == ["done", "done", "done", "storage"]
    assert set(device.models.deployed_cards) == {compute_sha256(west), compute_sha256(newer_east)}


@pytest.mark.parametrize("name", ["index.json", "*.onnx"])
def test_damaged_store_is_reported_and_leaves_a_model(profile_path, private_key, profile_model, new_model, name):
    with open_offline_device(profile_path) as device:
        deploy(device, private_key, new_model)
        (path,) = device.models.store.directory.glob(name)
    path.write_bytes(b"")
    with open_offline_device(profile_path) as device:
        assert "damaged" in device.errors.messages[0]
        assert device.active_sha256 == compute_sha256(new_model if name == "index.json" else profile_model)
        assert deploy(device, private_key, new_model) == "done"
        assert device.errors.messages == ()


def test_swapped_file_with_other_bands_is_not_used_even_after_a_restart(profile_path, profile_model):
    with open_offline_device(profile_path) as device:
        write_file(make_identity_model("blue / red", CAMERAS["rededge"]), profile_path.with_name("model.onnx"))
        device.models.refresh_profile_model()
        assert device.active_sha256 == compute_sha256(profile_model)
    with open_offline_device(profile_path) as device:
        assert device.active_sha256 == compute_sha256(profile_model)
        assert "still using the earlier model" in device.errors.messages[0]


@pytest.mark.parametrize("action", ["deploy", "rollback"])
def test_kill_at_each_step_leaves_a_working_model(profile_path, private_key, new_model, action):
    """A copy of the models' directory before and after each file operation is what a kill there would leave."""
    models_directory = profile_path.parent / "state/models"
    third_model = make_identity_model("130 * NDRE")
    snapshots = []
    numbers = itertools.count()

    def take_snapshot():
        snapshots.append(shutil.copytree(models_directory, profile_path.parent / f"snapshot-{next(numbers)}"))

    def add_snapshots(function):
        def call_function(*arguments, **options):
            take_snapshot()
            result = function(*arguments, **options)
            take_snapshot()
            return result

        return call_function

    with open_offline_device(profile_path) as device:
        deploy(device, private_key, new_model)
        if action == "rollback":
            deploy(device, private_key, third_model)
        before = device.active_sha256
        content = third_model if action == "deploy" else None
        order = device.make_order(private_key, content)
        with pytest.MonkeyPatch.context() as patch:
            for owner, name in ((os, "fsync"), (Path, "replace"), (Path, "unlink"), (Path, "touch"), (Path, "open")):
                patch.setattr(owner, name, add_snapshots(getattr(owner, name)))
            assert device.send_order(order, content or b"") == "done"
        after = device.active_sha256
    active_hashes = []
    for snapshot in snapshots:
        shutil.rmtree(models_directory)
        snapshot.rename(models_directory)
        with open_offline_device(profile_path) as device:
            active_hashes.append(device.active_sha256)
            assert device.errors.messages == ()
            assert device.models.get_model(device.active_sha256).typical_value
            # A sender repeats its order unless the device reports it, so it takes effect exactly once.
            is_reported = order.id in {outcome.order for outcome in device.get_report().outcomes}
            assert is_reported == (device.active_sha256 == after)
            if not is_reported:
                device.send_order(device.make_order(private_key, content, id=order.id), content or b"")
                assert device.active_sha256 == after
    assert [sha256 for sha256, _ in itertools.groupby(active_hashes)] == [before, after]
