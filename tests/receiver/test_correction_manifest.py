"""The corrections that a manifest carries."""

import json

import numpy as np

from edge_runtime.mapping.corrections import MAX_CORRECTIONS, NODES_PER_AXIS
from edge_runtime.mqtt.manifest import decode_item
from edge_runtime.mqtt.messages import iter_map_messages
from tests.support.corrected_maps import MapSpec


def encode_manifest(directory, corrections):
    *_, message = iter_map_messages(MapSpec(0, 0).write_map_file(directory, 40, corrections), [], "drone", ["full"])
    return message.payload


def test_manifest_with_all_shifts_round_trips_in_half_the_message_limit(tmp_path):
    spec = MapSpec(
        1,
        0,
        move=(-12.345, -12.345, -123.456, 0.98765),
        shifts=np.full((NODES_PER_AXIS, NODES_PER_AXIS), -12.34 - 12.34j),
    )
    correction = spec.build_correction(
        id="m" * 100, offsets=[-0.00012] * NODES_PER_AXIS**2, position_error=0.123, is_tied=False
    )
    payload = encode_manifest(tmp_path, [correction] * MAX_CORRECTIONS)
    assert len(payload) < 30_000
    assert decode_item(payload).corrections == (correction,) * MAX_CORRECTIONS


def test_absent_correction_keys_are_not_sent(tmp_path):
    item = json.loads(encode_manifest(tmp_path, [MapSpec(1, 0).build_correction()]))
    (correction,) = item["properties"]["spadmap:corrections"]
    assert correction.keys() == {"id", "number", "move", "offsets"}
