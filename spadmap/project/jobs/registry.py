"""The function that computes each step, by the step's name."""

from collections.abc import Callable

from spadmap.project.jobs import decisions, maps, model, plan, plots, zones
from spadmap.project.jobs.job import Job
from spadmap.project.steps import StepResult

JOB_FUNCTIONS: dict[str, Callable[[Job], StepResult]] = {
    "reflectance": maps.update_reflectance,
    "base-map": maps.write_base_map,
    "outlines": plots.detect_outlines,
    "plots": plots.write_visible_plots,
    "readings": model.check_readings,
    "model": model.fit_model,
    "map": maps.write_map,
    "plan": plan.write_plan,
    "change": zones.write_change,
    "zones": zones.write_zones,
    "prescription": decisions.write_prescription,
    "tables": zones.write_tables,
    "report": decisions.write_survey_report,
}
