"""Tape: what the engine did, kept so that it can be read, drawn and stepped through."""

from __future__ import annotations

import os
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from minidl.autograd.function import _FunctionOp
from minidl.backend.device import Array
from minidl.explain import graph
from minidl.explain.entries import Entry, Operation, Values
from minidl.explain.stages import in_stages
from minidl.explain.stepping import BackwardStep
from minidl.explain.table import Table
from minidl.explain.variables import Labels, variables
from minidl.explain.viewer import Call, Origin, Viewer, users_frame
from minidl.layers.module import Module
from minidl.layers.parameter import Parameter
from minidl.ops.creation import _draw
from minidl.ops.indexing import _assign
from minidl.ops.normalization import _standardize
from minidl.ops.reductions import _extreme
from minidl.ops.shapes import _detach
from minidl.tensor import Tensor
from minidl.tensor.backward import backward_steps, modes_of_a_pass, seed
from minidl.tensor.core import Node
from minidl.tensor.modes import OpSettings, backward_pass, enable_grad, switched, watchers
from minidl.tensor.primitive import Kind, Op
from minidl.tensor.writes import overwrite

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from minidl.explain.page import Page
    from minidl.explain.scene import Scene

_FEW_BOXES, _MAX_BOXES = 24, 400


class _Offshoot(NamedTuple):
    """A tensor that was made off the tape. If an op uses it, it is an input, but a picture shows where it came from."""

    tensor: weakref.ref[Tensor]
    version: int
    how: str
    sources: list[Entry | weakref.ref[Tensor]]  # a reference for one that no op has used yet


