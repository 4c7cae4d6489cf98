"""Running ops on symbolic arrays: to learn their shapes, and to turn a trace and its backward pass into a graph."""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from minidl.backend.seam import reference_kernels
from minidl.fast import Unsupported
from minidl.fast.compiler.symbolic import Symbolic, lift
from minidl.fast.compiler.values import Graph, beneath
from minidl.ops.elementwise import where
from minidl.ops.pooling import avg_pool, max_pool
from minidl.ops.windows import Window
from minidl.tensor import Tensor
from minidl.tensor.core import wrap
from minidl.tensor.modes import OpSettings, Watcher, watched_by
from minidl.tensor.places import Shape
from minidl.tensor.primitive import Op, apply

POOLS, HALVING = (max_pool, avg_pool), Window(size=(2, 2), stride=(2, 2))
T = TypeVar("T")


class _Lowering(Watcher):
    """Makes the numbers in formulas into constants of the graph, and spells the 2x2 pools out in simpler ops."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def stand_in(self, op: Op, inputs: Sequence[Tensor], settings: OpSettings) -> list[Any] | None:
        for x in inputs:
            x._array = lift(self.graph, x._array)
        if op not in POOLS:
            return None
        if settings["window"] != HALVING:
            raise Unsupported("only a 2x2 pool is fused")
        (x,), (rows, columns) = inputs, HALVING.output_size(inputs[0].shape)
        windows = x[..., : 2 * rows, : 2 * columns].view(*x.shape[:-2], rows, 2, columns, 2)
        cells = [windows[..., i, :, j] for i in range(2) for j in range(2)]
        if op is avg_pool:
            return [(cells[0] + cells[1] + cells[2] + cells[3]) / 4]
        return [functools.reduce(lambda best, cell: where((cell <= best) | best.isnan(), best, cell), cells)]


def symbolically(graph: Graph, work: Callable[[], T]) -> T:
    """`work()`, away from the caller's modes and watchers."""

    def run() -> T:
        with reference_kernels(), watched_by(_Lowering(graph)):
            return work()

    return contextvars.Context().run(run)


@functools.lru_cache(4096)
def outline(
    op: Op, inputs: Sequence[tuple[Shape, np.dtype]], settings: tuple[tuple[str, Any], ...], dtypes: frozenset[np.dtype]
) -> list[tuple[Shape, np.dtype]]:
    """The shape and dtype of what an op makes of such inputs, if loops that know only `dtypes` can compute it."""
    graph = Graph()
    tensors = [wrap(Symbolic(graph, graph.unique("input", (), shape, dtype))) for shape, dtype in inputs]
    if any(0 in shape for shape, _ in inputs):
        raise Unsupported("a tensor is empty")
    try:
        results = [lift(graph, y._array) for y in symbolically(graph, lambda: apply(op, tensors, dict(settings)))]
    except Unsupported:
        raise
    except Exception as error:  # if the call itself is at fault, the plain op will raise this for the user
        raise Unsupported(f"its code needs real arrays ({type(error).__name__})") from None
    used = {value.dtype for value in beneath(y.value for y in results)} | {dtype for _, dtype in inputs}
    if others := used - dtypes:
        raise Unsupported(f"there are no loops for {min(map(str, others))} on this device")
    return [(y.shape, y.dtype) for y in results]
