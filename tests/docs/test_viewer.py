"""The page that `explain` writes, used in headless Chromium."""

import json
import os
import re
from itertools import pairwise

import numpy as np
import pytest

import tensorio
from tensorio import docs, fuzz
from tensorio.adapter import registry
from tests.docs import spans
from tests.support import small_models, write_files

pytestmark = pytest.mark.slow

TINY = spans.TINY.read_bytes()
HOSTILE = ["</script><script>document.title='run'</script>", "<img src=x onerror=document.title='run'><!--", "\x1b[2J"]


def row(page, name):
    return page.locator(".row .name").get_by_text(name, exact=True).last


def highlighted(page):
    cells = page.eval_on_selector_all(".codes .on", "all => all.map(cell => [+cell.dataset.offset, cell.textContent])")
    return dict(cells)


def bytes_at(data, start, stop):
    return {offset: f"{data[offset]:02x}" for offset in range(start, stop)}


def enter(page, box, text):
    page.fill(box, text)
    page.press(box, "Enter")


def test_selecting_a_field_highlights_its_bytes(show):
    page = show(docs.explain(TINY).html())
    assert highlighted(page) == {}
    row(page, "magic").click()
    assert highlighted(page) == bytes_at(TINY, 0, 8) and "version" in page.inner_text("#meaning")
    assert page.inner_text("[aria-selected] .range") == "0x0\N{EN DASH}0x7"
    row(page, "weights").click()
    row(page, "hidden/bias").click()
    bias = tensorio.open(TINY).tensors["hidden/bias"]
    assert highlighted(page) == bytes_at(TINY, bias.offset, bias.offset + bias.nbytes)
    page.click(".segment:first-child")
    page.click(f'.codes [data-offset="{TINY.index(b"observation")}"]')
    assert page.inner_text("#path") == "inputs[0].name"
    assert page.inner_text("[aria-selected] .what") == "'observation'"


def test_the_keys(show):
    page = show(docs.explain(TINY).html())

    def after(*keys):
        for key in keys:
            page.press("#tree", key)
        return page.inner_text("#path")

    assert after("End") == "trailer"
    assert after("Enter", "ArrowDown") == "trailer.ir_source"
    assert after("ArrowLeft", " ", "End") == "trailer"
    assert after("Home") == "All tensors"
    assert after("ArrowRight", "ArrowRight") == "hidden/kernel"
    assert after("PageDown") == "trailer"
    assert after("PageUp") == "All tensors"


def test_search_and_go_to_offset_are_kept_in_the_address(show):
    page = show(docs.explain(TINY).html())
    start = TINY.index(b"observation")
    for box, text, path in [
        ("#search", "ACTION/b", "action/bias"),
        ("#search", "layers[1].datasets[0].length", "layers[1].datasets[0].length"),
        ("#goto", hex(start), "inputs[0].name"),
    ]:
        enter(page, box, text)
        place = page.inner_text("footer")
        assert page.inner_text("#path") == path
        page.reload()
        assert page.inner_text("footer") == place and page.is_visible("[aria-selected]")
    enter(page, "#search", "Script")
    assert page.inner_text("#path") == "trailer.ir_source"
    enter(page, "#goto", "8")
    enter(page, "#goto", str(len(TINY)))
    assert page.inner_text("#path") == "inputs.count" and page.locator("#goto:invalid").count() == 1


def test_each_segment_of_the_map_has_the_size_and_the_selection_of_its_label(show):
    sizes = [20_000, 1, 2, 3, 9000, 8, 700, 5, 5, 30_000]
    arrays = {f"t{n}": np.ones((1, size), "f4") for n, size in enumerate(sizes)}
    files = small_models.files_of("ncnn", arrays)
    tensors = tensorio.open(files).tensors
    page = show(docs.explain(files).html())
    segments = page.locator(".strip").last.locator(".segment").all()
    position, named = 0, []
    for segment in segments:
        label, size, start = re.match(
            r"(.*): ([\d,]+) bytes? from offset (\d+)", segment.get_attribute("title")
        ).groups()
        assert int(start) == position
        stop = position + int(size.replace(",", ""))
        inside = [name for name, tensor in tensors.items() if position <= tensor.offset < stop]
        if label in tensors:
            segment.click()
            assert (tensors[label].offset, tensors[label].nbytes) == (position, stop - position)
            assert page.inner_text("#path") == label
            named.append(label)
        elif inside:
            assert label.startswith(f"{len(inside)} tensor")
        position = stop
    assert position == len(files["model.bin"]) and len(named) >= 3


