"""Reads a field's boundary, and limits a scene to it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import shapely

from edge_runtime.core.errors import InputError
from edge_runtime.core.polygons import rasterise_polygon
from edge_runtime.core.scene import Grid, Scene
from edge_runtime.core.windows import Window
from edge_runtime.io.vector.options import VectorFileOptions
from edge_runtime.io.vector.reader import VectorFile, check_axis_order, project_locations


def read_boundary(
    path: Path, grid: Grid, options: VectorFileOptions | None = None
) -> list[tuple[str, shapely.Geometry]]:
    """Return the block name, which may be empty, and the outline in the pixels of `grid` of each polygon of `path`.

    Raises
    ------
    InputError
        If `path` has no polygon, or its polygons are on `grid` only with their axes swapped.
    """
    vector_file = VectorFile.from_path(path, options or VectorFileOptions(), role="boundary")
    if not (areas := vector_file.build_areas()):
        raise InputError(
            f"{path}: a boundary needs a polygon, as a geometry or in a wkt column; draw one round the field"
        )
    locations = list(areas.values())
    outlines = project_locations(locations, grid)
    if not shapely.intersects(outlines, shapely.box(0, 0, *grid.shape[::-1])).any():
        check_axis_order(path, locations, [grid])
    names = vector_file.get_block_names()
    return [(names[row], outline) for row, outline in zip(areas, outlines, strict=True) if outline]


class BoundedScene(Scene):
    """A scene with no data outside the boundary in `path`."""

    def __init__(self, scene: Scene, path: Path, options: VectorFileOptions | None = None) -> None:
        super().__init__(
            scene.bands,
            scene.grid,
            scene.metadata,
            files=scene.files,
            overlaps=scene.overlaps,
            stored_in_rows=scene.is_striped,
            stored_in_tiles=scene.is_tiled,
            sampling_threads=scene.sampling_thread_count,
        )
        self._scene = scene
        self._outline = shapely.union_all([outline for _, outline in read_boundary(path, scene.grid, options)])
        self.is_empty = not self._outline.intersects(shapely.box(0, 0, *scene.grid.shape[::-1]))

    def read_window(self, window: Window, bands: Sequence[int]) -> np.ndarray:
        """Return the scene's values in `window`, with NaN outside the boundary."""
        overlap = self._outline.intersection(
            shapely.box(window.left - 1, window.top - 1, window.right + 1, window.bottom + 1)
        )
        if not overlap.area:
            return np.full((len(bands), *window.shape), np.nan, np.float32)
        values = self._scene.read_window(window, bands)
        values[:, ~rasterise_polygon(self._outline, window)] = np.nan
        return values
