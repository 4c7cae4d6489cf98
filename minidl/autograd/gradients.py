"""Gradients as return values, leaving every `.grad` alone."""

from collections.abc import Sequence
from typing import Any

from minidl.tensor import Tensor
from minidl.tensor.backward import gradients, seed
from minidl.tensor.modes import grad_mode, switched


def as_tuple(value: Any) -> tuple[Any, ...]:
    return (value,) if isinstance(value, Tensor) else tuple(value)


def grad(
    outputs: Tensor | Sequence[Tensor],
    inputs: Tensor | Sequence[Tensor],
    grad_outputs: Tensor | Sequence[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool = False,
) -> tuple[Any, ...]:
    """The gradient of sum(outputs * grad_outputs) for each of `inputs`, in that input's shape.

    `create_graph` puts the results on the tape. An input that the outputs do not depend on is refused, or gets None
    if `allow_unused`.
    """
    outputs, inputs = as_tuple(outputs), as_tuple(inputs)
    weights = (None,) * len(outputs) if grad_outputs is None else as_tuple(grad_outputs)
    if len(weights) != len(outputs) or not inputs:
        raise ValueError("grad needs at least one input, and one of grad_outputs for each output")
    if not only_inputs:
        raise ValueError("grad never changes .grad, so only_inputs must be True; to fill .grad, call backward()")
    if not all(isinstance(x, Tensor) for x in outputs + inputs):
        raise TypeError(
            "grad takes Tensors as outputs and inputs. Make one with minidl.tensor(..., requires_grad=True)."
        )
    for i, tensor in enumerate(inputs):
        if not tensor.requires_grad:
            raise RuntimeError(f"input {i} does not require grad; call requires_grad_() on it before the forward pass")
    seeds = [seed(output, weight) for output, weight in zip(outputs, weights, strict=True)]
    retain_graph = create_graph if retain_graph is None else retain_graph
    found = gradients(seeds, inputs, retain_graph=retain_graph, create_graph=create_graph)
    for i, gradient in enumerate(found):
        if gradient is None and not allow_unused:
            raise RuntimeError(f"the outputs do not depend on input {i}; pass allow_unused=True to get None for it")
    with switched(grad_mode, create_graph):
        return tuple(None if gradient is None else gradient.clone() for gradient in found)  # none shares memory
