"""`check`: why a model does not load, or why its output is garbage."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from tensorio import codecs
from tensorio.codecs import Array, Codec
from tensorio.errors import Error, Finding, FormatError, Note
from tensorio.files.local import Access
from tensorio.files.source import PathLike, Source, SourceLike
from tensorio.host.collector import Paused
from tensorio.model import Model, counted
from tensorio.ops import stats
from tensorio.ops.diagnosis import Diagnosis, advised, impostors
from tensorio.ops.finding import companions_of, find_models
from tensorio.ops.opening import is_folder, opened, opener_for
from tensorio.schemas import fields
from tensorio.tensor import Tensor

_SMALL = 1 << 14
"""Tensors of fewer bytes are scanned in groups."""
_GROUP = 1 << 18
_HALF_OVERFLOW, _HALF_UNDERFLOW = 65520.0, 2.0**-25
"""The least magnitude that float16 rounds to infinity, and the greatest that it rounds to zero."""


class Report(NamedTuple):
    """What `check` found. True if `ok`."""

    source: str
    format: str | None
    findings: list[Finding]
    notes: list[Finding]
    """What was not looked at, and is no fault: a tensor that we cannot decode, another format's file in a folder."""
    tensors: int = 0

    @property
    def ok(self) -> bool:
        return not self.findings

    def __bool__(self) -> bool:
        return self.ok


def check(source: SourceLike | Model, *, float16: bool = False, jobs: int = 1, **options: Any) -> Report:
    """Open a model and read all its values. Bad input is reported, not raised.

    float16: also report the values that float16 would turn into infinity or zero.
    jobs: for a folder, which gives one report on all models below it, the number of processes.
    options: those of `open`.
    """
    if not is_folder(source):
        return _check_one(source, float16, **options)
    reports = list(check_all([source], float16=float16, jobs=jobs, **options))
    formats = {report.format for report in reports if report.format}
    return Report(
        os.fspath(source),
        formats.pop() if len(formats) == 1 else None,
        [finding for report in reports for finding in report.findings],
        [note for report in reports for note in report.notes],
        sum(report.tensors for report in reports),
    )


