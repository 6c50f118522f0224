"""The index that the Hugging Face Hub puts beside the shards of a safetensors or PyTorch model."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from tensorio.adapter import hub_config, registry, shards
from tensorio.adapter.format import build
from tensorio.adapter.parsed import Changes, Parsed
from tensorio.adapter.reader import Reader
from tensorio.errors import Error, Finding, FormatError, MissingFileError, Note
from tensorio.files import paths
from tensorio.files.source import Source
from tensorio.host import threads
from tensorio.schemas import fields, safetensors
from tensorio.tensor import Tensor

T = TypeVar("T")

_DEFAULT_SHARD_SIZE = 5_000_000_000
_AT_ONCE = 16
_MOST_SEARCHED = 1 << 20
"""How far into a JSON file `weight_map` is looked for. Only the index's few `metadata` come before it."""


class Sharded(NamedTuple):
    container: Any
    files: list[str]
    """The shards' names."""
    tensors: list[Tensor]
    stale: list[Tensor]
    """Copies of tensors in other shards than the index names. Loaders go by the index."""
    absent: list[str]
    """The names in the index that no shard has. Only a lenient reading gets so far."""


def names_index(name: str) -> bool:
    return name.lower().endswith(".json")


def require_same_form(name: str, parsed: Parsed, is_sharded: bool) -> None:
    """A repair neither joins shards nor cuts them, so the copy's name must not promise that."""
    is_hub_name = not {"safetensors", "torch"}.isdisjoint(registry.by_suffix(name))
    if name != parsed.files[0] and is_hub_name and names_index(name) != is_sharded:
        form, way = ("an index and its shards", "ends") if is_sharded else ("a single file", "does not end")
        raise Error(f"the copy is {form}, which {name!r} is no name for; give one that {way} in .index.json")


def first_shard(head: bytes, source: Source) -> bytes | None:
    """If the entry is an index: the name of a shard as its text spells it, which is empty if it has none."""
    if not re.match(rb"(\xef\xbb\xbf)?\s*\{", head):
        return None
    text = bytes(source.data[:_MOST_SEARCHED])
    found = re.search(rb'"weight_map"\s*:(?:\s*\{\s*"(?:[^"\\]|\\.)*"\s*:\s*"([^"]*))?', text)
    return None if found is None else found[1] or b""


def read(
    reader: Reader,
    read_shard: Callable[[str], Sequence[Tensor]],
    headers: Callable[[int], Sequence[tuple[int, int]]] | None = None,
) -> Sharded:
    """The entry as an index, and the tensors that `read_shard` finds in its shards.

    `headers` gives, for the size of a shard, the ranges that reading it will likely need besides its start.
    """
    container = reader.parse(safetensors.Index)
    stated = container["index"].value["weight_map"]
    normal = {shard: paths.normal(shard) for shard in set(stated.values())}
    homes = {name: normal[shard] for name, shard in stated.items()}
    files = sorted(set(normal.values()))
    reader.source.expect(files)
    if headers:
        _prefetch(reader.source, files, headers)
    found: dict[str, Sequence[Tensor]] = {}
    for shard in files:
        try:
            found[shard] = read_shard(shard)
        except MissingFileError:
            if not reader.header_only:
                raise
    tensors = [tensor for shard, listed in found.items() for tensor in listed if homes.get(tensor.name, shard) == shard]
    stale = [tensor for shard, listed in found.items() for tensor in listed if homes.get(tensor.name, shard) != shard]
    present = {tensor.name for tensor in tensors}
    absent = [name for name, shard in homes.items() if name not in present and shard in found]
    for name in absent:
        elsewhere = next((tensor.file for tensor in stale if tensor.name == name), None)
        if elsewhere or reader.strict:
            raise _not_in_shard(reader, name, homes[name], elsewhere)
    return Sharded(container, files, tensors, stale, absent)


def _prefetch(source: Source, names: list[str], headers: Callable[[int], Sequence[tuple[int, int]]]) -> None:
    """Remote shards are asked side by side. One that fails does so again, with its cause, when it is read."""

    def fetch(name: str) -> None:
        with suppress(FormatError):
            file = source.file(name)
            file.prefetch(headers(file.size))

    if source.store is not None:
        threads.spread(fetch, names, _AT_ONCE)


