"""The blobs of every built-in layer that has weights. Parsing, building, the fuzzer and the docs all read this."""

from __future__ import annotations

from ..fields import Table
from .notation import PACKED, RAW, TAGGED, Blob, Layout

_KERNELS = {  # by rank: the shape, the names of its axes, and the terms
    1: ("p1", "kw", "K = p1"),
    2: ("p11, p1", "kh kw", "p11 = p1; K = p11 * p1"),
    3: ("p21, p11, p1", "kd kh kw", "p11 = p1; p21 = p1; K = p21 * p11 * p1"),
}
_BROADCASTS = ["1", "M", "M, 1", "M, N", "1, N"]
_BLOCKS = (
    "packed = p18 >= 400; bits = p18 // 100; block = 32 << (p18 % 10); "
    "scaled = packed and p18 % 100 >= 10; int8 = p18 and not packed"
)
_VALID_BLOCKS = "(bits in (4, 6, 8) and p18 % 100 in (0, 1, 2, 10, 11, 12) if packed else p18 not in (4, 5, 6))"
_SOME_BLOCKS = "p18 = 0, 2, 400, 611, 802, 410"


def _vector(member: str, length: str, when: str = "") -> Blob:
    """A bias or another raw vector that PyTorch holds too."""
    return Blob(member, RAW, length, when, role="other out")


def _convolution(rank: int, kind: str, dynamic: str = "", grouped: bool = False, int8: bool = False) -> Layout:
    """`dynamic` is the param that makes the weights an input of the layer, so that the file holds none."""
    kernel, axes, terms = _KERNELS[rank]
    weight = Blob("weight_data", TAGGED, f"p0, p6 // p0 // K, {kernel}", size="p6", role=f"{kind} out in {axes}")
    rest, requires, samples = [_vector("bias_data", "p0", "p5")], "", ""
    if grouped:
        weight = weight._replace(groups="p7")
        terms, requires, samples = f"p7 = 1; {terms}", "p7 > 0 and p0 % p7 == 0", "p0 = p7, 2 * p7; "
    if int8:
        weight = weight._replace(scales="weight_data_int8_scales")
        rest += [
            Blob(weight.scales, RAW, "p7 if p8 % 100 == 1 else 1" if grouped else "p0", "p8"),
            Blob("bottom_blob_int8_scales", RAW, "1", "p8"),
            Blob("top_blob_int8_scales", RAW, "1", "p8 > 100"),
        ]
        samples += "p8 = 0, 1, 2, 101, 102; "
        if grouped:
            requires += " and p8 in (0, 1, 2, 101, 102)"
    if dynamic:
        weight = weight._replace(when=f"not {dynamic}")
        rest = [blob._replace(when=f"not {dynamic} and {blob.when}") for blob in rest]
        requires = requires and f"{dynamic} or ({requires})"
    return Layout(weight, *rest, terms=terms, requires=requires, samples=samples + "p6 = p0 * K, 3 * p0 * K")


def _recurrent(gates: int, biases: int, projected: bool = False) -> Layout:
    """A `projected` layer may have a hidden size other than its output size."""
    rows = f"{gates} * H" if gates > 1 else "H"
    columns = f"p1 // (D * {rows})"
    projection = [Blob("weight_hr_data", TAGGED, "D, p0, H", "H != p0")] if projected else []
    return Layout(
        Blob("weight_xc_data", TAGGED, f"D, {rows}, {columns}", scales="weight_xc_data_int8_scales"),
        Blob("bias_c_data", TAGGED, f"D, {biases}, H"),
        Blob("weight_hc_data", TAGGED, f"D, {rows}, p0", scales="weight_hc_data_int8_scales"),
        *projection,
        Blob("weight_xc_data_int8_scales", RAW, f"D, {rows}", "p8"),
        Blob("weight_hc_data_int8_scales", RAW, f"D, {rows}", "p8"),
        terms="D = 2 if p2 == 2 else 1; " + ("p3 = p0; H = p3" if projected else "H = p0"),
        samples=f"p2 = 0, 1, 2; p1 = D * {rows}, 3 * D * {rows}",
    )


def _packed(member: str, rows: str, columns: str, when: str = "packed") -> tuple[Blob, Blob, Blob]:
    """A block-quantized weight, its scales and its input scales."""
    scales = Blob(f"{member}_quantize_scales", RAW, f"{rows}, ({columns} + block - 1) // block", when)
    inputs = Blob(f"{member}_input_scales", RAW, columns, "scaled")
    weight = Blob(member, PACKED, f"{rows}, ({columns} * bits + 7) // 8", when, columns=columns)
    return weight._replace(scales=scales.member, input_scales=inputs.member), scales, inputs


