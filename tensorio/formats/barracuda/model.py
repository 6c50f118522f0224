"""What users hold of a Barracuda model, and making a new one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, cast

from numpy.typing import ArrayLike, DTypeLike

from tensorio.adapter import format
from tensorio.errors import Error
from tensorio.formats.barracuda import write
from tensorio.formats.barracuda.layers import (
    KERNELS_3D,
    LAST_4D_VERSION,
    Layer,
    axis_in_8d,
    layer_of,
    patched,
    stored_shape,
)
from tensorio.formats.barracuda.read import HALF, Barracuda, Record
from tensorio.model import Model, model_in_memory
from tensorio.schemas import barracuda
from tensorio.tensor import Tensor

_UNUSED = dict.fromkeys(["unused_1", "unused_2", "unused_3"], ())
_TRAILER = {"ir_source": "Script", "ir_version": "NA", "warnings": []}


class BarracudaModel(Model):
    @property
    def layers(self) -> list[Layer]:
        """The graph as it is stored."""
        parsed = cast(Barracuda, self.binding.parsed)
        return [layer_of(stored, [tensor.name for tensor in tensors]) for stored, tensors in parsed.by_layer()]

    @property
    def loaded_layers(self) -> list[Layer]:
        """The graph as Unity's loader presents it: axes in 8D, and loads, activations and dropouts patched."""
        loaded: list[Layer] = []
        for layer, stored in zip(self.layers, self.container["layers"], strict=True):
            if self.container["version"] <= LAST_4D_VERSION:
                layer = layer._replace(axis=axis_in_8d(layer.type, layer.axis))
            loaded += patched(layer, [dataset["name"] for dataset in stored["datasets"]])
        return loaded


def build(
    layers: Sequence[Layer],
    tensors: Mapping[str, ArrayLike],
    *,
    inputs: Mapping[str, Sequence[int]],
    outputs: Sequence[str],
    memories: Sequence[Mapping[str, Any]] = (),
    dtype: DTypeLike = "float32",
    version: int = 20,
    producer_name: str = "Script",
    metadata: Mapping[str, str] | None = None,
) -> BarracudaModel:
    """A new model in memory, as Unity's writer would store it.

    Each layer's `tensors` are keys of `tensors`. Their shapes are widened to 4 entries in version 16 and 8 later.
    `inputs` maps names to shapes, and each memory has a `shape`, an `input` and an `output`.
    """
    codec = write.block_codec(dtype)
    if version not in barracuda.VERSIONS or (codec is HALF and version < 20) or (metadata and version < 18):
        raise Error("the version must be 16 to 20: at least 18 for metadata, and 20 for float16")
    if odd := sorted(tensors.keys() ^ {key for layer in layers for key in layer.tensors}):
        raise Error(f"tensor {odd[0]!r} " + ("belongs to no layer" if odd[0] in tensors else "was not given"))
    records: list[Record] = []
    given: list[Tensor] = []
    for layer in layers:
        records.append({**layer._asdict(), **_UNUSED, "datasets": []})
        for index, key in enumerate(layer.tensors):
            tensor = Tensor.of(key, tensors[key])
            is_kernel = layer.type in KERNELS_3D and index == 0
            dataset = {"name": key, "shape": stored_shape(tensor.shape, version, key, is_kernel)}
            tensor.site = records, dataset
            records[-1]["datasets"].append(dataset)
            given.append(tensor)
    if codec is HALF:
        write.require_exact_integers(given)
    properties = [{"key": key, "value": value} for key, value in (metadata or {}).items()]
    file = {
        "magic": version,
        "inputs": [{"name": name, "shape": shape} for name, shape in inputs.items()],
        "outputs": outputs,
        "memories": [{**m, "shape": stored_shape(m["shape"], version, m["input"])} for m in memories],
        "layers": records,
        "weight_type": barracuda.FLOAT16 if codec is HALF else barracuda.FLOAT32,
        "trailer": _TRAILER | {"producer_name": producer_name, "metadata": properties},
    }
    data = format.build(barracuda.File, write.laid_out(file, [tensor.encoded(codec) for tensor in given]))
    return cast(BarracudaModel, model_in_memory("barracuda", {"model.nn": data}))
