import argparse
import collections
import io
import json
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from hypothesis import given

import tensorio
from tensorio import fuzz
from tests.formats.torch.reference import Net, both_layouts, flattened, loaded, resaved, rezipped, saved, torch
from tests.support import ROOT, contents, write_files

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
Pair = collections.namedtuple("Pair", "first second")


class Slotted:
    __slots__ = ("weight",)


class Tagged(torch.Tensor):
    pass


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def views():
    base, complex_ = torch.arange(48.0).reshape(6, 8), torch.tensor([1 + 2j, 3 - 4j])
    return {
        "base": base,
        "transposed": base.T,
        "slice": base[1:5:2, 3:],
        "expanded": torch.arange(3).expand(4, 3),
        "channels_last": torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        "scalar": base[2, 2],
        "empty": base[6:],
        "nothing": torch.zeros(0, 3),
        "conjugated": complex_.conj(),
        "negated": torch._neg_view(base[0]),
        "bfloat16": base.bfloat16().T,
    }


@both_layouts
@pytest.mark.parametrize("protocol", range(1, 6))
def test_windows_on_storages_under_every_protocol(layout, protocol):
    value = views()
    model = tensorio.open(data := saved(value, pickle_protocol=protocol, **layout))
    assert (model.format, list(model)) == ("torch", list(value))
    assert contents(model) == contents(tensorio.load(data)) == flattened(value)
    assert resaved(model) == model.schema.build(model.schema.parse(data)) == data
    assert np.shares_memory(model["slice"], np.frombuffer(data, "u1"))


def test_views_of_one_large_storage_share_memory(tmp_path):
    base = torch.arange(200_000.0)
    torch.save({"all": base, "part": base[150_000:], "same": base}, tmp_path / "a.pt")
    with tensorio.open(tmp_path / "a.pt") as model:
        part, whole = model["part"], model["all"]
        assert part[0] == 150_000 and np.shares_memory(part, whole) and np.shares_memory(model["same"], whole)
    arrays = tensorio.load(tmp_path / "a.pt")
    assert not np.shares_memory(arrays["all"], arrays["same"])


