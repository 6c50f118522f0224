"""PyTorch, given `layout="torch"` weights, must compute what the format's own runtime does."""

import json
import shutil
import subprocess

import numpy as np
import pytest

import tensorio
from tensorio import layout
from tensorio.formats import barracuda
from tests.support import contents, missing, write_files
from tests.support.runtimes import outputs


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def run(torch, operation, x, arrays, **options):
    return getattr(torch.nn.functional, operation)(*map(torch.from_numpy, [x, *arrays]), **options).numpy()


def assert_goes_back(path, tmp_path):
    """New weights in PyTorch's order, written into the model, come out again."""
    new = {name: normal(*array.shape) + 1 for name, array in tensorio.load(path, layout="torch").items()}
    tensorio.update(path, new, tmp_path / "updated" / path.name, layout="torch")
    assert contents(tensorio.load(tmp_path / "updated" / path.name, layout="torch")) == contents(new)


@pytest.mark.parametrize(
    ("type", "operation", "kernel", "groups"),
    [
        ("InnerProduct", "linear", (), 1),
        ("Convolution1D", "conv1d", (3,), 1),
        ("Convolution", "conv2d", (2, 3), 1),
        ("Convolution3D", "conv3d", (4, 2, 3), 1),
        ("ConvolutionDepthWise", "conv2d", (2, 3), 2),
        ("ConvolutionDepthWise", "conv2d", (2, 3), 6),
        ("Deconvolution1D", "conv_transpose1d", (3,), 1),
        ("Deconvolution", "conv_transpose2d", (2, 3), 1),
        ("DeconvolutionDepthWise", "conv_transpose2d", (2, 3), 2),
        ("DeconvolutionDepthWise", "conv_transpose2d", (2, 3), 6),
        ("DeconvolutionDepthWise3D", "conv_transpose3d", (4, 2, 3), 3),
    ],
)
def test_ncnn(type, operation, kernel, groups, torch, tmp_path):
    count = 12 * 6 // groups * int(np.prod(kernel))
    sizes = " ".join(f"{key}={size}" for key, size in zip((1, 11, 21), kernel[::-1], strict=False))
    params = f"{sizes} 5=1 6={count} 7={groups}" if kernel else f"1=1 2={count}"
    text = f"7767517\n2 2\nInput in 0 1 x\n{type} layer 1 1 x y 0=12 {params}\n"
    path = write_files(tmp_path, {"m.param": text.encode(), "m.bin": bytes(4) + normal(count + 12).tobytes()})
    x = normal(6, *[5] * len(kernel))
    (expected,) = outputs(path, x)
    options = {"groups": groups} if kernel else {}
    found = run(torch, operation, x[None], tensorio.load(path, layout="torch").values(), **options)
    np.testing.assert_allclose(found[0], expected, atol=1e-4)
    assert_goes_back(path, tmp_path)


TFJS_LAYERS = {
    "dense": ({"units": 5}, "linear", 0, 1),
    "conv1d": ({"filters": 5, "kernelSize": 3}, "conv1d", 1, 1),
    "conv2d": ({"filters": 5, "kernelSize": [2, 3]}, "conv2d", 2, 1),
    "conv3d": ({"filters": 5, "kernelSize": [4, 2, 3]}, "conv3d", 3, 1),
    "depthwiseConv2d": ({"depthMultiplier": 2, "kernelSize": [2, 3]}, "conv2d", 2, 3),
    "conv2dTranspose": ({"filters": 5, "kernelSize": [2, 3]}, "conv_transpose2d", 2, 1),
}
TFJS_SCRIPT = """
const fs = require('fs'), tf = require('@tensorflow/tfjs-core'), tfl = require('@tensorflow/tfjs-layers');
require('@tensorflow/tfjs-backend-cpu');
(async () => {
  for (const [type, [config, x]] of Object.entries(JSON.parse(fs.readFileSync(0)))) {
    const input = tf.tensor(x), inputShape = input.shape.slice(1);
    const layer = tfl.layers[type]({...config, inputShape, biasInitializer: 'glorotNormal'});
    const model = tfl.sequential({layers: [layer]});
    fs.writeFileSync(`${type}.out`, JSON.stringify(model.predict(input).arraySync()));
    await model.save(tf.io.withSaveHandler(async ({modelTopology, weightSpecs, weightData}) => {
      const weightsManifest = [{paths: [`${type}.bin`], weights: weightSpecs}];
      fs.writeFileSync(`${type}.json`, JSON.stringify({format: 'layers-model', modelTopology, weightsManifest}));
      fs.writeFileSync(`${type}.bin`, Buffer.from(weightData));
    }));
  }
})();
"""


