"""What a JSON document must look like, declared as a schema is: `"name" / shape * "doc"`.

Values are checked a column at a time (every `shape` of every entry at once), which keeps the work in C.
"""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterable
from copy import copy
from functools import partial, reduce
from itertools import chain
from operator import iadd, itemgetter
from typing import Any, Self

from ...fields.base import Draw
from .. import Member, RecordType

Key = str | int
OTHERS = "*"
"""In a path, the name of an object's values under any key that is not declared."""


class Shape:
    """Any JSON value, and the base of the narrower shapes."""

    types: frozenset[type] = frozenset({dict, list, str, int, float, bool, type(None)})
    text = "any JSON value"
    name = docs = mark = ""
    required = True

    def __rtruediv__(self, name: str) -> Self:
        return self._with(name=name)

    def __mul__(self, docs: str) -> Self:
        return self._with(docs=docs)

    def optional(self) -> Self:
        """The same shape as a member that may be absent."""
        return self._with(required=False)

    def _with(self, **attributes: object) -> Self:
        clone = copy(self)
        vars(clone).update(attributes)
        return clone

    def accepts(self, values: list[Any]) -> bool:
        return not values or (self.types.issuperset(map(type, values)) and self._accepts(values))

    def _accepts(self, values: list[Any]) -> bool:
        return True

    def child(self, value: object, key: Key) -> Shape:
        """The shape of `value[key]`."""
        return ANYTHING

    def fault(self, value: Any) -> tuple[list[Key], str]:
        """The keys that lead to the first bad part of a value that is not accepted, and what is wrong there."""
        if type(value) in self.types and isinstance(value, dict | list):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if not (shape := self.child(value, key)).accepts([item]):
                    keys, cause = shape.fault(item)
                    return [key, *keys], cause
        return [], self._complaint(value)

    def _complaint(self, value: object) -> str:
        return f"must be {self.text}, not {value!r:.60}"

    def draw(self, draw: Draw) -> object:
        return draw.choice([None, 0, "", [], {"key": [1.5, True]}])

    def objects(self) -> list[Object]:
        """The objects that a value of this shape may be, or be an array of."""
        return []


ANYTHING = Shape()


class Null(Shape):
    types = frozenset({type(None)})
    text = "null"

    def draw(self, draw: Draw) -> object:
        return None


class Text(Shape):
    """A string, or one of `choices`."""

    types = frozenset({str})

    def __init__(self, choices: Collection[str] = ()) -> None:
        self.choices = list(choices)
        self.text = "one of " + ", ".join(f'`"{choice}"`' for choice in choices) if choices else "a string"
        self.mark = "tag" if choices else "text"

    def _accepts(self, values: list[Any]) -> bool:
        return not self.choices or set(values).issubset(self.choices)

    def draw(self, draw: Draw) -> object:
        return draw.choice(self.choices) if self.choices else draw.text()


class Natural(Shape):
    """A non-negative int64. `mark` is as `Span.mark`."""

    types = frozenset({int})

    text = "a non-negative integer"
    most = 2**63 - 1

    def __init__(self, mark: str = "") -> None:
        self.mark = mark

    def _accepts(self, values: list[Any]) -> bool:
        # With none negative, a small sum settles it at a third of the cost of `max`.
        return bool(min(values) >= 0 and (sum(values) <= self.most or max(values) <= self.most))

    def draw(self, draw: Draw) -> object:
        return draw.integer(0, 5 if self.mark else self.most)


class Whole(Natural):
    """A `Natural` that may be spelled as a float: to JavaScript, `3.0` is 3."""

    types = frozenset({int, float})

    def _accepts(self, values: list[Any]) -> bool:
        distinct = list(set(values))
        return super()._accepts(distinct) and not any(value % 1 for value in distinct)


class Number(Shape):
    types = frozenset({int, float})
    text = "a finite number"

    def _accepts(self, values: list[Any]) -> bool:
        return bool(max(map(abs, values)) <= sys.float_info.max)

    def draw(self, draw: Draw) -> object:
        return draw.real(finite=True)


