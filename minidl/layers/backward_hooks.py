"""A module's backward hooks: taps on its outputs and inputs, which see the gradients pass."""

from collections.abc import Callable, Sequence
from typing import Any

from minidl.autograd.function import Function
from minidl.tensor import Tensor
from minidl.tensor.modes import is_grad_enabled
from minidl.tensor.primitive import Kind

Values = tuple[Any, ...]


class BackwardHook(Function):
    """The identity, with a callback that may replace the gradients."""

    _audited = False  # a hook may well detach what it logs
    _kind = Kind.LINEAR

    @staticmethod
    def forward(ctx: Any, callback: Callable[[Values], Values], *tensors: Tensor) -> Values:
        ctx.callback = callback
        return tensors

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Values:
        return None, *ctx.callback(gradients)


def call_with_backward_hooks(
    forward: Callable[[Values], Any], args: Values, hooks: Sequence[Callable[[Values, Values], Values | None]]
) -> Any:
    """`forward(args)`, recorded so that each backward pass calls every `hook(grad_input, grad_output)`."""
    count, has_input_gradient = len(args), bool(_on_tape(args))
    grad_outputs: list[Values] = []

    def at_inputs(grad_input: Values) -> Values:
        if not grad_outputs:  # the gradient came by another way than through the outputs
            return grad_input
        grad_output = grad_outputs.pop()
        for hook in hooks:
            if (changed := hook(grad_input, grad_output)) is not None:
                if not isinstance(changed, tuple) or len(changed) != count:
                    raise RuntimeError(f"a backward hook must return None, or a tuple of {count} like grad_input")
                grad_input = changed
        return grad_input

    def at_outputs(grad_output: Values) -> Values:
        grad_outputs[:] = [grad_output]
        if not has_input_gradient:
            at_inputs((None,) * count)
        return grad_output

    output = forward(_tapped(args, at_inputs))
    if isinstance(output, Tensor):
        return _tapped((output,), at_outputs)[0]
    if type(output) is not tuple:
        raise TypeError(f"a module with a backward hook must return a Tensor or a tuple, not {type(output).__name__}")
    return _tapped(output, at_outputs)


def _on_tape(values: Values) -> list[int]:
    return [i for i, x in enumerate(values) if isinstance(x, Tensor) and x.requires_grad and is_grad_enabled()]


def _tapped(values: Values, callback: Callable[[Values], Values]) -> Values:
    """`values`, whose gradients will pass through `callback`, with None for those that have none."""
    places, count = _on_tape(values), len(values)

    def spread(gradients: Values) -> Values:
        by_place = dict(zip(places, gradients, strict=True))
        changed = callback(tuple(by_place.get(i) for i in range(count)))
        return tuple(changed[i] for i in places)

    tapped = dict(zip(places, BackwardHook.apply(spread, *(values[i] for i in places)), strict=True)) if places else {}
    return tuple(tapped.get(i, value) for i, value in enumerate(values))