def test_every_tensor_is_counted_and_reached_even_if_it_has_no_bytes_of_its_own(show):
    arrays = {f"t{n}": np.ones(2, "u1") for n in range(3000)} | {"empty": np.ones(0, "u1")}
    page = show(docs.explain(small_models.files_of("safetensors", arrays)).html())
    assert "3,001 tensors" in page.inner_text("#totals")
    for name, place in (("t2999", "2 bytes from offset"), ("empty", "No bytes")):
        enter(page, "#search", name)
        assert page.inner_text("#path") == name and page.inner_text("#place").startswith(place)


def test_a_piece_of_a_tensor_says_so_and_the_hex_view_follows_into_its_file(show):
    files = small_models.files_of("tfjs-sharded")
    _, first, second, *_ = files
    page = show(docs.explain(files).html())
    page.locator(".strip").nth(2).locator(".segment").first.click()
    rest = 2304 - len(files[first])
    assert page.inner_text("#path") == "a" and f"bytes {2304 - rest:,} to 2,303 of its 2,304" in page.inner_text(
        "#value"
    )
    assert highlighted(page).items() <= bytes_at(files[second], 0, rest).items() and 0 in highlighted(page)
    enter(page, "#search", "a")
    assert f"The rest is in {second}" in page.inner_text("#place")


def test_a_closed_entry_shows_its_value(show, tmp_path):
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "llama")
    writer.add_uint32("width", 4096)
    writer.add_array("scores", [7, 8, 9])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    page = show(docs.explain(tmp_path / "a.gguf").html())
    for name in ("contents", "entries"):
        row(page, name).click()
    assert {"'width' = 4096", "'scores' = [7, 8, 9]"} <= set(page.locator(".what").all_inner_texts())


@pytest.mark.parametrize("data", [TINY + b"junk", TINY[:950], TINY[:938]], ids=["surplus", "cut", "cut between"])
def test_a_fault_is_selected_at_once_and_has_one_offset(show, data):
    page = show(docs.explain(data).html())
    start = len(TINY) if len(data) > len(TINY) else tensorio.open(TINY).tensors["hidden/bias"].offset
    assert [re.search(r"offset (\d+)", page.inner_text(part))[1] for part in ("#error", "#place")] == [str(start)] * 2
    assert highlighted(page) == bytes_at(data, start, len(data))
    assert page.is_visible(".segment.fault") and page.is_visible(".end")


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


NOT_FOUND = """texts => texts.filter(([name, offset, text]) => {
  search(text);
  const holders = lineage(nodeAt(model.files.find((file) => file.name === name), offset));
  return !matches.some((match) => holders.includes(match));
})"""
STATED_SIZES = """() => model.files.flatMap((file) => file.nodes.flatMap((node) => {
  const stated = node.kind !== "text" && /^([\\d,]+) bytes?( not shown)?$/.exec(summary(node));
  const own = file.leaves.filter((leaf) => leaf.node === node).reduce((sum, leaf) => sum + leaf.stop - leaf.start, 0);
  return stated && node.kind ? [[pathOf(node), Number(stated[1].replaceAll(",", "")), own]] : [];
}))"""


