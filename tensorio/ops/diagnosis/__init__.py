"""From a symptom, such as a size that does not add up, to what happened to the file and what to do about it."""

from __future__ import annotations

from codecs import BOM_UTF8
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain

from tensorio.codecs import kind_of
from tensorio.errors import Error, FormatError
from tensorio.files.source import Source
from tensorio.model import Model
from tensorio.ops.diagnosis import impostors, text_damage
from tensorio.ops.quick_checks import REPLACEMENT
from tensorio.schemas import fields
from tensorio.tensor import Tensor, end_of

ADVICE = {
    "git-lfs-pointer": "Run `git lfs pull` in the clone, or download the file itself",
    "html-page": "Check the address and any login, then download the file again",
    "gzip": "Unpack it with `gunzip`, or download it with `curl --compressed`",
    "truncated": "Download or copy the file again",
    "line-endings": "Get the file again in binary mode; in Git, mark it `binary` in .gitattributes",
    "utf-8-replacement": "Get the file again, and read and write it as binary",
    "missing-file": "Check the name, and keep all files of a model together",
    "surplus-bytes": "Check that the files come from one export; `--no-strict` (`strict=False`) opens them as they are",
    "shard-order": "Give the shards their original names and order",
    "checksum": "Download or copy the file again",
    "malformed": "Export or download the model again",
    "unknown-format": "Check that this is the model's entry file",
    "non-finite": "Look at the training run, or at the cast that made this file",
    "float16-overflow": "Keep this tensor in a wider type",
    "float16-underflow": "Keep this tensor in a wider type if such small values matter",
}
"""What to do about each kind of finding."""

_UNEXPLAINED = ("malformed", "truncated", "surplus-bytes", "unknown-format", "checksum", "shard-order", "missing-file")
_PROOF_LIMIT = 16 << 20
"""A repair is tried in memory on up to this many bytes. Larger files have enough line ends to go by statistics."""
_SEARCH_LIMIT = 128 << 10
"""In a file of up to this size, a lost CR is searched for by trial."""


def advised(cause: str, kind: str) -> str:
    """`cause`, followed by what to do."""
    advice = ADVICE.get(kind, "")
    return cause if advice in cause else f"{cause}. {advice}"


def foreign_error(source: Source) -> FormatError | None:
    """The error for an entry in a known format that we do not read."""
    cause = impostors.foreign(source.entry, source.head())
    return source.error(cause, offset=0, kind="unsupported-format") if cause else None


def stand_in_error(source: Source, name: str) -> FormatError | None:
    """The error for a file that holds something else than what was asked for."""
    if found := impostors.stand_in(fields.joined(source.read(name)[: 1 << 16])):
        return source.error(advised(found[1], found[0]), name, 0, kind=found[0])
    return None


