"""Matching arrays to a model's ports, fitting them to its types and shapes, and drawing those that were not given."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from tensorio import assets, codecs
from tensorio.adapter.graph import Through, decoding, moving
from tensorio.adapter.runtime import Port
from tensorio.codecs import Array
from tensorio.errors import Error
from tensorio.model import Model
from tensorio.tensor import Tensor
from tensorio.verifying.running import Subject

Shape = Sequence[int | str | None]
_MOST_DRAWN = 1 << 27


def matched(names: Collection[str], ports: Sequence[Port], what: str) -> dict[str, Port]:
    """The port for each name: its own, or else the next that is left, if as many ports as names are left."""
    known = {name: port for port in ports for name in (port.alias, port.name)}
    found = {name: known[name] for name in names if name in known}
    strangers, free = [name for name in names if name not in found], [p for p in ports if p not in found.values()]
    if strangers and len(strangers) != len(free):
        raise Error(f"cannot match {list(names)} to the model's {what} {[p.name for p in ports]} by name or by order")
    return found | dict(zip(strangers, free, strict=False))


def spelled(shape: Shape) -> str:
    return "x".join("?" if size is None else str(size) for size in shape) or "scalar"


def in_shape(array: Array, shape: Shape | None, move_channels: bool = True) -> Array | None:
    """The array with axes of size 1 added or removed, or else with its channels moved too. None if neither fits."""
    if shape is None:
        return array
    views = [array]
    if move_channels and array.ndim >= 3:
        channels = 1 if array.ndim > 3 or len(array) == 1 else 0
        views += [np.moveaxis(array, channels, -1), np.moveaxis(array, -1, channels)]
    for view in views:
        sizes, spare = view.shape, len(shape) - view.ndim
        tried = [(1,) * spare + sizes] if spare >= 0 else []
        tried += [(1,) * (spare - 1) + sizes + (1,)] if spare > 0 else []
        for new in tried:
            if all(size == wanted or not isinstance(wanted, int) for size, wanted in zip(new, shape, strict=True)):
                return view.reshape(new)
        if [size for size in sizes if size != 1] == [size for size in shape if size != 1]:
            return view.reshape([int(size or 0) for size in shape])
    return None


def real(array: Array, port: Port) -> Array:
    """The values that the integers of a quantized port stand for. Any other array stays as it is."""
    if port.scale and array.dtype.name == port.dtype:
        return (array.astype(np.float32) - port.zero_point) * np.float32(port.scale)
    return array


def fitted(array: Array, port: Port) -> Array:
    """An input as the runtime takes it."""
    values = in_shape(array, port.shape)
    if values is None:
        raise Error(f"input {port.name!r} has the shape {spelled(port.shape or ())}, not {spelled(array.shape)}")
    if port.dtype is None or not codecs.kind_of(port.dtype):
        return np.array(values, str if values.dtype == object else None, order="C")
    if port.scale and codecs.kind_of(values.dtype.name) == "float":
        limits = np.iinfo(port.dtype)
        values = np.clip(np.rint(values / port.scale) + port.zero_point, limits.min, limits.max)
    return np.asarray(codecs.cast(np.asarray(values), codecs.dtype_of(port.dtype), port.name), order="C")


def image_for(image: Model, port: Port) -> Array:
    """An image as it is stored. If the port has other channels, grey is repeated or colour becomes luminance."""
    (samples,) = image.values()
    if in_shape(samples, port.shape) is not None:
        return samples
    return assets.converted(image, "rgb888" if samples.ndim == 2 else "u8")


def is_mask(port: Port) -> bool:
    return "mask" in port.name.lower() or port.dtype == "bool"


def with_channels(model: Model, port: Port) -> Port:
    """An input whose second axis may change, but which a convolution reads, has that convolution's channels."""
    if port.shape is None or len(port.shape) < 3 or isinstance(port.shape[1], int):
        return port
    for kernel in _weights_met(model, port, "weight", decoding):
        if kernel.role and kernel.role.kind == "conv" and kernel.role.axes[1] == "in":
            return port._replace(shape=[port.shape[0], kernel.shape[1] * kernel.role.groups, *port.shape[2:]])
    return port


def shapes_to_try(subject: Subject, known: Mapping[str, Sequence[int]]) -> list[dict[str, list[int]]]:
    """Shapes for all the inputs, given some. There are several sets if the size of some axis must be guessed."""
    ports = subject.runtime.inputs
    stated = [(port.shape, known[port.name]) for port in ports if port.shape and port.name in known]
    named = {port.shape[0]: 1 for port in ports if port.shape and len(port.shape) > 1}  # the batch
    named |= {axis: size for axes, sizes in stated for axis, size in zip(axes[::-1], sizes[::-1], strict=False)}
    shapes: dict[str, list[int | None]] = {}
    for port in ports:
        shape = known.get(port.name, port.hint or port.shape)
        sizes = [size if isinstance(size, int) else named.get(size) if size else None for size in shape or ()]
        if len(sizes) > 1 and sizes[0] is None:
            sizes[0] = 1
        if shape is None or (None in sizes and not subject.runtime.checks_shapes):
            raise Error(f"the model does not state the shape of input {port.name!r}; give `shape=` or `inputs=`")
        shapes[port.name] = sizes
    guesses = [32, 224]
    if any(None in sizes and len(sizes) <= 3 for sizes in shapes.values()):
        # A sequence may have to be as long as a table of positions, or twice that before a stride.
        tables = [t for t in subject.model.tensors.values() if len(t.shape) > 1 and t.role is None and t.size]
        guesses += [max(tables, key=lambda table: table.size).shape[-2] * n for n in (1, 2)] if tables else []
    if all(None not in sizes for sizes in shapes.values()):
        del guesses[1:]
    return [{name: [guess if n is None else n for n in sizes] for name, sizes in shapes.items()} for guess in guesses]


def drawn(model: Model, port: Port, shape: Sequence[int], random: np.random.RandomState) -> Array:
    """Floats from 0 to 1, any bytes, ones for a mask, and indices below the rows of the table that they select from."""
    kind = codecs.kind_of(port.dtype or "")
    if kind not in ("float", "int", "bool"):
        raise Error(f"cannot draw values for input {port.name!r}, which is no tensor of numbers; give `inputs=`")
    if math.prod(shape) > _MOST_DRAWN:
        raise Error(f"input {port.name!r} of {spelled(shape)} is over the {_MOST_DRAWN:,} values that are drawn")
    if is_mask(port):
        return np.ones(shape, np.float32 if port.scale else port.dtype)
    if kind == "float":
        return np.asarray(random.random_sample(shape), np.float32)
    if port.scale or port.dtype in ("int8", "uint8"):
        limits = np.iinfo(port.dtype or "")
        low, high = limits.min, limits.max + 1
    else:
        low, high = 0, min((table.shape[0] for table in _weights_met(model, port, "table", moving)), default=2)
    return real(np.asarray(random.randint(low, high, shape, np.int64), port.dtype), port)


def _weights_met(model: Model, port: Port, parameter: str, through: Through) -> Iterator[Tensor]:
    """The weights or tables of the operators that read an input."""
    graph = model.binding.parsed.graph
    for use in graph.consumers(port.alias or port.name, through):
        for slot, found in use.kind.parameters.items():
            if found.name == parameter and (tensor := graph.source(use.operator.operand(slot))) and tensor.shape:
                yield model.tensors[tensor.name]
