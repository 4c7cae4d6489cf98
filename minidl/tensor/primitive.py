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

import contextvars
import enum
import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minidl.backend import seam
from minidl.backend.device import Array
from minidl.tensor.core import Node, Tensor, require_tensor, wrap
from minidl.tensor.modes import OpSettings, grad_mode, watchers
from minidl.tensor.places import Shape
from minidl.tensor.views import link, place_of_elementwise, place_of_view

Rule = Callable[..., Any]

_node_of, _shape_of = operator.attrgetter("_node"), operator.attrgetter("_array.shape")

# inf and NaN are results, as in PyTorch. Setting NumPy's switch for that directly is far quicker than `np.errstate`.
_quiet = contextvars.Context()
_quiet.run(np.seterr, all="ignore")
_QUIET = list(_quiet.items())


def apply(op: Op, inputs: Sequence[Tensor], settings: OpSettings) -> list[Any]:
    """Run an op: in a forward pass or in a rule, on the tape or off it. Only its first output is differentiable."""
    watching = watchers.get()
    for watcher in watching:
        if (outputs := watcher.stand_in(op, inputs, settings)) is not None:
            return outputs
    outputs = op.run(inputs, settings)
    y = outputs[0]
    if grad_mode.get() and op.is_differentiable and y._node is None and y._array.dtype.kind == "f":
        sources = list(map(_node_of, inputs))
        if any(sources):
            y._node = Node(op, y._array, sources, op.save(inputs, outputs, settings))
    for watcher in watching:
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

    is_differentiable, is_view = True, False
    shape: Callable[..., Shape] | None = None

    def __init__(
        self,
        forward: Callable[..., Any],
        kind: Kind = Kind.OTHER,
        promote: Callable[..., Sequence[Tensor]] | None = None,
        outputs: Sequence[str] = ("y",),
        shape: Callable[..., Shape] | None = None,
    ) -> None:
        functools.update_wrapper(self, forward)
        self.forward, self.kind, self.promote, self.shape = forward, kind, promote, shape
        self.name = forward.__name__.lstrip("_")
        self.is_view, self.keeps_order = kind is Kind.VIEW, kind is Kind.ELEMENTWISE
        spec = inspect.getfullargspec(inspect.unwrap(forward))
        self.input_names, self.output_names = spec.args, outputs
        self.has_settings = bool(spec.kwonlyargs or spec.varkw)
        self.rules: dict[str, tuple[Rule, list[str]]] = {}
        # Where each name that a rule may ask for stands in a list of the inputs and then the outputs.
        self._positions = {name: i for i, name in enumerate(spec.args)}
        self._positions |= {name: i - len(outputs) for i, name in enumerate(outputs)}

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

    def run(self, inputs: Sequence[Tensor], settings: OpSettings) -> list[Any]:
        """Unwrap the arrays, compute, and wrap the results."""
        arrays, forward = [], self.forward
        is_small = is_contiguous = True
        for x in inputs:
            if not isinstance(x, Tensor):
                require_tensor(x, self.name)
            arrays.append(array := x._array)
            if type(array) is not np.ndarray or array.size >= seam.LARGE:
                is_small = False
            if x._place is not None:
                is_contiguous = False
        if not is_small:
            forward = seam.find(self.name, arrays_of(self.name, inputs), settings) or forward

        context = contextvars.copy_context()
        for switch, value in _QUIET:
            context.run(switch.set, value)
        try:
            values = context.run(forward, *arrays, **settings)
        except ValueError as error:
            shapes = f" of shapes {[array.shape for array in arrays]}" if arrays else ""
            raise ValueError(f"{self.name}{shapes}: {error}") from error
        except MemoryError:
            seam.release_memory()
            values = context.run(forward, *arrays, **settings)

        outputs = list(map(wrap, values)) if type(values) is tuple else [wrap(values)]
        if self.is_view or not is_contiguous:
            place = self.place(inputs, settings, outputs[0]._array.shape)
            outputs[0]._place = place or None
            if self.is_view and place is not False:
                link(outputs[0], inputs[0])
        return outputs

    def place(self, inputs: Sequence[Tensor], settings: OpSettings, shape: Shape) -> Any:
        """The `_place` of the output, which has this shape; or False for a view that has to copy."""
        if self.is_view:
            return place_of_view(self.forward, inputs[0].shape, inputs[0]._place, *settings.items())
        return place_of_elementwise(shape, inputs) if self.keeps_order else None

    def save(self, inputs: Sequence[Tensor], outputs: list[Any], settings: OpSettings) -> Any:
        """What the rules ask for, but only the rules of inputs that need a gradient."""
        saved, tensors = settings.copy(), [*inputs, *outputs]
        for i, input_name in enumerate(self.input_names):
            if inputs[i]._node is not None:
                if input_name not in self.rules:
                    raise RuntimeError(f"{self.name} has no derivative for its input {input_name}; detach() that input")
                for name in self.rules[input_name][1]:
                    if name in self._positions:
                        saved[name] = Saved(tensors[self._positions[name]])
                    elif name == "shapes":
                        saved[name] = list(map(_shape_of, inputs))
        return saved

    def backward(self, node: Node, dy: Tensor, wanted: Sequence[bool]) -> Sequence[Tensor | None]:
        """From the gradient of a node's output, that of each input that is `wanted`."""
        values = node.saved.copy()
        for name, value in node.saved.items():
            if type(value) is Saved:
                values[name] = value.restore(node)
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
        used = [name for name, is_wanted in zip(self.input_names, wanted, strict=False) if is_wanted]
        return list(dict.fromkeys(self.rules[name][0] for name in used))


