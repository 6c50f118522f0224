"""From a symptom, such as a size that does not add up, to what happened to the file and what to do about it."""

from __future__ import annotations

import os
import re
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain

from tensorio.adapter import registry
from tensorio.codecs import kind_of
from tensorio.errors import FormatError
from tensorio.files.ranges import Composed
from tensorio.files.source import Source
from tensorio.model import Model, Opener
from tensorio.ops.diagnosis import impostors, text_damage, zeros
from tensorio.ops.diagnosis.advice import CUT_OR_WRONG, LENIENT, MARKED, RENAME, UNPACK, advised
from tensorio.ops.diagnosis.trials import Trials, starts_over
from tensorio.ops.quick_checks import REPLACEMENT
from tensorio.schemas import fields
from tensorio.tensor import Tensor, end_of

_SHORTFALL = re.compile(r" \([\d,]+ short\)")
_CUT_FIELD = 16
"""How far before a run of zeros a field may start that the run has broken."""
_UNEXPLAINED = ("malformed", "truncated", "surplus-bytes", "unknown-format", "checksum", "shard-order", "missing-file")
_PROOF_LIMIT = 16 << 20
"""CRLF is undone on trial in up to this many bytes. Larger files have enough line ends to show it without a trial."""
_SEARCH_LIMIT = 128 << 10
"""In a file of up to this size, a lost CR is searched for by trial."""


def foreign_error(source: Source) -> FormatError | None:
    """The error for an entry in a known format that we do not read."""
    cause = impostors.foreign(source)
    return source.error(cause, offset=0, kind="unsupported-format") if cause else None


def stand_in_error(source: Source, name: str) -> FormatError | None:
    """The error for a file that holds something else than what was asked for."""
    if found := impostors.stand_in(source.read(name)):
        return source.error(advised(found[1], found[0]), name, 0, kind=found[0])
    return None


