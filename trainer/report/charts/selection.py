"""Charts of the index searches and feature selections."""

import re
from collections import Counter
from collections.abc import Mapping

import numpy as np
from matplotlib.ticker import MaxNLocator

from trainer.learners.pls import compute_vip_scores
from trainer.report.charts.chart import GREEN, GREY, ORANGE, Chart, create_subplots, format_target_label
from trainer.report.correlations import parse_feature_wavelength
from trainer.report.tables import ReportTable
from trainer.study.findings import StudyArtifacts
from trainer.study.outcome import CrossValidationResult
from trainer.study.results import StudyReport
from trainer.study.split_run import SelectorTrace

_MAX_BAR_COUNT = 40
_MAX_RANKING_BAR_COUNT = 50
_MAX_STABILITY_BAR_COUNT = 25
_MAX_IMPORTANCE_BAR_COUNT = 15
_MAX_TICK_LABEL_LENGTH = 32  # characters


def _parse_wavelengths(text: str, centres_by_symbol: Mapping[str, float]) -> set[float]:
    """Return the wavelengths in nm that the formula `text` uses. `centres_by_symbol` resolves band names."""
    numbers = {float(number) for number in re.findall(r"\b(?:[RSD]|SNV|MSC)(\d{3,4}(?:\.\d+)?)", text)}
    return numbers | {centres_by_symbol[word] for word in re.findall(r"[a-z]+", text) if word in centres_by_symbol}


def draw_band_chart(artifacts: StudyArtifacts) -> Chart:
    """Plot the median spectrum with the winner's bands and, with several runs, how often each was selected."""
    dataset = artifacts.cv_result.dataset
    winner = artifacts.report.winner
    centres_by_symbol = {band.symbol: band.centre for band in dataset.named_bands}
    used_wavelengths = sorted(
        {centre for feature in winner.features for centre in _parse_wavelengths(feature.formula, centres_by_symbol)}
    )
    selection_fractions: Counter[float] = Counter()
    for name, fraction in winner.stability.items():
        selection_fractions |= Counter(dict.fromkeys(_parse_wavelengths(name, centres_by_symbol), fraction))
    figure, (spectrum_axes, *other_axes) = create_subplots(
        1 if artifacts.cv_result.splits.is_single_holdout else 2, row_height_inches=2.4
    )
    wavelengths = [band.centre for band in dataset.measurements.bands]
    low, median, high = np.percentile(dataset.measurements.reflectance, [10, 50, 90], axis=1)
    spectrum_axes.fill_between(
        wavelengths, low, high, color=GREEN, alpha=0.15, linewidth=0, label="10th to 90th percentile"
    )
    spectrum_axes.plot(wavelengths, median, color=GREEN, label="median")
    used_reflectance = np.interp(used_wavelengths, wavelengths, median)
    marker_size = 24 if len(used_wavelengths) < _MAX_BAR_COUNT else 6
    spectrum_axes.scatter(
        used_wavelengths, used_reflectance, s=marker_size, color=ORANGE, zorder=3, label="used by the model"
    )
    spectrum_axes.set(xlabel="wavelength (nm)", ylabel="reflectance")
    spectrum_axes.legend()
    for stability_axes in other_axes:
        if dataset.is_spectrum and selection_fractions:
            stability_axes.vlines(list(selection_fractions), 0, list(selection_fractions.values()), color=ORANGE)
            stability_axes.set(xlim=spectrum_axes.get_xlim(), xlabel="wavelength (nm)")
        else:
            names = list(winner.stability)[:_MAX_STABILITY_BAR_COUNT]
            stability_axes.bar(range(len(names)), [winner.stability[name] for name in names], color=ORANGE)
            stability_axes.set_xticks(range(len(names)), names, rotation=35, ha="right", fontsize=7)
        stability_axes.set(ylim=(0, 1.05), ylabel="share of runs")
    series = {"10th percentile": low, "median": median, "90th percentile": high}
    rows: list[tuple[object, ...]] = [
        (name, *pair) for name, y in series.items() for pair in zip(wavelengths, y, strict=True)
    ]
    rows += [("used", *pair) for pair in zip(used_wavelengths, used_reflectance, strict=True)]
    rows += [("share of runs", *pair) for pair in winner.stability.items()]
    return Chart(figure, ReportTable(("series", "wavelength or feature", "value"), rows))


