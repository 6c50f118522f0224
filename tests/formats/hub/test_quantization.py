"""Quantized checkpoints give the unquantized model's weights, or a refusal that names them."""

import json
import tracemalloc
from functools import partial

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorio
from tensorio.adapter.computed import by_rows
from tests.formats.hub import packing
from tests.formats.hub.packing import Quantized
from tests.support import contents

SCHEMES = {
    "fp8-tensor": packing.fp8,
    "fp8-comfy": partial(packing.fp8, scale_name="scale_weight"),
    "fp8-channel": partial(packing.fp8, grid=(24, 1)),
    "fp8-channel-flat": partial(packing.fp8, grid=(24,)),
    "fp8-block": partial(packing.fp8, grid=(2, 3), block=[16, 16], scale_name="weight_scale_inv"),
    "fp8-experts": partial(packing.fp8, grid=(3, 2, 3), block=[16, 16], shape=(3, 24, 40)),
    **{f"gptq-{bits}": partial(packing.gptq, bits=bits) for bits in (2, 4, 8)},
    "gptq-v2": partial(packing.gptq, form="gptq_v2"),
    "gptq-act-order": partial(packing.gptq, reordered=True),
    "gptq-gptqmodel": partial(packing.gptq, bits=2, writer=["gptqmodel:2.2.0"]),
    "awq": packing.awq,
    "compressed": packing.compressed,
    "compressed-8": partial(packing.compressed, bits=8),
    "compressed-zeros": partial(packing.compressed, symmetric=False),
    "mxfp4": packing.mxfp4,
    "nf4": packing.bitsandbytes_4bit,
    "int8": packing.bitsandbytes_int8,
    **{f"mlx-{bits}": partial(packing.mlx, bits=bits) for bits in (2, 3, 4, 5, 6, 8)},
}
NORM = {"norm.weight": np.linspace(0.5, 1.5, 8, dtype=np.float32)}


def made(name, **options):
    model = SCHEMES[name](np.random.default_rng(len(name)), **options)
    return Quantized(model.tensors | NORM, model.config, model.weights | NORM)


def assert_same(found, wanted):
    assert sorted(found) == sorted(wanted)
    for name in wanted:
        np.testing.assert_allclose(found[name], wanted[name], 1e-6, 1e-7, err_msg=name, strict=True)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("name", ["m.safetensors", "m.pt", "m.safetensors.index.json", "m.bin.index.json"])
def test_dequantizing_gives_the_unquantized_model(scheme, name, tmp_path):
    model = made(scheme)
    path = model.saved(tmp_path, name, **({"shard_size": 200} if "index" in name else {}))
    assert_same(tensorio.load(path, dequantize=True), model.weights)
    for output in "out.safetensors", "out.pt":
        tensorio.convert(path, tmp_path / output, dequantize=True)
        assert_same(tensorio.load(tmp_path / output), model.weights)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("output", ["half.safetensors", "half.pt"])
def test_a_cast_leaves_codes_and_scales_alone(scheme, output, tmp_path):
    model = made(scheme)
    tensorio.convert(model.saved(tmp_path), tmp_path / output, "bfloat16")
    wanted = model.tensors | {"norm.weight": NORM["norm.weight"].astype(ml_dtypes.bfloat16)}
    assert contents(tensorio.load(tmp_path / output)) == contents(wanted)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_diff_compares_the_values(scheme, tmp_path):
    model = made(scheme)
    path = model.saved(tmp_path)
    assert tensorio.diff(model.weights, path).same
    spoiled = {name: np.roll(weight, 1, -1) if name not in NORM else weight for name, weight in model.weights.items()}
    assert not tensorio.diff(spoiled, path).same


@pytest.mark.parametrize("scheme", ["fp8-tensor", "gptq-4", "compressed", "nf4"])
def test_diff_sees_two_layers_swapped(scheme, tmp_path):
    one, other = (SCHEMES[scheme](np.random.default_rng(seed)) for seed in (1, 2))
    tensors = one.tensors | {"b" + name[1:]: array for name, array in other.tensors.items()}
    path = Quantized(tensors, one.config, {}).saved(tmp_path)
    assert tensorio.diff({"a.weight": one.weights["a.weight"], "b.weight": other.weights["a.weight"]}, path).same
    assert not tensorio.diff({"b.weight": one.weights["a.weight"], "a.weight": other.weights["a.weight"]}, path).same


@pytest.mark.parametrize("scheme", SCHEMES)
def test_update_puts_no_floats_in_place_of_codes(scheme, tmp_path):
    model = made(scheme)
    path, tuned = model.saved(tmp_path), {name: -weight for name, weight in model.weights.items()}
    for like in None, model.weights:
        with pytest.raises(tensorio.Error):
            tensorio.update(path, tuned, tmp_path / "out.safetensors", like=like)


@pytest.mark.parametrize("has_config", [True, False])
@pytest.mark.parametrize("scheme, name", [("gptq-4", "a.scales"), ("fp8-block", "a.input_scale")])
def test_diff_sees_a_changed_scale(scheme, name, has_config, tmp_path):
    model = made(scheme) if has_config else made(scheme)._replace(config=None)
    other = model._replace(tensors=model.tensors | {name: model.tensors[name] * 3})
    assert not tensorio.diff(model.saved(tmp_path), other.saved(tmp_path, "other.safetensors")).same


