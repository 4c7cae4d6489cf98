"""Random programs, run compiled, plainly and in float64. The tests take a few, and this takes as many as you like:

python -m tests.fast.compiler.programs COUNT [FIRST_SEED]
"""

import contextlib
import math
import random
import sys

import numpy as np

import minidl
from minidl.autograd import grad
from minidl.backend import seam
from minidl.layers import functional as F

LENGTHS = [1, 2, 3, 4, 5, 6, 7, 8, 16, 17, 24, 35, 70]
SMOOTH = [
    *["{x} + {y}", "{x} - {y}", "{x} * {y}", "{x} / (2 + {y}.tanh())", "{x} * 0.7 - 0.2", "-{x}", "{x} ** 2"],
    *["{x}.tanh()", "{x}.sigmoid()", "{x}.sin()", "{x}.erf()", "({x}.tanh() * 3).exp()", "({x} * {x} + 0.5).log()"],
    *["({x} * {x} + 0.1).rsqrt()", "({x} * {x} + 0.3) ** 0.3", "({x} * {x}).log1p()", "{x}.tanh().expm1()"],
    *[
        "F.gelu({x})",
        "F.silu({x})",
        "F.softplus({x})",
        "{x}.clone()",
        "{x}.detach() * {y}",
        "{x}.double().to({x}.dtype)",
    ],
    *["{x}.sum({axes}, keepdim=True)", "{x}.mean({axes}, keepdim=True)", "{x}.mean({axes})", "{x}.sum()"],
    *["{x} - {x}.mean({axes}, keepdim=True)", "{x} / ({x}.var({axes}, keepdim=True, correction=0) + 0.1).sqrt()"],
    *["{x} / ({x}.norm(2, {axes}, keepdim=True) + 0.1)", "{x}.logsumexp({axes}, keepdim=True)"],
    *["{x}.softmax({axis})", "{x}.log_softmax({axis})", "F.layer_norm({x}, {x}.shape[-1:], eps=0.1)"],
    *["F.batch_norm({x}, None, None, training=True, eps=0.1)", "F.group_norm({x}, 2, eps=0.1)", "F.avg_pool2d({x}, 2)"],
    *["{x}.transpose({axis}, -1)", "{x}.flatten({axis})", "{x}.reshape({shape})", "{x}.unsqueeze({axis})"],
    *[
        "{x}.expand(2, *{x}.shape)",
        "{x}[1:]",
        "{x}[..., :-1]",
        "{x}[:, 1]",
        "{x}[..., ::2]",
        "{x}.chunk(2, {axis})[-1]",
    ],
    *["T.cat([{x}, {y}], {axis})", "T.stack([{x}, {y}], {axis})", "F.pad({x}, (1, 2))", "{x}.flip({axis})"],
    *[
        "F.dropout({x}, 0.3)",
        "{x} * {y}.tanh().mean().item()",
        "{x}.contiguous()",
        "{x}.std({axes}, correction=0).tanh()",
    ],
    *["{x} - buffer({x}.shape)", "{x} * buffer({x}.shape[-1:]).clone()", "sum({x}.split(1, {axis})[:3])"],
    "F.batch_norm({x}, buffer({x}.shape[1:2]), buffer({x}.shape[1:2], 1), weight({x}.shape[1]), None, True, eps=0.1)",
]
PRODUCTS = [
    *["{x} @ {y}.mT / 4", "{x}.mT @ {x}.tanh() / 4", "{x} @ weight({x}.shape[-1], {n})"],
    *["F.linear({x}, weight({n}, {x}.shape[-1]), weight({n}))", "F.linear({x}, weight({x}.shape[-1], {n}).T)"],
    *[
        "F.conv2d({x}, weight({n}, {x}.shape[-3], 3, 3), padding=1)",
        "F.conv2d({x}, weight({n}, {x}.shape[-3], 2, 1), weight({n}), 2)",
    ],
    *["F.conv2d({x}, weight({x}.shape[-3], 1, 3, 3), padding=1, groups={x}.shape[-3])", "F.avg_pool2d({x}, 3, 2, 1)"],
    *[
        "F.conv_transpose2d({x}, weight({x}.shape[-3], 3, 2, 2), stride=2)",
        "{x}[T.arange({n}, device={x}.device) % len({x})]",
    ],
    *[
        "F.scaled_dot_product_attention({x}.tanh(), {y}.tanh(), {y})",
        "F.scaled_dot_product_attention({x}.sin(), {x}.cos(), {x}, is_causal=True)",
    ],
    *["{x}.roll({n}, {axis})", "F.interpolate({x}, scale_factor=1.5, mode='bilinear')"],
    "F.scaled_dot_product_attention({x}.sin(), {x}.cos(), {x}, buffer({x}.shape[-2:-1], 1) > 1)",
    "F.cross_entropy({x}.flatten(1), T.arange(len({x}), device={x}.device) % {x}[0].numel())",
]
KINKED = [
    *[
        "{x}.relu()",
        "{x}.abs()",
        "F.leaky_relu({x}, 0.1)",
        "F.elu({x})",
        "{x}.clamp(-0.45, 0.55)",
        "{x}.maximum({y} + 0.01)",
    ],
    *["T.where({x} > 0.13, {x}, {y})", "{x}.amax({axes}, keepdim=True)", "{x} - {x}.amin({axes}, keepdim=True)"],
    *[
        "F.max_pool2d({x}, 2)",
        "F.max_pool2d({x}.relu(), 2)",
        "{x} * ({y} < 0.17)",
        "{x}.max({axis}).values",
        "F.max_pool2d({x}, 3, 2, 1)",
    ],
]
WRITES = [
    *["{x} += {y}.clone()", "{x} *= 0.5", "{x}.tanh_()", "{x}[0] = {y}.mean()", "{x}.detach().mul_(0.5)"],
    *["{x}.contiguous().mul_(2)", "{x}.reshape(-1).add_(1)", "buffer({x}.shape).lerp_({x}.detach(), 0.3)"],
    *["buffer({x}.shape).mul_(0.5).add_({x}.detach()).sub_(0.1)", "buffer({x}.shape[-1:])[...] = {x}.detach().mean()"],
]


