"""Functions that make tensors. Each takes `dtype` (float32 unless it says otherwise), `device` and `requires_grad`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from minidl.backend import random
from minidl.backend.device import CPU, Array, Device, is_array, move
from minidl.backend.random import Generator
from minidl.tensor import core
from minidl.tensor.arguments import Shape, checked, shape_of
from minidl.tensor.dtypes import float32, float64, get_default_dtype, int64

if TYPE_CHECKING:
    from minidl.tensor.core import Tensor


def _leaf(array: Array, dtype: DTypeLike | None, device: str | None, requires_grad: bool) -> Tensor:
    array = array if dtype is None else array.astype(dtype, copy=False)
    return core.Tensor(array if device is None else move(array, Device(device)), requires_grad=requires_grad)


def _shape(sizes: Sequence[Any], size: Sequence[int] | None) -> Shape:
    if sizes and size is not None:
        raise TypeError("the size was given twice: by position and as size=")
    return shape_of(sizes if size is None else [size])


def tensor(data: Any, dtype: DTypeLike | None = None, device: str | None = None, requires_grad: bool = False) -> Tensor:
    """A leaf holding a copy of `data`. An array or tensor keeps its dtype; Python floats become float32."""
    data = _unwrapped(data)
    if is_array(data):
        return _leaf(data.copy(), dtype, device, requires_grad)
    try:
        array = np.array(data)
    except ValueError as error:
        raise ValueError(f"cannot make a tensor of lists with unequal lengths: {error}") from error
    if dtype is None and array.dtype == float64 and not _holds_float64(data):
        dtype = get_default_dtype()
    return _leaf(array, dtype, device, requires_grad)


def FloatTensor(*data: Any) -> Tensor:
    """A float32 tensor of the values in a list or array; or, given sizes, of zeros."""
    return core.Tensor(*data).float().clone()


def LongTensor(data: Any) -> Tensor:
    """An int64 tensor of the values in a list or array."""
    if isinstance(data, int):
        raise TypeError(f"LongTensor({data}) is ambiguous: use minidl.tensor({data}) or minidl.zeros({data}).long()")
    return tensor(data, int64)


def as_tensor(data: Any, dtype: DTypeLike | None = None, device: str | None = None) -> Tensor:
    """As `tensor`, but a tensor stays on the tape, and neither it nor an array is copied without need."""
    if is_array(data):
        data = core.Tensor(data)
    return data.to(device, dtype) if isinstance(data, core.Tensor) else tensor(data, dtype, device)


def is_tensor(value: object) -> bool:
    """Whether `value` is a Tensor."""
    return isinstance(value, core.Tensor)


def _unwrapped(data: Any) -> Any:
    if isinstance(data, list | tuple):
        return [_listed(item) if isinstance(item, core.Tensor) else _unwrapped(item) for item in data]
    return data.detach().array if isinstance(data, core.Tensor) else data


def _listed(item: Tensor) -> np.ndarray:
    array = move(item.detach().array, CPU)
    return array.reshape(()) if array.size == 1 else array  # as in PyTorch, one value counts as a number


def _holds_float64(data: Any) -> bool:
    return any(map(_holds_float64, data)) if isinstance(data, list) else getattr(data, "dtype", float32) == float64


def from_numpy(array: np.ndarray) -> Tensor:
    """A tensor that shares the memory of `array`. Writes through the array are not tracked."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"from_numpy needs a NumPy array, got {type(array).__name__}. Use minidl.tensor(...).")
    return core.Tensor(array)


