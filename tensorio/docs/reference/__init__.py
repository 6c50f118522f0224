"""Reference pages, made from the schemas that parse the files."""

from __future__ import annotations

import sys
from types import ModuleType

from tensorio.schemas import fields


def render(schema: fields.Schema | ModuleType | str, *, html: bool = False) -> str:
    """The reference page of a construct schema, as Markdown or as one self-contained HTML file.

    In place of a schema, give a format's name, `module:name`, or a module that states `FILES`. The page's head is the
    docstring of the schema's module, and its structures have the names that they have there.
    """
    # Only now, so that `explain` starts without the fuzzer, which makes a page's example.
    from tensorio.docs.reference import as_html, page, subject

    caller = sys._getframe(1)  # a schema knows neither its name nor its module, but the caller's variables do
    made = page.Page(subject.of(schema, {**caller.f_globals, **caller.f_locals}))
    return as_html.document(made) if html else made.markdown()
