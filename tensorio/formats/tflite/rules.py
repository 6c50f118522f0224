"""What makes LiteRT refuse or misread a file that parses: the checks of its verifier, its builder and its subgraphs."""

from __future__ import annotations

import math
from collections.abc import Iterator

from tensorio.adapter.graph import Graph, Operator
from tensorio.errors import Finding, FormatError, Note
from tensorio.formats.archive import rules as archives
from tensorio.formats.archive.read import read as read_archive
from tensorio.formats.tflite import graph
from tensorio.formats.tflite.constants import Part, slice_of, starts_with_archive
from tensorio.formats.tflite.read import TaskBundle, TFLite
from tensorio.formats.tflite.scales import BLOCKWISE, MULTI_AXIS, scale_counts, scheme_of
from tensorio.schemas import flatbuffers, tflite
from tensorio.schemas import zip as pkzip

_CONVERT_AGAIN = "convert the model again"
_LARGEST_SIZE = 2**64 - 1

# The kernels that LiteRT 2.4.1 has, found by asking its interpreter for each operator in each version.
_RUNTIME = "LiteRT 2.4"

_LATEST = {
    2: "COS DEPTH_TO_SPACE DIV EXP FAKE_QUANT FLOOR_MOD L2_NORMALIZATION LEAKY_RELU LESS_EQUAL LOG LOG_SOFTMAX "
    "RANGE REDUCE_PROD SELECT_V2 SIGN SIN SPACE_TO_DEPTH SQRT SQUARED_DIFFERENCE SQUEEZE SUM WHERE",
    3: "ARG_MAX ARG_MIN AVERAGE_POOL_2D BIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN FLOOR_DIV GELU "
    "GREATER GREATER_EQUAL LESS LOGISTIC MAX_POOL_2D MEAN MIRROR_PAD REDUCE_MAX REDUCE_MIN RELU RELU6 RNN RSQRT "
    "SPARSE_TO_DENSE SPLIT_V TANH TILE TOPK_V2 UNIDIRECTIONAL_SEQUENCE_RNN",
    4: "BATCH_TO_SPACE_ND LSTM MAXIMUM MINIMUM NOT_EQUAL RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 SELECT "
    "SOFTMAX SPACE_TO_BATCH_ND SVDF UNIDIRECTIONAL_SEQUENCE_LSTM",
    5: "ABS BATCH_MATMUL BROADCAST_TO EQUAL FILL PACK SPLIT SUB TRANSPOSE_CONV",
    6: "ADD DYNAMIC_UPDATE_SLICE EMBEDDING_LOOKUP GATHER_ND PAD PADV2 QUANTIZE UNPACK",
    7: "CONCATENATION DEPTHWISE_CONV_2D",
    8: "CONV_2D GATHER MUL SLICE STRIDED_SLICE",
    9: "TRANSPOSE",
    10: "CAST DEQUANTIZE",
    17: "FULLY_CONNECTED",
}
"""The operators that have versions after the first, by their latest one."""
_STABLEHLO = (
    "ADD AND CASE COMPOSITE GATHER MAXIMUM MINIMUM MULTIPLY PAD REDUCE_WINDOW RNG_BIT_GENERATOR SCATTER SHIFT_LEFT"
)
"""The few of that family that have a kernel."""
_WITHOUT_KERNEL = {"CONCAT_EMBEDDINGS", "CALL", "DELEGATE", "PLACEHOLDER_FOR_GREATER_OP_CODES"}

VERSIONS = {
    name: range(1, 2)
    for name in tflite.OPERATORS
    if name not in _WITHOUT_KERNEL
    if not name.startswith("STABLEHLO_") or name.removeprefix("STABLEHLO_") in _STABLEHLO.split()
}
VERSIONS |= {name: range(1, latest + 1) for latest, names in _LATEST.items() for name in names.split()}
VERSIONS["BROADCAST_TO"] = VERSIONS["BROADCAST_TO"][1:]

