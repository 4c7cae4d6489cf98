"""Random programs of broadcasts, views, indexing, reuse and in-place writes give PyTorch's numbers, or are refused."""

import random

import numpy as np
import pytest

import minidl
from tests.ops.cases import assert_same, make_inputs, with_derivatives

SHAPES = [(3, 3), (3,), (3, 1), (2, 3, 3), ()]
EXPRESSIONS = [
    *["{x} + {y}", "{x} - {y}", "{x} * {y}", "{x} / (2 + {y}.sin())", "{x} @ {y}", "T.where({x} > 0.1, {x}, {y})"],
    *["{x}.tanh()", "{x}.sin()", "{x}.sigmoid()", "{x} ** 2", "{x}.softmax(-1)", "{x}.clone()", "{x}.detach() * {y}"],
    *["{x}.sum(0)", "{x}.mean(-1, keepdim=True)", "{x}.cumsum(0)", "T.stack([{x}, {y}])", "T.cat([{x}, {y}], -1)"],
    *["{x}[1]", "{x}[..., 1:]", "{x}[..., ::2]", "{x}[None]", "{x}[[0, 0, -1]]", "{x}[{x} > 0.1]", "{x}.flip(0)"],
    *["{x}.transpose(0, -1)", "{x}.view(-1)", "{x}.reshape(-1, 3)", "{x}.expand(2, *{x}.shape)", "{x}.chunk(2)[0]"],
]
WRITES = [
    *["{x} += {y}.clone()", "{x} -= {y} * 2", "{x} *= {y}.cos()", "{x} *= 0.5", "{x}.tanh_()", "{x}.zero_()"],
    *["{x}[0] = {y}.clone()", "{x}[..., -1] += {y}.sum()", "{x}[{x} > 0.1] = 0.3", "{x}[[1, 0]] -= {y}.mean()"],
    *["{x}.copy_({y}.clone())", "{x}.detach().mul_(0.5)", "{x} += {x}"],
]
REFUSALS = ("changed in place", "cannot write")


def draw_program(torch, seed):
    """Statements that PyTorch accepts, and the names of three results."""
    rng, lines = random.Random(seed), [f"v{i} = leaves[{i}] + 0" for i in range(len(SHAPES))]
    lines.append(f"v{len(lines)} = T.ones(3, 3, dtype=T.float64, device=leaves[0].device)")
    names, scope = [f"v{i}" for i in range(len(lines))], run(torch, lines)
    while len(lines) < 18:
        x, y = rng.choice(names[-4:] if rng.random() < 0.5 else names), rng.choice(names)
        is_write = rng.random() < 0.3
        line = (rng.choice(WRITES) if is_write else f"v{len(names)} = {rng.choice(EXPRESSIONS)}").format(x=x, y=y)
        if is_write and 0 in scope[x].stride():
            continue  # PyTorch leaves some writes to expanded tensors undefined
        try:
            exec(line, scope)
        except (RuntimeError, IndexError):
            continue
        lines.append(line)
        names += [] if is_write else [f"v{len(names)}"]
    return lines, [*rng.sample(names, 2), names[-1]]


def run(library, lines, device="cpu"):
    scope = {"T": library, "leaves": make_inputs(SHAPES, library, device=device)}
    exec("\n".join(lines), scope)
    return scope


def results(library, lines, outputs, device="cpu"):
    scope = run(library, lines, device)
    return with_derivatives([scope[name] for name in outputs], scope["leaves"], library)


@pytest.mark.parametrize("batch", range(3))
def test_random_programs_match_pytorch_or_are_refused(batch, device):
    torch = pytest.importorskip("torch")
    compared = refused = 0
    for seed in range(100 * batch, 100 * batch + (100 if device == "cpu" else 25)):
        lines, outputs = draw_program(torch, seed)
        try:
            expected = results(torch, lines, outputs)
        except RuntimeError:
            continue  # PyTorch refuses this program's backward pass, so there is nothing to compare with
        try:
            found = results(minidl, lines, outputs, device)
        except RuntimeError as error:
            assert any(reason in str(error) for reason in REFUSALS), "\n".join(lines)
            refused += 1
            continue
        if all(np.isfinite(array).all() for array in expected):
            try:
                assert_same(found, expected, 1e-8)
            except AssertionError as error:
                raise AssertionError("\n".join([f"seed {seed}, results {outputs}", *lines])) from error
            compared += 1
    assert compared > 5 * refused
