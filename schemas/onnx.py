"""ONNX (`.onnx`, with external data)

One Protocol Buffers (proto2) message, `ModelProto`, with no magic number, total length or end marker. Tensors lie in
it, or in files beside it. The messages are those of IR version 14; a file of any version is read the same way.

## Wire format

A message is a run of fields in any order. Each is a varint key, `number << 3 | wire type`, and a value. A varint has
seven bits to the byte, lowest first, and the top bit set on all bytes but the last. It has at most 10 bytes and may be
longer than it needs. A negative number is its 64-bit two's complement; of an `int32` only the low 32 bits count.

- Repeated numbers come as one field each, as packed runs (wire type 2, the values end to end), or as a mixture.
- If a field that is not repeated comes twice, the last scalar wins, and the parts of a message are merged.
- A field with an unknown number, or with another wire type than its type has, is skipped.
- Messages nest at most 100 deep. The reference library handles no file of 2 GiB or more.

## Tensors

Any `TensorProto` is a tensor: initializers, attributes of nodes, and the same within subgraphs, functions and training
graphs. The graph knows the value of a `Constant` node by the node's output, whatever the tensor's own `name`.

The values are in C order. They are in an external file if `data_location` is 1, else in `raw_data` if that is present,
else in the field that the table of data types gives. External and raw bytes are little-endian and need not be aligned.
Types of fewer than 8 bits form one bit stream, lowest bits first, padded with zeros to a whole byte.

## Source

`onnx/onnx-ml.proto`, `onnx/numpy_helper.py` and `docs/ExternalData.md` in <https://github.com/onnx/onnx>.
The wire format: <https://protobuf.dev/programming-guides/encoding/>.
"""

from .dialects.protobuf import MessageFinder, Package, optional, packed, repeated, required
from .fields import Limit, Table

MAX_FILE_BYTES = (1 << 31) - 1
"""The largest message that the protobuf library reads."""
EXTERNAL = 1

DATA_TYPES = {
    1: ("FLOAT", "float32", "float_data"),
    2: ("UINT8", "uint8", "int32_data"),
    3: ("INT8", "int8", "int32_data"),
    4: ("UINT16", "uint16", "int32_data"),
    5: ("INT16", "int16", "int32_data"),
    6: ("INT32", "int32", "int32_data"),
    7: ("INT64", "int64", "int64_data"),
    8: ("STRING", "object", "string_data"),
    9: ("BOOL", "bool", "int32_data"),
    10: ("FLOAT16", "float16", "int32_data"),
    11: ("DOUBLE", "float64", "double_data"),
    12: ("UINT32", "uint32", "uint64_data"),
    13: ("UINT64", "uint64", "uint64_data"),
    14: ("COMPLEX64", "complex64", "float_data"),
    15: ("COMPLEX128", "complex128", "double_data"),
    16: ("BFLOAT16", "bfloat16", "int32_data"),
    17: ("FLOAT8E4M3FN", "float8_e4m3fn", "int32_data"),
    18: ("FLOAT8E4M3FNUZ", "float8_e4m3fnuz", "int32_data"),
    19: ("FLOAT8E5M2", "float8_e5m2", "int32_data"),
    20: ("FLOAT8E5M2FNUZ", "float8_e5m2fnuz", "int32_data"),
    21: ("UINT4", "uint4", "int32_data"),
    22: ("INT4", "int4", "int32_data"),
    23: ("FLOAT4E2M1", "float4_e2m1fn", "int32_data"),
    24: ("FLOAT8E8M0", "float8_e8m0fnu", "int32_data"),
    25: ("UINT2", "uint2", "int32_data"),
    26: ("INT2", "int2", "int32_data"),
    27: ("FLOAT6E2M3", "float6_e2m3fn", "int32_data"),
    28: ("FLOAT6E3M2", "float6_e3m2fn", "int32_data"),
}
"""By `data_type`: its ONNX name, its numpy or ml_dtypes name, and the field for values that are not raw."""
TYPED_FIELDS = ("float_data", "int32_data", "string_data", "int64_data", "double_data", "uint64_data")

