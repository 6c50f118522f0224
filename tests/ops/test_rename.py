"""`rename=`, `diff(shapes=True)`, and the advice that leads to them."""

import numpy as np
import pytest

import tensorio
from tests.support import ROOT
from tests.support.web_server import WebServer

RNG = np.random.default_rng(0)
PLAIN = {name: RNG.normal(size=(4, 4)).astype("f4") for name in ("a.0.weight", "a.1.weight", "b.weight")}
WRAPPED = {f"module.{name}": values for name, values in PLAIN.items()}
DROP = {"module.*": "*"}


def saved(path, arrays, **options):
    tensorio.save(path, arrays, **options)
    return path


def assert_holds(path, expected, **options):
    found = tensorio.load(path, **options)
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(found[name], values, strict=True)


@pytest.mark.parametrize(
    ("rules", "names"),
    [
        ({"*.*.weight": "{x}*/*"}, ["{x}a/0", "{x}a/1", "b.weight"]),
        ({"a.1.*": "first.*", "a.*": "second.*"}, ["second.0.weight", "first.weight", "b.weight"]),
        ({"a.0.*": "a.1.*", "a.1.*": "a.0.*"}, ["a.1.weight", "a.0.weight", "b.weight"]),
    ],
)
@pytest.mark.parametrize("name", ["m.safetensors", "m.pt", "m.npz", "m.gguf"])
def test_rules(tmp_path, rules, names, name):
    source, expected = saved(tmp_path / name, PLAIN), dict(zip(names, PLAIN.values(), strict=True))
    assert_holds(source, expected, rename=rules)
    tensorio.convert(source, tmp_path / f"new-{name}", rename=rules)
    assert_holds(tmp_path / f"new-{name}", expected)


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ({"a.*.weight": "a"}, "'a.0.weight' and 'a.1.weight' would both"),
        ({"a.0.*": "b.*"}, "would both be renamed to 'b.weight'"),
        ({"c.*": "*"}, "matches no tensor"),
        ({"a.?.weight": "x"}, "matches no tensor"),
        ({"a.*": "*", "a.0.*": "*"}, "'a.0.*' matches no tensor"),
        ({"a.*": "*.*"}, "no more `\\*`"),
        ("a=b", "maps old names"),
    ],
)
def test_bad_rules(tmp_path, rules, cause):
    with pytest.raises(tensorio.Error, match=cause):
        tensorio.load(saved(tmp_path / "m.npz", PLAIN), rename=rules)


def test_a_graph_keeps_its_names():
    with pytest.raises(tensorio.Error, match="hold only weights"):
        tensorio.load(next((ROOT / "samples").rglob("*.onnx")), rename={"*": "x.*"})


def test_metadata_and_shards_stay(tmp_path):
    source = saved(tmp_path / "a.safetensors.index.json", WRAPPED, metadata={"by": "me"}, shard_size=64)
    tensorio.convert(source, result := tmp_path / "b.safetensors.index.json", rename=DROP, exclude="b.*")
    with tensorio.open(result) as model:
        assert list(model) == ["a.0.weight", "a.1.weight"]
        assert len({tensor.file for tensor in model.tensors.values()}) == 2
        assert model.metadata["by"] == "me"


@pytest.mark.parametrize("wrapper", ["module.", "_orig_mod.", "module._orig_mod."])
def test_torch_loads_what_the_note_advises(tmp_path, cli, wrapper):
    torch = pytest.importorskip("torch")
    net = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    torch.save({"epoch": 3, "model": net.state_dict(prefix=wrapper)}, source := tmp_path / "last.pt")
    report = tensorio.check(source)
    (note,) = report.notes
    assert report.ok and f"--rename '{(rule := f'model.{wrapper}*=model.*')}'" in note.message
    assert cli("convert", source, tmp_path / "plain.pt", "--rename", rule).code == 0
    result = torch.load(tmp_path / "plain.pt")
    assert result["epoch"] == 3 and torch.equal(result["model"]["0.weight"], net[0].weight)
    net.load_state_dict(result["model"])
    assert not tensorio.check(tmp_path / "plain.pt").notes


@pytest.mark.parametrize("form", ["key", "extra state", "sparse", "module"])
def test_a_rename_that_would_tear_a_checkpoint_is_refused_and_not_advised(tmp_path, cli, form):
    torch = pytest.importorskip("torch")
    net = torch.nn.Sequential(torch.nn.Linear(2, 3))
    more = {"extra state": {"0._extra_state": {"mode": 1}}, "sparse": {"edges": torch.eye(2).to_sparse()}}
    state = net.state_dict() | more.get(form, {})
    held = {"key": {"module": state, "step": 1}, "module": torch.nn.ModuleDict({"module": net})}
    torch.save(held.get(form) or {f"module.{key}": state[key] for key in state}, source := tmp_path / "last.pt")
    result = cli("convert", source, out := tmp_path / "out.pt", "--rename", "module.*=*")
    assert result.code == 2 and "--select" in result.err and not out.exists()
    assert "`tensorio convert IN OUT --select module`" in tensorio.check(source).notes[0].message
    assert cli("convert", source, out, "--select", "module").code == 0
    assert torch.load(out).keys() == state.keys()


