import argparse
import io
import json
import zipfile

import ml_dtypes
import numpy as np
import pytest

import tensorio
from tests.formats.torch.reference import (
    Net,
    both_layouts,
    flattened,
    is_refused_by_torch,
    loaded,
    resaved,
    saved,
    torch,
)
from tests.formats.torch.test_reading import Tagged, views
from tests.support import contents

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")

ARRAYS = {
    "w": np.asfortranarray(np.arange(6, dtype=">f4").reshape(2, 3)),
    "größe": np.array(True),
    "empty": np.zeros((0, 2)),
    "half": np.array([1.5, -2], ml_dtypes.bfloat16),
    "eight": np.array([1.5, -2], ml_dtypes.float8_e4m3fn),
    "wide": np.array([1 << 63], np.uint64),
    "large": np.arange(1_300_000, dtype="f4"),
}


@pytest.mark.parametrize("name", ["x.pt", "pytorch_model.bin"])
def test_torch_maps_new_files_with_weights_only(name, tmp_path):
    tensorio.save(tmp_path / name, ARRAYS, {"epoch": 3, "names": ["cat"]})
    assert zipfile.ZipFile(tmp_path / name).testzip() is None
    found = torch.load(tmp_path / name, weights_only=True, mmap=True)
    assert (flattened(found), found["epoch"], found["names"]) == (contents(ARRAYS), 3, ["cat"])
    assert {tensor.offset % 64 for tensor in tensorio.open(tmp_path / name).tensors.values()} == {0}


@pytest.mark.parametrize(
    ("tensors", "metadata", "cause"),
    [
        ({"a": np.array(["x"])}, None, "cannot hold"),
        ({"a": [1]}, {"a": 1}, "names both"),
        ({}, {"a": print}, "metadata"),
    ],
)
def test_what_a_checkpoint_cannot_hold(tensors, metadata, cause):
    with pytest.raises(tensorio.Error, match=cause):
        tensorio.save(io.BytesIO(), tensors, metadata, format="torch")


def read_shards(index):
    homes = json.loads(index.read_text("utf-8"))["weight_map"]
    shards = {shard: flattened(torch.load(index.parent / shard, mmap=True)) for shard in homes.values()}
    assert sum(map(len, shards.values())) == len(homes)
    return {name: shards[shard][name] for name, shard in homes.items()}


def test_shards_are_written_edited_and_joined(tmp_path):
    index, arrays = tmp_path / "pytorch_model.bin.index.json", dict(ARRAYS)
    tensorio.save(index, arrays, shard_size=30)
    assert read_shards(index) == contents(arrays)
    with tensorio.open(index) as model:
        assert model.files[1].startswith("pytorch_model-00001-of-")
        model["w"], model["new"] = arrays["w"], arrays["new"] = np.ones(9), np.ones(2)
        del model["half"], arrays["half"]
        model.save(index)
    assert read_shards(index) == contents(arrays)
    tensorio.convert(index, tmp_path / "one.pt")
    assert flattened(torch.load(tmp_path / "one.pt")) == contents(arrays)


@both_layouts
@pytest.mark.parametrize("name", views())
def test_an_edit_changes_that_name_alone(layout, name):
    value = views()
    model = tensorio.open(saved(value, **layout))
    model[name] = value[name] = (
        (torch.arange(value[name].numel()) + 100).reshape(value[name].shape).to(value[name].dtype)
    )
    assert flattened(loaded(data := resaved(model))) == flattened(value)
    assert layout or zipfile.ZipFile(io.BytesIO(data)).testzip() is None


@both_layouts
def test_an_edit_in_place_gives_what_torch_would_have_written(layout):
    flat = torch.arange(10.0)
    value = {"a": flat[:4], "b": flat[4:], "t": torch.rand(3, 2).T}
    model = tensorio.open(saved(value, **layout))
    for name in "b", "t":
        model[name] = value[name].neg_()
    ours, theirs = resaved(model), saved(value, **layout)
    stop = None if layout else theirs.index(b".data/serialization_id")  # which is a hash of the CRCs
    assert (len(ours), ours[:stop]) == (len(theirs), theirs[:stop])


