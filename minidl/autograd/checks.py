"""Derivatives against finite differences."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minidl.autograd.gradients import as_tuple, grad
from minidl.tensor import Tensor
from minidl.tensor.creation import tensor
from minidl.tensor.shapes import cat


def _variables(inputs: Sequence[Any]) -> list[Tensor]:
    return [x for x in inputs if isinstance(x, Tensor) and x.requires_grad]


def _flat_output(func: Callable[..., Any], inputs: Sequence[Any]) -> Tensor:
    return cat([y.flatten() for y in as_tuple(func(*inputs)) if y.is_floating_point()])


def gradcheck(
    func: Callable[..., Any],
    inputs: Tensor | Sequence[Any],
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
) -> bool:
    """Compare each derivative of `func(*inputs)` with (f(x + eps) - f(x - eps)) / (2 eps). Use float64 inputs."""
    inputs = as_tuple(inputs)
    variables = _variables(inputs)
    if not variables:
        raise ValueError("gradcheck needs an input with requires_grad=True")
    output = _flat_output(func, inputs)
    analytic = [np.zeros((len(output), x.numel())) for x in variables]
    for row in range(len(output) if output.requires_grad else 0):
        for jacobian, g in zip(
            analytic, grad(output[row], variables, retain_graph=True, allow_unused=True), strict=True
        ):
            jacobian[row] = 0 if g is None else g.cpu().numpy().ravel()
    for i, (x, jacobian) in enumerate(zip(variables, analytic, strict=True)):
        for column, index in enumerate(np.ndindex(x.shape)):
            start, sides = x.array[index].copy(), []
            for step in (eps, -eps):
                x.array[index] = start + step
                sides.append(_flat_output(func, inputs).detach().cpu().numpy())
            x.array[index] = start
            numeric = (sides[0] - sides[1]) / (2 * eps)
            if not np.allclose(jacobian[:, column], numeric, rtol, atol):
                if raise_exception:
                    raise RuntimeError(f"input {i} at {index}: backward gives {jacobian[:, column]}, not {numeric}")
                return False
    return True


def gradgradcheck(func: Callable[..., Any], inputs: Tensor | Sequence[Any], **options: Any) -> bool:
    """`gradcheck` of the gradient of `func`, as a function of the inputs and of the output's gradient."""
    inputs = as_tuple(inputs)
    output = _flat_output(func, inputs)
    upstream = tensor(np.random.default_rng(0).normal(size=output.shape), output.dtype, output.device, True)

    def gradient(*arguments: Any) -> list[Tensor]:
        *own, weight = arguments
        found = grad(_flat_output(func, own), _variables(own), weight, create_graph=True, allow_unused=True)
        return [g for g in found if g is not None]

    return gradcheck(gradient, (*inputs, upstream), **options)