def test_a_layer_called_module_is_no_wrapper(tmp_path):
    assert not tensorio.check(saved(tmp_path / "m.pt", WRAPPED | PLAIN)).notes


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
def test_scales_follow_their_tensor_or_it_is_refused(tmp_path):
    torch = pytest.importorskip("torch")
    codes = torch.quantize_per_tensor(torch.tensor(PLAIN["b.weight"]), 0.1, 0, torch.qint8)
    torch.save({"module.w": codes}, source := tmp_path / "q.pt")
    assert tensorio.diff(source, {"w": codes.dequantize()}, rename=DROP).same
    with pytest.raises(tensorio.Error, match="lose its scale"):
        tensorio.convert(source, tmp_path / "out.pt", rename=DROP)
    tensorio.convert(source, tmp_path / "out.pt", rename=DROP, dequantize=True)
    assert torch.equal(torch.load(tmp_path / "out.pt")["w"], codes.dequantize())


def test_diff_and_update_suggest_the_rule(tmp_path, cli):
    tuned = {name: values + 1 for name, values in WRAPPED.items()}
    model, new = saved(tmp_path / "m.safetensors", PLAIN), saved(tmp_path / "new.pt", tuned)
    out, expected = tmp_path / "out.safetensors", {name: values + 1 for name, values in PLAIN.items()}
    for flags in ([], ["--shapes"]):
        result = cli("diff", new, model, *flags)
        assert result.code == 1 and "--rename 'module.*=*'" in result.out
    assert cli("diff", new, model, "--shapes", "--rename", "module.*=*").code == 0
    for flags in ([], ["--like", model]):
        assert "--rename 'module.*=*'" in cli("update", model, new, "-o", out, *flags).err
        assert cli("update", model, new, "-o", out, "-f", "--rename", "module.*=*", *flags).code == 0
        assert_holds(out, expected)
    tensorio.update(model, expected, out, like=WRAPPED, rename=DROP)
    assert_holds(out, expected)
    with pytest.raises(tensorio.Error, match="matches no tensor"):
        tensorio.update(model, expected, out, like=PLAIN, rename=DROP)


def test_shapes_need_only_the_header(tmp_path):
    source = saved(tmp_path / "m.safetensors", PLAIN)
    source.write_bytes(source.read_bytes()[: -3 * 64])
    zeros = {name: np.zeros((4, 4), "f2") for name in PLAIN}
    assert tensorio.diff(source, zeros, shapes=True).same
    model = {"a.0.weight": np.zeros((4, 4)), "a.1.weight": np.zeros((2, 8)), "c.weight": np.zeros(1)}
    assert [item[:3] for item in tensorio.diff(source, model, shapes=True).unexplained] == [
        ("a.1.weight", "a.1.weight", "the shapes (4, 4) and (2, 8) differ"),
        (None, "c.weight", "missing: only in the second"),
        ("b.weight", None, "unexpected: only in the first"),
    ]
    assert tensorio.diff(source, model, shapes=True, subset=True, exclude=["a.1.*", "c.*"]).same


@pytest.mark.parametrize("name", ["m.safetensors.index.json", "m.bin.index.json"])
def test_shapes_are_not_compared_without_a_shard(tmp_path, name):
    source = saved(tmp_path / name, PLAIN, shard_size=64)
    next(tmp_path.glob("*-00002-of-*")).unlink()
    with pytest.raises(tensorio.FormatError, match="00002-of-00003"):
        tensorio.diff(PLAIN, source, shapes=True, subset=True)


def test_shapes_by_url_fetch_little(tmp_path):
    for module in ("fsspec", "aiohttp", "tenacity"):
        pytest.importorskip(module)
    arrays = {f"w{number}": np.zeros(1 << 20, "f4") for number in range(4)}
    saved(tmp_path / "m.safetensors", arrays)
    with WebServer(tmp_path) as server:
        assert tensorio.diff(f"{server.url}/m.safetensors", arrays, shapes=True).same
        assert 0 < sum(server.sizes) < 1 << 20


def test_misfits_come_before_values(tmp_path, cli):
    other = {"a.0.weight": PLAIN["a.0.weight"] + 1, "a.1.weight": np.ones((2, 3), "f4")}
    assert [item.a for item in tensorio.diff(PLAIN, other).unexplained] == ["a.1.weight", "b.weight", "a.0.weight"]
    text = cli("diff", saved(tmp_path / "a.npz", PLAIN), saved(tmp_path / "b.npz", other)).out
    assert max(text.index("a.1.weight"), text.index("b.weight")) < text.index("a.0.weight")
