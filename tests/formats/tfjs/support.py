"""TensorFlow.js models that tensorio had no hand in, and arrays as `tfjs_oracle.js` passes them."""

import json
from base64 import b64decode, b64encode

import numpy as np
import pytest

import tensorio

RAMP = np.linspace(-1, 2, 60, dtype=np.float32)
TENSORS = {"a/kernel": RAMP.reshape(6, 10), "a/bias": RAMP[:10], "step": np.int32([1, 2])}
KEYS = {"format": "layers-model", "modelTopology": {"class_name": "Sequential"}, "mine": [1.0]}


def entry(name="w", shape=(2,), dtype="float32", **more):
    return {"name": name, "shape": list(shape), "dtype": dtype, **more}


def files_of(entries, shards, **keys):
    """A model of one group, written without tensorio."""
    manifest = [{"paths": list(shards), "weights": entries}]
    return {"model.json": json.dumps(keys | {"weightsManifest": manifest}, indent=1).encode(), **shards}


def manifest_of(path):
    return json.loads(path.read_bytes())["weightsManifest"]


def refusal(files, **options):
    with pytest.raises(tensorio.FormatError) as caught:
        tensorio.open(files, **options)
    return caught.value


def layer(kind, name, **config):
    return {"class_name": kind, "config": {"name": name, **config}}


def array_of(dtype, shape, data):
    if dtype == "string":
        return np.array([b64decode(item) for item in data], object).reshape(shape)
    return np.frombuffer(b64decode(data), dtype).reshape(shape)


def arrays(result):
    return {name: array_of(**tensor) for name, tensor in result["tensors"]}


def sent(array):
    if array.dtype == object:
        return {"dtype": "string", "shape": array.shape, "data": [b64encode(item).decode() for item in array.flat]}
    return {"dtype": array.dtype.name, "shape": array.shape, "data": b64encode(array.tobytes()).decode()}
