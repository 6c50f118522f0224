"""Reading one group of a manifest from its shards, and saying why if they do not fit it."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import Counter
from itertools import accumulate
from typing import Any, NamedTuple

from tensorio.errors import FormatError, MissingFileError
from tensorio.files.source import Source
from tensorio.formats.tfjs.entries import STRINGS, Site
from tensorio.schemas import fields, tfjs
from tensorio.tensor import Tensor

_NUMBERED = re.compile(r"shard(\d{1,9})of(\d{1,9})")


class Group(NamedTuple):
    """A group as it was read."""

    stated: dict[str, Any]
    """Its object in the manifest."""
    files: list[str]
    sizes: list[int]
    surplus: fields.Payload = b""


def sites_of(source: Source, entries: list[Any], number: int, field: str, reading: int = 0) -> list[Site]:
    """`field` is the path of `entries` in that reading of the source."""
    sites: list[Site] = []
    try:
        for entry in entries:
            sites.append(Site(number, entry))
    except fields.Malformed as error:
        raise source.field_error(str(error), f"{field}[{len(sites)}].quantization", reading) from None
    return sites


def read(
    source: Source, stated: dict[str, Any], files: list[str], sites: list[Site], strict: bool, header_only: bool = False
) -> tuple[Group, list[Tensor]]:
    """With `header_only`, shards that are missing or do not fit leave the tensors without payloads."""
    try:
        parsed = source.parse(tfjs.Weights, files, entries=stated["weights"], strict=strict and not header_only)
    except FormatError as error:
        if header_only and (isinstance(error, MissingFileError) or error.kind == "truncated"):
            return Group(stated, files, []), _listed(source, files, sites)
        if error.kind in ("truncated", "surplus-bytes"):
            raise _misfit(source, files, sites, error) from None
        raise
    sizes = [len(source.read(file)) for file in files]
    if strict and not header_only and (short := _displaced(files, sizes)) is not None:
        cause = "is the one short shard of its group but not the last, so shard files were probably swapped"
        raise source.error(f"{cause}; if the order is right, pass strict=False", files[short], 0, kind="shard-order")
    homes, starts = files or [source.entry], [0, *accumulate(sizes[:-1])]
    tensors, position = [], 0
    for site, values in zip(sites, parsed["weights"], strict=True):
        entry, codec = site.entry, site.codec
        payload, shard = values.raw if codec is STRINGS else values, bisect_right(starts, position) - 1
        offset = position - starts[shard]
        tensor = Tensor(entry["name"], tuple(map(int, entry["shape"])), codec, payload, homes[shard], offset, site)
        tensors.append(tensor)
        position += tensor.nbytes
    return Group(stated, files, sizes, parsed["surplus"]), tensors


def _listed(source: Source, files: list[str], sites: list[Site]) -> list[Tensor]:
    """Tensors have a place up to the first strings, if the size of a whole shard is known."""
    sizes = [tfjs.stored_size(site.entry) for site in sites]
    total = sum(sizes)
    whole = max((len(source.read(file)) for file in files if source.exists(file)), default=0)
    if len(files) == 1 or not (len(files) - 1) * whole < total <= len(files) * whole:
        whole = 0
    tensors, position, placed = [], 0, bool(files)
    for site, size in zip(sites, sizes, strict=True):
        shape = tuple(map(int, site.entry["shape"]))
        tensor = Tensor(site.entry["name"], shape, site.codec, None, site=site, nbytes=size)
        tensors.append(tensor)
        if placed and (whole or len(files) == 1 or not position):
            shard = min(position // whole, len(files) - 1) if whole else 0
            tensor.file, tensor.offset = files[shard], position - shard * whole
        position += size
        placed = placed and not (site.codec is STRINGS and size)
    return tensors


def _misfit(source: Source, files: list[str], sites: list[Site], error: FormatError) -> FormatError:
    sizes = [len(source.read(file)) for file in files]
    found, missing, lost = sum(sizes), 0, ""
    if error.kind == "truncated":
        first = int(re.findall(r"\d+", error.field or "0")[0])
        missing = error.missing + sum(tfjs.stored_size(site.entry) for site in sites[first + 1 :])
        needed, lost = found + missing, f"; tensor {sites[first].entry['name']!r} and those after it do not fit"
        amount = f"{missing:,} bytes too short"
        if any(site.codec is STRINGS for site in sites[first:]):
            amount = f"at least {amount}"
    else:
        entries = [site.entry for site in sites]
        needed = found - len(source.parse(tfjs.Weights, files, entries=entries, strict=False)["surplus"])
        amount = f"{found - needed:,} bytes too long"
    culprit, likely = _likely_cause(files, sizes, needed)
    group = f"group {sites[0].group + 1}" if sites else "a group with no tensors"
    cause = f"{group} is {amount}: its shards hold {found:,} bytes and its tensors take {needed:,}{lost}. {likely}"
    offset = max(min(sizes[culprit], sizes[culprit] + needed - found), 0) if files else 0
    return source.error(cause, files[culprit] if files else None, offset, error.field, kind=error.kind, missing=missing)


def _likely_cause(files: list[str], sizes: list[int], needed: int) -> tuple[int, str]:
    """The index of the shard to blame, and a sentence."""
    found, last = sum(sizes), len(files) - 1
    promised = int(match[2]) if files and (match := _NUMBERED.search(files[0])) else len(files)
    if not files or promised != len(files):
        return last, f"The manifest lists {len(files)} of its {promised or 'needed'} shards"
    counts = Counter(sizes[:-1])
    usual = max(counts, key=lambda size: (counts[size], size if found < needed else -size), default=0)
    odd = [index for index, size in enumerate(sizes[:-1]) if size != usual]
    if len(sizes) == 2 and sizes[0] < sizes[1] and found < needed:
        odd = [0]
    if not odd and found > needed > 0 and found in (2 * needed, 4 * needed):
        return last, "The shards are probably from a less quantized export than the manifest"
    culprit = odd[0] if odd else last
    if found > needed:
        return culprit, "This shard was probably altered in transfer, or is from another export of the model"
    likely = "The download of this shard was probably cut short"
    if needed in (2 * found, 4 * found):
        likely += ", or the shards are from a more quantized export than the manifest"
    return culprit, likely


def _displaced(files: list[str], sizes: list[int]) -> int | None:
    """Among shards that are named as the converter's, whose last alone is short, the index of a short one before it."""
    short = [index for index, size in enumerate(sizes) if size != sizes[-1]]
    if len(short) == 1 and sizes[short[0]] < sizes[-1] and all(map(_NUMBERED.search, files)):
        return short[0]
    return None


def disorder(files: list[str]) -> str | None:
    """Why shards that are numbered in their names seem to be listed in the wrong order, if they do."""
    if len(files) < 2:
        return None
    parts = [re.split(r"(\d{1,9})", file) for file in files]
    numbers = [list(map(int, part[1::2])) for part in parts]
    if numbers == sorted(numbers) or any(part[::2] != parts[0][::2] for part in parts):
        return None
    lexical = files == sorted(files)
    if not lexical and not _NUMBERED.search(files[0]):
        return None
    index = next(index for index in range(1, len(files)) if numbers[index] < numbers[index - 1])
    order = "in lexical rather than numeric order" if lexical else "out of order"
    return f"lists its shards {order} ({files[index - 1]!r} before {files[index]!r}), which scrambles the values"