def test_every_dtype():
    names = [
        "bool",
        "uint8",
        "int8",
        "int16",
        "int32",
        "int64",
        "uint16",
        "uint32",
        "uint64",
        "half",
        "float",
        "double",
    ]
    names += ["bfloat16", "cfloat", "cdouble", *(name for name in dir(torch) if name.startswith("float8_"))]
    value = {name: torch.arange(1.0, 7).reshape(2, 3).to(getattr(torch, name)) for name in names}
    assert contents(tensorio.open(saved(value))) == flattened(value)
    rare = {
        "complex32": torch.tensor([1 + 2j, 0.5]).to(torch.complex32),
        "float4": torch.tensor([[0x21, 0xF7]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
    }
    found = tensorio.load(saved(rare))
    assert (found["complex32"].tolist(), found["float4"].tolist()) == ([1 + 2j, 0.5], [[0.5, 1, 6, -6]])


@both_layouts
def test_a_whole_module_has_the_names_of_its_state_dict(layout):
    net = Net()
    net.body.owner = [net]  # a cycle
    model = tensorio.open(saved({"model": net, "epoch": 3}, **layout))
    assert list(contents(model).items()) == list(flattened({"model": net}).items())
    assert model.metadata["pickle_imports"][0] == f"{Net.__module__}.Net"
    assert (model.metadata["epoch"], model.metadata["model"]["head"]["in_features"]) == (3, 4)


def test_tensors_are_found_in_every_kind_of_container():
    one, slotted = torch.ones(1), Slotted()
    slotted.weight = one
    parameter, tagged = torch.nn.Parameter(torch.ones(2)), torch.ones(3).as_subclass(Tagged)
    parameter.scale = tagged.scale = one
    value = {
        1: [None, (one,)],
        ("a", 2): Pair(0, one),
        "k" * 5000: collections.defaultdict(list, x=one),
        "queue": collections.deque([one]),
        "slots": slotted,
        "p": parameter,
        "t": tagged,
        "storage": torch.ones(4).storage(),
    }
    names = ["1.1.0", "a.2.1", "k" * 5000 + ".x", "queue.0", "slots.weight", "p", "p.scale", "t", "t.scale", "storage"]
    for protocol in 2, 4:
        found = tensorio.load(saved(value, pickle_protocol=protocol))
        assert {name: array.tolist() for name, array in found.items()} == {
            name: [1] * {"p": 2, "t": 3, "storage": 4}.get(name, 1) for name in names
        }
    assert list(tensorio.open(saved(one))) == ["tensor"]


@both_layouts
@pytest.mark.parametrize("protocol", [2, 3, 5])
def test_numpy_arrays_are_tensors_and_scalars_are_metadata(layout, protocol, tmp_path):
    large = np.random.default_rng(0).random((300, 200))
    cube = np.arange(24, dtype=">i2").reshape(2, 3, 4)
    arrays = {"large": large, "f": np.asfortranarray(cube), "k": cube.transpose(1, 2, 0), "empty": np.zeros((0, 2))}
    arrays["text"] = np.array(["größe", ""])
    value = arrays | {"best": np.float32(0.5), "objects": np.array([{}, "a"])}
    torch.save(value, tmp_path / "a.pt", pickle_protocol=protocol, **layout)
    with tensorio.open(tmp_path / "a.pt") as model:
        assert contents(model) == contents(tensorio.load(model)) == contents(arrays)
        assert model.tensors["large"].is_view == (protocol > 2)
        assert model.metadata["best"] == 0.5


def test_plain_values_are_metadata_and_other_calls_stay_records():
    plain = {"epoch": 7, "big": -(1 << 80), "loss": 0.25, "names": {0: "cat"}, "note": "é" * 2000, "raw": b"\xff\0"}
    value = plain | {"state_dict": Net().state_dict(), "args": argparse.Namespace(lr=0.1), "size": torch.Size([2, 3])}
    expected = plain | {"args": {"class": "argparse.Namespace", "lr": 0.1}, "size": [2, 3]}
    assert tensorio.open(saved(value)).metadata == expected | {"pickle_imports": ("argparse.Namespace",)}


def test_sparse_tensors_are_dense():
    matrix = torch.tensor([[0, 1.5, 0, 0], [0, 0, 0, 0], [2, 0, 0, 3], [0, 0, 4, 0]])
    value = {
        "coo": matrix.to_sparse(),
        "hybrid": matrix.to_sparse(1),
        "repeated": torch.sparse_coo_tensor([[1, 1, 0]], [1, 2, 5], (3,)),
        "none": torch.zeros(2, 2).to_sparse(),
        "scalar": torch.tensor(3.0).to_sparse(),
        "csr": matrix.bfloat16().to_sparse_csr(),
        "csc": matrix[:3].to_sparse_csc(),
        "bsr": matrix.to_sparse_bsr((2, 1)),
        "bsc": matrix.to_sparse_bsc((1, 2)),
        "batched": torch.stack([matrix, matrix.T]).to_sparse_csr(),
        "dense dimension": torch.stack([matrix, -2 * matrix.abs() + 0], 2).to_sparse_csr(dense_dim=1),
    }
    assert contents(tensorio.load(saved(value))) == flattened(value)


def test_quantized_tensors_are_integers_until_dequantized():
    values = torch.linspace(-2, 2, 24).reshape(2, 3, 4)
    value = {
        "tensor": torch.quantize_per_tensor(values, 0.03, 100, torch.quint8),
        "wide": torch.quantize_per_tensor(values, 1e-8, 0, torch.qint32),
        "channel": torch.quantize_per_channel(
            values, torch.tensor([0.1, 0.02, 0.3]), torch.tensor([0, 1, -2]), 1, torch.qint8
        ),
    }
    assert contents(tensorio.load(data := saved(value))) == flattened(value)
    assert contents(tensorio.load(data, dequantize=True)) == flattened({k: v.dequantize() for k, v in value.items()})


def test_torchscript_with_weights_in_the_module_and_frozen():
    script = torch.jit.trace(Net().eval(), torch.tensor([1, 2]))
    torch.jit.save(script, stream := io.BytesIO())
    assert contents(model := tensorio.open(stream.getvalue())) == flattened(script)
    assert "pickle_imports" not in model.metadata
    torch.jit.save(torch.jit.freeze(script), stream := io.BytesIO())
    frozen = tensorio.load(stream.getvalue())
    assert all(name.startswith("constants.") for name in frozen)
    assert any(np.array_equal(array, script.embed.weight.detach()) for array in frozen.values())


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_an_archive_that_was_zipped_again(method):
    def reordered(name, data):
        return [("archive/", b""), ("archive/notes", b"hi"), (name, data)] if name.endswith(".pkl") else [(name, data)]

    data = rezipped(saved(value := views()), method, reordered)
    model = tensorio.open(data)
    assert contents(model) == contents(tensorio.load(data)) == flattened(loaded(data))
    model["slice"] = value["slice"] = torch.ones(2)
    assert flattened(loaded(resaved(model))) == flattened(value)


def test_a_big_endian_archive():
    def swapped(name, data):
        if "/data/" in name:
            data = np.frombuffer(data, "u2").byteswap().tobytes()
        return [(name, b"big" if name.endswith("byteorder") else data)]

    value = {"a": torch.arange(6, dtype=torch.int16).reshape(2, 3).T, "b": torch.tensor([1.5, -3]).bfloat16()}
    data = rezipped(saved(value), change=swapped)
    model = tensorio.open(data)
    assert contents(model) == flattened(loaded(data)) == flattened(value)
    model["a"], model["c"] = value["a"], value["c"] = -value["a"], torch.tensor([2.5])
    assert flattened(loaded(resaved(model))) == flattened(value)


def test_shards(tmp_path):
    state = Net().state_dict()
    homes = {name: f"pytorch_model-{number % 2}.bin" for number, name in enumerate(state)}
    for number, shard in enumerate(sorted(set(homes.values()))):
        part = {name: state[name] for name in state if homes[name] == shard}
        torch.save(part, tmp_path / shard, _use_new_zipfile_serialization=bool(number))
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    with tensorio.open(tmp_path) as model:
        assert (model.format, len(model.files), contents(model)) == ("torch", 3, flattened(state))


@both_layouts
def test_a_pickle_that_would_make_a_folder_opens_and_makes_none(layout, tmp_path):
    data = saved({"w": torch.ones(2), "hook": MakesFolder(str(tmp_path / "made"))}, **layout)
    model, name = tensorio.open(data), f"{os.mkdir.__module__}.mkdir"
    assert model.metadata["hook"] == {"class": name, "arguments": [str(tmp_path / "made")]}
    report = tensorio.check(data)
    assert report.ok and name in report.notes[0].message
    model["w"] = np.ones(3)
    assert tensorio.load(resaved(model))["w"].shape == (3,)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_command_needs_no_torch(tmp_path):
    state = Net().state_dict()
    torch.save({"state_dict": state, "args": argparse.Namespace(), "other": torch.ones(1)}, tmp_path / "last.ckpt")
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}

    def run(*words):
        command = [sys.executable, "-m", "tensorio", *words]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True).stdout

    assert "argparse.Namespace" in run("inspect", "last.ckpt")
    run("convert", "last.ckpt", "model.safetensors", "--select", "state_dict")
    reference = pytest.importorskip("safetensors.torch")
    assert flattened(reference.load_file(tmp_path / "model.safetensors")) == flattened(state)


@given(fuzz.models("torch"))
def test_torch_loads_generated_files_with_weights_only(example):
    files = [data for name, data in example.files.items() if not name.endswith(".json")]
    assert {k: v for data in files for k, v in flattened(loaded(data)).items()} == contents(example.tensors)


@pytest.mark.parametrize("options", [{"unusual": True}, {"large": True}], ids=str)
def test_torch_loads_unusual_and_large_generated_files(options, tmp_path):
    for seed in range(25):
        example = fuzz.example("torch", seed, **options)
        write_files(tmp_path, example.files)
        shards = [torch.load(tmp_path / name, weights_only=False) for name in example.files if "json" not in name]
        assert {k: v for shard in shards for k, v in flattened(shard).items()} == contents(example.tensors)
