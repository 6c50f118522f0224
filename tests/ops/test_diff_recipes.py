"""Each kind of recipe, on tensors that the test folds, splits and joins itself."""

import json

import numpy as np
import pytest

import tensorio
from tests.support import corpus_cases

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def batch_norm(size, prefix="bn."):
    parts = {"weight": normal(size), "bias": normal(size), "running_mean": normal(size)}
    return {prefix + name: part for name, part in (parts | {"running_var": np.abs(normal(size)) + 0.1}).items()}


def folded(weight, bias, norm, epsilon=1e-5, axis=0):
    gain, shift, mean, variance = norm.values()
    scale = gain / np.sqrt(variance + np.float32(epsilon))
    return np.moveaxis(np.moveaxis(weight, axis, -1) * scale, -1, axis), (bias - mean) * scale + shift


def unexplained(a, b, **options):
    return {name for item in tensorio.diff(a, b, **options).unexplained for name in item[:2]} - {None}


@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize("epsilon", [0, 1e-5, 1.001e-5, 3.7e-4, 1e-3, 0.01])
@pytest.mark.parametrize(("shape", "axis"), [((6, 4, 3, 3), 0), ((4, 6, 3), 1), ((3, 3, 4, 6), 3), ((6, 1, 1, 1), 0)])
def test_batch_norm(shape, axis, epsilon, dtype):
    weight, bias, norm = normal(*shape), normal(6), batch_norm(6)
    w, b = folded(weight, bias, norm, epsilon, axis)
    result = tensorio.diff({"conv.weight": weight, "conv.bias": bias} | norm, {"w": w.T.astype(dtype), "b": b})
    assert result.same
    stated = float(result.matches[0].recipe.partition("epsilon ")[2].partition(")")[0])
    assert stated == pytest.approx(epsilon, abs=1e-6)


def test_the_epsilon_is_one_number():
    weight, norm = normal(6, 20), batch_norm(6)
    source = {"fc.weight": weight} | norm
    w, b = folded(weight, 0, norm, np.linspace(1e-5, 1e-3, 6))
    assert "w" in unexplained(source, {"w": w, "b": b})
    assert unexplained(source, {"w": folded(weight, 0, norm, 1e-5)[0], "b": folded(weight, 0, norm, 1e-3)[1]}) >= {"b"}


@pytest.mark.parametrize("affine", [True, False])
def test_batch_norm_as_a_scale_and_a_bias(affine):
    norm = batch_norm(8) | ({} if affine else {"bn.weight": 1, "bn.bias": 0})
    scale, bias = folded(np.ones(8, "f4"), 0, norm)
    source = {name: part for name, part in norm.items() if np.ndim(part)} | {"bn.num_batches_tracked": np.array(9)}
    result = tensorio.diff(source, {"bias": bias.reshape(1, 1, 1, 8), "scale": scale.reshape(1, 1, 1, 8)})
    assert result.same and [item.a for item in result.set_aside] == ["bn.num_batches_tracked"]
    assert "bn.running_mean" in unexplained(source, {"bias": bias + np.eye(8, dtype="f4")[2], "scale": scale})


def test_a_checkpoint_that_was_rounded_after_the_export():
    source = {"fc.weight": normal(6, 20)} | batch_norm(6)
    w, b = folded(source["fc.weight"], 0, dict(list(source.items())[1:]))
    assert tensorio.diff({name: part.astype("f2") for name, part in source.items()}, {"w": w, "b": b}).same


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("sizes", [(8, 8, 8), (8, 2, 2)])
def test_split_and_join(sizes, axis):
    parts = {name: np.moveaxis(normal(size, 8), 0, axis) for name, size in zip("qkv", sizes, strict=True)}
    parts |= {f"{name}_bias": normal(size) for name, size in zip("qkv", sizes, strict=True)}
    values = list(parts.values())
    whole = {"qkv": np.concatenate(values[:3], axis).T.astype("f2"), "bias": np.concatenate(values[3:])}
    assert tensorio.diff(parts, whole).same and tensorio.diff(whole, parts).same
    spoiled = parts | {"k": parts["k"] + np.eye(*parts["k"].shape, dtype="f4")[::-1]}
    assert unexplained(spoiled, whole) >= {"k", "qkv"} and unexplained(whole, spoiled) == {"k", "qkv"}
    del parts["k"]
    assert unexplained(whole, parts) == {"qkv"} == unexplained(whole, parts, subset=True)