def tfjs_input(type):
    return normal(1, *[5] * TFJS_LAYERS[type][2], 3)


@pytest.fixture(scope="module")
def tfjs_models(tmp_path_factory):
    probe = ["node", "-e", "require.resolve('@tensorflow/tfjs-layers')"]
    if not shutil.which("node") or subprocess.run(probe, capture_output=True, check=False).returncode:
        missing("node with @tensorflow/tfjs-layers")
    folder = tmp_path_factory.mktemp("tfjs")
    jobs = {type: [config, tfjs_input(type).tolist()] for type, (config, *_) in TFJS_LAYERS.items()}
    subprocess.run(["node", "-e", TFJS_SCRIPT], input=json.dumps(jobs), text=True, cwd=folder, check=True)
    return folder


@pytest.mark.parametrize("type", TFJS_LAYERS)
def test_tfjs(type, tfjs_models, torch, tmp_path):
    _, operation, rank, groups = TFJS_LAYERS[type]
    arrays = tensorio.load(path := tfjs_models / f"{type}.json", layout="torch").values()
    found = run(torch, operation, np.moveaxis(tfjs_input(type), -1, 1), arrays, **({"groups": groups} if rank else {}))
    np.testing.assert_allclose(np.moveaxis(found, 1, -1), json.loads(path.with_suffix(".out").read_text()), atol=1e-5)
    assert_goes_back(path, tmp_path)


@pytest.mark.parametrize(
    ("op", "attributes", "shape", "operation"),
    [
        ("Gemm", {}, (6, 4), "linear"),
        ("Gemm", {"transB": 1}, (4, 6), "linear"),
        ("MatMul", {}, (6, 6), "linear"),
        ("Conv", {"group": 2}, (4, 3, 2, 3), "conv2d"),
        ("ConvTranspose", {"group": 2}, (6, 4, 2, 3), "conv_transpose2d"),
    ],
)
def test_onnx(op, attributes, shape, operation, torch, tmp_path):
    onnx = pytest.importorskip("onnx")
    x, y = (onnx.helper.make_tensor_value_info(name, 1, None) for name in "xy")
    node = onnx.helper.make_node(op, ["x", "w"], ["y"], **attributes)
    graph = onnx.helper.make_graph([node], "g", [x], [y], [onnx.numpy_helper.from_array(normal(*shape), "w")])
    model = onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 17)])
    onnx.save(model, path := tmp_path / "m.onnx")
    x = normal(1, 6, *[5] * (len(shape) - 2))
    (expected,) = outputs(path, x)
    options = {"groups": attributes["group"]} if "group" in attributes else {}
    found = run(torch, operation, x, tensorio.load(path, layout="torch").values(), **options)
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert_goes_back(path, tmp_path)


def barracuda_model(type, kernel, version=20):
    arrays = {"k": kernel, "b": normal(kernel.shape[-1]), "constant": normal(2, 3)}
    layers = [barracuda.Layer("layer", type, ["x"], ["k", "b"]), barracuda.Layer("c", "Load", tensors=["constant"])]
    return barracuda.build(layers, arrays, inputs={"x": [1, 1, 1, 1]}, outputs=["layer"], version=version).to_bytes()


def windows(x, kernel):
    """Channels-last `x` as (batch, *positions, channel, *offsets)."""
    return np.lib.stride_tricks.sliding_window_view(x, kernel, range(1, len(kernel) + 1))


def full_windows_reversed(x):
    return windows(np.pad(x, [(0, 0), (1, 1), (2, 2), (0, 0)]), (2, 3))[..., ::-1, ::-1]


