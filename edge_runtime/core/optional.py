"""Loads the libraries that only a conversion needs. The runtime neither depends on them nor imports them at start."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import xarray

# An alias is evaluated lazily, so `inspect.signature` works on a function that returns one, even without xarray.
type DataArray = xarray.DataArray
type Dataset = xarray.Dataset


def import_optional(name: Literal["pandas", "polars", "xarray"]) -> ModuleType:
    """Return the module `name`, or raise `ModuleNotFoundError` with the command that installs it."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        message = f"this conversion needs {name}, which spadmap does not require; install it with: pip install {name}"
        raise ModuleNotFoundError(message, name=error.name) from error
