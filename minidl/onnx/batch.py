"""One graph for any batch size.

Shapes and counts reach the ops as plain numbers, so a single recording cannot tell which came from the batch size N.
Of three recordings, two give such a number as a + b N, and the third confirms it.
"""

from collections.abc import Sequence
from itertools import zip_longest

import numpy as np

from minidl.onnx.graph import INPUT, Graph, Node, Port

SIZES = (3, 4, 7)
_BATCH = "batch_size"


def for_any_batch(graphs: Sequence[Graph]) -> Graph:
    """Change the first of the graphs, which were recorded at `SIZES`, so that it gives them all."""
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
        values = [each.constants[name] for each in graphs]
        if all(np.array_equal(value, values[0], equal_nan=True) for value in values[1:]):
            continue
        if users[name].kind == "Reshape" and name == users[name].inputs[1] and sum(values[0] != values[1]) == 1:
            graph.constants[name] = np.where(values[0] == values[1], values[0], -1)
        elif nodes_for_it := _computed(graph, name, values) or _repeated(graph, name, values):
            del graph.constants[name]
            start += nodes_for_it
        else:
            raise ValueError(
                f"cannot export {users[name].origin}: it gets values that change with the batch, and that minidl's ops "
                "did not compute from the input. Look for NumPy, arange(len(x)), or a mask used as an index."
            )
    graph.nodes[:0] = start
    for name, (dtype, _) in graph.ports.items():
        lengths = zip(*(each.ports[name].shape for each in graphs), strict=True)
        graph.ports[name] = Port(
            dtype, ["batch" if n == SIZES else n[0] if len(set(n)) == 1 else None for n in lengths]
        )
    graph.prune()
    return graph


def _computed(graph: Graph, name: str, values: Sequence[np.ndarray]) -> list[Node]:
    """Nodes that give `name` as a + b N, if its values are that."""
    first, second, third = values
    if not first.shape == second.shape == third.shape or first.dtype == bool:
        return []
    slope = second - first
    offset = first - slope * SIZES[0]
    if not np.array_equal(offset + slope * SIZES[2], third):
        return []
    a, b = (graph.constant("constant", np.asarray(array)) for array in (offset, slope))
    return [
        Node("Squeeze", (_BATCH,), (f"{name}/count",), {}, ""),
        Node("Cast", (f"{name}/count",), (f"{name}/cast",), {"to": first.dtype}, ""),
        Node("Mul", (f"{name}/cast", b), (f"{name}/product",), {}, ""),
        Node("Add", (f"{name}/product", a), (name,), {}, ""),
    ]


def _repeated(graph: Graph, name: str, values: Sequence[np.ndarray]) -> list[Node]:
    """Nodes that give `name` as copies of one part, if its values are that: zeros, or a token for each sample."""
    if len({value.ndim for value in values}) > 1:
        return []
    lengths = list(zip(*(value.shape for value in values), strict=True))
    is_fixed = [len(set(n)) == 1 for n in lengths]
    part = values[0][tuple(slice(None if fixed else 1) for fixed in is_fixed)]
    if all(is_fixed) or not all(value.size and (value == part).all() for value in values):
        return []
    shape = _computed(graph, f"{name}/shape", [np.array(value.shape, np.int64) for value in values])
    return shape and [*shape, Node("Expand", (graph.constant(f"{name}/part", part), f"{name}/shape"), (name,), {}, "")]
