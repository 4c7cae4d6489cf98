"""The tape: nodes that remember how a value was made, and the loop that walks them backward."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from minidl.backend.device import Array
from minidl.tensor import core
from minidl.tensor.modes import autocast_mode, grad_mode, observer

if TYPE_CHECKING:
    from minidl.tensor.core import Tensor

# (the node, its output's gradient, which inputs want a gradient) -> a gradient or None for each input
Rule = Callable[["Node", "Tensor", Sequence[bool]], Sequence["Tensor | None"]]

_clock = itertools.count()
_accumulating = threading.RLock()  # threads may share a parameter, and adding to .grad is a read and then a write


class Node:
    """One recorded op, or a leaf if it has no inputs. It points at nodes, not tensors, so activations can die early."""

    __slots__ = ("__weakref__", "dtype", "hooks", "inputs", "keeper", "name", "number", "rule", "shape")

    def __init__(self, name: str, value: Array, inputs: Sequence[Node | None] = (), rule: Rule | None = None) -> None:
        self.name = name
        self.number = next(_clock)  # always higher than its inputs' numbers
        self.shape, self.dtype = value.shape, value.dtype
        self.inputs = inputs  # None for an input that needs no gradient
        self.rule = rule
        self.hooks: dict[int, Callable[[Tensor], Tensor | None]] = {}
        self.keeper: weakref.ref[Tensor] | None = None  # the tensor whose .grad is filled from here

    def __repr__(self) -> str:
        return f"<{self.name}>"


class Step(NamedTuple):
    """One node's part in a backward pass."""

    node: Node
    rule: Rule | None
    incoming: Tensor  # the gradient of the node's output
    outgoing: Sequence[Tensor | None]  # what each of its inputs received


def walk_backward(
    seeds: Sequence[tuple[Node, Tensor]],
    *,
    targets: Collection[Node] | None = None,
    retain_graph: bool = False,
    create_graph: bool = False,
) -> Iterator[Step]:
    """Apply the chain rule from `seeds`, pairs of a node and its gradient, newest node first.

    By a node's turn, everything that used its value has had its own, so its gradient is complete.
    With `targets`, only the nodes that lead to one of them are visited.
    """
    order = _nodes_to_visit([node for node, _ in seeds], targets)
    visited, pending = set(order), dict[Node, "Tensor"]()

    def send(node: Node, gradient: Tensor) -> Tensor:
        if gradient.array.shape != node.shape or gradient.array.dtype != node.dtype:
            gradient = gradient.sum_to_size(node.shape).to(node.dtype)  # undo broadcasting and promotion, for all ops
        pending[node] = pending[node] + gradient if node in pending else gradient
        return gradient

    with _RuleModes(create_graph):
        for node, gradient in seeds:
            send(node, gradient)

    for node in order:
        if node not in pending:
            continue
        rule, wanted = node.rule, [source in visited for source in node.inputs]
        outgoing: list[Tensor | None] = [None] * len(wanted)
        with _RuleModes(create_graph):
            incoming = _run_hooks(node, pending.pop(node))
            if rule is not None and any(wanted):
                for i, (source, share) in enumerate(zip(node.inputs, rule(node, incoming, wanted), strict=True)):
                    if source is not None and wanted[i] and share is not None:
                        outgoing[i] = send(source, share)
                if not retain_graph:
                    node.rule = None  # frees the values that the rule saved
        step = Step(node, rule, incoming, outgoing)
        if watcher := observer.get():
            watcher.differentiated(step)
        yield step


def backward_steps(output: Tensor, gradient: Tensor | None, retain_graph: bool, create_graph: bool) -> Iterator[Step]:
    """`output.backward()`, a node at a time: walk the tape, and add to the `.grad` of each tensor that keeps one."""
    kept = []
    for step in walk_backward([seed(output, gradient)], retain_graph=retain_graph, create_graph=create_graph):
        if step.node.keeper is not None:
            kept.append((step.node.keeper(), step.incoming))
        yield step
    with _accumulating, _RuleModes(create_graph):  # last of all, so that a pass that fails changes no .grad
        for tensor, total in kept:
            if tensor is not None and tensor.requires_grad:
                tensor._accumulate(total)