@both_layouts
@pytest.mark.parametrize("protocol", [2, 4])
def test_a_tied_parameter_of_a_module_is_untied_unless_both_names_change_alike(layout, protocol):
    data = saved(
        {"model": Net(), "args": argparse.Namespace(tags={"a"}, raw=b"\xff")}, pickle_protocol=protocol, **layout
    )
    model = tensorio.open(data)
    model["model.head.weight"] = np.ones((5, 4), "f4")
    found = loaded(resaved(model), weights_only=False)
    assert found["args"] == argparse.Namespace(tags={"a"}, raw=b"\xff")
    assert found["model"].head.weight.requires_grad and found["model"].head.weight.sum() == 20
    assert found["model"].embed.weight.equal(Net().embed.weight)
    model["model.embed.weight"] = np.ones((5, 4), "f4")
    for options in {}, {"dtype": "float16"}:
        net = loaded(resaved(model, **options), weights_only=False)["model"]
        assert net.head.weight is net.embed.weight and net.embed.weight.sum() == 20


def test_a_container_under_two_names_is_copied():
    state = {"layer": [(torch.ones(2), torch.ones(3))], "gone": torch.ones(1)}
    model = tensorio.open(saved({"model": state, "ema": state}))
    model["ema.layer.0.0"], model["ema.layer.0.1"], model["model.new"] = np.zeros(2), np.zeros(5), np.ones(1)
    del model["model.gone"]
    assert flattened(loaded(resaved(model))) == contents(model)


def test_an_edit_that_a_cycle_would_undo_is_refused():
    shared = {"w": torch.ones(2)}
    shared["child"] = {"parent": shared}
    model = tensorio.open(saved({"a": shared, "b": shared}))
    model["a.w"] = np.zeros(2, "f4")
    with pytest.raises(tensorio.Error, match="refer to each other"):
        resaved(model)


@both_layouts
def test_tensors_are_added_removed_and_cast_within_a_nested_checkpoint(layout):
    model = tensorio.open(
        saved({"state_dict": Net().state_dict(), "epoch": 7, "list": [torch.ones(9000)] * 2}, **layout)
    )
    model["state_dict.extra.weight"], model["top"] = np.ones(2, "f4"), np.arange(3)
    del model["state_dict.body.0.bias"], model["list.0"], model["list.1"]
    found = loaded(data := resaved(model, dtype="bfloat16", keep=["*.running_*"]))
    state = found["state_dict"]
    assert (found["epoch"], found["list"], found["top"].tolist()) == (7, [None, None], [0, 1, 2])
    assert "body.0.bias" not in state and state._metadata["body.1"] == {"version": 2}
    assert (state["extra.weight"].dtype, state["body.1.running_var"].dtype) == (torch.bfloat16, torch.float32)
    assert state["embed.weight"].equal(Net().embed.weight.bfloat16())
    assert len(data) < 9000


@pytest.mark.parametrize("protocol", [2, 5])
def test_each_kind_of_tensor_stays_of_its_kind(protocol):
    matrix, new = torch.eye(3), np.array([[0, 2, 0], [0, 0, 0], [1, 0, 4]], "f4")
    tagged = matrix.clone().as_subclass(Tagged)
    tagged.note = "kept"
    value = {"coo": matrix.to_sparse(), "csr": matrix.to_sparse_csr(), "csc": matrix.to_sparse_csc()}
    value |= {"array": np.eye(3, dtype="f4"), "tagged": tagged[:], "noted": tagged, "other": np.ones(500)}
    model = tensorio.open(saved(value, pickle_protocol=protocol))
    for name in list(model)[:-1]:
        model[name] = new[:, :2] if name == "noted" else new
    found = loaded(resaved(model), weights_only=False)
    assert flattened(found) == contents(model)
    assert found["noted"].note == "kept"
    for name, old in value.items():
        assert (type(found[name]), getattr(found[name], "layout", None)) == (type(old), getattr(old, "layout", None))


def test_floats_for_a_quantized_tensor_take_its_scales():
    quantized = torch.quantize_per_channel(
        torch.zeros(2, 2), torch.tensor([0.5, 0.25]), torch.tensor([0, 3]), 0, torch.qint8
    )
    model = tensorio.open(saved({"q": quantized, "tied": quantized}))
    model["q"] = np.array([[1, -1.5], [0.25, 2]])
    found = loaded(resaved(model))
    assert (found["q"].dequantize().tolist(), found["tied"].dequantize().abs().sum()) == ([[1, -1.5], [0.25, 2]], 0)
    with pytest.raises(tensorio.Error, match="do not fit its scales"):
        model["q"] = np.full((2, 2), 100.0)


