"""A finished study, as the Python API returns it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from matplotlib.figure import Figure

from edge_runtime.core.diagnostics import DiagnosedResult, Diagnostic
from edge_runtime.core.display import format_repr, render_card
from edge_runtime.core.errors import InputError
from edge_runtime.core.input_types import PathInput
from edge_runtime.core.keywords import KeywordTranslator
from edge_runtime.io.outputs import check_output_paths
from edge_runtime.model.card import ValidationMetrics
from edge_runtime.model.file import deserialise_model
from edge_runtime.model.model import Model
from trainer.api.results import Records
from trainer.report import figures, files
from trainer.report.methods import format_methods_paragraph, list_references
from trainer.study.archive import StudyArchive
from trainer.study.findings import StudyArtifacts
from trainer.study.results import LeaderboardRow, StudyReport
from trainer.study.study import MODEL_FILE

_VISIBLE_COLUMNS = ("line", "candidate", "rmse", "r2", "comparison", "features", "exported")
_TRANSLATOR = KeywordTranslator(out="out=", overwrite="overwrite=True", repeats="repeats=")
# The advice in a verdict or a note whose value is written differently in Python.
_ADVICE_SPELLINGS = {"--recipe index": 'recipe="index"', "--wavelengths 400 1000": "wavelengths=(400, 1000)"}


@dataclass(frozen=True, repr=False, eq=False)
class StudyResult(DiagnosedResult):
    """The winning model of a study, with the evidence for it.

    Attributes
    ----------
    model : Model
        The winner, for `map_images`, `predict_table` and `Model.save`.
    estimate : ValidationMetrics
        The held-out `rmse`, `mae`, `bias`, `r2` and 90 % `interval` of the whole procedure, including the choice of the
        winner. This is the error to report.
    verdict, notes : list of str
        The conclusions, and what was assumed or left out.
    leaderboard : Records
        Each candidate's `line`, scores and selected features, by rising held-out RMSE. `difference` is its RMSE minus
        the winner's, with 95 % limits. The first line's RMSE is optimistic, as it is the lowest of many.
    held_out : Records
        The `measured` and `predicted` value of each held-out row, with its `line`, `group`, `stage` and `fold`.
    stage_models : dict of str to Model
        The model of each growth stage, if `run_study` had a `stage`.
    methods : str
        A methods paragraph for a paper, with its references.
    summary : StudyReport
        The content of ``results.json``.

    Examples
    --------
    >>> from spadmap import train
    >>> study = train.run_study("samples.csv", target="spad", recipe="index", budget="quick")
    >>> study.estimate.quality, len(study.held_out)
    ('good', 36)
    >>> figure = study.draw_figure("predicted")
    >>> figure.savefig("predicted.pdf")
    >>> study.save("study").name
    'report.html'
    """

    artifacts: StudyArtifacts
    archive: StudyArchive
    diagnostics: tuple[Diagnostic, ...]

    @cached_property
    def model(self) -> Model:
        """The winner."""
        return self._load_model(MODEL_FILE)

    @cached_property
    def stage_models(self) -> dict[str, Model]:
        """The model of each growth stage."""
        return {stage: self._load_model(entry.path) for stage, entry in self.summary.stage_models.items()}

    @property
    def summary(self) -> StudyReport:
        """The content of ``results.json``."""
        return self.artifacts.report

    @property
    def estimate(self) -> ValidationMetrics:
        """The held-out errors of the whole procedure."""
        return self.summary.estimate

    @property
    def verdict(self) -> list[str]:
        """The conclusions."""
        return [_TRANSLATOR.translate_message(respell_advice(text)) for text in self.summary.verdict]

    @property
    def leaderboard(self) -> Records:
        """The candidates, by rising held-out RMSE."""
        return Records(map(_flatten_leaderboard_row, self.summary.leaderboard))

    @property
    def held_out(self) -> Records:
        """Each prediction of a held-out row."""
        return Records(prediction.model_dump() for prediction in self.summary.held_out)

    @property
    def methods(self) -> str:
        """The methods paragraph and its references."""
        return "\n\n".join([format_methods_paragraph(self.artifacts), *list_references(self.artifacts)])

    def draw_figure(self, name: str, *, stage: str | None = None) -> Figure:
        """Draw one of the report's figures as a new Matplotlib figure, which you may change and save.

        Parameters
        ----------
        name : str
            Such as "predicted", "readings", "spectra", "bands", "importance" or "candidates". The error for any other
            name lists those of this study.
        stage : str, optional
            A growth stage that has its own model.
        """
        return figures.draw_figure(self.artifacts, name, stage=stage)

    def draw_figures(self, *, stage: str | None = None) -> dict[str, Figure]:
        """Draw every figure of the study, or of one growth `stage`, and return them by name."""
        return figures.draw_figures(self.artifacts, stage=stage)

    def save(self, out: PathInput, *, overwrite: bool = False) -> Path:
        """Write the model, report, tables and figures, as ``spadmap-train study`` does. Return the report's path.

        Parameters
        ----------
        out : path
            The directory.
        overwrite : bool
            Whether to replace an earlier study's files.
        """
        directory = Path(out)
        with _TRANSLATOR.translate_errors(directory):
            check_study_directory(directory, self.artifacts.design.table.raw_table.path, overwrite=overwrite)
        files.write_study_artifacts(self.artifacts, self.archive, directory)
        return directory / files.REPORT_FILE

    def _load_model(self, path: str) -> Model:
        return Model(deserialise_model(self.artifacts.model_files[path]))

    def __repr__(self) -> str:
        summary = self.summary
        rmse = f"RMSE {self.estimate.rmse:.3g} {summary.unit}".rstrip()
        return format_repr(self, summary.target, summary.winner.description, rmse, self.estimate.quality)

    def _repr_html_(self) -> str:
        summary = self.summary
        return render_card(
            f"Study of {summary.target}{' on simulated data' if summary.simulated else ''}",
            {
                "verdict": self.verdict,
                "winner": summary.winner.description,
                "bands": summary.bands,
                "recipe": f"{summary.recipe}, {summary.budget} budget",
            },
            columns=self.leaderboard.to_dict(),
            shown_columns=_VISIBLE_COLUMNS,
            notes=self.notes,
        )


def respell_advice(text: str) -> str:
    """Return a study's verdict or note with the options that it recommends written as Python."""
    for flag, keyword in _ADVICE_SPELLINGS.items():
        text = text.replace(flag, keyword)
    return text


def check_study_directory(directory: Path, table_path: Path, *, overwrite: bool) -> None:
    """Raise a `SpadmapError` unless the files of a study of `table_path` can be written to `directory`."""
    if directory.is_file():
        raise InputError(f"--out {directory} is a file; give a directory")
    check_output_paths(files.list_study_files(directory), overwrite=overwrite, inputs=[table_path])


def _flatten_leaderboard_row(row: LeaderboardRow) -> dict[str, object]:
    return {
        "line": row.line,
        "candidate": row.candidate,
        **row.scores.model_dump(),
        "difference": row.difference.rmse,
        "difference_low": row.difference.low,
        "difference_high": row.difference.high,
        "comparison": None if row.exported else row.difference.comparison_label,
        "selected": list(row.selected),
        **row.model_dump(include={"stage", "inner_rmse", "features", "stability", "operations", "wins", "exported"}),
    }
