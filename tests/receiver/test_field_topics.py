"""The retained field topics, through a real Mosquitto and as a plain mosquitto_sub gets them."""

import json
import sqlite3
from contextlib import ExitStack, closing

import jsonschema
import pytest

from edge_runtime.mqtt.broker import Broker
from edge_runtime.mqtt.topics import MAX_MESSAGE_BYTES
from edge_runtime.receiver.field_map import FieldMap
from edge_runtime.receiver.field_records import FieldPlot, write_field_record
from edge_runtime.receiver.flights import FlightTracker
from edge_runtime.receiver.receiver import Receiver
from tests.support.builders import read_rows
from tests.support.clocks import read_accelerated_clock
from tests.support.processes import REPOSITORY_ROOT, Listener, wait_until
from tests.support.replay import (
    PLOTS,
    ReplayDevice,
    prepare_flight,
    prepare_messages,
    read_retained_fields,
    run_until,
    write_frame,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranking_flight(tmp_path_factory):
    return prepare_flight(tmp_path_factory.mktemp("maps"), "a")


@pytest.fixture(scope="module")
def spad_flight(tmp_path_factory):
    return prepare_flight(tmp_path_factory.mktemp("maps"), "b", replaces="a", first_sequence=4)


def open_receiver(broker, directory, **options):
    return Receiver(Broker(url=broker.url), directory, clock=read_accelerated_clock, **options)


def list_field_messages(listener):
    """Return (topic after "field/", JSON or None if it clears the topic) for each field message so far."""
    return [
        (topic.partition("/field/")[2], json.loads(payload) if payload else None)
        for topic, payload in list(listener.messages)
        if "/field/" in topic
    ]


def wait_for_field(receiver, listener, field_id, **expected):
    def has_expected_summary():
        summary = dict(list_field_messages(listener)).get(field_id) or {}
        return expected.items() <= summary.items()

    run_until(receiver, has_expected_summary)


def assert_broker_was_always_consistent(listener):
    """After each message, the broker held at most one table, and a complete summary had all its parts."""
    retained = {}
    for topic, message in list_field_messages(listener):
        retained = {key: value for key, value in (retained | {topic: message}).items() if value}
        assert len({value["id"] for value in retained.values()}) <= 1
        for summary in [value for value in retained.values() if value.get("complete")]:
            revisions = [value["revision"] for value in retained.values() if "rows" in value]
            assert revisions == [summary["revision"]] * summary["parts"]


def write_large_record(directory, plot_count):
    map_file = write_frame(directory / "drone", "b", 0, placement=None)
    fields = {"map": "m" * 70, "file": "f" * 74, "captured_at": None, "target": "spad", "unit": "SPAD", "verdict": "ok"}
    plots = [FieldPlot(id=f"葡萄-{index}", mean=index, **fields) for index in range(plot_count)]
    write_field_record(directory / "drone", map_file, plots)


def test_flight_grows_completes_and_reopens(tmp_path, mosquitto, ranking_flight):
    broker = mosquitto()
    with Listener(broker.url) as listener, open_receiver(broker, tmp_path) as receiver:
        device = ReplayDevice(listener.client)
        device.send_flight(ranking_flight[:2])
        device.send_status()
        wait_for_field(receiver, listener, "field-a-0", state="growing", complete=False, map_count=2)
        device.send_status(has_ended=True)
        wait_for_field(receiver, listener, "field-a-0", state="complete", complete=True, map_count=2)
        device.send_messages(ranking_flight[2])
        wait_for_field(receiver, listener, "field-a-0", complete=False, map_count=3)
        device.send_status(has_ended=True)
        wait_for_field(receiver, listener, "field-a-0", complete=True, map_count=3)
    assert_broker_was_always_consistent(listener)
    retained = read_retained_fields(broker)
    assert retained.keys() == {"drone/field/field-a-0", "drone/field/field-a-0/plots/0"}
    summary = retained["drone/field/field-a-0"]
    part = retained["drone/field/field-a-0/plots/0"]
    frame_part = listener.get_json_payloads("/zones/0")[0]
    for name, message in {"field": summary, "summary": summary, "field-plots": part, "zones": frame_part}.items():
        jsonschema.validate(message, json.loads((REPOSITORY_ROOT / f"docs/schemas/{name}.json").read_text("utf-8")))
    assert summary["codes"][-1] == "field-blended"
    table = read_rows(tmp_path / "drone/mosaics/field-a-0.zones.csv")
    assert [(row["mean"], row["looks"]) for row in part["rows"]] == [
        (float(row["mean"]), int(row["looks"])) for row in table
    ]
    assert [(row["id"], row["codes"]) for row in part["rows"]] == [("west", []), ("=east", [])]
    assert frame_part["provisional"]
    assert frame_part["rows"][0]["codes"] == ["provisional"]
    assert read_rows(tmp_path / "drone/a-0.zones.csv")[0]["note"].startswith("provisional")


def test_remapped_flight_replaces_the_ranking_across_a_restart(tmp_path, mosquitto, ranking_flight, spad_flight):
    broker = mosquitto()
    with Listener(broker.url) as listener:
        device = ReplayDevice(listener.client)
        with open_receiver(broker, tmp_path) as receiver:
            device.send_flight(ranking_flight)
            device.send_status(has_ended=True)
            wait_for_field(receiver, listener, "field-a-0", complete=True)
            device.send_flight(spad_flight[:2])
            device.send_status(has_ended=True, remapping=1)
            wait_for_field(receiver, listener, "field-a-0", state="remapping", complete=False, map_count=3)
        with open_receiver(broker, tmp_path) as receiver:
            device.send_messages(spad_flight[2])
            device.send_status(has_ended=True)
            wait_for_field(receiver, listener, "field-b-0", complete=True, map_count=3, replaces=["field-a-0"])
    assert_broker_was_always_consistent(listener)
    retained = read_retained_fields(broker)
    assert retained.keys() == {"drone/field/field-b-0", "drone/field/field-b-0/plots/0"}
    rows = retained["drone/field/field-b-0/plots/0"]["rows"]
    assert [(row["mean"], row["unit"]) for row in rows] == [(pytest.approx(40), "SPAD")] * 2
    assert [path.name for path in tmp_path.glob("drone/mosaics/*.tif")] == ["field-b-0.tif"]


def test_partly_remapped_flight_is_never_complete(tmp_path, mosquitto, ranking_flight, spad_flight):
    broker = mosquitto()
    with Listener(broker.url) as listener, open_receiver(broker, tmp_path) as receiver:
        device = ReplayDevice(listener.client)
        device.send_flight(ranking_flight)
        wait_for_field(receiver, listener, "field-a-0", map_count=3)
        device.send_flight(spad_flight[:2])
        device.send_status(has_ended=True)
        wait_for_field(receiver, listener, "field-b-0", state="partial", complete=False, omitted_map_count=1)
    assert_broker_was_always_consistent(listener)
    assert "field-partial" in read_retained_fields(broker)["drone/field/field-b-0"]["codes"]


def test_large_table_is_split_and_a_shorter_one_clears_the_rest(tmp_path, mosquitto):
    broker = mosquitto()
    write_large_record(tmp_path, 20_000)
    with Listener(broker.url) as listener, open_receiver(broker, tmp_path) as receiver:
        run_until(receiver, lambda: any(topic.endswith("field/b-0") for topic, _ in listener.messages))
    assert max(len(topic) + len(payload) for topic, payload in listener.messages) <= MAX_MESSAGE_BYTES
    retained = read_retained_fields(broker)
    parts = [retained[f"drone/field/b-0/plots/{index}"] for index in range(retained["drone/field/b-0"]["parts"])]
    assert [row["mean"] for part in parts for row in part["rows"]] == list(range(20_000))
    assert "wkt" not in parts[0]["rows"][0]
    write_large_record(tmp_path, 3)
    with open_receiver(broker, tmp_path):
        pass
    assert read_retained_fields(broker).keys() == {"drone/field/b-0", "drone/field/b-0/plots/0"}


def test_topics_are_restored_after_a_broker_restart_and_not_repeated_otherwise(tmp_path, mosquitto):
    broker = mosquitto()
    write_large_record(tmp_path, 3)
    with open_receiver(broker, tmp_path) as receiver:
        expected = run_until(receiver, lambda: len(fields := read_retained_fields(broker)) == 2 and fields)
        broker.restart()
        run_until(receiver, lambda: read_retained_fields(broker) == expected)
    with Listener(broker.url) as listener:
        with open_receiver(broker, tmp_path):
            pass
        listener.client.publish("done", b"1", qos=1)
        wait_until(lambda: listener.get_json_payloads("done"))
    assert len(list_field_messages(listener)) == 2  # the retained ones alone


def test_maps_are_received_while_the_broker_denies_the_field_topics(tmp_path, mosquitto, ranking_flight):
    access_path = tmp_path / "acl"
    access_path.write_text("topic readwrite #\ntopic deny spadmap/v1/+/field/#\n")
    broker = mosquitto(f"acl_file {access_path}")
    with Listener(broker.url) as listener, open_receiver(broker, tmp_path / "out") as receiver:
        device = ReplayDevice(listener.client)
        device.send_flight(ranking_flight[:2])
        (message,) = run_until(receiver, lambda: receiver.subscriber.errors.messages)
        assert "refused spadmap/v1/drone/field/#" in message
        device.send_messages(ranking_flight[2])
        run_until(receiver, lambda: len(listener.get_json_payloads("/receipt")) == 3)


def test_receivers_share_a_fleet_by_device(tmp_path, mosquitto, ranking_flight):
    broker = mosquitto()
    shares = {"north": ["one", "two"], "south": ["three"]}
    with ExitStack() as stack:
        listener = stack.enter_context(Listener(broker.url))
        receivers = {
            name: stack.enter_context(open_receiver(broker, tmp_path, devices=devices, name=name))
            for name, devices in shares.items()
        }
        observer = stack.enter_context(open_receiver(broker, tmp_path / ".observer", devices=["one"], name="observer"))
        for name, devices in shares.items():
            for device in (ReplayDevice(listener.client, device_name) for device_name in devices):
                device.send_status(receiver=name)
                device.send_flight(ranking_flight[:2])
                device.send_status(receiver=name, has_ended=True)
        run_until(observer, lambda: observer.catalog.get_record("one", "field-a-0"))
        observer.__exit__(None)
        assert not list_field_messages(listener)  # the device names another receiver
        for name, receiver in receivers.items():
            run_until(
                receiver,
                lambda receiver=receiver, name=name: all(
                    (record := receiver.catalog.get_record(device, "field-a-0")) and record.summary.complete
                    for device in shares[name]
                ),
            )
    assert {name: sorted(receiver.map_counts) for name, receiver in receivers.items()} == shares
    assert sum(message.get("complete", 0) for message in read_retained_fields(broker).values()) == 3
    with closing(sqlite3.connect(tmp_path / "spadmap.gpkg")) as connection:
        assert connection.execute("SELECT count(*) FROM flights WHERE complete").fetchone() == (3,)


def test_second_map_of_an_orthomosaic_replaces_the_first(tmp_path, mosquitto):
    broker = mosquitto()
    with Listener(broker.url) as listener, open_receiver(broker, tmp_path / "out") as receiver:
        device = ReplayDevice(listener.client)
        for sequence, model in enumerate("ab", 1):
            map_file = write_frame(tmp_path, model, 0, placement=None, frame_count=None)
            device.send_messages(prepare_messages(map_file, PLOTS, sequence))
            wait_for_field(receiver, listener, f"{model}-0", complete=True, plot_count=1)
    assert_broker_was_always_consistent(listener)
    assert not listener.get_json_payloads("/zones/0")[0]["provisional"]
    assert read_retained_fields(broker)["drone/field/b-0/plots/0"]["rows"][0]["mean"] == 40


@pytest.mark.parametrize("method", [(FieldMap, "write_outputs"), (FlightTracker, "add_map")])
def test_ctrl_c_completes_no_flight_that_lacks_a_map(tmp_path, mosquitto, ranking_flight, monkeypatch, method):
    def interrupt_once(*_):
        wait_until(lambda: receiver.subscriber.statuses.get("drone"))
        monkeypatch.undo()
        raise KeyboardInterrupt

    broker = mosquitto()
    with Listener(broker.url) as listener:
        device = ReplayDevice(listener.client)
        with open_receiver(broker, tmp_path) as receiver:
            device.send_flight(ranking_flight[:2])
            wait_for_field(receiver, listener, "field-a-0", map_count=2)
            monkeypatch.setattr(*method, interrupt_once)
            device.send_messages(ranking_flight[2])
            device.send_status(has_ended=True)
            receiver.receive_maps()
        summary = receiver.catalog.get_record("drone", "field-a-0").summary
        assert summary.state == "growing"
        assert summary.map_count == (3 if FieldMap in method else 2)
        with open_receiver(broker, tmp_path) as receiver:
            wait_for_field(receiver, listener, "field-a-0", complete=True, map_count=3)
