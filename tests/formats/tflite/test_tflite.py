"""Reading TensorFlow Lite models, with LiteRT as the judge."""

import gc
import io
import weakref

import numpy as np
import pytest
from tensorio.schemas.tflite import options

import tensorio
from tensorio import fuzz
from tensorio.formats.tflite import rules
from tensorio.schemas import tflite
from tests.formats.tflite.reference import (
    Net,
    dense_net,
    interpreter,
    litert,
    make,
    normal,
    pack,
    run,
    scales,
    unpack,
    zipped,
)
from tests.support import contents, corpus_cases

STRIDES = {"strideW": 1, "strideH": 1, "padding": 1}


def numbered(enumeration):
    return {number: name for name, number in vars(enumeration).items() if not name.startswith("_")}


def test_types_and_operators_have_litert_s_numbers():
    assert [name.upper() for name in tflite.DTYPES] == [
        numbered(litert.TensorType)[n] for n in range(len(tflite.DTYPES))
    ]
    assert dict(enumerate(tflite.OPERATORS)).items() <= numbered(litert.BuiltinOperator).items()


class Recorder:
    """Stands in for a builder, to learn the fields of one of LiteRT's tables."""

    def __init__(self):
        self.slots = {}

    def __getattr__(self, method):
        return lambda id, *_: self.slots.update({id: method})


@pytest.mark.parametrize(
    ("union", "names"), [(options.Options, "BuiltinOptions"), (options.MoreOptions, "BuiltinOptions2")]
)
def test_options_that_are_moved_as_numbers_hold_no_reference(union, names):
    for number, table in union.tables.items():
        name, recorder = numbered(getattr(litert, names))[number], Recorder()
        for function in [value for key, value in vars(litert).items() if key.startswith(f"{name}Add")]:
            function(recorder, 0)
        references = {id for id, method in recorder.slots.items() if "UOffset" in method}
        assert table.title in (name, "table")
        assert {m.id for m in table.members.values() if not hasattr(m.type, "layout")} == references & table.ids


def test_each_kernel_version_is_one_that_litert_has():
    for name, versions in rules.VERSIONS.items():
        for version in (versions[0], versions[-1]) if name != "CUSTOM" else ():
            net = Net(1)
            net.model.operatorCodes = [make("OperatorCode", builtinCode=tflite.OPERATORS.index(name), version=version)]
            assert interpreter.Interpreter(model_content=net.packed()).get_input_details(), (name, version)


def weighted(type):
    """A model of one operator with distinct axis sizes, and the same in torch."""
    functions = pytest.importorskip("torch.nn.functional")
    net, bias = Net(1, 6, 7, 5), normal(10, seed=2)
    shape = {"DEPTHWISE_CONV_2D": (1, 2, 3, 10), "FULLY_CONNECTED": (10, 5)}.get(type, (10, 2, 3, 5))
    half = net.constant("weight", normal(*shape).astype(np.float16))
    operands = [net.input, net.add("DEQUANTIZE", [half], shape, version=3), net.constant("bias", bias)]
    if type == "CONV_2D":
        net.add(type, operands, (1, 5, 5, 10), "Conv2DOptions", **STRIDES)
        return net, functions.conv2d
    if type == "DEPTHWISE_CONV_2D":
        net.add(type, operands, (1, 5, 5, 10), "DepthwiseConv2DOptions", depthMultiplier=2, **STRIDES)
        return net, lambda *operands: functions.conv2d(*operands, groups=5)
    if type == "FULLY_CONNECTED":
        net.add(type, operands, (1, 6, 7, 10), "FullyConnectedOptions", keepNumDims=True)
        return net, lambda x, *rest: functions.linear(x.permute(0, 2, 3, 1), *rest).permute(0, 3, 1, 2)
    size = net.constant("size", np.array([1, 7, 9, 10], np.int32))
    net.add(type, [size, operands[1], operands[0], operands[2]], (1, 7, 9, 10), "TransposeConvOptions", 3, **STRIDES)
    return net, functions.conv_transpose2d


@pytest.mark.parametrize("type", ["CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED"])
def test_torch_computes_with_its_layout_what_litert_does(type):
    torch = pytest.importorskip("torch")
    net, function = weighted(type)
    image, weights = normal(1, 6, 7, 5, seed=3), tensorio.load(net.packed(), layout="torch")
    operands = [
        torch.tensor(array.astype(np.float32))
        for array in (image.transpose(0, 3, 1, 2), weights["weight"], weights["bias"])
    ]
    np.testing.assert_allclose(function(*operands).permute(0, 2, 3, 1), run(net.packed(), image)[0], atol=1e-4)


