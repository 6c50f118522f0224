"""Quantized layers, packed one number at a time as each library's source does it, and the weights they stand for."""

import json
from typing import NamedTuple

import ml_dtypes
import numpy as np

import tensorio

E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


class Quantized(NamedTuple):
    tensors: dict
    config: dict | None
    weights: dict

    def saved(self, folder, name="model.safetensors", encoding="utf-8", **options):
        tensorio.save(folder / name, self.tensors, **options)
        if self.config is not None:
            (folder / "config.json").write_text(json.dumps(self.config), encoding)
        return folder / name


def words(rows, bits):
    """Each row as 32-bit words, its first number in the lowest bits."""
    size = -(-rows.shape[1] * bits // 32) * 4
    streams = (sum(int(code) << bits * place for place, code in enumerate(row)) for row in rows)
    return np.array([np.frombuffer(stream.to_bytes(size, "little"), "<i4") for stream in streams])


def scales(rng, *shape, dtype=np.float16):
    return rng.uniform(0.01, 0.1, shape).astype(dtype)


def stating(**settings):
    return {"quantization_config": settings}


def fp8(rng, grid=(), block=None, scale_name="weight_scale", shape=(24, 40)):
    codes = rng.normal(0, 50, shape).astype(ml_dtypes.float8_e4m3fn)
    scale = scales(rng, *grid, dtype=np.float32)
    spread = scale[:, None] if scale.ndim == 1 else scale
    if block:
        spread = scale.repeat(block[0], -2).repeat(block[1], -1)[..., : shape[-2], : shape[-1]]
    config = stating(quant_method="fp8", weight_block_size=block) if block else None
    tensors = {"a.weight": codes, f"a.{scale_name}": scale, "a.input_scale": np.float32(0.5)}
    return Quantized(tensors, config, {"a.weight": codes.astype(np.float32) * spread})


def gptq(rng, bits=4, form="gptq", reordered=False, writer=None, inputs=64, outputs=32, width=16):
    codes, zeros = rng.integers(0, 1 << bits, (outputs, inputs)), rng.integers(0, 1 << bits, (inputs // width, outputs))
    scale, groups = scales(rng, *zeros.shape), np.arange(inputs, dtype=np.int32) // width
    if reordered:
        rng.shuffle(groups)
    if writer:
        packed = words(zeros, bits) - words(np.ones_like(zeros), bits)
    else:
        packed = words((zeros - (form == "gptq")) % (1 << bits), bits)
    tensors = {"a.qweight": words(codes, bits).T.copy(), "a.qzeros": packed, "a.scales": scale, "a.g_idx": groups}
    config = stating(
        quant_method="gptq", bits=bits, group_size=width, checkpoint_format=form, meta={"quantizer": writer}
    )
    return Quantized(
        tensors, config, {"a.weight": np.float32((codes - zeros[groups].T) * scale[groups].T.astype(float))}
    )


def awq(rng, inputs=64, outputs=24, width=32):
    codes, zeros = rng.integers(0, 16, (inputs, outputs)), rng.integers(0, 16, (inputs // width, outputs))
    scale, order = scales(rng, *zeros.shape), np.arange(outputs).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
    tensors = {"a.qweight": words(codes[:, order], 4), "a.qzeros": words(zeros[:, order], 4), "a.scales": scale}
    weight = (codes - zeros.repeat(width, 0)) * scale.repeat(width, 0).astype(float)
    config = stating(quant_method="awq", bits=4, group_size=width, version="GEMM")
    return Quantized(tensors, config, {"a.weight": np.float32(weight.T)})


def compressed(rng, bits=4, symmetric=True, rows=10, columns=36, width=12):
    half = 1 << bits - 1
    codes, scale = rng.integers(-half, half, (rows, columns)), scales(rng, rows, columns // width)
    zeros = rng.integers(-half, half, scale.shape) * (not symmetric)
    tensors = {"a.weight_packed": words(codes + half, bits), "a.weight_scale": scale}
    tensors["a.weight_shape"] = np.array([rows, columns], np.int64)
    if not symmetric:
        tensors["a.weight_zero_point"] = words(zeros.T + half, bits).T.copy()
    group = {"weights": {"num_bits": bits, "group_size": width, "symmetric": symmetric}}
    weight = (codes - zeros.repeat(width, 1)) * scale.repeat(width, 1).astype(float)
    config = stating(quant_method="compressed-tensors", config_groups={"group_0": group})
    return Quantized(tensors, config, {"a.weight": np.float32(weight)})


def mxfp4(rng, experts=3, outputs=5, inputs=64):
    codes = rng.integers(0, 16, (experts, outputs, inputs), np.uint8)
    exponents = rng.integers(118, 128, (experts, outputs, inputs // 32), np.uint8)
    blocks = (codes[..., ::2] | codes[..., 1::2] << 4).reshape(experts, outputs, -1, 16)
    weight = np.ldexp(E2M1[codes], exponents.repeat(32, -1).astype(int) - 127).transpose(0, 2, 1)
    return Quantized({"a.up_blocks": blocks, "a.up_scales": exponents}, stating(quant_method="mxfp4"), {"a.up": weight})


def bitsandbytes_4bit(rng, shape=(7, 21), width=64):
    size, table = np.prod(shape), np.sort(rng.uniform(-1, 1, 16).astype(np.float32))
    codes, absmax = rng.integers(0, 16, size + size % 2, np.uint8), scales(rng, -(-size // width), dtype=np.float32)
    state = json.dumps({"quant_type": "nf4", "blocksize": width, "dtype": "float32", "shape": shape})
    tensors = {
        "a.weight": (codes[::2] << 4 | codes[1::2])[:, None],
        "a.weight.absmax": absmax,
        "a.weight.quant_map": table,
        "a.weight.quant_state.bitsandbytes__nf4": np.frombuffer(state.encode(), np.uint8),
    }
    return Quantized(tensors, None, {"a.weight": (table[codes[:size]] * absmax.repeat(width)[:size]).reshape(shape)})


def bitsandbytes_int8(rng):
    codes, largest = rng.integers(-127, 128, (6, 10), np.int8), scales(rng, 6, dtype=np.float32)
    tensors = {"a.weight": codes, "a.SCB": largest, "a.weight_format": np.uint8(0)}
    return Quantized(tensors, None, {"a.weight": codes * largest[:, None] / 127})


def mlx(rng, bits=4, rows=6, columns=64, width=32):
    codes, scale = rng.integers(0, 1 << bits, (rows, columns)), scales(rng, rows, columns // width)
    bias = -scales(rng, *scale.shape)
    tensors = {"a.weight": words(codes, bits).view(np.uint32), "a.scales": scale, "a.biases": bias}
    weight = codes * scale.repeat(width, 1).astype(float) + bias.repeat(width, 1)
    config = {"quantization": {"bits": 8, "group_size": 64, "a": {"bits": bits, "group_size": width}}}
    return Quantized(tensors, config, {"a.weight": np.float32(weight)})
