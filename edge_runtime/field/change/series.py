"""Follows each zone over a series of maps, and plots the result."""

import math
from collections.abc import Sequence
from datetime import datetime
from itertools import pairwise
from typing import NamedTuple

import cv2
import numpy as np
from affine import Affine

from edge_runtime.core.geodesy import apply_affine
from edge_runtime.core.polygons import PackedPolygons, compute_bounding_windows
from edge_runtime.core.windows import Window
from edge_runtime.field.change.map_pair import MapPair, MapPairer, divide_or_nan, has_new_ground_cover, pair_maps
from edge_runtime.field.change.scale import (
    RANK_UNIT,
    SIGNIFICANCE_Z_SCORE,
    ChangeScale,
    RankScale,
    check_comparable,
    compute_model_threshold,
    fit_change_scale,
    needs_ranks,
)
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mapping.planes import is_paler_mean
from edge_runtime.render import drawing
from edge_runtime.zones.plots import Plots
from edge_runtime.zones.zone_rows import ZoneRow

# The thresholds are empirical.
_MIN_ON_MAP_RATIO = 0.9  # of the most that any map shows of a zone; with less, the zone's mean is of other ground
_MIN_LOST_FRACTION = 0.1  # of a zone's canopy, for the mark "lost"
_INDEPENDENT_AREA = 4.0  # m² of canopy for each independent sample of the noise
_SUBCELL_COUNT = 4  # on each side of a cell, to measure its overlap with a zone
# The layout of the plot, in pixels.
_IMAGE_WIDTH = 900
_IMAGE_HEIGHT = 520
_AXES_LEFT = 70
_AXES_RIGHT = _IMAGE_WIDTH - 150
_AXES_TOP = 44
_AXES_BOTTOM = _IMAGE_HEIGHT - 60
_DATE_LINE_HEIGHT = 20
_MIN_LABEL_DISTANCE = 15
_GRID_LINE_COUNT = 5
_MAX_UNSTAGGERED_DATE_COUNT = 6  # more dates alternate between two lines
_MAX_LABELLED_ZONE_COUNT = 20  # with more zones, only those with a clear change are labelled
_UNCHANGED_COLOUR = (200, 200, 200)
LOST_COLOUR = (110, 20, 130)
_MARK_COLOURS = {
    "lost": LOST_COLOUR,
    "fell": tuple(drawing.CHANGE_COLOURMAP[30].tolist()),
    "rose": tuple(drawing.CHANGE_COLOURMAP[225].tolist()),
}


class SeriesRow(NamedTuple):
    """One zone on one map.

    `change` is since the previous map, and `lost` is the fraction of the zone's canopy that was lost since then.
    `marked` is "lost", "fell" or "rose" for a clear change, and otherwise empty. `paler_than` is set if `value` is only
    a rank under that limit, as in `ZoneRow`.
    """

    id: str
    file: str
    captured_at: datetime | None
    value: float | None
    unit: str
    change: float | None
    uncertainty: float | None
    marked: str
    lost: float | None
    paler_than: float | None = None


class _ZoneTable(NamedTuple):
    """The columns of one map's zone rows, with NaN where unknown."""

    map_file: MapFile
    mean: np.ndarray
    uncertainty: np.ndarray
    is_paler: np.ndarray


class _Step(NamedTuple):
    """Each zone's change from one map to the next, on the scale of the former."""

    scale: ChangeScale
    difference: np.ndarray
    threshold: np.ndarray
    marks: np.ndarray
    lost_fraction: np.ndarray


