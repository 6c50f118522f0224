"""`repair`: a copy of a model without the faults that have exactly one right mend."""

from __future__ import annotations

import os
import re
import zlib
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tensorio.adapter import replacing
from tensorio.adapter.binding import Opener, entry_name, require_fitting_name, reread
from tensorio.adapter.format import Repaired
from tensorio.codecs import kind_of
from tensorio.errors import Error, Finding, FormatError, Note
from tensorio.files import local
from tensorio.files.local import Access
from tensorio.files.ranges import Composed, File
from tensorio.files.saving import Progress, Target
from tensorio.files.source import PathLike, Source, SourceLike
from tensorio.model import Model
from tensorio.ops import scanning
from tensorio.ops.diagnosis import MARKED, text_damage
from tensorio.ops.diagnosis.trials import Trials
from tensorio.ops.finding import belongs_to_a_model
from tensorio.ops.opening import opened, opener_for, source_of
from tensorio.schemas import fields

_LOST = ("truncated", "zero-filled", "non-finite", "checksum", "git-lfs-pointer", "html-page", "utf-8-replacement")
"""Kinds of finding that mean that weights are gone."""
_MOST_TRIED = 64 << 20
"""To learn whether a model can be mended, `check` rewrites files of up to this size."""
_CHUNK = 1 << 20
_SAMPLE = 1 << 12
_MARK = 256
"""How many of a file's first bytes are searched for later in it."""
_ADVICE_FOR_OPEN = re.compile(r"[.;] [^.;]*\bstrict=False[^.;]*")


