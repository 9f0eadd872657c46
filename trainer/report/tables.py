"""The report's tables. Each is shown in the page and written as CSV."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from trainer.report.correlations import FeatureCorrelations
from trainer.selection.iriv import IRIV_CATEGORIES
from trainer.study.findings import ALL_ROWS_LABEL, StudyArtifacts
from trainer.study.results import LeaderboardRow, StudyReport, Winner
from trainer.study.scores import Scores

_SCORE_COLUMNS = ("rows", "R²", "RMSE", "MAE", "bias", "RPD")
_LEADERBOARD_DETAIL_COLUMNS = ("inner RMSE", "features", "operations per pixel", "folds won", "line")
_MIN_ROWS_FOR_R2 = 5
_STAGE_PAGE_LINE_COUNT = 3  # of each stage's leaderboard; the caption in report.html.j2 states it


class RowStyle(StrEnum):
    """How the page shows a table's row. The value is its CSS class."""

    PLAIN = ""
    HIGHLIGHTED = "marked"
    BASELINE = "baseline"


class ReportTable(NamedTuple):
    """A table of the report.

    Attributes
    ----------
    header, rows
        The content of the CSV file.
    row_styles : sequence of RowStyle
        One per row, or empty if all rows are plain.
    page_row_indices : sequence of int, optional
        The rows that the page shows. The default is the first rows.
    """

    header: tuple[str, ...]
    rows: Sequence[tuple[object, ...]]
    row_styles: Sequence[RowStyle] = ()
    page_row_indices: Sequence[int] | None = None

    def list_page_rows(self, max_row_count: int) -> list[tuple[tuple[object, ...], RowStyle]]:
        """Return each row that the page shows, with its style. `page_row_indices` overrides `max_row_count`."""
        indices = range(len(self.rows))[:max_row_count] if self.page_row_indices is None else self.page_row_indices
        return [(self.rows[index], self.row_styles[index] if self.row_styles else RowStyle.PLAIN) for index in indices]


def _get_score_cells(scores: Scores) -> tuple[object, ...]:
    """Return the cells of `_SCORE_COLUMNS`. R² and RPD are omitted for too few rows."""
    if scores.rows < _MIN_ROWS_FOR_R2:
        return scores.rows, None, scores.rmse, scores.mae, scores.bias, None
    return scores.rows, scores.r2, scores.rmse, scores.mae, scores.bias, scores.rpd


def _describe_role(line: LeaderboardRow) -> str:
    roles = []
    if line.exported:
        roles.append("exported")
    if line.headline:
        roles.append("the paper's")
    return ", ".join(roles) or f"step {line.stage}"


def format_hyperparameters(hyperparameters: Mapping[str, Mapping[str, object]]) -> str:
    """Return each learner's scalar `hyperparameters` as text. Lists, such as initial weights, are omitted."""
    return ", ".join(
        f"{learner} {name} = {f'{value:.3g}' if isinstance(value, float) else value}"
        for learner, values in hyperparameters.items()
        for name, value in values.items()
        if not isinstance(value, list | tuple)
    )


def _build_leaderboard_table(leaderboard: Sequence[LeaderboardRow], baselines: Mapping[str, Scores]) -> ReportTable:
    """Return the table of candidates and baselines, in order of increasing RMSE."""
    entries: list[tuple[float, tuple[object, ...], RowStyle]] = []
    for line in leaderboard:
        details = (line.inner_rmse, line.features, line.operations, line.wins, line.line)
        style = RowStyle.HIGHLIGHTED if line.exported or line.headline else RowStyle.PLAIN
        entries.append(
            (
                line.scores.rmse,
                (line.candidate, _describe_role(line), *_get_score_cells(line.scores)[1:], *details),
                style,
            )
        )
    for name, scores in baselines.items():
        empty_details = [None] * len(_LEADERBOARD_DETAIL_COLUMNS)
        entries.append(
            (scores.rmse, (name, "baseline", *_get_score_cells(scores)[1:], *empty_details), RowStyle.BASELINE)
        )
    entries.sort(key=itemgetter(0))
    return ReportTable(
        ("candidate", "role", *_SCORE_COLUMNS[1:], *_LEADERBOARD_DETAIL_COLUMNS),
        rows=[row for _, row, _ in entries],
        row_styles=[style for _, _, style in entries],
    )


