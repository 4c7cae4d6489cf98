"""Transforms of functions, as in `torch.func`. They compose in any order.

Arguments and results may be tensors, or lists, tuples and dicts of them. `mapped` and `rules` have the work of `vmap`.
A derivative under `vmap` needs no more: each sample gets its own copy of the variables, and one ordinary backward pass
through the whole batch then gives each copy its own sample's gradient.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from minidl.autograd.forward import ForwardMode
from minidl.func.mapped import Level
from minidl.func.state import functional_call, stack_module_state
from minidl.ops.creation import eye, zeros_like
from minidl.ops.shapes import cat
from minidl.speed import uncompiled
from minidl.support.nesting import leaves, map_leaves
from minidl.tensor import Tensor
from minidl.tensor.backward import gradients
from minidl.tensor.core import require_tensor
from minidl.tensor.modes import enable_grad, grad_mode, hidden_from, watched_by, watchers

__all__ = ["functional_call", "grad", "grad_and_value", "hessian", "jacfwd", "jacrev", "jvp", "stack_module_state"]
__all__ += ["vjp", "vmap"]

Function = Callable[..., Any]
Positions = int | tuple[int, ...]


def vmap(
    func: Function, in_dims: Any = 0, out_dims: Any = 0, randomness: str = "error", *, chunk_size: int | None = None
) -> Function:
    """vmap(f)(x) is stack([f(sample) for sample in x]), computed for `chunk_size` samples, or all, at once.

    `in_dims` gives the axis of the samples for each argument, or None for one that they share, and `out_dims` likewise.
    With `randomness` "different" or "same", the samples get their own random numbers or share them.
    """
    if randomness not in ("error", "different", "same"):
        raise ValueError(f'randomness must be "error", "different" or "same", not {randomness!r}')

    def run(args: Any, batches: list[Any], dims: list[Any], size: int, kwargs: dict[str, Any]) -> Any:
        level = Level(size, randomness)
        with uncompiled(), watched_by(level):
            samples = (x if dim is None else level.wrap(x) for x, dim in zip(batches, dims, strict=True))
            result = func(*_filled(args, samples), **kwargs)
        own_dims = _spread(out_dims, result, "out_dims")
        if any(dim is None and level.owns(y) for y, dim in zip(_flat(result), own_dims, strict=True)):
            raise ValueError("out_dims is None for a result that differs from sample to sample")
        pairs = zip(_flat(result), own_dims, strict=True)
        return _filled(result, (y if dim is None else level.unwrap(_tensor(y)).movedim(0, dim) for y, dim in pairs))

    @functools.wraps(func, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        dims = _spread(in_dims, args, "in_dims")
        batches = [x if dim is None else _tensor(x).movedim(dim, 0) for x, dim in zip(_flat(args), dims, strict=True)]
        sizes = {len(x) for x, dim in zip(batches, dims, strict=True) if dim is not None}
        if len(sizes) != 1 or 0 in sizes:
            raise ValueError(f"vmap needs one number of samples, but the mapped axes have the lengths {sorted(sizes)}")
        (size,) = sizes
        if chunk_size is None or chunk_size >= size:
            return run(args, batches, dims, size, kwargs)
        if randomness == "same" or chunk_size < 1:
            raise ValueError('chunk_size must be at least 1, and cannot go with randomness="same"')
        results = []
        for start in range(0, size, chunk_size):
            part = [x if dim is None else x[start : start + chunk_size] for x, dim in zip(batches, dims, strict=True)]
            results.append(run(args, part, dims, min(chunk_size, size - start), kwargs))
        pieces = zip(zip(*map(_flat, results), strict=True), _spread(out_dims, results[0], "out_dims"), strict=True)
        return _filled(results[0], (each[0] if dim is None else cat(each, dim) for each, dim in pieces))

    return mapped


class _Variables:
    """Tensors to differentiate by, each with a node of its own. Under `vmap`, each sample has a copy of them."""

    def __init__(self, primals: Any) -> None:
        self.levels = [watcher for watcher in watchers.get() if isinstance(watcher, Level)]
        self.is_recording = grad_mode.get()
        with enable_grad():
            batches = [self.unwrap(x if self.is_recording else x.detach()) for x in map(_tensor, _flat(primals))]
            self.batches = [x.view(x.shape) if x.requires_grad else x.detach().requires_grad_() for x in batches]
            self.arguments = _filled(primals, map(self.wrap, self.batches))

    def unwrap(self, x: Tensor) -> Tensor:
        return functools.reduce(lambda x, level: level.unwrap(x), reversed(self.levels), x)

    def wrap(self, x: Tensor) -> Tensor:
        return functools.reduce(lambda x, level: level.wrap(x), self.levels, x)

    def are_watched(self, results: Iterable[Tensor]) -> bool:
        """Whether someone outside may differentiate these, since they come from older nodes too."""
        first = min(x._recorded_node("a transform").number for x in self.batches)
        frontier = [y._node for y in results if y._node and self.is_recording]
        seen = set(frontier)
        for node in frontier:
            if node.number < first:
                return True
            frontier += (fresh := {source for source in node.inputs if source} - seen)
            seen |= fresh
        return False

    def released(self, results: Any) -> Any:
        return map_leaves(lambda y: y.detach() if isinstance(y, Tensor) and not self.are_watched([y]) else y, results)


def _call(func: Function, variables: _Variables, has_aux: bool) -> tuple[Any, list[Tensor], list[Any]]:
    """The result, its tensors for the whole batch, and a list that holds the aux, if there is one."""
    with uncompiled(), enable_grad():
        result = func(*variables.arguments)
        if has_aux and not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError("with has_aux=True, the function must return a pair: its result, and the aux")
        result, *aux = result if has_aux else [result]
        return result, [variables.unwrap(_tensor(y)) for y in _flat(result)], variables.released(aux)


def vjp(func: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """(func(*primals), pull), where pull(v) gives v' J for each of the primals. J is the Jacobian."""
    variables = _Variables(primals)
    result, outputs, aux = _call(func, variables, has_aux)

    def pull(cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None) -> Any:
        vectors = list(map(_tensor, _flat(cotangents)))
        _require_shapes(vectors, _flat(result), "cotangents", "results")
        if create_graph is None:
            is_needed = variables.are_watched(outputs) or any(v.requires_grad for v in vectors)
            create_graph = grad_mode.get() and is_needed
        seeds = [(y._node, variables.unwrap(v)) for y, v in zip(outputs, vectors, strict=True) if y._node]
        with uncompiled(), hidden_from(lambda watcher: watcher in variables.levels):
            found = gradients(seeds, variables.batches, retain_graph=retain_graph, create_graph=create_graph)
        found = [zeros_like(x) if g is None else g for x, g in zip(variables.batches, found, strict=True)]
        return _filled(primals, map(variables.wrap, _each_its_own(found, vectors)))

    return variables.released(result), pull, *aux