ATTRIBUTE_TYPES = {
    "f": 1,
    "i": 2,
    "s": 3,
    "t": 4,
    "g": 5,
    "floats": 6,
    "ints": 7,
    "strings": 8,
    "tensors": 9,
    "graphs": 10,
    "sparse_tensor": 11,
    "sparse_tensors": 12,
    "tp": 13,
    "type_protos": 14,
}
"""An attribute's `type`, by the field that holds its value."""

_proto = Package()
_ENTRY = "StringStringEntryProto"
_DOC = "Documentation, in Markdown."
_PROPERTIES = "Free-form properties."

StringStringEntryProto = _proto.message(
    _ENTRY,
    "One pair of a map of texts.",
    "key" / optional("string", 1) * "What the pair is about.",
    "value" / optional("string", 2) * "Numbers are in decimal.",
)

OperatorSetIdProto = _proto.message(
    "OperatorSetIdProto",
    "A set of operators that nodes may use.",
    "domain" / optional("string", 1) * "Empty for the standard set, `ai.onnx`.",
    "version" / optional("int64", 2) * "The version of the set.",
)

Segment = _proto.message(
    "TensorProto.Segment",
    "The part of a tensor that one message holds. No common reader supports it.",
    "begin" / optional("int64", 1) * "The index of the first value.",
    "end" / optional("int64", 2) * "The index after the last.",
)

TensorProto = _proto.message(
    "TensorProto",
    "A dense tensor.",
    "dims" / repeated("int64", 1, "dimension") * "Outermost first; none for a scalar.",
    "data_type" / optional("int32", 2, "tag") * "See the table of data types.",
    "segment" / optional("TensorProto.Segment", 3) * "Present if this is only a part of a tensor.",
    "float_data" / packed("float", 4) * "The values. A complex one is its real and then its imaginary part.",
    "int32_data"
    / packed("int32", 5)
    * "Integers, or the bits of floats. For 2-bit and 4-bit types, each entry is a byte of the bit stream.",
    "string_data" / repeated("bytes", 6) * "One UTF-8 text for each value. Strings are never raw or external.",
    "int64_data" / packed("int64", 7) * "The values.",
    "name" / optional("string", 8) * "For an initializer, the name by which nodes use it.",
    "raw_data" / optional("bytes", 9, "payload") * "The values, little-endian: exactly as many bytes as they need.",
    "double_data" / packed("double", 10) * "The values. A complex one is its real and then its imaginary part.",
    "uint64_data" / packed("uint64", 11) * "The values.",
    "doc_string" / optional("string", 12) * _DOC,
    "external_data" / repeated(_ENTRY, 13) * "Where the values are: see the table of keys.",
    "data_location" / optional("int32", 14) * "0 if the values are in this message, 1 if they are in another file.",
    "metadata_props" / repeated(_ENTRY, 16) * _PROPERTIES,
)

SparseTensorProto = _proto.message(
    "SparseTensorProto",
    "A tensor that is zero, or the empty string, except in the listed places.",
    "values" / optional("TensorProto", 1) * "Shape [n]. Its name is the sparse tensor's.",
    "indices" / optional("TensorProto", 2) * "Integers, ascending: [n] places in C order, or [n, rank] coordinates.",
    "dims" / repeated("int64", 3) * "The shape of the dense tensor.",
)

Dimension = _proto.message(
    "TensorShapeProto.Dimension",
    "One axis. With neither a value nor a name, its length is unknown.",
    "dim_value" / optional("int64", 1) * "A fixed length.",
    "dim_param" / optional("string", 2) * "A name for a length that varies.",
    "denotation" / optional("string", 3) * "What the axis means, such as `DATA_BATCH`.",
)

TensorShapeProto = _proto.message(
    "TensorShapeProto",
    "The shape of an input, an output or a value between nodes.",
    "dim" / repeated("TensorShapeProto.Dimension", 1) * "Outermost first; none for a scalar.",
)

