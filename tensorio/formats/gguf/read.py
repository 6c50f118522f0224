"""From the parts of a model to its tensors."""

from __future__ import annotations

from math import prod
from typing import Any, TypeAlias

from tensorio.adapter import placing
from tensorio.adapter.parsed import Parsed
from tensorio.adapter.reader import Reader
from tensorio.errors import FormatError
from tensorio.formats.gguf import ggml_types, metadata, parts
from tensorio.formats.gguf.ggml_types import Orders
from tensorio.formats.gguf.metadata import Entry, integer
from tensorio.formats.gguf.options import ReadOptions
from tensorio.schemas import fields, gguf
from tensorio.tensor import Tensor

Part: TypeAlias = dict[str, Any]
"""A value of `gguf.File`."""

ENTRIES = "contents", "entries"
INFOS = "contents", "tensors"
_BLOCK_ORDERS = {None: None, "little": "<", "big": ">"}
_BLOCK_VALUES = {name: type.values for name, type in gguf.TYPES.items() if not type.dtype}
_COMFY_SHAPE = "comfy.gguf.orig_shape."


class Gguf(Parsed):
    """A tensor's `site` is its index in its part's list."""

    def __init__(
        self, entry: str, parsed: dict[str, Part], tensors: list[Tensor], files: list[str], orders: Orders
    ) -> None:
        super().__init__(parsed[entry], tensors, files)
        self.orders = orders
        self.file_type = integer(self.entries, metadata.FILE_TYPE)
        self.stated_names = [tensor.name for tensor in tensors]
        """The tensors' names as the files give them, which may repeat."""
        self._parts = parsed

    @property
    def parts(self) -> dict[str, Part]:
        """What each file parsed to, by name."""
        return self._parts | {self.files[0]: self.container}

    @property
    def entries(self) -> list[Entry]:
        entries: list[Entry] = self.container["contents"]["entries"]
        return entries

    def fault(self, tensor: Tensor, cause: str) -> FormatError:
        return self.reader.fault((*INFOS, tensor.site), f"tensor {tensor.name!r} {cause}", tensor.file)


def read(reader: Reader, options: ReadOptions) -> Gguf:
    files, parsed = _parsed_parts(reader)
    order = gguf.BYTE_ORDERS[parsed[reader.entry]["version"]]
    orders = Orders(order, order if order == "<" else _BLOCK_ORDERS[options.block_order])
    tensors = [tensor for name, part in parsed.items() for tensor in _tensors(reader, name, part, orders)]
    return Gguf(reader.entry, parsed, tensors, files, orders)


def _parsed_parts(reader: Reader) -> tuple[list[str], dict[str, Part]]:
    """The names of the model's files, and what each parses to. For a header alone, some may be missing."""
    source, opened = reader.source, reader.entry
    first = _parse(reader, opened)
    count = parts.count_in(first["contents"]["entries"])
    names = parts.names_of_all(opened) if count > 1 else [opened]
    if len(names) != count:
        if reader.header_only:
            return [opened], {opened: first}
        cause = f"is one of {count} parts, which are found by names that end like '-00001-of-{count:05}.gguf'"
        raise reader.fault(ENTRIES, cause, kind="missing-file")
    source.expect([name for name in names if name != opened])
    parsed = {}
    for number, name in enumerate(names):
        if reader.header_only and name not in source:
            continue
        part = parsed[name] = first if name == opened else _parse(reader, name)
        place = [integer(part["contents"]["entries"], key) for key in (parts.NUMBER, parts.COUNT)]
        if count > 1 and place != [number, count]:
            cause = f"has {parts.NUMBER} {place[0]} and {parts.COUNT} {place[1]}, not {number} and {count}"
            raise reader.fault(ENTRIES, cause, name, kind="shard-order")
        if gguf.BYTE_ORDERS[part["version"]] != gguf.BYTE_ORDERS[first["version"]]:
            raise reader.fault(("version",), f"has another byte order than {opened!r}", name)
    if names[0] in parsed:
        source.reenter(names[0])
    if len(parsed) == count:
        _check_total(reader, parsed)
    return names, parsed


def _parse(reader: Reader, name: str) -> Part:
    part: Part = reader.parse(gguf.Head if reader.header_only else gguf.File, name)
    for index, agrees in metadata.repeats(entries := part["contents"]["entries"]):
        # Which of two alignments counts decides where the weights are, so they are not intact.
        if reader.strict or (entries[index]["key"] == gguf.ALIGNMENT and not agrees):
            raise reader.fault((*ENTRIES, index), repeated_key(entries[index]["key"], agrees), name)
    for index, entry in enumerate(entries if reader.strict else ()):
        if entry["key"] == gguf.ALIGNMENT and entry["type"] != "uint32":
            raise reader.fault((*ENTRIES, index), f"{gguf.ALIGNMENT} is {entry['type']}; ggml needs uint32", name)
    return part


