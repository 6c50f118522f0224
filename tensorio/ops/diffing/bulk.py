"""Matching many small renamed tensors at once, since one by one the calls would cost more than the values."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from tensorio.codecs import Array
from tensorio.ops.diffing.ledger import Ledger, Proof
from tensorio.ops.diffing.proof import Gap
from tensorio.ops.diffing.recipes import Move, Take
from tensorio.ops.diffing.sides import SMALL, Side, Weight
from tensorio.ops.diffing.transforms import Shape, moved, transforms

_FLOATS = ("float16", "bfloat16", "float32")
_MANY = 32
_MOST_TRANSFORMS = 24


def match(ledger: Ledger, targets: Iterable[Weight]) -> None:
    """Prove the targets that are just one source, moved and rounded to nearest. Any others are left."""
    if ledger.second.has_graph:  # which has more to say of each tensor than its values do
        return
    unnamed = (source for source in ledger.sources if source.name not in ledger.second.weights)
    sources = _grouped(unnamed)
    for (shape, _), group in _grouped(target for target in targets if not ledger.namesake(target)).items():
        fitting = [members for (other, _), members in sources.items() if math.prod(other) == math.prod(shape)]
        if (
            len(group) >= _MANY
            and len(fitting) == 1
            and len(transforms(fitting[0][0].shape, shape)) <= _MOST_TRANSFORMS
        ):
            _match_groups(ledger, fitting[0], group)


def _match_groups(ledger: Ledger, sources: list[Weight], targets: list[Weight]) -> None:
    exact, stored = _table(ledger.first, sources), _table(ledger.second, targets)
    rounded = exact.astype(stored.dtype)
    wide = exact.astype(np.float64)
    errors, largest = np.abs(wide - rounded.astype(np.float64)).max(axis=1), np.abs(wide).max(axis=1)
    rows: dict[bytes, list[tuple[int, Move]]] = defaultdict(list)
    for change in transforms(sources[0].shape, targets[0].shape):
        arranged = np.empty_like(rounded)
        arranged[:, moved(np.arange(sources[0].size), sources[0].shape, change)] = rounded
        for number, row in enumerate(arranged):
            rows[row.tobytes()].append((number, Move(Take(sources[number].name), change)))
    for target, row in zip(targets, stored, strict=True):
        found = rows.get(row.tobytes(), [])
        if len(found) == 1 and math.isfinite(errors[number := found[0][0]]):
            ledger.record(target, Proof(found[0][1], Gap(float(errors[number]), float(largest[number]))))


def _grouped(weights: Iterable[Weight]) -> dict[tuple[Shape, str], list[Weight]]:
    groups = defaultdict(list)
    for weight in weights:
        codec = weight.tensor.codec
        if 1 < weight.size <= SMALL and codec.dtype_name in _FLOATS and codec.is_view and not weight.gates:
            groups[weight.shape, codec.dtype_name].append(weight)
    return groups


def _table(side: Side, weights: list[Weight]) -> Array:
    side.fetch_heads(weights, SMALL)
    return np.array([weight.tensor.array() for weight in weights]).reshape(len(weights), -1)
