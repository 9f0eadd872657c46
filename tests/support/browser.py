"""Chromium under Playwright, with its background networking disabled."""

from contextlib import contextmanager

import cv2
import numpy as np
from playwright.sync_api import sync_playwright

from tests.support.processes import require_program

PHONE_VIEWPORT = {"width": 390, "height": 844}
LANDSCAPE_VIEWPORT = {"width": 844, "height": 390}
DESKTOP_VIEWPORT = {"width": 1280, "height": 800}
_OFFLINE_ARGUMENTS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@contextmanager
def open_browser():
    """Yield a browser, in which several tests can open their pages."""
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=require_program("chromium"), args=_OFFLINE_ARGUMENTS)


def create_page(browser, url, viewport=DESKTOP_VIEWPORT, **page_options):
    """Return a page at `url`. `page.fetched` lists the URLs that it requested, and `page.faults` its script errors."""
    has_touch = viewport in (PHONE_VIEWPORT, LANDSCAPE_VIEWPORT)
    page = browser.new_page(viewport=viewport, has_touch=has_touch, **page_options)
    page.fetched = []
    page.faults = []
    page.on("request", lambda request: page.fetched.append(request.url))
    page.on("pageerror", lambda error: page.faults.append(error))
    page.on("console", lambda message: "Content Security Policy" in message.text and page.faults.append(message.text))
    page.goto(url)
    return page


@contextmanager
def open_page(url, viewport=DESKTOP_VIEWPORT, **page_options):
    """Yield the result of `create_page` in a browser of its own."""
    with open_browser() as browser:
        yield create_page(browser, url, viewport, **page_options)


def evaluate_in_viewer(page, function, argument=None):
    """Return the result of the JavaScript `function`, which is given the exports of api.js and `argument`."""
    api_url = "new URL('static/viewer/api.js', location.href)"
    return page.evaluate(f"async (argument) => ({function})(await import({api_url}), argument)", argument)


def get_screen_point(page, longitude, latitude):
    """Return the (x, y) in the window at which the map page shows a position."""
    function = """({ map, toLatLng }, position) => {
        const { left, top } = map.getContainer().getBoundingClientRect();
        const { x, y } = map.project(toLatLng(position)).subtract(map.getPixelBounds().min);
        return [left + x, top + y];
    }"""
    return evaluate_in_viewer(page, function, [float(longitude), float(latitude)])


def tap_position(page, longitude, latitude):
    """Tap or click the map page at a position."""
    tap = page.mouse.click if page.viewport_size == DESKTOP_VIEWPORT else page.touchscreen.tap
    tap(*get_screen_point(page, longitude, latitude))


def get_view(page):
    """Return the longitude and latitude of the centre of the map page's view, and its zoom."""
    return evaluate_in_viewer(page, "({ map }) => [map.getCenter().lng, map.getCenter().lat, map.getZoom()]")


def record_canvas_texts(page):
    """Reload `page`, so that its global `drawnTexts` lists the texts that it draws on a canvas."""
    page.add_init_script("""
        globalThis.drawnTexts = [];
        const { fillText } = CanvasRenderingContext2D.prototype;
        CanvasRenderingContext2D.prototype.fillText = function (text, ...position) {
            drawnTexts.push(text);
            fillText.call(this, text, ...position);
        };
    """)
    page.reload()


def read_screen_colour(page, x, y):
    """Return the (blue, green, red) that `page` shows at a point of the window."""
    png = page.screenshot(clip={"x": int(x), "y": int(y), "width": 1, "height": 1})
    return tuple(cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_COLOR)[0, 0].tolist())
