"""The starter models that ship with spadmap, and the selection of one for an input."""

from collections.abc import Sequence
from pathlib import Path

from edge_runtime.core.bands import Band, describe_bands, is_spectrum
from edge_runtime.core.errors import BandError, ModelError
from edge_runtime.model.file import ModelFile, read_model_file

LEAF_STARTERS = ("leaf-chlorophyll", "leaf-anthocyanin")
CANOPY_STARTERS = ("rededge-dual", "rededge", "p4m", "mavic3m", "sequoia")  # those with more bands first
STARTERS = (*LEAF_STARTERS, *CANOPY_STARTERS)
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A wheel has the models inside the package, and a checkout has them beside it.
_WHEEL_DIRECTORY = _PACKAGE_DIRECTORY / "models"
STARTER_DIRECTORY = _WHEEL_DIRECTORY if _WHEEL_DIRECTORY.is_dir() else _PACKAGE_DIRECTORY.parent / "models"


def resolve_model_path(model: Path | str) -> Path:
    """Return the file for `model`, a path or a starter's name. Raise ModelError if it is neither."""
    path = Path(model)
    if str(model).lower() in STARTERS and not path.is_file():
        return STARTER_DIRECTORY / f"{str(model).lower()}.onnx"
    if not path.is_file():
        raise ModelError(
            f"{model}: no such model file; give a study's model.onnx, or one of the starters {', '.join(STARTERS)}"
        )
    return path


def select_starter(bands: Sequence[Band], *, close_range: bool) -> ModelFile:
    """Return the first starter whose inputs can be computed from `bands`.

    A spectrum gets the leaf chlorophyll starter if `close_range` is true. Other inputs get a canopy starter. BandError
    is raised if none fits.
    """
    names: Sequence[str]
    if not is_spectrum(bands):
        names = CANOPY_STARTERS
    elif close_range:
        names = LEAF_STARTERS[:1]
    else:
        names = CANOPY_STARTERS[1:]  # start with the five-band starter, which has been tested on real canopies
    for name in names:
        file = read_model_file(resolve_model_path(name))
        try:
            file.card.inputs.build_mixer(file.card.inputs.channels, bands)
        except BandError:
            continue
        return file
    raise BandError(f"no starter model fits {describe_bands(bands)}; train one with spadmap-train, and give --model")
