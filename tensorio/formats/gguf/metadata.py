"""Typed entries as Python values, and back."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from tensorio import codecs
from tensorio.errors import CastError, Error
from tensorio.schemas import fields, gguf

Entry: TypeAlias = dict[str, Any]
"""A value of `gguf.Entry`."""

StoredArray: TypeAlias = dict[str, Any]
"""A value of `gguf.ValueArray`."""
Value: TypeAlias = "str | float | codecs.Array | LazyArray"
"""What the user gets for an entry, or for an element."""

ARCHITECTURE = "general.architecture"
FILE_TYPE = "general.file_type"

_INFERRED = {bool: ["bool"], int: ["uint32", "int32", "int64", "uint64"], float: ["float32", "float64"]}
"""For a Python number with no type to keep, the first of these that holds it. They are what llama.cpp expects most."""
_INFERRED_IN_ARRAYS = {**_INFERRED, int: ["int32", "uint32", "int64", "uint64"]}


class LazyArray(Sequence["Value"]):
    """A read-only array of strings or of arrays. An element is decoded when it is read."""

    def __init__(self, array: StoredArray, order: str) -> None:
        self.array = array
        self._order = order

    def __len__(self) -> int:
        return len(self.array["elements"])

    def __getitem__(self, index: Any) -> Any:
        found = self.array["elements"][index]
        return list(self._decoded(found)) if isinstance(index, slice) else next(self._decoded([found]))

    def __iter__(self) -> Iterator[Value]:
        return self._decoded(self.array["elements"])

    def _decoded(self, elements: Any) -> Iterator[Value]:
        if self.array["type"] == "string":
            return map(fields.text_of, elements)
        return (_array_value(element, self._order) for element in elements)

    def tolist(self) -> list[object]:
        """The elements as plain Python values, at every depth."""
        return [element.tolist() if hasattr(element, "tolist") else element for element in self]

    def __add__(self, other: list[object] | LazyArray) -> list[object]:
        return [*self, *other] if isinstance(other, list | LazyArray) else NotImplemented

    def __radd__(self, other: list[object]) -> list[object]:
        return [*other, *self] if isinstance(other, list) else NotImplemented

    def __eq__(self, other: object) -> bool:
        return self.tolist() == (other.tolist() if isinstance(other, LazyArray) else other)

    def __reduce__(self) -> tuple[object, ...]:
        return list, (list(self),)

    def __repr__(self) -> str:
        return f"<{len(self):,} {self.array['type']}{'s' * (len(self) != 1)}>"


class _Int(int):
    """A number that remembers its type, so that it has the same in another file."""

    type: str


class _Float(float):
    type: str


def integer(entries: Sequence[Entry], key: str) -> int | None:
    """The value of a key, if it is there and is an integer."""
    return next((entry["value"] for entry in entries if entry["key"] == key and "int" in entry["type"]), None)


def text(entries: Sequence[Entry], key: str) -> str | None:
    """The value of a key, if it is there and is a string."""
    return next((entry["value"] for entry in entries if entry["key"] == key and entry["type"] == "string"), None)


def repeats(entries: Sequence[Entry]) -> Iterator[tuple[int, bool]]:
    """The index of each entry whose key came before, and whether it has the same type and value as there."""
    seen: dict[str, Entry] = {}
    for index, entry in enumerate(entries):
        if (first := seen.setdefault(entry["key"], entry)) is not entry:
            yield index, first == entry


def values_of(entries: Sequence[Entry], order: str) -> dict[str, Any]:
    return {entry["key"]: _value(entry["type"], entry["value"], order) for entry in entries}


def _value(type: str, value: Any, order: str) -> Any:
    if type == "array":
        return _array_value(value, order)
    if type in ("string", "float32", "uint32"):
        return value
    if type == "bool":
        return bool(value)
    number = _Float(value) if type == "float64" else _Int(value)
    number.type = str(type)
    return number


def _array_value(array: StoredArray, order: str) -> Value:
    if array["type"] in ("string", "array"):
        return LazyArray(array, order)
    return np.frombuffer(fields.joined(array["elements"]).toreadonly(), _dtype(array["type"], order))


def _dtype(type: str, order: str) -> codecs.DType:
    return np.dtype(str(type)).newbyteorder(">") if order == ">" else np.dtype(str(type))


def entries_of(metadata: Mapping[str, object], order: str) -> list[Entry]:
    return [entry_of(key, value, order) for key, value in metadata.items()]


def entry_of(key: str, value: object, order: str, old: Entry | None = None) -> Entry:
    """The entry for a value. A Python number takes the type that it has in the entry `old`, if that holds it."""
    if not isinstance(key, str) or not key:
        raise Error(f"a GGUF metadata key is a str that is not empty, not {key!r}")
    try:
        type, stored = _typed(value, order, old["type"] if old else None, old["value"] if old else None)
    except (TypeError, ValueError) as error:
        raise Error(f"metadata {key!r}: {error}") from None
    if key == gguf.ALIGNMENT and type in gguf.NUMBERS and isinstance(stored, int):
        type = "uint32"
    if not gguf.fits_key(key, type, stored):
        raise Error(f"metadata {key!r}: {value!r:.60} is not a power of two up to {gguf.MAX_ALIGNMENT:,}")
    return {"key": key, "type": type, "value": stored}


def _typed(value: object, order: str, old_type: str | None, old_value: Any) -> tuple[str, object]:
    if isinstance(value, str | bytes):
        return "string", fields.text_of(_text(value))
    if isinstance(value, np.generic | np.ndarray) and not value.ndim:
        return _stated(value.dtype), value.item()
    if isinstance(value, int | float):
        type, numbers = _fitted([value], [old_type, getattr(value, "type", None)], _INFERRED)
        return type, numbers.item()
    return "array", _array(value, order, old_value if old_type == "array" else None, 1)


def _array(value: Any, order: str, old: StoredArray | None, depth: int) -> StoredArray:
    if not (isinstance(value, Sequence) or getattr(value, "ndim", False)) or isinstance(value, str | bytes):
        raise TypeError(f"GGUF holds numbers, text and arrays of one kind of these, not {value!r:.60}")
    if depth > gguf.MAX_NESTING:
        raise ValueError(f"arrays are nested deeper than the limit of {gguf.MAX_NESTING}")
    elements: Any
    known = value.array if isinstance(value, LazyArray) else old or {}
    type = known.get("type", "")
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind not in "OSUT":
        type, elements = _stated(value.dtype), value
    elif isinstance(value, LazyArray) and type == "string":
        elements = known["elements"]
    elif not len(value):
        type = type or "string"
        elements = [] if type in ("string", "array") else np.empty(0, str(type))
    elif all(isinstance(item, str | bytes) for item in value):
        type, elements = "string", [_text(item) for item in value]
    elif all(isinstance(item, np.generic) and item.dtype == value[0].dtype for item in value):
        type = _stated((elements := np.array(value)).dtype)
    elif all(isinstance(item, int | float | np.number | np.bool_) for item in value):
        numbers = [item.item() if isinstance(item, np.generic) else item for item in value]
        type, elements = _fitted(numbers, [type], _INFERRED_IN_ARRAYS)
    else:
        olds = list(known["elements"]) if type == "array" else []
        olds += (olds[-1:] or [None]) * (len(value) - len(olds))
        type, elements = "array", [_array(item, order, was, depth + 1) for item, was in zip(value, olds, strict=False)]
    if isinstance(elements, np.ndarray):
        elements = codecs.bytes_of(elements.astype(_dtype(type, order), copy=False))
    return {"type": type, "count": len(value), "elements": elements}


def _text(value: str | bytes) -> bytes:
    return value if isinstance(value, bytes) else fields.utf8(value)


def _stated(dtype: codecs.DType) -> str:
    if (name := codecs.name_of(dtype)) != "bool" and name not in gguf.NUMBERS:
        raise TypeError(f"GGUF has no {name} values")
    return name


def _fitted(
    numbers: list[float], wished: list[str | None], inferred: Mapping[type, list[str]]
) -> tuple[str, codecs.Array]:
    """The first type that holds some Python numbers, and the numbers as that type. Only floats are rounded."""
    kinds = set(map(type, numbers))
    kind = bool if kinds == {bool} else float if any(issubclass(kind, float) for kind in kinds) else int
    for name in filter(None, [*wished, *inferred[kind]]):
        if name == "bool" and kind is not float and set(numbers) <= {0, 1}:
            return name, np.array(numbers, bool)
        if name in gguf.NUMBERS and kind is not bool:
            with suppress(ValueError, OverflowError, CastError):
                if name.startswith("float"):
                    return name, codecs.cast(np.array(numbers, np.float64), np.dtype(str(name)), "")
                if (whole := list(map(int, numbers))) == numbers:
                    return name, np.array(whole, str(name))
    raise ValueError(f"no GGUF type holds {numbers[0] if len(numbers) == 1 else numbers!r:.60}")
