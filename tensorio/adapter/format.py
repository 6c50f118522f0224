"""`Format`: the contract between the core and one kind of model file."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeAlias, TypeVar

import construct
import numpy as np

from tensorio import codecs
from tensorio.adapter import checksums, placing
from tensorio.adapter.graph import Graph
from tensorio.adapter.graph import Operator as Operator
from tensorio.adapter.grid import Grid
from tensorio.adapter.options import NoOptions, made
from tensorio.adapter.parsed import Changes, Parsed
from tensorio.adapter.reader import Reader
from tensorio.adapter.runtime import Runtime
from tensorio.codecs import Array, DType
from tensorio.codecs.linear import Linear, limits, spread
from tensorio.compiler import compile
from tensorio.errors import CastError, Error, Finding, FormatError
from tensorio.files.source import Source
from tensorio.host.collector import Paused
from tensorio.schemas import fields
from tensorio.tensor import Role, Tensor

_EXAMPLE_ATTEMPTS = 50
P = TypeVar("P", bound=Parsed)
Files: TypeAlias = Mapping[str, fields.Payload]
"""The files of a model by relative name, the entry first."""


class _ExampleFields(NamedTuple):
    files: dict[str, bytes]
    tensors: dict[str, Array]


class Example(_ExampleFields):
    """A generated model: its files, the entry first, and the values that a loader must get from them."""

    variant: Mapping[str, list[str]] = {}
    """Its labels on each axis, such as `{"storage": ["raw", "typed"]}`. The fuzzer fills them in."""


class Inner(NamedTuple):
    """A file that lies compressed in the entry, where no reading can show its fields to the fuzzer."""

    path: fields.Path
    schema: fields.Schema
    data: bytes
    offset: int
    repacked: Callable[[bytes], fields.Payload]
    """Given other `data`, the entry from `offset` on."""


class Scaled(NamedTuple):
    """What the integers of a quantized tensor stand for."""

    values: Tensor
    """The float32 values, computed when they are used, under the name that the unquantized model has for them."""
    step: Callable[[], Array]
    """The distance between neighbouring values, in a shape that broadcasts to theirs."""
    parameters: Sequence[str] = ()
    """The model's tensors that are only its scales and zero points."""
    grid: Callable[[], Grid] | None = None
    """How to store other values, if `update` can."""
    scheme: str = ""
    """The name of the scheme, where a format has many."""
    refusal: str = ""
    """Why the values cannot be known, if so. `values` and `step` then mean nothing."""

    @classmethod
    def linear(
        cls, codes: Tensor, scale: Tensor | float, zero_point: int = 0, axis: int | None = None, group: int = 0
    ) -> Scaled:
        """Integers that stand for `scale * (code - zero_point)`.

        There is one scale, or one for each index of `axis`, or one for each `group` values along the last axis.
        `update` fits the scale to new values if it is one of the model's tensors.
        """
        rank = len(codes.shape)
        block = Grid.block_along(codes.shape, axis + rank if axis is not None and axis < 0 else axis)
        if group:
            block = tuple(group if index == rank - 1 else 1 for index in range(rank))
        shape = [-(-size // step) for size, step in zip(codes.shape, block, strict=True)]
        count = scale.size if isinstance(scale, Tensor) else 1
        fits = count == math.prod(shape) or not codes.size

        def levels() -> Linear:
            given = scale.array() if isinstance(scale, Tensor) else np.float32(scale)
            return Linear(np.reshape(given, shape) if codes.size else np.ones(shape), np.full(shape, zero_point))

        def for_each_value() -> Linear:
            return Linear(*(spread(part, block, codes.shape) for part in levels()))

        def stored(new_codes: Array, new: Linear) -> list[Tensor]:
            tensors = [codes.replaced(codes.codec, codes.codec.encode(new_codes.astype(codes.dtype)))]
            if isinstance(scale, Tensor):
                return [*tensors, scale.replaced(scale.codec, scale.codec.encode(new.scale))]
            if not np.array_equal(new.scale, levels().scale):
                raise CastError(f"tensor {codes.name!r} needs another scale, and its format lists none as a tensor")
            return tensors

        return cls(
            Tensor.lazy(codes.name, codes.shape, np.dtype("float32"), lambda: for_each_value().values(codes.array())),
            lambda: np.abs(for_each_value().scale),
            [scale.name] if isinstance(scale, Tensor) else [],
            lambda: Grid(levels(), block, limits(codes.dtype), stored),
            refusal="" if fits else f"it has {count:,} scales, not {math.prod(shape):,}",
        )


def codes_and_scales(scaled: Mapping[str, Scaled]) -> set[str]:
    return {name for codes, item in scaled.items() for name in (codes, *item.parameters)}


class Repaired(NamedTuple):
    """A repaired model, and a sentence for each thing that was done to it."""

    files: Files
    actions: list[str]


class Format(Generic[P]):
    """One kind of model file. It holds no state, and only `read` must be given.

    A format says where its bytes are. The core reads them, and applies `header_only`, the shape checks and safe saving.
    """

    name: ClassVar[str]
    schema: ClassVar[fields.Schema]
    """The schema of the entry file."""
    suffixes: ClassVar[tuple[str, ...]] = ()
    signature: ClassVar[bytes | None] = None
    """A regular expression that matches the start of an entry file."""
    ReadOptions: ClassVar[type] = NoOptions
    WriteOptions: ClassVar[type] = NoOptions
    """Dataclasses whose fields are the format's options, in the library and as the command's flags."""
    quantizer: ClassVar[str] = "a tool of the framework that loads them, such as torchao or llm-compressor"
    """What users are sent to if `WriteOptions` has no `quantize`."""
    weights_only: ClassVar[bool] = False
    """Whether a file is just named arrays, so that tensors can be added, reshaped and removed."""
    dtypes: ClassVar[Collection[str]] = ()
    """What `write` can store. If these are given, the core refuses others."""
    metadata_editable: ClassVar[bool] = False
    layout: ClassVar[str | None] = None
    """`"torch"` if every tensor lies in PyTorch's axis order, whatever its role."""
    model: ClassVar[type | None] = None
    """The subclass of `Model` that `open` returns, if this format adds something, such as `layers`."""

    # Reading

    def recognises(self, head: bytes, names: Source) -> bool:
        """Whether an entry that starts with `head` is of this format.

        `names.entry` is its name, and `name in names` tells whether another file lies beside it.
        """
        return self.signature is not None and re.match(self.signature, head, re.DOTALL) is not None

    def read(self, reader: Reader, options: Any) -> P:
        """Parse the files and list the tensors. `options` is an instance of `ReadOptions`."""
        raise NotImplementedError

    def describe(self, parsed: P) -> dict[str, Any]:
        """The value of `Model.metadata`. Whatever in it is no dict or list must be immutable."""
        return {}

    def roles(self, parsed: P) -> Mapping[str, Role]:
        """What the model says that its tensors are for, by name."""
        return {}

    def operators(self, parsed: P) -> Iterable[Operator]:
        """The graph, in the order that it runs."""
        return ()

    def graph(self, parsed: P) -> Graph:
        """Makes `parsed.graph`, which every job asks. By default it has the `operators`, with no facts about them."""
        return Graph(self.operators(parsed), parsed.named)

    def kind(self, parsed: P) -> str:
        """Where one suffix is used for unlike things: which this is, in words. `inspect` shows it."""
        return ""

    def scales(self, parsed: P) -> Mapping[str, Scaled]:
        """The tensors that are stored as integers beside a scale, by name."""
        return {}

    def constants(self, parsed: P) -> Collection[str]:
        """The tensors that the graph proves to be no weights: shapes, indices, axes, a sequence length."""
        return ()

    def exported_shapes(self, parsed: P) -> Mapping[str, tuple[int, ...]]:
        """The true shapes of tensors that are stored in another, for when they leave this format."""
        return {}

    # Checking

    def verify(self, parsed: P) -> Iterator[Finding]:
        """What only `check` takes the time to look for, such as the rules of the format's runtime.

        A `Note` is reported but is no fault.
        """
        return iter(())

    def runtime(self, parsed: P) -> Runtime | None:
        """How `tensorio.verify` runs the model, if its runtime can be driven from Python."""
        return None

    def expects_non_finite(self, parsed: P) -> Collection[str]:
        """The tensors in which infinity or NaN has a meaning, such as a divisor or a delimiter."""
        return ()

    def repair(self, name: str, parsed: P) -> Repaired:
        """A copy, as the entry `name`, without the faults that have exactly one right fix.

        `parsed` was read with `strict=False`. Faults that cannot be fixed are left; the core then refuses the result.
        """
        return Repaired(self.write(name, Changes(parsed.tensors, base=parsed), parsed, self.WriteOptions()), [])

    # Writing

    def store(self, tensor: Tensor, old: Tensor | None, dtype: DType | None) -> Tensor:
        """How an assigned value is held. `tensor` is a private copy of it, and `old` what it replaces, if anything.

        Where a graph needs the tensor, it has the shape of `old`, and `dtype` is what its values must become.
        """
        if old is None or dtype is None:
            return tensor
        array = codecs.cast(tensor.array(), dtype, tensor.name)
        codec = old.codec.refit(array)
        return old.replaced(codec, codec.encode(array))

    def castable(self, parsed: P, dtype: str) -> Collection[str] | None:
        """The tensors that `write` would cast when asked for `dtype`. None: all those of its kind."""
        return None

    def extract(self, parsed: P, prefix: str, left_out: Collection[str]) -> Files | None:
        """For `convert` within a format whose files hold more than tensors: a model of all that lies under `prefix`.

        None if the tensors are all there is to take.
        """
        return None

    def write(self, name: str, changes: Changes, base: P | None, options: Any) -> Files:
        """The model as an entry called `name` and its companions. `options` is an instance of `WriteOptions`.

        `base` is the model that was read, or None for a new one. By default, edits are laid over the old bytes.
        """
        if base is None:
            raise needs_graph(self.name)
        if changes.restructured:
            raise Error(f"{self.name} models cannot be saved with tensors added, removed or resized")
        source, (entry, *companions) = base.reader.source, base.files
        schema, has_edits = base.schema or self.schema, any(old.file == entry for old, _ in changes.edits)
        container = base.container
        if checksums.declared(schema, construct.RawCopy):
            container = checksums.without_copies(container, source.data)
        built = build(schema, container, overlay=has_edits)
        if len(built) != len(source.data) and has_edits:
            raise Error("changes to `container` that move bytes cannot be saved along with edits of tensors")
        files = placing.overlaid({entry: built, **{file: source.read(file) for file in companions}}, changes, base)
        for reading in base.reader.readings:
            if any(old.file in reading.names for old, _ in changes.edits):
                files |= checksums.renewed(reading, files)
        return {name: files.pop(entry), **files}

    # Fuzzing

    def inner_files(self, parsed: P) -> Iterable[Inner]:
        """The compressed files in which the fuzzer may put a fault."""
        return ()

    def example(self, draw: fields.Draw) -> Example:
        """A whole, consistent model. By default: a value of the schema, given drawn arrays."""
        name = "model" + "".join(self.suffixes[:1])
        for _ in range(_EXAMPLE_ATTEMPTS):
            try:
                parsed = parse(self, Source({name: self.schema.build(draw.value(self.schema))}))
                # An encoded tensor keeps its drawn bytes, since few arrays would survive encoding.
                arrays = {t.name: draw.array(t.dtype, t.shape) if t.is_view else t.array() for t in parsed.tensors}
                break
            except (Error, construct.ConstructError) as error:
                refusal = str(error)
        else:
            advice = "state the rule in the schema with `fields.Require`, or give the format an `example`"
            raise Error(f"{self.name} has no example that it can read ({refusal}); {advice}")
        tensors = [
            self.store(Tensor.of(old.name, arrays[old.name]), old, old.dtype) if old.is_view else old
            for old in parsed.tensors
        ]
        files = self.write(name, Changes(tensors, base=parsed), parsed, self.WriteOptions())
        return Example({file: bytes(data) for file, data in files.items()}, arrays)


class GraphFormat(Format[P]):
    """A format that gives its `graph`, with facts about the operators. The graph then says what the tensors are for."""

    def graph(self, parsed: P) -> Graph:
        raise NotImplementedError

    def operators(self, parsed: P) -> Iterable[Operator]:
        return parsed.graph.operators

    def roles(self, parsed: P) -> Mapping[str, Role]:
        return parsed.graph.roles()

    def constants(self, parsed: P) -> Collection[str]:
        return parsed.graph.constants()

    def expects_non_finite(self, parsed: P) -> Collection[str]:
        return parsed.graph.non_finite()


def parse(
    format: Format[P],
    source: Source | Reader,
    strict: bool = True,
    header_only: bool = False,
    options: Mapping[str, Any] | None = None,
) -> P:
    """Have a format read a source, and check the result. Give a `Reader` to keep its readings after an error."""
    reader = source if isinstance(source, Reader) else Reader(source, strict, header_only)
    given: object = made(format.ReadOptions, options or {}, f"opening {format.name}")
    try:
        with Paused():
            parsed = format.read(reader, given)
            parsed.settle(reader, format, options or {})
    except FormatError as error:
        error.format = format.name
        raise
    return parsed


def build(schema: fields.Schema, value: Any, /, **params: Any) -> fields.Rope:
    """The bytes of a value, with its payloads left where they are."""
    return compile(schema).stream(value, **params)


def needs_integers(format: str) -> Error:
    return Error(
        f"the graph of this {format} model expects its integers. "
        "To get the weights as floats, convert to a format that holds only weights, such as .safetensors"
    )


def needs_graph(format: str) -> Error:
    """The refusal to make a model of this format from weights alone."""
    return Error(
        f"{format} models need a graph, and only weights convert between formats. "
        "To put these weights into an existing model, use `tensorio update`"
    )
