"""The law of `convert`: what loaded and ran before, loads and runs after, within the error that it states.

An option that could not be applied is a refusal. The judges are torch, onnxruntime, LiteRT and ncnn. A refusal
satisfies the law, so each test also bounds how often there is one.
"""

import ast
import copy
import fnmatch
import random
import re
import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

import tensorio
from tensorio import fuzz
from tensorio.adapter.format import codes_and_scales
from tensorio.ops.arranging import quantized_in
from tests.support import contents, snapshot, write_files

pytestmark = pytest.mark.filterwarnings("ignore")

WIDTH = 32
X = np.linspace(-1, 1, WIDTH, dtype=np.float32).reshape(1, WIDTH)
GAIN = 12
"""How many times the weights' relative error the outputs of these small networks may move by."""
FLOATS = ["float16", "float16", "bfloat16", "float32"]


def holds_for(law, folder, most_refused, share=1.0):
    """`law` takes a source of choices and an empty folder, and returns whether the conversion was done."""
    count = max(int(settings().max_examples * share), 10)  # fewer would not show a share of refusals
    first = 0 if settings().derandomize else random.randrange(1 << 30)
    refused = 0
    for seed in range(first, first + count):
        (folder / str(seed)).mkdir()
        try:
            refused += not law(random.Random(seed), folder / str(seed))
        except Exception as error:
            error.add_note(f"with the seed {seed}")
            raise
    print(f"{refused} of {count} refused")
    assert refused <= most_refused * count


def sometimes(pick, **choices):
    """Options, of which each is given one time in three."""
    return {name: pick.choice(values) for name, values in choices.items() if pick.random() < 1 / 3}


def precision_options(pick, source, dtypes=FLOATS):
    names = list(tensorio.load(source))
    options = {"dtype": pick.choice(dtypes)} if pick.random() < 0.8 else {}
    if names and pick.random() < (0.3 if options else 0.1):
        options["keep"] = [pick.choice(names)]
    return options | sometimes(pick, dequantize=[True])


def converted(source, path, **options):
    """The outcome, or the refusal. Either way the source is as it was, and a refusal writes nothing."""
    before, outcomes = snapshot(source.parent), []
    path.parent.mkdir(exist_ok=True)
    try:
        tensorio.convert(source, path, outcome=outcomes.append, **options)
    except tensorio.Error as error:
        assert snapshot(path.parent) == {}
        outcomes.append(error)
    assert snapshot(source.parent) == before
    return outcomes[0]


def stored_as(path):
    with tensorio.open(path) as model:
        return {name: tensor.codec.dtype_name for name, tensor in model.tensors.items()}


def assert_precision_applied(source, path, options, outcome):
    before, after = stored_as(source), stored_as(path)
    if select := options.get("select"):
        before = {name.removeprefix(f"{select}."): dtype for name, dtype in before.items()}
    kept = {name for pattern in options.get("keep", ()) for name in after if name == pattern}
    kept |= {name for pattern in options.get("keep", ()) for name in fnmatch.filter(after, pattern)}
    assert not kept or options.get("dtype") or options.get("dequantize"), "`keep` had nothing to spare tensors from"
    for name in kept & before.keys():
        assert after[name] == before[name] or (after[name] == "float32" and options.keys() >= {"dtype", "dequantize"})
    with tensorio.open(source) as model:
        scales = codes_and_scales(quantized_in(model))  # which `dtype` leaves alone
    wanted = [name for name in after if "float" in after[name] and name not in {*kept, *scales}]
    if wanted and "dtype" in options:
        assert options["dtype"] in after.values(), "`dtype` was not applied to any tensor"
    assert outcome.changed or (outcome.reason and " or " not in outcome.reason)


def assert_close(found, expected, outcome):
    allowed = (GAIN * outcome.worst_error + 1e-5) * max(np.abs(expected).max(), 1)
    assert np.abs(np.asarray(found, np.float64) - expected).max() <= allowed, outcome


def dense_layers(pick):
    """Matrices that keep the size of what passes through them, each with a bias and a way of being stored."""
    normal = np.random.default_rng(pick.randrange(1 << 30)).standard_normal
    return [
        (normal((WIDTH, WIDTH), "f4") / WIDTH**0.5, normal(WIDTH, "f4") / 4, pick.choice(["f4", "f4", "f2", "i1"]))
        for _ in range(pick.randint(1, 3))
    ]


def int8(matrix):
    scale = np.float32(np.abs(matrix).max() / 127)
    return np.rint(matrix / scale).astype("i1"), scale


# Models with a graph


