"""The one way that the compiler, the tracer, the fuzzer and the docs look inside a construct schema."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from construct import Construct, Renamed
from construct.expr import Path

Rule = TypeVar("Rule")


class Rules(dict[type, Rule]):
    """What a tool does with each construct class."""

    def register(self, *classes: type) -> Callable[[Rule], Rule]:
        """A decorator that makes a function the rule of these classes."""

        def add(rule: Rule) -> Rule:
            self.update(dict.fromkeys(classes, rule))
            return rule

        return add

    def of(self, field: Any) -> Rule | None:
        """The rule of the field's nearest listed class, unless a subclass on the way parses or builds its own way."""
        for cls in type(field).__mro__:
            if cls in self:
                return self[cls]
            if not vars(cls).keys().isdisjoint(("_parse", "_parsereport", "_build")):
                break
        return None


def unnamed(field: Any) -> Any:
    """The field without its name and docs."""
    while type(field) is Renamed:
        field = field.subcon
    return field


def member_name(parent: Any, member: Any) -> str:
    """A member's step in a field path: none for one without a name, or one that stands for a whole `FocusedSeq`."""
    focus = vars(parent).get("parsebuildfrom")
    return "" if isinstance(focus, str) and member.name == focus else member.name or ""


def _links(field: Any) -> Iterator[tuple[str, Any]]:
    return ((attribute, value) for attribute, value in vars(field).items() if not attribute.startswith("_"))


def children(field: Any) -> Iterator[Any]:
    """The constructs directly inside a field. Those behind a `subconfunc` (recursion) are not among them."""
    for _, value in _links(field):
        values = value.values() if type(value) is dict else value if type(value) is list else [value]
        yield from (child for child in values if isinstance(child, Construct))


def descendants(schema: Any, inside: Callable[[Any], Iterable[Any]] = children) -> Iterator[Any]:
    """Every construct of a schema once, parents first, through recursion too. `inside` gives the children to visit."""
    seen: dict[Any, Any] = {}
    pending = [schema]
    while pending:
        field = pending.pop()
        if id(field) not in seen:
            seen[id(field)] = field
            yield field
            pending += reversed(list(inside(field)))
            if (bind := vars(field).get("subconfunc")) and (site := getattr(bind, "__code__", bind)) not in seen:
                seen[site] = bind  # by code, since a function may make a new schema at each call
                pending.append(bind())


def rewritten(field: Any, change: Callable[[str, Any], Any]) -> Any:
    """A shallow copy of a field in which each child is `change(attribute, child)`."""

    def changed(attribute: str, value: Any) -> Any:
        return change(attribute, value) if isinstance(value, Construct) else value

    clone = object.__new__(type(field))
    vars(clone).update(vars(field))
    for attribute, value in _links(field):
        if type(value) is dict:
            value = {key: changed(attribute, child) for key, child in value.items()}
        elif type(value) is list:
            value = [changed(attribute, child) for child in value]
        vars(clone)[attribute] = changed(attribute, value)
    return clone


def private(expression: Any, name: str) -> Any:
    """A name-mangled attribute of one of construct's expression classes."""
    return vars(expression)[f"_{type(expression).__name__}__{name}"]


def path_keys(path: Path[Any]) -> list[Any]:
    """`["_", "header", "count"]` for `this._.header.count`."""
    parent = private(path, "parent")
    return [] if parent is None else [*path_keys(parent), private(path, "field")]
