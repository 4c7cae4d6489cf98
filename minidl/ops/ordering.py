"""Ops that find elements by rank. Each finds positions off the tape, then gathers the values on it."""

from typing import Any, NamedTuple

from minidl.backend.device import Array, array_module
from minidl.ops.creation import arange
from minidl.ops.elementwise import maximum, minimum
from minidl.ops.indexing import gather
from minidl.ops.reductions import amax, amin
from minidl.tensor import Tensor
from minidl.tensor.arguments import axis_of, checked
from minidl.tensor.primitive import Kind, primitive
from minidl.tensor.remedies import remedy_for


class Ranked(NamedTuple):
    values: Tensor
    indices: Tensor

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"this result has no {name}. {remedy_for(self)}")


@primitive(kind=Kind.REDUCTION)
def _position(x: Array, *, largest: bool, axis: int | None, keepdim: bool) -> Array:
    return (x.argmax if largest else x.argmin)(axis, keepdims=keepdim)


@primitive(kind=Kind.REDUCTION)
def _argsort(x: Array, *, axis: int, descending: bool) -> Array:
    xp = array_module(x)
    if not descending:
        return xp.argsort(x, axis, kind="stable")
    from_the_end = xp.argsort(xp.flip(x, axis), axis, kind="stable")  # negating would wrap unsigned integers
    return x.shape[axis] - 1 - xp.flip(from_the_end, axis)


@checked
def argmax(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The position of the first largest value along `dim`, or in the flattened tensor."""
    return _position(x, largest=True, axis=None if dim is None else axis_of(dim, x.ndim), keepdim=keepdim)


@checked
def argmin(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The position of the first smallest value along `dim`, or in the flattened tensor."""
    return _position(x, largest=False, axis=None if dim is None else axis_of(dim, x.ndim), keepdim=keepdim)


@checked
def max(x: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
    """The largest value; or (values, indices) along `dim`; or, given a second tensor, their `maximum`."""
    if isinstance(dim, Tensor):
        return maximum(x, dim)
    return amax(x, None, keepdim) if dim is None else _pick(x, dim, argmax(x, dim, keepdim=True), keepdim)


@checked
def min(x: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
    """The smallest value; or (values, indices) along `dim`; or, given a second tensor, their `minimum`."""
    if isinstance(dim, Tensor):
        return minimum(x, dim)
    return amin(x, None, keepdim) if dim is None else _pick(x, dim, argmin(x, dim, keepdim=True), keepdim)


@checked
def argsort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Tensor:
    """The positions that sort x along `dim`. Equal values keep their order, even if not `stable`."""
    axis = axis_of(dim, x.ndim)
    return _argsort(x, axis=axis, descending=descending) if x.ndim else argsort(x.view(1)).view(())


@checked
def sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Ranked:
    """(values, indices) of x sorted along `dim`."""
    return _pick(x, dim, argsort(x, dim, descending, stable=stable))


@checked
def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Ranked:
    """(values, indices) of the k largest or smallest values along `dim`. They come in order even if not `sorted`."""
    if not x.ndim:
        return sort(x, dim) if k == 1 else topk(x.view(1), k, dim)
    if not 0 <= k <= x.size(dim):
        raise ValueError(f"topk: k is {k}, but dim {dim} of shape {x.shape} has {x.size(dim)} values")
    return _pick(x, dim, argsort(x, dim, largest).split([k, x.size(dim) - k], dim)[0])


@checked
def median(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The middle value, the lower of two, or NaN if there is one; or (values, indices) along `dim`."""
    if dim is None:
        return median(x.flatten(), 0).values
    if not x.ndim:
        return sort(x, dim)
    order = argsort(x, dim)  # NaN sorts last
    middle = order.narrow(dim, (x.size(dim) - 1) // 2, 1)
    return _pick(x, dim, order.narrow(dim, -1, 1).where(x.isnan().any(dim, keepdim=True), middle), keepdim)


@checked
def unique(
    x: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    """The different values of x, or its different slices along `dim`, in order and off the tape.

    If asked, it also gives the place of each of x's among those, and how often each occurs.
    """
    slices = x.detach().flatten() if dim is None or not x.ndim else x.detach().movedim(dim, 0)
    rows, order = slices.unsqueeze(-1).flatten(1), arange(len(slices), device=x.device)
    for column in reversed(rows.unbind(1)):  # each sort keeps the order of the later columns
        order = order[column[order].argsort()]
    is_first = order.new_ones(len(order), dtype=bool)
    is_first[1:] = (rows[order[1:]] != rows[order[:-1]]).any(1)
    numbers, values = is_first.cumsum(0) - 1, slices[order[is_first]]
    found = [values if dim is None else values.movedim(0, dim)]
    if return_inverse:
        found.append(numbers[order.argsort()].view(x.shape if dim is None else -1))
    if return_counts:
        found.append(numbers.new_zeros(len(values)).index_add(0, numbers, numbers.new_ones(len(numbers))))
    return tuple(found) if len(found) > 1 else found[0]


def _pick(x: Tensor, dim: int, indices: Tensor, keepdim: bool = True) -> Ranked:
    values = gather(x, dim, indices) if x.ndim else x.clone()
    return Ranked(values, indices) if keepdim else Ranked(values.squeeze(dim), indices.squeeze(dim))
