"""How smoothly the map page pans, changes date and scrolls, for a simulated season of a large orchard."""

import time

import numpy as np

from benchmarks.inputs import make_temp_directory
from benchmarks.size import select_size
from tests.support.browser import evaluate_in_viewer, open_page
from tests.support.map_sources import MemorySource, serve_source
from tests.support.tree_maps import make_tree_grid, make_tree_table, write_tree_map

TREE_SHAPE = select_size((125, 160), tiny=(10, 12))
DATE_COUNT = select_size(10, tiny=2)
MAX_FRAME_MILLISECONDS = 34  # of the 95th percentile: two frames at 60 Hz
_ZOOM_STEPS = select_size((0, 1, 2, 3, 4), tiny=(0, 2))  # beyond the zoom that shows the whole orchard
_FRAME_COUNT = select_size(120, tiny=30)  # of each measurement
_TIMEOUT_MILLISECONDS = 300_000
# Calls `step(index)` once for each frame, and returns the milliseconds between the frames.
_MEASURE_FRAMES = """async (step, frameCount) => {
    const times = [];
    for (let index = 0; index <= frameCount; index++) {
        times.push(await new Promise(requestAnimationFrame));
        if (index < frameCount) step(index);
    }
    return times.slice(1).map((time, index) => time - times[index]);
}"""
# Drags of 30 frames, there and back, by the mouse events that Leaflet listens to.
_DRAG_STEP = """(index) => {
    const type = { 0: "mousedown", 29: "mouseup" }[index % 30] ?? "mousemove";
    const offset = (index % 60 < 30 ? 8 : -8) * (index % 30);
    const event = new MouseEvent(type, { bubbles: true, clientX: 400 + offset, clientY: 400 + offset / 2 });
    document.getElementById("map").dispatchEvent(event);
}"""
_SCROLL_STEP = "() => document.getElementById('zone-viewport').scrollBy(0, 150)"


def build_season(directory):
    """Return a source with `DATE_COUNT` dates of an orchard of `TREE_SHAPE` trees."""
    rng = np.random.default_rng(0)
    grid = make_tree_grid(TREE_SHAPE, angle=15)
    source = MemorySource()
    spad = rng.normal(45, 3, TREE_SHAPE)
    for day in range(1, DATE_COUNT + 1):
        previous_spad = spad
        spad = previous_spad + rng.normal(0, 1.5, TREE_SHAPE)
        map_file = write_tree_map(directory / f"{day}.tif", spad, grid, day)
        source.add_map(str(day), map_file, make_tree_table(grid, spad, previous_spad), series="orchard")
    return source


def wait_for_map(page, map_id):
    """Wait until `page` shows the map `map_id` with all its tiles."""
    page.wait_for_selector(f"#date:has(option[value='{map_id}']:checked)")
    page.wait_for_selector("#map:not(:has(.leaflet-tile:not(.leaflet-tile-loaded)))")


def measure_frames(page, label, step):
    """Print the frame times while the JavaScript function `step` runs, and return their 95th percentile in ms.

    The CPU time of the page's main thread is printed too, since it depends little on the machine's other work.
    """
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable", {"timeDomain": "threadTicks"})
    frame_times = page.evaluate(f"({_MEASURE_FRAMES})({step}, {_FRAME_COUNT})")
    metrics = {metric["name"]: metric["value"] for metric in session.send("Performance.getMetrics")["metrics"]}
    session.detach()
    median, high, longest = np.percentile(frame_times, [50, 95, 100])
    cpu_milliseconds = 1000 * metrics["TaskDuration"] / len(frame_times)
    print(
        f"  {label}: frames take {median:.0f} ms, 95 % at most {high:.0f} ms, the longest {longest:.0f} ms; "
        f"{cpu_milliseconds:.1f} ms of CPU each"
    )
    return high


def benchmark_page():
    """Measure the page in headless Chromium, which renders without a GPU."""
    print(f"\nThe map page, with {np.prod(TREE_SHAPE):,} simulated trees on {DATE_COUNT} dates")
    with make_temp_directory() as directory, serve_source(build_season(directory)) as url, open_page(url) as page:
        page.set_default_timeout(_TIMEOUT_MILLISECONDS)
        wait_for_map(page, DATE_COUNT)
        for label, button, map_id in (("new", "previous", DATE_COUNT - 1), ("visited", "next", DATE_COUNT)):
            started_at = time.perf_counter()
            page.click(f"#{button}-date")
            wait_for_map(page, map_id)
            print(f"  showing a {label} date: {time.perf_counter() - started_at:.1f} s")
        frame_times = []
        for zoom_step in _ZOOM_STEPS:
            page.click("#fit")
            function = "({ map }, step) => { map.setZoom(map.getZoom() + step, { animate: false }); }"
            evaluate_in_viewer(page, function, zoom_step)
            wait_for_map(page, DATE_COUNT)
            frame_times.append(measure_frames(page, f"panning at {2**zoom_step} times the whole view", _DRAG_STEP))
        page.click("#fit")
        page.click("#layers-button")
        page.select_option("#colouring", "change")
        frame_times.append(measure_frames(page, "panning with every tree coloured by its change", _DRAG_STEP))
        page.click("#tab-table")
        frame_times.append(measure_frames(page, "scrolling the table", _SCROLL_STEP))
    return max(frame_times) <= MAX_FRAME_MILLISECONDS
