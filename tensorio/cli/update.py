"""Write new weights into a model, keeping its graph. If any does not fit, nothing is written.

examples:
  tensorio update policy.nn tuned.safetensors -o tuned.nn
  tensorio update model.onnx tuned.pt --like exported.pt -o tuned.onnx
  tensorio update model.onnx base/ --like base/ --lora adapter/ -o tuned.onnx
  tensorio update model.json tuned.safetensors -o tuned/model.json --layout torch --exclude 'optimizer.*'
"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

import tensorio
from tensorio.cli import common, options, verify
from tensorio.cli.diff import add_scaled
from tensorio.model import counted


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=common.source, help="a file, a folder with one model, or - for standard input")
    parser.add_argument("tensors", metavar="weights", type=common.source, help="the tensors to write, in any format")
    parser.add_argument("-o", "--output", type=common.target, required=True, help="the file to write, or -")
    parser.add_argument(
        "--like", metavar="OLD", help="the weights that the model was exported from: do as was done to them"
    )
    add_scaled(parser)
    parser.add_argument("--dtype", help="the plain type for changed tensors that were quantized in blocks")
    options.add_selection(parser, "the weights are in PyTorch's axis order")
    options.add_format_options(parser, "ReadOptions")
    common.add_plugin(parser)
    options.add_adjustments(parser, "the weights")
    common.add_open_options(parser)
    common.add_force(parser)
    verify.add_gate(parser, "against --expect if that is given")
    parser.add_argument("--expect", metavar="FILE", help="the outputs that the result must give")


def run(args: Namespace) -> int:
    given = options.selection(args) | common.open_options(args) | {"like": args.like, "dtype": args.dtype}
    given["scaled"] = args.scaled
    given |= options.adjustments(args) | verify.gate(args, against_source=False)
    with (
        common.opened(args.model, args, **options.format_options(args)) as model,
        common.progress_bar("Writing") as progress,
    ):
        changed = tensorio.update(model, args.tensors, args.output, overwrite=args.force, progress=progress, **given)
    common.say("; ".join([f"{counted(len(changed), 'tensor')} changed", *changed.notes]), args.output)
    return 0
