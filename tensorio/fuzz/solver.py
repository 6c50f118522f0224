"""Values that stay open until a later field says what it needs of them.

A count, size or selector is not drawn when its own field comes up. It becomes a `Pending`, and when an expression
reads it, the expression is tried on its candidates. So values are valid by construction, and lambdas work as well as
`this` expressions.
"""

from __future__ import annotations

import enum
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar

from construct import Construct, Container, ListContainer
from construct.expr import ExprMixin

from tensorio.compiler import walk
from tensorio.schemas import fields

if TYPE_CHECKING:
    _Container = Container[object]
    _List = ListContainer[object]
else:
    _Container, _List = Container, ListContainer

T = TypeVar("T")
_OPEN = object()
_TRIALS = 3000
_BRIEF_TRIALS = 12


class _Undecided(BaseException):
    """Not an `Exception`, so that a user's lambda cannot swallow it."""

    def __init__(self, pending: Pending) -> None:
        self.pending = pending


class Lazy:
    """A value that is worked out each time it is read."""

    def __init__(self, get: Callable[[], object]) -> None:
        self.get = get


class Pending(Lazy):
    """A value yet to be chosen: by `free` if nothing constrains it, else from `candidates(hints)`, simplest first.

    `complete` says that the candidates are all the values that there are.
    """

    def __init__(
        self,
        solver: Solver,
        candidates: Callable[[Iterable[int]], Sequence[object]],
        free: Callable[[], object],
        complete: bool = True,
    ) -> None:
        self._complete = complete
        self.value = _OPEN
        self.narrowed: Sequence[object] | None = None
        self.candidates = candidates

        def get() -> object:
            if self.value is _OPEN:
                if solver.solving:
                    raise _Undecided(self)
                self.value = free() if self.narrowed is None else solver.choose(self.narrowed)
            return self.value

        super().__init__(get)

    @property
    def is_listed(self) -> bool:
        """Whether a search that fails has tried all that the value can be."""
        return self._complete or self.narrowed is not None

    def options(self, hints: Iterable[int]) -> Sequence[object]:
        return self.candidates(hints) if self.narrowed is None else self.narrowed


def force(value: object) -> Any:
    while isinstance(value, Lazy):
        value = value.get()
    return value


class OpenStruct(_Container):
    """A struct's values, or its context. Reading a lazy member forces it."""

    def __getitem__(self, key: str) -> object:
        return force(super().__getitem__(key))

    def __getattr__(self, name: str) -> object:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def get(self, key: str, default: object = None) -> object:
        return force(super().get(key, default))


class OpenList(_List):
    """A list's values. Reading a lazy item forces it."""

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return OpenList(item) if isinstance(index, slice) else force(item)

    def __iter__(self) -> Iterator[object]:
        return map(force, super().__iter__())


def settled(value: object) -> Any:
    """A value with every open choice in it made, in plain containers that hold no stream."""
    value = force(value)
    if type(value) is OpenStruct or type(value) is Container:
        return Container({key: settled(item) for key, item in dict.items(value) if key != "_io"})
    if type(value) is OpenList or type(value) is ListContainer:
        return ListContainer(map(settled, value))
    return bytes(value) if isinstance(value, memoryview) else value


class Solver:
    def __init__(self, choose: Callable[[Sequence[object]], Any]) -> None:
        self.choose = choose
        self.solving = False
        self._trials = 0

    def satisfy(self, test: Callable[[], object], few: int | None = None, hints: Iterable[int] = ()) -> bool:
        """Choose open values so that `test()` is true. False, with nothing chosen, if they cannot be found.

        With `few`, each is drawn from its first few candidates that work. Without, the last one stays open, narrowed
        to those that work, so that later fields can narrow it further.
        """
        while isinstance(pending := self._try(test), Pending):
            self._trials = _TRIALS
            viable = list(islice(self._viable(pending, test, hints), few))
            if not viable and self._trials <= 0:  # the first candidates, which may be hopeless, used up all trials
                viable = list(islice(self._viable(pending, test, hints, briefly=True), few))
            pending.value = _OPEN
            if not viable:
                return False
            if few is None and all(alone for _, alone in viable):
                pending.narrowed = [candidate for candidate, _ in viable]
                return True
            pending.value = self.choose(viable[: few or 8])[0]
        return pending

    def first_open(self, test: Callable[[], object]) -> Pending | None:
        """The first value that `test` reads and that has not been chosen yet."""
        outcome = self._try(test)
        return outcome if isinstance(outcome, Pending) else None

    def possible(self, test: Callable[[], object]) -> bool:
        """Whether `satisfy` would succeed. Chooses nothing."""
        self._trials = _TRIALS
        return self._search(self._try(test), test, ())

    def _search(self, outcome: Pending | bool, test: Callable[[], object], hints: Iterable[int]) -> bool:
        if isinstance(outcome, bool):
            return outcome
        found = any(self._viable(outcome, test, hints))
        outcome.value = _OPEN
        return found

    def _viable(
        self, pending: Pending, test: Callable[[], object], hints: Iterable[int], briefly: bool = False
    ) -> Iterator[tuple[object, bool]]:
        """Each candidate with which `test` can hold, and whether it holds without another choice."""
        for candidate in pending.options(hints):
            if self._trials <= 0 and not briefly:
                return
            self._trials = _BRIEF_TRIALS if briefly else self._trials - 1
            pending.value = candidate
            if self._search(outcome := self._try(test), test, hints):
                yield candidate, outcome is True

    def _try(self, test: Callable[[], object]) -> Pending | bool:
        solving, self.solving = self.solving, True
        try:
            return bool(test())
        except _Undecided as undecided:
            return undecided.pending
        except Exception:
            return False
        finally:
            self.solving = solving

    def freely(self, work: Callable[[], T]) -> T:
        """Run `work`, drawing whatever open values it reads, even in the middle of a search."""
        solving, self.solving = self.solving, False
        try:
            return work()
        finally:
            self.solving = solving


@lru_cache(maxsize=64)
def constants(schema: fields.Schema) -> Sequence[object]:
    """The numbers, texts and byte strings that a schema's expressions, lambdas and cases mention."""
    found: dict[object, None] = {}
    seen: set[int] = set()

    def scan(thing: object, depth: int) -> None:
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


def _parts(thing: object) -> Iterable[object]:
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
