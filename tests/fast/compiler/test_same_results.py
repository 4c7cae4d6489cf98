"""Whatever changes between calls or happens inside one, a compiled call gives what the plain call gives."""

import contextlib
import copy
import pickle
import threading

import numpy as np
import pytest

import minidl
from benchmarks import variants
from minidl import explain, nn
from minidl.autograd import grad
from minidl.autograd.functional import jvp
from minidl.backend import seam
from minidl.fast.compiler import notes, plans
from minidl.layers import functional as F
from minidl.utils.checkpoint import checkpoint

SHAPE = 6, 4, 6, 6
GAIN = 1.0


class Block(nn.Module):
    def __init__(self):
        self.conv, self.norm = nn.Conv2d(4, 4, 3, padding=1), variants.own_batch_norm(minidl, 4)
        self.again, self.dropout = variants.own_l1_norm(minidl, 4), nn.Dropout(0.3)
        self.power, self.is_gated = 2, False

    def forward(self, x):
        h = self.dropout(self.again(self.norm(self.conv(x)) * GAIN))
        h += x
        if self.is_gated:
            h = h * h.sigmoid()
        return F.max_pool2d(F.relu(h, inplace=True), 2) ** self.power


def batch(shape=SHAPE, seed=0, dtype=np.float64):
    return minidl.tensor(np.random.default_rng(seed).normal(size=shape).astype(dtype), requires_grad=True)


def outcome(model, x):
    minidl.manual_seed(0)
    x = x.detach().requires_grad_()
    y = model(x)
    is_module = isinstance(model, nn.Module)
    if y.requires_grad:
        y.backward(batch(y.shape, 1, y.dtype).detach())
    state = [*(p.grad for p in model.parameters()), *model.buffers()] if is_module else []
    return [each if each is None else each.detach().numpy().copy() for each in (y, x.grad, *state)]


def assert_same(found, expected, tolerance=1e-9):
    for got, want in zip(found, expected, strict=True):
        assert (got is None) == (want is None)
        if want is not None:
            limit = tolerance * float(np.abs(want[np.isfinite(want)]).max(initial=1))
            np.testing.assert_allclose(got, want, rtol=0, atol=limit, strict=True)


def check(function, x=None, tolerance=1e-9):
    x = batch() if x is None else x
    twin = minidl.compile(copy.deepcopy(function))
    assert_same(outcome(twin, x), outcome(function, x), tolerance)


def tie(model):
    model.again.weight = model.norm.weight


