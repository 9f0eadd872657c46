"""The error after `adapt` with readings from `plan`, against that with random readings."""

from scipy.stats import gmean

from benchmarks.inputs import HAS_REAL_DATA, make_temp_directory
from benchmarks.size import select_size
from tests.support.real_tables import SPECTRAL_TABLES
from tests.support.sampling_trials import measure_field_sampling_errors, measure_table_sampling_errors

TABLE_NAMES = select_size(SPECTRAL_TABLES, tiny=SPECTRAL_TABLES[:1])
DRAW_COUNT = select_size(60, tiny=1)
FIELD_COUNT = select_size(20, tiny=1)


def benchmark_plans() -> bool:
    """Check that 12 planned readings give no larger an error than 20 random ones."""
    print("\nRMSE after adapt, from 12 random readings, 20 random, 12 planned with --image, and 12 planned without")
    errors = {}
    if HAS_REAL_DATA:
        errors = {name: measure_table_sampling_errors(name, DRAW_COUNT) for name in TABLE_NAMES}
        errors["real tables"] = gmean(list(errors.values()))
    with make_temp_directory() as directory:
        errors["simulated"] = gmean([measure_field_sampling_errors(directory, seed) for seed in range(FIELD_COUNT)])
    for name, design_errors in errors.items():
        print(f"  {name:12}", *(f"{error:6.2f} ({error / design_errors[0]:.2f})" for error in design_errors))
    return all(errors[name][2] <= errors[name][1] for name in errors.keys() & {"real tables", "simulated"})
