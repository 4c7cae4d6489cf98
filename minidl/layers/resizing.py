"""Padding and resampling. Both only pick and mix elements, so indexing gives them their gradients.

Positions are computed on the input's device, since a captured step cannot upload them.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl.backend.device import Array
from minidl.layers.module import Module
from minidl.ops.indexing import along
from minidl.ops.shapes import cat
from minidl.tensor import Tensor
from minidl.tensor.arguments import checked
from minidl.tensor.core import wrap

_AXES_OF_MODE = {"nearest": (1, 2, 3), "nearest-exact": (1, 2, 3), "linear": (1,), "bilinear": (2,), "trilinear": (3,)}


def _take(x: Tensor, axis: int, positions: Any) -> Tensor:
    return x[along(x, axis, positions)]


@checked
def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """Lengthen the last axes by `pad` = (left, right, top, bottom, ...); a negative amount crops.

    `mode` is "constant" (with `value`, or 0), "reflect", "replicate" or "circular".
    """
    if not isinstance(pad, Sequence) or len(pad) % 2 or len(pad) > 2 * input.ndim:
        raise ValueError(f"pad needs two amounts for each of the last axes of shape {input.shape}, got {pad}")
    if mode not in ("constant", "reflect", "replicate", "circular") or (value and mode != "constant"):
        raise ValueError(f'mode must be "reflect", "replicate", "circular" or, with a value, "constant"; got {mode!r}')
    output = input
    for axis, before, after in zip(range(input.ndim)[::-1], pad[::2], pad[1::2], strict=False):
        length = input.shape[axis]
        too_far = mode == "reflect" and max(before, after) >= length
        left = length + min(before, 0) + min(after, 0)
        if too_far or left < 0 or (mode == "circular" and not left and max(before, after) > 0):
            raise ValueError(f"cannot pad an axis of length {length} by {before} and {after} in mode {mode!r}")
        if mode == "constant":
            kept = _take(output, axis, slice(max(-before, 0), length + min(after, 0)))
            shapes = [(*kept.shape[:axis], max(n, 0), *kept.shape[axis + 1 :]) for n in (before, after)]
            output = cat([kept.new_full(shapes[0], value or 0), kept, kept.new_full(shapes[1], value or 0)], axis)
        else:
            positions = input.device.xp.arange(-before, length + after)
            output = _take(output, axis, _sources(positions, length, mode, before, after))
    return output


def _sources(positions: Array, length: int, mode: str, before: int, after: int) -> Array:
    """Where inside the axis each of `positions` takes its value from."""
    if mode == "reflect":
        return length - 1 - abs(length - 1 - abs(positions))
    if mode == "replicate":
        return positions.clip(0, length - 1)
    first, stop = max(-before, 0), length + min(after, 0)  # it wraps around what the cropping leaves
    return first + (positions - first) % max(stop - first, 1)


@checked
def interpolate(
    input: Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resample (N, C, *lengths) to `size`, or to floor(length * scale_factor): "nearest", "linear" or "bilinear".

    Output i reads the input at (i + 0.5) / scale - 0.5; with `align_corners`, the first and last pixels line up.
    With `recompute_scale_factor`, the scale is the ratio of the lengths. "nearest-exact" rounds that place, where
    "nearest" reads floor(i / scale). "trilinear" is for (N, C, D, H, W). Bytes are rounded to bytes again.
    """
    count = input.ndim - 2
    if count not in _AXES_OF_MODE.get(mode, ()) or antialias:
        raise ValueError(
            f'interpolate has "nearest", "nearest-exact", and "linear", "bilinear" or "trilinear" for 1, 2 or 3 axes '
            f'after (N, C), without antialias; got {mode!r} for shape {input.shape}. For "area", see adaptive pooling.'
        )
    if (size is None) == (scale_factor is None) or ("nearest" in mode and align_corners is not None):
        raise ValueError("interpolate takes either size or scale_factor, and align_corners only in the linear modes")
    if "linear" in mode and not input.is_floating_point() and input.dtype != np.uint8:
        raise TypeError(f"{mode} resampling takes floats or uint8, not {input.dtype}. Convert the input with .float().")
    given: Any = scale_factor if size is None else size
    amounts = list(given) if isinstance(given, Sequence) else [given] * count
    if len(amounts) != count:
        raise ValueError(f"shape {input.shape} has {count} axes to resample, but {len(amounts)} lengths were given")
    for axis, amount in reversed(list(enumerate(amounts, start=2))):  # PyTorch rounds bytes in this order
        old = input.shape[axis]
        new = math.floor(old * amount) if size is None else int(amount)
        if new < 1:
            raise ValueError(f"interpolate would leave axis {axis} of shape {input.shape} with {new} values")
        step = 1 / amount if size is None and not recompute_scale_factor else old / new
        if "nearest" in mode:
            input = _nearest(input, axis, new, step, offset=0 if mode == "nearest" else 0.5)
        else:
            input = _linear(input, axis, new, step, align_corners)
    return input


def _nearest(x: Tensor, axis: int, length: int, step: float, offset: float) -> Tensor:
    if x.ndim == 4 and not offset and length in (x.shape[axis], 2 * x.shape[axis]):  # PyTorch's shortcut for images
        step = x.shape[axis] / length
    places = (x.device.xp.arange(length, dtype=np.float32) + offset) * np.float32(step)  # rounded as in PyTorch
    return _take(x, axis, x.device.xp.minimum(places.astype(np.int64), x.shape[axis] - 1))


def _linear(x: Tensor, axis: int, length: int, step: float, align_corners: bool | None) -> Tensor:
    xp, last = x.device.xp, x.shape[axis] - 1
    if align_corners or length == last + 1:
        places = xp.linspace(0, last, length)
    else:
        places = ((xp.arange(length) + 0.5) * step - 0.5).clip(0, last)
    below = places.astype(np.int64)
    share = wrap((places - below).reshape(-1, *[1] * (x.ndim - 1 - axis)))
    share = share.to(x.dtype if x.is_floating_point() else np.float32)
    mixed = _take(x, axis, below) * (1 - share) + _take(x, axis, xp.minimum(below + 1, last)) * share
    return mixed if x.is_floating_point() else (mixed + 0.5).to(x.dtype)


class Upsample(Module):
    """`F.interpolate` as a layer."""

    def __init__(
        self,
        size: int | Sequence[int] | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
    ) -> None:
        self.size, self.scale_factor, self.mode, self.align_corners = size, scale_factor, mode, align_corners

    def forward(self, x: Tensor) -> Tensor:
        return interpolate(x, self.size, self.scale_factor, self.mode, self.align_corners)


class ZeroPad2d(Module):
    """Adds `padding` zeros on every side, or (left, right, top, bottom) of them."""

    def __init__(self, padding: int | Sequence[int]) -> None:
        self.padding = tuple(padding) if isinstance(padding, Sequence) else (padding,) * 4

    def forward(self, x: Tensor) -> Tensor:
        return pad(x, self.padding)
