"""The methods paragraph of a study's report, and its references."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from edge_runtime import __version__
from edge_runtime.core.bands import is_spectrum
from edge_runtime.features.scatter import SCATTER_METHODS
from trainer.learners.catalogue import ENSEMBLE_LEARNERS, get_learner_display_name
from trainer.report.charts.chart import format_target_label
from trainer.report.glossary import ENSEMBLE_DESCRIPTIONS, FAMILY_DESCRIPTIONS, LEARNER_EXPANSIONS, SELECTOR_EXPANSIONS
from trainer.selection.catalogue import get_selector_display_name
from trainer.study.findings import StudyArtifacts

_SMOOTHED_SOURCES = ("S", "D", *SCATTER_METHODS)  # of a formula's channels

# The references of the methods that a study may use. A recipe cites its own paper.
PROSPECT_CITATION = (
    "Féret J-B, Gitelson AA, Noble SD, Jacquemoud S (2017). PROSPECT-D: Towards modeling leaf optical properties "
    "through a complete lifecycle. Remote Sensing of Environment 193, 204-215. doi:10.1016/j.rse.2017.03.004"
)
_CARS_CITATION = (
    "Li H, Liang Y, Xu Q, Cao D (2009). Key wavelengths screening using competitive adaptive reweighted sampling "
    "method for multivariate calibration. Analytica Chimica Acta 648(1), 77-84. doi:10.1016/j.aca.2009.06.046"
)
_SCARS_CITATION = (
    "Zheng K et al. (2012). Stability competitive adaptive reweighted sampling (SCARS) and its applications to "
    "multivariate calibration of NIR spectra. Chemometrics and Intelligent Laboratory Systems 112, 48-54. "
    "doi:10.1016/j.chemolab.2012.01.002"
)
_IRIV_CITATION = (
    "Yun Y-H et al. (2014). A strategy that iteratively retains informative variables for selecting optimal variable "
    "subset in multivariate calibration. Analytica Chimica Acta 807, 36-43. doi:10.1016/j.aca.2013.11.032"
)
_SPA_CITATION = (
    "Araújo MCU et al. (2001). The successive projections algorithm for variable selection in spectroscopic "
    "multicomponent analysis. Chemometrics and Intelligent Laboratory Systems 57(2), 65-73. "
    "doi:10.1016/S0169-7439(01)00119-8"
)
_RFE_CITATION = (
    "Guyon I, Weston J, Barnhill S, Vapnik V (2002). Gene selection for cancer classification using support vector "
    "machines. Machine Learning 46, 389-422. doi:10.1023/A:1012487302797"
)
SELECTOR_CITATIONS = {
    "cars": [_CARS_CITATION],
    "simplified-cars": [_CARS_CITATION],
    "scars": [_SCARS_CITATION],
    "iriv": [_IRIV_CITATION],
    "spa": [_SPA_CITATION],
    "iriv-spa": [_IRIV_CITATION, _SPA_CITATION],
    "rfe": [_RFE_CITATION],
}


class _ComparedMethods(NamedTuple):
    """The distinct names of the methods that a study compared."""

    families: list[str]
    selectors: list[str]
    learners: list[str]
    searches: list[str]


def _collect_methods(artifacts: StudyArtifacts) -> _ComparedMethods:
    candidates = [result.candidate for results in artifacts.cv_result.candidate_results for result in results]
    return _ComparedMethods(
        families=_list_distinct_names(family for candidate in candidates for family in candidate.families or ()),
        selectors=_list_distinct_names(candidate.selector for candidate in candidates),
        learners=_list_distinct_names(candidate.learner for candidate in candidates),
        searches=_list_distinct_names(candidate.search for candidate in candidates),
    )


def _list_distinct_names(names: Iterable[str | None]) -> list[str]:
    return [str(name) for name in dict.fromkeys(names) if name != "none"]


def _join_names(names: Iterable[str]) -> str:
    """Return all `names` as "a, b and c"."""
    *first_names, last_name = names
    return f"{', '.join(first_names)} and {last_name}" if first_names else last_name


def _format_enumeration(noun: str, descriptions: Iterable[str]) -> str:
    texts = list(descriptions)
    return f"The {noun} was {texts[0]}." if len(texts) == 1 else f"The {noun}s were {_join_names(texts)}."


def format_methods_paragraph(artifacts: StudyArtifacts) -> str:
    """Return a paragraph that states the data, methods and validation of the study, from what it really ran."""
    methods = _collect_methods(artifacts)
    return " ".join(
        [
            *_iter_data_sentences(artifacts),
            *_iter_candidate_sentences(artifacts, methods),
            *_iter_selection_sentences(artifacts),
            *_iter_validation_sentences(artifacts),
            *_iter_result_sentences(artifacts),
        ]
    )


def _iter_data_sentences(artifacts: StudyArtifacts) -> Iterator[str]:
    report = artifacts.report
    design = artifacts.design
    dataset = design.dataset
    samples = "simulated samples" if report.simulated else "samples"
    yield (
        f"We estimated {format_target_label(report)} from the reflectance of {len(dataset)} {samples} ({report.bands}) "
        f"with spadmap {__version__}, using the recipe {report.recipe}, the budget {report.budget} and the seed "
        f"{report.seed}."
    )
    if is_spectrum(dataset.measurements.bands) and not dataset.is_spectrum:
        band_names = _join_names(map(str, dataset.named_bands))
        yield f"The spectra were first resampled to the bands of the camera {design.options.camera}: {band_names}."
    channel_sources = {
        channel.source
        for result in artifacts.cv_result.candidate_results[-1]
        for feature in result.selection.features
        for channel in feature.channels
    }
    if not channel_sources.isdisjoint(_SMOOTHED_SOURCES):
        smoothing = dataset.smoothing
        yield f"Smoothing was by a Savitzky-Golay filter of order {smoothing.order} over {smoothing.window:g} nm."
    wavelengths = design.families.wavelengths
    if 0 < len(wavelengths) < len(dataset.measurements.bands):
        yield (
            f"The spectra were thinned to {len(wavelengths)} smoothed bands from {wavelengths[0]:g} to "
            f"{wavelengths[-1]:g} nm, to which spectral features and band selection were limited."
        )


def _iter_candidate_sentences(artifacts: StudyArtifacts, methods: _ComparedMethods) -> Iterator[str]:
    design = artifacts.design
    count = len(artifacts.report.leaderboard)
    yield f"We compared {count} candidate models." if count > 1 else "We fitted one candidate model."
    families = (
        f"{family} ({_format_feature_count(family, artifacts)}: {FAMILY_DESCRIPTIONS[family]})"
        for family in methods.families
    )
    yield _format_enumeration("feature set", families)
    if methods.selectors:
        selectors = (
            _expand_name(get_selector_display_name(name), SELECTOR_EXPANSIONS.get(name)) for name in methods.selectors
        )
        yield _format_enumeration("feature selector", selectors)
    yield _format_enumeration("learner", (_describe_learner(name, methods) for name in methods.learners))
    # A grid search that is a learner's default grid is not limited by the budget.
    if searches := [search for search in methods.searches if search != "grid"]:
        yield (
            f"Hyperparameters were tuned by {_join_names(searches)} search, with up to {design.budget.evaluations} "
            "evaluations each, and otherwise on a fixed grid."
        )
    else:
        yield "Hyperparameters were tuned on a fixed grid."
    ensemble_members = [ENSEMBLE_LEARNERS[name].member_names for name in methods.learners if name in ENSEMBLE_LEARNERS]
    if any("gp" in names for names in (methods.learners, *ensemble_members)):
        yield "The Gaussian process averaged over its grid by marginal likelihood."


def _format_feature_count(family: str, artifacts: StudyArtifacts) -> str:
    """Return the size of `family`. A searched one loses the forms that are undefined on a run's training rows."""
    count = artifacts.design.families.count_features(family)
    is_exact = family in artifacts.fixed_features or count == 1
    return f"{'' if is_exact else 'up to '}{count} feature{'' if count == 1 else 's'}"


