"""What a page is about: the schemas, and what their module states of them."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

import construct
from construct import Construct

from tensorio import schemas
from tensorio.adapter import registry
from tensorio.compiler import walk
from tensorio.schemas import fields

_STOCK = {id(value) for value in vars(construct).values()}
"""construct's own fields, such as `Int32ul`. An alias of one is no name for all its uses."""


class Documented(NamedTuple):
    title: str
    text: str
    files: Mapping[str, fields.Schema]
    """The top-level schemas by title."""
    names: Mapping[int, str]
    """What the parts of the schemas are called, by their `id`."""
    tables: Sequence[fields.Table] = ()
    limits: Sequence[fields.Limit] = ()
    format: str | None = None
    """The format whose models the example is drawn from."""


def page_names() -> list[str]:
    """What has a page by name: every format, and the schemas that belong to none."""
    return sorted({*registry.names(), *(name for name, module in _built_in().items() if _files_of(module))})


def of(what: fields.Schema | ModuleType | str, variables: Mapping[str, object]) -> Documented:
    """The subject of a page. `variables` are those among which a bare schema's name and module may be found."""
    if isinstance(what, str) and ":" in what:
        if isinstance(named := registry.load(what), Construct):  # which imports the module
            return _of_schema(named, import_module(what.partition(":")[0]), {})
        what = named.name
    if isinstance(what, str):
        module = getattr(schemas, what) if what in dir(schemas) else None
        if module and _files_of(module):
            return _of_module(module, what if what in registry.built_in() else None)
        format = registry.get(what)
        return _of_schema(format.schema, _home(format.schema, _modules_around(type(format))), {}, what)
    if isinstance(what, ModuleType) and _files_of(what):
        return _of_module(what, _format_of(what, _files_of(what).values()))
    if not isinstance(what, construct.Construct):
        raise TypeError(f"a page is made from a construct schema, its module or a format's name, not {what!r:.60}")
    plugins = [type(format) for format in _plugins() if format.schema is what]
    near = [value for value in variables.values() if isinstance(value, ModuleType)]
    near += [module for plugin in plugins for module in _modules_around(plugin)]
    return _of_schema(what, _home(what, _built_in().values()) or _home(what, near), variables)


def _of_module(module: ModuleType, format: str | None) -> Documented:
    title, text = _head(module)
    files, stated = _files_of(module), vars(module)
    tables = [value for _, value in _variables(module) if isinstance(value, fields.Table)]
    tables += stated["tables"]() if "tables" in stated else ()
    # A built-in schema may use the parts of another, as an archive of arrays does.
    names = _names(_variables(module))
    for home, other in _built_in().items() if _is_built_in(module) else ():
        names = {key: f"{home}.{name}" for key, name in _names(_variables(other)).items()} | names
    limits = [*stated.get("LIMITS", ()), *_limits_of_fields(files.values())]
    title = title or format or module.__name__
    return Documented(title, text, files, names, tables, list(dict.fromkeys(limits)), format)


def _of_schema(
    schema: fields.Schema, module: ModuleType | None, variables: Mapping[str, object], format: str | None = None
) -> Documented:
    tops = [*_files_of(module).values(), *filter(None, [vars(module).get("File")])] if module else []
    format = format or _format_of(module, [schema] if all(top is not schema for top in tops) else tops)
    if module and any(top is schema for top in tops):
        return _of_module(module, format)
    names = _names(_variables(module) if module else variables.items())
    name = names.get(id(schema)) or schema.name or "Schema"
    # The docstring of a module with a whole file in it is about that file, not about one of its parts.
    title, text = _head(module) if module and not tops else ("", "")
    text = "\n\n".join(filter(None, [text, inspect.cleandoc(schema.docs)]))
    limits = [*(vars(module).get("LIMITS", ()) if module and not tops else ()), *_limits_of_fields([schema])]
    return Documented(title or format or name, text, {name: schema}, names, (), list(dict.fromkeys(limits)), format)


def _head(module: ModuleType) -> tuple[str, str]:
    title, _, text = inspect.cleandoc(module.__doc__ or "").partition("\n")
    return title.strip("#. "), text.strip()


def _files_of(module: ModuleType) -> Mapping[str, fields.Schema]:
    """A module states `FILES`, unless its only file is `File`."""
    stated = vars(module)
    files: Mapping[str, fields.Schema] = stated.get("FILES") or ({"File": stated["File"]} if "File" in stated else {})
    return files


def _limits_of_fields(files: Iterable[fields.Schema]) -> Iterator[fields.Limit]:
    for schema in files:
        for field in walk.descendants(schema):
            if isinstance(field, fields.Field):
                yield from field.limits()
            elif isinstance(field, fields.Counted):
                yield fields.Limit(fields.MAX_COUNT, "The most items in one list, unless its field says otherwise.")
            elif isinstance(field, fields.Repeat) and field.limit == fields.MAX_REPEATS:
                yield fields.Limit(field.limit, "The most records in a list that states no count.")


# Names


def _variables(module: ModuleType) -> Iterator[tuple[str, object]]:
    """Those of a module, and then, if it is a package, those of its modules."""
    yield from list(vars(module).items())
    for part in _parts(module):
        yield from _variables(part)


def _parts(package: ModuleType) -> list[ModuleType]:
    modules = (value for _, value in sorted(vars(package).items()) if isinstance(value, ModuleType))
    return [module for module in modules if module.__name__.startswith(f"{package.__name__}.")]


def _names(variables: Iterable[tuple[str, object]]) -> dict[int, str]:
    names: dict[int, str] = {}
    for name, value in variables:
        if isinstance(value, construct.Construct) and id(value) not in _STOCK and not name.startswith("_"):
            names.setdefault(id(value), name)
    return names


# Modules and formats


def _built_in() -> dict[str, ModuleType]:
    return {name: getattr(schemas, name) for name in dir(schemas)}


def _is_built_in(module: ModuleType) -> bool:
    return module.__name__.rpartition(".")[0] == schemas.__name__


def _plugins() -> list[registry.AnyFormat]:
    return [registry.get(name) for name in registry.names() if name not in registry.built_in()]


def _modules_around(plugin: type) -> list[ModuleType]:
    """Where a plugin's schema may be written: beside its class, in a module that it imports, or in its package."""
    module = inspect.getmodule(plugin)
    if module is None:
        return []
    siblings = _parts(import_module(module.__package__)) if module.__package__ else []
    return [module, *(value for value in vars(module).values() if isinstance(value, ModuleType)), *siblings]


def _home(schema: fields.Schema, modules: Iterable[ModuleType]) -> ModuleType | None:
    """Of the modules that have the schema, the one that has most of its parts: the others only import it."""
    parts = set(map(id, walk.descendants(schema))) - _STOCK
    holders = [module for module in modules if any(value is schema for value in vars(module).values())]
    return max(holders, key=lambda module: len(parts.intersection(map(id, vars(module).values()))), default=None)


def _format_of(module: ModuleType | None, files: Iterable[fields.Schema]) -> str | None:
    """The format that has one of these schemas for its entry."""
    name = module.__name__.rpartition(".")[2] if module and _is_built_in(module) else ""
    formats = [registry.get(name)] if name in registry.built_in() else _plugins()
    return next((format.name for format in formats if any(format.schema is file for file in files)), None)