class Diagnosis:
    """The study of one source."""

    def __init__(self, source: Source, opener: Opener) -> None:
        self.trials = Trials(source, opener)
        self.source = self.trials.source
        self._sampled: tuple[str | None, memoryview] = None, memoryview(b"")

    def _sample(self, name: str) -> memoryview:
        """As much of a file as is searched for traces. Only one is kept, since shards may be many."""
        if self._sampled[0] != name:
            self._sampled = name, fields.joined(self.source.read(name)[: text_damage.SAMPLE])
        return self._sampled[1]

    def of_failure(self, error: FormatError) -> FormatError:
        """The error that names the cause of `error`; that one itself if nothing more is known."""
        if error.kind not in _UNEXPLAINED:
            return error
        error = self._behind_surplus(error) if error.kind == "surplus-bytes" else error
        source = self.source
        names, failed = list(source.files), self.trials.name_of(error)
        as_text = [name for name in names if text_damage.may_have_been_text(source.read(name))]
        present = failed if failed in names else None
        may_be_foreign = error.format in (None, *registry.built_in())  # a plugin may read what tensorio does not
        may_be_foreign &= failed == source.entry or error.kind == "missing-file"
        causes = chain(
            (stand_in_error(source, name) for name in names),
            [self._zeroed(present)] if present else [],
            [foreign_error(source)] if may_be_foreign else [],
            [self._archived()] if error.kind == "unknown-format" else [],
            [self._companion(error)] if error.kind in ("unknown-format", "missing-file") and names == [failed] else [],
            (self._decoded(name) for name in as_text if name != source.entry or not self._is_text(name)),
            (self._marked(name) for name in names),
            self._lengthened(as_text) if present else [],
            (self._zeroed_part(name, error) for name in names if name == present),
            self._shortened(present, error) if present else [],
        )
        return next(filter(None, causes), None) or self._with_advice(failed, error)

    def _behind_surplus(self, error: FormatError) -> FormatError:
        """Bytes also seem left over if the end of the file was lost or zeroed. A lenient reading then shows that."""
        try:
            binding = self.trials.opener(self.source.variant({}), False, False).binding
            cuts = [found for found in binding.format.verify(binding.parsed) if found.kind == "truncated"]
        except FormatError as lenient:
            return lenient if lenient.kind in ("malformed", "truncated") and lenient.file == error.file else error
        return FormatError(cuts[0].message, cuts[0].file, cuts[0].offset, None, "truncated", 1) if cuts else error

    def of_model(self, model: Model, suspects: Sequence[str]) -> FormatError | None:
        """The damage to a model that did open. A valid model may hold any bytes, so this asks for more evidence."""
        for name in suspects:
            if error := stand_in_error(self.source, name):
                return error
        if not model.strict and (symptom := self.trials.failure({})):
            error = self.of_failure(symptom)
            return error if error.kind in ("line-endings", "utf-8-replacement") else None
        suspects = [name for name in suspects if self._may_be_mangled(name)]
        by_file: dict[str | None, list[Tensor]] = {name: [] for name in suspects}
        for tensor in model.binding.parsed.tensors if suspects else ():
            by_file.get(tensor.file, []).append(tensor)
        return next(filter(None, (self._mangled(name, by_file[name], model) for name in suspects)), None)

    def other_faults(self, known: FormatError) -> Iterator[FormatError]:
        """The model's other files that are missing or were never fetched. Opening stops at the first."""
        source, outline = self.source.variant({}), self.trials.outline
        for name in [] if outline is None else outline.files[1:]:
            try:
                error = stand_in_error(source, name)
            except FormatError as unread:
                error = unread
            if error and error.file != known.file:
                yield error

    def _archived(self) -> FormatError | None:
        cause = impostors.models_in_archive(self.source) if self.source.head().startswith(b"PK") else None
        return self.source.error(cause, offset=0, kind="unsupported-format") if cause else None

    def _companion(self, error: FormatError) -> FormatError | None:
        """Bare weights have no signature, and their suffix may suggest the wrong format."""
        from tensorio.ops.finding import model_naming

        source = self.source
        if source.path is not None and source.store is None and (entry := model_naming(source.path)):
            cause = f"holds weights of {os.path.basename(entry)!r}; open that"
        elif re.search(r"shard\d+of\d+(\.bin)?$", source.entry):
            cause = "is named as a TensorFlow.js shard; open the model.json that lists it"
        else:
            return None
        return source.error(cause, offset=0, kind=error.kind)

    def _is_text(self, name: str) -> bool:
        return text_damage.is_text(self._sample(name))

    def _may_be_mangled(self, name: str) -> bool:
        data = self.source.read(name)
        return _has_bom(data) or text_damage.may_have_been_text(data)

    def _mangled(self, name: str, tensors: list[Tensor], model: Model) -> FormatError | None:
        """Traces of text handling count if they account for a file's spare bytes, or are strewn over its numbers."""
        data, size = self._sample(name), self.source.file(name).size
        spare = size - max(map(end_of, tensors), default=size)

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
            return self.source.error(MARKED, name, 0, kind="surplus-bytes")
        pairs = text_damage.only_crlf(data)
        if not pairs or (text_damage.is_text(data) and not any(tensor.is_view for tensor in tensors)):
            return None
        among_values = any(text_damage.first_crlf(data[t.offset : end_of(t) + 1]) is not None for t in tensors)
        proved = among_values and 0 < spare <= pairs and self._undoes_crlf([name])
        return self._crlf_error(name) if proved or strewn(b"\r\n", text_damage.BEYOND_CHANCE) else None

    def _zeroed(self, name: str) -> FormatError | None:
        """A file whose space was reserved but never filled. Weights may be zeros, but no header is."""
        head = self.source.head(name)
        has_header = name == self.source.entry or self.trials.outline is None
        if not has_header or len(head) < 4 or any(head) or any(self._sample(name)):
            return None
        what = "holds nothing but zeros" if self.source.file(name).size <= text_damage.SAMPLE else "starts with zeros"
        cause = f"{what}, {zeros.CAUSE}"
        return self.source.error(advised(cause, "zero-filled"), name, 0, kind="zero-filled")

    def _zeroed_part(self, name: str, error: FormatError) -> FormatError | None:
        """A file whose structure goes wrong within a run of zeros. Weights that are zeros would break nothing."""
        data = self.source.read(name)
        if error.kind not in ("malformed", "checksum", "truncated", "surplus-bytes"):
            return None
        within = min((error.offset or 0) + _CUT_FIELD, len(data)) if error.kind == "malformed" else len(data)
        start, stop = zeros.start_of_run(data, within), zeros.end_of_run(data, within)
        if stop - start < zeros.LEAST_RUN or self._may_be_meant(name, start, error):
            return None
        run = f"its last {stop - start:,} bytes" if stop == len(data) else f"{stop - start:,} bytes from here on"
        cause = advised(f"{run} are zeros, {zeros.CAUSE}", "zero-filled")
        return self.source.error(cause, name, start, kind="zero-filled")

    def _may_be_meant(self, name: str, start: int, error: FormatError) -> bool:
        """Whether the zeros from `start` to the end of a file of the wrong size may be values, or padding.

        Zeros over a directory, a trailer or the tags of tensors also make the size seem wrong. Those begin in the
        middle of a tensor and outlast it, or leave nothing that states a size.
        """
        if error.kind not in ("truncated", "surplus-bytes"):
            return False
        tensors = [tensor for tensor in self._outlined() if tensor.file == name and tensor.offset is not None]
        size = self.source.file(name).size
        outlasts = any((t.offset or 0) < start < end_of(t) - _CUT_FIELD and end_of(t) < size for t in tensors)
        if error.kind == "surplus-bytes":
            return (error.offset or 0) - start < zeros.LEAST_RUN or (bool(tensors) and not outlasts)
        return bool(start) and not outlasts and (error.missing > 1 or any(end_of(t) > size for t in tensors))

    def _marked(self, name: str) -> FormatError | None:
        data = self.source.read(name)
        if not _has_bom(data) or (name == self.source.entry and self._is_text(name)):  # then the format judges it
            return None
        is_cause = self.trials.opens({name: Composed(self.source.label(name), data[len(BOM_UTF8) :])})
        return self.source.error(MARKED, name, 0, kind="surplus-bytes") if is_cause else None

    def _decoded(self, name: str) -> FormatError | None:
        data, kind = self._sample(name), "utf-8-replacement"
        if (offset := text_damage.first_replacement(data)) is not None:
            change = "each byte that is not UTF-8 became EF BF BD"
        elif text_damage.widened(data):
            change = "each byte above 7F became two, as Latin-1 does in UTF-8"
        else:
            return None
        return self.source.error(advised(f"was decoded as text: {change}", kind), name, offset, kind=kind)

    def _lengthened(self, names: list[str]) -> Iterator[FormatError]:
        names = [name for name in names if text_damage.only_crlf(self._sample(name))]
        yield from (self._crlf_error(name) for name in names if text_damage.crlf_throughout(self._sample(name)))
        if names and self._undoes_crlf(names):
            yield self._crlf_error(min(names, key=self._is_text))

    def _undoes_crlf(self, names: list[str]) -> bool:
        if sum(self.source.file(name).size for name in names) > _PROOF_LIMIT:
            return False
        return self.trials.opens({name: bytes(self.source.read(name)).replace(b"\r\n", b"\n") for name in names})

    def _crlf_error(self, name: str) -> FormatError:
        return self._line_error(text_damage.LENGTHENED, name, text_damage.first_crlf(self._sample(name)))

    def _line_error(self, change: str, name: str, offset: int | None, lead: str = "") -> FormatError:
        cause = f"{lead}a text-mode transfer turned {change}, which shifts the bytes that follow"
        return self.source.error(advised(cause, "line-endings"), name, offset, kind="line-endings")

    def _shortened(self, failed: str, error: FormatError) -> Iterator[FormatError]:
        """A file that has no CRLF where many are due, or a small one that opens once a CR is put back."""
        if error.kind == "unknown-format" or self._is_text(failed) or _has_bom(self._sample(failed)):
            return
        if text_damage.lacks_crlf(self._sample(failed)):
            lead = "lacks the byte pair 0D 0A though 0C 0A and 0E 0A are common, so "
            yield self._line_error(text_damage.SHORTENED, failed, None, lead)
        # One byte anywhere would complete a file that is one short.
        if error.missing == 1 or self.source.file(failed).size > _SEARCH_LIMIT:
            return
        data, offset = bytes(self._sample(failed)), (error.offset or 0) + 8
        if b"\r\n" in data or not data:
            return
        for _ in range(min(3 + 8192 // len(data), 16)):
            if (offset := data.rfind(b"\n", 0, offset)) < 0:
                return
            if self.trials.opens({failed: data[:offset] + b"\r" + data[offset:]}):
                lead = "opens once a CR is put back here, so most likely "
                yield self._line_error(text_damage.SHORTENED, failed, offset, lead)

    def _outlined(self) -> list[Tensor]:
        outline = self.trials.outline
        return [] if outline is None else outline.binding.parsed.tensors

    def _with_advice(self, failed: str | None, error: FormatError) -> FormatError:
        """The error itself, with what it costs and only those ways out that would work."""
        if failed is None:
            return error
        is_absent = error.kind == "missing-file" and failed not in self.source.files
        if is_absent and f"{failed}.gz" in self.source:
            error.cause += f". {failed + '.gz'!r} lies beside it: {UNPACK}"
        elif is_absent and (other := self.trials.renamed(failed) or self.trials.same_sized(failed)):
            error.cause += f". {other!r} lies beside it and {RENAME}"
        elif error.kind == "truncated":
            error.tensor = error.tensor or self._first_lost(failed)
            ends = [end_of(tensor) for tensor in self._outlined() if tensor.file == failed]
            lacking = max(ends, default=0) - len(self.source.read(failed))
            if not ends:  # what the cut field lacks says nothing of all that followed it
                error.cause = _SHORTFALL.sub(" (and all that should follow is missing)", error.cause)
            elif lacking > error.missing and (error.missing == 1 or _SHORTFALL.search(error.cause)):
                error.missing = lacking
                error.cause = f"{_SHORTFALL.sub('', error.cause)} (at least {lacking:,} bytes short)"
            if error.tensor is not None and repr(error.tensor) not in error.cause:
                error.cause += f". The first tensor lost is {error.tensor!r}"
            error.cause += self._what_is_whole()
            # Within a header, a wrong number and a cut look alike.
            in_doubt = self.trials.outline is None and len(self.source.read(failed)) > (error.offset or 0)
            error.cause = f"{error.cause}. {CUT_OR_WRONG}" if in_doubt else advised(error.cause, error.kind)
        elif error.kind == "surplus-bytes" and (start := self._restart(failed, error.offset or 0)):
            error.cause += f". The file starts over at offset {start:,}, as when a download is resumed wrongly"
        elif "strict" not in error.cause and not self.trials.failure({}, strict=False):
            error.cause = f"{advised(error.cause, error.kind)}; {LENIENT}"
        return error

    def _what_is_whole(self) -> str:
        """A sentence on the tensors that a lenient reading gives of a file that is cut off, if it gives any."""
        if self.source.store is not None:  # finding out would download the file
            return ""
        try:
            parsed = self.trials.opener(self.source.variant({}), False, False).binding.parsed
        except FormatError:
            return ""
        whole = [tensor.name for tensor in parsed.tensors if tensor.encoding != "lost"]
        if not (whole and parsed.weights_only):
            return ""
        branches = Counter(name.partition(".")[0] for name in whole if "." in name)
        for name in parsed.named.keys() - whole:
            del branches[name.partition(".")[0]]
        if len(whole) == len(parsed.tensors):
            way = "`strict=False` gives them"
        elif branches:
            way = f"with `strict=False`, `select={max(branches, key=branches.__getitem__)!r}` or `include=` gives them"
        else:
            way = "with `strict=False`, `include=` gives them"
        return f". If there is no other copy: {len(whole):,} of {len(parsed.tensors):,} tensors are whole, and {way}"

    def _restart(self, name: str, size: int) -> int:
        """Where a file that should have `size` bytes starts over; else 0."""
        data = self.source.read(name)
        return len(data) - size if starts_over(data, len(data) - size) else 0

    def _first_lost(self, failed: str) -> str | None:
        """The first tensor that runs past the end of a file. It may start in an earlier one."""
        outline = self.trials.outline
        if outline is None or failed not in outline.files:
            return None
        room, total = {}, 0
        for name in outline.files[outline.files.index(failed) :: -1]:
            room[name] = total = total + (self.source.files[name].size if name in self.source.files else 0)
        placed = (t for t in self._outlined() if t.file in room and t.nbytes)
        lost = [t for t in placed if t.offset is None or end_of(t) > room[t.file or ""]]
        return min(lost, key=lambda t: (t.offset is None, (t.offset or 0) - room[t.file or ""])).name if lost else None


def _has_bom(data: fields.Data) -> bool:
    return bytes(data[: len(BOM_UTF8)]) == BOM_UTF8


def _holds_numbers(tensor: Tensor) -> bool:
    """Whether a tensor is surely not text, which may be kept as strings or as a vector of bytes."""
    name = tensor.codec.dtype_name
    return bool(kind_of(name)) and (name not in ("uint8", "int8") or len(tensor.shape) > 1)
