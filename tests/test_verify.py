"""`verify` against the real runtimes. Expected outputs are computed with numpy."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import tensorio
from tensorio import unreal
from tensorio.adapter.runtime import Port, Runtime
from tensorio.formats import ncnn
from tensorio.formats.npy import NpyFormat
from tests.support import ROOT, snapshot

pytestmark = pytest.mark.slow
KERNEL = np.random.default_rng(0).standard_normal((4, 3, 1, 1), np.float32)
STALE = KERNEL + np.float32([0.01, 0, 0]).reshape(3, 1, 1)
X = np.random.default_rng(1).standard_normal((1, 3, 5, 6), np.float32)


def convolved(x, kernel=KERNEL):
    return np.einsum("nchw,oc->nohw", x, kernel[:, :, 0, 0])


def onnx_model(path, nodes, arrays, inputs):
    """`nodes` are (type, inputs, output), and `inputs` (name, dtype, shape). The last node gives the output."""
    pytest.importorskip("onnxruntime")
    from tests.support.onnx_models import from_array, helper, model_of, saved

    steps = [helper.make_node(type, reads.split(), [result]) for type, reads, result in nodes]
    ports = [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(np.dtype(t)), s) for n, t, s in inputs]
    constants = [from_array(np.asarray(array), name) for name, array in arrays.items()]
    return saved(model_of(steps, constants, ports, [helper.make_empty_tensor_value_info(nodes[-1][2])]), path)


def as_onnx(stem, kernel=KERNEL, shape=("n", 3, 5, 6)):
    return onnx_model(stem.with_suffix(".onnx"), [("Conv", "x w", "y")], {"w": kernel}, [("x", "float32", shape)])


def as_ncnn(stem, kernel=KERNEL):
    pytest.importorskip("ncnn")
    convolution = ncnn.Layer("Convolution", "conv", ["in0"], ["out0"], {0: 4, 1: 1, 6: 12})
    model = ncnn.build([ncnn.Layer("Input", "in0", [], ["in0"]), convolution], {"conv.weight_data": kernel})
    model.save(stem.with_suffix(".param"))
    return stem.with_suffix(".param")


def as_tflite(stem, kernel=KERNEL, version=1):
    from tests.formats.tflite.reference import Net

    net = Net(1, 5, 6, 3)
    operands = [net.input, net.constant("w", kernel.transpose(0, 2, 3, 1)), net.constant("b", np.zeros(4, "f4"))]
    net.add("CONV_2D", operands, (1, 5, 6, 4), "Conv2DOptions", version, strideW=1, strideH=1)
    stem.with_suffix(".tflite").write_bytes(net.packed())
    return stem.with_suffix(".tflite")


def kinds(verdict):
    return [finding.kind for finding in verdict.findings]


@pytest.mark.parametrize("export", [as_onnx, as_ncnn, as_tflite])
def test_a_right_export_passes_and_a_stale_one_fails(export, tmp_path):
    (folder := tmp_path / "модели").mkdir()
    right = tensorio.verify(export(folder / "right"), X, convolved(X))
    assert right.ok and right.rtol == 1e-4 and min(right.cosines.values()) > 0.999999
    stale = tensorio.verify(export(folder / "stale", STALE), X, convolved(X))
    error = np.abs(convolved(X, STALE) - convolved(X)).max() / np.abs(convolved(X)).max()
    assert kinds(stale) == ["mismatch"] and [*stale.errors.values()] == pytest.approx([error], 1e-3)


@pytest.mark.parametrize("export", [as_ncnn, as_tflite])
def test_two_runtimes_are_given_the_same_drawn_inputs(export, tmp_path):
    reference = as_onnx(tmp_path / "reference", shape=("n", "c", "h", "w"))
    assert tensorio.verify(export(tmp_path / "right"), against=reference).ok
    assert kinds(tensorio.verify(export(tmp_path / "stale", STALE), against=reference)) == ["mismatch"]


def test_ncnn_runs_a_batch_and_is_given_no_guessed_or_wrong_shape(tmp_path, cli):
    path, batch = as_ncnn(tmp_path / "m"), np.concatenate([X, -2 * X])
    assert tensorio.verify(path, batch, convolved(batch)).ok
    assert cli("verify", path).code == cli("verify", path, "--shape", "in0=1x2x8x8").code == 2
    assert "[4, 8, 9]" in cli("verify", path, "--shape", "in0=1x3x8x9").out


def test_an_image_is_given_as_it_is_stored(tmp_path):
    pixels = np.arange(90, dtype=np.uint8).reshape(5, 6, 3)
    (tmp_path / "cat.ppm").write_bytes(b"P6 6 5 255\n" + pixels.tobytes())
    assert tensorio.verify(as_onnx(tmp_path / "m"), tmp_path / "cat.ppm", convolved(pixels.transpose(2, 0, 1)[None])).ok


def test_a_grey_image_is_repeated_for_a_model_of_colour(tmp_path):
    pixels = np.arange(30, dtype=np.uint8).reshape(5, 6)
    (tmp_path / "cat.pgm").write_bytes(b"P5 6 5 255\n" + pixels.tobytes())
    assert tensorio.verify(as_onnx(tmp_path / "m"), tmp_path / "cat.pgm", convolved(np.tile(pixels, (1, 3, 1, 1)))).ok


def test_quantized_ports_take_and_give_real_values(tmp_path):
    from tests.formats.tflite.reference import Net, litert, scales

    net = Net(1, 8)
    net.add("RELU", [net.input], (1, 8))
    for tensor in net.graph.tensors:
        tensor.type, tensor.quantization = litert.TensorType.INT8, scales([0.25], [-3])
    x = np.float32([[-2, -0.25, 0, 0.25, 1, 2, 3, 30]])
    assert tensorio.verify(net.packed(), x, np.maximum(x, 0), rtol=0).ok


@pytest.mark.parametrize(("large", "axis"), [(-1e4, 1), (np.finfo(np.float32).min, 2), (640, 1), (640, 2)])
def test_masked_logits_and_coordinates_do_not_hide_wrong_scores(large, axis, tmp_path):
    path = onnx_model(tmp_path / "m.onnx", [("Identity", "x", "y")], {}, [("x", "float32", (1, 12, 12))])
    scores = np.random.default_rng(0).random((1, 12, 12), np.float32)
    right, wrong = (np.where(np.indices(it.shape)[axis] < 4, np.float32(large), it) for it in (scores, 1 - scores))
    assert kinds(tensorio.verify(path, wrong, right, rtol=0.01)) == ["mismatch"]
    assert tensorio.verify(path, right * np.float32(0.995), right, rtol=0.01).ok


def test_the_tolerance_follows_the_coarser_side(tmp_path):
    with tensorio.open(as_ncnn(tmp_path / "half")) as model:
        half = model.to_bytes(dtype="float16")
    verdict = tensorio.verify(as_onnx(tmp_path / "full"), against=half)
    assert verdict.ok and verdict.rtol == 1e-2 and verdict.errors["y"] > 0


def test_an_open_model_runs_with_its_edits(tmp_path):
    with tensorio.open(as_onnx(tmp_path / "m")) as model:
        model["w"] = STALE
        model.container.graph.output.append({"name": "x"})
        assert tensorio.verify(model, X, {"y": convolved(X, STALE), "x": X}).ok


def test_an_unreal_bundle_runs(tmp_path):
    tensorio.convert(as_onnx(tmp_path / "m"), tmp_path / "apart.onnx", external="one", threshold=0)
    unreal.bundle(tmp_path / "apart.onnx").save(tmp_path / "bundle")
    assert len(os.listdir(tmp_path / "bundle")) == 3 and tensorio.verify(tmp_path / "bundle", X, convolved(X)).ok


def test_outputs_that_ignore_the_inputs_prove_nothing(tmp_path, cli):
    zero = as_onnx(tmp_path / "zero", KERNEL * 0)
    assert kinds(tensorio.verify(zero, X, convolved(X) * 0)) == ["inconclusive"]
    nodes = [("Neg", "x", "a"), ("Relu", "a", "dead"), ("Add", "dead bias", "y")]
    dead = onnx_model(tmp_path / "dead.onnx", nodes, {"bias": np.float32([1, 2, 3])}, [("x", "float32", [3])])
    result = cli("verify", dead, "--against", dead)
    assert result.code == 2 and "proves nothing" in result.out
    assert kinds(tensorio.verify(dead, np.float32([4, 5, 6]), np.float32([1, 2, 3]))) == ["inconclusive"]


def test_a_large_bias_does_not_hide_wrong_weights(tmp_path):
    def model(name, kernel):
        arrays = {"w": kernel, "bias": np.float32([1, 2, 3, 4]) * 1e4}
        return onnx_model(tmp_path / name, [("Conv", "x w bias", "y")], arrays, [("x", "float32", X.shape)])

    right, wrong = model("right.onnx", KERNEL), model("wrong.onnx", KERNEL / 2)
    assert kinds(tensorio.verify(wrong, against=right)) == ["inconclusive"]
    assert tensorio.verify(right, against=right).ok and tensorio.verify(wrong, against=right, rtol=1e-4).ok


def test_noise_and_silence_are_not_held_against_the_model(tmp_path):
    inputs = [("x", "float32", [8])]
    noisy = onnx_model(tmp_path / "noisy.onnx", [("RandomNormalLike", "x", "y")], {}, inputs)
    assert kinds(tensorio.verify(noisy, against=noisy)) == ["inconclusive"]
    a, b = (
        onnx_model(tmp_path / f"{n}.onnx", [("Mul", "x k", "y")], {"k": np.float32(n / 1e6)}, inputs) for n in (1, 2)
    )
    assert kinds(tensorio.verify(a, against=b)) == ["inconclusive"]
    assert kinds(tensorio.verify(a, np.arange(8.0), against=b)) == ["mismatch"]


def test_saturation_does_not_hide_wrong_weights(tmp_path):
    def model(name, gain):
        nodes = [("Mul", "x gain", "b"), ("Tanh", "b", "c"), ("Mul", "c x", "y")]
        arrays = {"gain": np.float32(gain)}
        return onnx_model(tmp_path / name, nodes, arrays, [("x", "float32", [4])])

    assert kinds(tensorio.verify(model("a.onnx", 20), against=model("b.onnx", 40))) == ["inconclusive"]


def test_a_model_need_not_take_zeros(tmp_path):
    inputs = [("x", "float32", [4]), ("to", "int64", [2])]
    path, x = onnx_model(tmp_path / "m.onnx", [("Reshape", "x to", "y")], {}, inputs), np.float32([1, 2, 3, 4])
    assert tensorio.verify(path, [x, [2, 2]], x.reshape(2, 2)).ok


def test_every_signature_is_run():
    from tests.formats.tflite.reference import Net, make, normal

    def two_signatures(weight):
        first, second = Net(1, 4), Net(1, 4)
        first.add("RELU", [first.input], (1, 4))
        second.model = first.model
        second.dense(second.input, second.constant("w", weight))
        first.model.subgraphs.append(second.graph)
        first.model.signatureDefs = []
        for number, net in enumerate((first, second)):
            x, y = (
                make("TensorMap", name="x", tensorIndex=0),
                make("TensorMap", name="y", tensorIndex=net.graph.outputs[0]),
            )
            signature = make("SignatureDef", signatureKey="ab"[number], subgraphIndex=number, inputs=[x], outputs=[y])
            first.model.signatureDefs.append(signature)
        return first.packed()

    weight, x = normal(3, 4), normal(1, 4, seed=1)
    assert tensorio.verify(two_signatures(weight), {"b/x": x}, {"b/y": x @ weight.T}).ok
    assert kinds(tensorio.verify(two_signatures(weight * np.nan))) == ["non-finite"]
    assert kinds(tensorio.verify(two_signatures(weight * 2), against=two_signatures(weight))) == ["mismatch"]


def test_a_model_with_state_is_compared_over_several_steps(tmp_path):
    from tests.formats.tflite.reference import Net, normal

    kernel, x = normal(3, 4), normal(1, 4, seed=1)

    def recurrent(seed):
        net = Net(1, 4)
        weights = {"kernel": kernel, "recurrent": normal(3, 3, seed=seed) / 4, "bias": np.zeros(3, "f4")}
        constants = [net.constant(name, values) for name, values in weights.items()]
        net.add("RNN", [net.input, *constants, net.tensor("state", (1, 3), isVariable=True)], (1, 3), "RNNOptions")
        return net.packed()

    for inputs in x, None:
        assert tensorio.verify(recurrent(2), inputs, against=recurrent(2)).ok
        (finding,) = tensorio.verify(recurrent(3), inputs, against=recurrent(2)).findings
        assert finding.kind == "mismatch" and "at step 2" in finding.message
    # A reference without state, as for a layer that takes a whole sequence, gives only the first step.
    first = onnx_model(tmp_path / "m.onnx", [("MatMul", "x w", "y")], {"w": kernel.T}, [("x", "float32", (1, 4))])
    assert tensorio.verify(recurrent(2), against=first).ok


def test_drawn_indices_are_valid_and_reach_past_the_first_rows(tmp_path):
    nodes = [("Gather", "table ids", "rows"), ("Mul", "rows mask", "y")]
    inputs = [("ids", "int64", ["batch", "length"]), ("mask", "float32", ["batch", "length", 1])]
    path = onnx_model(tmp_path / "m.onnx", nodes, {"table": np.arange(7, dtype="f4")[:, None]}, inputs)
    verdict = tensorio.verify(path, shape={"ids": (2, 50)})
    assert verdict.outputs["y"].shape == (2, 50, 1) and set(verdict.outputs["y"].flat) == set(range(7))


def test_a_guessed_shape_is_not_held_against_the_model(tmp_path, cli):
    path = onnx_model(tmp_path / "m.onnx", [("Reshape", "x to", "y")], {"to": [5, 7]}, [("x", "float32", ["n"])])
    result = cli("verify", path)
    assert result.code == 2 and "drawn inputs may not suit it" in result.out
    assert cli("verify", path, "--shape", "x=36").code == 1
    assert "is over" in cli("verify", path, "--shape", "x=1000000000000").err


def test_faults_of_the_model_exit_with_1(tmp_path, cli):
    result = cli("verify", as_tflite(tmp_path / "new", version=99))
    assert result.code == 1 and "version '99'" in result.out and "ai_edge_litert" in result.out
    result = cli("verify", path := as_onnx(tmp_path / "nan", KERNEL * np.nan), "--json")
    assert result.code == 1 and json.loads(result.out)["findings"][0]["kind"] == "non-finite"
    path.write_bytes(path.read_bytes()[:60])
    assert cli("verify", path).code == 1


def test_saved_outputs_are_the_next_expectation(tmp_path, cli):
    assert cli("verify", as_onnx(tmp_path / "m"), "--save-outputs", tmp_path / "y.npz").code == 0
    assert cli("verify", tmp_path / "m.onnx", "--expect", tmp_path / "y.npz").code == 0
    assert cli("verify", as_onnx(tmp_path / "stale", STALE), "--expect", tmp_path / "y.npz").code == 1


def test_convert_writes_only_what_agrees_with_its_source(tmp_path, cli):
    path = as_ncnn(tmp_path / "m")
    before = snapshot(tmp_path)
    words = ["convert", path, path, "--force", "--dtype", "float16", "--verify", "--shape", "in0=3x4x4"]
    assert cli(*words, "--rtol", "1e-6").code == 1 and snapshot(tmp_path) == before
    assert cli("convert", path, tmp_path / "m.safetensors", "--verify").code == 2
    assert cli("convert", path, tmp_path / "n.param", "--rtol", "1").code == 2 and snapshot(tmp_path) == before
    assert cli(*words).code == 0 and snapshot(tmp_path) != before


def test_update_writes_only_what_gives_the_expected_outputs(tmp_path, cli):
    path, out = as_onnx(tmp_path / "m", STALE), tmp_path / "out.onnx"
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "y.npy", convolved(X))
    words = ["-o", out, "--verify", "--inputs", tmp_path / "x.npy", "--expect", tmp_path / "y.npy"]
    for kernel, code in (2 * KERNEL, 1), (KERNEL, 0):
        np.savez(tmp_path / "new.npz", w=kernel)
        assert cli("update", path, tmp_path / "new.npz", *words).code == code and out.exists() == (code == 0)
    with pytest.raises(tensorio.Error, match="nothing was written"):
        tensorio.update(path, {"w": KERNEL}, out, verify=lambda new, old: tensorio.verify(new, against=old))


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """Makes a model whose runtime does what some code says. It needs no real runtime."""

    def make(load, start="'toy 1.0'", **facts):
        driver = tmp_path / "driver.py"
        driver.write_text(f"import os, time\ndef start(): return {start}\ndef load(paths, settings): return {load}\n")
        runtime = Runtime(str(driver), "toy", [Port("a"), Port("b")], [Port("first"), Port("second")], **facts)
        monkeypatch.setattr(NpyFormat, "runtime", lambda self, parsed: runtime)
        np.save(tmp_path / "m.npy", X)
        return tmp_path / "m.npy"

    return make


def test_a_crash_and_a_hang_are_findings(toy):
    (finding,) = tensorio.verify(toy("os.write(2, b'last words') and os._exit(3)"), [X, X]).findings
    assert finding.kind == "crash" and "toy 1.0" in finding.message and "last words" in finding.message
    assert kinds(tensorio.verify(toy("time.sleep(60)"), [X, X], timeout=4)) == ["timeout"]


def test_a_model_with_state_must_run_each_step_that_its_reference_does(toy, tmp_path):
    load = "lambda inputs, left=[*range(1 if 'm.npy' in paths[0] else 99)]: [left.pop(), inputs][1]"
    path = toy(load, keeps_state=True)
    np.save(sound := tmp_path / "sound.npy", X)
    assert tensorio.verify(sound, [X, X], against=sound).ok
    (finding,) = tensorio.verify(path, [X, X], against=sound).findings
    assert finding.kind == "refused" and "at step 2" in finding.message


def test_a_missing_runtime_is_named_with_its_install_command(toy):
    with pytest.raises(tensorio.Error, match=r"No module named 'toy'.*pip install 'toy'"):
        tensorio.verify(toy("None", "__import__('toy')"), [X, X])


def test_arrays_match_by_name_and_else_by_order(toy):
    path = toy("list")
    assert tensorio.verify(path, {"b": -X, "a": X}, {"second": -X, "other": X}).ok
    assert not tensorio.verify(path, {"p": -X, "q": X}, {"first": X}).ok
    with pytest.raises(tensorio.Error, match="cannot match"):
        tensorio.verify(path, [X, X], X)


@pytest.mark.parametrize(
    ("output", "expected", "found"),
    [
        (np.int64([90_000, 3]), np.int64([90_001, 3]), ["mismatch"]),
        (np.float32([-np.inf, 1, 2]), np.float32([-np.inf, 1, 2]), []),
        (np.float32([np.nan, 1, 2]), np.float32([0, 1, 2]), ["non-finite"]),
        (np.float32([np.nan, 1, 2]), np.float32([np.nan, 1, 2]), ["inconclusive"]),
        (np.float32([0, 1e-9]), np.float32([0, 0]), ["mismatch"]),
        (np.float32([1, 1]), np.float32([1, 1.00001]), ["inconclusive"]),
        (np.zeros(0), np.zeros(0), ["inconclusive"]),
        (X, X.transpose(0, 2, 3, 1), ["mismatch"]),
        (np.array(["cat"]), np.array(["dog"]), ["mismatch"]),
    ],
)
def test_judging(toy, output, expected, found):
    assert kinds(tensorio.verify(toy("list"), [output, X], {"first": expected})) == found


def test_wrong_calls_exit_with_2(toy, cli, tmp_path):
    result = cli("verify", ROOT / "samples/tiny.nn")
    assert result.code == 2 and "no runtime" in result.err
    np.savez(tmp_path / "x.npz", X, X)
    path, given = toy("list"), ["--inputs", tmp_path / "x.npz"]
    assert cli("verify", path, *given).code == 0
    for words in (
        ["--python", "no-such"],
        ["--rtol", "nan"],
        ["--shape", "c=1"],
        ["--against", path, "--expect", path],
    ):
        assert cli("verify", path, *given, *words).code == 2
    assert cli("verify", tmp_path / "absent.onnx").code == 2


def test_the_child_needs_nothing_of_tensorio():
    scripts = [ROOT / "tensorio/verifying/child.py", *ROOT.glob("tensorio/formats/*/driver.py")]
    code = "import runpy, sys; sys.modules['tensorio'] = None; [runpy.run_path(path) for path in sys.argv[1:]]"
    subprocess.run([sys.executable, "-c", code, *scripts], check=True)


def test_inspect_shows_what_picks_a_runtime(tmp_path, cli):
    shown = cli("inspect", as_tflite(tmp_path / "m", version=7), "--layers").out
    assert "CONV_2D v7" in shown and "none (MediaPipe" in shown
    with tensorio.open(as_onnx(tmp_path / "m")) as model:  # operator set 18 would do with 1.14, but not IR version 10
        assert model.metadata["oldest_onnxruntime"] == "1.18"
