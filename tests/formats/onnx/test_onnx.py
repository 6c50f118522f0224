"""Reading ONNX: values, names and metadata, and how little of a file it takes."""

import io
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given

import tensorio
from tensorio import fuzz
from tensorio.schemas import onnx as schema
from tests.support import contents, corpus_cases, digest, exactly, write_files
from tests.support.onnx_models import from_array, helper, model_of, network, onnx, saved, session, to_array, weights


def reference_arrays(message, folder):
    """Every tensor under a message as the reference reads it, found by reflection."""
    if isinstance(message, onnx.TensorProto):
        array = to_array(message, str(folder))
        yield (
            np.array([s.encode() for s in array.flat], object).reshape(array.shape) if array.dtype == object else array
        )
    elif isinstance(message, onnx.SparseTensorProto):
        (values,) = reference_arrays(message.values, folder)
        dense = np.full(message.dims, b"" if values.dtype == object else 0, values.dtype)
        for places in reference_arrays(message.indices, folder) if values.size else ():
            dense[tuple(places.T) if places.ndim == 2 else np.unravel_index(places, dense.shape)] = values
        yield dense
    else:
        for field, held in message.ListFields():
            for inner in (held if field.is_repeated else [held]) if field.message_type else ():
                yield from reference_arrays(inner, folder)


@given(fuzz.models("onnx"))
def test_the_reference_accepts_generated_models_and_reads_the_same_values(example):
    with tempfile.TemporaryDirectory() as folder:
        path = write_files(Path(folder), example.files)
        onnx.checker.check_model(path)
        arrays = reference_arrays(onnx.load(path, load_external_data=False), folder)
        assert list(map(exactly, arrays)) == list(contents(example.tensors).values())


@pytest.mark.parametrize("case", corpus_cases("onnx"))
def test_the_corpus(case):
    facts = case["facts"]
    with tensorio.open(case["path"]) as model:
        found = Counter(digest(model[name]) for name in model if model.tensors[name].dtype != object)
        expected = case["tensors"] + [sparse["dense"] for sparse in facts.get("sparse") or []]
        assert found == Counter(tensor["sha256"] for tensor in expected if tensor["dtype"] != "bytes")
        assert sorted(model.locations) == sorted(facts["external_files"])
        for key in "ir_version", "producer_name", "producer_version", "graph_name":
            assert model.metadata[key] == facts[key]
        assert model.metadata["opsets"] == {domain or "ai.onnx": version for domain, version in facts["opset_import"]}
        assert [output["name"] for output in model.metadata["outputs"]] == [o["name"] for o in facts["outputs"]]
        assert {finding.kind for finding in tensorio.check(model).findings} <= {"non-finite"}