def _each_its_own(found: list[Any], given: list[Tensor]) -> Iterable[Tensor]:
    """A rule may hand one tensor to several inputs, or repeat one value. To be writable, those are copied."""
    seen = {id(x._storage) for x in given}
    for x in found:
        is_shared = id(x._storage) in seen or not getattr(x._values.flags, "writeable", 0 not in x._values.strides)
        seen.add(id(x._storage))
        yield x.clone() if is_shared else x


def jvp(func: Function, primals: Any, tangents: Any, *, strict: bool = False, has_aux: bool = False) -> tuple[Any, ...]:
    """(func(*primals), J t) in one forward pass. `tangents` is a tuple with the shapes of the tuple `primals`."""
    if not isinstance(primals, tuple):
        raise TypeError("jvp takes its primals and its tangents as tuples: jvp(f, (x,), (t,))")
    _require_shapes(list(map(_tensor, _flat(tangents))), _flat(primals), "tangents", "primals")
    variables, mode = _Variables(primals), ForwardMode(grad_mode.get())
    for x, tangent in zip(variables.batches, _flat(tangents), strict=True):
        mode.tangents[x._recorded_node("jvp")] = variables.unwrap(tangent).to(x)
    with watched_by(mode):
        result, outputs, aux = _call(func, variables, has_aux)
    found = [mode.tangent_of(y) for y in outputs]
    mode.tangents.clear()  # the nodes point at the watcher
    if strict and any(each is None for each in found):
        raise RuntimeError("a result does not depend on the primals; pass strict=False to get zeros for it")
    found = [variables.wrap(zeros_like(y) if t is None else t.clone()) for y, t in zip(outputs, found, strict=True)]
    return *variables.released((result, _filled(result, found))), *aux


