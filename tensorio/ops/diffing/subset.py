"""What a subset may not lack: the sources that the second side may well depend on, although no recipe reads them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from tensorio.ops.diffing import aside
from tensorio.ops.diffing.pair import Found, Pair
from tensorio.ops.diffing.sides import Side, Weight, modules_around


def needed_sources(pair: Pair, founds: Sequence[Found], read: set[str]) -> set[Weight]:
    """The sources that the second side may not lack, even as a subset."""
    if not pair.second.graph:
        return _in_exported_layers(pair.first, read)
    if pair.first.graph:
        return _in_exported_layers(pair.first, read) | _left_initial(pair, founds, read)
    held = read | _merged_twins(pair, read)
    return _in_exported_layers(pair.first, held) | _left_initial(pair, founds, read) | _twins(pair, founds, read)


def _in_exported_layers(first: Side, read: set[str]) -> set[Weight]:
    """The rest of each layer that the second side has, and its LoRA."""
    exported = [first.weights[name] for name in read]
    layers = {source.family for source in exported if source.is_kernel or source.statistic}
    modules = {module for source in exported for module in modules_around(source.name)}
    needed = set()
    for source in first.weights.values():
        adapted = source.name.lower().find("lora")
        parent = source.name[:adapted].rpartition(".")[0]
        if not layers.isdisjoint(modules_around(source.name)) or (adapted >= 0 and (not parent or parent in modules)):
            needed.add(source)
    return needed


def _twins(pair: Pair, founds: Sequence[Found], read: set[str]) -> set[Weight]:
    """The sources that a graph may be meant to have in place of their twins, where only values chose those."""
    by_value: set[object] = set()
    for found in (found for found in founds if not found.may_be_constant):
        stated = {pair.names.module(found.layer), *map(pair.names.family, found.layer.weights)} - {""}
        sources = [pair.first.weights[name] for name in found.sources]
        if not (pair.names.source(found.target) or any(source.family in stated for source in sources)):
            by_value.update(*map(_twin_patterns, sources))
    return {it for it in pair.sources if it.name not in read and by_value & _twin_patterns(it)}


def _merged_twins(pair: Pair, read: set[str]) -> set[str]:
    """The sources that equal a twin that is read, so that the exporter may have stored the two as one."""
    patterns = set[object]().union(*(_twin_patterns(pair.first.weights[name]) for name in read))
    unread = (it for it in pair.sources if it.name not in read and patterns & _twin_patterns(it))
    return {source.name for source in unread if any(equal.name in read for equal in pair.index.equals(source))}


def _twin_patterns(source: Weight) -> set[object]:
    """What twins have in common: matrices whose names differ in one step, as in a network and its EMA."""
    steps = () if source.is_vector else tuple(source.name.split("."))
    return {(source.shape, steps[:place], steps[place + 1 :]) for place in range(len(steps) - 1)}


def _left_initial(pair: Pair, founds: Sequence[Found], read: set[str]) -> set[Weight]:
    """The sources that a graph seems to lack, but may have at their initial values, because they were never loaded.

    Zeros or ones pass for a constant of the graph, and an optimizer of graphs removes them without a trace, as it
    works a scalar of any value into an operator. A branch with a matrix, such as a head, would have left more.
    """
    spare = {(target.size, target.kind) for target in spare_constants(pair, founds) if target.size > 1}
    exported = {module for name in read for module in modules_around(name)}
    branches = defaultdict(list)
    for source in (source for source in pair.sources if source.name not in read):
        if source.size > 1 or source.kind == "float":  # a lone integer counts steps
            branches[next((it for it in modules_around(source.name) if it not in exported), source.name)].append(source)
    has_modules = bool(exported) and not pair.first.graph
    needed = set()
    for branch in branches.values():
        has_matrix = any(len(source.shape) > 1 for source in branch)
        if has_matrix and len(branch) > 1:
            continue
        is_norm = len(branch) > 1 and any(source.statistic for source in branch)
        for source in branch:
            is_layer = has_matrix and source.is_kernel and bool(source.family)
            # Models often keep what only training masks with, such as DINOv2's `mask_token`.
            is_loose = "mask" not in source.name and (source.family in exported or (has_modules and not is_layer))
            if is_norm or is_loose or (source.size, source.kind) in spare:
                needed.add(source)
    return needed


def spare_constants(pair: Pair, founds: Sequence[Found]) -> list[Weight]:
    """The constants of the second side that no recipe gives, apart from its shapes."""
    constants = dict.fromkeys(found.target for found in founds if found.may_be_constant and not found.proofs)
    return [target for target in constants if not aside.is_shape(pair.second, target)]
