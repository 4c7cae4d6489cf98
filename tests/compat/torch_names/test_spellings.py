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
    "z = x.tanh(); y = z.asin() + torch.acos(z).tan() + torch.sin_(x * 1) + torch.cross(x, z) + x.dist(z, 3)",
    "y = torch.cdist(x, x * 2 + 1, 1) + torch.vstack([x[0], x[1:]]) + torch.hstack([x.select(1, 0)[:1], x[0, 1:]])",
    "y = x.masked_select(x[0] > x[0].min()) * torch.bitwise_xor(x.abs().short(), (x > 0).byte()).count_nonzero()",
    "z = x.detach(); y = x * z.histc(3) + x * torch.histogram(z, 3, density=True)[0] + z.histogram(2).bin_edges",
    "y = x * torch.bincount(x[0].argsort() // 2, x[1].detach(), 3) + x.T[1:].stride(1) + x[1:, 2].storage_offset()",
    "y = torch.nn.MaxPool1d(2, 1)(x) + torch.nn.AvgPool1d(2, padding=1)(x) * torch.nn.Hardtanh(-0.5, 0.2)(x[:, :2])",
    "y = sum(torch.autograd.functional.vjp(torch.sin, x, x * 2, create_graph=True)) * x.det()",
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


def test_draws_of_classes_follow_their_probabilities(torch):
    torch.manual_seed(0)
    probs = torch.tensor([[1.0, 3], [1, 0]])
    classes = torch.distributions.Categorical(logits=probs.log()).sample([2000])
    assert classes.float().mean(0).tolist() == pytest.approx([0.75, 0], abs=0.04)
    assert torch.distributions.Multinomial(2000, probs).sample()[:, 0].tolist() == pytest.approx([500, 2000], abs=80)
    assert set(torch.zeros(99).random_(2, 4).tolist()) == {2, 3}


def test_the_profiler_counts_the_ops(torch):
    x = torch.ones(3)
    with torch.autograd.profiler.profile(use_cuda=False) as profile:
        (x * x * x).exp()
    rows = profile.key_averages().table().splitlines()[1:]
    assert dict(row.split()[::2] for row in rows) == {"mul": "2", "exp": "1"}
