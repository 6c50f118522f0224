"""`Compiled`: a schema's generated code behind the methods of a construct."""

# construct's stubs name arguments that are positional here, so that a schema's keywords may have any name.
# mypy: disable-error-code="override"

from __future__ import annotations

import io
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import IO, TYPE_CHECKING, Any, TypeVar

from construct import Construct, Container, Lazy, LazyArray, LazyStruct, Pointer, RawCopy, Seek

from tensorio.compiler import parse_rules, walk
from tensorio.compiler.parser import Parser
from tensorio.compiler.runtime import Generated, HandOver
from tensorio.errors import Error, FormatError
from tensorio.host.collector import Paused
from tensorio.schemas import fields

if TYPE_CHECKING:
    from construct.core import Context
    from typing_extensions import Buffer

Output = TypeVar("Output", bound=io.BytesIO)
_WINDOW = 1 << 12
_NO_DATA = memoryview(b"")
_DISAGREEMENT = "construct's interpreter accepts this input, so this is a bug in tensorio's generated code."


class Compiled(walk.Transparent):
    """A schema's generated parser and builder. Each is generated when first used, and is safe to share by threads.

    The methods give what the schema's own give. Parsing raises `FormatError` and building `BuildError`, each of which
    is also an instance of the `ConstructError` that the schema would raise. It is a construct itself, so it can be a
    field of another.
    """

    def __init__(self, schema: fields.Schema) -> None:
        if not isinstance(schema, Construct):
            raise Error(f"{schema!r:.60} is not a construct schema")
        super().__init__(schema)
        self._own_parse = _overrides(schema, "parse", "parse_stream")
        self._own_build = _overrides(schema, "build", "build_stream")

    @property
    def schema(self) -> fields.Schema:
        return self.subcon

    # Most programs need only one of these three, and importing the others would delay their start.

    @cached_property
    def parser(self) -> Generated:
        return Parser.generate(parse_rules.RULES, self.schema)

    @cached_property
    def windowed_parser(self) -> Generated:
        from tensorio.compiler.windowed import WindowedParser

        return WindowedParser.generate(parse_rules.RULES, self.schema)

    @cached_property
    def builder(self) -> Generated:
        from tensorio.compiler import build_rules
        from tensorio.compiler.builder import Builder

        return Builder.generate(build_rules.RULES, self.schema)

    @property
    def source(self) -> str:
        """The generated Python."""
        return f"{self.parser.source}\n\n{self.builder.source}"

    @property
    def interpreted(self) -> list[str]:
        """The fields that the interpreter parses or builds, by path. `""` is the whole schema."""
        if self._own_parse or self._own_build:
            return [""]
        return list(dict.fromkeys([*self.parser.all_interpreted(), *self.builder.all_interpreted()]))

    # As a field of a schema that the interpreter runs. Generated code around it takes in `subcon` instead.

    @cached_property
    def _field_parser(self) -> Generated:
        return Parser.generate(parse_rules.RULES, self.schema, nested=True)

    @cached_property
    def _field_builder(self) -> Generated:
        from tensorio.compiler import build_rules
        from tensorio.compiler.builder import Builder

        return Builder.generate(build_rules.RULES, self.schema, nested=True)

    def _parse(self, stream: IO[bytes], context: Context, path: str) -> Any:
        if type(stream) is io.BytesIO:  # any other stream may count bits, or start at an offset
            data, parse = memoryview(stream.getvalue()), self._field_parser.function
            with suppress(Exception):  # the interpreter then says what is wrong
                value, stop = parse(data, stream.tell(), fields.Cursor(data), context)
                stream.seek(stop)
                return value
        return super()._parse(stream, context, path)

    def _build(self, obj: Any, stream: IO[bytes], context: Context, path: str) -> Any:
        if type(stream) is io.BytesIO and not self._seeks:
            output, build = fields.Continuation(stream.tell()), self._field_builder.function
            with suppress(Exception, HandOver):
                result = build(obj, output, context)
                stream.write(output.getvalue())
                return result
        return super()._build(obj, stream, context, path)

    # Parsing

    def parse(self, buffer: Buffer | fields.Rope, /, **params: object) -> Any:
        """The value of a buffer, which is not copied."""
        data = buffer if isinstance(buffer, fields.Rope) else memoryview(buffer).cast("B")
        if self._own_parse:
            return _by_interpreter(partial(self.schema.parse, bytes(data), **params))
        return self._parsed(data, 0, params)[0]

    def parse_file(self, path: str | os.PathLike[str], /, **params: object) -> Any:
        with open(path, "rb") as file:
            return self.parse(file.read(), **params)

    def parse_stream(self, stream: IO[bytes], /, **params: object) -> Any:
        """The value at the stream's position, which is left just after it."""
        # Generated code reads ahead, which only a stream that can seek takes back.
        if self._own_parse or not (hasattr(stream, "seekable") and stream.seekable()):
            return _by_interpreter(partial(self.schema.parse_stream, stream, **params))
        start = stream.tell()
        data: fields.Data
        if type(stream) is io.BytesIO:
            data = memoryview(stream.getvalue())  # which shares its memory
        else:
            data = fields.Region(_StreamWindows(stream), 0, stream.seek(0, io.SEEK_END))
            stream.seek(start)
        value, stop = self._parsed(data, start, params)
        stream.seek(stop)
        return value

    def _parsed(self, data: fields.Data, start: int, params: dict[str, object]) -> tuple[object, int]:
        generated = self.windowed_parser if isinstance(data, fields.Rope) else self.parser
        cursor, context = fields.Cursor(data), top_context(params, parsing=True)
        try:
            with Paused():
                value, stop = generated.function(data, start, cursor, context)
            return value, stop
        except Exception as error:
            from tensorio.compiler.failures import caught_as
            from tensorio.compiler.trace import trace

            if isinstance(error, FormatError) and error.file:  # the file could not be read, which is no field's fault
                raise
            if isinstance(error, fields.PastLimit) and error.is_long:
                raise FormatError(str(error), offset=error.offset or start, kind=error.kind) from None
            root = trace(self.schema, data, start, **params)
            if root.error:
                raise caught_as(root.error, root.failure()) from root.error
            if any(node.cut for node in root.walk()):  # with `partial=True`; only the interpreter ends a list early
                return root.value, root.stop
            error.add_note(_DISAGREEMENT)
            raise
        finally:
            # Contexts refer to themselves, so they would hold the data until the cycle collector runs.
            if not (generated.interpreted or (generated.subroutines and self._is_lazy)):
                cursor.data = _NO_DATA
                dict.clear(context)

    @cached_property
    def _is_lazy(self) -> bool:
        """Whether a value may go back to its context and stream after parsing has ended."""
        return any(isinstance(field, Lazy | LazyArray | LazyStruct) for field in walk.descendants(self.schema))

    # Building

    def build(self, value: object, /, **params: object) -> bytes:
        return self._built(io.BytesIO, value, params).getvalue()

    def stream(self, value: object, /, **params: object) -> fields.Rope:
        """The same bytes as `build`, with payloads left where they are rather than joined."""
        if self._seeks:  # a `Sink` cannot go back past a payload
            return fields.Rope([self.build(value, **params)])
        return self._built(fields.Sink, value, params).rope()

    def build_file(self, value: object, path: str | os.PathLike[str], /, **params: object) -> None:
        """The file is opened only once the value has been built."""
        data = self.build(value, **params)
        with open(path, "wb") as file:
            file.write(data)

    def build_stream(self, value: object, stream: IO[bytes], /, **params: object) -> None:
        from tensorio.compiler.failures import build_error

        if not (self._own_build or self._seeks):
            start = stream.tell() if hasattr(stream, "seekable") and stream.seekable() else 0
            stream.write(self._built(partial(fields.Continuation, start), value, params).getvalue())
            return
        try:
            self.schema.build_stream(value, stream, **params)
        except (Error, OSError):
            raise
        except Exception as error:
            raise build_error(error) from error

    @cached_property
    def _seeks(self) -> bool:
        """Whether building may read or write among bytes that a stream holds already."""
        return any(isinstance(field, Pointer | Seek | RawCopy) for field in walk.descendants(self.schema))

    def _built(self, new_output: Callable[[], Output], value: object, params: dict[str, object]) -> Output:
        if self._own_build:
            return self._interpret(new_output(), value, params)
        build = self.builder.function
        try:
            with Paused():
                build(value, output := new_output(), top_context(params, parsing=False))
            return output
        except HandOver:
            pass
        except Exception as error:
            self._interpret(new_output(), value, params)  # which says what is wrong with the value
            error.add_note(_DISAGREEMENT)
            raise
        return self._interpret(new_output(), value, params)

    def _interpret(self, output: Output, value: object, params: dict[str, object]) -> Output:
        from tensorio.compiler.failures import build_error

        try:
            if self._own_build:
                output.write(self.schema.build(value, **params))
            else:
                self.schema.build_stream(value, output, **params)
        except Error:  # a payload that could not be read or cast says so itself
            raise
        except Exception as error:
            raise build_error(error) from error
        return output


