"""The public names that load without NumPy."""

from edge_runtime import __version__
from edge_runtime.core.errors import SpadmapError
from edge_runtime.sensors.options import InputOptions
from edge_runtime.zones.options import ZoneOptions

__all__ = ["InputOptions", "SpadmapError", "ZoneOptions", "__version__"]
