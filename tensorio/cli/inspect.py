"""List a model's metadata and tensors.

examples:
  tensorio inspect model.nn
  tensorio inspect model.safetensors --stats --json
"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import tensorio
from tensorio.cli import common, options
from tensorio.errors import printable
from tensorio.model import COLUMNS, cells, totals
from tensorio.ops import summary

_FIGURES = ("min", "max", "mean", "std")
_SHOWN_ITEMS = 8
_SHOWN_CHARACTERS = 160


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=common.source, help="a file, a folder with one model, or - for standard input")
    parser.add_argument("--format", help="the model's format, if it is not recognised")
    depth = parser.add_mutually_exclusive_group()
    depth.add_argument("--header-only", action="store_true", help="work even if the weights are missing or cut short")
    depth.add_argument("--stats", action="store_true", help="add the min, max, mean and deviation of the finite values")
    options.add_format_options(parser, "ReadOptions")
    common.add_open_options(parser)
    common.add_json(parser)


def run(args: Namespace) -> int:
    given = {"format": args.format, **options.format_options(args), **common.open_options(args)}
    model = tensorio.open(args.model, header_only=args.header_only, **given)
    tensors = model.tensors.values()
    figures = _figures(list(tensors)) if args.stats else [{}] * len(tensors)
    if args.json:
        records = [summary.record(tensor) | more for tensor, more in zip(tensors, figures, strict=True)]
        common.print_json(
            {"format": model.format, "files": model.files, "metadata": model.metadata, "tensors": records}
        )
        return 0
    print(f"{printable(model.files[0])}: {model.format}, {totals(model.tensors)}")
    facts = [*([("files", model.files)] if len(model.files) > 1 else []), *model.metadata.items()]
    lines = [(printable(str(key)), printable(text)) for key, value in facts if (text := _brief(value))]
    width = min(48, max((len(key) for key, _ in lines), default=0))
    for key, text in lines:
        shown = text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "..."
        print(f"  {key:<{width}}  {shown}")
    if tensors:
        print()
        rows = [
            cells(tensor) + ["-" if figure is None else f"{figure:.4g}" for figure in more.values()]
            for tensor, more in zip(tensors, figures, strict=True)
        ]
        common.print_table([*COLUMNS, *figures[0]], rows, right=["size", *_FIGURES])
    return 0


def _figures(tensors: list[tensorio.Tensor]) -> list[dict[str, float | None]]:
    from tensorio.ops.stats import Stats, statistics

    by_name = statistics(tensors)
    found = [by_name.get(tensor.name, Stats()) for tensor in tensors]
    return [{name: getattr(stats, name) if stats.finite else None for name in _FIGURES} for stats in found]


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
    if len(value) > _SHOWN_ITEMS:
        items.append(f"... ({len(value):,} in all)")
    text = ", ".join(items)
    return f"[{text}]" if nested else text
