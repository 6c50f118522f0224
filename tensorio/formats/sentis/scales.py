"""What the integers of a quantized constant stand for."""

from __future__ import annotations

import numpy as np

from tensorio.adapter.format import Scaled
from tensorio.codecs.linear import Linear
from tensorio.formats.sentis.read import Sentis, ValueId
from tensorio.tensor import Tensor


def linear_of(site: ValueId) -> Linear:
    return Linear(np.array(site.scale, np.float32), np.array(site.zero_point))


def scales(parsed: Sentis) -> dict[str, Scaled]:
    return {tensor.name: _scaled(tensor) for tensor in parsed.tensors if tensor.site.scale is not None}


def _scaled(tensor: Tensor) -> Scaled:
    linear = linear_of(tensor.site)
    values = Tensor.lazy(tensor.name, tensor.shape, np.dtype("float32"), lambda: linear.values(tensor.array()))
    return Scaled(values, lambda: np.abs(linear.scale))
