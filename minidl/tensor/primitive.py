"""How an op is declared, and `apply`, through which every op runs.

    @primitive(common_type, kind=Kind.ELEMENTWISE)
    def mul(a, b):
        return a * b

    @mul.gradient("a")
    def _(dy, b):
        return dy * b

A rule names what it needs, and the tape saves only that: `dy`, the output's gradient; an input or a setting of the op;
the output `y`; `shapes`, those of the inputs. Rules use tensor ops, so they can be differentiated in turn.
"""

from __future__ import annotations

import enum
import functools
import inspect
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import numpy as np

from minidl.backend import seam
from minidl.backend.device import Array
from minidl.tensor.core import Node, Tensor, require_tensor
from minidl.tensor.modes import Settings, grad_mode, watchers
from minidl.tensor.storage import note_if_shared

Rule = Callable[..., Any]


def apply(op: Op, inputs: Sequence[Tensor], settings: Settings) -> list[Any]:
    """Run an op: in a forward pass or in a rule, on the tape or off it. Only its first output is differentiable."""
    for watcher in watchers.get():
        if (outputs := watcher.stand_in(op, inputs, settings)) is not None:
            return outputs
    outputs = op.run(inputs, settings)
    y = outputs[0]
    if grad_mode.get() and op.is_differentiable and y._node is None and y.array.dtype.kind == "f":
        sources = [x._node for x in inputs]
        if any(sources):
            y._node = Node(op, y.array, sources, op.save(inputs, outputs, settings))
    for watcher in watchers.get():
        watcher.computed(op, inputs, settings, outputs)
    return outputs


class Kind(enum.Enum):
    """How an op's output depends on its inputs. Forward mode and the compiler go by this."""

    ELEMENTWISE = "each element from the same element of the inputs, which broadcast"
    VIEW = "the input's own memory, arranged otherwise"
    LINEAR = "linear in all its floating-point inputs together"
    BILINEAR = "linear in each of its two inputs"
    REDUCTION = "from sums, maxima or ranks along some axes"
    SOURCE = "from its settings alone, or drawn at random"
    WRITE = "it changes some of its inputs in place"
    OTHER = "in any other way, or with effects of its own"


