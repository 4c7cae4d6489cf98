"""The backward pass: the chain rule, applied to the nodes from the newest to the oldest."""

import contextvars
import threading
from collections import deque
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from minidl.backend.device import Array
from minidl.tensor.core import Node, Tensor, require_tensor, wrap
from minidl.tensor.modes import autocast_mode, backward_pass, grad_mode, keeps_graph, watchers
from minidl.tensor.primitive import primitive

Seed = tuple[Node, Tensor]  # where a pass starts: a node, and the gradient of its output

_accumulating = threading.RLock()  # threads may share a parameter, and adding to .grad is a read and then a write

# One node's part in a pass: the node, the gradient of its output, and what each of its inputs received.
Step = tuple[Node, Tensor, Sequence[Tensor | None]]


def chain_rule(seeds: Sequence[Seed], nodes: dict[Node, list[bool]]) -> Iterator[Step]:
    """`nodes` come newest first, each with which of its inputs want a gradient.

    Whatever used a value is newer than that value, so a node's gradient is complete by its turn.
    """
    pending: dict[Node, Tensor] = {}
    retain_graph, watching = keeps_graph.get(), watchers.get()

    def send(node: Node | None, gradient: Tensor | None) -> Tensor | None:
        if node is None or gradient is None or node not in nodes:
            return None
        if gradient._array.shape != node.shape or gradient._array.dtype != node.dtype:
            gradient = gradient.sum_to_size(node.shape).to(node.dtype)  # undo broadcasting and promotion, for all ops
        pending[node] = pending[node] + gradient if node in pending else gradient
        return gradient

    for node, gradient in seeds:
        send(node, gradient)
    for node, wanted in nodes.items():
        if node in pending:
            dy = _run_hooks(node, pending.pop(node)) if node.hooks else pending.pop(node)
            outgoing: Sequence[Tensor | None] = [None] * len(wanted)
            if node.op and any(wanted):
                outgoing = list(map(send, node.inputs, node.op.backward(node, dy, wanted)))
                node.saved = node.saved if retain_graph else None
            for watcher in dict.fromkeys(node.watchers + watching) if node.watchers or watching else ():
                watcher.differentiated(node, dy, outgoing)
            yield node, dy, outgoing


def nodes_to_visit(seeds: Sequence[Seed], targets: Collection[Node] | None) -> dict[Node, list[bool]]:
    """All that can be reached from the seeds; or, with `targets`, only what leads to one of those."""
    oldest = min(node.number for node in targets) if targets else 0  # nothing older can lead to a target
    reached: dict[int, Node] = {}
    frontier: list[Node | None] = list(dict(seeds))
    while frontier:
        node = frontier.pop()
        if node is not None and node.number >= oldest and node.number not in reached:
            reached[node.number] = node
            frontier += node.inputs

    useful: dict[Node, list[bool]] = {}
    for _, node in sorted(reached.items()):
        wanted = list(map(useful.__contains__, node.inputs))
        if any(wanted) and node.saved is None:
            raise RuntimeError(
                f"an earlier backward pass has already gone through this {node.name} and freed its saved values. "
                "Pass retain_graph=True to the earlier pass, or detach() what you carry from one step to the next."
            )
        if any(wanted) or targets is None or node in targets:
            useful[node] = wanted
    return dict(reversed(useful.items()))


def backward(
    self: Tensor, gradient: Tensor | None = None, retain_graph: bool | None = None, create_graph: bool = False
) -> None:
    """Add d(self)/d(leaf) to the `.grad` of every leaf that it came from; sum(self * gradient) if not a scalar.

    `retain_graph` allows a second pass. `create_graph` records this one, for higher derivatives.
    """
    steps = backward_steps(seed(self, gradient))
    modes_of_a_pass(create_graph if retain_graph is None else retain_graph, create_graph).run(deque, steps, 0)


