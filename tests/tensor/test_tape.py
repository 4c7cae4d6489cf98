"""The tape: reuse, depth, freeing, hooks, modes and threads."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minidl
from minidl import nn, tensor
from minidl.autograd import grad
from minidl.tensor.core import Node
from minidl.tensor.primitive import Saved


def leaf(values, device="cpu"):
    return tensor(values, device=device, requires_grad=True)


@pytest.fixture
def no_cycle_collector():
    gc.disable()
    yield
    gc.enable()


def test_a_reused_value_gets_every_share(device):
    x = leaf(2.0, device)
    h = x * x
    (h * (3 * h + 1) + h).backward()
    assert x.grad.item() == 104


def test_a_node_is_visited_once_however_many_paths_lead_to_it():
    h = x = leaf(1.0)
    for _ in range(60):
        h = h + h
    assert grad(h, x)[0].item() == 2**60


@pytest.mark.parametrize("backward", [True, False])
def test_a_deep_graph_is_walked_and_freed_without_recursion(backward, no_cycle_collector):
    h = x = leaf(1.0)
    first = weakref.ref((h := h + x).grad_fn)
    for _ in range(19_999):
        h = h + x if backward else h * x
    if backward:
        h.backward()
        assert x.grad.item() == 20_001
    del h
    assert first() is None


def test_a_second_backward_needs_retain_graph():
    w = leaf(4.0)
    loss = w * w
    loss.backward(retain_graph=True)
    loss.backward()
    with pytest.raises(RuntimeError, match="retain_graph"):
        loss.backward()
    assert w.grad.item() == 16


def test_a_repeated_index_adds_up(device):
    x = leaf([1.0, 2.0, 3.0], device)
    (x[[2, 0, 2, -1]] * tensor([1, 10, 100, 1000], device=device)).sum().backward()
    assert x.grad.tolist() == [10, 0, 1101]


@pytest.mark.parametrize("largest", [minidl.max, minidl.amax, lambda x: x.max(0).values, lambda x: x.topk(1)[0].sum()])
def test_ties_share_a_gradient_of_one(largest, device):
    x = leaf([4.0, 1.0, 4.0, 4.0], device)
    largest(x).backward()
    assert x.grad.sum().item() == pytest.approx(1) and x.grad[1].item() == 0


@pytest.mark.parametrize(
    "op", [lambda x: x.sum() / 7, lambda x: x / np.sqrt(3.0), nn.Dropout(), minidl.max, lambda x: x * (x > 0).sum()]
)
def test_float32_stays_float32(op, device):
    x = leaf([1.0, 2.0], device)
    y = op(x)
    y.sum().backward()
    assert y.dtype == x.grad.dtype == minidl.float32


class Exp(minidl.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.y = x.exp()
        return ctx.y

    @staticmethod
    def backward(ctx, dy):
        return dy * ctx.y


@pytest.mark.parametrize("backward", [None, {}, {"create_graph": True}])
def test_a_step_leaves_nothing_behind(backward, no_cycle_collector):
    model = nn.Sequential(nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(8, 3), nn.Tanh())
    model[4].register_full_backward_hook(lambda *_: None)

    def live_after(steps):
        for _ in range(steps):
            loss = Exp.apply(model(minidl.randn(4, 1, 3, 3).double())).softmax(1).var()
            if backward is not None:
                loss.backward(**backward)
            model.zero_grad()
        return sum(type(x) in (minidl.Tensor, Node, Saved) for x in gc.get_objects())

    model.double()
    assert live_after(2) >= live_after(20)


def test_an_activation_that_no_rule_needs_dies_early(no_cycle_collector):
    h = leaf([1.0, 2.0]) + 1
    memory, loss = weakref.ref(h.array), (h + 1).sum()
    del h
    assert memory() is None and loss.requires_grad


def test_gradients_share_no_memory():
    a, b, upstream = leaf([1.0]), leaf([2.0]), tensor([3.0])
    (a + b).backward(upstream)
    a.grad.zero_()
    assert (b.grad.item(), upstream.item()) == (3, 3)


def test_a_hook_sees_the_total_and_may_write_to_it():
    a, b = leaf(1.0), leaf(1.0)
    h = a * 1
    h.retain_grad()
    with h.register_hook(lambda g: g.mul_(10).double()):
        (h + b + h).backward(retain_graph=True)
    assert (a.grad.item(), b.grad.item(), h.grad.item(), h.grad.dtype) == (20, 1, 20, minidl.float32)
    assert grad(h, a)[0].item() == 1


def test_a_failed_pass_changes_no_gradient():
    a = leaf(1.0)
    h, b = a * 2, leaf(1.0)
    h.register_hook(lambda g: np.ones(()))
    with pytest.raises(RuntimeError, match="must return None or a tensor"):
        (h + b).backward()
    assert b.grad is None and minidl.is_grad_enabled()


def test_every_spelling_of_the_grad_mode():
    x = leaf(1.0)
    assert not minidl.no_grad(lambda: x * 2)().requires_grad
    assert not minidl.no_grad()(lambda: x * 2)().requires_grad
    with minidl.set_grad_enabled(False):
        assert not (x * 2).requires_grad
        assert minidl.enable_grad(lambda: x * 2)().requires_grad
    assert (x * 2).requires_grad


def test_threads_have_their_own_mode_and_lose_no_gradient():
    w = minidl.ones(50_000, requires_grad=True)
    with minidl.no_grad(), ThreadPoolExecutor(4) as pool:
        list(pool.map(minidl.enable_grad(lambda _: (w * 2).sum().backward()), range(200)))
        assert not minidl.is_grad_enabled()
    assert w.grad.min().item() == 400


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_leaf_is_a_new_leaf(duplicate):
    x = leaf([1.0, 2.0])
    twin = duplicate(x)
    (twin * twin).sum().backward()
    assert x.grad is None and twin.grad.tolist() == [2, 4]
    with pytest.raises(RuntimeError, match="detach"):
        duplicate(x * 2)
