"""The options of sampling plans and prescriptions."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, model_validator

from edge_runtime.core.strict_model import FilePath, make_option_field
from edge_runtime.field.prescription.terminals import (
    DEFAULT_LAYOUTS,
    TERMINAL_LAYOUTS,
    FileFormat,
    TerminalLayout,
    TerminalName,
)
from edge_runtime.io.vector.options import VectorFileOptions


class PlanOptions(VectorFileOptions):
    """The options of ``spadmap plan``, which selects the locations of meter readings.

    Parameters
    ----------
    count : int
        The number of locations.
    radius : float
        The radius in metres around each location within which plants are read.
    gps_error : float
        The position error in metres of the phone that is used to find the locations.
    boundary : path, optional
        A vector file whose polygons are the blocks. Every location is inside one of them.
    """

    count: int = make_option_field("How many places to read, such as 15.", "N", ..., ge=3, le=200)
    radius: PositiveFloat = make_option_field(
        "Read the plants this far round each place. Default: 1.", "METRES", 1.0, le=20
    )
    gps_error: NonNegativeFloat = make_option_field("What a phone may be off by. Default: 3.", "METRES", 3.0, le=20)
    boundary: FilePath | None = make_option_field(
        "Its polygons are the blocks, and the places stay inside them.", "FILE"
    )


def _split_commas(text: object) -> object:
    return text.split(",") if isinstance(text, str) else text


_Rate = Annotated[float, Field(ge=0, le=100_000)]
MAX_DESIGNATOR_LENGTH = 32  # of a name in ISOXML


class PrescriptionOptions(VectorFileOptions):
    """The options of ``spadmap prescribe``. Every rate is of the product, in `unit`."""

    cell: PositiveFloat = make_option_field("The machine's working width.", "METRES", ..., le=200)
    rates: Annotated[tuple[_Rate, ...], BeforeValidator(_split_commas)] | None = make_option_field(
        "One for each class, from the palest to the darkest.", "R1,R2,...", min_length=2, max_length=9
    )
    breaks: Annotated[tuple[float, ...], BeforeValidator(_split_commas)] | None = make_option_field(
        "The values between those classes. Default: one dead band apart, round each block's typical level.", "B1,..."
    )
    rule: Literal["sufficiency", "holland-schepers"] | None = make_option_field(
        "A published rule, in place of --rates."
    )
    full_rate: _Rate | None = make_option_field("The rule's rate for a crop that is fully short.", "RATE")
    least_rate: _Rate | None = make_option_field("The rule's rate for a crop that has enough. Default: 0.", "RATE")
    unfertilised: float | None = make_option_field(
        "Holland and Schepers' sufficiency with no nitrogen. Default: 0.7.", "INDEX", gt=0, lt=0.95
    )
    dead_band: NonNegativeFloat | None = make_option_field(
        "Smaller differences earn no other rate. Default: 5 %, or more for a noisy map.", "NUMBER"
    )
    fallback: _Rate = make_option_field(
        "For ground in a block that is unmapped, bare or unlike the training data.", "RATE", ...
    )
    unit: Literal["kg/ha", "L/ha"] = make_option_field("Of the rates.", default=...)
    format: FileFormat | None = make_option_field("What the terminal reads. Not needed with --terminal.")
    terminal: TerminalName | None = make_option_field("Write this terminal's format and directory layout.")
    product: str | None = make_option_field(
        "The product's name, such as urea.", "NAME", min_length=1, max_length=MAX_DESIGNATOR_LENGTH
    )
    boundary: FilePath | None = make_option_field(
        "Each polygon is a block. Default: the blocks that the map shows.", "FILE"
    )
    max_polygons: int = make_option_field(
        "Of a shapefile. Some terminals take only 100. Default: 1000.", "N", 1000, ge=1
    )

    @model_validator(mode="after")
    def _check_method_options(self) -> PrescriptionOptions:
        if (self.rates is None) == (self.rule is None):
            raise ValueError("give either --rates or --rule")
        if self.rates and (self.full_rate, self.least_rate, self.unfertilised) != (None,) * 3:
            raise ValueError("--full-rate, --least-rate and --unfertilised belong to a --rule")
        if self.rule and not (self.full_rate or 0) > (self.least_rate or 0):
            raise ValueError("a rule needs a --full-rate, above any --least-rate")
        if self.unfertilised and self.rule == "sufficiency":
            raise ValueError("--unfertilised belongs to the rule holland-schepers")
        if self.breaks and (len(self.breaks) + 1 != len(self.rates or ()) or [*self.breaks] != sorted({*self.breaks})):
            raise ValueError("--breaks must rise, and be one fewer than --rates")
        return self

    @model_validator(mode="after")
    def _check_output_options(self) -> PrescriptionOptions:
        if not (self.format or self.terminal):
            raise ValueError("give --format or --terminal")
        if self.format and self.format != self.layout.format:
            raise ValueError(f"--terminal {self.terminal} is written as {self.layout.format}, so leave out --format")
        if self.product and not self.product.isprintable():
            raise ValueError(f"--product {self.product!r} has a character that is not printable")
        return self

    @property
    def layout(self) -> TerminalLayout:
        """The format and directory of the files."""
        return TERMINAL_LAYOUTS[self.terminal] if self.terminal else DEFAULT_LAYOUTS[self.format or "shapefile"]
