"""Less memory for more time: a part of a model forgets its activations, and computes them again on the way back.

The part's nodes stay on the tape, and only what they saved is dropped. So gradients of any order reach all that the
part used, whether it was an argument or not.
"""

import contextvars
import weakref
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from minidl.backend.random import default_generator
from minidl.speed import uncompiled
from minidl.support.nesting import leaves
from minidl.tensor import Tensor
from minidl.tensor.core import Node
from minidl.tensor.modes import grad_mode, hidden_from, no_grad, watchers

__all__ = ["checkpoint"]

_SAMPLED_VALUES = 1000  # of each result, kept to tell whether the second run repeats the first
_is_second_run = contextvars.ContextVar("is_second_run", default=False)  # in which a nested checkpoint must not forget


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    **kwargs: Any,
) -> Any:
    """`function(*args, **kwargs)`, which the backward pass calls again, with the same random numbers.

    So, as in PyTorch, a batch norm in it updates its running statistics twice. If the second call gives another result,
    the backward pass raises. A compiled model runs it as plain code. The two keywords are hints about speed.
    """
    if not grad_mode.get() or _is_second_run.get():
        return function(*args, **kwargs)
    with uncompiled():
        return (_twice if watchers.get() else _forgetfully)(function, args, kwargs)


def _twice(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """A Tape or `capture` needs the whole graph. The second call comes at once, and only moves the statistics."""
    random_state, result = default_generator.get_state(), function(*args, **kwargs)
    default_generator.set_state(random_state)
    with no_grad(), hidden_from(lambda watcher: watcher.wants_plain_ops):
        function(*args, **kwargs)
    return result


def _forgetfully(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    modes, random_state = contextvars.copy_context(), default_generator.get_state()
    modes.run(_is_second_run.set, True)
    result, nodes = _record(function, args, kwargs)
    outline, samples, references = _outline(nodes), _samples(result), list(map(weakref.ref, nodes))

    def remember() -> None:
        present_state = default_generator.get_state()
        default_generator.set_state(random_state)
        try:
            again, twins = modes.run(_record, function, args, kwargs)
        finally:
            default_generator.set_state(present_state)
        if _outline(twins) != outline or not np.allclose(_samples(again), samples, 1e-5, 0, equal_nan=True):
            raise RuntimeError(
                "the function given to checkpoint computed something else when the backward pass called it again, so "
                "its gradient would be wrong. Keep its inputs, weights and mode as they are until backward(), and "
                "leave layers that read their running statistics in training, such as BatchRenorm, outside it."
            )
        for reference, twin in zip(references, twins, strict=True):
            if node := reference():
                node.op, node.saved = twin.op, twin.saved

    for node in nodes:
        node.op, node.saved = _forgetful(node.op, remember), ()
    return result


def _record(function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, list[Node]]:
    """The call's result, and the nodes that it made on the way there, oldest first."""
    start = Node(None, np.empty(0)).number
    result = function(*args, **kwargs)
    made: dict[int, Node] = {}
    frontier = [y._node for y in _tensors(result)]
    while frontier:
        if (node := frontier.pop()) and node.op and node.number > start and node.number not in made:
            made[node.number] = node
            frontier += node.inputs
    return result, [node for _, node in sorted(made.items())]


def _forgetful(op: Any, remember: Callable[[], None]) -> Any:
    def backward(node: Node, dy: Tensor, wanted: Sequence[bool]) -> Any:
        remember()  # which gives every node of the part its real op back
        return node.op.backward(node, dy, wanted)  # type: ignore[union-attr]

    return SimpleNamespace(name=op.name, kind=op.kind, backward=backward)


def _outline(nodes: list[Node]) -> list[Any]:
    return [(node.name, node.shape, [source is None for source in node.inputs]) for node in nodes]


def _samples(result: Any) -> list[float]:
    flat = [y.detach().flatten() for y in _tensors(result)]
    return [value for y in flat for value in y[:: len(y) // _SAMPLED_VALUES | 1].tolist()]


def _tensors(result: Any) -> list[Tensor]:
    return [y for _, y in leaves(result) if isinstance(y, Tensor)]