def _gemm() -> Layout:
    packed, *scales = _packed("B_data", "N", "K")
    return Layout(
        Blob("A_data", TAGGED, "M, K", "p4 == 1 and not p2", scales="A_data_int8_scales"),
        Blob("A_data", TAGGED, "K, M", "p4 == 1 and p2", scales="A_data_int8_scales", by_column=True),
        Blob("B_data", TAGGED, "K, N", "p5 == 1 and not p3", "", "dense in out", "B_data_int8_scale"),
        Blob("B_data", TAGGED, "N, K", "p5 == 1 and p3 and not packed", "", "dense out in", "B_data_int8_scale"),
        packed,
        *[Blob("C_data", TAGGED, shape, f"p6 == 1 and p10 == {n}") for n, shape in enumerate(_BROADCASTS)],
        *scales,
        Blob("A_data_int8_scales", RAW, "M", "int8 and p4 == 1"),
        Blob("B_data_int8_scale", RAW, "1", "int8 and p5 == 1"),
        terms=f"M = p7; N = p8; K = p9; {_BLOCKS}",
        requires=f"{_VALID_BLOCKS} and (not packed or (p4, p5, p3) == (0, 1, 1)) and (p6 != 1 or -1 <= p10 <= 4)",
        samples=f"{_SOME_BLOCKS}; p2 = 0, 1 - packed; p3 = 1, 0 + packed; p4 = 0, 1 - packed; p5 = 1, 0 + packed; "
        "p7 = 1, 2, 3; p8 = 1, 2, 3; p9 = 1, 3, 37; p10 = -1, 0, 1, 2, 3, 4",
    )


def _attention() -> Layout:
    weights: list[Blob] = []
    block_scales, input_scales, int8_scales = [], [], []
    for name, rows, columns in ("q", "p0", "Q"), ("k", "p0", "p3"), ("v", "p0", "p4"), ("out", "Q", "p0"):
        member = f"{name}_weight_data"
        packed, blocks, inputs = _packed(member, rows, columns)
        suffix, length = ("scale", "1") if name == "out" else ("scales", rows)
        scales = Blob(f"{member}_int8_{suffix}", RAW, length, "int8")
        plain = Blob(member, TAGGED, f"{rows}, {columns}", "not packed", "", "dense out in", scales.member)
        weights += plain, packed, _vector(f"{name}_bias_data", rows)
        block_scales.append(blocks)
        input_scales.append(inputs)
        int8_scales.append(scales)
    return Layout(
        *weights + block_scales + input_scales + int8_scales,
        terms=f"p3 = p0; p4 = p0; Q = p2 // p0; {_BLOCKS}",
        requires=f"p2 % p0 == 0 and {_VALID_BLOCKS}",
        samples=f"p2 = p0, 3 * p0, 35 * p0; {_SOME_BLOCKS}",
    )


_DATA_SHAPES = {
    "p11": "p2, p11, p1, p0",
    "p2 and not p11": "p2, p1, p0",
    "p1 and not (p2 or p11)": "p1, p0",
    "p0 and not (p1 or p2 or p11)": "p0",
}
_DATA_STORAGES = {RAW: "p21 == 1", TAGGED: "p21 == 0", PACKED: "p21 in (3, 4, 6, 8)"}
_AFFINE = Layout(_vector("gamma_data", "p0", "p2"), _vector("beta_data", "p0", "p2"), terms="p2 = 1")