@pytest.mark.parametrize(
    ("dtype", "quantization"),
    [("uint8", scales([0.02], [131])), ("int8", scales([0.1, 0.03, 0.7], [1, -2, 3], 1)), ("int16", scales([1e-3]))],
)
def test_dequantized_values_are_those_of_litert_s_kernel(dtype, quantization):
    net = Net(1)
    codes = np.random.default_rng(0).integers(-100, 100, (2, 3, 4)).astype(dtype)
    net.add("DEQUANTIZE", [net.constant("q", codes, quantization=quantization)], codes.shape, version=5)
    (values,) = run(net.packed(), resolver=interpreter.OpResolverType.BUILTIN_REF)
    assert contents(tensorio.load(net.packed(), dequantize=True)) == contents({"q": values})


@pytest.mark.parametrize("no_zero_points", [-1, 0])
def test_blockwise_scales_are_those_that_litert_computes_with(no_zero_points):
    net, codes = Net(1, 64), np.random.default_rng(0).integers(0, 256, 4 * 32).astype(np.uint8)
    holder = net.constant("scales", np.array([[1, 2], [0.5, 3], [4, 0.25], [2, 2]], np.float16))
    details = make("BlockwiseQuantization", scales=holder, zeroPoints=no_zero_points, blockSize=32)
    quantization = make("QuantizationParameters", detailsType=2, details=details)
    net.dense(net.input, net.constant("weight", codes, (4, 64), "int4", quantization=quantization))
    assert tensorio.check(net.packed()).ok
    weight = tensorio.load(net.packed(), dequantize=True)["weight"]
    for column in (0, 31, 32, 63):  # one input at a time, which the kernel quantizes without loss
        np.testing.assert_allclose(
            run(net.packed(), np.eye(64, dtype=np.float32)[column][None])[0][0], weight[:, column], 1e-2
        )


