"""The public functions have explicit, typed keywords, which stay in step with the commands' options."""

import ast
import inspect
import subprocess
import sys

import pytest

import spadmap
from edge_runtime.field.options import PlanOptions, PrescriptionOptions
from edge_runtime.mapping.options import MapOptions
from edge_runtime.zones.options import BlockOptions, GridOptions, RowOptions, TreeOptions
from spadmap import train
from spadmap.cli import main
from tests.support.api_examples import list_public_objects
from tests.support.processes import REPOSITORY_ROOT
from trainer.cli.main import main as trainer_main

FUNCTIONS = {name: member for name, member in list_public_objects().items() if inspect.isfunction(member)}
# Each command's functions, and those of its options that have no keyword of the same name.
FUNCTIONS_BY_COMMAND = {
    "calibrate": (["calibrate"], set()),
    "change": (["map_change"], set()),
    "deploy": (["deploy"], {"create_key", "show_key"}),
    "inspect": (["inspect_file"], {"json"}),
    "map": (["map_images", "publish"], {"json"}),
    "plan": (["plan_sampling"], set()),
    "plots": (["find_trees", "find_rows", "write_blocks", "grid_plots"], {"trees", "blocks", "grid"}),
    "prescribe": (["prescribe"], set()),
    "publish": (["publish"], set()),
    "report": (["write_report"], set()),
    "zones": (["zone_table"], set()),
}
TRAINER_FUNCTIONS_BY_COMMAND = {
    "adapt": (train.adapt_model, {"json"}),
    "example": (train.write_example, set()),
    "export": (train.export_candidate, set()),
    "extract": (train.extract_samples, {"samples", "no_textures"}),  # `readings` and `textures`
    "predict": (train.predict_table, set()),
    "recipe": (train.read_recipe, set()),
    "study": (train.run_study, {"json"}),
}
SERVICE_COMMANDS = {"run", "subscribe"}  # these own their process and its signals


def list_keywords(function):
    """Return the parameters of `function`, and the fields of the option objects that it takes."""
    parameters = inspect.signature(function).parameters
    annotations = " ".join(str(parameter.annotation) for parameter in parameters.values())
    option_types = [model for model in (spadmap.InputOptions, spadmap.ZoneOptions) if model.__name__ in annotations]
    return {*parameters, *(name for model in option_types for name in model.model_fields)}


def list_option_names(command):
    flags = [flag for parameter in command.params for flag in parameter.opts if "--" in flag]
    return {flag.removeprefix("--").replace("-", "_") for flag in flags}


def test_every_command_has_a_function():
    assert set(main.commands) == {*FUNCTIONS_BY_COMMAND, *SERVICE_COMMANDS, "project"}
    assert set(trainer_main.commands) == {*TRAINER_FUNCTIONS_BY_COMMAND, "demo"}


@pytest.mark.parametrize("command_name", TRAINER_FUNCTIONS_BY_COMMAND)
def test_every_trainer_option_has_a_keyword(command_name):
    function, expected = TRAINER_FUNCTIONS_BY_COMMAND[command_name]
    assert list_option_names(trainer_main.commands[command_name]) - list_keywords(function) == expected


@pytest.mark.parametrize("command_name", FUNCTIONS_BY_COMMAND)
def test_every_option_has_a_keyword(command_name):
    function_names, expected = FUNCTIONS_BY_COMMAND[command_name]
    keywords = {keyword for name in function_names for keyword in list_keywords(getattr(spadmap, name))}
    assert list_option_names(main.commands[command_name]) - keywords == expected


@pytest.mark.parametrize(
    ("function_name", "option_type", "omitted_names"),
    [
        ("map_images", MapOptions, set()),
        ("map_array", MapOptions, {"gsd", "boundary", "crs", "layer", "encoding"}),
        ("zone_table", spadmap.ZoneOptions, {"id"}),
        ("find_trees", TreeOptions, set()),
        ("find_rows", RowOptions, set()),
        ("write_blocks", BlockOptions, set()),
        ("grid_plots", GridOptions, {"radius"}),
        ("plan_sampling", PlanOptions, set()),
        ("prescribe", PrescriptionOptions, set()),
    ],
)
def test_keywords_match_the_option_model(function_name, option_type, omitted_names):
    parameters = inspect.signature(getattr(spadmap, function_name)).parameters
    assert option_type.model_fields.keys() - parameters.keys() == omitted_names
    for name in option_type.model_fields.keys() - omitted_names:
        field = option_type.model_fields[name]
        assert parameters[name].default in ([inspect.Parameter.empty] if field.is_required() else [None, field.default])


@pytest.mark.parametrize("option_type", [spadmap.InputOptions, spadmap.ZoneOptions])
def test_typed_constructor_lists_every_field(option_type):
    nodes = ast.walk(ast.parse(inspect.getsource(option_type)))
    (constructor,) = (node for node in nodes if isinstance(node, ast.FunctionDef) and node.name == "__init__")
    assert {argument.arg for argument in constructor.args.kwonlyargs} == set(option_type.model_fields)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_parameter_is_explicit_typed_and_documented(name):
    function = FUNCTIONS[name]
    documented_names = {
        word for line in inspect.getdoc(function).splitlines() for word in line.partition(" : ")[0].split(", ")
    }
    for parameter in inspect.signature(function).parameters.values():
        assert parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        assert parameter.annotation is not parameter.empty
        assert parameter.name in documented_names


def run_python(code):
    subprocess.run([sys.executable, "-c", code], cwd=REPOSITORY_ROOT, check=True)


def test_package_and_command_load_without_numpy():
    run_python("import sys, spadmap.cli; spadmap.InputOptions; assert 'numpy' not in sys.modules")


@pytest.mark.slow
def test_runtime_needs_no_optional_library():
    run_python("""
import sys
sys.modules.update(dict.fromkeys(["pandas", "polars", "xarray", "sklearn", "matplotlib", "trainer"]))
import spadmap
for name in set(spadmap.__all__) - {"Project"}:
    getattr(spadmap, name)
predictions = spadmap.Model.load("mavic3m").predict_spectra([0.08, 0.03, 0.27, 0.45], [560, 650, 730, 860])
try:
    predictions.to_pandas()
except ModuleNotFoundError as error:
    assert "pip install pandas" in str(error)
else:
    raise AssertionError
""")
