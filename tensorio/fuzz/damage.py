"""One labelled fault in a valid model, placed by what the schema says each field means."""

from __future__ import annotations

import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import construct

from tensorio.adapter.format import Inner
from tensorio.adapter.reader import Reading
from tensorio.compiler import walk
from tensorio.compiler.trace import TraceNode, trace
from tensorio.files.source import Source
from tensorio.fuzz.choices import Drawing, Pick
from tensorio.schemas import dialects, fields
from tensorio.tensor import Tensor

WEIGHTS = "tensors"
"""The pattern of the places that hold a tensor's values."""
_DETAIL = fields.Detail(most=256)
"""Later items of a list are like the earlier ones, and tracing them all would take long in a real model."""
_STEP = re.compile(r"""\[(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")\]|\[[^]]*\]|\.?[^.[]+""")
_KEY = ".(key)"
_PARTS = ("count", "length", "tag", "(key)")
"""Steps that the tracer and the dialects add to the declared ones."""


class Place(NamedTuple):
    """A field in a file. The span's positions count from the start of that file."""

    file: str
    span: fields.Span
    pattern: str
    """The field's path without indexes and free keys, which is the same in every model."""
    allowed: range | None = None
    """For a number: values outside this break the schema, whatever the rest of the file holds."""
    pinned: bool = False
    """Whether it was parsed in a window with other data behind it, as in an archive, so that it cannot grow."""
    whole: bool = False
    """Whether the file states that all of these bytes are there, so that a cut among them cannot go unnoticed."""


def tensor_places(tensors: Sequence[Tensor], source: Source) -> Iterator[Place]:
    for tensor in tensors:
        if tensor.nbytes and tensor.file and tensor.offset is not None:
            stop = min(tensor.offset + tensor.nbytes, len(source.read(tensor.file)))
            span = fields.Span(tensor.offset, stop, f"{WEIGHTS}[{tensor.name!r}]", None)
            # Values that are spelled as text may still be values when cut short.
            yield Place(tensor.file, span, WEIGHTS, whole=tensor.is_view)


def field_places(reading: Reading, source: Source, guess: bool = False) -> Iterator[Place]:
    """With `guess`, any integer may be a size: a schema in plain construct does not mark them."""
    if len(reading.names) != 1:
        return
    file, shift, data = reading.names[0], reading.start, reading.data(source)
    root = trace(reading.schema, data, 0, _DETAIL, **reading.params)
    # A reading that fails or tolerates faults is a format's look around, which proves nothing about the file.
    binding = not (root.error or reading.is_optional) and reading.params.get("strict", True)
    room = len(source.read(file)) - shift
    allowed = dict(_allowed_values(root, room)) if binding else {}
    within = fields.spelled(reading.within)
    pattern = partial(pattern_of, declared=_declared_names(reading.schema) | {*map(str, reading.within)})
    for span in root.spans(data):
        if span.mark == fields.FOLDED:
            continue
        mark = span.mark
        if span.path.endswith(_KEY) and not mark:  # to misspell a declared key is to leave its member out
            mark = "text" if pattern(span.path).endswith(f"*{_KEY}") else "tag"
        elif span.encode and not mark:
            is_enum = isinstance(span.value, construct.EnumIntegerString | construct.EnumInteger)
            mark = "tag" if is_enum else "count" if guess else ""
        covers = span.covers and (shift + span.covers[0], shift + span.covers[1])
        path = (within + span.path if span.path.startswith("[") else f"{within}.{span.path}").strip(".")
        moved = span._replace(start=shift + span.start, stop=shift + span.stop, path=path, mark=mark, covers=covers)
        yield Place(file, moved, pattern(path), allowed.get((span.start, span.stop)), len(data) < room)


def pattern_of(path: str, declared: Collection[str] | None = None) -> str:
    """`layers.name` for `layers[3].name`. A key that is not `declared`, such as a tensor's name, becomes `*`."""
    steps = []
    for step in _STEP.findall(path):
        if step.startswith(("['", '["')):
            steps.append("*")
        elif not step.startswith("["):
            name = step.removeprefix(".")
            steps.append(name if declared is None or name in declared else "*")
    return ".".join(steps)


@lru_cache(maxsize=64)
def _declared_names(schema: fields.Schema) -> set[str]:
    names = set(_PARTS)
    for field in walk.descendants(schema):
        names.add(field.name or "")
        if isinstance(field, dialects.Dialect):
            names.update(member.name for record in field.record_types() for member in record.members)
    return names


