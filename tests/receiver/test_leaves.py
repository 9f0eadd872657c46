"""The outlines of a scan's leaves, from the device's map to the receiver's."""

import json

import pytest
import shapely

from edge_runtime.mapping.leaf_outlines import LEAVES_TAG, MERGED_LEAVES_TAG
from edge_runtime.mqtt.messages import iter_map_messages
from edge_runtime.mqtt.topics import MapTopic
from edge_runtime.receiver.assembler import Assembler
from edge_runtime.receiver.zone_outlines import read_zone_outlines
from edge_runtime.zones.leaf_table import compute_leaf_rows, read_leaf_zones
from tests.support.corrected_maps import MapSpec


def test_leaves_keep_their_numbers_in_a_coarse_and_then_a_full_copy(tmp_path, monkeypatch):
    leaves = [shapely.box(20, 20, 100, 60), shapely.box(200, 20, 280, 80)]
    tags = {LEAVES_TAG: json.dumps([leaf.wkt for leaf in leaves]), MERGED_LEAVES_TAG: "[2]"}
    monkeypatch.setattr("tests.support.corrected_maps.build_correction_tags", lambda _: tags)
    map_file = MapSpec(0, 0, (100, 300), summary_fields={"placement": None}).write_map_file(tmp_path, 40)
    assembler = Assembler(tmp_path / "received")
    reductions = []
    for message in iter_map_messages(map_file, compute_leaf_rows(map_file), "rig", ["coarse", "full"]):
        for topic in assembler.store_message(MapTopic.from_topic(message.topic), message.payload):
            received = assembler.assemble_map(topic).map_file
            reductions.append(received.summary.reduction)
            bounds = shapely.bounds(read_zone_outlines(received, ["1", "2"]))
            assert bounds * reductions[-1] == pytest.approx(shapely.bounds(leaves))
            assert [bool(zone.diagnostics) for zone in read_leaf_zones(received)] == [False, True]
    assert reductions == [2, 1]
