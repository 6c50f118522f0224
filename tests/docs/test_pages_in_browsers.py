"""The reference pages as HTML, and how both kinds of page fit a window in Chromium and in Firefox."""

import json
import queue
import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import construct
import pytest

from tensorio import docs
from tensorio.docs.reference.subject import page_names
from tests.docs.spans import TINY, vectors
from tests.support import missing

pytestmark = pytest.mark.slow

WIDTHS = [390, 768, 1024, 1280]
# Playwright cannot drive Debian's Firefox, so this page tries the others in a frame and posts what it saw.
SURVEY = """<!doctype html><iframe style="height: 800px; border: 0"></iframe><script>
(async () => {
  const frame = document.querySelector("iframe"), seen = [];
  for (const name of %s) {
    await new Promise((loaded) => Object.assign(frame, { onload: loaded, src: name }));
    for (const width of %s) {
      frame.style.width = `${width}px`;
      frame.offsetWidth;
      frame.contentWindow.dispatchEvent(new Event("resize"));
      const page = frame.contentDocument, all = (selector) => [...page.querySelectorAll(selector)];
      const wide = all("html, .table, .hexdump, #tree, #hex").some((part) => part.scrollWidth > part.clientWidth);
      const guide = all("nav > div, nav summary, [aria-selected]").some((part) => part.offsetHeight);
      seen.push([name, width, wide, guide]);
    }
  }
  fetch("/seen", { method: "POST", body: JSON.stringify(seen) });
})();
</script>"""


def test_markup_in_a_schema_stays_text(show):
    name, doc = "<img src=x onerror=document.title='run'><!--", "</script><script>document.title='run'</script>"
    page = show(docs.render(construct.Struct(name / construct.Struct("a" / construct.Byte * doc)), html=True))
    assert page.locator("img, script").count() == 0
    assert doc in page.inner_text("table:has-text('uint8')")


def test_a_reference_page_has_its_diagram_and_contents_and_every_link_lands(show):
    page = show(docs.render("gguf", html=True), 390)
    targets = page.eval_on_selector_all("a[href^='#']", "all => all.map(link => link.hash.slice(1))")
    assert set(targets) <= set(page.eval_on_selector_all("[id]", "all => all.map(element => element.id)"))
    page.click(".diagram a:has-text('TensorInfo')")
    assert page.inner_text(":target") == "TensorInfo"
    page.click("nav summary")
    page.click("nav details a:has-text('Limits')")
    assert page.inner_text(":target") == "Limits"
    assert "47 47 55 46" in page.inner_text(".hexdump") and "flowchart" not in page.content()


@pytest.fixture(scope="module")
def survey(tmp_path_factory):
    """The address of a page that tries all the others, and the queue in which its results arrive."""
    folder, results = tmp_path_factory.mktemp("pages"), queue.Queue()
    pages = {name: docs.render(name, html=True) for name in page_names()}
    pages["tiny"] = docs.explain(TINY).html()
    pages["cut"] = docs.explain({"long" * 40: vectors("name" * 40, "other" * 40)[:-1]}).html()
    for name, html in pages.items():
        (folder / f"{name}.html").write_text(html, encoding="utf-8")
    (folder / "index.html").write_text(SURVEY % (json.dumps([f"{name}.html" for name in pages]), WIDTHS))

    class Handler(SimpleHTTPRequestHandler):
        def do_POST(self):
            if self.path != "/seen":
                return self.send_error(404)
            results.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/", results
        server.shutdown()


def assert_all_fit(seen):
    assert len(seen) > len(WIDTHS) * len(page_names())
    assert [(name, width) for name, width, is_wide, _ in seen if is_wide] == []
    assert [(name, width) for name, width, _, has_guide in seen if not has_guide] == []


def test_pages_fit_in_chromium(browser, survey):
    address, results = survey
    with browser.new_page() as page:
        page.goto(address)
        assert_all_fit(results.get(timeout=120))


def test_pages_fit_in_firefox(survey, tmp_path):
    if not (program := shutil.which("firefox-esr") or shutil.which("firefox")):
        missing("firefox")
    address, results = survey
    # A new profile would call home. This one sends all but local traffic to the test's own server, which refuses it.
    port = int(address.rstrip("/").rpartition(":")[2])
    settings = {"network.proxy.type": 1, "network.dns.disabled": True, "toolkit.telemetry.enabled": False}
    for kind in ("http", "ssl"):
        settings |= {f"network.proxy.{kind}": "127.0.0.1", f"network.proxy.{kind}_port": port}
    lines = [f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in settings.items()]
    (tmp_path / "user.js").write_text("".join(lines))
    words = [program, "--headless", "--no-remote", "--profile", tmp_path, address]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as firefox:
        try:
            assert_all_fit(results.get(timeout=120))
        finally:
            firefox.terminate()
