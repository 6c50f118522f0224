"""Train a tiny network that tells which way a line runs, export it, and fine-tune it: python samples/make_net.py

Writes net.pt, its export net.onnx, the fine-tune tuned.pt, some images as x.npy, and what the fine-tune gives for them
as y.npy. Needs torch and onnx.
"""

from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
from torch import nn

FOLDER = Path(__file__).parent


def lines(count, noise):
    """Images of 8 by 8 pixels, each with a horizontal or a vertical line, and which of the two it is."""
    images, labels = noise * torch.rand(count, 1, 8, 8), torch.randint(2, (count,))
    for image, label, place in zip(images, labels, torch.randint(8, (count,)), strict=True):
        image.select(1 + int(label), int(place)).fill_(1)
    return images, labels


def train(net, noise, steps):
    optimizer = torch.optim.Adam(net.train().parameters(), 0.02)
    for _ in range(steps):
        images, labels = lines(32, noise)
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(images), labels).backward()
        optimizer.step()
    net.eval()


if __name__ == "__main__":
    torch.manual_seed(0)
    features = {"conv": nn.Conv2d(1, 4, 3), "norm": nn.BatchNorm2d(4), "relu": nn.ReLU(), "pool": nn.MaxPool2d(6)}
    net = nn.Sequential(OrderedDict(**features, flatten=nn.Flatten(), head=nn.Linear(4, 2)))
    x = lines(4, noise=0.6)[0]

    train(net, noise=0.1, steps=100)
    torch.save(net.state_dict(), FOLDER / "net.pt")
    torch.onnx.export(net, (x,), FOLDER / "net.onnx", input_names=["x"], output_names=["y"], dynamo=False)

    train(net, noise=0.6, steps=50)
    torch.save(net.state_dict(), FOLDER / "tuned.pt")
    np.save(FOLDER / "x.npy", x.numpy())
    np.save(FOLDER / "y.npy", net(x).detach().numpy())
