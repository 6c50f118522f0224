"""Run a model in its own runtime, and compare its outputs. Exits with 1 for a refusal, a crash or a mismatch.

examples:
  tensorio verify model.onnx
  tensorio verify half.onnx --against model.onnx
  tensorio verify net.param --against net.onnx --inputs x.npy
  tensorio verify net.tflite --inputs cat.ppm --expect y.npz
  tensorio verify model.onnx --python old-env/bin/python
"""

from __future__ import annotations

import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import TYPE_CHECKING, Any

import tensorio
from tensorio.cli import common, options
from tensorio.errors import Error, printable
from tensorio.model import Model

if TYPE_CHECKING:
    from tensorio.verifying import Verdict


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
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="the runtime's time limit, by default 300")


def _shape(text: str) -> tuple[str, list[int]]:
    name, _, sizes = text.rpartition("=")
    if not (name and all(size.isdecimal() for size in sizes.split("x"))):
        raise ArgumentTypeError(f"{text!r} is not like NAME=1x3x224x224")
    return name, [int(size) for size in sizes.split("x")]


def run_options(args: Namespace) -> dict[str, Any]:
    given = {name: vars(args).get(name) for name in ("inputs", "expect", "rtol", "python", "timeout")}
    return {name: value for name, value in (given | {"shape": dict(args.shape) or None}).items() if value is not None}


def run(args: Namespace) -> int:
    given = run_options(args) | options.format_options(args) | common.open_options(args)
    verdict = tensorio.verify(args.model, against=args.against, **given)
    if args.json:
        outputs = {name: {"dtype": array.dtype.name, "shape": array.shape} for name, array in verdict.outputs.items()}
        common.print_json({"ok": verdict.ok, **vars(verdict), "outputs": outputs})
    else:
        _print(verdict)
    if args.save_outputs and verdict.outputs:
        tensorio.save(args.save_outputs, verdict.outputs, overwrite=args.force)
    return _exit_code(verdict)


def _exit_code(verdict: Verdict) -> int:
    return 0 if verdict.ok else 2 if all(finding.kind == "inconclusive" for finding in verdict.findings) else 1


def _print(verdict: Verdict) -> None:
    rows = [[printable(name), array.dtype.name, str(list(array.shape))] for name, array in verdict.outputs.items()]
    columns = ["error", "cosine"] if verdict.errors else []
    for row, name in zip(rows, verdict.outputs if columns else (), strict=False):
        row += [f"{verdict.errors[name]:.3g}", f"{verdict.cosines[name]:.6f}"] if name in verdict.errors else ["", ""]
    if rows:
        common.print_table(["output", "dtype", "shape", *columns], rows, right=columns)
    print(common.in_flags(str(verdict)))


def add_gate(parser: ArgumentParser, comparison: str) -> None:
    """Give `--verify` to a command that writes a model."""
    text = f"first run the result in its runtime, {comparison}; if that fails, write nothing"
    parser.add_argument("--verify", action="store_true", help=text)
    add_run_options(parser)


def gate(args: Namespace, against_source: bool) -> dict[str, Any]:
    """The option of saving that `--verify` stands for."""
    given = run_options(args)
    if given and not args.verify:
        raise Error(f"--{next(iter(given))} needs --verify")

    def verify(result: Model, source: Model) -> bool:
        verdict = tensorio.verify(result, against=source if against_source else None, **given)
        print(common.in_flags(str(verdict)) + ("" if verdict else "; nothing was written"), file=sys.stderr)
        return verdict.ok or sys.exit(_exit_code(verdict))

    return {"verify": verify} if args.verify else {}
