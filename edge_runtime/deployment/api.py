"""Deploys a model through a broker that keywords describe, as `spadmap deploy` does."""

from os import fspath
from pathlib import Path
from typing import Literal

from edge_runtime.core.errors import InputError
from edge_runtime.core.input_types import PathInput
from edge_runtime.deployment.client import DEFAULT_TIMEOUT_SECONDS, DeploymentResult, deploy_model, roll_back_model
from edge_runtime.mqtt.broker_options import build_broker


def deploy(
    model: PathInput | None,
    mqtt: str,
    device: str,
    *,
    rollback: bool = False,
    key: PathInput | None = None,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    mqtt_version: Literal["5", "3.1.1"] = "5",
    mqtt_client_id: str | None = None,
    mqtt_ca: PathInput | None = None,
    mqtt_certificate: PathInput | None = None,
    mqtt_key: PathInput | None = None,
) -> DeploymentResult:
    """Send a signed model to a device, and wait until it is in use, as ``spadmap deploy`` does.

    Parameters
    ----------
    model : path or None
        The model's file. With `rollback`, the model to withdraw, or None for the latest.
    mqtt : str
        The broker's URL.
    device : str
        The device's name.
    rollback : bool
        Whether to withdraw a deployed model instead.
    key : path, optional
        The signing key. By default, the one that ``spadmap deploy --create-key`` made.
    timeout : float
        The seconds without progress after which to give up.
    mqtt_version, mqtt_client_id, mqtt_ca, mqtt_certificate, mqtt_key : optional
        As for `publish`.

    Returns
    -------
    DeploymentResult
        With the `device`, the model's `sha256` and a `message`.

    Raises
    ------
    SpadmapError
        If the model or the key is invalid, or if the device refuses the model or does not answer.

    Examples
    --------
    With ``key="deploy.key"`` and a running device, this call returns once the model is in use.

    >>> try:
    ...     spadmap.deploy("field.onnx", broker_url, "drone", key="absent.key", mqtt_version="3.1.1")
    ... except spadmap.SpadmapError as error:
    ...     print("absent.key" in str(error))
    True
    """
    broker = build_broker(mqtt, locals())
    model_path = None if model is None else fspath(model)
    key_path = None if key is None else Path(key)
    if rollback:
        return roll_back_model(broker, device, model=model_path, key_path=key_path, timeout_seconds=timeout)
    if model_path is None:
        raise InputError("model is None; give a model's file, or rollback=True")
    return deploy_model(model_path, broker, device, key_path=key_path, timeout_seconds=timeout)
