"""Feature families. A fixed family follows from the table's bands; a searched family is recomputed in each fold."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations, compress
from typing import NamedTuple

import numpy as np

from edge_runtime.core.bands import BAND_RANGES_NM
from edge_runtime.core.errors import BandError, InputError
from edge_runtime.core.formatting import format_list
from edge_runtime.core.strict_model import StrictModel
from edge_runtime.features.feature_set import Feature
from edge_runtime.features.formula import Channel, parse_formula
from edge_runtime.features.indices import INDICES, TEXTURE_INDICES, get_index_formula
from edge_runtime.model.model import Model
from edge_runtime.model.starters import select_starter
from trainer.recipes.recipe import Recipe
from trainer.selection.base import standardise_columns
from trainer.selection.index_search import search_index_bands
from trainer.study.dataset import Dataset

# The wheat paper's ten forms, by the number of bands.
_INDEX_NAMES_BY_BAND_COUNT = {
    "2": ("ARI", "MGRVI", "RGRI", "RDVI", "OSAVI_116"),
    "3": ("MARI", "EVI", "VDVI", "TVI", "PSRI"),
}
_MIXED_UNIT_FAMILIES = {"indices", "formulas", "ratios", "textures", "texture-indices"}
_STARTER_SAMPLE_COUNT = 200  # random points to which a starter model's linear approximation is fitted


class _IndexSearch(NamedTuple):
    """An index formula, and the symbols that may replace each band name in it."""

    formula: str
    symbols_by_band: dict[str, list[str]]


class HeatMap(StrictModel):
    """The absolute correlation with the target for each pair of bands, at the best third band if there is one."""

    title: str
    axes: tuple[str, str]
    rows: tuple[str, ...]
    columns: tuple[str, ...]
    strength: list[list[float | None]]


class FeatureCandidates(NamedTuple):
    """The features that a family provides, with its search's heat maps and a note on omitted indices."""

    features: list[Feature]
    heat_maps: Sequence[HeatMap] = ()
    note: str | None = None


def is_texture_family(family: str) -> bool:
    """Return whether the features of `family` are computed from textures."""
    return family.startswith("texture")


def has_mixed_units(families: Sequence[str]) -> bool:
    """Return whether the features of `families` differ in unit, so that a selector must scale them."""
    return len(families) > 1 or families[0] in _MIXED_UNIT_FAMILIES or families[0].startswith("optimal")


def _make_features(*formulas: str) -> list[Feature]:
    return [Feature(name=formula, formula=formula) for formula in formulas]