def onnx_network(pick, folder):
    from tests.support.onnx_models import from_array, helper, model_of, saved, value

    nodes, stored, edge = [], [], "x"
    for n, (matrix, bias, kind) in enumerate(dense_layers(pick)):
        codes, scale = int8(matrix)
        weight = from_array(codes if kind == "i1" else matrix.astype(kind), f"w{n}")
        if pick.random() < 0.2:
            nodes.append(helper.make_node("Constant", [], [weight.name], value=weight))
        else:
            stored.append(weight)
        stored.append(from_array(bias, f"b{n}"))
        if kind == "i1":
            stored.append(from_array(scale, f"s{n}"))
            nodes.append(helper.make_node("DequantizeLinear", [f"w{n}", f"s{n}"], [f"f{n}"]))
        elif kind == "f2":
            nodes.append(helper.make_node("Cast", [f"w{n}"], [f"f{n}"], to=1))
        nodes.append(helper.make_node("Gemm", [edge, f"w{n}" if kind == "f4" else f"f{n}", f"b{n}"], [f"g{n}"]))
        nodes.append(helper.make_node("Tanh", [f"g{n}"], [edge := f"y{n}"]))
    model = model_of(nodes, stored, [value("x", 1, WIDTH)], [value(edge, 1, WIDTH)])
    return saved(model, folder / "m.onnx", save_as_external_data=pick.random() < 0.3)


def by_onnxruntime(path):
    from tests.support.onnx_models import session

    session(path)
    # Its optimizer may round the inputs of a product with int8 weights, which is no error of the conversion's.
    runtime = pytest.importorskip("onnxruntime")
    options = runtime.SessionOptions()
    options.graph_optimization_level, options.intra_op_num_threads = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL, 1
    loaded = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return loaded.run(None, {"x": np.resize(X, (1, loaded.get_inputs()[0].shape[1]))})[0]


def assert_onnx_layout_applied(path, options):
    from tests.support.onnx_models import onnx

    weights = onnx.load(path, load_external_data=False).graph.initializer
    places = [{pair.key: pair.value for pair in weight.external_data} for weight in weights if weight.external_data]
    files = [place["location"] for place in places]
    if options.get("external") == "inline":
        assert not files and not options.keys() & {"alignment", "shard_size", "threshold"}
    elif options.keys() & {"external", "alignment", "shard_size", "threshold"}:
        assert all(len(weight.raw_data) < options.get("threshold", 1024) for weight in weights if len(weight.dims) > 1)
        assert all(int(place.get("offset", 0)) % options.get("alignment", 1) == 0 for place in places)
        for file in files if "shard_size" in options else ():
            assert files.count(file) == 1 or (path.parent / file).stat().st_size <= options["shard_size"]


def tflite_network(pick, folder):
    from tests.formats.tflite.reference import Net, scales

    net = Net(1, WIDTH)
    edge = net.input
    for n, (matrix, bias, kind) in enumerate(dense_layers(pick)):
        codes, scale = int8(matrix)
        if kind == "i1":
            weight = net.constant(f"w{n}", codes, quantization=scales([scale]))
        else:
            weight = net.constant(f"w{n}", matrix.astype(kind))
        if kind != "f4":
            weight = net.add("DEQUANTIZE", [weight], matrix.shape, version=3)
        edge = net.add("TANH", [net.dense(edge, weight, net.constant(f"b{n}", bias))], (1, WIDTH))
    return write_files(folder, {"m.tflite": net.packed(outside=pick.random() < 0.3)})


def by_litert(path, *inputs):
    from tests.formats.tflite.reference import run

    return run(path.read_bytes(), *inputs)[0]


def ncnn_network(pick, folder):
    from tests.formats.ncnn.support import HALF

    lines, blobs = [f"Input in 0 1 y0 0={WIDTH} 1=1 2=1"], []
    for n, (matrix, bias, kind) in enumerate(dense_layers(pick)):
        lines.append(f"InnerProduct fc{n} 1 1 y{n} y{n + 1} 0={WIDTH} 1=1 2={matrix.size} 9=4")
        blobs += [
            HALF + matrix.astype("f2").tobytes() if kind == "f2" else struct.pack("<I", 0) + matrix.tobytes(),
            bias,
        ]
    graph = "\n".join(["7767517", f"{len(lines)} {len(lines)}", *lines, ""])
    return write_files(folder, {"m.param": graph.encode(), "m.bin": b"".join(map(bytes, blobs))})


