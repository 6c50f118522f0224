"""Real exports of small networks: `diff` against their weights, and `update(like=)` against their runtimes."""

import copy
import functools

import numpy as np
import pytest

import tensorio
from tests.support import exports, networks
from tests.support.exports import arrays_of, torch, trained

NETWORKS = [exports.Convolutions, exports.Recurrent, exports.Attention]
CASES = [pytest.param(net, tool, id=f"{net.__name__}-{tool}") for net in NETWORKS for tool in exports.EXPORTERS]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Gives a network and the path of its export. Each is made once."""

    @functools.cache
    def made(network, exporter, is_trained=True):
        torch.manual_seed(0)
        net = trained(network(), 1) if is_trained else network().eval()
        return net, exports.export(net, exporter, tmp_path_factory.mktemp(exporter))

    return made


def named(result):
    return {name for item in result.unexplained for name in item[:2]}


def assert_computes_like(path, net, old_path, old_net):
    """The runtime must be about as near to PyTorch as it is with the exporter's own file."""
    x = exports.example_input(net)
    with torch.no_grad():
        new, old = net(x).numpy().ravel(), old_net(x).numpy().ravel()
    allowed = 5 * np.abs(exports.run(old_path, x) - old).max() + 2e-6 * np.abs(new).max()
    assert np.abs(exports.run(path, x) - new).max() <= allowed < np.abs(new - old).max() / 2


@pytest.mark.parametrize(("network", "exporter"), CASES)
def test_a_right_export_is_the_same(network, exporter, exported):
    net, path = exported(network, exporter)
    result = tensorio.diff(net.state_dict(), path)
    read = {name for match in result.matches for name in match.sources}
    assert result.same and read == {name for name in net.state_dict() if "num_batches" not in name}
    assert tensorio.diff(path, net.state_dict()).same


@pytest.mark.parametrize(("network", "exporter"), CASES)
def test_names_are_not_needed(network, exporter, exported):
    net, path = exported(network, exporter)
    arrays = [array for array in arrays_of(net).values() if array.dtype.kind == "f"]
    order = np.random.default_rng(0).permutation(len(arrays))
    assert tensorio.diff({f"t{number}": arrays[number] for number in order}, path).unexplained == []


@pytest.mark.parametrize("exporter", ["torchscript", "pnnx"])
@pytest.mark.parametrize("network", [exports.Convolutions, exports.Attention])
def test_an_untrained_network_is_the_same(network, exporter, exported):
    net, path = exported(network, exporter, is_trained=False)
    assert tensorio.diff(net.state_dict(), path).unexplained == []


@pytest.mark.parametrize(("network", "exporter"), CASES)
def test_each_spoiled_tensor_of_the_checkpoint_is_named(network, exporter, exported):
    net, path = exported(network, exporter)
    arrays = arrays_of(net)
    with tensorio.open(path) as model:
        for name, array in arrays.items():
            if array.dtype.kind == "f":
                spoiled = array.copy()
                spoiled[len(array) // 2] += 0.05
                assert name in named(tensorio.diff(arrays | {name: spoiled}, model, subset=True))


@pytest.mark.parametrize(("network", "exporter"), CASES)
def test_each_spoiled_tensor_of_the_export_is_a_near_miss(network, exporter, exported):
    net, path = exported(network, exporter)
    arrays = arrays_of(net)
    for name in {match.b for match in tensorio.diff(arrays, path).matches}:
        with tensorio.open(path) as model:
            spoiled = model[name].copy()
            spoiled.flat[spoiled.size // 3] += 0.125
            model[name] = spoiled
            found = [item for item in tensorio.diff(arrays, model).unexplained if item.b == name]
        assert found and all(item.a and item.error == pytest.approx(0.125, rel=0.02) for item in found), name


@pytest.mark.parametrize("exporter", ["dynamo", "pnnx"])
def test_swapped_gates_and_directions(exporter, exported):
    net, path = exported(exports.Recurrent, exporter)
    arrays = arrays_of(net)
    for number, (name, array) in enumerate(arrays.items()):
        gates = np.split(array, 3 if name.startswith(("gru", "last")) else 4)
        one = number % (len(gates) - 1)
        swapped = np.concatenate([*gates[:one], gates[one + 1], gates[one], *gates[one + 2 :]])
        assert name in named(tensorio.diff(arrays | {name: swapped}, path, subset=True))
    forward, backward = "lstm.weight_ih_l0", "lstm.weight_ih_l0_reverse"
    assert forward in named(tensorio.diff(arrays | {forward: arrays[backward], backward: arrays[forward]}, path))


@pytest.mark.parametrize("exporter", exports.EXPORTERS)
def test_wrong_statistics(exporter, exported):
    net, path = exported(exports.Convolutions, exporter)
    arrays = arrays_of(net)
    for part in ("running_mean", "running_var", "weight", "bias"):
        one, other = f"blocks.1.1.{part}", f"blocks.2.1.{part}"
        assert one in named(tensorio.diff(arrays | {one: arrays[other], other: arrays[one]}, path))
        for wrong in (arrays[one] * 1.5, arrays[one] + 0.03, arrays[one] - 0.03):
            assert one in named(tensorio.diff(arrays | {one: wrong}, path, subset=True))


@pytest.mark.parametrize("exporter", exports.EXPORTERS)
def test_a_transposed_square_weight(exporter, exported, tmp_path):
    net, path = exported(exports.Attention, exporter)
    arrays, name = arrays_of(net), "attention.out_proj.weight"
    for checkpoint, metadata in ((tmp_path / "w.pt", None), (tmp_path / "w.safetensors", {"format": "pt"})):
        tensorio.save(checkpoint, arrays, metadata)
        assert tensorio.diff(checkpoint, path).same
        tensorio.save(checkpoint, arrays | {name: arrays[name].T}, metadata)
        assert [item.a for item in tensorio.diff(checkpoint, path).unexplained] == [name]


@pytest.mark.parametrize("exporter", exports.EXPORTERS)
def test_weights_that_changed_layers(exporter, exported):
    net, path = exported(exports.Attention, exporter)
    arrays, one, other = arrays_of(net), "attention.out_proj.weight", "cross.out_proj.weight"
    assert {one, other} <= named(tensorio.diff(arrays | {one: arrays[other], other: arrays[one]}, path))


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_the_graph_names_the_module_of_a_weight_without_a_bias(exporter, tmp_path):
    net = torch.nn.Sequential(torch.nn.Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in range(3)))).eval()
    path, arrays = exports.export(net, exporter, tmp_path, torch.ones(1, 2, 4)), arrays_of(net)
    swapped = arrays | {"0.0.weight": arrays["0.1.weight"], "0.1.weight": arrays["0.0.weight"]}
    for prefix in ("", "model."):
        right, wrong = ({prefix + name: array for name, array in side.items()} for side in (arrays, swapped))
        assert tensorio.diff(right, path).same
        assert {item.a for item in tensorio.diff(wrong, path).unexplained} == {f"{prefix}0.{n}.weight" for n in (0, 1)}


