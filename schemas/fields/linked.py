"""Fields that depend on bytes elsewhere in the file: offsets into blocks, and checksums.

A table may come before or after the block that it points into, so `Linked` goes over the file more than once.
"""

from __future__ import annotations

import zlib
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from construct import ConstructError, StreamError

from .base import Context, Malformed, Schema, Stream, Wrapper
from .binary import View
from .control import Marked
from .expressions import PARTIAL, option
from .rope import Data, Payload, Region, Rope, patched
from .streams import Cursor, Sink, put, remaining, window

_MOST_PASSES = 8
"""Offsets of variable width move what they point at, so they may take a few passes to settle."""
_OVERLAY = option("overlay", False)
"""Whether the caller will lay edits over the built bytes. Nothing may then move, and it renews the checksums itself."""


@dataclass
class _Seen:
    """What one pass has met of a block. The first item belongs to the first offset, and so on."""

    start: int = 0
    data: Any = None
    numbers: defaultdict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))
    """By mark: the offsets, and the block's stated length and start."""
    items: list[Any] = field(default_factory=list)
    file: Any = None
    """When parsing: the file up to the block's end, which is as far as an item can see."""


class _Pass(NamedTuple):
    blocks: defaultdict[Block, _Seen]
    earlier: dict[Block, _Seen] | None
    """Where the pass before has put each block. None in the first pass."""
    stream: Stream | None


_pass: ContextVar[_Pass] = ContextVar("the pass of a `Linked`")
_seals: ContextVar[dict[int, Seal]] = ContextVar("the checksums that have been parsed, by position")


@contextmanager
def linking(stream: Stream | None = None, earlier: dict[Block, _Seen] | None = None) -> Iterator[dict[Block, _Seen]]:
    """One pass over a file. With no `stream`, parts of a `Linked` can be built alone, to see how long they are."""
    outer = _pass.set(current := _Pass(defaultdict(_Seen), earlier, stream))
    try:
        yield current.blocks
    finally:
        _pass.reset(outer)


def _current() -> _Pass:
    if (current := _pass.get(None)) is None:
        raise Malformed("needs `fields.Linked` around the whole schema")
    return current


class Linked(Wrapper):
    """A whole file that has a `Block` or a `Checksum`. Building works out the offsets, lengths and checksums."""

    subcon: Any

    def __init__(self, subcon: Schema) -> None:
        super().__init__(subcon)
        self._untraced: Any = subcon  # tools replace `subcon` with a copy that records what it parses

    def _parse(self, stream: Stream, context: Context, path: str) -> Any:
        found, start = None, stream.tell()
        # If this pass fails, the next is a first one too, and raises the error where tools can see it.
        with suppress(ConstructError), linking(stream) as blocks:
            self._untraced._parsereport(stream, context, path)
            found = blocks
        stream.seek(start)
        with linking(stream, found):
            return self.subcon._parsereport(stream, context, path)

    def _build(self, obj: Any, stream: Stream, context: Context, path: str) -> Any:
        if stream.tell():
            raise Malformed("is `Linked`, so it must start the file")
        plan: dict[Block, _Seen] | None = None
        for _ in range(_MOST_PASSES):
            with linking(sink := Sink(), plan) as blocks:
                built = self.subcon._build(obj, sink, context, path)
            used, plan = plan, {block: block.laid_out(seen, _OVERLAY(context)) for block, seen in blocks.items()}
            if used is not None and all(used[block].numbers == seen.numbers for block, seen in plan.items()):
                data = sink.rope()
                given = {key: value for key, value in context["_params"].items() if not key.startswith("_")}
                put(stream, data if _OVERLAY(context) else patched(data, renewed(data, seals_in(self, data, **given))))
                return built
        raise Malformed("has offsets that do not settle")


