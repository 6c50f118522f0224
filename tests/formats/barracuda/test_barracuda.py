import runpy
import struct

import numpy as np
import pytest

import tensorio
from tensorio.formats import barracuda
from tensorio.formats.barracuda import Layer
from tensorio.schemas import barracuda as schema
from tests.support import ROOT, contents, corpus_cases, corpus_path

KERNEL, BIAS = np.arange(6, dtype=np.float32).reshape(3, 2), np.array([0.5, -1], np.float32)


def dense(**options):
    layers = [Layer("d", "Dense", ["x"], ["k", "b"]), Layer("c", "Concat", ["d", "d"], axis=3)]
    return barracuda.build(layers, {"k": KERNEL, "b": BIAS}, inputs={"x": [-1, 1, 1, 3]}, outputs=["c"], **options)


def data_of(model):
    return model.to_bytes()[model.files[0]]


def rebuilt(model, change):
    change(model.container)
    return schema.File.build(model.container)


@pytest.mark.parametrize("case", corpus_cases("barracuda"))
def test_the_graph_is_what_unity_loads(case):
    model, facts = tensorio.open(case["path"]), case["facts"]
    loaded = model.loaded_layers
    for key in ("version", "inputs", "outputs", "layers"):
        assert model.metadata[key] == facts[key]
    assert (len(model.layers), len(loaded)) == (facts["layers"], facts["layers_patched"])
    assert len(model.metadata["memories"]) == len(facts["memories"])
    assert (model.container.weights_start, len(model.container.weights)) == (
        facts["weights_offset"],
        facts["weights_bytes"],
    )
    assert (model.container.trailer is None) == (facts["trailer"] is None)
    if facts["trailer"]:
        assert model.metadata["producer_name"] == facts["trailer"]["producer_name"]
        assert [list(item) for item in model.metadata["metadata"].items()] == (facts["trailer"].get("metadata") or [])
    if "patched" in facts:
        assert [[layer.name, layer.type] for layer in loaded] == facts["patched"]
    if "patched_detail" in facts:
        detail = [[layer.activation, layer.axis, list(layer.inputs)] for layer in loaded]
        assert detail == facts["patched_detail"]


def test_building_gives_the_bytes_of_unitys_own_writer():
    path = corpus_path("barracuda/v20-3dball-resaved/model.nn")
    old = tensorio.open(corpus_path("barracuda/mlagents-3dball/3DBallLearning.nn"))
    inputs = {item["name"]: item["shape"] for item in tensorio.open(path).metadata["inputs"]}
    new = barracuda.build(old.loaded_layers, old, inputs=inputs, outputs=old.metadata["outputs"])
    assert data_of(new) == path.read_bytes()


def test_the_sample_is_what_its_script_builds():
    model = runpy.run_path(ROOT / "samples/make_tiny.py")["tiny"]()
    assert data_of(model) == (ROOT / "samples/tiny.nn").read_bytes()


def test_strings_count_utf16_units():
    assert schema.String.build("層😀") == bytes.fromhex("03000000 e5b1a4 f09f9880")
    assert schema.String.parse(bytes.fromhex("03000000 e5b1a4 f09f9880 41")) == "層😀"
    assert schema.String.build(schema.String.parse(b"\2\0\0\0\xffa!")) == b"\2\0\0\0\xffa"
    with pytest.raises(tensorio.FormatError, match="inside a character"):
        tensorio.compile(schema.String).parse(bytes.fromhex("01000000 f09f9880"))


def test_a_signalling_nan_keeps_its_bits():
    assert schema.Float.build(schema.Float.parse(bytes.fromhex("0100807f"))) == bytes.fromhex("0100807f")


@pytest.mark.parametrize(("magic", "version"), [(275, 20), (276, None), (-235, None), (15, None), (21, None)])
def test_the_version_is_a_remainder_by_255(magic, version):
    data = struct.pack("<q", magic) + data_of(dense())[8:]
    if version is None:
        with pytest.raises(tensorio.FormatError, match="not a version"):
            tensorio.open({"m.nn": data})
    else:
        model = tensorio.open({"m.nn": data})
        assert (model.metadata["version"], data_of(model)) == (version, data)