def compute_zone_series(maps: Sequence[MapFile], plots: Plots, pairer: MapPairer = pair_maps) -> list[list[SeriesRow]]:
    """Return a row for each of `plots`, for each of the co-registered `maps` in turn."""
    check_comparable(maps)
    is_ranked = needs_ranks(maps)
    map_rows = [rows for _, rows in map(plots.measure_zones, maps)]
    max_on_map = np.max([[row.on_map for row in rows] for rows in map_rows], axis=0)
    tables = [_build_table(map_file, rows, max_on_map) for map_file, rows in zip(maps, map_rows, strict=True)]
    steps = [
        _compare_zones(previous, current, plots, pairer, is_ranked=is_ranked) for previous, current in pairwise(tables)
    ]
    # Chain the conversions, so that every map is on the scale of the first.
    conversion = ChangeScale(1.0, 0.0, 0.0, 0.0)
    nan_values = np.full(len(max_on_map), np.nan)
    values = [tables[0].mean]
    changes = [(nan_values, nan_values)]
    for table, step in zip(tables[1:], steps, strict=True):
        changes.append((conversion.gain * step.difference, conversion.gain * step.threshold))
        conversion = conversion._replace(
            gain=conversion.gain * step.scale.gain, offset=conversion.gain * step.scale.offset + conversion.offset
        )
        values.append(conversion.convert_values(table.mean))
    if is_ranked:
        ranks = RankScale(np.array(values), steps[0].scale.min_change / 2)
        changes[1:] = [
            ranks.convert_change(previous, *change) for previous, change in zip(values, changes[1:], strict=False)
        ]
        values = [ranks.compute_ranks(means) for means in values]
    marks = [np.full(len(max_on_map), ""), *(step.marks for step in steps)]
    lost_fractions = [nan_values, *(step.lost_fraction for step in steps)]
    return [
        [
            SeriesRow(
                id=row.id,
                file=row.file,
                captured_at=row.captured_at,
                value=_round_or_none(values[map_index][zone_index]),
                unit=RANK_UNIT if is_ranked else row.unit,
                change=_round_or_none(changes[map_index][0][zone_index]),
                uncertainty=_round_or_none(changes[map_index][1][zone_index]),
                marked=str(marks[map_index][zone_index]),
                lost=_round_or_none(lost_fractions[map_index][zone_index]),
                paler_than=None if is_ranked else row.paler_than,
            )
            for zone_index, row in enumerate(rows)
        ]
        for map_index, rows in enumerate(map_rows)
    ]


def _round_or_none(value: float) -> float | None:
    return float(f"{value:.5g}") if math.isfinite(value) else None


def _build_table(map_file: MapFile, rows: Sequence[ZoneRow], max_on_map: np.ndarray) -> _ZoneTable:
    mean, uncertainty, paler_fraction, on_map = np.array(
        [(row.mean, row.uncertainty, row.paler, row.on_map) for row in rows], float
    ).T
    mean[on_map < _MIN_ON_MAP_RATIO * max_on_map] = np.nan
    return _ZoneTable(map_file, mean, uncertainty, is_paler_mean(mean, paler_fraction, map_file.summary.paler_bound))


def _compare_zones(
    previous: _ZoneTable, current: _ZoneTable, plots: Plots, pairer: MapPairer, *, is_ranked: bool
) -> _Step:
    pair = pairer(previous.map_file, current.map_file)
    scale = fit_change_scale(pair, previous.map_file, current.map_file, is_ranked=is_ranked)
    compared, lost, previous_sum, current_sum = _sum_over_zones(pair, plots)
    difference = scale.convert_values(current.mean) - previous.mean
    noise = scale.noise_sd / np.sqrt(np.maximum(compared / _INDEPENDENT_AREA, 1))
    threshold = np.where(np.isfinite(difference), np.maximum(scale.min_change, SIGNIFICANCE_Z_SCORE * noise), np.nan)
    if not is_ranked:
        map_uncertainties = ((previous.map_file, previous.uncertainty), (current.map_file, current.uncertainty))
        threshold = np.maximum(threshold, compute_model_threshold(difference, *map_uncertainties))
    lost_fraction = divide_or_nan(lost, compared + lost)
    # Removing the palest plants raises a mean, so a rise must also hold on the plants that both maps show.
    paired_difference = scale.convert_values(divide_or_nan(current_sum, compared)) - divide_or_nan(
        previous_sum, compared
    )
    # Trimming the rims raises a mean too, so there the whole rise must hold on those plants.
    min_paired_rise = threshold if has_new_ground_cover(previous.map_file, current.map_file) else threshold / 2
    became_paler = current.is_paler & ~previous.is_paler & (difference < -SIGNIFICANCE_Z_SCORE * noise)
    conditions = {
        "lost": lost_fraction >= _MIN_LOST_FRACTION,
        "fell": (difference < -threshold) | became_paler,
        "rose": (difference > threshold) & (paired_difference > min_paired_rise),
    }
    return _Step(scale, difference, threshold, np.select([*conditions.values()], [*conditions], ""), lost_fraction)


