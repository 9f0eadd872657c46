"""A project's app on loopback, and the steps that a user takes in it."""

import shutil
from contextlib import contextmanager

import httpx2
from playwright.sync_api import expect

from spadmap.app.server import AppServer
from tests.support.processes import TIMEOUT_SECONDS, wait_until

expect.set_options(timeout=TIMEOUT_SECONDS * 1000)


class RunningApp:
    """`client` sends requests to the app at `url`, and `project` reads what it has stored."""

    def __init__(self, server, url, client):
        self.server = server
        self.url = url
        self.client = client
        self.workspace = server.workspace
        self.project = server.workspace.project

    def wait_for_jobs(self):
        """Wait until no job is active, and return the jobs as the page gets them."""
        wait_until(lambda: not any(job["state"] in ("queued", "running") for job in self.list_jobs()))
        return self.list_jobs()

    def list_jobs(self):
        return self.client.get("app/jobs").json()

    def upload_files(self, contents):
        """Send `contents`, which maps relative paths to bytes, and return the upload's id."""
        declaration = [{"path": path, "size": len(content)} for path, content in contents.items()]
        upload = self.client.post("app/uploads", json=declaration).raise_for_status().json()
        for index in upload["indices"]:
            content = list(contents.values())[index]
            self.client.put(f"app/uploads/{upload['id']}/files/{index}", content=content).raise_for_status()
        return upload["id"]

    def list_uploaded_files(self):
        return [path for path in self.workspace.state_directory.glob("uploads/*/**/*") if path.is_file()]


@contextmanager
def run_app(directory, template_directory=None):
    """Yield a `RunningApp` for the project `directory`, which starts as a copy of `template_directory`, if given."""
    if template_directory:
        shutil.copytree(template_directory, directory)
    with AppServer(directory, phone_host="127.0.0.1") as server:
        (url,) = server.listen("127.0.0.1", 0).urls
        with httpx2.Client(base_url=url, timeout=TIMEOUT_SECONDS, trust_env=False) as client:
            yield RunningApp(server, url, client)


def open_panel(page, title):
    """Show the panel `title`, and return it. A click on the tab of the open panel would close it on a phone."""
    page.wait_for_selector("#panel-project .app-disclosure input", state="attached")  # the project has been loaded
    panel = page.get_by_role("tabpanel", name=title)
    if not panel.is_visible():
        page.get_by_role("tab", name=title).click()
    return panel


def click_button(container, name):
    container.get_by_role("button", name=name, exact=True).click()


def enter_reading(page, *values):
    """Type `values` for the current plant, and save them."""
    for index, value in enumerate(values, 1):
        page.get_by_label("Meter reading").fill(str(value))
        click_button(page, "Save" if index == len(values) else "Add this value")
