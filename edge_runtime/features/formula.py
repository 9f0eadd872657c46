"""Formulas over bands, spectra and textures. They are parsed into a fixed set of operations and never run as code."""

import ast
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from edge_runtime.core.bands import BAND_NAMES
from edge_runtime.core.errors import FormulaError
from edge_runtime.features.indices import get_index_formula
from edge_runtime.features.texture import STATISTICS

MAX_LENGTH = 1000  # characters in a formula
MAX_DEPTH = 60  # nested operations, including those of the indices that a formula names
_MAX_CONSTANT = 1e38  # keeps a literal within the range of float32

_OPERATORS: dict[type, np.ufunc] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.float_power,
}
_FUNCTIONS: dict[str, np.ufunc] = {"sqrt": np.sqrt, "log": np.log, "exp": np.exp, "abs": np.absolute}
_CHANNEL_PATTERN = re.compile(
    rf"(?:({'|'.join(BAND_NAMES)})|([rsd]|snv|msc)(\d{{3,4}}(?:p\d+)?))(?:_({'|'.join(STATISTICS)}))?"
)


class Channel(NamedTuple):
    """One measured input of a formula: a linear function of the bands, or a texture of one.

    Attributes
    ----------
    source : str
        A band name, or ``R`` (reflectance), ``S`` (smoothed) or ``D`` (derivative) at `wavelength`. ``SNV`` and ``MSC``
        are not measured, but computed from a whole smoothed spectrum.
    wavelength : float or None
        In nm; None for a named band.
    statistic : str or None
        One of the texture `STATISTICS`; None for a linear channel.
    """

    source: str
    wavelength: float | None = None
    statistic: str | None = None

    @property
    def base(self) -> Channel:
        """The linear channel that a texture is computed from."""
        return self._replace(statistic=None)

    def __str__(self) -> str:
        symbol = self.source if self.wavelength is None else f"{self.source}{self.wavelength:g}"
        return f"{symbol}_{self.statistic}" if self.statistic else symbol


ChannelValues = Mapping[Channel, np.ndarray]
_Evaluator = Callable[[ChannelValues], np.ndarray]


@dataclass(frozen=True)
class Formula:
    """A parsed formula and the channels that it reads."""

    channels: tuple[Channel, ...]
    _root: _Evaluator

    def compute_values(self, values: ChannelValues) -> np.ndarray:
        """Evaluate the formula in float32 on channel `values`. A sample that is undefined at any step is NaN."""
        with np.errstate(all="ignore"):
            return _replace_infinities(self._root(values))


def parse_channel(symbol: str) -> Channel | None:
    """Return the channel for a `symbol` such as ``nir``, ``R550``, ``D720.5`` or ``nir_contrast``, or None."""
    match = _CHANNEL_PATTERN.fullmatch(symbol.lower().replace(".", "p"))
    if not match:
        return None
    band_name, source, wavelength, statistic = match.groups()
    if band_name:
        return Channel(band_name, None, statistic)
    return Channel(source.upper(), float(wavelength.replace("p", ".")), statistic)


@lru_cache(maxsize=16384)
def parse_formula(text: str) -> Formula:
    """Parse arithmetic over channels, numbers, index names and sqrt, log, exp and abs.

    Parameters
    ----------
    text : str
        The formula, such as ``(nir - red) / (nir + red)``. Both ``^`` and ``**`` denote a power.

    Returns
    -------
    Formula
        The parsed formula. Results are cached.

    Raises
    ------
    FormulaError
        If `text` is malformed, is too long or too deeply nested, has an unsupported operation or reads no band.
    """
    if len(text) > MAX_LENGTH:
        raise FormulaError(f"a formula of {len(text)} characters is over the limit of {MAX_LENGTH}")
    channels: dict[Channel, None] = {}
    try:
        root = _compile_node(_parse_expression(text), channels, 0)
    except FormulaError as error:
        raise FormulaError(f"formula {text!r}: {error}") from None
    if not channels:
        raise FormulaError(f"formula {text!r} uses no band")
    return Formula(tuple(channels), root)


def _parse_expression(text: str) -> ast.expr:
    # Rewrite R550.5 as the valid identifier R550p5, and ^ as **.
    source = re.sub(r"(?i)\b((?:[rsd]|snv|msc)\d+)\.(\d)", r"\1p\2", text).replace("^", "**").strip()
    try:
        return ast.parse(source, mode="eval").body
    except SyntaxError, ValueError, RecursionError, MemoryError:
        raise FormulaError("it is not well-formed arithmetic; check its brackets and operators") from None


def _compile_node(node: ast.expr, channels: dict[Channel, None], depth: int) -> _Evaluator:
    """Return a function that evaluates `node`, and add the channels that it reads to `channels`."""
    if depth > MAX_DEPTH:
        raise FormulaError(f"it nests deeper than {MAX_DEPTH} operations")

    def compile_operand(child: ast.expr) -> _Evaluator:
        return _compile_node(child, channels, depth + 1)

    match node:
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool) and number < _MAX_CONSTANT:
            constant = np.array(number, np.float32)
            return lambda _: constant
        case ast.Name(id=name):
            if channel := parse_channel(name):
                channels[channel] = None
                return lambda values: values[channel]
            if index_formula := get_index_formula(name):
                return compile_operand(_parse_expression(index_formula))
            raise FormulaError(f"{name!r} is not a band ({', '.join(BAND_NAMES)}, R550), a texture or an index")
        case ast.UnaryOp(op=ast.USub()):
            return _bind_operation(np.negative, compile_operand(node.operand))
        case ast.UnaryOp(op=ast.UAdd()):
            return compile_operand(node.operand)
        case ast.BinOp(op=ast.Pow(), right=ast.Constant(value=2)):
            return _bind_operation(np.square, compile_operand(node.left))
        case ast.BinOp(op=operator) if type(operator) in _OPERATORS:
            return _bind_operation(_OPERATORS[type(operator)], compile_operand(node.left), compile_operand(node.right))
        case ast.Call(func=ast.Name(id=name), args=[argument], keywords=[]) if name.lower() in _FUNCTIONS:
            return _bind_operation(_FUNCTIONS[name.lower()], compile_operand(argument))
    raise FormulaError(f"{ast.unparse(node)!r} is not allowed; use numbers, + - * / ^ and {', '.join(_FUNCTIONS)}")


def _bind_operation(operation: np.ufunc, *operands: _Evaluator) -> _Evaluator:
    def evaluate_operation(values: ChannelValues) -> np.ndarray:
        arguments = [operand(values) for operand in operands]
        # These operations can turn a non-finite operand into a plausible number: 1 / inf is 0, and NaN ** 0 is 1.
        # All other operations propagate an infinity or turn it into NaN.
        if operation in (np.divide, np.exp):
            arguments[-1] = _replace_infinities(arguments[-1])
        result = np.asarray(operation(*arguments), np.float32)
        if operation is np.float_power:
            return np.where(np.isfinite(arguments[0]) & np.isfinite(arguments[1]), result, np.float32("nan"))
        return result

    return evaluate_operation


def _replace_infinities(values: np.ndarray) -> np.ndarray:
    is_infinite = np.isinf(values)
    return np.where(is_infinite, np.float32("nan"), values) if is_infinite.any() else values
