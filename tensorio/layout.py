"""What `layout="torch"` can and cannot do for a model."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tensorio.files.source import SourceLike
from tensorio.model import Model
from tensorio.ops import arranging
from tensorio.ops.opening import using


def unarranged(model: SourceLike | Model, names: Iterable[str] | None = None, **options: Any) -> list[str]:
    """Those of `names`, by default of all tensors, that a layout leaves as stored because their role is unknown.

    `options` are those of `open`.
    """
    with using(model, **options) as opened:
        return arranging.unarranged(opened, names)
