"""Finish a save that was killed while it moved the files of a model into place.

example:
  tensorio recover out/model.json
"""

from __future__ import annotations

import os
from argparse import ArgumentParser, Namespace

import tensorio


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", help="the entry file that was being saved, or its folder")


def run(args: Namespace) -> int:
    was_killed = tensorio.recover(args.model)
    if not (was_killed or os.path.lexists(args.model)):
        raise tensorio.Error(f"{args.model}: no such file, and no save of it was interrupted")
    print("The save is complete." if was_killed else "No save of this model was interrupted.")
    return 0
