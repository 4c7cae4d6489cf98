"""Whole models, started from PyTorch's weights, follow PyTorch step for step."""

import numpy as np
import pytest

import minidl
from benchmarks.workloads import INPUT_SHAPES, build

torch = pytest.importorskip("torch")


def train(library, model, batches):
    """The loss and gradients of each Adam step, then the final weights and running statistics."""
    optimizer, seen = library.optim.Adam(model.parameters()), []
    for images, labels in batches:
        optimizer.zero_grad()
        loss = library.nn.functional.cross_entropy(model(library.tensor(images)), library.tensor(labels))
        loss.backward()
        optimizer.step()
        seen += [loss.detach().numpy(), *(p.grad.numpy().copy() for p in model.parameters())]
    return seen + [value.numpy() for value in model.state_dict().values()]


@pytest.mark.parametrize("name", ["mlp", "cnn", "resnet20"])
def test_five_adam_steps_match_pytorch_in_float64(name):
    torch.manual_seed(0)
    theirs, ours = build(torch.nn, name).double(), build(minidl.nn, name).double()
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict({key: value.numpy() for key, value in theirs.state_dict().items()})
    rng = np.random.default_rng(0)
    batches = [(rng.normal(size=(4, *INPUT_SHAPES[name][1:])), rng.integers(0, 10, 4)) for _ in range(5)]

    for got, want in zip(train(minidl, ours, batches), train(torch, theirs, batches), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-8)