def _allowed_values(root: TraceNode, size: int) -> Iterator[tuple[tuple[int, int], range]]:
    """By the bytes of each number that the schema confines, the values that it may have."""
    # Inside a field that may be absent or something else, a bad value only makes the parser try another way.
    forgiving = construct.Select, construct.GreedyRange, construct.Peek, construct.Union, construct.Lazy
    pending = [root]
    while pending:
        node = pending.pop()
        for field in node.constructs:
            if isinstance(field, forgiving):
                break
            if isinstance(field, fields.Bounded):
                yield (node.start, node.stop), range(field.low, field.high + 1)
            elif isinstance(field, construct.Const) and isinstance(field.value, int):
                yield (node.start, node.stop), range(field.value, field.value + 1)
            elif isinstance(field, fields.Counted | construct.Prefixed) and node.children:
                prefix = node.children[0]
                yield (prefix.start, prefix.stop), range(size - prefix.start + 1)
        else:
            pending += node.children


# Faults


Files = Mapping[str, fields.Payload]
Sort = tuple[str, str]
"""A kind of fault, and the pattern of the field that it hits."""

CUT, MISSING, BAD_TEXT, BAD_CHECKSUM = "truncated", "missing-file", "bad-text", "bad-checksum"
_SIZES = ("count", "length", "dimension")
_LARGE = (2**63 - 1, 2**31 - 1, 2**15 - 1, 127)
_MINUS_ONE = (-1, 2**64 - 1, 2**32 - 1, 2**16 - 1, 255)


class _NumberFault(NamedTuple):
    """A kind of fault that puts another number in a field."""

    marks: tuple[str, ...]
    variants: Callable[[int], list[tuple[int, ...]]]
    """Given the true number: what to put there, each with fallbacks for narrower fields."""


_NUMBERS = {
    "negative": _NumberFault((*_SIZES, "offset"), lambda n: [_MINUS_ONE, (-(2**31), 2**63, 2**31)]),
    "huge": _NumberFault(_SIZES, lambda n: [_LARGE, _LARGE[1:]]),
    "off-by-one": _NumberFault((*_SIZES, "offset"), lambda n: [(n + 1,), (n - 1,)]),
    "overflowing-shape": _NumberFault(("dimension",), lambda n: [(n + 2**62, n + 2**30), (n + 2**32, n + 2**30)]),
    "offset-out-of-range": _NumberFault(("offset",), lambda n: [(n + 2**20, *_LARGE), _LARGE, _LARGE[1:]]),
    "bad-tag": _NumberFault(("tag",), lambda n: [(0x7FFF, 127), (n + 101,), _MINUS_ONE]),
}
KINDS = (CUT, *_NUMBERS, BAD_TEXT, BAD_CHECKSUM, MISSING)
_MOST_RESEALED = 1 << 26
"""The largest member of an archive whose checksum is worked out again after each fault."""


class Edit(NamedTuple):
    """`data` in place of the bytes from `start` to `stop`."""

    start: int
    stop: int
    data: bytes


class Fault(NamedTuple):
    kind: str
    file: str
    offset: int
    field: str
    pattern: str
    rule: str = ""
    """The rule of the format that the result breaks. Empty if a loader may accept it."""
    edits: tuple[Edit, ...] = ()
    """What is done to `file`, in file order."""

    @property
    def sort(self) -> Sort:
        return self.kind, self.pattern

    def applied(self, files: Files) -> dict[str, fields.Payload]:
        """The damaged files. They refer to the valid ones, and copy nothing."""
        if self.kind == MISSING:
            return {name: data for name, data in files.items() if name != self.file}
        return {**files, self.file: _edited(files[self.file], self.edits)} if self.edits else dict(files)


def _edited(data: fields.Payload, edits: Iterable[Edit]) -> fields.Rope:
    whole, parts, position = fields.Rope([data]), list[fields.Payload](), 0
    for edit in edits:
        parts += whole[position : edit.start], edit.data
        position = edit.stop
    return fields.Rope([*parts, whole[position:]])


