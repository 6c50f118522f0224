"""When a save is refused for one tensor: finding all the others at fault, and the option that would let it pass."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from tensorio import codecs
from tensorio.errors import CastError, Error
from tensorio.host import threads
from tensorio.tensor import Tensor

_MOST_NAMED = 40
_MOST_PATTERNS = 6


def of_cast(
    error: CastError, tensors: Sequence[Tensor], dtype: object, passes_with: Callable[[list[str]], object]
) -> CastError:
    """`tensors` were to become `dtype`. `passes_with` lays the model out keeping some more, or raises if it cannot."""
    wanted = codecs.dtype_of(dtype)

    def is_destroyed(tensor: Tensor) -> bool:
        try:
            for _, values in tensor.parts():
                codecs.cast(values(), wanted, tensor.name)
        except CastError:
            return True
        return False

    names = [tensor.name for tensor, lost in zip(tensors, threads.spread(is_destroyed, tensors), strict=True) if lost]
    if not names or "keep=" in str(error):
        return error
    message = str(error) + (
        f". In all, {len(names):,} tensors cannot be cast: {_listed(names)}" if len(names) > 1 else ""
    )
    with suppress(Error):
        patterns = patterns_for(names)
        passes_with(patterns)
        message += f". To leave {'them' if len(names) > 1 else 'it'} as stored, pass `keep={patterns!r}`"
    return CastError(message)


def of_dtypes(error: Error, tensors: Sequence[Tensor], format: str, write_alone: Callable[[Tensor], object]) -> Error:
    """If a new model was refused for values that the format cannot hold: which, and how to leave them out."""
    samples = {tensor.codec.dtype_name: tensor for tensor in reversed(tensors)}
    refused = []
    for name, tensor in samples.items():
        try:
            write_alone(tensor)
        except Error as alone:
            if name in str(alone) and repr(tensor.name) in str(alone):
                refused.append(name)
    names = [tensor.name for tensor in tensors if tensor.codec.dtype_name in refused]
    kinds = " or ".join(dict.fromkeys(map(_in_words, refused)))
    if not names or (len(tensors) == 1 and refused != ["void16"]):  # then the format's own words say more
        return error
    message = f"{format} cannot hold {kinds}, as in {'tensors' if len(names) > 1 else 'tensor'} {_listed(names)}"
    if all(codecs.kind_of(name) == "float" for name in refused):
        message += ". Pass `dtype='float32'`, with `dequantize=True` if they have scales"
    elif len(names) < len(tensors):
        spared = {tensor.name for tensor in tensors}.difference(names)
        message += f". To convert the rest, pass `exclude={patterns_for(names, spared)!r}`"
    return Error(message)


def _in_words(dtype_name: str) -> str:
    if dtype_name == "object" or dtype_name.startswith(("bytes", "str")):
        return "strings"
    if dtype_name == "void16":
        return "untyped 2-byte values (most likely bfloat16, whose type numpy does not store; view them as that first)"
    return f"{dtype_name} values"


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(map(repr, names[:_MOST_NAMED])) + more


def patterns_for(names: list[str], spared: Collection[str] = ()) -> list[str]:
    """Few patterns that match all `names` and none that is `spared`. Layers mostly differ by a number alone."""
    if len(names) <= _MOST_PATTERNS or any(set("*?[").intersection(name) for name in names):
        return names
    patterns = list(dict.fromkeys(re.sub(r"\d+", "*", name) for name in names))
    general = re.compile("|".join(re.escape(pattern).replace(r"\*", ".*") for pattern in patterns), re.DOTALL)
    return names if any(map(general.fullmatch, spared)) else patterns
