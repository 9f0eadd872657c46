from .options import AddOptions
from .project import Project
from .readings import MAX_SPAD, MIN_SPAD, Reading
from .results import (
    Accuracy,
    AddedInput,
    Download,
    PlanPoint,
    Progress,
    Status,
    StepState,
    Survey,
    UpdateResult,
)
from .settings import PlanSettings, PlotSettings, Settings, SurveySettings

__all__ = [
    "MAX_SPAD",
    "MIN_SPAD",
    "Accuracy",
    "AddOptions",
    "AddedInput",
    "Download",
    "PlanPoint",
    "PlanSettings",
    "PlotSettings",
    "Progress",
    "Project",
    "Reading",
    "Settings",
    "Status",
    "StepState",
    "Survey",
    "SurveySettings",
    "UpdateResult",
]