class Items(Shape):
    """An array of `least` to `most` values of one shape."""

    types = frozenset({list})

    def __init__(self, item: Shape, least: int = 0, most: int | None = None) -> None:
        self.item = item
        self.least = least
        self.most = most
        count = "" if most is None else f" of {most} items" if least == most else f" of at most {most} items"
        self.text = f"an array{count}, each {item.text}"

    def _accepts(self, values: list[Any]) -> bool:
        lengths = set(map(len, values))
        if min(lengths) < self.least or (self.most is not None and max(lengths) > self.most):
            return False
        return self.item.accepts(reduce(iadd, values, []))  # the quickest way to join lists

    def child(self, value: object, key: Key) -> Shape:
        return self.item

    def draw(self, draw: Draw) -> object:
        return [self.item.draw(draw) for _ in range(draw.count(self.most, self.least))]

    def objects(self) -> list[Object]:
        return self.item.objects()


class Object(Shape):
    """An object with named `members`. Values under any other key have the shape `others`, and are kept.

    With `positional`, an array of the members' values in order stands for the object.
    """

    def __init__(self, title: str, *members: Shape, others: Shape = ANYTHING, positional: bool = False) -> None:
        self.title = title
        self.members = {member.name: member for member in members}
        self.others = others
        self.types = frozenset({dict, list} if positional else {dict})
        self.text = f"a `{title}` object"

    def keyed(self, values: Iterable[Any]) -> list[Any]:
        """The values as dicts, whichever way they were written."""
        return [value if type(value) is dict else dict(zip(self.members, value, strict=True)) for value in values]

    def _accepts(self, values: list[Any]) -> bool:
        try:
            if list in self.types and list in map(type, values):
                values = self.keyed(values)
            for name, member in self.members.items():
                present = values if member.required else [value for value in values if name in value]
                if not member.accepts(list(map(itemgetter(name), present))):
                    return False
        except (KeyError, ValueError):
            return False
        return self.others is ANYTHING or self.others.accepts(list(chain.from_iterable(map(self._others_in, values))))

    def _others_in(self, value: dict[str, Any]) -> Iterable[Any]:
        if not self.members.keys().isdisjoint(value.keys()):
            value = value.copy()
            for name in self.members:
                value.pop(name, None)
        return value.values()

    def child(self, value: object, key: Key) -> Shape:
        return self.members.get(key, self.others) if isinstance(key, str) else ANYTHING

    def _complaint(self, value: object) -> str:
        absent = [n for n, member in self.members.items() if member.required and type(value) is dict and n not in value]
        return f"lacks the key {absent[0]!r}" if absent else super()._complaint(value)

    def draw(self, draw: Draw) -> dict[str, Any]:
        present = [member for member in self.members.values() if member.required or draw.boolean()]
        value = {member.name: draw.member(member.name, partial(member.draw, draw)) for member in present}
        keys = [] if self.others is ANYTHING else draw.names(draw.count(least=self.usual_least(draw)))
        others = [key for key in keys if key not in self.members]
        return value | {key: draw.member(OTHERS, partial(self.others.draw, draw)) for key in others}

    def usual_least(self, draw: Draw) -> int:
        """A table of records is seldom empty."""
        return int(isinstance(self.others, Object) and draw.integer(0, 7) < 7)

    def objects(self) -> list[Object]:
        return [self]

    def record_type(self) -> RecordType:
        def declared(name: str, key: str, shape: Shape, required: bool) -> Member:
            cells = {"Key": key, "Value": shape.text, "Required": "yes" if required else "no"}
            holds = tuple(inner.title for inner in shape.objects())
            return Member(name, shape.docs or "Ignored by readers, and kept.", cells, holds)

        members = [declared(name, f"`{name}`", shape, shape.required) for name, shape in self.members.items()]
        text = "A JSON object."
        if list in self.types:
            text += " An array of these values in order is accepted too."
        return RecordType(self.title, text, [*members, declared(OTHERS, "any other", self.others, False)])


class Either(Shape):
    """One of several shapes, told apart by their JSON types."""

    def __init__(self, *options: Shape) -> None:
        self.options = options
        self.types = frozenset().union(*(option.types for option in options))
        self.text = ", or ".join(option.text for option in options)

    def _option(self, value: object) -> Shape:
        return next((option for option in self.options if type(value) in option.types), ANYTHING)

    def _accepts(self, values: list[Any]) -> bool:
        return all(option.accepts([v for v in values if type(v) in option.types]) for option in self.options)

    def child(self, value: object, key: Key) -> Shape:
        return self._option(value).child(value, key)

    def _complaint(self, value: object) -> str:
        return self._option(value)._complaint(value) if type(value) in self.types else super()._complaint(value)

    def draw(self, draw: Draw) -> object:
        return draw.choice(self.options).draw(draw)

    def objects(self) -> list[Object]:
        return [inner for option in self.options for inner in option.objects()]