def check_all(sources: Iterable[Any], *, float16: bool = False, jobs: int = 1, **options: Any) -> Iterator[Report]:
    """A report for each model, in order. Folders are searched, with their subfolders but not the hidden ones."""
    found: list[Any] = []
    for source in _without_companions(list(sources)):
        found += _search(os.fspath(source)) if is_folder(source) else [source]
    work = partial(_check_one, float16=float16, **options)
    if jobs < 2 or len(found) < 2:
        yield from map(work, found)
        return
    from concurrent.futures import ProcessPoolExecutor

    with ProcessPoolExecutor(min(jobs, len(found))) as pool:
        yield from pool.map(work, found, chunksize=min(len(found) // (4 * jobs) + 1, 16))


def _without_companions(sources: list[Any]) -> list[Any]:
    """Leave out the files that belong to another of the sources, as `model/*` names them."""
    files = [source for source in sources if isinstance(source, str | os.PathLike) and os.path.isfile(source)]
    if len(files) < 2:
        return sources
    owned = {path: companions_of(path) for path in files}
    # A file that leads to its entry, as ncnn's weights do, lists itself. Only an entry speaks for other files.
    covered = set().union(*(paths for path, paths in owned.items() if os.path.abspath(path) not in paths))
    return [s for s in sources if not (isinstance(s, str | os.PathLike) and os.path.abspath(s) in covered)]


def _search(top: str) -> list[str | Report]:
    """The models below a folder, and ready reports on what else there is to say of it."""
    models: list[str] = []
    others: list[Finding] = []
    faults: list[OSError] = []
    for folder, subfolders, names in os.walk(top, onerror=faults.append):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        models += find_models(folder)
        unread = [name for name in sorted(names) if impostors.has_foreign_suffix(name) or name.endswith(".bin")]
        for path in (os.path.join(folder, name) for name in unread):
            with suppress(FormatError):
                if os.path.isfile(path) and (cause := impostors.foreign(path, Source(path).head())):
                    others.append(Finding("unsupported-format", cause, path, 0))
    findings = [Finding("unreadable", f"cannot be read: {fault.strerror}", fault.filename) for fault in faults]
    if not models:
        findings, others = findings + others or [Finding("missing-file", "the folder holds no model", top)], []
    return [*models, *([Report(top, None, findings, others)] if findings or others else [])]


def _check_one(
    source: Any,
    float16: bool,
    *,
    format: str | None = None,
    strict: bool = True,
    root: PathLike | None = None,
    in_memory: bool = False,
    **options: Any,
) -> Report:
    if isinstance(source, Report):
        return source
    if isinstance(source, Model):
        return _scanned(source, float16)
    try:
        files = Source(source, root, Access(in_memory))
    except FormatError as error:
        return Report(error.file or "", None, [_finding(error)], [])
    opener = opener_for(format, options)
    try:
        model = opened(files, opener, strict)
    except FormatError as error:
        faults = [error, *Diagnosis(files, opener).other_faults(error)]
        return Report(files.label(files.entry), format, [_finding(fault) for fault in faults], [])
    with model:
        return _scanned(model, float16)


def _finding(error: FormatError, tensor: str | None = None) -> Finding:
    message = advised(f"{error.field}: {error.cause}" if error.field else error.cause, error.kind)
    return Finding(error.kind, message, error.file, error.offset, error.tensor or tensor, error.missing)


def _scanned(model: Model, float16: bool) -> Report:
    if model.header_only:
        raise Error("a model opened for its header only has no values to check")
    format, parsed, label = model.binding.format, model.binding.parsed, model.binding.source.label
    report = Report(label(model.files[0]), model.format, [], [], len(model))
    try:
        model.metadata  # noqa: B018 - some formats parse it only now
        for finding in format.verify(parsed):
            (report.notes if isinstance(finding, Note) else report.findings).append(finding)
    except FormatError as error:
        report.findings.append(_finding(error))
    with Paused():
        tensors = _worth_a_look(list(model.current().values()), float16)
        readable = [tensor for tensor in tensors if tensor.codec.decodable]
        results = dict(zip(readable, stats.measured(readable, partial(_count, float16=float16)), strict=True))
    divisors = cache(partial(format.expects_non_finite, parsed))
    for tensor in tensors:
        result = results.get(tensor)
        if isinstance(result, list) and not any(result):
            continue
        file = None if tensor.file is None else label(tensor.file)
        if result is None:
            message = f"tensor {tensor.name!r} was not scanned: tensorio does not decode {tensor.encoding}"
            report.notes.append(Finding("not-decoded", message, file, tensor.offset, tensor.name, tensor.size))
        elif isinstance(result, FormatError):
            report.findings.append(_finding(result, tensor.name)._replace(file=file))
        else:
            counts = sum(filter(None, result), Counter[str]())
            if tensor.name in divisors():
                del counts["infinite"], counts["NaN"]
            report.findings.extend(_value_findings(tensor, file, counts))
    return report


def _worth_a_look(tensors: list[Tensor], float16: bool) -> list[Tensor]:
    """The tensors that could hold a fault. Small ones are cleared many at once, as a call costs more than they do."""
    by_codec: dict[Codec, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        if type(tensor.codec) is codecs.Plain:  # any other codec may find fault with the bytes
            by_codec[tensor.codec].append(tensor)
    cleared: set[Tensor] = set()
    for codec, members in by_codec.items():
        if codecs.kind_of(codec.dtype_name) not in ("float", "complex"):
            cleared.update(members)
        elif not float16:
            small = [t for t in members if 0 < t.nbytes < _SMALL]
            count = _GROUP // max((tensor.nbytes for tensor in small), default=1)
            for group in (small[start : start + count] for start in range(0, len(small), count)):
                if stats.all_finite(
                    np.frombuffer(b"".join([fields.joined(tensor.payload) for tensor in group]), codec.dtype)
                ):
                    cleared.update(group)
    return [tensor for tensor in tensors if tensor not in cleared]


def _count(values: Array, float16: bool) -> Counter[str] | None:
    """How many of a part's values are faulty in each way; None for the usual part that needs no counting."""
    finite = stats.all_finite(values)
    if finite and not (float16 and codecs.kind_of(codecs.name_of(values.dtype)) == "float"):
        return None
    values = values if values.dtype.kind in "fc" and values.itemsize > 2 else values.astype(np.float32)
    masks = {} if finite else {"NaN": np.isnan(values), "infinite": np.isinf(values) & ~np.isnan(values)}
    if float16 and values.dtype.kind == "f":
        size = np.abs(values)
        masks["float16-overflow"] = (size >= _HALF_OVERFLOW) & (size < np.inf)
        masks["float16-underflow"] = (size <= _HALF_UNDERFLOW) & (size > 0)
    return Counter({name: int(np.count_nonzero(mask)) for name, mask in masks.items()})


def _value_findings(tensor: Tensor, file: str | None, counts: Counter[str]) -> Iterator[Finding]:
    kinds = " and ".join(f"{counts[name]:,} {name}" for name in ("NaN", "infinite") if counts[name])
    faults = {
        "non-finite": (counts["NaN"] + counts["infinite"] if tensor.size > 1 else 0, f"holds {kinds}"),
        "float16-overflow": (count := counts["float16-overflow"], f"would have {count:,} become infinite in float16"),
        "float16-underflow": (count := counts["float16-underflow"], f"would have {count:,} become zero in float16"),
    }
    for kind, (count, what) in faults.items():
        if count:
            message = advised(f"tensor {tensor.name!r} {what}, of {counted(tensor.size, 'value')}", kind)
            yield Finding(kind, message, file, tensor.offset, tensor.name, count)
