import math

import numpy as np
import pytest

import minidl
from minidl import optim

FACTORS = [math.inf, 1, 2, 3, math.nan, 1, 2, math.inf, 1]


def scaled_run(library, scaler, name, settings, device):
    w = library.tensor([1.0, -2.0, 3.0], device=device, requires_grad=True)
    optimizer, history = getattr(library.optim, name)([w], **settings), []
    for factor in FACTORS:
        optimizer.zero_grad()
        scaler.scale((w * w).sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        history.append([*w.tolist(), scaler.get_scale()])
    return history


@pytest.mark.parametrize(
    ("name", "settings"), [("SGD", {"momentum": 0.9}), ("AdamW", {}), ("RMSprop", {"momentum": 0.5}), ("Adadelta", {})]
)
def test_skips_and_scales_match_pytorch(name, settings, device):
    torch = pytest.importorskip("torch")
    ours, theirs = optim.GradScaler(growth_interval=2), torch.amp.GradScaler("cpu", growth_interval=2)
    expected = scaled_run(torch, theirs, name, settings, "cpu")
    np.testing.assert_allclose(scaled_run(minidl, ours, name, settings, device), expected, rtol=1e-5)
    assert ours.state_dict() == theirs.state_dict()
    restored = optim.GradScaler()
    restored.load_state_dict(ours.state_dict())
    assert restored.state_dict() == theirs.state_dict()


@pytest.mark.parametrize(("enabled", "expected"), [(True, 1e-8), (False, 0)])
def test_scaling_saves_a_gradient_too_small_for_float16(enabled, expected, device):
    w = minidl.ones(1, 1, device=device, requires_grad=True)
    scaler = optim.GradScaler(device, enabled=enabled)
    with minidl.autocast():
        loss = (minidl.ones(1, 1, device=device) @ w).float().sum() * 1e-8
    scaler.scale(loss).backward()
    scaler.unscale_(optim.SGD([w]))
    assert w.grad.item() == pytest.approx(expected, rel=1e-3)


def test_an_overridden_step_is_called_unless_skipped(device):
    calls = []

    class Noting(optim.SGD):
        def step(self):
            calls.append(1)

    w = minidl.ones(2, device=device, requires_grad=True)
    for value in (math.nan, 1.0):
        w.grad = minidl.full((2,), value, device=device)
        optim.GradScaler(device).step(Noting([w]))
    assert calls == [1]


def test_calls_out_of_order_are_refused():
    w, scaler = minidl.ones(2, requires_grad=True), optim.GradScaler()
    optimizer = optim.SGD([w])
    with pytest.raises(RuntimeError, match="backward"):
        scaler.step(optimizer)
    with pytest.raises(RuntimeError, match="nothing to update"):
        scaler.update()
    scaler.scale(w.sum()).backward()
    scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="unscaled already"):
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    with pytest.raises(RuntimeError, match="stepped already"):
        scaler.step(optimizer)
    assert w.grad.tolist() == [1, 1]
