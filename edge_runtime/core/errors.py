"""Errors that users can correct. Each message states what was found and what to do."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self


class SpadmapError(Exception):
    """Base of every error that the commands show without a traceback.

    Attributes
    ----------
    option_names : tuple of str
        The fields of the options whose value may resolve the error, the most likely first, so that a form can ask.

    Examples
    --------
    >>> try:
    ...     spadmap.MapFile.open("absent.tif")
    ... except spadmap.SpadmapError as error:
    ...     print(error)
    absent.tif: no such file
    """

    option_names: tuple[str, ...] = ()

    def with_options(self, *option_names: str) -> Self:
        """Set `option_names`, and return this error."""
        self.option_names = option_names
        return self


class InputError(SpadmapError, ValueError):
    """An image, table or option cannot be used as given."""


class UnusedOptionError(InputError):
    """An option in `option_names` would have no effect on the input."""


class BandError(InputError):
    """The input lacks a required band, or does not identify its bands."""


class FormulaError(InputError):
    """A feature's formula is outside the grammar."""


class ModelError(SpadmapError, ValueError):
    """A model file is corrupt or not spadmap's, or an exported model disagrees with its estimator."""


class OutputError(SpadmapError, OSError):
    """An output cannot be written."""


class DeliveryError(SpadmapError, ConnectionError):
    """The broker cannot be reached, or refused a message."""


class UnreachableError(DeliveryError):
    """There is no response from the broker's address."""


class MessageError(SpadmapError, ValueError):
    """A received message violates the wire format."""


@contextmanager
def prefix_errors(prefix: object) -> Iterator[None]:
    """Prepend `prefix`, usually a path, to the message of any `SpadmapError` that the block raises."""
    try:
        yield
    except SpadmapError as error:
        raise type(error)(f"{prefix}: {error}").with_options(*error.option_names) from error
