"""Forward mode: beside each value, carry its tangent, the rate at which it changes as the inputs move along v.

No op has a rule of its own for this. Its kind and its gradient rule are enough.
"""

import functools
import operator
import weakref
from collections.abc import Sequence
from typing import Any

from minidl.ops.creation import zeros_like
from minidl.tensor import Tensor
from minidl.tensor.backward import gradients
from minidl.tensor.core import Node
from minidl.tensor.modes import OpSettings, Watcher, autocast_mode, backward_pass, grad_mode, switched, watchers
from minidl.tensor.primitive import Kind, Op, apply


class ForwardMode(Watcher):
    """A tangent belongs to a node, so `detach` and `no_grad` stop it just where they stop a gradient."""

    def __init__(self, create_graph: bool) -> None:
        self.create_graph = create_graph
        self.tangents: weakref.WeakKeyDictionary[Node, Tensor] = weakref.WeakKeyDictionary()

    def tangent_of(self, x: Tensor) -> Tensor | None:
        return None if x._node is None else self.tangents.get(x._node)

    def computed(self, op: Op, inputs: Sequence[Tensor], settings: OpSettings, outputs: list[Any]) -> None:
        y, tangents = outputs[0], list(map(self.tangent_of, inputs))
        if all(tangent is None for tangent in tangents):
            return
        if backward_pass.get() and not grad_mode.get():
            raise RuntimeError("a backward pass inside jvp must be recorded to have a tangent: pass create_graph=True")
        if y._node is not None and y._node.op is op and y._node not in self.tangents:
            with (
                switched(watchers, watchers.get()[: watchers.get().index(self)]),  # only an outer jvp follows this work
                switched(grad_mode, self.create_graph),
                switched(autocast_mode, frozenset()),
            ):
                if terms := _terms(y, inputs, tangents, settings):
                    self.tangents[y._node] = functools.reduce(operator.add, terms).expand(y.shape).to(y.dtype)


def _as_operand(x: Tensor, tangent: Tensor | None) -> Tensor:
    """What stands for an input when a linear op is applied to tangents. Positions stay as they are."""
    if tangent is None:
        return zeros_like(x) if x.is_floating_point() else x
    return tangent


def _terms(y: Any, inputs: Sequence[Tensor], tangents: list[Any], settings: OpSettings) -> list[Tensor]:
    """What adds up to J t, where J is the Jacobian of the op that made y, and t holds the tangents of its inputs."""
    node, op = y._node, y._node.op
    moving = [i for i, tangent in enumerate(tangents) if tangent is not None]
    if op.kind in (Kind.VIEW, Kind.LINEAR):  # J is the op itself
        return apply(op, list(map(_as_operand, inputs, tangents)), settings)[:1]
    if op.kind is Kind.BILINEAR:  # the product rule
        return [apply(op, [*inputs[:i], tangents[i], *inputs[i + 1 :]], settings)[0] for i in moving]
    if op.kind is Kind.ELEMENTWISE:  # J is diagonal, so it is its own transpose, which the gradient rule applies
        return [op.backward(node, tangents[i], [j == i for j in range(len(inputs))])[i] for i in moving]

    # The gradient rule computes J' u, which is linear in u. So the gradient of t . J' u with respect to u is J t.
    u = zeros_like(y).requires_grad_()
    with switched(grad_mode, True):
        pulled = op.backward(node, u, [tangent is not None for tangent in tangents])
        seeds = [
            (pulled[i]._node, tangents[i].expand(pulled[i].shape))
            for i in moving
            if pulled[i] is not None and pulled[i].requires_grad
        ]
    found = gradients(seeds, [u], retain_graph=True, create_graph=grad_mode.get())
    return [term for term in found if term is not None]