CHANGES = {
    "an attribute": lambda model: setattr(model, "power", 3),
    "an attribute that is no special exponent": lambda model: setattr(model, "power", 1.5),
    "a branch": lambda model: setattr(model, "is_gated", True),
    "the mode": lambda model: model.eval(),
    "a method": lambda model: setattr(model.norm, "forward", lambda x: x.tanh()),
    "a layer": lambda model: setattr(model, "norm", nn.GroupNorm(2, 4).double()),
    "a weight's values": lambda model: model.norm.weight.data.mul_(-2),
    "a frozen weight": lambda model: model.norm.weight.requires_grad_(False),
    "tied weights": tie,
    "a forward hook": lambda model: model.norm.register_forward_hook(lambda _, args, y: y + args[0]),
    "a hook that reads": lambda model: model.norm.register_forward_hook(lambda _, args, y: y / y.std().item()),
    "a hook on a gradient": lambda model: model.norm.register_forward_hook(
        lambda _, args, y: y.register_hook(lambda dy: 3 * dy) and None
    ),
    "a backward hook": lambda model: model.again.register_full_backward_hook(lambda _, dx, dy: (dx[0] * 2,)),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_between_calls_is_followed(change, compiled_traces):
    plain = Block().double()
    compiled = minidl.compile(inner := copy.deepcopy(plain))
    assert_same(outcome(compiled, batch()), outcome(plain, batch()))
    change(plain), change(inner), compiled_traces.clear()
    assert_same(outcome(compiled, batch(seed=2)), outcome(plain, batch(seed=2)))
    assert compiled_traces


def test_a_global_or_a_shape_may_change_and_a_number_causes_no_new_plan(compiled_traces, monkeypatch):
    plain = Block().double()
    compiled = minidl.compile(copy.deepcopy(plain))
    for gain, shape in [(1.0, SHAPE), (-0.3, SHAPE), (2.0, (3, 4, 7, 5))]:
        monkeypatch.setitem(globals(), "GAIN", gain)
        assert_same(outcome(compiled, batch(shape)), outcome(plain, batch(shape)))
    count = len(compiled_traces) // 3
    assert count and compiled_traces[:count] == compiled_traces[count : 2 * count] != compiled_traces[2 * count :]


def test_no_grad_records_nothing_and_still_moves_buffers(compiled_traces):
    with minidl.no_grad():
        check(Block().double())
    assert compiled_traces and not any(plan.backward_ops for plan in compiled_traces)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", nn.norm_names())
def test_each_built_in_norm(name, training, compiled_traces):
    norm = nn.make_norm(name, SHAPE[1:])
    for parameter in norm.parameters():
        parameter.data.add_(0.3 * batch(parameter.shape).detach().float())
    check(nn.Sequential(norm, nn.ReLU(), nn.MaxPool2d(2)).double().train(training))
    assert len(compiled_traces) == 1 or name == "whiten"  # its products and its eigenvectors cut the trace


class SoftMinMax(nn.Module):
    """Maps each feature map onto [0, 1], by a smooth minimum and maximum."""

    def forward(self, x):
        low, high = -(-4 * x).logsumexp((2, 3), keepdim=True) / 4, (4 * x).logsumexp((2, 3), keepdim=True) / 4
        return (x - low) / (high - low)


class Winsorized(nn.Module):
    """Batch norm whose statistics are taken again after clipping to two deviations, with a running mean."""

    def __init__(self):
        self.register_buffer("running", minidl.zeros(1, 4, 1, 1))

    def forward(self, x):
        std, mean = minidl.std_mean(x, (0, 2, 3), keepdim=True)
        var, mean = minidl.var_mean(x.clamp(mean - 2 * std, mean + 2 * std), (0, 2, 3), keepdim=True)
        self.running.lerp_(mean.detach(), 0.1)
        return (x - mean) * (var + 1e-5).rsqrt()


class Attentive(nn.Module):
    """Statistics of each pair of channels, in which a softmax over the pixels says how much each counts."""

    def __init__(self):
        self.sharpness = nn.Parameter(minidl.tensor([[0.5], [-1.0]]))

    def forward(self, x):
        pairs = x.unflatten(1, (2, 2)).flatten(2)
        share = (pairs.abs() * self.sharpness).softmax(-1)
        pairs = pairs - (share * pairs).sum(-1, keepdim=True)
        return minidl.asinh(pairs / (share * pairs**2).sum(-1, keepdim=True).sqrt()).view(x.shape)


@pytest.mark.parametrize("norm", [SoftMinMax, Winsorized, Attentive])
def test_an_unheard_of_norm_is_one_program(norm, compiled_traces):
    check(nn.Sequential(norm(), nn.ReLU(), nn.MaxPool2d(2)).double())
    assert len(compiled_traces) == 1


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.max_pool2d((x * 2).relu(), 2),
        lambda x: (x - x.mean((2, 3), keepdim=True)) / x.std((2, 3), keepdim=True),
        lambda x: (x * 2).amax(1) + x.amin(1),
        lambda x: (x + 1).softmax(-1),
        lambda x: x.tanh() * x.sigmoid() + x.clamp(-1, 1),
    ],
)
def test_nan_and_inf_land_in_the_same_places(function, dtype, bad, compiled_traces):
    x = batch(dtype=dtype)
    x.array[1, 2, 3, 4] = x.array[4, 0, 0, 0] = bad
    check(function, x, 1e-5)
    assert compiled_traces


@pytest.mark.parametrize("make", [variants.own_batch_norm, variants.own_l1_norm, lambda _, c: nn.GroupNorm(2, c)])
def test_a_mean_of_ten_thousand_costs_no_more_than_in_the_plain_call(make, compiled_traces):
    x = (batch((32, 4, 20, 20)).detach() + 1e4).float()
    exact = outcome(make(minidl, 4).double(), x.double())
    with seam.reference_kernels():
        plain = outcome(make(minidl, 4), x)
    for got, slow, want in zip(outcome(minidl.compile(make(minidl, 4)), x), plain, exact, strict=True):
        assert np.linalg.norm(got - want) <= 2 * np.linalg.norm(slow - want) + 2e-3 * np.linalg.norm(want)


