"""Gathering every reason against an update, so that one run shows them all."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from itertools import islice

from tensorio.errors import Error, UnknownTensorError
from tensorio.ops.diffing.sides import Side

EXPORT_ONCE_MORE = "Export once more from weights in which these differ, and give those as `like=`"
_MOST_NAMED = 4
"""The first few show the pattern, and the rest are counted."""
_ADVICE = "Leave them out with `exclude=`. If an exporter renamed them, give what it exported as `like=`"


class UnknownTensorsError(UnknownTensorError):
    """Several names that a model does not have."""

    def __init__(self, names: Sequence[str], known: Collection[str], advice: str = _ADVICE) -> None:
        super().__init__(names[0], list(known))
        self._names = list(names)
        self._advice = advice

    def __str__(self) -> str:
        lines = [str(UnknownTensorError(name, self._known)) for name in self._names[:_MOST_NAMED]]
        if rest := self._names[_MOST_NAMED:]:
            lines.append(f"nor is any named {listed(rest)}")
        return "; ".join(lines) + ". " + self._advice

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._names, self._known, self._advice)


def listed(names: Collection[str]) -> str:
    named = ", ".join(map(repr, islice(names, _MOST_NAMED + 1)))
    if len(names) <= _MOST_NAMED + 1:
        return named
    return f"{', '.join(map(repr, islice(names, _MOST_NAMED)))} and {len(names) - _MOST_NAMED:,} more"


def codes_for_values(new: Side, old: Side, names: Iterable[str]) -> list[str]:
    """Codes that cannot be decoded may replace codes of their dtype, but neither replace values nor take them."""
    faults = []
    for name in names:
        if name in old.weights and (reason := new.undecodable.get(name) or old.undecodable.get(name)):
            source, target = new.weights[name], old.weights[name]
            dtypes = source.stored.dtype, target.stored.dtype
            is_scale = source.kind == target.kind == "float" and min(dtype.itemsize for dtype in dtypes) > 1
            gets_values = source.scaled and target.kind != "int"
            if gets_values or (dtypes[0] != dtypes[1] and not is_scale):
                faults.append(f"tensor {name!r} is quantized, and cannot be decoded: {reason}")
    return faults


def refuse(faults: Sequence[str]) -> None:
    """Raise for the first few faults, and the last, which may be advice on all of them."""
    faults = list(dict.fromkeys(faults))
    if len(faults) > _MOST_NAMED + 2:
        faults[_MOST_NAMED:-1] = [f"There are {len(faults) - _MOST_NAMED - 1:,} more faults"]
    if faults:
        raise Error(". ".join(faults))


def worked_out(source: str, *results: str) -> str:
    return (
        f"{source!r} changed, and the exporter may have worked out {listed(results)} from it. "
        "Only if that does not depend on it, name it in `exclude=`"
    )
