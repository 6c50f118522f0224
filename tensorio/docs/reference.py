"""`render`: the reference page of a schema."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tensorio.docs import diagram, hexview, phrases
from tensorio.docs.expressions import code
from tensorio.docs.layout import LINK, Layout
from tensorio.docs.origin import Origin

_LEGEND = (
    "Fields follow each other with no gaps. Offsets count from the start of their structure and are given while they "
    "are fixed. Sizes are in bytes. `le` is little-endian and `be` is big-endian. `mod` is never negative."
)
_EXAMPLE = "Built from the schema, with arbitrary names and values. Offsets are in hex."


def render(schema: Any, *, html: bool = False) -> str:
    """The reference page of a construct schema, as Markdown or as one self-contained HTML file.

    In place of a schema, give a format's name or `module:name`. The page's head is the docstring of the schema's
    module, and its structures have the names that they have there.
    """
    page = Page(Origin(schema))
    if html:
        from tensorio.docs.webpage import reference_page

        return reference_page(page)
    return page.markdown()


def anchors(headings: Iterable[str]) -> Iterator[str]:
    """The anchors that GitHub gives the headings of a page."""
    uses: Counter[str] = Counter()
    for heading in headings:
        anchor = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        yield anchor + f"-{uses[anchor]}" * bool(uses[anchor])
        uses[anchor] += 1


class Page:
    """A reference page, in the parts from which both Markdown and HTML are made."""

    def __init__(self, origin: Origin) -> None:
        from tensorio.docs.example import example

        self.origin = origin
        self.layout = layout = Layout(origin.files, origin.names, origin.tables())
        rest = [index for index in layout.tables if index not in layout.extra]
        self.codes = [index for index in rest if layout.tables[index].columns == phrases.CODES]
        self.structures = [index for index in rest if index not in self.codes]
        order = [*self.structures, *sorted(layout.extra), *self.codes]
        before = [origin.title, *re.findall("(?m)^#+ (.*)", origin.text), "Layout"]
        found = list(anchors([*before, *(layout.tables[index].title for index in order)]))
        self.anchors = dict(zip(order, found[len(before) :], strict=True))
        self.boxes = self._boxes()
        self.example = example(origin.format, next(iter(origin.files.values())))

    def _boxes(self) -> dict[int, diagram.Box]:
        boxes = {}
        for index in self.structures:
            table, holds = self.layout.tables[index], dict[int, list[str]]()
            column = table.columns.index("Field") if "Field" in table.columns else 0
            for row in table.rows:
                for link in dict.fromkeys(map(int, LINK.findall(" ".join(row)))):
                    if link in self.structures:
                        holds.setdefault(link, []).extend(filter(None, [re.sub('[`"]', "", row[column])]))
            boxes[index] = diagram.Box(table.title.replace("`", ""), self.anchors[index], holds)
        return boxes

    def markdown(self) -> str:
        def link(match: re.Match[str]) -> str:
            title = self.layout.tables[int(match[2])].title
            article = "an " if match[1] and title[0] in "AEIO" else match[1] or ""
            return f"{article}[{title}](#{self.anchors[int(match[2])]})"

        text = "\n\n".join(filter(None, self._blocks()))
        for index in sorted(self.layout.extra):  # the schema's docs cite the module's tables by title
            text = text.replace(f'"{self.layout.tables[index].title}"', f"\0{index}\0")
        return re.sub(rf"(\ba )?{LINK.pattern}", link, text) + "\n"

    def _blocks(self) -> Iterator[str]:
        origin, layout = self.origin, self.layout
        yield from (f"# {origin.title}", origin.text, "## Layout")
        if len(layout.files) > 1:
            yield "\n".join(f"- {title}: {text}" for title, text in layout.files.items())
        else:
            yield from (f"The data is {text}." for text in layout.files.values() if not LINK.fullmatch(text))
        if self.boxes:
            yield f"```mermaid\n{diagram.mermaid(self.boxes)}\n```"
        yield _LEGEND * any(table.columns[0] == "Offset" for table in layout.tables.values())
        yield from self._sections("###", self.structures)
        if layout.types:
            yield from ("### Named types", _table(("Type", "Stored as"), list(layout.types.items())))
        yield from self._sections("##", sorted(layout.extra))
        yield "## Codes" * bool(self.codes)
        yield from self._sections("###", self.codes)
        if limits := [(code(name), f"{value:,}", docs) for name, value, docs in origin.limits()]:
            yield from (
                "## Limits",
                "tensorio refuses a file that goes past these or past a bound in the tables above.",
            )
            yield _table(("Limit", "Value", "Meaning"), limits)
        if self.example:
            yield from ("## Example", _EXAMPLE, f"```hexdump\n{hexview.as_text(self.example)}```")

    def _sections(self, level: str, indexes: list[int]) -> Iterator[str]:
        for index in indexes:
            table = self.layout.tables[index]
            yield from (f"{level} {table.title}", table.text, _table(table.columns, table.rows))


def _table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A Markdown table, less its empty columns."""
    used = [n for n in range(len(columns)) if any(row[n] for row in rows)]
    lines = [[" ".join(row[n].split()).replace("|", "\\|") for n in used] for row in [columns, *rows]]
    lines.insert(1, ["---"] * len(used))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if used else ""
