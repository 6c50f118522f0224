"""Files that are not the model that they are taken for: failed downloads, and formats that we do not read."""

from __future__ import annotations

import re
import zlib
from typing import NamedTuple

from tensorio import schemas
from tensorio.adapter import registry
from tensorio.compiler import compile
from tensorio.errors import FormatError
from tensorio.files.source import Source
from tensorio.ops.quick_checks import BEFORE_MARKUP, GZIP, HEAD
from tensorio.schemas import fields

_POINTER = rb"version https://(?:git-lfs|hawser)\.github\.com/spec/v1(?:.*?\nsize (\d{1,19}))?"
_PAGE = (
    rb"(?i)<(?:!doctype\s|\?xml\s|!--[ -~\s]{12}|(?:html|head|body|meta|script)[\s>]|\w+[\s>][ -~\s]*</\w+>)"
    rb"|(?:40[134]:? |entry |repository |page )*(?:not found|forbidden|unauthorized)\.?\s*\Z"
    rb"|invalid (?:username or password|credentials)[ -~]*\s*\Z|access (?:denied|to model )[ -~]*\s*\Z"
    rb'|\{\s*"(?:errors?|message|detail|status|statusCode|code)"\s*:[ -~\s]{1,512}\}\s*\Z'
)
_SAMPLE = 1 << 16
_MOST_LISTED = 8
_COMMENTS = rb"(?:\xef\xbb\xbf)?(?:\s|#[^\n]*\n)*+"
TENSORFLOW_WAY_OUT = "Read its files with `tf.train.load_checkpoint`, or export the model to TensorFlow Lite or ONNX"
_TABLE_END = (0xDB4775248B80FB57).to_bytes(8, "little")
"""How a sorted table ends, such as TensorFlow's checkpoint of one file."""
_UNZIPPED = (
    "is part of a PyTorch checkpoint that was unzipped, and torch.load needs the archive. "
    "Use the file as it was downloaded, or zip the folder again: `python -m zipfile -c model.pt FOLDER`"
)


class Foreign(NamedTuple):
    name: str
    suffixes: tuple[str, ...]
    signature: bytes
    """A regular expression that matches the start of a file."""
    way_out: str


_FOREIGN = (
    Foreign(
        "a GGML model from before GGUF",
        (".ggml",),
        rb"lmgg|fmgg|tjgg|algg",
        "Unless it is for whisper.cpp, get its GGUF edition or use llama.cpp's convert_llama_ggml_to_gguf.py",
    ),
    Foreign("an HDF5 file", (".h5", ".hdf5"), rb"\x89HDF\r?\n", "Convert a Keras model to TF.js or ONNX"),
    Foreign(
        "a Keras archive",
        (".keras",),
        rb"PK\x03\x04.{26}metadata\.json.{0,99}keras_version",
        "Convert it to TF.js or ONNX",
    ),
    Foreign(
        "a pnnx graph",
        (".pnnx.param", ".pnnx.bin"),
        rb"7767517\s+\d+\s+\d+\s+pnnx\.",
        "Use the .ncnn.param file that pnnx writes beside it",
    ),
    Foreign(
        "a TensorFlow graph",
        (".pb",),
        # A GraphDef starts with a node: its name, then its operation. A SavedModel has a MetaGraphDef's list of them.
        rb"\n[\x80-\xff]{0,4}[\0-\x7f]\n[\x01-\x7f][ -~]+\x12[\x02-\x20](?:Placeholder|Const|Var|NoOp)"
        rb"|\x08\x01\x12[\x80-\xff]{1,4}[\0-\x7f]\n[\x80-\xff]{0,4}[\0-\x7f][\n\x12]",
        "Convert it to TensorFlow Lite, TF.js or ONNX",
    ),
    Foreign(
        "an ONNX model in protobuf's text format",
        (".onnxtxt",),
        _COMMENTS + rb'(?:<\s*|\{\s*")?(?:ir_version|irVersion|producer_name)"?\s*:',
        "Runtimes load only the binary form: load it with `onnx.load` and its text `format`, then `onnx.save` it",
    ),
    Foreign(
        "a graph in protobuf's text format",
        (),
        _COMMENTS + rb"(?:(?:name|input\w*)\s*:[^\n]*\s*)*+(?:node|graph|layers?)\s*:?\s*\{\s*\w+\s*[:{]",
        "Save it in the binary form with the framework that wrote it",
    ),
    Foreign(
        "a torch.export archive",
        (".pt2",),
        rb"PK\x03\x04.{26}[^/]+/(?:data/(?:weights|constants|sample_inputs)/|models/\w+\.json)",
        "Use the PyTorch checkpoint that it was exported from",
    ),
    Foreign(
        "part of a torch.distributed.checkpoint",
        (".distcp",),
        rb"\x80[\2-\5].{0,12}torch\.distributed\.checkpoint",
        "torch's `dcp_to_torch_save` makes one file of its folder",
    ),
    Foreign("an ExecuTorch program", (".pte",), rb".{4}ET\d\d", "Use the PyTorch checkpoint that it was exported from"),
    Foreign("an ONNX Runtime model", (".ort",), rb".{4}ORTM", "Use the ONNX file that it was made from"),
    Foreign(
        "a compressed file or a tar archive",
        (),
        rb"\xfd7zXZ\0|BZh\d1AY&SY|\x28\xb5\x2f\xfd|7z\xbc\xaf\x27\x1c|Rar!\x1a\x07|.{257}ustar",
        "Unpack it first",
    ),
    Foreign(
        "the text of a link",
        (),
        rb"(?:\.\./)+[!-~]+\n?\Z|/annex/objects/|# xet version",
        "Git leaves that where links are off or content was not fetched; get the file that it stands for",
    ),
    Foreign(
        "part of a TensorFlow checkpoint",
        (".ckpt.index", ".ckpt.meta", "variables.index", ".data-00000-of-00001"),
        # The index is a table whose first key is empty, and the file `checkpoint` names the latest one.
        rb'\0\0[\4-\x0c]\x08[\1-\x7f](?:\x10[\0\1])?\x1a\x02\x08\x01|model_checkpoint_path: "',
        TENSORFLOW_WAY_OUT,
    ),
    Foreign(
        "a plain Python pickle",
        (),
        # torch's older layout is pickles too, but its first one is a number.
        rb"\x80[\2-\5](?:\x95.{4}\0{4})?(?:c[\w.]+\n|\x8c.[\w.]+\x94|[]})](?:q\0|\x94))"
        rb"|c[\w.]+\n\w+\n[pq]|\([dl]p[01]\n|[]}]q[\0\1][(XU]",
        "Loading it runs code: if you trust it, load it with the program that wrote it and export the model",
    ),
    Foreign("a Core ML model", (".mlmodel",), b"", "Use the model that it was converted from"),
    Foreign("a Caffe model", (".caffemodel",), b"", "Convert it to ncnn or ONNX"),
)


