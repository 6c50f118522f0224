"""Write an ONNX model and its external data as the buffers that Unreal's NNE importer makes.

example:
  tensorio bundle model.onnx bundle/
"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from tensorio import unreal
from tensorio.cli import common
from tensorio.errors import printable


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=common.source, help="an ONNX file, a folder with one, or - for standard input")
    parser.add_argument("folder", help="where to write the ONNX bytes and, for external data, the two buffers")
    common.add_open_options(parser)
    common.add_force(parser)
    common.add_json(parser)


def run(args: Namespace) -> int:
    bundle = unreal.bundle(args.model, **common.open_options(args))
    with common.progress_bar("Writing") as progress:
        bundle.save(args.folder, overwrite=args.force, progress=progress)
    sizes = {name: len(data) for name, data in {bundle.name: bundle.file_data, **bundle.buffers}.items()}
    if args.json:
        common.print_json({"file_type": bundle.file_type, "size": bundle.size, "files": sizes})
    else:
        common.print_table(["file", "bytes"], [[printable(name), f"{n:,}"] for name, n in sizes.items()], ["bytes"])
        print(f"file type {printable(bundle.file_type)}, model size {bundle.size:,} bytes")
    return 0
