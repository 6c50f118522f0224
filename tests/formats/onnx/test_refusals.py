"""What is refused at opening, each fault made by the reference writer or by hand."""

import numpy as np
import pytest

import tensorio
from tensorio.schemas import onnx as schema
from tests.support.onnx_models import from_array, helper, model_of, network, onnx, weights


def opened(*initializers, **options):
    return tensorio.open(model_of(initializers=initializers).SerializeToString(), **options)


@pytest.mark.parametrize(("data", "cause"), [(b"", "is empty"), (b"\x08\x0a\x12\x01a", "has no graph")])
def test_a_model_needs_a_graph(data, cause):
    with pytest.raises(tensorio.FormatError, match=cause):
        tensorio.open({"model.onnx": data})


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"dims": [2], "raw_data": bytes(7)}, "has 7 bytes"),
        ({"dims": [2], "raw_data": bytes(9)}, "has 9 bytes"),
        ({"dims": [2], "float_data": [1]}, "has 4 bytes"),
        ({"dims": [-1], "raw_data": bytes(4)}, r"\[-1\], which is negative"),
        ({"dims": [0, 2**40, 2**40]}, "overflows"),
        ({"dims": [1] * 65, "raw_data": bytes(4)}, "the limit is 64"),
        ({"data_type": 8, "data_location": 1}, "strings, which cannot be external"),
        ({"data_location": 1}, "has no location"),
        ({"data_type": 99}, "unknown data type 99"),
        ({"data_type": 7, "dims": [2**40], "int64_data": [1]}, "has 1 bytes"),
        ({"data_type": 7, "dims": [2], "int64_data": [300]}, "has 1 numbers"),
        ({"data_type": 8, "dims": [2], "string_data": [b"a"]}, "has 1 strings"),
        ({"segment": {"begin": 1, "end": 2}, "raw_data": bytes(4)}, "segment"),
    ],
)
def test_a_tensor_that_contradicts_itself_is_refused(fields, cause):
    with pytest.raises(tensorio.FormatError, match=cause):
        opened(onnx.TensorProto(**{"name": "w", "data_type": 1} | fields))["w"]


def test_an_error_names_the_field_and_its_offset():
    bad = onnx.TensorProto(name="bad", data_type=1, raw_data=b"12345")
    with pytest.raises(tensorio.FormatError) as caught:
        opened(from_array(weights(2), "good"), bad)
    data = model_of(initializers=[from_array(weights(2), "good"), bad]).SerializeToString()
    assert (caught.value.field, caught.value.offset) == ("graph.initializer[1]", data.index(bad.SerializeToString()))


def test_surplus_is_kept_only_on_request():
    assert opened(onnx.TensorProto(name="w", data_type=2, raw_data=b"ab"), strict=False)["w"] == ord("a")
    data = network().SerializeToString() + bytes(3)
    with pytest.raises(tensorio.FormatError) as caught:
        tensorio.open(data)
    assert caught.value.kind == "surplus-bytes"
    model = tensorio.open({"m.onnx": data}, strict=False)
    model.container.producer_name = "TESTS"
    assert model.to_bytes() == {"m.onnx": data.replace(b"tests", b"TESTS")}


def test_damage_in_a_message_that_is_parsed_late_is_a_format_error():
    data = network().SerializeToString().replace(b"\x12\x05batch", b"\x12\x7fbatch")
    model = tensorio.open({"m.onnx": data})
    with pytest.raises(tensorio.FormatError, match=r"m.onnx, .*graph.input\[0\].type.tensor_type.shape.dim\[0\]"):
        _ = model.metadata
    assert [finding.offset for finding in tensorio.check(model).findings] == [data.index(b"\x12\x7fbatch")]


def test_a_cut_file_is_refused_but_its_header_lists_what_came_before():
    data = network().SerializeToString()
    whole = {name: (t.shape, t.offset, t.nbytes) for name, t in tensorio.open(data).tensors.items()}
    graph_end = len(data) - 6
    for cut in [*range(12, 120), *range(120, graph_end - 200, 97), *range(graph_end - 200, graph_end)]:
        with pytest.raises(tensorio.FormatError) as caught:
            tensorio.open(data[:cut], format="onnx")
        assert caught.value.kind == "truncated"
        assert cut < 16 or caught.value.missing == graph_end - cut
        if cut >= 16:
            model = tensorio.open(data[:cut], header_only=True)
            listed = {name: (t.shape, t.offset, t.nbytes) for name, t in model.tensors.items()}
            assert listed.items() <= whole.items()
            assert {name for name in ("constant", "inner", "raw") if whole[name][1] <= cut} <= listed.keys()
            assert model.metadata["producer_name"] == "tests"
    assert [finding.kind for finding in tensorio.check(data[:graph_end]).findings] == ["truncated"]


