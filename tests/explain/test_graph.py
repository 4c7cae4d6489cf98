"""Every picture is the true graph."""

import gc
import weakref

import numpy as np
import pytest
from minidl.nn import functional as F

import minidl
from minidl import nn
from minidl.explain.graph import total
from tests.explain.lectures import batch_norm, named, two_two_one
from tests.ops.cases import CASES, evaluate, make_inputs


def arrows(tape, fold=None):
    return {box.title: [source.entry.name for source in box.sources] for box in tape._graph(fold) if box.sources}


def test_a_folded_layer_keeps_its_parameters_apart_from_the_data():
    tape = two_two_one()
    assert arrows(tape, True) == arrows(tape)
    assert arrows(tape) == {
        "t3 = x @ 0.weight.T + 0.bias": ["0.weight", "x", "0.bias"],
        "t4 = relu(t3)": ["t3"],
        "t7 = t4 @ 2.weight.T + 2.bias": ["2.weight", "t4", "2.bias"],
        "loss = (t7 - y)²": ["t7", "y"],
    }
    kinds = {box.entry.name: box.kind for box in tape._graph(None)}
    assert (kinds["x"], kinds["y"], kinds["0.weight"], kinds["t3"]) == ("data", "data", "parameter", "result")


def test_unfolded_a_transpose_and_the_division_in_a_mean_need_no_box():
    with minidl.Tape() as tape:
        (named("x", np.ones((3, 2))) @ named("w", np.ones((4, 2))).T).mean()
    assert list(arrows(tape, False)) == ["t2 = x @ w.T", "t4 = mean(t2)"]


def test_unfolded_cross_entropy_reads_its_labels_and_has_no_dead_end():
    with minidl.Tape() as tape:
        F.cross_entropy(named("z", np.ones((2, 3)), requires_grad=True), named("labels", [1, 2])).backward()
    *others, loss = graph = tape._graph(False)
    assert all(box.users for box in others) and loss.entry is tape[-1]
    (pick,) = [box for box in graph if box.operations and "[" in box.formula]
    assert any("labels" in source.formula for source in pick.sources)
    assert [box.entry.name for box in graph if not box.sources] == ["z", "labels"]


def in_place(x):
    y = x.detach() * 2
    y += 1
    y[0] = x.detach().sum()
    return x * y


@pytest.mark.parametrize("fold", [None, False, True])
@pytest.mark.parametrize(
    "function",
    [lambda x: x - x.detach().exp(), lambda x: x.logsumexp(0), lambda x: x[x > 1], lambda x: x.max(0)[0], in_place],
    ids=["detach", "logsumexp", "mask", "max", "in place"],
)
def test_what_leaves_the_tape_and_comes_back_is_no_new_input(function, fold):
    x = named("x", [1.0, 2.0], requires_grad=True)
    with minidl.Tape() as tape:
        function(x).sum().backward()
    *others, _ = graph = tape._graph(fold)
    assert [box.entry.name for box in graph if not box.sources] == ["x"]
    assert all(box.users for box in others)


def test_each_result_of_a_folded_layer_and_each_turn_of_a_loop_has_a_box():
    class Both(nn.Module):
        def forward(self, x):
            h = x.exp()
            return h.sin(), h.cos()

    x = named("x", [1.0, 2.0])
    with minidl.Tape() as tape:
        a, b = Both()(x)
        y = a * b
        for _ in range(2):
            y = y.mean(0, keepdim=True)
    assert list(arrows(tape, True).values()) == [["x"], ["h"], ["h"], ["a", "b"], ["y"], ["y_2"]]


def test_batch_norm_opens_into_its_mean_and_variance(device):
    tape = batch_norm(device)
    assert list(arrows(tape).items())[:3] == [
        ("mean = mean(x, 0)", ["x"]),
        ("var = mean((x - mean)², 0)", ["x", "mean"]),
        ("t1 = (x - mean) · (var + eps)^-0.5", ["x", "mean", "var"]),
    ]
    x, mean, var, *_ = tape._graph(None)
    assert (mean.entry.value.tolist(), var.entry.value.tolist()) == ([[3, 1]], [[3.5, 5]])
    by_stages = total([share for user in x.users for share in user.shares(x)])
    np.testing.assert_allclose(by_stages.copy, tape["x"].grad, atol=1e-6)
    assert [entry.op for entry in tape][:2] == ["input", "standardize"]  # the engine ran its one op all the same
    assert "mean" not in [box.entry.name for box in tape._graph(True)]


def test_each_norm_names_its_own_stages_whatever_its_size():
    model = nn.Sequential(nn.BatchNorm1d(40), nn.RMSNorm(40))
    with minidl.Tape() as tape:
        F.layer_norm(F.layer_norm(model(minidl.randn(50, 40)), (40,)), (40,)).square().sum().backward()
    stages = [box.entry for box in tape._graph(False) if box.entry._is_named]
    assert [entry.name for entry in stages] == ["0.mean", "0.var", "1.mean_square", "mean", "var", "mean2", "var2"]
    assert all(entry.grad is not None for entry in stages[2:])


def test_a_norms_input_is_let_go_with_the_backward_pass():
    with minidl.Tape():
        h = named("x", np.random.default_rng(0).random((40, 40)), requires_grad=True).exp()
        loss = F.layer_norm(h, (40,)).sum()
    array = weakref.ref(h.array)
    del h
    loss.backward()
    gc.collect()
    assert array() is None


@pytest.mark.parametrize(("expression", "shapes"), CASES[::6], ids=[expression for expression, _ in CASES[::6]])
def test_any_op_can_be_stepped_through_and_drawn(expression, shapes):
    inputs = make_inputs(shapes)
    with minidl.Tape() as tape:
        outputs = [y.sum() for y in evaluate(expression, inputs) if isinstance(y, minidl.Tensor) and y.requires_grad]
        loss = sum(outputs, inputs[0].sum())
    for step in tape.steps(loss):
        assert len(step.formulas) > 0 or all(gradient is None for gradient in step.received)
    for fold in (None, False):
        reached = {box.entry for step in tape._scene(fold).steps for box in step.equations}
        assert {entry for entry in tape if not entry.inputs and entry.grad is not None} <= reached
