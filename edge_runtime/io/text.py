"""Reading of text and TOML files, with encoding detection."""

import tomllib
from pathlib import Path

import chardet

from edge_runtime.core.errors import InputError, prefix_errors
from edge_runtime.core.strict_model import StrictModel, validate_model

MAX_BYTES = 1_000_000  # of a settings file

# A few accented words fit several code pages, of which Windows-1252 is the most common. The weight is empirical.
_CONFIDENCE_WEIGHTS = {"Windows-1252": 1.5}
_ENCODINGS = [
    "utf-8",
    "utf-8-sig",
    "utf-16",
    "cp1250",
    "cp1251",
    "cp1252",
    "cp1254",
    "cp932",
    "cp949",
    "gb18030",
    "big5",
]


def check_file(path: Path, max_bytes: int) -> None:
    """Raise `InputError` unless `path` is a file of at most `max_bytes`."""
    if not path.is_file():
        reason = "a directory; give one of its files" if path.is_dir() else "no such file"
        raise InputError(f"{path}: {reason}")
    if path.stat().st_size > max_bytes:
        raise InputError(f"{path}: the file is over the limit of {max_bytes // 10**6} MB")


def read_text(path: Path, max_bytes: int, encoding: str | None = None) -> tuple[str, str]:
    """Return the text of `path` and its encoding, which is detected unless `encoding` is given."""
    check_file(path, max_bytes)
    content = path.read_bytes()
    if not encoding:
        guesses = chardet.detect_all(content, True, max_bytes=max_bytes, include_encodings=_ENCODINGS)
        best_guess = max(
            guesses, key=lambda guess: guess["confidence"] * _CONFIDENCE_WEIGHTS.get(guess["encoding"] or "", 1)
        )
        encoding = best_guess["encoding"] or "utf-8"
    try:
        return content.decode(encoding).removeprefix("\N{BOM}"), encoding
    except LookupError:
        raise InputError(f"--encoding {encoding!r} is not known; give one such as cp1252") from None
    except UnicodeError:
        raise InputError(f"{path}: not text in {encoding}; save it as text in UTF-8") from None


def read_settings[Model: StrictModel](path: Path, model_class: type[Model]) -> Model:
    """Read the TOML file `path` as a `model_class`. Relative paths in it are resolved against its directory."""
    text, _ = read_text(path, MAX_BYTES)
    with prefix_errors(path):
        try:
            return validate_model(model_class, tomllib.loads(text), path.absolute().parent)
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise InputError(f"not valid TOML ({error}); put Windows paths in 'single quotes'") from None
