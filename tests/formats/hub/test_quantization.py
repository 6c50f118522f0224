"""Quantized checkpoints give the unquantized model's weights, or a refusal that names them."""

import json
import tracemalloc
from functools import partial
from itertools import product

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
@pytest.mark.parametrize("has_config", [True, False])
def test_a_cast_leaves_codes_and_scales_alone(scheme, output, has_config, tmp_path):
    model = made(scheme) if has_config else made(scheme)._replace(config=None)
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
    "no codes": changed("fp8-tensor", None, a__weight=np.ones((24, 40), ml_dtypes.bfloat16)),
    "_pre_quant_scale": changed("fp8-tensor", None, a__input_quantizer___pre_quant_scale=np.ones(40, np.float32)),
    "'a.tied.weight'": changed("fp8-tensor", None, a__tied__weight=made("fp8-tensor").tensors["a.weight"]),
    "'a.weight' cannot": changed("fp8-tensor", None, "a.weight_scale", a__amax=ONE),
    "'fp8'": changed("fp8-block", without="a.weight_scale_inv"),
    "not saved": changed(
        "fp8-tensor", {"config_groups": {"group_0": {"weights": {"num_bits": 8, "symmetric": False}}}}
    ),
    "names a group": changed("gptq-4", a__g_idx=np.full(64, 9, np.int32)),
    "other bits": made("mlx-8")._replace(
        config={"quantization": {"bits": 4, "group_size": 64, "model.a": {"bits": 8, "group_size": 32}}}
    ),
    "svd_up": changed("fp8-tensor", None, a__svd_up=np.ones((24, 2), np.float32)),
    "another scheme": changed(
        "fp8-tensor", None, a__comfy_quant=np.frombuffer(b'{"format": "float8_e4m3fn", "convrot": true}', np.uint8)
    ),
    "were rotated": made("fp8-tensor")._replace(config={"llm_config": packing.stating(transform_config={"u": {}})}),
    "'a.qweight'": Quantized({"a.qweight": np.ones((4, 8), np.int64), "a.scales": ONE}, None, {}),
    "'hqq'": Quantized({"a.W_q": np.ones((4, 8), np.uint8), "a.scale": ONE}, packing.stating(quant_method="hqq"), {}),
    "scheme is not known": Quantized({"a.B": np.ones((4, 8), np.int32), "a.s": ONE}, None, {}),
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


@pytest.mark.parametrize("scheme", ["mlx-4", "nf4", "gptq-4"])
def test_an_npz_is_dequantized_too(scheme, tmp_path):
    model = made(scheme)
    assert_same(tensorio.load(model.saved(tmp_path, "weights.npz"), dequantize=True), model.weights)


def with_text_for_the_order(order, folder):
    model = made("int8")
    del model.tensors["a.weight_format"]
    return model.saved(folder, f"{order}.pt", metadata={"a.weight_format": order})


def test_the_order_of_int8_may_be_a_text(tmp_path):
    assert_same(tensorio.load(with_text_for_the_order("row", tmp_path), dequantize=True), made("int8").weights)
    with pytest.raises(tensorio.Error, match="tiled"):
        tensorio.load(with_text_for_the_order("col_turing", tmp_path), dequantize=True)
    tensorio.convert(tmp_path / "row.pt", tmp_path / "row.safetensors")
    with pytest.raises(tensorio.Error, match="would lose"):
        tensorio.convert(tmp_path / "col_turing.pt", tmp_path / "tiled.safetensors")


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
def test_the_scales_of_torch_are_not_lost_to_another_format(tmp_path):
    torch, path = pytest.importorskip("torch"), tmp_path / "q.pt"
    torch.save({"w": torch.quantize_per_tensor(torch.randn(4, 4), 0.1, 0, torch.qint8), "b": torch.ones(4)}, path)
    with pytest.raises(tensorio.Error, match="would lose its scale"):
        tensorio.convert(path, tmp_path / "out.safetensors")
    tensorio.convert(path, tmp_path / "out.safetensors", exclude="w")
    tensorio.convert(path, tmp_path / "out.bin.index.json", dequantize=True)
    tensorio.convert(path, tmp_path / "out.safetensors", dequantize=True)


