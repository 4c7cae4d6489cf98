"""Every transform, and their compositions, against `torch.func` in float64."""

import itertools

import numpy as np
import pytest

import minidl
from minidl.support.nesting import leaves
from tests.ops.cases import assert_same, make_inputs
from tests.oracle import from_pytorch

# `f` maps (3,) to (2,), `g` maps (3,) and (2,) to a number, and `loss` is that of `net`, by its parameters `p`.
CASES = [
    "grad(g)(a, b), grad(g, (1, 0))(a, b), grad_and_value(g, -1)(a, b)",
    "grad(lambda x: (g(x, b), {'f': f(x)}), has_aux=True)(a), grad_and_value(lambda x: (g(x, b), x), has_aux=True)(a)",
    "grad(lambda d: g(d['a'], d['b'][0]))({'a': a, 'b': [b]}), grad(lambda x: b.sum())(a)",
    "(r := vjp(lambda x, y: (f(x) * y, y), a, b))[0], r[1]((b, 2 * b))",
    "jvp(lambda x, y: [f(x) * y, b], (a, b), (a.cos(), b)), jvp(lambda x: (f(x), x), (a,), (a,), has_aux=True)",
    "jacrev(lambda x, y: (f(x) * y, g(x, y)), (0, 1))(a, b), jacrev(f, chunk_size=1)(a), jacrev(lambda x: x @ x.T)(c)",
    "jacfwd(lambda x, y: {'y': f(x) * y}, (0, 1))(a, b), jacfwd(lambda x: (f(x), x), has_aux=True)(a)",
    "hessian(g)(a, b), hessian(g, (0, 1))(a, b), hessian(f)(a)",
    "vmap(f, 1, -1)(c.T), vmap(g, (0, None), chunk_size=3)(c, b), vmap(lambda x: (b, x), out_dims=(None, 1))(c)",
    "vmap(vmap(T.mul, (0, None)), (None, 0))(c, c)",
    "vmap(lambda d: d['x'] * d['y'], ({'x': 0, 'y': None},))(dict(x=c, y=a))",
    "vmap(grad(g), (0, None))(c, b), grad(lambda y: vmap(g, (0, None))(c, y).sum())(b)",
    "vmap(hessian(g), (0, None))(c, b)",
    "grad(lambda y: vmap(grad(g), (0, None))(c, y).square().sum())(b), jvp(vmap(f), (c,), (c.cos(),))",
    "grad(lambda x: grad(lambda y: (x * y * y).sum())(x).sum())(a), jvp(grad(lambda x: g(x, b)), (a,), (a,))",
    "T.autograd.grad(grad(g)(a, b).square().sum(), [a, b]), T.autograd.grad(vmap(jacfwd(f))(c).sin().sum(), c)",
    "T.tensor([grad(g)(a.detach(), y).requires_grad for y in (b, b.detach())]), T.no_grad()(grad(g))(a, b)",
    "vmap(grad(loss), (None, 0))(p, images[:, None]), jvp(lambda p: loss(p, images), (p,), (p,))",
    "jacrev(net)(images[:1]), jacfwd(net)(images[:1]), hessian(lambda w: loss({'1.weight': w}, images))(p['1.weight'])",
    *(f"{outer}({inner}(f))(a)" for outer, inner in itertools.product(["jacrev", "jacfwd"], repeat=2)),
]


def results(expression, T):
    nn, (a, b, c, images) = T.nn, make_inputs([(3,), (2,), (4, 3), (2, 1, 5, 5)], T)

    class Attend(nn.Module):
        def forward(self, x):
            x = x.flatten(2)
            return nn.functional.scaled_dot_product_attention(x, x.sin(), x, is_causal=True).sum(-1)

    net = nn.Sequential(nn.Conv2d(1, 4, 2), nn.GroupNorm(2, 4), nn.GELU(), nn.MaxPool2d(2), Attend(), nn.Linear(4, 2))
    p = dict(zip(dict(net.named_parameters()), make_inputs([x.shape for x in net.parameters()], T), strict=True))
    net.double().load_state_dict(p)
    names = {name: getattr(T.func, name) for name in minidl.func.__all__} | locals()
    names["f"] = lambda x: T.stack([(x * x.roll(1)).tanh().sum(), x.logsumexp(0) * x[0]])
    names["g"] = lambda x, y: (names["f"](x) * y.exp()).norm()
    names["loss"] = lambda p, x: T.func.functional_call(net, p, (x,)).logsumexp(1).sum()
    return [y.detach().numpy() for _, y in leaves(eval(f"({expression},)", names))]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("expression", CASES)
def test_a_transform_gives_what_pytorch_gives(expression):
    assert_same(results(expression, minidl), from_pytorch(expression, lambda T: results(expression, T)), 1e-9)


def test_a_jacobian_through_kernels_and_compiled_code():
    layer, x = minidl.nn.Sequential(minidl.nn.Linear(80, 80), minidl.nn.LayerNorm(80)), minidl.randn(70, 80)
    expected = minidl.autograd.functional.jacobian(lambda x: layer(x)[0, :2], x)
    for model in (layer.requires_grad_(False), minidl.compile(layer)):
        for outer in (minidl.compile, lambda function: function):
            found = outer(minidl.func.jacrev(lambda x, model=model: model(x)[0, :2]))(x)
            np.testing.assert_allclose(found, expected, atol=1e-5)


def test_gradients_can_be_written_to_one_by_one():
    first, second = minidl.func.grad(lambda x, y: (x + y).sum(), (0, 1))(minidl.ones(3), minidl.ones(3))
    assert first.zero_().tolist() == [0, 0, 0] and second.tolist() == [1, 1, 1]


def test_functional_call_keeps_ties_and_puts_everything_back():
    model = minidl.nn.Sequential(minidl.nn.Linear(2, 2, False), minidl.nn.Linear(2, 2, False))
    model[1].weight = weight = model[0].weight
    assert minidl.func.functional_call(model, {"0.weight": 3 * minidl.eye(2)}, minidl.ones(2)).tolist() == [9, 9]
    with pytest.raises(ValueError, match="features"):
        minidl.func.functional_call(model, {"1.weight": minidl.eye(3)}, minidl.ones(2))
    with pytest.raises(ValueError, match=r"no \['2.weight'\]"):
        minidl.func.functional_call(model, {"2.weight": weight}, minidl.ones(2))
    assert model[0].weight is model[1].weight is weight
