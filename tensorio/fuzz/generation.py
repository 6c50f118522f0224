"""Schema to example value. Fields are drawn in file order, as a parser reads them, each by its rule in `rules`."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING, Any

import construct

from tensorio.compiler import walk
from tensorio.fuzz.choices import Drawing
from tensorio.fuzz.coverage import Part
from tensorio.fuzz.site import SIZE_LIMITS, TRIES, Site, Unsatisfied
from tensorio.fuzz.solver import Items, Pending, Solver, constants, settled
from tensorio.schemas import fields

if TYPE_CHECKING:
    from construct.core import Context

Rule = Callable[["Generation", Any, Site], object]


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
        self.unused_offset = 0
        """Where the next `Pointer` may put its data."""

    def value(self, field: fields.Schema, site: Site) -> object:
        outer, self.draw.path = self.draw.path, site.path
        try:
            return self._rule_for(field)(self, field, site)
        finally:
            self.draw.path = outer

    def bound(self, site: Site) -> dict[str, Callable[[], object]]:
        """The overrides that may lie inside the field at `site`, each ready to be called."""
        paths = [path for path in self.overrides if path.startswith(site.path)]
        return {path: partial(self.overriding, path, site) for path in paths}

    def overriding(self, path: str, site: Site) -> object:
        override = self.overrides[path]
        with self.draw.at(path):
            return override(site.context) if callable(override) else override

    def named(self, field: fields.Schema, site: Site, path: str) -> object:
        """The value of a member or an item, which the caller may have overridden."""
        if path not in self.overrides:
            return self.value(field, site._replace(path=path.removesuffix("[]")))
        return self.overriding(path, site)

    def integer(self, low: int, high: int, site: Site, among: Sequence[int] | None = None) -> Pending:
        low, high = int(max(low, site.bounds[0])), int(min(high, site.bounds[1]))

        def candidates(hints: Iterable[int]) -> list[int]:
            mentioned = [n + step for n in self.constants if isinstance(n, int) for step in (0, 1, -1)]
            bits = [n for place in range(high.bit_length()) for n in (1 << place, (2 << place) - 1)]
            start = max(low, 0)
            pool = [*range(start, start + (256 if high < 256 else 65)), *hints, *mentioned, *bits, -1, low, high]
            return [n for n in dict.fromkeys(among or pool) if low <= n <= high]

        def free() -> int:
            return self.draw.choice(among) if among else self.draw.integer(low, high)

        return Pending(self, candidates, free, complete=bool(among) or 0 <= low <= high < 256)

    def octets(self, site: Site, size: int | None) -> Pending:
        """Bytes, or text if the site has an encoding: `size` of them, or as many as there is room for."""

        def encoded(text: str) -> bytes:
            return text.encode(site.encoding, "ignore")

        @cache
        def free() -> bytes:
            with self.draw.at(site.path):
                return drawn(site.room if size is None else size)

        def drawn(room: int) -> bytes:
            if not site.encoding:
                raw = self.draw.binary(self.draw.size(room, least=0) if size is None else size)
                stand_in = min(set(range(1, 256)) - set(site.banned))
                return raw.translate(bytes.maketrans(site.banned, bytes([stand_in]) * len(site.banned)))
            text = self.draw.text(most=room).replace(site.banned.decode(site.encoding, "ignore"), "")
            while text and (excess := len(encoded(text)) - room) > 0:
                text = text[: -max(1, excess // 4)]
            while size and len(encoded(text)) < size:
                text += "a"
            return encoded(text)

        def candidates(hints: Iterable[int]) -> list[bytes]:
            kind = str if site.encoding else bytes
            mentioned = [encoded(c) if isinstance(c, str) else c for c in self.constants if isinstance(c, kind)]
            fitting = [raw for raw in mentioned if (len(raw) <= site.room if size is None else len(raw) == size)]
            return [free(), bytes(size or 0), *fitting]

        return Pending(self, candidates, free, complete=False)

    def size(self, expression: object, site: Site, few: int = 9, kind: str = "") -> Any:
        """The value of a count or size, with the fields that it reads chosen to keep it small.

        With a `kind` from `choices.LARGE`, it may be what makes the example large.
        """
        if not callable(expression):
            return expression
        is_open = kind and self.first_open(lambda: expression(site.context))
        if is_open and (large := self.draw.large(kind, None)):
            self.satisfy(lambda: large <= expression(site.context) <= 2 * large, 1, [large, large // 2, large // 4])
        # Items are drawn one by one, so there can be fewer of them than of bytes.
        for most in SIZE_LIMITS[:-1] if kind == "count" else SIZE_LIMITS:

            def fits(most: int = most) -> bool:
                return not isinstance(size := expression(site.context), int) or 0 <= size <= most

            if self.satisfy(fits, 1 if self.draw.exhausted else few):
                return expression(site.context)
        raise Unsatisfied(site.path, "its size is negative, huge or cannot be worked out")

    def branch(
        self, options: list[tuple[Callable[[], object], fields.Schema]], site: Site, rest: fields.Schema | None = None
    ) -> fields.Schema:
        """One of the constructs whose test can be made to hold. `rest` is a default, which nothing may lead to."""
        options = [option for option in options if walk.unnamed(option[1]) is not construct.Error]
        first = self.draw.pick(len(options))
        options = options[first:] + options[:first]
        if self.draw.exhausted:
            options.sort(key=lambda option: _recurses(option[1]))
        coverage = self.draw.coverage
        if coverage and not self.draw.exhausted:
            options.sort(key=lambda option: coverage.urgency(Part(site.path, option[1])))
        for test, subcon in options:
            if self.satisfy(test):
                self.entering(subcon, site)
                return subcon
            # If every possible value was tried, or none was open, the branch is dead and so is no gap.
            pending = self.first_open(test) if coverage and subcon is not rest else None
            if coverage and pending and not pending.is_listed and subcon is not construct.Pass:
                coverage.miss(Part(site.path, subcon))
        raise Unsatisfied(site.path, "none of its branches can be selected")

    def entering(self, part: fields.Schema, site: Site) -> None:
        """Note a branch or an item, which values could also do without."""
        if self.draw.coverage:
            self.draw.coverage.enter(Part(site.path, part))

    def built(self, field: fields.Schema, value: object, context: Context) -> bytes:
        stream = io.BytesIO()
        self.freely(lambda: field._build(settled(value), stream, context, ""))
        return stream.getvalue()

    def member(self, parent: fields.Schema, field: fields.Schema, site: Site) -> object:
        name = walk.member_name(parent, field)
        return self.named(field, site, f"{site.path}.{name}".removeprefix(".")) if name else self.value(field, site)

    def members(
        self, field: construct.Struct | construct.LazyStruct | construct.Sequence | construct.FocusedSeq, site: Site
    ) -> list[tuple[str | None, object]]:
        site, members = site.inside(field), []
        for subcon in field.subcons:
            try:
                value = self.member(field, subcon, site)
            except construct.StopFieldError:
                break
            if subcon.name:
                site.context[subcon.name] = value
            members.append((subcon.name, value))
            site = site.after(subcon, value)
        return members

    def item(self, field: fields.Schema, site: Site, items: Items) -> Site:
        """Add an item to a list. Returns the site of the next."""
        site.context["_index"] = len(items)
        self.entering(field, site)
        items.append(value := self.named(field, site, f"{site.path}[]"))
        return site.after(field, value)

    def items(self, field: fields.Schema, site: Site, count: int, exactly: bool = True) -> Items:
        items, sites = Items(), [site]

        def add() -> None:
            sites.append(self.item(field, sites[-1], items))

        if exactly:
            for _ in range(count):
                add()
        else:
            self.draw.listed(add, partial(self.draw.count, count))
        return items

    def retried(self, site: Site, attempt: Callable[[int], object]) -> object:
        """For what cannot be solved, only checked: the first of a few attempts that raises nothing."""
        for number in range(TRIES):
            try:
                return attempt(number)
            except Unsatisfied:
                raise
            except Exception as error:
                cause = f"{type(error).__name__}: {error}".replace("\n", " ")
        raise Unsatisfied(site.path, cause[:200])


@lru_cache(maxsize=1024)
def _recurses(field: fields.Schema) -> bool:
    return any("subconfunc" in vars(inner) for inner in walk.descendants(field))