def _expand_name(display_name: str, expansion: str | None) -> str:
    return f"{display_name} ({expansion})" if expansion else display_name


def _describe_learner(name: str, methods: _ComparedMethods) -> str:
    """Return the display name of a learner with its meaning. A member that was no candidate is spelt out."""
    if name not in ENSEMBLE_LEARNERS:
        return _expand_name(get_learner_display_name(name), LEARNER_EXPANSIONS.get(name))
    members = (
        (member not in methods.learners and LEARNER_EXPANSIONS.get(member)) or get_learner_display_name(member)
        for member in ENSEMBLE_LEARNERS[name].member_names
    )
    return _expand_name(
        get_learner_display_name(name), ENSEMBLE_DESCRIPTIONS[name].format(members=_join_names(members))
    )


def _iter_selection_sentences(artifacts: StudyArtifacts) -> Iterator[str]:
    design = artifacts.design
    if design.recipe.outliers:
        yield "A one-class SVM removed up to 5 % of each training set as outliers, and no test sample."
    if any(None in result.recipe_candidate for result in artifacts.cv_result.candidate_results[-1]):
        yield "Candidates were compared in steps, and a later one took what it left open from the best so far."
    low, high = min(artifacts.inner_fold_counts), max(artifacts.inner_fold_counts)
    fold_count = f"{low}-fold" if low == high else f"{low}- to {high}-fold"
    yield (
        f"Tuning and the choice among candidates used inner {fold_count} cross-validation of the training samples, "
        f"by this rule: {artifacts.report.selection_rule}."
    )


