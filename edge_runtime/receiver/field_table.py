"""One table of a field's plots, measured on its field map, with how well the frames agree on each."""

import math
from collections.abc import Iterable, Sequence
from itertools import compress, groupby
from typing import Any, NamedTuple

import numpy as np
import shapely

from edge_runtime.core.geodesy import WGS84, apply_affine, reproject_shapes
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mqtt.zones import PlotOutline
from edge_runtime.receiver.frames import CorrectedMap
from edge_runtime.zones.zonal_statistics import Zone, ZoneSettings, compute_zone_rows
from edge_runtime.zones.zone_rows import ZoneRow

_FULL_VIEW_RATIO = 0.9  # of the largest fraction of the plot that any frame covers

type _PlotKey = tuple[str, str]  # id and WKT


class _Observation(NamedTuple):
    """One frame's measurement of one plot."""

    visible_fraction: float
    mean: float
    is_untied: bool


class _FramePlots(NamedTuple):
    """The plots that were sent with one frame, and its observations of them.

    `figures` has the shape (plot, 2): the visible fraction, and the mean, which is NaN if the frame gives none.
    """

    plots: list[PlotOutline]
    figures: np.ndarray


class FieldTable:
    """Computes the plot table of a field map. Only new or newly corrected frames are measured again."""

    def __init__(self) -> None:
        self._outlines: dict[str, Any] = {}  # by WKT, in the field map's CRS
        self._plots: dict[PlotOutline, PlotOutline] = {}  # so that all frames which show a plot share one object
        self._frames: dict[CorrectedMap, _FramePlots] = {}

    def compute_rows(self, frames: Sequence[CorrectedMap], field_map: MapFile) -> list[tuple[ZoneRow, str]]:
        """Return the row and the WKT of each plot that `field_map` covers. `frames` are in time order."""
        self._frames = {frame: self._frames.get(frame) or self._measure_frame(frame) for frame in frames}
        observations: dict[_PlotKey, list[_Observation]] = {}
        for frame, (frame_plots, figures) in self._frames.items():
            is_untied = frame.is_untied
            figures_by_key = {(plot.id, plot.wkt): row for plot, row in zip(frame_plots, figures.tolist(), strict=True)}
            for key, (visible_fraction, mean) in figures_by_key.items():
                if not math.isnan(mean):
                    observations.setdefault(key, []).append(_Observation(visible_fraction, mean, is_untied))
        plots = self._select_plots()
        if not plots:
            return []
        settings = ZoneSettings(plots[0].below, plots[0].role != "plot")
        plots.sort(key=lambda plot: (len(plot.id), plot.id))
        assert field_map.grid.transform is not None
        field_zones = _build_zones(plots, apply_affine(self._get_outlines(plots), ~field_map.grid.transform))
        zones = [
            zone._replace(
                attributes=_compute_observation_columns(observations.get((plot.id, plot.wkt), [])),
                is_reference=plot.role == "reference",
            )
            for plot, zone in zip(plots, field_zones, strict=True)
        ]
        rows = compute_zone_rows(field_map, zones, settings)
        return [(row, plot.wkt) for row, plot in zip(rows, plots, strict=True) if row.id and row.on_map]

    def _select_plots(self) -> list[PlotOutline]:
        """Return the plots in force, starting with those of the newest frame that has any.

        A device may restart with other plots or settings during a flight. The newest revision applies. A plot of an
        older one is kept, never as a reference, only if no newer revision has its id or has mapped its ground.
        """
        selected: list[PlotOutline] = []
        newer_ids: set[str] = set()
        newer_footprints: list[shapely.Geometry] = []
        newest_revision = None
        frames = [frame for frame in reversed(self._frames) if self._frames[frame].plots]
        for revision, group in groupby(frames, lambda frame: _get_revision(self._frames[frame].plots[0])):
            revision_frames = list(group)
            newest_revision = newest_revision or revision
            plots = self._merge_plots(self._frames[frame].plots for frame in revision_frames)
            if revision == newest_revision:
                selected_plots = set(selected)
                plots = [plot for plot in plots if plot not in selected_plots]
            else:
                is_remapped = shapely.intersects(self._get_outlines(plots), shapely.union_all(newer_footprints))
                plots = [
                    plot.model_copy(update={"role": "plot"})
                    for plot in compress(plots, ~is_remapped)
                    if plot.id and plot.id not in newer_ids
                ]
            selected += plots
            newer_ids.update(plot.id for plot in plots)
            newer_footprints += map(_get_footprint, revision_frames)
        return selected

    def _merge_plots(self, plot_lists: Iterable[Sequence[PlotOutline]]) -> list[PlotOutline]:
        """Return each plot once. `plot_lists` are newest first.

        Separate plots may share an id. A plot was redrawn if a newer list has another with its id on the same ground.
        """
        plots_by_id: dict[str, dict[str, PlotOutline]] = {}  # the inner key is the WKT
        for plots in plot_lists:
            current_texts = {plot.wkt for plot in plots}
            for plot in plots:
                same_id_plots = plots_by_id.setdefault(plot.id, {})
                if plot.wkt in same_id_plots:
                    continue
                newer_outlines = [self._outlines[text] for text in same_id_plots.keys() - current_texts]
                if not shapely.intersects(newer_outlines, shapely.point_on_surface(self._outlines[plot.wkt])).any():
                    same_id_plots[plot.wkt] = plot
        return [plot for same_id_plots in plots_by_id.values() for plot in same_id_plots.values()]

    def _get_outlines(self, plots: Sequence[PlotOutline]) -> np.ndarray:
        return np.array([self._outlines[plot.wkt] for plot in plots], object)

    def _measure_frame(self, frame: CorrectedMap) -> _FramePlots:
        plots = [self._plots.setdefault(plot, plot) for plot in frame.read_plot_outlines()]
        new_texts = [plot.wkt for plot in plots if plot.wkt not in self._outlines]
        shapes = shapely.from_wkt(np.array(new_texts, object), "ignore")
        self._outlines.update(zip(new_texts, reproject_shapes(shapes, WGS84, frame.map_file.grid.crs), strict=True))
        if frame.is_saturated or not plots:
            return _FramePlots(plots, np.full((len(plots), 2), np.nan))
        outlines = frame.warp.unproject_polygons(self._get_outlines(plots))
        rows = compute_zone_rows(frame.map_file, _build_zones(plots, outlines), ZoneSettings())
        figures = np.array([(row.on_map, row.mean) for row in rows], float)
        has_mean = np.isfinite(figures[:, 1])
        if has_mean.any():
            centres = shapely.get_coordinates(shapely.centroid(outlines[has_mean]))
            figures[has_mean, 1] += frame.interpolate_offsets(centres[:, :1], centres[:, 1:]).ravel()
        return _FramePlots(plots, figures)