def stand_in(data: fields.Data) -> tuple[str, str] | None:
    """The kind and the description of what a download left in a file's place, if it did."""
    head = bytes(data[:HEAD])
    if pointer := re.match(_POINTER, head, re.DOTALL):
        size = f" to {int(pointer[1]):,} bytes" if pointer[1] else ""
        return "git-lfs-pointer", f"is a Git LFS pointer{size}, not the file itself"
    if re.match(_PAGE, head.lstrip(BEFORE_MARKUP)):
        return "html-page", "is an HTML or error page that a server sent instead of the file"
    if head.startswith(GZIP) and _inflates(data):
        return "gzip", "is still compressed with gzip"
    return None


def _inflates(data: fields.Data) -> bool:
    """Three bytes of magic turn up in weights by chance. A stream that goes on to make sense does not."""
    stream = zlib.decompressobj(wbits=31)
    try:
        return len(stream.decompress(fields.joined(data[:_SAMPLE]), _SAMPLE)) >= 256 or stream.eof
    except zlib.error:
        return False


def foreign(source: Source) -> str | None:
    """What an entry is and what to do, if its content or else its name is that of a format that we do not read."""
    if is_unzipped_checkpoint(source):
        return _UNZIPPED
    head, name = source.head(), source.entry.lower()
    if name.endswith((".ckpt", ".index")) and bytes(source.data[-len(_TABLE_END) :]) == _TABLE_END:
        return f"is a TensorFlow checkpoint, which tensorio does not read. {TENSORFLOW_WAY_OUT}"
    by_content = [kind for kind in _FOREIGN if kind.signature and re.match(kind.signature, head, re.DOTALL)]
    found = by_content or [kind for kind in _FOREIGN if name.endswith(kind.suffixes)]
    if not found:
        return None
    return f"{'is' if by_content else 'is named as'} {found[0].name}, which tensorio does not read. {found[0].way_out}"


def is_unzipped_checkpoint(source: Source) -> bool:
    beside = ("version", ".data/version", "byteorder", "data/0")
    return source.entry == "data.pkl" and any(name in source for name in beside)


def models_in_archive(source: Source) -> str | None:
    """Which members of a ZIP archive, such as an APK, have a model's name."""
    try:
        directory = compile(schemas.zip.File).parse(source.data, strict=False)["directory"]
    except FormatError:
        return None
    methods = {bytes(entry["name"]).decode(errors="replace"): entry["method"] for entry in directory}
    models = [name for name in methods if _is_named_as_model(name.rpartition("/")[2])]
    compressed = {name for name in models if methods[name] != schemas.zip.STORED}
    listed = [f"{name!r} ({'compressed' if name in compressed else 'stored'})" for name in models[:_MOST_LISTED]]
    listed += [f"{len(models) - len(listed):,} more"] if len(models) > len(listed) else []
    advice = "Unzip it, and open a model from there"
    if compressed and "AndroidManifest.xml" in methods:
        advice += ". An app cannot map a compressed asset: list its suffix under `noCompress` in Gradle"
    return f"is a ZIP archive and no model itself. It holds {', '.join(listed)}. {advice}" if models else None


def _is_named_as_model(name: str) -> bool:
    suffix = registry.suffix_of(name.removesuffix(registry.WRAPPER))
    is_usual = suffix not in ("", *registry.VAGUE_SUFFIXES) or name in ("model.json", "pytorch_model.bin")
    return not name.startswith("._") and (is_usual or has_foreign_suffix(name))


def has_foreign_suffix(name: str) -> bool:
    return any(name.lower().endswith(kind.suffixes) for kind in _FOREIGN)
