"""`vmap` of every op, and of its derivatives, against a loop."""

import numpy as np
import pytest

import minidl
from minidl import func, nn
from minidl.func import vmap
from minidl.support.nesting import leaves
from tests.ops.cases import CASES, evaluate, make_inputs

SAMPLES = 3
REFUSED = ("nonzero", "a[a > 0]", "dropout(a, 1.0)")  # the values would decide a shape, or they are drawn at random
WRITING_TO_VIEWS = (".add_(b), x[:, 1:3]", ".add_(b), x[0]")  # a tensor that the samples share cannot take theirs


def assert_as_a_loop(function, inputs, dims, tolerance=1e-9):
    each = [
        function(*(x if dim is None else x[i] for x, dim in zip(inputs, dims, strict=True))) for i in range(SAMPLES)
    ]
    found = [y for _, y in leaves(vmap(function, tuple(dims))(*inputs))]
    for i, samples in enumerate(zip(*([y for _, y in leaves(one)] for one in each), strict=True)):
        got, want = (y.detach().cpu().numpy() for y in (found[i], minidl.stack(samples)))
        np.testing.assert_allclose(got, want, tolerance, tolerance, err_msg=f"result {i} with {dims}", strict=True)


@pytest.mark.parametrize(("expression", "shapes"), CASES, ids=[expression for expression, _ in CASES])
def test_an_op_and_its_derivatives_agree_with_a_loop(expression, shapes):
    def function(*inputs):
        return evaluate(expression, inputs)

    def total(*inputs):
        return sum(y.double().sin().sum() for y in function(*inputs)) + inputs[0].sum()

    shared, batches = make_inputs(shapes), make_inputs([(SAMPLES, *shape) for shape in shapes])
    if any(part in expression for part in REFUSED):
        with pytest.raises(RuntimeError, match="vmap"):
            vmap(function)(*batches)
        return
    everything = tuple(range(len(shapes)))
    alone = [0] if any(part in expression for part in WRITING_TO_VIEWS) else everything
    for mapped in {everything, *((i,) for i in alone)}:
        inputs = [batches[i] if i in mapped else shared[i] for i in everything]
        assert_as_a_loop(function, inputs, [0 if i in mapped else None for i in everything])
    assert_as_a_loop(func.grad(total, everything), [x.detach() for x in batches], [0] * len(shapes))
    _, pull = func.vjp(total, *shared)
    assert_as_a_loop(pull, make_inputs([(SAMPLES,)]), [0])


@pytest.mark.parametrize("key", ["i", ":, i", "i, :, j", "1:, i, j", "i[0], j", "None, ..., j[:, None]"])
def test_each_sample_may_have_its_own_positions(key):
    def read(x, i, j):
        return eval(f"x[{key}]")

    def write(x, i, j):
        exec(f"y[{key}] = -x[{key}]", locals() | {"y": (y := x * 1)})
        return y, func.grad(lambda x: read(x, i, j).square().sum())(x)

    (x,), i, j = make_inputs([(SAMPLES, 3, 4, 5)]), minidl.tensor([[0, 2], [1, 0], [2, 1]]), minidl.tensor([[1, 2]] * 3)
    for function in (read, write):
        assert_as_a_loop(function, [x, i, j], [0, 0, 0])
        assert_as_a_loop(function, [x[0], i, j[0]], [None, 0, None])


@pytest.mark.parametrize("norm", nn.norm_names())
def test_per_sample_gradients_through_every_norm(norm, device):
    model = nn.Sequential(nn.Conv2d(2, 8, 3), nn.make_norm(norm, (8, 6, 6)), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten())
    model = model.append(nn.Linear(72, 4)).eval().to(device)
    parameters = {name: p.detach() for name, p in model.named_parameters()}

    def loss(parameters, x, label):
        return nn.functional.cross_entropy(func.functional_call(model, parameters, x[None]), label[None])

    x, labels = minidl.randn(SAMPLES, 2, 8, 8, device=device), minidl.tensor([0, 3, 1], device=device)
    assert_as_a_loop(func.grad(loss), [parameters, x, labels], [None, 0, 0], 2e-4)


def test_a_users_op_needs_no_rule():
    class Cube(minidl.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            ctx.save_for_backward(x)
            return minidl.tensor(x.detach().numpy() ** 3)

        @staticmethod
        def backward(ctx, dy):
            return 3 * dy * ctx.saved_tensors[0] ** 2, None

    (x,) = make_inputs([(SAMPLES, 2)])
    assert minidl.allclose(vmap(lambda x: Cube.apply(x, 1))(x), x**3)
    assert minidl.allclose(vmap(func.hessian(lambda x: Cube.apply(x, 1).sum()))(x), (6 * x).diag_embed())


def test_an_ensemble_moves_each_members_statistics():
    models = [nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)) for _ in range(SAMPLES)]
    state, x = func.stack_module_state(models), minidl.randn(5, 3)
    y = vmap(lambda *own: func.functional_call(models[0], own, x))(*state)
    assert minidl.allclose(y, minidl.stack([model(x) for model in models]), atol=1e-5)
    assert minidl.allclose(state[1]["1.running_var"], func.stack_module_state(models)[1]["1.running_var"])


def test_random_draws_are_each_samples_own_or_shared():
    def drop(x):
        return nn.functional.dropout(x)

    same, different = (vmap(drop, randomness=how)(minidl.ones(2, 99)) for how in ("same", "different"))
    assert minidl.equal(*same) and not minidl.equal(*different)
    inner, outer = vmap(vmap(drop, randomness="same"), randomness="different")(minidl.ones(2, 3, 99)).transpose(0, 1)[
        :2
    ]
    assert minidl.equal(inner, outer) and not minidl.equal(*inner)


@pytest.mark.parametrize(
    ("function", "remedy"),
    [
        (nn.BatchNorm1d(4), "model.eval"),
        (nn.Dropout(), "randomness="),
        (lambda x: x * x.sum().item(), "minidl.where"),
        (lambda x: x if x.sum() > 0 else -x, "minidl.where"),
        (lambda x: minidl.tensor(x.numpy()), "minidl.where"),
        (lambda x: (x * nn.Parameter(minidl.ones(4))).sum().backward(), "func.grad"),
        (lambda x: x.requires_grad_(), "func.grad"),
    ],
)
def test_what_has_no_meaning_is_refused_with_its_remedy(function, remedy):
    with pytest.raises(RuntimeError, match=remedy):
        vmap(function)(minidl.randn(SAMPLES, 5, 4))
    assert not isinstance(function, nn.BatchNorm1d) or function.num_batches_tracked == 0
