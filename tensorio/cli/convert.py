"""Write a model in another format, dtype or file layout. Between formats, only the weights convert.

examples:
  tensorio convert policy.nn policy.safetensors
  tensorio convert model.json convs.safetensors --layout torch --include 'conv*'
  tensorio convert parallel.pth plain.pth --rename 'module.*=*'
  tensorio convert base/ merged/model.safetensors --lora adapter/
  tensorio convert a.param b.param --dtype float16
  tensorio convert model.json small/model.json --quantize uint8 --shard-size 1MiB
  tensorio convert model.onnx out/model.onnx --external one
"""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace

import tensorio
from tensorio.adapter import registry
from tensorio.cli import common, options, verify
from tensorio.errors import printable


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=common.source, help="a file, a folder with one model, or - for standard input")
    parser.add_argument("output", type=common.target, help="the file to write, or - for standard output")
    parser.add_argument("--format", help="the output's format, if its name does not say; or a plugin as module:Class")
    parser.add_argument("--dtype", help="cast the float tensors (or, for an integer dtype, the integer ones)")
    text = "leave the tensors whose names match at their precision; may be repeated"
    parser.add_argument("--keep", action="append", metavar="PATTERN", help=text)
    parser.add_argument(
        "--dequantize", action="store_true", help="turn quantized tensors into the floats that they stand for"
    )
    options.add_selection(parser, "write the weights in PyTorch's axis order")
    options.add_adjustments(parser, "the model")
    common.add_open_options(parser)
    common.add_force(parser)
    verify.add_gate(parser, "against the source")
    options.add_format_options(parser, "ReadOptions", "WriteOptions")


def run(args: Namespace) -> int:
    given = options.format_options(args) | options.selection(args) | common.open_options(args)
    outcomes: list[object] = []
    given |= {"keep": args.keep, "dequantize": args.dequantize, "outcome": outcomes.append}
    given |= options.adjustments(args) | verify.gate(args, against_source=True)
    format = args.format
    if format and ":" in format:  # a plugin may be the format of either side
        given["source_format"] = common.format_for(args.model, format)
        if isinstance(args.output, str) and registry.suffix_of(args.output) not in ("", *registry.VAGUE_SUFFIXES):
            format = None
    with common.progress_bar("Writing") as progress:
        left = tensorio.convert(
            args.model, args.output, args.dtype, format=format, overwrite=args.force, progress=progress, **given
        )
    if left:
        heading = "Left as stored, since the model does not say what they are for:"
        print(heading, *map(printable, left), sep="\n  ", file=sys.stderr)
    common.say(common.in_flags(str(outcomes[0])), beside=args.output)
    return 0
