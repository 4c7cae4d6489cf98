"""Tape: what the engine did, kept so that it can be read, drawn and stepped through."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from minidl.backend.device import Array
from minidl.explain import graph
from minidl.explain.entries import Entry, Values
from minidl.explain.stepping import BackwardStep
from minidl.explain.table import Table
from minidl.explain.viewer import Call, Origin, Viewer
from minidl.layers.module import Module, Parameter
from minidl.tensor import Tensor
from minidl.tensor.backward import Step, backward_steps
from minidl.tensor.core import Node

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FEW_BOXES, _MAX_BOXES = 16, 400


class Tape(Viewer):
    """Records every op in its `with` block, and their gradients once a backward pass runs, in the block or after it.

    Iterating gives an `Entry` for each input and op, and `tape["y"]` is the last one named "y". Where a method takes
    `fold`, True makes one row or box of each innermost layer and each minidl function, and 1, 2, ... of each layer
    that deep in the model.
    """

    def __init__(self) -> None:
        super().__init__()
        self._entries: list[Entry] = []
        self._by_node: weakref.WeakKeyDictionary[Node, Entry] = weakref.WeakKeyDictionary()
        self._by_id: dict[int, Entry] = {}  # for tensors that have no node
        self._op_count = self._input_count = 0
        self._model_names: dict[int, str] = {}  # of the running model's parameters and buffers
        self._results: dict[Call, Entry] = {}
        self._last_pass: dict[Module, list[Call]] = {}  # of each outermost layer: the calls in it
        self._weights: dict[int, tuple[str, Tensor, Array]] = {}  # as they were in that pass
        self._updates: list[tuple[str, float]] = []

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
        named = {entry.name: entry for entry in self}
        if key not in named:
            raise KeyError(f"no tensor on this tape is named {key!r}. Name one with tensor.name = {key!r}.")
        return named[key]

    def table(self, fold: bool | int = False) -> Table:
        """A row for each input and op. It prints as text, and a notebook shows it as HTML."""
        rows = []
        for box in graph.boxes(self._entries, self._results, fold):
            entry = box.entry
            numbers = [str(entry.shape), str(entry._values), str(entry._gradient or "")]
            rows.append([entry.name, box.formula, *numbers, box.layer, entry.line])
        return Table(["name", "op", "shape", "value", "gradient", "layer", "line"], rows)

    def __repr__(self) -> str:
        return repr(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()

    def dot(self, fold: bool | int | None = None) -> str:
        """The graph in Graphviz's DOT language. Unless `fold` is given, a large one is folded."""
        return graph.to_dot(self._graph(fold))

    def plot(self, path: str | os.PathLike[str] | None = None, fold: bool | int | None = None) -> Figure:
        """Draw the graph, and save it if there is a `path`. Unless `fold` is given, a large one is folded."""
        from minidl.explain.plots import draw_graph

        boxes = self._graph(fold)
        if not boxes:
            raise ValueError("this tape is empty: run some tensor ops inside `with minidl.Tape() as tape:`")
        if len(boxes) > _MAX_BOXES:
            raise ValueError(
                f"the graph has {len(boxes):,} boxes, and plot draws up to {_MAX_BOXES}. "
                "Record a single step, pass fold=1, or give tape.dot() to Graphviz."
            )
        return _saved(draw_graph(boxes), path)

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
        for step in backward_steps(output, gradient, retain_graph, create_graph=False):
            if step.node.inputs:
                entry = self._by_node.get(step.node)
                yield BackwardStep(step, entry if entry is not None and entry.inputs else None)

    def _graph(self, fold: bool | int | None) -> list[graph.Box]:
        return graph.boxes(self._entries, self._results, len(self) > _FEW_BOXES if fold is None else fold)

    # Recording

    def _saw(self, name: str, inputs: Sequence[Tensor], output: Tensor, settings: dict[str, Any]) -> None:
        origin = self._origin()
        sources = [self._entry_of(tensor) or self._add_input(tensor, origin) for tensor in inputs]
        self._op_count += 1
        self._add(output, Entry(output, name, sources, origin, f"t{self._op_count}"))

    def differentiated(self, step: Step) -> None:
        if (entry := self._by_node.get(step.node)) and entry.inputs:
            _note_gradients(entry, step)

    def call_layer(self, layer: Module, call: Callable[[], Any]) -> Any:
        if not self._running:
            self._model_names = {id(x): name for name, x in [*layer.named_parameters(), *layer.named_buffers()]}
            self._weights |= {id(p): (name, p, p.array.copy()) for name, p in layer.named_parameters()}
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

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self._updates, self._weights = self._update_ratios(), {}

    def _entry_of(self, tensor: Tensor) -> Entry | None:
        entry = self._by_id.get(id(tensor)) if tensor._node is None else self._by_node.get(tensor._node)
        if entry is not None and not tensor.is_leaf:
            if entry._tensor() is None and tensor.name is not None:  # an op in place gave its result to this tensor
                entry._follow(tensor)
            return entry
        return entry if entry is not None and entry._tensor() is tensor and entry._is_current(tensor) else None

    def _add_input(self, tensor: Tensor, origin: Origin) -> Entry:
        name = self._model_names.get(id(tensor)) if self._running else None
        kind = "parameter" if isinstance(tensor, Parameter) else "input" if name is None else "buffer"
        self._input_count += name is None and (tensor.ndim > 0 or tensor.requires_grad)
        return self._add(tensor, Entry(tensor, kind, [], origin, name or f"in{self._input_count}"))

    def _add(self, tensor: Tensor, entry: Entry) -> Entry:
        self._entries.append(entry)
        if tensor._node is None:
            self._by_id[id(tensor)] = entry
        else:
            self._by_node[tensor._node] = entry
        return entry

    def _update_ratios(self) -> list[tuple[str, float]]:
        return [
            (name, Values(parameter.array - old).rms / Values(old).rms)
            for name, parameter, old in self._weights.values()
            if parameter.requires_grad and Values(old).rms  # a bias that starts at 0 has no ratio
            if (type(old), old.shape) == (type(parameter.array), parameter.shape)  # nor has one that was replaced
        ]


@np.errstate(all="ignore")
def _note_gradients(entry: Entry, step: Step) -> None:
    entry._gradient = Values(step.incoming.array)
    for source, gradient in zip(entry.inputs, step.outgoing, strict=True):
        if gradient is not None and not source.inputs:
            source._total = source._total + gradient.array
            source._gradient = Values(source._total)


def _saved(figure: Figure, path: str | os.PathLike[str] | None) -> Figure:
    if path is not None:
        figure.savefig(path)
    return figure
