"""Determines the irradiance under which each capture was taken, from a panel, the light sensor, or both."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from edge_runtime.core.diagnostics import Diagnostic, DiagnosticType, Severity
from edge_runtime.core.errors import InputError, UnusedOptionError
from edge_runtime.core.scene import Radiometry
from edge_runtime.core.windows import Window
from edge_runtime.sensors.alignment.warp import read_raw_signal
from edge_runtime.sensors.capture import Capture
from edge_runtime.sensors.options import InputOptions
from edge_runtime.sensors.radiometry.panel import PanelReading, measure_panel, resolve_panel_reflectances

# Tilt alone moves a light sensor by up to 17 % under a steady sun, so only a larger factor counts as a change.
LIGHT_CHANGE_THRESHOLD = 1.25
STALE_PANEL_HOURS = 2
# The irradiance from a panel over that from an unshaded light sensor, on real captures.
_TYPICAL_PANEL_RATIO = 1.5
_MAX_UNSHADED_PANEL_RATIO = 2.5
# The range of the 95th percentile of a field's NIR reflectance.
_MIN_CANOPY_NIR = 0.25
_MAX_CANOPY_NIR = 0.75

LIGHT_CHANGED_AFTER_PANEL = DiagnosticType(
    "light-changed-after-panel",
    Severity.CAUTION,
    "the light changed by a factor of up to {factor:.2f} after the panel shot; {remedy}",
)
PANEL_STALE = DiagnosticType(
    "panel-stale",
    Severity.CAUTION,
    "the panel was shot {hours:.0f} hours from the flight, in what may be other light; shoot it at each flight",
)
PANEL_REFLECTANCE_UNKNOWN = DiagnosticType(
    "panel-reflectance-unknown",
    Severity.CAUTION,
    "the reflectance of the panel in {capture} is unknown; give --panel-reflectance",
)
PANEL_SKIPPED = DiagnosticType("panel-skipped", Severity.CAUTION, "a panel shot was passed over: {error}")
LIGHT_SENSOR_UNCALIBRATED = DiagnosticType(
    "light-sensor-uncalibrated",
    Severity.CAUTION,
    "this light sensor follows changes but calibrates no band, so even NDVI is off; shoot a panel",
)
LIGHT_SENSOR_SHADED = DiagnosticType(
    "light-sensor-shaded",
    Severity.CAUTION,
    "the light sensor was shaded at the panel shot {panel}, where it read {factor:.1f} times less than at "
    "{capture}; the light is taken to have held between the two",
)


@dataclass(frozen=True)
class Lighting:
    """The method by which captures are calibrated, with the measured `panels` that it uses."""

    method: Literal["panel", "sensor", "both"]
    panels: tuple[PanelReading, ...] = ()
    cautions: tuple[Diagnostic, ...] = ()
    max_light_change: float | None = None  # the largest factor since the panel shot

    @property
    def radiometry(self) -> Radiometry:
        """The calibration state that `method` achieves."""
        return "sensor-only" if self.method == "sensor" else "reflectance"

    @property
    def description(self) -> str:
        """`method` as the text of a summary's `calibration`."""
        return {"panel": "panel", "sensor": "light sensor", "both": "panel and light sensor"}[self.method]

    def is_level_known(self, capture: Capture) -> bool:
        """Return False if only the ratios between the bands are calibrated."""
        return capture.reference.is_level_known or self.method != "sensor"

    def get_panel_reflectances(self, capture: Capture) -> tuple[float, ...] | None:
        """Return the reflectance of the capture's panel in each of its bands, or None without a panel."""
        reflectances = _find_nearest_panel(self.panels, capture).reflectances if self.panels else None
        return tuple(round(reflectances[band], 4) for band in capture.bands) if reflectances else None

    def compute_scales(self, capture: Capture) -> list[float]:
        """Return the factor from signal to reflectance for each frame of `capture`.

        Raises InputError if `method` needs a light sensor reading or a panel that `capture` lacks.
        """
        if self.method != "panel" and not all(frame.irradiance for frame in capture.frames):
            raise InputError(
                f"{capture.name}: no usable light sensor reading, so the pixels are only raw counts; "
                "give a panel shot with --panel and --light panel"
            ).with_options("light")
        if self.method == "sensor":
            return [np.pi / (frame.irradiance or np.nan) for frame in capture.frames]
        panel = _find_nearest_panel(self.panels, capture)
        changes = _compute_irradiance_ratios(panel, capture) if self.method == "both" else [1.0] * len(capture.frames)
        if not changes:
            raise InputError(
                f"{panel.capture.name}: the panel shot has no light sensor reading; use --light panel"
            ).with_options("light")
        return [np.pi / (panel.irradiance[band] * change) for band, change in zip(capture.bands, changes, strict=True)]


