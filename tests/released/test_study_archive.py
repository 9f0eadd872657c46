"""An archive that release 0.1.0 wrote for a table of replicates, which it took as independent, still exports."""

from pathlib import Path

import numpy as np

from edge_runtime.model.model import Model
from tests.support.commands import run_cli
from trainer.predict import predict_table
from trainer.samples.table import read_sample_table
from trainer.study import study
from trainer.study.split_run import SplitRun

STUDY_DIRECTORY = Path(__file__).parent / "study-archive"


def test_export_reuses_the_stored_jobs_in_a_later_release(tmp_path, monkeypatch):
    monkeypatch.setattr(study, "__version__", "99.0")
    monkeypatch.setattr(SplitRun, "_build_search", None)  # raises if any job is tuned again
    run_cli("export", STUDY_DIRECTORY / "scans.csv", STUDY_DIRECTORY, line=1, out=tmp_path / "model.onnx")
    expected = Model.load(STUDY_DIRECTORY / "line-1.onnx")
    exported = Model.load(tmp_path / "model.onnx")
    table = read_sample_table(STUDY_DIRECTORY / "scans.csv")
    assert exported.card.estimate.validation == expected.card.estimate.validation
    np.testing.assert_allclose(exported.card.estimate.rmse, expected.card.estimate.rmse, rtol=1e-4)
    np.testing.assert_allclose(
        predict_table(table, exported).estimates.values, predict_table(table, expected).estimates.values, rtol=1e-4
    )
