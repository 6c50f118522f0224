"""Arguments that several of the everyday commands share."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import Any


def add_weights(parser: ArgumentParser, flag: str = "--weights") -> None:
    parser.add_argument(flag, metavar="FILE", help="ncnn: the .bin, if it is not named like the .param")


def add_selection(parser: ArgumentParser, layout_help: str) -> None:
    parser.add_argument("--layout", choices=["torch"], help=layout_help)
    for name, verb in (("--include", "take only"), ("--exclude", "leave out")):
        text = f"{verb} the tensors whose names match; may be repeated"
        parser.add_argument(name, action="append", default=[], metavar="PATTERN", help=text)


def selection(args: Namespace) -> dict[str, Any]:
    return {"layout": args.layout, "include": args.include, "exclude": args.exclude}