def test_a_wrapper_may_hold_the_model_under_another_name(tmp_path):
    net = torch.nn.Sequential(torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))).eval()
    path = exports.export(net, "torchscript", tmp_path, torch.ones(1, 2, 4))
    arrays = {f"bert.{name}": array for name, array in arrays_of(net[0]).items()}
    assert tensorio.diff(arrays, path).same and not tensorio.diff(arrays, path).unplaced
    swapped = {name.translate(str.maketrans("01", "10")): array for name, array in arrays.items()}
    assert not tensorio.diff(swapped, path).same


def test_small_variances_and_a_bias_that_has_a_bound_among_its_values(tmp_path):
    layers = torch.nn.Conv2d(3, 32, 3, bias=False), torch.nn.BatchNorm2d(32, eps=1e-3), torch.nn.ReLU6()
    old, x = trained(torch.nn.Sequential(*layers), 1), torch.randn(1, 3, 5, 5) / 30
    old.shape = x.shape
    old[1].running_var.copy_(torch.logspace(-7, -4, 32))
    old[1].bias.data[0] = 0
    path, new = exports.export(old, "torchscript", tmp_path, x), trained(old, 2)
    tensorio.update(path, new.state_dict(), tmp_path / "new.onnx", like=old.state_dict())
    assert_computes_like(tmp_path / "new.onnx", new, path, old)


def test_a_subset_does_not_excuse_a_buffer_that_the_exporter_worked_into_a_grid(tmp_path):
    block = networks.Block(lambda m, x: m.layer(x) * (m.anchors * 8).expand(6, 4), {"anchors": torch.arange(4) / 8})
    block.layer = torch.nn.Linear(4, 4)
    net = torch.nn.Sequential(block).eval()
    path = exports.export(net, "dynamo", tmp_path, torch.ones(6, 4))
    stale = arrays_of(net) | {"0.anchors": np.float32([0.3, 0.7, 1.1, 2.3])}
    assert named(tensorio.diff(stale, path, subset=True)) == {"0.anchors", None}


def test_encodings_of_positions_are_no_weights(tmp_path):
    class Rotary(torch.nn.Linear):
        frequencies = 1e4 ** -(torch.arange(8) / 8)
        angles = torch.outer(torch.arange(512), frequencies)
        cosines, sines = angles.cos(), angles.sin()

        def forward(self, x):
            return super().forward(x * self.cosines + (x * self.frequencies).tanh() * self.sines)

    net = Rotary(8, 2).eval()
    path = exports.export(net, "torchscript", tmp_path, torch.ones(512, 8))
    result = tensorio.diff(net.state_dict(), path)
    assert result.same and len(result.set_aside) == 3
    for item in result.set_aside:
        with tensorio.open(path) as model:
            spoiled = model[item.b].copy()
            spoiled.flat[spoiled.size // 2] -= 0.005
            model[item.b] = spoiled
            assert named(tensorio.diff(net.state_dict(), model)) == {None, item.b}


@pytest.mark.parametrize("exporter", ["torchscript", "pnnx"])
def test_a_gain_of_zero(exporter, tmp_path):
    layers = [layer for _ in range(3) for layer in (torch.nn.Conv2d(4, 4, 1, bias=False), torch.nn.BatchNorm2d(4))]
    net = trained(torch.nn.Sequential(*layers), 1)
    live = arrays_of(net)
    net[1].weight.data.zero_(), net[5].weight.data.zero_()
    path, arrays = exports.export(net, exporter, tmp_path, torch.ones(1, 4, 2, 2)), arrays_of(net)
    assert tensorio.diff(arrays, path).unexplained == []
    assert not tensorio.diff(live, path, subset=True).same
    with pytest.raises(tensorio.Error, match="Export once more"):
        tensorio.update(path, live, tmp_path / f"new{path.suffix}", like=arrays)


def test_a_weight_that_pnnx_writes_into_the_graph(tmp_path):
    net = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 1), torch.nn.PReLU(init=0.1234567)).eval()
    path, arrays = exports.export(net, "pnnx", tmp_path, torch.ones(1, 2, 4, 4)), arrays_of(net)
    changed = arrays | {"1.weight": np.float32([0.2])}
    assert tensorio.diff(arrays, path).same and named(tensorio.diff(changed, path)) == {"1.weight", None}
    with pytest.raises(tensorio.Error, match=r"'1\.weight' changed"):
        tensorio.update(path, changed, tmp_path / "new.param", like=arrays)


@pytest.mark.parametrize("network", NETWORKS[:2])
def test_two_exporters_agree(network, exported):
    (_, one), (_, other) = (exported(network, exporter) for exporter in ("dynamo", "pnnx"))
    assert tensorio.diff(one, other).unexplained == []


@pytest.mark.parametrize(("network", "exporter"), CASES)
def test_update_like(network, exporter, exported, tmp_path):
    old, path = exported(network, exporter)
    new, out = trained(old, 2), tmp_path / path.name
    assert tensorio.update(path, old.state_dict(), out, like=old.state_dict()) == []
    assert tensorio.update(path, new.state_dict(), out, like=old.state_dict())
    assert_computes_like(out, new, path, old)
    assert tensorio.diff(new.state_dict(), out).same


@pytest.mark.parametrize(("network", "exporter"), [(exports.Convolutions, "torchscript"), (exports.Attention, "pnnx")])
def test_update_like_an_untrained_network_is_right_or_refused(network, exporter, exported, tmp_path):
    """Each tensor moves in turn, from a start at which many are equal."""
    old, path = exported(network, exporter, is_trained=False)
    moved, out, done = trained(old, 2).state_dict(), tmp_path / path.name, set()
    x = exports.example_input(old)
    for name in (name for name in moved if "num_batches" not in name):
        new = network().eval()
        new.load_state_dict(old.state_dict() | {name: moved[name]})
        try:
            tensorio.update(path, new.state_dict(), out, like=old.state_dict())
        except tensorio.Error as error:
            assert name in str(error)
            continue
        done.add(name)
        assert np.allclose(exports.run(out, x), new(x).detach().ravel(), atol=5e-4 if exporter == "pnnx" else 1e-5), (
            name
        )
    assert done >= {name for name, values in old.state_dict().items() if values.ndim > 2}


