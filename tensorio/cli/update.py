"""Write tensors into a model by name, keeping its graph. If any does not fit, nothing is written.

examples:
  tensorio update policy.nn tuned.safetensors -o tuned.nn
  tensorio update model.json tuned.safetensors -o tuned/model.json --layout torch --exclude '*.num_batches_tracked'
"""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace

import tensorio
from tensorio.cli import common, options
from tensorio.model import counted


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=common.source, help="a file, a folder with one model, or - for standard input")
    parser.add_argument("tensors", metavar="weights", type=common.source, help="the tensors to write, in any format")
    parser.add_argument("-o", "--output", type=common.target, required=True, help="the file to write, or -")
    options.add_selection(parser, "the weights are in PyTorch's axis order")
    options.add_format_options(parser, "ReadOptions")
    common.add_open_options(parser)
    common.add_force(parser)


def run(args: Namespace) -> int:
    model = tensorio.open(args.model, **options.format_options(args), **common.open_options(args))
    given = options.selection(args) | common.open_options(args)
    with common.progress_bar("Writing") as progress:
        changed = tensorio.update(model, args.tensors, args.output, overwrite=args.force, progress=progress, **given)
    print(f"{counted(len(changed), 'tensor')} changed", file=sys.stdout if isinstance(args.output, str) else sys.stderr)
    return 0
