"""Editing ONNX models and moving their weights, judged by the checker and by onnxruntime."""

import copy
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorio
from tensorio import fuzz
from tensorio.schemas import onnx as schema
from tests.support import contents, corpus_cases, exactly
from tests.support.onnx_models import external, model_of, network, onnx, output, saved, saved_apart, to_array, weights

LARGE = ["constant", "inner", "raw", "typed"]


@pytest.fixture
def inline(tmp_path):
    return saved(network(), tmp_path / "inline/m.onnx")


@pytest.fixture
def apart(tmp_path):
    return saved_apart(tmp_path / "apart/m.onnx", location="weights.bin")


@pytest.mark.parametrize(
    ("words", "files", "alignment", "outside"),
    [
        (["--external", "one"], 1, 1, LARGE[1:]),
        (["--external", "per-tensor"], 4, 1, LARGE),
        (["--shard-size", "8KiB"], 2, 1, LARGE[1:]),
        (["--external", "one", "--alignment", "64KiB"], 1, 65536, LARGE),
    ],
)
def test_weights_move_out_and_back(cli, inline, tmp_path, words, files, alignment, outside):
    moved, back = tmp_path / "out/n.onnx", tmp_path / "back.onnx"
    assert cli("convert", inline, moved, *words).code == 0
    tensors = tensorio.open(moved).tensors
    assert [name for name, tensor in tensors.items() if tensor.file != "n.onnx"] == outside
    assert len(list(moved.parent.iterdir())) == 1 + files
    assert all(tensors[name].offset % alignment == 0 for name in outside)
    assert np.array_equal(to_array(onnx.load(moved).graph.initializer[1]), weights(32, 32, seed=3))
    assert cli("convert", moved, back, "--external", "inline").code == 0
    assert tensorio.open(back).files == ["back.onnx"]
    assert exactly(output(moved)) == exactly(output(back)) == exactly(output(inline))


def read_as_unity_does(path):
    """The main graph's initializers from one stream per file, and each Constant from the start of its file."""
    graph, positions, found = onnx.load(path, load_external_data=False).graph, {}, {}
    constants = {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    for name, tensor in ({tensor.name: tensor for tensor in graph.initializer} | constants).items():
        if stated := {entry.key: entry.value for entry in tensor.external_data}:
            start = 0 if name in constants else positions.get(stated["location"], 0)
            stop = positions[stated["location"]] = start + int(stated["length"])
            tensor.raw_data, tensor.data_location = (path.parent / stated["location"]).read_bytes()[start:stop], 0
        found[name] = to_array(tensor)
    return found


def odd_sized(with_constant):
    """Products with weights whose sizes are no multiple of any alignment."""
    make = onnx.helper
    stored = [onnx.numpy_helper.from_array(weights(33, 33, seed=seed), f"w{seed}") for seed in (2, 0, 1)]
    nodes = [make.make_node("MatMul", [f"x{n}", f"w{n}"], [f"x{n + 1}"]) for n in range(3)]
    if with_constant:
        nodes.insert(0, make.make_node("Constant", [], ["w1"], value=stored.pop()))
    first, last = (make.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 33]) for name in ("x0", "x3"))
    graph = make.make_graph(nodes, "g", [first], [last], stored)
    return make.make_model(graph, opset_imports=[make.make_opsetid("", 17)], ir_version=8)


