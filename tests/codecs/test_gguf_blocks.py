"""ggml's block types, against gguf-py and against ggml's definitions."""

import struct
import sys

import numpy as np
import pytest

import tensorio
from tensorio.codecs.ggml_kernels import KERNELS
from tensorio.schemas import gguf as schema
from tensorio.tensor import Tensor
from tests.formats.gguf.support import gguf, handmade, written
from tests.support import exactly

Type = gguf.GGMLQuantizationType
NOT_IN_GGUF_PY = ("Q1_0", "Q2_0", "Q8_1", "Q8_K")
GRIDS = [type.name for type in Type if type.name.startswith(("IQ1", "IQ2", "IQ3"))]
COMPARABLE = [type.name for type in Type if gguf.GGML_QUANT_SIZES[type][0] > 1]
COMPARABLE = [name for name in COMPARABLE if name not in (*GRIDS, *NOT_IN_GGUF_PY)]


def random_blocks(name, rows, width=2):
    return np.random.default_rng(1).integers(0, 256, (rows, width * gguf.GGML_QUANT_SIZES[Type[name]][1]), np.uint8)


def dequantized(blocks, name):
    with np.errstate(all="ignore"):
        return gguf.dequantize(blocks, Type[name])


def bits(array):
    """Which of two NaN operands a result takes after depends on the processor, so all NaNs count as one."""
    return exactly(np.where(np.isnan(array), np.float32("nan"), array))


def test_ids_and_sizes_are_the_reference_s():
    theirs = {type.name: (type.value, *gguf.GGML_QUANT_SIZES[type]) for type in Type}
    theirs |= {"Q8_1": (9, 32, 36), "Q2_0": (42, 64, 18)}  # as in ggml-common.h; gguf-py has 40 bytes, and no Q2_0
    assert {name: (type.code, type.values, type.size) for name, type in schema.TYPES.items()} == theirs
    assert set(KERNELS) == {*COMPARABLE, *NOT_IN_GGUF_PY}


@pytest.mark.parametrize("rows", [1, 5000])
@pytest.mark.parametrize("name", COMPARABLE)
def test_any_bytes_give_the_bits_that_gguf_py_gives(tmp_path, name, rows):
    blocks = random_blocks(name, rows, 1)
    path = written(tmp_path / "m.gguf", {"w": (blocks, Type[name])})
    model, expected = tensorio.open(path), bits(dequantized(blocks, name))
    assert (model.tensors["w"].encoding, model.tensors["w"].is_view) == (name, False)
    assert bits(model["w"]) == expected
    assert bits(tensorio.load(path)["w"]) == expected


@pytest.mark.parametrize(
    ("code", "block", "expected"),
    [
        (41, struct.pack("<e16B", 0.5, 0b101, *[0] * 14, 0x80), [0.5, -0.5, 0.5] + [-0.5] * 124 + [0.5]),
        (42, struct.pack("<e16B", 0.5, 0b11100100, *[0x55] * 15), [-0.5, 0, 0.5, 1] + [0] * 60),
        (9, struct.pack("<2e32b", 0.5, 9, *range(-16, 16)), [q / 2 for q in range(-16, 16)]),
        (15, struct.pack("<f256b16h", 0.5, *range(-128, 128), *[7] * 16), [q / 2 for q in range(-128, 128)]),
    ],
    ids=NOT_IN_GGUF_PY,
)
def test_types_that_only_ggml_dequantizes(code, block, expected):
    assert tensorio.open(handmade(tensors=[("w", [len(expected)], code, 0)], data=block))["w"].tolist() == expected


@pytest.mark.parametrize("name", GRIDS)
def test_grid_types_are_decoded_through_the_extra(tmp_path, name):
    blocks = random_blocks(name, 600)
    path = written(tmp_path / "m.gguf", {"w": (blocks, Type[name])})
    assert bits(tensorio.open(path)["w"]) == bits(tensorio.load(path)["w"]) == bits(dequantized(blocks, name))


def stored(model, values):
    old = model.tensors["w"]
    return model.binding.format.store(Tensor.of("w", values), old, old.dtype)


@pytest.mark.parametrize("name", COMPARABLE)
def test_new_values_are_quantized_as_by_gguf_py_or_refused(tmp_path, name):
    model = tensorio.open(written(tmp_path / "m.gguf", {"w": (random_blocks(name, 3), Type[name])}))
    values = np.random.default_rng(0).standard_normal(model.tensors["w"].shape, np.float32)
    try:
        expected = gguf.quantize(values, Type[name])
    except NotImplementedError:
        with pytest.raises(tensorio.Error, match=f"only llama.cpp can quantize to {name}"):
            stored(model, values)
        return
    model.put(stored(model, values))
    assert model.to_bytes("m") == {"m": written(tmp_path / "new.gguf", {"w": (expected, Type[name])}).read_bytes()}


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_values_that_blocks_cannot_hold_are_refused(tmp_path, value):
    model = tensorio.open(written(tmp_path / "m.gguf", {"w": (random_blocks("Q8_0", 1), Type.Q8_0)}))
    with pytest.raises(tensorio.CastError, match="Q8_0 cannot hold"):
        stored(model, np.full((1, 64), value, np.float32))


