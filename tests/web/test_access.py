"""The access rules, the limits and the error responses, which all routes share."""

import socket
import subprocess
import sys

import pytest
from fastapi import APIRouter, Request
from fastapi.testclient import TestClient

import edge_runtime.web
from edge_runtime.core.errors import InputError
from edge_runtime.web.access import AccessPolicy, is_loopback
from edge_runtime.web.middleware import DEFAULT_BODY_LIMIT_BYTES
from edge_runtime.web.server import PageExtension, build_application, serve_application
from tests.support.commands import run_cli_expecting_error
from tests.support.map_sources import MemorySource

SECRET = "s" * 22
OWN_ORIGIN = "http://localhost:8080"


def make_client(secret=None):
    """Return a client of an application with extra routes. `client.bodies` lists what was posted to them."""
    router = APIRouter()
    bodies = []

    @router.post("/note")
    @router.post("/upload")
    async def store_body(request: Request):
        bodies.append(await request.body())

    @router.get("/raise/{name}")
    def raise_error(name: str):
        raise {"key": KeyError, "value": ValueError, "input": InputError}[name]("the cause")

    extension = PageExtension(routers=[router], body_limits={"/upload": 2 * DEFAULT_BODY_LIMIT_BYTES})
    client = TestClient(build_application(MemorySource(), AccessPolicy(secret), extension), base_url=OWN_ORIGIN)
    client.bodies = bodies
    return client


@pytest.mark.parametrize(
    ("host", "expected"),
    [("127.0.0.1", True), ("localhost", True), ("0.0.0.0", False), ("", False), ("office.example", False)],
)
def test_only_loopback_needs_no_secret(tmp_path, host, expected):
    assert is_loopback(host) == expected
    assert (AccessPolicy.for_host(host, tmp_path, use_tls=False).secret is None) == expected
    assert AccessPolicy.for_host(host, tmp_path, requires_secret=True, use_tls=False).secret


@pytest.mark.parametrize(
    ("host", "expected_status"),
    [("localhost", 200), ("127.0.0.1:80", 200), ("[::1]:80", 200), ("localhost.example", 403), ("[", 403), ("", 403)],
)
def test_host_header_must_be_an_address_without_a_secret(host, expected_status):
    assert make_client().get("/viewer/state", headers={"Host": host}).status_code == expected_status


@pytest.mark.parametrize("path", ["/", "/viewer/state", "/viewer/download", "/raise/key", "/unknown"])
@pytest.mark.parametrize("key", [None, "", "é", SECRET[:-1]])
def test_secret_is_required(path, key):
    response = make_client(SECRET).get(path, params=None if key is None else {"key": key})
    assert response.status_code == 403
    assert "whole address" in response.json()["detail"]


def test_secret_is_accepted_in_query_or_as_bearer_token_under_any_host_name():
    client = make_client(SECRET)
    assert client.get("/viewer/state", params={"key": SECRET}, headers={"Host": "office.example"}).status_code == 200
    assert client.get("/viewer/state", headers={"Authorization": f"Bearer {SECRET}"}).status_code == 200
    assert client.get("/viewer/state", headers={"Authorization": "Bearer wrong"}).status_code == 403
    assert client.post("/note").status_code == 403
    assert client.bodies == []


def test_static_files_need_no_secret_and_give_no_other_file():
    client = make_client(SECRET)
    for path in ("/static/viewer/main.js", "/static/vendor/index.js"):
        assert client.get(path).headers["Content-Type"].startswith("text/javascript")
    for path in ("/static/viewer/%2e%2e/access.py", "/static/%2e%2e/viewer/state", "/static/viewer/%00"):
        assert client.get(path).status_code == 404


@pytest.mark.parametrize(
    ("headers", "is_allowed"),
    [
        ({}, True),
        ({"Origin": OWN_ORIGIN}, True),
        ({"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"}, True),
        ({"Origin": "http://localhost:3000"}, False),
        ({"Origin": "null"}, False),
        ({"Sec-Fetch-Site": "same-site"}, False),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, False),
    ],
)
def test_requests_from_other_sites_are_refused(headers, is_allowed):
    client = make_client()
    expected_status = 200 if is_allowed else 403
    assert client.get("/viewer/state", headers=headers).status_code == expected_status
    assert client.post("/note", content=b"x", headers=headers).status_code == expected_status
    assert bool(client.bodies) == is_allowed


def test_other_site_may_link_to_page_but_not_embed_it():
    client = make_client()
    response = client.get("/", headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"})
    assert response.status_code == 200
    assert "default-src 'self'" in response.headers["Content-Security-Policy"]
    assert "unsafe" not in response.headers["Content-Security-Policy"]
    assert client.get("/", headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "iframe"}).status_code == 403


def test_request_body_is_limited_by_path():
    client = make_client()
    body = bytes(DEFAULT_BODY_LIMIT_BYTES + 1)
    assert client.post("/note", content=body).status_code == 413
    assert client.post("/note", content=iter([body])).status_code == 413  # without Content-Length
    assert client.post("/upload", content=2 * body).status_code == 413
    assert client.post("/upload", content=body).status_code == 200
    assert client.bodies == [body]


@pytest.mark.parametrize("name", ["key", "value"])
def test_unexpected_error_is_logged_without_secret_and_gives_status_500(caplog, monkeypatch, name):
    monkeypatch.setattr("edge_runtime.web.middleware.log.handlers", [caplog.handler])
    response = make_client(SECRET).get(f"/raise/{name}", params={"key": SECRET})
    assert response.status_code == 500
    assert "the cause" not in response.text
    record = next(record for record in caplog.records if record.exc_info)
    assert record.getMessage() == f"GET '/raise/{name}' failed"


def test_input_error_gives_its_message():
    response = make_client().get("/raise/input")
    assert response.status_code == 400
    assert response.json() == {"detail": "the cause"}


def test_port_in_use_is_an_input_error():
    application = build_application(MemorySource(), AccessPolicy())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with (
            pytest.raises(InputError, match=f"cannot serve on 127.0.0.1:{port}"),
            serve_application(application, "127.0.0.1", port, AccessPolicy()),
        ):
            pytest.fail("the server started")


def test_plain_install_is_told_which_extra_to_install(tmp_path, monkeypatch):
    monkeypatch.setattr(edge_runtime.web, "find_spec", lambda name: name != "fastapi")
    message = run_cli_expecting_error("subscribe", "mqtt://127.0.0.1:1", out=tmp_path / "received", serve=0)
    assert "needs fastapi" in message
    assert "spadmap[app]" in message


@pytest.mark.slow
def test_web_libraries_load_only_with_server_and_nicegui_never():
    script = """
import sys
import edge_runtime.cli.subscribe, edge_runtime.receiver.receiver, edge_runtime.web.source
assert not {"fastapi", "ifaddr", "segno", "starlette", "uvicorn"} & sys.modules.keys()
from edge_runtime.web.server import AccessPolicy, build_application
build_application(None, AccessPolicy())
assert "nicegui" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
