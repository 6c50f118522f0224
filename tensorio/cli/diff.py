"""Tell whether two models hold the same weights, whatever their names, layout and precision. Exits with 1 if not.

examples:
  tensorio diff model.safetensors model.onnx
  tensorio diff before.param after.param --atol 1e-6 --json
"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

import tensorio
from tensorio.cli import common
from tensorio.errors import printable
from tensorio.layout import Transform


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("a", type=common.source, help="a file, a folder with one model, or - for standard input")
    parser.add_argument("b", type=common.source, help="the same")
    parser.add_argument("--atol", type=float, default=0.0, help="allow this much error besides the formats' precision")
    parser.add_argument("--all", action="store_true", help="also list the matches of the same name and shape")
    parser.add_argument("--weights-a", metavar="FILE", help="ncnn: the .bin, if it is not named like the .param")
    parser.add_argument("--weights-b", metavar="FILE", help="ncnn: the .bin, if it is not named like the .param")
    common.add_open_options(parser)
    common.add_json(parser)


def run(args: Namespace) -> int:
    first = tensorio.open(args.a, weights=args.weights_a, **common.open_options(args))
    second = tensorio.open(args.b, weights=args.weights_b, **common.open_options(args))
    result = tensorio.diff(first, second, atol=args.atol)
    if args.json:
        common.print_json({"same": result.same, **result._asdict()})
        return 0 if result.same else 1
    shown = [m for m in result.matches if args.all or m.a != m.b or m.transform != Transform()]
    for heading, items in (("transform", shown), ("unexplained", result.unexplained)):
        rows = [[_name(a), _name(b), str(how), "" if error is None else f"{error:.3g}"] for a, b, how, error in items]
        if rows:
            common.print_table(["first", "second", heading, "error"], rows, right=["error"])
            print()
    worst = max((match.error for match in result.matches), default=0)
    within = f" (largest error {worst:.3g})" if worst else ""
    print(f"{len(result.matches):,} matched{within}, {len(result.unexplained):,} unexplained")
    return 0 if result.same else 1


def _name(name: str | None) -> str:
    return "-" if name is None else printable(name)