def _factors(size, rng):
    shape = []
    while size > 1 and len(shape) < 3:
        shape.append(rng.choice([n for n in range(2, size + 1) if size % n == 0]))
        size //= shape[-1]
    return (*shape, size)


def draw(seed, kinks=True):
    """Input arrays, lines of code that run on them, and the names of the results."""
    rng = random.Random(seed)
    while math.prod(shape := rng.choices(LENGTHS, k=rng.randint(2, 4))) > 6000:
        pass
    shapes = [shape, shape, *([n if rng.random() < 0.5 else 1 for n in shape][rng.randint(0, 1) :] for _ in range(2))]
    arrays = [_laid_out(np.random.default_rng([seed, i]).normal(size=each), rng) for i, each in enumerate(shapes)]
    scope = _scope([minidl.Tensor(array, requires_grad=True) for array in arrays], {})
    names, lines, wanted = [f"v{i}" for i in range(len(arrays))], [], rng.randint(3, 10)
    while len(lines) < wanted:
        x, y = names[-1 if lines and rng.random() < 0.7 else rng.randrange(len(names))], rng.choice(names)
        axes, is_write = range(max(scope[x].ndim, 1)), rng.random() < 0.15
        choices = PRODUCTS if rng.random() < 0.3 else SMOOTH + KINKED * kinks
        line = rng.choice(WRITES) if is_write else f"v{len(names)} = {rng.choice(choices)}"
        chosen, shape = tuple(rng.sample(axes, rng.randint(1, len(axes)))), _factors(scope[x].numel(), rng)
        line = line.format(x=x, y=y, axis=rng.choice(axes), axes=chosen, shape=shape, n=rng.choice(LENGTHS))
        if is_write and any(scope[x]._storage is scope[name]._storage for name in names[: len(arrays)]):
            continue
        try:
            exec(line, scope)
        except (RuntimeError, ValueError, IndexError, TypeError):
            continue
        if is_write or 0 < scope[f"v{len(names)}"].numel() < 30_000:
            lines.append(line)
            names += [] if is_write else [f"v{len(names)}"]
    return arrays, lines, sorted({names[-1], rng.choice(names[-3:]), rng.choice(names[-5:])})


