import shutil
import threading

import pytest
from playwright.sync_api import expect, sync_playwright

from tests import fake_segmenter
from tests.pipeline.scenes import write_video
from tests.web.harness import FRAME_COUNT, TIMEOUT_SECONDS, RunningServer

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture
def start_server(fake_model, monkeypatch, tmp_path):
    """Return a function that starts a server with the fake model and the fake segmenter."""
    monkeypatch.chdir(tmp_path)
    fake_segmenter.install(monkeypatch.setattr)
    servers = []

    def start(footage="shot.mp4", output="out", settings=None):
        servers.append(RunningServer(footage, output, settings))
        return servers[-1]

    write_video("shot.mp4", FRAME_COUNT)
    yield start
    for running_server in servers:
        running_server.close()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("otvm-")]


@pytest.fixture
def server(start_server):
    return start_server()


@pytest.fixture(scope="module")
def browser():
    executable_path = shutil.which("chromium") or shutil.which("chromium-browser")
    if executable_path is None:
        pytest.skip("chromium is not on PATH.")
    expect.set_options(timeout=1000 * TIMEOUT_SECONDS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path, args=CHROMIUM_FLAGS)


@pytest.fixture
def open_page(browser):
    """Return a function that opens a URL in a new tab. A script error fails the test."""
    context = browser.new_context(viewport={"width": 1280, "height": 720})
    context.set_default_timeout(1000 * TIMEOUT_SECONDS)
    errors = []
    context.on("weberror", lambda event: errors.append(event.error))

    def open_url(url):
        page = context.new_page()
        page.goto(url)
        expect(page.locator("#zoom")).not_to_be_empty()
        return page

    yield open_url
    context.close()
    assert not errors