def seed(output: Tensor, gradient: Tensor | None) -> tuple[Node, Tensor]:
    """Where a backward pass starts: the node of `output`, and its gradient, which is 1 unless given."""
    if output._node is None:
        raise RuntimeError(
            "this tensor is not on the tape, so it has no gradient to pass back. Compute it outside no_grad(), from a "
            "tensor with requires_grad=True, and without detach(), item() or numpy() on the way."
        )
    if gradient is None:
        if output.numel() != 1:
            raise RuntimeError(
                f"a backward pass starts from a scalar, but this tensor has shape {output.shape}. "
                "Reduce it with sum() or mean(), or pass a gradient of that shape."
            )
        return output._node, output.new_ones(output.shape)
    if not isinstance(gradient, core.Tensor):
        raise TypeError(
            f"the gradient must be a Tensor, got {type(gradient).__name__}. Wrap it with minidl.tensor(...)."
        )
    if gradient.shape != output.shape:
        raise RuntimeError(f"the gradient has shape {gradient.shape}, but must have its tensor's shape {output.shape}")
    return output._node, gradient


def _nodes_to_visit(roots: list[Node], targets: Collection[Node] | None) -> list[Node]:
    oldest = min(node.number for node in targets) if targets else 0  # nothing older can lead to a target
    reached, frontier = set(roots), list(roots)
    while frontier:
        for source in frontier.pop().inputs:
            if source is not None and source.number >= oldest and source not in reached:
                reached.add(source)
                frontier.append(source)

    useful: dict[Node, None] = {}
    for node in sorted(reached, key=lambda node: node.number):
        passes_on = any(source in useful for source in node.inputs)
        if passes_on and node.rule is None:
            raise RuntimeError(
                f"an earlier backward pass has already gone through this {node.name} and freed its saved values. "
                "Pass retain_graph=True to the earlier pass, or detach() what you carry from one step to the next."
            )
        if passes_on or targets is None or node in targets:
            useful[node] = None
    return list(reversed(useful))


def _run_hooks(node: Node, gradient: Tensor) -> Tensor:
    for hook in list(node.hooks.values()):
        own = gradient.clone()  # other nodes may have been sent the same tensor, and a hook may write to its argument
        replacement = hook(own)
        gradient = own if replacement is None else replacement
        if not isinstance(gradient, core.Tensor) or gradient.shape != node.shape:
            raise RuntimeError(f"a gradient hook must return None or a tensor of shape {node.shape}, got {gradient!r}")
        gradient = gradient.to(node.dtype)
    return gradient


class _RuleModes:
    """Rules are recorded only under create_graph, and are never watched or autocast."""

    def __init__(self, create_graph: bool) -> None:
        self.create_graph = create_graph

    def __enter__(self) -> None:
        self.tokens = grad_mode.set(self.create_graph), autocast_mode.set(frozenset()), observer.set(None)

    def __exit__(self, *_: object) -> None:
        for token in self.tokens:
            token.var.reset(token)  # type: ignore[arg-type]


def gradients(
    seeds: Sequence[tuple[Node, Tensor]], inputs: Sequence[Tensor], *, retain_graph: bool, create_graph: bool
) -> list[Tensor | None]:
    """The gradient of each of `inputs`, or None where no path leads to it. No `.grad` changes."""
    targets = {tensor._node for tensor in inputs if tensor._node is not None}
    steps = walk_backward(seeds, targets=targets, retain_graph=retain_graph, create_graph=create_graph)
    found: dict[Node | None, Tensor] = {step.node: step.incoming for step in steps if step.node in targets}
    return [found.get(tensor._node) for tensor in inputs]
