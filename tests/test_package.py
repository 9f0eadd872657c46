"""The installed package: its import side effects, version, dependencies and wheel."""

import os
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import version

import pytest
from packaging.requirements import Requirement

from edge_runtime.model.starters import STARTERS
from tests.support.commands import run_cli
from tests.support.processes import REPOSITORY_ROOT

pytestmark = pytest.mark.slow


def test_import_does_not_change_warnings_or_logging():
    code = """
import logging, warnings, cv2, numba, onnxruntime, rasterio, tifffile
state = lambda: (list(warnings.filters), logging.getLogger("tifffile").level, logging.root.handlers[:])
before = state()
import spadmap
assert state() == before
"""
    subprocess.run([sys.executable, "-c", code], cwd=REPOSITORY_ROOT, check=True)


def test_version_option_lists_libraries():
    lines = run_cli("--version").stdout.splitlines()
    assert lines[0] == f"spadmap {version('spadmap')}"
    assert {f"{name} {version(name)}" for name in ("numba", "onnxruntime", "rasterio")} <= set(lines)


def test_pinned_requirements_satisfy_runtime_dependencies():
    pinned_lines = (REPOSITORY_ROOT / "firmware_configs/requirements.txt").read_text().splitlines()
    pinned_versions = dict(line.split("==") for line in pinned_lines)
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    for requirement in map(Requirement, project["dependencies"]):
        assert pinned_versions[requirement.name] in requirement.specifier


def test_wheel_contains_starters_recipes_and_profiles(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=REPOSITORY_ROOT, check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        names = set(wheel.namelist())
    assert {"trainer/recipes/auto.toml", "edge_runtime/firmware_configs/p4m.toml", "spadmap/py.typed"} <= names
    code = f"""
import spadmap
from edge_runtime.model.starters import resolve_model_path
for name in {STARTERS}:
    print(resolve_model_path(name))
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    paths = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True).splitlines()
    assert [path.removeprefix(f"{tmp_path}/site/") in names for path in paths] == [True] * len(STARTERS)


@pytest.mark.parametrize(
    "statement", ["import spadmap.train", "from trainer.cli.main import main; main(['recipe', 'auto'])"]
)
def test_missing_train_extra_gives_install_command(statement):
    code = f"import sys; sys.modules['sklearn'] = None; import spadmap; {statement}"
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=REPOSITORY_ROOT, capture_output=True, text=True, check=False
    )
    assert result.returncode == 1
    assert 'pip install ".[train]"' in result.stderr.splitlines()[-1]
