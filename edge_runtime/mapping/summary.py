"""A map's summary, which is stored as flat JSON in the GeoTIFF and sent over MQTT, and its statistics."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import AwareDatetime, ConfigDict, Field

from edge_runtime.core.diagnostics import Diagnostic, Severity, format_diagnostics, restore_diagnostics
from edge_runtime.core.jit import compile_kernel
from edge_runtime.core.position_accuracy import PositionAccuracy
from edge_runtime.core.strict_model import StrictModel
from edge_runtime.mapping.planes import COVER, ESTIMATE, FLAGS, MIN_WEIGHT, UNCERTAINTY

ID_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_-]{0,99}$"
MAX_FLAGGED_FRACTION = 0.5  # of the plants; above it, a map is unfit and a cell is invalid
MIN_DISPLAYED_FRACTION = 0.001  # of the plants; a smaller fraction of paler ones would be shown as 0.0%

Verdict = Literal["empty", "ok", "caution", "unfit"]
VERDICTS: tuple[Verdict, ...] = ("empty", "ok", "caution", "unfit")


class Summary(StrictModel):
    """A map's origin, calibration, position accuracy, statistics and verdict. See also docs/maps.md.

    Attributes
    ----------
    id : str
        The capture time, the source and a hash of the content.
    captured_at : datetime or None
        In UTC. None if the input states no time, or only a local one.
    target, unit : str
        The estimated quantity, and the unit of the estimates and of their statistics.
    ranking : bool
        Whether the estimates have no unit, and are comparable only within this map.
    model_sha256, model_simulated, model_starter, conversion
        The model's hash, whether its data was simulated, the starter that it derives from, and any conversion to SPAD.
    radiometry, calibration, placement, view_angle
        How the input was calibrated, georeferenced and corrected for the view angle.
    alignment_error : float or None
        The misalignment between bands, in pixels.
    saturation, light_change, tilt : float or None
        For raw captures: the worst band's saturated fraction, the factor by which the light changed since the panel
        shot or the previous capture, and the camera's angle from nadir in degrees.
    position_error, main_block_position_error, shared_position_error : float or None
        90th percentiles in metres: the error over the whole map, the error without the uncertain regions, and the GPS
        bias that shifts the whole map.
    tie_error, cross_line_error : float or None
        The 90th percentile of the distance in metres between two frames' positions for a held-out matched point: over
        all pairs of frames, and over pairs from different flight lines.
    gps_residual : float or None
        The horizontal RMS distance in metres between the adjusted cameras and their GPS fixes.
    repeat_sd, repeat_sd_uncorrected : float or None
        The SD of one cell's estimate between frames, after and before the correction (docs/light.md).
    cell_sd, cell_size : float or None
        The SD between cells, and a cell's side in metres.
    width, height, pixel_size, support_pixels
        The dimensions of the map as computed. `pixel_size` is in metres, and the others are in pixels.
    reduction : int
        1, or the factor by which the pixels of a coarse copy are wider. The statistics are still the full map's.
    west, south, east, north : float or None
        The bounds in degrees. None if the map is not georeferenced.
    pixels, cover
        The number of pixels with an estimate, and their fraction of the pixels with data.
    mean, sd, minimum, p02, median, p98, maximum : float or None
        Statistics of all estimates, flagged ones included. `p02` and `p98` are percentiles.
    uncertainty : float or None
        The mean half-width of the 90 % interval.
    shared_uncertainty : float
        The part of `uncertainty`, in quadrature, that shifts the whole map.
    outside_domain : float
        The fraction of the estimates that are flagged.
    verdict, notes
        Whether the map is fit for use, and the messages that explain it.

    Examples
    --------
    >>> summary = spadmap.MapFile.open("map.tif").summary
    >>> summary.unit, summary.ranking, summary.radiometry
    ('SPAD', False, 'reflectance')
    """

    model_config = ConfigDict(extra="ignore", protected_namespaces=())  # later releases may add keys

    format: Literal[1] = 1
    id: str = Field(pattern=ID_PATTERN)
    source: str
    captured_at: AwareDatetime | None
    target: str
    unit: str
    ranking: bool
    model_sha256: str
    model_simulated: bool
    model_starter: str | None = None
    conversion: str | None = None
    radiometry: Literal["reflectance", "sensor-only"]
    calibration: str
    alignment_error: float | None
    saturation: float | None = None
    light_change: float | None = None
    tilt: float | None = None
    placement: str | None
    position_error: float | None = Field(default=None, ge=0)
    main_block_position_error: float | None = Field(default=None, ge=0)
    shared_position_error: float | None = Field(default=None, ge=0)
    tie_error: float | None = Field(default=None, ge=0)
    cross_line_error: float | None = Field(default=None, ge=0)
    gps_residual: float | None = Field(default=None, ge=0)
    frame_count: int | None = Field(default=None, ge=0)
    tied_frame_count: int | None = Field(default=None, ge=0)
    view_angle: str | None = None
    shade_corrected: bool = False
    repeat_sd: float | None = None
    repeat_sd_uncorrected: float | None = None
    cell_sd: float | None = None
    cell_size: float | None = None
    width: int
    height: int
    pixel_size: float | None
    reduction: int = Field(default=1, ge=1)
    support_pixels: int
    west: float | None = None
    south: float | None = None
    east: float | None = None
    north: float | None = None
    pixels: int
    cover: float
    mean: float | None = None
    sd: float | None = None
    minimum: float | None = None
    p02: float | None = None
    median: float | None = None
    p98: float | None = None
    maximum: float | None = None
    uncertainty: float | None = None
    shared_uncertainty: float = 0.0
    outside_domain: float
    paler: float = Field(default=0.0, description="the part of `outside_domain` that is paler than the readings")
    paler_than: float | None = Field(default=None, description="the lower limit of the model's valid range")
    thin: float = Field(default=0.0, description="the part of `outside_domain` that is too thin a canopy to rank")
    verdict: Verdict
    notes: tuple[str, ...]
    codes: tuple[str, ...] = Field(default=(), description="the code of each of `notes`; older releases wrote none")
    weed_area: float = Field(default=0.0, ge=0, description="the ground cover that was excluded, in square metres")

    @property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        """`notes` with their codes. Each has the severity of a note, since `verdict` already includes their effect."""
        return restore_diagnostics(self.notes, self.codes, Severity.NOTE)

    @property
    def label(self) -> str:
        """The target with its unit, for legends."""
        if not self.unit or self.unit.lower() == self.target.lower():
            return self.unit or self.target
        return f"{self.target} ({self.unit})"

    @property
    def paler_bound(self) -> float:
        """`paler_than`, or -inf for a map that states none, so that no estimate compares as paler."""
        return -math.inf if self.paler_than is None else self.paler_than

    @property
    def paler_label(self) -> str:
        """What a paler pixel is shown as, such as "under 31.5"."""
        return self.format_estimate(self.paler_bound, is_paler=True)

    def format_estimate(self, value: float, *, is_paler: bool = False) -> str:
        """Return `value` as text, or "under X" if `is_paler` says that it is only a rank under `paler_than`."""
        number_format = ".2f" if self.ranking else ".3g"
        if is_paler and self.paler_than is not None:
            return f"under {self.paler_than:{number_format}}"
        return format(value, number_format)

    def remove_shared_uncertainty(self, uncertainty: Any) -> Any:
        """Return `uncertainty` without the part that all pixels share, which cancels in comparisons within the map."""
        return np.sqrt(np.maximum(np.square(uncertainty) - self.shared_uncertainty**2, 0))

    def format_text(self) -> str:
        """Return the summary as a few lines of text for the terminal."""
        statistics = "no plants"
        if self.pixels:
            mean, low, high = (
                format(value, ".2f" if self.ranking else ".4g") for value in (self.mean, self.p02, self.p98)
            )
            statistics = f"mean {mean}, most between {low} and {high}, cover {self.cover:.0%}"
            if self.paler >= MIN_DISPLAYED_FRACTION:
                statistics += f", {self.paler:.1%} paler than the readings"
            if self.uncertainty:
                statistics += f", 90 % interval about ±{self.uncertainty:.2g}"
        lines = [f"{self.label}: {statistics}", f"calibration: {self.calibration}"]
        if self.placement:
            lines.append(f"placement: {self.placement}")
        if self.view_angle:
            lines.append(f"view angle: {self.view_angle}")
        if self.repeat_sd is not None:
            uncorrected = f" ({self.repeat_sd_uncorrected:.2g} before correction)" if self.repeat_sd_uncorrected else ""
            lines.append(
                f"repeatability: frames agree on a {self.cell_size:.2g} m cell to an SD of {self.repeat_sd:.2g}"
                f"{uncorrected}, and cells differ by {self.cell_sd:.2g}"
            )
        return "\n".join([*lines, f"verdict: {self.verdict}", *(f"  - {note}" for note in self.notes)])


def build_note_fields(diagnostics: Sequence[Diagnostic]) -> dict[str, Any]:
    """Return the `Summary` fields that state `diagnostics`."""
    return {"notes": format_diagnostics(diagnostics), "codes": tuple(diagnostic.code for diagnostic in diagnostics)}


def build_accuracy_fields(accuracy: PositionAccuracy | None) -> dict[str, Any]:
    """Return the `Summary` fields that state `accuracy`, with distances rounded to three significant digits."""
    if accuracy is None:
        return {}
    distances = {
        "position_error": accuracy.error,
        "main_block_position_error": accuracy.main_block_error,
        "shared_position_error": accuracy.shared_error,
        "tie_error": accuracy.tie_error,
        "cross_line_error": accuracy.cross_line_error,
        "gps_residual": accuracy.gps_residual,
    }
    rounded = {name: None if metres is None else float(f"{metres:.3g}") for name, metres in distances.items()}
    return rounded | {"frame_count": accuracy.frame_count, "tied_frame_count": accuracy.tied_frame_count}


def select_worst_summary(summaries: Sequence[Summary]) -> Summary:
    """Return the first of `summaries` with the worst verdict."""
    return max(summaries, key=lambda summary: VERDICTS.index(summary.verdict))


class _Sums(NamedTuple):
    """Weighted sums over the pixels with an estimate, and the extremes of the estimates."""

    pixel_count: float = 0.0
    weight: float = 0.0
    total: float = 0.0
    squares: float = 0.0
    flagged: float = 0.0
    paler: float = 0.0
    half_widths: float = 0.0
    minimum: float = math.inf
    maximum: float = -math.inf


class MapStatistics:
    """Accumulates a map's statistics window by window, in constant memory.

    Each pixel is weighted by its plant cover. The percentiles come from a histogram of the estimates' leading float32
    bits, and have a relative error of at most 0.03 %.
    """

    _DROPPED_BITS = 12

    def __init__(self, paler_bound: float = -math.inf) -> None:
        self._paler_bound = np.float32(paler_bound)
        self._histogram = np.zeros(1 << (32 - self._DROPPED_BITS))
        self._sums = _Sums()

    def add_block(self, planes: np.ndarray) -> None:
        """Add the pixels of `planes` (4, row, column) that have an estimate."""
        flat_planes = planes.reshape(len(planes), -1)
        bits = flat_planes[ESTIMATE].view(np.uint32)
        sums = _accumulate_pixels(
            flat_planes, bits, self._DROPPED_BITS, self._paler_bound, self._histogram, tuple(self._sums)
        )
        self._sums = _Sums(*sums)

    @property
    def pixel_count(self) -> int:
        """The number of pixels with an estimate."""
        return int(self._sums.pixel_count)

    @property
    def paler_fraction(self) -> float:
        """The fraction of the plants that is paler than the model's readings."""
        return self._sums.paler / (self._sums.weight or 1)

    @property
    def out_of_domain_fraction(self) -> float:
        """The fraction of the plants that is flagged and not paler."""
        return (self._sums.flagged - self._sums.paler) / (self._sums.weight or 1)

    def compute_summary_fields(self) -> dict[str, float]:
        """Return the `Summary` fields that describe the estimates and their flags."""
        sums = self._sums
        fractions = {
            "outside_domain": round(self.paler_fraction + self.out_of_domain_fraction, 4),
            "paler": round(self.paler_fraction, 4),
        }
        if not self.pixel_count:
            return fractions
        occupied_bins = np.flatnonzero(self._histogram != 0)
        centre_bits = (occupied_bins.astype(np.uint32) << self._DROPPED_BITS) | (1 << self._DROPPED_BITS - 1)
        bin_centres = centre_bits.view(np.float32)
        order = np.argsort(bin_centres)
        cumulative_weights = np.cumsum(self._histogram[occupied_bins][order])
        ranks = np.searchsorted(cumulative_weights, sums.weight * np.array([0.02, 0.5, 0.98]))
        p02, median, p98 = np.clip(bin_centres[order][ranks], sums.minimum, sums.maximum)
        mean = sums.total / sums.weight
        sd = np.sqrt(max(sums.squares / sums.weight - mean**2, 0))
        statistics = {"mean": mean, "sd": sd, "p02": p02, "median": median, "p98": p98}
        if not math.isnan(sums.half_widths):
            statistics["uncertainty"] = sums.half_widths / sums.weight
        rounded = {name: float(f"{value:.5g}") for name, value in statistics.items()}
        return fractions | rounded | {"minimum": sums.minimum, "maximum": sums.maximum}


@compile_kernel
def _accumulate_pixels(
    planes: np.ndarray,
    bits: np.ndarray,
    dropped_bits: int,
    paler_bound: np.float32,
    histogram: np.ndarray,
    sums: tuple[float, ...],
) -> tuple[float, ...]:
    """Add the pixels of `planes` (4, pixel) to `histogram`, and return the updated fields of `_Sums`."""
    pixel_count, total_weight, total, squares, flagged, paler, half_widths, minimum, maximum = sums
    estimates = planes[ESTIMATE]
    for i in range(len(estimates)):
        value = np.float64(estimates[i])
        if value == value:
            weight = max(np.float64(planes[COVER, i]), MIN_WEIGHT)
            histogram[bits[i] >> dropped_bits] += weight
            pixel_count += 1
            total_weight += weight
            total += weight * value
            squares += weight * value * value
            flagged += weight * planes[FLAGS, i]
            if value < paler_bound:
                paler += weight * planes[FLAGS, i]
            half_widths += weight * planes[UNCERTAINTY, i]
            minimum = min(minimum, value)
            maximum = max(maximum, value)
    return pixel_count, total_weight, total, squares, flagged, paler, half_widths, minimum, maximum