def test_plain_update_refuses_a_folded_weight(exported, tmp_path):
    old, path = exported(exports.Convolutions, "dynamo")
    out = tmp_path / "new.onnx"
    for new in (old, trained(old, 2), exports.Convolutions()):
        for name in ("blocks.0.0.weight", "blocks.1.0.weight", "blocks.1.0.bias", "blocks.5.0.weight"):
            with pytest.raises(tensorio.Error, match=f"batch norm folded into.*{name}.*like"):
                tensorio.update(path, new.state_dict(), out, include=name)
    with pytest.raises(tensorio.Error, match="batch norm folded into"):
        tensorio.update(path, old.named_parameters(), out, include="blocks.1.0.*")
    assert not out.exists()
    assert len(tensorio.update(path, trained(old, 2).state_dict(), out, include="head.3.*")) == 2


@pytest.mark.parametrize("how", ["dynamic", "per channel", "static"])
def test_integers_beside_a_scale(how, exported, tmp_path):
    quantization = pytest.importorskip("onnxruntime.quantization")
    old, source = exported(exports.Convolutions if how == "static" else exports.Attention, "torchscript")
    path, out, x = tmp_path / "int8.onnx", tmp_path / "new.onnx", exports.example_input(old)
    if how == "static":
        feeds = iter([{tensorio.open(source).container.graph.input[0].name: x.numpy()}])
        reader = type("Reader", (), {"get_next": lambda _: next(feeds, None)})()
        quantization.quantize_static(source, path, reader, op_types_to_quantize=["Conv", "Gemm"], per_channel=True)
    else:
        quantization.quantize_dynamic(source, path, op_types_to_quantize=["MatMul"], per_channel=how != "dynamic")
    arrays = arrays_of(old)
    result = tensorio.diff(arrays, path)
    assert result.unexplained == [] and 1e-3 < max(match.relative for match in result.matches) < 1e-2
    name = "blocks.1.0.weight" if how == "static" else "first.weight"
    assert name in named(tensorio.diff(arrays | {name: np.roll(arrays[name], 1, 0)}, path))
    new = trained(old, 2) if how != "static" else networks.moved(old, 2, 0.1)
    changed = tensorio.update(path, new.state_dict(), out, like=arrays)
    assert tensorio.diff(new.state_dict(), out).same and out.stat().st_size == path.stat().st_size
    assert bool(changed.notes) == (how == "static")
    if how != "static":
        assert_computes_like(out, new, path, old)
    else:
        wanted = new(x).detach().numpy().ravel()
        assert np.abs(exports.run(out, x) - wanted).max() < np.abs(exports.run(path, x) - wanted).max() / 2
        with pytest.raises(tensorio.Error, match="scales of activations"):
            tensorio.update(path, arrays | {name: arrays[name] * 2}, out, like=arrays, overwrite=True)


@pytest.mark.parametrize("exporter", exports.EXPORTERS)
def test_zeros_and_ones_of_the_graph_do_not_stand_for_other_tensors(exporter, tmp_path):
    design = networks.Design(("dense_with_norm", "normalizer", "weighted_sum"), 8, 3, False, exporter, "")
    path, arrays = design.export(net := design.network(), tmp_path), arrays_of(net)
    fills = [name for name, array in arrays.items() if array.dtype.kind == "f" and set(array.flat) <= {0, 1}]
    assert len(fills) >= 6
    assert [name for name in fills if tensorio.diff(arrays | {name: 1 - arrays[name]}, path).same] == []


def test_a_change_in_one_direction_outgrows_the_calibration(tmp_path):
    """Both changes have the same L2 norm, but the one that training could make adds up in every activation."""
    design = networks.Design(("perceptron",), 32, 0, True, "torchscript", "QDQ")
    path, old = design.export(net := design.network(), tmp_path), arrays_of(net)
    weight = old["0.2.weight"]
    step = np.full_like(weight, weight.std() * 0.15)
    noise = step * np.random.default_rng(0).choice(np.float32([-1, 1]), weight.shape)
    assert tensorio.update(path, old | {"0.2.weight": weight + noise}, tmp_path / "new.onnx", like=old)
    with pytest.raises(tensorio.Error, match="scales of activations"):
        tensorio.update(path, old | {"0.2.weight": weight + step}, tmp_path / "no.onnx", like=old)


@pytest.mark.parametrize("exporter", exports.EXPORTERS)
@pytest.mark.parametrize("norm", [torch.nn.BatchNorm2d, functools.partial(torch.nn.GroupNorm, 2)])
def test_a_subset_does_not_excuse_a_norm_that_was_never_loaded(norm, exporter, tmp_path):
    fresh = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), norm(8), torch.nn.ReLU(), torch.nn.Conv2d(8, 4, 1)).eval()
    x, net = torch.randn(1, 3, 6, 6), trained(fresh, 1)
    arrays = arrays_of(net) | {f"head.{name}": array for name, array in arrays_of(torch.nn.Linear(4, 8)).items()}
    assert tensorio.diff(arrays, exports.export(net, exporter, tmp_path / "right", x), subset=True).same
    net[1] = fresh[1]
    assert "1.weight" in named(tensorio.diff(arrays, exports.export(net, exporter, tmp_path / "bad", x), subset=True))


def test_a_calibrated_result_of_weights_alone_pins_them(tmp_path):
    """The scale of `u @ w @ v` ends at its old value, so the runtime would clip a larger one."""
    design = networks.Design(("dense", "spectral_norm"), 8, 0, True, "torchscript", "QDQ")
    path, old = design.export(net := design.network(), tmp_path), arrays_of(net)
    assert tensorio.update(path, old | {"0.weight": old["0.weight"] * 1.05}, tmp_path / "new.onnx", like=old)
    with pytest.raises(tensorio.Error, match=r"weight_orig.*scales of activations"):
        tensorio.update(path, old | {"1.weight_orig": old["1.weight_orig"] * 1.05}, tmp_path / "no.onnx", like=old)


