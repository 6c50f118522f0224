"""Small inputs for `explain`, and what must hold of every explanation."""

import json
import re
import struct

import numpy as np

from tensorio.docs.explaining.values import first_values
from tests.support import ROOT

TINY = ROOT / "samples" / "tiny.nn"


def safetensors(header, data):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def vectors(*names):
    header = {name: {"dtype": "U8", "shape": [4], "data_offsets": [4 * n, 4 * n + 4]} for n, name in enumerate(names)}
    return safetensors(header, b"\1\2\3\4" * len(names))


def gguf_with_lists(count):
    """No tensors, but so many tokens and as many numbers."""

    def string(text):
        return struct.pack("<Q", len(text)) + text

    tokens = (
        string(b"tokens") + struct.pack("<IIQ", 9, 8, count) + b"".join(string(b"token%d" % n) for n in range(count))
    )
    numbers = string(b"types") + struct.pack("<IIQ", 9, 5, count) + np.arange(count, dtype="<i4").tobytes()
    return b"GGUF" + struct.pack("<IQQ", 3, 0, 2) + tokens + numbers


def page_model(html):
    return json.loads(re.search('id="model">(.*?)</script>', html)[1])


def assert_tiles(spans, files):
    assert set(spans.files) == set(files)
    for name, data in files.items():
        own = [span for span in spans if span.file == name]
        assert [0, *(span.stop for span in own)] == [*(span.start for span in own), len(data)]
        assert all(span.path and (span.size or span.kind == "fault") for span in own if span.kind != "tensor")


def assert_names_the_tensors(spans, model):
    """Each tensor's span has that tensor's bytes, and each tensor that starts in a file starts in such a span."""
    for span in spans:
        if span.kind == "tensor":
            tensor, shown = model.tensors[span.path], bytes(spans.files[span.file][span.start : span.stop])
            if shown != bytes(tensor.payload[span.before : span.before + span.size]):
                # protobuf may put tags between the runs of a repeated field
                runs = [re.escape(bytes(run)) for run in tensor.payload[span.before :].parts]
                assert any(re.fullmatch(b".{0,16}".join(runs[: n + 1]), shown, re.DOTALL) for n in range(len(runs)))
            if (words := first_values(span.value)) and tensor.dtype in ("float32", "int8", "int64"):
                first = np.array(words[2:].removesuffix(", ...").split(", "), float)
                np.testing.assert_allclose(first, model[span.path].flat[:4].astype(float), rtol=1e-6)
    for tensor in model.tensors.values():
        if tensor.nbytes and tensor.offset is not None and tensor.dtype != object:  # a first string may be empty
            assert spans.at(tensor.offset, tensor.file).kind == "tensor", tensor
