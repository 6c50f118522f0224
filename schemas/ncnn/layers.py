"""The blobs of every built-in layer that has weights. Parsing, building, the fuzzer and the docs all read this."""

from __future__ import annotations

from ..fields import Table
from .notation import PACKED, RAW, TAGGED, Blob, Layout
from .types import PARAMS

LAYOUTS: dict[str, Layout] = {}


def _layer(type: str, *blobs: Blob, terms: str = "", requires: str = "") -> None:
    LAYOUTS[type] = Layout(*blobs, params=PARAMS[type], terms=terms, requires=requires)


def _vector(member: str, length: str, when: str = "") -> Blob:
    """A bias or another raw vector that PyTorch holds too."""
    return Blob(member, RAW, shape=length, when=when, role="other out")


def _result_scales(member: str, length: str = "1", when: str = "") -> Blob:
    return Blob(member, RAW, shape=length, when=when, scales_results=True)


# Convolutions

_KERNEL = {"kernel_d": "kd", "kernel_h": "kh", "kernel_w": "kw"}


def _convolution(type: str, rank: int, kind: str) -> None:
    """The type's params tell whether it has groups, can be int8, and can take its weights as an input instead."""
    grouped, int8, dynamic = (name in PARAMS[type] for name in ("group", "int8_scale_term", "dynamic_weight"))
    sizes = list(_KERNEL)[-rank:]
    blobs = [
        Blob(
            "weight_data",
            TAGGED,
            shape=f"num_output, weight_data_size // num_output // window, {', '.join(sizes)}",
            size="weight_data_size",
            role=f"{kind} out in {' '.join(_KERNEL[size] for size in sizes)}",
            groups="group" if grouped else "1",
            scales="weight_data_int8_scales" if int8 else "",
        ),
        _vector("bias_data", "num_output", when="bias_term"),
    ]
    requires = "group > 0 and num_output % group == 0" if grouped else ""
    if int8:
        count = "group if int8_scale_term % 100 == 1 else 1" if grouped else "num_output"
        blobs += [
            Blob("weight_data_int8_scales", RAW, shape=count, when="int8_scale_term"),
            _result_scales("bottom_blob_int8_scales", when="int8_scale_term"),
            _result_scales("top_blob_int8_scales", when="int8_scale_term > 100"),
        ]
    if int8 and grouped:
        requires += " and int8_scale_term in (0, 1, 2, 101, 102)"
    if dynamic:
        blobs = [blob._replace(when=" and ".join(filter(None, ["not dynamic_weight", blob.when]))) for blob in blobs]
        requires = requires and f"dynamic_weight or ({requires})"
    _layer(type, *blobs, terms=f"window = {' * '.join(sizes)}", requires=requires)


for _stem, _kind in ("Convolution", "conv"), ("Deconvolution", "transposed"):
    for _grouping in "", "DepthWise":
        for _suffix, _rank in ("", 2), ("1D", 1), ("3D", 3):
            _convolution(_stem + _grouping + _suffix, _rank, _kind)
_convolution("DeformableConv2D", 2, "conv")


# Recurrent layers


def _recurrent(type: str, gates: str, biases: str, hidden: str = "num_output") -> None:
    """`gates` and `biases` have a letter for each gate and each row of the bias. `hidden` is the size of the state."""

    def weight(member: str, columns: str) -> Blob:
        shape, role = f"directions, rows, {columns}", "recurrent direction gates in"
        return Blob(member, TAGGED, shape=shape, role=role, gates=gates, scales=f"{member}_int8_scales")

    bias_shape, bias_role = f"directions, {len(biases)}, {hidden}", "recurrent direction gates out"
    projection = Blob(
        "weight_hr_data", TAGGED, shape="directions, num_output, hidden_size", when="hidden_size != num_output"
    )
    _layer(
        type,
        weight("weight_xc_data", "weight_data_size // (directions * rows)"),
        Blob("bias_c_data", TAGGED, shape=bias_shape, role=bias_role, gates=biases),
        weight("weight_hc_data", "num_output"),
        *([projection] if hidden != "num_output" else []),
        Blob("weight_xc_data_int8_scales", RAW, shape="directions, rows", when="int8_scale_term"),
        Blob("weight_hc_data_int8_scales", RAW, shape="directions, rows", when="int8_scale_term"),
        terms=f"directions = 2 if direction == 2 else 1; rows = {len(gates)} * {hidden}",
    )


