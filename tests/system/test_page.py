"""The page at `/`, in Chromium."""

import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from servers import Server

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"
# The browser's own calls to its makers go nowhere.
FLAGS = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]


@pytest.fixture(scope="module")
def locked(tiny_model):
    with Server(tiny_model, "--served-model-name", MARKUP, "--api-key", "secret") as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)


@pytest.mark.parametrize("width", [1280, 360])
def test_it_obeys_the_key_draws_the_fleet_and_keeps_text_as_text(locked, browser, width):
    page, urls, errors = browser.new_page(viewport={"width": width, "height": 800}), [], []
    expect.set_options(timeout=60_000)
    page.on("request", lambda request: urls.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(locked.url)
    for key in ("wrong", "secret"):
        expect(page.locator("#state")).to_have_text("locked")
        assert "bold" not in page.content()
        page.fill("#key", key)
        with page.expect_response("**/status"):
            page.press("#key", "Enter")
    expect(page.locator("#state")).to_have_text("ready")
    expect(page.locator(".model .name")).to_have_text(MARKUP)
    expect(page.locator(".worker").first).to_contain_text("KV cache")
    assert page.locator(".cpus span").count() >= len(os.sched_getaffinity(0))
    assert page.locator(".node").count() == len(
        list(Path("/sys/devices/system/node").glob("node*"))
    )

    page.fill("#prompt", MARKUP)
    page.press("#prompt", "Enter")
    expect(page.locator(".timings")).to_contain_text("0 failovers")
    expect(page.locator(".turn.user")).to_have_text(MARKUP)
    assert page.locator(".words").text_content()
    assert (page.title(), page.locator("img").count(), errors) == ("Paddock", 0, [])
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert all(url.startswith((locked.url, "data:")) for url in urls)
