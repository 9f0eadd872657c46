"""The arguments that opened a scene. A pickle holds them, since a reader's open files and locks cannot be pickled."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from edge_runtime.core.errors import InputError
from edge_runtime.core.formatting import format_list
from edge_runtime.core.scene import Scene
from edge_runtime.inputs.loading import open_scenes
from edge_runtime.sensors.options import InputOptions


class SceneSource(NamedTuple):
    """The `inputs` and `options` that open a scene, and the `files` that identify it. All paths are absolute."""

    inputs: tuple[Path, ...]
    options: InputOptions
    files: tuple[Path, ...]

    @classmethod
    def from_arguments(cls, items: Sequence[object], options: InputOptions, reader: Scene) -> SceneSource | None:
        """Return the source of `reader`, which was opened from `items`, or None if those are data in memory."""
        paths = [Path(item) for item in items if isinstance(item, str | PathLike)]
        if not paths:
            return None
        option_paths = {name: value.absolute() for name, value in options if isinstance(value, Path)}
        absolute_options = options.model_copy(update=option_paths | {"panel": _make_absolute(options.panel)})
        return cls(_make_absolute(paths), absolute_options, _make_absolute(reader.files))

    def open_reader(self) -> Scene:
        """Open the scene again. Raise `InputError` if `inputs` no longer have a scene of exactly its `files`."""
        for reader in open_scenes(self.inputs, self.options, allow_panel_only=True):
            if {path.resolve() for path in reader.files} == {path.resolve() for path in self.files}:
                return reader
        raise InputError(
            f"the files of the pickled scene have changed in {format_list(self.inputs)}; open it with open_scene()"
        )


def _make_absolute(paths: Sequence[Path]) -> tuple[Path, ...]:
    return tuple(path.absolute() for path in paths)
