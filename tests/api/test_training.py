"""The trainer's functions take data in memory, keep its settings, and give the numbers of the commands."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import spadmap
from spadmap import train
from tests.support.commands import run_cli
from tests.support.example_sources import NOTEBOOK_PATHS, read_code_cells
from tests.support.spectra import encode_sed
from trainer.simulation.orchard import METER_ERROR_SD
from trainer.simulation.trial import SPAD_BY_RATE

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("working_directory")]
BANDS = ["green", "red", "rededge", "nir"]
STUDY_OPTIONS = {"target": "spad", "budget": "quick", "learner": "ridge"}


@pytest.fixture(scope="module")
def samples(example_directory):
    """Return a table with settings that differ from every default."""
    original = spadmap.open_scene(example_directory / "orchard.tif")
    options = spadmap.InputOptions(camera="mavic3m", bands=BANDS, light="sensor", date="2026-06-15")
    scene = spadmap.open_scene(original.read(), options, crs=original.grid.crs, transform=original.grid.transform)
    return train.extract_samples(scene, example_directory / "readings.csv", shade="none", support="0.3m")


@pytest.fixture(scope="module")
def study(samples):
    return train.run_study(samples, **STUDY_OPTIONS)


def adapt_card(table):
    """Return the card of a model that is adapted to `table`, without the name and the hash of its file."""
    return train.adapt_model("mavic3m", table, target="spad").model.card.model_dump(exclude={"adaptations"})


def save_and_read(frame):
    frame.to_csv("frame.csv", index=False)
    return pd.read_csv("frame.csv")


@pytest.mark.parametrize("convert_scene", [lambda scene: scene, spadmap.Scene.to_xarray])
def test_extraction_and_adaptation_equal_the_commands(convert_scene):
    table = train.extract_samples(convert_scene(spadmap.open_scene("orchard.tif")), pd.read_csv("readings.csv"))
    pd.testing.assert_frame_equal(table.to_pandas(), train.read_samples("samples.csv").to_pandas())
    model = train.adapt_model("mavic3m", train.read_samples("samples.csv"), target="spad").model
    assert model.save("model.onnx").read_bytes() == Path("field.onnx").read_bytes()


@pytest.mark.parametrize("set_index", [lambda frame: frame, lambda frame: frame.set_index("tree")])
def test_predicted_table_aligns_with_a_filtered_frame(samples, set_index):
    frame = set_index(samples.to_pandas().query("spad < 40"))
    predictions = train.predict_table(frame, "field.onnx")
    assigned = frame.assign(prediction=predictions.to_pandas()["prediction"])
    np.testing.assert_array_equal(assigned["prediction"], predictions.values)


def test_bands_of_a_sample_table_keep_its_calibration(samples):
    assert spadmap.Model.load("field.onnx").predict_spectra(samples.to_pandas()[BANDS]).ranking


def test_nothing_is_written_without_out(working_directory):
    paths = set(working_directory.rglob("*"))
    table = train.extract_samples("orchard.tif", "readings.csv", textures=False)
    train.predict_table(table, train.adapt_model("mavic3m", table, target="spad").model)
    train.export_candidate(train.run_study(table, **STUDY_OPTIONS), 1)
    assert set(working_directory.rglob("*")) == paths


@pytest.mark.parametrize(
    "transform",
    [
        lambda table: table.to_pandas().query("spad > 0"),
        lambda table: table.to_pandas().merge(pd.read_csv("trees.csv")[["tree"]].assign(age=4)),
        lambda table: table.to_pandas().merge(pd.DataFrame({"tree": ["T999"], "age": [4]}), how="outer"),
        lambda table: table.to_pandas()[["spad", "image_longitude", "image_latitude", "image_id", *BANDS]],
        lambda table: table.to_polars().head(len(table)),
        lambda table: save_and_read(table.to_pandas()),
        lambda table: table.to_dict(),
        lambda table: pickle.loads(pickle.dumps(table)),
    ],
    ids=["filter", "join", "outer join", "columns", "polars", "csv", "dict", "pickle"],
)
def test_settings_survive_a_data_frame(samples, transform):
    expected = adapt_card(samples)
    assert (expected["radiometry"], expected["shade"]) == ("sensor-only", False)
    assert adapt_card(transform(samples)) == expected


def test_frame_without_its_positions_is_refused(samples):
    with pytest.raises(spadmap.SpadmapError, match="lost image_longitude"):
        adapt_card(samples.to_pandas()[["spad", *BANDS]])


def test_frame_from_read_csv_keeps_the_calibration_and_names_the_remedy(samples):
    adaptation = train.adapt_model("mavic3m", pd.read_csv(samples.save("sensor.csv")), target="spad")
    assert adaptation.model.card.radiometry == "sensor-only"
    assert any("read_samples()" in note for note in adaptation.notes)


def test_rows_of_different_extractions_are_refused(samples):
    frame = pd.concat([samples.to_pandas(), train.read_samples("samples.csv").to_pandas()])
    with pytest.raises(spadmap.SpadmapError, match="lines 2 and 38 differ in the radiometry and shade"):
        adapt_card(frame)


def test_pooled_rows_with_other_texture_settings_have_no_textures():
    tables = [train.read_samples("samples.csv"), train.extract_samples("orchard.tif", "readings.csv", texture_window=5)]
    frame = pd.concat([table.to_pandas() for table in tables])
    assert any("the same texture settings" in note for note in train.predict_table(frame).notes)
    assert train.adapt_model("mavic3m", tables, target="spad").problem.table.measurements.textures == {}


def test_labels_stay_text_and_unmatched_readings_are_returned():
    readings = pd.read_csv("readings.csv").assign(tree=[f"{number:03}" for number in range(36)], remark="=1+1")
    readings.loc[3, "easting"] += 500
    table = train.extract_samples("orchard.tif", readings, out="table.csv")
    assert [row["tree"] for row in table.unmatched] == ["003"]
    assert Path("table.unmatched.csv").exists()
    for frame in (table.to_pandas(), train.read_samples("table.csv").to_pandas()):
        assert frame.loc[0, ["tree", "remark"]].tolist() == ["000", "=1+1"]


def test_spectrometer_files_are_extracted_and_predicted():
    Path("spectra").mkdir()
    for spad in (30, 45):
        Path(f"spectra/leaf{spad}.sed").write_bytes(encode_sed(spad))
    table = train.extract_samples("spectra", {"file": ["leaf30", "leaf45"], "spad": [30, 45]})
    predictions = train.predict_table("spectra")
    assert predictions.to_dict()["file"] == ["leaf30.sed", "leaf45.sed"]
    np.testing.assert_array_equal(train.predict_table(table.to_pandas()).values, predictions.values)


def test_predictions_equal_the_command():
    run_cli("predict", "samples.csv", model="field.onnx", out="predicted.csv")
    actual = train.predict_table(train.read_samples("samples.csv"), spadmap.Model.load("field.onnx")).to_pandas()
    columns = ["tree", "prediction", "lower", "upper", "outside_domain"]
    pd.testing.assert_frame_equal(actual[columns], pd.read_csv("predicted.csv")[columns])


def test_held_out_predictions_give_the_stated_error(samples):
    adaptation = train.adapt_model("mavic3m", samples, target="spad")
    frame = adaptation.held_out.to_pandas()
    assert np.sqrt(((frame["predicted"] - frame["measured"]) ** 2).mean()) == pytest.approx(adaptation.estimate.rmse)


def test_results_can_be_pickled(samples, study):
    for result in (study, train.adapt_model("mavic3m", samples, target="spad")):
        expected = train.predict_table(samples, result.model).values
        np.testing.assert_array_equal(
            train.predict_table(samples, pickle.loads(pickle.dumps(result)).model).values, expected
        )


def test_saved_study_equals_the_command(samples, study):
    run_cli("study", samples.save("sensor/samples.csv"), out="expected", **STUDY_OPTIONS)
    study.save("actual")
    for name in ("model.onnx", "results.json", "candidates.json.gz", "tables/leaderboard.csv"):
        assert Path("actual", name).read_bytes() == Path("expected", name).read_bytes(), name
    assert len(study.leaderboard) == len(json.loads(Path("expected/results.json").read_text("utf-8"))["leaderboard"])
    run_cli("export", "sensor/samples.csv", "actual", line=2, out="second.onnx")
    assert train.export_candidate(study, 2).sha256 == spadmap.Model.load("second.onnx").sha256
    with pytest.raises(spadmap.SpadmapError, match="overwrite=True"):
        study.save("actual")


def test_study_of_a_frame_uses_its_textures_and_settings(samples, study):
    actual = train.run_study(samples.to_polars(), **STUDY_OPTIONS)
    assert actual.leaderboard == study.leaderboard
    assert actual.model.card.model_dump(exclude={"provenance"}) == study.model.card.model_dump(exclude={"provenance"})


def test_results_show_themselves(samples, study):
    adaptation = train.adapt_model("mavic3m", samples.to_pandas().rename(columns={"spad": "<b>"}), target="<b>")
    assert "&lt;b&gt;" in adaptation._repr_html_()
    assert "sensor-only" in samples._repr_html_()
    assert study.leaderboard[0]["candidate"] in study._repr_html_()
    assert "prediction" in train.predict_table(samples)._repr_html_()
    figure = study.draw_figure("predicted")
    assert isinstance(figure, Figure)
    assert figure._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda: train.run_study("samples.csv", target="nir"), "target= ?nir is one of the inputs"),
        (lambda: train.run_study("samples.csv", target="spad", budget="fast"), "budget: .*'quick'"),
        (lambda: train.run_study("samples.csv", target="spad", folds=1), "folds: "),
        (lambda: train.run_study(np.ones((30, 4)), target="spad"), "table: expected a path, a data frame"),
        (lambda: train.extract_samples("orchard.tif", "readings.csv", id="tree"), "id= needs plots="),
        (lambda: train.extract_samples("orchard.tif", "readings.csv", out="samples.csv"), "overwrite=True"),
        (lambda: train.adapt_model("mavic3m", pd.read_csv("samples.csv")[:4], target="spad"), "^samples.tsv: 4 usable"),
        (lambda: train.adapt_model(pd.read_csv("samples.csv"), "mavic3m", target="spad"), "model: .* got DataFrame"),
        (lambda: train.adapt_model("mavic3m", "samples.csv", target=["spad"]), "target: .*string"),
        (lambda: train.export_candidate("study", 1), "give table="),
    ],
)
def test_errors_name_keywords(call, expected):
    with pytest.raises(spadmap.SpadmapError, match=expected):
        call()


def test_simulated_trial_recovers_its_response():
    plots, readings, image = train.write_example("trial", "trial")
    adaptation = train.adapt_model("mavic3m", train.extract_samples(image, readings, textures=False), target="spad")
    (result,) = spadmap.map_images(image, model=adaptation.model)
    groups = spadmap.summarise_zones(spadmap.zone_table(result, plots), "nitrogen")
    assert {int(group.group): group.mean for group in groups} == pytest.approx(SPAD_BY_RATE, abs=METER_ERROR_SD)


@pytest.mark.parametrize("path", NOTEBOOK_PATHS, ids=lambda path: path.stem)
def test_notebook_has_no_outputs_and_no_shell_commands(path):
    for cell in read_code_cells(path):
        assert cell["outputs"] == []
        compile("".join(cell["source"]), path.name, "exec")
