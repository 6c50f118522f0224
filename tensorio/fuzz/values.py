"""`SchemaDrawing`: the whole of `fields.Draw`, which formats and fields are given."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorio.compiler import top_context
from tensorio.fuzz import rules
from tensorio.fuzz.choices import Drawing
from tensorio.fuzz.generation import Generation
from tensorio.fuzz.overrides import checked
from tensorio.fuzz.site import Site
from tensorio.fuzz.solver import settled
from tensorio.schemas import fields


class SchemaDrawing(Drawing):
    def value(self, schema: fields.Schema, overrides: Mapping[str, object] | None = None, **params: object) -> Any:
        given = {checked(schema, path): value for path, value in (overrides or {}).items()}
        generation = Generation(self, schema, given, rules.rule_for)
        outer, self.schema = self.schema, schema
        try:
            with self.at("", {}):
                return settled(generation.named(schema, Site(top_context(params, parsing=True)), ""))
        finally:
            self.schema = outer