TensorType = _proto.message(
    "TypeProto.Tensor",
    "The type of a dense or sparse tensor.",
    "elem_type" / optional("int32", 1) * "See the table of data types.",
    "shape" / optional("TensorShapeProto", 2) * "Absent if even the rank is unknown.",
)

SequenceType = _proto.message(
    "TypeProto.Sequence",
    "The type of a sequence or of an optional value.",
    "elem_type" / optional("TypeProto", 1) * "The type of what it holds.",
)

MapType = _proto.message(
    "TypeProto.Map",
    "The type of a map.",
    "key_type" / optional("int32", 1) * "An integer or string data type.",
    "value_type" / optional("TypeProto", 2) * "The type of the values.",
)

OpaqueType = _proto.message(
    "TypeProto.Opaque",
    "A type that only its operators understand.",
    "domain" / optional("string", 1) * "Who defines it.",
    "name" / optional("string", 2) * "Its name there.",
)

TypeProto = _proto.message(
    "TypeProto",
    "The type of a value. One of the `_type` fields is present.",
    "tensor_type" / optional("TypeProto.Tensor", 1) * "A dense tensor.",
    "sequence_type" / optional("TypeProto.Sequence", 4) * "A sequence.",
    "map_type" / optional("TypeProto.Map", 5) * "A map.",
    "denotation" / optional("string", 6) * "What the value means, such as `IMAGE`.",
    "opaque_type" / optional("TypeProto.Opaque", 7) * "A private type.",
    "sparse_tensor_type" / optional("TypeProto.Tensor", 8) * "A sparse tensor.",
    "optional_type" / optional("TypeProto.Sequence", 9) * "A value that may be absent.",
)

ValueInfoProto = _proto.message(
    "ValueInfoProto",
    "A named value of a graph.",
    "name" / optional("string", 1) * "The name by which nodes use it.",
    "type" / optional("TypeProto", 2) * "Needed for the inputs and outputs of the main graph.",
    "doc_string" / optional("string", 3) * _DOC,
    "metadata_props" / repeated(_ENTRY, 4) * _PROPERTIES,
)

AttributeProto = _proto.message(
    "AttributeProto",
    "A named constant of a node. One field holds its value.",
    "name" / optional("string", 1) * "As the operator defines it.",
    "f" / optional("float", 2) * "A real number.",
    "i" / optional("int64", 3) * "An integer.",
    "s" / optional("bytes", 4) * "UTF-8 text.",
    "t" / optional("TensorProto", 5) * "A tensor, such as the `value` of a `Constant`.",
    "g" / optional("GraphProto", 6) * "A subgraph, such as a branch of an `If`.",
    "floats" / repeated("float", 7) * "Real numbers.",
    "ints" / repeated("int64", 8) * "Integers.",
    "strings" / repeated("bytes", 9) * "UTF-8 texts.",
    "tensors" / repeated("TensorProto", 10) * "Tensors.",
    "graphs" / repeated("GraphProto", 11) * "Subgraphs.",
    "doc_string" / optional("string", 13) * _DOC,
    "tp" / optional("TypeProto", 14) * "A type.",
    "type_protos" / repeated("TypeProto", 15) * "Types.",
    "type" / optional("int32", 20) * "Which field holds the value: see the table of attribute types.",
    "ref_attr_name" / optional("string", 21) * "In a function: the function's attribute that gives the value.",
    "sparse_tensor" / optional("SparseTensorProto", 22) * "A sparse tensor.",
    "sparse_tensors" / repeated("SparseTensorProto", 23) * "Sparse tensors.",
)

DeviceGroup = _proto.message(
    "IntIntListEntryProto",
    "A group of devices that one number stands for.",
    "key" / optional("int64", 1) * "The number.",
    "value" / repeated("int64", 2) * "The devices.",
)

SimpleShardedDimProto = _proto.message(
    "SimpleShardedDimProto",
    "An even split of a length, which is given by its value or by its name.",
    "dim_value" / optional("int64", 1) * "A fixed length.",
    "dim_param" / optional("string", 2) * "A name for a length that varies.",
    "num_shards" / optional("int64", 3) * "Into how many parts it is split.",
)

