"""The bands of a sample table's frame are predicted under their own rows' conditions."""

import numpy as np
import pandas as pd
import pytest

import spadmap
from edge_runtime.model.sample_record import SampleRecord
from spadmap import train

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("working_directory")]
BANDS = ["green", "red", "rededge", "nir"]
CHANGED_ROWS = range(18, 36)


def read_changed_frame(rows=CHANGED_ROWS, **values):
    """Return the frame of the example's sample table, with `values` in some of its `rows`."""
    frame = train.read_samples("samples.csv").to_pandas()
    frame.loc[rows, list(values)] = list(values.values())
    frame.to_csv("changed.csv", index=False)
    return train.read_samples("changed.csv").to_pandas()


@pytest.fixture
def model():
    return spadmap.Model.load("field.onnx")


@pytest.mark.parametrize(
    ("values", "expected_code"),
    [
        ({"image_longitude": 5.0}, "ranking-other-field"),
        ({"image_date": "2026-09-01"}, "ranking-distant-day"),
        ({"image_date": "2026-06-20"}, "day-unsampled"),
    ],
)
@pytest.mark.parametrize(
    "select_rows",
    [lambda frame: frame, lambda frame: frame[10:].sort_values("spad", ignore_index=True), lambda frame: frame[:18]],
    ids=["all", "renumbered", "unchanged"],
)
def test_bands_equal_the_table(model, values, expected_code, select_rows):
    frame = select_rows(read_changed_frame(**values))
    actual = model.predict_spectra(frame[BANDS])
    expected = train.predict_table(frame, model)
    np.testing.assert_array_equal(list(actual), list(expected))
    assert actual.notes == expected.notes
    assert (expected_code in [diagnostic.code for diagnostic in actual.diagnostics]) == (len(frame) > 18)


@pytest.mark.parametrize("derive", [lambda bands: bands * 100, lambda bands: bands.mean(), lambda bands: bands.iloc[3]])
def test_derived_rows_of_another_field_are_a_ranking(model, derive):
    assert model.predict_spectra(derive(read_changed_frame(range(36), image_longitude=5.0)[BANDS])).ranking
    assert not model.predict_spectra(derive(train.read_samples("samples.csv").to_pandas()[BANDS])).ranking


def test_derived_rows_of_two_fields_need_a_position(model):
    frame = read_changed_frame(image_longitude=5.0)
    with pytest.raises(spadmap.SpadmapError, match="give position= and date="):
        model.predict_spectra(frame[BANDS] * 100)
    position = frame.loc[0, ["image_longitude", "image_latitude"]].tolist()
    assert model.predict_spectra(frame[BANDS] * 100, position=position).unit == "SPAD"


def test_named_bands_keep_their_wavelengths(model):
    settings = train.read_samples("samples.csv").settings.model_dump_json().replace("730.0", "717.0")
    with pytest.raises(spadmap.SpadmapError, match="717"):
        model.predict_spectra(read_changed_frame(range(36), spadmap_settings=settings)[BANDS])


def test_rows_of_conflicting_calibrations_are_a_ranking(model):
    assert model.predict_spectra(read_changed_frame(radiometry="sensor-only")[BANDS]).ranking


def test_table_without_bands_converts_to_a_frame():
    frame = train.read_samples("readings.csv").to_pandas()
    assert len(SampleRecord.from_attributes(frame).match_rows(frame)) == 36


def test_predicted_table_aligns_with_a_frame_that_has_an_empty_row(model):
    frame = pd.read_csv("samples.csv")[BANDS].iloc[::-1]
    expected = train.predict_table(frame, model).to_pandas()["prediction"].drop(30)
    frame.loc[30] = np.nan
    pd.testing.assert_series_equal(train.predict_table(frame, model).to_pandas()["prediction"], expected)


def test_adapted_regressor_keeps_the_index_of_an_empty_row():
    frame = pd.read_csv("samples.csv")
    spectra = frame[BANDS].to_numpy(copy=True)
    spectra[5] = np.nan
    regressor = train.AdaptedRegressor("mavic3m", wavelengths=[560, 650, 730, 860])
    actual = regressor.fit(spectra, frame["spad"]).predict(spectra)
    complete_spectra = np.delete(spectra, 5, axis=0)
    expected = regressor.fit(complete_spectra, frame["spad"].drop(5)).predict(complete_spectra)
    np.testing.assert_array_equal(actual, np.insert(expected, 5, np.nan))


def test_adapted_regressor_with_wavelengths_refuses_a_frame_without_its_positions():
    frame = train.read_samples("samples.csv").to_pandas()
    with pytest.raises(spadmap.SpadmapError, match="lost image_longitude"):
        train.AdaptedRegressor("mavic3m", wavelengths=[560, 650, 730, 860]).fit(frame[BANDS], frame["spad"])