def test_a_weight_that_the_export_has_twice(tmp_path):
    class Tied(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = torch.nn.Embedding(9, 4)

        def forward(self, x):
            return torch.nn.functional.linear(self.embed(x), self.embed.weight)

    old, x, out = Tied().eval(), torch.arange(3)[None], tmp_path / "new.onnx"
    path, new = exports.export(old, "torchscript", tmp_path, x), trained(old, 1)
    with pytest.raises(tensorio.Error, match=r"also has 'embed\.weight' as"):
        tensorio.update(path, new.named_parameters(), out)
    assert len(tensorio.update(path, new.named_parameters(), out, like=old.named_parameters())) == 2
    assert np.allclose(exports.run(out, x), new(x).detach().ravel(), atol=1e-5)


def test_a_layer_that_was_blanked_is_no_constant(exported):
    net, path = exported(exports.Recurrent, "torchscript")
    for match in tensorio.diff(net.state_dict(), path).matches[-3:]:
        with tensorio.open(path) as model:
            model[match.b] = np.zeros_like(model[match.b])
            assert match.b in named(tensorio.diff(net.state_dict(), model, subset=True))


def test_a_bias_must_follow_its_weight(exported):
    net, path = exported(exports.Attention, "pnnx")
    arrays = arrays_of(net)
    q, k, v = np.split(arrays["cross.in_proj_bias"], 3)
    for name, wrong in {
        "cross.in_proj_bias": np.concatenate([k, q, v]),
        "first.bias": arrays["first.bias"] * 2,
    }.items():
        assert name in named(tensorio.diff(arrays | {name: wrong}, path))


def test_norms_that_the_exporter_merged(tmp_path):
    norms = [torch.nn.LayerNorm(4), torch.nn.LayerNorm(4), torch.nn.LayerNorm(4, elementwise_affine=False)]
    net = torch.nn.Sequential(*(layer for norm in norms for layer in (torch.nn.Linear(4, 4), norm))).eval()
    path, old, out = exports.export(net, "torchscript", tmp_path, torch.ones(1, 4)), arrays_of(net), tmp_path / "o.onnx"
    with pytest.raises(tensorio.Error, match=r"3\.weight"):
        tensorio.update(path, old | {"3.weight": np.float32([1, 2, 3, 4])}, out, like=old)
    with pytest.raises(tensorio.Error, match="merged"):
        tensorio.update(path, {"1.weight": np.float32([1, 2, 3, 4])}, out)


@pytest.mark.parametrize("quantizer", ["dynamic", "QDQ per channel", "QOperator", "4 bits", "4 bits ±"])
def test_a_small_step_reaches_every_quantized_weight(quantizer, tmp_path):
    design = networks.Design(("perceptron", "convolutions_with_norms"), 32, 1, True, "torchscript", quantizer)
    old = design.network()
    path, new, out = design.export(old, tmp_path), networks.moved(old, 2, 0.002), tmp_path / "new.onnx"
    changed = tensorio.update(path, new.state_dict(), out, like=old.state_dict())
    before, after = tensorio.load(path), tensorio.load(out)
    differing = {name for name in before if not np.array_equal(before[name], after[name])}
    assert differing <= set(changed) and all(name.endswith("quantized") for name in set(changed) - differing)
    codes = {name for name, array in before.items() if array.itemsize == 1 and array.size > 999}
    assert codes and codes <= differing and tensorio.diff(new.state_dict(), out).same


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_what_convert_quantized(quantize, tmp_path):
    design = networks.Design(("perceptron", "dense"), 64, 1, True, "torchscript", "")
    old, path, out = design.network(), tmp_path / "small.onnx", tmp_path / "new.onnx"
    tensorio.convert(design.export(old, tmp_path), path, quantize=quantize)
    new = networks.moved(old, 2, 3)
    assert tensorio.diff(old.state_dict(), path).same
    tensorio.update(path, new.state_dict(), out, like=old.state_dict())
    x = exports.example_input(old)
    wanted = new(x).detach().numpy().ravel()
    assert np.linalg.norm(exports.run(out, x) - wanted) < np.linalg.norm(wanted) * (0.03 if quantize == "int8" else 0.3)


@pytest.mark.parametrize(
    ("exporter", "quantizer", "swapped"),
    [("dynamo", "", ("1", "4")), ("torchscript", "QDQ", ("0", "3")), ("dynamo", "QOperator", ("0", "3"))],
)
def test_swapped_modules_that_the_export_names(exporter, quantizer, swapped, tmp_path):
    design = networks.Design(("convolutions_with_norms",), 8, 1, True, exporter, quantizer)
    net = design.network()
    path, arrays = design.export(net, tmp_path), arrays_of(net)
    one, other = (f"0.layers.{number}." for number in swapped)
    names = {name: name.replace(one, other) if one in name else name.replace(other, one) for name in arrays}
    assert (
        tensorio.diff(arrays, path).same
        and not tensorio.diff({names[name]: arrays[name] for name in arrays}, path).same
    )


def test_the_summary_counts_what_has_no_place(cli, exported, tmp_path):
    for exporter, has_places in (("dynamo", True), ("pnnx", False)):
        net, path = exported(exports.Convolutions, exporter)
        tensorio.save(checkpoint := tmp_path / "w.pt", arrays_of(net))
        result, out = tensorio.diff(checkpoint, path), cli("diff", checkpoint, path).out
        assert any(match.placed for match in result.matches) == has_places
        assert (f"{len(result.unplaced)} tensors matched by value alone" in out) or has_places


@pytest.mark.parametrize("exporter", exports.EXPORTERS)
def test_one_bad_convolution_is_one_row(exporter, cli, exported, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    net, path = exported(exports.Convolutions, exporter)
    arrays, name = arrays_of(net), "blocks.1.0.weight"
    for spoiled in (name, "blocks.1.1.running_var"):
        np.savez(tmp_path / "w.npz", **arrays | {spoiled: arrays[spoiled][::-1]})
        result = cli("diff", tmp_path / "w.npz", path)
        rows = result.out.partition("  unexplained\n")[2].partition("\n\n")[0].splitlines()
        assert result.code == 1 and sum(not row.startswith(" ") for row in rows) == 1, result.out
        assert max(map(len, result.out.splitlines())) < 80


def test_a_checkpoint_whose_matrices_are_all_square(tmp_path):
    for exporter in ("torchscript", "pnnx"):
        design = networks.Design(("matrix_on_the_right", "dense", "matrix_on_the_right"), 8, 1, True, exporter, "")
        tensorio.save(checkpoint := tmp_path / "w.pt", arrays_of(net := design.network()))
        assert tensorio.diff(checkpoint, design.export(net, tmp_path)).same


@pytest.mark.parametrize(
    ("block", "message"), [("unit_length", "--scaled"), ("scalar_of_a_weight", "worked out from weights")]
)
def test_what_depends_on_a_whole_weight_is_not_reused(block, message, tmp_path):
    design = networks.Design((block,), 8, 1, True, "pnnx", "")
    old = design.network()
    with pytest.raises(tensorio.Error, match=message):
        new = networks.moved(old, 2, 0.3).state_dict()
        tensorio.update(design.export(old, tmp_path), new, tmp_path / "new.param", like=old.state_dict())


def test_a_row_that_equals_another_tensor(tmp_path):
    design = networks.Design(("token_that_equals_a_position",), 8, 1, True, "torchscript", "")
    old = design.network()
    path, new = design.export(old, tmp_path), networks.moved(old, 2, 0.3)
    tensorio.update(path, new.state_dict(), out := tmp_path / "new.onnx", like=old.state_dict())
    assert_computes_like(out, new, path, old)


@pytest.mark.parametrize("quantizer", ["dynamic", "dynamic per channel"])
@pytest.mark.parametrize("both", [False, True])
def test_a_quantized_lstm(quantizer, both, tmp_path):
    old = networks.Block(lambda m, x: m.layer(x)[0], layer=torch.nn.LSTM(8, 6, bidirectional=both)).eval()
    old.shape = (5, 1, 8)
    path, new = exports.export(old, "torchscript", tmp_path), networks.moved(old, 1, 0.5)
    # An LSTM's codes are always signed, and 8 such bits overflow onnxruntime's sums on processors without VNNI.
    networks.quantize(path, quantizer, old, reduce_range=True)
    assert tensorio.diff(old.state_dict(), path).same
    tensorio.update(path, new.state_dict(), out := tmp_path / "new.onnx", like=old.state_dict())
    assert_computes_like(out, new, path, old)


@pytest.mark.parametrize(("exporter", "quantizer"), [("torchscript", ""), ("torchscript", "dynamic"), ("pnnx", "")])
def test_the_scale_of_attention_is_applied_once(exporter, quantizer, tmp_path):
    design = networks.Design(("attention_with_a_scaled_query", "attention"), 8, 1, True, exporter, quantizer)
    net = design.network()
    path, arrays = design.export(net, tmp_path), arrays_of(net)
    assert tensorio.diff(arrays, path).same
    q, k, v = np.split(arrays["1.layer.in_proj_weight"], 3)
    root = 2  # of the size of a head
    wrong = {"0.k.weight": arrays["0.k.weight"] * root, "1.layer.in_proj_weight": np.concatenate([q * root, k, v])}
    for name, array in wrong.items():
        assert name in named(tensorio.diff(arrays | {name: array}, path))


def exported_block(name, exporter, folder, is_trained=True):
    design = networks.Design((name,), 8, 0, is_trained, exporter, "")
    net = design.network()
    return arrays_of(net), design.export(net, folder)


@pytest.mark.parametrize("is_trained", [False, True])
def test_a_scalar_is_not_matched_by_a_recipe_that_any_value_fits(is_trained, tmp_path):
    arrays, path = exported_block("gates", "pnnx", tmp_path, is_trained)
    assert tensorio.diff(arrays, path).same
    for value in (1, 2.345):
        assert not tensorio.diff(arrays | {"0.a": np.array(value, "f4")}, path).same


def test_a_bare_parameter_is_held_against_the_ncnn_layer_of_its_name(tmp_path):
    net = networks.Block(lambda m, x: x * m.a + m.b, a=torch.rand(8), b=torch.rand(8)).eval()
    arrays, path = arrays_of(net), exports.export(net, "pnnx", tmp_path, torch.rand(1, 8))
    assert tensorio.diff(arrays, path).same
    assert named(tensorio.diff({"a": arrays["b"], "b": arrays["a"]}, path)) >= {"a", "b"}


def test_a_weight_that_kept_its_name_was_not_transposed(tmp_path):
    arrays, path = exported_block("dense_with_norm", "torchscript", tmp_path)
    assert tensorio.diff(arrays, path).same
    assert not tensorio.diff(arrays | {"0.layers.0.weight": arrays["0.layers.0.weight"].T}, path).same


@pytest.mark.parametrize(
    ("block", "exporter", "name"),
    [("norm_of_two_convolutions", "dynamo", "0.norm.bias"), ("bounds", "torchscript", "0.low")],
)
def test_zeros_that_left_no_trace_in_one_of_their_uses_cannot_be_updated(block, exporter, name, tmp_path):
    old, path = exported_block(block, exporter, tmp_path, is_trained=False)
    with pytest.raises(tensorio.Error, match=name):
        tensorio.update(path, old | {name: np.linspace(0, 1, 8, dtype="f4")}, tmp_path / "new.onnx", like=old)


@pytest.mark.parametrize(
    ("block", "exporter", "name"),
    [
        ("gate_and_its_complement", "torchscript", "0.gate"),
        ("deviation_and_its_logarithm", "dynamo", "0.log_std"),
        ("guarded_normalizer", "torchscript", "0.std"),
        ("order_and_its_inverse", "dynamo", "0.order"),
        ("symmetric_bounds", "torchscript", "0.high"),
    ],
)
def test_what_was_worked_out_from_a_changed_tensor_is_not_left_stale(block, exporter, name, tmp_path):
    old, path = exported_block(block, exporter, tmp_path, is_trained=False)
    new = np.roll(old[name], 1) + (0.5 if old[name].dtype.kind == "f" else 0)
    with pytest.raises(tensorio.Error, match=f"'{name}' changed, and the exporter may have"):
        tensorio.update(path, old | {name: new}, tmp_path / "new.onnx", like=old)


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
@pytest.mark.parametrize("has_like", [True, False])
@pytest.mark.parametrize(
    ("compute", "values"),
    [
        (lambda m, x: x * m.w * 0.7 + x.tanh() * (1 - m.w), 0.60005),
        (lambda m, x: x * m.w / (m.w.sum() + 1e-4), [1.0313, 0.9686]),
    ],
    ids=["complement", "sum"],
)
def test_a_result_that_float16_made_round_is_no_constant(compute, values, has_like, exporter, tmp_path):
    old = networks.Block(compute, w=torch.tensor(values)).eval()
    old.shape = (4, 2)
    path, new, out = exports.export(old, exporter, tmp_path), networks.moved(old, 1, 0.3), tmp_path / "new.onnx"
    networks.quantize(path, "float16", old)
    try:
        tensorio.update(path, new.state_dict(), out, like=old.state_dict() if has_like else None)
    except tensorio.Error as refusal:
        assert "worked out" in str(refusal) and not (has_like and old.w.ndim == 0)
    else:
        assert_computes_like(out, new, path, old)


def blend(m, x):
    return x * m.w + x.tanh() * (1 - m.w)


@pytest.mark.parametrize(
    ("compute", "value", "exporter", "cause"),
    [
        (blend, 0.500107, "torchscript", "round number"),
        (blend, 0.999884, "torchscript", "round number"),
        (blend, 0.0002130029, "dynamo", "round number"),
        (lambda m, x: (x * 0.25).tanh() * m.w, 0.250033, "dynamo", "round number"),
        (lambda m, x: (x * m.other).tanh() * m.w, 0.913113, "torchscript", "were alike and now differ"),
        (lambda m, x: x * m.w.tanh(), 0.0213, "dynamo", "with tanh"),
        (lambda m, x: x * m.w.clamp(max=0.7), 0.613, "dynamo", "with clamp"),
    ],
)
def test_a_scalar_that_16_bits_cannot_tell_from_another_is_not_updated(compute, value, exporter, cause, tmp_path):
    net = networks.Block(compute, w=torch.tensor(value), other=torch.tensor(0.913213)).eval()
    old = arrays_of(copy.deepcopy(net))
    path = exports.export(net.half(), exporter, tmp_path, torch.rand(2, 8).half())
    with pytest.raises(tensorio.Error, match=cause):
        tensorio.update(path, old | {"w": np.float32(0.8123)}, tmp_path / "new.onnx", like=old)


def test_zeros_are_not_one_more_than_a_tensor(tmp_path):
    design = networks.Design(("normalizer", "gain", "gate_and_its_complement"), 8, 0, False, "pnnx", "")
    arrays, path = arrays_of(net := design.network()), design.export(net, tmp_path)
    assert not tensorio.diff(arrays | {"0.running_var": -arrays["0.running_var"]}, path).same


@pytest.mark.parametrize("quantizer", ["QDQ", "QDQ per channel"])
def test_floats_that_the_graph_quantizes_may_not_outgrow_their_scale(quantizer, tmp_path):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Conv2d(8, 4, 3)).eval()
    net.shape = (1, 8, 5, 5)
    path, old, out = exports.export(net, "torchscript", tmp_path), arrays_of(net), tmp_path / "new.onnx"
    networks.quantize(path, quantizer, net, extra_options={"AddQDQPairToWeight": True})
    assert tensorio.update(path, {"0.weight": old["0.weight"] * 0.9}, out) == ["0.weight"]
    with pytest.raises(tensorio.Error, match=r"'0\.weight' has outgrown"):
        tensorio.update(path, {"0.weight": old["0.weight"] * 1.1}, out)


def test_a_frozen_bias_is_rounded_once_when_its_scale_changes(tmp_path):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Conv2d(8, 64, 3)).eval()
    net.shape = (1, 8, 5, 5)
    path, old, out = exports.export(net, "torchscript", tmp_path), arrays_of(net), tmp_path / "new.onnx"
    networks.quantize(path, "QDQ per channel", net)
    tensorio.update(path, new := old | {"0.weight": old["0.weight"] * 1.1}, out, like=old)
    assert tensorio.diff(new, out).same


