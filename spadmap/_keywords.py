"""The boundary of the Python API, at which the command-line flags in messages become keywords."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any

from edge_runtime.core.errors import SpadmapError
from edge_runtime.core.keywords import KeywordTranslator
from edge_runtime.core.strict_model import StrictModel
from edge_runtime.field.options import PlanOptions, PrescriptionOptions
from edge_runtime.io.temporary import strip_temporary_directories
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mapping.options import MapOptions
from edge_runtime.sensors.options import InputOptions
from edge_runtime.zones.options import GridOptions, RowOptions, TreeOptions, ZoneOptions

_OPTION_TYPES = (
    InputOptions,
    MapOptions,
    ZoneOptions,
    RowOptions,
    TreeOptions,
    GridOptions,
    PlanOptions,
    PrescriptionOptions,
)
_SPELLINGS = {
    "image": "image=",
    "model": "model=",
    "out": "out=",
    "overwrite": "overwrite=True",
    "blocks": "write_blocks()",
    "grid": "grid_plots()",
    "rows": "find_rows()",
    "trees": "find_trees()",
}


def translate_flags[**Parameters, Result](
    function: Callable[Parameters, Result], module_name: str = "spadmap", **spellings: str
) -> Callable[Parameters, Result]:
    """Return `function` with keywords instead of flags in its errors and in its result's diagnostics.

    Parameters
    ----------
    function : callable
        A function of the public API.
    module_name : str
        The public module that exports the result.
    **spellings : str
        By option name, the keywords that `function` spells differently, such as ``gsd="pixel_size="``.
    """
    translator = KeywordTranslator(*_OPTION_TYPES, **_SPELLINGS | spellings)

    @functools.wraps(function)
    def call_function(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        try:
            result: Any = function(*args, **kwargs)
        except SpadmapError as error:
            message = translator.translate_message(str(error), _find_user_texts([args, kwargs]))
            error.args = (strip_temporary_directories(message),)
            raise error from _find_external_cause(error)
        if dataclasses.is_dataclass(type(result)) and hasattr(result, "diagnostics"):
            result = dataclasses.replace(result, diagnostics=translator.translate_diagnostics(result.diagnostics))
        elif hasattr(result, "diagnostics"):
            result.diagnostics = translator.translate_diagnostics(result.diagnostics)
        return result

    call_function.__module__ = module_name  # pickle finds a function by its module and name
    return call_function


def _find_external_cause(error: BaseException) -> BaseException | None:
    """Return the first cause of `error` that is not a `SpadmapError`, since those repeat its message with flags."""
    cause = error.__cause__
    return _find_external_cause(cause) if isinstance(cause, SpadmapError) else cause


def _find_user_texts(argument: object) -> Iterator[str]:
    """Yield the strings and file names in `argument`, and the names with dashes in any directory that it names."""
    match argument:
        case str() | PathLike():
            yield str(argument)
            path = Path(argument)
            children = [*path.glob("*--*"), *path.glob("*/*--*")] if path.is_dir() else []
            for file_path in (path, *children):
                yield from (*file_path.parts, file_path.stem)
        case MapFile():
            yield from _find_user_texts(argument.path)
        case StrictModel() | dict():
            yield from _find_user_texts(list(dict(argument).values()))
        case list() | tuple():
            for item in argument:
                yield from _find_user_texts(item)