def test_second_derivatives_and_forward_mode(compiled_traces):
    def derivatives(model):
        minidl.manual_seed(0)
        (dx,) = grad(model(x := batch()).sin().sum(), x, create_graph=True)
        second = grad(dx.square().sum(), [x, model.norm.weight, model.conv.weight])
        return [each.detach().numpy() for each in (dx, *second, *jvp(model, x.detach(), batch(seed=3).detach()))]

    plain = Block().double()
    assert_same(derivatives(minidl.compile(copy.deepcopy(plain))), derivatives(plain))
    assert compiled_traces


def test_a_gradient_may_be_taken_inside_the_call_and_of_a_value_kept_from_it(compiled_traces):
    def function(x):
        h = (x * 2).tanh()
        (slope,) = grad((h * h).sum(), h, create_graph=True)
        return slope * h.mean()

    check(function)
    h, y = minidl.compile(lambda x: (h := x * 2 + 1, h * h))(batch())
    assert minidl.allclose(grad(y.sum(), h)[0], 2 * h)


def test_writes_and_views_mean_what_they_do_in_plain_code(compiled_traces):
    def function(x):
        h = x * 2
        row, before = h[0], h + 1
        h += x.sin()
        row.mul_(3)
        total = minidl.zeros(4, dtype=x.dtype)
        early = x * total.view(4, 1, 1).clone()
        total += h.detach().mean((0, 2, 3))
        return h * before + early + total.view(4, 1, 1) + row

    check(function)
    h, part = minidl.compile(lambda x: (h := x * 2 + 1, h[1:]))(batch().detach().requires_grad_())
    part.detach().zero_()
    assert h[0].all() and not h[1:].any()


def test_a_write_before_the_backward_pass_does_not_reach_the_gradient(compiled_traces):
    x = (leaf := batch((40, 200))).clone()
    y = minidl.compile(lambda x: (x * x).sin().exp())(x)
    expected = y.detach() * (leaf * leaf).cos() * 2 * leaf
    x.detach().zero_(), y.detach().zero_()
    assert minidl.allclose(grad(y.sum(), leaf)[0], expected)


