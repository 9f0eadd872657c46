"""The base class of everything that is stored or sent as JSON or TOML."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, ValidationInfo

from edge_runtime.core.errors import InputError


def resolve_settings_path(path: Path, info: ValidationInfo) -> Path:
    """Resolve `path` against the directory of its settings file, which is ``info.context``."""
    return Path(info.context or "") / path.expanduser()


FilePath = Annotated[Path, AfterValidator(resolve_settings_path)]


class StrictModel(BaseModel):
    """An immutable pydantic model that rejects unknown keys, NaN and infinity."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


def make_option_field(description: str, metavar: str | None = None, default: Any = None, **constraints: Any) -> Any:
    """Return a field that is a command's option, a profile's key and a keyword of the Python API."""
    return Field(default, description=description, title=metavar, **constraints)


def format_validation_error(error: ValidationError) -> str:
    """Return the first error of `error` as one line that names the invalid key."""
    details = error.errors()[0]
    key = ".".join(str(part) for part in details["loc"])
    message = "unknown key" if details["type"] == "extra_forbidden" else details["msg"].removeprefix("Value error, ")
    return f"{key}: {message}" if key else message


def validate_model[Model: StrictModel](
    model_class: type[Model], fields: object, base_directory: Path | None = None
) -> Model:
    """Return a `model_class` from the user's `fields`, or raise `InputError`.

    Relative paths are resolved against `base_directory`.
    """
    try:
        return model_class.model_validate(fields, context=base_directory)
    except ValidationError as error:
        raise InputError(format_validation_error(error)) from None


def validate_keywords[Model: StrictModel](model_class: type[Model], keywords: Mapping[str, object]) -> Model:
    """Return a `model_class` from those of a function's `keywords` that are its fields, or raise `InputError`.

    A keyword that is None gets the field's default, so that each default is written only in the model.
    """
    names = [name for name in model_class.model_fields if keywords.get(name) is not None]
    return validate_model(model_class, {name: keywords[name] for name in names})