@pytest.mark.parametrize("scheme", ["fp8-tensor", "fp8-block", "gptq-4", "compressed-zeros", "mxfp4", "nf4", "int8"])
@pytest.mark.parametrize("suffixes", [(".safetensors", ".safetensors"), (".pt", ".safetensors"), (".pt", ".pt")])
def test_codes_keep_their_values_through_any_choice_and_renaming(scheme, suffixes, tmp_path):
    model, done = made(scheme), 0
    codes = next(iter(model.tensors))
    nested = model._replace(tensors={f"net.{name}": array for name, array in model.tensors.items()})
    sources = {None: model.saved(tmp_path, "a" + suffixes[0]), "net": nested.saved(tmp_path, "b" + suffixes[0])}
    choices = [{key: name} for name in model.tensors | model.weights for key in ("include", "exclude")]
    choices += [{"rename": {name: "b" + name[1:]}} for name in model.tensors.keys() - NORM]
    choices += [{"rename": {"a.*": "b.*"}}]
    for choice, select, dequantize in product(choices, sources, (False, True)):
        output = tmp_path / f"out{suffixes[1]}"
        try:
            tensorio.convert(sources[select], output, select=select, dequantize=dequantize, **choice)
        except tensorio.Error:
            continue
        done += 1
        if dequantize or any(name[1:] == codes[1:] for name in tensorio.load(output)):
            for name, array in tensorio.load(output, dequantize=True).items():
                wanted = model.weights[name if name in NORM else "a" + name[1:]]
                assert_same({name: array}, {name: wanted})
    assert done >= len(choices)


def test_a_layer_can_be_taken_without_the_activation_scales_of_others(tmp_path):
    model = made("fp8-tensor")
    path = model._replace(tensors=model.tensors | {"b" + k[1:]: v for k, v in model.tensors.items()}).saved(tmp_path)
    for name in "ab":
        tensorio.convert(path, tmp_path / "out.pt", include=f"{name}.*")
        assert list(tensorio.load(tmp_path / "out.pt", dequantize=True)) == [f"{name}.weight"]


def test_shards_are_not_hidden_behind_a_file_that_transformers_prefers(tmp_path):
    index, whole = tmp_path / "model.safetensors.index.json", made("nf4").saved(tmp_path)
    for source, options in (made("int8").saved(tmp_path / "other"), {}), (whole, {"dtype": "float16"}):
        with pytest.raises(tensorio.Error, match="in place of these shards"):
            tensorio.convert(source, index, overwrite=True, **options)
    tensorio.convert(whole, index)  # which has the same values
    assert [note.kind for note in tensorio.check(index).notes] == ["stale-copy"]
    whole.unlink()
    assert not tensorio.check(index).notes