class Target:
    """A valid model with its places sorted by the faults that they can take."""

    def __init__(self, files: Files, places: Iterable[Place], seals: Mapping[str, list[fields.Seal]] = {}) -> None:
        self.files = files
        self._seals = seals
        self._places = list(places)
        self._lengths = [place for place in self._places if place.span.covers]
        self._payloads = [place for place in self._places if place.span.mark == "payload"]
        self._by_sort: dict[Sort, list[tuple[Target, Place]]] = {}
        for name in list(files)[1:]:
            self._by_sort.setdefault((MISSING, ""), []).append((self, Place(name, fields.Span(0, 0, "", None), "")))
        for place in self._places:
            for kind in _kinds_for(place.span):
                self._by_sort.setdefault((kind, place.pattern), []).append((self, place))

    def include(self, inner: Inner, places: Iterable[Place]) -> None:
        """Add the places of a compressed file in the entry. A cut there would not be one of the model's files."""
        entry = next(iter(self.files))
        for sort, found in _Inside(entry, len(self.files[entry]), inner, places)._by_sort.items():
            if sort[0] != CUT:
                self._by_sort.setdefault(sort, []).extend(found)

    def fault(self, pick: Pick, rank: Callable[[Sort], int | None]) -> Fault | None:
        """A drawn fault of the lowest `rank` that there is a place for. A rank of None rules a sort out.

        Its `rule` is set only if the fault alone decides that the file must be refused.
        """
        draw = Drawing(pick)
        variant, in_weights, first, instance = draw.pick(6), draw.pick(8) == 7, draw.pick(1 << 16), draw.pick(1 << 16)
        # First the kind and field, then which of its instances: a rare field is hit as often as a common one.
        ranks = {sort: value for sort in self._by_sort if (value := rank(sort)) is not None}
        if in_weights and (CUT, WEIGHTS) in ranks:  # most real cuts fall there
            ranks[CUT, WEIGHTS] = -1
        order = list(ranks)
        first %= len(order) or 1
        for sort in sorted(order[first:] + order[:first], key=ranks.__getitem__):
            target, place = self._by_sort[sort][instance % len(self._by_sort[sort])]
            if fault := target._put(sort[0], place, variant):
                return target._sealed(fault)
        return None

    def _sealed(self, fault: Fault) -> Fault:
        """The fault with the schema's checksums made right, or a loader would stop at those and never reach it."""
        if fault.kind in (MISSING, BAD_CHECKSUM) or not (seals := self._seals.get(fault.file)):
            return fault
        data, edits = self.files[fault.file], fault.edits
        if fault.kind == CUT:  # a checksum that ends the file still does
            last = [seal.own.start for seal in seals if seal.own.stop == len(data) and fault.offset < seal.own.start]
            edits = (Edit(fault.offset, min(last, default=len(data)), b""),)

        def moved(old: range) -> range:
            start, stop = (
                at + sum(len(edit.data) - (min(at, edit.stop) - edit.start) for edit in edits if edit.start < at)
                for at in (old.start, old.stop)
            )
            return range(start, stop)

        left = [seal for seal in seals if len(moved(seal.own)) == len(seal.own)]
        new = [fields.Seal(moved(own), moved(covered), digest) for own, covered, digest in left]
        places = sorted((seal.own.start, seal.own.stop) for seal in left)
        patches = zip(places, fields.renewed(_edited(data, edits), new), strict=True)
        return fault._replace(edits=tuple(sorted([*edits, *(Edit(*place, raw) for place, (_, raw) in patches)])))

    def _put(self, kind: str, place: Place, variant: int) -> Fault | None:
        span, data = place.span, self.files[place.file]
        fault = Fault(kind, place.file, span.start, span.path, place.pattern)
        if kind == MISSING:
            needed = any(other.file == place.file and other.pattern == WEIGHTS for other in self._places)
            return fault._replace(rule="a file that holds weights is missing" if needed else "")
        if kind == CUT:
            cut = (span.start, span.stop - 1)[variant % 2]
            return fault._replace(
                offset=cut, rule=self._rule_of_cut(place.file, cut), edits=(Edit(cut, len(data), b""),)
            )
        if kind == BAD_CHECKSUM:
            flipped = bytes([bytes(data[span.start : span.start + 1])[0] ^ 1])
            return fault._replace(rule="the checksum is wrong", edits=(Edit(span.start, span.start + 1, flipped),))
        if kind == BAD_TEXT or span.encode is None:
            middle = (span.start + span.stop) // 2
            byte = b"\xff" if kind == BAD_TEXT else b"?" if data[middle : middle + 1] != b"?" else b"!"
            edit, fault = Edit(middle, middle + 1, byte), fault._replace(offset=middle)
        else:
            variants = _NUMBERS[kind].variants(_number(span))
            if not (found := _encoded(span, variants[variant % len(variants)])):
                return None
            number, edit = found[0], Edit(span.start, span.stop, found[1])
            if place.allowed is not None and number not in place.allowed:
                fault = fault._replace(rule=f"{number:,} is outside what the field may be")
        if edit.data == bytes(data[edit.start : edit.stop]) or not (edits := self._with_corrections(place, edit)):
            return None
        shift = sum(len(other.data) - (other.stop - other.start) for other in edits if other.start < edit.start)
        return fault._replace(offset=fault.offset + shift, edits=tuple(edits))

    def _rule_of_cut(self, file: str, cut: int) -> str:
        if any(
            place.whole and place.file == file and place.span.start <= cut < place.span.stop for place in self._places
        ):
            return "the file ends inside a tensor"
        return "the file ends before a length that it states" if self._enclosing(file, cut) else ""

    def _enclosing(self, file: str, position: int) -> list[fields.Span]:
        """The lengths that measure the byte at `position`, innermost first."""
        spans = [place.span for place in self._lengths if place.file == file]
        return [span for span in reversed(spans) if span.covers and span.covers[0] <= position < span.covers[1]]

    def _with_corrections(self, place: Place, edit: Edit) -> list[Edit]:
        """The edit, and those that keep it the only fault. None of them if that cannot be done."""
        edits, growth = [edit], len(edit.data) - (edit.stop - edit.start)
        for length in self._enclosing(place.file, edit.start):
            if growth and (padding := self._from_padding(place.file, length, edit, growth)):
                edits.append(padding)
                growth = 0
            if growth and (found := _encoded(length, [_number(length) + growth])):
                edits.append(Edit(length.start, length.stop, found[1]))
                growth += len(found[1]) - (length.stop - length.start)
        if not place.pinned:
            return sorted(edits)
        if growth:  # which would move what follows away from its offsets
            return []
        for file, member, *_ in self._payloads:
            if file == place.file and member.start <= edit.start < member.stop:
                edits += self._checksums(file, range(member.start, member.stop), sorted(edits))
        return sorted(set(edits))

    def _from_padding(self, file: str, length: fields.Span, edit: Edit, growth: int) -> Edit | None:
        """Make up for an edit's growth with the spaces that end a text header, so that nothing after it moves."""
        assert length.covers
        start = max(edit.stop, length.covers[1] - 256)
        tail = bytes(self.files[file][start : length.covers[1]]).removesuffix(b"\n")
        if not tail.endswith(b" " * max(growth, 1)):
            return None
        stop = start + len(tail)
        return Edit(stop - max(growth, 0), stop, b" " * -growth)

    def _checksums(self, file: str, member: range, edits: list[Edit]) -> list[Edit]:
        """Wherever the file holds the CRC-32 of a member, the new one. Else a loader would stop at the checksum."""
        if len(member) > _MOST_RESEALED:
            return []
        old, new = (
            zlib.crc32(fields.joined(data[member.start : member.stop]))
            for data in (self.files[file], _edited(self.files[file], edits))
        )
        holders = {
            Edit(span.start, span.stop, span.encode(new))
            for name, span, *_ in self._places
            if name == file and span.encode and span.stop - span.start == 4 and span.start not in member
            if _number(span) == old
        }
        return list(holders) if old != new else []


