"""Schema to example value. Fields are drawn in file order, as a parser reads them, each by its rule in `rules`."""

from __future__ import annotations

import io
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, lru_cache, partial
from typing import IO, TYPE_CHECKING, Any, NamedTuple, cast

import construct

from tensorio.compiler import walk
from tensorio.fuzz.choices import Drawing
from tensorio.fuzz.coverage import SchemaPart, Unsatisfied
from tensorio.fuzz.solver import OpenList, OpenStruct, Pending, Solver, constants, settled
from tensorio.schemas import fields

TRIES = 24
"""How often a value that can only be checked is drawn."""
SIZE_LIMITS = (64, 4096, 1 << 20, 1 << 24)
"""A size is kept within the first of these that its expression allows."""


class Spot(NamedTuple):
    """Where a field stands, and what the fields around it ask of it."""

    context: Any
    path: str = ""
    before: tuple[Any, ...] = ()
    """The fields written before this one, as nested `(earlier, field, value, context)`."""
    room: int = 1 << 20
    encoding: str = ""
    banned: bytes = b""
    bounds: tuple[float, float] = (-math.inf, math.inf)
    also: Sequence[int] = ()
    """Numbers beyond the `bounds` that a later field may need."""

    def after(self, field: fields.Schema, value: object) -> Spot:
        return self._replace(before=(self.before, field, value, self.context))

    def inside(self, field: fields.Schema) -> Spot:
        no_stream = cast(IO[bytes], None)  # nothing has been written yet
        context = OpenStruct(fields.enter(self.context, no_stream, vars(field).get("_subcons")))
        dict.update(context, _root=dict.get(self.context, "_root", context))
        return Spot(context, self.path, self.before, self.room)


if TYPE_CHECKING:
    from construct.core import Context

Rule = Callable[["Generation", Any, Spot], object]


