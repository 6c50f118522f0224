"""The kinds of thing that people give to `torch.save`, each with a function that uses it as its owner would."""

import pytest

torch = pytest.importorskip("torch")
nn = torch.nn
X = torch.linspace(-1, 1, 8).reshape(2, 4)


class Net(nn.Module):
    """It has tied weights, and state that is no tensor."""

    def __init__(self, gain=1.0):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4)
        self.last.weight, self.gain = self.first.weight, gain

    def forward(self, x):
        return self.last(self.norm(self.first(x)).tanh()) * self.gain

    def get_extra_state(self):
        return {"gain": self.gain}

    def set_extra_state(self, state):
        self.gain = state["gain"]


class Wrapper(torch.Tensor):
    """A subclass with no storage of its own, like DTensor: it states a dtype, and an attribute has the values."""

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return function(*(arg.inner if isinstance(arg, cls) else arg for arg in args), **kwargs or {})


def output(net):
    return net(X.to(next(net.parameters(), X).dtype)).detach().double().numpy()


def restored(fresh, state):
    fresh.load_state_dict(state)
    return fresh


def stepped(net, optimizer):
    optimizer.zero_grad()
    net(X.to(net.first.bias.dtype)).square().sum().backward()
    optimizer.step()
    return net


def state_dict():
    return Net(gain=0.5).state_dict(), lambda state: output(restored(Net(), state))


def module():
    def run(net):
        assert net.first.weight is net.last.weight
        return output(net.float())

    return Net(), run


def recurrent():
    return nn.LSTM(4, 3), lambda net: net.float()(X)[0].detach().numpy()


def training_state():
    net = Net()
    stepped(net, optimizer := torch.optim.Adam(net.parameters(), eps=0.1))
    for state in optimizer.state.values():
        state["step"] += 1000

    def run(found):
        net = restored(Net(), found["net"])
        optimizer = restored(torch.optim.Adam(net.parameters()), found["optimizer"])
        stepped(net, optimizer)
        assert [int(state["step"]) for state in optimizer.state.values()] == [1002] * 5
        return output(net)

    return {"net": net.state_dict(), "optimizer": optimizer.state_dict()}, run


def pickled_optimizer():
    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), 0.01, momentum=0.9)
    if has_stepped := bool(torch.rand(()) < 0.5):
        stepped(net, optimizer)

    def run(found):
        net, optimizer = found["net"], found["optimizer"]
        assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, net.parameters()))
        assert all((parameter in optimizer.state) == has_stepped for parameter in net.parameters())
        return output(stepped(net, optimizer))

    return {"net": net, "optimizer": optimizer}, run


def quantized():
    def make():
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)), {nn.Linear})

    return make().state_dict(), lambda state: output(restored(make(), state))


def quantized_convolution():
    def make():
        return torch.ao.nn.quantized.Conv1d(2, 2, 1)

    def run(state):
        return restored(make(), state)(torch.quantize_per_tensor(X[None], 0.1, 9, torch.quint8)).dequantize().numpy()

    net = make()
    net.set_weight_bias(torch.quantize_per_tensor(torch.randn(2, 2, 1), 0.05, 0, torch.qint8), torch.rand(2) + 3)
    return net.state_dict(), run


def wrapped():
    def run(found):
        assert found["w"].dtype == found["w"].inner.dtype
        return (X @ found["w"].inner.float() + found["b"].float()).numpy()

    return {"w": Wrapper(torch.randn(4, 4) / 2), "b": torch.randn(4)}, run


def sparse():
    sparse_dimensions = int(torch.randint(1, 3, ()))

    def run(found):
        assert found["w"].is_coalesced() and found["w"].sparse_dim() == sparse_dimensions
        return (X @ found["w"].to_dense().float()).numpy()

    return {"w": torch.randn(4, 4).relu().to_sparse(sparse_dimensions)}, run


KINDS = [state_dict] * 3 + [module, recurrent, training_state, training_state, pickled_optimizer]
KINDS += [quantized, quantized_convolution, wrapped, sparse]
