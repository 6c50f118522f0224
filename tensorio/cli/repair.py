"""Write a copy that the runtime loads, wherever a fault has exactly one right fix. The input is never changed.

examples:
  tensorio repair model.onnx.gz -o fixed/model.onnx
  tensorio repair old.param -o fixed/net.param
"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

import tensorio
from tensorio.cli import common, options


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=common.source, help="a file, a folder with one model, or - for standard input")
    parser.add_argument("-o", "--output", type=common.target, required=True, help="the file to write, or -")
    parser.add_argument("--format", help="the model's format, if it is not recognised")
    common.add_root(parser)
    common.add_force(parser)
    options.add_format_options(parser, "ReadOptions")


def run(args: Namespace) -> int:
    given = {"format": args.format, "root": args.root, **options.format_options(args)}
    with common.progress_bar("Writing") as progress:
        actions = tensorio.repair(args.model, args.output, overwrite=args.force, progress=progress, **given)
    for action in actions or ["nothing needed repair; the copy is the same model"]:
        common.say(action[:1].upper() + action[1:], beside=args.output)
    return 0
