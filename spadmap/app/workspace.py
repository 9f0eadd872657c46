"""An open project, with the uploads and background jobs that change it."""

import secrets
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from edge_runtime.core.errors import InputError
from edge_runtime.core.formatting import format_list
from spadmap.app.forms import ADD_FIELDS, check_option_names
from spadmap.app.jobs import Job, JobRunner
from spadmap.app.operation_log import OperationLog
from spadmap.app.uploads import Upload, UploadStore
from spadmap.app.wording import reword_message
from spadmap.project import AddedInput, Progress, Project

_STATE_DIRECTORY_NAME = ".app"


class Workspace:
    """What all routes share.

    Attributes
    ----------
    state_directory : Path
        The app's own files, inside the project. None of them can be downloaded.
    project_id : str
        Tells this project from another that is later served at the same address.
    jobs, deployments : JobRunner
        Deployments have their own, since they wait for the network.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory.resolve()
        self.project = Project.open(self.directory, create=True)
        self.state_directory = self.directory / _STATE_DIRECTORY_NAME
        self.state_directory.mkdir(0o700, exist_ok=True)
        self.project_id = _load_project_id(self.state_directory / "id")
        self.uploads = UploadStore(self.state_directory / "uploads")
        self.operations = OperationLog(self.state_directory / "operations.txt")
        self.jobs = JobRunner("project jobs")
        self.deployments = JobRunner("deployments")
        self._updated_revision = ""

    def close(self) -> None:
        """Stop the jobs, and delete the uploads."""
        self.jobs.close()
        self.deployments.close()
        self.uploads.close()

    def get_version(self) -> str:
        """Return a text that changes whenever the project or a job's state does."""
        return f"{self.project.get_revision()}-{self.jobs.version}-{self.deployments.version}"

    def reword_message(self, message: str) -> str:
        """Return the library's `message` in the words of the page."""
        return reword_message(message, self.directory)

    def schedule_update(self) -> None:
        """Queue an update, unless one is queued already. It replaces the finished ones."""
        updates = [job for job in self.jobs.list_jobs() if job.kind == "update"]
        for job in updates:
            if not job.is_active:
                self.jobs.remove_job(job.id)
        if all(job.state != "queued" for job in updates):
            self.jobs.submit_job(Job("update", "Updating the project", self._update_project))

    def schedule_update_if_stale(self) -> None:
        """Queue an update if the project was changed from outside the app, as by editing one of its files."""
        if self.jobs.is_busy or self.project.get_revision() == self._updated_revision:
            return
        if any(step.state == "pending" for step in self.project.get_status().steps):
            self.schedule_update()

    def schedule_add(self, upload: Upload, answers: Mapping[str, Any]) -> None:
        """Queue a job, with the id of `upload`, that adds its files with the options `answers`."""
        check_option_names(answers, ADD_FIELDS)
        if upload.missing_indices:
            raise InputError(f"{len(upload.missing_indices)} of the files have not arrived; choose them again")
        options = dict(answers)
        for name, value in answers.items():
            if ADD_FIELDS[name].type == "file":
                path = upload.get_path(str(value))
                options[name] = [path] if name == "panel" else path
        upload.answers = dict(answers)
        self.jobs.submit_job(Job("add", upload.title, partial(self._add_upload, upload, options), id=upload.id))

    def dismiss_job(self, job_id: str) -> None:
        """Cancel or remove the job or upload `job_id`. An active job deletes its own upload when it stops."""
        job = self.jobs.remove_job(job_id) or self.deployments.remove_job(job_id)
        if not (job and job.is_active):
            self.uploads.remove_upload(job_id)

    def _add_upload(self, upload: Upload, options: dict[str, Any], job: Job) -> str:
        is_awaiting_answer = False
        try:
            job.report_progress("reading")
            added_inputs = self.project.add(upload.list_inputs(), options, partial(_report_progress, job))
        except InputError as error:
            is_awaiting_answer = not ADD_FIELDS.keys().isdisjoint(error.option_names) or bool(options)
            raise
        finally:
            if job.cancel_event.is_set() or not is_awaiting_answer:
                self.uploads.remove_upload(upload.id)
            self.schedule_update()  # even after a failure, since other inputs of the upload may have been stored
        return "; ".join(map(_describe_added_input, added_inputs))

    def _update_project(self, job: Job) -> str:
        try:
            result = self.project.update(partial(_report_progress, job))
        finally:
            self._updated_revision = self.project.get_revision()
        if any(step.step == "model" for step in result.computed):
            for deployment in self.deployments.list_jobs():
                if deployment.state == "done":  # it would claim that the device uses the current model
                    self.deployments.remove_job(deployment.id)
        return ""


def _describe_added_input(added: AddedInput) -> str:
    if not added.is_new:
        return f"the project already has {added.source}"
    return f"added {added.source}: {format_list(added.survey_ids) if added.kind == 'survey' else added.description}"


def _report_progress(job: Job, progress: Progress) -> None:
    job.report_progress(progress.step, progress.fraction)


def _load_project_id(path: Path) -> str:
    with suppress(FileExistsError), path.open("x", encoding="utf-8") as stream:
        stream.write(secrets.token_hex(8))
    return path.read_text("utf-8").strip()
