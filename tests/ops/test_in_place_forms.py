"""Each in-place method writes PyTorch's values into its own tensor, and passes back PyTorch's gradients."""

import numpy as np
import pytest

import minidl

FORMS = {
    "add_": lambda lib, x, other: x.add_(other, alpha=2),
    "sub_": lambda lib, x, other: x.sub_(other),
    "mul_": lambda lib, x, other: x.mul_(other),
    "div_": lambda lib, x, other: x.div_(other),
    "pow_": lambda lib, x, other: x.pow_(3),
    "neg_": lambda lib, x, other: x.neg_(),
    "abs_": lambda lib, x, other: x.abs_(),
    "exp_": lambda lib, x, other: x.exp_(),
    "log_": lambda lib, x, other: x.abs_().log_(),
    "sqrt_": lambda lib, x, other: x.abs_().sqrt_(),
    "tanh_": lambda lib, x, other: x.tanh_(),
    "sigmoid_": lambda lib, x, other: x.sigmoid_(),
    "relu_": lambda lib, x, other: x.relu_(),
    "sign_": lambda lib, x, other: x.sign_(),
    "round_": lambda lib, x, other: x.round_(),
    "clamp_": lambda lib, x, other: x.clamp_(-0.5, 0.5),
    "clamp_min_": lambda lib, x, other: x.clamp_min_(0.2),
    "clamp_max_": lambda lib, x, other: x.clamp_max_(0.2),
    "lerp_": lambda lib, x, other: x.lerp_(other, 0.3),
    "addcmul_": lambda lib, x, other: x.addcmul_(other, other + 1, value=0.5),
    "addcdiv_": lambda lib, x, other: x.addcdiv_(other, other.exp(), value=0.5),
    "masked_fill_": lambda lib, x, other: x.masked_fill_(other > 0, 2.0),
    "scatter_": lambda lib, x, other: x.scatter_(1, lib.tensor([[2, 0], [1, 2]]), other[:, :2]),
    "scatter_add_": lambda lib, x, other: x.scatter_add_(1, lib.tensor([[2, 2, 0], [1, 0, 1]]), other),
    "index_add_": lambda lib, x, other: x.index_add_(1, lib.tensor([2, 0, 2]), other),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_an_in_place_form_matches_pytorch(form):
    torch = pytest.importorskip("torch")
    values, weights = np.split(np.random.default_rng(0).normal(size=(3, 2, 3)), [2])

    def results(lib):
        leaf = lib.tensor(values, requires_grad=True)
        x = leaf[0].clone()
        assert form(lib, x, leaf[1]) is x
        (x * lib.tensor(weights[0])).sum().backward()
        return x.detach().numpy(), leaf.grad.numpy()

    for ours, theirs in zip(results(minidl), results(torch), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-12)
