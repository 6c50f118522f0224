"""List a model's metadata and tensors.

examples:
  tensorio inspect model.nn
  tensorio inspect model.safetensors --json
"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import tensorio
from tensorio import summary
from tensorio.cli import common
from tensorio.errors import printable

_SHOWN_ITEMS = 8
_SHOWN_CHARACTERS = 160


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=common.source, help="a file, a folder with one model, or - for standard input")
    parser.add_argument("--format", help="the model's format, if it is not recognised")
    parser.add_argument("--header-only", action="store_true", help="work even if the weights are missing or cut short")
    common.add_open_options(parser)
    common.add_json(parser)


def run(args: Namespace) -> int:
    model = tensorio.open(args.model, format=args.format, header_only=args.header_only, **common.open_options(args))
    tensors = model.tensors.values()
    if args.json:
        records = [summary.record(tensor) for tensor in tensors]
        common.print_json(
            {"format": model.format, "files": model.files, "metadata": model.metadata, "tensors": records}
        )
        return 0
    print(f"{printable(model.files[0])}: {model.format}, {summary.totals(model)}")
    facts = [*([("files", model.files)] if len(model.files) > 1 else []), *model.metadata.items()]
    lines = [(printable(str(key)), printable(text)) for key, value in facts if (text := _brief(value))]
    width = min(48, max((len(key) for key, _ in lines), default=0))
    for key, text in lines:
        print(f"  {key:<{width}}  {text[:_SHOWN_CHARACTERS]}{'...' * (len(text) > _SHOWN_CHARACTERS)}")
    if tensors:
        print()
        common.print_table(summary.COLUMNS, [summary.row(tensor) for tensor in tensors], right=["size"])
    return 0


def _brief(value: Any, nested: bool = False) -> str:
    """A value on one line, with long lists cut."""
    if isinstance(value, Mapping):
        if "name" in value:
            return " ".join(_brief(item, True) for item in value.values() if item is not None)
        items = [f"{key}={_brief(item, True)}" for key, item in islice(value.items(), _SHOWN_ITEMS)]
    elif not isinstance(value, str | bytes) and (isinstance(value, Sequence) or getattr(value, "ndim", False)):
        items = [_brief(item, True) for item in value[:_SHOWN_ITEMS]]
    else:
        return "" if value is None and not nested else str(common.jsonable(value))
    text = ", ".join(items) + f", ... ({len(value):,} in all)" * (len(value) > _SHOWN_ITEMS)
    return f"[{text}]" if nested else text
