"""Both kinds of HTML page, in headless Chromium."""

import shutil

import construct
import numpy as np
import pytest

import tensorio
from tensorio import docs
from tests.support import ROOT, missing

TINY = (ROOT / "samples" / "tiny.nn").read_bytes()
HOSTILE = ["</script><script>document.title='run'</script>", "<img src=x onerror=document.title='run'><!--", "\x1b[2J"]


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        missing("chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def show(browser, tmp_path):
    """Opens HTML from a file. The test fails if the page logs an error or asks for anything else."""
    pages, complaints = [], []

    def show(html, width=1280, scheme="light"):
        path = tmp_path / f"{len(pages)}.html"
        path.write_text(html, encoding="utf-8")
        pages.append(page := browser.new_page(viewport={"width": width, "height": 800}, color_scheme=scheme))
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("request", lambda request: request.url == path.as_uri() or complaints.append(request.url))
        page.goto(path.as_uri())
        return page

    yield show
    for page in pages:
        page.close()
    assert complaints == []


def row(page, name):
    return page.locator(".row .name").get_by_text(name, exact=True).last


def highlighted(page):
    cells = page.eval_on_selector_all(".codes .on", "all => all.map(cell => [+cell.dataset.offset, cell.textContent])")
    return dict(cells)


def bytes_at(data, start, stop):
    return {offset: f"{data[offset]:02x}" for offset in range(start, stop)}


def test_selecting_a_field_highlights_its_bytes(show):
    page = show(docs.explain(TINY).html())
    assert highlighted(page) == {}
    row(page, "magic").click()
    assert highlighted(page) == bytes_at(TINY, 0, 8)
    colours = page.eval_on_selector_all(".codes span", "all => all.map(cell => getComputedStyle(cell).color)")
    assert colours[0] != colours[8] and "version" in page.inner_text("#meaning")
    row(page, "weights").click()
    row(page, "hidden/bias").click()
    bias = tensorio.open(TINY).tensors["hidden/bias"]
    assert highlighted(page) == bytes_at(TINY, bias.offset, bias.offset + bias.nbytes)


def test_a_byte_the_map_and_the_keys_select_a_field(show):
    page = show(docs.explain(TINY).html())
    page.click(f'.codes [data-offset="{TINY.index(b"observation")}"]')
    assert page.inner_text("#path") == "inputs[0].name"
    assert page.inner_text("[aria-selected] > .row .what") == "'observation'"
    page.press("#tree", "ArrowDown")
    assert page.inner_text("#path") == "inputs[0].shape"
    page.click(".segment.tensor")
    assert page.inner_text("[aria-selected] > .row .name") == "hidden/kernel"


def test_the_hex_view_follows_a_field_into_another_file_and_past_skipped_bytes(show):
    weights = np.arange(50_002, dtype="<f4").tobytes()
    graph = b"7767517\n2 2\nBias big 0 1 x 0=50000\nBias small 1 1 x y 0=2\n"
    page = show(docs.explain({"a.param": graph, "a.bin": weights}).html())
    for name in ("a.bin", "blobs", "[1]"):
        row(page, name).click()
    assert highlighted(page) == bytes_at(weights, 200_000, 200_008)
    assert "more bytes" in page.inner_text(".skipped")


def test_a_fault_is_selected_at_once(show):
    page = show(docs.explain(TINY + b"junk").html())
    assert "4 bytes" in page.inner_text("#error")
    assert highlighted(page) == bytes_at(TINY + b"junk", len(TINY), len(TINY) + 4)


def test_names_from_a_file_stay_text(show, tmp_path):
    tensorio.save(tmp_path / "a.safetensors", {name: np.zeros(64, "f4") for name in HOSTILE})
    name = "<img src=x onerror=document.title='run'>.safetensors"
    page = show(docs.explain({name: (tmp_path / "a.safetensors").read_bytes() + b"!"}).html())
    seen = set()
    for segment in page.locator(".segment.tensor").all():
        segment.click()
        seen.add(page.inner_text("#path"))
    assert seen == {*HOSTILE[:2], "\\x1b[2J"}
    assert page.title() == page.inner_text("h1") == name and name in page.inner_text("#error")
    assert page.locator("img").count() == 0 and page.locator("script").count() == 2


def test_markup_in_a_schema_stays_text(show):
    page = show(
        docs.render(construct.Struct(HOSTILE[1] / construct.Struct("a" / construct.Byte * HOSTILE[0])), html=True)
    )
    assert page.locator("img, script").count() == 0
    assert HOSTILE[0] in page.inner_text("table:has-text('uint8')")


def test_a_reference_page_has_its_diagram_and_every_link_lands(show):
    page = show(docs.render("gguf", html=True))
    targets = page.eval_on_selector_all("a[href^='#']", "all => all.map(link => link.hash.slice(1))")
    assert set(targets) <= set(page.eval_on_selector_all("[id]", "all => all.map(element => element.id)"))
    page.click(".diagram a:has-text('TensorInfo')")
    assert page.inner_text(":target") == "TensorInfo"
    assert "47 47 55 46" in page.inner_text(".hexdump") and "flowchart" not in page.content()


@pytest.mark.parametrize("make", [lambda: docs.explain(TINY).html(), lambda: docs.render("ncnn", html=True)])
def test_pages_fit_a_phone_in_light_and_dark(show, make):
    html = make()
    for scheme in ("light", "dark"):
        page = show(html, 360, scheme)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        ink, paper = (
            int(page.evaluate(f"getComputedStyle(document.body).{name}.match(/\\d+/)[0]"))
            for name in ("color", "backgroundColor")
        )
        assert (paper - ink if scheme == "light" else ink - paper) > 180