def _iter_validation_sentences(artifacts: StudyArtifacts) -> Iterator[str]:
    design = artifacts.design
    training_rows, external_rows = design.splits.final
    yield (
        f"That whole procedure, feature selection included, was validated on samples that it never saw "
        f"({design.scheme_description}{', among the training samples' if len(external_rows) else ''})."
    )
    if len(external_rows):
        yield (
            f"The {len(external_rows)} samples with {design.options.holdout} formed an external test set for the model "
            f"that was fitted to the other {len(training_rows)}, and the reported errors are theirs."
        )
    if design.grouping.description:
        yield f"The samples formed {len(set(design.dataset.groups))} groups, and no group was split between folds."
    else:
        yield "The samples were treated as independent."
    if stage_names := list(artifacts.report.stage_models):
        yield f"The procedure was also run separately for the growth stages {_join_names(stage_names)}."
    yield (
        f"The baselines were PLSR on all {len(design.dataset.band_symbols)} bands, and a linear fit to the best single "
        "index. R² is 1 - SSE / SST over the pooled held-out samples, and differences in RMSE have paired 95 % "
        f"confidence limits with {'groups' if design.grouping.description else 'samples'} as the units."
    )


def _iter_result_sentences(artifacts: StudyArtifacts) -> Iterator[str]:
    report = artifacts.report
    estimate = report.estimate
    rmse = f"{estimate.rmse:.3g} {report.unit}".rstrip()
    within_stage_r2 = estimate.within_stage_r2
    within_stage = "" if within_stage_r2 is None else f" ({within_stage_r2:.2f} within one day or growth stage)"
    yield f"The held-out RMSE was {rmse}, and R² was {estimate.r2:.2f}{within_stage}."
    feature_count = len(report.winner.features)
    yield (
        f"The final model is {report.winner.description}, with {feature_count} "
        f"feature{'' if feature_count == 1 else 's'}, fitted to {len(artifacts.training_dataset)} samples."
    )


def list_references(artifacts: StudyArtifacts) -> list[str]:
    """Return the distinct citations of the study's recipe, its selectors and any starter model."""
    methods = _collect_methods(artifacts)
    citations = [artifacts.recipe.citation] if artifacts.recipe.citation else []
    for selector in methods.selectors:
        citations += SELECTOR_CITATIONS.get(selector, [])
    if "starter" in methods.families:
        citations.append(PROSPECT_CITATION)
    return list(dict.fromkeys(citations))