def _get_revision(plot: PlotOutline) -> tuple[str | None, float | None, bool]:
    """Return what all plots of one device configuration share. The `revision` key is optional on the wire."""
    return plot.revision, plot.below, plot.role == "plot"


def _get_footprint(frame: CorrectedMap) -> shapely.Geometry:
    """Return the rectangle of the map as sent. The device sends every plot that intersects it."""
    row_count, column_count = frame.map_file.grid.shape
    assert frame.map_file.grid.transform is not None
    return apply_affine(shapely.box(0, 0, column_count, row_count), frame.map_file.grid.transform)


def _build_zones(plots: Sequence[PlotOutline], pixel_outlines: np.ndarray) -> list[Zone]:
    return [Zone(plot.id, outline or None) for plot, outline in zip(plots, pixel_outlines, strict=True)]


def _compute_observation_columns(observations: Sequence[_Observation]) -> dict[str, str]:
    """Return the columns `looks` and `looks_sd`. Untied frames count only if no other shows the plot as fully."""
    max_fraction = max((observation.visible_fraction for observation in observations), default=0)
    full_views = [
        observation for observation in observations if observation.visible_fraction >= _FULL_VIEW_RATIO * max_fraction
    ]
    tied_views = [observation for observation in full_views if not observation.is_untied]
    means = [observation.mean for observation in tied_views or full_views]
    return {"looks": str(len(means)), "looks_sd": f"{np.std(means, ddof=1):.3g}" if len(means) > 1 else ""}