_CUSTOM_KERNELS = ("AudioSpectrogram", "Mfcc", "NumericVerify", "TFLite_Detection_PostProcess")
"""The custom operators that need not be registered."""

_OMITTED = -1
_SHAPE_ONLY = ("SHAPE", "RANK", "ZEROS_LIKE")
_WEIGHTED = {
    "CONV_2D": (4, 0, 2),
    "DEPTHWISE_CONV_2D": (4, 3, 2),
    "TRANSPOSE_CONV": (4, 0, 3),
    "FULLY_CONNECTED": (2, 0, 2),
}
"""The rank of the weights, their axis of output channels, and which input is the bias."""
_CALLERS = ("IF", "WHILE", "CALL_ONCE", "STABLEHLO_COMPOSITE")
_STRIDED = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "AVERAGE_POOL_2D", "MAX_POOL_2D")
_STRIDES = slice(1, 3)
"""The members that are the strides, in the options of each of those."""
_BINARY = ("ADD", "SUB", "MUL", "DIV", "MAXIMUM", "MINIMUM", "POW", "SQUARED_DIFFERENCE")
_INPUT_COUNTS = {
    **dict.fromkeys(["DEPTHWISE_CONV_2D", "FULLY_CONNECTED"], (2, 3)),
    **dict.fromkeys([*_BINARY, "GATHER", "TRANSPOSE", "MEAN", "PRELU", "BATCH_MATMUL"], (2,)),
    **dict.fromkeys(["DEQUANTIZE", "DENSIFY", "QUANTIZE", "RELU", "RELU6", "TANH", "LOGISTIC", "SOFTMAX"], (1,)),
    **dict.fromkeys(["AVERAGE_POOL_2D", "MAX_POOL_2D", "HARD_SWISH", "CAST"], (1,)),
    "CONV_2D": (3,),
    "TRANSPOSE_CONV": (3, 4),
    "RESHAPE": (1, 2),
}


def findings(parsed: TFLite) -> Iterator[Finding]:
    source = parsed.reader.source
    if isinstance(parsed.whole, TaskBundle) and source.entry.lower().endswith(".tflite"):
        message = "is named as one model, but is a bundle of models, which only MediaPipe's tasks load"
        yield Note("runtime-rule", message, source.label(source.entry))
    yield from _archive_findings(parsed.whole)
    for part in parsed.parts:
        survey = flatbuffers.Survey(part.root)
        if unreadable := part.unreadable(survey):
            yield unreadable
            continue
        for flaw in survey.flaws[:1]:
            found = Finding.of(part.error(flaw))
            yield found._replace(kind="runtime-rule", message=f"{found.message}, so LiteRT's verifier refuses the file")
        with part.reading():
            yield from _model(parsed, part)
            yield from _trailing(part, survey.end)


def _archive_findings(item: Part | TaskBundle) -> Iterator[Finding]:
    if item.archive:
        yield from archives.findings(item.archive, item.archive.members)
    for inner in item.models.values() if isinstance(item, TaskBundle) else ():
        yield from _archive_findings(inner)


def _trailing(part: Part, end: int) -> Iterator[Finding]:
    if (trailing := part.trailing(end)) is None:
        return
    label, offset = part.source.label(part.source.entry), part.start + part.size - len(trailing)
    if not starts_with_archive(trailing):
        message = f"{len(trailing):,} bytes follow the model; LiteRT ignores them, but a delegate may use them"
        yield Note("surplus-bytes", message, label, offset, amount=len(trailing))
    elif pkzip.find_directory(trailing) is None:
        message = "the ZIP archive of labels after the model is cut off; download the file again"
        yield Finding("truncated", message, label, offset, amount=1)
    else:
        try:
            archive = read_archive(part.reader, None, part.start, part.start + part.size)
        except FormatError as error:
            if error.kind == "surplus-bytes":  # readers of ZIP search for its end, and LiteRT reads none of it
                yield Note(error.kind, "bytes follow the ZIP archive of labels; they do no harm", label, error.offset)
            else:  # its end is there, so it was not cut off
                yield Finding.of(error)._replace(kind="malformed", amount=0)
        else:
            yield from archives.findings(archive, archive.members)


