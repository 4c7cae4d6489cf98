"""An optimizer's update of a group of parameters, as one op."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from minidl.backend.device import Array
from minidl.tensor import Tensor
from minidl.tensor.dtypes import float16, float32
from minidl.tensor.modes import OpSettings
from minidl.tensor.primitive import apply
from minidl.tensor.writes import Write


class Update(Write):
    """Decorates `update(weights, grads, *state, **settings)`, which takes lists of arrays and changes them in place.

    Call the result with the parameters and the lists of their state. The op's inputs are the gradients, the parameters
    and the state, in one list, and its setting `lengths` says how to cut that apart.
    """

    def __init__(self, update: Callable[..., None]) -> None:
        super().__init__(update, reads=0)

    def __call__(self, params: list[Any], *state: list[Tensor], **settings: Any) -> Tensor:
        lists = [[p.grad for p in params], params, *state]
        return apply(self, [*itertools.chain(*lists)], {"lengths": tuple(map(len, lists)), **settings})[0]

    def targets(self, inputs: Sequence[Tensor], settings: OpSettings) -> Sequence[Tensor]:
        return inputs[settings["lengths"][0] :]

    def arguments(self, arrays: list[Array], settings: OpSettings) -> tuple[tuple[list[Array], ...], OpSettings]:
        """What the decorated function is called with."""
        own, remaining = settings.copy(), iter(arrays)
        grads, weights, *state = ([*itertools.islice(remaining, length)] for length in own.pop("lengths"))
        return (weights, grads, *state), own

    def write(self, arrays: list[Array], settings: OpSettings) -> None:
        # In float16, eps and a small gradient's square would be 0.
        wide = [array.astype(float32) if array.dtype == float16 else array for array in arrays]
        lists, own = self.arguments(wide, settings)
        self.forward(*lists, **own)
        for stored, updated in zip(arrays[len(lists[0]) :], lists[0], strict=False):
            if updated is not stored:
                stored[...] = updated
