"""The app's routes: who may call them, which files they reach, and that an operation takes effect once."""

import re
import ssl

import httpx2
import pytest

from spadmap.app.routes import deployment, downloads, inputs, outlines, overview, prescription, readings
from tests.support.project_app import run_app

pytestmark = pytest.mark.slow

RATES = {"cell": 4, "rates": [120, 80, 40], "fallback": 80, "unit": "kg/ha", "format": "shapefile"}


def send_operation(app, operation_id, values, project_id=None):
    """Store `values` as the reading "r1" at the plan's first point, or delete it if `values` is None."""
    reading = values and {"survey": app.project.get_survey().id, "point": 1, "values": values}
    operation = {"id": operation_id, "reading_id": "r1", "reading": reading}
    return app.client.post("app/readings", json=operation | {"project": project_id or app.workspace.project_id})


@pytest.mark.parametrize("headers", [{"Origin": "https://example.org"}, {"Sec-Fetch-Site": "cross-site"}])
def test_every_route_refuses_another_site(empty_app, headers):
    modules = (deployment, downloads, inputs, outlines, overview, prescription, readings)
    routes = [route for module in modules for route in module.build_router(empty_app.workspace).routes]
    requests = [(method, re.sub(r"\{\w+\}", "0", route.path)) for route in routes for method in route.methods]

    assert ("PUT", "/app/boundary") in requests
    for method, path in [*requests, ("POST", "/app/phone")]:
        assert empty_app.client.request(method, path, headers=headers, json={}).status_code == 403, path


def test_phone_address_is_encrypted_needs_the_secret_and_cannot_deploy(empty_app):
    assert empty_app.client.get("app/phone").json() == []
    (address,) = empty_app.client.post("app/phone").json()
    origin, key = address["url"].split("/?key=")
    assert origin.startswith("https://")
    assert empty_app.client.post("app/phone").json() == [address]

    tls_context = ssl.create_default_context()
    tls_context.check_hostname = False
    tls_context.verify_mode = ssl.CERT_NONE  # the certificate is the app's own
    with httpx2.Client(base_url=origin, verify=tls_context, trust_env=False) as phone:
        assert phone.get("app/project").status_code == 403
        assert phone.get("app/project", params={"key": key}).status_code == 200
        assert phone.post("app/deployment/key", params={"key": key}).status_code == 404


def test_no_option_can_name_a_file_outside_the_upload(ranked_app, tmp_path):
    outside_path = str(tmp_path / "outside.tif")
    add_url = f"app/uploads/{ranked_app.upload_files({'a.tif': b'II'})}/add"
    responses = [
        ranked_app.client.post(add_url, json={"white": outside_path}),
        ranked_app.client.post(add_url, json={"panel": "../*"}),
        ranked_app.client.post("app/prescription/preview", json=RATES | {"boundary": outside_path}),
        ranked_app.client.put("app/prescription", json=RATES | {"boundary": outside_path}),
        ranked_app.client.patch("app/settings", json={"plots": {"reference": outside_path}}),
        ranked_app.client.put("app/outlines/reference", params={"outline": outside_path}),
        ranked_app.client.patch("app/settings", json={"surveys": {"a": {"source": [outside_path]}}}),
    ]

    assert [response.status_code for response in responses] == [400] * len(responses)
    assert ranked_app.list_jobs() == []


def test_only_results_can_be_downloaded(ranked_app):
    for download in ranked_app.client.get("app/project").json()["downloads"]:
        response = ranked_app.client.get("app/download", params={"name": download["name"]})
        assert response.content == (ranked_app.workspace.directory / download["name"]).read_bytes()
    for name in (".app/id", "project.toml", "../farm/report.html", str(ranked_app.workspace.directory / "report.html")):
        assert ranked_app.client.get("app/download", params={"name": name}).status_code == 404
    report = ranked_app.client.get("app/download", params={"name": "report.html", "inline": True})
    assert report.headers["Content-Security-Policy"].startswith("sandbox;")


def test_incomplete_upload_is_not_added_and_a_damaged_one_is_removed(empty_app):
    upload = empty_app.client.post("app/uploads", json=[{"path": "card/a.tif", "size": 4}]).json()
    upload_url = f"app/uploads/{upload['id']}"
    assert empty_app.client.post(f"{upload_url}/add", json={}).status_code == 400

    empty_app.client.put(f"{upload_url}/files/0", content=b"junk").raise_for_status()
    empty_app.client.post(f"{upload_url}/add", json={}).raise_for_status()
    job, _ = empty_app.wait_for_jobs()

    assert job["state"] == "failed"
    assert re.match(r"card.a\.tif", job["message"])
    assert empty_app.list_uploaded_files() == []


def test_late_repeat_undoes_no_later_change_even_after_a_restart(ranked_template, tmp_path):
    with run_app(tmp_path / "farm", ranked_template) as app:
        send_operation(app, "first-phone", [41.5]).raise_for_status()
        send_operation(app, "second-phone", [45.1]).raise_for_status()
    with run_app(tmp_path / "farm") as app:
        send_operation(app, "first-phone", [41.5]).raise_for_status()
        assert [reading.values for reading in app.project.get_readings()] == [(45.1,)]

        send_operation(app, "laptop-delete", None).raise_for_status()
        send_operation(app, "second-phone", [45.1]).raise_for_status()
        assert app.project.get_readings() == []


def test_reading_is_refused_if_impossible_or_for_another_project(ranked_app):
    assert send_operation(ranked_app, "other-farm", [41.5], project_id="another").status_code == 409
    response = send_operation(ranked_app, "no-decimal-point", [415])

    assert response.status_code == 400
    assert "415" in response.json()["detail"]
    assert ranked_app.project.get_readings() == []


def test_reference_outline_sets_the_level_of_a_rule(spad_app):
    options = RATES | {"rates": None, "rule": "sufficiency", "full_rate": 120}
    columns = spad_app.client.get("viewer/zones", params={"id": spad_app.project.get_survey().id}).json()["columns"]
    _, median_id = sorted(zip(columns["mean"], columns["id"], strict=True))[len(columns["id"]) // 2]
    total_before = spad_app.client.post("app/prescription/preview", json=options).json()["total"]
    spad_app.client.put("app/outlines/reference", params={"outline": median_id}).raise_for_status()
    spad_app.wait_for_jobs()

    assert spad_app.client.post("app/prescription/preview", json=options).json()["total"] < total_before


def test_change_from_outside_the_app_is_updated(ranked_app):
    ranked_app.project.change_settings({"plan": {"count": 4}})
    ranked_app.client.get("app/project")
    ranked_app.wait_for_jobs()

    assert len(ranked_app.project.get_plan()) == 4
