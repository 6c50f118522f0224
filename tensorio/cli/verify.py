"""Run a model in its own runtime, and compare its outputs. Exits with 1 for a refusal, a crash or a mismatch.

examples:
  tensorio verify model.onnx
  tensorio verify half.onnx --against model.onnx
  tensorio verify net.param --against net.onnx --inputs x.npy
  tensorio verify net.tflite --inputs cat.ppm --expect y.npz
  tensorio verify model.onnx --python old-env/bin/python
"""

from __future__ import annotations

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import Any

import tensorio
from tensorio.cli import common, options
from tensorio.errors import printable
from tensorio.verifying import Verdict
from tensorio.verifying.inputs import spelled


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=common.source, help="a file, a folder with one model, or - for standard input")
    parser.add_argument("--against", metavar="MODEL", help="expect what this model gives for the same inputs")
    parser.add_argument("--expect", metavar="FILE", help="the expected outputs, in any format")
    add_run_options(parser)
    parser.add_argument("--save-outputs", metavar="FILE", help="keep the outputs, as .npz or .safetensors")
    options.add_format_options(parser, "ReadOptions")
    common.add_open_options(parser)
    common.add_force(parser)
    common.add_json(parser)


def add_run_options(parser: ArgumentParser) -> None:
    parser.add_argument("--inputs", metavar="FILE", help="the inputs, in any format; by default they are drawn")
    text = "the shape of an input to draw; may be repeated"
    parser.add_argument("--shape", type=_shape, action="append", default=[], metavar="NAME=1x3x224x224", help=text)
    parser.add_argument("--rtol", type=float, help="the error allowed, relative to an output's largest magnitude")
    parser.add_argument("--python", metavar="PROGRAM", help="the interpreter that has the runtime")
    parser.add_argument("--timeout", type=float, default=300, metavar="SECONDS", help="the runtime's time limit")


def _shape(text: str) -> tuple[str, list[int]]:
    name, _, sizes = text.rpartition("=")
    if not (name and all(size.isdecimal() for size in sizes.split("x"))):
        raise ArgumentTypeError(f"{text!r} is not like NAME=1x3x224x224")
    return name, [int(size) for size in sizes.split("x")]


def run_options(args: Namespace) -> dict[str, Any]:
    return {name: vars(args)[name] for name in ("inputs", "rtol", "python", "timeout")} | {"shape": dict(args.shape)}


def run(args: Namespace) -> int:
    given = run_options(args) | options.format_options(args) | common.open_options(args)
    verdict = tensorio.verify(args.model, expect=args.expect, against=args.against, **given)
    if args.json:
        outputs = {name: {"dtype": array.dtype.name, "shape": array.shape} for name, array in verdict.outputs.items()}
        common.print_json({"ok": verdict.ok, **vars(verdict), "outputs": outputs})
    else:
        _print(verdict)
    if args.save_outputs and verdict.outputs:
        tensorio.save(args.save_outputs, verdict.outputs, overwrite=args.force)
    return exit_code(verdict)


def exit_code(verdict: Verdict) -> int:
    return 0 if verdict.ok else 2 if verdict.findings[0].kind == "inconclusive" else 1


def _print(verdict: Verdict) -> None:
    rows = [[printable(name), array.dtype.name, spelled(array.shape)] for name, array in verdict.outputs.items()]
    columns = ["error", "cosine"] if verdict.errors else []
    for row, name in zip(rows, verdict.outputs if columns else (), strict=False):
        row += [f"{verdict.errors[name]:.3g}", f"{verdict.cosines[name]:.6f}"] if name in verdict.errors else ["", ""]
    if rows:
        common.print_table(["output", "dtype", "shape", *columns], rows, right=columns)
    print(*lines(verdict), sep="\n")


def lines(verdict: Verdict) -> list[str]:
    """The notes, then the findings or what was shown."""
    result = "runs and gives finite outputs" if verdict.rtol is None else f"agrees within {verdict.rtol:g}"
    texts = [*verdict.notes, *map(str, verdict.findings), f"ok: the model {result}" if verdict.ok else "not verified"]
    texts[-1] += f" ({', '.join(dict.fromkeys(verdict.runtimes))})" if verdict.runtimes else ""
    return [common.in_flags(printable(text)) for text in texts]
