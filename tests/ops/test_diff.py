import json
import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorio
from tensorio import fuzz
from tensorio.adapter import registry
from tensorio.ops.diffing import pair
from tests.support import corpus_path, missing, write_files
from tests.support.small_models import NAMED_TENSORS, files_of, weights
from tests.support.web_server import WebServer


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def agree(a, b, **options):
    """Whether two arrays match, which must depend neither on their names nor on their order."""
    verdicts = {tensorio.diff({"x": x}, {name: y}, **options).same for name in "xy" for x, y in ((a, b), (b, a))}
    (verdict,) = verdicts
    return verdict


@pytest.mark.parametrize("form", NAMED_TENSORS)
def test_each_format_against_arrays(form):
    result = tensorio.diff({f"old.{name}": array.T for name, array in weights().items()}, files_of(form))
    assert result.same and [(match.b[0], match.error) for match in result.matches] == [("a", 0), ("b", 0), ("c", 0)]


@pytest.mark.parametrize("format", registry.built_in())
def test_generated_models_equal_their_arrays(format):
    for seed in range(25):
        files, arrays = fuzz.example(format, seed)
        renamed = {f"{number}?": array for number, array in enumerate(arrays.values())}
        assert tensorio.diff(files, arrays).same and tensorio.diff(files, renamed).same, seed


@given(st.lists(st.integers(1, 4), max_size=5), st.data())
def test_the_transform_turns_one_into_the_other(shape, data):
    a = normal(*shape)
    b = a.transpose(data.draw(st.permutations(range(a.ndim))))
    b = b.reshape((*b.shape[: data.draw(st.integers(0, a.ndim))], -1)) if data.draw(st.booleans()) else b
    for x, y in ((a, b), (b, a)):
        (match,) = tensorio.diff({"x": x}, {"y": y}).matches
        assert np.array_equal(match.transform(x), y)


def test_permutations_up_to_six_axes():
    assert agree(normal(*[2] * 6), normal(*[2] * 6).T) and not agree(normal(*[2] * 7), normal(*[2] * 7).T)


def test_equal_statistics_prove_nothing():
    a = normal(300, 200)
    rows, one = a.copy(), a.copy()
    rows[[7, 9]] = a[[9, 7]]
    one[250, 3] = np.nextafter(a[250, 3], 9)
    assert not any(agree(a, other) for other in (rows, rows.T, rows.astype("f2"), one, a[::-1, ::-1], np.sort(a, None)))


def test_same_names_that_differ_are_reported_with_the_error():
    a, b = normal(4, 3), normal(4, 3, seed=1)
    result = tensorio.diff({"q": a, "k": b, "t": a, "s": a, "left": a[0]}, {"q": b, "k": a, "t": a.T + 1, "s": a[:2]})
    error = pytest.approx(np.abs(a - b).max())
    expected = [
        ("s", "s", None),
        ("left", None, None),
        ("q", "q", error),
        ("k", "k", error),
        ("t", "t", pytest.approx(1)),
    ]
    assert [(item.a, item.b, item.error) for item in result.unexplained] == expected and not result.matches
    assert pickle.loads(pickle.dumps(result)) == result


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.float32])
def test_the_precision_of_the_coarser_side(dtype):
    exact = np.random.default_rng(0).standard_normal((40, 30)) * np.logspace(-9, 1, 30)
    rounded = exact.astype(dtype)
    (match,) = tensorio.diff({"a": exact}, {"b": rounded.T}).matches
    assert match.error == np.abs(exact - rounded.astype(float)).max() and agree(exact, rounded)
    assert not agree(exact * (1 + 3 * float(ml_dtypes.finfo(dtype).eps)), rounded)


def test_equal_storage_must_be_equal():
    half = normal(9).astype(np.float16)
    nudged = np.nextafter(half, np.float16(9))
    assert not agree(half, nudged) and agree(half, nudged, atol=0.01)
    assert not agree(np.array([2**62, 1]), np.array([2**62 + 1, 1])) and agree(np.int8([1, 2]), np.array([1.0, 2.0]))


def test_special_values():
    a = np.float32([[np.nan, 1], [np.inf, -np.inf]])
    assert agree(a, a.T.astype(np.float16)) and not agree(a, np.nan_to_num(a)) and not agree(a, -a)
    assert not agree(np.float32([1e6, 1]), np.float16([np.inf, 1]))
    assert agree(np.array(["é", "b"]), np.array(["é".encode(), b"b"], object)) and not agree(
        np.array(["1"]), np.ones(1)
    )
    assert agree(np.zeros((0, 3)), np.zeros((3, 0))) and not agree(np.array([1 + 1j]), np.array([1 - 1j]))


