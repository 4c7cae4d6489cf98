"""A watcher sees every op of a training step, and the engine is small enough to follow."""

import copy
import sys
from pathlib import Path

import numpy as np
import pytest

import minidl
from minidl import nn, optim
from minidl.tensor import Tensor
from minidl.tensor.dtypes import Number
from minidl.tensor.modes import Watcher, backward_pass, watched_by
from minidl.tensor.primitive import Kind, apply


class Log(Watcher):
    """Keeps each op with names for its inputs and outputs. A tensor is named by its array, which saved copies share."""

    def __init__(self):
        self.calls, self.numbers = [], {}

    def computed(self, op, inputs, settings, outputs):
        self.numbers |= {id(x._array): x for x in inputs if isinstance(x, Number)}
        sources = [x._array for x in inputs]
        self.calls.append((op, sources, settings, [y._array for y in outputs], bool(backward_pass.get())))

    def replay(self, tensors):
        """`tensors` maps the id of each array from before the step to the tensor that stands for it."""
        tensors |= self.numbers
        for op, sources, settings, results, _ in self.calls:
            inputs = [tensors[id(x)] for x in sources]
            tensors.update(zip(map(id, results), apply(op, inputs, settings), strict=True))


@pytest.mark.parametrize(
    "make_optimizer", [optim.Adam, lambda p: optim.SGD(p, 0.1, 0.9), optim.RMSprop, optim.Adadelta]
)
def test_replaying_what_a_watcher_saw_of_a_step_gives_the_same_weights(make_optimizer):
    block = [nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.3), nn.Flatten()]
    model = nn.Sequential(*block, nn.Linear(36, 5))
    twin, optimizer, scaler = copy.deepcopy(model), make_optimizer(model.parameters()), optim.GradScaler()
    x, labels = minidl.randn(6, 1, 8, 8), minidl.randint(5, (6,))
    tensors = {id(a._array): b for a, b in zip(model.state_dict().values(), twin.state_dict().values(), strict=True)}
    tensors |= {id(each._array): each.clone() for each in (x, labels, scaler._scale, scaler._good_steps)}

    minidl.manual_seed(1)
    with watched_by(log := Log()):
        for _ in range(2):
            scores = model(x)
            loss = (scores.log_softmax(1) * (minidl.arange(5) == labels[:, None])).mean() * (
                scores.argmax(1) >= 0
            ).all()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_value_(model.parameters(), 0.05)
            scaler.step(optimizer)
            scaler.update()
    assert not minidl.equal(twin[0].weight, model[0].weight)
    assert {op.name for op, *_, in_rule in log.calls if in_rule} >= {"conv2d_weight_gradient", "relu_gradient"}
    assert {op.kind for op, *_ in log.calls} == set(Kind)

    minidl.manual_seed(1)
    with minidl.no_grad():
        log.replay(tensors)
    for name, value in model.state_dict().items():
        np.testing.assert_array_equal(twin.state_dict()[name]._array, value._array, name)


def test_the_first_example_enters_few_files_and_functions():
    x, w = minidl.ones(3), Tensor(np.ones(3, np.float32), requires_grad=True)
    package, entered = str(Path(minidl.__file__).parent), set()

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(package):
            entered.add(frame.f_code)

    (x * w).sum().backward()
    w.grad = None
    sys.setprofile(note)
    try:
        (x * w).sum().backward()
    finally:
        sys.setprofile(None)
    assert len({code.co_filename for code in entered}) <= 8 and len(entered) <= 36
