"""A device's profile; see docs/service.md."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    Field,
    PositiveFloat,
    ValidationInfo,
    field_validator,
    model_validator,
)

from edge_runtime.core.strict_model import FilePath, StrictModel, resolve_settings_path
from edge_runtime.deployment.keys import parse_public_key
from edge_runtime.mapping.options import MapOptions
from edge_runtime.model.file import MAX_BYTES
from edge_runtime.model.starters import STARTERS, resolve_model_path
from edge_runtime.mqtt.broker import Broker
from edge_runtime.mqtt.control import Detail
from edge_runtime.mqtt.topics import resolve_device_name
from edge_runtime.sensors.options import InputOptions
from edge_runtime.zones.options import ZoneOptions

# pymavlink would run a program whose path it is given, so only these forms are accepted.
_MAVLINK_ADDRESS_PATTERNS = (
    r"udp(in|out):[\w.-]+:\d{1,5}",
    r"/dev/(tty|serial)[\w/:-]*",  # Linux
    r"/dev/serial/by-(id|path)/\w[\w.:+-]*",  # Linux, by udev's names
    r"/dev/(tty|cu)\.[\w.-]+",  # macOS
    r"COM\d{1,3}",  # Windows
)


def _resolve_model_setting(model: Path, info: ValidationInfo) -> Path:
    return resolve_model_path(model) if str(model).lower() in STARTERS else resolve_settings_path(model, info)


def _validate_public_key(key: str) -> str:
    parse_public_key(key)
    return key


DeviceName = Annotated[str, AfterValidator(resolve_device_name)]


class SourceSettings(StrictModel):
    """The source of the inputs: either a directory or the URL of a MicaSense camera.

    Attributes
    ----------
    settle_seconds : float
        How long files must stay unchanged before they are read.
    patience_seconds : float
        The timeout after which an incomplete or unreadable capture is quarantined. A file that may be partly copied
        must also stay unchanged for this long.
    flight_end_seconds : float
        The time without a new input after which the status says that the flight has ended.
    """

    folder: FilePath | None = None
    micasense: str | None = Field(default=None, pattern=r"^http://[\w.:\[\]-]+/?$")
    settle_seconds: float = Field(default=2, ge=0, le=3600)
    patience_seconds: float = Field(default=60, ge=0, le=86400)
    flight_end_seconds: float = Field(default=120, ge=0, le=86400)

    @model_validator(mode="after")
    def _validate_single_source(self) -> SourceSettings:
        if (self.folder is None) == (self.micasense is None):
            raise ValueError("give either folder or micasense")
        return self


class MqttSettings(Broker):
    """The broker, and the policy for delivering maps through it.

    Attributes
    ----------
    receiver : str or None
        The name of the receiver whose receipt counts as delivery. If None, any receiver's does.
    delivery : {"receipt", "broker"}
        Whether a map is kept until a receiver has confirmed it, or only until the broker has acknowledged it.
    detail : {"coarse", "full"}
        Whether to send a low-resolution copy first, or full detail immediately.
    full_when_idle : bool
        Whether `receiver` fetches full detail while no other message is queued.
    home_assistant : bool
        Whether to announce sensors and the preview through Home Assistant's MQTT discovery.
    """

    receiver: DeviceName | None = None
    delivery: Literal["receipt", "broker"] = "receipt"
    detail: Detail = "coarse"
    full_when_idle: bool = True
    home_assistant: bool = False

    @model_validator(mode="after")
    def _validate_delivery(self) -> MqttSettings:
        if self.receiver and self.delivery == "broker":
            raise ValueError(f'delivery = "broker" awaits no receipt from receiver = "{self.receiver}"; remove one')
        return self

    @property
    def required_detail(self) -> Detail | None:
        """The detail whose receipt counts as delivery, or None if the broker's acknowledgement does."""
        return self.detail if self.delivery == "receipt" else None


class DeploySettings(StrictModel):
    """Which models the device accepts over MQTT, and what it does with a new one.

    Attributes
    ----------
    keys : tuple of str
        The public keys whose signatures are accepted. With none, every deployment is refused.
    max_model_mb : float
        The size of the largest model file that is accepted.
    remap : bool
        Whether earlier flights are mapped again with a better model.
    """

    keys: tuple[Annotated[str, AfterValidator(_validate_public_key)], ...] = ()
    max_model_mb: float = Field(default=64, gt=0, le=MAX_BYTES / 1e6)
    remap: bool = True


class MavlinkSettings(StrictModel):
    """The connection to the autopilot."""

    address: str = Field(pattern=f"^({'|'.join(_MAVLINK_ADDRESS_PATTERNS)})$")
    baud: int = Field(default=921_600, gt=0)
    status_texts: bool = True


class Profile(StrictModel):
    """The complete configuration of the service on one device."""

    device: DeviceName
    model: Annotated[Path, AfterValidator(_resolve_model_setting)] | None = None
    state: FilePath
    disk_budget_mb: PositiveFloat = 8000
    source: SourceSettings
    input: InputOptions = InputOptions()
    map: MapOptions = MapOptions()
    zones: ZoneOptions = ZoneOptions()
    deploy: DeploySettings = DeploySettings()
    mavlink: MavlinkSettings | None = None
    mqtt: MqttSettings

    @field_validator("input")
    @classmethod
    def _validate_input_options(cls, options: InputOptions) -> InputOptions:
        options.reject_options("the service, which needs aligned bands", "no_warp")
        return options

    @model_validator(mode="after")
    def _validate_separate_directories(self) -> Profile:
        state_directory = self.state.resolve()
        source_directory = self.source.folder and self.source.folder.resolve()
        if source_directory and (
            state_directory.is_relative_to(source_directory) or source_directory.is_relative_to(state_directory)
        ):
            raise ValueError("state and source.folder must not lie within one another")
        return self