def test_a_constant_of_the_size_of_a_changed_tensor_can_be_vouched_for(tmp_path):
    keep = torch.arange(8) % 3 > 0
    old = networks.Block(lambda m, x: torch.where(keep, x * m.gain, x), gain=torch.rand(8)).eval()
    old.shape = (2, 8)
    path, new, out = exports.export(old, "torchscript", tmp_path), networks.moved(old, 1, 0.5), tmp_path / "new.onnx"
    with pytest.raises(tensorio.Error, match="worked out") as refusal:
        tensorio.update(path, new.state_dict(), out, like=old.state_dict())
    tensorio.update(path, new.state_dict(), out, like=old.state_dict(), exclude=str(refusal.value).split("'")[3])
    assert_computes_like(out, new, path, old)


@pytest.mark.parametrize("width", [3, 16])
def test_positions_are_no_match_for_another_order(width, tmp_path):
    net = networks.Block(lambda m, x: x[:, m.order], {"order": torch.arange(width).flip(0)}).eval()
    path = exports.export(net, "dynamo", tmp_path, torch.rand(2, width))
    assert tensorio.diff(arrays_of(net), path).same
    assert "order" in named(tensorio.diff({"order": np.arange(width)}, path))


def test_a_subset_does_not_excuse_a_slope_that_became_a_setting(tmp_path):
    net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.PReLU(init=0.6123), torch.nn.Linear(8, 4)).eval()
    arrays, path = arrays_of(net), exports.export(net, "pnnx", tmp_path, torch.rand(1, 8))
    assert tensorio.diff(arrays, path, subset=True).same
    assert named(tensorio.diff(arrays | {"1.weight": np.float32([0.1137])}, path, subset=True)) >= {"1.weight"}