def repair(
    source: SourceLike,
    path: Target,
    *,
    format: str | None = None,
    root: PathLike | None = None,
    storage_options: Mapping[str, Any] | None = None,
    overwrite: bool | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> list[str]:
    """Write a copy of a model in which `check` finds nothing. Returns a sentence for each thing that was done.

    The source is never changed, and no weight is guessed: if a fault has no single right mend, nothing is written.
    `overwrite` and `progress` are as in `Model.save`, and the rest as in `open`.
    """
    files = source_of(source, root, Access(storage_options=storage_options))
    try:
        model, repaired = _mended(files, opener_for(format, options), entry_name(path), scan=True)
        parsed = model.binding.parsed
        require_fitting_name(model, path)
        if replacing.is_entry_of(path, parsed):
            raise Error("repair never changes its input; name another output")
        replacing.write(path, repaired.files, overwrite, progress, [parsed])
        return repaired.actions
    finally:
        files.close()


def can_mend(source: Source, opener: Opener, findings: list[Finding]) -> bool:
    """Whether `repair` would succeed on a model with these findings."""
    kinds = {finding.kind for finding in findings}
    if not kinds.isdisjoint((*_LOST, "changed", "unreadable", "float16-overflow", "float16-underflow")):
        return False
    if not kinds.isdisjoint(("gzip", "line-endings")) and sum(f.size for f in source.files.values()) > _MOST_TRIED:
        return all(text_damage.SHORTENED not in finding.message for finding in findings)
    try:
        return bool(_mended(source.variant({}), opener, None, scan=False)[1].actions)
    except Error:
        return False


def _mended(source: Source, opener: Opener, name: str | None, scan: bool) -> tuple[Model, Repaired]:
    """The model as it could be read, and the files of its mended copy, which have been opened and checked."""
    model, actions = _reached(source, opener)
    binding = model.binding
    # A compressed entry keeps its name on disk, but its copy must not.
    repaired = binding.format.repair(name or model.files[0].removesuffix(".gz"), binding.parsed)
    try:
        result = reread(binding, repaired.files)
        found = scanning.findings(result) if scan else scanning.broken_rules(result)
        faults = [finding for finding in found if not isinstance(finding, Note)]
    except FormatError as error:
        faults = [Finding.of(error)]
    if faults:
        raise _refusal(source.label(source.entry), faults[0].kind, faults[0].message)
    return model, Repaired(repaired.files, actions + repaired.actions)


def _refusal(file: str | None, kind: str, cause: str, offset: int | None = None) -> FormatError:
    cause = _ADVICE_FOR_OPEN.sub("", cause)
    return FormatError(f"cannot be mended without guessing, so nothing was written: {cause}", file, offset, kind=kind)


def _reached(source: Source, opener: Opener) -> tuple[Model, list[str]]:
    """The model after undoing what happened to its files on their way here."""
    actions: list[str] = []
    while True:
        if plain := _as_plain_text(source):
            source = source.variant({source.entry: plain[0]})
            actions.append(plain[1])
        try:
            return opened(source, opener, strict=True), actions
        except FormatError as error:
            failure = error
        trials = Trials(source, opener)
        undone = _undone(failure, trials)
        if undone is None or undone[1] in actions:
            break
        source = source.variant(undone[0])
        actions.append(undone[1])
    if failure.kind not in _LOST:
        try:
            model = opened(source, opener, strict=False)
        except FormatError:
            pass
        else:
            if failure.kind != "surplus-bytes" or not _may_be_weights(failure, trials, model):
                return model, actions
            failure.cause += ". What is left over may be weights, and then those before it are out of place"
    raise _refusal(failure.file, failure.kind, Finding.of(failure).message, failure.offset)


def _as_plain_text(source: Source) -> tuple[bytes, str] | None:
    """An entry of text that an editor or PowerShell saved with a mark or in UTF-16: as UTF-8, and what that took."""
    import json

    encoding = json.detect_encoding(source.head())  # which needs only that the text starts in ASCII
    # The first fields of a binary file may look like wide text too, but not for long.
    start = source.head().decode(encoding, "ignore")
    if encoding == "utf-8" or len(source.data) > _MOST_TRIED or not re.match(r"[ -~\s]{16}", start):
        return None
    try:
        text = bytes(source.data).decode(encoding).encode()
    except UnicodeError:
        return None
    if encoding == "utf-8-sig":
        return text, f"removed the byte order mark from {source.entry!r}"
    return text, f"turned {source.entry!r} from {encoding.upper()} into UTF-8"


def _undone(error: FormatError, trials: Trials) -> tuple[dict[str, File], str] | None:
    """Other contents for some files that take away the cause of an error, and what they are."""
    source, name = trials.source.variant({}), trials.name_of(error)
    if name is None:
        return None
    if error.kind == "gzip":
        return {name: _spooled(source, name, _unpacked(source, name))}, f"unpacked {name!r}, which was gzip"
    if error.kind == "line-endings" and text_damage.LENGTHENED in error.cause:
        return {name: _spooled(source, name, _with_lf(source.read(name)))}, f"turned CRLF back into LF in {name!r}"
    if error.cause == MARKED:
        rest = Composed(source.label(name), source.read(name)[len(BOM_UTF8) :])
        return {name: rest}, f"removed the byte order mark from {name!r}"
    if error.kind == "surplus-bytes" and (start := _restart(source.read(name))):
        whole = Composed(source.label(name), source.read(name)[start:])
        return {name: whole}, f"dropped the first {start:,} bytes of {name!r}, after which its download began again"
    if error.kind == "missing-file" and (packed := f"{name}.gz") in source:
        unpacked = _spooled(source, name, _unpacked(source, packed))
        return {name: unpacked}, f"unpacked {packed!r} for the missing {name!r}"
    other = trials.stand_in_for(name) if error.kind == "missing-file" else None
    if other and not (source.folder and belongs_to_a_model(os.path.join(source.folder, other))):
        return {name: source.file(other)}, f"took {other!r} for the missing {name!r}"
    if error.kind == "shard-order" and (pair := trials.swap_for(name)):
        first, second = pair
        return {first: source.file(second), second: source.file(first)}, f"swapped {first!r} and {second!r} back"
    return None


def _restart(data: fields.Data) -> int:
    """Where a file starts over, as when a server ignored the range of a resumed download; else 0."""
    head = bytes(data[:_SAMPLE])
    if len(set(head[:_MARK])) <= 8:
        return 0
    for first in range(1, len(data) // 2 + 1, _CHUNK):
        found = bytes(data[first : first + _CHUNK + _MARK]).find(head[:_MARK])
        if found >= 0:
            start = first + found
            return start if bytes(data[start : start + min(start, len(head))]) == head[:start] else 0
    return 0


def _may_be_weights(surplus: FormatError, trials: Trials, model: Model) -> bool:
    """Whether bytes at the end of a file could be the last of its weights, pushed there by others before them."""
    name = trials.name_of(surplus)
    if name is None or surplus.offset is None:
        return True
    own = [tensor for tensor in model.current().values() if tensor.file == name and tensor.offset is not None]
    if own and all(surplus.offset < (tensor.offset or 0) for tensor in own):
        return False  # a gap that the header states, so it has pushed nothing
    if text_damage.first_shift(trials.source.read(name), own) is not None:
        return True
    data = fields.joined(trials.source.read(name)[surplus.offset : surplus.offset + _SAMPLE])
    if len(set(data)) < 2 or (text_damage.is_text(data) and bytes(data).isascii()):
        return False
    # Quantized values and integers look like anything.
    last = [tensor for tensor in model.current().values() if tensor.nbytes][-1:]
    are_floats = all(tensor.codec.is_view and kind_of(tensor.codec.dtype_name) == "float" for tensor in last)
    return text_damage.looks_like_weights(data) if are_floats else len(data) >= 64


def _unpacked(source: Source, name: str) -> Iterator[bytes]:
    import gzip

    stream: Any = fields.Cursor(source.read(name))
    try:
        with gzip.GzipFile(fileobj=stream) as file:
            yield from iter(lambda: file.read(_CHUNK), b"")
    except (EOFError, OSError, zlib.error) as error:
        raise _refusal(source.label(name), "gzip", f"its gzip stream is damaged: {error}") from None


def _with_lf(data: fields.Data) -> Iterator[bytes]:
    for start in range(0, len(data), _CHUNK):
        chunk, following = bytes(data[start : start + _CHUNK]), bytes(data[start + _CHUNK : start + _CHUNK + 1])
        split = chunk.endswith(b"\r") and following == b"\n"
        yield (chunk[:-1] if split else chunk).replace(b"\r\n", b"\n")


def _spooled(source: Source, name: str, chunks: Iterable[bytes]) -> File:
    """New contents in a temporary file that has no name, and goes with its last reference."""
    import tempfile

    with tempfile.TemporaryFile() as file:
        file.writelines(chunks)
        return local.unnamed(source.label(name), file)
