"""A grammar of small PyTorch networks, and the tools that people export them with.

Every block takes and gives an array of the shape `(1, POSITIONS, width)`, so any sequence of blocks is a network.
"""

import copy
import hashlib
import logging
import shutil
from pathlib import Path
from random import Random
from typing import NamedTuple

import pytest
from hypothesis import strategies as st

from tests.support import exports
from tests.support.exports import nn, torch

F = nn.functional
POSITIONS = 6
SUPPORTED, UNSUPPORTED = {}, {}


class Block(nn.Module):
    """Some layers, parameters and buffers, and a function of the block and its input."""

    def __init__(self, compute, buffers=None, **parts):
        super().__init__()
        self.compute = compute
        for name, part in parts.items():
            setattr(self, name, part if isinstance(part, nn.Module) else nn.Parameter(part))
        for name, values in (buffers or {}).items():
            self.register_buffer(name, values)

    def forward(self, x):
        return self.compute(self, x)


def supported(make):
    SUPPORTED[make.__name__] = make


def unsupported(make):
    """An idiom for which tensorio has no recipe. It may refuse such a network, but must not get it wrong."""
    UNSUPPORTED[make.__name__] = make


def matrix(rows, columns):
    return torch.randn(rows, columns) / columns**0.5


def on_image(*layers):
    def compute(block, x):
        image = x.transpose(1, 2).reshape(1, -1, 2, POSITIONS // 2)
        return block.layers(image).reshape(1, -1, POSITIONS).transpose(1, 2)

    return Block(compute, layers=nn.Sequential(*layers))


def attended(q, k, v, scale=1.0):
    q, k, v = (part.reshape(1, POSITIONS, 2, -1).transpose(1, 2) for part in (q, k, v))
    scores = q @ k.transpose(2, 3)
    scores = scores if scale == 1 else scores * scale
    return (scores.softmax(-1) @ v).transpose(1, 2).reshape(1, POSITIONS, -1)


# Each block is made of its width, and of `pick`, which chooses one of its arguments.


@supported
def dense(n, pick):
    return nn.Linear(n, n, bias=pick(True, False))


@supported
def perceptron(n, pick):
    return nn.Sequential(nn.Linear(n, 2 * n), pick(nn.GELU, nn.ReLU, nn.SiLU)(), nn.Linear(2 * n, n))


@supported
def matrix_on_the_right(n, pick):
    return Block(lambda m, x: x @ m.weight + m.bias, weight=matrix(n, n), bias=torch.zeros(n))


@supported
def dense_with_norm(n, pick):
    layers = nn.Sequential(nn.Linear(n, n), nn.BatchNorm1d(n))
    return Block(lambda m, x: x + m.layers(x.mean(1)), layers=layers)


@supported
def convolution(n, pick):
    return on_image(nn.Conv2d(n, n, pick(1, 3), padding="same", groups=pick(1, 2, n), bias=pick(True, False)))


@supported
def convolutions_with_norms(n, pick):
    groups, bias, epsilon = pick(1, 1, 2, n), pick(True, False), pick(1e-5, 1e-3)
    pairs = [(nn.Conv2d(n, n, 3, 1, 1, groups=groups, bias=bias), nn.BatchNorm2d(n, epsilon)) for _ in range(2)]
    return on_image(*pairs[0], nn.SiLU(), *pairs[1])


@supported
def transposed_convolution(n, pick):
    return on_image(nn.ConvTranspose2d(n, n, 3, padding=1, groups=pick(1, 2)), pick(nn.BatchNorm2d, nn.Identity)(n))


@supported
def norm(n, pick):
    return pick(nn.LayerNorm(n), on_image(nn.BatchNorm2d(n)), on_image(nn.GroupNorm(2, n)))


@supported
def slopes(n, pick):
    return on_image(nn.PReLU(n))


@supported
def weight_norm(n, pick):
    return nn.utils.parametrizations.weight_norm(nn.Linear(n, n), dim=pick(0, 1))


@supported
def recurrent(n, pick):
    both = pick(False, True)
    layer = pick(nn.LSTM, nn.GRU)(n, n // (1 + both), batch_first=True, bidirectional=both)
    return Block(lambda m, x: m.layer(x)[0], layer=layer)


@supported
def attention(n, pick):
    other = pick(lambda x: x, torch.tanh)
    layer = nn.MultiheadAttention(n, 2, batch_first=True)
    return Block(lambda m, x: x + m.layer(x, other(x), other(x), need_weights=False)[0], layer=layer)


@supported
def attention_with_a_scaled_query(n, pick):
    def compute(m, x):
        return attended(F.linear(x, m.query * (n // 2) ** -0.5), m.k(x), m.v(x))

    return Block(compute, query=matrix(n, n), k=nn.Linear(n, n, bias=False), v=nn.Linear(n, n))


@supported
def joined_projections(n, pick):
    def compute(m, x):
        weight, bias = torch.cat([m.q.weight, m.k.weight, m.v.weight]), torch.cat([m.q.bias, m.k.bias, m.v.bias])
        return attended(*F.linear(x, weight, bias).chunk(3, -1), scale=(n // 2) ** -0.5)

    return Block(compute, **{name: nn.Linear(n, n) for name in "qkv"})


@supported
def layer_that_runs_twice(n, pick):
    return Block(lambda m, x: m.layer(m.layer(x).tanh()), layer=nn.Linear(n, n))


@supported
def tied_decoder(n, pick):
    return Block(lambda m, x: m.encode(x).tanh() @ m.encode.weight, encode=nn.Linear(n, 2 * n))


@supported
def positions(n, pick):
    return Block(lambda m, x: x + m.table[:POSITIONS], table=matrix(pick(POSITIONS, 16), n))


@unsupported
def token_that_equals_a_position(n, pick):
    """As in DINOv2. `Design.network` makes the two equal, so that some exporters merge them."""
    table = matrix(POSITIONS + 1, n)[None]
    return Block(
        lambda m, x: (x + m.token).tanh() * m.table[:, :1] + m.table[:, 1:], table=table, token=torch.zeros(1, 1, n)
    )


@supported
def anchors(n, pick):
    grid = torch.arange(POSITIONS * n).reshape(POSITIONS, n) % 5 + 0.5
    return Block(lambda m, x: m.layer(x + grid), layer=nn.Linear(n, n))


@supported
def normalizer(n, pick):
    compute = pick(
        lambda m, x: (x - m.running_mean) / torch.sqrt(m.running_var + 1e-8),
        lambda m, x: (x - m.running_mean) * torch.rsqrt(m.running_var + 1e-5),
        lambda m, x: (x - m.running_mean) / (m.running_var.sqrt() + 1e-2),
    )
    return Block(compute, {"running_mean": torch.zeros(n), "running_var": torch.ones(n)})


@supported
def normalizer_that_counts(n, pick):
    buffers = {"running_mean": torch.zeros(n), "running_var": torch.ones(n) * 90, "steps": torch.tensor(77)}
    return Block(lambda m, x: (x - m.running_mean) / torch.sqrt(m.running_var / m.steps), buffers)


@supported
def gain(n, pick):
    compute = pick(lambda m, x: x * m.weight.exp(), lambda m, x: x * (1 + m.weight), lambda m, x: x * m.weight)
    return Block(compute, weight=torch.randn(pick(n, n, 1)) / 2)


@supported
def pruned(n, pick):
    mask = (torch.rand(n, n) < pick(0.3, 0.8)).float()
    return Block(
        lambda m, x: F.linear(x, m.weight_orig * m.weight_mask), {"weight_mask": mask}, weight_orig=matrix(n, n)
    )


@supported
def layer_scale(n, pick):
    def compute(m, x):
        return x + F.linear(x, m.layer.weight * m.gamma[:, None], m.layer.bias * m.gamma)

    return Block(compute, layer=nn.Linear(n, n), gamma=torch.full((n,), 0.5))


@supported
def weighted_sum(n, pick):
    return Block(lambda m, x: m.w[0] * x + m.w[1] * x.tanh(), w=pick(torch.ones(2), torch.rand(2) + 0.5))


@supported
def norm_of_two_convolutions(n, pick):
    def compute(m, x):
        return (m.norm(m.one(x.mT)) + m.norm(m.other(x.mT)).tanh()).mT

    return Block(compute, one=nn.Conv1d(n, n, 1), other=nn.Conv1d(n, n, 1, bias=False), norm=nn.BatchNorm1d(n))


@supported
def gates(n, pick):
    """ncnn holds the scalars among its settings, and the open bound as the largest float."""
    return Block(lambda m, x: (x * m.a).clamp(min=0.5) + x.tanh() * m.b, a=torch.tensor(0.718281), b=torch.tensor(0.0))


@unsupported
def bounds(n, pick):
    buffers = {"low": torch.zeros(n), "high": torch.rand(n) + 1}
    return Block(lambda m, x: m.low + x.sigmoid() * (m.high - m.low), buffers)


@unsupported
def symmetric_bounds(n, pick):
    high = torch.rand(n) + 1
    return Block(lambda m, x: x.tanh() * ((m.high - m.low) / 2) + (m.high + m.low) / 2, {"low": -high, "high": high})


@unsupported
def gate_and_its_complement(n, pick):
    return Block(lambda m, x: x * m.gate + x.tanh() * (1 - m.gate), gate=torch.ones(n))


@unsupported
def deviation_and_its_logarithm(n, pick):
    return Block(lambda m, x: x * m.log_std.exp() + (x.tanh() - m.log_std), log_std=torch.zeros(n))


@unsupported
def guarded_normalizer(n, pick):
    return Block(lambda m, x: torch.where(m.std > 1, x / m.std, x), {"std": torch.rand(n) + 0.5})


@unsupported
def order_and_its_inverse(n, pick):
    def compute(m, x):
        return m.layer(x[..., m.order])[..., m.order.argsort()]

    return Block(compute, {"order": torch.randperm(n)}, layer=nn.Linear(n, n))


@unsupported
def unit_length(n, pick):
    return Block(lambda m, x: F.linear(x, m.w / m.w.norm() * 4), w=matrix(n, n))


@unsupported
def spectral_norm(n, pick):
    weight = matrix(n, n)
    left, _, right = torch.linalg.svd(weight)
    buffers = {"weight_u": left[:, 0].clone(), "weight_v": right[0].clone()}

    def compute(m, x):
        return F.linear(x, m.weight_orig / (m.weight_u[None] @ m.weight_orig @ m.weight_v[:, None]))

    return Block(compute, buffers, weight_orig=weight)


@unsupported
def constant_factor(n, pick):
    factor = pick(3, 0.25, n**-0.5)
    return Block(lambda m, x: F.linear(x, m.w * factor), w=matrix(n, n))


@unsupported
def scalar_of_a_weight(n, pick):
    return Block(lambda m, x: m.layer(x) * m.layer.weight.norm(), layer=nn.Linear(n, n))


@unsupported
def blend(n, pick):
    compute = pick(
        lambda m, x: m.a * x + (1 - m.a) * x.tanh(),
        lambda m, x: m.a * x + (m.a * 2) * x.tanh(),
        lambda m, x: m.a.sigmoid() * x,
    )
    return Block(compute, a=torch.tensor(pick(0.5, 0.3)))


@unsupported
def normalized_sum(n, pick):
    def compute(m, x):
        w = m.w / (m.w.sum() + 1e-4)
        return w[0] * x + w[1] * x.tanh()

    return Block(compute, w=torch.ones(2))


@unsupported
def low_rank_update(n, pick):
    def compute(m, x):
        return F.linear(x, m.weight + m.up @ m.down)

    return Block(compute, weight=matrix(n, n), down=matrix(2, n), up=torch.zeros(n, 2))


@unsupported
def sum_of_weights(n, pick):
    return Block(lambda m, x: F.linear(x, m.w + m.w.T, m.a + m.b), w=matrix(n, n), a=torch.randn(n), b=torch.zeros(n))


@unsupported
def two_norms(n, pick):
    return on_image(nn.Conv2d(n, n, 1), nn.BatchNorm2d(n), nn.BatchNorm2d(n))


class Design(NamedTuple):
    """All that decides a network and its export."""

    blocks: tuple[str, ...]
    width: int
    seed: int
    is_trained: bool
    exporter: str
    quantizer: str

    @property
    def is_supported(self):
        """An untrained network has many equal tensors, which `update` may be unable to tell apart.

        An optimizer of graphs merges weights in ways that have no recipe.
        """
        return self.is_trained and self.quantizer not in OPTIMIZERS and all(name in SUPPORTED for name in self.blocks)

    def network(self):
        torch.manual_seed(self.seed)

        def pick(*options):
            return options[torch.randint(len(options), ())]

        net = nn.Sequential(*((SUPPORTED | UNSUPPORTED)[name](self.width, pick) for name in self.blocks)).eval()
        net.shape = (1, POSITIONS, self.width)
        net = moved(net, self.seed, 0.3) if self.is_trained else net
        for block in (block for block in net if hasattr(block, "token")):
            block.token.data.copy_(block.table[:, :1])
        return net

    def export(self, net, cache):
        """The path of the export, which is made unless the folder `cache` has it."""
        folder = cache / hashlib.sha256(repr(self).encode() + Path(__file__).read_bytes()).hexdigest()[:16]
        if not folder.exists():
            path = exports.export(net, self.exporter, cache / "unfinished")
            if self.quantizer:
                quantize(path, self.quantizer, net)
            shutil.move(path.parent, folder)
        return folder / ("net.ncnn.param" if self.exporter == "pnnx" else "net.onnx")


QUANTIZERS = ("float16", "dynamic", "dynamic per channel", "QDQ", "QDQ per channel", "QOperator", "4 bits", "4 bits ±")
OPTIMIZERS = ("optimized basic", "optimized extended")


@st.composite
def designs(draw):
    blocks = draw(st.lists(st.sampled_from(list(SUPPORTED)), max_size=2))
    # Hypothesis favours the first of some options and repeats its choices; a seeded generator spreads them evenly.
    random = Random(f"{draw(st.integers(0, 1 << 32))}{blocks}")
    blocks += random.choices(list(SUPPORTED), k=2)
    if random.random() < 0.3:
        blocks[random.randrange(len(blocks))] = random.choice(list(UNSUPPORTED))
    (exporter,) = random.choices(exports.EXPORTERS, [6, 2, 2])
    quantizer = random.choice(QUANTIZERS + OPTIMIZERS) if exporter != "pnnx" and random.random() < 0.6 else ""
    width = random.choice([8, 16, 32])
    return Design(tuple(blocks), width, random.randrange(1 << 16), random.random() < 0.85, exporter, quantizer)


def inputs(net, count):
    return torch.randn(count, *net.shape, generator=torch.Generator().manual_seed(0))


def moved(net, seed, share, names=None):
    """A copy in which the tensors of some names, by default all, have moved by a share of their size."""
    net, generator = copy.deepcopy(net), torch.Generator().manual_seed(seed)
    for name, values in net.state_dict().items():
        if name.endswith("mask") or not (names is None or name in names):
            continue
        noise = torch.randn(values.shape, generator=generator) * share
        if name.endswith("order"):
            values.copy_(torch.randperm(len(values), generator=generator))
        elif not values.is_floating_point():
            values.add_(3)
        elif name.endswith("running_var"):
            values.mul_(noise.exp())
        else:
            values.add_(noise * (values.square().mean().sqrt() or 0.3))
    return net


def quantize(path, quantizer, net, **options):
    """Replace an ONNX model with what one of onnxruntime's tools makes of it."""
    onnx, tools = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime.quantization")
    model, per_channel = onnx.load(path), quantizer.endswith("per channel")
    logging.disable(logging.WARNING)
    try:
        if quantizer == "float16":
            from onnxruntime.transformers.float16 import convert_float_to_float16

            onnx.save(convert_float_to_float16(model, keep_io_types=True), path)
        elif quantizer.startswith("optimized"):
            import onnxruntime

            settings, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
            settings.graph_optimization_level = getattr(levels, f"ORT_ENABLE_{quantizer.split()[1].upper()}")
            settings.optimized_model_filepath = str(path)
            onnxruntime.InferenceSession(model.SerializeToString(), settings)
        elif quantizer.startswith("4 bits"):
            from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

            tool = MatMulNBitsQuantizer(model, block_size=16, is_symmetric=quantizer.endswith("±"))
            tool.process()
            onnx.save(tool.model.model, path)
        elif quantizer.startswith("dynamic"):
            tools.quantize_dynamic(model, path, per_channel=per_channel, weight_type=tools.QuantType.QUInt8, **options)
        else:
            feeds = ({model.graph.input[0].name: x.numpy()} for x in inputs(net, 16) * 1.3)
            reader = type("Reader", (), {"get_next": lambda _: next(feeds, None)})()
            form = tools.QuantFormat[quantizer.split()[0]]
            tools.quantize_static(
                model, path, reader, form, per_channel=per_channel, activation_type=tools.QuantType.QUInt8, **options
            )
    finally:
        logging.disable(logging.NOTSET)
