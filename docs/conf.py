"""Sphinx configuration for `make docs`.

The source directory is the repository root, so a relative link resolves to the same file on the site as on a forge.
README.md is the home page.
"""

import re
import shutil
import tomllib
from importlib.metadata import version as get_version
from pathlib import Path
from string import Template

from docutils import nodes
from pydantic import BaseModel
from sphinx import addnodes
from sphinx.application import Sphinx

DOCS_DIRECTORY = Path(__file__).parent
# The other methods of the public classes serve spadmap's own packages, and may change in any release.
PUBLIC_METHODS = {
    "draw_figure",
    "draw_figures",
    "fit",
    "get_feature_names_out",
    "load",
    "open",
    "predict",
    "predict_spectra",
    "read",
    "save",
    "to_dict",
    "to_pandas",
    "to_polars",
    "to_xarray",
    "transform",
}

project = "spadmap"
release = get_version(project)

extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_click"]
root_doc = "README"
include_patterns = ["*.md", "docs/**"]
exclude_patterns = [".*", "build", "docs/navigation.rst", "**/.ipynb_checkpoints"]

myst_heading_anchors = 6  # forge-style anchors at every heading level
smartquotes = False  # it would turn the "--" of an option into a dash
default_role = "code"  # `name` in a docstring or a help text is code, as in Markdown

# Every build runs the notebooks, which are committed without outputs, and fails if a cell does.
nb_execution_mode = "force"
nb_execution_in_temp = True
nb_execution_raise_on_error = True
nb_execution_timeout = 600  # seconds for one cell; a first run compiles the kernels
nb_output_stderr = "remove"

autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
napoleon_google_docstring = False
napoleon_use_ivar = True
python_use_unqualified_type_names = True
maximum_signature_line_length = 80
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"{project} {release}"
html_static_path = ["static"]
html_css_files = ["notebooks.css"]
html_copy_source = False
html_show_copyright = False


def expand_source(app: Sphinx, document_name: str, source: list[str]) -> None:
    """Append the navigation to the home page, and substitute the entry points into the command reference."""
    if document_name == root_doc:
        navigation = (DOCS_DIRECTORY / "navigation.rst").read_text("utf-8")
        source[0] += f"\n```{{eval-rst}}\n{navigation}```\n"
    elif document_name == "docs/reference/commands":
        pyproject = tomllib.loads((DOCS_DIRECTORY.parent / "pyproject.toml").read_text("utf-8"))
        entry_points = {name.replace("-", "_"): target for name, target in pyproject["project"]["scripts"].items()}
        source[0] = Template(source[0]).substitute(entry_points)


def unlink_directories(app: Sphinx, doctree: nodes.document) -> None:
    """Replace each link to a directory with its text, because the site has no directory listings."""
    page_directory = Path(doctree["source"]).parent
    for link in list(doctree.findall(addnodes.pending_xref)):
        if link["reftype"] == "myst" and (page_directory / link["reftarget"]).is_dir():
            link.replace_self(link.children)


def skip_internal_member(app: Sphinx, scope: str, name: str, member: object, *_: object) -> bool | None:
    """Limit the members of a class to `PUBLIC_METHODS`, unless it is defined in `spadmap`, where all are public.

    A module's members are those in its `__all__`.
    """
    is_public = scope == "module" or (getattr(member, "__module__", None) or "").startswith("spadmap.")
    return None if is_public else name not in PUBLIC_METHODS


def is_pydantic_model(member: object) -> bool:
    return isinstance(member, type) and issubclass(member, BaseModel)


def shorten_model_signature(app: Sphinx, kind: str, name: str, member: object, *_: object) -> tuple[str, None] | None:
    """Replace a pydantic model's generated signature, which spells out every validator."""
    return ("(**fields)", None) if is_pydantic_model(member) else None


def split_grouped_attributes(
    app: Sphinx, kind: str, name: str, member: object, options: object, lines: list[str]
) -> None:
    """Give each name of a NumPy-style entry such as ``low, high : float`` an entry of its own.

    Napoleon does that for parameters, but renders all but the last name of an attribute entry as its type.
    """
    head, heading, section = "\n".join(lines).partition("Attributes\n----------\n")
    if not heading:
        return

    def split_entry(match: re.Match[str]) -> str:
        return "\n".join(attribute + match["body"] for attribute in match["names"].split(", "))

    section = re.sub(r"^(?P<names>\w+(?:, \w+)+)(?P<body>(?: : .*)?(?:\n .*)+)", split_entry, section, flags=re.M)
    lines[:] = (head + heading + section).split("\n")


def list_model_fields(app: Sphinx, kind: str, name: str, member: type, options: object, lines: list[str]) -> None:
    """Append the fields of a pydantic model that its docstring omits, with their descriptions."""
    if not is_pydantic_model(member):
        return
    field_lines = [
        f":ivar {field_name}: {field.description or ''}"
        for field_name, field in member.model_fields.items()
        if not any(line.startswith((f":ivar {field_name}:", f":param {field_name}:")) for line in lines)
    ]
    lines += ["", *field_lines, ""]


def write_index_page(app: Sphinx, error: Exception | None) -> None:
    """Copy the home page to index.html, which a web server returns for the site's root."""
    if error is None:
        shutil.copyfile(app.outdir / f"{root_doc}.html", app.outdir / "index.html")


def setup(app: Sphinx) -> None:
    app.connect("source-read", expand_source)
    app.connect("doctree-read", unlink_directories)
    app.connect("autodoc-skip-member", skip_internal_member)
    app.connect("autodoc-process-signature", shorten_model_signature)
    app.connect("autodoc-process-docstring", split_grouped_attributes, priority=400)  # before napoleon
    app.connect("autodoc-process-docstring", list_model_fields, priority=600)  # after napoleon, whose priority is 500
    app.connect("build-finished", write_index_page)
