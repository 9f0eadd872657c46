"""The final fit of a study's winner, and the model card that is exported with it."""

from dataclasses import replace

import numpy as np

from edge_runtime.model.card import Card
from trainer.export.card import Method, TrainingRows, build_card
from trainer.export.verification import export_model
from trainer.folds import Split
from trainer.scope import SessionAssignment
from trainer.study.options import StudyDesign
from trainer.study.outcome import CrossValidationResult
from trainer.study.split_run import SplitRun


def export_winner(
    design: StudyDesign, cv_result: CrossValidationResult, *, final_run: SplitRun, validation: str
) -> bytes:
    """Fit the winner of `cv_result`, and return the content of its model file.

    Parameters
    ----------
    design : StudyDesign
    cv_result : CrossValidationResult
        Gives the winner, its error and its prediction interval.
    final_run : SplitRun
        The run whose training rows the model is fitted to.
    validation : str
        The description of the validation scheme, for the card.
    """
    winner = cv_result.winner
    features = winner.selection.features
    # An index that was searched on a hold-out's training rows may be undefined on another row.
    is_defined = np.isfinite(final_run.train.compute_feature_matrix(features)).all(axis=1)
    final_run = replace(final_run, train=final_run.train.select_rows(np.flatnonzero(is_defined)))
    card = _build_card(design, cv_result, final_run=final_run, validation=validation)
    estimator = final_run.fit_estimator(features, str(winner.candidate.learner), winner.tuning.settings)
    return export_model(estimator, final_run.train.compute_feature_matrix(features), card)


def _build_card(design: StudyDesign, cv_result: CrossValidationResult, *, final_run: SplitRun, validation: str) -> Card:
    winner = cv_result.winner
    train = final_run.train
    feature_set = train.build_feature_set(winner.selection.features)
    metrics = cv_result.compute_validation_metrics(validation, design.stage_labels)
    sessions = SessionAssignment.from_conditions(
        [design.conditions[row_index] for row_index in train.table_row_indices]
    )

    def predict_held_out(split: Split) -> np.ndarray:
        train_indices, test_indices = split
        run = replace(final_run, train=train.select_rows(train_indices), test=train.select_rows(test_indices))
        return run.predict_test_rows_fast(
            winner.selection.features, str(winner.candidate.learner), winner.tuning.settings
        )

    return build_card(
        design.table,
        TrainingRows(train.measurements, train.target, train.groups, sessions),
        feature_set,
        target=design.target_name,
        unit=design.unit,
        metrics=metrics,
        interval=cv_result.fit_prediction_interval(),
        predict_split=predict_held_out,
        method=Method(design.recipe.name, str(winner.candidate), design.options.seed),
    )
