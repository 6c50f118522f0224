"""The `tensorio` command. Each subcommand is a module here with `arguments(parser)` and `run(args) -> exit code`.

A module's docstring is its help: a summary line, then examples.
"""

from __future__ import annotations

import argparse
import gc
import sys
from collections.abc import Sequence
from importlib import import_module

import tensorio

GROUPS = {
    "look at a model": {
        "inspect": "list a model's metadata and tensors",
        "check": "find out why a model does not load, or gives garbage",
        "diff": "tell whether two models hold the same weights",
        "verify": "run a model in its own runtime, and compare its outputs",
    },
    "change a model": {
        "convert": "write a model in another format, dtype or file layout",
        "update": "write weights into an existing model",
        "repair": "write a copy without the faults that have one right fix",
    },
    "work on a format or a loader": {
        "explain": "show what each byte of a model means",
        "docs": "print the reference page of a format or a schema",
        "fuzz": "make valid and damaged files, and test a loader with them",
    },
    "less often needed": {
        "script": "write a Python script that runs an ncnn model",
        "bundle": "pack an ONNX model as Unreal's NNE importer does",
        "unbundle": "unpack such a bundle to a folder",
        "recover": "finish a save that was killed halfway",
    },
}
COMMANDS = [name for group in GROUPS.values() for name in group]


def _overview() -> str:
    lines = [str(tensorio.__doc__)]
    for title, group in GROUPS.items():
        lines += ["", f"{title}:", *(f"  {name:<10}{summary}" for name, summary in group.items())]
    return "\n".join(lines)


def program() -> int:
    """`main` in a process of its own, where the cycle collector would walk every module at the start and the end."""
    gc.set_threshold(100_000)
    code = main()
    gc.freeze()
    return code


def main(argv: Sequence[str] | None = None) -> int:
    """Exit codes: 0 fine, 1 findings or differences, 2 could not do the job."""
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        "tensorio",
        usage="tensorio COMMAND ...",
        description=_overview(),
        epilog="example:\n  tensorio inspect model.onnx\n\n`tensorio COMMAND --help` says more.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"tensorio {tensorio.__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True, prog="tensorio", help=argparse.SUPPRESS)
    for name in [words[0]] if words and words[0] in COMMANDS else COMMANDS:
        command = commands.add_parser(name, formatter_class=parser.formatter_class)
        if name in words[:1]:
            module = import_module(f"{__name__}.{name}")
            command.description, _, command.epilog = (module.__doc__ or "").partition("\n\n")
            module.arguments(command)
            command.set_defaults(run=module.run)
            import_module(f"{__name__}.options").make_format_flags(command, words[1:])
    args = parser.parse_args(words)
    from tensorio.cli import common, process
    from tensorio.errors import Error, printable

    try:
        with process.guarded():
            code: int = args.run(args)
        return code
    except (Error, OSError) as error:
        if sys.stderr is not None:
            print(f"tensorio: {common.in_flags(printable(str(error)))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
