"""The training and test rows of each run of a study."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from edge_runtime.core.errors import InputError
from edge_runtime.core.formatting import format_list
from edge_runtime.io.tables.text_table import TextTable, normalise_label
from trainer import folds
from trainer.folds import Split
from trainer.recipes.recipe import Budget, Validation
from trainer.study.dataset import MIN_ROW_COUNT, Dataset
from trainer.study.grouping import MIN_GROUP_COUNT, read_labels

_REPEAT_SEED_STRIDE = 10_007  # keeps one seed's repeats distinct from the splits of the next seeds
_MIN_TRAINING_ROW_COUNT = 8
_MIN_STAGE_TEST_ROW_COUNT = 3  # over all folds, for a growth stage to get its own model
MIN_TEST_ROW_COUNT = 15  # a smaller hold-out is replaced with k-fold validation
_MAX_TEST_TO_TRAIN_RATIO = 1.5  # a larger hold-out is also replaced with k-fold validation


@dataclass(frozen=True)
class Splits:
    """The outer splits, and the `final` split that trains the exported model and tests any external rows."""

    outer: list[Split]
    final: Split

    @property
    def all_splits(self) -> list[Split]:
        """The outer splits, followed by the final one."""
        return [*self.outer, self.final]

    @property
    def is_single_holdout(self) -> bool:
        """Whether there is one hold-out only. It scores one model and not a procedure, so that model is exported."""
        return len(self.outer) == 1 and not len(self.final[1])

    def restrict_to_rows(self, row_mask: np.ndarray) -> Splits | None:
        """Return the same splits for the rows in `row_mask`, or None if too few rows remain."""
        *outer, final = ((train[row_mask[train]], test[row_mask[test]]) for train, test in self.all_splits)
        outer = [(train, test) for train, test in outer if len(test)]
        has_test_rows = sum(len(test) for _, test in outer) >= _MIN_STAGE_TEST_ROW_COUNT
        has_training_rows = all(len(train) >= _MIN_TRAINING_ROW_COUNT for train, _ in outer)
        return Splits(outer, final) if has_test_rows and has_training_rows else None


def compute_external_mask(raw_table: TextTable, dataset: Dataset, holdout: str | None, notes: list[str]) -> np.ndarray:
    """Return the mask of the rows that `holdout`, of the form ``COLUMN=VALUES``, reserves as an external test set.

    Raises
    ------
    InputError
        If a value matches no row, a group is split, too few training rows remain, or the test readings are constant.
    """
    if holdout is None:
        return np.zeros(len(dataset), bool)
    column, _, values_text = holdout.partition("=")
    row_labels = np.array(
        [normalise_label(label) for label in read_labels(raw_table, column.strip(), dataset.table_row_indices)]
    )
    if normalise_label(values_text) in row_labels:  # a label may itself contain a comma
        holdout_labels = [normalise_label(values_text)]
    else:
        holdout_labels = [normalise_label(value) for value in values_text.split(",")]
    if unknown_labels := [value for value in holdout_labels if value not in row_labels]:
        raise InputError(
            f"--holdout takes COLUMN=VALUES, and no row has {column} {unknown_labels[0]!r}; "
            f"it has {format_list(np.unique(row_labels))}"
        )
    is_external = np.isin(row_labels, holdout_labels)
    if split_group_count := len(np.intersect1d(dataset.groups[is_external], dataset.groups[~is_external])):
        raise InputError(
            f"--holdout {holdout} splits {split_group_count} group(s) between training and test. "
            "If plots are numbered anew at each site, give --group a column that tells them apart. "
            "To test the same plots or samples at another time, give --group none"
        )
    if (~is_external).sum() < MIN_ROW_COUNT or len(np.unique(dataset.groups[~is_external])) < MIN_GROUP_COUNT:
        raise InputError(
            f"--holdout {holdout} leaves under {MIN_ROW_COUNT} rows or {MIN_GROUP_COUNT} groups to train on"
        )
    if np.ptp(dataset.target[is_external]) == 0:
        raise InputError(
            f"--holdout {holdout} needs rows whose readings differ; all are {dataset.target[is_external][0]:g}"
        )
    notes.append(f"the {is_external.sum()} rows of {holdout} were never trained on; the estimate is their error")
    return is_external


def make_splits(
    dataset: Dataset, is_external: np.ndarray, *, validation: Validation, budget: Budget, seed: int, notes: list[str]
) -> tuple[Splits, str]:
    """Return the splits of `dataset` and their description. Changes to `validation` are appended to `notes`."""
    row_indices = np.flatnonzero(~is_external)
    scheme = validation.scheme
    y = dataset.target[row_indices]
    groups = dataset.groups[row_indices]
    test_fraction = validation.test_share
    splitters: dict[str, Callable[[int], list[Split]]] = {
        "kfold": lambda seed: folds.make_k_fold_splits(groups, min(validation.folds, budget.max_folds), seed),
        "random": lambda seed: [folds.make_random_holdout(groups, test_fraction, seed)],
        "stratified": lambda seed: [folds.make_stratified_holdout(y, groups, test_fraction, seed)],
        "spxy": lambda _: [
            folds.make_spxy_holdout(dataset.measurements.reflectance[:, row_indices].T, y, groups, test_fraction)
        ],
    }
    train, test = splitters[scheme](seed)[0]
    if scheme != "kfold" and not MIN_TEST_ROW_COUNT <= len(test) <= len(train) * _MAX_TEST_TO_TRAIN_RATIO:
        notes.append(f"a hold-out of {len(test)} of {len(row_indices)} rows would say too little, so folds were used")
        scheme = "kfold"
    if scheme == "spxy":
        notes.append("SPXY trains on the extremes and tests on the middle, so new samples may fare worse")
    repeats = [splitters[scheme](seed + _REPEAT_SEED_STRIDE * repeat) for repeat in range(validation.repeats)]
    # Drop repeats with identical folds, as when there are as many folds as groups.
    distinct_repeats = {frozenset(test.tobytes() for _, test in splits): splits for splits in repeats[::-1]}
    repeats = list(distinct_repeats.values())[::-1]
    if len(repeats) < validation.repeats:
        notes.append(f"only {len(repeats)} of the {validation.repeats} repeats gave splits of their own")
    splits = [split for repeat in repeats for split in repeat]
    if min(len(train) for train, _ in splits) < _MIN_TRAINING_ROW_COUNT:
        raise InputError(
            f"one group holds so many rows that under {_MIN_TRAINING_ROW_COUNT} are left to train on; "
            "give another --group, or none"
        )
    if scheme == "kfold":
        description = f"nested {len(repeats[0])}-fold"
    else:
        description = f"{scheme.replace('spxy', 'SPXY')} hold-out of {len(test)} rows"
    if len(repeats) > 1:
        description += f", repeated {len(repeats)} times"
    outer_splits = [(row_indices[train], row_indices[test]) for train, test in splits]
    return Splits(outer_splits, final=(row_indices, np.flatnonzero(is_external))), description