@pytest.mark.parametrize("format", registry.built_in())
def test_every_text_is_found_and_every_size_is_that_of_the_bytes(show, format):
    for seed in range(max(int(os.environ.get("TENSORIO_EXAMPLES", 0)) // 200, 1)):
        files = fuzz.example(format, seed, unusual=True).files
        last = list(files)[-1]
        for given in (files, files | {last: files[last][:-9]}):
            explained = docs.explain(given, format=format)
            page = show(explained.html(everything=True))
            texts = [(span.file, span.start, span.value) for span in explained if span.kind == "text"]
            texts = [text for text in texts if isinstance(text[2], str) and text[2].strip() and text[2].isprintable()]
            assert page.evaluate(NOT_FOUND, [list(text) for text in texts]) == []
            assert [row for row in page.evaluate(STATED_SIZES) if row[1] != row[2]] == []
            page.close()


def test_search_reaches_tokens_operators_and_long_texts_or_says_what_the_page_lacks(show):
    vocabulary = docs.explain(spans.gguf_with_lists(3000))
    page = show(vocabulary.html())
    enter(page, "#search", "token2999")
    assert "--all" in page.inner_text("#notice")
    enter(page, "#search", "types")
    assert page.inner_text("[aria-selected] .what").endswith("7, ... 3,000 in all]")
    page = show(vocabulary.html(everything=True))
    enter(page, "#search", "token2999")
    assert page.inner_text("#path").endswith("elements[2999]") and "--all" not in page.inner_text("#notice")
    topology = {"node": [{"op": "Prelu", "note": "x" * 500 + "it's a \\ needle"}]}
    page = show(docs.explain({"model.json": json.dumps({"modelTopology": topology}).encode()}).html())
    for text, field in (("prelu", "op"), ("it's a \\ needle", "note")):
        enter(page, "#search", text)
        assert page.inner_text("#path") == f"document.modelTopology.node[0].{field}"
        assert text in page.inner_text("[aria-selected] .what").lower()


def test_an_address_that_names_nothing_says_so(show):
    page = show(docs.explain(TINY).html())
    for address in ("tensor=absent", "field=absent", "offset=absent", "offset=1&file=absent", "offset=99999"):
        page.evaluate("address => { location.hash = address; showAddress(); }", address)
        assert address.rpartition("=")[2] in page.inner_text("#notice")
    row(page, "magic").click()
    assert page.inner_text("#notice") == ""


def test_go_to_offset_counts_in_the_file_that_was_named_and_says_so(show, tmp_path):
    write_files(tmp_path, small_models.files_of("ncnn"))
    page = show(docs.explain(tmp_path / "model.bin").html())
    for name in ("model.bin", "model.param"):
        assert page.input_value("#file") == name
        enter(page, "#goto", "5")
        assert f"of {name}" in page.inner_text("#place")
        page.select_option("#file", "model.param")


ENDS_IN_SIGHT = """name => {
  const end = new Range();
  end.setStart(name.firstChild, name.textContent.length - 6);
  end.setEnd(name.firstChild, name.textContent.length);
  const [inner, outer] = [end.getBoundingClientRect(), name.getBoundingClientRect()];
  return name.scrollWidth > name.clientWidth && outer.left <= inner.left && inner.right <= outer.right + 1;
}"""


def test_tensors_sort_by_size_and_keep_their_ends_and_the_selected_row_stays_in_sight(show):
    arrays = {f"{'module.' * 60}{n}.bias": np.ones(n * 7 % 40 + 1, "u1") for n in range(40)}
    page = show(docs.explain(small_models.files_of("safetensors", arrays)).html())
    page.check("#largest")
    assert page.locator(".row .bytes").all_inner_texts()[:3] == ["40 B", "39 B", "38 B"]
    assert page.locator(".row .name").nth(1).evaluate(ENDS_IN_SIGHT)
    page.evaluate("select(tree.rows[tree.rowsInSight])")  # the last in sight, until its long name grows the details
    selected, details = (page.locator(part).bounding_box() for part in ("[aria-selected]", "footer"))
    assert selected["y"] + selected["height"] <= details["y"]


def test_on_a_phone_the_details_are_whole(show):
    page = show(docs.explain(TINY[:950]).html(), 390)
    footer = page.locator("footer")
    assert footer.evaluate("footer => footer.scrollHeight <= footer.clientHeight")
    boxes = [page.locator(part).bounding_box() for part in ("#tree", "footer", "#hex")]
    assert all(upper["y"] + upper["height"] <= lower["y"] + 1 for upper, lower in pairwise(boxes))


COLOURS = """all => all.map(element => {
  const paint = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const over = (colour) => {
    paint.fillStyle = colour;
    paint.fillRect(0, 0, 1, 1);
    return [...paint.getImageData(0, 0, 1, 1).data];
  };
  const layers = [];
  for (let layer = element; layer; layer = layer.parentElement) layers.unshift(getComputedStyle(layer).backgroundColor);
  return [layers.map(over).at(-1), over(getComputedStyle(element).color)];
})"""


def luminance(colour):
    """As WCAG 2 defines it."""
    channels = np.array(colour[:3]) / 255
    return np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4) @ [
        0.2126,
        0.7152,
        0.0722,
    ]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_enough_contrast(show, scheme):
    page = show(docs.explain(spans.vectors("a", "b")[:-1]).html(), scheme=scheme)
    pairs = []
    for name in ("header", "data"):
        row(page, name).click()
        pairs += page.eval_on_selector_all(".line span, .row span, footer *, #legend span, small, .segment", COLOURS)
    ratios = [(max(both) + 0.05) / (min(both) + 0.05) for both in ([*map(luminance, pair)] for pair in pairs)]
    assert len(ratios) > 300 and min(ratios) >= 4.5
    assert (luminance(pairs[0][0]) > 0.3) == (scheme == "light")
