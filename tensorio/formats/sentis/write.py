"""Assigning to a constant, and saving a model with its edits."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from tensorio import codecs
from tensorio.adapter import placing
from tensorio.adapter.format import Files, build, needs_graph
from tensorio.adapter.options import CastOptions
from tensorio.adapter.parsed import Changes
from tensorio.codecs import Array
from tensorio.errors import CastError, Error
from tensorio.formats.flatbuffer_files import float_casts
from tensorio.formats.sentis import precision
from tensorio.formats.sentis.read import Sentis, ValueId
from tensorio.formats.sentis.scales import linear_of
from tensorio.schemas import fields, flatbuffers, sentis
from tensorio.tensor import Tensor

_LAST_CODE = 255


def stored(tensor: Tensor, old: Tensor) -> Tensor:
    """Floats for a uint8 constant are quantized: with its scale if they fit that, and else with a new one."""
    array, site = tensor.array(), old.site
    if site.scale is not None and codecs.kind_of(tensor.codec.dtype_name) == "float":
        try:
            array = linear_of(site).codes(array, old.dtype, old.name)
        except CastError:
            array, site = _requantized(codecs.cast(array, np.dtype("float32"), old.name), old)
    new = old.replaced(old.codec, old.codec.encode(codecs.cast(array, old.dtype, old.name)))
    new.site = site
    return new


def _requantized(values: Array, old: Tensor) -> tuple[Array, ValueId]:
    """The codes span the values and zero, which one of them stands for exactly."""
    if not np.isfinite(values).all():
        raise CastError(f"tensor {old.name!r} is quantized, so it cannot hold NaN or infinity")
    low, high = float(values.min(initial=0)), float(values.max(initial=0))
    scale = float(np.float32(max((high - low) / _LAST_CODE, float(np.finfo(np.float32).tiny))))
    site = ValueId(old.site.number, scale, round(-low / scale))
    codes = np.rint(values.astype(np.float64) / scale) + site.zero_point
    return np.clip(codes, 0, _LAST_CODE).astype(old.dtype), site


def write(name: str, changes: Changes, base: Sentis | None, options: CastOptions) -> Files:
    if base is None:
        raise needs_graph("sentis")
    if changes.restructured:
        raise Error("sentis models cannot be saved with tensors added, removed, resized or of another type")
    cast = float_casts(changes.tensors, options, "sentis", lambda dtype: precision.castable(base, dtype))
    if not (changes.edits or cast):
        return {name: build(sentis.File, base.container)}
    file = editable(base)
    with base.description.reading():
        _set_scales(file["description"]["execution_plan"], base, changes.edits)
        pairs = [(old, cast.get(old.name, new)) for old, new in zip(base.tensors, changes.tensors, strict=True)]
        if cast or not placing.shared(base.tensors).isdisjoint(old for old, _ in changes.edits):
            lay_out(file, pairs)
        else:
            _overwrite(file, changes.edits)
        if cast:
            retyped = list(cast.values())
            numbers = {base.named[tensor.name].site.number for tensor in retyped}
            precision.rewire(file["description"]["execution_plan"], numbers, retyped[0].codec.dtype_name)
        return {name: build(sentis.File, file)}


def editable(base: Sentis) -> dict[str, Any]:
    """A copy of the container."""
    file = dict(base.container)
    records = [file["description"], *file["chunks"]]
    if not all(isinstance(record, flatbuffers.Record) for record in records):
        raise Error("a new `container` cannot be saved along with edits of tensors")
    return file | {"description": records[0].copy(), "chunks": [chunk.copy() for chunk in records[1:]]}


def table_of(file: dict[str, Any], tensor: Tensor) -> flatbuffers.Record:
    values, number = file["description"]["execution_plan"]["values"], tensor.site.number
    if not (
        number < len(values) and isinstance(values[number], flatbuffers.Record) and values[number].path[-1] == number
    ):
        raise Error("changes to `container` that move tensors cannot be saved along with edits of tensors")
    table: flatbuffers.Record = values[number]["val"]
    return table


def _set_scales(plan: flatbuffers.Record, base: Sentis, edits: list[tuple[Tensor, Tensor]]) -> None:
    """The arguments are added as new values, since another layer may use the old ones."""
    sites = {old.site.number: new.site for old, new in edits if new.site and new.site != old.site}
    chains = {chain.path: chain for chain in plan["chains"] if isinstance(chain, flatbuffers.Record)} if sites else {}
    for layer in base.layers:
        if layer.is_decoder and (site := sites.get(layer.weights[0])) and (chain := chains.get(layer.chain.path)):
            scale = precision.add_value(plan, sentis.Float, value=site.scale)
            zero_point = precision.add_value(plan, sentis.Int, value=site.zero_point)
            chain["instructions"][0]["instr_args"]["args"] = [scale, zero_point]


def _overwrite(file: dict[str, Any], edits: list[tuple[Tensor, Tensor]]) -> None:
    patches = defaultdict(list)
    for old, new in edits:
        patches[table_of(file, old)["constant_buffer_idx"] - 1].append((old.start, new.encoded(old.codec).payload))
    for number, replaced in patches.items():
        chunk = file["chunks"][number]
        chunk["storage"] = fields.patched(chunk["storage"], replaced)


def lay_out(file: dict[str, Any], pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Fill the chunks anew, each constant in its own, and in the old order. Unedited ones go on sharing their bytes."""
    payloads: list[dict[object, fields.Payload]] = [{} for _ in file["chunks"]]
    tables = []
    for old, new in sorted(pairs, key=lambda pair: pair[0].start):
        table, key = table_of(file, old), (old.start, old.nbytes) if new is old else old.name
        payloads[table["constant_buffer_idx"] - 1][key] = new.encoded(codecs.plain(new.codec.dtype_name)).payload
        table["scalar_type"] = sentis.DTYPES.index(new.codec.dtype_name)
        tables.append((table, key))
    placed = [placing.end_to_end(chunk.values(), sentis.WORD, pad_last=True) for chunk in payloads]
    offsets = [dict(zip(chunk, result.offsets, strict=True)) for chunk, result in zip(payloads, placed, strict=True)]
    for table, key in tables:
        number = table["constant_buffer_idx"] - 1
        table["storage_offset"] = offsets[number][key]
        table["length_byte"] = placing.aligned(len(payloads[number][key]), sentis.WORD)
    file["chunks"] = [chunk.plain() | {"storage": new.data} for chunk, new in zip(file["chunks"], placed, strict=True)]
    total = sum(len(result.data) for result in placed)
    for segment, result in zip(file["description"]["segments"], placed, strict=True):
        segment["offset"], segment["size"] = total, len(result.data)
