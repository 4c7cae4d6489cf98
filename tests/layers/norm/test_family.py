"""What every norm in the registry must do."""

import copy

import numpy as np
import pytest

import minidl
from minidl import nn
from minidl.autograd import grad
from minidl.layers.norm.registry import _built_in
from tests.layers.norm.helpers import assert_close, draw, scrambled, snapshot, values

NAMES = sorted(_built_in)
SMALL = {"ghost": "ghost:ghost_size=3", "group": "group:groups=2", "lrn": "lrn:size=2,alpha=1"}
# Finite differences cannot see a stopped gradient, so renorm's r and d are driven to their limits.
CLIPPED = {"renorm": "renorm:r_max=1.01,d_max=0.01,warmup_steps=0"}

every_norm = pytest.mark.parametrize("name", NAMES)
both_ranks = pytest.mark.parametrize("sample", [(4,), (4, 2, 3)], ids=["rows", "images"])
both_modes = pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])


def small_norm(name, sample, device):
    return scrambled(nn.make_norm((SMALL | CLIPPED).get(name, name), sample).to(device))


@every_norm
@both_ranks
@both_modes
def test_three_orders_of_derivatives_match_finite_differences(name, sample, training, device):
    norm = small_norm(name, sample, device).double().train(training)
    x = (4 * draw(8, *sample, device=device)).requires_grad_()
    variables, upstream = [x, *norm.parameters()], draw(8, *sample, seed=1, device=device)
    directions = [
        [draw(*v.shape, seed=10 * order + i + 2, device=device) for i, v in enumerate(variables)] for order in range(3)
    ]

    def derivative(order):
        """Of a scalar function of the output, along the first `order` directions in turn."""
        value = (norm(x) * upstream).sin().sum()
        for done, direction in enumerate(directions[:order], start=1):
            gradients = grad(value, variables, create_graph=done < order)
            value = sum((g * d).sum() for g, d in zip(gradients, direction, strict=True))
        return value

    def shifted_derivative(order, step):
        for variable, direction in zip(variables, directions[order], strict=True):
            variable.data.add_(step * direction)
        return derivative(order).item()

    with nn.hold_statistics(norm):
        for order in range(3):
            analytic = derivative(order + 1).item()
            above, below, _ = (shifted_derivative(order, step) for step in (1e-6, -2e-6, 1e-6))
            assert analytic == pytest.approx((above - below) / 2e-6, rel=1e-5), f"order {order + 1}"


@every_norm
@both_ranks
def test_a_checkpoint_restores_it(name, sample, device, tmp_path):
    norm, x = small_norm(name, sample, device), draw(8, *sample, dtype=minidl.float32, device=device)
    norm(3 * x + 1)
    minidl.save(norm.state_dict(), tmp_path / "norm.safetensors")
    restored = nn.make_norm((SMALL | CLIPPED).get(name, name), sample).to(device)
    restored.load_state_dict(minidl.load(tmp_path / "norm.safetensors"))
    for twin in (restored, copy.deepcopy(norm)):
        with nn.hold_statistics(norm):
            for training in (False, True):
                assert_close(twin.train(training)(x), norm.train(training)(x), 0)


@every_norm
@pytest.mark.parametrize("shape", [(512, 32), (33, 8, 14, 14)], ids=["rows", "images"])
@pytest.mark.parametrize("mean", [5000, 10000])
def test_a_large_mean_in_float32(name, shape, mean, device):
    narrow = nn.make_norm(name, shape[1:]).to(device)
    wide = copy.deepcopy(narrow).double()
    x = (draw(*shape, dtype=minidl.float32, device=device) + mean).requires_grad_()
    wide_x, dy = x.detach().double().requires_grad_(), draw(*shape, seed=1, device=device)
    y, wide_y = narrow(x), wide(wide_x)
    y.backward(dy.float())
    wide_y.backward(dy)
    assert y.dtype == x.grad.dtype == minidl.float32
    np.testing.assert_allclose(values(y), values(wide_y), rtol=0, atol=5e-3)
    np.testing.assert_allclose(values(x.grad), values(wide_x.grad), atol=5e-3 * abs(values(wide_x.grad)).max())


@every_norm
@both_ranks
@pytest.mark.parametrize("constant", [0.0, -3.3, 1234.567])
def test_constant_input_in_float32(name, sample, constant, device):
    narrow = nn.make_norm(name, sample).to(device)
    wide = copy.deepcopy(narrow).double()
    x = minidl.full((45, *sample), constant, device=device, requires_grad=True)
    y = narrow(x)
    y.backward(draw(*y.shape, dtype=minidl.float32, device=device))
    assert_close(y, wide(x.double()), 1e-4)
    assert all(t.grad.isfinite().all() for t in (x, *narrow.parameters()))


@every_norm
@both_ranks
@both_modes
def test_float16_input_stays_float16_and_does_not_overflow(name, sample, training, device):
    norm = nn.make_norm(name, sample).to(device).train(training)
    x = 300 * draw(8, *sample, dtype=minidl.float16, device=device)
    with nn.hold_statistics(norm):
        y, expected = norm(x), norm(x.float())
    assert y.dtype == minidl.float16
    assert_close(y, expected, 2e-3)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "none"])
