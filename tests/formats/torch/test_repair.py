"""Checkpoints that are sound and yet do not load: what `check` notes, what `repair` makes of them, and cut files."""

import argparse
import collections
import io
import pathlib

import numpy as np
import pytest

import tensorio
from tests.formats.torch.reference import Net, both_layouts, flattened, loaded, rezipped, saved, torch
from tests.formats.torch.test_reading import views
from tests.support import contents

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")

STATE = Net().state_dict()


def with_pickle_changed(data, old, new):
    def change(name, member):
        return [(name, member.replace(old, new) if name.endswith("data.pkl") else member)]

    return rezipped(data, change=change)


@both_layouts
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_repaired_checkpoint_loads_with_the_defaults_nested_as_it_was(layout, protocol, tmp_path):
    arguments = argparse.Namespace(out=pathlib.PurePosixPath("/runs/a"), log=pathlib.PureWindowsPath("C:\\b"), lr=0.1)
    plain = {"tags": {"a"}, "raw": (b"", b"\xff" * 2000, bytearray(b"x")), "long": "é" * 2000, "dtype": torch.half}
    value = {"model": STATE, "views": views(), "args": arguments, "again": arguments, **plain}
    value |= {"best": np.float32(0.5), "name": np.str_("é"), "counts": collections.defaultdict(list, a=[np.int64(3)])}
    value |= {"random": np.arange(6, dtype=">u4").reshape(2, 3).T, "sparse": torch.eye(2).to_sparse()}
    value |= {"q": torch.quantize_per_channel(torch.rand(2, 2), torch.rand(2), torch.tensor([0, 3]), 0, torch.qint8)}
    with pytest.raises(Exception, match="Weights only load failed"):
        loaded(data := saved(value, pickle_protocol=protocol, **layout))
    actions = " ".join(tensorio.repair(data, path := tmp_path / "a.pt"))
    assert all(word in actions for word in ("Namespace", "PurePosixPath", "numpy scalars", "numpy arrays"))
    found = torch.load(path, mmap=True)
    assert list(found) == list(value) and flattened(found) == flattened(value)
    assert found["args"] == {"out": "/runs/a", "log": "C:\\b", "lr": 0.1} and found["again"] is found["args"]
    assert {key: found[key] for key in plain} == plain
    assert (found["best"], found["name"], found["counts"]) == (0.5, "é", {"a": [3]})
    assert found["model"]._metadata == STATE._metadata and found["q"].equal(value["q"])
    assert found["model"]["head.weight"].data_ptr() == found["model"]["embed.weight"].data_ptr()
    assert not tensorio.check(path).notes and tensorio.repair(path, tmp_path / "b.pt") == []