def test_halves_that_changed_places_are_no_recipe():
    whole = normal(8, 6)
    assert unexplained({"a": whole}, {"b": np.roll(whole, 4, axis=0)}) == {"a", "b"}


@pytest.mark.parametrize("axis", [0, 2, None])
def test_weight_norm(axis):
    v = normal(6, 4, 5)
    norms = np.sqrt((v * v).sum(tuple({0, 1, 2} - {axis}), keepdims=True))
    g = np.abs(normal(*norms.shape)) + 1
    source, bias = {"conv.weight_g": g, "conv.weight_v": v}, normal(6)
    assert tensorio.diff(source | {"conv.bias": bias}, {"w": g * v / norms, "b": bias}).same
    assert "conv.weight_g" in unexplained(source | {"conv.weight_g": g * 1.01}, {"w": g * v / norms})


def test_a_constant_factor_must_be_explained():
    weight = normal(8, 6)
    for dtype in ("f4", "f2"):
        export = {"w": (weight.T / np.float32(8**0.5)).astype(dtype)}
        (item,) = tensorio.diff({"q": weight}, export).unexplained
        assert "0.353" in item.reason and "--scaled 'q'" in item.reason
        for name in "qw":
            (match,) = tensorio.diff({"q": weight}, export, scaled=name).matches
            assert "factor 0.353" in match.recipe
    assert not tensorio.diff({"q": weight}, {"q": weight / 8}).same
    assert not any(tensorio.diff({"q": weight}, {"w": weight * factor}).same for factor in (2, 255, 1.01, -1, 0))
    assert not tensorio.diff({"q": weight}, {"w": weight * 0}, scaled="q").same


def test_a_piece_with_a_factor():
    whole = normal(12, 4)
    q, k, v = np.split(whole, 3)
    assert not unexplained({"qkv": whole}, {"q": q.T / 8, "k": k.T, "v": v.T}, scaled="q")
    assert unexplained({"qkv": whole}, {"q": q.T / 8, "k": k.T, "v": v.T}, scaled="k") == {"qkv", "q"}
    assert unexplained({"qkv": whole}, {"q": q[::-1].T / 8, "k": k.T, "v": v.T}, scaled="q") == {"qkv", "q"}


def test_a_tied_weight_that_only_the_second_has_twice():
    table = normal(9, 4)
    assert tensorio.diff({"embed": table}, {"embed": table, "head": table.T}).same
    assert tensorio.diff({"embed": table}, {"embed": table, "head": table.T / 8}, scaled="head").same
    assert unexplained({"embed": table, "head": normal(9, 4)}, {"embed": table, "head": table}) == {"head"}


def keras_model(kind, weights, **config):
    """A TensorFlow.js model of one recurrent layer of 4 units on 6 inputs."""
    config |= {"name": "rnn", "units": 4, "batch_input_shape": [None, 5, 6]}
    layers = [{"class_name": kind, "config": config}]
    entries = [{"name": f"rnn/{name}", "shape": list(part.shape), "dtype": "float32"} for name, part in weights.items()]
    manifest = {
        "format": "layers-model",
        "modelTopology": {"class_name": "Sequential", "config": {"layers": layers}},
        "weightsManifest": [{"paths": ["w.bin"], "weights": entries}],
    }
    return {"model.json": json.dumps(manifest).encode(), "w.bin": b"".join(part.tobytes() for part in weights.values())}


@pytest.mark.parametrize(("kind", "order"), [("LSTM", [0, 1, 2, 3]), ("GRU", [1, 0, 2])])
def test_gates_as_keras_holds_them(kind, order):
    rows = 4 * len(order)
    source = {
        "weight_ih": normal(rows, 6),
        "weight_hh": normal(rows, 4),
        "bias_ih": normal(rows),
        "bias_hh": normal(rows),
    }

    def converted(order):
        w, r, b, c = (np.concatenate([np.split(part, len(order))[n] for n in order]) for part in source.values())
        return {"kernel": w.T, "recurrent_kernel": r.T, "bias": b + c if kind == "LSTM" else np.stack([b, c])}

    assert tensorio.diff(source, converted(order)).same
    assert tensorio.diff(source, keras_model(kind, converted(order), reset_after=kind == "GRU")).same
    swapped = keras_model(kind, converted([order[1], order[0], *order[2:]]), reset_after=kind == "GRU")
    assert unexplained(source, swapped) >= source.keys()


