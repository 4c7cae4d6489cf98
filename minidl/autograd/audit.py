"""Whether a hand-written backward pass can be differentiated again.

A float that was computed off the tape looks like a constant, so a second derivative through it would be silently
wrong. The first derivative is still right, so it is let through, on a node that raises if it is differentiated.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from minidl.backend.device import is_array
from minidl.support.nesting import leaves
from minidl.tensor import Tensor
from minidl.tensor.core import Node, wrap
from minidl.tensor.dtypes import Number
from minidl.tensor.modes import OpSettings, Watcher, watched_by
from minidl.tensor.primitive import Op, apply


class Audit(Watcher):
    """Judges each float by its origin. Python numbers and what creation ops make are constants."""

    def __init__(self, given: Iterable[Any]) -> None:
        self.known = {id(x): x for x in given if isinstance(x, Tensor)}  # held, so that their ids are not reused
        self.has_exit = False  # whether a value has left the tape
        self.has_stranger = False  # whether a float of unknown origin was used

    @contextmanager
    def watching(self) -> Iterator[None]:
        try:
            with watched_by(self):
                yield
        finally:
            self.known = {}  # the new nodes point at this watcher

    def reading(self, tensor: Tensor, is_used: bool) -> None:
        self.has_exit |= is_used and tensor.requires_grad

    def judge(self, gradients: Sequence[Tensor | None]) -> None:
        """A result that came from nowhere passes only if it is zero."""
        self.has_stranger |= any(g is not None and self._is_stranger(g) and g._array.any() for g in gradients)

    def _is_stranger(self, x: Tensor) -> bool:
        return x.is_floating_point() and not (x.requires_grad or isinstance(x, Number) or id(x) in self.known)

    def computed(self, op: Op, inputs: Sequence[Tensor], settings: OpSettings, outputs: list[Any]) -> None:
        y = outputs[0]
        self.has_stranger |= any(map(self._is_stranger, inputs))
        self.has_exit |= y.is_floating_point() and not y.requires_grad and any(x.requires_grad for x in inputs)
        self.known |= {id(x): x for x in outputs if isinstance(x, Tensor)}


def holds_floats(value: Any, ignored: Collection[int]) -> bool:
    """Whether `value` is or contains a float of any kind, other than the objects with the `ignored` ids."""
    return any(
        x.dtype.kind == "f" if isinstance(x, Tensor) or is_array(x) else isinstance(x, float | np.floating)
        for _, x in leaves(value, is_leaf=lambda x: id(x) in ignored)
        if id(x) not in ignored
    )


class _Refusal(Op):
    """Its first input, as a function of the others whose derivative raises."""

    def __init__(self, function_name: str) -> None:
        super().__init__(lambda gradient, *_: gradient.copy())
        self.name, self.function_name = f"{function_name}.backward", function_name

    def save(self, inputs: Sequence[Tensor], outputs: list[Any], settings: OpSettings) -> Any:
        return {}

    def apply_rules(self, values: dict[str, Any], dy: Tensor, wanted: Sequence[bool]) -> Sequence[Tensor | None]:
        if not any(wanted[1:]):
            return [dy] + [None] * (len(wanted) - 1)
        raise RuntimeError(
            f"{self.function_name} has no second derivative: its backward uses floats that were computed off the tape, "
            "in forward or in NumPy. Save only inputs, outputs and boolean masks, and compute the rest from them with "
            "tensor ops. Forward mode needs the same."
        )


def refusing_derivatives(gradient: Tensor, sources: Iterable[Node | None], name: str) -> Tensor:
    """`gradient`, whose derivative with respect to any of `sources` raises."""
    stand_ins = []
    for source in sources:
        stand_ins.append(wrap(gradient._array))
        stand_ins[-1]._node = source
    return apply(_Refusal(name), [gradient, *stand_ins], {})[0]