def test_names_metadata_and_views(tmp_path):
    proto = network()
    helper.set_model_props(proto, {"author": "someone"})
    proto.graph.node.append(helper.make_node("ConstantOfShape", ["shape"], ["filled"], value=from_array(weights(1))))
    model = tensorio.open(saved(proto, tmp_path / "m.onnx"))
    assert list(model) == ["constant", "inner", "filled.value", "raw", "typed", "shape", "yes"]
    assert [name for name, tensor in model.tensors.items() if not tensor.is_view] == ["shape"]
    assert model["shape"].tolist() == [-1, 8]
    assert model.metadata["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["batch", 32]}]
    assert model.metadata["outputs"] == [{"name": "y", "dtype": "float32", "shape": [4, 8]}]
    assert (model.metadata["opsets"], model.metadata["properties"]) == ({"ai.onnx": 18}, {"author": "someone"})


def test_reading_imports_neither_onnx_nor_protobuf(tmp_path):
    code = "import sys, tensorio; tensorio.load(sys.argv[1]); print({'onnx', 'google', 'ml_dtypes'} & set(sys.modules))"
    path = saved(network(), tmp_path / "m.onnx")
    assert subprocess.check_output([sys.executable, "-c", code, path], text=True).strip() == "set()"


class Counting(io.RawIOBase):
    """A seekable file object that counts the bytes it gives."""

    def __init__(self, data):
        self.inner, self.given = io.BytesIO(data), 0
        self.seek, self.tell = self.inner.seek, self.inner.tell

    def seekable(self):
        return True

    def readinto(self, memory):
        self.given += (count := self.inner.readinto(memory))
        return count


@pytest.mark.parametrize("place", ["initializer", "typed", "constant", "subgraph"])
def test_opening_skips_inline_weights(place):
    arrays = {f"w{n}": weights(128, 128 + n, seed=n) for n in range(60)}
    tensors = [from_array(array, name) for name, array in arrays.items()]
    if place == "typed":
        tensors = [
            onnx.TensorProto(name=n, data_type=1, dims=a.shape, float_data=a.ravel().tolist())
            for n, a in arrays.items()
        ]
    proto = model_of(initializers=tensors)
    if place == "constant":
        proto = model_of([helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in tensors])
    if place == "subgraph":
        proto = model_of([helper.make_node("Loop", [], ["y"], body=proto.graph)])
    file = Counting(data := proto.SerializeToString())
    model = tensorio.open(file)
    assert (list(model.tensors), model.metadata["opsets"]) == (list(arrays), {"ai.onnx": 18})
    assert file.given < len(data) // 50
    assert contents(model) == contents(arrays)


def test_a_large_graph_is_read_and_edited_through_windows(tmp_path):
    """Every kind of field lies across the edge of some window, and some are larger than one."""
    nodes = [
        helper.make_node(
            "Constant", [], [f"c{n}" + "x" * (n % 200)], value=from_array(np.arange(n % 9)), doc_string="d"
        )
        for n in range(3000)
    ]
    proto = model_of(
        nodes, [from_array(weights(3), "n" * 200_000), helper.make_tensor("s", 8, [2], [b"a" * 70_000, b"b"])]
    )
    group = b"\xa3\x06" + b"\x08\x01" * 40_000 + b"\xa4\x06"  # field 100, which only its end marker measures
    path = tmp_path / "m.onnx"
    path.write_bytes(group + proto.SerializeToString())
    with tensorio.open(path) as model:
        assert list(model) == [node.output[0] for node in nodes] + ["n" * 200_000, "s"]
        assert list(map(exactly, model.values())) == list(map(exactly, reference_arrays(proto, tmp_path)))
        assert model.container.graph.initializer[1].string_data[0] == b"a" * 70_000
        model.container.graph.node[2500].name = proto.graph.node[2500].name = "renamed"
        assert model.to_bytes() == {"m.onnx": group + proto.SerializeToString()}


@pytest.mark.parametrize("typed", [False, True])
def test_tensors_of_one_size_keep_their_own_names_shapes_and_types(typed):
    forms = [((2, 3), "f"), ((3, 2), "f"), ((2, 3), "i"), ((2, 3), "f"), ((6,), "f")] * 400
    names = [f"{n:04}" + "__" * (len(shape) == 1) for n, (shape, _) in enumerate(forms)]
    arrays = {
        name: np.full(shape, n % 100, dtype) for n, (name, (shape, dtype)) in enumerate(zip(names, forms, strict=True))
    }
    tensors = [from_array(array, name) for name, array in arrays.items()]
    if typed:
        tensors = [helper.make_tensor(t.name, t.data_type, t.dims, arrays[t.name].ravel()) for t in tensors]
    assert contents(tensorio.open(model_of(initializers=tensors).SerializeToString())) == contents(arrays)


def members_of(message):
    for field, held in message.ListFields():
        yield message.DESCRIPTOR.full_name.removeprefix("onnx."), field.name
        for inner in (held if field.is_repeated else [held]) if field.message_type else ():
            yield from members_of(inner)


def test_every_declared_member_is_generated():
    entries = (fuzz.example("onnx", seed, unusual=seed % 4 == 0).files["model.onnx"] for seed in range(200))
    found = {member for entry in entries for member in members_of(onnx.load_from_string(entry))}
    assert found >= {(record.title, member.name) for record in schema.File.record_types() for member in record.members}


@pytest.mark.parametrize("subset", [{}, {"large": True}, {"dtype": ["float16"], "ascii": True}])
def test_onnxruntime_runs_the_runnable_models(tmp_path, subset):
    for seed in range(5 if subset else 100):
        example = fuzz.example("onnx", seed, runnable=True, **subset)
        loaded = session(write_files(tmp_path / str(seed), example.files))
        rows = np.ones((2, loaded.get_inputs()[0].shape[1]), np.float32)
        assert loaded.run(None, {"x": rows})[0].shape == rows.shape
        assert not [finding for finding in tensorio.check(example.files).findings if finding.kind == "runtime-rule"]
        if "dtype" in subset:
            assert {array.dtype.name for array in example.tensors.values()} <= {"float16"}
            assert "".join([*example.files, *example.tensors]).isascii()


@pytest.mark.parametrize("count", [65, 66, 40_000])
def test_long_lists_with_a_field_for_each_value(count, tmp_path):
    lists = {
        "floats": [index / 4 for index in range(count)],
        "ints": [(-3) ** (index % 39) for index in range(count)],
        "strings": [b"\n" * (index % 131) for index in range(count)],
    }
    words = onnx.numpy_helper.from_array(np.array(lists["strings"], object), "words")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Trees", [], ["y"], **lists)], "g", [], [], [words])
    onnx.save(reference := onnx.helper.make_model(graph), path := tmp_path / "m.onnx")
    with tensorio.open(path) as model:
        floats, ints, strings = model.container.graph.node[0].attribute
        assert [floats.floats, ints.ints, list(map(bytes, strings.strings))] == list(lists.values())
        assert model["words"].tolist() == lists["strings"]
        ints.ints[-1] = reference.graph.node[0].attribute[1].ints[-1] = 7
        assert model.to_bytes() == {"m.onnx": reference.SerializeToString()}
