"""The generators as hypothesis strategies."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, TypeVar

from tensorio.adapter import registry
from tensorio.adapter.format import Example
from tensorio.errors import Error
from tensorio.fuzz import examples
from tensorio.fuzz.choices import Drawing
from tensorio.fuzz.damage import Damaged, Subject
from tensorio.fuzz.tape import Pick, Tape
from tensorio.schemas import fields

try:
    from hypothesis import reject
    from hypothesis import strategies as st
except ImportError as error:
    raise Error("strategies need hypothesis, which the `fuzz` extra installs") from error

T = TypeVar("T")


@lru_cache(maxsize=1024)
def _below(options: int) -> st.SearchStrategy[int]:
    return st.integers(0, options - 1)


@st.composite
def _picked(draw: st.DrawFn, make: Callable[[Pick, st.DrawFn], T]) -> T:
    return make(lambda options: draw(_below(options)), draw)


def from_schema(
    schema: fields.Schema, overrides: Mapping[str, Any] | None = None, /, **params: Any
) -> st.SearchStrategy[Any]:
    """Values that any construct schema builds, in the form that it parses them back to.

    `overrides` maps field paths without indexes (`header.count`; `items[]` for each item of a list) to a strategy, a
    constant, or a function of the field's context. `params` are the keywords that the schema is built with.
    Raises `tensorio.Error`, naming the field, if the schema has one for which no value can be found.
    """
    given = {**(overrides or {}), **params.pop("overrides", {})}
    drawn = {path: strategy for path, strategy in given.items() if isinstance(strategy, st.SearchStrategy)}
    if not drawn:
        examples.draw_value(Tape(0), schema, given, True, params)

    def make(pick: Pick, draw: st.DrawFn) -> Any:
        functions = {path: lambda context, strategy=strategy: draw(strategy) for path, strategy in drawn.items()}
        return examples.draw_value(pick, schema, given | functions, True, params)

    return _picked(make)


def models(format: str, *, unusual: bool = False) -> st.SearchStrategy[Example]:
    """Whole, consistent models: `.files`, the entry first, and the `.tensors` that a loader must get from them.

    With `unusual`, also forms that are legal but that the format's reference implementation refuses.
    """
    registry.get(format)
    return _picked(lambda pick, draw: examples.draw_model(pick, format, unusual))


def damaged(format: str | fields.Schema, *, unusual: bool = False) -> st.SearchStrategy[Damaged]:
    """Valid models, or files of a schema, each with one labelled fault."""
    subject = Subject(format, unusual)

    def make(pick: Pick, draw: st.DrawFn) -> Damaged:
        fault = Tape(Drawing(pick).pick(1 << 32))  # first, so that it stays the same while the model shrinks
        return subject.damaged(subject.example(pick), fault) or reject()

    return _picked(make)
