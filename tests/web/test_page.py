"""The viewer in a real browser, on maps of known values."""

import re
from itertools import combinations

import numpy as np
import pytest
import shapely
from playwright.sync_api import expect

from edge_runtime.render.drawing import ColourScale
from edge_runtime.web.server import PageExtension
from tests.support.browser import (
    DESKTOP_VIEWPORT,
    LANDSCAPE_VIEWPORT,
    PHONE_VIEWPORT,
    create_page,
    evaluate_in_viewer,
    get_screen_point,
    get_view,
    open_browser,
    read_screen_colour,
    record_canvas_texts,
    tap_position,
)
from tests.support.builders import write_raster
from tests.support.map_sources import MemorySource, serve_source
from tests.support.processes import wait_until
from tests.support.tree_maps import get_tree_position, make_tree_grid, make_tree_table, write_tree_map

pytestmark = pytest.mark.slow
expect.set_options(timeout=120_000)

MARKUP = "<img src=x onerror=alert(1)>"
EARLIER_SPAD = 40 + np.arange(120.0).reshape(10, 12) / 10
LATER_SPAD = EARLIER_SPAD + 1
DARK_TREE = (6, 6)
YELLOW_TREE = (4, 5)
LATER_SPAD[YELLOW_TREE] = 31
LATER_SPAD[1, 1] = 12  # paler than the readings
LATER_SPAD[8, 2] = np.nan
GRID = make_tree_grid(LATER_SPAD.shape)
DARK_POSITION = get_tree_position(GRID, *DARK_TREE)
YELLOW_POSITION = get_tree_position(GRID, *YELLOW_TREE)
BESIDE_YELLOW_LABEL = get_tree_position(GRID, 4.2, 5)
VIEWPORTS = {"desktop": DESKTOP_VIEWPORT, "portrait": PHONE_VIEWPORT, "landscape": LANDSCAPE_VIEWPORT}


@pytest.fixture(scope="module")
def browser():
    with open_browser() as browser:
        yield browser


@pytest.fixture
def source(tmp_path):
    """Return a source with two dates of an orchard, of which the later has a picture of the ground."""
    red_soil = np.tile(np.array([0.02, 0.05, 0.2], np.float32)[:, None, None], (1, *GRID.shape))
    ground_path = write_raster(tmp_path / "r.tif", red_soil, ["blue", "green", "red"], transform=GRID.transform)
    earlier_map = write_tree_map(tmp_path / "earlier.tif", EARLIER_SPAD, day=1)
    later_map = write_tree_map(tmp_path / "later.tif", LATER_SPAD)
    later_table = make_tree_table(GRID, LATER_SPAD, EARLIER_SPAD)
    source = MemorySource()
    source.add_map("earlier", earlier_map, make_tree_table(GRID, EARLIER_SPAD), title="Orchard", series="orchard")
    source.add_map("later", later_map, later_table, title="Orchard", series="orchard", ground_path=ground_path)
    return source


@pytest.fixture
def open_viewer(browser, source):
    """Yield a function that opens the page. Afterwards, no page may have failed or contacted another origin."""
    pages = []
    with serve_source(source) as url:

        def open_loaded_page(viewport=DESKTOP_VIEWPORT, **options):
            pages.append(create_page(browser, url, viewport, timezone_id="UTC", **options))
            expect(pages[-1].locator("#legend")).to_be_visible()
            return pages[-1]

        yield open_loaded_page
        for page in pages:
            page.close()
            assert page.faults == []
            assert all(address.startswith(url) for address in page.fetched)


def wait_for_colour(page, position, is_expected):
    wait_until(lambda: is_expected(read_screen_colour(page, *get_screen_point(page, *position))))


def wait_for_estimate_colour(page, position, spad):
    legend = evaluate_in_viewer(page, "({ state }) => state.map.legend")
    expected = ColourScale(legend["low"], legend["high"]).get_colour(spad)
    wait_for_colour(page, position, lambda colour: colour == pytest.approx(expected, abs=2))


def read_table_column(page, number):
    return page.locator(f"#zone-table td:nth-child({number})").all_inner_texts()


def zoom_in(page):
    zoom = get_view(page)[2]
    page.click("#zoom-in")
    wait_until(lambda: get_view(page)[2] > zoom + 0.9)
    expect(page.locator(".leaflet-zoom-anim")).to_have_count(0)


