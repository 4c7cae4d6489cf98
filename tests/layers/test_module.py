"""What a module holds, and surgery on it."""

import copy
import threading

import pytest

import minidl
from minidl import nn, optim
from minidl.layers.norm.batch import _BatchNorm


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


BUILT_FOR_FOUR = {"GroupNorm": (2, 4), "EvoNormS0": (2, 4), "Linear": (4, 4), "Embedding": (4, 4)}


@pytest.mark.parametrize(
    "name",
    [
        "BatchNorm1d",
        "BatchNorm2d",
        "BatchRenorm",
        "DynamicErf",
        "DynamicTanh",
        "EvoNormB0",
        "EvoNormS0",
        "FilterResponseNorm",
        "FrozenBatchNorm",
        "GhostBatchNorm",
        "GroupNorm",
        "InstanceNorm2d",
        "LayerNorm",
        "PerActivationBatchNorm",
        "RMSNorm",
        "SwitchableNorm",
        "SyncBatchNorm",
        "PReLU",
        "Linear",
        "Embedding",
    ],
)
def test_a_layer_is_built_on_a_device_and_in_a_dtype(name, cuda_device):
    options = {"affine": True, "track_running_stats": True} if name == "InstanceNorm2d" else {}
    layer = getattr(nn, name)(*BUILT_FOR_FOUR.get(name, [4]), **options, device=cuda_device, dtype=minidl.float64)
    state = layer.state_dict()
    assert state and all(parameter.requires_grad for parameter in layer.parameters())
    for key, value in state.items():
        assert (value.device, value.dtype) == ("cuda", minidl.int64 if "num_batches" in key else minidl.float64)


def test_the_tables_of_members_are_live():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.ReLU())
    table, tanh = model._modules, nn.Tanh()
    table["1"] = tanh
    model.append(nn.PReLU())
    assert list(table) == ["0", "1", "2"] and model[1] is tanh is model.__getattr__("1") and "training" not in table
    del table["2"]
    norm = model[0]
    norm._parameters["bias"], norm._buffers["running_var"] = None, minidl.full((2,), 3.0)
    assert len(model) == 2 and list(norm._parameters) == ["weight"] and len(norm._buffers) == 3
    assert model.state_dict()["0.running_var"].tolist() == [3, 3]


def test_a_wrapper_can_pass_on_attributes_and_a_property_keeps_its_error():
    class Wrapper(nn.Module):
        def __getattr__(self, name):
            try:
                return super().__getattr__(name)
            except AttributeError:
                return getattr(self.module, name)

    class Broken(nn.Module):
        width = property(lambda self: self.misspelled)

    wrapper = Wrapper()
    wrapper.module = nn.Linear(2, 3)
    assert wrapper.out_features == 3 and list(wrapper._modules) == ["module"]
    with pytest.raises(AttributeError, match="misspelled"):
        _ = Broken().width


def test_batch_norms_base_class_is_as_in_pytorch():
    class AnyRank(_BatchNorm):
        def _check_input_dim(self, input):
            seen.append(input.ndim)

    seen, x = [], minidl.randn(4, 2, 3, 1, 2).double()
    y = AnyRank(2, 1e-5, 0.1, True, True, None, minidl.float64)(x)
    assert seen == [5] and y.allclose(nn.functional.batch_norm(x, None, None, training=True))
    assert isinstance(nn.SyncBatchNorm(2), _BatchNorm) and not isinstance(nn.InstanceNorm2d(2), _BatchNorm)


def test_hints_about_speed_change_no_result():
    last, x = minidl.channels_last, minidl.randn(2, 3, 4, 4, pin_memory=True)
    model = nn.Conv2d(3, 2, 3)
    expected = model(x)
    hinted = x.pin_memory().to("cpu", minidl.float32, True, memory_format=last).contiguous(memory_format=last)
    hinted = minidl.empty_like(x, memory_format=minidl.preserve_format).copy_(hinted, non_blocking=True)
    assert model.to(memory_format=last, non_blocking=True)(hinted.clone(memory_format=last)).equal(expected)
    assert x.to(x.dtype, non_blocking=True) is x and x.to(x.dtype, copy=True).zero_().ne(x).all()
