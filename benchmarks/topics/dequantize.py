"""Quantized checkpoints from the Hub.

Each peer decodes from memory, as its library does on a CPU. tensorio also reads the file.
"""

import json
import os

import torch

import tensorio
from benchmarks.harness import Case

SIDE = 4096


def saved(folder, tensors, method, **settings):
    (folder / method).mkdir()
    config = {"quantization_config": {"quant_method": method, **settings}}
    (folder / method / "config.json").write_text(json.dumps(config))
    tensorio.save(path := folder / method / "model.safetensors", tensors)
    return lambda: tensorio.load(path, dequantize=True)


def random(dtype, *shape):
    return torch.randint(0, 256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(dtype)


def gptq(folder):
    codes, zeros = random(torch.int32, SIDE // 8, SIDE), random(torch.int32, SIDE // 128, SIDE // 8)
    scales, groups = torch.rand(SIDE // 128, SIDE).half(), torch.arange(SIDE, dtype=torch.int32) // 128

    def shift_and_gather():
        shifts = torch.arange(0, 32, 4, dtype=torch.int32)
        points = ((zeros[:, :, None] >> shifts).to(torch.int8) + 1 & 15).reshape(scales.shape)
        numbers = ((codes[:, None] >> shifts[:, None]).to(torch.int8) & 15).reshape(SIDE, SIDE)
        return (scales[groups.long()] * (numbers - points[groups.long()])).T.contiguous().float()

    tensors = {"a.qweight": codes, "a.qzeros": zeros, "a.scales": scales, "a.g_idx": groups}
    return Case("GPTQ, 16M values", saved(folder, tensors, "gptq", bits=4), {"torch": shift_and_gather}, "4x")


def mxfp4(folder):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks, scales = random(torch.uint8, 4, 2880, 90, 16), torch.full((4, 2880, 90), 120, dtype=torch.uint8)
    peers = {"transformers": lambda: convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)}
    return Case("MXFP4, 33M values", saved(folder, {"a_blocks": blocks, "a_scales": scales}, "mxfp4"), peers, "4x")


def nf4(folder):
    os.environ["HF_HUB_OFFLINE"] = "1"
    from bitsandbytes import functional

    codes, state = functional.quantize_4bit(torch.randn(SIDE, SIDE), quant_type="nf4", compress_statistics=True)
    tensors = {"a.weight": codes} | {f"a.weight.{key}": value for key, value in state.as_dict(packed=True).items()}
    peers = {"bitsandbytes": lambda: functional.dequantize_4bit(codes, state)}
    return Case("NF4 with nested scales, 16M values", saved(folder, tensors, "bitsandbytes"), peers, "1x")


def cases(folder):
    for case in gptq, mxfp4, nf4:
        yield case(folder)
