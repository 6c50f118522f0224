"""What `layout="torch"` can and cannot do for a model."""

from __future__ import annotations

from collections.abc import Iterable

from tensorio.adapter import roles
from tensorio.files.source import SourceLike
from tensorio.model import Model
from tensorio.ops.opening import using


def unarranged(model: SourceLike | Model, names: Iterable[str] | None = None) -> list[str]:
    """Those of `names`, by default of all tensors, that a layout leaves as stored because their role is unknown."""
    with using(model) as opened:
        return roles.unarranged(opened, names)
