"""ggml as the reference: python ggml_oracle.py LIBRARIES JOB PATH... prints 1 or 0 for each path.

`load` reads a file's header as llama.cpp does. `convolve` also runs each kernel of a projector as mtmd does.
"""

import ctypes
import glob
import os
import signal
import sys
from ctypes import c_bool, c_int64, c_size_t
from ctypes import c_void_p as Pointer


class LoadParameters(ctypes.Structure):
    _fields_ = [("no_alloc", c_bool), ("context", ctypes.POINTER(Pointer))]


class ContextParameters(ctypes.Structure):
    _fields_ = [("size", c_size_t), ("buffer", Pointer), ("no_alloc", c_bool)]


def call(library, name, *arguments):
    function = getattr(library, name)
    function.restype = Pointer
    return Pointer(function(*arguments))


def load(path):
    return call(base, "gguf_init_from_file", path, LoadParameters(True, ctypes.pointer(Pointer())))


def convolve(path):
    """The kernels must be of 2 channels in, and no wider than 8."""
    call(base, "gguf_init_from_file", path, LoadParameters(False, ctypes.pointer(weights := Pointer())))
    context = call(base, "ggml_init", ContextParameters(1 << 24, None, False))
    graph = call(base, "ggml_new_graph", context)
    for name, operation, shape, settings in [
        (b"v.patch_embd.weight", "ggml_conv_2d", (8, 8, 2), (1, 1, 0, 0, 1, 1)),
        (b"a.conv1d.1.weight", "ggml_conv_1d", (8, 2, 1), (1, 0, 1)),
    ]:
        kernel = call(base, "ggml_get_tensor", weights, name)
        given = call(base, "ggml_new_tensor_3d", context, 0, *map(c_int64, shape))
        base.ggml_build_forward_expand(graph, call(base, operation, context, kernel, given, *settings))
    return cpu.ggml_graph_compute_with_ctx(context, graph, 1) == 0


if __name__ == "__main__":
    folder, job, *paths = sys.argv[1:]
    base, cpu = (ctypes.CDLL(min(glob.glob(f"{folder}/libggml-{part}.*"))) for part in ("base", "cpu"))
    for path in paths:
        if not os.fork():  # since ggml aborts on what it does not like
            signal.alarm(20)
            os._exit(0 if {"load": load, "convolve": convolve}[job](os.fsencode(path)) else 1)
        print(int(os.wait()[1] == 0), flush=True)
