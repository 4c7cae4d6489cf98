"""Whether a hand-written backward pass can be differentiated again.

A float that was computed off the tape looks like a constant, so a second derivative through it would be silently
wrong. The first derivative is still right, so it is let through, on a node that raises if it is differentiated.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from minidl.backend.device import is_array
from minidl.tensor import Tensor
from minidl.tensor.modes import observer, switched, tape_exits
from minidl.tensor.tape import Node, Step


class Audit:
    """Watches a backward pass for values that leave the tape, and for floats that come from nowhere."""

    def __init__(self, given: Iterable[Any]) -> None:
        self.known = {id(value): value for value in given}  # holding the values keeps their ids from being reused
        self.doubts: list[Tensor] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        with switched(observer, self), switched(tape_exits, self.doubts):
            yield

    def passes(self, gradients: Sequence[Tensor | None]) -> bool:
        return not self.doubts and not any(g is not None and self._is_stranger(g) and g.array.any() for g in gradients)

    def _is_stranger(self, x: Tensor) -> bool:
        return x.is_floating_point() and not x.requires_grad and id(x) not in self.known

    def computed(self, name: str, inputs: Sequence[Tensor], output: Tensor, settings: dict[str, Any]) -> None:
        # One value throughout is a constant, such as a number or ones_like(x).
        self.doubts += [x for x in inputs if self._is_stranger(x) and (x.array != x.array.ravel()[:1]).any()]
        self.known[id(output)] = output

    def differentiated(self, step: Step) -> None:
        pass

    def call_layer(self, layer: Any, call: Callable[[], Any]) -> Any:
        return call()


def holds_floats(value: Any, ignored: Collection[int]) -> bool:
    """Whether `value` is or contains a float of any kind, other than the objects with the `ignored` ids."""
    if id(value) in ignored:
        return False
    if isinstance(value, list | tuple | dict):
        return any(holds_floats(item, ignored) for item in (value.values() if isinstance(value, dict) else value))
    if isinstance(value, Tensor) or is_array(value):
        return value.dtype.kind == "f"
    return isinstance(value, float | np.floating)


def refusing_derivatives(gradient: Tensor, sources: Sequence[Node | None], name: str) -> Tensor:
    """`gradient`, as a function of `sources` whose derivative raises."""

    def refuse(node: Node, dy: Tensor, wanted: Sequence[bool]) -> Sequence[Tensor]:
        raise RuntimeError(
            f"{name} has no second derivative: its backward uses floats that were computed off the tape, in forward "
            "or in NumPy. Save only inputs, outputs and boolean masks, and compute the rest from them with tensor ops."
        )

    result = gradient.detach()
    result._node = Node(f"{name}.backward", result.array, [*sources, gradient._node], refuse)
    return result