def _build_stage_leaderboards(leaderboards: Mapping[str, Sequence[LeaderboardRow]]) -> ReportTable:
    """Join the growth stages' sorted leaderboards. The page shows the best and highlighted lines of each."""
    table = _join_stage_tables(
        {stage: _build_leaderboard_table(leaderboard, {}) for stage, leaderboard in leaderboards.items()}
    )
    lines = [line for leaderboard in leaderboards.values() for line in leaderboard]
    page_row_indices = [
        index
        for index, (line, style) in enumerate(zip(lines, table.row_styles, strict=True))
        if line.line <= _STAGE_PAGE_LINE_COUNT or style is RowStyle.HIGHLIGHTED
    ]
    return table._replace(page_row_indices=page_row_indices)


def _build_candidate_table(leaderboard: Sequence[LeaderboardRow]) -> ReportTable:
    return ReportTable(
        (
            "line",
            "candidate",
            "against the winner",
            "RMSE difference",
            "low",
            "high",
            "stability",
            "selected",
            "settings",
        ),
        [
            (
                line.line,
                line.candidate,
                "the winner" if line.exported else line.difference.comparison_label,
                line.difference.rmse,
                line.difference.low,
                line.difference.high,
                line.stability,
                "; ".join(line.selected),
                format_hyperparameters(line.settings),
            )
            for line in leaderboard
        ],
    )


def _join_stage_tables(tables: Mapping[str, ReportTable]) -> ReportTable:
    """Concatenate `tables`, which have equal headers, with the growth stage as the first column."""
    header = next((table.header for table in tables.values()), ())
    return ReportTable(
        ("stage", *header),
        [(stage, *row) for stage, table in tables.items() for row in table.rows],
        row_styles=[style for table in tables.values() for style in table.row_styles],
    )


def _build_selection_tables(artifacts: StudyArtifacts) -> dict[str, ReportTable]:
    """Return the final fit's selections, for all rows and for each growth stage that has its own model."""
    selection_rows: list[tuple[object, ...]] = []
    index_rows: list[tuple[object, ...]] = []
    round_rows: list[tuple[object, ...]] = []
    for stage, cv_result in artifacts.cv_results.items():
        subset_name = f"stage {stage}" if stage else ALL_ROWS_LABEL
        for display_name, features in cv_result.collect_selections().items():
            selection_rows.append(
                (subset_name, display_name, len(features), "; ".join(feature.name for feature in features))
            )
        for heat_map in cv_result.collect_heat_maps():
            index_rows.append((subset_name, heat_map.title, float(np.nanmax(np.array(heat_map.strength, float)))))
        for display_name, trace in cv_result.collect_traces().items():
            round_rows += [
                (subset_name, display_name, round_number, *step.values())
                for round_number, step in enumerate(trace.steps, 1)
                if "interfering" in step
            ]
    return {
        "selections": ReportTable(("part", "selection", "features", "selected"), selection_rows),
        "optimal-indices": ReportTable(("part", "index", "|r|"), index_rows),
        "iriv-rounds": ReportTable(("part", "selector", "round", "features", *IRIV_CATEGORIES), round_rows),
    }


def _build_correlation_table(correlations: Sequence[FeatureCorrelations]) -> ReportTable:
    """Return the correlations of all rows and then of each growth stage, with the strongest first."""
    rows_by_subset: dict[str, list[tuple[float, tuple[object, ...]]]] = {}
    for result in correlations:
        columns = (result.feature_names, result.pearson.tolist(), result.p_values.tolist(), result.spearman.tolist())
        for name, pearson, p_value, spearman in zip(*columns, strict=True):
            row = (result.subset_name, result.family, name, pearson, p_value, spearman)
            rows_by_subset.setdefault(result.subset_name, []).append((-abs(pearson), row))
    rows = [row for keyed_rows in rows_by_subset.values() for _, row in sorted(keyed_rows, key=itemgetter(0))]
    return ReportTable(("part", "family", "feature", "Pearson r", "p", "Spearman rho"), rows)


