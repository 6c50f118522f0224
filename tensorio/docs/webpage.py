"""HTML pages that need no other file."""

from __future__ import annotations

import base64
import hashlib
from html import escape
from importlib.resources import files
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from tensorio.docs import diagram, phrases

if TYPE_CHECKING:
    from tensorio.docs.reference import Page


def resource(name: str) -> str:
    return files("tensorio.docs").joinpath(name).read_text(encoding="utf-8")


def document(title: str, body: str, stylesheet: str, script: str = "") -> str:
    """A page whose policy lets it load nothing and run only `script`."""
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<meta http-equiv="Content-Security-Policy" '
        f"content=\"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'\">\n"
        f"<title>{escape(title)}</title>\n<style>\n{resource('theme.css')}{resource(stylesheet)}</style>\n"
        f"<body>\n{body}\n{f'<script>{script}</script>' * bool(script)}</body>\n</html>\n"
    )


def reference_page(page: Page) -> str:
    """The page's Markdown as HTML, with a table of contents, a drawn diagram and a coloured example."""
    from markdown_it import MarkdownIt

    from tensorio.docs.reference import anchors

    example = "\n".join(
        "".join(f'<span class="{style}">{escape(text)}</span>' for style, text in line) for line in page.example
    )
    drawn = {"mermaid": diagram.tree(page.boxes), "hexdump": f'<pre class="hexdump">{example}</pre>'}
    markdown = MarkdownIt("commonmark", {"html": False}).enable("table")
    tokens: list[Any] = markdown.parse(page.markdown())
    ids = anchors(following.content for token, following in pairwise(tokens) if token.type == "heading_open")
    contents: list[str] = []
    columns: list[str] = []
    column, table = 0, tokens[0]
    for token, following in pairwise([*tokens, tokens[0]]):
        if token.type == "heading_open":
            anchor, text = next(ids), escape(following.content.replace("`", ""))
            token.attrSet("id", anchor)
            contents += [f'<a class="{token.tag}" href="#{anchor}">{text}</a>'] * (token.tag in ("h2", "h3"))
        elif token.type == "fence" and token.info in drawn:
            token.type, token.content = "html_block", drawn[token.info]
        elif token.type == "table_open":
            table, columns, column = token, [], 0
        elif token.type == "th_open":
            columns.append(following.content)
            table.attrSet("class", "codes" if tuple(columns) == phrases.CODES else "fields")
        elif token.type == "td_open":
            token.attrSet("data-column", columns[column % len(columns)])
            column += 1
    main = markdown.renderer.render(tokens, markdown.options, {})
    body = f"<nav>{''.join(contents)}</nav>\n<main>\n{main}</main>"
    return document(page.origin.title.replace("`", ""), body, "reference.css")
