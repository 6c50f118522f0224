"""What Netpbm's own tools make of a file that parses."""

from __future__ import annotations

from collections.abc import Iterator

from tensorio.adapter.parsed import Parsed
from tensorio.errors import Finding, Note
from tensorio.schemas import netpbm


def findings(parsed: Parsed) -> Iterator[Finding]:
    images = parsed.container["images"]
    if any(image["magic"] in netpbm.PLAIN for image in images[:-1]):
        message = "has more images after one in plain text, which the specification forbids; most readers stop there"
        yield Note("runtime-rule", message, parsed.reader.source.label(parsed.files[0]))
