import copy
import pickle

import numpy as np
import pytest

import minidl
from minidl import optim
from tests.oracle import from_pytorch

CASES = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
    ("Adam", {}),
    ("Adam", {"lr": 0.1, "betas": (0.0, 0.9), "eps": 0.1, "weight_decay": 0.1}),
    ("AdamW", {"lr": 0.1}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.9, "eps": 0.1, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
    ("Adadelta", {}),
    ("Adadelta", {"lr": 0.5, "rho": 0.5, "eps": 0.01, "weight_decay": 0.1}),
]
each_optimizer = pytest.mark.parametrize(("name", "settings"), CASES, ids=[f"{n}{len(s)}" for n, s in CASES])


def make(library, name, settings, dtype=np.float64, device="cpu"):
    rng = np.random.default_rng(0)
    values = [np.asarray(rng.normal(size=shape), dtype) for shape in [(3, 4), (), (5,)]]
    params = [library.tensor(value, device=device, requires_grad=True) for value in values]
    return params, getattr(library.optim, name)(
        [{"params": params[:2]}, {"params": params[2:], "lr": 0.03}], **settings
    )


def train(params, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        used = params if step % 3 else params[1:]  # a parameter without a gradient must not age
        sum((p + 0.1 * step).sin().sum() for p in used).backward()
        optimizer.step()


@each_optimizer
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-11), (np.float32, 2e-4)])
def test_weights_and_state_match_pytorch(name, settings, dtype, tolerance, device):
    def results(library, device="cpu"):
        params, optimizer = make(library, name, settings, dtype, device)
        train(params, optimizer, range(5))
        keys = [list(" ".join(sorted(optimizer.state[p])).encode()) for p in params]
        return keys + [x.tolist() for p in params for x in (p, *dict(sorted(optimizer.state[p].items())).values())]

    for got, want in zip(results(minidl, device), from_pytorch((name, settings, dtype), results), strict=True):
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)


@each_optimizer
@pytest.mark.parametrize("way", ["state_dict", "deepcopy", "pickle"])
def test_a_copy_goes_on_as_the_original_does(name, settings, way, device):
    params, optimizer = make(minidl, name, settings, device=device)
    train(params, optimizer, range(2))
    if way == "state_dict":
        twins, twin = make(minidl, name, settings | {"lr": 7}, device=device)
        for p, q in zip(params, twins, strict=True):
            q.data.copy_(p.data)
        twin.load_state_dict(optimizer.state_dict())
    elif way == "deepcopy":
        twins, twin = copy.deepcopy((params, optimizer))
    else:
        twins, twin = pickle.loads(pickle.dumps((params, optimizer)))
    train(params, optimizer, range(2, 5))
    train(twins, twin, range(2, 5))
    assert [p.tolist() for p in params] == [p.tolist() for p in twins]


def test_a_subclass_overrides_step(device):
    class SignDescent(optim.Optimizer):
        def __init__(self, params, lr):
            super().__init__(params, dict(lr=lr))  # noqa: C408

        @minidl.no_grad()
        def step(self):
            for group in self.param_groups:
                for p in group["params"]:
                    self.state[p]["count"] = self.state[p].get("count", 0) + 1
                    p.sub_(p.grad.sign(), alpha=group["lr"])

    w = minidl.tensor([1.0, -2.0], device=device, requires_grad=True)
    optimizer = SignDescent([w], lr=0.25)
    (w * w).sum().backward()
    optimizer.step()
    assert w.tolist() == [0.75, -1.75]
    assert optimizer.state_dict()["state"] == {0: {"count": 1}}


def test_a_subclass_adds_a_setting_and_is_copied():
    class Clipped(optim.SGD):
        def __init__(self, params):
            super().__init__(params, lr=1)
            self.defaults["limit"] = self.param_groups[0]["limit"] = 0.5

        def __setstate__(self, state):
            super().__setstate__(state)

        def step(self):
            for p in self.param_groups[0]["params"]:
                p.grad.clamp_(max=self.param_groups[0]["limit"])
            super().step()

    w = minidl.ones(1, requires_grad=True)
    w, optimizer = copy.deepcopy((w, Clipped([w])))
    w.sum().backward()
    optimizer.step()
    assert w.item() == 0.5


@pytest.mark.parametrize(
    ("name", "settings"),
    [("SGD", {"lr": -1}), ("Adam", {"betas": (1, 0.9)}), ("RMSprop", {"alpha": 2}), ("Adadelta", {"rho": -1})],
)
def test_a_bad_setting_is_named(name, settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        make(minidl, name, settings)


def test_state_of_another_optimizer_is_refused():
    with pytest.raises(ValueError, match="not from a RMSprop"):
        make(minidl, "RMSprop", {})[1].load_state_dict(make(minidl, "Adam", {})[1].state_dict())


def test_state_left_on_another_device_is_explained(cuda_device):
    layer = minidl.nn.Linear(2, 1)
    optimizer = optim.Adam(layer.parameters())
    layer(minidl.ones(1, 2)).sum().backward()
    optimizer.step()
    layer.to(cuda_device)
    with pytest.raises(RuntimeError, match="load_state_dict"):
        optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    assert optimizer.state[layer.bias]["step"].item() == 2


@each_optimizer
@pytest.mark.parametrize("slope", [0, 1e-3])
def test_float16_weights_follow_float32_ones(name, settings, slope, device):
    def trained(dtype):
        w = minidl.tensor([0.5, -0.25], dtype, device, requires_grad=True)
        optimizer = getattr(optim, name)([w], **settings)
        for _ in range(3):
            w.grad = minidl.full_like(w, slope)
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
        assert w.dtype == dtype
        return w.tolist()

    assert trained(minidl.float16) == pytest.approx(trained(minidl.float32), abs=1e-3)


@each_optimizer
def test_hints_about_speed_change_nothing(name, settings):
    hints = {"foreach": True} | ({"fused": True} if name in ("SGD", "Adam", "AdamW") else {"capturable": True})
    (params, plain), (twins, hinted) = make(minidl, name, settings), make(minidl, name, settings | hints)
    hinted.load_state_dict(plain.state_dict())
    train(params, plain, range(3))
    train(twins, hinted, range(3))
    assert [p.tolist() for p in params] == [p.tolist() for p in twins]


@pytest.mark.parametrize(
    ("name", "setting"),
    [("SGD", "dampening"), ("SGD", "maximize"), ("Adam", "amsgrad"), ("Adam", "decoupled_weight_decay")],
)
def test_a_setting_that_would_be_ignored_is_refused(name, setting):
    make, w = getattr(optim, name), minidl.ones(1, requires_grad=True)
    with pytest.raises(ValueError, match=setting):
        make([{"params": [w], setting: True}], weight_decay=0.1)
    optimizer = make([w], lr=0.5, weight_decay=0.1)
    state = optimizer.state_dict()
    state["param_groups"][0].update({setting: True, "lr": 2})
    with pytest.raises(ValueError, match=setting):
        optimizer.load_state_dict(state)
    assert optimizer.param_groups[0]["lr"] == 0.5


def test_a_step_count_that_was_saved_as_a_number_goes_on():
    w = minidl.ones(1, requires_grad=True)
    w.grad, optimizer = minidl.ones(1), optim.Adam([w], lr=0.25)
    optimizer.step()
    state = optimizer.state_dict()
    state["state"][0]["step"] = 1
    optimizer.load_state_dict(state)
    optimizer.step()
    assert w.item() == pytest.approx(0.5)  # with a constant gradient, each step has the size lr