def test_table_lists_worst_first_and_sorts_and_searches(open_viewer):
    page = open_viewer()
    page.get_by_role("tab", name="Trees").click()
    expect(page.locator("#zone-count")).to_have_text("120 trees")
    assert read_table_column(page, 1)[:4] == ["R9-3", "R2-2", "R5-6", "R1-1"]
    assert read_table_column(page, 2)[:4] == ["no plants", "under 25.0", "31.0 ± 3.0", "41.0 ± 3.0"]
    assert read_table_column(page, 3)[:4] == ["lost plants", "fell", "\N{MINUS SIGN}14.3", "+1.0"]
    assert len(read_table_column(page, 1)) < 40
    page.click("th >> text=SPAD")
    assert read_table_column(page, 1)[0] == "R10-12"
    page.click("th >> text=Tree")
    assert read_table_column(page, 1)[8:11] == ["R1-9", "R1-10", "R1-11"]
    page.fill("#zone-search", "r10-1")
    assert read_table_column(page, 1) == ["R10-1", "R10-10", "R10-11", "R10-12"]


@pytest.mark.parametrize("viewport", VIEWPORTS.values(), ids=VIEWPORTS)
def test_table_and_outlines_are_linked_both_ways(open_viewer, viewport):
    page = open_viewer(viewport)
    page.get_by_role("tab", name="Trees").click()
    tap_position(page, *DARK_POSITION)
    expect(page.locator("tr[aria-selected=true]")).to_contain_text("R7-7")
    expect(page.locator("tr[aria-selected=true]")).to_be_in_viewport()
    page.fill("#zone-search", "R5-6")
    page.click("td >> text=R5-6")
    expect(page.locator("#zone-name")).to_have_text("Tree R5-6")
    x, y = get_screen_point(page, *YELLOW_POSITION)
    box = page.locator(".selected-zone").bounding_box()
    assert [box["x"] + box["width"] / 2, box["y"] + box["height"] / 2] == pytest.approx([x, y], abs=2)
    assert page.evaluate("([x, y]) => Boolean(document.elementFromPoint(x, y).closest('#map'))", [x, y])


@pytest.mark.parametrize("viewport", VIEWPORTS.values(), ids=VIEWPORTS)
def test_map_is_large_and_its_controls_do_not_overlap(open_viewer, viewport):
    page = open_viewer(viewport)
    tap_position(page, *YELLOW_POSITION)
    expect(page.locator("#value")).to_contain_text("31.0")
    assert page.locator("#map").bounding_box()["height"] > 0.8 * viewport["height"]
    for tab_name in ("", "Trees"):
        if tab_name:
            page.get_by_role("tab", name=tab_name).click()
        controls = page.locator(":is(#dates, #tools button, #legend, #readout, #scale, #sheet):visible").all()
        boxes = [control.bounding_box() for control in controls]
        shapes = [shapely.box(box["x"], box["y"], box["x"] + box["width"], box["y"] + box["height"]) for box in boxes]
        assert all(first.intersection(second).area < 1 for first, second in combinations(shapes, 2))
        assert shapely.box(-1, -1, viewport["width"] + 1, viewport["height"] + 1).contains(shapes).all()
    buttons = page.locator("button:visible").all()
    assert min(min(box["width"], box["height"]) for box in (button.bounding_box() for button in buttons)) >= 44


def test_value_that_cannot_be_read_is_not_replaced_by_previous_one(open_viewer):
    page = open_viewer(PHONE_VIEWPORT)
    tap_position(page, *DARK_POSITION)
    expect(page.locator("#value")).to_have_text("Here: 48.8 ± 3.0 SPAD")
    page.context.set_offline(True)
    expect(page.locator("#statuses")).to_contain_text("does not answer")
    tap_position(page, *YELLOW_POSITION)
    expect(page.locator("#value")).to_contain_text("could not be read")
    expect(page.locator("#zone-value")).to_have_text("31.0 ± 3.0 SPAD")
    page.context.set_offline(False)
    expect(page.locator("#value")).to_have_text("Here: 31.0 ± 3.0 SPAD")
    expect(page.locator("#statuses")).not_to_contain_text("does not answer")