@pytest.mark.parametrize("rest", [(), (3, 5)], ids=["rows", "images"])
@pytest.mark.parametrize("channels", [1, 4])
@both_modes
def test_wrong_channels_are_refused(name, rest, channels, training):
    norm = nn.make_norm(name, (2, *rest)).train(training)
    before = snapshot(norm)
    with pytest.raises(ValueError, match=r"built for .*2.* but got shape"):
        norm(minidl.randn(6, channels, *rest))
    assert snapshot(norm) == before


@pytest.mark.parametrize("name", [name for name in NAMES if name != "none"])
def test_input_of_the_wrong_kind_is_named(name):
    norm = nn.make_norm(name, (2, 3, 5))
    before = snapshot(norm)
    with pytest.raises(ValueError, match="channels-last"):
        norm(minidl.randn(6, 3, 5, 2))
    with pytest.raises(TypeError, match=r"x\.float\(\)"):
        norm(minidl.ones(6, 2, 3, 5, dtype=minidl.float64 if before else minidl.uint8))
    with pytest.raises(TypeError, match=r"minidl\.tensor"):
        norm(np.ones((6, 2, 3, 5), np.float32))
    assert snapshot(norm) == before


@pytest.mark.parametrize("name", [name for name in NAMES if hasattr(nn.make_norm(name, (4,)), "running_var")])
class TestRunningStatistics:
    @both_ranks
    @pytest.mark.parametrize("poison", [np.nan, np.inf])
    def test_a_poisoned_batch_shows_and_is_skipped(self, name, sample, poison, device):
        norm, x = small_norm(name, sample, device), draw(8, *sample, dtype=minidl.float32, device=device)
        before = snapshot(norm)
        poisoned = x.clone()
        poisoned[(7,) + (1,) * len(sample)] = poison
        assert not norm(poisoned).isfinite().all()
        assert snapshot(norm) == before
        norm(x)
        assert norm.num_batches_tracked == 1
        assert snapshot(norm)["running_var"] != before["running_var"]

    def test_one_value_a_channel_is_refused_in_training_only(self, name):
        norm, row = nn.make_norm(name, (2,)), minidl.tensor([[3.0, 5.0]])
        with pytest.raises(ValueError, match=r"model\.eval\(\)"):
            norm(row)
        assert norm.num_batches_tracked == 0
        assert norm.eval()(row).isfinite().all()

    def test_without_buffers_it_evaluates_by_the_batch(self, name):
        norm, x = nn.make_norm(name, (4, 2, 3)), draw(8, 4, 2, 3, dtype=minidl.float32)
        trained = norm(x)
        norm.running_mean = norm.running_var = None
        assert_close(norm.eval()(x), trained, 1e-6)

    @both_modes
    def test_a_later_step_does_not_disturb_a_pending_backward_pass(self, name, training):
        norm, x = small_norm(name, (4,), "cpu").double().train(training), draw(8, 4, requires_grad=True)
        (expected,) = grad(copy.deepcopy(norm)(x).sin().sum(), x)
        loss = norm(x).sin().sum()
        norm.train()(5 * x + 2)
        assert_close(grad(loss, x)[0], expected)

    def test_buffers_are_written_in_place(self, name, device):
        """A captured step replays on the same memory."""
        norm = small_norm(name, (4,), device)
        arrays = [buffer.array for buffer in norm.buffers()]
        norm(draw(8, 4, dtype=minidl.float32, device=device))
        assert all(buffer.array is array for buffer, array in zip(norm.buffers(), arrays, strict=True))


@every_norm
@pytest.mark.parametrize("sample", [(1,), (7,), (48,), (5, 3), (1, 3, 3), (7, 2, 3), (12, 1, 1)], ids=str)
def test_defaults_suit_any_shape(name, sample):
    norm, x = nn.make_norm(name, sample), draw(35, *sample, dtype=minidl.float32, requires_grad=True)
    y = norm(x)
    y.backward(draw(*y.shape, seed=1, dtype=minidl.float32))
    assert y.shape == x.shape
    assert x.grad.isfinite().all()
    if sample != (1,):  # a single number cannot be normalized by itself
        assert x.grad.abs().mean() > 0.05, "the layer has erased its input"


@pytest.mark.parametrize("name", [name for name in NAMES if name not in ("none", "lrn")])
def test_reset_parameters_gives_a_new_layer(name):
    norm = scrambled(nn.make_norm(name, (4, 2, 3)))
    norm(minidl.randn(8, 4, 2, 3))
    norm.reset_parameters()
    assert snapshot(norm) == snapshot(nn.make_norm(name, (4, 2, 3)))


@pytest.mark.parametrize("name", [name for name in NAMES if name != "whiten"])  # eigh cannot be captured
@both_ranks
def test_a_captured_step_replays_like_a_plain_one(name, sample, cuda_device):
    plain = nn.make_norm((SMALL | {"renorm": "renorm:warmup_steps=1"}).get(name, name), sample).to(cuda_device)
    recorded = copy.deepcopy(plain)
    replay = minidl.capture(lambda x: recorded(x))
    for step in range(6):
        x = (step + 2) * draw(8, *sample, seed=step, dtype=minidl.float32, device=cuda_device) + step
        assert_close(replay(x), plain(x), 1e-5)
    for ours, expected in zip(recorded.buffers(), plain.buffers(), strict=True):
        assert_close(ours, expected, 1e-5)
