"""Stores the outlines of leaves in a map's tags, so that their numbers match those in its preview."""

import json

import shapely

from edge_runtime.features.leaves import Leaves

LEAVES_TAG = "SPADMAP_LEAVES"
MERGED_LEAVES_TAG = "SPADMAP_SEVERAL_LEAVES"


def build_leaf_tags(leaves: Leaves) -> dict[str, str]:
    """Return the tags with each leaf's WKT outline, in pixels, and the numbers of unsplit groups of leaves."""
    outlines = shapely.to_wkt(leaves.outlines).tolist()
    return {LEAVES_TAG: json.dumps(outlines), MERGED_LEAVES_TAG: json.dumps(leaves.unsplit_numbers)}
