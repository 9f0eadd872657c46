"""The `Chart` type, and the style and layout that all charts use."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure

from trainer.report.tables import ReportTable
from trainer.study.results import StudyReport

GREEN = "#1b6e46"
ORANGE = "#d9822b"
GREY = "#8a8f98"
FIGURE_WIDTH_INCHES = 7.0  # fits a printed page
MAX_LEGEND_ENTRY_COUNT = 10
MAX_VECTOR_POINT_COUNT = 3000  # a figure with more points rasterises them, to bound the size of its SVG
_STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 8,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "text.parse_math": False,  # a $ in a user's label stays text
    "savefig.dpi": 200,
    "svg.hashsalt": "spadmap",  # makes the SVG's ids reproducible
}


class _NotebookFigure(Figure):
    """A figure that a notebook shows even if `pyplot`, which registers the display of figures, was never used."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi="figure")
        return buffer.getvalue()


class Chart(NamedTuple):
    """A figure, and the table of the data that it shows."""

    figure: Figure
    table: ReportTable

    def render_svg(self) -> bytes:
        """Return the figure as reproducible SVG."""
        buffer = io.BytesIO()
        # Run the layout here, since `savefig` would draw the whole figure twice to do so.
        if engine := self.figure.get_layout_engine():
            engine.execute(self.figure)
            self.figure.set_layout_engine(None)
        self.figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
        return buffer.getvalue()


@contextmanager
def use_chart_style() -> Iterator[None]:
    """Apply the report's Matplotlib style within the context."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # labels in a script that the font lacks
        yield


def create_subplots(
    subplot_count: int, column_count: int = 1, row_height_inches: float = 3.4, **subplot_options: Any
) -> tuple[Figure, list[Any]]:
    """Return a figure and its `subplot_count` axes in row-major order. `subplot_options` go to `Figure.subplots`."""
    column_count = min(column_count, subplot_count)
    row_count = -(-subplot_count // column_count)
    figure = _NotebookFigure((FIGURE_WIDTH_INCHES, row_count * row_height_inches), layout="constrained")
    panels = figure.subplots(row_count, column_count, squeeze=False, **subplot_options).ravel().tolist()
    for unused_axes in panels[subplot_count:]:
        unused_axes.remove()
    return figure, panels[:subplot_count]


def format_target_label(report: StudyReport) -> str:
    """Return the target's name for an axis, with its unit unless that is empty or repeats the name."""
    is_unit_redundant = report.unit.lower() in ("", report.target.lower())
    return report.target if is_unit_redundant else f"{report.target} ({report.unit})"
