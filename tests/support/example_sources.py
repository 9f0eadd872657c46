"""Writes the code of the notebooks and of the public docstrings' examples as modules, for ``mypy --strict``.

`make lint` runs it, and checks the modules in build/examples.
"""

import doctest
import inspect
import json
import re
import shutil

from tests.support.api_examples import list_method_docstrings, list_public_objects
from tests.support.processes import REPOSITORY_ROOT

NOTEBOOK_PATHS = sorted((REPOSITORY_ROOT / "docs/notebooks").glob("*.ipynb"))
# The names that tests/api/test_examples.py gives every example.
_PREAMBLE = "import numpy as np\nimport pandas as pd\n\nimport spadmap\n\nbroker_url: str\n"


def read_code_cells(path):
    """Return the code cells of the notebook at `path`."""
    return [cell for cell in json.loads(path.read_text("utf-8"))["cells"] if cell["cell_type"] == "code"]


def collect_sources():
    """Return the code of each notebook and of each distinct docstring that has examples, by a name."""
    sources = {
        path.stem: "\n".join("".join(cell["source"]) for cell in read_code_cells(path)) for path in NOTEBOOK_PATHS
    }
    names_by_code = {}
    for name, member in list_public_objects().items():
        for index, docstring in enumerate([inspect.getdoc(member) or "", *list_method_docstrings(member)]):
            if code := "".join(example.source for example in doctest.DocTestParser().get_examples(docstring)):
                names_by_code.setdefault(code, f"{name}_{index}")
    return sources | {name: _PREAMBLE + code for code, name in names_by_code.items()}


def write_sources(directory):
    """Replace the content of `directory` with a module for each of `collect_sources`."""
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    for name, code in collect_sources().items():
        (directory / f"{re.sub(r'\W', '_', name)}.py").write_text(code, "utf-8")


if __name__ == "__main__":
    write_sources(REPOSITORY_ROOT / "build/examples")