@pytest.mark.parametrize("shape", [(), (8,), (2, 8)])
def test_a_subset_does_not_excuse_a_tensor_beside_the_layers(shape, tmp_path):
    """An optimizer of graphs removes `+ zeros`, so this is also the export of a model that never loaded `offset`."""
    net = torch.nn.Sequential(torch.nn.Linear(8, 8)).eval()
    arrays = arrays_of(net) | {"offset": np.full(shape, 0.4321, "f4")}
    path = exports.export(net, "torchscript", tmp_path, torch.rand(2, 8))
    assert named(tensorio.diff(arrays, path, subset=True)) == {"offset", None}
    assert tensorio.diff(arrays, path, subset=True, exclude="offset").same
    assert not tensorio.diff(arrays_of(net) | {"positions.table": arrays["offset"]}, path, subset=True).same
    assert tensorio.diff(arrays_of(net) | {"head.weight": np.eye(3, 8, dtype="f4") / 3}, path, subset=True).same


@pytest.mark.parametrize("exporter", exports.EXPORTERS)
def test_a_subset_does_not_excuse_the_rows_that_a_head_has_gained(exporter, tmp_path):
    net = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 10)).eval()
    path = exports.export(net, exporter, tmp_path, torch.rand(1, 4, 8))
    grown = {name: torch.cat([part, torch.rand_like(part[:2])]) for name, part in net[2].named_parameters("2")}
    assert "2.weight" in named(tensorio.diff(net.state_dict() | grown, path, subset=True))


