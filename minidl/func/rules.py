"""An op for one sample, as an op for a whole batch. The batch is on the first axis of each mapped input and output.

Most ops get their rule from their kind and their settings. One that gets none is run in a loop.
"""

from collections.abc import Sequence
from typing import Any

from minidl.backend.device import Array
from minidl.ops import convolution, indexing, pooling, products, shapes
from minidl.ops.creation import arange
from minidl.tensor import Tensor
from minidl.tensor.modes import OpSettings, is_grad_enabled
from minidl.tensor.places import Shape
from minidl.tensor.primitive import Kind, Op, apply, primitive

_ALL = (None, None, None)
_CONVOLUTIONS = (convolution.conv2d, convolution.conv2d_input_gradient, convolution.conv2d_weight_gradient)
_ONE_BY_ONE = ("detach", "ones_like", "transfer")

# How a setting changes when a batch of B comes before the axes that it speaks of.
_SHIFTS: dict[str, Any] = {
    "axes": lambda axes, B: tuple(axis + 1 for axis in axes),
    "axis": lambda axis, B: axis + 1,
    "dim": lambda axis, B: axis + 1,
    "order": lambda order, B: (0, *(axis + 1 for axis in order)),
    "shape": lambda shape, B: (B, *shape),
    "index": lambda index, B: indexing.Index((_ALL, *index.parts), tuple(axis + 1 for axis in index.axes)),
}


def batched(op: Op, inputs: list[Tensor], are_mapped: Sequence[bool], B: int, settings: OpSettings) -> list[Any] | None:
    """The op's outputs for all B samples, or None if it has no rule."""
    rank = max(x.ndim - is_mapped for x, is_mapped in zip(inputs, are_mapped, strict=True))
    rank = len(settings["shape"]) if op is shapes._expand else rank
    aligned = [_with_rank(x, rank) if is_mapped else x for x, is_mapped in zip(inputs, are_mapped, strict=True)]
    if op.kind is Kind.ELEMENTWISE or op is products._matmul or op.name in _ONE_BY_ONE:
        return apply(op, aligned, settings)  # they broadcast, and take no notice of the first axes
    if op.name == "linear" and not any(are_mapped[1:]):
        return apply(op, inputs, settings)
    if op in _CONVOLUTIONS:
        return [_convolve(op, inputs, are_mapped, B, settings)]
    if op is pooling.max_pool or op is pooling.avg_pool:
        y = apply(op, [inputs[0].flatten(0, 1) if rank > 2 else inputs[0]], settings)[0]
        return [y.view(*inputs[0].shape[:-2], *y.shape[-2:])]
    if not op.__module__.startswith("minidl.") or ("axis" in settings and (settings["axis"] is None or not rank)):
        return None  # a user's settings may mean anything

    # The windows' cells lie along the first axis, so the batch goes behind that.
    if op is pooling._unfold:
        return [apply(op, inputs, settings)[0].transpose(0, 1)]
    if op is pooling._first_max:
        y, winners = apply(op, [inputs[0].transpose(0, 1)], settings)
        return [y, winners.transpose(0, 1)]
    shifted = {name: _SHIFTS[name](value, B) if name in _SHIFTS else value for name, value in settings.items()}
    if op is pooling._fold:
        return apply(op, [inputs[0].transpose(0, 1)], shifted)

    repeated = [x if is_mapped else x.expand(B, *x.shape) for x, is_mapped in zip(inputs, are_mapped, strict=True)]
    if op in (indexing._pick, indexing._scatter, indexing._put):
        return [_index(op, inputs, are_mapped, repeated, settings, shifted)]
    if op.name == "normalize_over":  # its weight and bias broadcast
        return apply(op, [repeated[0], *aligned[1:]], shifted)
    if op is shapes._expand:
        return apply(op, aligned, shifted)
    if op.kind in (Kind.VIEW, Kind.LINEAR, Kind.REDUCTION) and settings.keys() & _SHIFTS.keys():
        return apply(op, repeated, shifted)
    return None


def _with_rank(batch: Tensor, rank: int) -> Tensor:
    """Samples broadcast from the right, so the axes that they lack go in behind the batch."""
    return batch if batch.ndim > rank else batch.view(len(batch), *[1] * (rank + 1 - batch.ndim), *batch.shape[1:])