def backward_steps(start: Seed) -> Iterator[Step]:
    """A backward pass that fills each `.grad`, a node at a time. Advance it in `modes_of_a_pass`."""
    totals = []
    for node, dy, outgoing in chain_rule([start], nodes_to_visit([start], None)):
        if node.grad_owner is not None:
            totals.append((node.grad_owner(), dy))
        yield node, dy, outgoing
    with _accumulating:  # last of all, so that a pass that fails changes no .grad
        for tensor, total in totals:
            if tensor is not None and tensor._node is not None:
                _accumulate(tensor, total)


def gradients(
    seeds: Sequence[Seed], inputs: Sequence[Tensor], *, retain_graph: bool, create_graph: bool
) -> list[Tensor | None]:
    """The gradient of each of `inputs`, or None where no path leads to it. No `.grad` changes."""
    targets = {tensor._node for tensor in inputs if tensor._node is not None}
    totals = ((node, dy) for node, dy, _ in chain_rule(seeds, nodes_to_visit(seeds, targets)) if node in targets)
    found: dict[Node | None, Tensor] = modes_of_a_pass(retain_graph, create_graph).run(dict, totals)
    return [found.get(tensor._node) for tensor in inputs]


def seed(output: Tensor, gradient: Tensor | None) -> Seed:
    """The node of `output`, and its gradient, which is 1 unless given."""
    if output._node is None:
        raise RuntimeError(
            "this tensor is not on the tape, so it has no gradient to pass back. Compute it outside no_grad(), from a "
            "tensor with requires_grad=True, and without detach(), item() or numpy() on the way. A weight that was "
            "replaced under no_grad(), as by `w = w - lr * w.grad`, has left the tape: write `w -= lr * w.grad`."
        )
    if output._is_mapped:
        output._recorded_node("backward")  # which refuses
    if gradient is None:
        if output._array.size != 1:
            raise RuntimeError(
                f"a backward pass starts from a scalar, but this tensor has shape {output.shape}. "
                "Reduce it with sum() or mean(), or pass a gradient of that shape."
            )
        return output._node, _ones_like(output)
    require_tensor(gradient, "a backward pass, for its gradient,")
    if gradient.shape != output.shape:
        raise RuntimeError(f"the gradient has shape {gradient.shape}, but must have its tensor's shape {output.shape}")
    return output._node, gradient


@primitive()
def _ones_like(x: Array) -> Array:
    return np.ones_like(x)


_ones_like.is_differentiable = False


def modes_of_a_pass(retain_graph: bool, create_graph: bool) -> contextvars.Context:
    """Rules are recorded only under create_graph, and never autocast.

    The modes are set in a copy of the context, so not even a Ctrl-C can leave them set for the caller.
    """
    context = contextvars.copy_context()
    context.run(grad_mode.set, create_graph)
    context.run(autocast_mode.set, frozenset())
    context.run(backward_pass.set, True)
    context.run(keeps_graph.set, retain_graph)
    return context


def _run_hooks(node: Node, gradient: Tensor) -> Tensor:
    for hook in list((node.hooks or {}).values()):
        own = gradient.clone()  # other nodes may have been sent the same tensor, and a hook may write to its argument
        replacement = hook(own)
        gradient = own if replacement is None else replacement
        if not isinstance(gradient, Tensor) or gradient.shape != node.shape:
            raise RuntimeError(f"a gradient hook must return None or a tensor of shape {node.shape}, got {gradient!r}")
        gradient = gradient.to(node.dtype)
    return gradient


def _accumulate(tensor: Tensor, gradient: Tensor) -> None:
    if (earlier := tensor.grad) is None:  # others may have been sent this gradient too, so it is copied
        if gradient._storage.is_spare:
            tensor._grad, gradient._storage.is_spare = gradient, False
        else:
            tensor._grad = gradient.clone() if grad_mode.get() or watchers.get() else wrap(gradient._array.copy())
    elif grad_mode.get() or earlier.requires_grad:
        tensor._grad = earlier + gradient
    else:
        earlier.add_(gradient)