def test_edited_torchscript_runs():
    net, tokens = Net().eval(), torch.tensor([1, 2])
    torch.jit.save(torch.jit.script(net), stream := io.BytesIO())
    model = tensorio.open(stream.getvalue())
    net.head.weight = torch.nn.Parameter(torch.rand(5, 4))
    model["head.weight"], model["body.0.bias"] = net.head.weight, net.body[0].bias.detach().fill_(1).double()
    assert torch.jit.load(io.BytesIO(resaved(model)))(tokens).equal(net(tokens))
    with pytest.raises(tensorio.Error, match="shape"):
        model["head.weight"] = np.ones(3)


@pytest.mark.parametrize("options", [{}, {"dtype": "float64"}], ids=str)
def test_a_recurrent_module_lists_its_weights_once_and_computes_with_edits(options):
    lstm, steps = torch.nn.LSTM(2, 3), torch.ones(4, 1, 2)
    torch.jit.save(torch.jit.script(lstm), stream := io.BytesIO())
    models = [tensorio.open(saved(lstm)), tensorio.open(stream.getvalue())]
    for model in models:
        assert list(model) == list(lstm.state_dict())
        model["weight_ih_l0"] = lstm.weight_ih_l0.detach().fill_(0.5)
    if options:
        lstm, steps = lstm.double(), steps.double()
    pickled, script = (resaved(model, **options) for model in models)
    for module in loaded(pickled, weights_only=False), torch.jit.load(io.BytesIO(script)):
        run = getattr(module, "forward__0", module)  # TorchScript numbers the overloads
        assert run(steps)[0].allclose(lstm(steps)[0])


def test_a_new_layout_does_not_promise_torchs_offsets(tmp_path):
    model = tensorio.open(saved({"a": torch.ones(100), "b": torch.ones(3)}))
    model["a"] = np.arange(7.0)
    model.save(tmp_path / "a.pt")
    with torch.utils.serialization.config.patch({"load.calculate_storage_offsets": True}):
        assert flattened(torch.load(tmp_path / "a.pt", mmap=True)) == contents(model)


def test_a_dtype_that_torch_would_not_load_from_a_layout_is_refused():
    value = {"w": torch.ones(2, dtype=torch.uint16)}
    data = saved(value, _use_new_zipfile_serialization=False)
    assert is_refused_by_torch(data) and "cannot load" in tensorio.check(data).findings[0].message
    model = tensorio.open(saved({}, _use_new_zipfile_serialization=False))
    model.update(value)
    with pytest.raises(tensorio.Error, match="stream layout cannot hold uint16"):
        resaved(model)


def test_shards_of_a_checkpoint_with_more_than_weights_are_refused(tmp_path):
    data = saved({"state_dict": {"w": torch.ones(2)}, "epoch": 3})
    with pytest.raises(tensorio.Error, match="'epoch' would be lost"):
        tensorio.convert(data, index := tmp_path / "a.bin.index.json")
    tensorio.convert(data, index, select="state_dict")
    assert read_shards(index) == flattened({"w": torch.ones(2)})


def test_dequantizing_keeps_the_rest_of_a_checkpoint(tmp_path):
    quantized = torch.quantize_per_tensor(torch.rand(3), 0.1, 2, torch.quint8)
    tensorio.convert(saved({"pair": (quantized, torch.ones(1)), "epoch": 3}), tmp_path / "a.pt", dequantize=True)
    found = torch.load(tmp_path / "a.pt")
    assert found["pair"][0].equal(quantized.dequantize()) and list(found) == ["pair", "epoch"]


def test_select_keeps_the_entries_of_a_dict_in_a_list(tmp_path):
    optimizer = {"state": {0: {"exp_avg": torch.ones(2)}}, "param_groups": [{"lr": 0.5}]}
    for select, take in ("optimizers.0", lambda found: found), ("optimizers", lambda found: found["0"]):
        tensorio.convert(saved({"optimizers": [optimizer]}), path := tmp_path / "out.pt", select=select)
        found = take(torch.load(path))
        assert found["param_groups"] == [{"lr": 0.5}] and found["state"][0]["exp_avg"].tolist() == [1, 1]


@pytest.mark.parametrize("options", [{}, {"select": "net"}])
def test_shards_lose_no_entry_that_is_no_tensor(tmp_path, options):
    index = json.dumps({"weight_map": {"net.weight": "a.bin"}}).encode()
    files = {"m.bin.index.json": index, "a.bin": saved({"net.weight": torch.ones(2), "net._extra_state": "fp8"})}
    with pytest.raises(tensorio.Error, match=r"'net\._extra_state' is no tensor"):
        tensorio.convert(files, tmp_path / "out.pt", **options)


