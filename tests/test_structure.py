"""The shape of the source, as docs/architecture.md states it."""

import ast
from graphlib import TopologicalSorter

from tests.support import ROOT


def modules():
    for package, folder in (("tensorio", "tensorio"), ("tensorio.schemas", "schemas")):
        for path in (ROOT / folder).rglob("*.py"):
            steps = path.relative_to(ROOT / folder).with_suffix("").parts
            yield ".".join([package, *steps]).removesuffix(".__init__"), path


def imported(node, package):
    """The names that some code imports, in functions and under `TYPE_CHECKING` too."""
    if isinstance(node, ast.Import):
        yield from ((alias.name, "") for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        above = package.rsplit(".", node.level - 1)[0] if node.level else ""
        yield from ((".".join(filter(None, [above, node.module])), alias.name) for alias in node.names)
    for child in ast.iter_child_nodes(node):
        yield from imported(child, package)


def test_no_modules_import_each_other():
    paths, graph = dict(modules()), {}
    for name, path in paths.items():
        package = name if path.name == "__init__.py" else name.rpartition(".")[0]
        found = imported(ast.parse(path.read_text("utf-8")), package)
        targets = {f"{module}.{member}" if f"{module}.{member}" in paths else module for module, member in found}
        graph[name] = (targets & paths.keys()) - {name}
    assert len(list(TopologicalSorter(graph).static_order())) == len(paths)  # which raises for a cycle