@pytest.mark.parametrize("with_constant", [False, True])
@pytest.mark.parametrize(
    "options", [{"external": "one"}, {"external": "per-tensor"}, {"shard_size": 9000}, {"dtype": "float16"}], ids=str
)
def test_unity_reads_what_onnx_reads(tmp_path, options, with_constant):
    onnx.save(odd_sized(with_constant), source := tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    tensorio.convert(source, path := tmp_path / "out/m.onnx", **options)
    onnx.save(onnx.load(path), whole := tmp_path / "whole.onnx")
    assert contents(read_as_unity_does(path)) == contents(read_as_unity_does(whole))
    assert len(tensorio.open(path).files) > 1 and not tensorio.check(path).notes


@pytest.mark.parametrize(("with_constant", "alignment"), [(False, 4096), (True, 4)])
def test_check_notes_what_unity_misreads(tmp_path, with_constant, alignment):
    onnx.save(odd_sized(with_constant), source := tmp_path / "m.onnx")
    tensorio.convert(source, path := tmp_path / "out/m.onnx", alignment=alignment)
    right, misread = contents(read_as_unity_does(source)), contents(read_as_unity_does(path))
    report = tensorio.check(path)
    assert report.ok and [note.kind for note in report.notes] == ["unity-layout"]
    assert repr(next(name for name in right if misread[name] != right[name])) in report.notes[0].message


@pytest.mark.parametrize("name", LARGE)
@pytest.mark.parametrize("kind", ["inline", "apart"])
def test_an_edit_shows_in_the_output_and_touches_nothing_else(request, kind, name):
    path = request.getfixturevalue(kind)
    before, model = output(path), tensorio.open(path)
    files, tensor = model.to_bytes(), model.tensors[name]
    model[name] = doubled = model[name] * 2
    model.save(path)
    assert np.array_equal(output(path), before * 2)
    old = files[tensor.file]
    files[tensor.file] = old[: tensor.offset] + doubled.tobytes() + old[tensor.offset + tensor.nbytes :]
    assert {file.name: file.read_bytes() for file in path.parent.iterdir()} == files


def test_edits_keep_the_dtype(inline):
    model = tensorio.open(inline)
    model["shape"] = np.array([4, -1], np.int8)
    model.save(inline)
    assert output(inline).shape == (4, 8)


def test_a_new_name_gets_files_of_its_own(apart):
    before, model = output(apart), tensorio.open(apart)
    model["raw"] = -model["raw"]
    model.save(apart.with_name("n.onnx"))
    assert sorted(file.name for file in apart.parent.iterdir()) == ["m.onnx", "n.onnx", "n.onnx.data", "weights.bin"]
    assert exactly(output(apart)) == exactly(before) == exactly(-output(apart.with_name("n.onnx")))


@pytest.mark.parametrize("options", [{}, {"external": "one"}, {"external": "inline"}])
def test_changes_to_the_container_are_saved_along_with_edits(apart, tmp_path, options):
    before, model = output(apart), tensorio.open(apart)
    graph = model.container.graph
    graph.initializer[0].name = graph.node[1].input[1] = "renamed"
    graph.initializer.insert(
        0, {"name": "three", "data_type": 1, "dims": [32, 32], "raw_data": 3 * np.eye(32, dtype="f")}
    )
    graph.node.insert(0, {"op_type": "MatMul", "input": ["x", "three"], "output": ["tripled"]})
    graph.node[2].input[0] = "tripled"
    model.container.metadata_props.append({"key": "a", "value": "b"})
    model["raw"] = -model["raw"]
    untouched = schema.File.build(model.container)
    model.save(tmp_path / "n.onnx", **options)
    assert np.allclose(output(tmp_path / "n.onnx"), -3 * before, rtol=1e-3)
    assert tensorio.open(tmp_path / "n.onnx").metadata["properties"] == {"a": "b"}
    assert schema.File.build(model.container) == untouched


@pytest.mark.parametrize("options", [{}, {"external": "inline"}])
def test_a_new_container_is_saved(apart, tmp_path, options):
    model = tensorio.open(apart)
    model.container.producer_name = "a longer name than before"
    model.container = copy.deepcopy(model.container)
    model.save(path := tmp_path / "n.onnx", **options)
    assert (onnx.load(path).producer_name, exactly(output(path))) == (
        "a longer name than before",
        exactly(output(apart)),
    )


def test_metadata_describes_the_model_as_it_was_read(inline):
    model = tensorio.open(inline)
    model.container.metadata_props.append({"key": "a", "value": "b"})
    model.container.graph.input.clear()
    assert model.metadata == tensorio.open(inline).metadata


def test_an_edit_that_has_no_message_left_is_refused(inline):
    model = tensorio.open(inline)
    model["raw"] = -model["raw"]
    initializers = model.container.graph.initializer
    initializers[0] = copy.deepcopy(initializers[0])
    with pytest.raises(tensorio.Error, match="'raw' was assigned"):
        model.to_bytes()
    del model.container.graph
    with pytest.raises(tensorio.BuildError, match="no graph"):
        model.to_bytes()


@pytest.mark.parametrize("count", [0, 5, 70_001])
@pytest.mark.parametrize("code", [2, 3, 4, 5, 6, 7, 9, 10, 12, 13, 16, 17, 21, 22])
def test_an_edit_of_varints_gives_the_file_that_onnx_would_write(code, count):
    def file(values):
        tensor = onnx.helper.make_tensor("t", code, [count], values)
        assert not tensor.raw_data
        return model_of(initializers=[tensor]).SerializeToString()

    dtype, random = onnx.helper.tensor_dtype_to_np_dtype(code), np.random.default_rng(code)
    numbers = random.integers(-(2**63), 2**63, count) >> random.integers(0, 64, count)
    values = (numbers if "int" in dtype.name else numbers % 15 - 7).astype(dtype)
    model = tensorio.open(file(np.ones(count, dtype)))
    model["t"] = values
    assert model.to_bytes("m") == {"m": file(values)}


def test_a_bad_change_to_the_container_is_refused(inline):
    model = tensorio.open(inline)
    model.container.graph.initializer[0].dims = [5]
    with pytest.raises(tensorio.Error, match="'raw' has 4,096 bytes"):
        model.to_bytes()
    model.container.ir_version = "ten"
    for options in {}, {"external": "one"}:
        with pytest.raises(tensorio.BuildError, match="ir_version"):
            model.to_bytes(**options)


def test_tensors_that_share_bytes_are_edited_apart_and_compacted_together(tmp_path):
    tensors = [external("a", [4], location="w", offset=4), external("b", [4], location="w", offset=4)]
    path = saved(model_of(initializers=[*tensors, external("c", [1], location="w", offset=16)]), tmp_path / "m.onnx")
    (tmp_path / "w").write_bytes(np.arange(5, dtype="f").tobytes())
    model = tensorio.open(path)
    assert len(model.to_bytes(threshold=0, alignment=1)["m.onnx.data"]) == 20
    model["a"] = [9, 9, 9, 9]
    model.save(path)
    assert [to_array(tensor).tolist() for tensor in onnx.load(path).graph.initializer] == [[9] * 4, [1, 2, 3, 4], [4]]


def test_a_model_that_is_its_own_external_file(tmp_path):
    model = tensorio.open(saved(model_of(initializers=[external("t", [], location="m.onnx")]), tmp_path / "m.onnx"))
    model["t"] = 5
    assert tensorio.load(model.to_bytes())["t"] == 5


@settings(max_examples=settings().max_examples // 2)
@given(fuzz.models("onnx"), st.sampled_from([None, "inline", "one", "per-tensor"]))
def test_every_kind_of_tensor_can_be_edited_and_moved(example, layout):
    model = tensorio.open(example.files)
    for options in {"external": layout, "threshold": None if layout in (None, "inline") else 0}, {}:
        expected = contents(model)
        with tempfile.TemporaryDirectory() as folder:
            model.save(Path(folder, "n.onnx"), **options)
            onnx.checker.check_model(Path(folder, "n.onnx"))
            assert contents(tensorio.open(folder)) == expected
        for name, array in example.tensors.items():
            model[name] = rolled = np.roll(array, 1) if array.ndim else array
            assert exactly(model[name]) == exactly(rolled)


def test_a_sparse_tensor_can_gain_and_lose_values():
    sparse = onnx.SparseTensorProto(dims=[2, 2], values={"name": "s", "data_type": 1, "dims": [0]})
    files = {"m.onnx": model_of(sparse_initializer=[sparse]).SerializeToString()}
    for values in np.float32([[0, 1], [-0.0, 3]]), np.zeros((2, 2), "f"):
        model = tensorio.open(files)
        model["s"] = values
        files = model.to_bytes()
        onnx.checker.check_model(files["m.onnx"])
        assert exactly(tensorio.load(files)["s"]) == exactly(values)


@pytest.mark.parametrize("case", corpus_cases("onnx"))
def test_the_corpus_moves_out_and_back(case):
    model = tensorio.open(case["path"])
    moved = tensorio.open(model.to_bytes(external="one", threshold=16))
    (back,) = moved.to_bytes(external="inline").values()
    assert contents(moved) == contents(tensorio.open(back, format="onnx")) == contents(model)
    if case["facts"]["onnx_checker_accepts"]:
        onnx.checker.check_model(back)


def test_a_model_that_would_pass_the_limit_of_protobuf_is_not_made_inline(tmp_path):
    def inlined(size):
        tensor = external("t", [size], location="w")
        tensor.data_type = onnx.TensorProto.UINT8
        return tensorio.open(saved(model_of(initializers=[tensor]), tmp_path / "m.onnx")).render(external="inline")

    with open(tmp_path / "w", "wb") as file:
        file.truncate(2**31)
    room = onnx.checker.MAXIMUM_PROTOBUF - (len(inlined(2**30)["m.onnx"]) - 2**30)
    assert list(map(len, inlined(room).values())) == [onnx.checker.MAXIMUM_PROTOBUF]
    with pytest.raises(tensorio.Error, match="limit of 2,147,483,647 bytes with its weights inline"):
        inlined(room + 1)


@pytest.mark.parametrize(
    "options",
    [
        {"external": "two"},
        {"external": False},
        {"external": "inline", "shard_size": 9},
        {"shard_size": "1MB"},
        {"threshold": "0"},
        {"alignment": 1.5},
        {"alignment": 0},
        {"alignment": 2**30 + 1},
    ],
)
def test_bad_options_are_refused(inline, options):
    with pytest.raises(tensorio.Error, match="must be"):
        tensorio.open(inline).to_bytes(**options)
