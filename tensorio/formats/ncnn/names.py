"""How a graph and its weights find each other: `X.param` or `X.param.bin` goes with `X.bin`.

Unity imports only files of certain suffixes, so there `X.param.bytes` goes with `X.bin.bytes`.
"""

from __future__ import annotations

import os
import re

from tensorio.files.source import Source

TEXT, BINARY, WEIGHTS = ".param", ".param.bin", ".bin"
_PARTS = re.compile(r"(.*?)(\.param\.bin|\.param|\.bin)(\.bytes|\.gz|)", re.IGNORECASE | re.DOTALL)


def _parts(name: str) -> tuple[str, str, str]:
    """A name's stem, its suffix in lower case, and Unity's or gzip's suffix if it has that."""
    if match := _PARTS.fullmatch(name):
        return match[1], match[2].lower(), match[3]
    return os.path.splitext(name)[0], "", ""


def kind_of(name: str) -> str:
    """`TEXT`, `BINARY` or `WEIGHTS`, or nothing for any other name."""
    return _parts(name)[1]


def _named_like(name: str, *suffixes: str) -> list[str]:
    stem, _, wrapper = _parts(name)
    spellings = [stem + spelled for suffix in suffixes for spelled in (suffix, suffix.upper())]
    if wrapper:
        spellings = [spelling + wrapper for spelling in spellings] + spellings
    return [spelling for spelling in spellings if spelling.lower() != name.lower()]


def weights_for(graph: str) -> list[str]:
    """The names that the weights of a graph may have, the usual one first."""
    # Unity's users also write `X.param.txt`, or `X_param.bytes` with `X_bin.bytes`.
    unity = re.fullmatch(r"(.*[._-])param\.(?:txt|bytes)", graph, re.DOTALL)
    return list(dict.fromkeys([*_named_like(graph, WEIGHTS), *([f"{unity[1]}bin.bytes"] if unity else [])]))


def weights_to_write(graph: str) -> str:
    return next(iter(weights_for(graph)), graph + WEIGHTS)


def other_graph(source: Source) -> str | None:
    """A graph beside the entry that has the same stem, the text form first."""
    return next((name for name in _named_like(source.entry, TEXT, BINARY) if name in source), None)


def graph_beside(source: Source) -> str | None:
    """If the entry is named like weights: the graph that goes with it."""
    return other_graph(source) if kind_of(source.entry) == WEIGHTS else None
