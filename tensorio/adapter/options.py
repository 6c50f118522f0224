"""A format's options. They are dataclass fields with help text, from which the command makes its flags."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from tensorio.errors import Error

T = TypeVar("T")
Patterns: TypeAlias = str | Iterable[str]
"""Tensor names, or patterns with `*`, `?` and `[...]`."""

Quantize: TypeAlias = str | Mapping[str, str] | None
"""A quantization for all weights, or one for each pattern of names. The last pattern that matches wins."""

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def option(
    help: str,
    default: Any = None,
    *,
    parse: Callable[[str], object] | None = str,
    choices: Sequence[str] = (),
    metavar: str | None = None,
    gather: Callable[[list[Any]], object] | None = None,
) -> Any:
    """A field of `ReadOptions` or `WriteOptions`.

    `parse` turns a flag's text into the value: `bool` makes a switch, and None an option with no flag. With `gather`
    the flag may be repeated, and that function makes one value of all. A value outside `choices` is refused.
    """
    facts = {"help": help, "parse": parse, "choices": choices, "metavar": metavar, "gather": gather}
    return dataclasses.field(default=default, metadata=facts)


def size(text: str) -> int:
    """Parses a number of bytes such as `4096`, `4MB` or `1GiB`."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmg]i?)?b?", text.lower())
    if not match or (count := int(float(match[1]) * _UNITS[match[2] or ""])) < 1:
        raise ValueError(f"{text!r} is not a size such as 4096, 4MB or 1GiB")
    return count


@dataclasses.dataclass
class NoOptions:
    pass


@dataclasses.dataclass
class CastOptions:
    """The base of `WriteOptions` in a format that can change its precision."""

    dtype: Any = option("cast the float tensors (or, for an integer dtype, the integer ones)")
    keep: Patterns = option(
        "leave the tensors whose names match at their precision", (), metavar="PATTERN", gather=list
    )


@dataclasses.dataclass
class ShardOptions(CastOptions):
    """The `WriteOptions` of a format whose models are cut into shards with an index."""

    shard_size: int | None = option("bytes per file", parse=size, metavar="SIZE")


@dataclasses.dataclass
class QuantizeOptions(CastOptions):
    """The base of `WriteOptions` in a format that can be quantized. It restates `quantize` with its own types."""

    quantize: Quantize = None
    dequantize: bool = option("store quantized tensors as floats", False, parse=bool)


def quantize_option(types: Iterable[str]) -> Any:
    text = f"{', '.join(types)} or none, for all weights or those whose names match"
    return option(text, metavar="[PATTERN=]TYPE", gather=_by_pattern)


def _by_pattern(flags: list[str]) -> dict[str, str]:
    """`--quantize uint8 --quantize '*/bias=none'` as a mapping."""
    rules = [flag.rpartition("=") for flag in flags]
    return {pattern or "*": type for pattern, _, type in rules}


def names_of(kind: type) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def made(kind: type[T], given: Mapping[str, Any], job: str) -> T:
    """The options that a user gave, refusing those that `kind` lacks. None stands for "not given"."""
    values = {name: value for name, value in given.items() if value is not None}
    if not values:
        return kind()
    known = {field.name: field for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    for name, value in values.items():
        if name not in known:
            hint = f"; its options are {', '.join(known)}" if known else ""
            raise Error(f"{job} has no option {name!r}{hint}")
        choices = known[name].metadata.get("choices")
        if choices and value not in choices:
            raise Error(f"{name} is {' or '.join(map(repr, choices))}, not {value!r}")
    return kind(**values)