def _sum_over_zones(pair: MapPair, plots: Plots) -> np.ndarray:
    """Return (4, zone): the compared and lost canopy, and the earlier and later integrals, by each cell's overlap."""
    planes = np.array([pair.sums.compared, pair.sums.lost, pair.sums.previous, pair.sums.current])
    outlines = np.array([zone.outline for zone in plots.build_zones(pair.grid)], object)
    packed = PackedPolygons.from_outlines(apply_affine(outlines, Affine.scale(_SUBCELL_COUNT)))
    windows = compute_bounding_windows(outlines).clip(0, np.repeat(pair.grid.shape, 2))
    sums = np.zeros((len(planes), len(outlines)))
    for index, window in enumerate(map(Window._make, windows.tolist())):
        row_count, column_count = window.shape
        if row_count and column_count:
            inside = packed.rasterise_outline(index, Window._make(_SUBCELL_COUNT * edge for edge in window))
            overlaps = cv2.resize(inside.astype(np.float32), (column_count, row_count), interpolation=cv2.INTER_AREA)
            sums[:, index] = np.einsum("pij,ij->p", planes[:, *window.slices], overlaps, dtype=float)
    return sums


def draw_series(series: Sequence[Sequence[SeriesRow]]) -> bytes:
    """Return a PNG with a line for each zone. Those with a clear change are coloured and labelled."""
    image = np.full((_IMAGE_HEIGHT, _IMAGE_WIDTH, 3), drawing.BACKGROUND_COLOUR, np.uint8)
    values = np.array([[row.value for row in rows] for rows in series], float)
    first_rows = [rows[0] for rows in series]
    timestamps = [row.captured_at.timestamp() for row in first_rows if row.captured_at]
    # Maps are evenly spaced unless each has a distinct capture time.
    times = np.array(timestamps if len(set(timestamps)) == len(series) else range(len(series)), float)
    xs = np.interp(times, (times.min(), times.max()), (_AXES_LEFT + 30, _AXES_RIGHT))
    finite_values = values[np.isfinite(values)]
    value_range = (finite_values.min() - 1e-6, finite_values.max() + 1e-6) if len(finite_values) else (0, 1)
    ys = np.interp(values, value_range, (_AXES_BOTTOM, _AXES_TOP))
    _draw_axes(image, first_rows, xs, value_range)

    last_marks = [next((row.marked for row in rows[::-1] if row.marked), "") for rows in zip(*series, strict=True)]
    label_ys: list[int] = []
    # Unchanged zones are drawn first, so that they do not hide the others.
    for zone_index in sorted(range(len(last_marks)), key=lambda index: bool(last_marks[index])):
        mark = last_marks[zone_index]
        has_value = np.isfinite(values[:, zone_index])
        points = np.rint(np.column_stack([xs, ys[:, zone_index]])[has_value]).astype(np.int32)
        colour = _MARK_COLOURS.get(mark, _UNCHANGED_COLOUR)
        cv2.polylines(image, [points], False, colour, 2 if mark else 1, cv2.LINE_AA)
        if mark and len(points) == 1:
            cv2.circle(image, points[0].tolist(), 4, colour, cv2.FILLED)
        if len(points) and (mark or len(last_marks) <= _MAX_LABELLED_ZONE_COUNT):
            label_y = int(points[-1, 1])
            if all(abs(label_y - y) > _MIN_LABEL_DISTANCE for y in label_ys):
                label_ys.append(label_y)
                drawing.draw_text(image, f"{series[0][zone_index].id[:12]} {mark}", _AXES_RIGHT + 8, label_y + 5)
    return drawing.encode_png(image)


def _draw_axes(
    image: np.ndarray, first_rows: Sequence[SeriesRow], xs: np.ndarray, value_range: tuple[float, float]
) -> None:
    """Draw the heading, the grid lines over `value_range`, and the date of each of `first_rows` at its x in `xs`."""
    drawing.draw_text(image, f"each zone over time, in {first_rows[0].unit}", 12, 26, drawing.HEADING_FONT_SIZE)
    low, high = value_range
    levels = np.linspace(low, high, _GRID_LINE_COUNT)
    line_ys = np.linspace(_AXES_BOTTOM, _AXES_TOP, _GRID_LINE_COUNT).astype(int).tolist()
    for level, y in zip(levels, line_ys, strict=True):
        cv2.line(image, (_AXES_LEFT, y), (_AXES_RIGHT, y), drawing.GROUND_COLOUR)
        drawing.draw_text(image, f"{level:.3g}", 14, y + 5)
    for index, (row, x) in enumerate(zip(first_rows, xs, strict=True)):
        label = f"{row.captured_at:%Y-%m-%d}" if row.captured_at else row.file[:16]
        line_number = 1 + index % 2 if len(xs) > _MAX_UNSTAGGERED_DATE_COUNT else 1
        drawing.draw_label(image, label, x, _AXES_BOTTOM + _DATE_LINE_HEIGHT * line_number)
