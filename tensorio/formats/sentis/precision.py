"""Storing float32 weights as float16 behind a Cast, as Unity's own quantizer does, and undoing that."""

from __future__ import annotations

from tensorio.formats.flatbuffer_files import float_castable
from tensorio.formats.sentis import layers
from tensorio.formats.sentis.read import KERNEL_CALL, KIND_NUMBERS, Sentis
from tensorio.schemas import flatbuffers, sentis
from tensorio.tensor import Tensor

_QUANTIZED_BY_UNITY = ("Conv", "ConvTranspose", "Dense", "MatMul", "MatMul2D", "Gather")


def castable(parsed: Sentis, dtype: str) -> list[str]:
    def is_worth_narrowing(tensor: Tensor) -> bool:
        uses = parsed.graph.uses(tensor.name)
        return bool(uses) and all(use.operator.type in _QUANTIZED_BY_UNITY for use in uses)

    return float_castable(parsed.graph, dtype, is_worth_narrowing)


def add_value(plan: flatbuffers.Record, kind: flatbuffers.Table, **members: object) -> int:
    """Returns its index in `values`."""
    plan["values"].append({"val_type": KIND_NUMBERS[kind], "val": members})
    return len(plan["values"]) - 1


def rewire(plan: flatbuffers.Record, constants: set[int], dtype: str) -> None:
    """Give the consumers of constants that now have `dtype` the float32 that they had."""
    old = list(plan["chains"])
    plan["chains"] = _with_casts(plan, constants) if dtype == "float16" else _without_casts(plan, constants)
    if (partitioning := plan["backend_partitioning"]) is not None and partitioning["chains"]:
        places = {id(chain): number for number, chain in enumerate(plan["chains"])}
        named = (id(old[number]) for number in partitioning["chains"] if 0 <= number < len(old))
        partitioning["chains"] = [places[chain] for chain in named if chain in places]


def _with_casts(plan: flatbuffers.Record, constants: set[int]) -> list[flatbuffers.Values]:
    types = [operator.get("name") for operator in plan["operators"]]
    if layers.CAST not in types:
        plan["operators"].append({"name": layers.CAST})
    cast = [*types, layers.CAST].index(layers.CAST)
    decoded, chains = dict[int, int](), list[flatbuffers.Values]()
    for chain in plan["chains"]:
        for index in chain["inputs"]:
            if index in constants and index not in decoded:
                call = {"op_index": cast, "args": [add_value(plan, sentis.Int, value=layers.FLOAT32)]}
                decoded[index] = add_value(plan, sentis.Tensor, fixed_sizes=plan["values"][index]["val"]["fixed_sizes"])
                instruction = {"instr_args_type": KERNEL_CALL, "instr_args": call}
                chains.append({"inputs": [index], "outputs": [decoded[index]], "instructions": [instruction]})
        if not constants.isdisjoint(chain["inputs"]):
            chain["inputs"] = [decoded.get(index, index) for index in chain["inputs"]]
        chains.append(chain)
    return chains


def _without_casts(plan: flatbuffers.Record, constants: set[int]) -> list[flatbuffers.Values]:
    source, chains = dict[int, int](), []
    for chain in plan["chains"]:
        if chain["outputs"] and not constants.isdisjoint(chain["inputs"]):
            source[chain["outputs"][0]] = chain["inputs"][0]
            continue
        if not source.keys().isdisjoint(chain["inputs"]):
            chain["inputs"] = [source.get(index, index) for index in chain["inputs"]]
        chains.append(chain)
    return chains
