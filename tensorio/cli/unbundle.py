"""Turn the buffers of an Unreal NNE bundle back into an ONNX model and its external files.

example:
  tensorio unbundle bundle/ model/
"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from tensorio import unreal
from tensorio.cli import common


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("bundle", help="a folder as `tensorio bundle` writes it, or the ONNX file in it")
    parser.add_argument("folder", help="where to write the model")
    common.add_force(parser)


def run(args: Namespace) -> int:
    with common.progress_bar("Writing") as progress:
        unreal.read(args.bundle).unpack(args.folder, overwrite=args.force, progress=progress)
    return 0
