"""The current errors of a long-running process, for its log and its status message."""

import logging

from edge_runtime.core.formatting import escape_surrogates

log = logging.getLogger(__name__)
_MAX_MESSAGE_LENGTH = 300


class ErrorRegistry:
    """Stores one message per key, and logs it only when it changes. With `quiet`, nothing is logged."""

    def __init__(self, *, quiet: bool = False) -> None:
        self._quiet = quiet
        self._message_by_key: dict[str, str] = {}

    def report_error(self, key: str, error: object) -> None:
        """Store `error` under `key`, and log it unless the same message is already stored."""
        message = escape_surrogates(error)[:_MAX_MESSAGE_LENGTH]
        if message not in self.messages and not self._quiet:
            log.warning("%s", message)
        self._message_by_key[key] = message

    def clear_error(self, key: str) -> None:
        """Remove the error of `key`, and log that unless another key has the same message."""
        message = self._message_by_key.pop(key, None)
        if message and message not in self.messages and not self._quiet:
            log.info("no longer: %s", message)

    def update_error(self, key: str, error: object) -> None:
        """Report `error` under `key`, or clear `key` if `error` is empty or None."""
        if error:
            self.report_error(key, error)
        else:
            self.clear_error(key)

    @property
    def messages(self) -> tuple[str, ...]:
        """The distinct messages of the current errors."""
        return tuple(dict.fromkeys(self._message_by_key.copy().values()))