# The sums that Barracuda's reference backend computes, with its own order of indexes into the kernel.
BARRACUDA = {
    "Dense": ((3, 4), "linear", lambda x, k: x @ k),
    "Conv2D": ((2, 3, 3, 4), "conv2d", lambda x, k: np.einsum("nyxchw,hwck->nyxk", windows(x, (2, 3)), k)),
    "DepthwiseConv2D": ((2, 3, 1, 3), "conv2d", lambda x, k: np.einsum("nyxkhw,hwck->nyxk", windows(x, (2, 3)), k)),
    "Conv2DTrans": (
        (2, 3, 3, 4),
        "conv_transpose2d",
        lambda x, k: np.einsum("nyxchw,hwck->nyxk", full_windows_reversed(x), k),
    ),
    "Conv3D": ((4, 2, 3, 3, 4), "conv3d", lambda x, k: np.einsum("nzyxcdhw,dhwck->nzyxk", windows(x, (4, 2, 3)), k)),
}


@pytest.mark.parametrize(("type", "version"), [(t, v) for t in BARRACUDA for v in (16, 20) if (t, v) != ("Conv3D", 16)])
def test_barracuda(type, version, torch, tmp_path):
    shape, operation, reference = BARRACUDA[type]
    kernel, x = normal(*shape), normal(1, *[5] * (len(shape) - 2), 3)
    stored = kernel.reshape(1, 4, 2, 1, 1, 3, 3, 4) if type == "Conv3D" else kernel
    path = write_files(tmp_path, barracuda_model(type, stored, version))
    arrays, options = tensorio.load(path, layout="torch"), {"groups": 3} if type == "DepthwiseConv2D" else {}
    found = run(torch, operation, np.moveaxis(x, -1, 1), [arrays["k"], arrays["b"]], **options)
    np.testing.assert_allclose(np.moveaxis(found, 1, -1), reference(x, kernel) + normal(shape[-1]), atol=1e-4)
    assert_goes_back(path, tmp_path)


@pytest.mark.parametrize(("type", "shape"), [("Conv3DTrans", (2, 3, 3, 4)), ("Dense", (2, 3, 3, 4)), (77, (3, 4))])
def test_an_unknown_role_is_left_as_stored_and_listed(type, shape, cli, tmp_path):
    path = write_files(tmp_path, barracuda_model(type, normal(*shape)))
    model, arrays = tensorio.open(path), tensorio.load(path, layout="torch")
    left = layout.unarranged(model)
    assert layout.unarranged(path) == left
    assert {"k", "constant"} <= set(left) and model.tensors["k"].axes is None
    assert all(np.array_equal(arrays[name], model[name]) for name in left)
    result = cli("convert", path, tmp_path / "out.npz", "--layout", "torch")
    assert result.code == 0 and [line.strip() for line in result.err.splitlines()[1:]] == left


def test_update_says_when_the_layout_was_mistaken(tmp_path):
    files = barracuda_model("Conv2D", normal(2, 3, 4, 5))
    for given, asked, hint in (("torch", None, "--layout torch"), (None, "torch", "leave out the layout")):
        with pytest.raises(tensorio.Error, match=hint):
            tensorio.update(files, tensorio.load(files, layout=given), tmp_path / "out.nn", layout=asked)


def test_loaded_and_converted_arrays(tmp_path):
    files = barracuda_model("Conv2D", kernel := normal(2, 3, 4, 5), 16)
    assert tensorio.open(files).tensors["k"].axes == ("kh", "kw", "in", "out")
    assert all(a.flags.c_contiguous and a.flags.writeable for a in tensorio.load(files, layout="torch").values())
    assert tensorio.convert(files, tmp_path / "out.safetensors", "float16", layout="torch") == ["constant"]
    assert np.array_equal(tensorio.load(tmp_path / "out.safetensors")["k"], kernel.transpose(3, 2, 0, 1).astype("f2"))
    with pytest.raises(tensorio.Error, match="unknown layout"):
        tensorio.load(files, layout="jax")
