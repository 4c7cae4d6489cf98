"""The writes of every training step: Adam's update of all parameters in one pass, and the running statistics."""

import array
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from minidl.backend.seam import fast
from minidl.fast.cpu import vector_math
from minidl.fast.cpu.kernels import Kernel, kernel
from minidl.fast.cpu.language import WORDS, View, blocks, loop, share, vectors, when
from minidl.fast.cpu.team import code_of, parts_for, run_table
from minidl.fast.cpu.values import LANES, Value, Variable, constant, larger, smaller, where
from minidl.tensor.dtypes import float32, int64

# A dead unit's average would decay into subnormal numbers and stay there, and arithmetic on those is very slow.
_NEGLIGIBLE = 1e-30


def _call(loops: Kernel, parts: int, numbers: Sequence[float], words: Iterable[int]) -> None:
    """These run on real arrays, whose ids are among the words."""
    table = array.array("q", [0, code_of(loops), parts, 0])
    table.frombytes(array.array("d", numbers).tobytes())
    table.extend(words)
    table[3] = len(table) - 1
    table.append(0)
    run_table(table, parts)


def _numbers(count: int) -> list[Value]:
    return [WORDS[i].converted("bitcast", "double") for i in range(count)]


@kernel
def _adam() -> None:
    """After the settings comes a table with a column for each parameter: its size, its step, and w, g, m and v."""
    (lr, beta1, beta2, eps, decay, shrink, eps_first), count = _numbers(7), WORDS[7]
    table = WORDS.seen_as([6, count], [count, 1], 8)
    for i in loop(count):
        size, step = table[0, i], table[1, i].to("double").repeated(1)
        w, g, m, v = (View.of_object(table[row, i]) for row in range(2, 6))
        m_bias, v_bias = (1 - vector_math.function("power", beta.repeated(1), step).lane(0) for beta in (beta1, beta2))
        root = v_bias.intrinsic("sqrt")
        rate, floor = (lr * root / m_bias).to("float"), where(eps_first != 0, eps, eps * root).to("float")
        m_rate, v_rate, pull, kept = (x.to("float") for x in (1 - beta1, 1 - beta2, decay, shrink))
        for j in vectors(*(smaller(n * LANES, size) for n in share(blocks(size, LANES)))):
            grad = g[j] + where(pull != 0, pull * w[j], 0)
            mean = m[j] + m_rate * (grad - m[j])
            m[j] = (mean := where(abs(mean) <= _NEGLIGIBLE, 0, mean))
            v[j] = (square := v[j] + v_rate * (grad * grad - v[j]))
            w[j] = kept * w[j] - rate * mean / (square.intrinsic("sqrt") + floor)


def _can_update(weights: list[np.ndarray], *others: list[np.ndarray], **settings: Any) -> bool:
    """`carray` is true of a row-major, aligned and writable array."""
    sizes = [w.size for w in weights]
    return all(
        [x.size for x in each if x.dtype == float32 and x.flags.carray] == sizes for each in (weights, *others[:3])
    )


@fast("adam_update", "cpu", _can_update)
def _adam_update(
    weights: list[np.ndarray],
    grads: list[np.ndarray],
    means: list[np.ndarray],
    squares: list[np.ndarray],
    steps: list[np.ndarray],
    *,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    decoupled: bool,
    eps_first: bool,
) -> None:
    sizes, counts = [w.size for w in weights], [int(step) + 1 for step in steps]
    for step, count in zip(steps, counts, strict=True):
        step[()] = count
    decays = (0, 1 - lr * weight_decay) if decoupled else (weight_decay, 1)
    words = [len(sizes), *sizes, *counts, *map(id, [*weights, *grads, *means, *squares])]
    _call(_adam, parts_for(4 * sum(sizes)), [lr, *betas, eps, *decays, eps_first], words)


@kernel
def _move_running() -> None:
    """A negative momentum weighs all batches alike. `batches` is 0 if there is no count."""
    (momentum, var_scale), size, batches = _numbers(2), WORDS[2], WORDS[3]
    running_mean, running_var, mean, var = (View.of_object(WORDS[i]) for i in range(4, 8))
    is_healthy, count = Variable(constant(True, "i1", 0)), Variable(1)
    for i in loop(size):
        is_healthy.set(is_healthy & (abs(mean[i]) < math.inf) & (abs(var[i]) < math.inf))
    with when(is_healthy):
        with when(batches != 0):
            count += View.of_object(batches, "i64")[0]
            View.of_object(batches, "i64")[0] = count
        rate = where(momentum < 0, 1 / larger(count, 1).to("double"), momentum).to("float")
        for i in loop(size):
            running_mean[i] += rate * (mean[i] - running_mean[i])
            running_var[i] += rate * (var[i] * var_scale.to("float") - running_var[i])


def _can_move(running_mean: Any, running_var: Any, batches: Any, mean: Any, var: Any, **settings: Any) -> bool:
    is_countable = batches is None or (batches.dtype == int64 and batches.size == 1)
    sizes = [x.size for x in (running_mean, running_var, mean, var) if x.dtype == float32 and x.flags.carray]
    return is_countable and sizes == [mean.size] * 4


@fast("update_running", "cpu", _can_move)
def _update_running(*arrays: Any, momentum: float | None, var_scale: float) -> None:
    running_mean, running_var, batches, mean, var = arrays
    words = mean.size, 0 if batches is None else id(batches), *map(id, (running_mean, running_var, mean, var))
    _call(_move_running, 1, [-1 if momentum is None else momentum, var_scale], words)
