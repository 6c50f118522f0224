"""`explain`, and the list of spans that it returns."""

from __future__ import annotations

import os
import weakref
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import Any, overload

from tensorio.adapter import registry
from tensorio.docs.explaining import hexview, opened, viewer
from tensorio.docs.explaining.naming import EVERYTHING, Focus
from tensorio.docs.explaining.spans import Span
from tensorio.docs.explaining.tiling import Tiling
from tensorio.errors import Error, FormatError
from tensorio.files.local import Access
from tensorio.files.source import PathLike, Source, SourceLike
from tensorio.ops import opening
from tensorio.schemas import fields

_MOST_ITEMS = 1000
"""Of a longer list, a view that is not asked for everything names only so many items."""
_MOST_ITEMS_IF_HUGE = 200
_HUGE = 20_000
"""With more tensors than this, listing them takes most of the time that anyone would wait."""


class LargeFile:
    """The bytes of a file that is not in memory. As with a memoryview, a slice is a buffer and an item a number."""

    def __init__(self, data: fields.Rope) -> None:
        self._data = data

    def __len__(self) -> int:
        return len(self._data)

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> memoryview: ...
    def __getitem__(self, index: int | slice) -> int | memoryview:
        if isinstance(index, slice):
            return fields.joined(self._data[index])
        offset = range(len(self))[index]
        return self[offset : offset + 1][0]

    def __bytes__(self) -> bytes:
        return bytes(self._data)


class Explanation(Sequence[Span]):
    """Spans that cover each of `files` exactly once, file by file and in order.

    They are found when first used. `at`, `text` and `html` find only those that they need, and so stay quick.
    """

    def __init__(self, model: opened.Opened) -> None:
        self.format = model.format
        self.files = {
            name: data if isinstance(data, memoryview) else LargeFile(data) for name, data in model.files.items()
        }
        """The bytes of each file by relative name, the entry first."""
        self.error = model.error
        """Why the model does not open, if it does not. The span at that place has the kind `fault`."""
        self.named = model.named if model.named in self.files else next(iter(self.files))
        """The file that was given. It is not the entry if it is a companion, such as a `.bin`."""
        self._opened = model
        self._most_items = _MOST_ITEMS if len(model.tensors) < _HUGE else _MOST_ITEMS_IF_HUGE
        self._tilings: dict[Focus, Tiling] = {}
        # There is no `close`, and the files must not wait for the cycle collector.
        weakref.finalize(self, model.source.close)

    @cached_property
    def _spans(self) -> list[Span]:
        if self._opened.model is not None and not self.error:
            with suppress(FormatError):  # a graph is parsed only now, and may be damaged
                self._opened.model.binding.give_roles({tensor.name: tensor for tensor in self._opened.tensors})
        return list(chain.from_iterable(self._tiling(EVERYTHING).spans.values()))

    def _tiling(self, focus: Focus) -> Tiling:
        if focus not in self._tilings:
            tiling = self._tilings[focus] = Tiling(self._opened, focus)
            if tiling.is_whole:
                self._tilings.setdefault(EVERYTHING, tiling)
        return self._tilings[focus]

    def _shown(self, everything: bool) -> Tiling:
        """What a view shows. However short it is, it names the field at the fault."""
        offset = self.error.offset if self.error and self.error.offset is not None else -1
        focus = Focus(self._most_items, self._opened.faulty_file or "", offset)
        tiling = self._tiling(EVERYTHING if everything else focus)
        return self._tiling(EVERYTHING) if tiling.mark and tiling.mark.is_in_fold else tiling

    def complaint(self) -> str:
        """The error as every view states it: at the place of its mark. Empty if there is none."""
        return self._shown(False).complaint if self.error else ""

    def __len__(self) -> int:
        return len(self._spans)

    @overload
    def __getitem__(self, index: int) -> Span: ...
    @overload
    def __getitem__(self, index: slice) -> list[Span]: ...
    def __getitem__(self, index: int | slice) -> Span | list[Span]:
        return self._spans[index]

    def __iter__(self) -> Iterator[Span]:
        return iter(self._spans)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Explanation | list) and self._spans == list(other)

    def __repr__(self) -> str:
        return f"<explanation of the {self.format} {next(iter(self.files))!r}>"

    def at(self, offset: int, file: str | None = None) -> Span:
        """The span that holds a byte of the entry, or of another of the model's files."""
        name = next(iter(self.files)) if file is None else file
        if name not in self.files:
            raise Error(f"the model has no file {name!r}; its files are {', '.join(list(self.files)[:8])}")
        if not 0 <= offset < len(self.files[name]):
            raise Error(f"{name!r} has {len(self.files[name]):,} bytes, so none at offset {offset:,}")
        # The first byte that is asked for may be the only one. For more, it pays to name them all.
        first = EVERYTHING if self._tilings or self.error else Focus(self._most_items, name, offset)
        for focus in (first, EVERYTHING):
            spans = self._tiling(focus).spans[name]
            span = spans[bisect_right(spans, offset, key=lambda span: span.start) - 1]
            if span.kind != "folded":
                break
        return span

    def meaning(self, span: Span) -> str:
        """What the schema says of the span's field, in Markdown."""
        # The span came from the whole, or else from the one byte that was asked for.
        tiling = self._tiling(EVERYTHING if EVERYTHING in self._tilings else next(iter(self._tilings), EVERYTHING))
        sentence = tiling.meanings[span.file].of(span.field)
        if span.kind == "tensor" and sentence:
            return f"In `{span.within}`: {sentence}"
        return sentence

    def lines(self, everything: bool = False) -> Iterator[hexview.Line]:
        """The lines of `text`, each as pieces of text after their styles."""
        return hexview.lines(self._shown(everything), everything)

    def lines_of(self, span: Span) -> Iterator[hexview.Line]:
        return hexview.field_lines(self._opened.files[span.file], [span], span)

    def text(self, colour: bool = False, everything: bool = False) -> str:
        """A hex view with one field to a line. Long lists are cut short unless `everything` is asked for."""
        return hexview.as_text(self.lines(everything), colour)

    def html(self, everything: bool = False) -> str:
        """A self-contained page with a map of the bytes, a field tree and a hex view. It has every tensor."""
        return viewer.page(self._shown(everything), self.named, everything)


