"""In-place writes give the right gradient or an error."""

import numpy as np
import pytest

import minidl
from minidl import tensor

WRITES = {
    "+=": lambda w: w.__iadd__(3),
    "item": lambda w: w.__setitem__(0, 7),
    "data": lambda w: w.data.mul_(2),
    "view": lambda w: w.view(1, 1).T.zero_(),
    "init": minidl.nn.init.ones_,
    "optimizer": lambda w: minidl.optim.SGD([w], lr=1).step(),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_saved_value_that_changed_is_refused(write, device):
    w = tensor([4.0], device=device, requires_grad=True)
    loss, w.grad = w * w, minidl.ones_like(w)
    with minidl.no_grad():
        write(w)
    with pytest.raises(RuntimeError, match="changed in place"):
        loss.backward()
    assert w.grad.item() == 1


def test_swapping_the_data_keeps_the_old_gradient():
    w = tensor(4.0, requires_grad=True)
    loss = w * w
    w.data = tensor(7.0)
    loss.backward()
    assert w.grad.item() == 8


@pytest.mark.parametrize("write", [lambda w: w.add_(1), lambda w: w[0].add_(1), lambda w: w.__setitem__(0, 1)])
def test_a_leaf_and_its_views_are_not_written_on_the_tape(write):
    w = minidl.zeros(2, requires_grad=True)
    with pytest.raises(RuntimeError, match="no_grad"):
        write(w)
    assert w.tolist() == [0, 0]


def test_a_view_made_off_the_tape_cannot_join_it():
    w = minidl.ones(2, requires_grad=True)
    h = w * 2
    with minidl.no_grad():
        view = h[:1]
    with pytest.raises(RuntimeError, match="view made under no_grad"):
        view += w[0]


def test_a_write_reaches_every_live_view(device):
    w = tensor([1.0, 2.0, 3.0], device=device, requires_grad=True)
    h = w + 0
    tail = h[1:]
    h[:2] *= w[2]
    (tail.sum() + 10 * h[0]).backward()
    assert (h.tolist(), tail.tolist(), w.grad.tolist()) == ([3, 6, 3], [6, 3], [30, 3, 13])


def test_changing_an_index_or_an_array_after_use_changes_no_gradient():
    x, index, start, scale = minidl.ones(3, requires_grad=True), tensor([0]), tensor(0), np.float32([1, 2, 3])
    loss = x[index].sum() + 10 * x[start : start + 1].sum() + (x * scale).sum()
    index += 2
    start += 1
    scale *= 0
    loss.backward()
    assert x.grad.tolist() == [12, 2, 3]


def test_retain_grad_follows_a_tensor_through_a_write():
    h = tensor([1.0], requires_grad=True) + 0
    h.retain_grad()
    h *= 3
    (h * 5).backward()
    assert h.grad.item() == 5


def test_writes_that_could_not_mean_what_they_say_are_refused():
    x = minidl.zeros(2, 3)
    with pytest.raises(RuntimeError, match="expanded"):
        x[0].expand(2, 3).add_(1)
    with pytest.raises(RuntimeError, match="expanded"):
        x[0].expand(2, 3)[0].add_(1)
    with pytest.raises(RuntimeError, match="had to copy"):
        x.T.view(-1).add_(1)
    with pytest.raises(RuntimeError, match="several times"):
        x[[0, 0]] = minidl.ones(2, 3, requires_grad=True)
    with pytest.raises(ValueError, match="shape"):
        x[0].add_(x)
    with pytest.raises(TypeError, match="float"):
        x.long().div_(2)
    assert not x.any()


def test_boolean_updates_reach_other_names():
    mask = alias = tensor([True, True])
    mask &= tensor([True, False])
    assert alias.tolist() == [True, False]


@pytest.mark.parametrize("dtype", [minidl.float32, minidl.float64])
def test_a_kernel_layout_never_changes_what_a_write_means(dtype):
    image, weight = minidl.ones(2, 8, 3, 3, dtype=dtype), minidl.ones(8, 8, 1, 1, dtype=dtype)
    for flat_of, pytorch_shares in [
        (lambda y: y.view(2, -1), True),
        (lambda y: y.permute(0, 2, 3, 1).reshape(-1), False),
    ]:
        y = minidl.nn.functional.conv2d(image, weight)
        try:
            flat_of(y).zero_()
        except RuntimeError as error:
            assert "had to copy" in str(error)
        else:
            assert y.any().item() != pytorch_shares