def _build_sample_table(report: StudyReport) -> ReportTable:
    rows = []
    for subset in report.samples:
        cv_percent = 100 * subset.sd / subset.mean if subset.mean else None
        rows.append((subset.part, subset.rows, subset.minimum, subset.maximum, subset.mean, subset.sd, cv_percent))
    return ReportTable(("part", "rows", "minimum", "maximum", "mean", "SD", "CV %"), rows)


def _build_search_table(report: StudyReport) -> ReportTable:
    header = (
        "search",
        "against random search",
        "seeds",
        "share with lower inner RMSE",
        "RMSE difference",
        "low",
        "high",
    )
    rows = [
        (
            comparison.search,
            comparison.difference.comparison_label,
            comparison.seeds,
            comparison.lower_inner_rmse,
            comparison.difference.rmse,
            comparison.difference.low,
            comparison.difference.high,
        )
        for comparison in report.searches
    ]
    return ReportTable(header, rows)


def _build_outlier_table(report: StudyReport) -> ReportTable:
    rows = [(outlier.line, outlier.name, outlier.measured, outlier.share_of_runs) for outlier in report.outliers]
    return ReportTable(("line", "id", "measured", "share of runs"), rows)


def _build_score_table(label_column: str, scores_by_label: Mapping[str, Scores]) -> ReportTable:
    rows = [(label, *_get_score_cells(scores)) for label, scores in scores_by_label.items()]
    return ReportTable((label_column, *_SCORE_COLUMNS), rows)


def _build_stage_model_table(report: StudyReport) -> ReportTable:
    header = ("stage", "its own winner", "R²", "RMSE", "cross-stage R²", "cross-stage RMSE", "file")
    rows = [
        (
            stage,
            model.description,
            model.own.r2,
            model.own.rmse,
            model.cross_stage.r2,
            model.cross_stage.rmse,
            model.path,
        )
        for stage, model in report.stage_models.items()
    ]
    return ReportTable(header, rows)


def _build_feature_table(winner: Winner, *, has_stability: bool) -> ReportTable:
    rows = []
    for feature in sorted(winner.features, key=lambda feature: -winner.importance[feature.name]):
        stability = winner.stability[feature.name] if has_stability else None
        rows.append((feature.name, feature.formula, winner.importance[feature.name], stability))
    return ReportTable(("feature", "formula", "importance", "share of runs"), rows)


def _build_held_out_table(report: StudyReport) -> ReportTable:
    rows = [
        (row.line, row.name, row.group, row.stage, row.fold, row.measured, row.predicted) for row in report.held_out
    ]
    return ReportTable(("line", "id", "group", "stage", "fold", "measured", "predicted"), rows)


def build_report_tables(
    artifacts: StudyArtifacts, correlations: Sequence[FeatureCorrelations]
) -> dict[str, ReportTable]:
    """Return the report's tables by the stem of their CSV file. Some may have no rows."""
    report = artifacts.report
    stage_leaderboards = {stage: model.leaderboard for stage, model in report.stage_models.items()}
    tables = {
        "samples": _build_sample_table(report),
        "leaderboard": _build_leaderboard_table(report.leaderboard, report.baselines),
        "candidates": _build_candidate_table(report.leaderboard),
        "stage-leaderboards": _build_stage_leaderboards(stage_leaderboards),
        "stage-candidates": _join_stage_tables(
            {stage: _build_candidate_table(leaderboard) for stage, leaderboard in stage_leaderboards.items()}
        ),
        "searches": _build_search_table(report),
        "outliers": _build_outlier_table(report),
        "correlations": _build_correlation_table(correlations),
        "groups": _build_score_table("group", report.by_group),
        "stages": _build_score_table("stage", report.by_stage),
        "stage-models": _build_stage_model_table(report),
        "features": _build_feature_table(report.winner, has_stability=not artifacts.cv_result.splits.is_single_holdout),
        "held-out": _build_held_out_table(report),
    }
    return tables | _build_selection_tables(artifacts)
