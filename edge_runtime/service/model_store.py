"""The deployed models in the state directory.

A model file is complete and durable before the index lists it, and is deleted only after the index has dropped it.
Replacing the index is therefore the one step that changes the models, and a kill leaves either the old or the new set.
"""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from edge_runtime.core.errors import ModelError
from edge_runtime.core.strict_model import StrictModel
from edge_runtime.io.outputs import replace_file, stage_outputs, sync_directory
from edge_runtime.mqtt.deployment import Outcome, Sha256

MAX_OUTCOME_COUNT = 5
_MAX_WITHDRAWN_COUNT = 100
_INDEX_FILE = "index.json"


class ModelIndex(StrictModel):
    """The deployed models, oldest first; those that were rolled back; and the outcomes of the latest changes."""

    deployed: tuple[Sha256, ...] = ()
    withdrawn: tuple[Sha256, ...] = ()
    outcomes: tuple[Outcome, ...] = ()


class PartialModel:
    """The file in `directory` that receives the model `sha256`. It persists, so that a transfer can resume."""

    def __init__(self, directory: Path, sha256: str) -> None:
        self._sha256 = sha256
        self.path = directory / f"{sha256}.part"
        for other_path in set(directory.glob("*.part")) - {self.path}:
            other_path.unlink()
        self.path.touch()
        self.size = self.path.stat().st_size

    def append_chunk(self, chunk: bytes) -> None:
        """Append `chunk` to the file."""
        with self.path.open("ab") as file:
            file.write(chunk)
        self.size += len(chunk)

    def is_intact(self) -> bool:
        """Return whether the content has the expected SHA-256."""
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == self._sha256


class ModelStore:
    """The model files in `directory`, named by their SHA-256, and their index. Opening it changes nothing.

    Attributes
    ----------
    index_error : str or None
        Set if the index was damaged or missing, and was rebuilt from the files.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.fallback_path = directory / "fallback.model"  # a copy of the profile's last model that worked
        self.index_error: str | None = None
        index_path = directory / _INDEX_FILE
        try:
            self.index = ModelIndex.model_validate_json(index_path.read_bytes())
        except FileNotFoundError, NotADirectoryError, ValidationError:
            paths = sorted(directory.glob(f"{'[0-9a-f]' * 64}.onnx"), key=os.path.getmtime)
            self.index = ModelIndex(deployed=tuple(path.stem for path in paths))
            if paths:
                self.index_error = f"{index_path} is damaged or missing; the models are in the order of their arrival"

    def get_model_path(self, sha256: str) -> Path:
        """Return the path of the deployed model `sha256`."""
        return self.directory / f"{sha256}.onnx"

    def add_model_file(self, partial_model: PartialModel, sha256: str) -> None:
        """Make a verified `partial_model` the durable file of the model `sha256`. It is not yet listed."""
        self._write_index(self.index)  # without an index, the next start would list every file
        with partial_model.path.open("r+b") as file:
            os.fsync(file.fileno())
        replace_file(partial_model.path, self.get_model_path(sha256))
        sync_directory(self.directory)

    def commit_index(self, deployed: Sequence[str], outcome: Outcome, withdrawn: Sequence[str] = ()) -> None:
        """List exactly `deployed`, store `outcome` with that, and delete every other model file."""
        all_withdrawn = [sha256 for sha256 in (*self.index.withdrawn, *withdrawn) if sha256 not in deployed]
        index = ModelIndex(
            deployed=tuple(deployed),
            withdrawn=tuple(all_withdrawn[-_MAX_WITHDRAWN_COUNT:]),
            outcomes=(*self.index.outcomes, outcome)[-MAX_OUTCOME_COUNT:],
        )
        self._write_index(index)
        for path in self.directory.glob("*.onnx"):
            if path.stem not in deployed:
                with suppress(OSError):  # the change stands, and the next one deletes the file
                    path.unlink()

    def write_fallback(self, source_path: Path, sha256: str) -> None:
        """Copy the model `sha256` from `source_path` to `fallback_path`. Raise ModelError if that file has changed."""
        content = source_path.read_bytes()
        if hashlib.sha256(content).hexdigest() != sha256:
            raise ModelError(f"{source_path} has changed since it was loaded")
        self._write_file(self.fallback_path.name, content)

    def _write_index(self, index: ModelIndex) -> None:
        self._write_file(_INDEX_FILE, index.model_dump_json().encode())
        self.index = index
        self.index_error = None

    def _write_file(self, name: str, content: bytes) -> None:
        with stage_outputs(self.directory) as temp_directory:
            (temp_directory / name).write_bytes(content)
        sync_directory(self.directory)
