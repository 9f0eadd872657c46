"""Converts the progress of steps, and of the library's loops within them, to one rising fraction."""

from spadmap.project.results import Progress, ProgressCallback

_LOOP_FRACTION = 0.5  # of what remains of a step, for each of its loops; their number is not known in advance


class ProgressReporter:
    """Calls `on_progress`, if given. `callback_error` is the exception by which that callback cancelled the work."""

    def __init__(self, on_progress: ProgressCallback | None) -> None:
        self._on_progress = on_progress
        self.has_listener = on_progress is not None
        self.callback_error: Exception | None = None
        self._progress: Progress | None = None
        self._loop_start = 0.0
        self._step_end = 0.0

    def start_step(self, name: str, survey_id: str | None, done_count: int, total_count: int) -> None:
        """Report the start of a step, before which `done_count` of `total_count` steps are done."""
        fraction = max(done_count / total_count, self._progress.fraction if self._progress else 0)
        self._step_end = max((done_count + 1) / total_count, fraction)
        self._report(Progress(name, survey_id, fraction))

    def report_items(self, _label: str, done_count: int, total_count: int) -> None:
        """Report the progress of a loop within the current step. This is a `ProgressListener`."""
        if not (progress := self._progress):
            return
        if done_count == 1:
            self._loop_start = progress.fraction
        loop_span = _LOOP_FRACTION * (self._step_end - self._loop_start)
        fraction = self._loop_start + loop_span * min(done_count / max(total_count, 1), 1)
        self._report(Progress(progress.step, progress.survey_id, max(fraction, progress.fraction)))

    def finish(self) -> None:
        """Report the fraction 1, if any step was started."""
        if self._progress:
            self._report(Progress(self._progress.step, self._progress.survey_id, 1.0))

    def _report(self, progress: Progress) -> None:
        self._progress = progress
        if self._on_progress:
            try:
                self._on_progress(progress)
            except Exception as error:
                self.callback_error = error
                raise
