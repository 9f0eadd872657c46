"""The result of fitting a season's model."""

from dataclasses import dataclass, field

from edge_runtime.core.diagnostics import Diagnostic

MAX_DAY_DIFFERENCE = 7  # between a reading and its survey; a design choice, as chlorophyll changes over weeks
MIN_PLANT_COUNT = 10  # the trainer's `MIN_READING_COUNT`, which cannot be imported without the trainer


@dataclass(frozen=True)
class SeasonFit:
    """The model of a season, or why there is none yet.

    Attributes
    ----------
    model : bytes or None
        The content of the ``.onnx`` file. None if there are too few readings, or the model cannot tell them apart.
    survey_ids : tuple of str
        The surveys that have the bands and the calibration of the readings that were used.
    plant_count : int
        The number of plants with a usable reading. A plant that was read on two dates counts twice.
    unit : str
        The unit of `rmse` and `history`.
    rmse : float or None
        The cross-validated error.
    history : tuple of (int, float)
        The plant count and the cross-validated error of the first readings, in the order in which they were taken.
    has_plateaued : bool
        Whether more readings have stopped helping.
    unused : dict of str to str
        The reason why a reading was not used, by its id.
    plot_ids : dict of str to str
        The plot of each reading that has one, by the reading's id. Those joined by position are included.
    """

    model: bytes | None = field(default=None, repr=False)
    survey_ids: tuple[str, ...] = ()
    plant_count: int = 0
    min_plant_count: int = MIN_PLANT_COUNT
    unit: str = ""
    rmse: float | None = None
    history: tuple[tuple[int, float], ...] = ()
    has_plateaued: bool = False
    unused: dict[str, str] = field(default_factory=dict)
    plot_ids: dict[str, str] = field(default_factory=dict)
    diagnostics: tuple[Diagnostic, ...] = ()

    @property
    def missing_count(self) -> int:
        """The number of further plants to read before a model can be fitted."""
        return 0 if self.model else max(self.min_plant_count - self.plant_count, 0)
