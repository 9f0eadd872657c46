"""Runs `python -m benchmarks [NAME...]`, and exits with status 1 if a target is missed.

A benchmark is a function `benchmark_NAME` that prints its measurements and returns whether it met its target.
At the tiny size of `benchmarks.size`, all of them run by default, and no target applies.
"""

import os
import platform
import sys
import time

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from benchmarks import (
    api,
    captures,
    commands,
    cubes,
    decisions,
    faults,
    fleet,
    flights,
    glcm,
    inference,
    light,
    mosaics,
    pace,
    page,
    poses,
    project,
    sampling,
    service,
    spectral_domain,
    studies,
    thin_canopy,
    training,
    trust,
)
from benchmarks.inputs import INPUT_DESCRIPTION
from benchmarks.size import IS_TINY, select_size
from edge_runtime.core.allocator import configure_allocator

DEFAULT_BENCHMARKS = [
    inference.benchmark_trees,
    inference.benchmark_kernels,
    mosaics.benchmark_mosaics,
    cubes.benchmark_cubes,
    glcm.benchmark_glcm,
    captures.benchmark_captures,
    poses.benchmark_poses,
    training.benchmark_selectors,
    training.benchmark_tuning,
    commands.benchmark_commands,
    pace.benchmark_pace,
]
OPTIONAL_BENCHMARKS = [
    api.benchmark_api,
    decisions.benchmark_decisions,
    commands.benchmark_learners,
    commands.benchmark_large,
    pace.benchmark_without_avx,
    studies.benchmark_budgets,
    studies.benchmark_sizes,
    studies.benchmark_auto,
    studies.benchmark_shuffled,
    faults.benchmark_faults,
    fleet.benchmark_fleet,
    service.benchmark_link,
    service.benchmark_memory,
    service.benchmark_long_flight,
    page.benchmark_page,
    project.benchmark_project,
    trust.benchmark_intervals,
    trust.benchmark_domain,
    spectral_domain.benchmark_spectral_domain,
    trust.benchmark_starters,
    trust.benchmark_adaptation,
    trust.benchmark_next_date,
    sampling.benchmark_plans,
    thin_canopy.benchmark_thin_canopy,
    light.benchmark_view_angle,
    light.benchmark_shade,
    light.benchmark_simulated_flights,
    flights.benchmark_real_flights,
    flights.benchmark_surveys,
    flights.benchmark_large_surveys,
    flights.benchmark_full_size_flight,
]


def get_benchmark_name(benchmark) -> str:
    """Return the name that selects `benchmark` on the command line and in `make bench BENCH=...`."""
    return benchmark.__name__.removeprefix("benchmark_")


def main(names: list[str]) -> None:
    """Run the benchmarks in `names`, or the default ones if it is empty."""
    benchmarks = {get_benchmark_name(benchmark): benchmark for benchmark in DEFAULT_BENCHMARKS + OPTIONAL_BENCHMARKS}
    for name in names:
        if name not in benchmarks:
            sys.exit(f"no benchmark {name!r}; choose from {', '.join(benchmarks)}")
    configure_allocator()  # as the commands do; the baselines gain from it too
    machine = f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}"
    print(f"{machine}. Inputs: {INPUT_DESCRIPTION}")
    missed_names = []
    for name in names or select_size(map(get_benchmark_name, DEFAULT_BENCHMARKS), tiny=benchmarks):
        started_at = time.perf_counter()
        if not benchmarks[name]():
            missed_names.append(name)
        print(f"  ({name} ran for {time.perf_counter() - started_at:.0f} s)", flush=True)
    if missed_names and not IS_TINY:
        sys.exit(f"\nmissed: {', '.join(missed_names)}")


if __name__ == "__main__":
    main(sys.argv[1:])
