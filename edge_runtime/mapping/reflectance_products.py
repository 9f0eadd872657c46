"""Writes the outputs of `calibrate` for one scene: its reflectance file and its preview images."""

from pathlib import Path

from edge_runtime.core.scene import Scene
from edge_runtime.features.leaves import Leaves, try_find_leaves
from edge_runtime.io.outputs import get_ground_image_path, get_preview_path
from edge_runtime.mapping.ground_preview import draw_ground_image
from edge_runtime.mapping.preview import draw_leaves
from edge_runtime.render.thumbnail import Thumbnail
from edge_runtime.sensors.reflectance_file import write_reflectance


def write_reflectance_products(scene: Scene, path: Path, threads: int | None = None) -> Leaves | None:
    """Write `scene` to `path`, with its ground image and an image of any leaves, and return those leaves."""
    leaves = try_find_leaves(scene)
    thumbnail = Thumbnail(scene)

    def draw_images() -> dict[str, bytes]:
        images = {get_ground_image_path(path).name: draw_ground_image(thumbnail, scene.metadata)}
        if leaves:
            images[get_preview_path(path).name] = draw_leaves(leaves)
        return images

    write_reflectance(scene, path, threads, on_window=thumbnail.add_window, build_sidecar_files=draw_images)
    return leaves
