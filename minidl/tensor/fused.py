"""The tape's side of the kernel seam: one fast kernel may stand in for a whole function of tensors.

The kernel gets the function's arguments, with arrays for tensors. It returns the function's results and a closure
`backward(dy, wanted)` that gives a new array or None for each input. The closure may hold the inputs but not the
output: only the inputs are checked for later writes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from minidl.backend import seam
from minidl.backend.device import Array
from minidl.tensor import core, tape
from minidl.tensor.modes import grad_mode, observer
from minidl.tensor.primitive import arrays_of, needs_recording, record
from minidl.tensor.storage import Saved

if TYPE_CHECKING:
    from minidl.tensor.core import Tensor


def fusable(plain: seam.Function) -> seam.Function:
    """Let a fast kernel of the same name stand in for `plain`, which takes tensors (or None), then keywords.

    `plain` may be run again, so it must have no side effects. Only its first result is differentiable.
    """
    name = plain.__name__.lstrip("_")

    @functools.wraps(plain)
    def dispatch(*arguments: Tensor | None, **settings: Any) -> Any:
        inputs = [tensor for tensor in arguments if tensor is not None]
        arrays_of(name, inputs)
        arrays = tuple(None if tensor is None else tensor.array for tensor in arguments)
        kernel = None if observer.get() else seam.find(name, arrays, settings)
        if kernel is None:
            return plain(*arguments, **settings)

        values, backward = kernel(*arrays, **settings)
        outputs = tuple(map(core.Tensor, values if isinstance(values, tuple) else [values]))
        if needs_recording(inputs):
            rule = _FusedRule(functools.partial(plain, **settings), backward, arguments)
            record(name, outputs[0], inputs, settings, rule)
        return outputs if isinstance(values, tuple) else outputs[0]

    return dispatch  # type: ignore[return-value]


class _FusedRule:
    def __init__(
        self, plain: Callable[..., Any], backward: Callable[..., Any], arguments: Sequence[Tensor | None]
    ) -> None:
        self.plain, self.backward = plain, backward
        self.saved = {i: Saved(tensor) for i, tensor in enumerate(arguments) if tensor is not None}
        self.count = len(arguments)

    def __call__(self, node: tape.Node, dy: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        inputs = {i: saved.restore(node) for i, saved in self.saved.items()}
        if not grad_mode.get():
            wanted_at = dict(zip(inputs, wanted, strict=True))
            gradients = self.backward(dy.array, [wanted_at.get(i, False) for i in range(self.count)])
            return [_as_gradient(gradients[i], inputs[i]) if wanted_at[i] else None for i in inputs]

        # The gradient must itself be differentiable, so run the plain function and differentiate that.
        # Fresh nodes keep the inputs apart, even if one was computed from another.
        inputs = {i: tensor.view(tensor.shape) for i, tensor in inputs.items()}
        result = self.plain(*(inputs.get(i) for i in range(self.count)))
        y = result[0] if isinstance(result, tuple) else result
        return tape.gradients([tape.seed(y, dy)], list(inputs.values()), retain_graph=True, create_graph=True)


def _as_gradient(array: Array, source: Tensor) -> Tensor:
    gradient = core.Tensor(array)
    gradient._storage.unclaimed = source.is_leaf and array.flags.c_contiguous
    return gradient
