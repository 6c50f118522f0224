"""Input just past each stated limit is refused by name, within 5 seconds of processor time and 2 GB of memory."""

import io
import os
import re
import struct
import subprocess
import sys
import zipfile

import pytest

from tests.support import ROOT, posix_only

pytestmark = [posix_only, pytest.mark.slow]

CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2_000_000_000, 2_000_000_000))
resource.setrlimit(resource.RLIMIT_CPU, (5, 5))
import tensorio
try:
    tensorio.open(sys.argv[1]).metadata
except tensorio.FormatError as error:
    print(error)
"""


def capped(path):
    """The refusal of a file, if any."""
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # each thread reserves addresses, which the cap counts
    done = subprocess.run([sys.executable, "-c", CAPPED, path], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


def stated(what):
    """The number in the row of docs/limits.md that starts so."""
    (text,) = re.findall(rf"^\| {what}[^|]*\| (?:below )?([\d,^]+)", (ROOT / "docs/limits.md").read_text("utf-8"), re.M)
    return 2 ** int(text[2:]) if "^" in text else int(text.replace(",", ""))


def safetensors(shape):
    header = b'{"w":{"dtype":"U8","shape":%s,"data_offsets":[0,0]}}' % str(shape).encode()
    return struct.pack("<Q", len(header)) + header


def checkpoint(opcodes):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/data.pkl", b"\x80\2" + opcodes + b".")
        archive.writestr("a/version", "3")
    return stream.getvalue()


def delimited(key, body):
    size, head = len(body), bytearray([key])
    while size > 127:
        head.append(size & 127 | 128)
        size >>= 7
    return bytes([*head, size]) + body


def onnx(graph):
    return b"\x08\x08" + delimited(0x3A, graph) + delimited(0x42, b"\x10\x12")


def directory(count):
    entries = (b"PK\1\2" + bytes(42)) * count
    return b"PK\3\4" + bytes(26) + entries + b"PK\5\6" + struct.pack("<8xIIH", len(entries), 30, 0)


def nested_lists(depth):
    return b'{"metadata": {"a": %s%s}, "weight_map": {}}' % (b"[" * depth, b"]" * depth)


PAST = {
    "Rank": ("m.safetensors", lambda n: safetensors([0] * (n + 1))),
    "Product": ("m.safetensors", lambda n: safetensors([0, n])),
    "Items in a list that states": ("m.nn", lambda n: struct.pack("<qi", 20, n + 1) + b"\1" * 4 * (n + 1)),
    "Records in a list that does not/nodes": ("m.onnx", lambda n: onnx(delimited(0x0A, b"\x22\4Relu") * (n + 1))),
    "Records in a list that does not/members": ("m.npz", lambda n: directory(n + 1)),
    "Values of an ONNX tensor": ("m.onnx", lambda n: onnx(delimited(0x2A, b"\x10\6" + b"\x28\1" * (n + 1)))),
    "Images": ("m.pgm", lambda n: b"P5 1 1 255\n\0" * (n + 1)),
    "Opcodes": ("m.pt", lambda n: checkpoint(b"N" * (n - 1))),
    "Nesting of `metadata`": ("m.safetensors.index.json", nested_lists),
    "Bytes of a JSON file": ("model.json", None),
}


def test_every_stated_limit_has_a_case():
    table = (ROOT / "docs/limits.md").read_text("utf-8").partition("## Sizes")[2].partition("\n## ")[0]
    for row in re.findall(r"^\| (.+?) \|", table, re.M)[1:]:
        assert any(row.startswith(case.partition("/")[0]) for case in PAST), row


@pytest.mark.parametrize("case", PAST)
def test_input_past_a_limit_is_refused_quickly(case, tmp_path):
    (name, make), limit = PAST[case], stated(case.partition("/")[0])
    (path := tmp_path / name).write_bytes(make(limit) if make else b'{"weightsManifest": [')
    if not make:
        os.truncate(path, limit + 1)
    refusal = capped(path)
    assert re.search(f"(limit|at most).* {limit:,}|overflows", refusal), refusal


def test_an_attribute_may_have_any_number_of_values(tmp_path):
    """A tree ensemble lists its nodes so, each number in a field of its own."""
    attribute = b"\x0a\1a" + b"\x40\1" * 20_000_000
    (path := tmp_path / "m.onnx").write_bytes(onnx(delimited(0x0A, b"\x22\1T" + delimited(0x2A, attribute))))
    assert capped(path) == ""