class Block(Schema):
    """Bytes that offsets point into: as many as its `length` says, or else all that remain.

    Offsets count from its start or, if `absolute`, from that of the file. Items that are placed anew get offsets that
    are multiples of `alignment`. If its old bytes are given and still hold every item, they are kept.
    """

    def __init__(self, title: str, alignment: int = 1, absolute: bool = False) -> None:
        super().__init__()
        self.title = title
        self.alignment = alignment
        self.absolute = absolute
        self._block = self  # which stays the same in the copies that tools make
        self.flagbuildnone = True

    def offset(self, number: Schema) -> BlockNumber:
        """The field that says where an item is."""
        return BlockNumber(self, "offset", number)

    def item(self, subcon: Schema) -> BlockItem:
        """What lies at the next offset that has no item yet. It takes no bytes where it is declared."""
        return BlockItem(self, subcon)

    def length(self, number: Schema) -> BlockNumber:
        """The field, before the block, that gives its size in bytes."""
        return BlockNumber(self, "length", number)

    def start(self, number: Schema) -> BlockNumber:
        """The field, before the block, that gives its position in the file."""
        return BlockNumber(self, "start", number)

    def _parse(self, stream: Stream, context: Context, path: str) -> Any:
        seen = _current().blocks[self._block]
        seen.start = stream.tell()
        if stated := [start for start in seen.numbers["start"] if start != seen.start]:
            raise Malformed(f"starts at {seen.start:,}, but is said to start at {stated[0]:,}")
        seen.data = View(*seen.numbers["length"][:1])._parse(stream, context, path)
        seen.file = window(_current().stream)[0][: stream.tell()]
        return seen.data

    def _build(self, obj: Any, stream: Stream, context: Context, path: str) -> Any:
        current = _current()
        if current.stream not in (stream, None):
            raise Malformed("is a block inside a field that hides its position; give its size with `length`")
        seen = current.blocks[self._block]
        seen.start, seen.data = stream.tell(), None if obj is None else View().write(obj)
        put(stream, current.earlier[self._block].data if current.earlier else seen.data or b"")
        return obj

    def laid_out(self, given: _Seen, must_stay: bool) -> _Seen:
        """The bytes and the numbers with which to build the block's items."""
        base, offsets, data = given.start if self.absolute else 0, given.numbers["offset"], given.data
        if len(offsets) != len(given.items):
            raise Malformed(f"has {len(offsets):,} offsets into {self.title} but {len(given.items):,} items")
        if data is None or not all(
            offset is not None and _holds(data, offset - base, item)
            for offset, item in zip(offsets, given.items, strict=True)
        ):
            if must_stay:
                raise Malformed(f"has changes that move {self.title}, which cannot be saved with edits of tensors")
            offsets, parts, position = [], list[Payload](), base
            for item in given.items:
                gap = -position % self.alignment
                offsets.append(position + gap)
                parts += bytes(gap), item
                position += gap + len(item)
            data = Rope(parts)
        return _Seen(given.start, data, defaultdict(list, offset=offsets, length=[len(data)], start=[given.start]))


def _holds(block: Payload, start: int, item: Rope) -> bool:
    if not 0 <= start <= len(block) - len(item):
        return False
    there, (part, *others) = block[start : start + len(item)], item.parts or [b""]
    if isinstance(there, Region) and isinstance(part, Region) and not others:  # so that neither is read
        return there.file is part.file and there.start == part.start
    return item == there


class BlockNumber(Marked):
    """An item's offset, or its block's length or start. It needs no value to be built."""

    subcon: Any

    def __init__(self, block: Block, role: str, number: Schema) -> None:
        super().__init__("length" if role == "length" else "offset", number)
        self._block, self.title, self.role = block, block.title, role
        self.flagbuildnone = True

    def _parse(self, stream: Stream, context: Context, path: str) -> Any:
        number = self.subcon._parsereport(stream, context, path)
        _current().blocks[self._block].numbers[self.role].append(number)
        return number

    def _build(self, obj: Any, stream: Stream, context: Context, path: str) -> Any:
        current = _current()
        given = current.blocks[self._block].numbers[self.role]
        given.append(obj)
        if current.earlier:
            obj = current.earlier[self._block].numbers[self.role][len(given) - 1 if self.role == "offset" else 0]
        return self.subcon._build(obj or 0, stream, context, path)