def grad_and_value(func: Function, argnums: Positions = 0, has_aux: bool = False) -> Function:
    """A function that gives (the gradient by the arguments at `argnums`, the value). `func` returns one number."""

    @functools.wraps(func, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        value, pull, *aux = vjp(*_of_chosen(func, argnums, args, kwargs), has_aux=has_aux)
        if not isinstance(value, Tensor) or value.ndim:
            raise ValueError("grad needs a function that returns a 0-d tensor. Reduce it with sum(), or use jacrev.")
        (found,) = pull(value.new_ones(()), retain_graph=value.requires_grad)
        return found, (value, *aux) if has_aux else value

    return call


def grad(func: Function, argnums: Positions = 0, has_aux: bool = False) -> Function:
    """A function that gives the gradient alone; or, with `has_aux`, also the second of the two results of `func`."""

    @functools.wraps(func, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        found, value = grad_and_value(func, argnums, has_aux)(*args, **kwargs)
        return (found, value[1]) if has_aux else found

    return call


def jacrev(func: Function, argnums: Positions = 0, *, has_aux: bool = False, chunk_size: int | None = None) -> Function:
    """A function that gives the Jacobian (*result.shape, *argument.shape), by `vjp` of each unit vector."""

    @functools.wraps(func, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        result, pull, *aux = vjp(*_of_chosen(func, argnums, args, kwargs), has_aux=has_aux)
        (rows,) = vmap(pull, chunk_size=chunk_size)(_unit_vectors(result))

        def block(y: Tensor, part: slice) -> Any:
            return map_leaves(lambda each: each[part].reshape(y.shape + each.shape[1:]), rows)

        jacobian = _filled(result, (block(*each) for each in _with_parts(result)))
        return (jacobian, *aux) if has_aux else jacobian

    return call


def jacfwd(func: Function, argnums: Positions = 0, has_aux: bool = False, *, randomness: str = "error") -> Function:
    """As `jacrev`, but by `jvp`, which is quicker if there are more results than arguments."""

    @functools.wraps(func, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        own, chosen = _of_chosen(func, argnums, args, kwargs)
        push = vmap(lambda t: jvp(own, (chosen,), (t,), has_aux=has_aux)[1:], randomness=randomness)
        columns, *aux = push(_unit_vectors(chosen))

        def blocks(each: Tensor) -> Any:
            parts = _with_parts(chosen)
            return _filled(chosen, (each[part].movedim(0, -1).reshape(each.shape[1:] + x.shape) for x, part in parts))

        jacobian = map_leaves(blocks, columns)
        return (jacobian, map_leaves(lambda x: x[0], aux[0])) if has_aux else jacobian

    return call


def hessian(func: Function, argnums: Positions = 0) -> Function:
    """A function that gives the second derivatives (*result.shape, *argument.shape, *argument.shape)."""
    return jacfwd(jacrev(func, argnums), argnums)


def _of_chosen(func: Function, argnums: Positions, args: Sequence[Any], kwargs: Any) -> tuple[Function, Any]:
    """`func` as a function of one argument that holds those at `argnums`, and that argument."""
    numbers = [argnums] if isinstance(argnums, int) else argnums
    if not all(-len(args) <= i < len(args) for i in numbers) or len({i % len(args) for i in numbers}) < len(numbers):
        raise ValueError(f"argnums {argnums} must name different ones of the {len(args)} positional arguments")

    def of_chosen(chosen: Any) -> Any:
        own = list(args)
        for i, value in zip(numbers, [chosen] if isinstance(argnums, int) else chosen, strict=True):
            own[i] = value
        return func(*own, **kwargs)

    return of_chosen, args[argnums] if isinstance(argnums, int) else tuple(args[i] for i in numbers)


def _with_parts(tree: Any) -> Iterable[tuple[Tensor, slice]]:
    """Each tensor, and where its values would lie if all were in one vector."""
    start = 0
    for x in map(_tensor, _flat(tree)):
        yield x, slice(start, start := start + math.prod(x.shape))


def _unit_vectors(tree: Any) -> Any:
    """For each of its values, a tree like this one with a 1 there and zeros elsewhere; all stacked."""
    parts = list(_with_parts(tree))
    units = eye(parts[-1][1].stop, device=parts[0][0].device)
    return _filled(tree, (units[:, part].to(x.dtype).reshape(len(units), *x.shape) for x, part in parts))


def _flat(tree: Any) -> list[Any]:
    return [leaf for _, leaf in leaves(tree)]


def _filled(tree: Any, values: Iterable[Any]) -> Any:
    remaining = iter(values)
    return map_leaves(lambda _: next(remaining), tree)


def _spread(dims: Any, tree: Any, name: str) -> list[Any]:
    """One of `dims` for each leaf. Where `dims` stops being nested, its entry holds for all below."""
    if dims is None or isinstance(dims, int):
        return [dims] * len(_flat(tree))
    if isinstance(tree, Tensor) and len(dims) == 1:
        return list(dims)
    if isinstance(tree, Tensor) or len(dims) != len(tree):
        raise ValueError(f"{name} must be one axis or None, or have an entry for each part; {dims} does not fit")
    keys = tree if isinstance(tree, dict) else range(len(tree))
    return [dim for key in keys for dim in _spread(dims[key], tree[key], name)]


def _tensor(x: Any) -> Tensor:
    require_tensor(x, "a transform, in what it maps, differentiates or returns,")
    return x


def _require_shapes(given: list[Tensor], models: list[Any], name: str, model_name: str) -> None:
    if (shapes := [x.shape for x in given]) != (wanted := [_tensor(x).shape for x in models]):
        raise ValueError(f"the {name} have the shapes {shapes}, but must have those of the {model_name}, {wanted}")
