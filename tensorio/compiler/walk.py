"""The one way that the compiler, the tracer, the fuzzer and the docs look inside a construct schema."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, Generic, TypeVar

from construct import Construct, Renamed
from construct.expr import Path

from tensorio.schemas import fields

Result = TypeVar("Result")
Rule = TypeVar("Rule", bound=Callable[..., object])
S = TypeVar("S", bound=fields.Schema)


class Transparent(fields.Wrapper):
    """A wrapper that gives what its `subcon` gives, however it does so. Every tool looks through it."""


class Rules(Generic[Result]):
    """What a tool does with each construct class. A rule's signature names the classes that it is registered for."""

    def __init__(self) -> None:
        self.by_class: dict[type, Callable[..., Result]] = {}

    def register(self, *classes: type) -> Callable[[Rule], Rule]:
        """A decorator that makes a function the rule of these classes."""

        def add(rule: Rule) -> Rule:
            self.by_class.update(dict.fromkeys(classes, rule))  # type: ignore[arg-type]
            return rule

        return add

    def of(self, field: fields.Schema) -> Callable[..., Result] | None:
        cls = nearest(field, self.by_class)
        return None if cls is None else self.by_class[cls]


def nearest(field: fields.Schema, classes: Container[type]) -> type | None:
    """The field's nearest class among these, unless a subclass on the way parses or builds its own way."""
    for cls in (Transparent if isinstance(field, Transparent) else type(field)).__mro__:
        if cls in classes:
            return cls
        if not vars(cls).keys().isdisjoint(("_parse", "_parsereport", "_build")):
            break
    return None


def unnamed(field: fields.Schema) -> fields.Schema:
    """The field without its name and docs."""
    while type(field) is Renamed:
        field = field.subcon
    return field


def member_name(parent: fields.Schema, member: fields.Schema) -> str:
    """A member's step in a field path: none for one without a name, or one that stands for a whole `FocusedSeq`."""
    focus = vars(parent).get("parsebuildfrom")
    return "" if isinstance(focus, str) and member.name == focus else member.name or ""


def _links(field: fields.Schema) -> Iterator[tuple[str, object]]:
    return ((attribute, value) for attribute, value in vars(field).items() if not attribute.startswith("_"))


def children(field: fields.Schema) -> Iterator[fields.Schema]:
    """The constructs directly inside a field. Those behind a `subconfunc` (recursion) are not among them."""
    for _, value in _links(field):
        values = value.values() if type(value) is dict else value if type(value) is list else [value]
        yield from (child for child in values if isinstance(child, Construct))


def descendants(
    schema: fields.Schema, inside: Callable[[fields.Schema], Iterable[fields.Schema]] = children
) -> Iterator[fields.Schema]:
    """Every construct of a schema once, parents first, through recursion too. `inside` gives the children to visit."""
    seen: dict[object, object] = {}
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


def rewritten(field: S, change: Callable[[str, fields.Schema], fields.Schema]) -> S:
    """A shallow copy of a field in which each child is `change(attribute, child)`."""

    def changed(attribute: str, value: object) -> object:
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


def private(expression: object, name: str) -> Any:
    """A name-mangled attribute of one of construct's expression classes."""
    return vars(expression)[f"_{type(expression).__name__}__{name}"]


def path_keys(path: Path[object]) -> list[str]:
    """`["_", "header", "count"]` for `this._.header.count`."""
    parent = private(path, "parent")
    return [] if parent is None else [*path_keys(parent), private(path, "field")]
