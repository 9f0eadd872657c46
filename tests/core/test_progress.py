"""Progress reports to a listener."""

from edge_runtime.core.progress import redirect_progress, track_progress


def test_listener_gets_each_count_only_within_its_block():
    reports = []
    with redirect_progress(lambda *report: reports.append(report)):
        assert list(track_progress("ab", 2, "mapping")) == ["a", "b"]
    list(track_progress("c", 1, "mapping"))

    assert reports == [("mapping", 1, 2), ("mapping", 2, 2)]
