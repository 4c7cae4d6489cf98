"""How an op is declared: a function on arrays, and beside it a gradient rule on tensors.

    @primitive(common_type)
    def mul(a, b):
        return a * b

    @mul.gradient("a")
    def _(dy, b):
        return dy * b

A rule names what it needs, and the tape saves only that: `dy`, the output's gradient; an input or a setting of the op;
the output `y`; `shapes`, those of the inputs. Rules use tensor ops, so they can be differentiated in turn.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from types import MethodType
from typing import TYPE_CHECKING, Any

import numpy as np

from minidl.backend.device import Array
from minidl.tensor import core
from minidl.tensor.modes import grad_mode, observer
from minidl.tensor.storage import Saved, share
from minidl.tensor.tape import Node, Rule

if TYPE_CHECKING:
    from minidl.tensor.core import Tensor

TensorRule = Callable[..., "Tensor"]


def record(name: str, output: Tensor, inputs: Sequence[Tensor], settings: dict[str, Any], rule: Rule | None) -> Tensor:
    """Put `output` on the tape as the result of an op. `rule` is None if there is nothing to differentiate."""
    if rule is not None:
        output._node = Node(name, output.array, [tensor._node for tensor in inputs], rule)
    if watcher := observer.get():
        watcher.computed(name, inputs, output, settings)
    return output


def needs_recording(inputs: Sequence[Tensor]) -> bool:
    return grad_mode.get() and any(tensor._node is not None for tensor in inputs)


def arrays_of(name: str, inputs: Sequence[Tensor]) -> list[Array]:
    """The arrays of an op's inputs, which must be tensors on one device."""
    for tensor in inputs:
        if not isinstance(tensor, core.Tensor):
            raise TypeError(f"{name} needs a Tensor, got {type(tensor).__name__}. Wrap it with minidl.tensor(...).")
        if type(tensor.array) is not type(inputs[0].array):
            raise RuntimeError(
                f"{name} got tensors on both {inputs[0].device} and {tensor.device}. "
                "Move the model and its data to one device with .to(device)."
            )
    return [tensor.array for tensor in inputs]


class Primitive:
    """An op with its gradient rules. Tensors are passed by position, settings by keyword."""

    def __init__(
        self, forward: Callable[..., Any], promote: Callable[..., Sequence[Tensor]] | None, outputs: Sequence[str]
    ) -> None:
        functools.update_wrapper(self, forward)
        self.name = forward.__name__.lstrip("_")
        self.forward = np.errstate(all="ignore")(forward)  # inf and NaN are results, as in PyTorch
        self.promote = promote
        self.input_names = inspect.getfullargspec(inspect.unwrap(forward)).args
        self.output_names = outputs
        self.rules: dict[str, tuple[TensorRule, list[str]]] = {}

    def gradient(self, *input_names: str) -> Callable[[TensorRule], TensorRule]:
        """Declare the rule for the named inputs. The engine sums its result back to the input's shape."""

        def declare(rule: TensorRule) -> TensorRule:
            asked_for = list(inspect.signature(rule).parameters)[1:]
            self.rules.update(dict.fromkeys(input_names, (rule, asked_for)))
            return rule

        return declare

    def __call__(self, *inputs: Any, **settings: Any) -> Tensor:
        return self.all_outputs(*inputs, **settings)[0]

    def all_outputs(self, *inputs: Any, **settings: Any) -> list[Tensor]:
        """Run the op. Only the first output is differentiable; any others are detached by-products."""
        if len(inputs) != len(self.input_names):
            raise TypeError(f"{self.name}({', '.join(self.input_names)}) got {len(inputs)} positional arguments")
        operands = self.promote(*inputs) if self.promote else inputs
        arrays = arrays_of(self.name, operands)
        try:
            values = self.forward(*arrays, **settings)
        except ValueError as error:
            raise ValueError(f"{self.name} of shapes {[array.shape for array in arrays]}: {error}") from error
        outputs = [core.Tensor(value) for value in (values if isinstance(values, tuple) else [values])]
        y = outputs[0]
        if y.array.base is not None or y.array is arrays[0]:
            share(y, operands[0])

        differentiable = needs_recording(operands) and y.is_floating_point()
        rule = _SavedRules(self, operands, outputs, settings) if differentiable else None
        record(self.name, y, operands, settings, rule)
        return outputs

    def __get__(self, tensor: Tensor | None, owner: type) -> Callable[..., Tensor]:
        """Lets an op serve as a method of Tensor."""
        return self if tensor is None else MethodType(self, tensor)


def primitive(
    promote: Callable[..., Sequence[Tensor]] | None = None, *, outputs: Sequence[str] = ("y",)
) -> Callable[[Callable[..., Any]], Primitive]:
    """Declare an op. `promote` brings its operands to one dtype, and `outputs` names what it returns."""
    return lambda forward: Primitive(forward, promote, outputs)


class _SavedRules:
    """The rules of one call of an op, with the values that they asked for."""

    def __init__(
        self, op: Primitive, inputs: Sequence[Tensor], outputs: Sequence[Tensor], settings: dict[str, Any]
    ) -> None:
        self.op = op
        self.settings = {"shapes": [tensor.array.shape for tensor in inputs], **settings}
        self.saved: dict[str, Saved] = {}
        tensors = dict(zip([*op.input_names, *op.output_names], [*inputs, *outputs], strict=True))
        for input_name in op.input_names:
            if tensors[input_name]._node is None:
                continue  # a frozen input costs nothing
            if input_name not in op.rules:
                raise RuntimeError(f"{op.name} has no derivative for its input {input_name}; detach() that input")
            self.saved.update({name: Saved(tensors[name]) for name in op.rules[input_name][1] if name in tensors})

    def __call__(self, node: Node, dy: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        values = self.settings | {name: saved.restore(node) for name, saved in self.saved.items()}
        if "y" in self.saved:
            values["y"]._node = node  # saved without its node, which would have made a reference cycle
        gradients: list[Tensor | None] = [None] * len(wanted)
        for i, input_name in enumerate(self.op.input_names):
            if wanted[i]:
                rule, asked_for = self.op.rules[input_name]
                gradients[i] = rule(dy, **{name: values[name] for name in asked_for})
        return gradients
