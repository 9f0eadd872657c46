"""The rules that select a layer of a vector file."""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import get_args

from edge_runtime.core.errors import InputError
from edge_runtime.core.formatting import format_list
from edge_runtime.io.vector.options import Role

log = logging.getLogger(__name__)
_ROLES = {role: role for role in get_args(Role)} | {"previous": "plots"}  # --previous is read as a plot file
_MAX_REPORTED_LAYERS = 20


def parse_layer_option(text: str | None, all_names: Collection[str]) -> list[tuple[str | None, str]]:
    """Return the (role, layer name) pairs of --layer. The role is None for a name that may apply to any file.

    `text` is not split if it is one of `all_names`, since a layer's name may contain a comma.
    """
    if not text:
        return []
    if text in all_names:
        return [(None, text)]
    pairs: list[tuple[str | None, str]] = []
    for entry in text.split(","):
        prefix, separator, name = entry.partition("=")
        role = _ROLES.get(prefix.strip()) if separator else None
        pairs.append((role, (name if role else entry).strip()))
    return pairs


def find_named_layer(
    path: Path, names: Sequence[str], other_names: Collection[str], layer_option: str | None, role: Role
) -> str | None:
    """Return the layer of `path` that --layer names, or None if it names only layers of other files.

    Parameters
    ----------
    names : sequence of str
        The layers of `path`.
    other_names : collection of str
        The layers of the command's other files.

    Raises
    ------
    InputError
        If a name is in no file, or several names are in `path`.
    """
    all_names = {*names, *other_names}
    pairs = parse_layer_option(layer_option, all_names)
    role_requests = [name for named_role, name in pairs if named_role == role]
    unknown_names = [name for name in role_requests if name not in names]
    unknown_names += [name for _, name in pairs if name not in all_names]
    if unknown_names:
        remedy = f"choose one of {format_list(names, _MAX_REPORTED_LAYERS)} with --layer" if names else "omit --layer"
        raise InputError(f"{path} has no layer {unknown_names[0]!r}; {remedy}")
    matches = role_requests or [name for named_role, name in pairs if not named_role and name in names]
    if len(set(matches)) > 1:
        raise InputError(
            f"{path} has the layers {format_list(matches)}, but one is read for each option; "
            f"say which, such as --layer {role}={matches[0]}"
        )
    return next(iter(matches), None)


def select_default_layer(path: Path, candidate_names: Sequence[str], role: Role) -> str:
    """Return the only one of `candidate_names`, or for a boundary the only one that is named as a boundary."""
    if len(candidate_names) == 1:
        return candidate_names[0]
    boundary_names = [name for name in candidate_names if "boundar" in name.casefold()]
    if role == "boundary" and len(boundary_names) == 1:
        other_names = format_list(name for name in candidate_names if name not in boundary_names)
        log.warning(
            "note: %s: the layer %s is the boundary, not %s; --layer selects another",
            path.name,
            boundary_names[0],
            other_names,
        )
        return boundary_names[0]
    raise InputError(
        f"{path} has several layers; choose one of {format_list(candidate_names, _MAX_REPORTED_LAYERS)} with --layer"
    )
