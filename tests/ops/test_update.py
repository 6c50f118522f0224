import io
import tracemalloc

import numpy as np
import pytest

import tensorio
from tensorio.ops.diffing import streaming
from tensorio.ops.updating import storing
from tests.support import contents, corpus_cases, corpus_path, write_files
from tests.support.small_models import FACTORIES, NAMED_TENSORS, files_of, weights


def snapshot(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("form", FACTORIES)
def test_only_the_named_tensor_changes(form, tmp_path):
    files = files_of(form)
    before = tensorio.load(files)
    name = list(before)[-1]
    new = before[name].reshape(-1)[::-1].reshape(before[name].shape)
    path = tmp_path / next(iter(files))
    assert tensorio.update(files, before | {name: new.astype(np.float64)}, path) == [name]
    assert contents(tensorio.load(path)) == contents(before | {name: new})


@pytest.mark.parametrize("form", NAMED_TENSORS)
def test_all_or_nothing(form, tmp_path):
    path = write_files(tmp_path, files_of(form))
    model, before = tensorio.open(path), snapshot(tmp_path)
    first, _, last = model
    good = {first: model[first] + 1}
    faults = {"did you mean": {last + "x": model[last]}, "shape": {last: model[last].ravel()}}
    faults["cannot hold"] = {last: np.full(model[last].shape, 1e300)}
    for message, fault in faults.items():
        for source in (path, model):
            with pytest.raises(tensorio.Error, match=message):
                tensorio.update(source, good | fault, path)
    assert snapshot(tmp_path) == before and contents(model) == contents(tensorio.load(path))


@pytest.mark.parametrize("case", corpus_cases("numpy", "torch", "tflite", "gguf"))
def test_a_real_model_is_the_same_as_itself(case, tmp_path):
    if case["case"] == "object-pickle":
        pytest.skip("it is refused")
    assert tensorio.diff(case["path"], case["path"]).same
    assert tensorio.update(case["path"], case["path"], tmp_path / case["path"].name) == []


@pytest.mark.parametrize("case", corpus_cases("barracuda", "ncnn", "tfjs", "onnx", "tflite", "sentis"))
def test_to_torch_and_back_changes_no_byte(case, tmp_path):
    arrays = tensorio.load(case["path"], layout="torch")
    assert tensorio.update(case["path"], arrays, tmp_path / case["entry"], layout="torch") == []
    assert all(
        data == (case["path"].parent / name).read_bytes()
        for name, data in snapshot(tmp_path / case["entry"].rpartition("/")[0]).items()
    )


def test_an_open_model_is_used_as_it_stands_and_left_alone(tmp_path):
    model = tensorio.open(write_files(tmp_path, files_of("onnx")))
    model.container.producer_name = "edited"
    tensorio.update(model, {"a": weights()["b"]}, tmp_path / "new.onnx")
    assert tensorio.open(tmp_path / "new.onnx").container.producer_name == "edited"
    assert contents(model) == contents(weights())


def test_the_encoding_is_kept(tmp_path):
    tensorio.convert(files_of("tfjs"), path := tmp_path / "model.json", quantize={"*": "uint8"})
    before = tensorio.open(path).tensors["a"].encoding
    tensorio.update(path, new := weights(seed=1), path)
    assert tensorio.open(path).tensors["a"].encoding == before != "raw" and tensorio.diff(path, new).same


def test_the_command(cli, tmp_path):
    model, out = write_files(tmp_path, files_of("tfjs")), tmp_path / "out" / "model.json"
    np.savez(new := tmp_path / "new.npz", b=np.ones((24, 24)), steps=3)
    assert cli("update", model, new, "-o", out).code == 2 and not out.parent.exists()
    assert cli("update", model, new, "-o", out, "--exclude", "steps").out == "1 tensor changed\n"
    assert contents(tensorio.load(out)) == contents(weights() | {"b": np.ones((24, 24), "f4")})
    assert [cli("update", model, new, "-o", out, "--include", "b", *force).code for force in ([], ["-f"])] == [2, 0]


@pytest.mark.parametrize("suffix", [".safetensors", ".npz", ".gguf", ".npy"])
@pytest.mark.parametrize("form", NAMED_TENSORS)
def test_convert_with_a_name_filter(form, suffix, tmp_path):
    model = tensorio.open(files_of(form))
    tensorio.convert(model, tmp_path / f"out{suffix}", include=["a*", "b*"], exclude="a*")
    (array,) = tensorio.load(tmp_path / f"out{suffix}").values()
    assert np.array_equal(array.squeeze(), weights()["b"]) and len(model) == 3


def test_a_filter_keeps_metadata_and_takes_names_literally(tmp_path):
    tensorio.save(tmp_path / "a.safetensors", {"w[0]": np.ones(1), "w0": np.ones(1)}, {"key": "value"})
    tensorio.convert(tmp_path / "a.safetensors", tmp_path / "b.safetensors", include="w[0]")
    model = tensorio.open(tmp_path / "b.safetensors")
    assert (list(model), model.metadata) == (["w[0]"], {"key": "value"})


def test_what_convert_refuses(cli, tmp_path):
    model = write_files(tmp_path, files_of("ncnn"))
    before = snapshot(tmp_path)
    for words, message in [
        (["out.onnx"], "tensorio update"),
        (["out.nn"], "tensorio update"),
        (["out.param", "--include", "a*"], "needs all its tensors"),
        (["out.param", "--layout", "torch"], "its own layout"),
        (["out.npz", "--include", "a.weights"], "did you mean 'a.weight_data'"),
    ]:
        result = cli("convert", model, tmp_path / words[0], *words[1:])
        assert result.code == 2 and message in result.err
    assert snapshot(tmp_path) == before


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def test_all_unknown_names_are_told_at_once(tmp_path):
    new = {f"layer{number}": np.ones(1) for number in range(9)} | {"a": np.ones(2)}
    with pytest.raises(tensorio.Error) as refusal:
        tensorio.update(files_of("onnx"), new, tmp_path / "out.onnx")
    assert all(repr(name) in str(refusal.value) for name in new)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_no_nan_or_infinity_is_brought_in(value, tmp_path):
    path, mask = tmp_path / "m.safetensors", np.float32([0, value, 1])
    tensorio.save(path, {"w": np.ones(3, "f4"), "mask": mask})
    with pytest.raises(tensorio.Error, match=r"'w' would get NaN or infinity.*\[1\]"):
        tensorio.update(path, {"w": mask}, path)
    assert tensorio.update(path, {"mask": mask * 2}, path) == ["mask"]


def gguf_model(path, array, kind):
    gguf = pytest.importorskip("gguf")
    writer, kind = gguf.GGUFWriter(path, "test"), gguf.GGMLQuantizationType[kind]
    writer.add_tensor("w", gguf.quantize(array, kind) if array.dtype.kind == "f" else array, raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return path


def test_blocks_are_kept(tmp_path):
    path, out = gguf_model(tmp_path / "m.gguf", normal(8, 64), "Q8_0"), tmp_path / "out.gguf"
    tensorio.convert(path, half := tmp_path / "half.safetensors", dtype="float16")
    assert tensorio.update(path, half, out) == [] and out.read_bytes() == path.read_bytes()
    assert tensorio.update(path, {"w": normal(8, 64, seed=1)}, out) == ["w"]
    assert out.read_bytes() == gguf_model(tmp_path / "fresh.gguf", normal(8, 64, seed=1), "Q8_0").read_bytes()


def test_a_change_smaller_than_a_step_is_encoded(tmp_path):
    old = normal(8, 64)
    path, new = gguf_model(tmp_path / "m.gguf", old, "Q4_0"), old * np.float32(1.01)
    assert tensorio.update(path, {"w": old}, out := tmp_path / "out.gguf") == []
    assert tensorio.update(path, {"w": new}, out) == ["w"]
    assert out.read_bytes() == gguf_model(tmp_path / "fresh.gguf", new, "Q4_0").read_bytes()


def test_a_refusal_counts_what_it_does_not_name(tmp_path):
    old = {f"layer{number}.bias": np.zeros(4, "f4") for number in range(500)}
    new = {name: normal(4, seed=seed) for seed, name in enumerate(old)}
    tensorio.save(path := tmp_path / "m.npz", {f"t{number}": np.zeros(4, "f4") for number in range(500)})
    for options in ({}, {"like": old}):
        with pytest.raises(tensorio.Error, match=r"49\d more") as refusal:
            tensorio.update(path, new, tmp_path / "out.npz", **options)
        assert len(str(refusal.value)) < 1000


def test_blocks_that_cannot_be_made_need_a_plain_type(tmp_path):
    path, out = gguf_model(tmp_path / "m.gguf", np.zeros((2, 144), "u1"), "Q4_K"), tmp_path / "out.gguf"
    with pytest.raises(tensorio.Error, match=r"'w' has changed.*dtype='float16'"):
        tensorio.update(path, {"w": normal(2, 256)}, out)
    assert not out.exists() and tensorio.update(path, {"w": normal(2, 256)}, out, dtype="float16") == ["w"]
    assert contents(tensorio.load(out)) == contents({"w": normal(2, 256).astype("f2")})


@pytest.mark.parametrize(
    ("model", "factor"),
    [
        ("ncnn/nanodet-plus-int8/*.param", 1.2),
        ("sentis/v6-yolov9-uint8/*.sentis", 1.2),
        ("tflite/microwakeword/*.tflite", 0.8),
        ("tflite/microwakeword/*.tflite", 1.2),
    ],
)
def test_real_values_for_quantized_tensors(model, factor, tmp_path):
    path = next(corpus_path("").glob(model))
    integers, values = tensorio.load(path), tensorio.load(path, dequantize=True)
    names = [name for name in values if integers[name].itemsize == 1 < values[name].itemsize and values[name].size > 99]
    new = {name: values[name] * np.float32(factor) for name in names[:5]}
    out = tmp_path / path.name
    assert set(tensorio.update(path, new, out)) >= new.keys() != set()
    stored, result = tensorio.load(out), tensorio.load(out, dequantize=True)
    for name, array in new.items():
        assert (
            stored[name].dtype == integers[name].dtype
            and np.abs(result[name] - array).max() < np.abs(array).max() / 100
        )


def test_real_values_and_a_new_scale_are_not_both_applied(tmp_path):
    path = next(corpus_path("tflite").glob("int4-blockwise/*.tflite"))
    values = tensorio.load(path, dequantize=True)
    new = {name: (array * 0.9).astype(array.dtype) for name, array in values.items() if "block32/matmul" in name}
    assert len(new) > 1
    with pytest.raises(tensorio.Error, match="which it is quantized with, has changed too"):
        tensorio.update(path, new, tmp_path / "out.tflite")


@pytest.mark.parametrize("given", [np.float32([1, 2, 2, 3]), np.uint8([10, 20, 20, 30]), np.int64([10, 20, 20, 30])])
def test_floats_for_a_quantized_tensor_are_real_values_and_integers_are_codes(given):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 17]> g () => (float[4] y) '
        "<uint8[4] w = {11, 19, 22, 28}, float scale = {0.1}> { y = DequantizeLinear(w, scale) }"
    )
    with pytest.raises(tensorio.Error, match=r"look like its codes\. If they are codes, give them as uint8"):
        tensorio.update(model.SerializeToString(), {"w": np.float32([10, 20, 20, 30])}, io.BytesIO())
    tensorio.update(model.SerializeToString(), {"w": given}, out := io.BytesIO())
    assert np.allclose(runtime.InferenceSession(out.getvalue()).run(None, {})[0], [1, 2, 2, 3])


