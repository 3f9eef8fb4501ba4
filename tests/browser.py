"""Headless Chromium, kept off the network, for the dashboard's tests and its benchmark."""

import contextlib
import shutil

import pytest

# Chrome first: where both exist, as on Ubuntu, `chromium` may be a snap that cannot read temporary files.
EXECUTABLE = shutil.which("google-chrome") or shutil.which("chromium")
MISSING = "Neither chromium nor google-chrome is on the PATH. On Debian: apt-get install chromium"
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

both = pytest.mark.parametrize("mode", ["report", "watch"])


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=EXECUTABLE, args=FLAGS)


def settled(page):
    """Waits until the list of groups, and the first of them, have been drawn."""
    page.wait_for_selector("#rollouts[aria-busy=false]")
    return page


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def chart(page, title, among="#charts"):
    return page.locator(f"{among} .chart").filter(has=page.get_by_title(title, exact=True))
