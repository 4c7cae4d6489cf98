"""Random programs of the ops that the compiler fuses, and a few that it does not."""

import math
import random

import numpy as np

import minidl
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
    *["{x} @ {y}.mT", "F.dropout({x}, 0.3)", "{x} * {y}.tanh().mean().item()"],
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
    *["F.max_pool2d({x}, 2)", "F.max_pool2d({x}.relu(), 2)", "{x} * ({y} < 0.17)", "{x}.max({axis}).values"],
]
WRITES = ["{x} += {y}.clone()", "{x} *= 0.5", "{x}.tanh_()", "{x}[0] = {y}.mean()", "{x}.detach().mul_(0.5)"]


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
    scope = _scope([minidl.Tensor(array, requires_grad=True) for array in arrays])
    names, lines, wanted = [f"v{i}" for i in range(len(arrays))], [], rng.randint(3, 10)
    while len(lines) < wanted:
        x, y = names[-1 if lines and rng.random() < 0.7 else rng.randrange(len(names))], rng.choice(names)
        axes = range(max(scope[x].ndim, 1))
        is_write = rng.random() < 0.1
        line = rng.choice(WRITES) if is_write else f"v{len(names)} = {rng.choice(SMOOTH + KINKED * kinks)}"
        chosen = tuple(rng.sample(axes, rng.randint(1, len(axes))))
        line = line.format(x=x, y=y, axis=rng.choice(axes), axes=chosen, shape=_factors(scope[x].numel(), rng))
        if is_write and (x in names[: len(arrays)] or scope[x]._other_sharers()):
            continue
        try:
            exec(line, scope)
        except (RuntimeError, ValueError, IndexError):
            continue
        if is_write or 0 < scope[f"v{len(names)}"].numel() < 30_000:
            lines.append(line)
            names += [] if is_write else [f"v{len(names)}"]
    return arrays, lines, sorted({names[-1], rng.choice(names[-3:])})


def _laid_out(array, rng):
    order = rng.sample(range(array.ndim), array.ndim) if rng.random() < 0.5 else list(range(array.ndim))
    return array.transpose(order).copy().transpose(np.argsort(order))


def _scope(inputs):
    return {"T": minidl, "F": F} | {f"v{i}": x for i, x in enumerate(inputs)}


def results(program, dtype, wrap=lambda function: function, device="cpu"):
    """The outputs, and the gradient of each input."""
    arrays, lines, outputs = program

    def function(*inputs):
        exec("\n".join(lines), scope := _scope(inputs))
        found = [scope[name] for name in outputs]
        scope.clear()
        return found

    minidl.manual_seed(0)
    inputs = [minidl.Tensor(array.astype(np.float32).astype(dtype)).to(device).requires_grad_() for array in arrays]
    found = wrap(function)(*inputs)
    weights = [np.random.default_rng(7).normal(size=y.shape).astype(dtype) for y in found]
    total = sum((y * minidl.tensor(weight, device=device)).sum() for y, weight in zip(found, weights, strict=True))
    if total.requires_grad:
        total.backward()
    return [each if each is None else each.detach().cpu().numpy() for each in (*found, *(x.grad for x in inputs))]


def check(seed, dtype, device="cpu"):
    """Kinks are drawn only in float64, where rounding is too small to put a value on their other side."""
    program = draw(seed, kinks=dtype == "float64")
    try:
        plain = results(program, dtype, device=device)
    except RuntimeError as error:
        assert "changed in place" in str(error)
        return
    scale = max(np.abs(each).max() for each in plain if each is not None) + 1
    for got, want in zip(results(program, dtype, minidl.compile, device), plain, strict=True):
        assert (got is None) == (want is None), program[1:]
        if want is not None:
            limit = float(scale) * {"float64": 1e-10, "float32": 2e-4}[dtype]
            np.testing.assert_allclose(got, want, rtol=0, atol=limit, strict=True, err_msg=str(program[1:]))
