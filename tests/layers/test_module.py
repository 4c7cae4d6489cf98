"""What a module holds, and surgery on it."""

import copy
import threading

import pytest

import minidl
from minidl import nn, optim


def names(model):
    return [name for name, _ in model.named_parameters()]


def test_layers_in_plain_containers_count():
    model = nn.Module()
    model.blocks, model.heads = [nn.Linear(2, 2, bias=False)], {"a": (nn.PReLU(),)}
    model.blocks.append(nn.Dropout())
    model.alias = [model.blocks[0]]
    assert names(model) == ["blocks.0.weight", "heads.a.0.weight"]
    assert set(names(model)) <= model.state_dict().keys()
    assert not model.eval().blocks[1].training


def test_a_parent_in_a_list_is_no_child():
    parent = nn.Sequential(nn.Linear(1, 1), nn.PReLU())
    parent[1].parent = [parent]
    assert names(parent.eval()[1]) == ["weight"]


def test_a_tied_weight_takes_one_step():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    model[1].weight = nn.init.constant_(model[0].weight, 3)
    model = copy.deepcopy(model)
    model(minidl.ones(1)).backward()
    optim.SGD(model.parameters(), lr=1).step()
    assert model[0].weight is model[1].weight and model[0].weight.item() == -3


def test_parameters_listed_twice_or_used_up_are_refused():
    layer = nn.Linear(1, 1)
    with pytest.raises(ValueError, match="twice"):
        optim.SGD([layer.weight, layer.weight], lr=1)
    parameters = layer.parameters()
    optim.SGD(parameters, lr=1)
    for use in (optim.SGD, nn.utils.clip_grad_norm_):
        with pytest.raises(ValueError, match="generator"):
            use(parameters, 1.0)


def test_a_buffer_stays_a_buffer():
    module = nn.Module()
    module.register_buffer("count", minidl.zeros(()))
    module.register_buffer("cache", minidl.zeros(()), persistent=False)
    module.count += 1
    module.count = module.count + 1
    assert {key: value.item() for key, value in module.double().state_dict().items()} == {"count": 2}
    assert [buffer.dtype for buffer in module.buffers()] == [minidl.float64] * 2


def test_a_state_that_does_not_fit_changes_nothing():
    layer = nn.Linear(2, 2)
    before = copy.deepcopy(layer.state_dict())
    for bias in ({"bias": minidl.zeros(3)}, {"bias": [0, 0]}, {}):
        with pytest.raises(RuntimeError, match="bias"):
            layer.load_state_dict({"weight": minidl.zeros(2, 2)} | bias)
    assert layer.weight.equal(before["weight"])
    assert layer.load_state_dict({"extra": 1}, strict=False) == (["weight", "bias"], ["extra"])


def test_a_copy_has_no_gradients():
    layer = nn.Linear(1, 1)
    layer(minidl.ones(1)).square().backward(create_graph=True)
    assert copy.deepcopy(layer).weight.grad is None and layer.weight.grad is not None


def test_list_surgery_keeps_the_order():
    a, b, c, d = (nn.PReLU() for _ in range(4))
    model = nn.Sequential(a, b).insert(1, c).insert(-1, d)
    assert list(model) == [a, c, d, b]
    del model[0]
    assert model.get_submodule("0") is c and list(model[1:].append(a)) == [d, b, a]
    assert names(nn.ParameterList([minidl.ones(1), a.weight])) == ["0", "1"]


def test_backward_hooks_see_each_argument_and_allow_second_derivatives():
    class Product(nn.Module):
        def forward(self, a, label, b):
            return a * b * a, label

    module, seen = Product(), []
    module.register_full_backward_hook(
        lambda m, *both: seen.append([g if g is None else g.item() for g in sum(both, ())])
    )
    a = minidl.tensor(3.0, requires_grad=True)
    (slope,) = minidl.autograd.grad(module(a, "x", minidl.tensor(2.0))[0] * 10, a, create_graph=True)
    assert seen == [[120, None, None, 10, None]]
    assert minidl.autograd.grad(slope, a)[0].item() == 40


def test_a_frozen_weight_costs_no_gradient(monkeypatch):
    from minidl.ops import convolution

    monkeypatch.setattr(convolution, "conv2d_weight_gradient", lambda *a, **k: pytest.fail("computed"))
    x = minidl.ones(1, 1, 2, 2, requires_grad=True)
    nn.Conv2d(1, 1, 1).requires_grad_(False)(x).sum().backward()
    assert x.grad is not None


def test_clipping_and_vectors(device):
    a, b = (minidl.zeros(n, device=device, requires_grad=True) for n in (1, 2))
    a.grad, b.grad = a.new_tensor([3]), b.new_tensor([0, -4])
    assert nn.utils.clip_grad_norm_([a, b], 2.5).item() == 5
    nn.utils.clip_grad_value_([a, b], 1.75)
    assert [*a.grad.tolist(), *b.grad.tolist()] == pytest.approx([1.5, 0, -1.75])
    nn.utils.vector_to_parameters(a.new_tensor([1, 2, 3]), [a, b])
    assert nn.utils.parameters_to_vector([b, a]).tolist() == [2, 3, 1]


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.GhostBatchNorm, nn.SyncBatchNorm, nn.SwitchableNorm])
def test_a_state_from_before_batches_were_counted_loads(norm):
    model = nn.Sequential(norm(2))
    state = {key: value + 1 for key, value in model.state_dict().items() if "num_batches" not in key}
    assert model.load_state_dict(state) == ([], []) and "0.num_batches_tracked" not in state
    assert (model[0].running_var.tolist(), model[0].num_batches_tracked.item()) == ([2, 2], 0)


def test_a_frozen_batch_norm_loads_the_state_of_one_that_trained():
    assert nn.FrozenBatchNorm(2).load_state_dict(nn.BatchNorm2d(2).state_dict()) == ([], [])


def test_a_copy_of_a_sync_batch_norm_keeps_its_communicator():
    layer = nn.SyncBatchNorm(2)
    layer.comm = threading.Lock()  # like a duplicated communicator, it cannot be copied
    twin = copy.deepcopy(nn.Sequential(layer))[0]
    assert twin.comm is layer.comm and twin.weight is not layer.weight
