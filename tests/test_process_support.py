import sys

import pytest

from tests.support.processes import Process, wait_until


def test_timeout_shows_the_condition_and_the_process_log(tmp_path):
    with Process([sys.executable, "-c", "print(6 * 7, 'maps')"], tmp_path / "child.log") as process:
        process.wait_for_log("maps")
        with pytest.raises(AssertionError, match=r"(?s)waiting for .*absent\.tif.*child\.log.*42 maps"):
            wait_until(lambda: (tmp_path / "absent.tif").exists(), 0)