def test_subset_include_and_exclude():
    a = {"body.weight": normal(4, 3), "head.weight": normal(2, 3), "pooler.weight": normal(5, 5)}
    b = {"w1": a["body.weight"].T, "w2": a["head.weight"].T + np.float32(1e-3)}
    assert unexplained(a, b) == {"head.weight", "w2", "pooler.weight"}
    assert unexplained(a, b, subset=True) == {"head.weight", "w2"} == unexplained(a, b, exclude="pooler.*")
    assert not unexplained(a, b, include="body.*") and not unexplained(a, b, exclude=["head.*", "pooler.*"])
    assert unexplained(a, b | {"extra": normal(7)}, subset=True, exclude="w2") == {"extra"}
    with pytest.raises(tensorio.Error, match="did you mean"):
        tensorio.diff(a, b, include="body.wieght")


@pytest.mark.parametrize(
    "lora", ["q.lora_A", "q.lora_A.default.weight", "q_lora.down.weight", "q.adapter.weight", "q.weight_delta"]
)
@pytest.mark.parametrize("base", ["q.weight", "q.base_layer.weight"])
def test_a_subset_may_not_lack_part_of_a_layer(base, lora):
    weight, name = normal(4, 6), f"block.{lora}"
    found = unexplained(
        {f"block.{base}": weight, name: normal(2, 6), "pooler.weight": normal(3, 3)}, {"w": weight}, subset=True
    )
    assert found == ({name} if base == "q.weight" or "lora" in lora else set())


def test_a_prefix_does_not_hide_a_swap():
    a = {"one.weight": normal(4, 3), "two.weight": normal(4, 3)}
    assert not tensorio.diff(a, {f"model.{name}": a[name] for name in a}).unplaced
    assert not tensorio.diff(a, {"model.one.weight": a["two.weight"], "model.two.weight": a["one.weight"]}).same


def test_the_recorded_layout_is_held_against_the_axes(tmp_path):
    onnx = pytest.importorskip("onnx")
    text = '<ir_version: 9, opset_import: ["": 17]> g (float[1, 4] x) => (float[1, 4] y) { y = MatMul(x, w) }'
    model, weight = onnx.parser.parse_model(text), normal(4, 4)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    tensorio.convert(export := model.SerializeToString(), path := tmp_path / "w.safetensors", layout="torch")
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(weight.T, "w"))
    wrong = model.SerializeToString()
    assert tensorio.diff(path, export).same and tensorio.diff({"w": weight}, wrong).same
    assert unexplained(path, wrong) == unexplained(wrong, path) == unexplained(export, wrong) == {"w"}
    assert tensorio.update(wrong, path, out := tmp_path / "right.onnx") == ["w"]
    assert np.array_equal(tensorio.load(out)["w"], weight)


def test_float16_that_lifts_tiny_values():
    converter = pytest.importorskip("onnxruntime.transformers.float16")
    exact = np.float32([1, 1e-12, -1e-9, 0, 3e-8])
    half = converter.convert_np_to_float16(exact)
    assert half[1] and tensorio.diff({"a": exact}, {"b": half}).same
    assert not tensorio.diff({"a": exact * np.float32([1, -1, 1, 1, 1])}, {"b": half}).same


@pytest.mark.parametrize("case", corpus_cases("ncnn", "onnx", "tflite", "sentis", "barracuda"))
def test_a_model_against_its_real_values(case):
    with tensorio.open(case["path"]) as model:
        for dequantize in (True, False):
            assert tensorio.diff(tensorio.load(model, dequantize=dequantize), model).unexplained == []


def test_an_empty_weight_beside_a_scalar():
    empty = np.zeros((0, 3), "f4")
    assert unexplained({"fc.weight": empty, "fc.gain": np.float32(2)}, {"w": empty}) == {"fc.gain"}
