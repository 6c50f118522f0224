"""What a request for a dtype means for a model's tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tensorio import codecs
from tensorio.adapter.graph import Graph, has_only
from tensorio.adapter.names import matching
from tensorio.adapter.options import CastOptions
from tensorio.adapter.parsed import Parsed
from tensorio.errors import Error
from tensorio.tensor import Tensor

_FLOAT16_LOWEST = -65504
_FLOAT16_LEAST_NORMAL = 2.0**-14


def cast_plan(tensors: list[Tensor], options: CastOptions) -> list[str]:
    """The dtype name that each tensor has after a request for `options.dtype`.

    A float dtype applies to the float tensors and an integer dtype to the integer ones, so that indices and masks keep
    theirs. If there are none of that kind, it applies to all numbers.
    """
    names = [tensor.codec.dtype_name for tensor in tensors]
    if options.dtype is None:
        return names
    wanted, spared = _codec(options.dtype).dtype_name, kept(tensors, options)
    kinds = {name: codecs.kind_of(name) for name in set(names)}
    if not (kind := codecs.kind_of(wanted)):
        raise Error(f"{wanted} is not a numeric dtype")
    changed = {name for name in kinds if kinds[name] == kind} or {name for name in kinds if kinds[name]}
    pairs = zip(tensors, names, strict=True)
    return [wanted if name in changed and tensor.name not in spared else name for tensor, name in pairs]


def keeping_by_module(options: Mapping[str, Any], tensors: Iterable[Tensor], parsed: Parsed) -> dict[str, Any]:
    """Write options whose `keep` also names the weights that its patterns match by their module's path."""
    if not options.get("keep") or parsed.weights_only or not (paths := parsed.graph.module_paths()):
        return dict(options)
    names = dict.fromkeys(tensor.name for tensor in tensors)
    return {**options, "keep": sorted(matching(names, options["keep"], paths))}


def sparing(options: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Write options that also `keep` these tensors."""
    keep = options.get("keep") or ()
    return {**options, "keep": [*([keep] if isinstance(keep, str) else keep), *names]}


def castable(graph: Graph, dtype: str, is_worth_narrowing: Callable[[Tensor], bool]) -> list[str]:
    """The tensors that can be stored as `dtype`, if the graph widens them to float32 before it computes."""
    found = []
    for name, tensor in graph.tensors.items():
        stored = tensor.codec.dtype_name
        if stored == dtype or name in graph.inputs or name in graph.outputs:
            continue
        if stored in ("float16", "bfloat16"):
            if {use.kind.action for use in graph.uses(name)} == {"widen"}:
                found.append(name)
        elif stored == "float32" and is_worth_narrowing(tensor) and not graph.needs_exact(name) and _fits(tensor):
            found.append(name)
    return found


def _fits(tensor: Tensor) -> bool:
    """float16 lacks the least values, and float32's lowest, of which masks are made."""
    is_tiny = has_only(tensor, lambda values: abs(values) < _FLOAT16_LEAST_NORMAL)
    is_mask = has_only(tensor, lambda values: (values == 0) | (values < _FLOAT16_LOWEST))
    return not (is_tiny or is_mask) or has_only(tensor, lambda values: values == 0)


def kept(tensors: Iterable[Tensor], options: CastOptions) -> set[str]:
    """The names of the tensors that `keep` leaves at their precision."""
    return matching(dict.fromkeys(tensor.name for tensor in tensors), options.keep) if options.keep else set()


def with_dtype(tensors: list[Tensor], options: CastOptions) -> list[Tensor]:
    """The tensors after `cast_plan`, in the byte order of `dtype`. Large ones are cast when their values are used."""
    if options.dtype is None:
        return tensors
    codec, pairs = _codec(options.dtype), zip(tensors, cast_plan(tensors, options), strict=True)
    return [
        tensor.encoded(codec) if name == codec.dtype_name and _differs(tensor, codec) else tensor
        for tensor, name in pairs
    ]


def _codec(dtype: Any) -> codecs.Plain:
    return codecs.plain(dtype if isinstance(dtype, str) and dtype in codecs.BITS else codecs.dtype_of(dtype))


def _differs(tensor: Tensor, codec: codecs.Plain) -> bool:
    """By name where that tells, since asking for a dtype in `BITS` imports `ml_dtypes`."""
    if tensor.codec.dtype_name != codec.dtype_name:
        return True
    return codec.dtype_name not in codecs.BITS and tensor.dtype != codec.dtype
