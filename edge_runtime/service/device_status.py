"""The parts of the status that describe a device's latest capture and its panel."""

from edge_runtime.mqtt.control import CaptureStatus, PanelStatus
from edge_runtime.sensors.capture import Capture
from edge_runtime.sensors.options import InputOptions
from edge_runtime.sensors.radiometry.panel import resolve_panel_reflectances
from edge_runtime.service.flight_log import SourceDetails


def build_capture_status(latest: SourceDetails | None) -> CaptureStatus | None:
    """Return the status of the `latest` mapped input, if there is one."""
    return CaptureStatus(name=latest.name, captured_at=latest.captured_at) if latest else None


def build_panel_status(latest: SourceDetails | None, panel: Capture | None, options: InputOptions) -> PanelStatus:
    """Return the panel state, given the `latest` mapped input and the newest stored `panel` capture."""
    if options.light == "sensor" or (latest and not latest.is_raw):
        return PanelStatus(state="not needed")
    if not panel:
        return PanelStatus(state="missing")
    latest_time = latest.captured_at if latest else None
    is_newer = not (latest_time and panel.time) or panel.time.timestamp() > latest_time.timestamp()
    if latest and latest.is_calibrated:
        return PanelStatus(state="used", name=panel.name, captured_at=panel.time)
    is_ready = is_newer and resolve_panel_reflectances(panel, options.panel_reflectance)
    return PanelStatus(state="ready" if is_ready else "missing", name=panel.name, captured_at=panel.time)