def select_lighting(captures: Sequence[Capture], panel_captures: Sequence[Capture], options: InputOptions) -> Lighting:
    """Select the calibration method for a set of captures, and measure their panels.

    Parameters
    ----------
    captures : sequence of Capture
        The captures to calibrate.
    panel_captures : sequence of Capture
        The panel shots, which may be none.
    options : InputOptions
        With ``light="auto"``, the method is the panel alone while the irradiance stays within `LIGHT_CHANGE_THRESHOLD`,
        both once it exceeds that, and the sensor if no panel's reflectance is known.

    Returns
    -------
    Lighting
        The method, the panels and the cautions.

    Raises
    ------
    InputError
        If `options` needs a panel and there is none, or if no panel can be measured.
    """
    if options.light == "sensor":
        options.reject_options("--light sensor", "panel_reflectance", "panel_region")
        return _make_sensor_lighting(captures[0])
    panels, cautions = _measure_panels(panel_captures, options)
    if not panels:
        cautions = [PANEL_REFLECTANCE_UNKNOWN(capture=panel_captures[0].name)] if panel_captures else []
        if options.light != "auto" or options.panel_reflectance or options.panel_region:
            if panel_captures:
                raise InputError(str(cautions[0])).with_options("panel_reflectance", "light")
            message = "there is no panel shot among the inputs; give one with --panel"
            raise UnusedOptionError(message).with_options("panel_reflectance", "light", "panel")
        return _make_sensor_lighting(captures[0], *cautions)
    panels = [_correct_shaded_sensor(panel, captures, cautions) for panel in panels]
    panel_capture_pairs = [(_find_nearest_panel(panels, capture), capture) for capture in captures]
    changes = [_compute_irradiance_ratios(panel, capture) for panel, capture in panel_capture_pairs]
    max_change = max((np.exp(abs(np.log(np.median(change)))) for change in changes if change), default=1.0)
    method = options.light
    if method == "auto":
        method = "both" if max_change > LIGHT_CHANGE_THRESHOLD else "panel"
    if max_change > LIGHT_CHANGE_THRESHOLD:
        remedy = "the light sensor corrects for it" if method == "both" else "the panel alone does not follow it"
        cautions.append(LIGHT_CHANGED_AFTER_PANEL(factor=float(max_change), remedy=remedy))
    hours = max(_compute_interval_seconds(panel.capture, capture) for panel, capture in panel_capture_pairs) / 3600
    if hours > STALE_PANEL_HOURS:
        cautions.append(PANEL_STALE(hours=hours))
    return Lighting(method, tuple(panels), tuple(cautions), float(max_change) if any(changes) else None)


def _make_sensor_lighting(capture: Capture, *cautions: Diagnostic) -> Lighting:
    if not capture.reference.are_ratios_known:
        cautions += (LIGHT_SENSOR_UNCALIBRATED(),)
    return Lighting("sensor", cautions=cautions)


