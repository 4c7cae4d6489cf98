import gc
import weakref

import numpy as np
import pytest

import minidl
from minidl import layers as nn
from minidl.autograd import Function
from minidl.explain import summary
from minidl.layers import functional as F
from minidl.tensor.modes import watchers


def named(name, value, device="cpu"):
    x = minidl.tensor(value, device=device, requires_grad=True)
    x.name = name
    return x


def small_model():
    minidl.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Sequential(nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout()), nn.Linear(4, 2))


def test_values_and_gradients_are_shown_when_backward_comes_after_the_block(device):
    x, w = named("x", 3.0, device), named("w", [1.0, -2.0], device)
    with minidl.Tape() as tape:
        y = x * w
        loss = (y + 1).sum() * x
    y.name = "y"
    del y
    assert tape["x"].grad is None
    loss.backward()
    assert watchers.get() == ()
    assert [e.formula for e in tape] == ["input", "input", "mul(x, w)", "add(y, 1)", "sum(t2)", "mul(t3, x)"]
    assert (tape["x"].grad, tape["w"].grad.tolist(), tape["y"].grad.tolist()) == (-4, [9, 9], [3, 3])
    row = next(line for line in str(tape).splitlines() if line.startswith("y "))
    assert " ".join(row.split()).startswith("y mul(x, w) (2,) [3, -6] [3, 3] test_tape.py:")


def test_an_input_sums_its_gradient_over_passes_as_grad_does():
    x = named("x", 2.0)
    with minidl.Tape() as tape:
        y = x * x
    y.backward(retain_graph=True)
    y.backward()
    assert tape["x"].grad == x.grad.item() == 8


def test_a_tensor_written_in_place_gets_a_new_row():
    x = named("x", [1.0])
    with minidl.Tape() as tape:
        first = x * 2
        x.data.fill_(5)
        second = x * 2
        second[0].item()  # if the tape kept this view alive, the next line would have to update it too
        second += first
        second.sum()
    assert [e.value.tolist() for e in tape if e.name == "x"] == [[1], [5]]
    assert tape[-2].formula == "add(second, first)" and tape[-1].inputs == [tape[-2]] and tape[-1].value == 12


def test_a_tape_keeps_no_activation_or_node_alive():
    with minidl.Tape() as tape:
        y = named("x", np.ones(2000)).exp()
    array, node = weakref.ref(y.array), weakref.ref(y.grad_fn)
    del y
    gc.collect()
    assert array() is None and node() is None
    assert tape[-1].value is None and "mean 2.7" in str(tape)


def test_nested_watchers_all_see_the_ops_and_change_no_gradient():
    def gradients(*watchers):
        model = small_model()
        for watcher in watchers:
            watcher.__enter__()
        loss = F.cross_entropy(model(minidl.randn(5, 3)), minidl.tensor([0, 1, 1, 0, 1]))
        for watcher in reversed(watchers):
            watcher.__exit__(None, None, None)
        loss.backward()
        return {name: p.grad.array for name, p in model.named_parameters()}

    outer, inner = minidl.Tape(), minidl.Tape()
    watched = gradients(outer, minidl.detect_anomaly(), inner)
    for name, expected in gradients().items():
        np.testing.assert_allclose(watched[name], expected, atol=1e-5)
        np.testing.assert_array_equal(outer[name].grad, watched[name])
    assert str(outer) == str(inner)
    assert outer["1.0.weight"].layer == "1.0 (BatchNorm1d)"


def test_second_derivatives_survive_a_tape():
    x = named("x", 2.0)
    with minidl.Tape():
        (slope,) = minidl.autograd.grad(x**3, x, create_graph=True)
        slope.backward()
    assert x.grad.item() == 12


@pytest.mark.parametrize(
    ("fold", "ops"),
    [
        (True, ["input", "Linear", "BatchNorm1d", "ReLU", "Dropout", "Linear", "input", "cross_entropy"]),
        (1, ["input", "Linear", "Sequential", "Linear", "input", "cross_entropy"]),
    ],
)
def test_folding_leaves_a_row_for_each_layer(fold, ops):
    model = small_model()
    with minidl.Tape() as tape:
        F.cross_entropy(model(minidl.randn(2, 3)), minidl.tensor([0, 1]))
    assert [row.split()[1].partition("(")[0] for row in str(tape.table(fold)).splitlines()[2:]] == ops


def test_steps_show_the_gradient_the_rule_and_what_each_input_received():
    class Triple(Function):
        @staticmethod
        def forward(ctx, x):
            return 3 * x

        @staticmethod
        def backward(ctx, dy):
            return dy + dy + dy

    a, b = named("a", [1.0, 2.0]), named("b", 5.0)
    before = b.exp().log()
    with minidl.detect_anomaly(), minidl.Tape() as tape:
        loss = minidl.cat([Triple.apply(a * before)]).sum()
    steps = list(tape.steps(loss))
    assert [step.op for step in steps] == ["sum", "cat", "Triple", "mul", "log", "exp"]
    assert "split(dy" in steps[1].rule and "return dy + dy + dy" in steps[2].rule
    assert steps[3].incoming.tolist() == [3, 3] and steps[3].received[1].item() == 9
    assert all(text in str(steps[3]) for text in ["came in: [3, 3]", "return dy * b", "a receives [15, 15]"])
    assert "outside this tape" in str(steps[4])
    assert b.grad.item() == pytest.approx(9)


def test_misuse_is_explained():
    x = named("x", 1.0)
    with minidl.Tape() as tape, pytest.raises(RuntimeError, match="already open"), tape:
        pass
    with pytest.raises(ValueError, match="not computed on this tape"):
        next(tape.steps(x * 2))
    with pytest.raises(ValueError, match="empty"):
        tape.plot()
    with pytest.raises(ValueError, match="no layer ran"):
        tape.plot_layers()
    with pytest.raises(ValueError, match="fold must be"):
        tape.dot(fold="yes")
    with pytest.raises(KeyError, match="no tensor on this tape"):
        tape["y"]
    with tape:
        for _ in range(500):
            x = x + 1
    with pytest.raises(ValueError, match="501 boxes"):
        tape.plot()


def test_summary_counts_and_leaves_the_model_alone():
    model = small_model()
    model[0].eval().requires_grad_(False)
    text = str(summary(model, minidl.zeros(1, 3)))
    assert " ".join(text.splitlines()[2].split()) == "0 (Linear) (1, 4) 16 64 B 16 B"
    assert text.endswith("34 parameters (18 trainable) take 136 B, buffers 40 B, and these outputs 72 B.")
    assert [layer.training for layer in model] == [False, True, True]
    assert model[1][0].num_batches_tracked.item() == 0
    with pytest.raises(TypeError, match="example batch"):
        summary(model, (1, 3))


def test_tensors_and_layers_are_called_by_their_variables():
    first, second, x, rate = nn.Linear(2, 2, False), nn.Linear(2, 2, False), minidl.ones(1, 2), minidl.tensor(0.5)
    with minidl.Tape() as tape:
        h = first(x)
        h = second(h)
        t5 = h.exp() * rate
    names = ["first.weight", "t1", "x", "h", "second.weight", "t3", "h_2", "t5'", "rate", "t5"]
    assert [entry.name for entry in tape] == names
    assert tape["t2"] is tape["h"] and tape["t5"].value.tolist() == t5.tolist()
    with minidl.Tape() as tape:
        nn.Linear(2, 2)(nn.Linear(2, 2)(x))
    assert [entry.name for entry in tape if entry.op == "parameter"] == ["weight", "bias", "weight_2", "bias_2"]
