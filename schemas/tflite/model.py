"""The tables of a model, from its parts to the root."""

from ..dialects.flatbuffers import (
    BOOL,
    FLOAT32,
    INT8,
    INT32,
    INT64,
    STRING,
    UINT8,
    UINT16,
    UINT32,
    UINT64,
    Bytes,
    Table,
    Union,
    Vector,
    field,
)
from .options import MoreOptions, Options

VERSION = 3
IN_FLATBUFFER = 1
"""An offset in the file counts only if it exceeds this, which writers put as a placeholder."""
DTYPES = (
    *("float32", "float16", "int32", "uint8", "int64", "string", "bool", "int16", "complex64", "int8", "float64"),
    *("complex128", "uint64", "resource", "variant", "uint32", "uint16", "int4", "bfloat16", "int2", "uint4"),
    *("float8_e4m3fn", "float8_e5m2"),
)
"""The tensor types, by their numbers."""

Buffer = Table(
    "Buffer",
    "The bytes of constants or of metadata. Several tensors may use one.",
    "data" / field(0, Bytes(alignment=16)) * "Little-endian, in C order.",
    "offset" / field(1, UINT64, mark="offset") * "If over 1 and `data` is absent: where in the file the bytes are.",
    "size" / field(2, UINT64, mark="length") * "How many bytes lie at `offset`.",
)

CustomQuantization = Table(
    "CustomQuantization",
    "A scheme that only an application knows.",
    "custom" / field(0, Bytes(alignment=16)) * "Its parameters.",
)

BlockwiseQuantization = Table(
    "BlockwiseQuantization",
    "One scale for each block of values.",
    "scales" / field(0, INT32, mark="offset") * "The index of the tensor that holds the scales.",
    "zero_points" / field(1, INT32, mark="offset") * "That of the zero points; -1 if all are 0.",
    "block_size" / field(2, INT32, mark="dimension") * "The values in a block, along the last axis.",
    "block_shape" / field(3, Vector(INT32)) * "If present, a block's size along each axis.",
)

MultiAxisQuantization = Table(
    "MultiAxisQuantization",
    "Scales that vary along several axes.",
    "scales" / field(0, INT32, mark="offset") * "The index of the tensor that holds the scales.",
    "zero_points" / field(1, INT32, mark="offset") * "That of the zero points; -1 if all are 0.",
    "block_size" / field(2, INT32, mark="dimension") * "The values in a block, along the last axis; 0 for no blocks.",
    "quantized_dimensions" / field(3, Vector(INT32)) * "The axes along which the scales vary.",
)

Details = Union({1: CustomQuantization, 2: BlockwiseQuantization, 3: MultiAxisQuantization})

Quantization = Table(
    "Quantization",
    "An integer q stands for `scale * (q - zero_point)`. With neither a scale nor details, it stands for itself.",
    "min" / field(0, Vector(FLOAT32)) * "The least value seen in training. The runtime ignores it.",
    "max" / field(1, Vector(FLOAT32)) * "The greatest.",
    "scale" / field(2, Vector(FLOAT32)) * "One, or one for each index along `quantized_dimension`.",
    "zero_point" / field(3, Vector(INT64)) * "As many as there are scales.",
    "details" / field(5, Details) * "Another scheme, which takes the place of the above.",
    "quantized_dimension" / field(6, INT32, mark="offset") * "The axis along which several scales run.",
)

Indexes = Union(
    {
        number: Table(title, "Indexes of a sparse level.", "values" / field(0, Vector(type)) * "In order.")
        for number, (title, type) in enumerate({"Int32s": INT32, "Uint16s": UINT16, "Uint8s": UINT8}.items(), 1)
    }
)

Level = Table(
    "Level",
    "One step on the way to a sparse tensor's values. From the position p, it leads to several positions k.",
    "format" / field(0, INT8, mark="tag") * "0 dense: k is `p * dense_size + i` at the coordinate i. 1 compressed.",
    "dense_size" / field(1, INT32, mark="dimension") * "The coordinates of a dense level.",
    "array_segments" / field(3, Indexes) * "Compressed: k runs from item p up to item p + 1.",
    "array_indices" / field(5, Indexes) * "Compressed: item k is the coordinate.",
)

Sparsity = Table(
    "Sparsity",
    "Where the stored values of a sparse tensor belong. All others are 0.",
    "traversal_order" / field(0, Vector(INT32)) * "The axis of each level. Those beyond the rank are within a block.",
    "block_map" / field(1, Vector(INT32)) * "For each axis within a block, the tensor's axis that it divides.",
    "dim_metadata" / field(2, Vector(Level)) * "Outermost first.",
)

VariantType = Table(
    "VariantType",
    "What a tensor of the type variant holds.",
    "shape" / field(0, Vector(INT32)) * "Outermost first.",
    "type" / field(1, INT8) * "A tensor type.",
    "has_rank" / field(2, BOOL) * "Whether an empty shape means a scalar, and not an unknown rank.",
)

Tensor = Table(
    "Tensor",
    "An input, a result or, if its buffer holds bytes, a constant.",
    "shape" / field(0, Vector(INT32), mark="dimension") * "Outermost first; for a sparse tensor, the dense shape.",
    "type" / field(1, INT8, mark="tag") * "A tensor type.",
    "buffer" / field(2, UINT32, mark="offset") * "An index into the model's `buffers`; 0 for none.",
    "name" / field(3, STRING) * "It may be missing or repeated.",
    "quantization" / field(4, Quantization) * "What its integers stand for.",
    "is_variable" / field(5, BOOL) * "Whether it is state that an operator keeps between runs.",
    "sparsity" / field(6, Sparsity) * "Present if the buffer holds only some of the values.",
    "shape_signature" / field(7, Vector(INT32)) * "The shape with -1 for each size that may change.",
    "has_rank" / field(8, BOOL) * "Whether an empty shape means a scalar, and not an unknown rank.",
    "variant_tensors" / field(9, Vector(VariantType)) * "For the type variant.",
    "external_buffer" / field(10, UINT32) * "If not 0, the `id` of the slice of another file that holds the values.",
)