def test_failed_tiles_are_reported_and_fetched_again(open_viewer):
    page = open_viewer()
    page.route("**/viewer/tile?*", lambda route: route.abort())
    page.reload()
    expect(page.locator("#notices")).to_contain_text("could not be loaded")
    page.unroute_all()
    expect(page.locator("#notices")).to_be_empty()
    wait_for_estimate_colour(page, DARK_POSITION, LATER_SPAD[DARK_TREE])


def test_zoom_out_of_reach_enlarges_loaded_tiles_and_keeps_date(open_viewer):
    page = open_viewer()
    wait_for_estimate_colour(page, YELLOW_POSITION, 31)
    expect(page.locator(".leaflet-tile:not(.leaflet-tile-loaded)")).to_have_count(0)
    page.context.set_offline(True)
    evaluate_in_viewer(page, "({ map }) => { map.setZoom(map.getZoom() - 1, { animate: false }); }")
    evaluate_in_viewer(page, "({ map }) => { map.setZoom(map.getZoom() + 2, { animate: false }); }")
    wait_for_estimate_colour(page, BESIDE_YELLOW_LABEL, 31)
    page.select_option("#date", "earlier")
    expect(page.locator("#notices")).to_contain_text("The map could not be loaded")
    expect(page.locator("#date")).to_have_value("later")


def test_new_map_is_followed_only_until_user_examines_one(open_viewer, source, tmp_path):
    page = open_viewer()
    source.add_map("second", write_tree_map(tmp_path / "second.tif", LATER_SPAD), make_tree_table(GRID, LATER_SPAD))
    expect(page.locator("#title")).to_have_text("second")
    zoom_in(page)
    tap_position(page, *YELLOW_POSITION)
    view = get_view(page)
    mark_box = page.locator(".mark").bounding_box()
    source.add_map("third", write_tree_map(tmp_path / "third.tif", EARLIER_SPAD), group="other drone")
    expect(page.locator("#notices")).to_contain_text("A new map has arrived")
    expect(page.locator("#title")).to_have_text("second")
    assert get_view(page) == view

    expect(page).to_have_url(re.compile("mark="))
    page.reload()
    expect(page.locator("#value")).to_have_text("Here: 31.0 ± 3.0 SPAD")
    expect(page.locator("#title")).to_have_text("second")
    assert page.locator(".mark").bounding_box() == pytest.approx(mark_box, abs=1.5)
    assert get_view(page)[2] == pytest.approx(view[2], abs=0.001)

    source.add_map("fourth", write_tree_map(tmp_path / "fourth.tif", EARLIER_SPAD))
    page.get_by_role("button", name="Show", exact=True).click()
    expect(page.locator("#title")).to_have_text("fourth")
    expect(page.locator("#readout")).to_be_hidden()


def test_other_date_keeps_view_and_selection(open_viewer):
    page = open_viewer()
    zoom_in(page)
    tap_position(page, *YELLOW_POSITION)
    expect(page.locator("#zone-change")).to_have_text("Change: \N{MINUS SIGN}14.3")
    view = get_view(page)
    page.click("#previous-date")
    expect(page.locator("#subtitle")).to_have_text("farm · 1 Jun 2026, 12:00")
    expect(page.locator("#value")).to_have_text("Here: 45.3 ± 3.0 SPAD")
    expect(page.locator("#zone-value")).to_have_text("45.3 ± 3.0 SPAD")
    expect(page.locator("#zone-change")).to_be_hidden()
    assert get_view(page) == view
    page.click("#close-readout")
    wait_for_estimate_colour(page, BESIDE_YELLOW_LABEL, EARLIER_SPAD[YELLOW_TREE])


def test_layers_show_ground_change_and_labels(open_viewer):
    page = open_viewer()
    record_canvas_texts(page)
    expect(page.locator("#fallen li")).to_have_count(3)
    zoom_in(page)
    assert "R5-6" in page.evaluate("drawnTexts")
    page.click("#layers-button")
    page.uncheck("#show-labels")
    page.click("text=Colour the map by change")
    expect(page.locator("#legend-title")).to_have_text("change in SPAD")
    wait_for_colour(page, YELLOW_POSITION, lambda colour: colour == (5, 60, 120))
    page.select_option("#colouring", "pixels")
    wait_for_estimate_colour(page, YELLOW_POSITION, 31)
    page.fill("#opacity", "0")
    wait_for_colour(page, YELLOW_POSITION, lambda colour: colour[2] > 2 * colour[1] > 2 * colour[0])


