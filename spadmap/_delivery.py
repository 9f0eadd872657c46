"""The public names that use an MQTT broker."""

from edge_runtime.deployment import api as deployment_api
from edge_runtime.mqtt import api as mqtt_api
from spadmap._keywords import translate_flags

publish = translate_flags(mqtt_api.publish, device="device=")
deploy = translate_flags(deployment_api.deploy, device="device=", key="key=", timeout="timeout=")

__all__ = ["deploy", "publish"]
