"""The backward pass: the chain rule, applied to the nodes from the newest to the oldest."""

import contextvars
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from minidl.backend.device import Array, Device
from minidl.tensor.core import Node, Tensor, require_tensor
from minidl.tensor.modes import BackwardPass, autocast_mode, backward_pass, grad_mode, watchers
from minidl.tensor.primitive import Kind, primitive

Seed = tuple[Node, Tensor]  # where a pass starts: a node, and the gradient of its output

_accumulating = threading.RLock()  # threads may share a parameter, and adding to .grad is a read and then a write


class Step(NamedTuple):
    """One node's part in a backward pass."""

    node: Node
    incoming: Tensor  # the gradient of the node's output
    outgoing: Sequence[Tensor | None]  # what each of its inputs received


def chain_rule(seeds: Sequence[Seed], nodes: dict[Node, list[bool]], retain_graph: bool) -> Iterator[Step]:
    """`nodes` come newest first, each with which of its inputs want a gradient.

    Whatever used a value is newer than that value, so a node's gradient is complete by its turn.
    """
    pending: dict[Node, Tensor] = {}

    def send(node: Node | None, gradient: Tensor | None) -> Tensor | None:
        if node is None or gradient is None or node not in nodes:
            return None
        if gradient.array.shape != node.shape or gradient.array.dtype != node.dtype:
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
            yield Step(node, dy, outgoing)


def nodes_to_visit(roots: list[Node], targets: Collection[Node] | None) -> dict[Node, list[bool]]:
    """All that can be reached from `roots`; or, with `targets`, only what leads to one of those."""
    oldest = min(node.number for node in targets) if targets else 0  # nothing older can lead to a target
    reached, frontier = {node.number: node for node in roots}, list(roots)
    while frontier:
        for source in frontier.pop().inputs:
            if source is not None and source.number >= oldest and source.number not in reached:
                reached[source.number] = source
                frontier.append(source)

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
    for _ in backward_steps(self, gradient, create_graph if retain_graph is None else retain_graph, create_graph):
        pass


def backward_steps(output: Tensor, gradient: Tensor | None, retain_graph: bool, create_graph: bool) -> Iterator[Step]:
    """`output.backward()`, a node at a time."""
    run, totals = _runner(retain_graph, create_graph), []
    for step in _walk([seed(output, gradient)], None, retain_graph, run):
        if step.node.grad_owner is not None:
            totals.append((step.node.grad_owner(), step.incoming))
        yield step
    with _accumulating:  # last of all, so that a pass that fails changes no .grad
        for tensor, total in totals:
            if tensor is not None and tensor._node is not None:
                run(_accumulate, tensor, total)


def gradients(
    seeds: Sequence[Seed], inputs: Sequence[Tensor], *, retain_graph: bool, create_graph: bool
) -> list[Tensor | None]:
    """The gradient of each of `inputs`, or None where no path leads to it. No `.grad` changes."""
    targets = {tensor._node for tensor in inputs if tensor._node is not None}
    steps = _walk(seeds, targets, retain_graph, _runner(retain_graph, create_graph))
    found: dict[Node | None, Tensor] = {step.node: step.incoming for step in steps if step.node in targets}
    return [found.get(tensor._node) for tensor in inputs]


def seed(output: Tensor, gradient: Tensor | None) -> Seed:
    """The node of `output`, and its gradient, which is 1 unless given."""
    if output._node is None:
        raise RuntimeError(
            "this tensor is not on the tape, so it has no gradient to pass back. Compute it outside no_grad(), from a "
            "tensor with requires_grad=True, and without detach(), item() or numpy() on the way. A weight that was "
            "replaced under no_grad(), as by `w = w - lr * w.grad`, has left the tape: write `w -= lr * w.grad`."
        )
    if gradient is None:
        if output.array.size != 1:
            raise RuntimeError(
                f"a backward pass starts from a scalar, but this tensor has shape {output.shape}. "
                "Reduce it with sum() or mean(), or pass a gradient of that shape."
            )
        return output._node, _ones(shape=output.shape, dtype=output.dtype, device=output.device)
    require_tensor(gradient, "a backward pass, for its gradient,")
    if gradient.shape != output.shape:
        raise RuntimeError(f"the gradient has shape {gradient.shape}, but must have its tensor's shape {output.shape}")
    return output._node, gradient


@primitive(kind=Kind.SOURCE)
def _ones(*, shape: tuple[int, ...], dtype: Any, device: Device) -> Array:
    return device.xp.ones(shape, dtype)


def _runner(retain_graph: bool, create_graph: bool) -> Callable:
    """Calls a function in the modes of a backward pass: recorded only under create_graph, and never autocast.

    They are set in a copy of the context, so not even a Ctrl-C can leave them set for the caller.
    """
    context = contextvars.copy_context()
    context.run(grad_mode.set, create_graph)
    context.run(autocast_mode.set, frozenset())
    context.run(backward_pass.set, BackwardPass(retain_graph))
    return context.run


def _walk(seeds: Sequence[Seed], targets: Collection[Node] | None, retain_graph: bool, run: Callable) -> Iterator[Step]:
    steps = chain_rule(seeds, nodes_to_visit([node for node, _ in seeds], targets), retain_graph)
    while step := run(next, steps, None):
        for watcher in dict.fromkeys(step.node.watchers + watchers.get()):
            watcher.differentiated(step)
        yield step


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
    if (earlier := tensor.grad) is None:
        tensor._grad = gradient if gradient._storage.is_spare else gradient.clone()  # others may have been sent it too
        gradient._storage.is_spare = False
    elif grad_mode.get() or earlier.requires_grad:
        tensor._grad = earlier + gradient
    else:
        earlier.add_(gradient)