@pytest.mark.parametrize(("axis", "options"), [(0, {"include": "w"}), (1, {})], ids=["no scales", "another axis"])
def test_codes_are_copied_only_if_they_keep_their_meaning(axis, options):
    onnx = pytest.importorskip("onnx")
    old, new = (
        onnx.parser.parse_model(
            '<ir_version: 9, opset_import: ["": 17]> g () => (float[2,2] y) '
            f"<int8[2,2] w = {codes}, float[2] s = {scales}> {{ y = DequantizeLinear<axis = {along}>(w, s) }}"
        ).SerializeToString()
        for codes, scales, along in [("{9, 127, 127, 3}", "{1, 2}", 0), ("{127, 50, -20, 127}", "{4, 8}", axis)]
    )
    if axis:
        with pytest.raises(tensorio.Error, match="has changed too"):
            tensorio.update(old, new, io.BytesIO())
    else:
        tensorio.update(old, new, out := io.BytesIO(), **options)
        assert np.allclose(tensorio.load(out.getvalue(), dequantize=True)["w"], [[508, 200], [-160, 1016]], atol=0.1)


def test_a_square_matrix_of_a_checkpoint(tmp_path):
    onnx = pytest.importorskip("onnx")
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 17]> g (float[1, 8] x) => (float[1, 8] y) { y = MatMul(x, w) }'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(normal(8, 8), "w"))
    export, new, out = model.SerializeToString(), tmp_path / "new.pt", tmp_path / "out.onnx"
    tuned = normal(8, 8) + normal(8, 8, seed=1) / 4
    for held in (tuned, tuned.T):
        tensorio.save(new, {"w": held})
        assert tensorio.update(export, new, out) == ["w"] and np.array_equal(tensorio.load(out)["w"], tuned)
    tensorio.save(new, {"w": normal(8, 8, seed=2)})
    with pytest.raises(tensorio.Error, match="whether 'w' must be transposed"):
        tensorio.update(export, new, out)


