"""What Netpbm's own tools make of a file that parses."""

from __future__ import annotations

from collections.abc import Iterator

from tensorio.adapter.format import Repaired, build
from tensorio.adapter.parsed import Parsed
from tensorio.errors import Error, Finding, Note
from tensorio.schemas import netpbm


def findings(parsed: Parsed) -> Iterator[Finding]:
    images = parsed.container["images"]
    if any(image["magic"] in netpbm.PLAIN for image in images[:-1]):
        message = "has more images after one in plain text, which the specification forbids; most readers stop there"
        yield Note("runtime-rule", message, parsed.reader.source.label(parsed.files[0]))


def repaired(name: str, parsed: Parsed) -> Repaired:
    """Nothing: bytes after a raster may as well mean that its header is wrong, and then every row is shifted."""
    if len(parsed.container["surplus"]):
        raise Error("bytes follow the last image, so its header may be wrong; nothing was written")
    return Repaired({name: build(netpbm.File, parsed.container)}, [])
