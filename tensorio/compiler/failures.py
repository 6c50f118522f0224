"""The interpreter's exceptions as tensorio's errors, which the handlers of a construct program still catch."""

from __future__ import annotations

import sys
from contextlib import suppress
from functools import cache
from typing import TypeVar

from construct import ConstructError

from tensorio.errors import BuildError, Error, FormatError
from tensorio.schemas import fields

E = TypeVar("E", FormatError, BuildError)


def build_error(error: Exception) -> BuildError:
    """Whatever the interpreter raised while building, with the field that it had reached."""
    names = dict.fromkeys(name for name in _path_of(error).split(" -> ")[1:] if name != "None")
    cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).strip().rpartition("\n")[2][:200]
    return caught_as(error, BuildError(f"cannot build {'.'.join(names) or 'the value'}: {cause}"))


def caught_as(original: Exception, error: E) -> E:
    """`error`, made an instance of the class of `original` as well, with construct's `path`."""
    if error is original:
        return error
    kind = type(original)
    # Python's own exceptions stay out: a `KeyError` from a schema's lambda must not pass for a missing key.
    if kind.__module__.partition(".")[0] not in sys.stdlib_module_names and not isinstance(original, _OUR_OWN):
        with suppress(TypeError):  # the class cannot be subclassed, or not beside ours
            error = _rebuilt(type(error), kind, error.args, vars(original) | vars(error))
    error.path = _path_of(original)
    return error


_OUR_OWN = (Error, fields.Malformed)


def _path_of(error: Exception) -> str:
    """construct passes the path down its calls, but only some of its errors carry it."""
    if isinstance(error, ConstructError) and (carried := vars(error).get("path")):
        return str(carried)
    path, frame = "", error.__traceback__
    while frame:
        found = frame.tb_frame.f_locals.get("path")
        path, frame = found if isinstance(found, str) else path, frame.tb_next
    return path


def _rebuilt(ours: type[E], theirs: type[Exception], args: tuple[object, ...], state: dict[str, object]) -> E:
    error: E = Exception.__new__(_both(ours, theirs), *args)  # type: ignore[arg-type]
    vars(error).update(state)
    return error


@cache
def _both(ours: type[E], theirs: type[Exception]) -> type[E]:
    def reduce(error: E) -> tuple[object, ...]:  # pickle cannot find this class by name
        return _rebuilt, (ours, theirs, error.args, vars(error))

    members = {"__reduce__": reduce, "__str__": ours.__str__, "__module__": ours.__module__}
    return type(ours.__name__, (ours, theirs), members)