def test_a_function_with_its_own_backward_runs_plainly(compiled_traces):
    class Doubled(minidl.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.round()

        @staticmethod
        def backward(ctx, dy):
            return 2 * dy

    check(lambda x: Doubled.apply(x * 3 + 1).tanh() * x)
    assert len(compiled_traces) == 2


def test_errors_are_the_plain_ones_and_leave_nothing_behind(compiled_traces):
    kept = []

    @minidl.compile
    def function(x):
        kept.append(x * 2 + 1)
        return kept[0] + x[0, :3]

    with pytest.raises(ValueError, match="add of shapes"):
        function(x := batch())
    assert type(kept[0]) is type(x * 2) is minidl.Tensor and minidl.allclose(kept[0], x * 2 + 1)


def test_viewers_see_the_plain_ops(compiled_traces):
    with explain.Tape() as tape:
        minidl.compile(lambda x: (x * 2).tanh())(batch())
    assert "tanh" in str(tape) and not compiled_traces


def test_without_the_fast_kernels_it_is_a_plain_call(monkeypatch):
    monkeypatch.setattr(seam, "why_not_fast", lambda device: "llvmlite is not installed")
    check(Block().double(), batch((40, 4, 8, 8)), tolerance=0)
    assert "llvmlite is not installed" in str(explain.fusion(Block(), batch()))


def test_a_compiled_module_is_the_module():
    compiled = minidl.compile(model := Block(), mode="max-autotune")
    assert isinstance(compiled, Block) and list(compiled.state_dict()) == list(model.state_dict())
    assert all(a is b for a, b in zip(compiled.parameters(), model.parameters(), strict=True))
    compiled.eval().power = 5
    assert (model.training, model.power) == (False, 5)
    assert copy.deepcopy(compiled).conv.weight is not model.conv.weight
    assert pickle.loads(pickle.dumps(minidl.compile(nn.Linear(2, 3)))).out_features == 3
    with pytest.raises(TypeError, match=r"compile\(Net\(\)\)"):
        minidl.compile(Block)


def test_threads_may_share_a_compiled_function(compiled_traces):
    def function(x):
        return (x - x.mean(1, keepdim=True)).tanh()

    def work(seed):
        found[seed] = [compiled(batch(seed=seed)) for _ in range(20)]

    found, compiled = {}, minidl.compile(function)
    threads = [threading.Thread(target=work, args=[seed]) for seed in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert all(minidl.allclose(y, function(batch(seed=seed))) for seed in range(4) for y in found[seed])


def test_old_plans_are_forgotten(compiled_traces, monkeypatch):
    monkeypatch.setattr(notes, "_MOST_NOTES", 30)
    for rows in range(2, 12):
        check(lambda x: x / x.norm(dim=1, keepdim=True), batch((rows, 3)))
    assert len(notes.first_note().following) < 5


def test_fusion_says_what_was_fused_and_why_the_rest_was_not(compiled_traces):
    model = Block()
    model.again.register_forward_hook(lambda _, args, y: y.sort(1).values / y.sum().item())
    text = str(explain.fusion(model, batch(dtype=np.float32)))
    assert not model.norm.mean.any()
    rows = text.splitlines()[2:]
    assert rows[0].startswith("conv") and "a tuned kernel" in rows[0]
    assert rows[1].startswith("conv, norm, again") and "fused: 5 passes forward" in rows[1]
    assert "argsort" in rows[2] and "on its own" in rows[2]
    assert "the code read a value" in text


@pytest.mark.parametrize("patched", [nn.BatchNorm2d, nn.ReLU, nn.MaxPool2d])
def test_an_uncompiled_sequential_runs_each_layers_own_forward(patched, monkeypatch):
    model, x = nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)), batch(dtype=np.float32)
    model(x)
    forward = patched.forward
    monkeypatch.setattr(patched, "forward", lambda self, x: forward(self, x) - 1)
    assert minidl.allclose(model(x), model[2](model[1](model[0](x))), atol=1e-5)


@pytest.mark.parametrize("create_graph", [True, False])
def test_the_plain_rules_get_an_input_that_the_loops_do_not_read(create_graph, compiled_traces):
    a, b = minidl.ones(80, 80, requires_grad=True), minidl.ones(80, 80, requires_grad=True)
    y = minidl.compile(lambda a, b: a / (b + 1))(a, b)
    with contextlib.nullcontext() if create_graph else minidl.detect_anomaly():
        (db,) = grad(y.sum(), b, create_graph=create_graph)
    assert compiled_traces and (db == -0.25).all()


def test_numpy_may_write_to_an_input_between_its_uses(compiled_traces):
    def function(x):
        buffer, results = np.zeros(x.shape, np.float32), []
        for i in range(3):
            buffer[:] = i
            results.append(x * minidl.from_numpy(buffer) + 0)
        return [y.mean() for y in results]

    assert [y.item() for y in minidl.compile(function)(minidl.ones(80, 80, requires_grad=True))] == [0, 1, 2]


def test_a_large_buffer_may_move_after_it_was_used(compiled_traces):
    class Centered(nn.Module):
        def __init__(self):
            self.weight = nn.Parameter(minidl.ones(80, 80))
            self.register_buffer("mean", minidl.ones(80, 80))

        def forward(self, x):
            y = (x - self.mean) * self.weight
            self.mean.lerp_(y.detach().mean(0), 0.1)
            return y + self.mean

    check(Centered(), batch((3, 80, 80), dtype=np.float32), 1e-6)
    assert len(compiled_traces) == 1


@pytest.mark.parametrize("wrap", [lambda function: function, minidl.compile])
@pytest.mark.parametrize("make", [lambda x: F.conv2d(x, minidl.ones(16, 16, 3, 3)), lambda x: (x.mT * 2).mT.clone()])
def test_a_kernels_order_in_memory_does_not_show(make, wrap, compiled_traces):
    h = wrap(lambda x: make(x).contiguous().tanh())(batch((8, 16, 16, 16), dtype=np.float32)).detach()
    assert h.is_contiguous() and h.contiguous() is h
    h.view(8, -1)[0] = 0
    assert not h[0].any() and h[1].all() and len(compiled_traces) == (wrap is minidl.compile)