_recurrent("RNN", gates="h", biases="h")
_recurrent("GRU", gates="rzn", biases="rznn")
_recurrent("LSTM", gates="ifog", biases="ifog", hidden="hidden_size")


# Layers whose weights may be quantized in blocks

_QUANTIZATION = (
    "packed = quantize_term >= 400; bits = quantize_term // 100; block = 32 << (quantize_term % 10); "
    "scaled = packed and quantize_term % 100 >= 10; int8 = quantize_term and not packed"
)
_VALID_QUANTIZATION = (
    "(bits in (4, 6, 8) and quantize_term % 100 in (0, 1, 2, 10, 11, 12) if packed else quantize_term not in (4, 5, 6))"
)


def _packed(member: str, rows: str, columns: str) -> tuple[Blob, Blob, Blob]:
    """A block-quantized weight, its scales and its input scales."""
    scales = Blob(f"{member}_quantize_scales", RAW, shape=f"{rows}, ({columns} + block - 1) // block", when="packed")
    inputs = Blob(f"{member}_input_scales", RAW, shape=columns, when="scaled")
    weight = Blob(
        member,
        PACKED,
        shape=f"{rows}, ({columns} * bits + 7) // 8",
        when="packed",
        role="dense out in",
        columns=columns,
        scales=scales.member,
        input_scales=inputs.member,
    )
    return weight, scales, inputs


def _gemm() -> None:
    a = Blob("A_data", TAGGED, shape="M, K", role="dense out in", scales="A_data_int8_scales")
    b = Blob("B_data", TAGGED, shape="K, N", role="dense in out", scales="B_data_int8_scale")
    packed, *block_scales = _packed("B_data", rows="N", columns="K")
    _layer(
        "Gemm",
        a._replace(when="constantA == 1 and not transA"),
        a._replace(when="constantA == 1 and transA", shape="K, M", role="dense in out", by_column=True),
        b._replace(when="constantB == 1 and not transB"),
        b._replace(when="constantB == 1 and transB and not packed", shape="N, K", role="dense out in"),
        packed,
        *[
            Blob("C_data", TAGGED, shape=shape, when=f"constantC == 1 and broadcast == {number}", role=role)
            for number, (shape, role) in enumerate(
                [("1", ""), ("M", "other out"), ("M, 1", "other out 1"), ("M, N", ""), ("1, N", "other 1 out")]
            )
        ],
        *block_scales,
        Blob("A_data_int8_scales", RAW, shape="M", when="int8 and constantA == 1"),
        Blob("B_data_int8_scale", RAW, shape="1", when="int8 and constantB == 1"),
        terms=f"M = constantM; N = constantN; K = constantK; broadcast = constant_broadcast_type_C; {_QUANTIZATION}",
        requires=f"{_VALID_QUANTIZATION} and (not packed or (constantA, constantB, transB) == (0, 1, 1)) "
        "and (constantC != 1 or -1 <= broadcast <= 4)",
    )


def _attention() -> None:
    weights: list[Blob] = []
    block_scales, input_scales, int8_scales = [], [], []
    projections = {"q": "embed_dim, qdim", "k": "embed_dim, kdim", "v": "embed_dim, vdim", "out": "qdim, embed_dim"}
    for name, shape in projections.items():
        member, (rows, columns) = f"{name}_weight_data", shape.split(", ")
        packed, blocks, inputs = _packed(member, rows, columns)
        suffix, length = ("scale", "1") if name == "out" else ("scales", rows)
        scales = Blob(f"{member}_int8_{suffix}", RAW, shape=length, when="int8")
        plain = Blob(member, TAGGED, shape=shape, when="not packed", role="dense out in", scales=scales.member)
        weights += plain, packed, _vector(f"{name}_bias_data", rows)
        block_scales.append(blocks)
        input_scales.append(inputs)
        int8_scales.append(scales)
    _layer(
        "MultiHeadAttention",
        *weights + block_scales + input_scales + int8_scales,
        terms=f"qdim = weight_data_size // embed_dim; {_QUANTIZATION}",
        requires=f"weight_data_size % embed_dim == 0 and {_VALID_QUANTIZATION}",
    )


_gemm()
_attention()


# The others