def test_a_device_is_noted_and_repaired(tmp_path):
    data = with_pickle_changed(saved(STATE), b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:9")
    with pytest.raises(RuntimeError, match="CUDA"):
        loaded(data)
    (note,) = tensorio.check(data).notes
    assert "cuda:9" in note.message and "cuda:9" in tensorio.repair(data, tmp_path / "a.pt")[0]
    assert flattened(torch.load(tmp_path / "a.pt")) == flattened(STATE)


def test_a_path_that_loads_on_one_system_is_noted_and_repaired(tmp_path):
    data = with_pickle_changed(saved({"p": pathlib.PureWindowsPath("C:/a")}), b"PureWindowsPath", b"WindowsPath")
    assert any("only on Windows" in note.message for note in tensorio.check(data).notes)
    tensorio.repair(data, tmp_path / "a.pt")
    assert torch.load(tmp_path / "a.pt") == {"p": "C:\\a"}


@both_layouts
def test_a_whole_module_is_refused_with_the_way_to_its_weights(layout, tmp_path):
    data = saved({"optimizer": {"step": torch.ones(1)}, "net": Net()}, **layout)
    with pytest.raises(tensorio.Error, match=r"reference\.Net.*`select='net'`"):
        tensorio.repair(data, path := tmp_path / "a.pt")
    assert not path.exists()
    tensorio.convert(data, path, select="net")
    Net().load_state_dict(torch.load(path))


def test_a_damaged_weight_gets_no_new_crc_while_objects_are_made_plain(tmp_path):
    data = bytearray(saved({"model": STATE, "args": argparse.Namespace()}) + b"x" * 20)
    data[data.index(STATE["embed.weight"].numpy().tobytes())] ^= 1
    with pytest.raises(tensorio.Error, match="CRC-32"):
        tensorio.repair({"a.pt": data}, tmp_path / "a.pt")


def test_a_cut_checkpoint_gives_the_branch_that_is_whole(tmp_path):
    data = saved({"model": STATE, "epoch": 3, "optimizer": {"a": torch.ones(3), "b": torch.ones(5000)}})[:-9000]
    (path := tmp_path / "cut.pt").write_bytes(data)
    (finding,) = tensorio.check(path).findings
    assert "`select='model'`" in finding.message and "again" not in finding.message
    assert contents(tensorio.load(path, select="model", strict=False)) == flattened(STATE)
    with pytest.raises(tensorio.FormatError, match=r"optimizer\.b.*cut off"):
        tensorio.load(path, strict=False)
    with pytest.raises(tensorio.Error, match="cut off"):
        tensorio.open(path, strict=False).save(io.BytesIO(), dtype="float16")
    tensorio.convert(path, tmp_path / "a.pt", select="model", strict=False)
    assert flattened(torch.load(tmp_path / "a.pt")) == flattened(STATE)
    tensorio.convert(path, tmp_path / "b.pt", include="model.*", strict=False)
    found = torch.load(tmp_path / "b.pt")
    assert (flattened(found["model"]), found["epoch"]) == (flattened(STATE), 3)


@both_layouts
def test_wherever_a_file_is_cut_a_tensor_is_right_or_refused(layout):
    data, expected, counts = saved(STATE, **layout), flattened(STATE), set()
    for size in range(1, len(data), 23):
        try:
            model = tensorio.open({"a.pt": data[:size]}, strict=False)
        except tensorio.FormatError:
            continue
        whole = {name: model[name] for name, tensor in model.tensors.items() if tensor.encoding != "lost"}
        assert contents(whole).items() <= expected.items()
        counts.add(len(whole))
    assert len(counts) > 4


def script():
    torch.jit.save(torch.jit.script(Net()), stream := io.BytesIO())
    return stream.getvalue()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: saved(STATE), "a state dict"),
        (lambda: saved({"epoch": 1, "model": STATE}), "a training checkpoint, with tensors under model"),
        (lambda: saved(Net()), "a whole pickled module"),
        (lambda: saved(torch.ones(1)), "a single tensor"),
        (script, "TorchScript"),
    ],
    ids=range(5),
)
def test_inspect_says_which_kind_it_is(make, words, cli, tmp_path):
    (path := tmp_path / "a.pt").write_bytes(make())
    assert words in cli("inspect", path).out.splitlines()[1]


@pytest.mark.slow
def test_the_shard_of_a_dtensor_is_called_so_and_is_not_cast(cli, tmp_path):
    distributed, tensors = torch.distributed, pytest.importorskip("torch.distributed.tensor")
    fake = pytest.importorskip("torch.testing._internal.distributed.fake_pg")  # a group that opens no connection
    distributed.init_process_group("fake", rank=0, world_size=2, store=fake.FakeStore())
    try:
        shard = tensors.DTensor.from_local(torch.ones(2, 3), tensors.init_device_mesh("cpu", (2,)), [tensors.Shard(0)])
        torch.save({"w": shard}, path := tmp_path / "a.pt")
    finally:
        distributed.destroy_process_group()
    assert all("shard of" in cli(job, path).out for job in ("inspect", "check"))
    refusal = cli("convert", path, tmp_path / "b.pt", "--dtype", "bfloat16")
    assert refusal.code == 2 and "DTensor" in refusal.err and "--keep w.1._local_tensor" in refusal.err


def test_keys_that_would_become_one_are_refused(tmp_path):
    torch.save({"w": torch.ones(2), "seen": {pathlib.PurePosixPath("a"): 1, "a": 2}}, tmp_path / "m.pt")
    with pytest.raises(tensorio.Error, match="two keys"):
        tensorio.repair(tmp_path / "m.pt", tmp_path / "out.pt")
