"""The tape's side of the kernel seam: one fast kernel may stand in for a whole function of tensors.

The kernel gets the function's arguments, with arrays for tensors. It returns the function's results and a closure
`backward(dy, wanted)` that gives a new array or None for each argument. The closure may hold the inputs but not the
output. If one of those is written to before the backward pass, the plain ops run again,
and their rules decide whether that did harm.
"""

from collections.abc import Callable, Sequence
from typing import Any

from minidl.backend import seam
from minidl.tensor.backward import gradients, seed
from minidl.tensor.core import Node, Tensor, wrap
from minidl.tensor.modes import OpSettings, grad_mode, switched, watchers
from minidl.tensor.places import Place, without_gaps
from minidl.tensor.primitive import Kind, Op, Rule, apply, arrays_of
from minidl.tensor.storage import Loan


class Fusable(Op):
    """A function of tensors (or None) and then keywords, as one op. The setting `given` says which were not None."""

    def __init__(self, plain: Callable[..., Any], kind: Kind, outputs: Sequence[str], shape: Any = None) -> None:
        super().__init__(plain, kind, shape=shape)
        self.plain, self.output_count = plain, len(outputs)

    def __call__(self, *arguments: Any, **settings: Any) -> Any:
        for watcher in watchers.get():
            if watcher.wants_plain_ops and watcher.opens_composites:
                return self.plain(*arguments, **settings)
        settings["given"] = tuple([x is not None for x in arguments])
        outputs = apply(self, [x for x in arguments if x is not None], settings)
        return outputs[0] if self.output_count == 1 else tuple(outputs[: self.output_count])

    def arguments(self, inputs: Sequence[Any], settings: OpSettings) -> tuple[tuple[Any, ...], OpSettings]:
        """The inputs with None put back among them, and the function's own settings."""
        remaining, own = iter(inputs), settings.copy()
        return tuple([next(remaining) if is_given else None for is_given in own.pop("given")]), own

    def run_plainly(self, inputs: Sequence[Tensor], settings: OpSettings) -> list[Tensor]:
        arguments, own = self.arguments(inputs, settings)
        result = self.plain(*arguments, **own)
        return list(result) if self.output_count > 1 else [result]

    def run(self, inputs: Sequence[Tensor], settings: OpSettings) -> list[Any]:
        arrays, own = self.arguments(arrays_of(self.name, inputs), settings)
        if (kernel := seam.find(self.name, arrays, own)) is None:
            return self.run_plainly(inputs, settings)  # its ops have put the result on the tape already
        loan = Loan()
        if grad_mode.get():
            for x in inputs:
                loan.borrow(x._array, x._storage)
            arrays = self.arguments(loan.arrays, settings)[0] if None in loan.storages else arrays
        values, backward = kernel(*arrays, **own)
        outputs = list(map(wrap, values if self.output_count > 1 else [values]))
        outputs[0]._place = self.place(inputs, settings, outputs[0]._array.shape)
        states = [(x._storage, x._storage.version, x._place) for x in inputs]
        return [*outputs, (backward, loan, states, loan.storages.copy())]

    def save(self, inputs: Sequence[Tensor], outputs: list[Any], settings: OpSettings) -> Any:
        return settings, *outputs[-1]

    def backward(self, node: Node, dy: Tensor, wanted: Sequence[bool]) -> Sequence[Tensor | None]:
        settings, kernel_backward, loan, states, lenders = node.saved
        if grad_mode.get() or dy._is_mapped or loan.storages != lenders:

            def plain(inputs: list[Tensor]) -> Tensor:
                y = self.run_plainly(inputs, settings)[0]
                for x, (storage, version, _) in zip(inputs, states, strict=True):
                    x._storage.version += storage.version != version  # so that a rule that needs it refuses
                return y

            inputs = [borrowed(loan, i, source, states[i][2]) for i, source in enumerate(node.inputs)]
            return differentiate_again(plain, inputs, dy)
        arrays = kernel_backward(dy._array, [bool(each) for each in self.arguments(wanted, settings)[0]])
        arrays = [array for array, is_given in zip(arrays, settings["given"], strict=True) if is_given]
        return [as_gradient(a, source) if w else None for a, source, w in zip(arrays, node.inputs, wanted, strict=True)]

    def rules_for(self, wanted: Sequence[bool]) -> list[Rule]:
        return [self.plain]


def fusable(kind: Kind, outputs: Sequence[str] = ("y",), shape: Any = None) -> Callable[[seam.Function], seam.Function]:
    """Let a fast kernel of the same name stand in for a function. It may be run again, so it has no side effects."""
    return lambda plain: Fusable(plain, kind, outputs, shape)  # type: ignore[return-value]


def differentiate_again(
    plain: Callable[[list[Tensor]], Tensor], inputs: Sequence[Tensor], dy: Tensor
) -> list[Tensor | None]:
    """For a gradient that must itself be differentiable, or that no kernel gives: run the plain ops and their rules."""
    is_recorded = grad_mode.get()
    with switched(grad_mode, True):
        own = [x.view(x.shape) for x in inputs]  # fresh nodes keep the inputs apart, even if one came from another
        return gradients([seed(plain(own), dy)], own, retain_graph=True, create_graph=is_recorded)


def borrowed(loan: Loan, i: int, node: Node | None, place: Place | None) -> Tensor:
    """One of the arrays of a loan, as the tensor that had this node and place."""
    x = wrap(loan.arrays[i])
    x._node, x._place = node, place if loan.storages[i] else without_gaps(place)
    x._storage = loan.storages[i] or x._storage
    return x


def as_gradient(array: Any, source: Node | None) -> Tensor:
    """For an array that was made for this input alone."""
    gradient = wrap(array)
    while source is not None and source.name == "reshape":  # its rule passes the same memory on, to its one input
        source = source.inputs[0]
    gradient._storage.is_spare = source is not None and source.op is None and array.flags.c_contiguous
    return gradient
