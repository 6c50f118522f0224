"""What the formats that are FlatBuffers have in common: faults that surface late, shared bytes, and float16 weights."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from tensorio import codecs
from tensorio.adapter import casting
from tensorio.adapter.graph import Graph
from tensorio.adapter.options import CastOptions
from tensorio.errors import Error, Finding, FormatError
from tensorio.files.source import Source
from tensorio.schemas import fields, flatbuffers
from tensorio.tensor import Tensor

_ALLOWANCE = 1 << 26


class FlatBuffer:
    """A FlatBuffer in the entry file. The positions of `root` count from `start`, and its paths from `within`."""

    def __init__(self, source: Source, root: flatbuffers.Record, start: int = 0, within: fields.Path = ()) -> None:
        self.source = source
        self.root = root.copy()
        """As it was read, whatever is done to the model's `container`."""
        self.start = start
        self.within = within
        self.is_whole = bool(within) and not root.wire.partial
        """Whether something else shows that it was not cut off: a size prefix, or an archive around or after it."""

    def error(self, fault: fields.Malformed) -> FormatError:
        field = (fields.spelled(self.within) + fault.field).removeprefix(".")
        offset = self.start + (fault.offset or 0)
        return self.source.error(str(fault), None, offset, field, kind=fault.kind, missing=fault.missing)

    def _diagnosed(self, fault: fields.Malformed) -> FormatError:
        if self.is_whole and fault.kind == "truncated":
            return self.error(fields.Malformed(str(fault), fault.offset, field=fault.field))
        return self.error(flatbuffers.true_cause(fault, self.root))

    def finding(self, record: flatbuffers.Record, member: str, cause: str, kind: str = "runtime-rule") -> Finding:
        return Finding.of(self.error(record.fault(member, cause, kind=kind)))

    def unreadable(self, survey: flatbuffers.Survey) -> Finding | None:
        """The first thing that a survey of the root could not read. Any others most likely have the same cause."""
        return Finding.of(self._diagnosed(survey.faults[0])) if survey.faults else None

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Tables are checked only when they are used. Inside this, what is wrong with one is a `FormatError`."""
        try:
            yield
        except fields.Malformed as fault:
            raise self._diagnosed(fault) from None


def refuse_expansion(source: Source, total: int) -> None:
    """Shared and sparse tensors let a small file describe any number of bytes, which jobs would then handle."""
    limit = flatbuffers.EXPANSION.value
    size = sum(file.size for file in source.files.values())
    if total > limit * size + _ALLOWANCE:
        raise source.error(f"has tensors of {total:,} bytes, over the limit of {limit:,} times its size", offset=0)


def float_castable(graph: Graph, dtype: str, is_worth_narrowing: Callable[[Tensor], bool]) -> list[str]:
    """As `casting.castable`. Widening removes the decoders, so each must have one result, which no caller sees."""
    if dtype == "float16":
        return casting.castable(graph, dtype, is_worth_narrowing)
    names = casting.castable(graph, dtype, lambda tensor: False) if dtype == "float32" else []
    return [name for name in names if has_private_decoders(graph, name)]


def has_private_decoders(graph: Graph, name: str) -> bool:
    results = [use.operator.outputs for use in graph.uses(name)]
    return all(len(edges) == 1 and edges[0] not in graph.outputs for edges in results)


def float_casts(
    tensors: list[Tensor], options: CastOptions, format: str, castable: Callable[[str], Collection[str]]
) -> dict[str, Tensor]:
    """The tensors that a request for a dtype changes, by name. The graph is to decode float16 before it computes."""
    if options.dtype is None:
        return {}
    dtype = codecs.name_of(codecs.dtype_of(options.dtype))
    if dtype not in ("float16", "float32"):
        raise Error(f"the weights of a {format} model can become float16 or float32, but its graph cannot take {dtype}")
    names = set(castable(dtype)) - casting.kept(tensors, options)
    chosen = [tensor for tensor in tensors if tensor.name in names]
    return {tensor.name: tensor for tensor in casting.with_dtype(chosen, CastOptions(dtype))}
