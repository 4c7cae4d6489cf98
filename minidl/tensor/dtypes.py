"""Which dtype an op computes in. The rules are PyTorch's, so nothing widens to float64 unasked."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from minidl.backend.device import CPU, Device, is_array
from minidl.tensor.core import Tensor, require_tensor, wrap
from minidl.tensor.modes import autocast_mode
from minidl.tensor.remedies import remedy_for
from minidl.tensor.storage import Storage

Operand: TypeAlias = Tensor | float | np.ndarray

float16, float32, float64 = np.dtype("float16"), np.dtype("float32"), np.dtype("float64")
uint8, int32, int64, boolean = np.dtype("uint8"), np.dtype("int32"), np.dtype("int64"), np.dtype("bool")

_KIND_RANK = {"b": 0, "u": 1, "i": 1, "f": 2}
_default_of_rank = [boolean, int64, float32]


class Number(Tensor):
    """A Python number in a formula, as a 0-d tensor."""

    def __init__(self, value: float, dtype: np.dtype, device: Device) -> None:
        try:
            self._array = np.array(value, dtype) if device is CPU else device.xp.full((), value, dtype)
        except OverflowError as error:
            raise ValueError(f"{value} does not fit in {dtype}; convert the tensor with .long() or .float()") from error
        self.value, self._storage = value, Storage()


def get_default_dtype() -> np.dtype:
    """The dtype of new parameters and of Python floats."""
    return _default_of_rank[2]


def set_default_dtype(dtype: np.dtype) -> None:
    """Choose the dtype of new parameters and of Python floats, for the whole process. It starts as float32."""
    if dtype not in (float16, float32, float64):
        raise TypeError(f"the default dtype must be float16, float32 or float64, not {dtype}")
    _default_of_rank[2] = np.dtype(dtype)


def common_type(*operands: Operand, at_least_float: bool = False) -> Sequence[Tensor]:
    """The operands as tensors of one dtype.

    The highest kind wins: bool < integer < float. Within it, tensors with axes choose the width, then 0-d tensors;
    numbers alone give the default. So float32 stays float32 beside a float64 number or an int64 tensor.
    """
    first: Any = operands[0]
    last: Any = operands[-1]
    if len(operands) <= 2 and isinstance(first, Tensor) and (dtype := first.dtype).kind == "f":  # the usual cases
        if type(last) is float or type(last) is int:
            return first, Number(last, dtype, first.device)
        is_alike = isinstance(last, Tensor) and last.dtype is dtype
        if is_alike and ((first.ndim and last.ndim) or first.device is last.device):  # a 0-d tensor may have to move
            return operands  # type: ignore[return-value]
    elif len(operands) == 2 and type(first) in (float, int) and isinstance(last, Tensor) and last.dtype.kind == "f":
        return Number(first, last.dtype, last.device), last

    values = [_tensor_or_number(x) for x in operands]
    tensors = [x for x in values if isinstance(x, Tensor)]
    rank = 2 if at_least_float else max(_rank(x) for x in values)
    leaders = [x for x in tensors if _rank(x) == rank]
    leaders = [x for x in leaders if x.ndim] or leaders
    dtype = np.result_type(*(x.dtype for x in leaders)) if leaders else _default_of_rank[rank]
    device = next((x.device for x in tensors if x.device != CPU), CPU)

    return [
        (x.to(dtype) if x.ndim else x.to(device, dtype)) if isinstance(x, Tensor) else Number(x, dtype, device)
        for x in values
    ]


def float_type(*operands: Operand) -> Sequence[Tensor]:
    """As `common_type`, but integers become float32."""
    return common_type(*operands, at_least_float=True)


def widened(x: Tensor) -> Tensor:
    """float16 as float32, for sums that would overflow or lose their small terms."""
    return x.to(float32) if x.dtype == float16 else x


def product_type(name: str, *operands: Tensor) -> Sequence[Tensor]:
    """The operands of a convolution or matrix product: float16 under autocast, and never silently widened."""
    for x in operands:
        if not isinstance(x, Tensor):
            require_tensor(x, name)
    if (devices := autocast_mode.get()) and operands[0].device in devices:
        operands = tuple(x.to(float16) if x.dtype == float32 else x for x in operands)
    if operands[0].dtype != operands[1].dtype:
        dtypes, remedy = [x.dtype for x in operands], "Convert the data with x.float()"
        if uint8 in dtypes:
            remedy = "Turn pixels into floats from 0 to 1, with x.float() / 255 or transforms.ToTensor()"
        elif set(dtypes) == {float32, float64}:
            remedy += " (NumPy makes float64 by default), or the model with model.double()"
        raise TypeError(f"{name} needs operands of one dtype, got {' and '.join(map(str, dtypes))}. {remedy}.")
    return operands


def _tensor_or_number(x: Any) -> Tensor | float:
    if isinstance(x, np.generic):
        x = x.item()
    if isinstance(x, Tensor | int | float):
        return x
    if is_array(x):
        return wrap(Tensor(x)._array.copy())  # a rule may save it, and writes to a bare array are not tracked
    raise TypeError(f"expected a Tensor, an array or a number, got {type(x).__name__}. {remedy_for(x)}")


def _rank(x: Tensor | float) -> int:
    if isinstance(x, Tensor):
        return _KIND_RANK[x.dtype.kind]
    return 0 if isinstance(x, bool) else 1 if isinstance(x, int) else 2
