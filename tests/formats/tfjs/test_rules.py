"""`check` agrees with TensorFlow.js, which loads what `repair` writes and computes the same with it."""

import copy
import json

import numpy as np
import pytest

import tensorio
from tests.formats.tfjs.support import RAMP, array_of, arrays, entry, files_of, layer, sent
from tests.support import contents, corpus_cases, write_files


def faults(source):
    return [finding for finding in tensorio.check(source).findings if finding.kind != "non-finite"]


def repaired(path):
    assert all("`tensorio repair` can fix this" in finding.message for finding in faults(path))
    out = path.parent / "repaired" / path.name
    assert tensorio.repair(path, out)
    return out


# Shards


def two_groups(first, second):
    """Tensors of so many values each, in two groups of one shard."""
    values = {f"t{number}": RAMP[1 : size + 1] for number, size in enumerate([*first, *second])}
    names = list(values)
    groups = {"a.bin": names[: len(first)], "b.bin": names[len(first) :]}
    manifest = [{"paths": [file], "weights": [entry(n, values[n].shape) for n in ns]} for file, ns in groups.items()]
    shards = {file: b"".join(values[name].tobytes() for name in listed) for file, listed in groups.items()}
    return {"model.json": json.dumps({"weightsManifest": manifest}).encode(), **shards}, values


def test_a_long_last_shard_is_a_finding_exactly_if_it_is_misread(node, tmp_path):
    made = [two_groups(*sizes) for sizes in [([4], [4, 4]), ([4], [3, 9]), ([4], [40]), ([], [1]), ([8], [4, 4])]]
    paths = [write_files(tmp_path / str(number), files) for number, (files, _) in enumerate(made)]
    read = [contents(arrays(result)) for result in node(*[("decode", path) for path in paths])]
    sound = [theirs == contents(values) for theirs, (_, values) in zip(read, made, strict=True)]
    assert sound == [not faults(path) for path in paths] == [False, True, True, False, True]
    results = node(("decode", repaired(paths[0])), ("decode", repaired(paths[3])))
    assert [contents(arrays(result)) for result in results] == [contents(made[0][1]), contents(made[3][1])]


def test_quantizing_the_first_of_two_groups_leaves_the_second_readable(node, tmp_path):
    path = write_files(tmp_path, two_groups([40], [20, 20])[0])
    tensorio.convert(path, out := tmp_path / "out/model.json", quantize={"t0": "uint8"})
    assert contents(arrays(*node(("decode", out)))) == contents(tensorio.load(out))


def test_weights_that_were_written_four_times_over(node, tmp_path):
    path = write_files(tmp_path, files := files_of([entry(shape=[60])], {"w.bin": RAMP.tobytes() * 4}))
    report, model = tensorio.check(path), tensorio.open(path)
    assert (report.ok, "4 times over" in report.notes[0].message, model.to_bytes()) == (True, True, files)
    assert contents(model) == contents(arrays(*node(("decode", path))))
    assert list(tensorio.open(repaired(path)).to_bytes().values())[1:] == [RAMP.tobytes()]
    model["w"] = RAMP + 1
    assert model.to_bytes()["w.bin"] == (RAMP + 1).tobytes()


def test_copies_that_differ_within_are_a_fault(tmp_path):
    copies = np.tile(np.arange(1000, dtype=np.float32), (2, 1))
    copies[1, 500] = 0
    path = write_files(tmp_path, files_of([entry(shape=[1000])], {"w.bin": copies.tobytes()}))
    assert "copies differ" in faults(path)[0].message
    with pytest.raises(tensorio.Error):
        tensorio.repair(path, tmp_path / "out.json")


def test_shards_that_are_listed_out_of_order(node, tmp_path):
    data = RAMP[:23].tobytes()
    shards = {f"group1-shard{number + 1}of12.bin": data[8 * number : 8 * number + 8] for number in range(12)}
    path = write_files(tmp_path, files_of([entry(shape=[23])], dict(sorted(shards.items()))))
    assert contents(arrays(*node(("decode", repaired(path))))) == contents({"w": RAMP[:23]})


def test_dtypes_that_it_refuses_but_whose_values_are_plain(node, tmp_path):
    values = {
        dtype: np.array([0, 1, 100], dtype) for dtype in ("uint8", "uint16", "int64", "float16", "float64", "int32")
    }
    entries = [entry(dtype, [3], dtype, **({"quantization": None} if dtype == "int32" else {})) for dtype in values]
    paths = [
        write_files(tmp_path / dtype, files_of([item], {"w.bin": values[dtype].tobytes()}))
        for dtype, item in zip(values, entries, strict=True)
    ]
    assert all("error" in result for result in node(*[("run", path) for path in paths]))
    for dtype, path, result in zip(values, paths, node(*[("decode", repaired(path)) for path in paths]), strict=True):
        assert arrays(result)[dtype].tolist() == tensorio.load(path, strict=False)[dtype].tolist() == [0, 1, 100]


