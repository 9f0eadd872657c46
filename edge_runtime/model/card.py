"""The model card: the metadata that is needed to apply a model. It is data only, and is never executed."""

from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from edge_runtime.core.strict_model import StrictModel
from edge_runtime.features.feature_set import FeatureSet
from edge_runtime.features.support import Support
from edge_runtime.model.domain import Domain, Ellipsoid
from edge_runtime.model.scope import Scope
from edge_runtime.model.traits import detect_trait
from edge_runtime.model.uncertainty import Interval

Subject = Literal["leaves", "canopy"]
Calibration = Literal["reflectance", "sensor-only", "unstated"]
FORMAT_VERSION = 3  # of a new card, unless its domain has a subspace
SUBSPACE_FORMAT_VERSION = 4
MAX_FORMAT_VERSION = 4
MAX_TARGET_LENGTH = 200
MAX_UNIT_LENGTH = 40
# The limits between the grades of `ValidationMetrics.quality`.
_MAX_UNUSABLE_R2 = 0.1
_MIN_ROUGH_RPD = 1.4
_MIN_GOOD_RPD = 2


class ValidationMetrics(StrictModel):
    """The errors of the whole training procedure on held-out rows.

    Attributes
    ----------
    r2, within_stage_r2 : float
        The coefficient of determination over all rows, and within stages if that was computed.
    rmse, mae, bias : float
        In the target's unit. `bias` is the mean of predicted minus measured.
    rpd : float
        The ratio of performance to deviation: the readings' SD over `rmse`.
    validation : str
        How the rows were held out.
    """

    r2: float
    rmse: NonNegativeFloat
    mae: NonNegativeFloat
    bias: float
    rpd: NonNegativeFloat
    interval: NonNegativeFloat | None = Field(description="nine in ten held-out errors were within this")
    validation: str
    within_stage_r2: float | None = None

    @property
    def flight_r2(self) -> float:
        """The lower of the pooled and the within-stage R².

        A map shows one day, so variance between days, which raises the pooled score, is of no use in it.
        """
        return self.r2 if self.within_stage_r2 is None else min(self.r2, self.within_stage_r2)

    @property
    def flight_rpd(self) -> float:
        """The ratio of performance to deviation (RPD) that `flight_r2` implies."""
        return self.rpd if self.flight_r2 == self.r2 else float((1 - self.flight_r2) ** -0.5)

    @property
    def quality(self) -> Literal["of no use", "weak", "rough", "good"]:
        """The model's grade, from `flight_r2` and `flight_rpd`."""
        if self.flight_r2 <= _MAX_UNUSABLE_R2:
            return "of no use"
        if self.flight_rpd < _MIN_ROUGH_RPD:
            return "weak"
        return "rough" if self.flight_rpd < _MIN_GOOD_RPD else "good"


class Provenance(StrictModel):
    """The software, sample table, recipe and seed with which a model was trained.

    Attributes
    ----------
    rows : int
        The number of training rows.
    method : str
        The description of the selected candidate.
    simulated : bool
        Whether the training data was simulated.
    starter : str or None
        The name of the starter that the model is, or was derived from.
    """

    software: str
    table: str
    table_sha256: str
    rows: int
    recipe: str
    method: str
    seed: int
    simulated: bool = False
    starter: str | None = None


class Adaptation(StrictModel):
    """One adaptation of a model to a table of readings.

    `slope` and `offset` are its linear approximation, as a function of the previous estimate after any `conversion`.
    """

    table: str
    table_sha256: str
    rows: int
    slope: float
    offset: float
    conversion: str | None


class Card(StrictModel):
    """A model's target, inputs, applicability domain, validation metrics and provenance. See docs/model-file.md.

    Attributes
    ----------
    mask, shade, support, pixel_size
        How the training rows were measured. `pixel_size` is in metres.
    radiometry : str
        The training rows' calibration.
    domain : Domain
        The limits outside which a sample is flagged.
    interval : Interval or None
        The half-width of the 90 % interval, as a function of the estimate.
    scope : Scope or None
        The fields and days of the readings.
    estimate : ValidationMetrics
        The held-out scores.
    adaptations : tuple of Adaptation
        One record for each run of `adapt`. The graph already applies them.
    """

    format: Literal[1, 2, 3, 4] = 3
    target: str = Field(min_length=1, max_length=MAX_TARGET_LENGTH)
    unit: str = Field(max_length=MAX_UNIT_LENGTH)
    inputs: FeatureSet
    mask: Literal["auto", "none"] = "auto"
    shade: bool = Field(default=False, description="whether images are corrected for shade")
    support: Support | None = None
    pixel_size: PositiveFloat | None = None
    radiometry: Calibration = "reflectance"
    nir_level: PositiveFloat | None = Field(default=None, description="the training rows' median NIR reflectance")
    subject: Subject | None = Field(default=None, description="what it must be shown, if known")
    relative: bool = Field(default=False, description="it only ranks, until it is adapted")
    domain: Domain
    interval: Interval | None = None
    scope: Scope | None = None
    estimate: ValidationMetrics
    provenance: Provenance
    adaptations: tuple[Adaptation, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _raise_format(cls, fields: Any) -> Any:
        """Give a new card with a subspace the format that makes an earlier release ask for an upgrade."""
        domain = fields.get("domain") if isinstance(fields, dict) else None
        return (
            fields | {"format": SUBSPACE_FORMAT_VERSION} if isinstance(domain, Domain) and domain.subspace else fields
        )

    @model_validator(mode="after")
    def _validate_domain(self) -> Card:
        if not len(self.domain.low) == len(self.domain.high) == len(self.inputs.features):
            raise ValueError(
                f"the domain needs one range per feature: expected {len(self.inputs.features)}, "
                f"got {len(self.domain.low)} lower and {len(self.domain.high)} upper limits"
            )
        for ellipsoid in filter(None, [self.domain.ellipsoid, self.leverage]):
            if not set(ellipsoid.channels) <= set(map(str, self.inputs.channels)):
                raise ValueError(f"an ellipsoid's channels {ellipsoid.channels} include one that no feature reads")
        if self.domain.subspace and not set(self.domain.subspace.channels) <= set(map(str, self.inputs.channels)):
            raise ValueError("the subspace's channels include one that no feature reads")
        return self

    @property
    def leverage(self) -> Ellipsoid | None:
        """The ellipsoid by which the interval widens away from the readings, if there is one."""
        return self.interval.leverage if self.interval else None

    @property
    def conversion(self) -> str | None:
        """The description of the conversion to SPAD, if an adaptation applied one."""
        return next((step.conversion for step in self.adaptations if step.conversion), None)

    @property
    def lineage(self) -> str | None:
        """The statement that outputs carry if the model was trained on simulated data or converted; otherwise None."""
        provenance = self.provenance
        if not provenance.simulated:
            return self.conversion and f"converted to SPAD by {self.conversion}"
        name = f"the starter {provenance.starter}" if provenance.starter else "the model"
        steps = [f"{name} was trained on simulated data"]
        if self.conversion:
            steps.append(f"converted to SPAD by {self.conversion}")
        if self.adaptations:
            steps.append(f"adapted to {self.adaptations[-1].rows} readings")
        return ", then ".join(steps)

    @property
    def ranking_name(self) -> str:
        """The name of the estimate where it is only a ranking, such as "relative chlorophyll"."""
        return f"relative {detect_trait(f'{self.target} {self.unit}') or self.target}"