@pytest.mark.parametrize("version", schema.VERSIONS)
def test_halving_and_widening(version):
    model = dense(version=version)
    halved = tensorio.open(model.to_bytes(dtype="float16"))
    assert (halved.metadata["version"], halved.container.weight_type, halved.container.weights_start % 16) == (20, 1, 0)
    assert contents(halved) == {name: contents({"": model[name].astype(np.float16)})[""] for name in model}
    assert halved.loaded_layers == model.loaded_layers
    assert halved.layers[1].axis == (7 if version == 16 else 3)
    assert contents(tensorio.open(halved.to_bytes(dtype="float32"))) == contents(model)
    assert model.to_bytes(dtype="float32") == model.to_bytes()


def test_halving_refuses_overflow_and_other_dtypes():
    model = dense()
    model["b"] = np.full(model["b"].shape, 1e5)
    with pytest.raises(tensorio.CastError, match="'b'"):
        model.to_bytes(dtype="float16")
    with pytest.raises(tensorio.Error, match="float32 or float16"):
        model.to_bytes(dtype="int8")


@pytest.mark.parametrize("change", [lambda data: data + b"junk", lambda data: data[:-3], lambda data: data[:-4]])
def test_bytes_that_are_no_trailer_are_refused_or_kept(change):
    data = change(data_of(dense()))
    with pytest.raises(tensorio.FormatError) as caught:
        tensorio.open(data)
    assert caught.value.kind == ("surplus-bytes" if data.endswith(b"junk") else "truncated")
    lenient = tensorio.open(data, strict=False)
    assert (contents(lenient), data_of(lenient)) == (contents(dense()), data)


@pytest.mark.parametrize(("field", "value"), [("offset", 7), ("offset", -1), ("shape", [1, 1, 1, 3])])
def test_a_dataset_that_does_not_fit_is_named(field, value):
    data = rebuilt(dense(), lambda file: file.layers[0].datasets[1].update({field: value}))
    with pytest.raises(tensorio.FormatError, match="tensor 'b'") as caught:
        tensorio.open(data)
    assert caught.value.field.startswith("layers[0].datasets[1].")
    assert data.index(b"\1\0\0\0b") < caught.value.offset < dense().container.weights_start


def test_editing_one_of_two_overlapping_datasets_leaves_the_other():
    model = tensorio.open(rebuilt(dense(), lambda file: file.layers[0].datasets[1].update({"offset": 0})))
    model["b"] = np.full(model["b"].shape, 9)
    saved = tensorio.open(model.to_bytes())
    assert (saved["k"].ravel().tolist(), saved["b"].ravel().tolist()) == (KERNEL.ravel().tolist(), [9, 9])


def test_repeated_names_are_numbered_and_saved_as_they_were():
    data = rebuilt(dense(), lambda file: file.layers[0].datasets[1].update({"name": "k"}))
    model = tensorio.open(data)
    assert (list(model), model.layers[0].tensors, data_of(model)) == (["k", "k#2"], ("k", "k#2"), data)


def test_rank_and_count_limits():
    with pytest.raises(tensorio.FormatError, match="outside the limits 0 to 64"):
        tensorio.compile(schema.Shape).parse(struct.pack("<66i", 65, *[1] * 65))
    with pytest.raises(tensorio.FormatError, match="outside the limits 0 to 16,777,216"):
        tensorio.compile(schema.Integers).parse(struct.pack("<i", (1 << 24) + 1))


def test_build_refuses_what_unity_would_misread():
    layers = [Layer("d", "Dense", ["x"], ["k"])]
    for tensors, message in [
        ({}, "was not given"),
        ({"k": KERNEL, "b": BIAS}, "no layer"),
        ({"k": np.ones(0)}, "shape"),
    ]:
        with pytest.raises(tensorio.Error, match=message):
            barracuda.build(layers, tensors, inputs={}, outputs=[])
    with pytest.raises(tensorio.Error, match="20 for float16"):
        dense(dtype="float16", version=16)
    with pytest.raises(tensorio.Error, match="type"):
        barracuda.build([Layer("d", "Dence")], {}, inputs={}, outputs=[])


@pytest.mark.parametrize("dtype", [None, "float16", ">f2"])
@pytest.mark.parametrize("change", [list.reverse, lambda layers: layers.pop(0), lambda layers: layers.pop()])
def test_weights_stay_with_their_layers_when_the_graph_is_edited(change, dtype):
    values = {"a": np.full(2, 1), "b": np.full(2, 2), "c": np.full(2, 3)}
    model = barracuda.build([Layer(key, "Load", tensors=[key]) for key in values], values, inputs={}, outputs=[])
    change(model.container["layers"])
    assert all(layer.tensors == (layer.name,) for layer in model.layers)
    saved = tensorio.load(model.to_bytes(dtype=dtype))
    assert list(saved) == [layer.name for layer in model.layers]
    assert all((saved[key] == values[key]).all() for key in saved)