@pytest.mark.parametrize("values", [np.int64([2**31, 0]), np.float64([0.1, 0])])
def test_values_that_32_bits_do_not_hold_are_not_repaired(tmp_path, values):
    path = write_files(tmp_path, files_of([entry(dtype=values.dtype.name)], {"w.bin": values.tobytes()}))
    with pytest.raises(tensorio.Error, match="'w'"):
        tensorio.repair(path, tmp_path / "out.json")


# Layers


def wired(stated, *inputs):
    nodes = [[[name, 0, 0, {}] for name in inputs]] if inputs else []
    return stated | {"name": stated["config"]["name"], "inbound_nodes": nodes}


WINDOW = {"kernel_size": [3, 3], "padding": "same"}
RECURRENT = {"return_sequences": True, "recurrent_initializer": "glorot_uniform"}
LAYERS = [
    wired(layer("InputLayer", "x", batch_input_shape=[None, 4, 4, 2])),
    wired(layer("Conv2D", "conv", filters=3, activation="swish", **WINDOW), "x"),
    wired(layer("BatchNormalization", "norm", axis=-1), "conv"),
    wired(layer("LeakyReLU", "leaky", alpha=0.1), "norm"),
    wired(layer("DepthwiseConv2D", "deep", use_bias=False, **WINDOW), "leaky"),
    wired(layer("Add", "add"), "deep", "conv"),
    wired(layer("SeparableConv2D", "apart", filters=2, **WINDOW), "add"),
    wired(layer("Conv2DTranspose", "up", filters=5, **WINDOW), "apart"),
    wired(layer("PReLU", "slope"), "up"),
    wired(layer("Reshape", "rows", target_shape=[16, 5]), "slope"),
    wired(layer("TimeDistributed", "each", layer=layer("Dense", "inner", units=3)), "rows"),
    wired(layer("Bidirectional", "both", layer=layer("LSTM", "lstm", units=2, **RECURRENT)), "each"),
    wired(layer("GRU", "gru", units=4, recurrent_initializer="glorot_uniform"), "both"),
    wired(layer("Dense", "out", units=2), "gru"),
]
NETWORK = layer("Model", "m", layers=LAYERS, input_layers=[["x", 0, 0]], output_layers=[["out", 0, 0]])
INPUT = sent(RAMP[:32].reshape(1, 4, 4, 2))


@pytest.fixture(scope="module")
def network(node, tmp_path_factory):
    """Writes variants of a model that TensorFlow.js saved. `change` gets the root, the layers and the entries."""
    first = tmp_path_factory.mktemp("network") / "model.json"
    node(("make", NETWORK, first))

    def variant(change=lambda root, layers, entries: None):
        root = json.loads(first.read_bytes())
        layers = {stated["name"]: stated for stated in root["modelTopology"]["config"]["layers"]}
        change(root, layers, {item["name"]: item for item in root["weightsManifest"][0]["weights"]})
        files = {"model.json": json.dumps(root).encode(), "weights.bin": first.with_name("weights.bin").read_bytes()}
        return write_files(tmp_path_factory.mktemp("variant"), files)

    return variant


def setting(name, **changes):
    return lambda root, layers, entries: layers[name]["config"].update(changes)


def weight(old, **changes):
    return lambda root, layers, entries: entries[old].update(changes)


REFUSED = {
    "'batch_shape'": setting("x", batch_input_shape=None, batch_shape=[None, 4, 4, 2]),
    "needs [3, 3, 7, 3]": setting("x", batch_input_shape=[None, 4, 4, 7]),
    "needs [4, 3]": setting("out", units=3),
    "needs [?, 15]": setting("gru", units=5),
    "no layer for the tensor 'out/bias'": setting("out", use_bias=False),
    "lacks the weight 'deep/bias'": setting("deep", use_bias=True),
    "reset_after": setting("gru", reset_after=True),
    "'full'": setting("conv", padding="full"),
    "data_format": setting("conv", data_format="NHWC"),
    "bias_initializer": setting("conv", bias_initializer={"class_name": "Zeros"}),
    "lacks its 'class_name'": lambda root, layers, entries: layers["leaky"].pop("class_name"),
    "'exponential'": setting("out", activation="exponential"),
    "'L2'": setting("conv", kernel_regularizer={"class_name": "L2", "config": {"l2": 0.1}}),
    "'LecunNormal'": setting("conv", kernel_initializer={"class_name": "LecunNormal", "config": {}}),
    "'m/out/kernel'": weight("out/kernel", name="m/out/kernel"),
    "'out/kernel:0'": weight("out/kernel", name="out/kernel:0"),
    "needs [4, 2]": weight("out/kernel", shape=[2, 4]),
    "needs float32": weight("out/bias", dtype="int32"),
    "'Lambda'": lambda root, layers, entries: layers["leaky"].update(class_name="Lambda"),
    "alpha": lambda root, layers, entries: layers["leaky"].update(class_name="ELU"),
    "'bicubic'": lambda root, layers, entries: layers["leaky"].update(
        class_name="UpSampling2D", config={"name": "leaky", "size": [1, 1], "interpolation": "bicubic"}
    ),
    "keras.ops": lambda root, layers, entries: layers["leaky"].update(
        class_name="Average", module="keras.src.ops.numpy"
    ),
    "the layer 'gone'": lambda root, layers, entries: root["modelTopology"]["config"].update(
        output_layers=[["gone", 0, 0]]
    ),
}
LOADED = [
    setting("out", activation=layer("LeakyReLU", "inside", alpha=0.2)),
    weight("gru/kernel", name="gru/gru_cell/kernel"),
    setting("out", activation="hard_sigmoid", dtype={"a": 1}),
]


