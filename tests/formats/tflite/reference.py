"""Models from LiteRT's own classes, and its interpreter to run them."""

import io
import zipfile

import numpy as np
import pytest

litert = pytest.importorskip("ai_edge_litert.schema_py_generated")
interpreter = pytest.importorskip("ai_edge_litert.interpreter")
flatbuffers = pytest.importorskip("flatbuffers")


def make(kind, **members):
    """An object of LiteRT's class `kind`."""
    value = getattr(litert, f"{kind}T")()
    assert members.keys() <= vars(value).keys()
    vars(value).update(members)
    return value


def scales(scale, zero_point=None, axis=0):
    zero_point = [0] * len(scale) if zero_point is None else zero_point
    return make("QuantizationParameters", scale=list(scale), zeroPoint=zero_point, quantizedDimension=axis)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


class Net:
    """A model of one subgraph, whose output is the result of the last operator."""

    def __init__(self, *shape):
        self.graph = make("SubGraph", tensors=[], operators=[], inputs=[0], outputs=[0])
        self.model = make("Model", version=3, buffers=[make("Buffer")], operatorCodes=[], subgraphs=[self.graph])
        self.input = self.tensor("input", shape)

    def tensor(self, name, shape, dtype="float32", **members):
        type = getattr(litert.TensorType, dtype.upper())
        self.graph.tensors.append(make("Tensor", name=name, shape=list(shape), type=type, **members))
        return len(self.graph.tensors) - 1

    def constant(self, name, array, shape=None, dtype=None, **members):
        self.model.buffers.append(make("Buffer", data=np.frombuffer(array.tobytes(), np.uint8)))
        shape, dtype = array.shape if shape is None else shape, dtype or array.dtype.name
        return self.tensor(name, shape, dtype, buffer=len(self.model.buffers) - 1, **members)

    def add(self, type, inputs, shape, options=None, version=1, **members):
        code = getattr(litert.BuiltinOperator, type)
        self.model.operatorCodes.append(
            make("OperatorCode", builtinCode=code, deprecatedBuiltinCode=min(code, 127), version=version)
        )
        result = self.tensor(f"{type.lower()}_{len(self.graph.operators)}", shape)
        operator = make("Operator", opcodeIndex=len(self.model.operatorCodes) - 1, inputs=inputs, outputs=[result])
        if options:
            operator.builtinOptionsType = getattr(litert.BuiltinOptions, options)
            operator.builtinOptions = make(options, **members)
        self.graph.operators.append(operator)
        self.graph.outputs = [result]
        return result

    def dense(self, source, weights, bias=-1):
        shape = (1, self.graph.tensors[weights].shape[0])
        return self.add("FULLY_CONNECTED", [source, weights, bias], shape, "FullyConnectedOptions")

    def packed(self, outside=False):
        """With `outside`, the buffers follow the FlatBuffer."""
        if not outside:
            return pack(self.model)
        payloads = {buffer: buffer.data.tobytes() for buffer in self.model.buffers if buffer.data is not None}
        for buffer, payload in payloads.items():
            buffer.data, buffer.offset, buffer.size = None, 1, len(payload)
        offset = len(pack(self.model))
        for buffer in payloads:
            buffer.offset, offset = offset, offset + buffer.size
        return pack(self.model) + b"".join(payloads.values())


def dense_net(inputs=4, outputs=3):
    net = Net(1, inputs)
    net.dense(net.input, net.constant("weight", normal(outputs, inputs)), net.constant("bias", normal(outputs, seed=1)))
    return net


def sparse_net(segments=(0, 1, 1, 3, 3), indices=(1, 0, 1), rows=4):
    """Four rows with three blocks of two values."""
    net = Net(1, 4)
    arrays = {
        "arraySegments": make("Uint8Vector", values=list(segments)),
        "arrayIndices": make("Uint8Vector", values=list(indices)),
    }
    compressed = make("DimensionMetadata", format=1, arraySegmentsType=3, arrayIndicesType=3, **arrays)
    levels = [make("DimensionMetadata", denseSize=rows), compressed, make("DimensionMetadata", denseSize=2)]
    sparsity = make("SparsityParameters", traversalOrder=[0, 1, 2], blockMap=[1], dimMetadata=levels)
    values = net.constant("weight", np.arange(1, 7, dtype=np.float32), (4, 4), sparsity=sparsity)
    net.dense(net.input, net.add("DENSIFY", [values], (4, 4)))
    return net


def pack(model):
    builder = flatbuffers.Builder(0)
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def unpack(data):
    return litert.ModelT.InitFromPackedBuf(data, 0)


def run(data, *inputs, resolver=interpreter.OpResolverType.AUTO):
    """The outputs for these inputs, or for fixed random ones."""
    runtime = interpreter.Interpreter(model_content=bytes(data), experimental_op_resolver_type=resolver)
    runtime.allocate_tensors()
    for number, port in enumerate(runtime.get_input_details()):
        values = inputs[number] if inputs else np.random.default_rng(0).random(port["shape"]).astype(port["dtype"])
        runtime.set_tensor(port["index"], values)
    runtime.invoke()
    return [runtime.get_tensor(port["index"]) for port in runtime.get_output_details()]


def refuses(data):
    """Whether LiteRT will not load, prepare or run a model."""
    try:
        run(data)
    except (ValueError, RuntimeError):
        return True
    return False


def zipped(members, before=b"", method=zipfile.ZIP_STORED):
    """`before`, then an archive whose offsets count from the start of the file, as the metadata tools append it."""
    file = io.BytesIO(before)
    with zipfile.ZipFile(file, "a", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def unzipped(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def saved(model, **options):
    (data,) = model.to_bytes(**options).values()
    return data
