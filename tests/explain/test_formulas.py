"""The mathematics that a step prints is what the engine computed."""

import html
import re

import numpy as np
import pytest
from minidl.nn import functional as F

import minidl
from minidl import nn
from minidl.autograd import Function
from minidl.tensor.primitive import Kind, primitive
from tests.explain.lectures import named, two_two_one


def formulas(function, **values):
    inputs = [named(name, value, requires_grad=True) for name, value in values.items()]
    with minidl.Tape() as tape:
        loss = function(*inputs)
    return [line for step in tape.steps(loss) for line in step.formulas]


def test_a_step_prints_its_mathematics_first_in_the_users_names_and_numbers():
    w, x = named("w", -0.5, requires_grad=True), named("x", 2.0, requires_grad=True)
    with minidl.Tape() as tape:
        loss = ((w * x + 1.5).tanh() - x) ** 2
    steps = list(tape.steps(loss))
    assert str(steps[-1]).splitlines()[1] == "  dL/dw = dL/dt1 · x = -2.419 × 2 = -4.838"
    assert [line for step in steps for line in step.formulas] == [
        "dL/dt4 = dL/dloss · 2 · t4 = 1 × 2 × (-1.538) = -3.076",
        "dL/dt3 = dL/dt4 = -3.076",
        "dL/dx += -dL/dt4 = -(-3.076) = 3.076",
        "dL/dt2 = dL/dt3 · (1 - t3²) = -3.076 × (1 - 0.4621²) = -2.419",
        "dL/dt1 = dL/dt2 = -2.419",
        "dL/dw = dL/dt1 · x = -2.419 × 2 = -4.838",
        "dL/dx += dL/dt1 · w = -2.419 × (-0.5) = 1.209",
    ]
    assert "".join(map(str, steps)).encode("cp1252")  # as Windows does to output that goes to a file


def test_the_formula_follows_the_rule_even_a_wrong_one():
    @primitive(kind=Kind.ELEMENTWISE)
    def cube(x):
        return x**3

    @cube.gradient("x")
    def _(dy, x):
        return dy * (7 - x)

    assert formulas(cube, a=2.0) == ["dL/da = dL/dloss · (7 - a) = 1 × (7 - 2) = 5"]


def test_a_functions_backward_runs_only_once():
    class Triple(Function):
        forward = staticmethod(lambda ctx, x: 3 * x)
        backward = staticmethod(lambda ctx, dy: calls.append(dy) or 3 * dy)

    calls = []
    assert formulas(Triple.apply, a=2.0) == ["dL/da = Triple.backward(dL/dloss) = 3"]
    assert len(calls) == 1


@pytest.mark.parametrize("name", ["sum", "mul", "standardize", "permute"])
def test_a_function_is_not_taken_for_the_op_of_its_name(name):
    methods = {"forward": staticmethod(lambda ctx, x: 3 * x), "backward": staticmethod(lambda ctx, dy: 3 * dy)}
    with minidl.Tape() as tape:
        type(name, (Function,), methods).apply(named("a", 2.0, requires_grad=True)).backward()
    assert f"t1 = {name}(a)" in tape.dot()


def test_the_arrows_carry_the_local_derivatives():
    slopes = {(x.entry.name, box.entry.name): s for box in two_two_one()._graph(None) for x, s in box.slopes.items()}
    assert slopes == {
        ("0.weight", "t3"): ["g.T @ x"],
        ("0.bias", "t3"): ["g"],
        ("t3", "t4"): ["× (t4 > 0)"],
        ("2.weight", "t7"): ["g @ t4"],
        ("t4", "t7"): ["g @ 2.weight"],
        ("2.bias", "t7"): ["g"],
        ("t7", "loss"): ["× 2 · (t7 - y)", "= -9"],
    }


def reduction(function):
    return lambda x, axis=None: function(x, axis, keepdims=True)


NUMPY = {name: getattr(np, name) for name in ("exp", "log", "sin", "cos", "sqrt", "tanh", "sign", "where", "abs")}
NUMPY |= {"sum": reduction(np.sum), "mean": reduction(np.mean), "broadcast": lambda x, axis=None: x}
NUMPY |= {"relu": lambda x: np.maximum(x, 0), "sigmoid": lambda x: 1 / (1 + np.exp(-x))}
NUMPY |= {"softmax": lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True)}


def as_python_reads(term):
    """The printed formula's value."""
    pieces, arrays = term.with_values(), {}
    for i, piece in enumerate(pieces):
        if not isinstance(piece, str):
            arrays[f"v{i}"], pieces[i] = np.atleast_2d(piece.copy), f"v{i}"
    text = "".join(pieces).replace("×", "*").replace("²", "**2").replace("^", "**")
    return eval(text, NUMPY | arrays)