class Op:
    """A function on arrays with its gradient rules. Tensors are passed by position, and settings by keyword."""

    is_differentiable = True

    def __init__(
        self,
        forward: Callable[..., Any],
        kind: Kind = Kind.OTHER,
        promote: Callable[..., Sequence[Tensor]] | None = None,
        outputs: Sequence[str] = ("y",),
        shape: Callable[..., tuple[int, ...]] | None = None,
    ) -> None:
        functools.update_wrapper(self, forward)
        self.name, self.kind, self.promote, self.shape = forward.__name__.lstrip("_"), kind, promote, shape
        self.forward = np.errstate(all="ignore")(forward)  # inf and NaN are results, as in PyTorch
        spec = inspect.getfullargspec(inspect.unwrap(forward))
        self.input_names, self.has_settings = spec.args, bool(spec.kwonlyargs or spec.varkw)
        self.tensor_names = [*self.input_names, *outputs]
        self.rules: dict[str, tuple[Rule, list[str]]] = {}

    def gradient(self, *input_names: str) -> Callable[[Rule], Rule]:
        """Declare the rule for the named inputs. The engine sums its result back to the input's shape."""

        def declare(rule: Rule) -> Rule:
            asked_for = list(inspect.signature(rule).parameters)[1:]
            self.rules.update(dict.fromkeys(input_names, (rule, asked_for)))
            return rule

        return declare

    def __call__(self, *inputs: Any, **settings: Any) -> Tensor:
        if len(inputs) != len(self.input_names) or (settings and not self.has_settings):
            got = f"the keyword {min(settings)!r}" if settings else f"{len(inputs)} positional arguments"
            raise TypeError(f"{self.name}({', '.join(self.input_names)}) takes just those, by position, but got {got}")
        return apply(self, self.promote(*inputs) if self.promote else inputs, settings)[0]

    def __get__(self, tensor: Tensor | None, owner: type) -> Callable[..., Tensor]:
        """Lets an op serve as a method of Tensor."""
        return self if tensor is None else MethodType(self, tensor)

    def run(self, inputs: Sequence[Tensor], settings: Settings) -> list[Any]:
        """Unwrap the arrays, compute, and wrap the results."""
        arrays = arrays_of(self.name, inputs)
        try:
            values = self.forward(*arrays, **settings)
        except ValueError as error:
            shapes = f" of shapes {[array.shape for array in arrays]}" if arrays else ""
            raise ValueError(f"{self.name}{shapes}: {error}") from error
        except MemoryError:
            if not seam.release_memory():
                raise
            values = self.forward(*arrays, **settings)
        outputs = list(map(Tensor, values)) if type(values) is tuple else [Tensor(values)]
        if inputs and (self.kind is Kind.VIEW or self.kind is Kind.OTHER):
            note_if_shared(outputs[0], inputs[0])
        return outputs

    def save(self, inputs: Sequence[Tensor], outputs: list[Any], settings: Settings) -> Any:
        """What the rules ask for, but only the rules of inputs that need a gradient."""
        saved = {"shapes": [x.array.shape for x in inputs], **settings}
        tensors = dict(zip(self.tensor_names, [*inputs, *outputs], strict=True))
        for input_name in self.input_names:
            if tensors[input_name]._node is not None:
                if input_name not in self.rules:
                    raise RuntimeError(f"{self.name} has no derivative for its input {input_name}; detach() that input")
                for name in self.rules[input_name][1]:
                    if name in tensors:
                        saved[name] = Saved(tensors[name])
        return saved

    def backward(self, node: Node, dy: Tensor, wanted: Sequence[bool]) -> Sequence[Tensor | None]:
        """From the gradient of a node's output, that of each input that is `wanted`."""
        values = {name: value.restore(node) if type(value) is Saved else value for name, value in node.saved.items()}
        if "y" in values:
            values["y"]._node = node  # it was saved before it had a node, which avoids a reference cycle
        return self.apply_rules(values, dy, wanted)

    def apply_rules(self, values: dict[str, Any], dy: Tensor, wanted: Sequence[bool]) -> Sequence[Tensor | None]:
        gradients: list[Tensor | None] = [None] * len(wanted)
        for i, input_name in enumerate(self.input_names):
            if wanted[i]:
                rule, asked_for = self.rules[input_name]
                gradients[i] = rule(dy, *map(values.__getitem__, asked_for))
        return gradients

    def rules_for(self, wanted: Sequence[bool]) -> list[Rule]:
        """The functions that `backward` calls, for a viewer to show."""
        used = [name for name, is_wanted in zip(self.input_names, wanted, strict=True) if is_wanted]
        return list(dict.fromkeys(self.rules[name][0] for name in used))


def primitive(
    promote: Callable[..., Sequence[Tensor]] | None = None,
    *,
    kind: Kind = Kind.OTHER,
    outputs: Sequence[str] = ("y",),
    shape: Callable[..., tuple[int, ...]] | None = None,
) -> Callable[[Callable[..., Any]], Op]:
    """Declare an op. `promote` brings its operands to one dtype, and `outputs` names what it returns.

    A costly op gives `shape`, from its inputs' shapes and its settings to its output's, which spares a trial run.
    """
    return lambda forward: Op(forward, kind, promote, outputs, shape)


class Saved:
    """A tensor as it was when an op used it."""

    __slots__ = ("array", "node", "storage", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.array, self.node = tensor.array, tensor._node
        self.storage, self.version = tensor._storage, tensor._storage.version

    def restore(self, user: Node) -> Tensor:
        if self.storage.version != self.version:
            raise RuntimeError(
                f"a tensor of shape {self.array.shape} was changed in place after {user.name} saved it for the "
                "backward pass. Call backward() before the write or optimizer step, or write to a clone()."
            )
        tensor = Tensor(self.array)
        tensor._storage, tensor._node = self.storage, self.node
        return tensor


def arrays_of(name: str, inputs: Sequence[Tensor]) -> list[Array]:
    """The arrays of an op's inputs, which must be tensors on one device."""
    arrays = []
    for tensor in inputs:
        if not isinstance(tensor, Tensor):
            require_tensor(tensor, name)
        arrays.append(tensor.array)
        if type(arrays[-1]) is not type(arrays[0]):
            raise RuntimeError(
                f"{name} got tensors on both {inputs[0].device} and {tensor.device}. "
                "Move the model and its data to one device with .to(device)."
            )
    return arrays
