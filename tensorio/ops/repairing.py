"""`repair`: a copy of a model without the faults that have exactly one right fix."""

from __future__ import annotations

import os
import re
import zlib
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from tensorio.adapter import checksums, replacing
from tensorio.adapter.binding import entry_name
from tensorio.adapter.format import Repaired
from tensorio.errors import Error, Finding, FormatError, Note
from tensorio.files import local
from tensorio.files.local import Access
from tensorio.files.ranges import Composed, File
from tensorio.files.saving import Progress, Target
from tensorio.files.source import PathLike, Source, SourceLike
from tensorio.model import Model, Opener, reread
from tensorio.ops import hollow, scanning
from tensorio.ops.diagnosis import text_damage
from tensorio.ops.diagnosis.advice import MARKED
from tensorio.ops.diagnosis.trials import Trials, starts_over
from tensorio.ops.finding import model_naming
from tensorio.ops.opening import opened, opener_for, source_of
from tensorio.schemas import fields

_LOST = ("truncated", "zero-filled", "non-finite", "checksum", "git-lfs-pointer", "html-page", "utf-8-replacement")
"""Kinds of finding that mean that weights are gone."""
_MOST_TRIED = 64 << 20
"""To learn whether a model can be repaired, `check` rewrites files of up to this size."""
_CHUNK = 1 << 20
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

    The source is never changed, and no weight is guessed: if a fault has no single right fix, nothing is written.
    `overwrite` and `progress` are as in `Model.save`, and the rest as in `open`.
    """
    files = source_of(source, root, Access(storage_options=storage_options))
    try:
        model, repaired = _repaired(files, opener_for(format, options), entry_name(path), scan=True)
        parsed = model.binding.parsed
        model.binding.require_fitting_name(path)
        if replacing.is_entry_of(path, parsed):
            raise Error("repair never changes its input; name another output")
        replacing.write(path, repaired.files, overwrite, progress, [parsed])
        return repaired.actions
    finally:
        files.close()


def can_repair(source: Source, opener: Opener, findings: list[Finding]) -> bool:
    """Whether `repair` would succeed on a model with these findings."""
    kinds = {finding.kind for finding in findings}
    if not kinds.isdisjoint((*_LOST, "changed", "unreadable", "float16-overflow", "float16-underflow")):
        return False
    if not kinds.isdisjoint(("gzip", "line-endings")) and sum(f.size for f in source.files.values()) > _MOST_TRIED:
        return all(text_damage.SHORTENED not in finding.message for finding in findings)
    try:
        return bool(_repaired(source.variant({}), opener, None, scan=False)[1].actions)
    except Error:
        return False


def _repaired(source: Source, opener: Opener, name: str | None, scan: bool) -> tuple[Model, Repaired]:
    """The model as it could be read, and the files of its repaired copy, which have been opened and checked."""
    model, actions = _reached(source, opener)
    binding = model.binding
    checksums.verify(binding.parsed.reader)  # the copy would get right ones, whatever it held
    # A compressed entry keeps its name on disk, but its copy must not.
    repaired = binding.format.repair(name or model.files[0].removesuffix(".gz"), binding.parsed)
    try:
        result = reread(binding, repaired.files)
        found = scanning.findings(result) if scan else scanning.broken_rules(result)
        faults = [finding for finding in (*hollow.findings(model), *found) if not isinstance(finding, Note)]
    except FormatError as error:
        faults = [Finding.of(error)]
    if faults:
        raise _refusal(source.label(source.entry), faults[0].kind, faults[0].message)
    return model, Repaired(repaired.files, actions + repaired.actions)


def _refusal(file: str | None, kind: str, cause: str, offset: int | None = None) -> FormatError:
    cause = _ADVICE_FOR_OPEN.sub("", cause)
    return FormatError(f"cannot be repaired without guessing, so nothing was written: {cause}", file, offset, kind=kind)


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
        undone = _undone(failure, Trials(source, opener))
        if undone is None or undone[1] in actions:
            break
        source = source.variant(undone[0])
        actions.append(undone[1])
    if failure.kind not in _LOST:
        with suppress(FormatError):
            return opened(source, opener, strict=False), actions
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
    other = trials.renamed(name) if error.kind == "missing-file" else None
    if other and not (source.folder and model_naming(os.path.join(source.folder, other))):
        return {name: source.file(other)}, f"took {other!r} for the missing {name!r}"
    if error.kind == "shard-order" and (pair := trials.swap_for(name)):
        first, second = pair
        return {first: source.file(second), second: source.file(first)}, f"swapped {first!r} and {second!r} back"
    return None


def _restart(data: fields.Data) -> int:
    """Where a file starts over; else 0."""
    mark = bytes(data[:_MARK])
    for first in range(1, len(data) // 2 + 1, _CHUNK):
        if (found := bytes(data[first : first + _CHUNK + _MARK]).find(mark)) >= 0:
            return first + found if starts_over(data, first + found) else 0
    return 0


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
