"""Derivatives against finite differences."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from minidl.autograd.diagnosis import Comparison, Tolerance
from minidl.autograd.gradients import grad
from minidl.backend.device import CPU, move
from minidl.tensor import Tensor
from minidl.tensor.modes import enable_grad

_MAX_DERIVATIVES = 20_000_000  # a Jacobian of 160 MB
_SEED = 0x5EED_D1FF  # not a usual one: with the draws that made the inputs, a wrong rule can look right
_SCALES = (1, -1024, 1024)  # a rule that takes abs(dy), or clips dy, is right for some signs and sizes


def gradcheck(
    func: Callable[..., Any],
    inputs: Tensor | Sequence[Any],
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    fast_mode: bool = False,
) -> bool:
    """Compare each derivative of `func(*inputs)` with (f(x + eps) - f(x - eps)) / (2 eps). Use float64 inputs.

    Every input that requires grad is checked, also a parameter that `func` reaches through its layer. A failure
    raises a RuntimeError that names the input, the index, both values and the likely slip. `fast_mode` tries one
    random direction for each input first. Two calls of `func` may differ by `nondet_tol`.
    """
    inputs = _listed(inputs)
    variables = _variables(inputs)
    with _isolated(list(variables.values())), enable_grad():
        check = _Check(lambda: func(*inputs), variables, eps, Tolerance(atol, rtol))
        return _verdict("gradcheck", check.first_fault(nondet_tol, fast_mode), raise_exception)


def gradgradcheck(
    func: Callable[..., Any],
    inputs: Tensor | Sequence[Any],
    grad_outputs: Tensor | Sequence[Tensor] | None = None,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    fast_mode: bool = False,
) -> bool:
    """`gradcheck` of the backward pass of `func`, as a function of the inputs and of `grad_outputs` (or random ones).

    It shows that the second derivatives fit the first, not that the first are right: run `gradcheck` too.
    """
    inputs = _listed(inputs)
    variables = _variables(inputs)
    tensors = list(variables.values())

    def recorded_outputs() -> list[Tensor]:
        return [y for y in _float_outputs(func(*inputs)).values() if y.requires_grad]

    def backward() -> tuple[Tensor | None, ...]:
        return grad(recorded_outputs(), tensors, weights, create_graph=True, allow_unused=True) if weights else ()

    with _isolated(tensors), enable_grad():
        given = _random_like(recorded_outputs()) if grad_outputs is None else _listed(grad_outputs)
        weights = [weight.detach().clone().requires_grad_() for weight in given]
        arguments = variables | {f"grad_outputs[{i}]": weight for i, weight in enumerate(weights)}
        check = _Check(backward, arguments, eps, Tolerance(atol, rtol), [f"gradient of {name}" for name in variables])
        return _verdict("gradgradcheck", check.first_fault(nondet_tol, fast_mode), raise_exception)


class _Check:
    """One function of some tensors, with its outputs read as one long vector."""

    def __init__(
        self,
        call: Callable[[], Any],
        variables: dict[str, Tensor],
        eps: float,
        tolerance: Tolerance,
        output_names: Sequence[str] = (),
    ) -> None:
        if not eps > 0:
            raise ValueError(f"eps is the step of the finite differences and must be positive, got {eps}")
        self.call, self.variables, self.eps, self.tolerance = call, variables, eps, tolerance
        outputs = _float_outputs(call())
        self.outputs = {output_names[i] if output_names else f"output {i}": y for i, y in outputs.items()}
        self.values = _vector(list(outputs.values()))

    def first_fault(self, nondet_tol: float, fast_mode: bool) -> str | None:
        if not self.values.size:
            return None if self.outputs else "there is nothing to check: no floating-point output is on the tape."
        for name, y in self.outputs.items():
            if not np.isfinite(_vector([y])).all():
                return f"{name} holds NaN or inf, which has no slope. Choose inputs inside the function's domain."
        if not np.allclose(self.evaluate(), self.values, rtol=0, atol=nondet_tol):
            return (
                "two calls on the same inputs gave different outputs. Call manual_seed inside the function, or put "
                "layers with randomness or state in eval mode. For rounding alone, set nondet_tol."
            )
        rng = np.random.default_rng([_SEED, 0])
        dy = rng.normal(size=self.values.size)
        gradients, *scaled = (self.backward(scale * dy, list(self.variables.values())) for scale in _SCALES)
        doubtful = {
            name: [(scale * dy, each) for scale, each in zip(_SCALES, found, strict=True)]
            for (name, x), *found in zip(self.variables.items(), gradients, *scaled, strict=True)
            if not (
                fast_mode and self.is_linear(found) and self.agrees_along(rng.normal(size=x.shape), x, dy, found[0])
            )
        }
        for comparison in self.comparisons(list(doubtful)):
            if fault := comparison.fault(doubtful[comparison.name]):
                return fault
        if all(gradient is None for gradient in gradients):
            return "there is nothing to check: no output is computed from the inputs inside the function."
        return None

    def evaluate(self) -> np.ndarray:
        return _vector(list(_float_outputs(self.call()).values()))

    def either_side(self, x: Tensor, index: Any, step: Any) -> tuple[np.ndarray, np.ndarray]:
        """The outputs with x[index] moved up by `step`, and down."""
        start = x._array[index].copy()
        x._array[index] = start + step
        above = self.evaluate()
        x._array[index] = start - step
        below = self.evaluate()
        x._array[index] = start
        return above, below

    def backward(self, dy: np.ndarray, tensors: list[Tensor]) -> list[np.ndarray | None]:
        """What the backward pass makes of `dy`: a flat gradient for each tensor, or None if no path leads to it."""
        outputs, weights, start = [], [], 0
        for y in self.outputs.values():
            part, start = dy[start : start + y.numel()], start + y.numel()
            if y.requires_grad and part.any():
                outputs.append(y)
                weights.append(_tensor_like(y, part))
        if not outputs:
            return [None] * len(tensors)
        found = grad(outputs, tensors, weights, retain_graph=True, allow_unused=True)
        return [None if gradient is None else _vector([gradient]) for gradient in found]

    def is_linear(self, gradients: list[Any]) -> bool:
        """Whether the gradients that came of dy times each of the scales are in proportion to those."""
        pairs = zip(_SCALES, gradients, strict=True)
        return gradients[0] is None or all(
            self.tolerance.met(each / scale, gradients[0]).all() for scale, each in pairs
        )

    def agrees_along(self, direction: np.ndarray, x: Tensor, dy: np.ndarray, gradient: np.ndarray | None) -> bool:
        above, below = self.either_side(x, ..., move(self.eps * direction, x.device))
        numeric = dy @ (above - below) / (2 * self.eps)
        analytic = 0 if gradient is None else gradient @ direction.ravel()
        # In a sum of n terms, one wrong term weighs 1 / sqrt(n).
        return bool(self.tolerance._replace(rtol=self.tolerance.rtol / max(x.numel(), 1) ** 0.5).met(analytic, numeric))

    def comparisons(self, names: list[str]) -> Iterator[Comparison]:
        """The Jacobian of each named input, both ways: backward gives a row at a time, and differences a column."""
        tensors, rows = [self.variables[name] for name in names], self.values.size
        if (count := rows * sum(x.numel() for x in tensors)) > _MAX_DERIVATIVES:
            raise ValueError(
                f"{' and '.join(names)} must be checked element by element, but that takes {count:,} derivatives and "
                f"the limit is {_MAX_DERIVATIVES:,}. Use smaller inputs; fast_mode=True passes large ones if right."
            )
        jacobians = [np.zeros((rows, x.numel())) for x in tensors]
        for row in range(rows if tensors else 0):
            for jacobian, gradient in zip(jacobians, self.backward(np.eye(1, rows, row)[0], tensors), strict=True):
                jacobian[row] = 0 if gradient is None else gradient
        for name, jacobian in zip(names, jacobians, strict=True):
            yield Comparison(name, self.variables, self.outputs, jacobian, self.slopes, self.eps, self.tolerance)

    @np.errstate(invalid="ignore")
    def slopes(self, x: Tensor, eps: float) -> tuple[np.ndarray, np.ndarray]:
        """The Jacobian by differences to the left of x, and to the right. Their mean is the central difference."""
        left, right = np.empty((2, self.values.size, x.numel()))
        for column, index in enumerate(np.ndindex(x.shape)):
            above, below = self.either_side(x, index, eps)
            left[:, column], right[:, column] = (self.values - below) / eps, (above - self.values) / eps
        return left, right


@contextmanager
def _isolated(tensors: list[Tensor]) -> Iterator[None]:
    """For a while, make each tensor a new leaf with memory of its own.

    It stays the same object, so a layer that holds it sees each nudge, and nothing else does.
    """
    states = [vars(x) for x in tensors]
    try:
        for x in tensors:
            stand_in = Tensor(x._array.copy(order="K"), requires_grad=True)
            stand_in.name = x.name
            x.__dict__ = vars(stand_in).copy()
        yield
    finally:
        for x, state in zip(tensors, states, strict=True):
            x.__dict__ = state


def _variables(inputs: Sequence[Any]) -> dict[str, Tensor]:
    """The inputs that require grad, each once, under the names that a message uses."""
    variables: dict[str, Tensor] = {}
    for i, x in enumerate(inputs):
        if isinstance(x, Tensor) and x.requires_grad and not any(x is known for known in variables.values()):
            variables[f"input {i}" if x.name is None else f"input {i} ({x.name})"] = x
    if not variables:
        raise ValueError("there is nothing to check: pass at least one input with requires_grad=True")
    return variables


def _listed(value: Any) -> list[Any]:
    return [value] if isinstance(value, Tensor | np.ndarray) or not hasattr(value, "__iter__") else list(value)


def _float_outputs(result: Any) -> dict[int, Tensor]:
    outputs = {i: y for i, y in enumerate(_listed(result)) if y is not None}
    for y in outputs.values():
        if not isinstance(y, Tensor):
            raise TypeError(f"the function to check must return a Tensor or several, not a {type(y).__name__}")
    return {i: y for i, y in outputs.items() if y.is_floating_point()}


def _vector(tensors: list[Tensor]) -> np.ndarray:
    return np.concatenate([np.empty(0), *(move(x._array, CPU).ravel() for x in tensors)])


def _tensor_like(x: Tensor, values: np.ndarray) -> Tensor:
    return Tensor(move(values.reshape(x.shape).astype(x.dtype), x.device))


def _random_like(tensors: list[Tensor]) -> list[Tensor]:
    rng = np.random.default_rng([_SEED, 1])  # not the global stream, which a check must leave where it was
    return [_tensor_like(x, rng.normal(size=x.shape)) for x in tensors]


def _verdict(check: str, fault: str | None, raise_exception: bool) -> bool:
    if fault and raise_exception:
        raise RuntimeError(f"{check} failed: {fault}")
    return fault is None
