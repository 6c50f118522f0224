"""ncnn itself loads and runs what we write."""

import runpy

import numpy as np
import pytest
from hypothesis import given

import tensorio
from tensorio import fuzz
from tensorio.formats.ncnn import Layer, build, inference_script
from tests.formats.ncnn.support import by_ncnn, computed
from tests.support import corpus_path, write_files
from tests.support.runtimes import outputs

ncnn = pytest.importorskip("ncnn")
RANDOM = np.random.default_rng(0)
INPUT = Layer("Input", "in0", [], ["in0"])


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def run(model, path, x, **options):
    model.save(path, **options)
    return outputs(path, x)[-1]


def small(edges=("in0", "out0")):
    layers = [
        Layer("Input", "input", [], edges[:1]),
        Layer("Convolution", "conv", edges[:1], ["a"], {0: 3, 1: 3, 11: 1, 5: 1, 6: 9, 9: 3, 10: [-1, 2]}),
        Layer("Clip", "clip", ["a"], ["b"], {0: 0, 1: 1.5}),
        Layer("InnerProduct", "fc", ["b"], edges[1:], {0: 5, 2: 5 * 24}),
    ]
    arrays = {"conv.weight_data": normal(3, 1, 1, 3), "conv.bias_data": normal(3), "fc.weight_data": normal(5, 24)}
    return build(layers, arrays)


def predicted(weights, x):
    windows = np.lib.stride_tricks.sliding_window_view(x, (1, 3), (1, 2))
    conv = np.einsum("oikl,iyxkl->oyx", weights["conv.weight_data"], windows) + weights["conv.bias_data"][:, None, None]
    return weights["fc.weight_data"] @ conv.clip(0, 1.5).ravel()


@pytest.mark.parametrize("name", ["m.param", "m.param.bin"])
def test_built_edited_and_halved_models_run(tmp_path, name):
    model, x = small(), normal(1, 4, 4)
    arrays = dict(model)
    np.testing.assert_allclose(run(model, tmp_path / name, x), predicted(arrays, x), atol=1e-5)
    model = tensorio.open(tmp_path / name)
    model[list(model)[-1]] = arrays["fc.weight_data"] = normal(5, 24)
    np.testing.assert_allclose(run(model, tmp_path / name, x), predicted(arrays, x), atol=1e-5)
    halved = {key: array.astype("f2").astype("f4") if "weight" in key else array for key, array in arrays.items()}
    np.testing.assert_allclose(run(model, tmp_path / "h.param", x, dtype="float16"), predicted(halved, x), atol=1e-5)


def test_a_whole_float_counts_as_an_integer_param(tmp_path):
    model = build([INPUT, Layer("Pooling", "pool", ["in0"], ["out0"], {1: 2, 2: 4 / 2})], {})
    assert run(model, tmp_path / "m.param", normal(1, 4, 4)).shape == (1, 2, 2)


def test_ncnn_reads_generated_models_to_the_last_byte(tmp_path):
    @given(fuzz.models("ncnn"))
    def loads(example):
        net, model = by_ncnn(write_files(tmp_path, example.files)), tensorio.open(example.files)
        for edge, layer in enumerate(model.layers):
            if layer.type == "MemoryData" and layer.tensors and layer.params.get(21, 1) < 2:
                np.testing.assert_array_equal(computed(net, edge), example.tensors[layer.tensors[0]].astype("f4"))
        # The last weights are right only if ncnn found every blob before them where we did.
        edge, last = max((edge, layer) for edge, layer in enumerate(model.layers) if layer.tensors)
        if last.type == "MemoryData":
            return
        assert last.type == "Bias"
        values = example.tensors[last.tensors[0]]
        with net.create_extractor() as extractor:
            zeros = np.zeros((len(values), 1, 1), "f4")  # a Mat does not keep its array alive
            extractor.input(edge - 1, ncnn.Mat(zeros).clone())
            np.testing.assert_array_equal(np.array(extractor.extract(edge)[1]).ravel(), values)

    loads()