def test_a_layer_copied_in_the_container_gets_the_same_weights():
    model = dense()
    layers = model.container["layers"]
    layers.append({**layers[0], "name": "copy", "datasets": [dict(dataset) for dataset in layers[0]["datasets"]]})
    assert tensorio.load(model.to_bytes())["k#2"].ravel().tolist() == KERNEL.ravel().tolist()


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_weights_can_be_added_through_the_container(dtype):
    model = dense()
    file = model.container
    file["layers"][1]["datasets"].append({"name": "new", "shape": [1], "offset": 8, "item_size": 4, "length": 1})
    with pytest.raises(tensorio.Error, match="outside the weights"):
        model.to_bytes(dtype=dtype)
    file["weights"] = bytes(file["weights"]) + struct.pack("<f", 7)
    assert tensorio.load(model.to_bytes(dtype=dtype))["new"].tolist() == [7]


def test_a_3d_kernel_is_stored_as_unity_indexes_it():
    layers = [Layer("c", "Conv3D", ["x"], ["k", "b"]), Layer("volume", "Load", tensors=["v"])]
    kernel = np.arange(720).reshape(2, 3, 4, 5, 6)
    model = barracuda.build(layers, {"k": kernel, "b": np.ones(6), "v": kernel}, inputs={}, outputs=[])
    assert (model["k"].shape, model["v"].shape) == ((1, 2, 3, 1, 1, 4, 5, 6), (1, 1, 2, 1, 3, 4, 5, 6))
    assert (tensorio.load(model.to_bytes(), layout="torch")["k"] == kernel.transpose(4, 3, 0, 1, 2)).all()


def test_a_header_alone_has_the_trailer(tmp_path):
    model = barracuda.build(
        [Layer("w", "Load", tensors=["w"])], {"w": np.ones(50000)}, inputs={}, outputs=[], metadata={"k": "v"}
    )
    model.save(path := tmp_path / "m.nn")
    assert tensorio.open(path, header_only=True).metadata["metadata"] == {"k": "v"}
    assert "metadata" not in tensorio.open(data_of(model)[:1000], header_only=True).metadata


def gathering(indices, table=(4097.0,), between=(), **options):
    layers = [Layer("constants", "Load", tensors=["indices", "table"]), *between]
    layers.append(Layer("pick", "Gather", ["table", between[-1].name if between else "indices"]))
    return barracuda.build(layers, {"indices": indices, "table": table}, inputs={}, outputs=["pick"], **options)


@pytest.mark.parametrize("between", [(), [Layer("r", "Reshape", ["indices"]), Layer("a", "Add", ["x", "r"])]])
def test_float16_never_rounds_an_index(between):
    words = "'indices' holds integers for the Gather layer 'pick', and 2049 would become 2048"
    with pytest.raises(tensorio.CastError, match=words):
        gathering([1, 2049], between=between).to_bytes(dtype="float16")
    with pytest.raises(tensorio.CastError, match=words):
        gathering([1, 2049], between=between, dtype="float16")
    assert words in tensorio.check(gathering([1, 2049], between=between), float16=True).findings[0].message
    halved = tensorio.open(gathering([1, 2048], between=between).to_bytes(dtype="float16"))
    assert (halved["indices"].ravel().tolist(), halved["table"].item()) == ([1, 2048], 4096)
    with pytest.raises(tensorio.CastError, match=words):
        halved["indices"] = np.reshape([1, 2049], halved["indices"].shape)


def test_constants_are_weights_of_the_layers_that_read_them():
    binding = gathering([0]).binding
    (operator,) = binding.format.operators(binding.parsed)
    assert operator[:5] == ("pick", "Gather", [], ["pick"], ["table", "indices"])
    assert binding.format.constants(binding.parsed) == {"indices"}


def test_precisions_cannot_be_mixed():
    with pytest.raises(tensorio.Error, match="'b' cannot keep its precision"):
        dense().to_bytes(dtype="float16", keep=["b"])
