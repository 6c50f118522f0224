"""Tell whether two models hold the same weights, whatever an exporter did to them. Exits with 1 if not.

examples:
  tensorio diff model.safetensors model.onnx
  tensorio diff last.ckpt model.param --select state_dict --subset
  tensorio diff model.safetensors model.onnx --scaled '*.q_proj.*'
  tensorio diff last.pth model.safetensors --shapes --rename 'module.*=*'
  tensorio diff before.param after.param --atol 1e-6 --json
"""

from __future__ import annotations

import shutil
import textwrap
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, NamedTuple

import tensorio
from tensorio.cli import common, options
from tensorio.errors import printable
from tensorio.model import counted
from tensorio.ops.renaming import prefix_rule, suggestion

if TYPE_CHECKING:
    from tensorio.ops.diffing import Difference, Match, Unexplained

_NUMBERS, _LEAST_TEXT = 24, 24
"""The columns that a row's numbers and gaps take, and the least that are left for its text."""


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("a", type=common.source, help="a file, a folder with one model, or - for standard input")
    parser.add_argument("b", type=common.source, help="the same")
    parser.add_argument("--subset", action="store_true", help="let the first hold more than the second")
    options.add_select(parser)
    options.add_patterns(parser)
    add_scaled(parser)
    parser.add_argument("--shapes", action="store_true", help="compare only names and shapes, as load_state_dict does")
    options.add_adjustments(parser, "the first")
    parser.add_argument("--atol", type=float, default=0.0, help="allow this much error besides the formats' precision")
    parser.add_argument("--all", action="store_true", help="also list plain copies, and what was set aside")
    parser.add_argument("--weights-a", metavar="FILE", help="ncnn: the .bin, if it is not named like the .param")
    parser.add_argument("--weights-b", metavar="FILE", help="ncnn: the .bin, if it is not named like the .param")
    common.add_plugin(parser)
    common.add_open_options(parser)
    common.add_json(parser)


def add_scaled(parser: ArgumentParser) -> None:
    about = "tensors that the model's code multiplies by a constant; may be repeated"
    parser.add_argument("--scaled", metavar="PATTERN", action="append", help=about)


def run(args: Namespace) -> int:
    from tensorio.ops.diffing import is_misfit

    with ExitStack() as stack:
        first, second = (
            stack.enter_context(common.opened(model, args, weights=weights, header_only=args.shapes))
            for model, weights in ((args.a, args.weights_a), (args.b, args.weights_b))
        )
        choice = {"select": args.select, "include": args.include, "exclude": args.exclude, "shapes": args.shapes}
        choice |= options.adjustments(args)
        result = tensorio.diff(first, second, atol=args.atol, subset=args.subset, scaled=args.scaled, **choice)
    result.matches.sort(key=_worst_first)
    result.unexplained.sort(key=lambda item: (not is_misfit(item), _worst_first(item)))
    rule = None if args.rename or (result.same and not result.unplaced) else _prefix_rule(result)
    if args.json:
        common.print_json({"same": result.same, "unplaced": len(result.unplaced), **result._asdict()})
    else:
        _print(result, args.all, rule)
    return 0 if result.same else 1


def _prefix_rule(result: Difference) -> tuple[str, str] | None:
    items: list[Match | Unexplained] = [*result.matches, *result.unexplained]
    return prefix_rule({it.a: None for it in items if it.a}, {it.b: None for it in items if it.b})


def _worst_first(item: Match | Unexplained) -> float:
    return 1.0 if item.relative is None else -item.relative


class _Row(NamedTuple):
    first: str | None
    second: str | None
    error: float | None
    relative: float | None
    text: str


def _print(result: Difference, everything: bool, rule: tuple[str, str] | None) -> None:
    shown = [match for match in result.matches if everything or match.a != match.b or match.recipe != "none"]
    _table("recipe", [_Row(m.a, m.b, m.error, m.relative, m.recipe) for m in shown], in_full=everything)
    _table("set aside", [_Row(item.a, item.b, None, None, item.reason) for item in result.set_aside if everything])
    _table("unexplained", _unexplained(result.unexplained, everything))
    largest = max((match.error for match in result.matches), default=0)
    within = f" (largest error {largest:.3g})" if largest else ""
    aside = f", {len(result.set_aside):,} set aside" if result.set_aside else ""
    if largest:
        _wrapped(f"worst match: {printable(result.matches[0].b)}, relative error {result.matches[0].relative:.3g}")
    if result.unplaced:
        _wrapped(
            f"{counted(len(result.unplaced), 'tensor')} matched by value alone: nothing shows that each is in its "
            "place. To be sure of what the model computes, run `tensorio verify`."
        )
    if rule:
        print(common.in_flags(f"The {suggestion(*rule)}"))
    print(f"{len(result.matches):,} matched{within}, {len(result.unexplained):,} unexplained{aside}")


def _unexplained(items: Sequence[Unexplained], everything: bool) -> list[_Row]:
    """A row for each layer, with its worst difference, or else for each tensor."""
    layers: dict[object, list[Unexplained]] = {}
    for number, item in enumerate(items):
        layers.setdefault(number if everything else item.layer, []).append(item)
    rows = []
    for worst, *others in layers.values():
        if worst.b is None and (target := next((item.b for item in others if item.b), None)):
            worst = worst._replace(b=target, reason="no recipe leads from one to the other")
        names = {name for item in others for name in item[:2]} - {None, worst.a, worst.b}
        more = f"; with {counted(len(names), 'more tensor')} of this layer" if names else ""
        rows.append(_Row(worst.a, worst.b, worst.error, worst.relative, worst.reason + more))
    return rows


def _table(heading: str, rows: Sequence[_Row], in_full: bool = True) -> None:
    """A text that does not fit the terminal goes on in further lines, or is cut short unless `in_full`."""
    if not rows:
        return
    width = _width()
    longest = max((width - _NUMBERS - _LEAST_TEXT) // 2, 8)
    starts = [
        [_name(row.first, longest), _name(row.second, longest), _number(row.error), _number(row.relative)]
        for row in rows
    ]
    columns = ["first", "second", "error", "relative"]
    room = max(width - sum(max(map(len, cells)) + 2 for cells in zip(columns, *starts, strict=True)), 12)
    lines = []
    for start, row in zip(starts, rows, strict=True):
        text = printable(row.text)
        first, *rest = textwrap.wrap(text, room, break_on_hyphens=False) if in_full else [_shortened(text, room, 0)]
        lines += [[*start, first], *(["", "", "", "", line] for line in rest)]
    common.print_table([*columns, heading], lines, right=["error", "relative"])
    print()


def _wrapped(text: str) -> None:
    print(textwrap.fill(text, _width(), break_on_hyphens=False))


def _width() -> int:
    return shutil.get_terminal_size((120, 24)).columns - 1


def _name(name: str | None, longest: int) -> str:
    return "-" if name is None else _shortened(printable(name), longest, (longest - 3) * 3 // 4)


def _shortened(text: str, longest: int, end: int) -> str:
    """At most `longest` characters, with the last `end` of the text among them."""
    return text if len(text) <= longest else text[: longest - 3 - end] + "..." + text[len(text) - end :]


def _number(number: float | None) -> str:
    return "" if number is None else f"{number:.3g}"
