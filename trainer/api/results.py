"""What the results of the trainer's functions share: their tables of records, their notes and their models."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from edge_runtime.core.diagnostics import Diagnostic, Severity, restore_diagnostic
from edge_runtime.core.input_types import PathInput
from edge_runtime.core.tabular import RowTable, build_columns
from edge_runtime.io.outputs import check_output_paths, check_suffix
from edge_runtime.io.temporary import strip_temporary_directories


class Records(RowTable[dict[str, Any]]):
    """A list with a dict for each row, which converts to a data frame.

    Examples
    --------
    >>> from spadmap import train
    >>> held_out = train.adapt_model("mavic3m", "samples.csv", target="spad").held_out
    >>> list(held_out[0]), held_out.to_pandas().shape
    (['line', 'measured', 'predicted'], (36, 3))
    """

    def to_dict(self) -> dict[str, list[Any]]:
        """Return the values of each column."""
        return build_columns(self)


def convert_notes(notes: Iterable[str]) -> tuple[Diagnostic, ...]:
    """Return a diagnostic for each of the trainer's notes, which have no codes."""
    return tuple(restore_diagnostic(strip_temporary_directories(note), severity=Severity.NOTE) for note in notes)


def check_model_output(out: PathInput | None, *, overwrite: bool, inputs: Iterable[Path]) -> None:
    """Raise `OutputError` if `out` is given and a model cannot be written to it."""
    if out is not None:
        check_suffix(Path(out), ".onnx")
        check_output_paths([Path(out)], overwrite=overwrite, inputs=inputs)
