"""Where a schema comes from: the module that gives its page a head, names, tables and limits."""

from __future__ import annotations

import ast
import inspect
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from types import ModuleType
from typing import Any

import construct

from tensorio import schemas
from tensorio.adapter import registry
from tensorio.compiler import walk
from tensorio.schemas import fields


def page_names() -> list[str]:
    """What has a page by name: every format, and the schemas that belong to none."""
    others = {*vars(schemas)["__all__"]}.difference(registry.names())
    return sorted([*registry.names(), *(name for name in others if hasattr(getattr(schemas, name), "File"))])


class Origin:
    """A schema or a format's name, and what surrounds it."""

    def __init__(self, subject: Any) -> None:
        self.format: str | None = None
        """The format whose page this is."""
        if isinstance(subject, str):
            if ":" in subject:
                subject = registry.load_schema(subject)
            elif subject not in registry.names() and subject in page_names():
                subject = getattr(schemas, subject).File
            else:
                self.format, subject = subject, registry.get(subject).schema
        if not isinstance(subject, construct.Construct):
            raise TypeError(f"a page is made from a construct schema or a format's name, not {subject!r:.60}")
        home = _home(subject)
        members = vars(home) if home else {}
        self.modules = [
            module
            for name, module in sorted(sys.modules.items())
            if home and f"{name}.".startswith(f"{home.__name__}.")
        ]
        self.names = {
            id(value): name
            for name, value in reversed(list(self._public()))
            if isinstance(value, construct.Construct) and not _is_stock(value)
        }
        name = self.names.get(id(subject), subject.name or "Schema")
        self.files: dict[str, Any] = {name: subject}
        """The top-level schemas by title."""
        tops = [*members.get("FILES", {}).values(), *filter(None, [members.get("File")])]
        self.is_whole = bool(self.format) or any(top is subject for top in tops)
        """Whether the page is about the module, not about one of its parts."""
        if self.is_whole:
            self.files = members.get("FILES", self.files)
            self.format = self.format or _format_of(tops, home)
        docs = inspect.cleandoc((home.__doc__ if home and (self.is_whole or not tops) else "") or "")
        title, _, text = docs.partition("\n")
        self.title = title.strip("#. ") if title else self.format or name
        self.text = "\n\n".join(filter(None, [text.strip(), inspect.cleandoc(subject.docs)]))

    def _public(self) -> Iterator[tuple[str, Any]]:
        return (item for module in self.modules for item in list(vars(module).items()) if item[0][0] != "_")

    def tables(self) -> list[fields.Table]:
        """The module's own tables."""
        if not self.is_whole:
            return []
        values = {id(value): (name, value) for name, value in self._public()}.values()
        made = [table for name, value in values if name == "tables" and callable(value) for table in value()]
        return [*(value for _, value in values if isinstance(value, fields.Table)), *made]

    def limits(self) -> list[tuple[str, int, str]]:
        """Each `MAX_` constant in the modules of the schema and of its leaves, with its docstring."""
        used = [field for schema in self.files.values() for field in walk.descendants(schema)]
        leaves = _modules_of(type(field) for field in used if isinstance(field, fields.Field))
        helpers = _modules_of(value for module in leaves for value in vars(module).values())
        modules = [*self.modules, *(module for module in [*leaves, *helpers] if module not in (fields, fields.control))]
        values = {name: value for module in modules for name, value in vars(module).items() if name.startswith("MAX_")}
        if any(isinstance(field, fields.Counted | fields.Repeat) for field in used):
            values["MAX_COUNT"] = fields.MAX_COUNT
        docs = dict(doc for module in [fields.control, *modules] for doc in _attribute_docs(module))
        return [(name, n, docs.get(name, "")) for name, n in values.items() if self.is_whole and isinstance(n, int)]


def _modules_of(values: Iterable[Any]) -> list[ModuleType]:
    """The modules of `schemas` that define these values."""
    found = {inspect.getmodule(value) for value in values if callable(value) or isinstance(value, ModuleType)}
    shared = [module for module in found if module and module.__name__.startswith(f"{schemas.__name__}.")]
    return sorted(shared, key=lambda module: module.__name__)


def _is_stock(field: Any) -> bool:
    return any(field is value for value in vars(construct).values())


def _home(schema: Any) -> ModuleType | None:
    """Of the modules that hold the schema, the one that holds most of its parts, or the package that exports it."""
    parts = {id(field) for field in walk.descendants(schema) if not _is_stock(field)}
    holders = {
        name: len(held)
        for name, module in list(sys.modules.items())
        if isinstance(module, ModuleType) and id(schema) in (held := parts.intersection(map(id, vars(module).values())))
    }
    name = max(holders, key=lambda name: (holders[name], name != "__main__"), default="")
    while (package := name.rpartition(".")[0]) in holders:
        name = package
    return sys.modules.get(name)


def _format_of(tops: list[Any], home: ModuleType | None) -> str | None:
    package, _, name = (home.__name__ if home else "").rpartition(".")
    if package == schemas.__name__:
        return name if name in registry.built_in() else None
    added = registry.names()[len(registry.built_in()) :]
    return next((name for name in added if any(registry.get(name).schema is top for top in tops)), None)


def _attribute_docs(module: ModuleType) -> Iterator[tuple[str, str]]:
    with suppress(OSError, TypeError):  # a module without source
        for first, second in pairwise(ast.parse(inspect.getsource(module)).body):
            match first, second:
                case ast.Assign(targets=[ast.Name(id=name)]), ast.Expr(value=ast.Constant(value=str(docs))):
                    yield name, " ".join(docs.split())
