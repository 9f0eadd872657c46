"""The correlation of each feature with the target over all rows. It describes the table, and no model uses it."""

import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.stats import rankdata
from scipy.stats import t as t_distribution

from trainer.selection.base import standardise_columns
from trainer.study.findings import StudyArtifacts

_MIN_ROW_COUNT = 4
_FAMILIES = ("indices", "formulas", "textures", "bands", "smoothed", "snv", "msc", "derivative")


class FeatureCorrelations(NamedTuple):
    """The mean and correlations of one family's features in one subset of rows. Arrays have one item per feature."""

    family: str
    subset_name: str
    row_count: int
    feature_names: list[str]
    mean: np.ndarray
    pearson: np.ndarray
    spearman: np.ndarray

    @property
    def p_values(self) -> np.ndarray:
        """The two-sided p-values of Pearson's r, assuming independent rows."""
        t_statistics = np.abs(self.pearson) * np.sqrt((self.row_count - 2) / np.maximum(1 - self.pearson**2, 1e-30))
        return np.asarray(2 * t_distribution.sf(t_statistics, self.row_count - 2))


def compute_correlations(artifacts: StudyArtifacts) -> list[FeatureCorrelations]:
    """Return the correlations of each fixed family that the study used, for all rows and for each growth stage."""
    dataset = replace(artifacts.cv_result.dataset, scatter=artifacts.training_dataset.scatter)
    correlations = []
    for family in _FAMILIES:
        if family not in artifacts.fixed_features:
            continue
        features = artifacts.fixed_features[family]
        matrix = dataset.compute_feature_matrix(features)
        for subset_name, row_mask in artifacts.subset_masks.items():
            x = matrix[row_mask]
            y = dataset.target[row_mask]
            if len(y) < _MIN_ROW_COUNT:
                continue
            correlations.append(
                FeatureCorrelations(
                    family=family,
                    subset_name=subset_name,
                    row_count=len(y),
                    feature_names=[feature.name for feature in features],
                    mean=x.mean(axis=0),
                    pearson=_correlate_columns(x, y),
                    spearman=_correlate_columns(rankdata(x, axis=0), rankdata(y)),
                )
            )
    return correlations


def _correlate_columns(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return standardise_columns(y) @ standardise_columns(x) / len(y)


def parse_feature_wavelength(feature_name: str) -> float:
    """Return the wavelength in nm of a feature such as ``S550`` or ``D550 / S550``, or 0 if it has none."""
    match = re.match(r"(?:log\()?(?:[RSD]|SNV|MSC)(\d+(?:\.\d+)?)", feature_name)
    return float(match[1]) if match else 0.0