@pytest.mark.parametrize("scheme", ["fp8-block", "gptq-4", "mlx-4"])
@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin.index.json"])
def test_weights_are_not_put_under_a_config_that_misdescribes_them(scheme, name, tmp_path):
    path = made(scheme).saved(tmp_path)
    with pytest.raises(tensorio.Error, match=r"config\.json"):
        tensorio.convert(path, tmp_path / name, dequantize=True)
    with pytest.raises(tensorio.Error, match=r"config\.json"):
        tensorio.save(tmp_path / name, made(scheme).weights)
    (plain := tmp_path / "plain").mkdir()
    (plain / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(tensorio.Error, match=r"config\.json"):
        tensorio.convert(path, plain / name)
    tensorio.convert(path, plain / name, dequantize=True)
    tensorio.convert(path, tmp_path / name, "bfloat16")


def test_comfyui_describes_its_layers_in_the_metadata(tmp_path):
    def described(**more):
        text = json.dumps({"format_version": "1.0", "layers": {"a": {"format": "float8_e4m3fn", **more}}})
        return made("fp8-tensor").saved(tmp_path, metadata={"_quantization_metadata": text, "title": "t"})

    output = tmp_path / "out.safetensors"
    with tensorio.open(described()) as model:
        tensorio.convert(model, output, dequantize=True)
        assert len(model.metadata) == 2
        for options in {"rename": {"a.*": "b.*"}}, {"select": "a"}:
            with pytest.raises(tensorio.Error, match="would lose"):
                tensorio.convert(model, output, **options)
    with tensorio.open(output) as model:
        assert model.metadata == {"title": "t"}
    for options in {"dequantize": True}, {}:
        with pytest.raises(tensorio.Error, match="comfy_quant"):
            tensorio.convert(described(convrot=True), tmp_path / "out.pt", **options)


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_advice_for_a_format_without_float8_works(dtype, tmp_path):
    with pytest.raises(tensorio.Error, match=r"npz cannot hold.*`dequantize=True`") as caught:
        tensorio.convert(made("fp8-tensor").saved(tmp_path), tmp_path / "out.npz", dtype)
    assert "exclude" not in str(caught.value)


def test_masks_indices_and_plain_float8_are_no_codes(tmp_path):
    tensors = {
        "attn.bias": np.ones((1, 1, 4, 4), np.uint8),
        "attn.logit_scale": ONE,
        "position_ids": np.arange(8, dtype=np.int32)[None],
        "fc.weight": np.ones((4, 4), ml_dtypes.float8_e4m3fn),
    }
    assert contents(tensorio.load(Quantized(tensors, None, {}).saved(tmp_path), dequantize=True)) == contents(tensors)


@pytest.mark.parametrize("stem", ["h.0.c_fc.", "h.0.c_fc.base_layer."])
@pytest.mark.parametrize("stated", [{}, {"decoder": {"model_type": "gpt2"}, "model_type": "vision-encoder-decoder"}])
def test_gpt2_gets_its_inputs_first(stem, stated, tmp_path):
    model = made("gptq-4")
    tensors = {name.replace("a.", stem): array for name, array in model.tensors.items()}
    path = Quantized(tensors, model.config | {"model_type": "gpt2"} | stated, {}).saved(tmp_path)
    assert_same(tensorio.load(path, dequantize=True), NORM | {f"{stem}weight": model.weights["a.weight"].T})
    with pytest.raises(tensorio.Error, match="model_type"):
        tensorio.load(Quantized(tensors, model.config, {}).saved(tmp_path), dequantize=True)


@pytest.mark.parametrize("grid", [(2, 1, 8), (2, 8, 1)])
def test_fbgemm_scales_the_last_axis_of_experts(grid, tmp_path):
    model = packing.fp8(np.random.default_rng(0), (2, 1, 8), shape=(2, 8, 8))
    model.tensors["a.weight_scale"] = model.tensors["a.weight_scale"].reshape(grid)
    path = model._replace(config=packing.stating(quant_method="fbgemm_fp8")).saved(tmp_path)
    assert_same(tensorio.load(path, dequantize=True), model.weights)


@pytest.mark.parametrize("scheme", ["fp8-tensor", "nf4"])
def test_a_parameter_named_like_the_scale_of_an_activation_stays(scheme, tmp_path):
    model, own = made(scheme), {"attn.q_scale": np.ones(8, np.float32)}
    path = model._replace(tensors=model.tensors | own).saved(tmp_path)
    assert_same(tensorio.load(path, dequantize=True), model.weights | own)


def test_codes_that_are_declared_as_floats_hold_no_nan(tmp_path):
    model = made("nf4", shape=(8, 16))
    model.tensors["a.weight"] = np.full((32, 1), 0xFFFF, np.uint16).view(ml_dtypes.bfloat16)
    assert tensorio.check(model.saved(tmp_path)).ok
    model.tensors["a.weight"][:] = 1e30
    assert tensorio.check(model.saved(tmp_path), float16=True).ok
    outcomes = []
    tensorio.convert(model.saved(tmp_path), tmp_path / "out.pt", "bfloat16", dequantize=True, outcome=outcomes.append)
    assert outcomes[0].changed == 2


@pytest.mark.parametrize("name", ["a.weight", "a.weight_scale"])
def test_check_finds_nan_in_float8_and_in_a_single_scale(name, tmp_path):
    model = made("fp8-tensor")
    model.tensors[name].flat[0] = np.nan
    assert [finding.tensor for finding in tensorio.check(model.saved(tmp_path)).findings] == [name]


def test_update_takes_no_unknown_codes_for_values(tmp_path):
    model, out = made("fp8-tensor"), tmp_path / "out.safetensors"
    unknown = changed("fp8-tensor", None, a__weight_scale_2=ONE).saved(tmp_path)
    floats = Quantized(model.weights, None, {}).saved(tmp_path, "floats.safetensors")
    for target, weights, like in (unknown, floats, None), (floats, unknown, None), (floats, unknown, floats):
        with pytest.raises(tensorio.Error, match="cannot be decoded"):
            tensorio.update(target, weights, out, like=like, include="a.weight")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_codes_from_another_model_keep_their_values_or_are_refused(scheme, tmp_path):
    old, new = (SCHEMES[scheme](np.random.default_rng(seed)) for seed in (1, 2))
    paths = old.saved(tmp_path), new.saved(tmp_path, "new.safetensors"), tmp_path / "out.safetensors"
    tensorio.update(*paths)
    assert_same(tensorio.load(paths[2], dequantize=True), new.weights)
    with pytest.raises(tensorio.Error, match="other values"):
        tensorio.update(*paths, include=next(iter(new.tensors)))


def test_update_does_not_mix_the_two_formats_of_gptq(tmp_path):
    paths = [made(scheme).saved(tmp_path / scheme) for scheme in ("gptq-4", "gptq-v2")]
    with pytest.raises(tensorio.Error, match="other values"):
        tensorio.update(*paths, tmp_path / "out.safetensors")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(encoding, tmp_path):
    model = made("awq")
    assert_same(tensorio.load(model.saved(tmp_path, encoding=encoding), dequantize=True), model.weights)


def test_an_edited_model_keeps_its_config(tmp_path):
    model = made("awq")
    with tensorio.open(model.saved(tmp_path)) as edited:
        edited["a.scales"] = model.tensors["a.scales"] * 2
        assert_same(tensorio.load(edited, dequantize=True), NORM | {"a.weight": model.weights["a.weight"] * 2})


def test_a_cast_leaves_edited_codes_and_scales_alone(tmp_path):
    model = made("fp8-tensor")
    with tensorio.open(model.saved(tmp_path)) as edited:
        edited.update(model.tensors)
        edited.save(tmp_path / "half.safetensors", dtype="float16")
    assert_same(
        tensorio.load(tmp_path / "half.safetensors", dequantize=True, select="a"), {"weight": model.weights["a.weight"]}
    )


def test_the_error_of_values_that_get_the_dtype_of_their_codes_is_stated(tmp_path):
    model, path, outcomes = made("fp8-tensor"), tmp_path / "out.pt", []
    tensorio.convert(
        model.saved(tmp_path), path, "float8_e4m3fn", dequantize=True, include="a.*", outcome=outcomes.append
    )
    weight = model.weights["a.weight"]
    error = np.abs(weight.astype(ml_dtypes.float8_e4m3fn).astype(np.float32) - weight).max() / np.abs(weight).max()
    assert outcomes[0].worst_error == pytest.approx(error)


def test_the_commands_name_the_scheme_and_count_the_changes(tmp_path, cli):
    path = made("gptq-4").saved(tmp_path)
    assert "GPTQ" in cli("inspect", path).out
    assert json.loads(cli("inspect", path, "--json").out)["quantized"] == {"GPTQ": 1}
    assert "1 of 2 tensors changed" in cli("convert", path, tmp_path / "out.safetensors", "--dequantize").out
    assert "1 of 1 tensor changed" in cli("convert", path, tmp_path / "a.npz", "--dequantize", "--select", "a").out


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
