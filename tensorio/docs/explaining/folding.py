"""Cutting the long lists of a file short, so that it fits a terminal."""

from __future__ import annotations

from collections import Counter
from itertools import accumulate, groupby

from tensorio.docs.explaining import paths
from tensorio.docs.explaining.spans import Span

_LARGEST_STRUCT = 24
"""Named siblings are taken for the fields of a structure, and never folded, up to this many."""
_LEAST_KEPT = 2
_NEVER = 1 << 62


def shortened(spans: list[Span], most: int) -> list[Span]:
    """About `most` spans: as many of the first items of every list as fit, the fault, and a span for each rest."""
    if len(spans) <= most:
        return spans
    ranks = _ranks(spans)
    counts = sorted(Counter(ranks).items())
    totals = accumulate(count for _, count in counts)
    too_many = (rank for (rank, _), total in zip(counts, totals, strict=True) if total > most)
    keep = max(next(too_many, _NEVER), _LEAST_KEPT)
    kept: list[Span] = []
    for is_kept, run in groupby(zip(ranks, spans, strict=True), lambda pair: pair[0] < keep):
        group = [span for _, span in run]
        kept += group if is_kept else [_folded(group)]
    return kept


def _ranks(spans: list[Span]) -> list[int]:
    """For each span, how many items of every list must be kept before it is."""
    known = {"": 0}
    siblings: Counter[str] = Counter()

    def rank_of(path: str) -> int:
        if path not in known:
            parent = paths.parent(path)
            own = paths.index_of(path[len(parent) :])
            if own is None:
                siblings[parent] += 1
                own = siblings[parent] if siblings[parent] > _LARGEST_STRUCT else 0
            known[path] = max(own, rank_of(parent))
        return known[path]

    ranks: list[int] = []
    tensors = 0
    for span in spans:
        if span.kind == "tensor":
            ranks.append(tensors)
            tensors += 1
        elif span.kind == "filler" and ranks:  # it goes with what it follows
            ranks.append(ranks[-1])
        else:
            ranks.append(0 if span.kind == "fault" else _NEVER if span.kind == "folded" else rank_of(span.path))
    return ranks


def _folded(spans: list[Span]) -> Span:
    """One span for many. Its value is the number of tensors that start in them."""
    first, last = spans[0], next((span for span in reversed(spans) if span.kind != "filler"), spans[-1])
    owner = paths.common(first.field, last.field).removesuffix(paths.MORE).removesuffix(".")
    tensors = sum(span.kind == "tensor" and not span.before for span in spans)
    return Span(first.file, first.start, spans[-1].stop, paths.below(owner, paths.MORE), tensors, "folded")
