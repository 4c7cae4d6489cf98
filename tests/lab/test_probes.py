import copy
import random

import numpy as np
import pytest

import minidl
from minidl import lab, nn
from minidl.layers import functional as F

pytestmark = pytest.mark.usefixtures("plain_kernels")


def network(nn):
    return nn.Sequential(
        nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Tanh(), nn.Flatten(), nn.Linear(18, 4), nn.BatchNorm1d(4)
    )


def batch():
    rng = np.random.default_rng(0)
    return rng.normal(1, 2, size=(6, 2, 4, 5)), rng.integers(4, size=6)


@pytest.fixture
def twins():
    """The same model and batch in minidl and in PyTorch."""
    torch = pytest.importorskip("torch")
    minidl.manual_seed(0)
    ours, theirs = network(nn).double(), network(torch.nn).double()
    ours(minidl.tensor(batch()[0] * 2))
    theirs.load_state_dict({name: torch.tensor(value.numpy()) for name, value in ours.state_dict().items()})
    return (ours, *map(minidl.tensor, batch())), (theirs, *map(torch.tensor, batch())), torch


def test_channel_statistics_match_pytorch(twins):
    (model, x, _), (reference, h, _), _ = twins
    found = lab.channel_statistics(model, x)
    assert [row.layer for row in found] == ["0", "1", "2", "3", "4", "5", ""]
    for row, layer in zip(found, reference, strict=False):
        h = layer(h).detach()
        axes = (0, *range(2, h.ndim))
        assert row.kind == type(layer).__name__
        np.testing.assert_allclose(row.mean, h.mean(axes), atol=1e-12)
        np.testing.assert_allclose(row.var, h.var(axes, correction=0), atol=1e-12)


def test_statistics_gap_gives_what_pytorch_would_store(twins):
    (model, x, _), (reference, theirs, _), _ = twins
    before = copy.deepcopy(reference)
    reference[1].momentum = reference[5].momentum = 1.0
    reference(theirs)
    found = lab.statistics_gap(model, x)
    assert [row.layer for row in found] == ["1", "5"]
    for row in found:
        old, new = before[int(row.layer)], reference[int(row.layer)]
        expected = old.running_mean, old.running_var, new.running_mean, new.running_var
        np.testing.assert_allclose(row[1:], np.stack(expected), atol=1e-12)


def test_along_gradient_matches_sgd_steps_in_pytorch(twins):
    ours, (reference, x, labels), torch = twins

    def measure(model):
        model.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        return loss.item(), torch.cat([p.grad.flatten() for p in model.parameters()])

    path = lab.along_gradient(*ours, steps=[0.1, 1.0])
    for step, loss, change in zip(path.steps, path.losses, path.gradient_changes, strict=True):
        model = copy.deepcopy(reference)
        start, gradient = measure(model)
        with torch.no_grad():
            for p in model.parameters():
                p -= step * p.grad
        end, moved = measure(model)
        assert (path.loss, path.gradient_norm) == pytest.approx((start, gradient.norm().item()))
        assert (loss, change) == pytest.approx((end, (moved - gradient).norm().item()))


def test_top_eigenvalue_matches_the_full_hessian_from_pytorch(twins):
    ours, (reference, x, labels), torch = twins
    parameters = list(reference.parameters())
    loss = torch.nn.functional.cross_entropy(reference(x), labels)
    gradient = torch.cat([g.flatten() for g in torch.autograd.grad(loss, parameters, create_graph=True)])
    rows = [torch.cat([h.flatten() for h in torch.autograd.grad(g, parameters, retain_graph=True)]) for g in gradient]
    expected = np.linalg.eigvalsh(torch.stack(rows).numpy())[-1]
    assert lab.top_hessian_eigenvalue(*ours) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("curvatures", [[-9.0, 2.0, 1.0], [-3.0, -1.0], [4.0], [0.0, 0.0]])
def test_top_eigenvalue_is_the_most_positive(curvatures):
    model = nn.Linear(len(curvatures), 1, bias=False)

    def loss(*_):
        return (minidl.tensor(curvatures) * model.weight**2).sum() / 2

    found = lab.top_hessian_eigenvalue(model, minidl.ones(1, len(curvatures)), None, loss)
    assert found == pytest.approx(max(curvatures), abs=1e-4)


