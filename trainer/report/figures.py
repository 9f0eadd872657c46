"""A study's figures by name, as Matplotlib objects and as the charts that its files are written from."""

from collections.abc import Callable
from functools import cache

from matplotlib.figure import Figure

from edge_runtime.core.errors import InputError
from edge_runtime.core.formatting import format_list
from trainer.report.charts import accuracy, data, selection
from trainer.report.charts.chart import Chart, use_chart_style
from trainer.report.correlations import FeatureCorrelations, compute_correlations
from trainer.study.findings import StudyArtifacts
from trainer.study.scheduling import ALL_ROWS_KEY

FIGURE_NAMES = (
    *("readings", "spectra", "predicted", "differences", "convergence", "bands", "importance", "vip"),
    *("candidates", "chosen-bands", "paths", "best-subsets", "rankings", "heat-maps"),
)


def draw_figure(artifacts: StudyArtifacts, name: str, *, stage: str | None = None) -> Figure:
    """Draw one figure of a study, without writing a file and without `pyplot`.

    Parameters
    ----------
    artifacts : StudyArtifacts
        The finished study.
    name : str
        One of `FIGURE_NAMES`, which are the stems of the files in a study's ``figures`` directory.
    stage : str, optional
        A growth stage that has its own model. By default, the figure is of all rows.

    Returns
    -------
    matplotlib.figure.Figure
        A new figure, which the caller may change.

    Raises
    ------
    InputError
        If the study has no such figure or stage.
    """
    draw_chart = _list_chart_functions(artifacts, stage).get(name, lambda: None)
    with use_chart_style():
        if chart := draw_chart():
            return _finish_figure(chart)
        available_names = format_list(draw_charts(artifacts, stage), len(FIGURE_NAMES))
    raise InputError(f"this study has no figure {name!r}; it has {available_names}")


def draw_figures(artifacts: StudyArtifacts, *, stage: str | None = None) -> dict[str, Figure]:
    """Return every figure that the study has, by name. The parameters are those of `draw_figure`."""
    with use_chart_style():
        return {name: _finish_figure(chart) for name, chart in draw_charts(artifacts, stage).items()}


def draw_charts(
    artifacts: StudyArtifacts, stage: str | None = None, correlations: list[FeatureCorrelations] | None = None
) -> dict[str, Chart]:
    """Return the charts of all rows or of `stage`, in the current Matplotlib style. `correlations` saves their cost."""
    functions = _list_chart_functions(artifacts, stage, correlations)
    return {name: chart for name, draw_chart in functions.items() if (chart := draw_chart())}


def _finish_figure(chart: Chart) -> Figure:
    """Return the figure of `chart` with its ticks made, which would otherwise take the style in force when shown."""
    chart.figure.draw_without_rendering()
    return chart.figure


def _list_chart_functions(
    artifacts: StudyArtifacts, stage: str | None, correlations: list[FeatureCorrelations] | None = None
) -> dict[str, Callable[[], Chart | None]]:
    """Return by name the function that draws each chart, or that returns None if the study has nothing for it."""
    report = artifacts.report
    if stage and stage not in report.stage_models:
        raise InputError(
            f"stage={stage!r} has no model of its own; expected {format_list(report.stage_models) or None}"
        )
    cv_result = artifacts.cv_results[stage or ALL_ROWS_KEY]
    get_traces = cache(cv_result.collect_traces)
    subset_functions: dict[str, Callable[[], Chart | None]] = {
        "candidates": lambda: accuracy.draw_candidate_chart(artifacts, cv_result),
        "chosen-bands": lambda: selection.draw_selected_band_chart(cv_result),
        "paths": lambda: selection.draw_selection_path_chart(get_traces()),
        "best-subsets": lambda: selection.draw_best_subset_chart(get_traces()),
        "rankings": lambda: selection.draw_ranking_chart(get_traces()),
        "heat-maps": lambda: selection.draw_heat_map_chart(cv_result),
    }
    if stage:
        return subset_functions
    return {
        "readings": lambda: data.draw_readings_chart(artifacts),
        "spectra": lambda: data.draw_spectra_chart(artifacts, correlations or compute_correlations(artifacts)),
        "predicted": lambda: accuracy.draw_prediction_chart(report),
        "differences": lambda: accuracy.draw_difference_chart(report),
        "convergence": lambda: accuracy.draw_convergence_chart(report),
        "bands": lambda: selection.draw_band_chart(artifacts),
        "importance": lambda: selection.draw_importance_chart(report),
        "vip": lambda: selection.draw_vip_chart(artifacts),
        **subset_functions,
    }