def by_ncnn(path):
    from tests.formats.ncnn import support

    with tensorio.open(path) as model:
        shape = [model.layers[0].params[id] for id in (2, 1, 0)]
    net = support.by_ncnn(path)
    return support.computed(net, net.output_indexes()[-1], np.resize(X, shape))


RUNTIMES = {
    "onnx": (onnx_network, by_onnxruntime),
    "tflite": (tflite_network, by_litert),
    "ncnn": (ncnn_network, by_ncnn),
}


def graph_options(pick, format, source):
    options = precision_options(pick, source, [*FLOATS, "float16", "float16", "int8"])
    if format == "onnx" and pick.random() < 0.5:
        options |= sometimes(pick, external=["inline", "one", "per-tensor"], alignment=[64], threshold=[1, 4096])
        options |= sometimes(pick, shard_size=[5000])
    if format == "ncnn" and pick.random() < 0.5:
        options |= sometimes(pick, rounding=["pnnx", "truncate"])
    return options


@pytest.mark.parametrize("format", RUNTIMES)
def test_a_network_computes_within_the_stated_error(format, tmp_path):
    make, run = RUNTIMES[format]

    def law(pick, folder):
        source = make(pick, folder / "in")
        path, options = folder / "out" / source.name, graph_options(pick, format, source)
        if isinstance(outcome := converted(source, path, **options), Exception):
            return False
        assert_close(run(path), run(source), outcome)
        assert_precision_applied(source, path, options, outcome)
        if format == "onnx":
            assert_onnx_layout_applied(path, options)
        return True

    holds_for(law, tmp_path, most_refused=0.4)


@pytest.mark.parametrize("format", RUNTIMES)
def test_a_model_from_the_fuzzer_still_runs(format, tmp_path):
    """Its values have any size, so its outputs are compared only if the conversion claims to be exact."""
    run = RUNTIMES[format][1]

    def law(pick, folder):
        source = write_files(folder / "in", fuzz.example(format, pick.randrange(1 << 30), runnable=True).files)
        path, options = folder / "out" / source.name, graph_options(pick, format, source)
        if isinstance(outcome := converted(source, path, **options), Exception):
            return False
        before, after = run(source), run(path)
        assert (after.shape, after.dtype) == (before.shape, before.dtype)
        if not outcome.changed and stored_as(path).keys() == stored_as(source).keys():
            np.testing.assert_array_equal(after, before)
        assert_precision_applied(source, path, options, outcome)
        return True

    holds_for(law, tmp_path, most_refused=0.7, share=0.6)


def quantize_options(pick, format, source):
    types = ["int8", "int4"] if format == "onnx" else ["int8"]
    rules = {"*": pick.choice(types)} | sometimes(pick, w0=[*types, "none"])
    options = {"quantize": rules} | sometimes(pick, dtype=["float16", "float32"])
    options |= sometimes(pick, keep=[[pick.choice(list(tensorio.load(source)))]])
    return options | (sometimes(pick, external=["inline", "one", "per-tensor"]) if format == "onnx" else {})


def by_numpy(path):
    """What a network of `dense_layers` computes with the weights that tensorio reads from it."""
    arrays, values = tensorio.load(path, dequantize=True, layout="torch"), X
    for n in range(sum(name.startswith("b") for name in arrays)):
        values = np.tanh(values @ arrays[f"w{n}"].astype("f4").T + arrays[f"b{n}"])
    return values


@pytest.mark.parametrize("format", ["onnx", "tflite"])
def test_a_quantized_network_computes_with_weights_within_the_stated_error(format, tmp_path):
    make, run = RUNTIMES[format][0], by_onnxruntime if format == "onnx" else lambda path: by_litert(path, X)

    def law(pick, folder):
        source = make(pick, folder / "in")
        path, options = folder / "out" / source.name, quantize_options(pick, format, source)
        if isinstance(outcome := converted(source, path, **options), Exception):
            return False
        assert_close(found := run(path), run(source), outcome)
        # That bound is wide for int4. This one leaves room only for the runtime's own rounding of a product's inputs.
        np.testing.assert_allclose(found, by_numpy(path), atol=0.05)
        before, after = stored_as(source), stored_as(path)
        old, new = (tensorio.load(model, dequantize=True) for model in (source, path))
        for name, dtype in before.items():
            error = np.abs(new[name].astype("f4") - old[name]).max()
            assert error <= 1.001 * outcome.worst_error * np.abs(old[name]).max()
            wanted = options["quantize"].get(name, options["quantize"]["*"])
            if name in options.get("keep", ()) or dtype == "int8":
                assert after[name] == dtype
            elif name.startswith("w") and wanted != "none":
                assert after[name] == wanted
            else:
                assert "float" in after[name]
        assert tensorio.diff(source, path).same
        back = folder / "back" / source.name
        assert not isinstance(converted(path, back, dequantize=True), Exception)
        np.testing.assert_allclose(run(back), by_numpy(path), atol=1e-5)
        return True

    holds_for(law, tmp_path, most_refused=0.4, share=0.6)