OperatorCode = Table(
    "OperatorCode",
    "A kind of operator. Its code is the larger of the two.",
    "deprecated_builtin_code" / field(0, INT8, mark="tag") * "The code, or 127 if it is larger.",
    "custom_code" / field(1, STRING) * "For the code 32, the name under which the application registers it.",
    "version" / field(2, INT32, default=1, mark="tag") * "The least version of the kernel that can run it.",
    "builtin_code" / field(3, INT32, mark="tag") * "The code; 0 in files from before 2020.",
)

Operator = Table(
    "Operator",
    "One step of a subgraph.",
    "opcode_index" / field(0, UINT32, mark="offset") * "An index into the model's `operator_codes`.",
    "inputs" / field(1, Vector(INT32), mark="offset") * "Indexes into `tensors`; -1 for one that is left out.",
    "outputs" / field(2, Vector(INT32), mark="offset") * "Indexes into `tensors`.",
    "builtin_options" / field(4, Options) * "Its attributes. Tables that are not listed here are kept as they are.",
    "custom_options" / field(5, Bytes()) * "A custom operator's attributes. Edge TPU models keep their weights here.",
    "custom_options_format" / field(6, INT8) * "Always 0, for a FlexBuffer.",
    "mutating_variable_inputs" / field(7, Vector(BOOL)) * "For each input, whether the operator writes to it.",
    "intermediates" / field(8, Vector(INT32), mark="offset") * "Tensors that only state the scales of inner results.",
    "large_custom_options_offset" / field(9, UINT64) * "If over 1: where in the file `custom_options` are instead.",
    "large_custom_options_size" / field(10, UINT64) * "How many bytes lie there.",
    "builtin_options_2" / field(12, MoreOptions) * "The attributes of newer operators.",
    "debug_metadata_index" / field(13, INT32, default=-1) * "Its entry in the debugging metadata.",
)

SubGraph = Table(
    "SubGraph",
    "A graph: the main one, that of a signature, or the body of a loop or a branch.",
    "tensors" / field(0, Vector(Tensor)) * "All that it uses.",
    "inputs" / field(1, Vector(INT32), mark="offset") * "Indexes into `tensors`.",
    "outputs" / field(2, Vector(INT32), mark="offset") * "Indexes into `tensors`.",
    "operators" / field(3, Vector(Operator)) * "In the order that they run.",
    "name" / field(4, STRING) * "For debugging.",
    "debug_metadata_index" / field(5, INT32, default=-1) * "Its entry in the debugging metadata.",
)

Metadata = Table(
    "Metadata",
    "Named bytes, such as `min_runtime_version`, or `TFLITE_METADATA`, which is a FlatBuffer of its own.",
    "name" / field(0, STRING) * "The key.",
    "buffer" / field(1, UINT32, mark="offset") * "An index into `buffers`.",
)

TensorMap = Table(
    "TensorMap",
    "An input or output of a signature.",
    "name" / field(0, STRING) * "What callers know it by.",
    "tensor_index" / field(1, UINT32, mark="offset") * "An index into the subgraph's `tensors`.",
)

SignatureDef = Table(
    "SignatureDef",
    "A named way to call the model.",
    "inputs" / field(0, Vector(TensorMap)) * "What the caller gives.",
    "outputs" / field(1, Vector(TensorMap)) * "What it gets.",
    "signature_key" / field(2, STRING) * "Such as `serving_default`.",
    "deprecated_tag" / field(3, STRING) * "No longer used.",
    "subgraph_index" / field(4, UINT32, mark="offset") * "The subgraph that it runs.",
)

ExternalBufferGroup = Table(
    "ExternalBufferGroup",
    "Another file that holds weights.",
    "name" / field(0, STRING) * "Its path.",
)

ExternalBuffer = Table(
    "ExternalBuffer",
    "A slice of another file.",
    "id" / field(0, UINT32) * "What a tensor's `external_buffer` names it by.",
    "group" / field(1, UINT32) * "An index into `external_buffer_groups`.",
    "offset" / field(2, UINT64) * "Where in that file it starts.",
    "length" / field(3, UINT64) * "In bytes.",
    "packing" / field(4, STRING) * "The order of the values, if a delegate has rearranged them.",
)

Model = Table(
    "Model",
    "The root.",
    "version" / field(0, UINT32, mark="tag") * "Always 3.",
    "operator_codes" / field(1, Vector(OperatorCode)) * "The kinds of operator that the subgraphs use.",
    "subgraphs" / field(2, Vector(SubGraph)) * "The first is the main one.",
    "description" / field(3, STRING) * "Usually names the converter.",
    "buffers" / field(4, Vector(Buffer)) * "The first stands for no data.",
    "metadata_buffer" / field(5, Vector(INT32)) * "Indexes into `buffers`; replaced by `metadata`.",
    "metadata" / field(6, Vector(Metadata)) * "Named buffers that are no tensors.",
    "signature_defs" / field(7, Vector(SignatureDef)) * "The entry points.",
    "external_buffer_groups" / field(8, Vector(ExternalBufferGroup)) * "Other files that hold weights.",
    "external_buffers" / field(9, Vector(ExternalBuffer)) * "The slices of those files.",
)
