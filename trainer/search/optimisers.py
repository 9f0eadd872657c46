"""The papers' optimisers. Each moves points in the unit cube until its `Objective` raises `_BudgetExhaustedError`.

The coefficients without a cited equation are empirical. See docs/methods.md.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np
from numpy.random import Generator

# A search stops after `_STALL_GENERATION_COUNT` generations that improve by less than `_MIN_RELATIVE_GAIN`.
_STALL_GENERATION_COUNT = 40
_MIN_RELATIVE_GAIN = 0.001

_GENETIC_CROSSOVER_RATE = 0.7  # per child
_GENETIC_MUTATION_RATE = 0.01  # per gene
_GENETIC_MUTATION_SD = 0.2  # in widths of the unit cube
_DRAGONFLY_MAX_STEP = 0.25  # in widths of the unit cube
_DIFFERENTIAL_CROSSOVER_RATE = 0.9  # per coordinate
_DIFFERENTIAL_WEIGHT = 0.5
_MAX_CLAN_COUNT = 5
_ELEPHANTS_PER_CLAN = 4  # sets the number of clans in a small population


class _BudgetExhaustedError(Exception):
    """Raised to end a search that has used all its evaluations or has stalled."""


class Objective:
    """A function to minimise, with a budget. It records the best point, and the best value after each evaluation."""

    def __init__(
        self,
        function: Callable[[np.ndarray], float],
        dimension_count: int,
        max_evaluation_count: int,
        max_stall_evaluation_count: int,
    ) -> None:
        self._function = function
        self._max_evaluation_count = max_evaluation_count
        self._max_stall_evaluation_count = max_stall_evaluation_count
        self._last_improved_value = np.inf
        self._last_improvement_index = 0
        self.dimension_count = dimension_count
        self.best_point = np.full(dimension_count, 0.5)
        self.best_value = np.inf
        self.convergence: list[float] = []

    @property
    def progress(self) -> float:
        """The fraction of the evaluation budget that has been used."""
        return len(self.convergence) / self._max_evaluation_count

    def __call__(self, point: np.ndarray) -> float:
        if (
            self.progress >= 1
            or len(self.convergence) - self._last_improvement_index >= self._max_stall_evaluation_count
        ):
            raise _BudgetExhaustedError
        value = self._function(point)
        if value < self.best_value:
            self.best_value = value
            self.best_point = point.copy()
        if value < self._last_improved_value - _MIN_RELATIVE_GAIN * abs(value):
            self._last_improved_value = value
            self._last_improvement_index = len(self.convergence)
        self.convergence.append(self.best_value)
        return value

    def evaluate_points(self, points: np.ndarray) -> np.ndarray:
        """Return the value at each of `points`, of shape (point_count, dimension_count)."""
        return np.array([self(point) for point in points])


def _reflect_into_cube(points: np.ndarray) -> np.ndarray:
    """Reflect `points` at the faces of the unit cube. Clipping would concentrate them on the faces."""
    return 1 - np.abs(1 - np.abs(points) % 2)


def _run_random_search(objective: Objective, _: int, rng: Generator) -> None:
    while True:
        objective(rng.random(objective.dimension_count))


def _run_genetic_algorithm(objective: Objective, population_size: int, rng: Generator) -> None:
    """Run a real-coded genetic algorithm with tournament selection, blend crossover and elitist survival."""
    points = rng.random((population_size, objective.dimension_count))
    values = objective.evaluate_points(points)
    while True:
        contestants = rng.integers(population_size, size=(2, 2, population_size))
        first_parents, second_parents = points[
            np.where(values[contestants[0]] <= values[contestants[1]], contestants[0], contestants[1])
        ]
        is_crossed = rng.random((population_size, 1)) < _GENETIC_CROSSOVER_RATE
        children = first_parents + is_crossed * rng.uniform(-0.5, 1.5, points.shape) * (second_parents - first_parents)
        is_mutated = rng.random(points.shape) < _GENETIC_MUTATION_RATE
        # Mutate one gene of each child that equals its first parent, since it would waste an evaluation.
        duplicate_indices = np.flatnonzero((children == first_parents).all(axis=1))
        is_mutated[duplicate_indices, rng.integers(objective.dimension_count, size=len(duplicate_indices))] = True
        children = _reflect_into_cube(children + is_mutated * rng.normal(0, _GENETIC_MUTATION_SD, points.shape))
        points = np.vstack([points, children])
        values = np.concatenate([values, objective.evaluate_points(children)])
        survivor_indices = np.argsort(values, kind="stable")[:population_size]
        points = points[survivor_indices]
        values = values[survivor_indices]


def _run_firefly_algorithm(objective: Objective, population_size: int, rng: Generator) -> None:
    """Run the firefly algorithm (potato paper, equations 15 and 16): each point is attracted to every better one."""
    points = rng.random((population_size, objective.dimension_count))
    values = objective.evaluate_points(points)
    while True:
        moved_points = points.copy()
        for attractor_index in np.argsort(-values, kind="stable"):
            offsets = points[attractor_index] - moved_points
            attraction = 0.5 * np.exp(-(offsets**2).mean(axis=1)) * (values[attractor_index] < values)
            moved_points += attraction[:, None] * offsets
        points = _reflect_into_cube(moved_points + 0.6 * 0.02**objective.progress * (rng.random(points.shape) - 0.5))
        values = objective.evaluate_points(points)


def _run_dragonfly_algorithm(objective: Objective, population_size: int, rng: Generator) -> None:
    """Run the dragonfly algorithm (potato paper, equation 17): separation, alignment, cohesion, food and enemy."""
    points = rng.random((population_size, objective.dimension_count))
    steps = np.zeros_like(points)
    while True:
        worst_point = points[objective.evaluate_points(points).argmax()]
        swarm_weight = 0.1 * max(1 - 2 * objective.progress, 0)
        inertia = 0.7 - 0.5 * objective.progress
        radius = (0.25 + 2 * objective.progress) * np.sqrt(objective.dimension_count / 6)
        is_neighbour = np.linalg.norm(points[:, None] - points, axis=2) <= radius
        neighbour_weights = is_neighbour / is_neighbour.sum(axis=1, keepdims=True)
        cohesion = neighbour_weights @ points - points
        separation_weight, alignment_weight, cohesion_weight, food_weight = 2 * rng.random((4, *points.shape))
        steps = (
            inertia * steps
            + swarm_weight
            * (
                (cohesion_weight - separation_weight) * cohesion
                + alignment_weight * (neighbour_weights @ steps)
                + points
                - worst_point
            )
            + food_weight * (objective.best_point - points)
        ).clip(-_DRAGONFLY_MAX_STEP, _DRAGONFLY_MAX_STEP)
        # Without noise, the swarm would converge on the best point and stop exploring.
        points = _reflect_into_cube(points + steps + rng.normal(0, 0.05 * (1 - objective.progress) ** 2, points.shape))


def _run_elephant_herding(
    objective: Objective, population_size: int, rng: Generator, *, differential: bool, cauchy: bool
) -> None:
    """Run elephant herding optimisation (potato paper, equations 13 and 14).

    `differential` adds differential evolution (equations 18 to 21), and `cauchy` adds Cauchy mutation (23 and 24).
    """
    points = rng.random((population_size, objective.dimension_count))
    values = objective.evaluate_points(points)
    velocities = np.zeros_like(points)
    while True:
        leaders = points[_find_clan_leaders(points, values, differential)]
        for i in range(population_size):
            r1, r2, r3, r4 = rng.random((4, objective.dimension_count))
            to_leader = leaders[i] - points[i]
            to_best = objective.best_point - points[i]
            velocities[i] = 0.5 * velocities[i] + 0.5 * (r3 * to_leader + r4 * to_best)
            trial = points[i] + r1 * to_leader + r2 * to_best + velocities[i]
            if cauchy:
                trial += 0.05 * (1 - objective.progress) ** 2 * rng.standard_cauchy(objective.dimension_count)
            if differential:
                first, second = points[rng.choice(population_size, 2, replace=False)]
                is_crossed = rng.random(objective.dimension_count) <= _DIFFERENTIAL_CROSSOVER_RATE
                is_crossed[rng.integers(objective.dimension_count)] = True
                trial = np.where(is_crossed, trial + _DIFFERENTIAL_WEIGHT * (first - second), points[i])
            if (trial == points[i]).all():  # the best point has no attractor, so it takes a random step
                trial += rng.normal(0, points.std(axis=0) + 1e-3)
            trial = _reflect_into_cube(trial)
            value = objective(trial)
            if value <= values[i]:
                points[i] = trial
                values[i] = value


def _find_clan_leaders(points: np.ndarray, values: np.ndarray, differential: bool) -> np.ndarray:
    """Return the index of each point's clan leader. Clans form around founders chosen by farthest-point sampling."""
    offsets = points[:, None] - points
    distances = np.linalg.norm(offsets, axis=2)
    finite_values = np.nan_to_num(values, posinf=np.max(values[np.isfinite(values)], initial=0) + 1)
    costs = (finite_values - finite_values.min()) / (
        np.ptp(finite_values) or 1
    )  # in 0..1, so that beta means the same for any target
    if differential:
        distances += 0.1 * np.abs(np.diff(offsets, axis=2)).sum(axis=2)
        costs += 0.1 * distances.sum(axis=1) / (len(points) - 1) / np.sqrt(points.shape[1])
    founders = [int(costs.argmin())]
    clan_count = min(_MAX_CLAN_COUNT, max(2, len(points) // _ELEPHANTS_PER_CLAN))
    while len(founders) < clan_count:
        founders.append(int(distances[founders].min(axis=0).argmax()))
    clans = distances[founders].argmin(axis=0)
    return np.where(clans[:, None] == clans, costs, np.inf).argmin(axis=1)


OPTIMISERS: dict[str, Callable[[Objective, int, Generator], None]] = {
    "random": _run_random_search,
    "genetic": _run_genetic_algorithm,
    "firefly": _run_firefly_algorithm,
    "dragonfly": _run_dragonfly_algorithm,
    "eho": partial(_run_elephant_herding, differential=False, cauchy=False),
    "de-eho": partial(_run_elephant_herding, differential=True, cauchy=False),
    "cm-eho": partial(_run_elephant_herding, differential=False, cauchy=True),
    "cde-eho": partial(_run_elephant_herding, differential=True, cauchy=True),
}


def minimise_function(
    method: str,
    function: Callable[[np.ndarray], float],
    dimension_count: int,
    max_evaluation_count: int,
    population_size: int,
    seed: int,
) -> Objective:
    """Minimise `function` over the unit cube.

    The search stops early after 40 generations that improve by less than 0.1 %.

    Parameters
    ----------
    method : str
        A key of `OPTIMISERS`.
    function : callable
        Maps a point of shape (dimension_count,) to its value.
    dimension_count, max_evaluation_count, population_size : int
        The size of the cube, of the budget and of a generation.
    seed : int
        With the same seed, all methods start from the same points.

    Returns
    -------
    Objective
        Has the best point, its value and the convergence curve.
    """
    objective = Objective(function, dimension_count, max_evaluation_count, _STALL_GENERATION_COUNT * population_size)
    with suppress(_BudgetExhaustedError):
        OPTIMISERS[method](objective, max(population_size, 2), np.random.default_rng(seed))
    return objective
