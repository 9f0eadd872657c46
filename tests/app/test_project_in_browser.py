"""From an empty project to its results in the browser alone, on simulated data."""

import base64
import csv
import re
import zipfile

import numpy as np
import pyogrio.raw
import pytest
import rasterio
from playwright.sync_api import expect

from tests.support.browser import DESKTOP_VIEWPORT, PHONE_VIEWPORT, open_page, tap_position
from tests.support.in_process import ServiceThread
from tests.support.project_app import click_button, enter_reading, open_panel
from trainer.simulation.examples import write_example
from trainer.simulation.season import PALING_SPAD

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)>"
DROP_SCRIPT = """([name, content]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([Uint8Array.fromBase64(content)], name));
    document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""


def drop_file(page, name, content):
    page.evaluate(DROP_SCRIPT, [name, base64.b64encode(content).decode()])


def download_link(page, name):
    with page.expect_download() as download:
        page.get_by_role("link", name=name, exact=True).first.click()
    return download.value.path()


def read_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


def draw_polygon(page, positions):
    for corner_count, position in enumerate(positions, 1):
        tap_position(page, *position)
        expect(page.locator(".app-corner")).to_have_count(corner_count)
    click_button(page, "Finish")


def test_question_is_answered_without_a_second_upload(empty_app, season, tmp_path):
    with rasterio.open(season.surveys[0].write_mosaic(tmp_path / "labelled.tif")) as labelled:
        profile = labelled.profile
        bands = labelled.read()
    directory = tmp_path / "stitched" / "result"
    directory.mkdir(parents=True)
    with rasterio.open(directory / "mosaic.tif", "w", **profile) as unlabelled:
        unlabelled.write(bands)
    (directory / "photo.jpg").write_bytes(b"not needed")

    with open_page(empty_app.url) as page:
        expect(page.locator("#next-step")).to_contain_text("Add your first survey")
        page.set_input_files("#choose-directory", directory.parent)
        question = page.locator("[data-state=question]")
        question.get_by_label("Band order").fill("green,red")
        click_button(question, "Continue")
        expect(question).to_contain_text("“Band order” lists 2 bands")
        assert not re.search(r"--\w|\.app", question.inner_text())
        page.reload()
        question.get_by_label("Band order").fill("560,650,730,860")
        click_button(question, "Continue")

        expect(page.locator("#next-step")).to_contain_text("Take meter readings")
        assert len([url for url in page.fetched if "/files/" in url]) == 1
        assert empty_app.list_uploaded_files() == []
        assert page.faults == []


def test_scan_gets_spad_for_each_leaf(empty_app, tmp_path):
    write_example("lab", tmp_path / "example", overwrite=False)
    meter_values = [float(row["spad"]) for row in read_rows(tmp_path / "example" / "leaves.csv")]
    with open_page(empty_app.url) as page:
        page.set_input_files("#choose-directory", tmp_path / "example" / "tray")
        click_button(page, "Enter readings")
        expect(page.locator("#target-grid button")).to_have_count(24)
        page.get_by_label("Meter reading").focus()
        for value in meter_values[:12]:
            page.keyboard.type(f"{value}\n\n")
            if page.get_by_role("button", name="Yes, keep it").is_visible():
                click_button(page, "Yes, keep it")
                page.keyboard.press("Enter")
        expect(page.locator("#accuracy")).to_contain_text(re.compile(r"±[\d.]+ SPAD.*from 12 readings"))
        expect(page.locator("#legend-title")).to_have_text("SPAD")
        empty_app.wait_for_jobs()
        click_button(open_panel(page, "Leaves"), "% under 33")
        expect(page.locator("#zone-sort")).to_contain_text("leaf area that is under the threshold of 33 SPAD")
        open_panel(page, "Export")
        rows = read_rows(download_link(page, "zones.csv"))
        assert page.faults == []

    errors = np.array([float(row["mean"]) for row in rows]) - meter_values
    assert np.sqrt(np.mean(errors[12:] ** 2)) < 0.5 * np.std(meter_values)


@pytest.mark.parametrize("viewport", [DESKTOP_VIEWPORT, PHONE_VIEWPORT], ids=["desktop", "phone"])
def test_edits_are_undone_and_the_boundary_limits_the_prescription(spad_app, season, viewport):
    corners = season.positions.reshape(6, 8, 2)[[0, 0, 5, 5], [0, 4, 4, 0]]
    expected_hectares = 4 * 5 * 3.36**2 / 10_000
    with open_page(spad_app.url, viewport) as page:
        panel = open_panel(page, "Outlines")
        expect(panel).to_contain_text("48 outlines")
        tap_position(page, *season.positions[19])
        click_button(panel, "Delete")
        expect(panel).to_contain_text("47 outlines")
        click_button(panel, "Undo")
        expect(panel).to_contain_text("48 outlines")
        click_button(panel, "Add an outline")
        draw_polygon(page, corners[:3])
        expect(page.locator("#notices")).to_contain_text("The outline A1 is added")
        click_button(panel, "Undo")
        expect(page.locator("#notices")).to_contain_text("The edit is undone")
        click_button(panel, "Draw the boundary")
        draw_polygon(page, corners)
        expect(panel).to_contain_text("It has 1 area")

        panel = open_panel(page, "Rates")
        panel.get_by_label("Working width").fill("3,5")
        panel.get_by_label("Fallback rate").fill("60")
        panel.get_by_label("Full rate").fill("0")
        expect(panel.get_by_role("alert")).to_contain_text("needs a “Full rate”")
        panel.get_by_label("Method").select_option("classes")
        panel.get_by_label("Rates").fill("120 80,5 40")
        panel.get_by_label("Terminal").select_option("john-deere")
        expect(panel.locator("#rate-table")).to_contain_text("80.5")
        hectares = float(re.search(r"on ([\d.]+) ha", panel.locator("#rate-total").inner_text())[1])
        assert hectares == pytest.approx(expected_hectares, rel=0.1)
        click_button(panel, "Use these rates")
        with zipfile.ZipFile(download_link(page, "Download")) as archive:
            archive.extractall(spad_app.workspace.directory.parent / "stick")
        assert page.faults == []

    _, _, _, (rates, _) = pyogrio.raw.read(spad_app.workspace.directory.parent / "stick" / "Rx" / "rx.shp")
    assert 80.5 in set(rates) <= {120, 80.5, 40, 60}


def test_rates_follow_an_edit_of_the_reference_outline(spad_app):
    survey = spad_app.project.get_survey()
    outline_ids = spad_app.client.get("viewer/zones", params={"id": survey.id}).json()["columns"]["id"]
    planned_ids = {point.plot for point in spad_app.project.get_plan(survey.id)}
    reference_id = min(set(outline_ids) - planned_ids)  # it has no reading, so the edit leaves the map as it is
    spad_app.client.put("app/outlines/reference", params={"outline": reference_id}).raise_for_status()
    spad_app.wait_for_jobs()
    with open_page(spad_app.url) as page:
        panel = open_panel(page, "Rates")
        panel.get_by_label("Working width").fill("4")
        panel.get_by_label("Fallback rate").fill("60")
        panel.get_by_label("Full rate").fill("120")
        expect(panel.locator("#rate-total")).to_be_visible()
        spad_app.client.delete("app/outlines", params={"outline": reference_id}).raise_for_status()
        expect(panel.get_by_role("alert")).to_contain_text(reference_id)
        spad_app.client.post("app/outlines/undo").raise_for_status()
        expect(panel.locator("#rate-total")).to_be_visible()


def test_second_date_needs_five_readings_and_shows_each_trees_change(spad_app, season, tmp_path):
    later = season.surveys[1]
    with open_page(spad_app.url, PHONE_VIEWPORT) as page:
        expect(page.locator("#next-step")).to_contain_text("Set the rates")
        drop_file(page, "later.tif", later.write_mosaic(tmp_path / "later.tif").read_bytes())
        expect(page.locator("#next-step")).to_contain_text("Take a few readings")
        click_button(page, "Walk the plan")
        expect(page.locator("#target-grid button")).to_have_count(5)
        for point in spad_app.project.get_plan():
            tree_index = np.hypot(*(season.positions - (point.longitude, point.latitude)).T).argmin()
            enter_reading(page, later.meter_readings[tree_index].round(1))
        expect(page.locator("#accuracy")).to_contain_text("from 19 readings")
        spad_app.wait_for_jobs()
        expect(page.locator("#date option")).to_have_count(2)
        expect(open_panel(page, "Trees")).to_contain_text("Change")
        expect(open_panel(page, "Trees")).not_to_contain_text("Rank change")
        assert page.faults == []

    columns = spad_app.client.get("viewer/zones", params={"id": "2026-06-29"}).json()["columns"]
    paled_changes = [change for change in columns["change"] if change and change < -PALING_SPAD / 2]
    assert len(paled_changes) - columns["marked"].count("lost") <= len(season.paled_indices) <= len(paled_changes)


def test_users_text_stays_text(ranked_app, season):
    survey_id = ranked_app.project.get_survey().id
    longitude, latitude = season.positions[0]
    with open_page(ranked_app.url) as page:
        page.get_by_text("Project name").click()
        page.get_by_label("Name on the page").fill(MARKUP)
        click_button(page, "Rename")
        expect(page.locator("#header")).to_contain_text(MARKUP)
        drop_file(page, "plots.csv", f"plot,longitude,latitude,radius\n{MARKUP},{longitude},{latitude},1\n".encode())
        expect(page.locator("#notices")).to_contain_text("plots.csv")
        drop_file(page, "sheet.csv", f"tree,{MARKUP}\n1,40\n".encode())
        expect(page.locator("[data-state=question]")).to_contain_text(MARKUP)
        click_button(page, "Discard the files")
        reading = {"survey": survey_id, "plot": MARKUP, "values": [40]}
        operation = {"id": "operation", "project": ranked_app.workspace.project_id, "reading_id": MARKUP}
        ranked_app.client.post("app/readings", json=operation | {"reading": reading}).raise_for_status()
        expect(open_panel(page, "Readings").locator("li")).to_contain_text([MARKUP])

        assert page.locator("img[src=x]").count() == 0
        assert ranked_app.list_uploaded_files() == []
        assert page.faults == []


def test_model_is_deployed_once_the_device_knows_the_key(spad_app, mosquitto, tmp_path, monkeypatch):
    key_path = tmp_path / "keys" / "deploy.key"
    monkeypatch.setenv("SPADMAP_DEPLOY_KEY", str(key_path))
    broker = mosquitto()
    (tmp_path / "device").mkdir()
    with open_page(spad_app.url) as page:
        panel = open_panel(page, "Export")
        click_button(panel, "Create a signing key")
        public_key = re.search(r'"(ed25519:.+)"', panel.locator("code").inner_text())[1]
        panel.get_by_label("Broker").fill(broker.url)
        panel.get_by_label("Device name").fill("drone")
        with ServiceThread(tmp_path / "device", broker.url, model="mavic3m"):
            click_button(panel, "Deploy")
            expect(panel.locator("[data-state=failed]")).to_contain_text("Not deployed to drone")
        with ServiceThread(tmp_path / "device", broker.url, model="mavic3m", deploy={"keys": [public_key]}):
            click_button(panel, "Deploy")
            expect(panel.locator("[data-state=done]")).to_contain_text("In use on drone")

    private_key = key_path.read_bytes()
    assert not any(private_key in path.read_bytes() for path in (tmp_path / "farm").rglob("*") if path.is_file())