class Generation(Solver):
    def __init__(
        self,
        draw: Drawing,
        schema: fields.Schema,
        overrides: Mapping[str, object],
        rule_for: Callable[[fields.Schema], Rule],
    ) -> None:
        super().__init__(draw.choice)
        self.draw = draw
        self._rule_for = rule_for
        self.overrides = overrides
        self.constants = constants(schema)
        self._ends: dict[int, tuple[object, int]] = {}
        """Where each field that has been measured ends, by the `id` of its `Spot.before`, which is kept alive."""
        self.unused_offset = 0
        """Where the next `Pointer` may put its data."""

    def value(self, field: fields.Schema, spot: Spot) -> object:
        outer, self.draw.path = self.draw.path, spot.path
        try:
            return self._rule_for(field)(self, field, spot)
        finally:
            self.draw.path = outer

    def bound(self, spot: Spot) -> dict[str, Callable[[], object]]:
        """The overrides that may lie inside the field at `spot`, each ready to be called."""
        paths = [path for path in self.overrides if path.startswith(spot.path)]
        return {path: partial(self.overriding, path, spot) for path in paths}

    def overriding(self, path: str, spot: Spot) -> object:
        override = self.overrides[path]
        with self.draw.at(path):
            return override(spot.context) if callable(override) else override

    def named(self, field: fields.Schema, spot: Spot, path: str) -> object:
        """The value of a member or an item, which the caller may have overridden."""
        if path not in self.overrides:
            return self.value(field, spot._replace(path=path.removesuffix("[]")))
        return self.overriding(path, spot)

    def integer(self, low: int, high: int, spot: Spot, among: Sequence[int] | None = None) -> Pending:
        also = [n for n in spot.also if n <= high]
        low, high = int(max(low, spot.bounds[0])), int(min(high, spot.bounds[1]))

        def candidates(hints: Iterable[int]) -> list[int]:
            mentioned = [n + step for n in self.constants if isinstance(n, int) for step in (0, 1, -1)]
            bits = [n for place in range(high.bit_length()) for n in (1 << place, (2 << place) - 1)]
            start = max(low, 0)
            pool = [*range(start, start + (256 if high < 256 else 65)), *hints, *mentioned, *bits, -1, low, high]
            return [n for n in dict.fromkeys(among or pool) if low <= n <= high] + also

        def free() -> int:
            return self.draw.choice(among) if among else self.draw.integer(low, high)

        return Pending(self, candidates, free, complete=bool(among) or 0 <= low <= high < 256)

    def raw_bytes(self, spot: Spot, size: int | None) -> Pending:
        """Bytes, or text if the spot has an encoding: `size` of them, or as many as there is room for."""

        def encoded(text: str) -> bytes:
            return text.encode(spot.encoding, "ignore")

        @cache
        def free() -> bytes:
            with self.draw.at(spot.path):
                return drawn(spot.room if size is None else size)

        def drawn(room: int) -> bytes:
            if not spot.encoding:
                raw = self.draw.binary(self.draw.size(room, least=0) if size is None else size)
                stand_in = min(set(range(1, 256)) - set(spot.banned))
                return raw.translate(bytes.maketrans(spot.banned, bytes([stand_in]) * len(spot.banned)))
            text = self.draw.text(most=room).replace(spot.banned.decode(spot.encoding, "ignore"), "")
            while text and (excess := len(encoded(text)) - room) > 0:
                text = text[: -max(1, excess // 4)]
            while size and len(encoded(text)) < size:
                text += "a"
            return encoded(text)

        def candidates(hints: Iterable[int]) -> list[bytes]:
            kind = str if spot.encoding else bytes
            mentioned = [encoded(c) if isinstance(c, str) else c for c in self.constants if isinstance(c, kind)]
            fitting = [raw for raw in mentioned if (len(raw) <= spot.room if size is None else len(raw) == size)]
            return [free(), bytes(size or 0), *fitting]

        return Pending(self, candidates, free, complete=False)

    def size(self, expression: object, spot: Spot, few: int = 9, kind: str = "") -> Any:
        """The value of a count or size, with the fields that it reads chosen to keep it small.

        With a `kind` from `choices.LARGE`, it may be what makes the example large.
        """
        if not callable(expression):
            return expression
        is_open = kind and self.first_open(lambda: expression(spot.context))
        if is_open and (large := self.draw.large(kind, None)):
            self.satisfy(lambda: large <= expression(spot.context) <= 2 * large, 1, [large, large // 2, large // 4])
        # Items are drawn one by one, so there can be fewer of them than of bytes.
        for most in SIZE_LIMITS[:-1] if kind == "count" else SIZE_LIMITS:

            def fits(most: int = most) -> bool:
                return not isinstance(size := expression(spot.context), int) or 0 <= size <= most

            if self.satisfy(fits, 1 if self.draw.exhausted else few):
                return expression(spot.context)
        raise Unsatisfied(spot.path, "its size is negative, huge or cannot be worked out")

    def branch(
        self, options: list[tuple[Callable[[], object], fields.Schema]], spot: Spot, rest: fields.Schema | None = None
    ) -> fields.Schema:
        """One of the constructs whose test can be made to hold. `rest` is a default, which nothing may lead to."""
        options = [option for option in options if walk.unnamed(option[1]) is not construct.Error]
        first = self.draw.pick(len(options))
        options = options[first:] + options[:first]
        if self.draw.exhausted:
            options.sort(key=lambda option: _recurses(option[1]))
        coverage = self.draw.coverage
        if coverage and not self.draw.exhausted:
            options.sort(key=lambda option: coverage.urgency(SchemaPart(spot.path, option[1])))
        for test, subcon in options:
            if self.satisfy(test):
                self.entering(subcon, spot)
                return subcon
            # If every possible value was tried, or none was open, the branch is dead and so is no gap.
            pending = self.first_open(test) if coverage and subcon is not rest else None
            if coverage and pending and not pending.is_listed and subcon is not construct.Pass:
                coverage.miss(SchemaPart(spot.path, subcon))
        raise Unsatisfied(spot.path, "none of its branches can be selected")

    def entering(self, part: fields.Schema, spot: Spot) -> None:
        """Note a branch or an item, which values could also do without."""
        if self.draw.coverage:
            self.draw.coverage.enter(SchemaPart(spot.path, part))

    def built(self, field: fields.Schema, value: object, context: Context) -> bytes:
        stream = io.BytesIO()
        self.freely(lambda: field._build(settled(value), stream, context, ""))
        return stream.getvalue()

    def position(self, spot: Spot) -> int:
        """How many bytes come before a field."""
        unmeasured, before = [], spot.before
        while before and id(before) not in self._ends:
            unmeasured.append(before)
            before = before[0]
        stream = io.BytesIO()
        stream.seek(self._ends[id(before)][1] if before else 0)
        for before in reversed(unmeasured):
            _, field, value, context = before
            field._build(settled(value), stream, context, "")
            self._ends[id(before)] = before, stream.tell()
        return stream.tell()

    def member(self, parent: fields.Schema, field: fields.Schema, spot: Spot) -> object:
        name = walk.member_name(parent, field)
        return self.named(field, spot, f"{spot.path}.{name}".removeprefix(".")) if name else self.value(field, spot)

    def members(
        self, field: construct.Struct | construct.LazyStruct | construct.Sequence | construct.FocusedSeq, spot: Spot
    ) -> list[tuple[str | None, object]]:
        spot, members = spot.inside(field), []
        for subcon in field.subcons:
            try:
                value = self.member(field, subcon, spot)
            except construct.StopFieldError:
                break
            if subcon.name:
                spot.context[subcon.name] = value
            members.append((subcon.name, value))
            spot = spot.after(subcon, value)
        return members

    def item(self, field: fields.Schema, spot: Spot, items: OpenList) -> Spot:
        """Add an item to a list. Returns the spot of the next."""
        spot.context["_index"] = len(items)
        self.entering(field, spot)
        items.append(value := self.named(field, spot, f"{spot.path}[]"))
        return spot.after(field, value)

    def items(self, field: fields.Schema, spot: Spot, count: int, exactly: bool = True) -> OpenList:
        items, spots = OpenList(), [spot]

        def add() -> None:
            spots.append(self.item(field, spots[-1], items))

        if exactly:
            for _ in range(count):
                add()
        else:
            self.draw.listed(add, partial(self.draw.count, count))
        return items

    def retried(self, spot: Spot, attempt: Callable[[int], object]) -> object:
        """For what cannot be solved, only checked: the first of a few attempts that raises nothing."""
        for number in range(TRIES):
            try:
                return attempt(number)
            except Unsatisfied:
                raise
            except Exception as error:
                cause = f"{type(error).__name__}: {error}".replace("\n", " ")
        raise Unsatisfied(spot.path, cause[:200])


@lru_cache(maxsize=1024)
def _recurses(field: fields.Schema) -> bool:
    return any("subconfunc" in vars(inner) for inner in walk.descendants(field))
