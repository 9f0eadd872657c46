"""Collects the names that spadmap stores, sends or takes from users, as sets of strings by group."""

import csv
import gzip
import inspect
import json
import re
import shlex
import shutil
from pathlib import Path

import click
import onnx
import rasterio
import rasterio.warp
from pydantic import TypeAdapter

from edge_runtime.core.scene import SceneMetadata
from edge_runtime.model.card import Card
from edge_runtime.mqtt.schemas import MESSAGE_TYPES
from edge_runtime.sensors.reflectance_file import write_reflectance
from edge_runtime.service.profile import Profile
from spadmap import train
from tests.support.commands import run_cli, runtime_main, trainer_main
from trainer.recipes.recipe import Recipe
from trainer.samples.settings import TableSettings
from trainer.simulation.orchard import simulate_orchard

RELEASED_DIRECTORY = Path(__file__).parent
COMMAND_LINES = """
inspect orchard.tif --json
calibrate orchard.tif --out reflectance.tif
extract orchard.tif --samples readings.csv --out samples.csv
adapt mavic3m samples.csv --target spad --out field.onnx --json
inspect field.onnx --json
predict samples.csv --model field.onnx --out predicted.csv
study samples.csv --target spad --recipe recipe.toml --out study --json
map orchard.tif --model field.onnx --out spad.tif --json
map orchard.tif --model study/model.onnx --out studied.tif
plan spad.tif --count 3 --out plan.csv
plots spad.tif --trees --out crowns.geojson
plots orchard.tif --grid 2x2 --corners corners.csv --design design.csv --out trial.geojson
zones spad.tif --plots readings.csv --below 30 --out zones.csv
zones spad.tif --plots trial.geojson --by treatment --reference treatment=N120 --out trial-zones.csv
change spad.tif studied.tif --plots crowns.geojson --out change.tif
prescribe spad.tif --cell 2 --rates 120,80,40 --fallback 80 --unit kg/ha --format shapefile --out rx
example lab --out lab
map lab/tray --out leaves.tif
""".strip().splitlines()
_JOB_KEY = re.compile(r"[0-9a-f]{32}")
# Objects whose keys are feature names or hyperparameters of the winning candidate, and so depend on the data.
_DATA_KEYED_OBJECTS = ("importances", "settings")


def list_key_paths(value, prefix=""):
    """Return the dotted path of every key in a JSON value, also within strings that contain a JSON object."""
    if isinstance(value, str) and value.startswith('{"'):
        value = json.loads(value)
    paths = set()
    if isinstance(value, list):
        for item in value:
            paths |= list_key_paths(item, prefix)
    elif isinstance(value, dict):
        for key, item in value.items():
            path = prefix + _JOB_KEY.sub("*", key)
            paths.add(path)
            if key not in _DATA_KEYED_OBJECTS:
                paths |= list_key_paths(item, f"{path}.")
    return paths


def list_schema_paths(model_class):
    """Return the dotted path of every key that a pydantic model accepts, and `path=value` for enumerated values."""
    schema = TypeAdapter(model_class).json_schema()

    def iter_paths(node, path):
        if "$ref" in node:
            yield from iter_paths(schema["$defs"][node["$ref"].rpartition("/")[2]], path)
        for value in node.get("enum", ()):
            yield f"{path}={value}"
        for key, child in node.get("properties", {}).items():
            child_path = f"{path}.{key}".lstrip(".")
            yield child_path
            yield from iter_paths(child, child_path)
        children = [*node.get("anyOf", ()), *node.get("oneOf", ()), *node.get("prefixItems", ())]
        for child in [*children, node.get("items"), node.get("additionalProperties")]:
            if isinstance(child, dict):
                yield from iter_paths(child, path)

    return set(iter_paths(schema, ""))


def list_names_in_file(path):
    """Return the columns, keys or tags that a file contains. The set is empty for a format that has none."""
    match path.suffix:
        case ".csv":
            with path.open(encoding="utf-8-sig", newline="") as file:
                return set(next(csv.reader(file), ()))
        case ".json" | ".geojson":
            return list_key_paths(json.loads(path.read_bytes()))
        case ".gz":
            return list_key_paths(json.loads(gzip.decompress(path.read_bytes())))
        case ".onnx":
            return list_key_paths({entry.key: entry.value for entry in onnx.load(path).metadata_props})
        case ".tif":
            with rasterio.open(path) as dataset:
                return list_key_paths(dataset.tags()) | {f"band {name}" for name in dataset.descriptions}
    return set()


def write_inputs(directory):
    """Write a simulated orchard with its readings, a recipe, and the corners and design of a trial."""
    orchard = simulate_orchard(5, 6)
    write_reflectance(orchard.scene, directory / "orchard.tif")
    orchard.write_readings(directory / "readings.csv")
    shutil.copy(RELEASED_DIRECTORY / "format-2/recipe.toml", directory)
    with rasterio.open(directory / "orchard.tif") as dataset:
        west, south, east, north = rasterio.warp.transform_bounds(dataset.crs, "EPSG:4326", *dataset.bounds)
    corners = f"longitude,latitude\n{west},{north}\n{east},{north}\n{east},{south}\n{west},{south}\n"
    (directory / "corners.csv").write_text(corners, "utf-8")
    (directory / "design.csv").write_text("plot,treatment\n1,N120\n2,N0\n3,N120\n4,N0\n", "utf-8")


def collect_output_names(command_lines=COMMAND_LINES):
    """Run commands in the current directory, and return the names in their files and their `--json` output."""
    directory = Path.cwd()
    write_inputs(directory)
    input_paths = set(directory.iterdir())
    names = {}
    for line in command_lines:
        arguments = shlex.split(line)
        output = run_cli(*arguments).stdout
        if "--json" in arguments:
            names[f"stdout of {arguments[0]} {arguments[1]}"] = list_key_paths(json.loads(output))
    for path in directory.rglob("*"):
        if path.is_file() and path not in input_paths:
            names[f"file {path.relative_to(directory).as_posix()}"] = list_names_in_file(path)
    return names


def collect_option_names():
    """Return every command's options, and `option=value` for each choice."""
    names = {}
    for command_name, command in (runtime_main.commands | trainer_main.commands).items():
        options = set()
        for parameter in command.params:
            if isinstance(parameter, click.Option):
                options.update(parameter.opts, parameter.secondary_opts)
                if isinstance(parameter.type, click.Choice):
                    options.update(f"{parameter.opts[0]}={choice}" for choice in parameter.type.choices)
        names[f"options of {command_name}"] = options
    return names


def collect_schema_names():
    """Return the keys of stored records and MQTT messages, including optional keys that no sample file has."""
    record_classes = {
        "model card": Card,
        "profile": Profile,
        "recipe": Recipe,
        "samples settings": TableSettings,
        "scene tag": SceneMetadata,
    }
    message_classes = {f"{name} message": message_class for name, message_class in MESSAGE_TYPES.items()}
    return {name: list_schema_paths(model_class) for name, model_class in (record_classes | message_classes).items()}


def collect_estimator_parameters():
    """Return the constructor parameters of each class in `spadmap.train`."""
    return {name: set(inspect.signature(getattr(train, name)).parameters) for name in train.__all__}
