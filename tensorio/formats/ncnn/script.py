"""The smoke test that pnnx writes beside a model, for any ncnn model and without PyTorch."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numpy.typing import DTypeLike

from tensorio import codecs
from tensorio.adapter import registry
from tensorio.errors import Error
from tensorio.files.source import PathLike, Source
from tensorio.formats.ncnn.model import NcnnModel
from tensorio.model import Model, model_of

_MAT_RANK = 4
_SCRIPT = '''\
"""Runs an ncnn model on random inputs. Needs numpy and ncnn."""

import ncnn
import numpy as np

GRAPH = {graph}
WEIGHTS = {weights}
# edge, shape, dtype, batch axis
INPUTS = [
{inputs}]
# edge, batch axis
OUTPUTS = [
{outputs}]


def make_inputs():
    random = np.random.default_rng(0)
    arrays = []
    for _, shape, dtype, _ in INPUTS:
        values = random.random(shape) if np.dtype(dtype).kind == "f" else random.integers(10, size=shape)
        arrays.append(values.astype(dtype))
    return arrays


def as_mat(array, batch_axis):
    # A Mat has no dtype: ncnn takes four bytes as a float32 or an int32, and one byte as an int8.
    dtype = np.float32 if array.dtype.kind == "f" else np.int8 if array.dtype == np.int8 else np.int32
    array = np.ascontiguousarray(array, dtype)
    return ncnn.Mat(array, **batch(batch_axis)).clone()


def batch(axis):
    return {{}} if axis is None else {{"batch_index": axis}}


def check(status, job, subject):
    if status != 0:
        raise RuntimeError(f"ncnn could not {{job}} {{subject!r}} (status {{status}})")


def test_inference():
    out = []
    with ncnn.Net() as net:
        check(net.{load}(GRAPH), "load", GRAPH)
        check(net.load_model(WEIGHTS), "load", WEIGHTS)
        with net.create_extractor() as extractor:
            for (edge, _, _, axis), array in zip(INPUTS, make_inputs()):
                check(extractor.input(edge, as_mat(array, axis)), "set", edge)
            for edge, axis in OUTPUTS:
                status, mat = extractor.extract(edge)
                check(status, "compute", edge)
                out.append(np.array(mat.numpy(**batch(axis))))
    return out[0] if len(out) == 1 else tuple(out)


if __name__ == "__main__":
    print(test_inference())
'''


def inference_script(
    model: Model | PathLike,
    shapes: Sequence[Sequence[int]] | Mapping[str, Sequence[int]],
    dtypes: DTypeLike | Sequence[DTypeLike] = "float32",
    *,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    batch_axis: int | Mapping[str, int | None] | None = None,
) -> str:
    """Python source whose `test_inference()` runs a model's files on seeded random inputs.

    `shapes` has one item per input, or maps the inputs to theirs. `dtypes` has one per input, or is one for all.
    The edges default to `in0`, `in1`, ... and `out0`, `out1`, ... or, without those, to the graph's own inputs and
    outputs. `batch_axis` is the axis of each shape and result that is the batch, or a mapping from edges to that;
    by default there is none.
    """
    if not isinstance(model, Model):
        with model_of(registry.get("ncnn"), Source(model), header_only=True) as opened:
            return inference_script(opened, shapes, dtypes, inputs=inputs, outputs=outputs, batch_axis=batch_axis)
    if not isinstance(model, NcnnModel):
        raise Error(f"the script is for ncnn, and this is a {model.format} model")
    folder, metadata = model.parsed.reader.source.folder, model.metadata
    if folder is None or model.parsed.weights_have_no_path:
        raise Error("the script loads the model from its files; save the model and open that")
    if isinstance(shapes, Mapping):
        inputs, shapes = list(shapes), list(shapes.values())
    edges = {edge for layer in model.layers for edge in (*layer.inputs, *layer.outputs)}
    inputs = inputs or _numbered("in", edges) or metadata["inputs"]
    outputs = outputs or _numbered("out", edges) or metadata["outputs"]
    each: Sequence[Any] = dtypes if isinstance(dtypes, list | tuple) else [dtypes] * len(shapes)
    axes = batch_axis if isinstance(batch_axis, Mapping) else dict.fromkeys([*inputs, *outputs], batch_axis)
    axes = {edge: _axis(axis) for edge, axis in axes.items()}
    if unknown := {*inputs, *outputs, *axes} - edges:
        raise Error(f"the graph has no edge {min(unknown)!r}")
    if not len(inputs) == len(shapes) == len(each):
        raise Error(f"give one shape and dtype for each input: {', '.join(map(repr, inputs))}")
    binary = metadata["form"] == "binary"
    key: Callable[[str], object] = int if binary else _for_c
    given = [
        (key(edge), _shape(edge, shape, axes.get(edge)), _dtype(edge, dtype), axes.get(edge))
        for edge, shape, dtype in zip(inputs, shapes, each, strict=True)
    ]
    graph, *weights = [os.path.normpath(os.path.join(folder, name)) for name in model.files]
    return _SCRIPT.format(
        graph=ascii(_for_c(graph)),
        weights=ascii(_for_c(weights[0] if weights else graph)),  # a graph without weights reads none from any file
        inputs="".join(f"    {row!a},\n" for row in given),
        outputs="".join(f"    {(key(edge), axes.get(edge))!a},\n" for edge in outputs),
        load="load_param_bin" if binary else "load_param",
    )


def _numbered(prefix: str, edges: set[str]) -> list[str]:
    found: list[str] = []
    while (name := f"{prefix}{len(found)}") in edges:
        found.append(name)
    return found


def _for_c(text: str) -> str | bytes:
    """ncnn's bindings take a `str` only if it is valid UTF-8."""
    raw = text.encode("utf-8", "surrogateescape")
    return text if raw.decode("utf-8", "replace") == text else raw


def _axis(axis: int | None) -> int | None:
    if axis is not None and axis not in range(_MAT_RANK + 1):
        raise Error(f"a batch axis is 0 to {_MAT_RANK}, not {axis!r}; leave it out if there is none")
    return None if axis is None else int(axis)


def _shape(edge: str, shape: Sequence[int], axis: int | None) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise Error(f"the shape of input {edge!r} must be a sequence of integers, not {shape!r}") from None
    rank = len(sizes) - (axis is not None)
    if not 1 <= rank <= _MAT_RANK or min(sizes) < 1 or (axis or 0) >= len(sizes):
        raise Error(f"input {edge!r} needs 1 to {_MAT_RANK} positive sizes besides any batch axis, not {list(sizes)}")
    return sizes


def _dtype(edge: str, spec: DTypeLike) -> str:
    dtype = codecs.dtype_of(spec)
    if dtype.kind not in "fiub" or dtype.name in codecs.BITS:
        raise Error(f"input {edge!r} must be of one of numpy's float, integer or bool types, not {dtype.name}")
    return dtype.name
