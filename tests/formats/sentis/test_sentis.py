"""Reading and editing Sentis models."""

import numpy as np
import pytest

import tensorio
from tests.formats.sentis.reference import TENSOR, Net, dense_net, normal, run
from tests.support import contents, corpus_cases

X, NEW = normal(2, 4, seed=5), normal(4, 4, seed=6)


def saved(model, **options):
    (data,) = model.to_bytes(**options).values()
    assert tensorio.check(data).ok
    return data


def mixed_net():
    """float32, float16 and uint8 weights, in two chunks."""
    net = Net(chunks=2)
    codes = np.arange(0, 240, 15, dtype=np.uint8).reshape(4, 4)
    net.add("MatMul", [net.last, net.constant(normal(4, 4))])
    net.add("MatMul", [net.last, net.add("Cast", [net.constant(normal(4, 4).astype(np.float16), 1)], 0)])
    net.add("MatMul", [net.last, net.add("DequantizeUint8", [net.constant(codes, 1)], 0.5, 100)])
    return net


def product(weights):
    return np.linalg.multi_dot([X, *weights.values()])


def test_names_come_from_the_layers_that_read_the_constants():
    model = tensorio.open(mixed_net().packed())
    assert {name: tensor.dtype.name for name, tensor in model.tensors.items()} == {
        "MatMul_0.weight": "float32",
        "MatMul_1.weight": "float16",
        "MatMul_2.weight": "uint8",
    }
    assert model.metadata["operators"] == {"Cast": 1, "DequantizeUint8": 1, "MatMul": 3}
    np.testing.assert_allclose(product(tensorio.load(model, dequantize=True)), run(mixed_net().packed(), X), 1e-5)


def test_roles_give_torch_s_layout():
    net = dense_net()
    net.add("MatMul2D", [net.last, net.constant(normal(5, 3))], False, True)
    net.add("Conv", [net.last, net.constant(normal(6, 2, 3, 1)), -1], 0, 0, 2)
    net.add("Reshape", [net.last, net.constant(np.int32([1, -1]))])
    weights = tensorio.load(net.packed(), layout="torch")
    assert weights["Dense_0.weight"].tolist() == normal(4, 3).T.tolist()
    assert weights["MatMul2D_0.weight"].tolist() == normal(5, 3).tolist()
    assert weights["Conv_0.weight"].tolist() == normal(6, 2, 3, 1).tolist()
    assert tensorio.open(net.packed()).tensors["Conv_0.weight"].role.groups == 2
    assert list(weights)[-1] == "Reshape_0.shape"


def test_an_edit_changes_only_the_tensor_s_bytes():
    model = tensorio.open(data := mixed_net().packed())
    model["MatMul_0.weight"] = NEW
    assert saved(model) == data.replace(normal(4, 4).tobytes(), NEW.tobytes())


@pytest.mark.parametrize("factor", [10, 1000, 0])
def test_floats_are_quantized_with_the_old_scale_or_a_new_one(factor):
    model = tensorio.open(data := mixed_net().packed())
    model["MatMul_2.weight"] = new = NEW * factor
    weights = tensorio.load(saved(model), dequantize=True)
    step = np.ptp(new) / 255 if factor == 1000 else 0.5
    assert np.abs(weights["MatMul_2.weight"] - new).max() <= step * 0.501
    assert (len(saved(model)) == len(data)) == (factor < 1000)
    np.testing.assert_allclose(run(saved(model), X), product(weights), 1e-4)
    with pytest.raises(tensorio.Error, match="NaN"):
        model["MatMul_2.weight"] = new + np.nan


def test_a_constant_that_shares_its_bytes_gets_its_own():
    net = Net()
    first = net.constant(normal(4, 4))
    net.add("MatMul", [net.add("MatMul", [net.input, first]), net.value(TENSOR, net.values[first][1])])
    model = tensorio.open(net.packed())
    model["MatMul_1.weight"] = NEW
    np.testing.assert_allclose(run(saved(model), X), X @ normal(4, 4) @ NEW, 1e-5)


def test_float16_keeps_the_names_and_float32_undoes_it():
    data = dense_net().packed()
    rounded = {name: array.astype(np.float16) for name, array in tensorio.load(data).items()}
    widened = {name: array.astype(np.float32) for name, array in rounded.items()}
    half = saved(tensorio.open(data), dtype="float16")
    single = saved(tensorio.open(half), dtype="float32")
    for model, weights in ((half, rounded), (single, widened)):
        assert contents(tensorio.load(model)) == contents(weights)
        np.testing.assert_array_equal(run(model, X), X @ widened["Dense_0.weight"] + widened["Dense_0.bias"])
    assert tensorio.open(single).metadata["operators"] == {"Dense": 1}
    assert tensorio.load(saved(tensorio.open(data), dtype="float16", keep="*.bias"))["Dense_0.bias"].dtype == np.float32
    with pytest.raises(tensorio.Error, match="cannot take uint8"):
        saved(tensorio.open(data), dtype="uint8")


@pytest.mark.parametrize("case", corpus_cases("sentis"))
def test_a_real_model_keeps_its_names_and_values_through_float16(case):
    before = tensorio.load(case["path"], dequantize=True)
    after = tensorio.load(saved(tensorio.open(case["path"]), dtype="float16"), dequantize=True)
    assert list(after) == list(before)
    assert contents(after) == contents({name: array.astype(after[name].dtype) for name, array in before.items()})