@pytest.mark.parametrize(("exported", "stale"), [(0.312345, 2 * 0.312345), (1.5, 0.5)])
def test_a_scalar_does_not_pass_for_a_function_of_it(exported, stale, tmp_path):
    net = networks.Block(lambda m, x: m.a * x + (m.a * 2) * x.tanh(), a=torch.tensor(exported)).eval()
    path = exports.export(net, "pnnx", tmp_path, torch.rand(1, 8))
    assert not tensorio.diff({"a": np.float32(stale)}, path).same


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
@pytest.mark.parametrize(
    ("compute", "shape"),
    [
        (lambda m, x: m.layer(x * m.w + x.tanh() * (1 - m.w)), (8,)),
        (lambda m, x: m.layer(x * m.w + x.tanh() * (1 - m.w)), ()),
        (lambda m, x: m.layer(m.w[(x @ m.w.T - m.w.norm(dim=1)).argmax(-1)]), (5, 8)),
        (lambda m, x: m.layer(x * m.w / m.w.sum()), (8,)),
    ],
    ids=["complement", "scalar", "codebook", "sum"],
)
def test_plain_update_is_right_or_refuses_what_was_computed_of_a_tensor(compute, shape, exporter, tmp_path):
    torch.manual_seed(0)
    old = networks.Block(compute, w=torch.rand(shape), layer=torch.nn.Linear(8, 4)).eval()
    old.shape = (12, 8)
    path, out = exports.export(old, exporter, tmp_path), tmp_path / "new.onnx"
    new = networks.moved(old, 1, 0.5, ["w"])
    try:
        tensorio.update(path, {"w": new.w}, out)
    except tensorio.Error as refusal:
        assert "like=" in str(refusal)
    else:
        assert_computes_like(out, new, path, old)


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_the_initial_state_of_a_recurrent_layer_is_no_result_of_a_normalizer(exporter, tmp_path):
    old = networks.Block(lambda m, x: m.layer(x - m.mean)[0], {"mean": torch.rand(8)}, layer=torch.nn.LSTM(8, 8)).eval()
    old.shape = (5, 1, 8)
    path, new = exports.export(old, exporter, tmp_path), networks.moved(old, 1, 0.5)
    tensorio.update(path, new.state_dict(), out := tmp_path / "new.onnx", like=old.state_dict())
    assert_computes_like(out, new, path, old)


def test_a_complement_is_no_match_for_a_gain_of_the_wrong_sign(tmp_path):
    net = networks.Block(lambda m, x: x * (1 + m.gain), gain=torch.randn(8)).eval()
    path = exports.export(net, "torchscript", tmp_path / "gain", torch.rand(2, 8))
    assert tensorio.diff({"gain": net.gain}, path).same and not tensorio.diff({"gain": -net.gain}, path).same
    arrays, path = exported_block("gate_and_its_complement", "torchscript", tmp_path)
    assert tensorio.diff(arrays, path).same


def exported_net(net, shape, exporter, folder):
    net.eval().shape = shape
    return exports.export(net, exporter, folder)


def test_a_subset_does_not_excuse_the_twin_of_a_layer_that_matched_by_value(tmp_path):
    first = torch.nn.Linear(8, 8)
    old = torch.nn.Sequential(first, torch.nn.Tanh(), copy.deepcopy(first))
    path, new = exported_net(old, (1, 8), "pnnx", tmp_path), networks.moved(old, 1, 0.5, ["2.weight", "2.bias"])
    assert tensorio.diff(old.state_dict(), path, subset=True).same
    assert "2.weight" in named(tensorio.diff(new.state_dict(), path, subset=True))


@pytest.mark.parametrize("exporter", exports.EXPORTERS)
def test_a_target_network_does_not_pass_for_the_trained_one(exporter, tmp_path):
    layers = torch.nn.Sequential(torch.nn.Linear(8, 6), torch.nn.Tanh(), torch.nn.Linear(6, 4))
    policy = torch.nn.ModuleDict({"online": layers, "target": copy.deepcopy(layers)})
    path = exported_net(networks.Block(lambda m, x: m.policy.online(x), policy=policy), (1, 8), exporter, tmp_path)
    old = arrays_of(policy)
    for moved, is_same in (("online", False), ("target", True)):
        new = old | {name: array * np.float32(1.5) + 1 for name, array in old.items() if name.startswith(moved)}
        assert tensorio.diff(new, path, subset=True, exclude="target.*").same == is_same
        assert tensorio.diff(new, path, subset=True).same == (is_same and exporter != "pnnx")


def test_a_quantized_layer_of_zeros(tmp_path):
    """Its scale of 1 says nothing of its precision, nor do its codes of whether 8 bits are safe."""
    old = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 16))
    torch.nn.init.zeros_(old[2].weight)
    path, new = exported_net(old, (1, 8, 64), "torchscript", tmp_path), networks.moved(old, 1, 0.3, ["2.weight"])
    pytest.importorskip("onnxruntime.quantization").quantize_dynamic(path, path, reduce_range=True)
    assert tensorio.diff(old.state_dict(), path).same and not tensorio.diff(new.state_dict(), path).same
    tensorio.update(path, new.state_dict(), out := tmp_path / "new.onnx", like=old.state_dict())
    assert max(np.abs(codes).max() for codes in tensorio.load(out).values() if codes.dtype == "i1") == 64
    x = exports.example_input(new)
    np.testing.assert_allclose(exports.run(out, x), new(x).detach().numpy().ravel(), atol=0.03)


