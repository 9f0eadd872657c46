"""Writes a study's output directory: models, tables, figures and the HTML report."""

import base64
import shutil
from pathlib import Path

import jinja2

from edge_runtime.io.outputs import stage_outputs
from edge_runtime.io.tables.csv_output import write_csv
from trainer.report.charts.chart import Chart, format_target_label, use_chart_style
from trainer.report.correlations import compute_correlations
from trainer.report.figures import FIGURE_NAMES, draw_charts
from trainer.report.methods import format_methods_paragraph, list_references
from trainer.report.tables import ReportTable, build_report_tables
from trainer.study.archive import ARCHIVE_FILE, StudyArchive
from trainer.study.findings import StudyArtifacts
from trainer.study.study import MODEL_FILE

REPORT_FILE = "report.html"
RESULTS_FILE = "results.json"
METHODS_FILE = "methods.txt"
CHECKPOINT_DIRECTORY_NAME = ".checkpoints"
_TABLE_NAMES = (
    *("samples", "leaderboard", "candidates", "searches", "groups", "stages", "features", "held-out", "outliers"),
    *("stage-models", "stage-leaderboards", "stage-candidates"),
    *("correlations", "selections", "optimal-indices", "iriv-rounds"),
)
_MAX_CELL_LENGTH = 160  # characters on the page; the CSV file has the full text


def list_study_files(output_directory: Path) -> list[Path]:
    """Return every path that a study may have written in `output_directory`."""
    figures = [f"figures/{name}{suffix}" for name in FIGURE_NAMES for suffix in (".svg", ".csv")]
    names = [MODEL_FILE, REPORT_FILE, RESULTS_FILE, METHODS_FILE, ARCHIVE_FILE, *figures]
    return [
        *(output_directory / name for name in names),
        *(output_directory / "tables" / f"{name}.csv" for name in _TABLE_NAMES),
        *(path for name in (MODEL_FILE, *figures) for path in output_directory.glob(f"stages/*/{name}")),
    ]


def write_study_artifacts(artifacts: StudyArtifacts, archive: StudyArchive, output_directory: Path) -> None:
    """Write all of a study's files to `output_directory`, then delete its checkpoints and previous studies' files."""
    correlations = compute_correlations(artifacts)
    tables = {name: table for name, table in build_report_tables(artifacts, correlations).items() if table.rows}
    with stage_outputs(output_directory) as temp_directory, use_chart_style():
        for path, content in artifacts.model_files.items():
            (temp_directory / path).parent.mkdir(parents=True, exist_ok=True)
            (temp_directory / path).write_bytes(content)
        for name, table in tables.items():
            _write_table(temp_directory / "tables" / f"{name}.csv", table)
        figures = _write_charts(temp_directory, draw_charts(artifacts, correlations=correlations))
        for stage, stage_model in artifacts.report.stage_models.items():
            _write_charts((temp_directory / stage_model.path).parent, draw_charts(artifacts, stage))
        methods = format_methods_paragraph(artifacts)
        references = list_references(artifacts)
        (temp_directory / METHODS_FILE).write_text("\n\n".join([methods, *references]) + "\n", "utf-8")
        (temp_directory / ARCHIVE_FILE).write_bytes(archive.to_bytes())
        (temp_directory / RESULTS_FILE).write_text(artifacts.report.model_dump_json(indent=1), "utf-8")
        page = _render_page(artifacts, tables=tables, figures=figures, methods=methods, references=references)
        (temp_directory / REPORT_FILE).write_text(page, "utf-8")
        # A previous study's stage model could be mistaken for one of this study's.
        stale_paths = [
            path
            for path in list_study_files(output_directory)
            if not (temp_directory / path.relative_to(output_directory)).exists()
        ]
    for stale_path in stale_paths:
        stale_path.unlink(missing_ok=True)
    shutil.rmtree(output_directory / CHECKPOINT_DIRECTORY_NAME, ignore_errors=True)


def _write_charts(directory: Path, charts: dict[str, Chart]) -> dict[str, bytes]:
    """Write each chart as SVG and CSV under `directory`, and return the SVG content by name."""
    svg_by_name = {}
    for name, chart in charts.items():
        _write_table(directory / "figures" / f"{name}.csv", chart.table)
        svg_by_name[name] = chart.render_svg()
        (directory / "figures" / f"{name}.svg").write_bytes(svg_by_name[name])
    return svg_by_name


def _write_table(path: Path, table: ReportTable) -> None:
    path.parent.mkdir(exist_ok=True)
    write_csv(path, [column_name.replace("²", "2") for column_name in table.header], table.rows)


def _render_page(
    artifacts: StudyArtifacts,
    *,
    tables: dict[str, ReportTable],
    figures: dict[str, bytes],
    methods: str,
    references: list[str],
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("trainer.report", ""), autoescape=True, trim_blocks=True
    )
    environment.filters["cell"] = _format_cell
    return environment.get_template("report.html.j2").render(
        title=_format_title(artifacts),
        results=artifacts.report,
        tables=tables,
        figures={name: base64.b64encode(svg).decode() for name, svg in figures.items()},
        methods=methods,
        references=references,
    )


def _format_title(artifacts: StudyArtifacts) -> str:
    """Return a heading that tells the studies of one table apart."""
    report = artifacts.report
    dataset = artifacts.design.dataset
    samples = (
        f"{len(dataset):,} {'simulated ' if report.simulated else ''}{'spectra' if dataset.is_spectrum else 'samples'}"
    )
    return (
        f"Estimating {format_target_label(report)} from {samples}: the {report.recipe} recipe, {report.budget} budget"
    )


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3g}" if abs(value) < 1000 else f"{value:.0f}"
    text = "" if value is None else str(value)
    if len(text) <= _MAX_CELL_LENGTH:
        return text
    truncated_text, _, _ = text[:_MAX_CELL_LENGTH].rpartition(" ")
    return f"{truncated_text} \N{HORIZONTAL ELLIPSIS}"
