"""Having a format lay a model out, and writing the result."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tensorio import codecs
from tensorio.adapter import casting, refusals
from tensorio.adapter.format import Files
from tensorio.adapter.options import CastOptions, made
from tensorio.adapter.parsed import Changes, Parsed
from tensorio.adapter.registry import AnyFormat
from tensorio.errors import CastError, Error, FormatError
from tensorio.host.collector import Paused


@contextmanager
def laid_out(
    format: AnyFormat, name: str, changes: Changes, base: Parsed | None, options: Mapping[str, Any]
) -> Iterator[Files]:
    """The files of a model. Values are cast while those are written, so a refusal is explained here, afterwards."""

    def write(changes: Changes, **more: object) -> Files:
        given: object = made(format.WriteOptions, {**options, **more}, f"saving {format.name}")
        with Paused():
            return format.write(name, changes, base, given)

    try:
        try:
            files = write(changes)
        except Error as error:
            if base is not None or isinstance(error, CastError | FormatError):
                raise
            raise refusals.of_dtypes(
                error, changes.tensors, format.name, lambda t: write(Changes([t]), keep=None)
            ) from None
        yield files
    except CastError as error:
        if options.get("dtype") is None:
            raise
        raise _explained(error, format, changes, base, options, lambda keep: write(changes, keep=keep)) from None


def _explained(
    error: CastError,
    format: AnyFormat,
    changes: Changes,
    base: Parsed | None,
    options: Mapping[str, Any],
    write_keeping: Callable[[list[str]], object],
) -> CastError:
    wish = CastOptions(options["dtype"], options.get("keep") or ())
    dtype_name, spared = codecs.name_of(codecs.dtype_of(wish.dtype)), casting.kept(changes.tensors, wish)
    castable = None if base is None else format.castable(base, dtype_name)
    if castable is None:
        plan = zip(changes.tensors, casting.cast_plan(changes.tensors, wish), strict=True)
        castable = {tensor.name for tensor, name in plan if name == dtype_name}
    tensors = [t for t in changes.tensors if t.name in castable and t.name not in spared and t.codec.decodable]
    earlier = [wish.keep] if isinstance(wish.keep, str) else list(wish.keep)
    return refusals.of_cast(error, tensors, wish.dtype, lambda patterns: write_keeping(earlier + patterns))