class FeatureFamilies:
    """The feature families that a table supports.

    They depend on the bands of all rows but not on the readings, so they cannot leak test targets. A spectrum with more
    than `max_band_count` bands is subsampled. `notes` lists the omitted features by family.
    """

    def __init__(self, dataset: Dataset, recipe: Recipe, max_band_count: int) -> None:
        self.notes: dict[str, str] = {}
        bands = dataset.measurements.bands
        self._stride = math.ceil(len(bands) / max_band_count) if dataset.is_spectrum else 1
        self.wavelengths = [band.centre for band in bands[:: self._stride]] if dataset.is_spectrum else []
        dataset = replace(dataset, scatter=dataset.fit_scatter_correction(self.wavelengths))
        self._band_names = [band.symbol for band in dataset.named_bands]
        self._textures = [str(channel) for channel in dataset.measurements.textures]
        self._fixed_features = {
            family: self._filter_defined(family, features, dataset)
            for family, features in self._list_fixed_features(dataset, recipe).items()
        }
        all_indices = [Feature(name=name, formula=formula) for name, formula in INDICES.items()]
        self._best_index_candidates = (
            self._filter_defined("best-index", all_indices, dataset) or self._fixed_features["bands"]
        )
        self.notes.pop("best-index", None)

    def _list_fixed_features(self, dataset: Dataset, recipe: Recipe) -> dict[str, list[Feature]]:
        smoothed_symbols = [f"S{wavelength:g}" for wavelength in self.wavelengths]
        camera_symbols = [] if dataset.is_spectrum else dataset.band_symbols
        return {
            "bands": _make_features(*(smoothed_symbols if self._stride > 1 else dataset.band_symbols)),
            "smoothed": _make_features(*smoothed_symbols),
            "derivative": _make_features(*(f"D{symbol[1:]}" for symbol in smoothed_symbols)),
            "snv": _make_features(*(f"SNV{symbol[1:]}" for symbol in smoothed_symbols)),
            "msc": _make_features(*(f"MSC{symbol[1:]}" for symbol in smoothed_symbols)),
            "log": _make_features(*(f"log({symbol})" for symbol in camera_symbols or smoothed_symbols)),
            "log-derivative": _make_features(*(f"D{symbol[1:]} / {symbol}" for symbol in smoothed_symbols)),
            "ratios": _make_features(*(f"log({long} / {short})" for short, long in combinations(camera_symbols, 2))),
            "indices": [Feature(name=name.upper(), formula=str(get_index_formula(name))) for name in recipe.indices],
            "formulas": [Feature(name=name, formula=formula) for name, formula in recipe.formulas.items()],
            "textures": _make_features(*self._textures),
            "starter": _make_starter_features(dataset),
        }

    def _filter_defined(self, family: str, features: list[Feature], dataset: Dataset) -> list[Feature]:
        """Return those of `features` that the table's bands allow and that are finite on every row."""
        uses_table_bands = family not in ("indices", "formulas", "best-index")
        computable_features = [feature for feature in features if uses_table_bands or dataset.can_compute(feature)]
        defined_features = []
        if computable_features:
            is_finite = np.isfinite(dataset.compute_feature_matrix(computable_features)).all(axis=0)
            defined_features = list(compress(computable_features, is_finite))
        defined_names = {feature.name for feature in defined_features}
        if omitted_names := [feature.name for feature in features if feature.name not in defined_names]:
            reason = "the table lacks a band for it, or it is undefined on some row"
            if family == "formulas":
                raise InputError(f"the formula {omitted_names[0]} cannot be used: {reason}")
            self.notes[family] = f"left out {format_list(omitted_names)}: {reason}"
        return defined_features

    def describe_band_subsampling(self, dataset: Dataset) -> str | None:
        """Return a note on the subsampling of the spectrum in `dataset`, or None if all bands are used."""
        if self._stride <= 1:
            return None
        band_count = len(dataset.measurements.bands)
        return f"the budget thinned the spectrum from {band_count} to {len(self.wavelengths)} smoothed bands"

    def count_features(self, family: str) -> int:
        """Return the number of features in `family`, which is 0 if the table does not support it."""
        if family == "best-index":
            return 1
        return len(self._fixed_features[family]) if family in self._fixed_features else len(self._list_searches(family))

    def get_fixed_features(self, family: str) -> list[Feature]:
        """Return the features of `family`, or an empty list if it is a searched family."""
        return self._fixed_features.get(family, [])

    def find_candidates(self, family: str, train: Dataset) -> FeatureCandidates:
        """Return the features of `family`. A searched family uses only the readings in `train`."""
        if family in self._fixed_features:
            return FeatureCandidates(self._fixed_features[family])
        if family == "best-index":
            x = standardise_columns(train.compute_feature_matrix(self._best_index_candidates))
            abs_correlations = np.nan_to_num(np.abs(standardise_columns(train.target) @ x))
            return FeatureCandidates([self._best_index_candidates[abs_correlations.argmax()]])
        features = []
        heat_maps = []
        omitted_names = []
        for name, search in self._list_searches(family).items():
            result = _find_best_index(name, search.formula, search.symbols_by_band, train)
            if result is None:
                omitted_names.append(name)
                continue
            feature, heat_map = result
            features.append(feature)
            heat_maps.append(heat_map)
        if not omitted_names:
            return FeatureCandidates(features, heat_maps)
        reason = "at every choice of bands, some row is undefined or divides by nearly 0"
        return FeatureCandidates(features, heat_maps, f"{family} lacks {format_list(omitted_names)}: {reason}")

    def _list_searches(self, family: str) -> dict[str, _IndexSearch]:
        """Return the searches of `family` that the table's bands allow, by index name."""
        if family == "texture-indices":
            textures = [feature.formula for feature in self._fixed_features["textures"]]
            formulas = TEXTURE_INDICES if len(textures) > 1 else {}
            return {
                name: _IndexSearch(formula.format(a="red", b="nir"), {"red": textures, "nir": textures})
                for name, formula in formulas.items()
            }
        prefix = "D" if family.endswith("derivative") else "S"
        symbols = {}
        for name, (low, high) in BAND_RANGES_NM.items():
            symbols[name] = [f"{prefix}{wavelength:g}" for wavelength in self.wavelengths if low <= wavelength <= high]
            if not symbols[name] and prefix == "S" and name in self._band_names:
                symbols[name] = [name]
        searches = {}
        for name in _INDEX_NAMES_BY_BAND_COUNT[family.split("-")[1]]:
            channels = parse_formula(INDICES[name]).channels
            searches[name] = _IndexSearch(
                INDICES[name], {channel.source: symbols[channel.source] for channel in channels}
            )
        supported_searches = {name: search for name, search in searches.items() if all(search.symbols_by_band.values())}
        if supported_searches and (omitted_names := [name for name in searches if name not in supported_searches]):
            self.notes[family] = f"left out {format_list(omitted_names)}: the table lacks a band for it"
        return supported_searches


