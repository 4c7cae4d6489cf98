"""The tapes that a lecture on backpropagation shows, after their backward pass."""

from minidl.nn import functional as F

import minidl
from minidl import nn


def named(name, value, requires_grad=False, device="cpu"):
    x = minidl.tensor(value, requires_grad=requires_grad, device=device)
    x.name = name
    return x


def recorded(model, x, target):
    with minidl.Tape() as tape:
        loss = F.mse_loss(model(x), target)
    loss.name = "loss"
    loss.backward()
    return tape


def two_two_one():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 1))
    weights = {"0.weight": [[1.0, -1.0], [2.0, 0.5]], "0.bias": [0.0, 1.0], "2.weight": [[3.0, -1.0]], "2.bias": [0.5]}
    model.load_state_dict({name: minidl.tensor(value) for name, value in weights.items()})
    return recorded(model, named("x", [[1.0, 2.0]]), named("y", [[1.0]]))


def batch_norm(device="cpu"):
    x = named("x", [[1.0, 2], [2, 0], [6, 4], [3, -2]], requires_grad=True, device=device)
    return recorded(nn.BatchNorm1d(2).to(device), x, named("y", [[0.0, 1], [1, 0], [1, 0], [0, 1]], device=device))