class Restless(nn.Module):
    """Changes every kind of state in every call."""

    def __init__(self):
        self.calls, self.history, self.total, self.rng = 0, [], np.zeros(4), np.random.default_rng(0)
        self.unused = nn.Parameter(minidl.ones(2))
        self.register_buffer("scratch", minidl.zeros(4), persistent=False)

    def forward(self, x):
        self.calls += 1
        self.history.append(random.random() + np.random.rand())
        self.total += self.rng.normal()
        self.scratch += x.detach().mean(0)
        self.last = x
        return x


def snapshot(model):
    restless = model[-1]
    return (
        [t.tolist() for t in (*model.parameters(), *model.buffers())],
        [None if p.grad is None else p.grad.tolist() for p in model.parameters()],
        [(m.training, list(vars(m)), m._has_hooks()) for m in model.modules()],
        (restless.calls, list(restless.history), restless.total.tolist(), id(restless.last)),
        (restless.rng.bit_generator.state, random.getstate(), np.random.get_state()[1].tolist()),
        np.random.get_state()[2],
    )


PROBES = {
    "channel_statistics": lambda model, x, _: lab.channel_statistics(model, x),
    "statistics_gap": lambda model, x, _: lab.statistics_gap(model, x),
    "along_gradient": lambda *arguments: lab.along_gradient(*arguments, steps=[0.5]),
    "top_hessian_eigenvalue": lambda *arguments: lab.top_hessian_eigenvalue(*arguments, tolerance=0.1),
}


@pytest.mark.parametrize("probe", PROBES.values(), ids=PROBES)
def test_a_probe_leaves_no_trace(probe):
    model = nn.Sequential(*network(nn), nn.Dropout(0.5), Restless())
    model[5].eval()
    x, labels = minidl.tensor(batch()[0], minidl.float32), minidl.tensor(batch()[1])
    F.cross_entropy(model(x), labels).backward()
    pending = F.cross_entropy(model(x), labels)
    before = snapshot(model)
    minidl.manual_seed(1)
    expected_draws = minidl.rand(3).tolist()
    minidl.manual_seed(1)

    with minidl.no_grad():
        probe(model, x, labels)
    with pytest.raises(ValueError, match="shape"):
        probe(model, x[:, :, :3], labels)  # fails halfway, after the first norm has run

    assert snapshot(model) == before
    assert minidl.rand(3).tolist() == expected_draws
    pending.backward()


def test_every_step_meets_the_same_dropout_mask():
    model = nn.Sequential(network(nn), nn.Dropout(0.5)).double()
    path = lab.along_gradient(model, *map(minidl.tensor, batch()), steps=[0.0])
    assert (path.losses[0], path.gradient_changes[0]) == (path.loss, 0)


def test_the_device_does_not_matter(cuda_device):
    model, found = network(nn).double(), []
    for device in ("cpu", cuda_device):
        arguments = model.to(device), *(minidl.tensor(array, device=device) for array in batch())
        variances = lab.channel_statistics(*arguments[:2])[0].var, lab.statistics_gap(*arguments[:2])[0].batch_var
        losses = lab.along_gradient(*arguments, steps=[0.1]).losses
        found.append(np.hstack([*variances, losses, lab.top_hessian_eigenvalue(*arguments)]))
    np.testing.assert_allclose(*found, rtol=1e-6)


def test_a_frozen_model_is_refused():
    with pytest.raises(ValueError, match="no parameter that requires grad"):
        lab.along_gradient(network(nn).requires_grad_(False), *map(minidl.tensor, batch()), steps=[1])


def test_sizes_by_depth_are_those_of_a_plain_pass():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    x, labels = minidl.randn(5, 3), minidl.randint(2, (5,))
    first, last = lab.sizes_by_depth(model, x, labels)
    assert model[0].weight.grad is None
    nn.functional.cross_entropy(model(x), labels).backward()
    assert first == (
        "0",
        *(pytest.approx(each.item()) for each in (model[0](x).square().mean().sqrt(), model[0].weight.grad.norm())),
    )
    assert last.gradient == pytest.approx(model[2].weight.grad.norm().item())