def _make_starter_features(dataset: Dataset) -> list[Feature]:
    """Return the matching starter model as one formula: exact for a canopy model, and linearised for a leaf model."""
    try:
        starter = Model(
            select_starter(dataset.measurements.bands if dataset.is_spectrum else dataset.named_bands, close_range=True)
        )
    except BandError:
        return []
    features = starter.card.inputs.features
    domain = starter.card.domain
    if not all(map(dataset.can_compute, features)):
        return []
    x = np.random.default_rng(0).uniform(domain.low, domain.high, (_STARTER_SAMPLE_COUNT, len(features)))
    *weights, offset = np.linalg.lstsq(np.column_stack([x, np.ones(len(x))]), starter.predict(x.T))[0]
    terms = [f"{weight:.4g} * ({feature.formula})" for weight, feature in zip(weights, features, strict=True)]
    return [Feature(name=f"starter {starter.card.provenance.starter}", formula=" + ".join([*terms, f"{offset:.4g}"]))]


def _find_best_index(
    name: str, formula: str, symbols_by_band: Mapping[str, list[str]], train: Dataset
) -> tuple[Feature, HeatMap] | None:
    """Return `formula` at the bands that correlate best with the target, or None if it is undefined at all of them."""
    values = {
        Channel(band_name): np.ascontiguousarray(train.compute_feature_matrix(_make_features(*symbols)).T, np.float32)
        for band_name, symbols in symbols_by_band.items()
    }
    search = search_index_bands(formula, values, train.target)
    if search.best_indices is None:
        return None
    best_symbols = {
        band_name: symbols[index]
        for (band_name, symbols), index in zip(symbols_by_band.items(), search.best_indices, strict=True)
    }
    feature_name = f"{name}({', '.join(best_symbols.values())})"
    row_band, column_band = list(symbols_by_band)[:2]
    abs_correlations = (
        search.abs_correlations[:, :, search.best_indices[2]] if len(symbols_by_band) == 3 else search.abs_correlations
    )
    heat_map = HeatMap(
        title=feature_name,
        axes=("texture", "texture") if name in TEXTURE_INDICES else (row_band, column_band),
        rows=tuple(symbols_by_band[row_band]),
        columns=tuple(symbols_by_band[column_band]),
        strength=[
            [None if math.isnan(value) else round(value, 3) for value in row] for row in abs_correlations.tolist()
        ],
    )
    best_formula = re.sub("[a-z]+", lambda match: best_symbols.get(match[0], match[0]), formula)
    return Feature(name=feature_name, formula=best_formula), heat_map