@pytest.mark.parametrize("watch", [contextlib.nullcontext, explain.Tape])
def test_a_checkpoint_moves_statistics_alike(watch, compiled_traces):
    class Checkpointed(nn.BatchNorm2d):
        def forward(self, x):
            return checkpoint(super().forward, x * 2 + 1).tanh() * 2

    expected = outcome(Checkpointed(4).double(), batch())
    with watch():
        assert_same(outcome(minidl.compile(Checkpointed(4).double()), batch()), expected)
    assert expected[-1] == 2


def test_the_smallest_numbers_survive(compiled_traces):
    x = minidl.ones(80, 80, requires_grad=True)
    minidl.compile(lambda x: x * 1e-30 / 1e-39)(x).backward(minidl.full((80, 80), 1e-10))
    assert minidl.allclose(x.grad, minidl.tensor(0.1), rtol=1e-4)
    assert np.signbit(minidl.compile(lambda x: minidl.cat([x * -0.0, x * -0.0]))(x).detach().numpy()).all()


def test_a_compiled_module_with_its_own_way_of_copying_can_be_copied():
    assert copy.deepcopy(minidl.compile(nn.SyncBatchNorm(4)))(batch(dtype=np.float32)).shape == SHAPE


MODELS = {
    "gpt": lambda: (variants.transformer(minidl, variants.built_in_layer_norm, text=True), minidl.randint(65, (2, 64))),
    "vit": lambda: (variants.transformer(minidl, variants.own_dyt, text=False), minidl.randn(2, 3, 32, 32)),
    "chars": lambda: (variants.characters(minidl), minidl.randint(65, (32, 3))),
    "cnn": lambda: (variants.cnn_class(minidl, variants.own_batch_norm), minidl.randn(4, 1, 28, 28)),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_whole_model_is_one_node_and_two_calls_may_precede_a_backward_pass(name, compiled_traces):
    def gradients(model, wrap):
        loss = wrap(lambda x: F.cross_entropy(y := model(x), minidl.arange(len(y)) % 10))
        first, second = loss(x), loss(x.flip(0))
        (first + 2 * second).backward(retain_graph=True)
        first.backward()
        return first, [each.detach().numpy() for each in (first, *(p.grad for p in model.parameters()))]

    minidl.manual_seed(0)
    model, x = MODELS[name]()
    (loss, found), (_, expected) = gradients(copy.deepcopy(model), minidl.compile), gradients(model, lambda f: f)
    assert_same(found, expected, 2e-5)
    assert len(compiled_traces) == 2 and loss.grad_fn.name == "fused"
    assert all(source.name in ("leaf", "reshape") for source in loss.grad_fn.inputs)


def test_two_results_share_the_backward_pass_of_their_trunk(compiled_traces):
    trunk, left, right = (nn.Linear(8, 8) for _ in range(3))
    a, b = minidl.compile(lambda x: (left(h := trunk(x).tanh()), right(h)))(x := batch((5, 8), dtype=np.float32))
    assert a.grad_fn.inputs[0] is b.grad_fn.inputs[0] and a.grad_fn.inputs[0].name == "fused"
    a.retain_grad()
    (a * b).sum().backward()
    assert minidl.equal(a.grad, b)
    assert minidl.allclose(x.grad, grad((left(h := trunk(x).tanh()) * right(h)).sum(), x)[0], atol=1e-6)


def test_tiny_tensors_are_compiled_once_their_trace_repeats(compiled_traces, monkeypatch):
    monkeypatch.setattr(plans, "SMALL", 4096)
    function = minidl.compile(lambda x: (x * 2).tanh())
    assert [function(batch((2, 3))).grad_fn.name for _ in range(4)] == ["tanh", "tanh", "fused", "fused"]


def test_the_steps_of_a_long_loop_share_their_plans(compiled_traces):
    def function(x):
        h, states = x[0], []
        for row in x:
            h = (h @ x[:8] + row).tanh()
            states.append(h)
        return minidl.stack(states)

    check(function, (batch((60, 8), dtype=np.float32) / 4).detach(), 1e-5)
    (plan,) = compiled_traces
    assert len({region for stage in plan.stages for region in getattr(stage, "plans", {}).values()}) <= 3