def test_without_the_extra_grid_types_are_listed_and_copied(tmp_path, monkeypatch):
    name = "IQ3_S"
    monkeypatch.setitem(sys.modules, "gguf", None)
    blocks = random_blocks(name, 3)
    path = written(tmp_path / "m.gguf", {"w": (blocks, Type[name]), "b": np.ones(3, np.float32)})
    model = tensorio.open(path)
    assert (model.tensors["w"].shape, bytes(model.tensors["w"].raw)) == ((3, 512), blocks.tobytes())
    with pytest.raises(tensorio.Error, match=r"IQ3_S values needs .* pip install 'tensorio-formats\[gguf\]'"):
        model["w"]
    with pytest.raises(tensorio.Error, match="pip install"):
        tensorio.convert(path, tmp_path / "m.safetensors")
    assert not (tmp_path / "m.safetensors").exists()
    assert [note.kind for note in tensorio.check(path).notes] == ["not-decoded"]
    tensorio.convert(path, tmp_path / "half.gguf", "float16")
    copy = gguf.GGUFReader(tmp_path / "half.gguf").tensors
    assert [tensor.tensor_type.name for tensor in copy] == [name, "F16"]
    assert copy[0].data.tobytes() == blocks.tobytes()


def test_unknown_types_reach_to_the_next_tensor_or_the_end():
    data = bytes(range(100))
    file = handmade(tensors=[("a", [64], 99, 0), ("b", [8], 0, 32), ("c", [64], 4, 64)], data=data)
    model = tensorio.open(file)
    assert [bytes(tensor.raw) for tensor in model.tensors.values()] == [data[:32], data[32:64], data[64:]]
    with pytest.raises(tensorio.Error, match="type 99 values cannot be decoded"):
        model["a"]
    assert list(model.to_bytes().values()) == [file]
    del model["b"]
    kept = handmade(tensors=[("a", [64], 99, 0), ("c", [64], 4, 32)], data=data[:32] + data[64:] + bytes(28))
    assert list(model.to_bytes().values()) == [kept]
    with pytest.raises(tensorio.FormatError, match="only 0 bytes"):
        tensorio.open(file[:-36])


@pytest.mark.parametrize("name", ["Q4_0", "Q8_0", "Q4_K", "Q6_K", "BF16", "MXFP4"])
def test_big_endian_blocks_are_decoded_only_in_a_stated_order(tmp_path, monkeypatch, name):
    from gguf.scripts import gguf_convert_endian

    tensors = {"w": (blocks := random_blocks(name, 3), Type[name])}
    unswapped = written(tmp_path / "writer.gguf", tensors, endianess=gguf.GGUFEndian.BIG)
    swapped = written(tmp_path / "script.gguf", tensors)
    monkeypatch.setattr("builtins.input", lambda prompt: "YES")
    monkeypatch.setattr("sys.argv", ["convert", str(swapped), "big"])
    gguf_convert_endian.main()
    expected = bits(dequantized(blocks, name))
    for path, order in (unswapped, "little"), (swapped, "big"):
        model = tensorio.open(path, block_order=order)
        assert bits(model["w"].astype(np.float32)) == expected
        tensorio.save(tmp_path / "little.gguf", dict(model))
        assert bits(tensorio.load(tmp_path / "little.gguf")["w"].astype(np.float32)) == expected
        model = tensorio.open(path)
        if name == "MXFP4":  # which has no field of more than a byte
            assert bits(model["w"]) == expected
            continue
        with pytest.raises(tensorio.Error, match="block_order"):
            model["w"]
        with pytest.raises(tensorio.Error, match="block_order"):
            tensorio.convert(model, tmp_path / "m.safetensors")
        model["more"] = np.ones(2, np.float32)
        assert tensorio.open(model.to_bytes()).tensors["w"].raw == model.tensors["w"].raw


def test_bfloat16_goes_into_a_big_endian_file_only_in_a_stated_order(tmp_path):
    path = written(tmp_path / "m.gguf", {"w": np.array([1, -2], np.float32)}, endianess=gguf.GGUFEndian.BIG)
    with pytest.raises(tensorio.Error, match="block_order"):
        tensorio.open(path).to_bytes(dtype="bfloat16")
    saved = tensorio.open(path, block_order="big").to_bytes(dtype="bfloat16")
    assert bytes(tensorio.open(saved).tensors["w"].raw).hex() == "3f80c000"
