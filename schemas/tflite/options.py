"""The operators' options. Only those that hold a reference, or that tensorio reads or writes, are declared."""

from ..dialects.flatbuffers import BOOL, FLOAT32, INT8, INT32, STRING, Bytes, Table, Union, Vector, field, numbers

_PADDING = "0 keeps the size (SAME); 1 pads nothing (VALID)."
_ACTIVATION = "Applied to the result: 0 none, 1 ReLU, 2 clamp to -1..1, 3 ReLU6, 4 tanh."
_BIAS_TYPE = "The tensor type of the bias and the accumulator; 0 leaves it to the kernel."

Conv2DOptions = Table(
    "Conv2DOptions",
    "Of CONV_2D, whose weights are out, height, width, in.",
    "padding" / field(0, INT8) * _PADDING,
    "stride_w" / field(1, INT32) * "The step across.",
    "stride_h" / field(2, INT32) * "The step down.",
    "fused_activation_function" / field(3, INT8) * _ACTIVATION,
    "dilation_w_factor" / field(4, INT32, default=1) * "The distance between the kernel's columns.",
    "dilation_h_factor" / field(5, INT32, default=1) * "The distance between the kernel's rows.",
    "quantized_bias_type" / field(6, INT8) * _BIAS_TYPE,
)

FullyConnectedOptions = Table(
    "FullyConnectedOptions",
    "Of FULLY_CONNECTED, whose weights are out, in.",
    "fused_activation_function" / field(0, INT8) * _ACTIVATION,
    "weights_format" / field(1, INT8) * "0 for C order; 1 if they are shuffled in blocks of 4 by 16.",
    "keep_num_dims" / field(2, BOOL) * "Whether the result has the rank of the input, and not 2.",
    "asymmetric_quantize_inputs" / field(3, BOOL) * "Whether a float input gets a zero point for integer weights.",
    "quantized_bias_type" / field(4, INT8) * _BIAS_TYPE,
    "quant_spec" / field(5, Bytes()) * "Further parameters of the quantization.",
)

ReshapeOptions = Table(
    "ReshapeOptions",
    "Of RESHAPE.",
    "new_shape" / field(0, Vector(INT32)) * "Used if the operator has no second input.",
)

SqueezeOptions = Table(
    "SqueezeOptions",
    "Of SQUEEZE.",
    "squeeze_dims" / field(0, Vector(INT32)) * "The axes to drop; by default, all of size 1.",
)

BatchMatMulOptions = Table(
    "BatchMatMulOptions",
    "Of BATCH_MATMUL.",
    "adj_x" / field(0, BOOL) * "Whether the first operand is transposed.",
    "adj_y" / field(1, BOOL) * "Whether the second operand is transposed.",
    "asymmetric_quantize_inputs" / field(2, BOOL) * "Whether a float input gets a zero point for integer weights.",
)

IfOptions = Table(
    "IfOptions",
    "Of IF.",
    "then_subgraph_index" / field(0, INT32, mark="offset") * "The subgraph that runs if the first input is true.",
    "else_subgraph_index" / field(1, INT32, mark="offset") * "The one that runs otherwise.",
)

WhileOptions = Table(
    "WhileOptions",
    "Of WHILE.",
    "cond_subgraph_index" / field(0, INT32, mark="offset") * "The subgraph that says whether to go on.",
    "body_subgraph_index" / field(1, INT32, mark="offset") * "The one that makes the next values.",
)

CallOnceOptions = Table(
    "CallOnceOptions",
    "Of CALL_ONCE.",
    "init_subgraph_index" / field(0, INT32, mark="offset") * "The subgraph that runs before the first inference.",
)

VarHandleOptions = Table(
    "VarHandleOptions",
    "Of VAR_HANDLE, which names a variable that keeps its value between runs.",
    "container" / field(0, STRING) * "The variable's scope.",
    "shared_name" / field(1, STRING) * "Its name in that scope.",
)

BucketizeOptions = Table(
    "BucketizeOptions",
    "Of BUCKETIZE.",
    "boundaries" / field(0, Vector(FLOAT32)) * "The edges of the buckets, ascending.",
)

CompositeOptions = Table(
    "StableHLOCompositeOptions",
    "Of STABLEHLO_COMPOSITE: a named operation, which a subgraph computes unless a delegate knows it.",
    "name" / field(0, STRING) * "Such as `odml.rms_norm`.",
    "decomposition_subgraph_index" / field(1, INT32) * "The subgraph that computes it.",
    "composite_attributes" / field(2, Bytes()) * "Its attributes, as a FlexBuffer.",
    "composite_attributes_format" / field(3, INT8) * "Always 0.",
    "version" / field(4, INT32) * "Of the named operation.",
)


def _of_numbers(counts: str) -> dict[int, Table]:
    """The members of a union, from 1, that hold only numbers. A digit says how many; `-` stands for any other table."""
    return {number: numbers(int(count)) for number, count in enumerate(counts, 1) if count != "-"}


Options = Union(
    _of_numbers(
        "77-1632-12214541-311102000121-36001020010000000051000010142010020000646002101011"
        "000000200002210000003210083000-002-10000000000"
    )
    | {
        1: Conv2DOptions,
        8: FullyConnectedOptions,
        17: ReshapeOptions,
        30: SqueezeOptions,
        92: IfOptions,
        93: WhileOptions,
        101: BatchMatMulOptions,
        103: CallOnceOptions,
        111: VarHandleOptions,
        115: BucketizeOptions,
    }
)
MoreOptions = Union(_of_numbers("1------2--1--32--011-0-") | {21: CompositeOptions})