def _model(parsed: TFLite, part: Part) -> Iterator[Finding]:
    root = part.root
    if "buffers" not in root:
        yield part.finding(root, "buffers", f"is missing, and LiteRT needs it; {_CONVERT_AGAIN}")
    for code in root["operator_codes"]:
        yield from _operator_code(part, code)
    for signature in root["signature_defs"]:
        yield from _signature(part, signature)
    for number, subgraph in enumerate(root["subgraphs"]):
        if "tensors" not in subgraph:
            yield part.finding(subgraph, "tensors", f"is missing, and LiteRT needs it; {_CONVERT_AGAIN}")
        for index, table in enumerate(subgraph["tensors"]):
            name = parsed.names.get((part, number, index))
            for finding in _tensor(part, table) if name is None else _constant(parsed, part, table, name):
                yield finding._replace(tensor=name)
    yield from _wiring(parsed, part)


def _operator_code(part: Part, code: flatbuffers.Record) -> Iterator[Finding]:
    type, version = graph.type_of(code), code["version"]
    if type.startswith(graph.CUSTOM):
        name = code["custom_code"]
        if "custom_code" not in code:
            yield part.finding(code, "custom_code", f"is missing from a custom operator; {_CONVERT_AGAIN}")
        elif name not in _CUSTOM_KERNELS:
            need = "link the Flex delegate" if name.startswith("Flex") else "register it, or use a delegate that has it"
            cause = f"is {name!r:.80}, which LiteRT lacks; the application must {need}"
            yield Note(*part.finding(code, "custom_code", cause, "custom-operator"))
    elif type not in VERSIONS:
        cause = f"is {type}, for which {_RUNTIME} has no kernel; convert the model without that operator"
        yield part.finding(code, "builtin_code", cause)
    elif version not in (known := VERSIONS[type]):
        cause = f"is {version}, but {_RUNTIME} has {type} in the versions {known[0]} to {known[-1]}"
        yield part.finding(code, "version", f"{cause}; convert the model with a release that matches the runtime")


def _signature(part: Part, signature: flatbuffers.Record) -> Iterator[Finding]:
    subgraphs, number = part.root["subgraphs"], signature["subgraph_index"]
    if "signature_key" not in signature:
        yield part.finding(signature, "signature_key", f"is missing, and LiteRT needs it; {_CONVERT_AGAIN}")
    ports = [*signature["inputs"], *signature["outputs"]]
    for table, member in [(signature, "signature_key"), *((port, "name") for port in ports)]:
        if table[member].encode("utf-8", "replace").decode() != table[member]:
            yield part.finding(table, member, f"is not UTF-8, so LiteRT for Python refuses it; {_CONVERT_AGAIN}")
    if number >= len(subgraphs):
        yield part.finding(signature, "subgraph_index", f"is {number:,}, of {len(subgraphs):,}; {_CONVERT_AGAIN}")
        return
    for port in ports:
        if port["tensor_index"] >= (count := len(subgraphs[number]["tensors"])):
            yield part.finding(port, "tensor_index", f"is {port['tensor_index']:,}, of {count:,}; {_CONVERT_AGAIN}")


def _tensor(part: Part, table: flatbuffers.Record) -> Iterator[Finding]:
    """One that is no constant."""
    type, shape = dict(enumerate(tflite.DTYPES)).get(table["type"]), table["shape"]
    if type is None:
        yield part.finding(table, "type", f"is {table['type']}, which {_RUNTIME} does not know; {_CONVERT_AGAIN}")
    elif type not in ("string", "resource", "variant") and 0 not in shape:
        if min(shape, default=0) < 0 or sum(map(math.log2, shape)) >= math.log2(_LARGEST_SIZE):
            cause = f"is {list(shape)!s:.80}, whose size overflows. Only `shape_signature` may have -1"
            yield part.finding(table, "shape", f"{cause}; {_CONVERT_AGAIN}")
        elif part.extents[table["buffer"]]:
            cause = f"has an empty vector of data, which LiteRT takes for too short a constant; {_CONVERT_AGAIN}"
            yield part.finding(table, "buffer", cause)
    elif type == "string" and table["is_variable"]:
        yield part.finding(table, "is_variable", f"is set on strings, which LiteRT refuses; {_CONVERT_AGAIN}")
    if table["external_buffer"]:
        cause = (
            f"lies in {slice_of(part, table)[0]!r:.80}, which is absent or packed for a delegate, so it is not listed"
        )
        yield Note(*part.finding(table, "external_buffer", cause, "not-decoded"))
    yield from _quantization(part, table)