class _StreamWindows:
    """A seekable stream as the file of a `fields.Region`. Reading leaves its position as it was."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._buffer, self._first = memoryview(b""), 0

    def read(self, start: int, stop: int) -> memoryview:
        if self._first <= start and stop <= self._first + len(self._buffer):
            return self._buffer[start - self._first : stop - self._first]
        position = self._stream.tell()
        self._stream.seek(start)
        data = self._stream.read(stop - start)
        self._stream.seek(position)
        return memoryview(data)

    def window(self, start: int, least: int) -> tuple[memoryview, int]:
        if not self._first <= start <= self._first + len(self._buffer) - least:
            self._buffer, self._first = self.read(start, start + max(least, _WINDOW)), start
        return self._buffer, self._first

    def prefetch(self, ranges: Iterable[tuple[int, int]]) -> None:
        """A stream is read when its bytes are needed, since it has only one position."""


def _by_interpreter(parse: Callable[[], object]) -> object:
    """Parse without generated code or the tracer, so an error has construct's path but no offset of its own."""
    from tensorio.compiler.failures import caught_as

    try:
        return parse()
    except Error:
        raise
    except Exception as error:
        raise caught_as(error, FormatError(f"{type(error).__name__}: {error}".replace("\n", ": "))) from error


def _overrides(schema: fields.Schema, *methods: str) -> bool:
    """Whether the schema's class has public methods of its own, which generated code would pass by."""
    return any(getattr(type(schema), name) is not getattr(Construct, name) for name in methods)


def top_context(params: dict[str, object], parsing: bool) -> Context:
    """The outermost context, as construct makes it from the keywords of `parse` or `build`."""
    context: Any = Container(params, _parsing=parsing, _building=not parsing, _sizing=False)
    context["_params"] = context
    return context  # type: ignore[no-any-return]


@lru_cache(maxsize=256)
def compile(schema: fields.Schema) -> Compiled:
    """The fast parser and builder of a construct schema. The schema must not be changed afterwards."""
    return schema if isinstance(schema, Compiled) else Compiled(schema)
