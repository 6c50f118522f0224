"""How a graph and its weights find each other: `X.param` or `X.param.bin` goes with `X.bin`."""

from __future__ import annotations

import os

from tensorio.files.source import Source

TEXT, BINARY, WEIGHTS = ".param", ".param.bin", ".bin"


def is_weights(name: str) -> bool:
    return name.lower().endswith(WEIGHTS) and not name.lower().endswith(BINARY)


def weights_for(graph: str) -> list[str]:
    """The names that the weights of a graph may have, the usual one first."""
    stem = graph[: -len(BINARY)] if graph.lower().endswith(BINARY) else os.path.splitext(graph)[0]
    return [name for name in (stem + WEIGHTS, stem + WEIGHTS.upper()) if name.lower() != graph.lower()]


def weights_to_write(graph: str) -> str:
    return next(iter(weights_for(graph)), graph + WEIGHTS)


def graph_beside(source: Source) -> str | None:
    """If the entry is named like weights: the graph that goes with it, the text form first."""
    stem = source.entry[: -len(WEIGHTS)]
    names = [stem + spelled for suffix in (TEXT, BINARY) for spelled in (suffix, suffix.upper())]
    return next(filter(source.exists, names), None) if is_weights(source.entry) else None