def _convolve(op: Op, inputs: list[Tensor], are_mapped: Sequence[bool], B: int, settings: OpSettings) -> Tensor:
    """With one filter for all, the samples join the images. Otherwise each becomes a group of channels."""
    own, takes_filter = dict(settings), op is not convolution.conv2d_weight_gradient
    if takes_filter and not are_mapped[1]:
        own |= {"shape": (B * own["shape"][0], *own["shape"][1:])} if "shape" in own else {}
        return op(inputs[0].flatten(0, 1), inputs[1], **own).unflatten(0, (B, -1))
    a, b = (x if is_mapped else x.expand(B, *x.shape) for x, is_mapped in zip(inputs, are_mapped, strict=True))
    if op is convolution.conv2d and not b._is_mapped and not a._is_mapped and b._array.strides[0] == 0:
        return _convolve_by_copies(a, b, **own)
    own["groups"] *= B
    own |= {"shape": (own["shape"][0], B * own["shape"][1], *own["shape"][2:])} if "shape" in own else {}
    y = op(a.transpose(0, 1).flatten(1, 2), b.flatten(0, 1) if takes_filter else b.transpose(0, 1).flatten(1, 2), **own)
    return y.unflatten(1, (B, -1)).transpose(0, 1) if takes_filter else y.unflatten(0, (B, -1))


@primitive()
def _convolve_by_copies(x: Array, w: Array, **settings: Any) -> Array:
    """Each sample has its own copy of one filter, as for per-sample gradients. Only those need groups."""
    y = convolution.conv2d.forward(x.reshape(-1, *x.shape[2:]), w[0], **settings)
    return y.reshape(*x.shape[:2], *y.shape[1:])


@_convolve_by_copies.gradient("x")
def _(dy: Tensor, w: Tensor, window: Any, groups: int, shapes: list[Shape]) -> Tensor:
    settings, is_recorded = {"window": window, "groups": groups, "shape": shapes[0][1:]}, is_grad_enabled()
    inputs = [dy, w if is_recorded else w[0]]
    return _convolve(convolution.conv2d_input_gradient, inputs, [True, is_recorded], len(dy), settings)


@_convolve_by_copies.gradient("w")
def _(dy: Tensor, x: Tensor, window: Any, groups: int) -> Tensor:
    settings = {"window": window, "groups": groups}
    return _convolve(convolution.conv2d_weight_gradient, [x, dy], [True, True], len(dy), settings)


def _index(
    op: Op,
    inputs: list[Tensor],
    are_mapped: Sequence[bool],
    repeated: list[Tensor],
    settings: OpSettings,
    shifted: OpSettings,
) -> Tensor:
    """The number of the sample becomes one more array of positions. Then the positions' axes always come first."""
    count, axes = len(op.input_names), settings["index"].axes
    arrays, positions = repeated[:count], repeated[count:]
    if op is not indexing._pick:  # the values are broadcast to what a sample's index picks
        whole = settings.get("shape") or arrays[0].shape[1:]
        picked = indexing._picked_shape(whole, *(each.shape[1:] for each in positions), index=settings["index"])
        arrays[-1] = _with_rank(arrays[-1], len(picked)).expand(len(arrays[0]), *picked)
    if not positions:
        return op(*arrays, **shifted)

    rank = max(each.ndim for each in positions) - 1
    positions, first = [_with_rank(each, rank) for each in positions], indexing.place_of_picks(axes)
    if op is indexing._pick and not are_mapped[0]:  # as in an embedding
        return op(inputs[0], *positions, **settings).movedim(first, 0)
    samples = _with_rank(arange(len(arrays[0]), device=arrays[0].device), rank)
    shifted = shifted | {"index": shifted["index"]._replace(axes=(0, *shifted["index"].axes))}
    in_front, in_place = range(1, 1 + rank), range(1 + first, 1 + first + rank)
    if op is indexing._pick:
        return op(*arrays, samples, *positions, **shifted).movedim(in_front, in_place)
    return op(*arrays[:-1], arrays[-1].movedim(in_place, in_front), samples, *positions, **shifted)
