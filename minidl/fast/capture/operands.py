"""Where the tensors that a captured step's ops read have come from, and what follows from that for its graph."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from minidl.backend.device import CPU, Array
from minidl.layers.norm.running import _move_averages
from minidl.ops.shapes import transfer
from minidl.tensor import Tensor
from minidl.tensor.core import wrap
from minidl.tensor.dtypes import Number
from minidl.tensor.modes import OpSettings, Watcher, watched_by
from minidl.tensor.primitive import Op
from minidl.tensor.storage import Storage


class Operands(Watcher):
    """Watches one call of a step: a plain one, or the recording of `graph` that follows the call `earlier`."""

    wants_plain_ops = False

    def __init__(self, graph: Any, earlier: "Operands | None") -> None:
        self.graph = graph
        self._constants: set[Storage] = set()  # on the CPU, and made in the step from Python's numbers alone
        self._statistics: set[Storage] = set()  # what updates of running statistics have read and written
        self._revisits_statistics = False
        self._outside: dict[int, Array] = {}  # GPU memory that the graph reads but does not own
        self._references: list[weakref.ref[Array]] = []
        self._lost: list[weakref.ref[Array]] = []
        if graph and earlier:
            graph.may_postpone = not earlier._revisits_statistics  # then one kernel at the end serves all the norms

    @contextmanager
    def watching(self) -> Iterator[None]:
        with watched_by(self):
            yield
        if self.graph:
            self.graph.catch_up()

    def stand_in(self, op: Op, inputs: Sequence[Tensor], settings: OpSettings) -> list[Any] | None:
        """A constant such as `minidl.tensor(2.0)` is recorded by its value, as a Python number is."""
        if self.graph and op is transfer:
            x = inputs[0]
            if not x.ndim and not x.requires_grad and x._storage in self._constants:
                return [wrap(settings["target"].xp.full((), x._array.item(), x.dtype))]
        return None

    def reading(self, tensor: Tensor, is_used: bool) -> None:
        if tensor._storage in self._statistics:
            self._revisits_statistics = True
            if self.graph and self.graph.may_postpone:
                raise RuntimeError(
                    "this step uses a norm's running statistics after they have moved, which it did not do in its "
                    "first call. A captured step must do the same in every call: pass what differs as an argument."
                )

    def computed(self, op: Op, inputs: Sequence[Tensor], settings: OpSettings, outputs: list[Any]) -> None:
        for x in inputs:
            self.reading(x, True)
        if op is _move_averages:
            self._statistics.update(x._storage for x in inputs)
        if not self.graph:
            return
        if outputs[0].device == CPU:
            is_constant = all(type(x) is Number or x._storage in self._constants for x in inputs)
            (self._constants.add if is_constant else self._constants.discard)(outputs[0]._storage)
        for x in inputs:
            if x.device != CPU and not self.graph.owns(x._array):
                whole = x._array if x._array.base is None else x._array.base
                self._outside[id(whole)] = whole

    def let_go(self) -> None:
        """Once the graph has been launched: stop keeping outside memory alive, and notice when it goes."""
        self._references = [weakref.ref(array, self._lost.append) for array in self._outside.values()]
        self._outside.clear()

    def change(self) -> str | None:
        return "a tensor that it reads from outside" if self._lost else None