def full(
    size: Sequence[int],
    fill_value: float,
    *,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor of one value, which also gives the default dtype."""
    if isinstance(fill_value, core.Tensor):
        fill_value = np.asarray(fill_value).item()  # refuses a tensor whose gradient would be lost
    dtype = dtype or (get_default_dtype() if isinstance(fill_value, float) else type(fill_value))
    return core.Tensor(Device(device or CPU).xp.full(shape_of([size]), fill_value, dtype), requires_grad=requires_grad)


def zeros(*sizes: Any, size: Sequence[int] | None = None, **options: Any) -> Tensor:
    """A tensor of zeros."""
    return full(_shape(sizes, size), 0.0, **options)


def ones(*sizes: Any, size: Sequence[int] | None = None, **options: Any) -> Tensor:
    """A tensor of ones."""
    return full(_shape(sizes, size), 1.0, **options)


def empty(*sizes: Any, size: Sequence[int] | None = None, **options: Any) -> Tensor:
    """A tensor for you to fill."""
    return zeros(*sizes, size=size, **options)


def _like(x: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    return {"dtype": x.dtype, "device": x.device} | {name: v for name, v in options.items() if v is not None}


@checked
def full_like(x: Tensor, fill_value: float, **options: Any) -> Tensor:
    """One value, with the shape, dtype and device of x."""
    return full(x.shape, fill_value, **_like(x, options))


def zeros_like(x: Tensor, **options: Any) -> Tensor:
    """Zeros with the shape, dtype and device of x."""
    return full_like(x, 0, **options)


def ones_like(x: Tensor, **options: Any) -> Tensor:
    """Ones with the shape, dtype and device of x."""
    return full_like(x, 1, **options)


def empty_like(x: Tensor, **options: Any) -> Tensor:
    """A tensor for you to fill, with the shape, dtype and device of x."""
    return full_like(x, 0, **options)


def eye(
    n: int,
    m: int | None = None,
    *,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """The (n, m) matrix with ones on its diagonal; square unless m is given."""
    return core.Tensor(
        Device(device or CPU).xp.eye(n, m, dtype=dtype or get_default_dtype()), requires_grad=requires_grad
    )


def arange(
    start: float,
    end: float | None = None,
    step: float = 1,
    *,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """start, start + step, ... short of end; arange(n) starts from 0. Whole numbers give int64."""
    values = Device(device or CPU).xp.arange(*((0, start) if end is None else (start, end)), step)
    return _leaf(values, dtype or (get_default_dtype() if values.dtype.kind == "f" else int64), None, requires_grad)


def linspace(
    start: float,
    end: float,
    steps: int,
    *,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """`steps` evenly spaced values from start to end, both included."""
    return _leaf(
        Device(device or CPU).xp.linspace(start, end, steps), dtype or get_default_dtype(), None, requires_grad
    )


def rand(
    *sizes: Any,
    size: Sequence[int] | None = None,
    generator: Generator | None = None,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Uniform draws from [0, 1)."""
    kind = np.dtype(dtype or get_default_dtype())
    return _leaf(random.uniform(_shape(sizes, size), kind, Device(device or CPU), generator), kind, None, requires_grad)


def randn(
    *sizes: Any,
    size: Sequence[int] | None = None,
    generator: Generator | None = None,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Normal draws with mean 0 and variance 1."""
    kind = np.dtype(dtype or get_default_dtype())
    return _leaf(random.normal(_shape(sizes, size), kind, Device(device or CPU), generator), kind, None, requires_grad)


@checked
def rand_like(x: Tensor, **options: Any) -> Tensor:
    """`rand` with the shape, dtype and device of x."""
    return rand(x.shape, **_like(x, options))


@checked
def randn_like(x: Tensor, **options: Any) -> Tensor:
    """`randn` with the shape, dtype and device of x."""
    return randn(x.shape, **_like(x, options))


def normal(
    mean: Any, std: Any, size: Sequence[int] | None = None, *, requires_grad: bool = False, **options: Any
) -> Tensor:
    """Draws from N(mean, std^2), off the tape. Give a `size`, or a tensor as `mean` or `std`."""
    noise = randn_like(mean + std, **options) if size is None else randn(size, **options)
    return (mean + std * noise).detach().requires_grad_(requires_grad)


@checked
def bernoulli(x: Tensor, *, generator: Generator | None = None) -> Tensor:
    """1 with probability x, otherwise 0."""
    return (rand_like(x, generator=generator) < x).to(x.dtype)


def randint(
    low: int = 0,
    high: Any = None,
    size: Sequence[int] | None = None,
    *,
    generator: Generator | None = None,
    dtype: DTypeLike | None = None,
    device: str | None = None,
) -> Tensor:
    """Whole numbers from low to high - 1, as int64: randint(high, size) or randint(low, high, size)."""
    if size is None:
        low, high, size = 0, low, high
    elif high is None:
        low, high = 0, low
    if not isinstance(size, Sequence):
        raise TypeError(f"randint needs a size such as (3,) or (), got {size!r}")
    return _leaf(np.asarray(random.host_stream(generator).integers(low, high, tuple(size))), dtype, device, False)


def randperm(
    n: int, *, generator: Generator | None = None, dtype: DTypeLike | None = None, device: str | None = None
) -> Tensor:
    """0 to n - 1 in random order, as int64."""
    return _leaf(random.host_stream(generator).permutation(n), dtype, device, False)


@checked
def multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """Indices drawn in proportion to `input`: (C,) -> (num_samples,), or (N, C) -> (N, num_samples)."""
    rows = np.atleast_2d(move(input.array, CPU)).astype(float64)
    if input.ndim not in (1, 2) or not (np.isfinite(rows).all() and (rows >= 0).all() and rows.any(1).all()):
        raise ValueError("multinomial needs a vector or matrix of finite weights >= 0, with some above 0 in each row")
    stream = random.host_stream(generator)
    draws = [stream.choice(len(row), num_samples, replacement, row / row.sum()) for row in rows]
    return _leaf(np.array(draws).reshape(*input.shape[:-1], num_samples), None, input.device, False)
