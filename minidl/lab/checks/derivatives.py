"""A norm's derivatives against finite differences, in float64 if it can, along random directions.

`gradcheck` does not serve here. It calls a function again and again, so state that moves must be put back each time,
and its fixed step mistakes a kink, or a norm that computes in float32, for a wrong gradient. Here each difference is
taken twice, and only what exceeds their disagreement counts.
"""

from collections.abc import Callable

import numpy as np

from minidl.autograd import grad
from minidl.lab.borrowing import borrowed
from minidl.lab.checks.specimen import Result, Specimen, describe, values
from minidl.layers import Module
from minidl.ops.creation import tensor
from minidl.ops.shapes import cat
from minidl.tensor import Tensor

_TOLERANCE = 1e-5
_STEPS = 1e-6, 1e-8, 1e-3  # the second passes between kinks; the third is for norms that round to float32
_DIRECTIONS = 3
_SAFETY = 10  # how many times their own uncertainty the finite differences must be off
_TOO_UNCERTAIN = 5e-3


def first_derivative(specimen: Specimen, training: bool) -> Result:
    norm, variables = _prepare(specimen, training)
    return _judge(norm, lambda: norm(variables["the input"].clone()), variables)


def second_derivative(specimen: Specimen, training: bool) -> Result:
    norm, variables = _prepare(specimen, training)
    upstream = variables["the output's gradient"] = tensor(specimen.batch(4, specimen.widest), requires_grad=True)
    sources = [variable for variable in variables.values() if variable is not upstream]

    def gradient() -> Tensor:
        total = (norm(variables["the input"].clone()) * upstream).sum()
        found = grad(total, sources, create_graph=True, allow_unused=True)
        return cat([part.flatten() for part in found if part is not None])

    try:
        return _judge(norm, gradient, variables)
    except RuntimeError as error:  # a refusal harms nobody, unlike a wrong value
        return "note", f"not available ({describe(error)})"


def _prepare(specimen: Specimen, training: bool) -> tuple[Module, dict[str, Tensor]]:
    norm = specimen.used(specimen.widest).train(training)
    variables = {"the input": tensor(specimen.batch(0, specimen.widest), requires_grad=True)}
    return norm, variables | {name: p for name, p in norm.named_parameters() if p.requires_grad}


def _judge(norm: Module, function: Callable[[], Tensor], variables: dict[str, Tensor]) -> Result:
    errors, uncertainties = _compare(norm, function, variables)
    wrong = [name for name in variables if not errors[name] <= _TOLERANCE + _SAFETY * uncertainties[name]]
    if wrong:
        listed = ", ".join(f"{name} (by {errors[name]:.0e})" for name in wrong)
        if any(getattr(module, "stops_gradient", False) for module in norm.modules()):
            return "note", f"differs from finite differences for {listed}; the norm declares a stop-gradient"
        return "FAULT", (
            f"wrong for {listed}. Look for detach(), .data, numpy(), no_grad() or a backward of your own. "
            "If a stop-gradient is meant, set stops_gradient = True on the class."
        )
    if unsure := [name for name in variables if uncertainties[name] > _TOO_UNCERTAIN]:
        return "note", f"not checked for {', '.join(unsure)}: finite differences are too rough here"
    return "ok", f"within {max(errors.values()):.0e} of finite differences"


def _compare(
    norm: Module, function: Callable[[], Tensor], variables: dict[str, Tensor]
) -> tuple[dict[str, float], dict[str, float]]:
    """For each variable, how far backward is from finite differences, and how uncertain those are; both relative."""
    rng = np.random.default_rng(100)  # not a batch's seed: directions in line with the input would add up rounding
    weights, gradients = [], []
    for _ in range(_DIRECTIONS):  # each from a call of its own, since a backward pass may move state too
        with borrowed(norm):
            y = function()
            weights.append(rng.normal(size=y.shape))
            gradients.append(_gradients(y, weights[-1], list(variables.values())))
    floor = 1e-4 * np.linalg.norm(values(y)) + 1e-30  # for a derivative that is rightly zero

    errors, uncertainties = {}, {}
    for i, (name, variable) in enumerate(variables.items()):
        direction = rng.normal(size=variable.shape)
        if 0 < (size := np.abs(values(variable)).max()) < 0.1:  # such as a learned eps, which a full step would dwarf
            direction *= size
        estimates = []
        for step in _STEPS:
            (coarse, wide), (fine, near) = (_sides(norm, function, variable, direction, h) for h in (step, step / 2))
            # Right on a kink, both slopes are equally wrong. The middles show it, as they bend away linearly.
            bend = (wide - 4 * near + 3 * values(y).astype(np.float64)) / step
            scale = np.linalg.norm(fine) + floor
            doubt = max(np.linalg.norm(coarse - fine), np.linalg.norm(bend) / 2)
            estimates.append((np.nan_to_num(doubt / scale, nan=np.inf), scale, fine))
            if estimates[-1][0] < _TOLERANCE and fine.any():
                break
        # A step that rounding swallows whole gives a slope of zero, with no uncertainty at all.
        uncertainty, scale, slope = min(estimates, key=lambda estimate: (not estimate[2].any(), estimate[0]))
        numeric = [(weight * slope).sum() for weight in weights]
        analytic = [(found[i] * direction).sum() for found in gradients]
        if not np.any(analytic) and uncertainty > _TOO_UNCERTAIN and not all(e[2].any() for e in estimates):
            numeric, uncertainty = analytic, 0.0  # flat but for a jump, as the gradient of a ReLU is
        errors[name], uncertainties[name] = np.abs(np.subtract(analytic, numeric)).max() / scale, uncertainty
    return errors, uncertainties


def _gradients(y: Tensor, weight: np.ndarray, variables: list[Tensor]) -> list[np.ndarray]:
    if not y.requires_grad:
        return [np.zeros(variable.shape) for variable in variables]
    found = grad(y, variables, tensor(weight, y.dtype), allow_unused=True)
    return [np.zeros(v.shape) if g is None else values(g) for v, g in zip(variables, found, strict=True)]


def _sides(
    norm: Module, function: Callable[[], Tensor], variable: Tensor, direction: np.ndarray, step: float
) -> tuple[np.ndarray, np.ndarray]:
    """The slope between f(v - step * direction) and f(v + step * direction), and their middle."""
    sides, start = [], variable.array
    for sign in (1, -1):
        with borrowed(norm):
            variable.array = np.asarray(start + sign * step * direction, start.dtype)
            sides.append(values(function()).astype(np.float64))
        variable.array = start
    return (sides[0] - sides[1]) / (2 * step), (sides[0] + sides[1]) / 2
