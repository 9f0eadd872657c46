"""All of spadmap that runs on the device: sensors, features, models, maps and MQTT."""

__version__ = "0.5.0"
