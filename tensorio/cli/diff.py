"""Tell whether two models hold the same weights, whatever an exporter did to them. Exits with 1 if not.

examples:
  tensorio diff model.safetensors model.onnx
  tensorio diff last.ckpt model.param --select state_dict --subset
  tensorio diff before.param after.param --atol 1e-6 --json
"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

import tensorio
from tensorio.cli import common, options
from tensorio.errors import printable
from tensorio.model import counted

if TYPE_CHECKING:
    from tensorio.ops.diffing import Difference, Match, Unexplained


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("a", type=common.source, help="a file, a folder with one model, or - for standard input")
    parser.add_argument("b", type=common.source, help="the same")
    parser.add_argument("--subset", action="store_true", help="let the first hold more than the second")
    options.add_select(parser)
    options.add_patterns(parser)
    parser.add_argument("--atol", type=float, default=0.0, help="allow this much error besides the formats' precision")
    parser.add_argument("--all", action="store_true", help="also list plain copies, and what was set aside")
    parser.add_argument("--weights-a", metavar="FILE", help="ncnn: the .bin, if it is not named like the .param")
    parser.add_argument("--weights-b", metavar="FILE", help="ncnn: the .bin, if it is not named like the .param")
    common.add_open_options(parser)
    common.add_json(parser)


def run(args: Namespace) -> int:
    with ExitStack() as stack:
        first = stack.enter_context(tensorio.open(args.a, weights=args.weights_a, **common.open_options(args)))
        second = stack.enter_context(tensorio.open(args.b, weights=args.weights_b, **common.open_options(args)))
        choice = {"select": args.select, "include": args.include, "exclude": args.exclude}
        result = tensorio.diff(first, second, atol=args.atol, subset=args.subset, **choice)
    result.matches.sort(key=_worst_first)
    result.unexplained.sort(key=_worst_first)
    if args.json:
        common.print_json({"same": result.same, **result._asdict()})
    else:
        _print(result, args.all)
    return 0 if result.same else 1


def _worst_first(item: Match | Unexplained) -> float:
    return 1.0 if item.relative is None else -item.relative


def _print(result: Difference, everything: bool) -> None:
    shown = [match for match in result.matches if everything or match.a != match.b or match.recipe != "none"]
    _table("recipe", [(m.a, m.b, m.error, m.relative, m.recipe) for m in shown])
    _table("set aside", [(item.a, item.b, None, None, item.reason) for item in result.set_aside if everything])
    _table("unexplained", [(u.a, u.b, u.error, u.relative, u.reason) for u in result.unexplained])
    largest = max((match.error for match in result.matches), default=0)
    within = f" (largest error {largest:.3g})" if largest else ""
    aside = f", {len(result.set_aside):,} set aside" if result.set_aside else ""
    if scaled := sum("constant factor" in match.recipe for match in result.matches):
        print(f"{counted(scaled, 'tensor')} matched only up to a constant factor")
    if largest:
        print(f"worst match: {printable(result.matches[0].b)}, relative error {result.matches[0].relative:.3g}")
    print(f"{len(result.matches):,} matched{within}, {len(result.unexplained):,} unexplained{aside}")


def _table(heading: str, items: Sequence[tuple[str | None, str | None, float | None, float | None, str]]) -> None:
    rows = [[_name(a), _name(b), _number(error), _number(share), printable(text)] for a, b, error, share, text in items]
    if rows:
        common.print_table(["first", "second", "error", "relative", heading], rows, right=["error", "relative"])
        print()


def _name(name: str | None) -> str:
    return "-" if name is None else printable(name)


def _number(number: float | None) -> str:
    return "" if number is None else f"{number:.3g}"