def test_me_gives_distance_and_direction_and_scale_bar_is_true(open_viewer):
    longitude, latitude = get_tree_position(GRID, 9, 0)
    geolocation = {"longitude": longitude, "latitude": latitude}
    page = open_viewer(PHONE_VIEWPORT, geolocation=geolocation, permissions=["geolocation"])
    page.click("#locate")
    expect(page.locator(".user-position")).to_be_visible()
    tap_position(page, *YELLOW_POSITION)
    expect(page.locator("#bearing")).to_have_text("28 m north-east of you")
    pixels_per_metre = (
        np.hypot(*np.subtract(*(get_screen_point(page, *get_tree_position(GRID, 0, column)) for column in (0, 10))))
        / 40
    )
    metres = float(page.inner_text("#scale").removesuffix(" m"))
    assert page.locator("#scale").bounding_box()["width"] == pytest.approx(metres * pixels_per_metre, abs=1)


def test_keyboard_reads_map_and_steps_through_table(open_viewer):
    page = open_viewer()
    page.locator("#map").press("Enter")
    expect(page.locator("#coordinates")).to_be_visible()
    page.locator("#map").press("Escape")
    expect(page.locator("#readout")).to_be_hidden()
    page.get_by_role("tab", name="Overview").press("ArrowRight")
    for key, expected_id in (("ArrowDown", "R9-3"), ("ArrowDown", "R2-2"), ("End", "R10-12")):
        page.locator("#zone-table").press(key)
        expect(page.locator("#zone-name")).to_have_text(f"Tree {expected_id}")
        expect(page.locator("tr[aria-selected=true]")).to_be_in_viewport()


def test_users_text_stays_text_and_unfit_map_promises_no_interval(open_viewer, source, tmp_path):
    fields = {"source": MARKUP, "unit": MARKUP, "calibration": MARKUP, "notes": (MARKUP,), "verdict": "unfit"}
    map_file = write_tree_map(tmp_path / "m.tif", LATER_SPAD, **fields)
    table = make_tree_table(GRID, LATER_SPAD)
    table = table._replace(rows=[row | {"id": MARKUP, "note": MARKUP} for row in table.rows])
    source.add_map(MARKUP, map_file, table, group=MARKUP, downloads={MARKUP: map_file.path})
    page = open_viewer()
    tap_position(page, *YELLOW_POSITION)
    expect(page.locator("#value")).to_have_text(f"Here: 31.0 {MARKUP}")
    expect(page.locator("#verdict")).to_contain_text("Do not act on this map")
    for tab_name in ("Trees", "Maps"):
        page.get_by_role("tab", name=tab_name).click()
        expect(page.get_by_role("tabpanel")).to_contain_text(MARKUP)
    assert page.locator("img").count() == 0


def test_extension_adds_panel_before_any_map_exists(browser, tmp_path):
    (tmp_path / "extra.js").write_text(
        """
        import { L, addPanel, createElement, on, showPanel } from "../viewer/api.js";
        const panel = addPanel({ id: "extra", title: "Extra", order: 5 });
        showPanel("extra");
        on("map", (map) => panel.append(createElement("p", {}, `map ${map.id}`)));
        panel.append(createElement("p", {}, `drawing ${typeof L.polygon}`));
        """,
        "utf-8",
    )
    source = MemorySource()
    with serve_source(source, extension=PageExtension(static_directory=tmp_path, modules=["extra.js"])) as url:
        page = create_page(browser, url, PHONE_VIEWPORT)
        expect(page.get_by_role("tabpanel")).to_have_text("drawing function")
        expect(page.locator("#title")).to_have_text("Test farm")
        expect(page.locator("#placeholder")).to_be_visible()
        source.add_map("first", write_tree_map(tmp_path / "m.tif", EARLIER_SPAD))
        expect(page.get_by_role("tabpanel")).to_contain_text("map first")
        expect(page.locator("#placeholder")).to_be_hidden()
        assert page.faults == []
        page.close()