@pytest.mark.parametrize("fold", [None, False])
@pytest.mark.parametrize(
    "expression",
    [
        "a - (b - a) / (a * b) - -c",
        "(a / b / c) ** 3 + c**a + a**-0.5",
        "a.tanh() * b.sigmoid() + (a - 1).relu() + (a - b).abs()",
        "a.log() * b.sqrt() - a.cos() / c.exp()",
        "(a * b) @ w.T @ (w + 1) * a",
        "F.linear(a, w, c[:, :2].sum(0).detach()) @ w",
        "F.mse_loss(a, b) + a.var(0, keepdim=True) + b.mean(1, keepdim=True)",
        "F.batch_norm(a, None, None, training=True) * c + F.rms_norm(b, (3,))",
        "a.softmax(1) * b + a.square()",
    ],
)
def test_a_printed_formula_gives_the_engines_numbers(expression, fold):
    rng = np.random.default_rng(0)
    shapes = {"a": (4, 3), "b": (4, 3), "c": (1, 3), "w": (2, 3)}
    inputs = {name: named(name, rng.uniform(0.5, 2, shape), requires_grad=True) for name, shape in shapes.items()}
    with minidl.Tape() as tape:
        y = eval(expression, {"F": F, **inputs})
    y.backward(minidl.tensor(rng.normal(size=y.shape)))
    equations = [equation for box in tape._graph(fold) for equation in box.equations.values()]
    written = [each for each in equations if not re.search(r"backward|\[", str(each.term))]
    assert len(written) >= max(len(equations) - 1, 3)
    for equation in written:
        expected = np.atleast_2d(equation.result.copy)
        got = np.broadcast_to(as_python_reads(equation.term), expected.shape)
        np.testing.assert_allclose(got, expected, rtol=1e-3, atol=1e-9, err_msg=str(equation))


def typed_in(side):
    """A side of an equation on the page, as a student would type it into NumPy."""

    def array(match):
        return f"array({[[float(x) for x in row.split()] for row in match[1].splitlines()]})"

    text = re.sub(r'<span class="(?:matrix|number)">(.*?)</span>', array, side, flags=re.DOTALL)
    text = html.unescape(re.sub("<.*?>", "", text)).removeprefix(" = ")
    return eval(text.replace("×", "*").replace("²", "**2").replace("^", "**"), NUMPY | {"array": np.array})


@pytest.mark.parametrize(
    ("expression", "least"),
    [
        ("F.mse_loss(nn.BatchNorm1d(2)(uneven), x[:4, :2])", 7),
        ("((w @ v - u) ** 2).sum()", 5),
        ("(u @ w * v).sum() + v @ v", 5),
        ("(w.sum(1) * u).mean() + w.mean(0).exp().sum()", 6),
        ("F.cross_entropy(uneven, minidl.tensor([0, 1, 1, 0]))", 1),
        ("(F.max_pool2d(image, 2) * nn.AvgPool2d(2)(image)).sum()", 5),
        ("(1 / (u * 1000 + 1 / 3) - u.tanh()).sum()", 5),
    ],
)
def test_the_pages_arithmetic_is_right_to_the_digits_shown(expression, least):
    rng = np.random.default_rng(0)
    shapes = {"x": (4, 3), "w": (2, 3), "v": (3,), "u": (2,), "image": (1, 1, 4, 4)}
    inputs = {name: named(name, np.float32(rng.normal(size=shape)), True) for name, shape in shapes.items()}
    inputs["uneven"] = named("uneven", [[0.1, 2], [0.2, 0], [0.6, 9], [0.3, -2]], True)
    with minidl.Tape() as tape:
        eval(expression, {"F": F, "nn": nn, "minidl": minidl, **inputs}).backward()
    page = tape.page().html
    lines = [line.split('<span class="side">')[2:] for line in re.findall("<p>(.*?)</p>", page, re.DOTALL)]
    worked = [list(map(typed_in, sides)) for sides in lines if len(sides) == 2]
    assert len(worked) >= least and "backward(dL" not in page
    for got, printed in worked:
        assert np.broadcast_shapes(got.shape, printed.shape) == printed.shape
        np.testing.assert_array_less(abs(got - printed), 0.5001 * 10 ** (np.log10(abs(printed) + 1e-30) // 1 - 2))


def test_small_entries_keep_their_digits_and_a_broadcast_its_axis():
    x = named("x", [[0.1, 2], [0.2, 0], [0.6, 9], [0.3, -2]], True)
    with minidl.Tape() as tape:
        (nn.BatchNorm1d(2)(x).exp().sum() + x.sum(1).exp().sum()).backward()
    assert ">0.035 17.2<" in (page := tape.page().html) and re.search(r"dL/dx \+= broadcast\(dL/dt\d+, 1\)", page)


def test_a_name_that_is_a_formula_gets_brackets_and_extremes_their_names():
    with minidl.Tape() as tape:
        (named("ŷ - y", [[1.0, 2.0]]) ** 2).amax(1).min()
    assert all(text in tape.dot() for text in ("= (ŷ - y)²", "= max(", "= min("))


@pytest.mark.parametrize("options", [{"label_smoothing": 0.1}, {"ignore_index": 0}, {"weight": minidl.rand(2)}])
def test_cross_entropy_with_options_does_not_get_the_plain_formula(options):
    with minidl.Tape() as tape:
        F.cross_entropy(minidl.randn(2, 2, requires_grad=True), minidl.tensor([0, 1]), **options).backward()
    assert "one_hot" not in tape.page().html


def test_the_page_shows_a_functions_code_and_an_overlapping_pools_routing():
    class Triple(Function):
        forward = staticmethod(lambda ctx, x: 3 * x)
        backward = staticmethod(lambda ctx, dy: dy + dy + dy)

    with minidl.Tape() as tape:
        F.max_pool2d(Triple.apply(minidl.randn(1, 1, 4, 4, requires_grad=True)), 3, 1).sum().backward()
    assert "dy + dy + dy" in (page := tape.page().html) and "route_to_max(" in page
