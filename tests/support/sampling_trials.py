"""Comparisons of `adapt` on planned and on random readings, for tests and benchmarks."""

import numpy as np

from edge_runtime.field.sampling.design import compute_log_band_ratios, select_optimal_candidates
from edge_runtime.field.sampling.planning import select_feature_bands
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.model.model import Model
from tests.support import real_tables as real
from tests.support.builders import get_float_column, read_rows, write_rows
from tests.support.commands import run_cli
from tests.support.fields import (
    FIELD_HEIGHT_METRES,
    FIELD_WIDTH_METRES,
    PIXEL_SIZE_METRES,
    convert_to_degrees,
    convert_to_metres,
    make_smooth_noise,
    write_row_crop,
)
from trainer.predict import predict_table


def measure_table_sampling_errors(name, draw_count):
    """Return the mean RMSE on a held-out third of the rows, for four ways to select training rows.

    They are 12 random rows, 20 random rows, 12 planned with the bands, and 12 planned without them.
    """
    table = real.read_real_table(name)
    rng = np.random.default_rng(0)
    results = []
    y = real.get_readings(table, name)
    measurements = table.measurements
    estimates = predict_table(table, Model.load(real.STARTERS[name])).estimates.values
    ratios = compute_log_band_ratios(
        measurements.reflectance[select_feature_bands(measurements.bands, range(len(measurements.bands)))].T
    )
    for _ in range(draw_count):
        test_rows, pool = np.split(rng.permutation(len(y)), [len(y) // 3])
        planned_rows = [
            pool[select_optimal_candidates(estimates[pool], features[pool], 12)] for features in (ratios, ratios[:, :0])
        ]
        models = [real.adapt_starter(table, name, rows) for rows in (pool[:12], pool[:20], *planned_rows)]
        results.append(
            [real.compute_rms((predict_table(table, model).estimates.values - y)[test_rows]) for model in models]
        )
    return np.mean(results, axis=0)


def measure_field_sampling_errors(directory, seed):
    """Return the four errors of `measure_table_sampling_errors` on a simulated field, through the commands.

    The meter's error has an SD of 1.5 SPAD, and each reading is taken about 2 m from its recorded position.
    """
    rng = np.random.default_rng(seed)
    truth = 46 + 2 * make_smooth_noise([seed, 1], 60) - 20 / (1 + np.exp(-4 * (make_smooth_noise([seed, 2], 50) - 1.3)))
    image = write_row_crop(directory / "bands.tif", truth, day=seed)
    options = {"light": "panel", "overwrite": True}
    run_cli("map", image, out=directory / "ranking.tif", **options)
    designs = [rng.uniform(3, (FIELD_WIDTH_METRES - 3, FIELD_HEIGHT_METRES - 3), (count, 2)) for count in (12, 20)]
    for image_option in ({"image": image}, {}):
        run_cli("plan", directory / "ranking.tif", count=12, out=directory / "plan.csv", overwrite=True, **image_option)
        rows = read_rows(directory / "plan.csv")
        designs.append(convert_to_metres(get_float_column(rows, "longitude"), get_float_column(rows, "latitude")))
    errors = []
    for positions in designs:
        visited_positions = positions + rng.normal(0, 1.4, positions.shape)
        pixels = (visited_positions / PIXEL_SIZE_METRES).clip(0, np.array(truth.shape[::-1]) - 1).astype(int)
        readings = truth[pixels[:, 1], pixels[:, 0]] + rng.normal(0, 1.5, len(positions))
        readings_path = write_rows(
            directory / "sheet.csv",
            ["longitude", "latitude", "spad"],
            np.c_[convert_to_degrees(*positions.T), readings].tolist(),
        )
        run_cli("extract", image, samples=readings_path, radius=1, out=directory / "samples.csv", **options)
        run_cli("adapt", "mavic3m", directory / "samples.csv", target="spad", out=directory / "m.onnx", overwrite=True)
        run_cli("map", image, model=directory / "m.onnx", out=directory / "spad.tif", **options)
        blocks = (MapFile.open(directory / "spad.tif").read()[0] - truth).reshape(
            FIELD_HEIGHT_METRES // 2, 20, FIELD_WIDTH_METRES // 2, 20
        )
        errors.append(real.compute_rms(np.ma.masked_invalid(blocks).mean(axis=(1, 3)).compressed()))
    return errors
