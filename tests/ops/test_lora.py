"""Merging adapters. PEFT's `merge_and_unload` is the judge."""

import copy
import json

import numpy as np
import pytest

import tensorio

pytestmark = pytest.mark.filterwarnings("ignore")
RNG = np.random.default_rng(0)
WEIGHT, DOWN, UP = (RNG.normal(size=shape).astype("f4") for shape in [(6, 4), (2, 4), (6, 2)])
BASE = {"block.to_q.weight": WEIGHT}
PAIR = {"base_model.model.block.to_q.lora_A.weight": DOWN, "base_model.model.block.to_q.lora_B.weight": UP}


def network(kind):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    if kind == "gpt2":
        config = transformers.GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=2, n_head=2)
        return transformers.GPT2LMHeadModel(config)
    nn = torch.nn
    layers = {"table": nn.Embedding(6, 6), "square": nn.Linear(6, 6), "wide": nn.Linear(6, 9), "head": nn.Linear(9, 2)}
    layers |= {"conv": nn.Conv2d(3, 4, 3), "point": nn.Conv2d(4, 4, 1), "line": nn.Conv1d(2, 4, 3)}
    return nn.ModuleDict({"body": nn.ModuleDict(layers), "attention": nn.MultiheadAttention(6, 2)})


def tuned(net, folder, **settings):
    """Saves a trained adapter, and gives PEFT's merge of it."""
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(copy.deepcopy(net), peft.LoraConfig(**{"r": 2, "lora_alpha": 5} | settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_()
    model.save_pretrained(folder)
    return model.merge_and_unload()


def assert_close(found, expected):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-5, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("layers", {"target_modules": ["table", "square", "wide", "conv", "point", "line", "attention"]}),
        ("layers", {"target_modules": ["square", "conv"], "use_rslora": True, "modules_to_save": ["head"]}),
        ("layers", {"target_modules": ["square", "wide"], "rank_pattern": {"wide": 3}, "alpha_pattern": {"s.*e": 7}}),
        ("layers", {"target_modules": ["square", "conv"], "bias": "all"}),
        ("layers", {"target_modules": ["square"], "bias": "all", "modules_to_save": ["head"]}),
        ("layers", {"target_modules": ["square", "conv"], "lora_bias": True}),
        *(("layers", {"target_modules": ["wide"], "init_lora_weights": it}) for it in ("orthogonal", "mica", "nora")),
        ("gpt2", {"target_modules": ["attn.c_proj"]}),
        ("gpt2", {"target_modules": ["wte", "c_attn", "c_proj"]}),
        ("gpt2", {"target_modules": ["c_fc"], "modules_to_save": ["lm_head"]}),
    ],
    ids=str,
)
def test_merges_as_peft_does(tmp_path, kind, settings):
    torch, net = pytest.importorskip("torch"), network(kind)
    expected = tuned(net, adapter := tmp_path / "adapter", **settings).state_dict()
    torch.save(net.state_dict(), base := tmp_path / "base.pt")
    torch.save({"state": torch.ones(1)}, adapter / "optimizer.pt")
    assert_close(tensorio.load(base, lora=adapter), expected)
    tensorio.convert(base, tmp_path / "merged.pt", lora=adapter)
    assert_close(torch.load(tmp_path / "merged.pt"), expected)
    assert tensorio.diff(base, expected, lora=adapter, atol=1e-5).same


def test_transformers_loads_a_base_that_lacks_the_prefix(tmp_path, cli):
    net = network("gpt2")
    net.transformer.save_pretrained(tmp_path / "base")
    expected = tuned(net, tmp_path / "adapter", target_modules=["c_attn", "c_proj"])
    net.config.save_pretrained(merged := tmp_path / "merged")
    result = cli("convert", tmp_path / "base", merged / "model.safetensors", "--lora", tmp_path / "adapter")
    assert result.code == 0 and "LoRA merged" in result.out
    assert_close(type(net).from_pretrained(merged).state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_dora": True}, "'use_dora'"),
        ({"init_lora_weights": "pissa"}, "'init_lora_weights'"),
        ({"target_modules": ["c_attn", "lm_head"]}, "tied"),
        ({"modules_to_save": ["wte"], "task_type": "CAUSAL_LM"}, "trained apart from the head"),
        ({"modules_to_save": ["wte"], "ensure_weight_tying": True}, "trained apart from the head"),
    ],
)
def test_what_peft_does_otherwise_is_refused(tmp_path, settings, cause):
    (net := network("gpt2")).save_pretrained(tmp_path / "base")
    tuned(net, tmp_path / "adapter", **{"target_modules": ["c_attn"]} | settings)
    with pytest.raises(tensorio.Error, match=cause):
        tensorio.load(tmp_path / "base", lora=tmp_path / "adapter")


