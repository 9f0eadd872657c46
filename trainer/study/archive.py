"""The archive of a finished study, from which any line of its leaderboard can be exported later."""

import gzip
import tempfile
import zlib
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from edge_runtime.core.errors import InputError
from edge_runtime.core.strict_model import StrictModel
from trainer.export.card import hash_table_file
from trainer.recipes.recipe import Recipe
from trainer.samples.table import read_sample_table
from trainer.study.grouping import Grouping
from trainer.study.job_keys import KEY_FORMAT, make_key_function
from trainer.study.legacy_job_keys import make_legacy_key_function
from trainer.study.options import StudyOptions
from trainer.study.study import Study

ARCHIVE_FILE = "candidates.json.gz"


class StudyArchive(StrictModel):
    """A study's inputs and the result of each of its jobs, as stored in `ARCHIVE_FILE`.

    Attributes
    ----------
    table_sha256 : str
        The digest that identifies the study's table.
    scale, encoding : float or None or str or None
        The arguments with which `read_sample_table` read the table.
    finished_jobs : dict of str to str
        Each job's result as JSON, by job key.
    version : str
        The release that ran the study, which is part of the job keys.
    grouping : Grouping or None
        None in the archives of studies that did not detect replicates.
    key_format : {1, 2}
        The format of the job keys. Archives of format 1 omit it.
    """

    table_sha256: str
    scale: float | None
    encoding: str | None
    recipe: Recipe
    options: StudyOptions
    finished_jobs: dict[str, str]
    version: str = "0.1.0"
    grouping: Grouping | None = None
    key_format: Literal[1, 2] = 1

    @classmethod
    def from_directory(cls, study_directory: Path) -> StudyArchive:
        """Read the archive in `study_directory`. Raise `InputError` if it is missing or damaged."""
        path = study_directory / ARCHIVE_FILE
        if not path.is_file():
            raise InputError(f"{study_directory} holds no readable {ARCHIVE_FILE}; give the --out of a finished study")
        try:
            return cls.model_validate_json(gzip.decompress(path.read_bytes()))
        except gzip.BadGzipFile, EOFError, zlib.error, ValidationError:
            raise InputError(
                f"{path} is damaged or truncated; copy it again, or run the study again with --overwrite"
            ) from None

    def to_bytes(self) -> bytes:
        """Return the archive as gzipped JSON. Equal archives give equal bytes."""
        return gzip.compress(self.model_dump_json().encode(), 3, mtime=0)

    def restore_study(self, table_path: Path) -> Study:
        """Rebuild the study on the table at `table_path`. Raise `InputError` if the table's digest differs."""
        samples = read_sample_table(table_path, self.options.camera, self.scale, self.encoding)
        if hash_table_file(table_path) != self.table_sha256:
            raise InputError(f"{table_path} is not the table of this study, or was changed since")
        return Study(samples, self.recipe, self.options, grouping=self.grouping or "by-title")

    def export_model(self, table_path: Path, line_number: int) -> bytes:
        """Return the model file of one line of the leaderboard, without selecting or tuning again."""
        study = self.restore_study(table_path)
        if self.key_format == KEY_FORMAT:
            compute_key = make_key_function(study.design, self.version)
        else:
            compute_key = make_legacy_key_function(study.design, self.version, self.finished_jobs)
        with tempfile.TemporaryDirectory() as checkpoint_directory:
            return study.export_candidate(
                line_number,
                finished_jobs=self.finished_jobs,
                compute_key=compute_key,
                checkpoint_directory=Path(checkpoint_directory),
            )
