"""Where a valid model can be damaged: its fields, as the tracer finds them, and what the schema demands of each."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import construct

from tensorio.adapter.reader import Reading
from tensorio.compiler import walk
from tensorio.compiler.trace import Node, trace
from tensorio.files.source import Source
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


def of_tensors(tensors: Sequence[Tensor], source: Source) -> Iterator[Place]:
    for tensor in tensors:
        if tensor.nbytes and tensor.file and tensor.offset is not None:
            stop = min(tensor.offset + tensor.nbytes, len(source.read(tensor.file)))
            span = fields.Span(tensor.offset, stop, f"{WEIGHTS}[{tensor.name!r}]", None)
            # Values that are spelled as text may still be values when cut short.
            yield Place(tensor.file, span, WEIGHTS, whole=tensor.is_view)


def of_reading(reading: Reading, source: Source, guess: bool = False) -> Iterator[Place]:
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


def _allowed_values(root: Node, size: int) -> Iterator[tuple[tuple[int, int], range]]:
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
