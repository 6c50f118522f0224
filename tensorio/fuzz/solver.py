"""Values that stay open until a later field says what it needs of them.

A count, size or selector is not drawn when its own field comes up. It becomes a `Pending`, and when an expression
reads it, the expression is tried on its candidates. So values are valid by construction, and lambdas work as well as
`this` expressions.
"""

from __future__ import annotations

import enum
import types
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import islice
from typing import TYPE_CHECKING, Any

from construct import Construct, Container, ListContainer
from construct.expr import ExprMixin

from tensorio.compiler import walk

if TYPE_CHECKING:
    from tensorio.fuzz.choices import Drawing

    _Container = Container[Any]
    _List = ListContainer[Any]
else:
    _Container, _List = Container, ListContainer

_OPEN = object()
_TRIALS = 3000


class _Undecided(BaseException):
    """Not an `Exception`, so that a user's lambda cannot swallow it."""

    def __init__(self, pending: Pending) -> None:
        self.pending = pending


class Lazy:
    """A value that is worked out each time it is read."""

    def __init__(self, get: Callable[[], Any]) -> None:
        self.get = get


class Pending(Lazy):
    """A value yet to be chosen: by `free` if nothing constrains it, else from `candidates(hints)`, simplest first."""

    def __init__(self, solver: Solver, candidates: Callable[[Iterable[int]], list[Any]], free: Callable[[], Any]):
        self.value = _OPEN
        self.narrowed: list[Any] | None = None
        self.candidates = candidates

        def get() -> Any:
            if self.value is _OPEN:
                if solver.solving:
                    raise _Undecided(self)
                self.value = free() if self.narrowed is None else solver.draw.choice(self.narrowed)
            return self.value

        super().__init__(get)

    def options(self, hints: Iterable[int]) -> list[Any]:
        return self.candidates(hints) if self.narrowed is None else self.narrowed


def force(value: Any) -> Any:
    while isinstance(value, Lazy):
        value = value.get()
    return value


class Fields(_Container):
    """A struct's values, or its context. Reading a lazy member forces it."""

    def __getitem__(self, key: Any) -> Any:
        return force(super().__getitem__(key))

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def get(self, key: Any, default: Any = None) -> Any:
        return force(super().get(key, default))


class Items(_List):
    """A list's values. Reading a lazy item forces it."""

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return Items(item) if isinstance(index, slice) else force(item)

    def __iter__(self) -> Iterator[Any]:
        return map(force, super().__iter__())


def settled(value: Any) -> Any:
    """A value with every open choice in it made, in plain containers that hold no stream."""
    value = force(value)
    if type(value) in (Fields, Container):
        return Container({key: settled(item) for key, item in dict.items(value) if key != "_io"})
    if type(value) in (Items, ListContainer):
        return ListContainer(map(settled, value))
    return bytes(value) if isinstance(value, memoryview) else value


class Solver:
    def __init__(self, draw: Drawing) -> None:
        self.draw = draw
        self.solving = False
        self._trials = 0

    def satisfy(self, test: Callable[[], Any], few: int | None = None, hints: Iterable[int] = ()) -> bool:
        """Choose open values so that `test()` is true. False, with nothing chosen, if they cannot be found.

        With `few`, each is drawn from its first few candidates that work. Without, the last one stays open, narrowed
        to those that work, so that later fields can narrow it further.
        """
        while isinstance(pending := self._try(test), Pending):
            self._trials = _TRIALS
            viable = list(islice(self._viable(pending, test, hints), few))
            pending.value = _OPEN
            if not viable:
                return False
            if few is None and all(alone for _, alone in viable):
                pending.narrowed = [candidate for candidate, _ in viable]
                return True
            pending.value = self.draw.choice(viable[: few or 8])[0]
        return pending

    def possible(self, test: Callable[[], Any], hints: Iterable[int] = ()) -> bool:
        """Whether `satisfy` would succeed. Chooses nothing."""
        self._trials = _TRIALS
        return self._search(self._try(test), test, hints)

    def _search(self, outcome: Pending | bool, test: Callable[[], Any], hints: Iterable[int]) -> bool:
        if isinstance(outcome, bool):
            return outcome
        found = any(self._viable(outcome, test, hints))
        outcome.value = _OPEN
        return found

    def _viable(self, pending: Pending, test: Callable[[], Any], hints: Iterable[int]) -> Iterator[tuple[Any, bool]]:
        """Each candidate with which `test` can hold, and whether it holds without another choice."""
        for candidate in pending.options(hints):
            if self._trials <= 0:
                return
            self._trials -= 1
            pending.value = candidate
            if self._search(outcome := self._try(test), test, hints):
                yield candidate, outcome is True

    def _try(self, test: Callable[[], Any]) -> Pending | bool:
        solving, self.solving = self.solving, True
        try:
            return bool(test())
        except _Undecided as undecided:
            return undecided.pending
        except Exception:
            return False
        finally:
            self.solving = solving

    def freely(self, work: Callable[[], Any]) -> Any:
        """Run `work`, drawing whatever open values it reads, even in the middle of a search."""
        solving, self.solving = self.solving, False
        try:
            return work()
        finally:
            self.solving = solving


@lru_cache(maxsize=64)
def constants(schema: Any) -> list[Any]:
    """The numbers, texts and byte strings that a schema's expressions, lambdas and cases mention."""
    found: dict[Any, None] = {}
    seen: set[int] = set()

    def scan(thing: Any, depth: int) -> None:
        if isinstance(thing, enum.Enum):
            thing = thing.value
        if isinstance(thing, int | str | bytes):
            found[thing] = None
        elif depth and id(thing) not in seen and not isinstance(thing, Construct | types.ModuleType):
            seen.add(id(thing))
            for part in islice(_parts(thing), 300):
                scan(part, depth - (not isinstance(thing, ExprMixin)))

    for field in walk.descendants(schema):
        for attribute, value in vars(field).items():
            if attribute not in ("name", "docs", "subconfunc", "_subcons") and not attribute.startswith("_emit"):
                scan(value, 4)
    return list(found)


def _parts(thing: Any) -> Iterable[Any]:
    if isinstance(thing, ExprMixin):
        return vars(thing).values()
    if isinstance(thing, types.FunctionType):
        code = thing.__code__
        cells = [cell.cell_contents for cell in thing.__closure__ or () if "empty" not in repr(cell)]
        return [*code.co_consts, *cells, *(thing.__globals__.get(name) for name in code.co_names)]
    if isinstance(thing, types.CodeType):
        return thing.co_consts
    if isinstance(thing, set | frozenset):
        return sorted(thing, key=repr)
    if isinstance(thing, range):
        return [*thing[:2], *thing[-1:]]
    return thing if isinstance(thing, tuple | list | dict | enum.EnumType) else ()
