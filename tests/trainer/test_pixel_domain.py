"""A domain that is fitted to sample means holds the pixels of those samples."""

import numpy as np
import pytest

from edge_runtime.features.feature_set import Feature, FeatureSet
from edge_runtime.model.domain import DomainTest
from tests.support.commands import run_cli, run_cli_json
from trainer.domain import fit_domain


@pytest.mark.slow
def test_model_with_all_features_maps_its_own_tray(tmp_path):
    (tmp_path / "recipe.toml").write_text(
        'name = "all"\nbaselines = false\n[[stage]]\nname = "only"\n[[stage.candidates]]\n'
        'features = ["starter+log+log-derivative+textures"]\nlearners = ["ridge"]\n',
        "utf-8",
    )
    run_cli("example", "lab", out=tmp_path)
    run_cli("extract", tmp_path / "tray", samples=tmp_path / "leaves.csv", out=tmp_path / "t.csv")
    run_cli("study", tmp_path / "t.csv", target="spad", recipe=tmp_path / "recipe.toml", out=tmp_path / "study")
    summary = run_cli_json("map", tmp_path / "tray", model=tmp_path / "study/model.onnx", out=tmp_path / "map.tif")
    assert summary["outside_domain"] < 0.12
    assert "unlike the model's training data" not in str(summary["notes"])


def test_constant_channels_tolerate_pixel_noise_but_flag_real_changes():
    inputs = FeatureSet(features=tuple(Feature(name=name, formula=name) for name in ("S550", "S800", "D800")))
    rng = np.random.default_rng(0)
    means = {"S550": (0.15, 0.03), "S800": (0.45, 0.002), "D800": (0, 1e-6)}
    channels = np.array([rng.normal(*means[str(channel)], 30) for channel in inputs.channels], np.float32)
    domain_test = DomainTest(fit_domain(inputs, channels, np.arange(30)), inputs)
    pixels = {"S550": [0.15, 0.15, 0.15], "S800": [0.47, 0.35, 0.45], "D800": [1e-4, 0, 1e-3]}
    table = inputs.build_table(np.array([pixels[str(channel)] for channel in inputs.channels], np.float32))
    assert domain_test.compute_outside_flags(table).tolist() == [0, 1, 1]