def _laid_out(array, rng):
    order = rng.sample(range(array.ndim), array.ndim) if rng.random() < 0.5 else list(range(array.ndim))
    return array.transpose(order).copy().transpose(np.argsort(order))


def _scope(inputs, state):
    """A program finds its weights and buffers in `state`, by their shapes."""

    def made(key, values):
        return state.setdefault(key, minidl.tensor(values.astype("f4"), inputs[0].dtype, inputs[0].device))

    def weight(*shape):
        return made(shape, np.random.default_rng(1).normal(size=shape) / math.prod(shape) ** 0.25).requires_grad_()

    def buffer(shape, number=0):
        return made((shape, number), np.random.default_rng(number).uniform(0.5, 1.5, shape))

    return {"T": minidl, "F": F, "weight": weight, "buffer": buffer} | {f"v{i}": x for i, x in enumerate(inputs)}


def results(program, dtype, mode, wrap=lambda function: function, device="cpu"):
    """The outputs, the weights and buffers, and the derivatives for each input, weight and output."""
    (arrays, lines, outputs), state = program, {}

    def function(*inputs):
        exec("\n".join(lines), scope := _scope(inputs, state))
        found = [scope[name] for name in outputs]
        scope.clear()
        return found

    minidl.manual_seed(0)
    inputs = [minidl.Tensor(array.astype("f4").astype(dtype)).detach().to(device).requires_grad_() for array in arrays]
    found = wrap(function)(*inputs)
    factors = [minidl.tensor(np.random.default_rng(7).normal(size=y.shape), dtype, device) for y in found]
    total = sum((y * factor).sum() for y, factor in zip(found, factors, strict=True))
    leaves, slopes = [x for x in (*inputs, *state.values()) if x.requires_grad], []
    if total.requires_grad and mode == "second":
        slopes = list(
            grad(total, [*leaves, *(y for y in found if y.requires_grad)], create_graph=True, allow_unused=True)
        )
        total = sum((each.sin().sum() for each in slopes if each is not None), start=total * 0)
    if total.requires_grad:
        with minidl.detect_anomaly() if mode == "anomaly" else contextlib.nullcontext():
            total.backward()
    everything = *found, *state.values(), *slopes, *(x.grad for x in leaves)
    return [each if each is None else each.detach().cpu().numpy() for each in everything]


def check(seed, device="cpu"):
    """Whether the program of this seed runs plainly. If so, it must give the same compiled, and in float64.

    Kinks are drawn only in float64, where rounding is too small to put a value on their other side.
    """
    dtype, mode = ["float32", "float32", "float64"][seed % 3], ["first", "second", "first", "anomaly"][seed % 4]
    with seam.reference_kernels():
        program = draw(seed, kinks=dtype == "float64")
        try:
            exact, slow = (results(program, each, mode) for each in ("float64", dtype))
        except RuntimeError as error:
            assert "changed in place" in str(error), program[1:]
            return False
    scale = float(max(np.abs(each).max() for each in exact if each is not None)) + 1
    rounding = max(float(np.abs(a - b).max()) for a, b in zip(slow, exact, strict=True) if a is not None)
    for wrap in (lambda function: function, minidl.compile):
        for got, want in zip(results(program, dtype, mode, wrap, device), exact, strict=True):
            if got is None or want is None:  # a kernel's gradient may be zeros where the plain ops have none
                assert not np.any(want if got is None else got), program[1:]
            else:
                limit = 20 * rounding + scale * {"float64": 1e-10, "float32": 2e-5}[dtype]
                assert got.dtype == dtype and got.shape == want.shape, program[1:]
                np.testing.assert_allclose(got, want, rtol=0, atol=limit, err_msg=f"{seed}: {program[1:]}")
    return True


if __name__ == "__main__":
    from minidl.fast.compiler import plans

    plans.SMALL, count, seed, failures = 1, int(sys.argv[1]), int([*sys.argv, 1000][2]), 0
    while count:
        try:
            count -= check(seed)
        except Exception as error:
            print(f"Seed {seed} fails: {type(error).__name__} {str(error)[:1000]}", flush=True)
            count, failures = count - 1, failures + 1
        seed += 1
    sys.exit(f"{failures} programs differ." if failures else print(f"{sys.argv[1]} programs agree."))