@pytest.mark.parametrize("term", [400, 412, 601, 610, 802, 811])
def test_block_quantized_weights_are_those_that_ncnn_applies(tmp_path, term):
    bits, block, columns = term // 100, 32 << term % 10, 70
    arrays = {
        "g.B_data": RANDOM.integers(256, size=(3, -(-columns * bits // 8)), dtype=np.uint8),
        "g.B_data_quantize_scales": 1 + np.abs(normal(3, -(-columns // block))),
    } | ({"g.B_data_input_scales": 1 + np.abs(normal(columns))} if term % 100 >= 10 else {})
    params = {3: 1, 5: 1, 6: 1, 8: 3, 9: columns, 10: -1, 18: term}
    model = build([INPUT, Layer("Gemm", "g", ["in0"], ["out0"], params)], arrays)
    identity = np.eye(columns, dtype="f4")
    applied = run(model, tmp_path / "m.param", identity)
    np.testing.assert_allclose(applied.T, model.dequantized("g.B_data"), rtol=1e-4)
    np.testing.assert_allclose(run(model, tmp_path / "f.param", identity, dequantize=True), applied, rtol=1e-4)


@pytest.mark.parametrize(
    ("type", "params", "shapes", "x"),
    [
        (
            "InnerProduct",
            {0: 3, 2: 12, 8: 1},
            {"weight_data": (3, 4), "weight_data_int8_scales": (3,), "bottom_blob_int8_scales": ()},
            (4,),
        ),
        (
            "ConvolutionDepthWise",
            {0: 4, 1: 1, 6: 8, 7: 2, 8: 1},
            {"weight_data": (4, 2, 1, 1), "weight_data_int8_scales": (2,), "bottom_blob_int8_scales": ()},
            (4, 2, 2),
        ),
        ("Gemm", {2: 1, 4: 1, 6: 1, 7: 3, 9: 3, 10: -1, 18: 2}, {"A_data": (3, 3), "A_data_int8_scales": (3,)}, (3, 2)),
    ],
)
def test_dequantized_int8_weights_compute_the_same(tmp_path, type, params, shapes, x):
    (weight, shape), *scales = ((f"l.{member}", shape) for member, shape in shapes.items())
    arrays = {weight: RANDOM.integers(-127, 128, shape, np.int8)}
    arrays |= {name: 1 + np.abs(normal(*shape)) if shape else [1] for name, shape in scales}
    quantized = build([INPUT, Layer(type, "l", ["in0"], ["out0"], params)], arrays)
    assert quantized[weight].dtype == np.int8
    floats = tensorio.open(quantized.to_bytes(dequantize=True))
    assert [(name, array.dtype) for name, array in floats.items()] == [(weight, np.float32)]
    np.testing.assert_array_equal(floats[weight], quantized.dequantized(weight))
    signs = np.sign(normal(*x))
    np.testing.assert_allclose(*(run(m, tmp_path / "m.param", signs) for m in (quantized, floats)), atol=1e-3)


@pytest.mark.parametrize("name", ["m.param", "m.param.bin"])
@pytest.mark.parametrize(("shape", "axis"), [((1, 4, 4), None), ((1, 1, 4, 4), 0), ((2, 1, 4, 4), 0)])
def test_the_script_runs_whatever_the_names(tmp_path, name, shape, axis):
    model, path = small(("\"');{0}\\\udcff", "é'''")), tmp_path / "it's {é}" / name
    model.save(path)
    (tmp_path / "run.py").write_text(inference_script(tensorio.open(path), [shape], batch_axis=axis), "ascii")
    script = runpy.run_path(tmp_path / "run.py")
    (x,) = script["make_inputs"]()
    expected = predicted(model, x) if axis is None else np.stack([predicted(model, sample) for sample in x])
    np.testing.assert_allclose(script["test_inference"](), expected, atol=0.1, strict=True)


def test_the_script_takes_a_path_and_shapes_by_name(tmp_path):
    small(("x", "y")).save(path := tmp_path / "m.param")
    expected = inference_script(tensorio.open(path), [(1, 4, 4)], ["float16"])
    assert inference_script(path, {"x": (1, 4, 4)}, "float16") == expected
    for shapes, axis, words in ([4], None, "sequence of integers"), ([(4,)], {"y": -1}, "batch axis is 0 to 4"):
        with pytest.raises(tensorio.Error, match=words):
            inference_script(path, shapes, batch_axis=axis)
    with pytest.raises(tensorio.Error, match="save the model"):
        inference_script(tensorio.open(path, weights=(tmp_path / "m.bin").read_bytes()), [(1, 4, 4)])


def test_the_script_command(cli, tmp_path):
    table = normal(10, 2)
    layers = [
        Layer("Input", "second", [], ["in1"]),
        INPUT,
        Layer("AbsVal", "abs", ["in1"], ["out1"]),
        Layer("Embed", "embed", ["in0"], ["out0"], {0: 2, 1: 10, 3: 20}),
    ]
    build(layers, {"embed.weight_data": table}).save(path := tmp_path / "m.param")
    assert cli("script", path, "6:int64", "2,3", "-o", tmp_path / "run.py").code == 0
    script = runpy.run_path(tmp_path / "run.py")
    (tokens, x), (embedded, same) = script["make_inputs"](), script["test_inference"]()
    np.testing.assert_allclose(embedded, table[tokens], atol=0.02)
    np.testing.assert_allclose(same, x, atol=0.02)
    assert "exists" in cli("script", path, "6", "2", "-o", tmp_path / "run.py").err
    assert "for each input" in cli("script", path, "6").err
    assert "no edge" in cli("script", path, "6", "2", "--output", "nothing").err
    assert "1 to 4" in cli("script", path, "6", "1,1,1,1,1").err


@pytest.mark.parametrize("name", ["f.param", "f.param.bin"])
@pytest.mark.parametrize("dtype", [None, "float16"])
def test_a_real_int8_model_runs_as_a_float_one(tmp_path, name, dtype):
    path = corpus_path("ncnn/nanodet-plus-int8/nanodet-plus-m_416_int8.param")
    tensorio.convert(path, tmp_path / name, dtype=dtype, dequantize=True)
    assert all(array.dtype.kind == "f" for array in tensorio.load(tmp_path / name).values())
    x = normal(3, 64, 64)
    results = [outputs(model, x)[-1].ravel() for model in (path, tmp_path / name)]
    assert np.corrcoef(*results)[0, 1] > 0.95


def test_dequantizing_refuses_what_would_not_run(tmp_path):
    dense = Layer("InnerProduct", "fc", ["q"], ["out0"], {0: 1, 2: 2, 8: 1})
    arrays = {"fc.weight_data": np.ones((1, 2), "i1"), "fc.weight_data_int8_scales": [1]}
    arrays["fc.bottom_blob_int8_scales"] = [1]
    explicit = build([INPUT, Layer("Quantize", "q", ["in0"], ["q"]), dense], arrays | {"q.scale_data": [1]})
    with pytest.raises(tensorio.Error, match="passes integers"):
        explicit.to_bytes(dequantize=True)
    model = build([INPUT, dense._replace(inputs=["in0"])], arrays)
    with pytest.raises(tensorio.Error, match=r"cannot keep 'fc\.weight_data'"):
        model.to_bytes(dequantize=True, keep=["fc.*"])
    model.save(tmp_path / "m.param")
    tensorio.convert(tmp_path / "m.param", tmp_path / "m.param.bin")
    with pytest.raises(tensorio.Error, match="reads the same weights"):
        tensorio.open(tmp_path / "m.param").save(tmp_path / "m.param", dequantize=True)


def test_ncnn_runs_every_runnable_example(tmp_path):
    for seed in range(100):
        files = fuzz.example("ncnn", seed, runnable=True, large=seed % 25 == 0).files
        net, (source, *_) = by_ncnn(write_files(tmp_path, files)), tensorio.open(files).layers
        shape = [source.params[id] for id in (2, 1, 0)]
        assert computed(net, net.output_indexes()[-1], np.ones(shape, "f4")).size
