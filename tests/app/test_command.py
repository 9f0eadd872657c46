"""`spadmap project open`."""

import webbrowser

import httpx2

from tests.support.commands import run_cli


def test_new_project_is_served_on_loopback_until_interrupted(tmp_path, monkeypatch):
    responses = []

    def visit_and_interrupt(url):
        responses.append(httpx2.get(f"{url}app/project", trust_env=False))
        raise KeyboardInterrupt

    monkeypatch.setattr(webbrowser, "open", visit_and_interrupt)
    run_cli("project", "open", tmp_path / "farm", "--port", "0")

    assert responses[0].url.host == "127.0.0.1"
    assert responses[0].json()["surveys"] == []
    assert (tmp_path / "farm" / "project.toml").exists()