def merge(folder, adapter=PAIR, config=None, base=BASE, **options):
    tensorio.save(folder / "base.safetensors", base)
    tensorio.save(folder / "adapter_model.safetensors", adapter)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4} | (config or {})
    (folder / "adapter_config.json").write_text(json.dumps(config), "utf-8-sig")
    return tensorio.load(folder / "base.safetensors", lora=folder, **options)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"config": {"from_the_future": 1}}, "from_the_future"),
        ({"config": {"peft_type": "ADALORA"}}, "peft_type"),
        ({"config": {"lora_alpha": None}}, "lora_scale"),
        ({"config": {"lora_alpha": "4"}}, "no number"),
        ({"config": {"modules_to_save": 1}}, "modules_to_save"),
        ({"config": {"r": 3}}, "rank 2"),
        ({"config": {"alpha_pattern": {"(": 1}}}, "alpha_pattern"),
        ({"adapter": dict([*PAIR.items()][:1])}, "both of its matrices"),
        ({"adapter": {name: values * np.nan for name, values in PAIR.items()}}, "not finite"),
        ({"adapter": PAIR | {"block.to_q.dora_scale": UP}}, "DoRA"),
        ({"adapter": PAIR | {"stray.weight": UP}}, "no tensor 'stray.weight'"),
        ({"adapter": PAIR | {"block.to_q.alpha": UP}}, "not one number"),
        ({"adapter": PAIR | {"head.modules_to_save.default.weight": UP}}, "save_pretrained"),
        ({"adapter": {"a.lora_A.default.weight": DOWN, "b.lora_A.other.weight": DOWN}}, "several adapters"),
        ({"adapter": BASE}, "no LoRA matrices"),
        ({"base": {"other.weight": WEIGHT}}, "no weight for 1 layer"),
        ({"base": {"block.to_q.weight": WEIGHT[:5]}}, "does not fit"),
        ({"base": {"block.to_q.weight": WEIGHT.astype("i1")}}, "dequantize"),
        ({"base": {"ema.block.to_q.weight": WEIGHT, "net.block.to_q.weight": WEIGHT}}, "elsewhere too"),
        (
            {
                "base": BASE | {"shared.weight": WEIGHT[:5], "final_logits_bias": np.ones((1, 5), "f4")},
                "adapter": PAIR | {"shared.weight": WEIGHT},
            },
            "'final_logits_bias' keeps 5",
        ),
        ({"lora_scale": [1, 2]}, "one for each"),
    ],
)
def test_refusals(tmp_path, given, cause):
    with pytest.raises(tensorio.Error, match=cause):
        merge(tmp_path, **given)


@pytest.mark.parametrize("is_conv1d", [True, False])
@pytest.mark.parametrize("layer", ["attn.c_proj", "mlp.c_fc"])
def test_the_base_shows_which_way_a_square_matrix_lies(tmp_path, layer, is_conv1d):
    """PEFT saves `fan_in_fan_out` as false for a GPT-2 that bitsandbytes has made Linear layers of."""
    base = {"attn.c_attn.weight": np.ones((4, 12) if is_conv1d else (12, 4), "f4"), f"{layer}.weight": WEIGHT[:4]}
    pair = {f"{layer}.lora_A.weight": DOWN, f"{layer}.lora_B.weight": UP[:4]}
    delta = 2 * UP[:4] @ DOWN
    found = merge(tmp_path, pair, {"fan_in_fan_out": False}, base)
    assert_close(found, base | {f"{layer}.weight": WEIGHT[:4] + (delta.T if is_conv1d else delta)})


