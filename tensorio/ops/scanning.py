"""What is wrong with an open model: its format's rules, and every one of its values."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache, partial

import numpy as np

from tensorio import codecs
from tensorio.adapter import checksums
from tensorio.adapter.format import codes_and_scales
from tensorio.adapter.graph import is_mask
from tensorio.adapter.parsed import Parsed
from tensorio.codecs import Array, Codec
from tensorio.errors import CastError, Error, Finding, FormatError, Note
from tensorio.files.saving import Progress
from tensorio.host.collector import Paused
from tensorio.model import Model, counted
from tensorio.ops import stats, zero_runs
from tensorio.ops.diagnosis.advice import advised
from tensorio.ops.diagnosis.zeros import LEAST_RUN
from tensorio.schemas import fields
from tensorio.tensor import Tensor

_SMALL = 1 << 14
"""Tensors of fewer bytes are scanned in groups."""
_GROUP = 1 << 18
_HALF_OVERFLOW, _HALF_UNDERFLOW = 65520.0, 2.0**-25
"""The least magnitude that float16 rounds to infinity, and the greatest that it rounds to zero."""


def findings(model: Model, float16: bool = False, progress: Progress | None = None) -> Iterator[Finding]:
    """The faults of a model, and `Note`s."""
    yield from broken_rules(model)
    try:
        found = list(_bad_values(model, float16, progress))
        yield from found
        if float16 and not model.binding.parsed.weights_only and all(f.kind != "float16-overflow" for f in found):
            yield from _refused_cast(model)
    except FormatError as error:  # the file has changed, or can no longer be read
        yield finding_of(error)


def broken_rules(model: Model) -> Iterator[Finding]:
    try:
        model.binding.metadata_to_edit()  # some formats parse it only now
        checksums.verify(model.binding.parsed.reader)
        yield from model.binding.format.verify(model.binding.parsed)
    except FormatError as error:
        yield finding_of(error)


def finding_of(error: FormatError) -> Finding:
    finding = Finding.of(error)
    return finding._replace(message=advised(finding.message, error.kind))


def _bad_values(model: Model, float16: bool, progress: Progress | None) -> Iterator[Finding]:
    format, parsed, label = model.binding.format, model.binding.parsed, model.binding.source.label
    scanned = (tensor.payload for tensor in model.current().values() if _may_be_faulty(tensor.codec))
    with model.binding.source.scheduled(scanned, progress), Paused():
        tensors = _worth_a_look(list(model.current().values()), float16)
        readable = [tensor for tensor in tensors if tensor.codec.decodable]
        results = dict(zip(readable, stats.measured(readable, partial(_count, float16=float16)), strict=True))
    scaled = cache(lambda: format.scales(parsed) if parsed.weights_only else {})
    quantized = cache(lambda: codes_and_scales(scaled()))
    # An element may hold several codes, and bitsandbytes may declare it as a float.
    packed = cache(lambda: {name for name, item in scaled().items() if item.values.size > parsed.named[name].size})
    expected = cache(lambda: {*format.expects_non_finite(parsed), *packed()})
    castable = format.castable(parsed, "float16") if float16 else None
    zeroed = []
    for tensor in tensors:
        result = results.get(tensor)
        if tensor.codec.step and tensor.nbytes >= LEAST_RUN:
            zeroed.append(tensor.name)  # codes of zero do not stand for zero, so the scan has not seen them
        if isinstance(result, list) and not any(result):
            continue
        file = None if tensor.file is None else label(tensor.file)
        if result is None:
            message = f"tensor {tensor.name!r} was not scanned: tensorio does not decode {tensor.encoding}"
            yield Note("not-decoded", message, file, tensor.offset, tensor.name, tensor.size)
        elif isinstance(result, FormatError):
            yield finding_of(result)._replace(file=file, tensor=tensor.name)
        else:
            counts = sum(filter(None, result), Counter[str]())
            if counts["zeros"]:
                zeroed.append(tensor.name)
            if (counts["NaN"] or counts["infinite"]) and (tensor.name in expected() or _is_bare_mask(parsed, tensor)):
                del counts["infinite"], counts["NaN"]
            if tensor.size == 1 and tensor.name not in quantized():  # such as a best loss so far, but not a scale
                del counts["infinite"], counts["NaN"]
            if float16 and (tensor.name in quantized() or (castable is not None and tensor.name not in castable)):
                del counts["float16-overflow"], counts["float16-underflow"]
            yield from _value_findings(tensor, file, counts)
    if not model.is_edited:
        yield from zero_runs.findings(parsed, zeroed)


def _is_bare_mask(parsed: Parsed, tensor: Tensor) -> bool:
    """Whether a tensor looks like a mask, and no graph shows it to be a weight."""
    return is_mask(tensor) and not any(map(parsed.graph.parameter, parsed.graph.consumers(tensor.name)))


def _refused_cast(model: Model) -> Iterator[Finding]:
    """A graph may need more of a tensor than that it stays finite, as of indices that are kept as floats."""
    try:
        model.render(dtype="float16")
    except CastError as error:
        yield Finding("float16-overflow", str(error), model.binding.source.label(model.files[0]))
    except Error:
        pass  # that a model takes no cast at all is no fault of its values


def _may_be_faulty(codec: Codec) -> bool:
    return type(codec) is not codecs.Plain or codecs.kind_of(codec.dtype_name) in ("float", "complex")


def _worth_a_look(tensors: list[Tensor], float16: bool) -> list[Tensor]:
    """The tensors that could hold a fault. Small ones are cleared many at once, as a call costs more than they do."""
    by_codec: dict[Codec, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        if type(tensor.codec) is codecs.Plain:  # any other codec may find fault with the bytes
            by_codec[tensor.codec].append(tensor)
    cleared: set[Tensor] = set()
    for codec, members in by_codec.items():
        if not _may_be_faulty(codec):
            cleared.update(members)
        elif not float16:
            small = [t for t in members if 0 < t.nbytes < _SMALL]
            count = _GROUP // max((tensor.nbytes for tensor in small), default=1)
            for group in (small[start : start + count] for start in range(0, len(small), count)):
                values = np.frombuffer(b"".join([fields.joined(tensor.payload) for tensor in group]), codec.dtype)
                if stats.all_finite(values):
                    has_zeros = zero_runs.may_hold_run(values)
                    cleared.update(tensor for tensor in group if not has_zeros or tensor.nbytes < LEAST_RUN)
    return [tensor for tensor in tensors if tensor not in cleared]


def _count(values: Array, float16: bool) -> Counter[str] | None:
    """How many of a part's values are faulty in each way; None for the usual part that needs no counting."""
    finite, is_float = stats.all_finite(values), codecs.kind_of(codecs.name_of(values.dtype)) == "float"
    counts = Counter(zeros=1) if is_float and zero_runs.may_hold_run(values) else None
    if finite and not (float16 and is_float):
        return counts
    values = values if values.dtype.kind in "fc" and values.itemsize > 2 else values.astype(np.float32)
    masks = {} if finite else {"NaN": np.isnan(values), "infinite": np.isinf(values) & ~np.isnan(values)}
    if float16 and values.dtype.kind == "f":
        size = np.abs(values)
        masks["float16-overflow"] = (size >= _HALF_OVERFLOW) & (size < np.inf)
        masks["float16-underflow"] = (size <= _HALF_UNDERFLOW) & (size > 0)
    return Counter({name: int(np.count_nonzero(mask)) for name, mask in masks.items()}) + (counts or Counter())


def _value_findings(tensor: Tensor, file: str | None, counts: Counter[str]) -> Iterator[Finding]:
    kinds = " and ".join(f"{counts[name]:,} {name}" for name in ("NaN", "infinite") if counts[name])
    faults = {
        "non-finite": (counts["NaN"] + counts["infinite"], f"holds {kinds}"),
        "float16-overflow": (count := counts["float16-overflow"], f"would have {count:,} become infinite in float16"),
        "float16-underflow": (count := counts["float16-underflow"], f"would have {count:,} become zero in float16"),
    }
    for kind, (count, what) in faults.items():
        if count:
            message = advised(f"tensor {tensor.name!r} {what}, of {counted(tensor.size, 'value')}", kind)
            yield Finding(kind, message, file, tensor.offset, tensor.name, count)
