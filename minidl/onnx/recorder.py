"""Watches one call of a model. What depends on the input becomes nodes, and all else is computed into constants."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from minidl.autograd.function import _FunctionOp
from minidl.backend.device import CPU, move
from minidl.layers import Module
from minidl.onnx.graph import INPUT, OUTPUT, Graph, Node, Port
from minidl.onnx.operators import TRANSLATIONS, UNLOADABLE
from minidl.ops.creation import _choose, _draw
from minidl.tensor import Tensor
from minidl.tensor.fusable import Fusable
from minidl.tensor.modes import OpSettings, Watcher, no_grad, switched, watched_by, watchers
from minidl.tensor.primitive import Kind, Op, apply
from minidl.tensor.storage import Storage
from minidl.tensor.writes import overwrite

_State = tuple[Storage, int]


class Refusal(ValueError):
    """The model runs, but cannot be exported."""


class _Varying(NamedTuple):
    """A tensor that depends on the input. Holding it keeps its `id` from being reused."""

    tensor: Tensor
    name: str
    state: _State  # when it had the values of `name`


def _state(x: Tensor) -> _State:
    return x._storage, x._storage.version


def record(model: Module, x: Tensor) -> Graph:
    """The graph of `model(x)`, for this batch size alone."""
    recorder = Recorder(model)
    recorder.graph.ports[INPUT] = Port(x.dtype, x.shape)
    recorder.follow(x, INPUT)
    with no_grad(), watched_by(recorder):
        y = model(x)
    if not isinstance(y, Tensor):
        raise TypeError(f"cannot export a model that returns a {type(y).__name__}. It must return one Tensor.")
    recorder.origin = "the model's output"
    recorder.graph.nodes.append(Node("Identity", (recorder.name_of(y),), (OUTPUT,), {}, recorder.origin))
    recorder.graph.ports[OUTPUT] = Port(y.dtype, y.shape)
    recorder.graph.prune()
    recorder.graph.recorded_bytes = sum(each.tensor._array.nbytes for each in recorder.varying.values())
    return recorder.graph


class Recorder(Watcher):
    """It stands in for every op, so a compiled model's ops never reach the compiler."""

    wants_plain_ops = False  # a whole norm, pool or linear layer may have an operator of its own

    def __init__(self, model: Module) -> None:
        self.graph = Graph()
        self.varying: dict[int, _Varying] = {}
        self.origin = ""
        self._dtypes: set[str] = set()  # of the inputs of the op that is being translated
        self._paths = {id(layer): path for path, layer in model.named_modules()}
        self._layers: list[tuple[str, Module]] = [("", model)]
        self._labels: dict[int, tuple[Tensor, str]] = {id(p): (p, name) for name, p in model.named_parameters()}
        self._constants: dict[tuple[int, _State], tuple[Tensor, str]] = {}
        self._overwritten: set[Storage] = set()  # the storages that hold values from the input since a write

    # What the engine calls

    def call_layer(self, layer: Module, call: Callable[[], Any]) -> Any:
        path = self._paths.get(id(layer), self._layers[-1][0])
        for name, buffer in layer.named_buffers(recurse=False):
            self._labels[id(buffer)] = buffer, f"{path}.{name}".lstrip(".")
        self._layers.append((path, layer))
        try:
            return call()
        finally:
            self._layers.pop()

    def stand_in(self, op: Op, inputs: Sequence[Tensor], settings: OpSettings) -> list[Any]:
        self.origin = f"the op {op.name} in {self._place()}"
        if op is _draw or op is _choose:
            self.refuse("it draws random numbers. Draw them only `if self.training`.")
        if isinstance(op, _FunctionOp):  # an autograd.Function is the ops of its forward
            return op.run(inputs, settings)
        if op is overwrite and any(map(self.varies, inputs)):
            return self._overwrite(*inputs)
        with switched(watchers, ()):
            outputs = apply(op, inputs, settings)
        if not any(map(self.varies, inputs)):
            if op.kind is Kind.VIEW and id(inputs[0]) in self._labels:
                self._labels[id(outputs[0])] = outputs[0], self._labels[id(inputs[0])][1]
            return outputs

        arguments, own = op.arguments(inputs, settings) if isinstance(op, Fusable) else (inputs, settings)
        self._dtypes = {x.dtype.name for x in inputs}
        translate = TRANSLATIONS.get(op.name)
        if (names := translate and translate(self, outputs[0], *arguments, **own)) is None:
            if isinstance(op, Fusable):
                return op.run_plainly(inputs, settings)
            self.refuse("minidl has no ONNX form for it. Write that step with other ops.")
        for tensor, name in zip(outputs, [names] if isinstance(names, str) else names, strict=False):
            self.follow(tensor, name)
        return outputs

    def _overwrite(self, values: Tensor, target: Tensor) -> list[Any]:
        """The end of a write such as `x += y`. From here on, x stands for the result."""
        name = self.name_of(values)
        outputs = overwrite.run([values, target], {})
        self._overwritten.add(target._storage)
        self.follow(target, name)
        return outputs

    def follow(self, tensor: Tensor, name: str) -> None:
        self.varying[id(tensor)] = _Varying(tensor, name, _state(tensor))

    def reading(self, tensor: Tensor, is_used: bool) -> None:
        if is_used and self.varies(tensor):
            self.origin = self._place()
            self.refuse("it reads values with `if`, item(), numpy() or .array. Compute with ops, such as where().")

    def _place(self) -> str:
        path, layer = self._layers[-1]
        return f"{type(layer).__name__} (layer {path})" if path else type(layer).__name__

    # What the translations call

    def node(self, kind: str, *operands: Any, count: int = 1, **attributes: Any) -> str:
        """Add a node, and name the last of its `count` outputs. An operand is a name, a tensor, or a constant."""
        for dtype in self._dtypes & UNLOADABLE.get(kind, set()):
            remedy = "Export model.float() with a float32 example" if dtype == "float64" else "Convert it with .long()"
            self.refuse(f"onnxruntime has no {kind} for {dtype}. {remedy}.")
        inputs = tuple(map(self.name_of, operands))
        outputs = tuple(self.graph.fresh_name(f"{self._layers[-1][0]}/{kind}") for _ in range(count))
        self.graph.nodes.append(Node(kind, inputs, outputs, attributes, self.origin))
        return outputs[-1]

    def varies(self, x: Tensor) -> bool:
        return id(x) in self.varying or x._storage in self._overwritten

    def name_of(self, x: Any) -> str:
        if isinstance(x, str):
            return x
        if not isinstance(x, Tensor):  # an array, or axes or lengths
            return self.graph.constant("constant", np.asarray(x, getattr(x, "dtype", np.int64)))
        if not self.varies(x):
            if (key := (id(x), _state(x))) not in self._constants:
                self._constants[key] = x, self.constant(x, x.shape)
            return self._constants[key][1]
        if id(x) not in self.varying or self.varying[id(x)].state != _state(x):
            self.refuse("its input was changed in place through a view or .data. Compute a new tensor instead.")
        return self.varying[id(x)].name

    def constant(self, x: Tensor, shape: Sequence[int]) -> str:
        """A tensor that does not vary, in another shape, and under the name of its parameter or buffer."""
        label = self._labels[id(x)][1] if id(x) in self._labels else "constant"
        return self.graph.constant(label, np.array(move(x._array, CPU)).reshape(shape))

    def refuse(self, reason: str) -> NoReturn:
        raise Refusal(f"cannot export {self.origin}: {reason}")
