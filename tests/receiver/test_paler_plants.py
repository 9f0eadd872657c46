"""Plants that are paler than the model's training range, in tiles and field maps."""

import numpy as np
import pytest

from edge_runtime.core.windows import Window
from edge_runtime.mapping.corrections import NODES_PER_AXIS, build_correction_tags
from edge_runtime.mapping.map_file import write_map
from edge_runtime.mapping.planes import ESTIMATE, FLAGS, compute_paler_mask
from edge_runtime.mqtt.tiles import Quantisation, decode_tile, encode_tile
from tests.support.corrected_maps import TIED_SUMMARY_FIELDS, MapSpec, write_field_map
from tests.support.pale_plants import TREE_COUNT, map_image, write_trees

PALER_BOUND = 35.0


def write_paler_frame(directory, index, estimate, offset):
    """Write a map in which every pixel is paler, and whose correction adds `offset`."""
    spec = MapSpec(
        index,
        10 * index,
        summary_fields=TIED_SUMMARY_FIELDS | {"paler_than": PALER_BOUND, "paler": 1, "outside_domain": 1},
    )
    planes = np.ones((4, *spec.shape), np.float32)
    planes[ESTIMATE] = estimate
    tags = build_correction_tags([spec.build_correction(offsets=[offset] * NODES_PER_AXIS**2)])
    blocks = [(Window.from_shape(spec.shape), planes)]
    return write_map(
        directory / f"map-{index}.tif", spec.grid, blocks, spec.build_summary, 1, tags, paler_bound=PALER_BOUND
    )


@pytest.mark.parametrize(("estimate", "offset", "expected_paler"), [(20, 0, 1), (1, -3, 1), (34, 3, 0)])
def test_paler_plants_do_not_make_field_map_unfit(estimate, offset, expected_paler, tmp_path):
    summary = write_field_map(
        tmp_path, [write_paler_frame(tmp_path, index, estimate, offset) for index in range(2)]
    ).summary
    assert summary.paler == summary.outside_domain == expected_paler
    assert summary.verdict != "unfit"
    assert summary.minimum >= 0


def test_tile_round_trip_preserves_paler_mask(tmp_path):
    map_file = map_image(write_trees(tmp_path / "trees.tif", np.linspace(5, 69, TREE_COUNT)), "forest")
    summary = map_file.summary
    planes = map_file.read()
    quantisation = Quantisation.from_summary(summary)
    payload = encode_tile(planes, Window.from_shape(map_file.grid.shape), map_file.grid, summary, quantisation)
    received = decode_tile(payload, map_file.grid.shape, quantisation)
    assert 0 < summary.paler < summary.outside_domain
    np.testing.assert_array_equal(
        compute_paler_mask(received[ESTIMATE], received[FLAGS], summary.paler_bound),
        compute_paler_mask(planes[ESTIMATE], planes[FLAGS], summary.paler_bound),
    )
