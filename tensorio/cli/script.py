"""Write a Python script that runs an ncnn model on random inputs, like the one that pnnx writes.

examples:
  tensorio script model.ncnn.param 1,3,224,224 --batch-axis 0 -o model_ncnn.py
  tensorio script model.param 16:int32 16,64 --input tokens --input state --output logits
"""

from __future__ import annotations

from argparse import ArgumentParser, ArgumentTypeError, Namespace

import tensorio
from tensorio.cli import common
from tensorio.cli.docs import write_page
from tensorio.formats import ncnn


def _input(text: str) -> tuple[list[int], str]:
    shape, _, dtype = text.partition(":")
    try:
        return [int(size) for size in shape.replace("x", ",").split(",")], dtype or "float32"
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a shape such as 1,3,224,224 or 16:int32") from None


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", help="the .param, .param.bin or .bin, or a folder with one model")
    parser.add_argument("shapes", type=_input, nargs="*", metavar="SHAPE[:DTYPE]", help="one for each input")
    parser.add_argument("--batch-axis", type=int, metavar="N", help="the batch axis of inputs and outputs, if any")
    parser.add_argument("--input", action="append", metavar="EDGE", help="an edge to set; may be repeated")
    parser.add_argument("--output", action="append", metavar="EDGE", help="an edge to compute; may be repeated")
    parser.add_argument("--weights", metavar="FILE", help="the .bin, if it is not named like the graph")
    parser.add_argument("-o", dest="to", default="-", metavar="FILE", help="default: print it")
    common.add_force(parser)


def run(args: Namespace) -> int:
    with tensorio.open(args.model, header_only=True, weights=args.weights) as model:
        shapes, dtypes = [shape for shape, _ in args.shapes], [dtype for _, dtype in args.shapes]
        edges = {"inputs": args.input, "outputs": args.output}
        script = ncnn.inference_script(model, shapes, dtypes, batch_axis=args.batch_axis, **edges)
    write_page(script, args.to, args.force)
    return 0
