"""What the sizes and names of a group's shards show when they do not fit its tensors."""

from __future__ import annotations

import re
from collections import Counter

from tensorio.schemas import fields

_NUMBERED = re.compile(r"shard(\d{1,9})of(\d{1,9})")
_NUMBER = r"\d{1,9}"
_SAMPLE = 256
_KIB = 1024


def odd_shard(sizes: list[int], is_too_long: bool) -> int | None:
    """The first shard whose size a writer would not give it: all but the last have one size."""
    counts = Counter(sizes[:-1])
    usual = max(counts, key=lambda size: (counts[size], -size if is_too_long else size), default=0)
    return next((index for index, size in enumerate(sizes[:-1]) if size != usual), None)


def evidence(files: list[str], sizes: list[int], needed: int) -> tuple[int, str]:
    """The shard to look at when tensors take `needed` bytes, and a sentence on why, if there is more to say."""
    found, last = sum(sizes), len(files) - 1
    promised = int(match[2]) if files and (match := _NUMBERED.search(files[0])) else len(files)
    if not files or promised != len(files):
        return last, f"The manifest lists {len(files)} of its {promised or 'needed'} shards"
    if (odd := odd_shard(sizes, found > needed)) is not None:
        return odd, "This shard differs in size from the others"
    if found < needed and len(sizes) == 2 and sizes[0] < sizes[1]:
        return 0, "This shard is smaller than the last"
    if max(found, needed) in (2 * min(found, needed), 4 * min(found, needed)):
        return last, "An export with another quantization would have that size"
    return last, ""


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
    numbers = list(map(numbers_in, files))
    if numbers == sorted(numbers) or len({re.sub(_NUMBER, "0", file) for file in files}) > 1:
        return None
    lexical = files == sorted(files)
    if not lexical and not _NUMBERED.search(files[0]):
        return None
    index = next(index for index in range(1, len(files)) if numbers[index] < numbers[index - 1])
    order = "in lexical rather than numeric order" if lexical else "out of order"
    return f"lists its shards {order} ({files[index - 1]!r} before {files[index]!r}), which scrambles the values"
