"""List a model's metadata and tensors.

examples:
  tensorio inspect model.nn
  tensorio inspect model.safetensors --stats --json
  tensorio inspect model.onnx --sort size --include '*attention*'
  tensorio inspect model.tflite --layers
"""

from __future__ import annotations

import re
import textwrap
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import islice, starmap
from typing import Any

import tensorio
from tensorio.adapter import checksums
from tensorio.adapter.format import Operator
from tensorio.adapter.names import selected
from tensorio.cli import common, options
from tensorio.errors import printable
from tensorio.model import COLUMNS, Model, cells, totals
from tensorio.tensor import Tensor

_FIGURES = ("min", "max", "mean", "std")
_LAYER_KEYS = ("name", "type", "inputs", "outputs", "weights", "numbers", "module")
_SHOWN_ITEMS = 8
_SHOWN_CHARACTERS = 160
_SHOWN_NAMES = 1000


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=common.source, help="a file, a folder with one model, or - for standard input")
    parser.add_argument("--format", help="the model's format, if it is not recognised")
    depth = parser.add_mutually_exclusive_group()
    depth.add_argument("--header-only", action="store_true", help="work even if the weights are missing or cut short")
    depth.add_argument("--stats", action="store_true", help="add the min, max, mean and deviation of the finite values")
    options.add_format_options(parser, "ReadOptions")
    parser.add_argument(
        "--sort", choices=["size", "name"], help="order the tensors, and add each one's share of the size"
    )
    options.add_patterns(parser)
    parser.add_argument(
        "--layers", action="store_true", help="list the graph's operators, with their inputs and weights"
    )
    common.add_open_options(parser)
    common.add_json(parser)


def run(args: Namespace) -> int:
    given = {"format": args.format, **options.format_options(args), **common.open_options(args)}
    with tensorio.open(args.model, header_only=args.header_only, **given) as model:
        everything = list((model.tensors if args.json else model.current()).values())
        tensors = selected(everything, args.include, args.exclude)
        if args.sort:
            tensors = sorted(tensors, key=_ORDERS[args.sort])
        extras: list[dict[str, float | None]] = [{} for _ in tensors]
        if args.sort:
            total = sum(tensor.nbytes for tensor in everything)
            extras = [{"share": tensor.nbytes / max(total, 1)} for tensor in tensors]
        if args.stats:
            checksums.verify(model.binding.parsed.reader)
            with model.binding.source.scheduled((tensor.payload for tensor in tensors), small_first=False):
                extras = [more | figures for more, figures in zip(extras, _figures(tensors), strict=True)]
        layers = _layers(model, tensors if len(tensors) < len(everything) else None) if args.layers else None
        if args.json:
            records = [_record(tensor) | more for tensor, more in zip(tensors, extras, strict=True)]
            facts = {"format": model.format, "files": model.files, "metadata": model.metadata, **_kind(model)}
            facts["tensors"] = records
            if layers is not None:
                facts["layers"] = [{key: getattr(layer, key) for key in _LAYER_KEYS} for layer in layers]
            common.print_json(facts)
            return 0
        _print_head(model)
        if layers is not None:
            _print_layers(layers, model.current())
        elif tensors:
            print()
            rows = [
                [*cells(tensor), *starmap(_cell, more.items())] for tensor, more in zip(tensors, extras, strict=True)
            ]
            common.print_table([*COLUMNS, *extras[0]], rows, right=["size", "share", *_FIGURES])
    return 0


def _naturally(tensor: Tensor) -> list[tuple[int, str]]:
    """A key by which `layer2` comes before `layer10`. Numbers compare by length first, however long they are."""
    pieces = re.split(r"0*([0-9]+)", tensor.name)
    return [(len(piece) if index % 2 else 0, piece) for index, piece in enumerate(pieces)]


_ORDERS: dict[str, Callable[[Tensor], Any]] = {"size": lambda tensor: -tensor.nbytes, "name": _naturally}


def _record(tensor: Tensor) -> dict[str, object]:
    return {
        "name": tensor.name,
        "dtype": tensor.codec.dtype_name,
        "shape": list(tensor.shape),
        "nbytes": tensor.nbytes,
        "encoding": tensor.encoding,
        "axes": tensor.axes,
        "file": tensor.file,
        "offset": tensor.offset,
        "is_view": tensor.is_view,
    }


def _cell(column: str, figure: float | None) -> str:
    return "-" if figure is None else f"{figure:.1%}" if column == "share" else f"{figure:.4g}"


def _kind(model: Model) -> dict[str, object]:
    """What sort of model it is within its format, and how many weights each scheme of quantization has."""
    format, parsed = model.binding.format, model.binding.parsed
    scaled = format.scales(parsed).values() if parsed.weights_only and not model.header_only else ()
    schemes = Counter("not decodable" if item.refusal else item.scheme or "affine" for item in scaled)
    return {key: fact for key, fact in {"kind": format.kind(parsed), "quantized": dict(schemes)}.items() if fact}


def _print_head(model: Model) -> None:
    print(f"{printable(model.files[0])}: {model.format}, {totals(model.current())}")
    files = [("files", model.files)] if len(model.files) > 1 else []
    facts = [*_kind(model).items(), *files, *model.metadata.items()]
    lines = [(printable(str(key)), _lines(value)) for key, value in facts]
    width = min(48, max((len(key) for key, texts in lines if texts), default=0))
    for key, texts in lines:
        for number, text in enumerate(texts):
            print(f"  {'' if number else key:<{width}}  {text}")


def _lines(value: object) -> list[str]:
    """A value of the metadata, cut to one line. A format gives a tuple of names if the reader must see them all."""
    if isinstance(value, tuple) and len(value) <= _SHOWN_NAMES and all(isinstance(name, str) for name in value):
        return textwrap.wrap(printable(", ".join(value)), _SHOWN_CHARACTERS, break_on_hyphens=False)
    text = printable(_brief(value))
    return [text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "..."] if text else []


def _layers(model: Model, reading: list[Tensor] | None) -> list[Operator]:
    """The graph's operators, or only those `reading` any of some tensors."""
    operators = list(model.binding.format.operators(model.binding.parsed))
    if reading is None:
        return operators
    names = {tensor.name for tensor in reading}
    return [operator for operator in operators if not names.isdisjoint(operator.weights)]


def _print_layers(layers: list[Operator], tensors: Mapping[str, Tensor]) -> None:
    def weight(name: str) -> str:
        return f"{name} {list(tensors[name].shape)}" if name in tensors else name

    print()
    if not layers:
        print("This model states no graph.")
        return
    rows = [
        [layer.name, layer.type, ", ".join(layer.inputs), ", ".join(map(weight, layer.weights))] for layer in layers
    ]
    common.print_table(["name", "type", "inputs", "weights"], [list(map(printable, row)) for row in rows])


def _figures(tensors: list[Tensor]) -> list[dict[str, float | None]]:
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
