"""Sample tables, adaptation, studies and scikit-learn estimators. They need the extra `train`. See docs/python.md."""

from collections.abc import Callable
from inspect import signature

from spadmap._keywords import translate_flags
from trainer import NOT_INSTALLED

try:
    from trainer.api import adaptation, extraction, prediction, studies
    from trainer.api.adaptation import AdaptationResult
    from trainer.api.adapted_regressor import AdaptedRegressor
    from trainer.api.prediction import PredictedTable
    from trainer.api.results import Records
    from trainer.api.samples import Samples
    from trainer.api.study_result import StudyResult
    from trainer.learners.pls import PLSR
    from trainer.learners.space import Integer, Real
    from trainer.pipelines import export
    from trainer.pipelines.export import ExportedPipeline
    from trainer.preprocessing.indices import Indices
    from trainer.preprocessing.spectra import MSC, SNV, Resampler, SavitzkyGolay
    from trainer.preprocessing.textures import Textures
    from trainer.search.search_cv import SearchCV
    from trainer.selection.best_subset import BestSubset
    from trainer.selection.cars import CARS
    from trainer.selection.iriv import IRIV
    from trainer.selection.rfe import RFE
    from trainer.selection.spa import SPA
    from trainer.selection.stepwise import AFFS, FFS, SpearmanFilter
    from trainer.simulation import examples
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(NOT_INSTALLED, name=error.name) from error


def _export_function[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Return `function` as a member of this module, whose messages name its keywords instead of flags."""
    spellings = {name: f"{name}=" for name in signature(function).parameters if name != "overwrite"}
    return translate_flags(function, __name__, no_textures="textures=False", samples="readings=", **spellings)


adapt_model = _export_function(adaptation.adapt_model)
export_candidate = _export_function(studies.export_candidate)
export_pipeline = _export_function(export.export_pipeline)
extract_samples = _export_function(extraction.extract_samples)
predict_table = _export_function(prediction.predict_table)
read_recipe = _export_function(studies.read_recipe)
read_samples = _export_function(extraction.read_samples)
run_study = _export_function(studies.run_study)
write_example = _export_function(examples.write_example)

__all__ = [
    "AFFS",
    "CARS",
    "FFS",
    "IRIV",
    "MSC",
    "PLSR",
    "RFE",
    "SNV",
    "SPA",
    "AdaptationResult",
    "AdaptedRegressor",
    "BestSubset",
    "ExportedPipeline",
    "Indices",
    "Integer",
    "PredictedTable",
    "Real",
    "Records",
    "Resampler",
    "Samples",
    "SavitzkyGolay",
    "SearchCV",
    "SpearmanFilter",
    "StudyResult",
    "Textures",
    "adapt_model",
    "export_candidate",
    "export_pipeline",
    "extract_samples",
    "predict_table",
    "read_recipe",
    "read_samples",
    "run_study",
    "write_example",
]
