"""The receiver's Prometheus metrics; see docs/receiver.md."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import get_args

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from edge_runtime import __version__
from edge_runtime.mqtt.field import FieldState
from edge_runtime.receiver.health import check_health, measure_free_bytes
from edge_runtime.receiver.receiver import Receiver

# By metric name: the key of `Status`, and the help text.
_STATUS_GAUGES = {
    "waiting_inputs": ("waiting", "Inputs that the device has yet to map."),
    "remapping_inputs": ("remapping", "Inputs that the device has yet to map again with another model."),
    "undelivered_maps": ("undelivered", "Maps of the device that have not been delivered."),
    "set_aside_inputs": ("set_aside", "Inputs that the device could not map."),
    "disk_used_bytes": ("disk_used", "The storage that the device uses."),
    "disk_budget_bytes": ("disk_budget", "The storage that the device may use."),
}


def build_registry(receiver: Receiver) -> CollectorRegistry:
    """Return a registry with the metrics of `receiver`, and of its process where the system provides them."""
    registry = CollectorRegistry()
    registry.register(_ReceiverCollector(receiver))
    ProcessCollector(registry=registry)
    return registry


class _ReceiverCollector(Collector):
    """Reads the receiver's state at each scrape, so that the receiver needs no Prometheus library."""

    def __init__(self, receiver: Receiver) -> None:
        self._receiver = receiver

    def collect(self) -> Iterator[Metric]:
        yield from self._iter_receiver_metrics()
        yield from self._iter_device_metrics()
        fields = GaugeMetricFamily("spadmap_fields", "Current field maps.", labels=["device", "state"])
        for device, records in self._receiver.catalog.get_records().items():
            counts = Counter(record.summary.state for record in records.values())
            for state in get_args(FieldState):
                fields.add_metric([device, state], counts[state])
        yield fields

    def _iter_receiver_metrics(self) -> Iterator[Metric]:
        receiver = self._receiver
        subscriber = receiver.subscriber
        build_info = GaugeMetricFamily("spadmap_build_info", "The receiver's version.", labels=["version"])
        build_info.add_metric([__version__], 1)
        yield build_info
        gauges = {
            "healthy": ("Whether /health passes.", not check_health(receiver).failures),
            "broker_connected": ("Whether the receiver is subscribed at its broker.", subscriber.is_connected),
            "backlog_maps": ("Maps that have arrived and wait to be assembled.", subscriber.backlog_count),
            "pending_devices": ("Devices whose field maps wait for an update.", len(receiver.list_pending_devices())),
            "disk_free_bytes": ("The free space in the output directory.", measure_free_bytes(receiver)),
        }
        for name, (help_text, value) in gauges.items():
            yield GaugeMetricFamily(f"spadmap_{name}", help_text, value)
        yield CounterMetricFamily("spadmap_field_updates", "Field maps that were written.", receiver.update_count)
        yield CounterMetricFamily("spadmap_field_update_seconds", "The time to write them.", receiver.update_seconds)
        maps = CounterMetricFamily("spadmap_maps_received", "Maps and finer copies that arrived.", labels=["device"])
        for device, count in dict(receiver.map_counts).items():
            maps.add_metric([device], count)
        yield maps

    def _iter_device_metrics(self) -> Iterator[Metric]:
        subscriber = self._receiver.subscriber
        statuses = subscriber.statuses.copy()
        conflicts = subscriber.name_conflicts.list_conflicts()
        yield _build_device_gauge(
            "online",
            "Whether the device's last status is online or paused.",
            {device: status.is_running for device, status in statuses.items()},
        )
        yield _build_device_gauge(
            "last_seen_seconds",
            "The time since the device's last message.",
            {device: time.monotonic() - seen_at for device, seen_at in subscriber.last_seen_at.copy().items()},
        )
        yield _build_device_gauge(
            "name_conflict",
            "Whether several devices use this name.",
            {device: device in conflicts for device in statuses},
        )
        # A will states no figures, and zero would read as "all delivered".
        full_statuses = {device: status for device, status in statuses.items() if status.outbox}
        yield _build_device_gauge(
            "problems",
            "Problems in the device's status.",
            {device: len(status.problems) for device, status in full_statuses.items()},
        )
        for name, (key, help_text) in _STATUS_GAUGES.items():
            values = {device: getattr(status, key) for device, status in full_statuses.items()}
            yield _build_device_gauge(name, help_text, values)


def _build_device_gauge(name: str, help_text: str, values_by_device: Mapping[str, float]) -> Metric:
    gauge = GaugeMetricFamily(f"spadmap_device_{name}", help_text, labels=["device"])
    for device, value in values_by_device.items():
        gauge.add_metric([device], value)
    return gauge
