"""Charts of the sample table, over all its rows."""

import numpy as np

from trainer.report.charts.chart import (
    GREEN,
    GREY,
    MAX_LEGEND_ENTRY_COUNT,
    ORANGE,
    Chart,
    create_subplots,
    format_target_label,
)
from trainer.report.correlations import FeatureCorrelations, parse_feature_wavelength
from trainer.report.tables import ReportTable
from trainer.study.findings import ALL_ROWS_LABEL, StudyArtifacts

_SPECTRUM_LABELS = {"bands": "reflectance", "smoothed": "smoothed reflectance", "snv": "SNV", "msc": "MSC"}


def draw_readings_chart(artifacts: StudyArtifacts) -> Chart:
    """Draw box plots of the readings of all rows and each growth stage, and mark any removed outliers."""
    report = artifacts.report
    target = artifacts.cv_result.dataset.target
    readings_by_subset = {
        name: target[rows] for name, rows in list(artifacts.subset_masks.items())[: MAX_LEGEND_ENTRY_COUNT + 1]
    }
    figure, (axes,) = create_subplots(1, row_height_inches=0.9 + 0.3 * len(readings_by_subset))
    axes.boxplot(
        list(readings_by_subset.values()),
        orientation="horizontal",
        tick_labels=list(readings_by_subset),
        widths=0.6,
        medianprops={"color": GREEN},
        flierprops={"markersize": 3},
    )
    if outlier_readings := [outlier.measured for outlier in report.outliers]:
        axes.plot(outlier_readings, np.ones(len(outlier_readings)), "x", color=ORANGE, label="removed as an outlier")
        figure.legend(loc="outside upper right")
    axes.set(xlabel=format_target_label(report))
    axes.invert_yaxis()
    rows = [
        (name, value)
        for name, values in (readings_by_subset | {"outlier": np.array(outlier_readings)}).items()
        for value in values
    ]
    return Chart(figure, ReportTable(("part", "measured"), rows))


def draw_spectra_chart(artifacts: StudyArtifacts, correlations: list[FeatureCorrelations]) -> Chart | None:
    """Plot the mean and correlations of the spectrum and its derivative per stage, or return None without spectra."""
    by_family: dict[str, list[FeatureCorrelations]] = {}
    for result in correlations:
        if artifacts.cv_result.dataset.is_spectrum and result.family in (*_SPECTRUM_LABELS, "derivative"):
            by_family.setdefault(result.family, []).append(result)
    families = [name for name in _SPECTRUM_LABELS if name in by_family][-1:]  # the most processed spectrum
    if "derivative" in by_family:
        families.append("derivative")
    if not families:
        return None
    figure, panels = create_subplots(3 * len(families), column_count=len(families), row_height_inches=2.1, sharex=True)
    rows = []
    for column, family in enumerate(families):
        mean_axes, pearson_axes, spearman_axes = panels[column :: len(families)]
        for result in by_family[family][: MAX_LEGEND_ENTRY_COUNT + 1]:
            wavelengths = [parse_feature_wavelength(name) for name in result.feature_names]
            style = {"color": "black", "zorder": 3} if result.subset_name == ALL_ROWS_LABEL else {}
            for axes, values in (
                (mean_axes, result.mean),
                (pearson_axes, result.pearson),
                (spearman_axes, result.spearman),
            ):
                axes.plot(
                    wavelengths, values, linewidth=1, label=result.subset_name if axes is panels[0] else None, **style
                )
            rows += [
                (family, result.subset_name, *row)
                for row in zip(wavelengths, result.mean, result.pearson, result.spearman, strict=True)
            ]
        mean_axes.set(ylabel=f"mean {_SPECTRUM_LABELS.get(family, family)}")
        for axes, label in ((pearson_axes, "Pearson's r"), (spearman_axes, "Spearman's rho")):
            axes.axhline(0, color=GREY, linewidth=0.6)
            axes.set(ylabel=label, ylim=(-1, 1))
        spearman_axes.set(xlabel="wavelength (nm)")
    if len(artifacts.subset_masks) > 1:
        figure.legend(loc="outside lower center", ncols=4)
    return Chart(figure, ReportTable(("features", "part", "wavelength", "mean", "Pearson r", "Spearman rho"), rows))