@pytest.mark.parametrize("quantize", ["uint8", "uint16", "float16"])
def test_tfjs_quantization(quantize, tmp_path):
    arrays = weights()
    tensorio.convert(files_of("tfjs"), path := tmp_path / "model.json", quantize={"*": quantize})
    result = tensorio.diff({f"_{name}": array for name, array in arrays.items()}, path)
    assert result.same and all(match.error > 0 for match in result.matches)
    arrays["b"][3, 3] += 2.5 * result.matches[1].error
    assert [item.a for item in tensorio.diff(arrays, path).unexplained] == ["b"]


@pytest.mark.parametrize("kind", ["Q8_0", "Q5_0", "Q5_1", "Q4_0", "Q4_1"])
def test_gguf_blocks(kind, tmp_path):
    gguf = pytest.importorskip("gguf")
    array, kind = normal(96, 64), gguf.GGMLQuantizationType[kind]
    writer = gguf.GGUFWriter(path := tmp_path / "m.gguf", "test")
    writer.add_tensor("w", gguf.quantize(array, kind), raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    assert tensorio.diff({"x": array.T}, path).same and tensorio.diff(path, {"x": array.T}).same
    assert not any(tensorio.diff({"w": tensorio.load(path)["w"] * factor}, path).same for factor in (0.94, 1.06))
    assert not tensorio.diff({"w": array * 1.5}, path).same and not tensorio.diff({"w": array[::-1]}, path).same


def test_what_pnnx_rounded():
    single, half = (next(corpus_path(f"ncnn/pnnx-conv-{name}").glob("*.param")) for name in ("fp32", "fp16"))
    # This one tensor holds values that overflow float16.
    assert [item.a for item in tensorio.diff(single, half).unexplained] == ["linear_16.weight_data"]


def test_equal_tensors_may_be_stored_once():
    result = tensorio.diff({name: np.ones(3) for name in "abc"}, {name: np.ones(3, "f2") for name in "xy"})
    assert [match[:2] for match in result.matches] == [("a", "x"), ("b", "y"), ("c", "x")] and result.same


@pytest.mark.parametrize(
    "make",
    [
        lambda n: normal(4, 5, seed=n),
        lambda n: np.full((4, 5), 0.1, "f4"),
        lambda n: np.eye(1, 600, n).reshape(20, 30),
        lambda n: normal(60, 80) * (1 + 3e-5 * normal(60, 80, seed=n + 1)),
    ],
)
def test_about_one_proof_per_tensor(make, monkeypatch):
    proofs, agreement = [], pair.agreement
    monkeypatch.setattr(pair, "agreement", lambda *args: proofs.append(1) or agreement(*args))
    a = {f"a{n}": make(n) for n in range(600)}
    assert tensorio.diff(a, {f"b{n}": make(n).T.astype("f2") for n in reversed(range(600))}).same
    assert len(proofs) <= 2 * 600


@pytest.mark.parametrize("size", [16, 768, 8192])
def test_lookalikes(size):
    norms = [1 + 0.001 * normal(size, seed=seed) for seed in range(100)]
    a = {f"a{n}": norm for n, norm in enumerate(norms)}
    b = {f"b{n}": norms[n].astype(ml_dtypes.bfloat16) for n in np.random.default_rng(0).permutation(100)}
    result = tensorio.diff(a, b)
    assert result.same and (size == 16 or [match.b[1:] for match in result.matches] == [name[1:] for name in a])
    a["a7"][5] = 1.01
    assert "a7" in [item.a for item in tensorio.diff(a, b).unexplained]


def test_a_checkpoint_against_its_onnx_export():
    hub = pytest.importorskip("huggingface_hub")
    try:
        checkpoint = hub.hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
        export = hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except OSError:
        missing("the MiniLM models from the Hugging Face Hub")
    encoder = [match for match in tensorio.diff(checkpoint, export).matches if match.a.startswith("encoder.")]
    assert len(encoder) == 96 and sum(match.a != match.b and match.transform.axes == (1, 0) for match in encoder) == 36
    assert tensorio.diff(checkpoint, export, subset=True).same
    arrays, name = dict(tensorio.open(checkpoint)), "encoder.layer.3.output.dense.weight"
    arrays[name] = np.random.default_rng(0).permutation(arrays[name])
    assert [item.a for item in tensorio.diff(arrays, export).unexplained if str(item.a).startswith("encoder.")] == [
        name
    ]
    assert tensorio.check(checkpoint).ok and tensorio.check(export).ok


@pytest.mark.parametrize("renamed", [False, True])
def test_remote_tensors_are_fetched_once(renamed, tmp_path):
    pytest.importorskip("fsspec"), pytest.importorskip("aiohttp")
    a = {f"w{n}": normal(*shape, seed=n) for n, shape in enumerate([(1024, 600), (200, 100), (64,)] * 6)}
    b = {f"x{name}": array.T for name, array in a.items()} if renamed else a
    tensorio.save(tmp_path / "a.safetensors", a), tensorio.save(tmp_path / "b.safetensors", b)
    with WebServer(tmp_path) as server:
        assert tensorio.diff(f"{server.url}/a.safetensors", f"{server.url}/b.safetensors").same
        assert sum(server.sizes) < 1.05 * 2 * sum(array.nbytes for array in a.values())


def test_large_tensors_are_compared_throughout():
    a = normal(1100, 1000)
    for b in (a.astype("f2"), np.ascontiguousarray(a.T, "f2")):
        assert agree(a, b)
        b[-2, -2] += 0.01
        assert not agree(a, b)


def test_the_worst_comes_first(cli, tmp_path):
    a = {"large": normal(9) * 1000, "small": normal(8) / 1000, "right": normal(7)}
    (
        np.savez(tmp_path / "a.npz", **a),
        np.savez(tmp_path / "b.npz", **a | {"large": a["large"] + 1, "small": a["small"] * 2}),
    )
    out = cli("diff", tmp_path / "a.npz", tmp_path / "b.npz").out
    assert out.index("small") < out.index("large") and out.endswith("1 matched, 2 unexplained\n")
    assert cli("diff", tmp_path / "a.npz", tmp_path / "b.npz", "--include", "right").code == 0


def test_the_command(cli, tmp_path):
    model = write_files(tmp_path, files_of("safetensors"))
    a, b, c = weights().values()
    np.savez(tmp_path / "same.npz", a=a, b=b, **{"\x1b[2J": c.T})
    np.savez(tmp_path / "other.npz", a=a, b=b + 0.5, c=c)
    same, other = cli("diff", model, tmp_path / "same.npz"), cli("diff", model, tmp_path / "other.npz", "--json")
    assert same.code == 0 and "transpose(1, 0)" in same.out and "3 matched" in same.out and "\x1b" not in same.out
    assert other.code == 1 and json.loads(other.out)["unexplained"][0]["error"] == pytest.approx(0.5)
    assert cli("diff", model, tmp_path / "other.npz", "--atol", 0.51).code == 0
    assert cli("diff", model, tmp_path / "nothing.npz").code == 2


def test_float16_is_rounded_or_truncated_and_no_further_off():
    exact = np.float32([1.9, -1.9, 0.3])
    truncated = (exact.view(np.uint32) & 0xFFFFE000).view(np.float32).astype("f2")
    assert agree(exact, truncated) and agree(exact, exact.astype("f2"))
    assert not agree(exact, np.nextafter(truncated, np.float16(0)))
    assert not agree(np.float32([1.0001]), np.nextafter(np.float16([1]), np.float16(2)))


def test_small_values_may_be_flushed_only_all_together_and_among_others():
    exact = np.float32([1, 3e-5, 2e-5])
    assert agree(exact, np.float16([1, 0, 0])) and not agree(exact, np.float16([1, 3e-5, 0]))
    assert not agree(exact[1:], np.zeros(2, "f2")) and agree(np.float32([1e-9, 0]), np.zeros(2, "f2"))


def test_a_quantizer_that_computes_in_float32():
    exact = normal(200_000)
    low, scale = float(exact.min()), float(np.ptp(exact)) / 65535
    codes = np.round((exact - np.float32(low)) / np.float32(scale)).astype("<u2")
    entry = {"name": "w", "shape": [exact.size], "dtype": "float32"}
    entry["quantization"] = {"dtype": "uint16", "min": low, "scale": scale}
    manifest = json.dumps({"weightsManifest": [{"paths": ["w.bin"], "weights": [entry]}]}).encode()
    assert tensorio.diff({"w": exact}, {"model.json": manifest, "w.bin": codes.tobytes()}).same


@pytest.mark.parametrize(("inputs", "outputs"), [(2, 3), (2, 2)])
def test_a_grouped_transposed_convolution(inputs, outputs):
    groups = [normal(inputs, outputs, 3, 3, seed=seed) for seed in range(4)]
    assert agree(np.concatenate(groups), np.concatenate([group.swapaxes(0, 1) for group in groups]))
