"""What the libraries themselves quantize, tensorio decodes as they do."""

import numpy as np
import pytest

import tensorio
from tests.formats.hub.packing import Quantized, mxfp4, stating


def decoded(folder, tensors, config=None):
    return tensorio.load(Quantized(tensors, config, {}).saved(folder), dequantize=True)


@pytest.fixture
def torch(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # bitsandbytes looks for kernels on the Hub
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("storage", ["uint8", "bfloat16"])
def test_bitsandbytes_4bit(torch, kind, nested, storage, tmp_path):
    functional = pytest.importorskip("bitsandbytes.functional")
    weight = torch.randn(136, 128) ** 3
    codes, state = functional.quantize_4bit(
        weight, compress_statistics=nested, quant_type=kind, quant_storage=getattr(torch, storage)
    )
    tensors = {"a.weight": codes} | {f"a.weight.{key}": value for key, value in state.as_dict(packed=True).items()}
    (found,) = decoded(tmp_path, tensors).values()
    np.testing.assert_allclose(found, functional.dequantize_4bit(codes, state).numpy(), 1e-5, 1e-6, strict=True)
    assert tensorio.diff({"a.weight": weight}, tmp_path / "model.safetensors").same


def test_bitsandbytes_int8(torch, tmp_path):
    functional = pytest.importorskip("bitsandbytes.functional")
    codes, largest, _ = functional.int8_vectorwise_quant(torch.randn(8, 32).half())
    found = decoded(tmp_path, {"a.weight": codes, "a.SCB": largest})["a.weight"]
    np.testing.assert_allclose(found, functional.int8_vectorwise_dequant(codes, largest).numpy(), 1e-6, strict=True)


@pytest.mark.parametrize("mode, bits", [*(("affine", bits) for bits in (2, 3, 4, 5, 6, 8)), ("mxfp4", 4)])
def test_mlx(mode, bits, tmp_path):
    mx = pytest.importorskip("mlx.core")
    settings = {"group_size": 32, "bits": bits, "mode": mode}
    weight = np.random.default_rng(0).normal(size=(2, 5, 96)).astype(np.float32)
    parts = mx.quantize(mx.array(weight), **settings)
    tensors = dict(zip(["a.weight", "a.scales", "a.biases"], map(np.array, parts), strict=False))
    (found,) = decoded(tmp_path, tensors, {"quantization": settings}).values()
    np.testing.assert_allclose(found, np.array(mx.dequantize(*parts, **settings).astype(mx.float32)), 1e-5, 1e-6)
    assert tensorio.diff({"a.weight": weight}, tmp_path / "model.safetensors").same


@pytest.mark.parametrize(
    "form, grid, weights",
    [
        ("pack-quantized", (20, 2), {"num_bits": 4, "strategy": "group", "group_size": 24}),
        ("pack-quantized", (20, 2), {"num_bits": 4, "strategy": "group", "group_size": 24, "symmetric": False}),
        ("pack-quantized", (20, 1), {"num_bits": 8, "strategy": "channel", "symmetric": False}),
        ("pack-quantized", (20, 1), {"num_bits": 2, "strategy": "channel"}),
        ("int-quantized", (20, 1), {"num_bits": 8, "strategy": "channel", "symmetric": False}),
        ("float-quantized", (2, 2), {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [16, 32]}),
    ],
)
def test_compressed_tensors(torch, form, grid, weights, tmp_path):
    library = pytest.importorskip("compressed_tensors")
    scheme = library.quantization.QuantizationScheme(targets=["Linear"], weights=weights)
    compressor = library.compressors.BaseCompressor.get_value_from_registry(form)
    zeros = torch.randint(-2, 2, grid, dtype=torch.int8) * (not scheme.weights.symmetric)
    layer = {"weight": torch.randn(20, 48), "weight_scale": torch.rand(grid) + 0.1, "weight_zero_point": zeros}
    stored = compressor.compress(layer, scheme)
    config = stating(quant_method="compressed-tensors", config_groups={"group_0": {"weights": weights}})
    (found,) = decoded(tmp_path, {f"a.{key}": value for key, value in stored.items()}, config).values()
    np.testing.assert_allclose(found, compressor.decompress(stored, scheme)["weight"].numpy(), 1e-6, strict=True)


def test_transformers_mxfp4(torch, tmp_path):
    library, model = pytest.importorskip("transformers.integrations.mxfp4"), mxfp4(np.random.default_rng(0))
    wanted = library.convert_moe_packed_tensors(*map(torch.from_numpy, model.tensors.values()), dtype=torch.float32)
    np.testing.assert_array_equal(decoded(tmp_path, model.tensors)["a.up"], wanted.numpy(), strict=True)
