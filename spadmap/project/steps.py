"""The steps of an update, their stored records, and which of them are out of date.

A step's fingerprint covers the release, its parameters and the results of the steps before it. A result's digest covers
its files and its data, so a step that gives the same result again leaves the later steps current.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field, ValidationError

from edge_runtime import __version__
from edge_runtime.core.strict_model import StrictModel
from spadmap.project.digests import compute_digest
from spadmap.project.layout import Layout
from spadmap.project.results import State, StepState


class StepKey(NamedTuple):
    """The name of a step, and its survey unless it is of the whole project."""

    name: str
    survey_id: str | None = None

    def __str__(self) -> str:
        return f"{self.name} of {self.survey_id}" if self.survey_id else self.name


@dataclass(frozen=True)
class Step:
    """One unit of work.

    Attributes
    ----------
    key : StepKey
    parameters : tuple
        Everything but other steps' results on which its result depends.
    required : sequence of StepKey
        The steps without which it cannot run.
    optional : sequence of StepKey
        The steps whose results it uses unless they have failed.
    is_valid : callable
        Takes the data of its latest result, and returns false if it must run again although its inputs are the same.
    preceding : sequence of StepKey
        The steps that it waits for, but whose results alone do not make it out of date.
    selectors : mapping of StepKey to callable
        The steps of whose results it uses only a part, each with a function that takes that part from its record.
    """

    key: StepKey
    parameters: tuple[object, ...] = ()
    required: Sequence[StepKey] = ()
    optional: Sequence[StepKey] = ()
    is_valid: Callable[[Mapping[str, Any]], bool] = lambda _: True
    preceding: Sequence[StepKey] = ()
    selectors: Mapping[StepKey, Callable[[StepRecord], object]] = field(default_factory=dict)


@dataclass(frozen=True)
class StepResult:
    """What a step returns besides its files: JSON `data`, and `notes` for the user."""

    data: dict[str, Any] = field(default_factory=dict)
    notes: Sequence[str] = ()


class StepRecord(StrictModel):
    """The stored outcome of a step.

    Attributes
    ----------
    name, survey_id
        The step's key.
    fingerprint : str
        Of the inputs that it was computed from. It is empty while its files are being replaced.
    digest : str
        Of its result.
    files : dict of str to str
        The digest of each of its files, by the path relative to the project.
    data, notes
        Those of its `StepResult`.
    error : str or None
        The message, if it failed.
    option_names : tuple of str
        The options that may resolve `error`.
    is_blocked : bool
        Whether it failed only because a required step did.
    is_retried : bool
        Whether the next update tries again with the same inputs, as after a full disk.
    """

    name: str
    survey_id: str | None
    fingerprint: str = ""
    digest: str = ""
    files: dict[str, str] = Field(default_factory=dict)
    data: dict[str, Any] = Field(default_factory=dict)
    notes: tuple[str, ...] = ()
    error: str | None = None
    option_names: tuple[str, ...] = ()
    is_blocked: bool = False
    is_retried: bool = False

    @property
    def key(self) -> StepKey:
        """The key of its step."""
        return StepKey(self.name, self.survey_id)


def get_record_path(layout: Layout, key: StepKey) -> Path:
    """Return the file that stores the record of the step `key`."""
    return layout.step_records / f"{'@'.join(filter(None, key))}.json"


def read_step_records(layout: Layout) -> dict[StepKey, StepRecord]:
    """Return the stored records. One that is invalid is left out, so that its step is computed again."""
    records = {}
    for path in layout.step_records.glob("*.json"):
        try:
            record = StepRecord.model_validate_json(path.read_bytes())
        except FileNotFoundError, ValidationError:
            continue
        # An update deletes a record's files, so they must be the project's own.
        if all(not Path(name).anchor and ".." not in Path(name).parts for name in record.files):
            records[record.key] = record
    return records


class Schedule:
    """The state of each of `steps`, which are in an order that puts every step after those that it depends on."""

    def __init__(self, layout: Layout, steps: Iterable[Step]) -> None:
        self._layout = layout
        self.steps = {step.key: step for step in steps}
        self.records = read_step_records(layout)
        self.states: dict[StepKey, State] = {}
        for key, step in self.steps.items():
            self.states[key] = self._compute_state(step)

    def _compute_state(self, step: Step) -> State:
        record = self.records.get(step.key)
        earlier_keys = (*step.required, *step.optional, *step.preceding, *step.selectors)
        if not record or any(self.states[key] == "pending" for key in earlier_keys):
            return "pending"
        has_files = all((self._layout.directory / name).exists() for name in record.files)
        if record.fingerprint != self.compute_fingerprint(step) or not has_files:
            return "pending"
        if record.error:
            return "failed"
        return "current" if step.is_valid(record.data) else "pending"

    def compute_fingerprint(self, step: Step) -> str:
        """Return the fingerprint of `step`, none of whose dependencies may be pending."""
        digests = [(key, self.records[key].digest) for key in (*step.required, *step.optional)]
        digests += [(key, compute_digest(select(self.records[key]))) for key, select in step.selectors.items()]
        return compute_digest(__version__, step.key, step.parameters, digests)

    def list_keys(self, state: State) -> list[StepKey]:
        """Return the steps that are in `state`, in order."""
        return [key for key, step_state in self.states.items() if step_state == state]

    def list_obsolete_records(self) -> list[StepRecord]:
        """Return the records of the steps that the project does not have any more."""
        return [record for key, record in self.records.items() if key not in self.steps]

    def list_own_files(self, key: StepKey) -> dict[str, str]:
        """Return the files of the record of `key` that no current step has taken over, as happens to report.html."""
        files = dict(self.records[key].files) if key in self.records else {}
        for other_key in self.list_keys("current"):
            for name in self.records[other_key].files:
                files.pop(name, None)
        return files

    def is_current(self, key: StepKey) -> bool:
        """Return whether the step `key` exists, and has succeeded with its present inputs."""
        return self.states.get(key) == "current"

    def get_data(self, key: StepKey) -> Mapping[str, Any]:
        """Return the data of the latest run of the step `key`, which is empty if it has failed or never run."""
        record = self.records.get(key)
        return record.data if record and not record.error and key in self.steps else {}

    def get_step_state(self, key: StepKey) -> StepState:
        """Return the state of the step `key`, with its error."""
        if self.states[key] != "failed":
            return StepState(*key, self.states[key])
        return StepState(*key, "failed", self.records[key].error, self.records[key].option_names)

    def list_failures(self) -> list[StepState]:
        """Return the failed steps, without those that only wait for another."""
        return [self.get_step_state(key) for key in self.list_keys("failed") if not self.records[key].is_blocked]
