"""One graph for any batch size.

Shapes and counts reach the ops as plain numbers, so a single recording cannot tell which came from the batch size N.
Two recordings give such a number as a + b N, and all the others must confirm it.
"""

from collections.abc import Mapping, Sequence
from itertools import zip_longest

import numpy as np

from minidl.onnx.graph import INPUT, Graph, Node, Port

_BATCH = "batch_size"


def for_any_batch(recordings: Mapping[int, Graph]) -> Graph:
    """Change the first of the graphs, which are given by their batch sizes, so that it gives them all."""
    sizes, graphs = tuple(recordings), list(recordings.values())
    graph = graphs[0]
    for nodes in zip_longest(*(each.nodes for each in graphs)):
        if any(node != nodes[0] for node in nodes):
            raise ValueError(
                f"cannot export {next(filter(None, nodes)).origin}: from there on, the model runs other ops for "
                "another batch. Treat the batch as a whole, with no loop over its samples and no test of its size."
            )
    users = {name: node for node in reversed(graph.nodes) for name in node.inputs}
    start = [Node("Shape", (INPUT,), (_BATCH,), {"end": 1}, "")]
    for name in list(graph.constants):
        values, user = [each.constants[name] for each in graphs], users[name]
        if all(np.array_equal(value, values[0], equal_nan=True) for value in values[1:]):
            continue
        is_shape = user.kind == "Reshape" and name == user.inputs[1] and len(set(map(len, values))) == 1
        if is_shape and np.count_nonzero(spreads := np.ptp(values, axis=0)) == 1:
            graph.constants[name] = np.where(spreads, -1, values[0])
        elif nodes_for_it := _computed(graph, name, sizes, values) or _repeated(graph, name, sizes, values):
            del graph.constants[name]
            start += nodes_for_it
        else:
            raise ValueError(
                f"cannot export {user.origin}: it gets values that change with the batch, and that minidl's ops did "
                "not compute from the input. Look for NumPy, arange(len(x)), a mask used as an index, or a limit on "
                "the batch such as min(len(x), 16) or x[:32]."
            )
    graph.nodes[:0] = start
    for name, (dtype, _) in graph.ports.items():
        axes = zip(*(each.ports[name].shape for each in graphs), strict=True)
        graph.ports[name] = Port(dtype, [_declared(lengths, sizes) for lengths in axes])
    graph.prune()
    return graph


def _declared(lengths: Sequence[int | str | None], sizes: Sequence[int]) -> int | str | None:
    if lengths == sizes:
        return "batch"
    return lengths[0] if len(set(lengths)) == 1 else None


def _computed(graph: Graph, name: str, sizes: Sequence[int], values: Sequence[np.ndarray]) -> list[Node]:
    """Nodes that give `name` as a + b N, if its values are that."""
    first = values[0]
    if len({value.shape for value in values}) > 1 or first.dtype == bool:
        return []
    slope = values[1] - first
    offset = first - slope * sizes[0]
    rounding = 1e-6 if first.dtype.kind == "f" else 0
    if not np.allclose(offset + np.multiply.outer(sizes, slope), values, rtol=rounding, atol=0):
        return []
    a, b = (graph.constant("constant", np.asarray(array)) for array in (offset, slope))
    return [
        Node("Squeeze", (_BATCH,), (f"{name}/count",), {}, ""),
        Node("Cast", (f"{name}/count",), (f"{name}/cast",), {"to": first.dtype}, ""),
        Node("Mul", (f"{name}/cast", b), (f"{name}/product",), {}, ""),
        Node("Add", (f"{name}/product", a), (name,), {}, ""),
    ]


def _repeated(graph: Graph, name: str, sizes: Sequence[int], values: Sequence[np.ndarray]) -> list[Node]:
    """Nodes that give `name` as copies of one part, if its values are that: zeros, or a token for each sample."""
    if len({value.ndim for value in values}) > 1:
        return []
    lengths = list(zip(*(value.shape for value in values), strict=True))
    is_fixed = [len(set(n)) == 1 for n in lengths]
    part = values[0][tuple(slice(None if fixed else 1) for fixed in is_fixed)]
    if all(is_fixed) or not (part.size and all((value == part).all() for value in values)):
        return []
    shape = _computed(graph, f"{name}/shape", sizes, [np.array(value.shape, np.int64) for value in values])
    return shape and [*shape, Node("Expand", (graph.constant(f"{name}/part", part), f"{name}/shape"), (name,), {}, "")]
