"""Sends signed models to a device. The device's side is in `edge_runtime.service`."""
