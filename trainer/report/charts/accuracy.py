"""Charts of the candidates' accuracy."""

import textwrap
from typing import Any

import numpy as np

from trainer.report.charts.chart import (
    GREEN,
    GREY,
    MAX_LEGEND_ENTRY_COUNT,
    MAX_VECTOR_POINT_COUNT,
    ORANGE,
    Chart,
    create_subplots,
    format_target_label,
)
from trainer.report.tables import ReportTable
from trainer.study.findings import StudyArtifacts
from trainer.study.outcome import CrossValidationResult
from trainer.study.results import StudyReport

_MAX_SCATTER_PANEL_COUNT = 12
_MAX_DIFFERENCE_ROW_COUNT = 45
_MAX_LABEL_LENGTH = 95  # characters
_AXIS_MARGIN_FRACTION = 0.04  # of the data's range


def draw_prediction_chart(report: StudyReport) -> Chart:
    """Plot held-out predictions against readings, coloured by growth stage or by external test set."""
    figure, (axes,) = create_subplots(1, row_height_inches=4.6)
    has_external = any(row.fold == "external" for row in report.held_out)
    series: dict[str, list[tuple[float, float]]] = {}
    for row in report.held_out:
        if has_external:
            name = "external" if row.fold == "external" else "folds"
        elif row.stage and len(report.by_stage) <= MAX_LEGEND_ENTRY_COUNT:
            name = row.stage
        else:
            name = "held out"
        series.setdefault(name, []).append((row.measured, row.predicted))
    colour = GREEN if len(series) == 1 else None
    handles = [_plot_points(axes, np.transpose(points), size=14, colour=colour) for points in series.values()]
    _plot_identity_line(axes, np.concatenate(list(series.values())))
    axes.set(xlabel=f"measured {format_target_label(report)}", ylabel="predicted when held out")
    if len(series) > 1:
        axes.legend(handles, list(series), loc="upper left", bbox_to_anchor=(1.02, 1))
    rows = [(name, *point) for name, points in series.items() for point in points]
    return Chart(figure, ReportTable(("series", "measured", "predicted"), rows))


def draw_candidate_chart(artifacts: StudyArtifacts, cv_result: CrossValidationResult) -> Chart | None:
    """Plot predictions against readings for the best candidates, or return None if there is only one.

    The chart's table has every candidate.
    """
    ranking = cv_result.rank_candidates()
    if len(ranking) < 2:
        return None
    panel_count = min(len(ranking), _MAX_SCATTER_PANEL_COUNT)
    figure, panels = create_subplots(panel_count, column_count=4, row_height_inches=2.15)
    row_indices, _ = cv_result.pool_candidate_predictions(ranking[0])
    measured = cv_result.dataset.target[row_indices]
    predictions = [values for _, values in map(cv_result.pool_candidate_predictions, ranking)]
    for number, (axes, results, values) in enumerate(zip(panels, ranking, predictions, strict=False), 1):
        colour = ORANGE if results[-1] is cv_result.winner else GREEN
        _plot_points(axes, np.array([measured, values]), size=4, colour=colour, panel_count=panel_count)
        _plot_identity_line(axes, np.r_[measured, predictions[0]])
        axes.set_title(textwrap.fill(f"{number}. {results[-1].recipe_candidate}", 32), fontsize=6.5, y=1)
        axes.tick_params(labelsize=7)
    figure.supxlabel(f"measured {format_target_label(artifacts.report)}", fontsize=9)
    figure.supylabel("predicted when held out", fontsize=9)
    rows = [
        (number, *pair)
        for number, values in enumerate(predictions, 1)
        for pair in zip(measured, values.round(6), strict=True)
    ]
    return Chart(figure, ReportTable(("line", "measured", "predicted"), rows))


def draw_difference_chart(report: StudyReport) -> Chart | None:
    """Plot each candidate's RMSE difference from the winner with its limits, or return None with under two."""
    lines = [line for line in report.leaderboard if line.difference.low is not None][:_MAX_DIFFERENCE_ROW_COUNT]
    if len(lines) < 2:
        return None
    figure, (axes,) = create_subplots(1, row_height_inches=0.7 + 0.17 * len(lines))
    for index, line in enumerate(lines):
        colour = ORANGE if line.exported or line.headline else GREEN
        axes.plot([line.difference.low, line.difference.high], [index] * 2, color=colour, linewidth=1)
        axes.plot(line.difference.rmse, index, "o", color=colour, markersize=3)
    axes.axvline(0, color=GREY, linewidth=1)
    axes.set_yticks(
        range(len(lines)), [f"{line.line}. {line.candidate}"[:_MAX_LABEL_LENGTH] for line in lines], fontsize=6.5
    )
    axes.set(ylim=(len(lines), -1), xlabel="RMSE less the winner's")
    rows = [
        (line.line, line.candidate, line.difference.rmse, line.difference.low, line.difference.high) for line in lines
    ]
    return Chart(figure, ReportTable(("line", "candidate", "difference", "low", "high"), rows))


def draw_convergence_chart(report: StudyReport) -> Chart | None:
    """Plot each search's best inner RMSE against its evaluations, or return None if no search ran."""
    if not report.convergence:
        return None
    figure, (axes,) = create_subplots(1, row_height_inches=3.8)
    for curve in report.convergence:
        style = "--" if curve.is_random_search else "-"
        axes.step(*np.transpose(curve.points), where="post", label=curve.name, linewidth=1.2, linestyle=style)
    axes.set(xlabel="evaluations", ylabel="best inner RMSE so far")
    figure.legend(loc="outside lower center", ncols=4)
    rows = [(curve.name, *point) for curve in report.convergence for point in curve.points]
    return Chart(figure, ReportTable(("search", "evaluations", "inner RMSE"), rows))


def _plot_points(axes: Any, xy: np.ndarray, size: float, colour: str | None, panel_count: int = 1) -> Any:
    is_dense = xy.shape[1] * panel_count > MAX_VECTOR_POINT_COUNT
    return axes.scatter(*xy, s=size, alpha=0.7, linewidths=0, color=colour, rasterized=is_dense)


def _plot_identity_line(axes: Any, values: np.ndarray) -> None:
    margin = _AXIS_MARGIN_FRACTION * (np.ptp(values) or 1)
    limits = values.min() - margin, values.max() + margin
    axes.plot(limits, limits, color=GREY, linewidth=0.8)
    axes.set(xlim=limits, ylim=limits, aspect="equal")
