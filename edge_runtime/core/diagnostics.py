"""Findings about a result, as data. They become text only where they are shown or stored as notes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum

type Parameter = str | int | float | bool

UNKNOWN_CODE = "unknown"  # of a note that was stored without a code
STORED_NOTE_TEMPLATE = "{message}"


class Severity(StrEnum):
    """The effect of a diagnostic on a map's verdict. The members are in order of rising severity."""

    NOTE = "note"
    CAUTION = "caution"
    UNFIT = "unfit"


@dataclass(frozen=True)
class Diagnostic:
    """One finding about a result.

    Attributes
    ----------
    code : str
        The stable identifier of the finding's type, such as ``"thin-canopy"``. Logic tests this, never the text.
    severity : Severity
        The effect on the verdict.
    template : str
        The message, with `str.format` fields for `parameters`.
    parameters : mapping of str to str, int, float or bool
        The measured values and names that the message states.
    """

    code: str
    severity: Severity
    template: str = field(repr=False)
    parameters: Mapping[str, Parameter] = field(default_factory=dict, hash=False)

    def __str__(self) -> str:
        return self.template.format_map(self.parameters)

    def with_severity(self, severity: Severity) -> Diagnostic:
        """Return a copy with `severity`, for a finding whose effect depends on its extent."""
        return replace(self, severity=severity)


@dataclass(frozen=True)
class DiagnosticType:
    """A type of finding, declared as a constant beside the code that detects it. A call makes a `Diagnostic`."""

    code: str
    severity: Severity
    template: str

    def __call__(self, **parameters: Parameter) -> Diagnostic:
        return Diagnostic(self.code, self.severity, self.template, parameters)


def format_diagnostics(diagnostics: Iterable[Diagnostic]) -> tuple[str, ...]:
    """Return the message of each diagnostic, in the same order."""
    return tuple(map(str, diagnostics))


class DiagnosedResult:
    """A result of the Python API that has `diagnostics`."""

    diagnostics: tuple[Diagnostic, ...]

    @property
    def notes(self) -> list[str]:
        """The message of each diagnostic."""
        return list(format_diagnostics(self.diagnostics))


def restore_diagnostic(message: str, code: str = UNKNOWN_CODE, severity: Severity = Severity.CAUTION) -> Diagnostic:
    """Return the diagnostic of a stored note. Files store no parameters, so `message` is its only one."""
    return Diagnostic(code, severity, STORED_NOTE_TEMPLATE, {"message": message})


def restore_diagnostics(messages: Sequence[str], codes: Sequence[str], severity: Severity) -> tuple[Diagnostic, ...]:
    """Return the diagnostics of stored notes. Their codes are `UNKNOWN_CODE` unless `codes` has one per message."""
    if len(codes) != len(messages):
        codes = [UNKNOWN_CODE] * len(messages)
    return tuple(restore_diagnostic(message, code, severity) for message, code in zip(messages, codes, strict=True))
