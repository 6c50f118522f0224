import shutil

import pytest

from tests.support import missing


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        missing("chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        # The pages are local, and the browser is to look nothing up by itself.
        unwanted = "gpu", "quic", "background-networking", "component-update", "sync"
        flags = ["--no-first-run", *(f"--disable-{feature}" for feature in unwanted)]
        yield playwright.chromium.launch(executable_path=program, args=flags).new_context()


@pytest.fixture
def show(browser, tmp_path):
    """Opens HTML from a file in Chromium. The test fails if the page logs an error or asks for anything else."""
    pages, complaints = [], []

    def show(html, width=1280, scheme="light"):
        path = tmp_path / f"{len(pages)}.html"
        path.write_text(html, encoding="utf-8")
        pages.append(page := browser.new_page())
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=scheme)
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("request", lambda request: request.url.startswith(path.as_uri()) or complaints.append(request.url))
        page.goto(path.as_uri())
        return page

    yield show
    for page in pages:
        page.close()
    assert complaints == []