ShardedDimProto = _proto.message(
    "ShardedDimProto",
    "How one axis is split over devices.",
    "axis" / optional("int64", 1) * "Negative to count from the last.",
    "simple_sharding" / repeated("SimpleShardedDimProto", 2) * "More than one if the axis is several that were merged.",
)

ShardingSpecProto = _proto.message(
    "ShardingSpecProto",
    "How one value is split over devices.",
    "tensor_name" / optional("string", 1) * "An input or output of the node.",
    "device" / repeated("int64", 2) * "A device, or a group of them, for each part.",
    "index_to_device_group_map" / repeated("IntIntListEntryProto", 3) * "The groups.",
    "sharded_dim" / repeated("ShardedDimProto", 4) * "The axes that are split.",
)

NodeDeviceConfigurationProto = _proto.message(
    "NodeDeviceConfigurationProto",
    "How a node's work is spread over one set of devices.",
    "configuration_id" / optional("string", 1) * "The `name` of one of the model's configurations.",
    "sharding_spec" / repeated("ShardingSpecProto", 2) * "The values that are split.",
    "pipeline_stage" / optional("int32", 3) * "The stage of a pipeline in which the node runs.",
)

DeviceConfigurationProto = _proto.message(
    "DeviceConfigurationProto",
    "A set of devices on which the model can run.",
    "name" / optional("string", 1) * "By which nodes refer to it.",
    "num_devices" / optional("int32", 2) * "How many there are.",
    "device" / repeated("string", 3) * "Their names, if they have any.",
)

NodeProto = _proto.message(
    "NodeProto",
    "One use of an operator or function.",
    "input" / repeated("string", 1) * "Names of values. An empty one leaves an optional input out.",
    "output" / repeated("string", 2) * "Names of the values that it makes.",
    "name" / optional("string", 3) * "For people; may be absent.",
    "op_type" / optional("string", 4) * "The operator, such as `Conv`.",
    "attribute" / repeated("AttributeProto", 5) * "The operator's constants.",
    "doc_string" / optional("string", 6) * _DOC,
    "domain" / optional("string", 7) * "The operator's set; empty for the standard one.",
    "overload" / optional("string", 8) * "Chooses among functions of the same name.",
    "metadata_props" / repeated(_ENTRY, 9) * _PROPERTIES,
    "device_configurations" / repeated("NodeDeviceConfigurationProto", 10) * "How its work is split.",
)

TensorAnnotation = _proto.message(
    "TensorAnnotation",
    "How a tensor was quantized.",
    "tensor_name" / optional("string", 1) * "The tensor.",
    "quant_parameter_tensor_names" / repeated(_ENTRY, 2) * "The names of its `SCALE_TENSOR` and `ZERO_POINT_TENSOR`.",
)

GraphProto = _proto.message(
    "GraphProto",
    "Nodes, and the values that they start from.",
    "node" / repeated("NodeProto", 1) * "Each comes after those that make its inputs.",
    "name" / optional("string", 2) * "For people.",
    "initializer" / repeated("TensorProto", 5) * "Named constants: usually the weights.",
    "doc_string" / optional("string", 10) * _DOC,
    "input" / repeated("ValueInfoProto", 11) * "Up to IR version 3 this lists every initializer too.",
    "output" / repeated("ValueInfoProto", 12) * "The results.",
    "value_info" / repeated("ValueInfoProto", 13) * "Types of values between nodes.",
    "quantization_annotation" / repeated("TensorAnnotation", 14) * "Scales and zero points.",
    "sparse_initializer" / repeated("SparseTensorProto", 15) * "Named sparse constants.",
    "metadata_props" / repeated(_ENTRY, 16) * _PROPERTIES,
)