class Tape(Viewer):
    """Records every op in its `with` block, and their gradients once a backward pass runs, in the block or after it.

    Iterating gives an `Entry` for each input and op, and `tape["y"]` is the last one named "y". Where a method takes
    `fold`, True makes one row or box of each innermost layer and each minidl function, and 1, 2, ... of each layer
    that deep in the model. Without `fold`, a picture folds only minidl's own layers and functions, and opens each norm
    into its mean and variance; a large one is folded as by True.
    """

    def __init__(self) -> None:
        super().__init__()
        self._entries: list[Entry] = []
        self._operations: list[Operation] = []
        self._offshoots: dict[int, _Offshoot] = {}
        self._norms: weakref.WeakKeyDictionary[Node, tuple[Array, str]] = weakref.WeakKeyDictionary()  # input, label
        self._norm_count: Counter[str] = Counter()  # by layer
        self._by_node: weakref.WeakKeyDictionary[Node, Entry] = weakref.WeakKeyDictionary()
        self._by_id: dict[int, Entry] = {}  # for tensors that have no node
        self._op_count = self._input_count = 0
        self._model_names: dict[int, str] = {}  # of the running model's parameters and buffers
        self._results: dict[Call, Entry] = {}
        self._last_pass: dict[Module, list[Call]] = {}  # of each outermost layer: the calls in it
        self._weights: dict[int, tuple[str, Tensor, Array]] = {}  # as they were in that pass
        self._updates: list[tuple[str, float]] = []
        self._labels, self._prefix = Labels(), ""
        self._home: Any = None  # the frame of the `with` block, while that runs

    # Reading it

    def __iter__(self) -> Iterator[Entry]:
        return (entry for entry in self._entries if not entry._is_number)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __bool__(self) -> bool:
        return True  # although it has a length, which may be 0

    def __getitem__(self, key: int | str) -> Entry:
        if not isinstance(key, str):
            return list(self)[key]
        named = {entry._default_name: entry for entry in self} | {entry.name: entry for entry in self}
        if key not in named:
            raise KeyError(f"no tensor on this tape is named {key!r}. Name one with tensor.name = {key!r}.")
        return named[key]

    def table(self, fold: bool | int = False) -> Table:
        """A row for each input and op. It prints as text, and a notebook shows it as HTML."""
        shown = [(entry, entry.formula, entry.layer) for entry in self]
        if fold:
            shown = [(box.entry, box.call, box.layer) for box in self._graph(fold) if not _is_folded_in(box)]
        rows = []
        for entry, formula, layer in shown:
            numbers = [str(entry.shape), str(entry._values), str(entry._gradient or "")]
            rows.append([entry.name, formula, *numbers, layer, entry.line])
        return Table(["name", "op", "shape", "value", "gradient", "layer", "line"], rows)

    def __repr__(self) -> str:
        return repr(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()

    def dot(self, fold: bool | int | None = None) -> str:
        """The graph in Graphviz's DOT language. Unless `fold` is given, a large one is folded."""
        return graph.to_dot(self._graph(fold))

    def plot(self, path: str | os.PathLike[str] | None = None, fold: bool | int | None = None) -> Figure:
        """Draw the graph, with its values, gradients and local derivatives, and save it if there is a `path`."""
        from minidl.explain.plots import draw_graph

        return _saved(draw_graph(self._scene(fold)), path)

    def page(self, path: str | os.PathLike[str] | None = None, fold: bool | int | None = None) -> Page:
        """The backward pass that has run, to step through with the arrow keys: in a notebook, or saved as HTML."""
        from minidl.explain.page import Page

        scene = self._scene(fold)
        if not scene.steps:
            raise ValueError("no backward pass has gone through this tape yet: call loss.backward() first")
        page = Page(scene)
        if path is not None:
            Path(path).write_text(page.html, encoding="utf-8")
        return page

    def plot_layers(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Draw the size of each layer's output and of its gradient, and rms(update) / rms(weight) for each parameter.

        It shows the last forward pass, and the update from then to the end of the block.
        """
        from minidl.explain.plots import draw_layers

        calls = [call for calls in self._last_pass.values() for call in calls if call.is_innermost]
        if not calls:
            raise ValueError("no layer ran on this tape: call a model inside `with minidl.Tape() as tape:`")
        outputs = [(str(call), self._results[call]) for call in calls]
        return _saved(draw_layers(outputs, self._update_ratios() if self._is_open else self._updates), path)

    def steps(
        self, output: Tensor, gradient: Tensor | None = None, retain_graph: bool = False
    ) -> Iterator[BackwardStep]:
        """`output.backward(gradient)`, one op at a time. Each `.grad` is filled when the last step is over."""
        if output._node is not None and output._node not in self._by_node:
            raise ValueError("this tensor was not computed on this tape; move its ops inside the `with` block")
        uses = Counter(x for each in self._operations if each.output.requires_grad for x in set(each.inputs))
        shared = {entry for entry, count in uses.items() if count > 1}
        steps, modes = backward_steps(seed(output, gradient)), modes_of_a_pass(retain_graph, create_graph=False)
        while step := modes.run(next, steps, None):
            if step[0].inputs:
                entry = self._by_node.get(step[0])
                yield BackwardStep(step, entry if entry is not None and entry.inputs else None, shared)

    def _graph(self, fold: bool | int | None) -> list[graph.Box]:
        boxes = graph.boxes(self._operations, set(self._results.values()), fold)
        return self._graph(True) if fold is None and len(boxes) > _FEW_BOXES else boxes

    def _scene(self, fold: bool | int | None) -> Scene:
        from minidl.explain.scene import compose

        boxes = self._graph(fold)
        if not boxes:
            raise ValueError("this tape is empty: run some tensor ops inside `with minidl.Tape() as tape:`")
        if len(boxes) > _MAX_BOXES:
            raise ValueError(
                f"the graph has {len(boxes):,} boxes, and a picture takes up to {_MAX_BOXES}. "
                "Record a single step, pass fold=1, or give tape.dot() to Graphviz."
            )
        return compose(boxes)

    # Recording

    def computed(self, op: Op, inputs: Sequence[Tensor], settings: OpSettings, outputs: list[Any]) -> None:
        super().computed(op, inputs, settings, outputs)
        if backward_pass.get() or (op.is_differentiable and op.kind is not Kind.SOURCE):
            return
        if op is _detach or op is overwrite:
            self._note_offshoot(outputs[0], op.name, inputs[:1])
        elif op is _assign:  # the rest of the target is as it was
            self._note_offshoot(outputs[0], "put", [*self._past_of(outputs[0]), inputs[0]])
        elif op is _draw and self._running:  # such as dropout's mask
            self._note_offshoot(outputs[0], "random", [])

    def _saw(self, op: Op, inputs: Sequence[Tensor], outputs: list[Any], settings: OpSettings) -> None:
        origin, y = self._origin(), outputs[0]
        sources = [self._entry_for(x, origin) for x in inputs]
        self._label(inputs)
        self._op_count += 1
        name = ("max" if settings["largest"] else "min") if op is _extreme else op.name
        entry = self._add(y, Entry(y, name, sources, origin, f"t{self._op_count}"))
        entry._operation = operation = Operation(name, sources, entry, origin, device=y.device)
        self._operations.append(operation)
        if isinstance(op, _FunctionOp):
            operation.backward = op.function.backward
        else:
            operation.settings = settings
        if op.kind is not Kind.OTHER and hasattr(op, "rules"):
            operation.op = op
            operation.extras = [(Values(x._array), x.shape, x.dtype) for x in outputs[1:]]
            for name, x in zip(op.output_names[1:], outputs[1:], strict=False):
                self._note_offshoot(x, name, inputs)
        if op is _standardize:
            path = origin.calls[-1].path if origin.calls else ""
            self._norm_count[path] += 1
            label = f"{path}.*" if path else "*"
            label += str(self._norm_count[path]) if self._norm_count[path] > 1 else ""
            _open(operation, inputs[0]._array, label)
            if y._node is not None:
                self._norms[y._node] = inputs[0]._array, label

    def differentiated(self, node: Node, incoming: Tensor, outgoing: Sequence[Tensor | None]) -> None:
        if (entry := self._by_node.get(node)) and entry.inputs and entry._operation:
            _note_gradients(entry._operation, incoming, outgoing)
            if node in self._norms:
                _open(entry._operation, *self._norms[node], incoming)
                if node.saved is None:  # the engine has let go of the input
                    del self._norms[node]

    def call_layer(self, layer: Module, call: Callable[[], Any]) -> Any:
        if not self._running:
            self._model_names = {id(x): name for name, x in [*layer.named_parameters(), *layer.named_buffers()]}
            self._weights |= {id(p): (name, p, p._array.copy()) for name, p in layer.named_parameters()}
            is_unclear = Call(layer, "").is_innermost or any(
                other is not layer and any(True for _ in other.parameters()) for other in self._last_pass
            )
            variable = self._variables(Module).get(id(layer))
            self._prefix = f"{variable}." if variable and is_unclear else ""
            self._last_pass[layer] = []
        first = len(self._entries)
        result = super().call_layer(layer, call)
        for entry in self._entries[first:]:
            entry._is_internal |= not entry.inputs and entry._tensor() is None  # made and dropped inside the layer
        return result

    def _returned(self, call: Call, result: Any) -> None:
        output = result[0] if isinstance(result, tuple | list) and result else result
        if isinstance(output, Tensor):
            self._results[call] = self._entry_of(output) or self._add_input(output, self._origin())
            self._last_pass[self._running[0].layer].append(call)

    def __enter__(self) -> Self:
        super().__enter__()
        self._home = users_frame()
        return self

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self._label([x for entry in self._entries if (x := entry._tensor()) is not None])
        self._updates, self._weights, self._offshoots, self._home = self._update_ratios(), {}, {}, None

    def _variables(self, kind: type) -> dict[int, str]:
        """Those of the code that runs now and, before them, those of the `with` block."""
        return {} if self._home is None else variables(users_frame(), kind) | variables(self._home, kind)

    def _label(self, tensors: Sequence[Tensor]) -> None:
        unlabelled = [(x, entry) for x in tensors if (entry := self._entry_of(x)) and not entry._label]
        names = self._variables(Tensor) if unlabelled else {}
        for x, entry in unlabelled:
            if x.name is not None:
                self._labels.owners.setdefault(x.name, weakref.ref(x))
            elif id(x) in names:
                entry._label = self._labels.claim(names[id(x)], entry if entry.inputs else x)

    def _entry_of(self, tensor: Tensor) -> Entry | None:
        entry = self._by_id.get(id(tensor)) if tensor._node is None else self._by_node.get(tensor._node)
        if entry is not None and not tensor.is_leaf:
            if entry._tensor() is None and tensor.name is not None:  # an op in place gave its result to this tensor
                entry._follow(tensor)
            return entry
        return entry if entry is not None and entry._tensor() is tensor and entry._is_current(tensor) else None

    def _entry_for(self, tensor: Tensor, origin: Origin) -> Entry:
        return self._entry_of(tensor) or self._add_input(tensor, origin)

    def _add_input(self, tensor: Tensor, origin: Origin) -> Entry:
        name = self._model_names.get(id(tensor)) if self._running else None
        kind = "parameter" if isinstance(tensor, Parameter) else "input" if name is None else "buffer"
        making = self._making_of(tensor, origin) if kind == "input" and not tensor.requires_grad else None
        is_number = tensor._is_literal or not (tensor.ndim or tensor.requires_grad or making)
        self._input_count += name is None and not is_number
        entry = self._add(tensor, Entry(tensor, kind, [], origin, name or f"in{self._input_count}"))
        entry._label = name and self._labels.claim(self._prefix + name, tensor)
        if making is not None:
            entry._operation = Operation(*making, entry, origin)
            self._operations.append(entry._operation)
        return entry

    def _note_offshoot(self, tensor: Tensor, how: str, inputs: Sequence[Any]) -> None:
        sources = [(self._entry_of(x) or weakref.ref(x)) if isinstance(x, Tensor) else x for x in inputs]
        self._offshoots[id(tensor)] = _Offshoot(weakref.ref(tensor), tensor._storage.version, how, sources)

    def _past_of(self, tensor: Tensor) -> Sequence[Any]:
        """Where a tensor's values came from before the latest write."""
        offshoot, entry = self._offshoots.get(id(tensor)), self._by_id.get(id(tensor))
        if offshoot and offshoot.tensor() is tensor:
            return [x for x in offshoot.sources if isinstance(x, Entry) or x() is not None]
        return [entry] if entry and entry._tensor() is tensor else []

    def _making_of(self, tensor: Tensor, origin: Origin) -> tuple[str, list[Entry]] | None:
        """How an offshoot was made and from what, as far as that still exists."""
        found = self._offshoots.pop(id(tensor), None)
        if found is None or found.tensor() is not tensor or found.version != tensor._storage.version:
            return None
        alive = [x if isinstance(x, Entry) else x() for x in found.sources]
        sources = [x if isinstance(x, Entry) else self._entry_for(x, origin) for x in alive if x is not None]
        return (found.how, sources) if sources or not found.sources else None

    def _add(self, tensor: Tensor, entry: Entry) -> Entry:
        self._entries.append(entry)
        entry._labels = self._labels.owners
        if tensor._node is None:
            self._by_id[id(tensor)] = entry
        else:
            self._by_node[tensor._node] = entry
        return entry

    def _update_ratios(self) -> list[tuple[str, float]]:
        return [
            (name, Values(parameter._array - old).rms / Values(old).rms)
            for name, parameter, old in self._weights.values()
            if parameter.requires_grad and Values(old).rms  # a bias that starts at 0 has no ratio
            if (type(old), old.shape) == (type(parameter._array), parameter.shape)  # nor has one that was replaced
        ]


@np.errstate(all="ignore")
def _note_gradients(operation: Operation, incoming: Tensor, outgoing: Sequence[Tensor | None]) -> None:
    operation.output._gradient = Values(incoming._array)
    operation.sent = [None if gradient is None else Values(gradient._array) for gradient in outgoing]
    for source, gradient in zip(operation.inputs, outgoing, strict=True):
        if gradient is not None and not source.inputs:
            source._total = source._total + gradient._array
            source._gradient = Values(source._total)


def _open(norm: Operation, x: Array, label: str, dy: Tensor | None = None) -> None:
    """Give a norm its stages, from a tape of their own. With `dy`, they get their gradients."""
    with switched(watchers, ()), switched(backward_pass, False), enable_grad(), Tape() as tape:
        tape._home = None  # these names are not the program's
        y = in_stages(Tensor(x, requires_grad=norm.output.requires_grad), label, **norm.settings)
        if dy is not None:
            y.backward(dy.detach())
    tape["eps"]._is_setting = True
    norm.stages, stage = tape._operations, norm.output
    norm.stages[-1].output = stage
    for each in reversed(norm.stages):
        stage = each.output if each.output._is_named else stage
        each.inputs = [norm.inputs[0] if entry is tape._entries[0] else entry for entry in each.inputs]
        each.stage, each.origin, each.output._origin = stage, norm.origin, norm.origin


def _is_folded_in(box: graph.Box) -> bool:
    """Whether an input belongs to the layers that use it, so that a folded table has no row for it."""
    return box.entry._is_internal and all(user.group is not None for user in box.users)


def _saved(figure: Figure, path: str | os.PathLike[str] | None) -> Figure:
    if path is not None:
        figure.savefig(path)
    return figure
