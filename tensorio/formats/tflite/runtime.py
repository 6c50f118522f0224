"""Running a model in LiteRT."""

from __future__ import annotations

from itertools import product
from typing import Any

from tensorio.adapter.runtime import Port, Runtime
from tensorio.errors import Error
from tensorio.formats.tflite import driver, metadata
from tensorio.formats.tflite.read import TaskBundle, TFLite


def runtime(parsed: TFLite) -> Runtime:
    if isinstance(parsed.whole, TaskBundle):
        raise Error("LiteRT does not run a bundle. It is a ZIP archive: unpack it, and verify each model")
    facts, subgraphs = metadata.describe(parsed), parsed.whole.root["subgraphs"]
    signatures: dict[str, dict[str, Any]] = facts["signatures"]
    ports: dict[str, list[Port]] = {"inputs": [], "outputs": []}
    settings: dict[str, Any] = {}
    if len(signatures) > 1:  # each is a program of its own, and all of them are run
        settings["signatures"] = signatures
        for (key, signature), side in product(signatures.items(), ports):
            with parsed.whole.reading():
                if not 0 <= signature["subgraph"] < len(subgraphs):
                    raise parsed.whole.root.fault("signature_defs", f"{key!r} names a subgraph that does not exist")
                for name, index in signature[side].items():
                    tensor = metadata.port(subgraphs[signature["subgraph"]], side, index)
                    ports[side].append(_port(tensor, f"{key}/{name}"))
    else:
        signature = next((item for item in signatures.values() if item["subgraph"] == 0), {})
        for side in ports:
            tensors = dict(zip(subgraphs[0][side], facts[side], strict=True))
            # The converter shuffles and renames the tensors. The signature has the author's names and order.
            names = {index: name for name, index in signature.get(side, {}).items() if index in tensors}
            settings[side] = list(dict.fromkeys([*names, *tensors]))
            ports[side] = [_port(tensors[index], names.get(index)) for index in settings[side]]
    with parsed.whole.reading():
        has_variables = any(tensor["is_variable"] for subgraph in subgraphs for tensor in subgraph["tensors"])
    return Runtime(
        driver.__file__,
        "tensorio-formats[litert]",
        ports["inputs"],
        ports["outputs"],
        settings,
        channels_last=True,
        keeps_state=has_variables or "ASSIGN_VARIABLE" in facts["operators"],
    )


def _port(tensor: dict[str, Any], name: str | None) -> Port:
    shape = [None if size < 0 else size for size in tensor["shape"]]
    scale = tensor.get("scale", 0.0) if "int" in tensor["dtype"] else 0.0
    zero_point = tensor.get("zero_point", 0)
    return Port(name or tensor["name"], tensor["dtype"], shape, None, scale, zero_point, alias=tensor["name"])
