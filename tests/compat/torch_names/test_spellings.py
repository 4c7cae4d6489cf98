"""The names that published norms use. Each case runs on minidl, and is compared with PyTorch."""

import numpy as np
import pytest

import minidl
from minidl.compat.torch_names import torch_means_minidl
from tests.oracle import from_pytorch

FUNCTION = """
class Twice(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, dy):
        return 2 * dy * ctx.saved_variables[0]
"""
CASES = [
    "y = torch.baddbmm(1.5, x[None], -0.5, x[None], x[None]).baddbmm_(2, 3, x[None], x[None])",
    "y = (x * 1).add_(0.1, x).addcmul_(2, x, x).square_().add(1).rsqrt_() + torch.add(x, 2, x)",
    "y = (x * 1).unsqueeze_(0).transpose_(0, 2).squeeze_(-1).t_()",
    "y = x.tile(2).swapaxes(0, 1).multiply(2) + torch.concatenate([x, x.inverse()])",
    "u, s, v = x.svd(); y = u @ s.diag() @ v.t()",
    "y = x @ torch.nn.init.eye_(x.data.new().resize_(3, 3)) + torch.ones(3, out=x.detach().new())",
    f"{FUNCTION}\ny = Twice.apply(x)",
    "y = torch.nn.BatchNorm3d(3)(x.view(1, 3, 3, 1, 1)) + torch.nn.InstanceNorm3d(1)(x.view(1, 1, 3, 3, 1)).sum()",
    "net = torch.nn.Sequential(torch.nn.BatchNorm1d(3)); net(x)"
    "; net = torch.nn.SyncBatchNorm.convert_sync_batchnorm(net)"
    "; y = net.eval()(x) * isinstance(net[0], torch.nn.SyncBatchNorm)",
    "net = torch.nn.Module(); net.a, net.b = torch.nn.Buffer(x.detach()), torch.nn.Buffer(x.detach(), persistent=False)"
    "; y = x * len(net.state_dict()) + len(list(net.named_buffers('inner')))",
]


def results(code, torch):
    x = torch.tensor(np.random.default_rng(0).normal(size=(3, 3)).astype(np.float32), requires_grad=True)
    exec(code, names := {"torch": torch, "x": x})
    names["y"].sin().sum().backward()
    return [names["y"].detach().numpy(), x.grad.numpy()]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("code", CASES)
def test_a_spelling_gives_what_pytorch_gives(code):
    expected = from_pytorch(code, lambda torch: results(code, torch))
    with torch_means_minidl():
        import torch

        for ours, theirs in zip(results(code, torch), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


def test_once_differentiable_refuses_a_second_derivative(torch):
    exec(FUNCTION, names := {"torch": torch})
    with pytest.raises(RuntimeError, match="no second derivative"):
        minidl.autograd.functional.hessian(names["Twice"].apply, minidl.tensor(2.0))


@pytest.mark.parametrize(
    ("name", "arguments", "mean", "variance"),
    [
        ("Normal", (1, 2), 1, 4),
        ("Uniform", (1, 4), 2.5, 0.75),
        ("Bernoulli", (0.2,), 0.2, 0.16),
        ("Beta", (1, 3), 0.25, 0.0375),
        ("Gamma", (3, 2), 1.5, 0.75),
        ("Dirichlet", ([2.0, 2.0],), 0.5, 0.05),
    ],
)
def test_a_distribution_has_its_moments(name, arguments, mean, variance, torch):
    torch.manual_seed(0)
    draws = getattr(torch.distributions, name)(*arguments).sample((200, 100))
    assert draws.dtype == torch.float32 and draws.shape[:2] == (200, 100)
    assert (draws.mean().item(), draws.var().item()) == pytest.approx((mean, variance), rel=0.05)


def test_a_write_to_a_diagonal_is_not_lost_silently():
    with pytest.raises(RuntimeError, match="gives a copy"):
        minidl.ones(2, 2).diagonal().add_(1)


def test_safetensors_files_go_through_minidl(tmp_path):
    with torch_means_minidl():
        from safetensors.torch import load_file, save_file

    save_file({"w": minidl.arange(6).view(2, 3).T}, tmp_path / "w.safetensors")
    assert minidl.equal(load_file(tmp_path / "w.safetensors")["w"], minidl.tensor([[0, 3], [1, 4], [2, 5]]))
