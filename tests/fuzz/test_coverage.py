"""Generated models reach every branch of every schema, and every member that a dialect declares."""

import re

import construct
import pytest

import tensorio
from tensorio import fuzz, schemas
from tensorio.adapter import registry
from tensorio.compiler import walk
from tensorio.compiler.trace import trace
from tensorio.fuzz.damage import pattern_of
from tensorio.schemas import dialects, fields

_MOST_MODELS = 1000


def branches_of(field):
    if isinstance(field, construct.IfThenElse):
        found = [field.thensubcon, field.elsesubcon]
    elif isinstance(field, construct.Switch):
        found = field.cases.values()
    else:
        lists = fields.Trailing, fields.Counted, fields.Repeat, fields.Each, construct.Array
        found = [field.subcon] if isinstance(field, lists) else []
    return [
        branch
        for branch in found
        if walk.unnamed(branch) is not construct.Error and not isinstance(branch, fields.Require)
    ]


class Wanted:
    """What the schemas that have been read so far declare, less what has come up."""

    def __init__(self):
        self.open, self.schemas, self.records = {}, set(), {}

    def declare(self, schema):
        for field in () if schema in self.schemas else walk.descendants(schema):
            if field in self.schemas:
                continue
            self.schemas.add(field)
            for branch in branches_of(field):
                selector = vars(field).get("condfunc", vars(field).get("keyfunc", type(field).__name__))
                keys = [key for key, case in vars(field).get("cases", {}).items() if case is branch]
                self.open[field, branch] = f"{selector} {keys or ''}: {branch}"
            if isinstance(field, dialects.Dialect):
                self.records[field] = {record.title: record for record in field.record_types()}
                for title, record in self.records[field].items():
                    # `*` without a shape of its own stands for keys that no one has declared.
                    members = [m.name for m in record.members if m.name != "*" or m.holds]
                    self.open.update({(field, title, name): f"{title}.{name}" for name in members})

    def reach(self, root, data):
        for node in root.walk():
            for outer, inner in zip(node.constructs, node.constructs[1:], strict=False):
                self.open.pop((outer, inner), None)
            for child in node.children if node.constructs else ():
                self.open.pop((node.constructs[-1], *child.constructs[:1]), None)
            if node.inner and node.inner.field in self.records:
                for path in {re.sub(r"\[\d+\]", "", span.path[len(node.path) :]) for span in node.spans(data)}:
                    self.follow(node.inner.field, pattern_of(path).split("."))

    def follow(self, dialect, steps):
        records = self.records[dialect]
        held = {title for record in records.values() for member in record.members for title in member.holds}
        titles = {next(iter(records)), *(records.keys() - held)}
        for step in steps:
            members = [(title, member) for title in titles for member in records[title].members]
            found = [pair for pair in members if pair[1].name == step] or [p for p in members if p[1].name == "*"]
            for title, member in found:
                self.open.pop((dialect, title, member.name), None)
            titles = {title for _, member in found for title in member.holds} if found else titles


@pytest.mark.parametrize("format", registry.built_in())
def test_every_declared_member_and_branch_appears(format):
    wanted = Wanted()
    if format != "npz":  # whose models must reach all of ZIP, for every format that uses it
        wanted.schemas.update(field for file in schemas.zip.FILES.values() for field in walk.descendants(file))
    for seed in range(_MOST_MODELS):
        with tensorio.open(fuzz.example(format, seed, unusual=seed % 4 > 0).files, format=format) as model:
            reader = model.binding.parsed.reader
            for reading in reader.readings:
                wanted.declare(reading.schema)
                data = reading.data(reader.source)
                wanted.reach(trace(reading.schema, data, **reading.params), data)
        if seed >= 40 and not wanted.open:  # by then every kind of file has been met
            break
    assert not wanted.open, "\n".join(sorted(wanted.open.values()))
