"""What makes LiteRT refuse or misread a file that parses: the checks of its verifier, its builder and its subgraphs."""

from __future__ import annotations

import math
from collections.abc import Iterator

from tensorio.errors import Finding, FormatError, Note
from tensorio.formats.archive import rules as archives
from tensorio.formats.archive.read import read as read_archive
from tensorio.formats.tflite import graph, kernels, quantization, wiring
from tensorio.formats.tflite.constants import Part, slice_of, starts_with_archive
from tensorio.formats.tflite.read import Bundle, TFLite
from tensorio.formats.tflite.wiring import CONVERT_AGAIN
from tensorio.schemas import flatbuffers, tflite
from tensorio.schemas import zip as pkzip

_LARGEST_SIZE = 2**64 - 1


def findings(parsed: TFLite) -> Iterator[Finding]:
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


def _archive_findings(item: Part | Bundle) -> Iterator[Finding]:
    if item.archive:
        yield from archives.findings(item.archive, item.archive.members)
    for inner in item.models.values() if isinstance(item, Bundle) else ():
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
        yield part.finding(root, "buffers", f"is missing, and LiteRT needs it; {CONVERT_AGAIN}")
    for code in root["operator_codes"]:
        yield from _operator_code(part, code)
    for signature in root["signature_defs"]:
        yield from _signature(part, signature)
    for number, subgraph in enumerate(root["subgraphs"]):
        if "tensors" not in subgraph:
            yield part.finding(subgraph, "tensors", f"is missing, and LiteRT needs it; {CONVERT_AGAIN}")
        for index, table in enumerate(subgraph["tensors"]):
            name = parsed.names.get((part, number, index))
            for finding in _tensor(part, table) if name is None else _constant(parsed, part, table, name):
                yield finding._replace(tensor=name)
    yield from wiring.findings(parsed, part)


def _operator_code(part: Part, code: flatbuffers.Record) -> Iterator[Finding]:
    type, version = graph.type_of(code), code["version"]
    if type.startswith(graph.CUSTOM):
        name = code["custom_code"]
        if "custom_code" not in code:
            yield part.finding(code, "custom_code", f"is missing from a custom operator; {CONVERT_AGAIN}")
        elif name not in kernels.CUSTOM_KERNELS:
            need = "link the Flex delegate" if name.startswith("Flex") else "register it, or use a delegate that has it"
            cause = f"is {name!r:.80}, which LiteRT lacks; the application must {need}"
            yield Note(*part.finding(code, "custom_code", cause, "custom-operator"))
    elif type not in kernels.VERSIONS:
        cause = f"is {type}, for which {kernels.RUNTIME} has no kernel; convert the model without that operator"
        yield part.finding(code, "builtin_code", cause)
    elif version not in (known := kernels.VERSIONS[type]):
        cause = f"is {version}, but {kernels.RUNTIME} has {type} in the versions {known[0]} to {known[-1]}"
        yield part.finding(code, "version", f"{cause}; convert the model with a release that matches the runtime")


def _signature(part: Part, signature: flatbuffers.Record) -> Iterator[Finding]:
    subgraphs, number = part.root["subgraphs"], signature["subgraph_index"]
    if "signature_key" not in signature:
        yield part.finding(signature, "signature_key", f"is missing, and LiteRT needs it; {CONVERT_AGAIN}")
    ports = [*signature["inputs"], *signature["outputs"]]
    for table, member in [(signature, "signature_key"), *((port, "name") for port in ports)]:
        if table[member].encode("utf-8", "replace").decode() != table[member]:
            yield part.finding(table, member, f"is not UTF-8, so LiteRT for Python refuses it; {CONVERT_AGAIN}")
    if number >= len(subgraphs):
        yield part.finding(signature, "subgraph_index", f"is {number:,}, of {len(subgraphs):,}; {CONVERT_AGAIN}")
        return
    for port in ports:
        if port["tensor_index"] >= (count := len(subgraphs[number]["tensors"])):
            yield part.finding(port, "tensor_index", f"is {port['tensor_index']:,}, of {count:,}; {CONVERT_AGAIN}")


def _tensor(part: Part, table: flatbuffers.Record) -> Iterator[Finding]:
    """One that is no constant."""
    type, shape = dict(enumerate(tflite.DTYPES)).get(table["type"]), table["shape"]
    if type is None:
        yield part.finding(table, "type", f"is {table['type']}, which {kernels.RUNTIME} does not know; {CONVERT_AGAIN}")
    elif type not in ("string", "resource", "variant") and 0 not in shape:
        if min(shape, default=0) < 0 or sum(map(math.log2, shape)) >= math.log2(_LARGEST_SIZE):
            cause = f"is {list(shape)!s:.80}, whose size overflows. Only `shape_signature` may have -1"
            yield part.finding(table, "shape", f"{cause}; {CONVERT_AGAIN}")
        elif part.extents[table["buffer"]]:
            cause = f"has an empty vector of data, which LiteRT takes for too short a constant; {CONVERT_AGAIN}"
            yield part.finding(table, "buffer", cause)
    elif type == "string" and table["is_variable"]:
        yield part.finding(table, "is_variable", f"is set on strings, which LiteRT refuses; {CONVERT_AGAIN}")
    if table["external_buffer"]:
        cause = (
            f"lies in {slice_of(part, table)[0]!r:.80}, which is absent or packed for a delegate, so it is not listed"
        )
        yield Note(*part.finding(table, "external_buffer", cause, "not-decoded"))
    yield from _quantization(part, table)


def _constant(parsed: TFLite, part: Part, table: flatbuffers.Record, name: str) -> Iterator[Finding]:
    for member in ("is_variable", "external_buffer"):
        if table[member] and part.extents[table["buffer"]]:
            yield part.finding(table, member, f"is set on a tensor with data, which LiteRT refuses; {CONVERT_AGAIN}")
    refused = list(_quantization(part, table))
    yield from refused
    try:
        scheme = None if refused else quantization.scheme_of(parsed.named[name])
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
        quantization.scale_counts(table),
        table["quantized_dimension"],
    )
    member, cause = "details", None
    if table["details_type"] == quantization.BLOCKWISE:
        if details is None or len(details["block_shape"]) not in (0, len(shape)):
            cause = "is missing, or its blocks have another rank than the tensor"
    elif table["details_type"] == quantization.MULTI_AXIS:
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