# Weights alone


def test_weights_arrive_within_the_stated_error(tmp_path):
    def law(pick, folder):
        format = pick.choice(["onnx", "tflite", "ncnn", "tfjs", "gguf", "safetensors", "npz", "torch", "sentis"])
        source = write_files(folder / "in", fuzz.example(format, pick.randrange(1 << 30)).files)
        name = pick.choice(["m.safetensors", "m.npz", "m.pt", "m.safetensors.index.json", "m.bin.index.json"])
        options = precision_options(pick, source, ["float16", "float32", "float64"]) | sometimes(pick, layout=["torch"])
        asked = {key: options[key] for key in ("layout", "dequantize") if key in options}
        expected = tensorio.load(source, **asked)
        if len(expected) > 1 and pick.random() < 0.3:
            options["exclude"] = [left_out := pick.choice(list(expected))]
            del expected[left_out]
        if isinstance(outcome := converted(source, path := folder / "out" / name, **options), Exception):
            return False
        found = tensorio.load(path)
        assert found.keys() == expected.keys()
        for key, old in expected.items():
            with np.errstate(all="ignore"):
                if found[key].dtype.name == old.dtype.name or not old.size:
                    assert contents({key: found[key].ravel()})[key][1:] == contents({key: old.ravel()})[key][1:]
                    continue
                old, new = (array.astype(np.complex128).ravel() for array in (old, found[key]))
                finite = np.isfinite(old)
                assert (np.isfinite(new) == finite).all()
                largest = np.abs(old[finite]).max(initial=0)
                assert np.abs(new - old)[finite].max(initial=0) <= 1.001 * outcome.worst_error * largest
        assert_precision_applied(source, path, options, outcome)
        return True

    holds_for(law, tmp_path, most_refused=0.45, share=2)


# PyTorch


def torch_checkpoint(pick):
    """What to save, the branch that is the model, and a function from that branch to the model's output."""
    from tests.laws.torch_checkpoints import KINDS, torch

    torch.manual_seed(pick.randrange(1 << 30))
    value, run = pick.choice(KINDS)()
    nesting = pick.choice(["alone", "nested", "prefixed"])
    if nesting == "alone":
        return value, None, run, lambda found: found
    if nesting == "nested" or not hasattr(value, "_metadata"):
        return {"epoch": 3, "model": value, "loss": torch.rand(2)}, "model", run, lambda found: found["model"]
    prefixed = type(value)((f"net.{name}", item) for name, item in value.items())
    prefixed._metadata = {f"net.{name}".rstrip("."): item for name, item in value._metadata.items()}

    def unprefixed(found):
        torch.nn.modules.utils.consume_prefix_in_state_dict_if_present(found := copy.copy(found), "net.")
        return found

    return prefixed, "net", run, unprefixed


def test_a_checkpoint_loads_and_computes_within_the_stated_error(tmp_path):
    torch = pytest.importorskip("torch")

    def law(pick, folder):
        value, branch, run, taken = torch_checkpoint(pick)
        (folder / "in").mkdir()
        layout = {"_use_new_zipfile_serialization": pick.random() < 0.7, "pickle_protocol": pick.choice([2, 2, 4])}
        torch.save(value, source := folder / "in" / "m.pt", **layout)
        options = {"dtype": pick.choice([*FLOATS, "float64"])} if pick.random() < 0.8 else {}
        if branch and isinstance(taken(value), dict) and pick.random() < 0.5:
            options["select"] = branch
        outcome = converted(source, path := Path(folder, "out", "m.pt"), **options)
        if is_refused := isinstance(outcome, Exception):  # then the way out that it names must work
            options["keep"] = ast.literal_eval(re.search(r"`keep=(.*)`", str(outcome))[1])
            outcome = converted(source, path, **options)
            assert not isinstance(outcome, Exception), outcome
        found = torch.load(path, weights_only=False)
        expected = run(taken(torch.load(source, weights_only=False)))
        assert_close(run(found if "select" in options else taken(found)), expected, outcome)
        assert_precision_applied(source, path, options, outcome)
        return not is_refused

    holds_for(law, tmp_path, most_refused=0.35, share=2)