def draw_selected_band_chart(cv_result: CrossValidationResult) -> Chart | None:
    """Plot a row of selected wavelengths for each selector, or return None if none selected from a spectrum."""
    wavelengths_by_selection = {
        name: sorted({wavelength for feature in features for wavelength in _parse_wavelengths(feature.formula, {})})
        for name, features in cv_result.collect_selections().items()
    }
    if not (cv_result.dataset.is_spectrum and any(wavelengths_by_selection.values())):
        return None
    figure, (axes,) = create_subplots(1, row_height_inches=0.8 + 0.3 * len(wavelengths_by_selection))
    axes.eventplot(list(wavelengths_by_selection.values()), colors=GREEN, linelengths=0.7, linewidths=1)
    axes.set_yticks(range(len(wavelengths_by_selection)), list(wavelengths_by_selection), fontsize=8)
    axes.set(xlabel="wavelength (nm)")
    rows = [(name, wavelength) for name in wavelengths_by_selection for wavelength in wavelengths_by_selection[name]]
    return Chart(figure, ReportTable(("selection", "wavelength"), rows))


def draw_selection_path_chart(traces: Mapping[str, SelectorTrace]) -> Chart | None:
    """Plot each selector's feature count and own RMSE by step, or return None if no selector has a path."""
    paths = {name: trace.path for name, trace in traces.items() if len(trace.path) > 1}
    if not paths:
        return None
    figure, panels = create_subplots(len(paths), column_count=2, row_height_inches=2.2)
    for axes, (name, path) in zip(panels, paths.items(), strict=True):
        steps = np.arange(1, len(path) + 1)
        sizes, errors = np.transpose(path)
        axes.plot(steps, errors, color=GREEN, linewidth=1.2, marker="." if len(path) < _MAX_BAR_COUNT else None)
        axes.set(title=name, xlabel="step")
        axes.set_ylabel("its own RMSE", color=GREEN)
        count_axes = axes.twinx()
        count_axes.plot(steps, sizes, color=ORANGE, linewidth=1.2, linestyle="--")
        count_axes.set_ylabel("features", color=ORANGE)
        for axis in (axes.xaxis, count_axes.yaxis):
            axis.set_major_locator(MaxNLocator(5, integer=True))
    rows = [(name, step, *point) for name, path in paths.items() for step, point in enumerate(path, 1)]
    return Chart(figure, ReportTable(("selector", "step", "features", "RMSE"), rows))


def draw_best_subset_chart(traces: Mapping[str, SelectorTrace]) -> Chart | None:
    """Plot BIC and adjusted R² against the subset's size, or return None if best subset did not run."""
    steps_by_selector = {name: trace.steps for name, trace in traces.items() if trace.steps and "BIC" in trace.steps[0]}
    if not steps_by_selector:
        return None
    figure, panels = create_subplots(2 * len(steps_by_selector), column_count=2, row_height_inches=2.2)
    for row, (name, steps) in enumerate(steps_by_selector.items()):
        for axes, key in zip(panels[2 * row :], ("BIC", "adjusted R2"), strict=False):
            axes.plot([step["features"] for step in steps], [step[key] for step in steps], color=GREEN, marker=".")
            axes.axvline(traces[name].kept, color=ORANGE, linewidth=1)
            axes.set(title=name, xlabel="features", ylabel=key.replace("2", "²"))
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    rows = [(name, *step.values()) for name, steps in steps_by_selector.items() for step in steps]
    return Chart(figure, ReportTable(("selector", "features", "adjusted R2", "BIC"), rows))


def draw_ranking_chart(traces: Mapping[str, SelectorTrace]) -> Chart | None:
    """Plot RFE's importances and their cumulative sum, or return None if RFE did not run."""
    ranking_traces = {name: trace for name, trace in traces.items() if trace.importances}
    if not ranking_traces:
        return None
    figure, panels = create_subplots(len(ranking_traces), row_height_inches=3)
    rows = []
    for axes, (name, trace) in zip(panels, ranking_traces.items(), strict=True):
        names = list(trace.importances)
        importances = np.array(list(trace.importances.values()))
        indices = np.arange(min(len(names), _MAX_RANKING_BAR_COUNT))
        axes.bar(indices, importances[indices], color=[ORANGE if index < trace.kept else GREY for index in indices])
        axes.plot(indices, importances.cumsum()[indices], color=GREEN, marker=".", linewidth=1)
        axes.set_xticks(
            indices, [names[index][:_MAX_TICK_LABEL_LENGTH] for index in indices], rotation=60, ha="right", fontsize=6
        )
        axes.set(title=name, ylabel="share, and running sum", ylim=(0, 1.02))
        rows += [
            (name, names[i], importances[i], importances[: i + 1].sum(), i < trace.kept) for i in range(len(names))
        ]
    return Chart(figure, ReportTable(("selector", "feature", "importance", "cumulative", "kept"), rows))