class _Inside(Target):
    """A compressed file in an entry of `size` bytes. It is packed again around each fault, so that is the only one."""

    def __init__(self, entry: str, size: int, inner: Inner, places: Iterable[Place]) -> None:
        super().__init__({entry: inner.data}, places)
        self._size, self._inner = size, inner

    def _put(self, kind: str, place: Place, variant: int) -> Fault | None:
        inner = self._inner
        if not (fault := super()._put(kind, place, variant)):
            return None
        edit = Edit(inner.offset, self._size, bytes(inner.repacked(bytes(_edited(inner.data, fault.edits)))))
        return fault._replace(offset=inner.offset, edits=(edit,))


def _kinds_for(span: fields.Span) -> list[str]:
    if span.start >= span.stop:
        return []
    # A tag that is no number, such as a magic string, has one of its bytes changed.
    kinds = [kind for kind, rule in _NUMBERS.items() if span.mark in rule.marks and (span.encode or kind == "bad-tag")]
    return [CUT, *kinds, *{"text": [BAD_TEXT], "checksum": [BAD_CHECKSUM]}.get(span.mark, [])]


def _number(span: fields.Span) -> int:
    return int(getattr(span.value, "intvalue", span.value if isinstance(span.value, int) else 0))


def _encoded(span: fields.Span, numbers: Iterable[int]) -> tuple[int, bytes] | None:
    """The first of the numbers that the field can hold, and its bytes."""
    for number in numbers if span.encode else ():
        try:
            return number, span.encode(number)  # type: ignore[misc]
        except Exception:  # each kind of field has its own error for a number that does not fit
            continue
    return None