def test_select_takes_one_branch_in_every_job(tmp_path):
    state = Net().state_dict()
    torch.save({"state_dict": state, "optimizer": {"step": torch.ones(1)}}, source := tmp_path / "last.ckpt")
    assert contents(tensorio.load(source, select="state_dict")) == flattened(state)
    tensorio.convert(source, tmp_path / "flat.pt", select="state_dict")
    Net().load_state_dict(torch.load(tmp_path / "flat.pt", mmap=True))
    tensorio.save(old := tmp_path / "old.safetensors", {name: torch.zeros_like(t) for name, t in state.items()})
    assert not tensorio.diff(source, old, select="state_dict").same
    tensorio.update(old, source, new := tmp_path / "new.safetensors", select="state_dict")
    assert contents(tensorio.load(new)) == flattened(state)
    assert tensorio.diff(source, new, select="state_dict").same
    with pytest.raises(tensorio.Error, match="'state_dict', 'optimizer'"):
        tensorio.load(source, select="model")


def test_torch_tensors_are_taken_as_they_come(tmp_path):
    net = Net().bfloat16()
    tensorio.save(path := tmp_path / "a.pt", net.named_parameters())
    assert flattened(torch.load(path)) == flattened(dict(net.named_parameters()))
    assert tensorio.diff(path, net.named_parameters()).same
    with torch.no_grad():
        net.embed.weight += 1
    assert tensorio.update(path, net.named_parameters(), path) == ["embed.weight"]
    assert flattened(torch.load(path)) == flattened(dict(net.named_parameters()))
    tensorio.save(path, value := views())
    assert flattened(torch.load(path)) == flattened(value)


@both_layouts
@pytest.mark.parametrize("whole", [False, True], ids=["state dict", "module"])
def test_update_gives_tied_names_the_new_value_together(layout, whole, tmp_path):
    net = Net()
    torch.save(net if whole else net.state_dict(), path := tmp_path / "a.pt", **layout)
    net.embed.weight.detach().add_(1)
    assert tensorio.update(path, net.named_parameters(), path) == ["embed.weight", "head.weight"]
    found = torch.load(path, weights_only=not whole)
    state = found.state_dict() if whole else found
    assert state["embed.weight"].data_ptr() == state["head.weight"].data_ptr()
    (fresh := Net()).load_state_dict(state)
    assert fresh.embed.weight.equal(net.embed.weight)


def test_update_unties_names_that_are_given_different_values(tmp_path):
    data, new = saved(dict.fromkeys("abc", torch.zeros(2))), {"a": torch.ones(2), "b": torch.zeros(2)}
    with pytest.raises(tensorio.Error, match="'c', tied to them, must be given"):
        tensorio.update(data, new, tmp_path / "a.pt")
    tensorio.update(data, new := {**new, "c": torch.full((2,), 2.0)}, tmp_path / "a.pt")
    assert flattened(torch.load(tmp_path / "a.pt")) == flattened(new)


@pytest.mark.parametrize("name", ["model.safetensors", "model.safetensors.index.json"])
def test_safetensors_made_from_a_checkpoint_say_so_to_transformers(name, tmp_path):
    safetensors = pytest.importorskip("safetensors")
    tensorio.convert(saved(Net().state_dict()), tmp_path / name)
    (path,) = tmp_path.glob("*.safetensors")
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata() == {"format": "pt"}


def test_a_tensor_on_the_meta_device_is_not_dropped_unasked(tmp_path):
    net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2, bias=False, device="meta"))
    torch.save({"dict": net.state_dict(), "module": net}, path := tmp_path / "m.pt")
    for branch in "dict", "module":
        with pytest.raises(tensorio.Error, match=r"meta device.*exclude=\['1.weight'\]"):
            tensorio.convert(path, tmp_path / "m.safetensors", select=branch)
        tensorio.convert(path, tmp_path / "m.safetensors", select=branch, exclude="1.weight")
        tensorio.convert(path, tmp_path / "out.pt", select=branch)
        assert torch.load(tmp_path / "out.pt").keys() == net.state_dict().keys()
        for shapes in False, True:
            with pytest.raises(tensorio.Error, match="meta device"):
                tensorio.diff(path, tmp_path / "m.safetensors", select=branch, shapes=shapes)
        assert tensorio.diff(path, tmp_path / "m.safetensors", select=branch, exclude="1.weight").same
        with pytest.raises(tensorio.Error, match=r"1\.weight"):
            tensorio.update(tmp_path / "m.safetensors", path, tmp_path / "new.safetensors", select=branch)
    with tensorio.open(path) as model, pytest.raises(tensorio.Error, match="meta device"):
        tensorio.save(tmp_path / "m.npz", model)