def draw_heat_map_chart(cv_result: CrossValidationResult) -> Chart | None:
    """Draw the correlation heat map of each index search, or return None if there is none with two axes."""
    heat_maps = [
        heat_map for heat_map in cv_result.collect_heat_maps() if min(len(heat_map.rows), len(heat_map.columns)) > 1
    ]
    if not heat_maps:
        return None
    is_texture = heat_maps[0].axes[0] == "texture"
    figure, panels = create_subplots(
        len(heat_maps), column_count=2 if is_texture else 4, row_height_inches=3.6 if is_texture else 1.6
    )
    for axes, heat_map in zip(panels, heat_maps, strict=True):
        image = axes.imshow(
            np.array(heat_map.strength, float), vmin=0, vmax=1, origin="lower", aspect="auto", interpolation="none"
        )
        axes.set_title(heat_map.title, fontsize=6.5, y=1)
        for axis, symbols, name in (
            (axes.yaxis, heat_map.rows, heat_map.axes[0]),
            (axes.xaxis, heat_map.columns, heat_map.axes[1]),
        ):
            ticks = np.unique(np.linspace(0, len(symbols) - 1, 40 if is_texture else 3).round().astype(int))
            texts = [symbols[tick] if is_texture else symbols[tick][1:] for tick in ticks]
            rotation = 90 if is_texture and axis is axes.xaxis else 0
            axis.set_ticks(ticks, texts, fontsize=4 if is_texture else 7, rotation=rotation)
            axis.set_label_text("" if is_texture else f"{name} (nm)", fontsize=7)
    figure.colorbar(image, ax=panels, shrink=0.4, label="|r|")
    rows = [
        (heat_map.title, row_symbol, column_symbol, correlation)
        for heat_map in heat_maps
        for row_symbol, row_correlations in zip(heat_map.rows, heat_map.strength, strict=True)
        for column_symbol, correlation in zip(heat_map.columns, row_correlations, strict=True)
    ]
    return Chart(figure, ReportTable(("index", "first", "second", "|r|"), rows))


def draw_importance_chart(report: StudyReport) -> Chart:
    """Plot the permutation importance of the exported model's most important features."""
    importances = list(report.winner.importance.items())
    figure, (axes,) = create_subplots(1, row_height_inches=0.9 + 0.22 * len(importances[:_MAX_IMPORTANCE_BAR_COUNT]))
    axes.barh(*zip(*importances[:_MAX_IMPORTANCE_BAR_COUNT][::-1], strict=True), color=GREEN)
    axes.set(xlabel=f"RMS change in estimated {format_target_label(report)} when shuffled")
    return Chart(figure, ReportTable(("feature", "importance"), list(importances)))


def draw_vip_chart(artifacts: StudyArtifacts) -> Chart | None:
    """Plot the VIP scores of the multivariate PLSR with the lowest inner RMSE, or return None if there is none."""
    plsr_results = [
        result
        for result in artifacts.cv_result.candidate_results[-1]
        if result.candidate.learner == "plsr" and len(result.selection.features) > 1
    ]
    if not plsr_results:
        return None
    best_result = min(plsr_results, key=lambda result: result.tuning.inner_rmse)
    train = artifacts.training_dataset
    x = train.compute_feature_matrix(best_result.selection.features)
    settings = best_result.tuning.settings["plsr"]
    is_defined = np.isfinite(x).all(axis=1)
    names = [feature.name for feature in best_result.selection.features]
    scores = compute_vip_scores(
        x[is_defined], train.target[is_defined], settings["n_components"], settings.get("scale", True)
    )
    figure, (axes,) = create_subplots(1, row_height_inches=2.8)
    wavelengths = [parse_feature_wavelength(name) for name in names]
    if len(names) > _MAX_BAR_COUNT and all(wavelengths):
        axes.vlines(wavelengths, 0, scores, color=GREEN, linewidth=1)
        axes.set(xlabel="wavelength (nm)")
    else:
        top_indices = np.argsort(-scores, kind="stable")[:_MAX_BAR_COUNT]
        axes.bar(range(len(top_indices)), scores[top_indices], color=GREEN)
        axes.set_xticks(
            range(len(top_indices)),
            [names[i][:_MAX_TICK_LABEL_LENGTH] for i in top_indices],
            rotation=45,
            ha="right",
            fontsize=7,
        )
    axes.axhline(1, color=ORANGE, linewidth=1)
    axes.set(title=str(best_result.candidate), ylabel="VIP")
    return Chart(figure, ReportTable(("feature", "VIP"), list(zip(names, scores, strict=True))))
