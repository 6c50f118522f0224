"""Why a group's shards do not fit its tensors: what was probably done to them."""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

from tensorio.schemas import fields

_NUMBERED = re.compile(r"shard(\d{1,9})of(\d{1,9})")
_NUMBER = r"\d{1,9}"
_SAMPLE = 256
_KIB = 1024


class Blame(NamedTuple):
    shard: int
    sentence: str
    weights_intact: bool = False
    """Whether all that is wrong is bytes after the last tensor."""


def likely_cause(files: list[str], sizes: list[int], needed: int) -> Blame:
    """For shards of these sizes, whose tensors take `needed` bytes."""
    found, last = sum(sizes), len(files) - 1
    promised = int(match[2]) if files and (match := _NUMBERED.search(files[0])) else len(files)
    if not files or promised != len(files):
        return Blame(last, f"The manifest lists {len(files)} of its {promised or 'needed'} shards")
    counts = Counter(sizes[:-1])
    usual = max(counts, key=lambda size: (counts[size], size if found < needed else -size), default=0)
    odd = [index for index, size in enumerate(sizes[:-1]) if size != usual]
    if len(sizes) == 2 and found < needed and sizes[0] < sizes[1]:
        odd = [0]
    if len(sizes) == 2 and found > needed > sizes[1] and sizes[0] % _KIB and not (needed - sizes[1]) % _KIB:
        odd = [0]  # without the surplus, the first would have the round size that writers cut at
    if not odd and found > needed > 0 and found in (2 * needed, 4 * needed):
        return Blame(last, "The shards are probably from a less quantized export than the manifest")
    culprit = odd[0] if odd else last
    if found > needed:
        sentence = "This shard was probably altered in transfer, or is from another export of the model"
        return Blame(culprit, sentence, weights_intact=not odd and found - needed <= sizes[-1])
    sentence = "The download of this shard was probably cut short"
    if needed in (2 * found, 4 * found):
        sentence += ", or the shards are from a more quantized export than the manifest"
    return Blame(culprit, sentence)


def copies(data: fields.Data, needed: int) -> int:
    """How many times over `data` holds its first `needed` bytes and nothing else, judged by their ends; else 1."""
    count, rest = divmod(len(data), needed) if needed else (1, 0)
    if count < 2 or rest:
        return 1

    def ends(copy: int) -> bytes:
        whole = data[copy * needed : (copy + 1) * needed]
        return bytes(whole[:_SAMPLE]) + bytes(whole[_SAMPLE:][-_SAMPLE:])

    first = ends(0)
    is_constant = first[4:] == first[:-4]  # which would repeat just as well in an export of a wider type
    return count if not is_constant and first == ends(1) == ends(count - 1) else 1


def repeats_throughout(data: fields.Data, count: int) -> bool:
    """Whether `data` is `count` equal parts, judged by every byte."""
    size = len(data) // count
    earlier, later = data[: len(data) - size], data[size:]
    cuts = (slice(start, start + _KIB**2) for start in range(0, len(later), _KIB**2))
    return all(bytes(earlier[cut]) == bytes(later[cut]) for cut in cuts)


def displaced(files: list[str], sizes: list[int]) -> int | None:
    """Among shards that are named as the converter's, whose last alone is short, the index of a short one before it."""
    short = [index for index, size in enumerate(sizes) if size != sizes[-1]]
    if len(short) == 1 and sizes[short[0]] < sizes[-1] and all(map(_NUMBERED.search, files)):
        return short[0]
    return None


def numbers_in(name: str) -> list[int]:
    return list(map(int, re.findall(_NUMBER, name)))


def disorder(files: list[str]) -> str | None:
    """Why shards that are numbered in their names seem to be listed in the wrong order, if they do."""
    if len(files) < 2:
        return None
    numbers = list(map(numbers_in, files))
    if numbers == sorted(numbers) or len({re.sub(_NUMBER, "0", file) for file in files}) > 1:
        return None
    lexical = files == sorted(files)
    if not lexical and not _NUMBERED.search(files[0]):
        return None
    index = next(index for index in range(1, len(files)) if numbers[index] < numbers[index - 1])
    order = "in lexical rather than numeric order" if lexical else "out of order"
    return f"lists its shards {order} ({files[index - 1]!r} before {files[index]!r}), which scrambles the values"