def changed(scheme, config=(), without=None, **tensors):
    model = made(scheme)
    kept = {name: array for name, array in model.tensors.items() if name != without}
    kept |= {name.replace("__", "."): array for name, array in tensors.items()}
    stated = (
        None
        if config is None
        else packing.stating(**(model.config or {}).get("quantization_config", {}) | dict(config))
    )
    return Quantized(kept, stated, {})


ONE = np.float32([1])
UNKNOWN = {
    "GPTQ or AWQ": changed("gptq-4", None),
    "'marlin'": changed("gptq-4", {"checkpoint_format": "marlin"}),
    "3 bits": changed("gptq-4", {"bits": 3}),
    "no g_idx": changed("gptq-4", {"desc_act": True}, without="a.g_idx"),
    "no 'a.qzeros'": changed("gptq-4", without="a.qzeros"),
    "has the shape": changed("awq", {"quant_method": "gptq"}, a__g_idx=np.zeros(64, np.int32)),
    "GEMM": changed("awq", {"version": "gemv"}),
    "activation": changed("awq", act__scales=np.ones(4, np.float16)),
    "no block size": changed("fp8-block", None),
    "weight_scale_2": changed("fp8-tensor", None, a__weight_scale_2=ONE),
    "rotated": changed("compressed", {"transform_config": {"config_groups": {"u": {}}}}),
    "zero points": changed("compressed-zeros", without="a.weight_zero_point"),
    "tiled": changed("int8", None, a__weight_format=np.uint8(2)),
    "may be MLX": changed("mlx-4", None),
    "'hqq'": Quantized({"a.W_q": np.ones((4, 8), np.uint8), "a.scale": ONE}, packing.stating(quant_method="hqq"), {}),
    "not known": Quantized({"a.weight._data": np.ones((4, 8), np.int8), "a.weight._scale": ONE}, None, {}),
}


@pytest.mark.parametrize("reason", UNKNOWN)
def test_what_cannot_be_known_is_refused_by_name(reason, tmp_path, cli):
    path = UNKNOWN[reason].saved(tmp_path)
    with pytest.raises(tensorio.Error, match=r"'(a|act)\.") as caught:
        tensorio.load(path, dequantize=True)
    assert reason in str(caught.value)
    assert cli("convert", path, tmp_path / "out.safetensors", "--dequantize").code
    assert not (tmp_path / "out.safetensors").exists()
    assert cli("inspect", path).code == 0


def test_masks_indices_and_plain_float8_are_no_codes(tmp_path):
    tensors = {
        "attn.bias": np.ones((1, 1, 4, 4), np.uint8),
        "attn.logit_scale": ONE,
        "position_ids": np.arange(8, dtype=np.int32)[None],
        "fc.weight": np.ones((4, 4), ml_dtypes.float8_e4m3fn),
    }
    assert contents(tensorio.load(Quantized(tensors, None, {}).saved(tmp_path), dequantize=True)) == contents(tensors)


def test_gpt2_gets_its_inputs_first(tmp_path):
    model = made("gptq-4")
    tensors = {name.replace("a.", "h.0.c_fc."): array for name, array in model.tensors.items()}
    path = Quantized(tensors, model.config | {"model_type": "gpt2"}, {}).saved(tmp_path)
    assert_same(tensorio.load(path, dequantize=True), NORM | {"h.0.c_fc.weight": model.weights["a.weight"].T})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(encoding, tmp_path):
    model = made("awq")
    assert_same(tensorio.load(model.saved(tmp_path, encoding=encoding), dequantize=True), model.weights)


def test_an_edited_model_keeps_its_config(tmp_path):
    model = made("awq")
    with tensorio.open(model.saved(tmp_path)) as edited:
        edited["a.scales"] = model.tensors["a.scales"] * 2
        assert_same(tensorio.load(edited, dequantize=True), NORM | {"a.weight": model.weights["a.weight"] * 2})


def test_the_commands_name_the_scheme_and_count_the_changes(tmp_path, cli):
    path = made("gptq-4").saved(tmp_path)
    assert "GPTQ" in cli("inspect", path).out
    assert json.loads(cli("inspect", path, "--json").out)["quantized"] == {"GPTQ": 1}
    assert "1 of 2 tensors changed" in cli("convert", path, tmp_path / "out.safetensors", "--dequantize").out


def test_a_large_weight_streams(tmp_path):
    model = packing.mxfp4(np.random.default_rng(0), experts=16, outputs=1024, inputs=1024)
    path = model.saved(tmp_path)
    tracemalloc.start()
    tensorio.convert(path, tmp_path / "out.safetensors", dequantize=True, outcome=str)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < model.weights["a.up"].nbytes / 2
    assert np.array_equal(tensorio.load(tmp_path / "out.safetensors")["a.up"], model.weights["a.up"])


@given(st.integers(1, 40), st.integers(1, 9), st.data())
def test_any_range_of_computed_rows_is_that_of_the_whole(size, width, data):
    def count_up(first, out):
        out.flat = np.arange(first * width, first * width + out.size)

    start, stop = sorted(data.draw(st.tuples(st.integers(0, 4 * size), st.integers(0, 4 * size))))
    payload = by_rows("t", (size,), width, count_up).payload
    assert bytes(payload[start:stop]) == np.arange(size, dtype=np.float32).tobytes()[start:stop]