def test_layers_models_have_a_finding_exactly_if_it_refuses_them(node, network):
    refused, loaded = [network(change) for change in REFUSED.values()], [network(), *map(network, LOADED)]
    results = node(*[("run", path) for path in refused + loaded])
    assert ["error" in result for result in results] == [True] * len(refused) + [False] * len(loaded)
    for words, path in zip(REFUSED, refused, strict=True):
        assert any(words in finding.message for finding in faults(path)), words
    assert [faults(path) for path in loaded] == [[]] * len(loaded)


def test_settings_that_it_ignores_are_findings(node, network):
    changes = [
        setting("deep", dilation_rate=[2, 2]),
        setting("up", dilation_rate=[2, 2]),
        setting("leaky", negative_slope=0.9),
    ]
    paths = [network(change) for change in changes]
    original, *changed = node(*[("run", path, INPUT) for path in [network(), *paths]])
    assert (changed, "output" in original) == ([original] * len(paths), True)
    assert [len(faults(path)) for path in paths] == [1] * len(paths)


def test_a_class_that_the_application_may_register_is_a_note(network):
    report = tensorio.check(network(lambda root, layers, entries: layers["out"].update(class_name="MyHead")))
    assert (report.ok, ["'MyHead'" in note.message for note in report.notes]) == (True, [True])


def as_keras_3(root, layers, entries):
    model = root["modelTopology"]["config"]
    model.update(input_layers=model["input_layers"][0], output_layers=model["output_layers"][0])
    for stated in layers.values():
        for node in copy.copy(stated["inbound_nodes"]):
            tensors = [{"class_name": "__keras_tensor__", "config": {"keras_history": given[:3]}} for given in node]
            stated["inbound_nodes"] = [{"args": [tensors] if len(node) > 1 else tensors, "kwargs": {"mask": None}}]
    layers["x"]["config"]["batch_shape"] = layers["x"]["config"].pop("batch_input_shape")
    layers["leaky"]["config"]["negative_slope"] = layers["leaky"]["config"].pop("alpha")
    layers["conv"]["config"].update(activation="silu", kernel_regularizer={"class_name": "L2", "config": {"l2": 0.1}})
    layers["out"]["config"]["kernel_initializer"] = {"class_name": "LecunNormal", "config": {}}
    layers["both"]["config"]["layer"]["config"]["name"] = "forward_lstm"
    for name, item in entries.items():
        name = (
            name.replace("deep/depthwise_", "deep/").replace("lstm/", "lstm/lstm_cell/").replace("each/", "each/inner/")
        )
        item["name"] = f"m/{name}"


def test_a_model_of_keras_3_is_repaired_and_computes_the_same(node, network):
    path = network(as_keras_3)
    original, refused, result = node(*[("run", entry, INPUT) for entry in (network(), path, repaired(path))])
    assert "error" in refused
    assert array_of(**original["output"]).any()
    assert result == original


# Graphs


def test_graph_models_have_a_finding_exactly_if_they_do_not_run(node, tmp_path):
    nodes = [
        {"name": "x", "op": "Placeholder"},
        {"name": "w", "op": "Const"},
        {"name": "y", "op": "Mul", "input": ["x", "w"]},
    ]
    variants = [
        ({"node": nodes, "versions": {}}, "w"),
        ({"node": nodes}, "w"),
        ({"node": nodes[1:], "versions": {}}, "w"),
        ({"node": nodes, "versions": {}}, "other"),
    ]
    paths = [
        write_files(tmp_path / str(number), files_of([entry(name)], {"w.bin": RAMP[:2].tobytes()}, modelTopology=graph))
        for number, (graph, name) in enumerate(variants)
    ]
    results = node(*[("run", path, sent(RAMP[:2])) for path in [*paths, repaired(paths[1])]])
    assert ["error" in result for result in results] == [False, True, True, True, False]
    assert [len(faults(path)) for path in paths] == [0, 1, 1, 1]


@pytest.mark.parametrize("case", corpus_cases("tfjs"))
def test_real_models_have_no_finding(case):
    assert not faults(case["path"])
