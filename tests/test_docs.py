"""Runs the manual's commands and Python examples as written, and checks its links."""

import re
import runpy
import shlex
from collections import Counter

import numpy as np
import pytest

from edge_runtime.core.geodesy import METRES_PER_DEGREE
from edge_runtime.deployment.keys import KEY_VARIABLE
from tests.support.builders import get_float_column, read_rows, write_rows
from tests.support.cameras import (
    CaptureSpec,
    compute_ground_reflectance,
    make_flight_line,
    make_panel_capture_spec,
    write_dji_capture,
)
from tests.support.commands import run_cli
from tests.support.fields import convert_to_degrees
from tests.support.in_process import run_service
from tests.support.processes import CLI_COMMAND, REPOSITORY_ROOT, Process
from tests.support.spectra import encode_sed

# Later pages use the files of earlier ones.
PAGES = [
    "drone",
    "lab",
    "project",
    "python",
    "estimators",
    "starters",
    "inputs",
    "maps",
    "zones",
    "field",
    "samples",
    "studies",
    "service",
    "fleet",
    "receiver",
    "mqtt",
]


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def read_commands(page):
    """Return the argv of each spadmap command in the shell blocks of `page`."""
    lines = [
        line for block in read_code_blocks(page, "sh") for line in block.splitlines() if line.startswith("spadmap")
    ]
    return [shlex.split(line, comments=True) for line in lines]


def write_user_files(directory, url):
    """Write the input files that the manual expects its reader to have."""
    for capture_spec in (make_panel_capture_spec(), *make_flight_line(3)):
        write_dji_capture(directory / "flight", capture_spec)
    write_rows(
        directory / "corners.csv",
        ["longitude", "latitude"],
        convert_to_degrees([3, 57, 57, 3], [3, 3, 37, 37]).tolist(),
    )
    write_rows(directory / "design.csv", ["plot", "treatment"], enumerate(["N120", "N0", "N60"] * 2, 1))
    (directory / "spectra").mkdir()
    (directory / "spectra/leaf1.sed").write_bytes(encode_sed(40))
    write_rows(directory / "spectra-readings.csv", ["file", "spad"], [("leaf1", 40)])
    profile = (REPOSITORY_ROOT / "firmware_configs/mavic3m.toml").read_text("utf-8").replace("mqtt://localhost", url)
    (directory / "profile.toml").write_text(
        profile.replace("/var/lib/spadmap", "state").replace("/media/card/DCIM", "flight")
    )


def write_planned_readings(directory):
    """Fill in the sampling plan with simulated readings, as the reader would in the field."""
    rows = read_rows(directory / "flight-plan.csv")
    latitude, longitude = CaptureSpec(east=0, north=0).position
    north = (get_float_column(rows, "latitude") - latitude) * METRES_PER_DEGREE
    east = (get_float_column(rows, "longitude") - longitude) * METRES_PER_DEGREE * np.cos(np.radians(latitude))
    nir = compute_ground_reflectance(860, east[None], north[None])
    red_edge = compute_ground_reflectance(730, east[None], north[None])
    (spad,) = 60 * nir / red_edge - 45
    filled_rows = [(row | {"spad": value}).values() for row, value in zip(rows, spad, strict=True)]
    write_rows(directory / "flight-readings.csv", list(rows[0]), filled_rows)


def run_manual_command(arguments, directory):
    if arguments[0] == "subscribe":
        run_cli(*["0" if argument == "8080" else argument for argument in arguments], timeout=1)
    elif arguments[0] == "deploy" and "--mqtt" in arguments:
        profile = (directory / "profile.toml").read_text("utf-8") + run_cli("deploy", show_key=True).stdout
        (directory / "fleet.toml").write_text(profile, "utf-8")
        with run_service(directory / "fleet.toml"):
            run_cli(*arguments)
    elif arguments[0] == "run" and "--check" not in arguments:
        with Process([*CLI_COMMAND, "run", directory / arguments[1]], directory / "service.log") as service:
            service.wait_for_log(": map 1,")
    else:
        run_cli(*arguments)
    if "flight-plan.csv" in arguments:
        write_planned_readings(directory)


@pytest.mark.slow
def test_manual_commands_and_examples_run(tmp_path, monkeypatch, mosquitto):
    url = mosquitto().url
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(KEY_VARIABLE, str(tmp_path / "deploy.key"))
    write_user_files(tmp_path, url)
    for page in (REPOSITORY_ROOT / "docs" / f"{name}.md" for name in PAGES):
        for _, *arguments in read_commands(page):
            if "--out" in arguments and arguments[0] != "subscribe" and page.stem not in PAGES[:2]:
                arguments.append("--overwrite")
            run_manual_command([argument.replace("mqtt://localhost", url) for argument in arguments], tmp_path)
        (tmp_path / "example.py").write_text("\n".join(read_code_blocks(page, "python")), "utf-8")
        namespace = runpy.run_path(str(tmp_path / "example.py"))
        if page.stem == "python":
            assert np.nanmean(namespace["planes"][0]) == pytest.approx(namespace["result"].summary.mean, abs=0.2)
        if page.stem == "estimators":
            assert {7, 30} <= set(namespace["pipeline"][0].get_support(indices=True))
    for name in ("zones.png", "rx/rx.shp", "leaf-spad.leaves.csv", "study/report.html"):
        assert (tmp_path / name).exists(), name


@pytest.mark.slow
def test_readme_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    *commands, (_, *open_arguments, project_name) = read_commands(REPOSITORY_ROOT / "README.md")
    for _, *arguments in commands:
        run_cli(*arguments)
    open_command = [*CLI_COMMAND, *open_arguments, tmp_path / project_name, "--port", "0", "--no-browser"]
    with Process(open_command, tmp_path / "app.log") as app:
        app.wait_for_log("http://127.0.0.1:")
    marks = Counter(row["marked"] for row in read_rows(tmp_path / "orchard/surveys/2026-06-29/zones.csv"))
    assert marks == {"": 185, "fell": 6, "lost": 1}


def list_all_pages():
    return [REPOSITORY_ROOT / "README.md", *(REPOSITORY_ROOT / "docs").glob("*.md")]


def read_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_pages_with_commands_are_all_run():
    for page in list_all_pages():
        assert page.stem in (*PAGES, "README") or not read_commands(page), page


def test_links_resolve():
    for page in list_all_pages():
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            linked_path = page.parent / target if target else page
            assert linked_path.exists(), (page, target)
            if anchor:
                assert anchor in read_anchors(linked_path), (page, anchor)