class Diagnosis:
    """The study of one source. `opener(source, strict, header_only)` makes a model without any diagnosis."""

    def __init__(self, source: Source, opener: Callable[[Source, bool, bool], Model]) -> None:
        self.source = source
        self._opener = opener
        self._start = source.variant({})

    @cached_property
    def _files(self) -> dict[str, memoryview]:
        return {name: fields.joined(file.data) for name, file in self._start.files.items()}

    def of_failure(self, error: FormatError) -> FormatError:
        """The error that names the cause of `error`; that one itself if nothing more is known."""
        if error.kind not in _UNEXPLAINED:
            return error
        files, source = self._files, self.source
        failed = next((name for name in files if source.label(name) == error.file), None)
        found = chain(
            (stand_in_error(source, name) for name in files),
            [foreign_error(source)] if failed == source.entry or error.kind == "missing-file" else [],
            (self._decoded(name) for name in files if name != source.entry or not text_damage.is_text(files[name])),
            self._lengthened(list(files)) if failed else [],
            self._shortened(failed, error) if failed else [],
        )
        return next(filter(None, found), None) or self._with_loss(failed, error)

    def of_model(self, model: Model, suspects: Sequence[str]) -> FormatError | None:
        """The damage to a model that did open. A valid model may hold any bytes, so this asks for more evidence."""
        for name in suspects:
            if error := stand_in_error(self.source, name):
                return error
        if not model.strict and (symptom := self._failure(self._variant({}))):
            error = self.of_failure(symptom)
            return error if error.kind in ("line-endings", "utf-8-replacement") else None
        by_file: dict[str | None, list[Tensor]] = {name: [] for name in suspects}
        for tensor in model.binding.parsed.tensors:
            by_file.get(tensor.file, []).append(tensor)
        return next(filter(None, (self._mangled(name, by_file[name], model) for name in suspects)), None)

    def _mangled(self, name: str, tensors: list[Tensor], model: Model) -> FormatError | None:
        """Traces of text handling count if they account for a file's spare bytes, or are strewn over its numbers."""
        data = self._files[name]
        spare = len(data) - max(map(end_of, tensors), default=len(data))

        def strewn(trace: bytes, least: int) -> bool:
            regions = [data[t.offset : end_of(t)] for t in tensors if _holds_numbers(t)]
            if not tensors and name != self.source.entry and all(map(_holds_numbers, model.binding.parsed.tensors)):
                regions = [data]  # a shard that lies within one tensor
            return len(set().union(*(text_damage.surroundings(region, trace) for region in regions))) >= least

        if error := self._decoded(name):
            gained = 2 * text_damage.count(data, REPLACEMENT) + text_damage.widened(data)
            if 0 < spare <= gained or strewn(REPLACEMENT, 4):
                return error
        if spare == len(BOM_UTF8) and _has_bom(data) and any(tensor.offset == 0 for tensor in tensors):
            cause = "was saved as text: a byte order mark shifts its values. Remove the first 3 bytes"
            return self.source.error(cause, name, 0, kind="surplus-bytes")
        pairs = text_damage.only_crlf(data)
        if not pairs or (text_damage.is_text(data) and not any(tensor.is_view for tensor in tensors)):
            return None
        among_values = any(text_damage.first_crlf(data[t.offset : end_of(t) + 1]) is not None for t in tensors)
        proved = among_values and 0 < spare <= pairs and self._undoes_crlf([name])
        return self._crlf_error(name) if proved or strewn(b"\r\n", text_damage.BEYOND_CHANCE) else None

    def other_faults(self, known: FormatError) -> Iterator[FormatError]:
        """The model's other files that are missing or were never fetched. Opening stops at the first."""
        for name in [] if self._outline is None else self._outline.files[1:]:
            try:
                self.source.read(name)
                error = stand_in_error(self.source, name)
            except FormatError as unread:
                error = unread
            if error and error.file != known.file:
                yield error

    @cached_property
    def _outline(self) -> Model | None:
        """The model as far as its headers tell."""
        try:
            return self._opener(self._variant({}), False, True)
        except Error:
            return None

    def _variant(self, changed: Mapping[str, bytes]) -> Source:
        return self._start.variant(changed)

    def _mends(self, changed: Mapping[str, bytes]) -> bool:
        """Whether the model opens with these files changed, or at least gets on to a file that it had not reached."""
        error = self._failure(source := self._variant(changed))
        return not error or any(source.label(name) == error.file for name in source.files.keys() - self._files.keys())

    def _failure(self, source: Source) -> FormatError | None:
        try:
            self._opener(source, True, False)
        except FormatError as error:
            return error
        return None

    def _decoded(self, name: str) -> FormatError | None:
        data, kind = self._files[name], "utf-8-replacement"
        if (offset := text_damage.first_replacement(data)) is not None:
            change = "each byte that is not UTF-8 became EF BF BD"
        elif text_damage.widened(data):
            change = "each byte above 7F became two, as Latin-1 does in UTF-8"
        else:
            return None
        return self.source.error(advised(f"was decoded as text: {change}", kind), name, offset, kind=kind)

    def _lengthened(self, names: list[str]) -> Iterator[FormatError]:
        names = [name for name in names if text_damage.only_crlf(self._files[name])]
        yield from (self._crlf_error(name) for name in names if text_damage.crlf_throughout(self._files[name]))
        if names and self._undoes_crlf(names):
            yield self._crlf_error(min(names, key=lambda name: text_damage.is_text(self._files[name])))

    def _undoes_crlf(self, names: list[str]) -> bool:
        small = sum(len(self._files[name]) for name in names) <= _PROOF_LIMIT
        return small and self._mends({name: bytes(self._files[name]).replace(b"\r\n", b"\n") for name in names})

    def _crlf_error(self, name: str) -> FormatError:
        return self._line_error("LF into CRLF", name, text_damage.first_crlf(self._files[name]))

    def _line_error(self, change: str, name: str, offset: int | None) -> FormatError:
        cause = advised(f"a text-mode transfer turned {change}, which shifts the bytes that follow", "line-endings")
        return self.source.error(cause, name, offset, kind="line-endings")

    def _shortened(self, failed: str, error: FormatError) -> Iterator[FormatError]:
        data = self._files[failed]
        if error.kind == "unknown-format" or text_damage.is_text(data) or _has_bom(data):
            return
        if text_damage.lacks_crlf(data):
            yield self._line_error("CRLF into LF", failed, None)
        if not text_damage.only_lf(data):
            return
        tensors = (tensor for tensor in self._outlined() if tensor.file == failed)
        offset = text_damage.first_slip(data) or text_damage.first_shift(data, tensors)
        if offset is not None:
            yield self._line_error("CRLF into LF", failed, offset)
        if len(data) <= _SEARCH_LIMIT and error.missing != 1:  # one byte anywhere would mend a file that is one short
            whole, tries = bytes(data), min(3 + 8192 // len(data), 16)
            for offset in text_damage.line_feeds_before(whole, (error.offset or 0) + 8, tries):
                if self._mends({failed: whole[:offset] + b"\r" + whole[offset:]}):
                    yield self._line_error("CRLF into LF", failed, offset)

    def _outlined(self) -> list[Tensor]:
        return [] if self._outline is None else self._outline.binding.parsed.tensors

    def _with_loss(self, failed: str | None, error: FormatError) -> FormatError:
        if error.kind != "truncated" or failed is None:
            return error
        cause, lost = error.cause, self._first_lost(failed)
        if lost is not None and repr(lost) not in cause:
            cause += f". The first tensor lost is {lost!r}"
        if text_damage.could_have_lost(self._files[failed], error.missing):
            cause += ". It holds LF but no CRLF, so a text-mode transfer may have removed these bytes"
        cause = advised(cause, error.kind)
        result = FormatError(cause, error.file, error.offset, error.field, error.kind, error.missing)
        result.tensor = lost
        return result

    def _first_lost(self, failed: str) -> str | None:
        """The first tensor that runs past the end of a file. It may start in an earlier one."""
        if self._outline is None or failed not in self._outline.files:
            return None
        room, total = {}, 0
        for name in self._outline.files[self._outline.files.index(failed) :: -1]:
            room[name] = total = total + len(self._files.get(name, b""))
        placed = (t for t in self._outlined() if t.file in room and t.nbytes)
        lost = [t for t in placed if t.offset is None or end_of(t) > room[t.file or ""]]
        return min(lost, key=lambda t: (t.offset is None, (t.offset or 0) - room[t.file or ""])).name if lost else None


def _has_bom(data: memoryview) -> bool:
    return bytes(data[: len(BOM_UTF8)]) == BOM_UTF8


def _holds_numbers(tensor: Tensor) -> bool:
    """Whether a tensor is surely not text, which may be kept as strings or as a vector of bytes."""
    name = tensor.codec.dtype_name
    return bool(kind_of(name)) and (name not in ("uint8", "int8") or len(tensor.shape) > 1)
