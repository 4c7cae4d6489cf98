"""Where a backward pass and finite differences disagree, and which of the usual slips would explain it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from minidl.tensor import Tensor


class Tolerance(NamedTuple):
    atol: float
    rtol: float

    def met(self, got: Any, expected: Any) -> np.ndarray:
        """Element by element. NaN and inf never agree with anything."""
        return np.isclose(got, expected, self.rtol, self.atol) & np.isfinite(expected)


class Comparison:
    """One input's Jacobian by the backward pass and by differences: a row for each output, a column for each input."""

    @np.errstate(invalid="ignore")
    def __init__(
        self,
        name: str,
        inputs: dict[str, Tensor],
        outputs: dict[str, Tensor],
        analytic: np.ndarray,
        slopes: Callable[[Tensor, float], tuple[np.ndarray, np.ndarray]],
        eps: float,
        tolerance: Tolerance,
    ) -> None:
        self.name, self.x, self.outputs, self.tensors = (
            name,
            inputs[name],
            outputs,
            [*inputs.values(), *outputs.values()],
        )
        self.slopes, self.eps, self.tolerance = slopes, eps, tolerance
        self.left, self.right = slopes(self.x, eps)
        self.analytic, self.numeric = analytic + 0, (self.left + self.right) / 2  # + 0 turns -0 into 0

    @np.errstate(all="ignore")
    def fault(self, probes: list[tuple[np.ndarray, np.ndarray | None]]) -> str | None:
        """What is wrong, if anything. `probes` holds random vectors dy, each with what the backward pass made of it."""
        wrong = ~self.tolerance.met(self.analytic, self.numeric)
        if not wrong.any():
            misuses = (self._misused_dy(dy, gradient) for dy, gradient in probes if gradient is not None)
            return next(filter(None, misuses), None)
        kinked = wrong & (abs(self.analytic - self.numeric) <= 0.51 * abs(self.right - self.left))
        row, column = np.argwhere(wrong & ~kinked if (wrong & ~kinked).any() else wrong)[0].tolist()
        output, index = self._output_at(row)
        return (
            f"the derivative of {output}{_at(index, self.outputs[output])} with respect to "
            f"{self.name}{_at(column, self.x)} is {self.analytic[row, column]:.6g} by the backward pass, but "
            f"{self.numeric[row, column]:.6g} by finite differences. {wrong.sum()} of this input's {wrong.size} "
            f"derivatives disagree.\n{self._slip(row, column, kinked)}"
        )

    def _misused_dy(self, dy: np.ndarray, gradient: np.ndarray) -> str | None:
        """The rows come from a dy of 0s and 1s, for which dy * dy, abs(dy) or no dy at all can look right."""
        expected = dy @ self.analytic
        slack = self.tolerance.atol + self.tolerance.rtol * (abs(dy) @ abs(self.analytic))
        for column in np.flatnonzero(~(abs(gradient - expected) <= slack)).tolist():
            return (
                f"for a random output gradient, {self.name}{_at(column, self.x)} gets {gradient[column]:.6g} by the "
                f"backward pass, but {dy @ self.numeric[:, column]:.6g} by finite differences.\n"
                "The result must be linear in the incoming gradient: multiply by that, exactly once."
            )
        return None

    def _output_at(self, row: int) -> tuple[str, int]:
        for name, y in self.outputs.items():
            if row < y.numel():
                return name, row
            row -= y.numel()
        raise IndexError(row)

    def _slip(self, row: int, column: int, kinked: np.ndarray) -> str:
        output, _ = self._output_at(row)
        if not self.outputs[output].requires_grad:
            return (
                f"The {output} is not on the tape: look for detach(), item(), numpy() or no_grad() on the way to it. "
                "If it is meant to have no gradient, leave it out."
            )
        if narrow := [x.dtype for x in self.tensors if x.dtype != np.float64]:
            return f"In {narrow[0]}, rounding swamps a step of {self.eps:g}. Check in float64, with x.double()."
        if not np.isfinite(self.numeric[row, column]):
            return f"A step of {self.eps:g} leaves the function's domain. Choose inputs further inside it."
        if not np.isfinite(self.analytic[row, column]):
            return "The backward pass made a NaN or inf; detect_anomaly() names the op."
        if np.allclose(self.analytic, np.mean(self.slopes(self.x, 1e4 * self.eps), 0), 1e-2, 1e-3 * self._scale()):
            return "A larger step agrees, so this is rounding: the function uses float32 inside, or has huge values."
        if kinked[row, column]:
            return (
                f"The function has a kink or a jump here: its slope is {self.left[row, column]:.6g} on the left and "
                f"{self.right[row, column]:.6g} on the right. The rule may be right; move the input off this point."
            )
        return self._pattern(np.where(kinked, 0, self.analytic), np.where(kinked, 0, self.numeric))

    def _scale(self) -> float:
        return float(abs(self.analytic).max())

    def _pattern(self, got: np.ndarray, expected: np.ndarray) -> str:
        def agree(a: np.ndarray, b: np.ndarray) -> bool:
            return bool(self.tolerance.met(a, b).all())

        if not got.any():
            return "No gradient reaches this input: a rule returns None or 0, or the input is detached on the way."
        if (got == got[0]).all() and not agree(expected, expected[0]):
            return "The result is the same whatever gradient comes in: the rule must multiply by that."
        factor = (got * expected).sum() / (expected * expected).sum()
        if agree(-got, expected):
            return "Every derivative has the wrong sign: look for a lost or an extra minus."
        wider = next((y.shape for y in self.tensors if _is_broadcast(self.x.shape, y.shape)), None)
        summing = f"This input is broadcast from {self.x.shape} to {wider}, so its gradient is the sum over the copies"
        if agree(got / factor, expected):
            copies = np.prod(wider) / self.x.numel() if wider else np.nan
            slip = f"The backward pass is off by a constant factor: it gives {factor:.4g} times the true value."
            return f"{slip} {summing}, not their mean or one of them." if np.isclose(factor * copies, 1) else slip
        if agree(got[got != 0], expected[got != 0]):
            if wider:
                return f"A sum is missing. {summing}, but only some of them were counted."
            return "Some paths are missing: an element that moves several outputs gets the sum of what they send back."
        if agree(np.sort(got, axis=None), np.sort(expected, axis=None)):
            slip = "The right values are in the wrong places: look for a missing or an extra transpose or flip."
            return f"{slip} {summing}: is the sum over the right axis?" if wider else slip
        advice = (
            "Derive the rule again for a single element. Is it multiplied by the incoming gradient, and is there a "
            "term for each path, where a value is used more than once?"
        )
        return f"{advice} {summing}." if wider else advice


def _is_broadcast(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    fits = len(shape) <= len(to) and all(n in (1, m) for n, m in zip(shape[::-1], to[::-1], strict=False))
    return fits and bool(np.prod(shape) < np.prod(to))


def _at(flat_index: int, x: Tensor) -> str:
    return f" at index {tuple(map(int, np.unravel_index(flat_index, x.shape)))}" if x.ndim else ""
