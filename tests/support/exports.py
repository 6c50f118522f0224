"""Small PyTorch networks with every kind of layer that exporters rewrite, their real exports, and the runtimes."""

import copy
import importlib.util
import subprocess
import warnings
from pathlib import Path

import pytest

from tests.support import missing
from tests.support.runtimes import runner

torch = pytest.importorskip("torch")
nn = torch.nn

EXPORTERS = ("torchscript", "dynamo", "pnnx")


class Convolutions(nn.Module):
    shape = (1, 3, 8, 8)

    def __init__(self):
        super().__init__()
        layers = [
            (nn.Conv2d(3, 8, 3, bias=False), 1e-5),
            (nn.Conv2d(8, 8, 3, padding=1), 1e-3),
            (nn.Conv2d(8, 8, 3, padding=1, groups=2), 1e-5),
            (nn.Conv2d(8, 8, 3, padding=1, groups=8, bias=False), 1e-5),
            (nn.ConvTranspose2d(8, 8, 2), 1e-5),
            (nn.ConvTranspose2d(8, 12, 2, groups=2, bias=False), 1e-5),
        ]
        self.blocks = nn.Sequential(
            *(nn.Sequential(conv, nn.BatchNorm2d(conv.out_channels, eps), nn.Tanh()) for conv, eps in layers)
        )
        self.alone = nn.BatchNorm2d(12)
        self.slope = nn.PReLU(12)
        self.head = nn.Sequential(nn.Linear(12, 12), nn.BatchNorm1d(12), nn.Tanh(), nn.Linear(12, 5))

    def forward(self, x):
        return self.head(self.slope(self.alone(self.blocks(x))).mean((2, 3)))


class Recurrent(nn.Module):
    shape = (5, 1, 6)

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 4, 2, bidirectional=True)
        self.gru = nn.GRU(8, 4, bidirectional=True)
        self.forwards = nn.LSTM(8, 5)
        self.last = nn.GRU(5, 5)

    def forward(self, x):
        for layer in (self.lstm, self.gru, self.forwards, self.last):
            x = layer(x)[0]
        return x


class Attention(nn.Module):
    shape = (1, 6, 16)

    def __init__(self):
        super().__init__()
        self.normed = nn.utils.parametrizations.weight_norm(nn.Conv1d(6, 6, 3, padding=1))
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
        self.cross = nn.MultiheadAttention(16, 2, batch_first=True)
        self.norm = nn.LayerNorm(16)
        self.first = nn.Linear(16, 16)
        self.bare = nn.Parameter(torch.randn(7, 16))

    def forward(self, x):
        x = self.normed(x)
        x = self.norm(x + self.attention(x, x, x, need_weights=False)[0])
        x = self.cross(x, x.tanh(), x.sigmoid(), need_weights=False)[0]
        return nn.functional.linear(self.first(x).tanh(), self.bare)


def trained(net, seed):
    """A copy in which every parameter and statistic has moved, as after training."""
    net, generator = copy.deepcopy(net).eval(), torch.Generator().manual_seed(seed)
    for name, values in net.state_dict().items():
        if name.endswith("running_var"):
            values.mul_(torch.rand(values.shape, generator=generator) + 0.3)
        elif values.is_floating_point():
            values.add_(torch.randn(values.shape, generator=generator) * 0.1)
    return net


def arrays_of(net):
    return {name: values.numpy().copy() for name, values in net.state_dict().items()}


def example_input(net):
    return torch.randn(net.shape, generator=torch.Generator().manual_seed(0))


def export(net, exporter, folder, x=None):
    """The path of the model that an exporter makes with its default settings."""
    x = example_input(net) if x is None else x
    folder.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if exporter != "pnnx":
            pytest.importorskip("onnxscript" if exporter == "dynamo" else "onnx")
            torch.onnx.export(net, (x,), folder / "net.onnx", dynamo=exporter == "dynamo", verbose=False)
            return folder / "net.onnx"
        package = importlib.util.find_spec("pnnx") or missing("pnnx")
        torch.jit.trace(net, x, check_trace=False).save(folder / "net.pt")
    shape = str(list(x.shape)).replace(" ", "") + ("" if x.is_floating_point() else "i64")
    program = Path(package.origin).with_name("pnnx")
    subprocess.run([program, "net.pt", f"inputshape={shape}"], cwd=folder, check=True, capture_output=True)
    return folder / "net.ncnn.param"


def run(path, x):
    """What the format's own runtime computes, as a flat array."""
    return run_all(path, [x])[0]


def run_all(path, inputs):
    run = runner(path)
    return [run(x.numpy())[0].ravel() for x in inputs]
