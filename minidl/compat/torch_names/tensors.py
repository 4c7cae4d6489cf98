"""Names for kinds of tensor."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from minidl.ops.creation import as_tensor, zeros
from minidl.tensor import Tensor
from minidl.tensor.core import Size
from minidl.tensor.dtypes import get_default_dtype

_DTYPES = {"Half": "f2", "Float": "f4", "Double": "f8", "Byte": "u1", "Int": "i4", "Long": "i8", "Bool": "b1"}
_DTYPES |= {"Char": "i1", "Short": "i2"}


class _BFloat16:
    """Scripts name it in tables of dtypes. To use it is an error, whose message shows this `repr`."""

    def __repr__(self) -> str:
        return "torch.bfloat16 (which minidl lacks: use float32 or float16)"


bfloat16 = _BFloat16()


class _AnyTensor(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor)


class Variable(metaclass=_AnyTensor):
    """From before PyTorch 0.4: a new leaf with the memory of `data`."""

    def __new__(cls, data: Tensor, requires_grad: bool = False, volatile: bool = False) -> Tensor:  # type: ignore[misc]
        return data.detach().requires_grad_(requires_grad)


class _StandsForTensor(type):
    """Makes a class pass for Tensor in all but a call and `is`. A script's own subclasses are ordinary ones."""

    def __call__(cls, *data: Any, **options: Any) -> Any:
        if cls is not TorchTensor:
            return super().__call__(*data, **options)
        return _like_torch_tensor(*data, **options)

    def __instancecheck__(cls, instance: object) -> bool:
        return issubclass(type(instance), cls)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, Tensor) if cls is TorchTensor else super().__subclasscheck__(subclass)

    def __eq__(cls, other: object) -> bool:
        return cls is other or (cls is TorchTensor and other is Tensor)

    def __hash__(cls) -> int:
        return hash(Tensor)

    def __setattr__(cls, name: str, value: Any) -> None:
        type.__setattr__(Tensor if cls is TorchTensor else cls, name, value)


class TorchTensor(Tensor, metaclass=_StandsForTensor):
    """`torch.Tensor`, which converts an array to the default dtype, where minidl's Tensor keeps the array's."""


def _like_torch_tensor(*data: Any, device: str = "cpu", requires_grad: bool = False) -> Tensor:
    is_tensor = len(data) == 1 and isinstance(data[0], Tensor)
    made = data[0].view_as(data[0]) if is_tensor else _made(data, get_default_dtype(), device)
    return made.requires_grad_() if requires_grad else made


def _made(data: tuple[Any, ...], dtype: np.dtype, device: str) -> Tensor:
    """From values, or from sizes. As in PyTorch, an array that has `dtype` already is not copied."""
    if len(data) == 1 and not isinstance(data[0], int | np.integer | Size):
        return as_tensor(data[0], dtype, device)
    return zeros(*data or (0,), dtype=dtype, device=device)


class TensorType(type):
    """Such as `torch.cuda.LongTensor`: a dtype and a device in one. Call it with values, or with sizes for zeros."""

    dtype: np.dtype
    device: str

    def __call__(cls, *data: Any) -> Tensor:
        return _made(data, cls.dtype, cls.device)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Tensor) and (value.dtype, value.device) == (cls.dtype, cls.device)


def types_on(device: str) -> SimpleNamespace:
    kinds = {f"{name}Tensor": {"dtype": np.dtype(code), "device": device} for name, code in _DTYPES.items()}
    return SimpleNamespace(**{name: TensorType(name, (), members) for name, members in kinds.items()})
