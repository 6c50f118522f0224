"""Write a model in another format, dtype or file layout. Between formats, only the weights convert.

examples:
  tensorio convert policy.nn policy.safetensors
  tensorio convert model.json convs.safetensors --layout torch --include 'conv*'
  tensorio convert a.param b.param --dtype float16
  tensorio convert model.json small/model.json --quantize uint8 --shard-size 1MiB
  tensorio convert model.onnx out/model.onnx --external one
"""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace

import tensorio
from tensorio.cli import common, options
from tensorio.errors import printable

_OPTIONS = ("format", "dtype", "shard_size", "rounding", "external", "alignment", "compress", "plain", "dequantize")


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=common.source, help="a file, a folder with one model, or - for standard input")
    parser.add_argument("output", type=common.target, help="the file to write, or - for standard output")
    parser.add_argument("--format", help="the output's format, if its name does not say")
    parser.add_argument("--dtype", help="cast the float tensors (or, for an integer dtype, the integer ones)")
    options.add_selection(parser, "write the weights in PyTorch's axis order")
    options.add_weights(parser)
    common.add_open_options(parser)
    common.add_force(parser)
    group = parser.add_argument_group("options of some formats")
    group.add_argument(
        "--shard-size", type=common.size, metavar="SIZE", help="TF.js, safetensors, ONNX: bytes per file"
    )
    group.add_argument(
        "--quantize",
        action="append",
        metavar="[PATTERN=]TYPE",
        help="TF.js: uint8, uint16, float16 or none, for all tensors or those whose names match; may be repeated",
    )
    group.add_argument("--rounding", choices=["nearest", "pnnx", "truncate"], help="ncnn: how float16 is rounded")
    group.add_argument("--external", choices=["inline", "one", "per-tensor"], help="ONNX: where the weights go")
    group.add_argument("--alignment", type=common.size, metavar="SIZE", help="ONNX: of offsets in external files")
    group.add_argument("--compress", action="store_const", const=True, help="npz: deflate the members")
    group.add_argument("--plain", action="store_const", const=True, help="Netpbm: write the samples as text")
    group.add_argument("--dequantize", action="store_const", const=True, help="GGUF: store quantized tensors as floats")


def run(args: Namespace) -> int:
    given = {name: getattr(args, name) for name in _OPTIONS} | options.selection(args) | common.open_options(args)
    if args.quantize:
        rules = [rule.rpartition("=") for rule in args.quantize]
        given["quantize"] = {pattern or "*": kind for pattern, _, kind in rules}
    with common.progress_bar("Writing") as progress:
        left = tensorio.convert(
            args.model, args.output, weights=args.weights, overwrite=args.force, progress=progress, **given
        )
    if left:
        heading = "Left as stored, since the model does not say what they are for:"
        print(heading, *map(printable, left), sep="\n  ", file=sys.stderr)
    return 0