class BlockItem(Wrapper):
    subcon: Any

    def __init__(self, block: Block, subcon: Schema) -> None:
        super().__init__(subcon)
        self._block, self.title = block, block.title

    def _parse(self, stream: Stream, context: Context, path: str) -> Any:
        current = _current()
        if current.earlier is None:
            return None
        seen, placed = current.blocks[self._block], current.earlier[self._block]
        if placed.data is None or len(seen.items) == len(seen.numbers["offset"]):
            raise Malformed(f"needs an offset before it, and {self.title} somewhere in the schema")
        offset = seen.numbers["offset"][len(seen.items)]
        seen.items.append(offset)
        start = offset if self._block.absolute else placed.start + offset
        stop = placed.start + next(iter(placed.numbers["length"]), len(placed.data))
        outside = f"at the offset {offset:,} does not lie within the {stop - placed.start:,} bytes of {self.title}"
        if not placed.start <= start <= stop:
            raise Malformed(outside)
        try:
            return self.subcon._parsereport(Cursor(placed.file, start), context, path)
        except (Malformed, StreamError) as error:
            if not getattr(error, "missing", True):
                raise
            raise Malformed(outside) from None  # the block is whole, so the file was not cut short

    def _build(self, obj: Any, stream: Stream, context: Context, path: str) -> Any:
        items, sink = _current().blocks[self._block].items, Sink()
        index = len(items)
        items.append(None)  # it may hold further items of the same block, which come after it
        built = self.subcon._build(obj, sink, context, path)
        items[index] = sink.rope()
        return built

    def _sizeof(self, context: Context, path: str) -> int:
        return 0


class Checksum(Wrapper):
    """A number that `function` computes over `size` bytes from the position `start`, a piece at a time as `zlib` does.

    With no `size`, it covers the bytes up to itself or, if they start behind it, up to the end of the file.
    If it lies among them, it counts as zeros. Parsing does not verify it, since that would read the payloads.
    """

    subcon: Any

    def __init__(
        self, number: Schema, start: Any = 0, size: Any = None, function: Callable[..., int] = zlib.crc32
    ) -> None:
        super().__init__(number)
        self.start = start
        self.size = size
        self.function = function
        self.flagbuildnone = True

    def _parse(self, stream: Stream, context: Context, path: str) -> Any:
        own = range(stream.tell(), stream.tell() + self.subcon.sizeof())
        if PARTIAL(context) and remaining(stream) < len(own):
            return None
        number = self.subcon._parsereport(stream, context, path)
        start, size = (arg(context) if callable(arg) else arg for arg in (self.start, self.size))
        end = len(window(_current().stream)[0])
        stop = start + size if size is not None else own.start if start <= own.start else end
        if not (0 <= start <= stop <= end or PARTIAL(context)):
            raise Malformed(f"covers the bytes from {start:,} to {stop:,}, but there are {end:,}")
        note_seal(Seal(own, range(start, stop), self._digest))
        return number

    def _digest(self, data: Payload) -> bytes:
        number = self.function(b"")
        for piece in Rope([data]):
            number = self.function(piece, number)
        return bytes(self.subcon.build(number % 256 ** self.subcon.sizeof()))

    def _build(self, obj: Any, stream: Stream, context: Context, path: str) -> Any:
        _current()
        return self.subcon._build(obj or 0, stream, context, path)


class Seal(NamedTuple):
    """A checksum in a file: its own bytes, those that it covers, and what makes the first from the second."""

    own: range
    covered: range
    digest: Callable[[Payload], bytes]


def note_seal(seal: Seal) -> None:
    """Tell `seals_in` of a checksum that is being parsed."""
    _seals.get({})[seal.own.start] = seal


def seals_in(schema: Schema, data: Data, /, **params: Any) -> list[Seal]:
    """The checksums in a file. One that covers another comes after it."""
    outer = _seals.set(found := dict[int, Seal]())
    try:
        schema.parse_stream(cast(Stream, Cursor(data)), **params)
    finally:
        _seals.reset(outer)
    return sorted(found.values(), key=lambda seal: len(seal.covered))


def renewed(data: Payload, seals: Iterable[Seal]) -> list[tuple[int, bytes]]:
    """The position and the right bytes of each checksum, in file order."""
    whole, patches = Rope([data]), list[tuple[int, bytes]]()
    for own, covered, digest in seals:
        patches.insert(index := bisect_left(patches, (own.start,)), (own.start, bytes(len(own))))
        inside = patches[bisect_left(patches, (covered.start,)) : bisect_left(patches, (covered.stop,))]
        part = patched(whole[covered.start : covered.stop], [(at - covered.start, raw) for at, raw in inside])
        patches[index] = own.start, digest(part)
    return patches
