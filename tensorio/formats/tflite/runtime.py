"""Running a model in LiteRT."""

from __future__ import annotations

from typing import Any

from tensorio.adapter.runtime import Port, Runtime
from tensorio.errors import Error
from tensorio.formats.tflite import driver, metadata
from tensorio.formats.tflite.read import TaskBundle, TFLite


def runtime(parsed: TFLite) -> Runtime:
    if isinstance(parsed.whole, TaskBundle):
        raise Error("LiteRT does not run a bundle. It is a ZIP archive: unpack it, and verify each model")
    facts, main = metadata.describe(parsed), parsed.whole.root["subgraphs"][0]
    signature: dict[str, Any] = next((item for item in facts["signatures"].values() if item["subgraph"] == 0), {})
    ports, indices = {}, {}
    for side in ("inputs", "outputs"):
        tensors = dict(zip(main[side], facts[side], strict=True))
        # The converter shuffles and renames the tensors. The signature has the names and order that the author gave.
        names = {index: name for name, index in signature.get(side, {}).items() if index in tensors}
        indices[side] = list(dict.fromkeys([*names, *tensors]))
        ports[side] = [_port(tensors[index], names.get(index)) for index in indices[side]]
    note = "only the first of the model's signatures was run" if len(facts["signatures"]) > 1 else ""
    install = "tensorio-formats[litert]"
    return Runtime(driver.__file__, install, ports["inputs"], ports["outputs"], indices, channels_last=True, note=note)


def _port(tensor: dict[str, Any], name: str | None) -> Port:
    shape = [None if size < 0 else size for size in tensor["shape"]]
    scale = tensor.get("scale", 0.0) if "int" in tensor["dtype"] else 0.0
    zero_point = tensor.get("zero_point", 0)
    return Port(name or tensor["name"], tensor["dtype"], shape, None, scale, zero_point, alias=tensor["name"])