def test_a_cut_after_a_graph_that_calls_a_function_is_refused():
    constant = helper.make_node("Constant", [], ["w"], value=from_array(weights(4)))
    model = model_of([helper.make_node("F", [], ["y"], domain="local")])
    model.functions.append(helper.make_function("local", "F", [], ["w"], [constant], model.opset_import))
    data = model.SerializeToString()
    graph = model.graph.SerializeToString()
    assert list(tensorio.open(data)) == ["w"]
    with pytest.raises(tensorio.FormatError, match="opset_import") as caught:
        tensorio.open(data[: data.index(graph) + len(graph)])
    assert caught.value.kind == "truncated"


def test_a_wrong_length_that_hides_a_tensor_is_refused():
    """The name's last letter becomes a key that swallows the tensor's start, and its doc string becomes an output."""
    model = model_of(initializers=[from_array(np.ones((1, 1), np.float32), "w")])
    model.graph.name, model.graph.initializer[0].doc_string = "ga", "notes"
    data = model.SerializeToString().replace(b"\x12\x02ga", b"\x12\x01ga")
    with pytest.raises(Exception, match="parsing"):
        onnx.load_from_string(data)
    with pytest.raises(tensorio.FormatError, match=r"graph\.output"):
        tensorio.open(data)
    assert len(tensorio.open(data, strict=False)) == 0


@pytest.mark.parametrize("extra", [0, 1])
def test_the_limit_on_nesting_is_that_of_the_reference(extra):
    graph = b""  # 33 subgraphs put this one 100 messages deep
    graph = schema.GraphProto.build({"node": [{"attribute": []}]}) if extra else graph
    for _ in range(33):
        graph = schema.GraphProto.build({"node": [{"attribute": [{"g": schema.GraphProto.parse(graph)}]}]})
    data = schema.ModelProto.build({"ir_version": 10, "graph": schema.GraphProto.parse(graph)})
    if extra:
        with pytest.raises(tensorio.FormatError, match="limit of 100"):
            tensorio.open(data)
        with pytest.raises(Exception, match="parsing"):
            onnx.load_from_string(data)
    else:
        assert len(tensorio.open(data)) == len(onnx.load_from_string(data).graph.initializer) == 0


def sparse_model(indices, dims):
    sparse = helper.make_sparse_tensor(from_array(np.uint8([1, 2]), "s"), from_array(np.int64(indices)), dims)
    return model_of(sparse_initializer=[sparse]).SerializeToString()


@pytest.mark.parametrize("indices", [[0, 6], [-1, 2], [3, 3], [[0, 0], [0, 3]], [1], [[0], [1]]])
def test_bad_sparse_indices_are_refused(indices):
    with pytest.raises(tensorio.FormatError, match="sparse"):
        tensorio.load(sparse_model(indices, [2, 3]))


def test_the_limit_on_dense_size():
    assert tensorio.open(sparse_model([0, 1], [2**30])).tensors["s"].shape == (2**30,)
    with pytest.raises(tensorio.FormatError, match="sparse_limit"):
        tensorio.open(sparse_model([0, 1], [2**30 + 1]))
    assert "s" in tensorio.open(sparse_model([0, 1], [2**30 + 1]), sparse_limit=2**31)


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"indices": from_array(np.int64([0]))}, "has no values"),
        ({"values": from_array(weights(1), "s"), "indices": from_array(weights(1))}, "indices of the type float32"),
        ({"values": from_array(weights(1, 1), "s"), "indices": from_array(np.int64([0]))}, "not a list"),
    ],
)
def test_a_sparse_tensor_with_the_wrong_parts_is_refused(parts, cause):
    sparse = onnx.SparseTensorProto(dims=[2], **parts)
    with pytest.raises(onnx.checker.ValidationError):
        onnx.checker.check_sparse_tensor(sparse)
    with pytest.raises(tensorio.FormatError, match=cause):
        tensorio.open(model_of(sparse_initializer=[sparse]).SerializeToString())


def test_damage_in_a_message_within_a_tensor_is_refused():
    tensor = {"name": "w", "data_type": 2, "raw_data": b"1", "metadata_props": [{"key": "about"}]}
    data = tensorio.schemas.onnx.File.build({"graph": {"initializer": [tensor]}})
    assert list(tensorio.open({"m.onnx": data})) == ["w"]
    with pytest.raises(tensorio.FormatError, match=r"initializer\[0\]\.metadata_props\[0\]"):
        tensorio.open({"m.onnx": data.replace(b"\5about", b"\6about")})
