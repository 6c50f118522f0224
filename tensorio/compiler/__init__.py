"""Turn any construct schema into straight-line Python that parses and builds it.

construct's interpreter defines the behaviour. Generated code only notices that something is wrong; the interpreter then
runs to say what and where. A construct with no rule here is handed to the interpreter, for that field alone.
"""

from __future__ import annotations

import io
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

from construct import Construct, Container

from tensorio.compiler.generator import Mismatch
from tensorio.compiler.parser import Parser, WindowedParser
from tensorio.errors import BuildError, Error, FormatError
from tensorio.host.collector import Paused
from tensorio.schemas import fields

_DISAGREEMENT = "construct's interpreter accepts this input, so this is a bug in tensorio's generated code."


class Compiled:
    """A schema's generated parser and builder. Each is generated when first used, and is safe to share by threads."""

    def __init__(self, schema: fields.Schema) -> None:
        if not isinstance(schema, Construct):
            raise Error(f"{schema!r:.60} is not a construct schema")
        self.schema = schema
        self._own_parse = _overrides(schema, "parse", "parse_stream")
        self._own_build = _overrides(schema, "build", "build_stream")

    @cached_property
    def _parser(self) -> tuple[Callable[..., Any], str]:
        return Parser.generate(self.schema)

    @cached_property
    def _windowed_parser(self) -> tuple[Callable[..., Any], str]:
        return WindowedParser.generate(self.schema)

    @cached_property
    def _builder(self) -> tuple[Callable[..., Any], str]:
        from tensorio.compiler.builder import Builder

        return Builder.generate(self.schema)

    @property
    def source(self) -> str:
        """The generated Python."""
        return f"{self._parser[1]}\n\n{self._builder[1]}"

    def parse(self, buffer: Any, /, **params: Any) -> Any:
        """What `schema.parse` gives, without copying the buffer. Raises `FormatError` with the field and offset."""
        data: fields.Data
        if isinstance(buffer, fields.Rope):
            data, parser = buffer, self._windowed_parser[0]
        else:
            data, parser = memoryview(buffer).cast("B"), self._parser[0]
        try:
            if self._own_parse:
                return self.schema.parse(bytes(data), **params)
            with Paused():
                return parser(data, 0, fields.Cursor(data), top_context(params, parsing=True))[0]
        except Exception as error:
            from tensorio.compiler.trace import trace

            root = trace(self.schema, data, **params)
            if root.error:
                raise root.failure() from root.error
            if self._own_parse:
                raise FormatError(f"{type(error).__name__}: {error}", offset=0) from error
            if params.get("partial"):  # only the interpreter can end a list at a cut
                return root.value
            error.add_note(_DISAGREEMENT)
            raise

    def build(self, value: Any, /, **params: Any) -> bytes:
        """What `schema.build` gives. Raises `BuildError`."""
        return bytes(self._build(io.BytesIO, value, params).getvalue())

    def stream(self, value: Any, /, **params: Any) -> fields.Rope:
        """The same bytes as `build`, with payloads left where they are rather than joined."""
        rope: fields.Rope = self._build(fields.Sink, value, params).rope()
        return rope

    def _build(self, new_stream: Any, value: Any, params: dict[str, Any]) -> Any:
        builder = self._builder[0]
        failure: Exception | None = None
        if not self._own_build:
            try:
                with Paused():
                    builder(value, stream := new_stream(), top_context(params, parsing=False))
                return stream
            except Exception as error:
                failure = error
        try:
            if self._own_build:
                (stream := new_stream()).write(self.schema.build(value, **params))
            else:
                self.schema.build_stream(value, stream := new_stream(), **params)
        except Error:  # a payload that could not be read or cast says so itself
            raise
        except Exception as error:
            raise build_error(error) from error
        if failure and not isinstance(failure, Mismatch):
            failure.add_note(_DISAGREEMENT)
            raise failure
        return stream


def _overrides(schema: fields.Schema, *methods: str) -> bool:
    """Whether the schema's class has public methods of its own, which generated code would pass by."""
    return any(getattr(type(schema), name) is not getattr(Construct, name) for name in methods)


def top_context(params: dict[str, Any], parsing: bool) -> Any:
    """The outermost context, as construct makes it from the keywords of `parse` or `build`."""
    context: Any = Container(params, _parsing=parsing, _building=not parsing, _sizing=False)
    context["_params"] = context
    return context


def build_error(error: Exception) -> BuildError:
    """Whatever the interpreter raised, with the field that it had reached."""
    path, frame = "", error.__traceback__
    while frame:  # construct passes the path down its calls, but only some of its errors carry it
        found = frame.tb_frame.f_locals.get("path")
        path, frame = found if isinstance(found, str) else path, frame.tb_next
    names = dict.fromkeys(name for name in path.split(" -> ")[1:] if name != "None")
    cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).strip().rpartition("\n")[2][:200]
    return BuildError(f"cannot build {'.'.join(names) or 'the value'}: {cause}")


@lru_cache(maxsize=256)
def compile(schema: fields.Schema) -> Compiled:
    """The fast parser and builder of a construct schema. The schema must not be changed afterwards."""
    return Compiled(schema)
