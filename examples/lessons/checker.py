"""Checks the exercises. It holds no solutions: it compares with finite differences or with minidl's own ops."""

import textwrap
import traceback

import numpy as np

import minidl
from minidl.autograd import Function, gradcheck, gradgradcheck


def variable(*shape):
    """A random float64 tensor that requires grad."""
    return minidl.randn(shape, dtype=minidl.float64).requires_grad_()


class WrongAnswer(Exception):
    pass


class Exercises:
    """Each check prints its verdict and never stops the lesson. `report()` says what is left."""

    def __init__(self):
        self.solved = {}

    def check_backward(self, rule, forward, *cases, hint=""):
        """`rule(dy, *inputs)` must return the gradient of each input of `forward`. A case is a list of inputs."""

        class Answer(Function):
            @staticmethod
            def forward(ctx, *inputs):
                ctx.save_for_backward(*inputs)
                return forward(*inputs)

            @staticmethod
            def backward(ctx, dy):
                inputs = [x.detach() for x in ctx.saved_tensors]
                return _fitting(rule(dy, *inputs), inputs)

        self._judge(rule, lambda: [gradcheck(Answer.apply, inputs) for inputs in cases], hint)

    def check_function(self, function, *cases, twice=False):
        """A Function's backward pass must fit its forward pass and, if `twice`, be differentiable in turn."""
        checks = [gradcheck, gradgradcheck] if twice else [gradcheck]
        self._judge(function, lambda: [check(function.apply, inputs) for check in checks for inputs in cases])

    def check_values(self, answer, oracle, *cases, hint):
        """`answer(*case)` must equal `oracle(*case)`."""
        self._judge(answer, lambda: [_compare(answer(*case), oracle(*case)) for case in cases], hint)

    def report(self):
        left = [name for name, solved in self.solved.items() if not solved]
        print(f"{len(self.solved) - len(left)} of {len(self.solved)} exercises solved.")
        if left:
            print(f"Left to do: {', '.join(left)}")

    def _judge(self, answer, check, hint=""):
        name = answer.__name__
        self.solved[name] = False
        try:
            check()
        except NotImplementedError:
            print(f"{name}: not written yet.")
        except Exception as error:
            reason = _explained(error, answer) + (f"\nHint: {hint}" if hint else "")
            print(f"{name}: not right yet.\n{textwrap.indent(reason, '  ')}")
        else:
            self.solved[name] = True
            print(f"{name}: right.")


def _explained(error, answer):
    """The error's message and, if the answer itself raised it, the line."""
    own = {getattr(f, "__code__", None) for f in (answer, getattr(answer, "backward", None))}
    frames = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code in own]
    if not frames:
        return str(error)
    return f"{traceback.StackSummary.extract(frames[-1:])[0].line}\n{type(error).__name__}: {error}"


def _fitting(result, inputs):
    """The engine would sum a broadcast gradient by itself, but here that is part of the exercise."""
    gradients = tuple(result) if isinstance(result, tuple | list) else (result,)
    if len(gradients) != len(inputs) or not all(isinstance(g, minidl.Tensor) for g in gradients):
        raise WrongAnswer(f"Return {len(inputs)} tensor(s), a gradient for each input, in the inputs' order.")
    for i, (gradient, x) in enumerate(zip(gradients, inputs, strict=True)):
        if gradient.shape != x.shape:
            advice = "Sum over the axes along which it was broadcast, and keep those that it has with length 1."
            if gradient.shape == x.shape[::-1]:
                advice = "Is it transposed?"
            raise WrongAnswer(f"Input {i} has shape {x.shape}, but its gradient has shape {gradient.shape}. {advice}")
    return gradients


def _compare(got, expected):
    if not isinstance(got, minidl.Tensor | float | np.ndarray):
        raise WrongAnswer(f"Expected a tensor or a number, got {got!r}. Is a `return` missing?")
    got, expected = (x.detach().numpy() if isinstance(x, minidl.Tensor) else np.asarray(x) for x in (got, expected))
    if got.shape != expected.shape:
        raise WrongAnswer(f"Expected shape {expected.shape}, got {got.shape}.")
    for index in map(tuple, np.argwhere(~np.isclose(got, expected, rtol=1e-4, atol=1e-7)).tolist()):
        place = f" at index {index}" if index else ""
        raise WrongAnswer(f"Expected {expected[index]:.6g}{place}, got {got[index]:.6g}.")