FunctionProto = _proto.message(
    "FunctionProto",
    "An operator that the model defines by other operators.",
    "name" / optional("string", 1) * "The `op_type` of the nodes that call it.",
    "input" / repeated("string", 4) * "Names of its inputs.",
    "output" / repeated("string", 5) * "Names of its outputs.",
    "attribute" / repeated("string", 6) * "Names of the attributes that have no default.",
    "node" / repeated("NodeProto", 7) * "Its body.",
    "doc_string" / optional("string", 8) * _DOC,
    "opset_import" / repeated("OperatorSetIdProto", 9) * "The operator sets of its body.",
    "domain" / optional("string", 10) * "The `domain` of the nodes that call it.",
    "attribute_proto" / repeated("AttributeProto", 11) * "The attributes that have a default.",
    "value_info" / repeated("ValueInfoProto", 12) * "Types of values between nodes.",
    "overload" / optional("string", 13) * "Tells functions of the same name apart.",
    "metadata_props" / repeated(_ENTRY, 14) * _PROPERTIES,
)

TrainingInfoProto = _proto.message(
    "TrainingInfoProto",
    "How to train the model.",
    "initialization" / optional("GraphProto", 1) * "Computes starting values.",
    "algorithm" / optional("GraphProto", 2) * "One training step.",
    "initialization_binding" / repeated(_ENTRY, 3) * "Which output of `initialization` sets which initializer.",
    "update_binding" / repeated(_ENTRY, 4) * "Which output of `algorithm` updates which initializer.",
)

ModelProto = _proto.message(
    "ModelProto",
    "The whole file.",
    "ir_version" / optional("int64", 1) * "The version of these messages.",
    "producer_name" / optional("string", 2) * "The program that wrote the file.",
    "producer_version" / optional("string", 3) * "That program's version.",
    "domain" / optional("string", 4) * "The model's owner, as a reversed domain name.",
    "model_version" / optional("int64", 5) * "The model's own version.",
    "doc_string" / optional("string", 6) * _DOC,
    "graph" / required("GraphProto", 7) * "What the model computes.",
    "opset_import" / repeated("OperatorSetIdProto", 8) * "The operator sets in use. Needed from IR version 3 on.",
    "metadata_props" / repeated(_ENTRY, 14) * _PROPERTIES,
    "training_info" / repeated("TrainingInfoProto", 20) * "Steps of training.",
    "functions" / repeated("FunctionProto", 25) * "Operators of the model's own.",
    "configuration" / repeated("DeviceConfigurationProto", 26) * "The sets of devices to run on.",
)

File = ModelProto
FILES = {"The model": File}
LIMITS = [Limit(MAX_FILE_BYTES, "bytes in a model file that is written; the rest goes into external data")]

TENSORS = MessageFinder(ModelProto, TensorProto)
"""Finds every tensor of a model."""


def tables() -> list[Table]:
    wire_types = [
        ("0", "a varint", "`int32`, `int64`, `uint64`"),
        ("1", "8 bytes, little-endian", "`double`"),
        ("2", "a varint length, then that many bytes", "`string`, `bytes`, messages, packed runs"),
        ("3", "fields, up to the same number's key with wire type 4", "unknown fields only"),
        ("5", "4 bytes, little-endian", "`float`"),
    ]
    keys = [
        ("`location`", "The file, as a POSIX path from the model's folder, which it must not leave. Required."),
        ("`offset`", "Where the values start in that file; 0 by default."),
        ("`length`", "How many bytes they take. If it is absent or 0, the shape and type say."),
        ("`checksum`", "The SHA-1 of the whole file, in hexadecimal."),
    ]
    data_types = [(str(code), *(f"`{name}`" for name in names)) for code, names in DATA_TYPES.items()]
    attribute_types = [(str(code), f"`{name}`") for name, code in ATTRIBUTE_TYPES.items()]
    return [
        Table("Wire types", "The low three bits of a key.", ("Wire type", "Value", "Used for"), wire_types),
        Table("Data types", "The values of `data_type`.", ("Value", "Name", "dtype", "Field if not raw"), data_types),
        Table("External data", "The keys of `external_data`. Others are ignored.", ("Key", "Meaning"), keys),
        Table("Attribute types", "The values of an attribute's `type`.", ("Value", "Field"), attribute_types),
    ]