def _constant(parsed: TFLite, part: Part, table: flatbuffers.Record, name: str) -> Iterator[Finding]:
    for member in ("is_variable", "external_buffer"):
        if table[member] and part.extents[table["buffer"]]:
            yield part.finding(table, member, f"is set on a tensor with data, which LiteRT refuses; {_CONVERT_AGAIN}")
    refused = list(_quantization(part, table))
    yield from refused
    try:
        scheme = None if refused else scheme_of(parsed.named[name])
    except FormatError as error:
        yield Finding.of(error)
        return
    if scheme and not scheme.parameters and not all(map(math.isfinite, scheme.linear().scale.ravel().tolist())):
        yield part.finding(
            table["quantization"], "scale", "holds NaN or infinity; quantize the model again", "non-finite"
        )


def _quantization(part: Part, tensor: flatbuffers.Record) -> Iterator[Finding]:
    table, shape = tensor["quantization"], tensor["shape"]
    if table is None:
        return
    details, (scales, zero_points), axis = (
        table["details"],
        scale_counts(table),
        table["quantized_dimension"],
    )
    member, cause = "details", None
    if table["details_type"] == BLOCKWISE:
        if details is None or len(details["block_shape"]) not in (0, len(shape)):
            cause = "is missing, or its blocks have another rank than the tensor"
    elif table["details_type"] == MULTI_AXIS:
        if details is None or not details["quantized_dimensions"]:
            cause = "is missing, or names no axis"
    elif scales and zero_points != scales:
        member, cause = "zero_point", f"has {zero_points:,} items, but there are {scales:,} scales"
    elif scales and (axis < 0 or 0 < len(shape) <= axis):
        member, cause = "quantized_dimension", f"is {axis}, which is no axis of {list(shape)!s:.80}"
    elif scales > 1 and shape and scales != shape[axis]:
        member, cause = "scale", f"has {scales:,} items, which is not the size of axis {axis} in {list(shape)!s:.80}"
    if cause:
        yield part.finding(table, member, f"{cause}, so LiteRT refuses the model")


def _wiring(parsed: TFLite, part: Part) -> Iterator[Finding]:
    """How operators and tensors are connected."""
    wired, subgraphs = graph.graph(parsed, [part]), part.root["subgraphs"]
    if wrong := [finding for subgraph in subgraphs for finding in _indexes(part, subgraph)]:
        yield from wrong
        return
    yield from _dangling(part, wired)
    for operator in wired.operators:
        table = operator.site.table
        if _reads_values(operator) and (both := set(table["inputs"]).intersection(table["outputs"]) - {_OMITTED}):
            yield part.finding(table, "outputs", f"has tensor {min(both)}, which is an input too; {_CONVERT_AGAIN}")
        yield from _options(operator)
        if cause := _operands(wired, operator):
            yield part.finding(table, "inputs", f"{operator.type} {cause}; {_CONVERT_AGAIN}")


def _indexes(part: Part, subgraph: flatbuffers.Record) -> Iterator[Finding]:
    count = len(subgraph["tensors"])
    for table in (subgraph, *subgraph["operators"]):
        for side in ("inputs", "outputs"):
            least = 0 if table is subgraph else _OMITTED
            if wrong := [index for index in table[side] if not least <= index < count]:
                cause = f"has the index {wrong[0]:,}, but there are {count:,} tensors; {_CONVERT_AGAIN}"
                yield part.finding(table, side, cause)


