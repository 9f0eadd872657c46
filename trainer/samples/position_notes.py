"""Notes on the readings that are located in a scene's uncertain regions."""

from collections.abc import Mapping, Sequence

import numpy as np

from edge_runtime.core.formatting import format_list
from edge_runtime.core.scene import Scene
from edge_runtime.mapping.position_errors import build_position_errors, format_distance
from edge_runtime.mapping.uncertain_regions import project_outlines
from trainer.samples.regions import RegionMean


def describe_uncertain_readings(
    matches: Mapping[int, tuple[Scene, RegionMean]], line_numbers: Sequence[int]
) -> list[str]:
    """Return a note for each scene that has readings in its uncertain regions.

    Parameters
    ----------
    matches : mapping
        The scene and the measurement of each reading that is located by coordinates, by row index.
    line_numbers : sequence of int
        The line of each row in the file of readings.
    """
    notes = []
    for scene in dict.fromkeys(scene for scene, _ in matches.values()):
        accuracy = scene.metadata.position_accuracy
        if accuracy is None or not accuracy.regions or not scene.grid.compute_corners():
            continue
        region_outlines = project_outlines(accuracy.regions, scene.grid)
        position_errors = build_position_errors(accuracy, region_outlines)
        rows = np.array([row for row, (matched_scene, _) in matches.items() if matched_scene is scene])
        outlines = np.array([matches[row][1].outline for row in rows], object)
        is_uncertain = position_errors.compute_uncertain_mask(outlines)
        if is_uncertain.any():
            largest_error = position_errors.compute_errors(outlines[is_uncertain]).max()
            notes.append(
                f"{scene.metadata.source}: {is_uncertain.sum()} reading(s) lie on ground that may be "
                f"{format_distance(largest_error)} off, so they may be joined to other plants; "
                f"see line(s) {format_list(line_numbers[row] for row in rows[is_uncertain])}"
            )
    return notes
