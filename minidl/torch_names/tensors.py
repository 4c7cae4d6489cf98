"""Names for kinds of tensor."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from minidl.ops.creation import tensor, zeros
from minidl.tensor import Tensor
from minidl.tensor.core import Size

_DTYPES = {"Half": "f2", "Float": "f4", "Double": "f8", "Byte": "u1", "Int": "i4", "Long": "i8", "Bool": "b1"}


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


class _TensorType(type):
    """Such as `torch.cuda.LongTensor`: a dtype and a device in one. Call it with values, or with sizes for zeros."""

    dtype: np.dtype
    device: str

    def __call__(cls, *data: Any) -> Tensor:
        if len(data) == 1 and not isinstance(data[0], int | np.integer | Size):
            return (data[0] if isinstance(data[0], Tensor) else tensor(data[0], cls.dtype)).to(cls.device, cls.dtype)
        return zeros(*data or (0,), dtype=cls.dtype, device=cls.device)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Tensor) and (value.dtype, value.device) == (cls.dtype, cls.device)


def types_on(device: str) -> SimpleNamespace:
    kinds = {f"{name}Tensor": {"dtype": np.dtype(code), "device": device} for name, code in _DTYPES.items()}
    return SimpleNamespace(**{name: _TensorType(name, (), members) for name, members in kinds.items()})


def extend_tensor() -> None:
    """Give Tensor the few spellings that only scripts use."""
    convert = Tensor.type

    def type_(self: Tensor, dtype: Any, non_blocking: bool = False) -> Tensor:
        return self.to(dtype.device, dtype.dtype) if isinstance(dtype, _TensorType) else convert(self, dtype)

    for name, value in {"type": type_, "is_xpu": False, "is_mps": False, "is_sparse": False}.items():
        setattr(Tensor, name, value)