def _reads_values(operator: Operator) -> bool:
    """A custom operator may use a tensor as scratch space, as the Ethos-U's does."""
    return not operator.type.startswith(graph.CUSTOM) and operator.type not in _SHAPE_ONLY


def _dangling(part: Part, wired: Graph) -> Iterator[Finding]:
    seen = set()
    for operator, slot in wired.dangling(in_order=True):
        edge, (_, subgraph, table) = operator.operands[slot], operator.site
        needs_data = _reads_values(operator) and not _needs_no_writer(part, part.table(subgraph, table["inputs"][slot]))
        if needs_data and edge not in seen:
            cause = f"has {edge!r:.80}, which holds no data and which no earlier operator writes"
            yield part.finding(table, "inputs", f"{cause}; {_CONVERT_AGAIN}")
        seen.add(edge)


def _options(operator: Operator) -> Iterator[Finding]:
    part, _, table = operator.site
    member = "builtin_options_2" if operator.type == "STABLEHLO_COMPOSITE" else "builtin_options"
    options, count = table[member], len(part.root["subgraphs"])
    names = [] if options is None else list(options.table.members)
    if operator.type in _STRIDED and (len(names[_STRIDES]) < 2 or min(options[name] for name in names[_STRIDES]) < 1):
        yield part.finding(table, member, f"{operator.type} needs strides of 1 or more; {_CONVERT_AGAIN}")
    for name in names if operator.type in _CALLERS else ():
        if name.endswith("_subgraph_index") and not 0 <= options[name] < count:
            yield part.finding(options, name, f"is {options[name]:,}, of {count:,} subgraphs; {_CONVERT_AGAIN}")


def _needs_no_writer(part: Part, tensor: flatbuffers.Record) -> bool:
    return bool(
        part.extents[tensor["buffer"]] or tensor["is_variable"] or tensor["external_buffer"] or 0 in tensor["shape"]
    )


def _operands(wired: Graph, operator: Operator) -> str | None:
    """Why one of the commonest kernels would refuse its operands.

    Kernels work out the types and shapes of their results anew, so only constants and inputs are as stated.
    """
    part, subgraph, table = operator.site
    inputs, counts = table["inputs"], _INPUT_COUNTS.get(operator.type)
    if counts is None:
        return None
    if len(inputs) not in counts or _OMITTED in (*inputs[: counts[0]], *table["outputs"]):
        return f"takes {' or '.join(map(str, counts))} tensors, not {list(inputs)!s:.80}"
    if len(table["outputs"]) != 1 and operator.type != "FULLY_CONNECTED":
        return f"has one result, not {len(table['outputs'])}"
    tensors = part.root["subgraphs"][subgraph]["tensors"]
    weights = [slot for slot, edge in enumerate(operator.operands) if wired.source(edge)]
    fed = [slot for slot, edge in enumerate(operator.operands) if edge in wired.inputs]
    stated = [tensors[inputs[slot]] for slot in (*weights, *fed)]
    if operator.type in _BINARY and len({tensor["type"] for tensor in stated}) > 1:
        return "has operands of different types"
    if operator.type not in _WEIGHTED or 1 not in weights:
        return None
    (rank, axis, bias), shape = _WEIGHTED[operator.type], tensors[inputs[1]]["shape"]
    if len(shape) != rank:
        return f"needs weights of {rank} axes, not {list(shape)!s:.80}"
    if operator.type == "CONV_2D" and 0 in fed:
        image = tensors[inputs[0]]["shape"]
        if len(image) != rank or image[-1] % shape[-1]:
            return f"has weights for {shape[-1]:,} channels, but the input {list(image)!s:.80}"
    if bias in weights and (size := math.prod(tensors[inputs[bias]]["shape"])) != shape[axis]:
        return f"has {shape[axis]:,} output channels, but a bias of {size:,}"
    return None
