"""A file that a reference writer wrote, and that its runtime reads back rightly, has no finding.

The weights are of the kinds that resemble damage: unused rows, fresh adapters, pruned channels, masks and constants.
Left out are whole matrices of zeros under the name of a trained one, which a failed download leaves byte for byte.
"""

import os
import random
import shutil

import numpy as np
import pytest

import tensorio
from tests.support import contents

CASES = int(os.environ.get("TENSORIO_EXAMPLES", 30))
SHAPES = [(5000,), (300, 64), (2000, 7), (1500, 17), (64, 64, 1, 1), (48, 32, 3, 3), (40, 24, 24), (4, 200, 16), (9,)]


def unused_rows(values, chance):
    values[chance.randrange(1, len(values)) :] = 0


def buffer_with_flags(values, chance):
    """A replay buffer that is partly filled, whose last column is mostly zero."""
    values[..., -1] *= np.arange(values[..., -1].size).reshape(values.shape[:-1]) % 9 == 0
    unused_rows(values, chance)


def pruned_channels(values, chance):
    first = chance.randrange(len(values))
    values[first : first + chance.randrange(1, len(values))] = 0


def pruned_values(values, chance):
    values[np.abs(values) < chance.choice([0.1, 1, 3])] = 0


def triangle(values, chance):
    values[:] = chance.choice([np.triu, np.tril])(values) if values.ndim > 1 else values


def mask(values, chance):
    values[:] = np.where(values > 0, 0, -np.inf)


def constant(values, chance):
    values[:] = np.frombuffer(chance.choice([b"\r\n\x80?", b"<p>?", b"\x1f\x8b\x08\0", b"\0\0\x80?"]), np.float32)


def dense(values, chance):
    pass


KINDS = [dense, dense, unused_rows, unused_rows, buffer_with_flags, pruned_channels, pruned_values, triangle, mask]
KINDS += [constant]


def drawn(chance):
    arrays = {}
    for number in range(chance.randint(1, 4)):
        values = np.random.default_rng(chance.getrandbits(32)).standard_normal(chance.choice(SHAPES), np.float32)
        if chance.random() < 0.2:  # trained in bfloat16
            values.view(np.uint32)[:] &= 0xFFFF0000
        (kind := chance.choice(KINDS))(values, chance)
        arrays[f"layer{number}.weight"] = values.astype("f4" if kind is constant else chance.choice(["f4", "f4", "f2"]))
        if chance.random() < 0.3:
            arrays[f"layer{number}.{chance.choice(['bias', 'lora_B'])}"] = np.zeros_like(values)
    return arrays


# Each writes the arrays into a folder, and returns the entry and what the format's own library reads from it.
def by_numpy(folder, arrays, chance):
    order = chance.choice([np.asarray, np.asarray, np.asfortranarray])
    chance.choice([np.savez, np.savez_compressed])(path := folder / "m.npz", **{n: order(a) for n, a in arrays.items()})
    with np.load(path) as file:
        return path, dict(file)


def by_safetensors(folder, arrays, chance):
    library = pytest.importorskip("safetensors.numpy")
    library.save_file(arrays, path := folder / "m.safetensors")
    return path, library.load_file(path)


def by_torch(folder, arrays, chance):
    torch = pytest.importorskip("torch")
    state = {name: torch.from_numpy(array) for name, array in arrays.items()}
    torch.save(state, path := folder / "m.pt", _use_new_zipfile_serialization=chance.random() < 0.7)
    return path, {name: tensor.numpy() for name, tensor in torch.load(path).items()}


def by_gguf(folder, arrays, chance):
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(path := folder / "m.gguf", "test")
    for name, array in arrays.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return path, {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors}


def by_onnx(folder, arrays, chance):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    tensors = [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()]
    nodes = [onnx.helper.make_node("Identity", [name], [f"{name}.copy"]) for name in arrays]
    outputs = [onnx.helper.make_tensor_value_info(f"{t.name}.copy", t.data_type, t.dims) for t in tensors]
    graph, opsets = onnx.helper.make_graph(nodes, "g", [], outputs, tensors), [onnx.helper.make_opsetid("", 17)]
    model, path = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8), folder / "m.onnx"
    onnx.save(model, path, save_as_external_data=chance.random() < 0.5, location="m.data")
    return path, dict(zip(arrays, runtime.InferenceSession(path).run(None, {}), strict=True))


@pytest.mark.parametrize("write", [by_numpy, by_safetensors, by_torch, by_gguf, by_onnx])
def test_sound_weights_have_no_finding(write, tmp_path):
    for seed in range(CASES):
        chance = random.Random(f"{write.__name__} {seed}")
        (folder := tmp_path / "case").mkdir()
        path, read_back = write(folder, arrays := drawn(chance), chance)
        assert contents(read_back) == contents(arrays)
        report = tensorio.check(path)
        assert (report.findings, report.tensors) == ([], len(arrays)), seed
        shutil.rmtree(folder)


@pytest.mark.slow
def test_all_that_pnnx_writes_has_no_finding(tmp_path):
    torch = pytest.importorskip("torch")
    from tests.support.exports import export

    net = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU()).eval()
    export(net, "pnnx", tmp_path, torch.rand(1, 3, 8, 8))
    assert (tmp_path / "net.pnnx.onnx").exists() and tensorio.check(tmp_path).findings == []
