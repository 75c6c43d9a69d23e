"""Chromium, in a time zone other than UTC so that a missed or doubled offset fails a test."""

import contextlib
import os

lazy from playwright.sync_api import sync_playwright

from tests.support.processes import require_program

BROWSER_TIME_ZONE = "Asia/Tokyo"


@contextlib.contextmanager
def launch_browser():
    with sync_playwright() as playwright:
        environment = os.environ | {"TZ": BROWSER_TIME_ZONE, "LANGUAGE": "en_US"}
        yield playwright.chromium.launch(executable_path=require_program("chromium"), env=environment)


def read_axis_range(chart):
    """Return the bounds of the time axis that Plotly has drawn for the locator `chart`, to the minute."""
    chart.locator(".main-svg").first.wait_for(state="attached")
    return [f"{bound} 00:00"[:16] for bound in chart.evaluate("chart => chart.layout.xaxis.range")]
