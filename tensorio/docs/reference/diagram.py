"""Which structure holds which: as Mermaid for Markdown, and as nested lists that CSS draws as a tree."""

from __future__ import annotations

from collections.abc import Mapping
from html import escape
from typing import NamedTuple


class Box(NamedTuple):
    title: str
    anchor: str
    holds: Mapping[int, list[str]]
    """For each box inside this one, the fields that lead to it."""


def _label(names: list[str]) -> str:
    return ", ".join(names[:2]) + (", ..." if len(names) > 2 else "")


def _quoted(text: str) -> str:
    return '"' + "".join(f"#{ord(letter)};" if letter in '"#<>`' else letter for letter in text) + '"'


def mermaid(boxes: Mapping[int, Box]) -> str:
    ids = {key: f"n{number}" for number, key in enumerate(boxes)}
    lines = [f"  {ids[key]}[{_quoted(box.title)}]" for key, box in boxes.items()]
    for key, box in boxes.items():
        for inner, names in box.holds.items():
            label = f"|{_quoted(_label(names))}|" if names else ""
            lines.append(f"  {ids[key]} -->{label} {ids[inner]}")
    return "\n".join(["flowchart LR", *lines])


def tree(boxes: Mapping[int, Box]) -> str:
    """Each box is opened once, at its place nearest to a root."""
    parents: dict[int, int | None] = {}
    for root in boxes:
        queue = [] if root in parents else [root]
        parents.setdefault(root, None)
        for key in queue:
            fresh = [inner for inner in boxes[key].holds if inner not in parents]
            parents |= dict.fromkeys(fresh, key)
            queue += fresh

    def item(key: int, parent: int | None, names: list[str]) -> str:
        box, is_home = boxes[key], parents[key] == parent
        inside = "".join(item(inner, key, via) for inner, via in box.holds.items()) if is_home else ""
        via = f"<small>{escape(_label(names))}</small>" if names else ""
        link = f'<a class="{"box" if is_home else "box again"}" href="#{escape(box.anchor)}">'
        return f"<li>{link}{via}{escape(box.title)}</a>{f'<ul>{inside}</ul>' if inside else ''}</li>"

    roots = "".join(item(key, None, []) for key, parent in parents.items() if parent is None)
    return f'<div class="diagram"><ul>{roots}</ul></div>'