def primitive(
    promote: Callable[..., Sequence[Tensor]] | None = None,
    *,
    kind: Kind = Kind.OTHER,
    outputs: Sequence[str] = ("y",),
    shape: Callable[..., Shape] | None = None,
) -> Callable[[Callable[..., Any]], Op]:
    """Declare an op. `promote` brings its operands to one dtype, and `outputs` names what it returns.

    An op with a kernel of its own gives `shape`, from its inputs' shapes and its settings to its output's. With that,
    the compiler can go on without running it.
    """
    return lambda forward: Op(forward, kind, promote, outputs, shape)


def as_method(op: Op) -> Callable[..., Tensor]:
    """The op as a plain function, which Python can bind to a tensor."""
    promote, count = op.promote, len(op.input_names)

    def method(*inputs: Any, **settings: Any) -> Tensor:
        if settings or len(inputs) != count:
            return op(*inputs, **settings)
        return apply(op, promote(*inputs), {})[0]  # type: ignore[misc]

    method.__name__, method.__qualname__, method.__doc__ = op.name, f"Tensor.{op.name}", op.__doc__
    return method


class Saved:
    """A tensor as it was when an op used it."""

    __slots__ = ("array", "node", "place", "storage", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.array, self.node, self.place = tensor._array, tensor._node, tensor._place
        self.storage = storage = tensor._storage
        self.version, storage.is_saved = storage.version, True
        if storage.may_be_exposed and storage.is_exposed():  # a write by NumPy would not be counted
            self.array = self.array.copy(order="K")

    def restore(self, user: Node) -> Tensor:
        if self.storage.version != self.version:
            raise RuntimeError(
                f"a tensor of shape {self.array.shape} was changed in place after {user.name} saved it for the "
                "backward pass. Call backward() before the write or optimizer step, or write to a clone()."
            )
        tensor = object.__new__(Tensor)
        tensor._array, tensor._storage, tensor._node, tensor._place = self.array, self.storage, self.node, self.place
        return tensor


def arrays_of(name: str, inputs: Sequence[Tensor]) -> list[Array]:
    """The arrays of an op's inputs, which must be tensors on one device."""
    arrays = []
    for tensor in inputs:
        if not isinstance(tensor, Tensor):
            require_tensor(tensor, name)
        arrays.append(tensor._array)
        if type(arrays[-1]) is not type(arrays[0]) and tensor.device != inputs[0].device:
            raise RuntimeError(
                f"{name} got tensors on both {inputs[0].device} and {tensor.device}. "
                "Move the model and its data to one device with .to(device)."
            )
    return arrays
