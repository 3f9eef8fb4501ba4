import contextlib
import os
from functools import partial

import browser
import pytest
import stored_runs

from treadle.chat import Chat


@pytest.fixture(scope="session")
def episode(tiny_folder):
    return partial(stored_runs.episode, Chat(tiny_folder).encode_text)


@pytest.fixture
def folder(tmp_path, tiny_folder):
    return stored_runs.new_run(tmp_path / "a run?#%", tiny_folder)


@pytest.fixture(scope="module")
def chromium():
    if not browser.EXECUTABLE:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(browser.MISSING)
    with browser.chromium() as started:
        yield started


@pytest.fixture
def show(chromium, command, tmp_path):
    """Opens runs. No script may fail, nor anything be asked of another address."""
    page, faults, asked = chromium.new_page(viewport={"width": 1400, "height": 900}), [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: "Failed to load" in message.text or faults.append(message.text))
    page.on("request", lambda request: asked.append(request.url))
    own = ["data:"]

    def open_page(mode, *paths, settle=True):
        if mode == "watch":
            page.watcher = stack.enter_context(stored_runs.watching(*paths))
            own.extend([page.watcher.url.partition("?")[0], page.watcher.url])
        else:
            assert command("report", *paths, "--to", tmp_path / "page.html")[0] == 0
            own.append((tmp_path / "page.html").as_uri())
        page.goto(own[-1])
        return browser.settled(page) if settle else page

    with contextlib.ExitStack() as stack:
        yield open_page
        page.close()
    assert faults == [] and [url for url in asked if not url.startswith(tuple(own))] == []