def _not_in_shard(reader: Reader, name: str, shard: str, elsewhere: str | None) -> FormatError:
    cause = f"has no tensor {name!r}, though the index says so" + (f"; it is in {elsewhere!r}" if elsewhere else "")
    return reader.source.error(cause, shard, 0, "header", kind="shard-order" if elsewhere else "malformed")


def findings(source: Source, sharded: Sharded) -> Iterator[Finding]:
    if (encoding := json.detect_encoding(source.head())) != "utf-8":
        saved = "starts with a byte order mark" if encoding == "utf-8-sig" else f"is in {encoding.upper()}"
        message = f"{saved}, but transformers reads an index only as plain UTF-8"
        yield Finding("runtime-rule", message, source.label(source.entry), 0)
    whole = hub_config.WHOLE_FILES.get(source.entry)
    if whole and whole not in sharded.files and whole in (source.original or source).variant({}):
        message = f"transformers ignores these shards and loads {whole!r}, which lies beside them"
        yield Note("stale-copy", message, source.label(source.entry), 0)
    for tensor in sharded.stale:
        message = f"holds another copy of tensor {tensor.name!r}, which is ignored: the index names a different shard"
        yield Note("stale-copy", message, source.label(tensor.file or ""), tensor.offset, tensor.name)


def absent_dropped(sharded: Sharded, total_size: int) -> list[str]:
    """A sentence for each name that a repair takes out of the index. `total_size` is that of the tensors present.

    Writers have listed tied weights that they did not store. Only the stated size tells those from lost tensors.
    """
    stated = sharded.container["index"].value.get("metadata")
    if sharded.absent and not (isinstance(stated, dict) and stated.get("total_size") == total_size):
        raise Error(f"no shard has tensor {sharded.absent[0]!r}, and `total_size` does not show that nothing is lost")
    return [f"removed {name!r} from the index, since no shard has it" for name in sharded.absent]


def cut(tensors: list[Tensor], size_of: Callable[[Tensor], int], shard_size: int | None) -> list[list[Tensor]]:
    return shards.cut(tensors, size_of, _DEFAULT_SHARD_SIZE if shard_size is None else shards.checked_size(shard_size))


def named(index_name: str, items: Collection[T], suffix: str) -> dict[str, T]:
    """One item for each shard, by the name that the shard has beside this index."""
    pattern, stem = "{stem}-{number:05}-of-{count:05}{suffix}", registry.stem(index_name)
    return dict(zip(shards.numbered(pattern, len(items), stem=stem, suffix=suffix), items, strict=True))


def built(groups: Mapping[str, Sequence[Tensor]], metadata: Mapping[str, Any], total_size: int) -> fields.Rope:
    """A new index for the tensors of each shard."""
    homes = {tensor.name: shard for shard, group in groups.items() for tensor in group}
    return build(
        safetensors.Index, {"index": {"metadata": {**metadata, "total_size": total_size}, "weight_map": homes}}
    )


def updated(
    name: str,
    shards: Mapping[str, T],
    changes: Changes,
    base: Parsed,
    suffix: str,
    homes: Mapping[str, str] | None = None,
    total_size: int = 0,
) -> tuple[fields.Rope, dict[str, T]]:
    """The index of `base` brought up to date, and the `shards` under the names that they have beside it.

    `homes`, the shard of each tensor, and `total_size` are given if tensors were added, removed or resized.
    """
    index, metadata = base.container["index"], dict(changes.metadata if changes.metadata_changed else {})
    stated = index.value["weight_map"]
    if homes is not None:
        stated = {key: homes[key] for key in [*stated, *homes] if key in homes}
        used = set(homes.values())
        shards = {shard: file for shard, file in shards.items() if shard in used}
        metadata = (metadata if changes.metadata_changed else index.value.get("metadata", {})) | {
            "total_size": total_size
        }
    if not changes.keeps_names(name):
        names = {old: new for new, old in named(name, shards, suffix).items()}
        stated = {key: names[paths.normal(shard)] for key, shard in stated.items()}
        shards = {names[shard]: file for shard, file in shards.items()}
    if stated != index.value["weight_map"]:
        index = index.updated({"weight_map": stated})
    if homes is not None or changes.metadata_changed:
        index = index.updated({"metadata": metadata})
    return build(safetensors.Index, {**base.container, "index": index}), dict(shards)
