"""The system's Chromium, driven by Playwright."""

from contextlib import contextmanager
from urllib.parse import urlsplit

from playwright.sync_api import expect, sync_playwright

from tests.support.tools import tool

expect.set_options(timeout=60_000)


@contextmanager
def chromium():
    """Keep it for one module at most: while Playwright runs, `asyncio.run` cannot."""
    path = tool("chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path) as browser:
        yield browser


@contextmanager
def opened(browser, address, width=1200, **options):
    """The page must raise no error, and ask for nothing that is not under its own address."""
    faults, home = [], urlsplit(address)

    def request(asked):
        place = urlsplit(asked.url)
        if (place.hostname, place.port) != (home.hostname, home.port) or not place.path.startswith(home.path):
            faults.append(asked.url)

    with browser.new_context(viewport={"width": width, "height": 800}, **options) as context:
        page = context.new_page()
        page.on("request", request)
        page.on("pageerror", lambda error: faults.append(error.stack))
        # A failed request for the page's own data is for the page to report.
        page.on("console", lambda said: "Failed to load" in said.text or faults.append(said.text))
        page.goto(address, timeout=120_000)
        yield page
    assert not faults