def _correct_shaded_sensor(
    panel: PanelReading, captures: Sequence[Capture], cautions: list[Diagnostic]
) -> PanelReading:
    """Return `panel`, with the nearest capture's sensor reading in place of its own if the sensor was shaded.

    The operator who holds the drone over the panel often shades the sensor.
    """
    comparable_captures = [
        capture
        for capture in captures
        if _is_panel_compatible(panel, capture) and _compute_irradiance_ratios(panel, capture)
    ]
    if not comparable_captures:
        return panel
    nearest_capture = min(comparable_captures, key=lambda capture: _compute_interval_seconds(panel.capture, capture))
    rise = float(np.median(_compute_irradiance_ratios(panel, nearest_capture)))
    if rise <= LIGHT_CHANGE_THRESHOLD or not _is_sensor_shaded(panel, nearest_capture, rise):
        return panel
    cautions.append(LIGHT_SENSOR_SHADED(panel=panel.capture.name, factor=rise, capture=nearest_capture.name))
    return replace(panel, sensor_irradiance={frame.band: frame.irradiance for frame in nearest_capture.frames})


def _is_sensor_shaded(panel: PanelReading, capture: Capture, rise: float) -> bool:
    """Return whether the sensor's increase by the factor `rise`, from `panel` to `capture`, is due to shade."""
    ratio = panel.panel_to_sensor_ratio
    if ratio is not None:
        # The panel's irradiance far exceeds the sensor's, or is close to the sensor's later reading.
        return ratio > _MAX_UNSHADED_PANEL_RATIO or (
            ratio > _TYPICAL_PANEL_RATIO and abs(np.log(ratio / rise)) < np.log(ratio) / 2
        )
    # A sensor without absolute units cannot be compared with the panel, so test the canopy's NIR reflectance.
    nir_frame = capture.frames[-1]
    reflectance = read_raw_signal(
        nir_frame, Window.from_shape(nir_frame.shape), np.pi / panel.irradiance[nir_frame.band]
    )[::8, ::8]
    canopy_nir = np.percentile(np.nan_to_num(reflectance), 95)
    return bool(canopy_nir < _MAX_CANOPY_NIR and canopy_nir / rise < _MIN_CANOPY_NIR)


def _measure_panels(
    panel_captures: Sequence[Capture], options: InputOptions
) -> tuple[list[PanelReading], list[Diagnostic]]:
    """Measure the panels of known reflectance. One that fails gives a caution, or its error if all fail."""
    panels = []
    errors = []
    for capture in panel_captures:
        if reflectances := resolve_panel_reflectances(capture, options.panel_reflectance):
            try:
                panels.append(measure_panel(capture, reflectances, options.panel_region))
            except InputError as error:
                errors.append(error)
    if errors and not panels:
        raise errors[0]
    return panels, [PANEL_SKIPPED(error=str(error)) for error in errors]


def _compute_interval_seconds(first: Capture, second: Capture) -> float:
    return abs(first.time.timestamp() - second.time.timestamp()) if first.time and second.time else 0.0


def _is_panel_compatible(panel: PanelReading, capture: Capture) -> bool:
    return set(capture.bands) <= panel.irradiance.keys() and panel.capture.reference.serial == capture.reference.serial


def _find_nearest_panel(panels: Sequence[PanelReading], capture: Capture) -> PanelReading:
    compatible_panels = [panel for panel in panels if _is_panel_compatible(panel, capture)]
    if not compatible_panels:
        raise InputError(f"{capture.name}: no panel shot is from this camera and has all its bands; check --panel")
    return min(compatible_panels, key=lambda panel: _compute_interval_seconds(panel.capture, capture))


def _compute_irradiance_ratios(panel: PanelReading, capture: Capture) -> list[float]:
    """Return each frame's irradiance over that at the panel shot, or an empty list if any reading is missing."""
    pairs = [(frame.irradiance, panel.sensor_irradiance[frame.band]) for frame in capture.frames]
    changes = [current / at_panel for current, at_panel in pairs if current and at_panel]
    return changes if len(changes) == len(pairs) else []
