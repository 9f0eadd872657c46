"""The MQTT transport: message formats, the outbox and the sender."""
