"""Fixtures that open pages in Chromium. A script error, a dialog or a network request fails the test."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]
LOCAL_SCHEMES = ("file:", "data:", "blob:")


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)


@pytest.fixture
def open_page(browser):
    errors, pages = [], []

    def open_file(path, width=1280, **options):
        page = browser.new_page(viewport={"width": width, "height": 900}, offline=True, **options)
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.on("dialog", lambda dialog: errors.append(dialog.message))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on(
            "request", lambda request: request.url.startswith(LOCAL_SCHEMES) or errors.append(request.url)
        )
        page.goto(path.as_uri())
        pages.append(page)
        return page

    yield open_file
    for page in pages:
        page.context.close()
    assert not errors