@pytest.mark.parametrize(
    ("conv1d", "order"), [("gpt2", 1), ("gpt2", -1), ("attn.c_proj", 1), ("attn.c_proj", -1), ("other", 1)]
)
def test_one_flag_does_not_turn_the_square_layers_of_both_kinds(tmp_path, conv1d, order):
    """As in a BERT that feeds a GPT-2. Only a whole GPT-2 shows which of its layers are Conv1D."""
    torch, gpt2 = pytest.importorskip("torch"), network("gpt2")
    layer = type(gpt2.transformer.h[0].attn.c_proj)(8, 8)
    parts = {"gpt2": gpt2.transformer, "attn.c_proj": torch.nn.ModuleDict({"c_proj": layer}), "other": layer}
    modules = [("query", torch.nn.Linear(8, 8)), (conv1d.partition(".")[0], parts[conv1d])]
    net = torch.nn.ModuleDict(modules[::order])
    torch.save(net.state_dict(), base := tmp_path / "base.pt")
    merged = tuned(net, adapter := tmp_path / "adapter", target_modules=["query", "c_attn", "c_proj", "other"])
    if conv1d == "gpt2":
        assert_close(tensorio.load(base, lora=adapter), merged.state_dict())
    else:
        with pytest.raises(tensorio.Error, match="nothing shows whether the square"):
            tensorio.load(base, lora=adapter)


@pytest.mark.parametrize("target", ["pool", "added.c_proj"])
def test_a_square_layer_beside_those_of_gpt2_is_not_guessed(tmp_path, target):
    """PEFT turns an attention's `out_proj` if a Conv1D came before it."""
    torch, net = pytest.importorskip("torch"), network("gpt2")
    net.pool = torch.nn.MultiheadAttention(8, 2)
    net.transformer.h[0].added = torch.nn.ModuleDict({"c_proj": torch.nn.Linear(8, 8)})
    torch.save(net.state_dict(), base := tmp_path / "base.pt")
    tuned(net, tmp_path / "adapter", target_modules=["c_attn", target])
    with pytest.raises(tensorio.Error, match="nothing shows whether the square"):
        tensorio.load(base, lora=tmp_path / "adapter")