def explain(
    source: SourceLike,
    *,
    format: str | None = None,
    schema: fields.Schema | None = None,
    keywords: Mapping[str, object] | None = None,
    strict: bool = True,
    root: PathLike | None = None,
    in_memory: bool = False,
    mmap: bool = False,
    storage_options: Mapping[str, object] | None = None,
    **options: Any,
) -> Explanation:
    """Name every byte of a model. A damaged model is explained as far as it goes, and `error` says what is wrong.

    The arguments are those of `tensorio.open`. With a `schema`, the source is one file of that layout instead.
    `options` then go to its `parse`. So do `keywords`, which may be called like an argument here, such as `format`.
    """
    access = Access(in_memory, mmap, storage_options)
    files = opening.source_of(source, root, access)
    named = files.entry
    try:
        if schema is not None:
            return Explanation(opened.by_schema(files, schema, strict, {**options, **(keywords or {})}))
        if format is None and not options and (entry := _entry_naming(files)):
            files.close()
            files = opening.source_of(entry, root, access)
        return Explanation(opened.by_format(files, format, strict, options)._replace(named=named))
    except BaseException:
        files.close()  # the traceback, which the caller may keep, must not hold the files
        raise


def _entry_naming(source: Source) -> str | None:
    """For bare weights, which mean nothing alone: the model beside them that names them."""
    if source.folder is None or registry.by_content(source):
        return None
    from tensorio.ops.finding import model_naming

    return model_naming(os.path.join(source.folder, source.entry))