_layer("BatchNorm", *[_vector(f"{name}_data", "channels") for name in ("slope", "mean", "var", "bias")])
_layer("Bias", _vector("bias_data", "bias_data_size"))
_layer(
    "Dequantize",
    _result_scales("scale_data", "scale_data_size"),
    Blob("bias_data", RAW, shape="bias_data_size", when="bias_data_size"),
)
_layer(
    "Embed",
    Blob(
        "weight_data",
        TAGGED,
        shape="weight_data_size // num_output, num_output",
        size="weight_data_size",
        role="other token out",
        scales="weight_data_int8_scale",
    ),
    _vector("bias_data", "num_output", when="bias_term"),
    Blob("weight_data_int8_scale", RAW, shape="1", when="int8_scale_term"),
)
_layer(
    "InnerProduct",
    Blob(
        "weight_data",
        TAGGED,
        shape="num_output, weight_data_size // num_output",
        size="weight_data_size",
        role="dense out in",
        scales="weight_data_int8_scales",
    ),
    _vector("bias_data", "num_output", when="bias_term"),
    Blob("weight_data_int8_scales", RAW, shape="num_output", when="int8_scale_term"),
    _result_scales("bottom_blob_int8_scales", when="int8_scale_term"),
)
for _type, _length in ("GroupNorm", "channels"), ("InstanceNorm", "channels"), ("LayerNorm", "affine_size"):
    _layer(_type, _vector("gamma_data", _length, when="affine"), _vector("beta_data", _length, when="affine"))

_DATA_STORAGES = {RAW: "load_type == 1", TAGGED: "load_type == 0", PACKED: "load_type in (3, 4, 6, 8)"}
_DATA_SHAPES = {
    "c, d, h, w": "d",
    "c, h, w": "c and not d",
    "h, w": "h and not (c or d)",
    "w": "w and not (h or c or d)",
}
_layer(
    "MemoryData",
    *[
        Blob("data", storage, shape=shape, when=f"{stored} and {ranked}")
        for storage, stored in _DATA_STORAGES.items()
        for shape, ranked in _DATA_SHAPES.items()
    ],
    requires="load_type in (0, 1, 3, 4, 6, 8)",
)
_layer("Normalize", _vector("scale_data", "scale_data_size"))
_layer(
    "Padding", Blob("per_channel_pad_data", RAW, shape="per_channel_pad_data_size", when="per_channel_pad_data_size")
)
_layer("PReLU", _vector("slope_data", "num_slope"))
_layer("Quantize", _result_scales("scale_data", "scale_data_size"))
_layer(
    "Requantize",
    _result_scales("scale_in_data", "scale_in_data_size"),
    _result_scales("scale_out_data", "scale_out_data_size"),
    Blob("bias_data", RAW, shape="bias_data_size", when="bias_data_size"),
)
_layer("RMSNorm", _vector("gamma_data", "affine_size", when="affine"))
_layer(
    "Scale",
    _vector("scale_data", "scale_data_size", when="scale_data_size != -233"),
    _vector("bias_data", "scale_data_size", when="scale_data_size != -233 and bias_term"),
)


def layout_tables() -> list[Table]:
    notation = (
        'A name is a param of the layer (see "Layer types") or one of its terms. A param that is not an integer counts '
        "as absent. Expressions are spelled as in Python: `//` divides and rounds down, and any number but 0 is true. "
        "A layer's blobs are in file order."
    )
    layouts = sorted(LAYOUTS.items(), key=lambda item: item[0].lower())
    blobs = [
        [f"`{name}`", f"`{blob.member}`", blob.storage, f"`[{blob.shape}]`", _code(blob.when) or "always", _notes(blob)]
        for name, layout in layouts
        for blob in layout.blobs
    ]
    terms = [
        [f"`{name}`", _code(layout.terms), _code(layout.requires)]
        for name, layout in layouts
        if layout.terms or layout.requires
    ]
    about_terms = "Names for the expressions to use, and what a layer's params must meet."
    return [
        Table("Blobs by layer", notation, ["Layer", "Member", "Storage", "Shape", "If", "Notes"], blobs),
        Table("Terms by layer", about_terms, ["Layer", "Terms", "Valid only if"], terms),
    ]


def _code(expression: str) -> str:
    return expression and f"`{expression}`"


def _notes(blob: Blob) -> str:
    axes = blob.role.split()[1:]
    notes = [
        f"axes {', '.join(axes)}" if len(axes) > 1 else "",
        f"gates {', '.join(blob.gates)}" if len(blob.gates) > 1 else "",
        f"exactly `{blob.size}` values" if blob.size else "",
        f"`{blob.groups}` groups" if blob.groups != "1" else "",
        f"`{blob.columns}` numbers a row" if blob.columns else "",
        f"scales in `{blob.scales}`" if blob.scales else "",
        "one scale per column" if blob.by_column else "",
    ]
    return "; ".join(filter(None, notes))
