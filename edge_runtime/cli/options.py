"""The options that several commands share."""

import functools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

import click

from edge_runtime.core.errors import InputError
from edge_runtime.core.strict_model import StrictModel, validate_model
from edge_runtime.io.vector.options import VectorOptions
from edge_runtime.sensors.options import InputOptions

if TYPE_CHECKING:
    from edge_runtime.mqtt.broker import Broker

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
PATH_TYPE = click.Path(path_type=Path)


class _PositiveFloat(click.ParamType):
    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        """Return `value` as a finite float above zero, or fail with a usage error."""
        number = float(click.FLOAT.convert(value, param, ctx))
        if not (math.isfinite(number) and number > 0):
            self.fail(f"{value} is not above zero", param, ctx)
        return number


POSITIVE_FLOAT = _PositiveFloat()


def combine_decorators(*decorators: Decorator) -> Decorator:
    """Return one decorator that is equivalent to `decorators` stacked in this order."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


overwrite_option = click.option("--overwrite", is_flag=True, help="Replace existing output.")
model_option = click.option(
    "--model",
    "model_name",
    type=PATH_TYPE,
    metavar="MODEL",
    help="A model.onnx, or one of the starters leaf-chlorophyll, leaf-anthocyanin, mavic3m, p4m, rededge, "
    "rededge-dual and sequoia. Default: the starter that fits.",
)
camera_option = click.option("--camera", help=InputOptions.model_fields["camera"].description)
scale_option = click.option("--scale", type=POSITIVE_FLOAT, help=InputOptions.model_fields["scale"].description)
encoding_option = click.option("--encoding", help=VectorOptions.model_fields["encoding"].description)
table_options = combine_decorators(camera_option, scale_option, encoding_option)
device_option = click.option("--device", help="This device's name in topics. Default: the host name.")
mqtt_options = combine_decorators(
    click.option("--mqtt-client-id", metavar="ID", help="The client id, if the broker requires a specific one."),
    click.option("--mqtt-version", type=click.Choice(["5", "3.1.1"]), default="5", show_default=True),
    click.option("--mqtt-ca", type=PATH_TYPE, help="PEM certificates to trust for mqtts://, in place of the system's."),
    click.option("--mqtt-certificate", type=PATH_TYPE, help="This client's PEM certificate, if the broker needs one."),
    click.option("--mqtt-key", type=PATH_TYPE, help="Its private key, unless the certificate's file holds that too."),
)
inputs_argument = click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=PATH_TYPE)


def add_model_options(
    model_class: type[StrictModel], argument_name: str, *, excluded_fields: tuple[str, ...] = ()
) -> Decorator:
    """Add the fields of `model_class` as options, and pass one instance to the command as `argument_name`.

    If two models of a command have the same field, the model that is declared first receives its value.
    """
    names = [name for name in model_class.model_fields if name not in excluded_fields]

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(command)
        def call_with_model(**arguments: Any) -> Any:
            arguments[argument_name] = parse_options(model_class, {name: arguments.pop(name, None) for name in names})
            return command(**arguments)

        return add_field_options(model_class, excluded_fields=excluded_fields)(call_with_model)

    return decorate


def add_field_options(
    model_class: type[StrictModel], *, excluded_fields: tuple[str, ...] = (), required: bool = True
) -> Decorator:
    """Add the fields of `model_class` that are not yet options of the command. Unless `required`, all are optional."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        excluded_names = {*excluded_fields, *(parameter.name for parameter in getattr(command, "__click_params__", ()))}
        names = [name for name in model_class.model_fields if name not in excluded_names]
        return combine_decorators(*(_make_option(model_class, name, required) for name in names))(command)

    return decorate


def format_flag(field_name: str) -> str:
    """Return the command-line flag of the option field `field_name`."""
    return f"--{field_name.replace('_', '-')}"


def parse_options[Model: StrictModel](model_class: type[Model], values: dict[str, Any]) -> Model:
    """Return a `model_class` from the options' `values`. An `InputError` names the invalid option by its flag."""
    try:
        return validate_model(model_class, {name: value for name, value in values.items() if value not in (None, ())})
    except InputError as error:
        match = re.match(r"\w+", str(error))
        if match and match[0] in model_class.model_fields:
            _, _, reason = str(error).partition(":")
            raise InputError(f"{format_flag(match[0])}:{reason}") from None
        raise


def _make_option(model_class: type[StrictModel], name: str, required: bool) -> Decorator:
    field = model_class.model_fields[name]
    annotations = (field.annotation, *get_args(field.annotation))
    choices = next((get_args(annotation) for annotation in annotations if get_origin(annotation) is Literal), None)
    return click.option(
        format_flag(name),
        type=choices and click.Choice(choices),
        is_flag=field.annotation is bool or None,
        multiple=isinstance(field.default, tuple),
        required=required and field.is_required(),
        metavar=field.title,
        help=field.description,
    )


image_options = add_model_options(InputOptions, "options", excluded_fields=("no_warp",))
input_parameters = combine_decorators(inputs_argument, image_options)


def build_broker(url: str, options: dict[str, Any]) -> Broker:
    """Return the broker at `url`, with the values of `mqtt_options` in `options`."""
    from edge_runtime.mqtt import broker_options  # too slow to load for --help

    return broker_options.build_broker(url, options)
