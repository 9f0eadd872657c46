"""Taking readings on a phone, with a simulated position and a network that drops."""

import re
from datetime import timedelta

import pytest
from playwright.sync_api import expect

from tests.support.browser import PHONE_VIEWPORT, open_page, tap_position
from tests.support.project_app import click_button, enter_reading, open_panel

pytestmark = pytest.mark.slow

DEGREES_PER_METRE = 1 / 111_195  # of latitude


def list_stored_values(app):
    return [(reading.point, reading.values) for reading in app.project.get_readings()]


def test_phone_is_led_to_each_plant_and_checks_what_is_typed(ranked_app, season):
    plan = ranked_app.project.get_plan()
    position = {"longitude": plan[0].longitude, "latitude": plan[0].latitude - 12 * DEGREES_PER_METRE, "accuracy": 4}
    with open_page(ranked_app.url, PHONE_VIEWPORT, geolocation=position, permissions=["geolocation"]) as page:
        click_button(page, "Walk the plan")
        target = page.locator("#target")
        expect(target).to_contain_text(re.compile("Point 1.*Find the row.*12 m northGPS and map may be 4 m off"))
        expect(page.locator("#map .app-marker.current")).to_have_text("1")
        page.context.set_geolocation(position | {"latitude": plan[0].latitude})
        expect(target).to_contain_text("You are near")

        enter_reading(page, 415)
        expect(target).to_contain_text("Did you mean 41.5?")
        enter_reading(page, "41,5", 4.3)
        expect(target).to_contain_text("4.3 is unusually low")
        click_button(page, "Type it again")
        enter_reading(page, 43)
        direction = "north" if plan[1].latitude > plan[0].latitude else "south"
        expect(target).to_contain_text(re.compile(rf"Point 2.*\d rows? {direction} of point 1"))
        click_button(page, "Skip")
        enter_reading(page, 38)

        click_button(page, "Show the whole map")
        planned_points = [(point.longitude, point.latitude) for point in plan]
        other_tree = max(season.positions, key=lambda tree: min(sum((tree - p) ** 2) for p in planned_points))
        tap_position(page, *other_tree)
        expect(target).to_contain_text(re.compile(r"^Tree \w+"))
        enter_reading(page, 50)
        expect(page.locator("#waiting")).to_be_empty()
        assert list_stored_values(ranked_app) == [(1, (41.5, 43)), (3, (38,)), (None, (50,))]

        page.get_by_role("button", name=re.compile(r"Correct Point 1\b")).click()
        click_button(page, "Remove 43")
        enter_reading(page, 42)
        page.get_by_role("button", name="Delete Point 3").click()
        expect(page.locator("#waiting")).to_be_empty()
        assert list_stored_values(ranked_app) == [(1, (41.5, 42)), (None, (50,))]
        assert page.faults == []


def test_readings_survive_a_reload_out_of_reach_and_stay_at_their_plants(ranked_app):
    plan = ranked_app.project.get_plan()
    with open_page(ranked_app.url, PHONE_VIEWPORT) as page:
        open_panel(page, "Readings")
        expect(page.locator("#target")).to_contain_text("Point 1")
        page.wait_for_selector("body[data-stored]")
        page.context.set_offline(True)
        enter_reading(page, 40)
        enter_reading(page, 41)
        page.get_by_label("Meter reading").fill("42")
        click_button(page, "Add this value")
        page.reload()

        expect(page.locator("#reading-list .badge")).to_have_text(["waiting", "waiting"])
        expect(page.locator("#target")).to_contain_text(re.compile(f"Point 3, tree {plan[2].plot}.*42"))
        click_button(page, "Save")
        assert list_stored_values(ranked_app) == []
        ranked_app.client.patch("app/settings", json={"plan": {"count": 4}})  # the points get other numbers
        ranked_app.wait_for_jobs()
        page.context.set_offline(False)

        expect(page.locator("#waiting")).to_be_empty()
        readings = [(reading.plot, reading.values) for reading in ranked_app.project.get_readings()]
        assert readings == [(plan[0].plot, (40,)), (plan[1].plot, (41,)), (plan[2].plot, (42,))]
        ranked_app.wait_for_jobs()
        numbers = {point.plot: f"Point {point.id}, tree" for point in ranked_app.project.get_plan()}
        names = [f"{numbers.get(point.plot, 'Tree')} {point.plot}:" for point in reversed(plan[:3])]
        expect(page.locator("#reading-list li")).to_contain_text(names)
        assert page.faults == []


def test_old_survey_is_announced_before_a_reading_is_typed(ranked_app, season):
    day = season.surveys[0].day
    with open_page(ranked_app.url, PHONE_VIEWPORT) as page:
        for day_count, is_warned in ((2, False), (30, True)):
            page.clock.set_fixed_time(f"{day + timedelta(day_count)}T12:00:00Z")
            page.reload()
            open_panel(page, "Readings")
            expect(page.locator("#target")).to_contain_text("Point 1")
            expect(page.locator("#survey-age")).to_be_visible(visible=is_warned)
        expect(page.locator("#survey-age")).to_contain_text("30 days old")


def test_lost_response_and_second_phone_leave_each_reading_once(ranked_app):
    (address,) = ranked_app.client.post("app/phone").json()
    options = {"viewport": PHONE_VIEWPORT, "ignore_https_errors": True, "service_workers": "block"}
    delivered_operations = []

    def lose_response(route):
        if route.request.method == "POST":
            route.fetch()
            delivered_operations.append(route.request.post_data_json["id"])
        route.abort()

    with open_page(address["url"], **options) as first_phone:
        open_panel(first_phone, "Readings")
        expect(first_phone.locator("#target")).to_contain_text("Point 1")
        first_phone.route("**/app/readings*", lose_response)
        enter_reading(first_phone, 40)

        second_phone = first_phone.context.browser.new_page(**options)
        second_phone.goto(address["url"])
        open_panel(second_phone, "Readings")
        second_phone.get_by_role("button", name="Correct Point 1").click()
        enter_reading(second_phone, 44)
        enter_reading(second_phone, 50)
        expect(second_phone.locator("#waiting")).to_be_empty()
        expect(first_phone.locator("#waiting")).to_contain_text("1 change is waiting")
        first_phone.unroute_all(behavior="wait")

        expect(first_phone.locator("#reading-list li")).to_contain_text(["50.0", "42.0"])
        assert len(set(delivered_operations)) == 1
        assert list_stored_values(ranked_app) == [(1, (40, 44)), (2, (50,))]


def test_typed_row_with_only_a_point_number_is_listed(ranked_app):
    (ranked_app.workspace.directory / "readings.csv").write_text("point,spad\n2,41.5\n", "utf-8")
    with open_page(ranked_app.url, PHONE_VIEWPORT) as page:
        open_panel(page, "Readings")
        expect(page.locator("#reading-list li")).to_contain_text(re.compile(r"Point 2.*41\.5"))
        assert page.faults == []
