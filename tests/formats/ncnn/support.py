"""A small ncnn model, written by hand, and ncnn itself."""

import struct

import numpy as np
import pytest

import tensorio

HALF = struct.pack("<I", 0x01306B47)
GRAPH = b"7767517\n3 3\nInput in 0 1 x\nInnerProduct fc 1 1 x y 0=1 1=1 2=3\nPReLU act 1 1 y z 0=2\n"
WEIGHTS = struct.pack("<I6f", 0, 1, 2, 3, 4, 5, 6)
VALUES = {"fc.weight_data": [[1, 2, 3]], "fc.bias_data": [4], "act.slope_data": [5, 6]}


def opened(graph=GRAPH, weights=WEIGHTS, **options):
    return tensorio.open({"m.param": graph, "m.bin": weights}, **options)


def lists(model):
    return {name: model[name].tolist() for name in model}


def one_layer(line):
    return b"7767517\n1 1\n" + line + b"\n"


def refusal(*args, **options):
    with pytest.raises(tensorio.FormatError) as caught:
        opened(*args, **options)
    return caught.value


def by_ncnn(path):
    """The model as ncnn loads it, to compute in float32, or None if it refuses."""
    net = pytest.importorskip("ncnn").Net()
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
    net.opt.use_bf16_storage = net.opt.use_vulkan_compute = False
    net.opt.num_threads = 1
    load = net.load_param_bin if path.name.endswith(".param.bin") else net.load_param
    weights = path.parent / (path.name.partition(".param")[0] + ".bin")
    return net if load(str(path)) == 0 and net.load_model(str(weights)) == 0 else None


def computed(net, edge, *inputs):
    """The result at an edge, with arrays set as the first edges."""
    with net.create_extractor() as extractor:
        for index, array in enumerate(inputs):
            extractor.input(index, pytest.importorskip("ncnn").Mat(array).clone())
        status, mat = extractor.extract(edge)
        assert status == 0
        return np.array(mat)
