"""`Draft`: one model while it is being changed."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from hashlib import blake2b
from typing import NamedTuple

from tensorio.adapter import placing
from tensorio.adapter.format import build
from tensorio.errors import Error
from tensorio.formats.tflite.constants import ConstantSite, Part, starts_with_archive
from tensorio.schemas import fields, flatbuffers, tflite

_ALIGNMENT = 16


class Pointer(NamedTuple):
    """The members with which a table names bytes that follow the FlatBuffer."""

    table: flatbuffers.Values
    offset: str
    size: str


class Draft:
    """`root` may be edited freely. It is a copy of `container`, without the archive that may follow the model."""

    def __init__(self, part: Part, container: flatbuffers.Record) -> None:
        self.part = part
        self.root = container.copy(part.size)
        self._outside: dict[int, fields.Payload] = {}
        """New bytes for buffers that follow the FlatBuffer, by the buffer's index."""

    def table(self, site: ConstantSite) -> flatbuffers.Record:
        """The table of a constant that was read."""
        try:
            table = self.root["subgraphs"][site.subgraph]["tensors"][site.number]
        except LookupError:
            table = None
        if not isinstance(table, flatbuffers.Record) or table.path != site.table.path:
            raise Error("changes to `container` that move tensors cannot be saved along with edits of tensors")
        return table

    def replace(self, payloads: list[tuple[ConstantSite, fields.Payload]]) -> None:
        """Give constants new bytes. Those that share a buffer go on sharing it only if their bytes stay equal."""
        by_buffer: dict[int, list[tuple[flatbuffers.Values, fields.Payload]]] = defaultdict(list)
        for site, payload in payloads:
            by_buffer[self.table(site)["buffer"]].append((self.table(site), payload))
        if not by_buffer:
            return
        users, buffers = Counter(self._used_buffers(self.root)), self.root["buffers"]
        entangled = placing.overlapping([extent or (0, 0) for extent in self.part.extents])
        for index, edits in by_buffer.items():
            is_free = len(edits) == users[index] and index not in entangled
            is_outside = "data" not in buffers[index]
            for tables, payload in _grouped(edits):
                target = index if is_free else len(buffers)
                if not is_free:
                    buffers.append({})
                    for table in tables:
                        table["buffer"] = target
                if is_outside:
                    self._outside[target] = payload
                else:
                    buffers[target]["data"] = payload
                is_free = False

    @staticmethod
    def _used_buffers(root: flatbuffers.Values) -> Iterator[int]:
        for subgraph in root["subgraphs"]:
            yield from (tensor.get("buffer", 0) for tensor in subgraph.get("tensors", ()))
        yield from (entry.get("buffer", 0) for entry in root.get("metadata", ()))
        yield from root.get("metadata_buffer", ())

    def patched(self) -> fields.Payload:
        """The old bytes plus patches."""
        root = self.root
        if not (self._outside or root.is_edited()):
            return root.wire.data
        overwritten: list[tuple[int, fields.Payload]] = []
        added: list[tuple[Pointer, fields.Payload]] = []
        for index, payload in self._outside.items():
            buffer = root["buffers"][index]
            if buffer.get("size") == len(payload):
                overwritten.append((buffer["offset"], payload))
            else:
                buffer["offset"] = 0
                added.append((Pointer(buffer, "offset", "size"), payload))
        kept = [(pointer, pointer.table[pointer.offset]) for pointer in _pointers(root)]
        # The offsets depend on the FlatBuffer's size, which depends on which of them must be written.
        shift, end, tail = 0, -1, _point_at(added, 0)
        while True:
            data, moved = flatbuffers.edited(root, tflite.File.identifier)
            if end < 0 and (len(data) != root.wire.size or added):
                self._movable_rest()
            if (moved == shift or not kept) and (len(data) == end or not added):
                return fields.Rope([fields.patched(data, [(at + moved, new) for at, new in overwritten]), tail])
            shift, end, tail = moved, len(data), _point_at(added, len(data))
            for pointer, offset in kept if shift else ():
                pointer.table[pointer.offset] = offset + shift

    def afresh(self) -> fields.Payload:
        """A new layout, without the bytes that are no longer used. A model with unknown fields is refused."""
        root, old = self.root.plain(), self.root.wire.data
        used = set(self._used_buffers(root))
        buffers = root["buffers"] = [
            buffer if index in used and index not in self._outside else {}
            for index, buffer in enumerate(root["buffers"])
        ]
        added = []
        for pointer in _pointers(root):
            start = pointer.table[pointer.offset]
            added.append((pointer, old[start : start + pointer.table.get(pointer.size, 0)]))
        new = [(Pointer(buffers[index], "offset", "size"), payload) for index, payload in self._outside.items()]
        return fields.Rope([laid_out(root, [*added, *new]), self._movable_rest()])

    def _movable_rest(self) -> fields.Payload:
        """The bytes after the model that nothing in it names. Refuses if they are likely to be found by their place."""
        rest = self.part.trailing(flatbuffers.Survey(self.part.root).end)
        # A model that was compiled for an NPU has that code there, and its offset among a custom operator's options.
        is_custom = any(code["custom_code"] for code in self.part.root["operator_codes"])
        if rest is not None and (is_custom or starts_with_archive(rest)):
            raise Error(
                f"this change would move the {len(rest):,} bytes after the model, which may be found by their offset"
            )
        return rest or b""


def laid_out(root: flatbuffers.Values, outside: list[tuple[Pointer, fields.Payload]]) -> fields.Payload:
    """A model of plain values, followed by the bytes that lie `outside` its FlatBuffer."""
    _point_at(outside, 0)
    data = build(tflite.File, root)
    if not outside:
        return data
    tail = _point_at(outside, len(data))
    return fields.Rope([build(tflite.File, root), tail])


def _pointers(root: flatbuffers.Values) -> list[Pointer]:
    """All that name bytes after the FlatBuffer."""
    pointers = [Pointer(buffer, "offset", "size") for buffer in root["buffers"] if "data" not in buffer]
    for subgraph in root["subgraphs"]:
        for operator in subgraph.get("operators", ()):
            pointers.append(Pointer(operator, "large_custom_options_offset", "large_custom_options_size"))
    return [pointer for pointer in pointers if pointer.table.get(pointer.offset, 0) > tflite.IN_FLATBUFFER]


def _point_at(payloads: list[tuple[Pointer, fields.Payload]], start: int) -> fields.Rope:
    """Lay payloads end to end from `start`, and set their pointers."""
    # An offset of 0 would not be written, and the table would then grow once the true one is known.
    offsets, tail = placing.end_to_end([payload for _, payload in payloads], _ALIGNMENT, start=start or _ALIGNMENT)
    for (pointer, payload), offset in zip(payloads, offsets, strict=True):
        pointer.table[pointer.offset], pointer.table[pointer.size] = offset, len(payload)
    return tail


def _grouped(
    edits: list[tuple[flatbuffers.Values, fields.Payload]],
) -> list[tuple[list[flatbuffers.Values], fields.Payload]]:
    """The tables that get each different payload."""
    groups: dict[bytes, tuple[list[flatbuffers.Values], fields.Payload]] = {}
    for table, payload in edits:
        key = blake2b(fields.joined(payload)).digest() if len(edits) > 1 else b""
        groups.setdefault(key, ([], payload))[0].append(table)
    return list(groups.values())
