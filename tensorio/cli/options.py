"""Arguments that several commands share, and the flags that are made from the formats' options."""

from __future__ import annotations

import dataclasses
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

from tensorio import formats as formats  # which makes the built-in ones known to the registry
from tensorio.adapter import registry
from tensorio.errors import Error

Side = Literal["ReadOptions", "WriteOptions"]
_PREFIX = "format_option_"


def add_selection(parser: ArgumentParser, layout_help: str) -> None:
    parser.add_argument("--layout", choices=["torch"], help=layout_help)
    add_select(parser)
    add_patterns(parser)


def add_select(parser: ArgumentParser) -> None:
    parser.add_argument("--select", metavar="KEY", help="take one branch of a checkpoint, such as state_dict")


def add_patterns(parser: ArgumentParser) -> None:
    for name, verb in (("--include", "take only"), ("--exclude", "leave out")):
        text = f"{verb} the tensors whose names match; may be repeated"
        parser.add_argument(name, action="append", default=[], metavar="PATTERN", help=text)


def add_adjustments(parser: ArgumentParser, whose: str) -> None:
    text = f"rename tensors of {whose}, as in 'module.*=*'; may be repeated, and the first rule that matches wins"
    parser.add_argument("--rename", action="append", default=[], type=_rule, metavar="OLD=NEW", help=text)
    text = f"merge this adapter, a PEFT folder or a single file, into {whose}; may be repeated"
    parser.add_argument("--lora", action="append", metavar="ADAPTER", help=text)
    text = "multiply what the adapters add; give it once, or once for each"
    parser.add_argument("--lora-scale", action="append", type=float, metavar="FACTOR", help=text)


def _rule(text: str) -> list[str]:
    if text.count("=") != 1:
        raise ArgumentTypeError(f"{text!r} is not OLD=NEW, as in 'module.*=*'")
    return text.split("=")


def adjustments(args: Namespace) -> dict[str, Any]:
    rules = dict(args.rename)
    if len(rules) < len(args.rename):
        raise Error("two rules of --rename have the same left side")
    return {"rename": rules, "lora": args.lora, "lora_scale": args.lora_scale}


def selection(args: Namespace) -> dict[str, Any]:
    return {"layout": args.layout, "select": args.select, "include": args.include, "exclude": args.exclude}


def add_format_options(parser: ArgumentParser, *sides: Side) -> None:
    """Give a command the formats' options as flags. `format_options` gets their values."""
    parser.set_defaults(format_sides=sides)


def make_format_flags(parser: ArgumentParser, words: Sequence[str]) -> None:
    """Add the flags that `add_format_options` promised, if `words` may use one: it takes importing every format."""
    sides: Sequence[Side] = parser.get_default("format_sides") or ()
    taken = parser._option_string_actions.keys()
    flags = [word.partition("=")[0] for word in words if word.startswith("--") or word == "-h"]
    if not sides or all(flag in taken and flag not in ("-h", "--help") for flag in flags):
        return
    named = [
        word.rpartition("=")[2]
        for before, word in zip(["", *words], words, strict=False)
        if "--format" in (before, word[:8])
    ]
    formats = [registry.get(name) for name in [*registry.names(), *(name for name in named if ":" in name)]]
    declared: dict[str, list[tuple[str, dataclasses.Field[Any]]]] = {}
    for format in formats:
        for field in (field for side in sides for field in dataclasses.fields(getattr(format, side))):
            declared.setdefault(field.name, []).append((format.name, field))
    group = parser.add_argument_group("options of some formats")
    for name, uses in declared.items():
        flag, first = "--" + name.replace("_", "-"), uses[0][1]
        parse = first.metadata.get("parse", _parser_for(first))
        if flag in taken or parse is None:
            continue
        users: dict[str, list[str]] = {}
        for format_name, field in uses:
            users.setdefault(field.metadata.get("help", name.replace("_", " ")), []).append(format_name)
        text = ". ".join(f"{', '.join(dict.fromkeys(names))}: {help}" for help, names in users.items())
        settings: dict[str, Any] = {"dest": _PREFIX + name, "default": SUPPRESS, "help": text.replace("%", "%%")}
        if parse is bool:
            group.add_argument(flag, action="store_true", **settings)
            continue
        choices = [*dict.fromkeys(choice for _, field in uses for choice in field.metadata.get("choices", ()))]
        metavar = first.metadata.get("metavar") or (None if choices else name.upper())
        if gather := first.metadata.get("gather"):
            settings |= {"action": "append", "help": settings["help"] + "; may be repeated"}
            parser.set_defaults(**{f"gather_{name}": gather})
        group.add_argument(
            flag, type=partial(parsed_argument, parse), choices=choices or None, metavar=metavar, **settings
        )


def _parser_for(field: dataclasses.Field[Any]) -> Callable[[str], object]:
    """For a plain dataclass field: the type of its default."""
    return type(field.default) if isinstance(field.default, int | float) else str


def parsed_argument(parse: Callable[[str], object], text: str) -> object:
    try:
        return parse(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def format_options(args: Namespace) -> dict[str, Any]:
    given = {key.removeprefix(_PREFIX): value for key, value in vars(args).items() if key.startswith(_PREFIX)}
    return {
        name: gather(value) if (gather := vars(args).get(f"gather_{name}")) else value for name, value in given.items()
    }