def test_plain_update_refuses_a_weight_whose_frozen_norm_is_not_given(tmp_path):
    old = trained(torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8)), 1)
    path, out = exported_net(old, (1, 3, 5, 5), "dynamo", tmp_path), tmp_path / "new.onnx"
    with pytest.raises(tensorio.Error, match=r"batch norm folded into '0\.weight'"):
        tensorio.update(path, {"0.weight": networks.moved(old, 1, 0.02)[0].weight}, out)
    pruned = tensorio.load(path)["0.weight"] * (np.arange(8) % 2).astype("f4").reshape(8, 1, 1, 1)
    assert tensorio.update(path, {"0.weight": pruned}, out, like=path, include="0.weight") == ["0.weight"]
    assert tensorio.update(path, out, tmp_path / "again.onnx") == ["0.weight"]


@pytest.mark.parametrize(
    ("compute", "layer"),
    [
        (lambda m, x: m.layer(x, m.layer(x)), lambda: torch.nn.GRUCell(8, 6)),
        (lambda m, x: m.layer(x) @ m.layer(torch.eye(5, 8)).T, lambda: torch.nn.Linear(8, 6)),
    ],
    ids=["first step", "prototypes"],
)
def test_plain_update_refuses_what_a_layer_computed_of_constants(compute, layer, tmp_path):
    old = networks.Block(compute, layer=layer())
    path = exported_net(old, (1, 8), "dynamo", tmp_path)
    with pytest.raises(tensorio.Error, match="like="):
        tensorio.update(path, networks.moved(old, 1, 0.5).state_dict(), tmp_path / "new.onnx")


def test_plain_update_refuses_a_weight_whose_norm_became_a_scalar(tmp_path):
    net = networks.Block(lambda m, x: m.layer(x) / m.layer.weight.norm(), layer=torch.nn.Linear(8, 4)).eval()
    path = exports.export(net, "dynamo", tmp_path, torch.rand(2, 8))
    with pytest.raises(tensorio.Error, match="worked out"):
        tensorio.update(path, networks.moved(net, 1, 0.5).state_dict(), tmp_path / "new.onnx")


def test_plain_update_refuses_a_tensor_that_two_layers_were_given(tmp_path):
    first = torch.nn.Linear(8, 8)
    path = exported_net(torch.nn.Sequential(first, torch.nn.Tanh(), copy.deepcopy(first)), (1, 8), "dynamo", tmp_path)
    with pytest.raises(tensorio.Error, match="'0' and '2' both read"):
        tensorio.update(path, {"0.bias": first.bias + 1}, tmp_path / "new.onnx")


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_plain_update_of_a_head_beside_other_tensors(exporter, tmp_path):
    parts = {"body": torch.nn.Linear(8, 8), "head": torch.nn.Linear(8, 4), "token": torch.rand(1, 3, 8)}
    old = networks.Block(lambda m, x: m.head(m.body(x + m.token)[:, 0]), **parts)
    path = exported_net(old, (1, 3, 8), exporter, tmp_path)
    new = networks.moved(old, 1, 0.5, names := ["head.weight", "head.bias", "body.bias"])
    tensorio.update(path, {name: new.get_parameter(name) for name in names}, out := tmp_path / "new.onnx")
    assert_computes_like(out, new, path, old)


def test_what_a_layer_of_zeros_computed_of_constants_is_not_left_stale(tmp_path):
    old = networks.Block(lambda m, x: m.layer(x) - m.layer(torch.ones(1, 8)), layer=torch.nn.Linear(8, 3, bias=False))
    torch.nn.init.zeros_(old.layer.weight)
    path = exported_net(old, (1, 8), "dynamo", tmp_path)
    with pytest.raises(tensorio.Error, match="worked out"):
        tensorio.update(path, networks.moved(old, 1, 0.5).state_dict(), tmp_path / "new.onnx", like=old.state_dict())


@pytest.mark.parametrize(
    ("exporter", "name"), [("pnnx", "layers.0.norm1.weight"), ("dynamo", "layers.1.self_attn.out_proj.bias")]
)
def test_a_subset_does_not_excuse_what_was_dropped_from_an_untrained_encoder(exporter, name, tmp_path):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    old = torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    path = exported_net(old, (1, 6, 8), exporter, tmp_path)
    assert tensorio.diff(old.state_dict(), path, subset=True).same
    assert name in named(tensorio.diff(networks.moved(old, 1, 0.5, [name]).state_dict(), path, subset=True))


def test_a_subset_excuses_a_head_with_one_output(tmp_path):
    policy = torch.nn.ModuleDict({"action": torch.nn.Linear(8, 4), "value": torch.nn.Linear(8, 1)})
    path = exported_net(networks.Block(lambda m, x: m.policy.action(x), policy=policy), (1, 8), "torchscript", tmp_path)
    assert tensorio.diff(policy.state_dict(), path, subset=True).same


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_plain_update_refuses_a_weight_whose_layer_reads_its_transpose(exporter, tmp_path):
    old, path = exported_block("tied_decoder", exporter, tmp_path)
    with pytest.raises(tensorio.Error, match="like="):
        tensorio.update(path, {"0.encode.weight": old["0.encode.weight"] + 1}, tmp_path / "new.onnx")


def test_a_subset_does_not_excuse_what_only_chance_had_matched(tmp_path):
    design = networks.Design(("gates", "weighted_sum"), 8, 0, False, "pnnx", "")
    net = design.network()
    arrays = arrays_of(net) | {"0.b": np.array(1, "f4")}
    assert "0.b" in named(tensorio.diff(arrays, design.export(net, tmp_path), subset=True))


@pytest.mark.parametrize(
    ("block", "name"), [("tied_decoder", "0.encode.weight"), ("convolutions_with_norms", "0.layers.0.weight")]
)
def test_plain_update_refuses_without_the_exporter_s_records(block, name, tmp_path):
    design = networks.Design((block,), 8, 0, True, "dynamo", "optimized basic")
    net = design.network()
    with pytest.raises(tensorio.Error, match="like="):
        tensorio.update(design.export(net, tmp_path), {name: arrays_of(net)[name] + 1}, tmp_path / "new.onnx")


def test_plain_update_of_a_head_after_a_folded_convolution(tmp_path):
    nn = torch.nn
    old = trained(nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(8, 4)), 1)
    path, new = exported_net(old, (1, 3, 3, 3), "dynamo", tmp_path), networks.moved(old, 1, 0.5, ["3.weight"])
    networks.quantize(path, "optimized basic", old)
    tensorio.update(path, {"3.weight": new[3].weight}, out := tmp_path / "new.onnx")
    assert_computes_like(out, new, path, old)
