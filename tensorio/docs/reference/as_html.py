"""A reference page as HTML: its Markdown, with a list of contents, a drawn diagram and a coloured example."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from html import escape
from itertools import cycle, pairwise
from urllib.parse import quote

from markdown_it import MarkdownIt
from markdown_it.token import Token

from tensorio.docs import webpage
from tensorio.docs.explaining import hexview
from tensorio.docs.reference import diagram, phrases
from tensorio.docs.reference.page import Page, anchors

_LONG_NAME = re.compile(r"\w{15,}")
_BETWEEN_WORDS = re.compile(r"(?<=_)(?=[^_])|(?<=[a-z])(?=[A-Z])")


def document(page: Page) -> str:
    markdown = MarkdownIt("commonmark", {"html": False}).enable("table")
    tokens = markdown.parse(page.markdown())
    example = "".join(map(_example_line, page.example))
    drawn = {"mermaid": diagram.tree(page.boxes), "hexdump": f'<div class="hexdump">{example}</div>'}
    for token in tokens:
        if token.type == "fence" and token.info in drawn:
            token.type, token.content = "html_block", drawn[token.info]
    _label_cells(tokens)
    _break_long_names(tokens)
    links = _anchor_headings(tokens)
    main = markdown.renderer.render(tokens, markdown.options, {})
    main = main.replace("<table", '<div class="table"><table').replace("</table>", "</table></div>")
    # The style sheet shows one of the two lists: beside the text, or folded above it in a narrow window.
    contents = f"<nav><div>{links}</div><details><summary>Contents</summary>{links}</details></nav>"
    body = f"{contents}\n<main>\n{main}</main>"
    return webpage.document(page.subject.title.replace("`", ""), body, "reference/page.css")


def index(pages: Mapping[str, str]) -> str:
    """A page that links to others, which are given by file name."""
    titles = {name: page.partition("<title>")[2].partition("</title>")[0] for name, page in pages.items()}
    links = "".join(f'<li><a href="{quote(name)}">{title}</a></li>' for name, title in titles.items())
    return webpage.document(
        "Formats", f"<nav></nav>\n<main><h1>Formats</h1><ul>{links}</ul></main>", "reference/page.css"
    )


def _example_line(line: hexview.Line) -> str:
    """The bytes and their label are two boxes, so that a long label wraps beside the bytes."""
    boxes, column = ["", ""], 0
    for style, text in line:
        boxes[column >= hexview.LABEL_COLUMN] += f'<span class="{style}">{escape(text)}</span>'
        column += len(text)
    return f"<p><span>{boxes[0]}</span><span>{boxes[1]}</span></p>"


def _anchor_headings(tokens: Sequence[Token]) -> str:
    """Give each heading its anchor. Returns the links to the sections."""
    headings = [(token, inline.content) for token, inline in pairwise(tokens) if token.type == "heading_open"]
    links = []
    for (token, text), anchor in zip(headings, anchors(text for _, text in headings), strict=True):
        token.attrSet("id", anchor)
        if token.tag in ("h2", "h3"):
            links.append(f'<a class="{token.tag}" href="#{anchor}">{escape(text.replace("`", ""))}</a>')
    return "".join(links)


def _break_long_names(tokens: Sequence[Token]) -> None:
    """Let a line end between the words of a long name, which would else make its table wider than the page."""
    for child in (child for token in tokens for child in token.children or ()):
        if child.type in ("code_inline", "text") and _LONG_NAME.search(child.content):
            html = _LONG_NAME.sub(lambda name: _BETWEEN_WORDS.sub("<wbr>", name[0]), escape(child.content))
            child.type, child.content = "html_inline", html if child.type == "text" else f"<code>{html}</code>"


def _label_cells(tokens: Sequence[Token]) -> None:
    """Tell each cell its column, so that a narrow window can show a row as a card."""
    table, columns, turns = tokens[0], list[str](), cycle([""])
    for token, following in pairwise(tokens):
        if token.type == "table_open":
            table, columns = token, []
        elif token.type == "th_open":
            columns.append(following.content)
        elif token.type == "thead_close":
            turns = cycle(columns)
            table.attrSet("class", "codes" if tuple(columns) == phrases.CODES else "fields")
        elif token.type == "td_open":
            token.attrSet("data-column", next(turns))