LAYOUTS: dict[str, Layout] = {
    "BatchNorm": Layout(*[_vector(f"{name}_data", "p0") for name in ("slope", "mean", "var", "bias")]),
    "Bias": Layout(_vector("bias_data", "p0")),
    "Convolution": _convolution(2, "conv", dynamic="p19", int8=True),
    "Convolution1D": _convolution(1, "conv", dynamic="p19"),
    "Convolution3D": _convolution(3, "conv"),
    "ConvolutionDepthWise": _convolution(2, "conv", dynamic="p19", grouped=True, int8=True),
    "ConvolutionDepthWise1D": _convolution(1, "conv", dynamic="p19", grouped=True),
    "ConvolutionDepthWise3D": _convolution(3, "conv", grouped=True),
    "Deconvolution": _convolution(2, "transposed", dynamic="p28"),
    "Deconvolution1D": _convolution(1, "transposed", dynamic="p28"),
    "Deconvolution3D": _convolution(3, "transposed"),
    "DeconvolutionDepthWise": _convolution(2, "transposed", dynamic="p28", grouped=True),
    "DeconvolutionDepthWise1D": _convolution(1, "transposed", dynamic="p28", grouped=True),
    "DeconvolutionDepthWise3D": _convolution(3, "transposed", grouped=True),
    "DeformableConv2D": _convolution(2, "conv"),
    "Dequantize": Layout(Blob("scale_data", RAW, "p0"), Blob("bias_data", RAW, "p1", "p1"), terms="p0 = 1"),
    "Embed": Layout(
        Blob("weight_data", TAGGED, "p3 // p0, p0", "", "p3", "other token out", "weight_data_int8_scale"),
        _vector("bias_data", "p0", "p2"),
        Blob("weight_data_int8_scale", RAW, "1", "p18"),
        samples="p1 = 1, 2, 5; p3 = p0 * p1",
    ),
    "Gemm": _gemm(),
    "GroupNorm": Layout(_vector("gamma_data", "p1", "p3"), _vector("beta_data", "p1", "p3"), terms="p3 = 1"),
    "GRU": _recurrent(gates=3, biases=4),
    "InnerProduct": Layout(
        Blob("weight_data", TAGGED, "p0, p2 // p0", "", "p2", "dense out in", "weight_data_int8_scales"),
        _vector("bias_data", "p0", "p1"),
        Blob("weight_data_int8_scales", RAW, "p0", "p8"),
        Blob("bottom_blob_int8_scales", RAW, "1", "p8"),
        samples="p2 = p0, 3 * p0",
    ),
    "InstanceNorm": _AFFINE,
    "LayerNorm": _AFFINE,
    "LSTM": _recurrent(gates=4, biases=4, projected=True),
    "MemoryData": Layout(
        *[
            Blob("data", storage, shape, f"{stored} and {ranked}")
            for storage, stored in _DATA_STORAGES.items()
            for ranked, shape in _DATA_SHAPES.items()
        ],
        terms="p21 = 1",
        requires="p21 in (0, 1, 3, 4, 6, 8)",
        samples="p0 = 3, 2, 0; p1 = p0 and 2, 0; p2 = p1 and 3, 0; p11 = p2 and 2, 0; p21 = 1, 0, 8",
    ),
    "MultiHeadAttention": _attention(),
    "Normalize": Layout(_vector("scale_data", "p3")),
    "Padding": Layout(Blob("per_channel_pad_data", RAW, "p6", "p6"), samples="p6 = 0, 1, 3"),
    "PReLU": Layout(_vector("slope_data", "p0")),
    "Quantize": Layout(Blob("scale_data", RAW, "p0"), terms="p0 = 1"),
    "Requantize": Layout(
        Blob("scale_in_data", RAW, "p0"),
        Blob("scale_out_data", RAW, "p1"),
        Blob("bias_data", RAW, "p2", "p2"),
        terms="p0 = 1; p1 = 1",
    ),
    "RMSNorm": Layout(_vector("gamma_data", "p0", "p2"), terms="p2 = 1"),
    "RNN": _recurrent(gates=1, biases=1),
    "Scale": Layout(
        _vector("scale_data", "p0", "p0 != -233"),
        _vector("bias_data", "p0", "p0 != -233 and p1"),
        samples="p0 = 1, 3, -233",
    ),
}


def layout_tables() -> list[Table]:
    notation = (
        "`pN` is the param with id N if it is an integer, else the default that the layer's terms give, else 0. "
        "Expressions are spelled as in Python: `//` divides and rounds down, and any number but 0 is true. "
        "A layer's blobs are in file order."
    )
    blobs = [
        [f"`{name}`", f"`{blob.member}`", blob.storage, f"`[{blob.shape}]`", _code(blob.when) or "always", _notes(blob)]
        for name, layout in LAYOUTS.items()
        for blob in layout.blobs
    ]
    terms = [
        [f"`{name}`", _code(layout.terms), _code(layout.requires)]
        for name, layout in LAYOUTS.items()
        if layout.terms or layout.requires
    ]
    about_terms = (
        "Work them out from left to right. `p11 = p1` gives the default of a param; "
        "any other term is a name for the expressions to use."
    )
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
        f"exactly `{blob.size}` values" if blob.size else "",
        f"`{blob.groups}` groups" if blob.groups != "1" else "",
        f"`{blob.columns}` numbers a row" if blob.columns else "",
        f"scales in `{blob.scales}`" if blob.scales else "",
        "one scale per column" if blob.by_column else "",
    ]
    return "; ".join(filter(None, notes))
