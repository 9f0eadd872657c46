"""The verdict of a study: its findings as sentences for the report."""

from collections.abc import Mapping, Sequence

from edge_runtime.core.formatting import format_list
from edge_runtime.model.card import ValidationMetrics
from trainer.study.results import LeaderboardRow, SearchComparison
from trainer.study.scores import Scores

MIN_RELIABLE_ROW_COUNT = 30  # with fewer test rows, the verdict warns that its figures are uncertain
MIN_SEED_COUNT = 3  # for ranking a search against random search
_MIN_RELATIVE_GAIN = 0.02  # a smaller relative difference from the baseline's RMSE is reported as none
_MIN_RMSE = 1e-12  # avoids a division by zero
_QUALITY_SENTENCES = {
    "of no use": "The model is of no use: guessing the average does about as well, so do not act on its maps.",
    "weak": "The model is weak: it tells high from low at best.",
    "rough": "The model gives rough estimates.",
    "good": "The model is good.",
}


def format_verdict(
    metrics: ValidationMetrics,
    *,
    unit: str,
    test_row_count: int,
    baselines: Mapping[str, Scores],
    leaderboard: Sequence[LeaderboardRow],
    searches: Sequence[SearchComparison],
    best_index: str,
) -> tuple[str, ...]:
    """Return the verdict's sentences. The first three summarise quality, error and the gain over the baselines."""
    unit = f" {unit}" if unit else ""
    within_stage_text = ""
    if metrics.flight_r2 < metrics.r2:
        within_stage_text = f" (only {metrics.flight_r2:.2f} within one day or stage)"
    baseline_name, baseline_scores = min(baselines.items(), key=lambda item: item[1].rmse)
    gain = 1 - metrics.rmse / max(baseline_scores.rmse, _MIN_RMSE)
    if abs(gain) < _MIN_RELATIVE_GAIN:
        comparison = "about the same as"
    else:
        comparison = f"{abs(gain):.0%} {'lower' if gain > 0 else 'higher'} than"
    sentences = [
        _QUALITY_SENTENCES[metrics.quality],
        f"On rows that it never saw, its RMSE was {metrics.rmse:.3g}{unit} "
        f"and its R² {metrics.r2:.2f}{within_stage_text}; "
        f"nine errors in ten were within {metrics.interval:.3g}{unit}.",
        f"That error is {comparison} the better baseline's ({baseline_name}, {baseline_scores.rmse:.3g}).",
        *(_describe_headline(row) for row in leaderboard if row.headline),
        *_describe_other_candidates(leaderboard),
        *_describe_searches(searches),
        f"The best single index is {best_index}; --recipe index exports it.",
    ]
    if test_row_count < MIN_RELIABLE_ROW_COUNT:
        sentences.append(f"With only {test_row_count} test rows, these figures are themselves uncertain.")
    return tuple(sentences)


def _describe_headline(row: LeaderboardRow) -> str:
    opening = f"The paper's model, {row.candidate},"
    difference = row.difference
    if row.exported:
        return f"{opening} is the winner."
    if difference.is_better:
        comparison = "better than"
    elif difference.is_worse:
        comparison = "worse than"
    else:
        comparison = "not clearly better or worse than"
    return f"{opening} had an RMSE of {row.scores.rmse:.3g}, which is {comparison} the winner's."


def _describe_other_candidates(leaderboard: Sequence[LeaderboardRow]) -> list[str]:
    other_rows = [row for row in leaderboard if not row.exported]
    if not other_rows:
        return []
    not_worse_count = sum(not row.difference.is_worse for row in other_rows)
    if not not_worse_count:
        return ["The winner is clearly better than every other candidate."]
    return [
        f"As far as these rows can tell, the winner is no better than {not_worse_count} "
        f"of the {len(other_rows)} other candidates."
    ]


def _describe_searches(searches: Sequence[SearchComparison]) -> list[str]:
    if not searches:
        return []
    seed_count = max(comparison.seeds for comparison in searches)
    if seed_count < MIN_SEED_COUNT:
        return [f"With {seed_count} seed(s), the searches cannot be ranked against random search; give --repeats."]
    better_searches = [comparison.search for comparison in searches if comparison.difference.is_better]
    names = format_list(better_searches) or "no search"
    return [f"Over {seed_count} seeds, {names} clearly beat random search on held-out rows."]
