"""A reference page, in the parts from which both Markdown and HTML are made."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from tensorio.docs.explaining import hexview
from tensorio.docs.reference import diagram, phrases
from tensorio.docs.reference.example import example
from tensorio.docs.reference.subject import Documented
from tensorio.docs.reference.tables import LINK, Tables, link

_LEGEND = (
    "Fields follow each other with no gaps. Offsets count from the start of their structure and are given while they "
    "are fixed. Sizes are in bytes. `le` is little-endian and `be` is big-endian. `mod` is never negative."
)
_LIMITS = "tensorio refuses a file that goes past these or past a bound in the tables above."
_EXAMPLE = "Built from the schema, with arbitrary names and values. Offsets are in hex."


def anchors(headings: Iterable[str]) -> Iterator[str]:
    """The anchors that GitHub gives the headings of a page."""
    uses: Counter[str] = Counter()
    for heading in headings:
        anchor = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        yield f"{anchor}-{uses[anchor]}" if uses[anchor] else anchor
        uses[anchor] += 1


class Page:
    def __init__(self, subject: Documented) -> None:
        self.subject = subject
        self._tables = tables = Tables(subject.files, subject.names, subject.tables)
        of_fields = [index for index in tables.by_index if index not in tables.stated]
        self._codes = [index for index in of_fields if tables.by_index[index].columns == phrases.CODES]
        self._structures = [index for index in of_fields if index not in self._codes]
        order = [*self._structures, *tables.stated, *self._codes]
        # An anchor depends on the headings before it.
        before = [subject.title, *re.findall("(?m)^#+ (.*)", subject.text), "Layout"]
        found = list(anchors([*before, *(tables.by_index[index].title for index in order)]))
        self._anchors = dict(zip(order, found[len(before) :], strict=True))
        self.boxes = {index: self._box(index) for index in self._structures}
        self.example = example(subject.format, next(iter(subject.files.values())))

    def _box(self, index: int) -> diagram.Box:
        table = self._tables.by_index[index]
        column = table.columns.index("Field") if "Field" in table.columns else 0
        holds: dict[int, list[str]] = {}
        for row in table.rows:
            name = re.sub('[`"]', "", row[column])
            for inner in dict.fromkeys(map(int, LINK.findall(" ".join(row)))):
                if inner in self._structures:
                    holds.setdefault(inner, []).extend([name] if name else [])
        return diagram.Box(table.title.replace("`", ""), self._anchors[index], holds)

    def markdown(self) -> str:
        tables = self._tables.by_index

        def spelled(match: re.Match[str]) -> str:
            article, index = match[1] or "", int(match[2])
            if article and tables[index].title[0] in "AEIO":
                article = "an "
            return f"{article}[{tables[index].title}](#{self._anchors[index]})"

        text = "\n\n".join(filter(None, self._blocks()))
        for index in self._tables.stated:  # the schema's docs cite the module's tables by title
            text = text.replace(f'"{tables[index].title}"', link(index))
        return re.sub(rf"(\ba )?{LINK.pattern}", spelled, text) + "\n"

    def _blocks(self) -> Iterator[str]:
        subject, tables = self.subject, self._tables
        yield from (f"# {subject.title}", subject.text, "## Layout")
        if len(tables.files) > 1:
            yield "\n".join(f"- {title}: {text}" for title, text in tables.files.items())
        else:
            yield from (f"The data is {text}." for text in tables.files.values() if not LINK.fullmatch(text))
        if self.boxes:
            yield f"```mermaid\n{diagram.mermaid(self.boxes)}\n```"
        if any(table.columns == phrases.MEMBERS for table in tables.by_index.values()):
            yield _LEGEND
        yield from self._sections("###", self._structures)
        if tables.types:
            yield from ("### Named types", _table(("Type", "Stored as"), list(tables.types.items())))
        yield from self._sections("##", tables.stated)
        if self._codes:
            yield from ("## Codes", *self._sections("###", self._codes))
        if subject.limits:
            rows = [(f"{limit.value:,}", limit.text) for limit in subject.limits]
            yield from ("## Limits", _LIMITS, _table(("Limit", "Meaning"), rows))
        if self.example:
            yield from ("## Example", _EXAMPLE, f"```hexdump\n{hexview.as_text(self.example)}```")

    def _sections(self, level: str, indexes: list[int]) -> Iterator[str]:
        for index in indexes:
            table = self._tables.by_index[index]
            yield from (f"{level} {table.title}", table.text, _table(table.columns, table.rows))


def _table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A Markdown table, less its empty columns."""
    used = [n for n in range(len(columns)) if any(row[n] for row in rows)]
    if not used:
        return ""
    lines = [[" ".join(row[n].split()).replace("|", "\\|") for n in used] for row in [columns, *rows]]
    lines.insert(1, ["---"] * len(used))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