def test_the_further_copies_of_a_trained_head_s_biases_are_left_out(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 30, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    net = transformers.RobertaForSequenceClassification(transformers.RobertaConfig(**sizes))
    net.save_pretrained(base := tmp_path / "base")
    merged = tuned(net, tmp_path / "adapter", task_type="SEQ_CLS", bias="all", target_modules=["dense", "query"])
    assert_close(tensorio.load(base, lora=tmp_path / "adapter"), merged.state_dict())


def test_update_rounds_the_sum_only_to_the_dtype_of_the_model(tmp_path):
    merge(tmp_path, base={"block.to_q.weight": (half := WEIGHT.astype("f2"))})
    tensorio.save(export := tmp_path / "export.npz", {"q": half.T.astype("f4")})
    base = tmp_path / "base.safetensors"
    tensorio.update(export, base, export, like=base, lora=tmp_path, overwrite=True)
    assert_close(tensorio.load(export), {"q": (half + 2 * UP @ DOWN).T})
    assert tensorio.diff(base, export, lora=tmp_path).same


@pytest.mark.parametrize("name", ["out.safetensors", "out.pt"])
def test_a_wider_dtype_gets_the_sum_unrounded(tmp_path, name):
    merge(tmp_path, base={"block.to_q.weight": WEIGHT.astype("f2")})
    tensorio.convert(tmp_path / "base.safetensors", tmp_path / name, "float32", lora=tmp_path)
    assert_close(tensorio.load(tmp_path / name), {"block.to_q.weight": WEIGHT.astype("f2") + 2 * UP @ DOWN})


@pytest.mark.parametrize(
    ("stored", "saved", "module"),
    [
        ("embed_out.weight", "lm_head.weight", "lm_head"),
        ("language_model.score.weight", "score.weight", "score"),
        ("block.block_sparse_moe.gate.weight", "block.mlp.gate.weight", "gate"),
        ("block.LayerNorm.gamma", "block.LayerNorm.weight", "LayerNorm"),
    ],
)
def test_a_tensor_that_transformers_renames_is_not_added_beside_the_old(tmp_path, stored, saved, module):
    adapter, config, base = PAIR | {saved: UP}, {"modules_to_save": [module]}, BASE | {stored: -UP}
    with pytest.raises(tensorio.Error, match="the base has no tensor"):
        merge(tmp_path, adapter, config, base)
    assert (merge(tmp_path, adapter, config, base, rename={stored: saved})[saved] == UP).all()


def test_a_new_head_is_added(tmp_path):
    found = merge(tmp_path, PAIR | {"base_model.model.score.weight": UP}, {"modules_to_save": ["score"]})
    assert_close(found, {"block.to_q.weight": WEIGHT + 2 * UP @ DOWN, "score.weight": UP})


@pytest.mark.parametrize(("old", "new"), [("block.to_q", "q"), ("q", "block.to_q")])
def test_an_adapter_may_go_by_the_old_names_or_the_new(tmp_path, old, new):
    found = merge(tmp_path, base={f"{old}.weight": WEIGHT}, rename={f"{old}.*": f"{new}.*"})
    assert_close(found, {f"{new}.weight": WEIGHT + 2 * UP @ DOWN})


def test_kohya_files_add_up(tmp_path, cli):
    """kohya's merge_lora.py adds `ratio * (up @ down) * alpha / rank`."""
    base = {"model.diffusion_model.block.to_q.weight": WEIGHT, "text.model.fc.weight": WEIGHT[..., None, None]}
    parts = {"lora_down.weight": DOWN, "lora_up.weight": UP, "alpha": np.float16(1)}
    adapter = {f"{it}.{part}": parts[part] for it in ("lora_unet_block_to_q", "lora_te_model_fc") for part in parts}
    tensorio.save(source := tmp_path / "base.safetensors", base)
    tensorio.save(style := tmp_path / "style.safetensors", adapter)
    flags = ["--lora", style, "--lora", style, "--lora-scale", "3", "--lora-scale", "-1"]
    assert cli("convert", source, tmp_path / "out.npz", *flags).code == 0
    expected = {name: (WEIGHT + UP @ DOWN).reshape(values.shape) for name, values in base.items()}
    assert_close(tensorio.load(tmp_path / "out.npz"), expected)
    assert cli("diff", source, tmp_path / "out.npz", *flags).code == 0
    assert cli("update", source, source, "--like", source, "-o", tmp_path / "new.safetensors", *flags).code == 0
    assert_close(tensorio.load(tmp_path / "new.safetensors"), expected)


@pytest.mark.parametrize("name", ["base.safetensors", "base.npz", "base.pt"])
def test_many_rows_are_rounded_once_to_the_dtype_of_the_base(tmp_path, name):
    # Small integers make every sum exact in float32, and not in float16.
    weight, down, up = (RNG.integers(-60, 60, shape).astype("f4") for shape in [(2500, 1000), (4, 1000), (2500, 4)])
    tensorio.save(tmp_path / name, {"fc.weight": weight.astype("f2")})
    found = tensorio.load(tmp_path / name, lora={"fc.lora_A.weight": down, "fc.lora_B.weight": up}, lora_scale=0.5)
    np.testing.assert_array_equal(found["fc.weight"], (weight + up @ down / 2).astype("f2"), strict=True)


def test_blocks_need_dequantize(tmp_path):
    pytest.importorskip("gguf")
    tensorio.save(tmp_path / "f.gguf", {"blk.0.ffn_up.weight": RNG.normal(size=(6, 256)).astype("f4")})
    tensorio.convert(tmp_path / "f.gguf", base := tmp_path / "q.gguf", quantize="Q8_0")
    down = RNG.normal(size=(2, 256)).astype("f4")
    given = {"lora": {"blk.0.ffn_up.lora_A.weight": down, "blk.0.ffn_up.lora_B.weight": UP}, "lora_scale": 1}
    with pytest.raises(tensorio.Error, match="dequantize"):
        tensorio.convert(base, tmp_path / "out.gguf", **given)
    tensorio.convert(base, tmp_path / "out.gguf", dequantize=True, **given)
    expected = {name: values + UP @ down for name, values in tensorio.load(base).items()}
    assert_close(tensorio.load(tmp_path / "out.gguf"), expected)
