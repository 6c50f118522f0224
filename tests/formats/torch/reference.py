"""torch as the reference: files that it writes, and what it reads."""

import io
import warnings
import zipfile

import numpy as np
import pytest

from tensorio import codecs
from tests.support import exactly

torch = pytest.importorskip("torch")

LAYOUTS = {"zip": {}, "stream": {"_use_new_zipfile_serialization": False}}
both_layouts = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = torch.nn.Embedding(5, 4)
        self.body = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
        self.head = torch.nn.Linear(4, 5, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.body(self.embed(tokens)))


def saved(value, **options):
    torch.save(value, stream := io.BytesIO(), **options)
    return stream.getvalue()


def loaded(data, weights_only=True):
    with warnings.catch_warnings(action="ignore"):
        return torch.load(io.BytesIO(data), weights_only=weights_only)


def resaved(model, **options):
    return model.to_bytes("a.pt", **options)["a.pt"]


def rezipped(data, method=zipfile.ZIP_STORED, change=lambda name, contents: [(name, contents)]):
    """The members of an archive, each replaced by those that `change` gives for it."""
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(stream := io.BytesIO(), "w", method) as new:
        for name in old.namelist():
            for member in change(name, old.read(name)):
                new.writestr(*member)
    return stream.getvalue()


def as_numpy(tensor):
    if isinstance(tensor, np.ndarray):
        return tensor
    tensor = tensor.detach()
    tensor = tensor.int_repr() if tensor.is_quantized else tensor.to_dense().resolve_conj().resolve_neg()
    raw = tensor.reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8) if tensor.numel() else None
    dtype = codecs.dtype_of(str(tensor.dtype).removeprefix("torch."))
    return np.zeros(tensor.shape, dtype) if raw is None else raw.numpy().view(dtype).reshape(tensor.shape)


def flattened(value, prefix="", within=()):
    """What torch has loaded, by the names that the manual promises, in the form of `tests.support.contents`."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return {prefix[:-1]: exactly(as_numpy(value))}
    if any(value is outer for outer in within):
        return {}
    if isinstance(value, torch.nn.Module):
        items = value.state_dict().items()
    elif isinstance(value, list | tuple):
        items = enumerate(value)
    else:
        items = value.items() if isinstance(value, dict) else getattr(value, "__dict__", {}).items()
    return {n: v for key, item in items for n, v in flattened(item, f"{prefix}{key}.", (*within, value)).items()}


def is_refused_by_torch(data):
    try:
        loaded(data, weights_only=False)
    except Exception:
        return True
    return False
