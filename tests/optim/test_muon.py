import numpy as np
import pytest

import minidl
from minidl import optim

SETTINGS = [
    {},
    {"nesterov": False, "weight_decay": 0, "ns_steps": 3, "momentum": 0.6},
    {"adjust_lr_fn": "match_rms_adamw", "ns_coefficients": (1.5, -0.5, 0.0), "eps": 100.0},
]


def trained(library, shape, settings, device="cpu"):
    rng = np.random.default_rng(0)
    w = library.tensor(rng.normal(size=shape), device=device, requires_grad=True)
    optimizer = library.optim.Muon([w], lr=0.1, **settings)
    for _ in range(3):
        w.grad = library.tensor(rng.normal(size=shape), device=device)
        optimizer.step()
    return np.array([w.tolist(), optimizer.state[w]["momentum_buffer"].tolist()])


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("shape", [(3, 8), (8, 3)])
def test_it_matches_pytorch_without_the_rounding_to_bfloat16(shape, settings, device, monkeypatch):
    torch = pytest.importorskip("torch")
    found = trained(minidl, shape, settings, device)
    np.testing.assert_allclose(found, trained(torch, shape, settings), atol=0.02)
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    np.testing.assert_allclose(found, trained(torch, shape, settings), atol=1e-12)


def test_a_convergent_iteration_gives_the_factors_of_the_svd(device):
    g = np.random.default_rng(0).normal(size=(4, 2, 3, 3))
    w = minidl.zeros(g.shape, dtype=minidl.float64, device=device, requires_grad=True)
    w.grad = minidl.tensor(g, device=device)
    optim.Muon([w], lr=1, ns_coefficients=(1.5, -0.5, 0), ns_steps=30).step()
    u, _, vt = np.linalg.svd(g.reshape(4, -1), full_matrices=False)
    np.testing.assert_allclose(w.tolist(), -(u @ vt).reshape(g.shape), atol=1e-12)


def test_a_zero_gradient_leaves_only_the_decay():
    w = minidl.ones(2, 2, requires_grad=True)
    w.grad = minidl.zeros(2, 2)
    optim.Muon([w], lr=0.5, weight_decay=0.5).step()
    assert w.tolist() == [[0.75] * 2] * 2


@pytest.mark.parametrize("settings", [{"adjust_lr_fn": "rms"}, {"ns_steps": 1.5}, {"ns_coefficients": (1, 2)}])
def test_a_bad_setting_is_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        optim.Muon([{"params": [minidl.ones(2, 2, requires_grad=True)], **settings}])


def test_a_bias_is_refused():
    with pytest.raises(ValueError, match=r"shape \(3,\).*SGD or AdamW"):
        optim.Muon(minidl.nn.Linear(2, 3).parameters())
