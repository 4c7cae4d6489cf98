"""Functions that make tensors. Each takes `dtype` (float32 unless it says otherwise), `device` and `requires_grad`.

`pin_memory` and `memory_format` are hints about speed, and have no effect.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minidl.backend import random
from minidl.backend.device import CPU, Array, Device, is_array, move
from minidl.backend.random import Generator
from minidl.tensor import Tensor
from minidl.tensor.arguments import checked, shape_of
from minidl.tensor.core import wrap
from minidl.tensor.dtypes import float32, float64, get_default_dtype, int64
from minidl.tensor.places import Shape
from minidl.tensor.primitive import Kind, Op, primitive


def _source(make: Callable[..., Array]) -> Op:
    return Op(make, Kind.SOURCE)


@_source
def _literal(*, values: np.ndarray) -> Array:
    return values.copy()


@_source
def _full(*, shape: Shape, value: float, dtype: DTypeLike, device: Device) -> Array:
    return device.xp.full(shape, value, dtype)


@_source
def _sequence(*, function: str, arguments: tuple[Any, ...], device: Device) -> Array:
    """NumPy's or CuPy's arange, linspace or eye."""
    return getattr(device.xp, function)(*arguments)


@_source
def _draw(*, distribution: Callable[..., Array], arguments: tuple[Any, ...], generator: Generator | None) -> Array:
    return distribution(*arguments, generator)


def _finished(x: Tensor, dtype: DTypeLike | None, device: str | None, requires_grad: bool) -> Tensor:
    return x.to(device=device, dtype=dtype).requires_grad_(requires_grad)


def _shape(sizes: Sequence[Any], size: Sequence[int] | None) -> Shape:
    if sizes and size is not None:
        raise TypeError("the size was given twice: by position and as size=")
    return shape_of(sizes if size is None else [size])


def _number(value: Any) -> Any:
    """A tensor as a Python number. `numpy` refuses one whose gradient would be lost."""
    return value.cpu().numpy().item() if isinstance(value, Tensor) else value


def tensor(
    data: Any,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """A leaf holding a copy of `data`. An array or tensor keeps its dtype; Python floats become float32."""
    if isinstance(data, Tensor):
        return _finished(data.detach().clone(), dtype, device, requires_grad)
    data = _unwrapped(data)
    if is_array(data):
        return _finished(wrap(Tensor(data)._array.copy()), dtype, device, requires_grad)
    try:
        array = np.array(data)
    except ValueError as error:
        raise ValueError(f"cannot make a tensor of lists with unequal lengths: {error}") from error
    if dtype is None and array.dtype == float64 and not _holds_float64(data):
        dtype = get_default_dtype()
    return _finished(_literal(values=array if dtype is None else array.astype(dtype)), None, device, requires_grad)


def FloatTensor(*data: Any) -> Tensor:
    """A float32 tensor of the values in a list or array; or, given sizes, of zeros."""
    return Tensor(*data).float().clone()


def LongTensor(data: Any) -> Tensor:
    """An int64 tensor of the values in a list or array."""
    if isinstance(data, int):
        raise TypeError(f"LongTensor({data}) is ambiguous: use minidl.tensor({data}) or minidl.zeros({data}).long()")
    return tensor(data, int64)


def as_tensor(data: Any, dtype: DTypeLike | None = None, device: str | None = None) -> Tensor:
    """As `tensor`, but a tensor stays on the tape, and neither it nor an array is copied without need."""
    if is_array(data):
        data = Tensor(data)
    return data.to(device, dtype) if isinstance(data, Tensor) else tensor(data, dtype, device)


def is_tensor(value: object) -> bool:
    """Whether `value` is a Tensor."""
    return isinstance(value, Tensor)


def _unwrapped(data: Any) -> Any:
    if isinstance(data, list | tuple):
        return [_listed(item) if isinstance(item, Tensor) else _unwrapped(item) for item in data]
    return data


def _listed(item: Tensor) -> np.ndarray:
    array = move(item._read(), CPU)
    return array.reshape(()) if array.size == 1 else array  # as in PyTorch, one value counts as a number


def _holds_float64(data: Any) -> bool:
    return any(map(_holds_float64, data)) if isinstance(data, list) else getattr(data, "dtype", float32) == float64


def from_numpy(array: np.ndarray) -> Tensor:
    """A tensor that shares the memory of `array`. A backward pass cannot tell if you write through the array."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"from_numpy needs a NumPy array, got {type(array).__name__}. Use minidl.tensor(...).")
    return Tensor(array)