def repeated_key(key: str, agrees: bool) -> str:
    return f"the key {key!r} is repeated with {'the same' if agrees else 'another'} value; ggml refuses any repeat"


def _check_total(reader: Reader, parsed: dict[str, Part]) -> None:
    """Also for a lone file, which may be the first part of a model whose count of parts is damaged."""
    found = sum(len(part["contents"]["tensors"]) for part in parsed.values())
    for name, part in parsed.items():
        if (total := integer(part["contents"]["entries"], parts.TOTAL)) not in (None, found):
            raise reader.fault(ENTRIES, f"has {parts.TOTAL} {total}, but the parts hold {found}", name)


def _tensors(reader: Reader, name: str, part: Part, orders: Orders) -> list[Tensor]:
    infos = part["contents"]["tensors"]
    if not infos:
        return []
    codecs = {type: ggml_types.codec_of(type, orders) for type in {info["type"] for info in infos}}
    _check_blocks(reader, name, part)
    sized = list(zip(infos, _sizes(reader, name, part), strict=True))
    storage = reader.storage(name, part["data_start"], max(info["offset"] + size for info, size in sized))
    return [
        Tensor(
            info["name"], tuple(info["dimensions"])[::-1], codecs[info["type"]], storage, info["offset"], size, index
        )
        for index, (info, size) in enumerate(sized)
    ]


def _check_blocks(reader: Reader, name: str, part: Part) -> None:
    for index, info in enumerate(part["contents"]["tensors"]):
        dimensions, values = info["dimensions"], _BLOCK_VALUES.get(info["type"], 1)
        if (dimensions[0] if dimensions else 1) % values:
            cause = f"has the shape {list(dimensions)[::-1]}, but {info['type']} rows are {values}-value blocks"
            raise reader.fault((*INFOS, index, "dimensions"), f"tensor {info['name']!r} {cause}", name)


def _sizes(reader: Reader, name: str, part: Part) -> list[int]:
    """The bytes of each tensor, which must not overlap. One of an unknown type reaches to the next."""
    infos, alignment = part["contents"]["tensors"], part["alignment"]
    order = sorted(range(len(infos)), key=lambda index: (infos[index]["offset"], prod(infos[index]["dimensions"])))
    stops = [infos[index]["offset"] for index in order[1:]] + [len(reader.source.read(name)) - part["data_start"]]
    sizes, end = [0] * len(infos), 0
    sizes_by_form: dict[tuple[int, ...], int] = {}
    for index, stop in zip(order, stops, strict=True):
        info, path, expected = infos[index], (*INFOS, index, "offset"), placing.aligned(end, alignment)
        start, size, dimensions = info["offset"], info["size"], info["dimensions"]
        if start < end or (reader.strict and start != expected):
            cause = f"tensor {info['name']!r} is at {start:,}, but the data before it ends at {expected:,}"
            raise reader.fault(path, cause, name, kind="malformed" if start < expected else "surplus-bytes")
        if size is None:
            size = max(stop - start, 0)
            least = -(-prod(dimensions) // 8)  # no encoding takes less than a bit for a value
            earlier = sizes_by_form.setdefault((info["type"], *dimensions), size)
            if reader.strict:  # an earlier tensor of the same type and shape differs by its padding at most
                least = max(least, earlier - alignment + 1)
            if size < least and not reader.header_only:
                cause = f"tensor {info['name']!r} has only {size:,} bytes for {list(dimensions)[::-1]} values"
                raise reader.fault(path, cause, name, kind="truncated", missing=least - size)
        sizes[index], end = size, start + size
    return sizes


def comfy_shapes(parsed: Gguf) -> dict[str, tuple[int, ...]]:
    """ComfyUI reshapes a tensor so that its rows are whole blocks, and notes the true shape under a key."""
    noted = [entry for entry in parsed.entries if entry["key"].startswith(_COMFY_SHAPE) and entry["type"] == "array"]
    integers = [entry for entry in noted if "int" in entry["value"]["type"]]
    shapes = {}
    for key, value in metadata.values_of(integers, parsed.orders.plain).items():
        name, shape = key.removeprefix(_COMFY_SHAPE), tuple(value.tolist())
        is_shape = len(shape) <= fields.MAX_RANK and min(shape, default=1) > 0
        if is_shape and name in parsed.named and prod(shape) == parsed.named[name].size:
            shapes[name] = shape
    return shapes