def test_lstm_weights_name_their_gates():
    net = Net(1, 2, 3)
    matrices = [net.constant(f"m{number}", normal(4, 3 + number // 4)) for number in range(8)]
    biases = [net.constant(f"b{number}", normal(4)) for number in range(4)]
    states = [net.tensor(name, (1, 4), isVariable=True) for name in "hc"]
    inputs = [net.input, *matrices, -1, -1, -1, *biases, -1, -1, *states]
    net.add("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, (1, 2, 4), "UnidirectionalSequenceLSTMOptions")
    assert run(net.packed())[0].shape == (1, 2, 4)
    model = tensorio.open(net.packed())
    assert "".join(tensor.role.gates for tensor in model.tensors.values()) == "ifgo" * 3
    assert tensorio.check(model).ok


def test_metadata_has_what_a_caller_needs():
    net = dense_net()
    net.graph.tensors[0].shapeSignature = [-1, 4]
    ports = {"inputs": [make("TensorMap", name="x")], "outputs": [make("TensorMap", name="y", tensorIndex=3)]}
    net.model.signatureDefs = [make("SignatureDef", signatureKey="serve", **ports)]
    metadata = tensorio.open(zipped({"labels.txt": b"cat"}, net.packed())).metadata
    assert metadata["inputs"] == [{"name": "input", "dtype": "float32", "shape": (-1, 4)}]
    assert metadata["outputs"] == [{"name": "fully_connected_0", "dtype": "float32", "shape": (1, 3)}]
    assert metadata["signatures"] == {"serve": {"subgraph": 0, "inputs": {"x": 0}, "outputs": {"y": 3}}}
    assert (metadata["operators"], metadata["associated_files"]) == ({"FULLY_CONNECTED": 1}, ["labels.txt"])


def test_a_bundle_s_tensors_are_named_for_their_members():
    inner = zipped({"b.tflite": dense_net(2, 2).packed()})
    data = zipped({"a.tflite": zipped({"labels": b"x"}, dense_net().packed()), "notes.txt": b"hello", "in.task": inner})
    model = tensorio.open(data)
    assert list(model) == ["a.tflite/weight", "a.tflite/bias", "in.task/b.tflite/weight", "in.task/b.tflite/bias"]
    assert model["in.task/b.tflite/weight"].tolist() == normal(2, 2).tolist()
    assert model.metadata["associated_files"] == ["notes.txt"]
    assert model.metadata["models"]["a.tflite"]["associated_files"] == ["labels"]
    assert tensorio.check(data).ok


def test_weights_in_another_file_are_read_and_saved():
    net = Net(1)
    net.tensor("far", (2,), externalBuffer=5)
    net.model.externalBufferGroups = [make("ExternalBufferGroup", name="weights.bin")]
    net.model.externalBuffers = [make("ExternalBuffer", id=5, offset=4, length=8)]
    model = tensorio.open({"m.tflite": net.packed(), "weights.bin": np.float32([1, 2, 3]).tobytes()})
    assert model["far"].tolist() == [2, 3]
    model["far"] = [7, 8]
    assert model.to_bytes() == {"m.tflite": net.packed(), "weights.bin": np.float32([1, 7, 8]).tobytes()}
    alone = {"m.tflite": net.packed()}
    assert [finding.kind for finding in tensorio.check(alone).findings] == ["missing-file"]
    assert list(tensorio.open(alone, header_only=True)) == ["far"] and not tensorio.open(alone, strict=False)


class Counting(io.RawIOBase):
    def __init__(self, data):
        self.file, self.reads = io.BytesIO(data), []
        self.seek, self.tell, self.seekable = self.file.seek, self.file.tell, self.file.seekable

    def read(self, size=-1):
        self.reads.append(len(data := self.file.read(size)))
        return data


@pytest.mark.parametrize("outside", [False, True])
def test_opening_reads_little_of_a_large_file(outside):
    net = Net(1, 256)
    for number in range(24):
        net.dense(net.graph.outputs[0], net.constant(f"w{number}", normal(256, 256)))
    data = net.packed(outside)
    model = tensorio.open(file := Counting(data))
    assert len(model) == 24 and model.metadata["operators"] == {"FULLY_CONNECTED": 24}
    assert sum(file.reads) < len(data) / 50 and len(file.reads) <= (6 if outside else 24 + 10)


def test_nothing_holds_the_file_after_use(tmp_path):
    (path := tmp_path / "m.tflite").write_bytes(zipped({"labels": b"x"}, dense_net(600, 600).packed()))
    gc.disable()
    try:
        with tensorio.open(path) as model:
            file = weakref.ref(model.binding.source.file("m.tflite"))
            model["bias"] = model["bias"] * 2
            assert model.tensors["weight"].role and model.metadata and model.to_bytes(dtype="float16")
        del model
        assert file() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("large", [False, True])
def test_litert_runs_generated_models_and_reads_the_same_constants(large):
    for seed in range(10 if large else 100):
        example = fuzz.example("tflite", seed, runnable=seed % 2 == 1, large=large)
        data = example.files["model.tflite"]
        assert run(data)[0].dtype == np.float32
        assert [finding for finding in tensorio.check(data).findings if finding.kind != "non-finite"] == []
        model = unpack(data)
        for tensor in (tensor for subgraph in model.subgraphs for tensor in subgraph.tensors):
            stored = model.buffers[tensor.buffer].data
            if stored is not None and not tensor.sparsity and tensor.type == litert.TensorType.FLOAT32:
                assert stored.tobytes() == example.tensors[tensor.name.decode()].tobytes()


def test_plain_values_build_to_the_bytes_of_the_reference_writer():
    net = Net(1, 2, 2, 3)
    net.graph.tensors[0].quantization = scales([0.5], [3])
    net.add("RESHAPE", [net.input], (1, 12), "ReshapeOptions", newShape=[1, 12])
    net.add("SQUEEZE", [1], (12,), "SqueezeOptions", squeezeDims=[0])
    net.model.description = "Aa"
    assert tflite.File.build(tflite.File.parse(net.packed()).plain()) == net.packed()


@pytest.mark.parametrize("case", corpus_cases("tflite"))
def test_a_real_model_laid_out_afresh_is_the_same_to_litert(case):
    data = case["path"].read_bytes()
    if case["case"] in ("task-bundle", "wire-noncanonical", "offset-buffers", "int4-blockwise"):
        pytest.skip("it is more than a FlatBuffer of known fields")
    fresh = tflite.File.build(tflite.File.parse(data).plain())
    assert fresh != data and pack(unpack(fresh)) == pack(unpack(data))
    if case["facts"]["interpreter_opens"] and not any("CUSTOM" in name for name in case["facts"]["operators"]):
        np.testing.assert_equal(*([] if case["case"] == "dtypes" else run(model) for model in (fresh, data)))
