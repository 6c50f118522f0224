"""Repairing a ZIP archive."""

from __future__ import annotations

from collections.abc import Sequence

from tensorio.adapter import padding
from tensorio.errors import Error
from tensorio.formats.archive import rules
from tensorio.formats.archive.read import Archive
from tensorio.formats.archive.write import Item, Style, laid_out, rewritten
from tensorio.schemas import fields


def repaired(items: Sequence[Item], archive: Archive) -> tuple[fields.Rope, list[str]]:
    """A file that is an archive of these items and nothing else, and what was dropped from the old one."""
    if not (actions := dropped(archive)):
        return rewritten(items, archive), []
    return laid_out(items, style=Style(comment=archive.container["end"]["comment"])), actions


def dropped(archive: Archive) -> list[str]:
    """A sentence for each thing that a file holds besides its archive. Raises `Error` for what may be data."""
    for name, _ in rules.unlisted(archive):
        raise Error(f"the member {name!r} is not in the directory, and nothing says whether it was deleted or lost")
    around = {
        "before the first member": archive.reader.source.read(archive.file)[: archive.start],
        "after the archive": archive.container["surplus"],
    }
    return [padding.dropped(data, where) for where, data in around.items() if len(data)]
