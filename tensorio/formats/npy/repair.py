"""Repairing a .npy file, alone or as a member of an archive."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tensorio.adapter import padding
from tensorio.formats.npy import rules, write
from tensorio.tensor import Tensor


def repaired(
    file: Mapping[str, Any], name: str, before: Sequence[Tensor] | None = None
) -> tuple[dict[str, Any], list[str]]:
    """A value of `npy.File` without its faults, and what was done to it. `before` is as in `padding.dropped`."""
    result, actions = {**file, "surplus": None}, []
    if len(file["surplus"]):
        actions.append(padding.dropped(file["surplus"], f"after the values of {name!r}", before))
    if rules.has_misplaced_longs(file):
        result |= write.preamble_of({**file["header"], "text": None})
        actions.append(f"respelled the header of {name!r}")
    return result, actions