def test_tensors_are_not_held_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(storing, "_MOST_HELD", 1 << 20)
    arrays = {"large": normal(2048, 4096)} | {f"w{number}": normal(512, 512) for number in range(32)}
    tensorio.save(old := tmp_path / "old.safetensors", arrays)
    arrays |= {name: array + 1 for name, array in arrays.items() if name != "large"}
    tensorio.save(new := tmp_path / "new.safetensors", arrays)
    monkeypatch.setattr(streaming.threads, "spread", lambda work, jobs, *_: list(map(work, jobs)))
    tracemalloc.start()
    changed = tensorio.update(old, new, out := tmp_path / "out.safetensors")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(changed) == 32 and peak < arrays["large"].nbytes and out.read_bytes() == new.read_bytes()


def test_the_files_that_are_read_are_not_replaced(tmp_path):
    model, new = (write_files(tmp_path / folder, files_of("tfjs")) for folder in "ab")
    tensorio.update(new, weights(seed=1), new)
    before, shard = snapshot(tmp_path), tensorio.open(new).files[1]
    with pytest.raises(tensorio.Error, match="being read"):
        tensorio.update(model, new, new.with_name(shard), overwrite=True)
    assert snapshot(tmp_path) == before


class TestLike:
    @pytest.fixture
    def run(self, tmp_path):
        def update(export, old, new, **options):
            tensorio.save(path := tmp_path / "export.npz", export)
            tensorio.update(path, new, out := tmp_path / "out.npz", like=old, **options)
            return tensorio.load(out)

        return update

    def test_equal_biases_must_stay_equal(self, run, tmp_path):
        old = {"one.bias": np.zeros(4, "f4"), "two.bias": np.zeros(4, "f4")}
        export = dict(zip("xy", old.values(), strict=True))
        with pytest.raises(tensorio.Error, match=r"'x' could come from 'one\.bias' or from 'two\.bias'"):
            run(export, old, {"one.bias": normal(4), "two.bias": normal(4, seed=1)})
        assert not (tmp_path / "out.npz").exists()
        assert contents(run(export, old, dict.fromkeys(old, normal(4)))) == contents(dict.fromkeys("xy", normal(4)))

    def test_names_and_layers_settle_equal_biases(self, run):
        old = {"one.weight": normal(4, 3), "two.weight": normal(4, 3, seed=1)}
        old |= {"one.bias": np.zeros(4, "f4"), "two.bias": np.zeros(4, "f4")}
        new = {name: normal(*array.shape, seed=seed) for seed, (name, array) in enumerate(old.items(), 5)}
        names = {"two.bias": "y/b", "one.weight": "x/w", "one.bias": "x/b", "two.weight": "y/w"}
        for renamed in (names, {name: name for name in names}, {name: f"model.{name}" for name in names}):
            result = run({renamed[name]: old[name].T for name in names}, old, new)
            assert all(np.array_equal(result[renamed[name]].ravel(), new[name].T.ravel()) for name in names)

    def test_a_tensor_that_was_stored_once_cannot_hold_two(self, run):
        old = dict.fromkeys(["embed.weight", "head.weight"], normal(5, 3))
        with pytest.raises(tensorio.Error, match=r"head\.weight"):
            run({"embed.weight": normal(5, 3)}, old, old | {"head.weight": normal(5, 3, seed=1)})

    @pytest.mark.parametrize("epsilon", [1e-5, 1e-3])
    def test_an_epsilon_that_large_variances_hide(self, epsilon, run):
        def layer(name, variance, seed):
            parts = {"conv.weight": normal(4, 9, seed=seed), "bn.running_var": variance * np.float32([1, 2, 3, 4])}
            parts |= {
                f"bn.{part}": normal(4, seed=seed + n) for n, part in enumerate(["weight", "bias", "running_mean"], 1)
            }
            return {f"{name}.{key}": part for key, part in parts.items()}

        def exported(weights):
            export = {}
            for name in {key[0] for key in weights}:
                weight, variance, gain, shift, mean = (part for key, part in weights.items() if key[0] == name)
                scale = gain / np.sqrt(variance + np.float32(epsilon))
                export |= {f"{name}_w": weight * scale[:, None], f"{name}_b": shift - mean * scale}
            return export

        old, new, other = layer("a", 1e6, 0), layer("a", 1e-4, 10), layer("b", 0.1, 20)
        with pytest.raises(tensorio.Error, match="which epsilon"):
            run(exported(old), old, new)
        result = run(exported(old | other), old | other, new | other)
        assert all(np.allclose(result[name], part, rtol=1e-5) for name, part in exported(new).items())

    def test_every_changed_value_must_be_read(self, run):
        old = {"qkv": normal(12, 3)}
        export = {"q": old["qkv"][:4].T, "k": old["qkv"][4:8].T}
        assert run(export, old, {"qkv": old["qkv"] + np.eye(12, 3, dtype="f4")})["q"][0, 0] == old["qkv"][0, 0] + 1
        with pytest.raises(tensorio.Error, match="'qkv' changed"):
            run(export, old, {"qkv": old["qkv"] + 1})

    def test_a_factor_is_reused_only_on_request(self, run):
        old, new = {"q": normal(4, 3)}, {"q": normal(4, 3, seed=1)}
        with pytest.raises(tensorio.Error, match="--scaled 'q'"):
            run({"x": old["q"] / 8}, old, new)
        assert np.array_equal(run({"x": old["q"] / 8}, old, new, scaled="q")["x"], new["q"] / 8)

    def test_lookalikes_are_not_guessed(self, run):
        old = {name: 1 + 1e-5 * normal(8, seed=seed) for seed, name in enumerate("ab")}
        with pytest.raises(tensorio.Error, match="could come from"):
            run({name: np.ones(8, "f2") for name in "xy"}, old, {"a": normal(8), "b": normal(8, seed=1)})

    def test_equal_pieces_are_not_guessed(self, run):
        q, v = normal(4, 3), normal(4, 3, seed=1)
        with pytest.raises(tensorio.Error, match="which piece"):
            run({"x": q.T, "y": q.T, "z": v.T}, {"qkv": np.concatenate([q, q, v])}, {"qkv": normal(12, 3, seed=2)})

    def test_a_symmetric_weight_does_not_show_its_transposition(self, run):
        with pytest.raises(tensorio.Error, match="rearranged"):
            run({"x": np.eye(4, dtype="f4")}, {"w": np.eye(4, dtype="f4")}, {"w": normal(4, 4)})

    def test_every_weight_needs_a_recipe_and_every_source_new_values(self, run):
        old = {"a": normal(4, 3), "b": normal(5), "unused": normal(7)}
        export, new = {"x": old["a"].T, "y": old["b"], "table": normal(9)}, {name: old[name] + 1 for name in old}
        with pytest.raises(tensorio.Error, match="no recipe makes 'table'"):
            run(export, old, new)
        faults = {
            "lack 'b'": {"a": new["a"]},
            "have no 'lora'": new | {"lora": normal(2)},
            "shape": new | {"b": normal(6)},
        }
        faults["NaN"] = old | {"b": new["b"] * np.nan}
        faults["'unused' changed"] = new
        for message, given in faults.items():
            with pytest.raises(tensorio.Error, match=message):
                run(export, old, given, exclude="table")
        assert contents(run(export, old, new, include="a", exclude="table")) == contents(export | {"x": new["a"].T})

    def test_the_command(self, cli, tmp_path):
        for name, arrays in {
            "m": {"x": normal(3, 4).T},
            "old": {"w": normal(3, 4)},
            "new": {"w": normal(3, 4) + 1},
        }.items():
            np.savez(tmp_path / f"{name}.npz", **arrays)
        result = cli(
            "update", tmp_path / "m.npz", tmp_path / "new.npz", "--like", tmp_path / "old.npz", "-o", tmp_path / "o.npz"
        )
        assert result.out == "1 tensor changed\n" and np.array_equal(
            np.load(tmp_path / "o.npz")["x"], normal(3, 4).T + 1
        )