def full(
    size: Sequence[int],
    fill_value: float,
    *,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """A tensor of one value, which also gives the default dtype."""
    fill_value = _number(fill_value)
    dtype = dtype or (get_default_dtype() if isinstance(fill_value, float) else type(fill_value))
    y = _full(shape=shape_of([size]), value=fill_value, dtype=dtype, device=Device(device or CPU))
    return y.requires_grad_() if requires_grad else y


def zeros(*sizes: Any, size: Sequence[int] | None = None, **options: Any) -> Tensor:
    """A tensor of zeros."""
    return full(_shape(sizes, size), 0.0, **options)


def ones(*sizes: Any, size: Sequence[int] | None = None, **options: Any) -> Tensor:
    """A tensor of ones."""
    return full(_shape(sizes, size), 1.0, **options)


def empty(*sizes: Any, size: Sequence[int] | None = None, memory_format: Any = None, **options: Any) -> Tensor:
    """A tensor for you to fill."""
    return zeros(*sizes, size=size, **options)


def _like(x: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in options.items() if value is not None and name != "memory_format"}
    return {"dtype": x.dtype, "device": x.device} | given


@checked
def full_like(x: Tensor, fill_value: float, **options: Any) -> Tensor:
    """One value, with the shape, dtype and device of x."""
    return x.new_full(x.shape, fill_value, **options)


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
    pin_memory: bool = False,
) -> Tensor:
    """The (n, m) matrix with ones on its diagonal; square unless m is given."""
    y = _sequence(function="eye", arguments=(n, m, 0, dtype or get_default_dtype()), device=Device(device or CPU))
    return y.requires_grad_(requires_grad)


def arange(
    start: float,
    end: float | None = None,
    step: float = 1,
    *,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """start, start + step, ... short of end; arange(n) starts from 0. Whole numbers give int64."""
    arguments = tuple(map(_number, (0, start, step) if end is None else (start, end, step)))
    if dtype is not None and np.dtype(dtype).kind != "f" and any(number % 1 for number in arguments):
        raise ValueError(f"arange of {np.dtype(dtype)} takes whole numbers, not {arguments}. Cast the result instead.")
    values = _sequence(function="arange", arguments=arguments, device=Device(device or CPU))
    return _finished(values, dtype or (get_default_dtype() if values.dtype.kind == "f" else int64), None, requires_grad)


def linspace(
    start: float,
    end: float,
    steps: int,
    *,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """`steps` evenly spaced values from start to end, both included."""
    limits = [_number(start), _number(end)]
    if dtype is not None and np.dtype(dtype).kind != "f":  # as in PyTorch, the limits are cut off first
        limits = list(map(int, limits))
    values = _sequence(function="linspace", arguments=(*limits, steps), device=Device(device or CPU))
    return _finished(values, dtype or get_default_dtype(), None, requires_grad)


def rand(
    *sizes: Any,
    size: Sequence[int] | None = None,
    generator: Generator | None = None,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """Uniform draws from [0, 1)."""
    kind = np.dtype(dtype or get_default_dtype())
    arguments = _shape(sizes, size), kind, Device(device or CPU)
    return _finished(
        _draw(distribution=random.uniform, arguments=arguments, generator=generator), kind, None, requires_grad
    )


def randn(
    *sizes: Any,
    size: Sequence[int] | None = None,
    generator: Generator | None = None,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """Normal draws with mean 0 and variance 1."""
    kind = np.dtype(dtype or get_default_dtype())
    arguments = _shape(sizes, size), kind, Device(device or CPU)
    return _finished(
        _draw(distribution=random.normal, arguments=arguments, generator=generator), kind, None, requires_grad
    )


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
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """Whole numbers from low to high - 1, as int64: randint(high, size) or randint(low, high, size)."""
    if size is None:
        low, high, size = 0, low, high
    elif high is None:
        low, high = 0, low
    if not isinstance(size, Sequence):
        raise TypeError(f"randint needs a size such as (3,) or (), got {size!r}")
    draws = _draw(distribution=random.integers, arguments=(low, high, tuple(size)), generator=generator)
    return _finished(draws, dtype, device, requires_grad)


@checked
def randint_like(x: Tensor, low: int = 0, high: int | None = None, **options: Any) -> Tensor:
    """`randint` with the shape, dtype and device of x: randint_like(x, high) or randint_like(x, low, high)."""
    return randint(low, high, x.shape, **_like(x, options))


def randperm(
    n: int,
    *,
    generator: Generator | None = None,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    pin_memory: bool = False,
) -> Tensor:
    """0 to n - 1 in random order, as int64."""
    return _finished(_draw(distribution=random.permutation, arguments=(n,), generator=generator), dtype, device, False)


@primitive()
def _choose(weights: np.ndarray, *, count: int, replacement: bool, generator: Generator | None) -> np.ndarray:
    rows, stream = np.atleast_2d(weights).astype(float64), random.host_stream(generator)
    if weights.ndim not in (1, 2) or not (np.isfinite(rows).all() and (rows >= 0).all() and rows.any(1).all()):
        raise ValueError("multinomial needs a vector or matrix of finite weights >= 0, with some above 0 in each row")
    draws = [stream.choice(len(row), count, replacement, row / row.sum()) for row in rows]
    return np.array(draws).reshape(*weights.shape[:-1], count)


@checked
def multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """Indices drawn in proportion to `input`: (C,) -> (num_samples,), or (N, C) -> (N, num_samples)."""
    return _choose(input.detach().cpu(), count=num_samples, replacement=replacement, generator=generator).to(
        input.device
    )
